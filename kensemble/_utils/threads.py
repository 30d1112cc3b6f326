"""A thread pool that overlaps reading, arithmetic and writing with a bounded number of blocks in memory."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache, partial
from itertools import islice
from typing import Any, Self, TypeVar

from kensemble._utils.notes import set_note_subject

T = TypeVar("T")
R = TypeVar("R")
_TASKS_PER_THREAD = 4  # with more streams than this allows, one task advances several
_EXTRA_THREAD_COUNT = 1  # threads often block on polars' own pool
_POLL_INTERVAL_SECONDS = 0.1


@cache
def _find_blas_libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Restrict BLAS to one thread, which is faster for many small products on a busy machine.

    The limit is process-wide, so a nested or concurrent use leaves restoring it to the first.
    """
    if all(library["num_threads"] == 1 for library in _find_blas_libraries().info()):
        yield
    else:
        with _find_blas_libraries().limit(limits=1):
            yield


class WorkerPool:
    """Runs tasks in threads, with the caller's context. Tasks never wait on the pool, so it cannot deadlock."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._executor = ThreadPoolExecutor(thread_count + _EXTRA_THREAD_COUNT, "kensemble")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._executor.shutdown(wait=exception_type is not KeyboardInterrupt, cancel_futures=exception_type is not None)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        return self._executor.submit(copy_context().run, task)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield the results in order, consuming `items` only as far as the threads can work ahead."""
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(self.submit(partial(function, item)))
            while len(pending) > self._thread_count or (pending and pending[0].done()):
                yield _wait_for_result(pending.popleft())
        while pending:
            yield _wait_for_result(pending.popleft())

    def run_for_each(self, task: Callable[[int], None], subjects: Sequence[str]) -> None:
        """Call `task(index)` for each of `subjects`, which becomes the subject of that call's notes."""

        def run_task(index: int) -> None:
            with set_note_subject(subjects[index]):
                task(index)

        deque(self.map(run_task, range(len(subjects))), maxlen=0)

    def zip_prefetched(self, streams: Mapping[str, Iterator[T]]) -> Iterator[list[T]]:
        """Yield one item from every stream at a time, while threads produce the next, until all are exhausted.

        A stream's key is the subject of its notes.
        """

        def advance_streams(names: Sequence[str]) -> list[T]:
            items: list[T] = []
            for name in names:
                with set_note_subject(name):
                    items += islice(streams[name], 1)
            return items

        def collect_items() -> list[T]:
            items = []
            for index, task in enumerate(tasks):
                task_items = _wait_for_result(pending[index])
                if task_items:
                    pending[index] = self.submit(task)
                items += task_items
            return items

        names = list(streams)
        batch_size = math.ceil(len(names) / (_TASKS_PER_THREAD * self._thread_count))
        tasks = [
            partial(advance_streams, names[start : start + batch_size]) for start in range(0, len(names), batch_size)
        ]
        pending = [self.submit(task) for task in tasks]
        return iter(collect_items, [])


def _wait_for_result(future: Future[T]) -> T:
    # Ctrl-C cannot interrupt a wait with no timeout on Windows, or once polars has installed its signal handler.
    while not future.done():
        wait([future], timeout=_POLL_INTERVAL_SECONDS)
    return future.result()


def get_cpu_count() -> int:
    """Return `KENSEMBLE_THREADS` if it is set, and otherwise the number of cores that this process may use."""
    setting = os.environ.get("KENSEMBLE_THREADS", "").strip()
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_in_threads(function: Callable[[T], R], items: Iterable[T], max_thread_count: int = 8) -> list[R]:
    """Return `function(item)` for each of `items`, in order. Each call runs in a copy of the caller's context."""
    pool = ThreadPoolExecutor(min(get_cpu_count(), max_thread_count), "kensemble")
    try:
        futures = [pool.submit(copy_context().run, function, item) for item in items]
        return [_wait_for_result(future) for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
