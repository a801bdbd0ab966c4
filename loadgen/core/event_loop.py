"""Running a coroutine from plain code, also where an event loop is already running, as in Jupyter."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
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

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(run_on_own_thread).result()
        except KeyboardInterrupt:
            if not task.done():
                loop.call_soon_threadsafe(task.cancel)
            raise
