"""Independent simulations, on this machine's cores or on a Ray cluster."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from threading import Thread
from types import ModuleType
from typing import Any, Protocol, TypeVar

from loadgen.core.errors import InputError, LoadgenError, require_range
from loadgen.live.fleet.ray_cluster import connected

T = TypeVar("T")

MAX_WORKERS = 1024
_ENDINGS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_inherited: list[Callable[[], Any]] = []  # in a worker: the jobs, which come with the fork and so are never copied


class Runner(Protocol):
    def __call__(self, jobs: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        """Each job's index and result, as it ends. Jobs start in their order, and results must survive pickling."""


@contextmanager
def open_runner(workers: int | None = None, ray: str | None = None) -> Iterator[Runner]:
    """Leaving the block, however that happens, ends every job."""
    require_range("--workers", workers, 1, MAX_WORKERS)
    if ray is None:
        runner = _LocalRunner(workers or _cores())
        try:
            yield runner
        finally:
            runner.stop()
    elif workers:
        raise InputError("With --ray the cluster decides how many simulations run at once. Leave out --workers.")
    else:
        with connected(ray) as cluster:
            yield _RayRunner(cluster)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class _LocalRunner:
    """Workers are forked, so they import nothing again, and a calling script needs no `__main__` guard."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._pool: ProcessPoolExecutor | None = None
        self._processes: set[multiprocessing.process.BaseProcess] = set()

    def __call__(self, jobs: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        if min(self._workers, len(jobs)) <= 1:
            yield from enumerate(job() for job in jobs)
            return
        try:
            pool = self._start(jobs)
            futures = {pool.submit(_do_inherited, index): index for index in range(len(jobs))}
            for future in as_completed(futures):
                yield futures[future], future.result()
        except BrokenExecutor as error:
            raise LoadgenError("A simulation's process was killed, perhaps for memory. Try fewer --workers.") from error
        finally:
            self.stop()

    def _start(self, jobs: Sequence[Callable[[], T]]) -> ProcessPoolExecutor:
        """Signals wait until every worker is known here, and ignores them itself."""
        others = set(multiprocessing.active_children())
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)
        try:
            workers, context = min(self._workers, len(jobs)), multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(workers, context, _prepare_worker, (jobs,))
            self._pool.submit(int)  # the first job forks them all
            return self._pool
        finally:
            self._processes = set(multiprocessing.active_children()) - others
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def stop(self) -> None:
        while self._processes:
            self._processes.pop().kill()
        if self._pool:
            self._pool.shutdown()
            self._pool = None


def _prepare_worker(jobs: Sequence[Callable[[], Any]]) -> None:
    _inherited[:] = jobs
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDINGS)
    Thread(target=_end_with_parent, daemon=True).start()
    gc.freeze()  # or each collection walks, and so copies, all that the parent had loaded


def _do_inherited(index: int) -> Any:
    return _inherited[index]()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class _RayRunner:
    def __init__(self, ray: ModuleType) -> None:
        self._ray = ray

    def __call__(self, jobs: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        ray = self._ray
        remote = ray.remote(_do)
        pending = {remote.remote(job): index for index, job in enumerate(jobs)}
        while pending:
            (ended,), _ = ray.wait(list(pending))
            try:
                result = ray.get(ended)
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), LoadgenError):
                    raise cause from None
                reason = str(error).strip().splitlines()[-1]
                raise LoadgenError(
                    f"A simulation failed on Ray: {reason} Each node needs this version of loadgen."
                ) from error
            yield pending.pop(ended), result


def _do(job: Callable[[], T]) -> T:
    return job()
