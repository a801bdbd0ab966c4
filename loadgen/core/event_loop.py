"""Running coroutines: from plain code, also where an event loop is already running, as in Jupyter; and side by side."""

import asyncio
import os
import signal
import threading
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar, cast

T = TypeVar("T")

_STARTING = threading.Lock()


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C cancels `work`, lets it clean up, and then raises `KeyboardInterrupt`."""
    import uvloop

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


def awaited(result: T | Coroutine[Any, Any, T]) -> T:
    """The result of a user's function, async or not. All share one loop, since their connections are tied to it."""
    if not asyncio.iscoroutine(result):
        return result
    with _STARTING:
        loop = _users_loop(os.getpid())
    return cast(T, asyncio.run_coroutine_threadsafe(result, loop).result())


@cache
def _users_loop(_process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def keep_running() -> None:
        while True:
            with suppress(SystemExit):  # it is also the result of the function that raised it
                loop.run_forever()

    threading.Thread(target=keep_running, daemon=True).start()
    return loop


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


async def together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first error, as itself, stops them all."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def accompanied(work: Coroutine[Any, Any, T], *companions: Coroutine[Any, Any, None]) -> T:
    """The result of `work`. Its companions run until it ends."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(companion) for companion in companions]
            result = await work
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return result
