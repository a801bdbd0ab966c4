"""The connection to a Ray cluster, for a run's workers and a plan's simulations."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from threading import current_thread, main_thread
from types import ModuleType
from urllib.parse import urlsplit

from loadgen.core.errors import InputError
from loadgen.core.secrets import mask_text

REACH_TIMEOUT_S = 5.0

_ADDRESS_FORMS = "Give the head's HOST:PORT, or `auto` on one of the cluster's machines."


@contextmanager
def connected(address: str) -> Iterator[ModuleType]:
    """The `ray` module, joined to a running cluster. Leaving the block ends the tasks and actors made in it."""
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "2")  # Ray's own 20 tries take a quarter of an hour
    try:
        import ray
    except ImportError as error:
        raise InputError("--ray needs Ray, an extra. In loadgen's source folder: pip install '.[ray]'.") from error
    if ray.is_initialized():
        raise InputError("This process has already joined a Ray cluster. Call ray.shutdown() first.")
    if address != "auto":
        _require_listening(address)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise InputError(f"--ray {address}: cannot join the cluster: {' '.join(str(error).split())}") from error
        if current_thread() is main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's own handler would exit without saving results
        with redirect_stdout(sys.stderr):  # where Ray would print a dead node's log, amid our JSON
            yield ray
    finally:
        ray.shutdown()


def _require_listening(address: str) -> None:
    """Ray itself would keep trying a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.netloc != address or "@" in address:
        raise InputError(f"--ray: {mask_text(address)!r} is not a cluster's address. {_ADDRESS_FORMS}")
    try:
        socket.create_connection((host, port), REACH_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"--ray {address} cannot be reached ({error}). {_ADDRESS_FORMS}") from error
