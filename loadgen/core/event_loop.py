"""Running a coroutine from plain code, also where an event loop is already running, as in Jupyter."""

import asyncio
import signal
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C cancels `work`, lets it clean up, and then raises `KeyboardInterrupt`."""
    if asyncio._get_running_loop() is None:
        return uvloop.run(work)
    loop = uvloop.new_event_loop()
    task = loop.create_task(work)

    def run_on_own_thread() -> T:
        with asyncio.Runner(loop_factory=lambda: loop):
            return loop.run_until_complete(task)

    with _ctrl_c_raises(), ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(run_on_own_thread).result()
        except KeyboardInterrupt:
            with suppress(RuntimeError):  # the work has just ended, and its loop is closed
                loop.call_soon_threadsafe(task.cancel)
            raise


@contextmanager
def _ctrl_c_raises() -> Iterator[None]:
    """`asyncio.run` answers Ctrl-C by cancelling its task, which cannot take effect while that task waits for us."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    callers = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, callers)
