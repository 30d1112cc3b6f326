"""Run independent fits serially, in threads, or on the joblib backend that the caller configured."""

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.progress import report_progress
from kensemble._utils.threads import limit_blas_threads, map_in_threads
from kensemble.exceptions import KensembleError
from kensemble.plugin.manager import PLUGIN_MODULE_PREFIX

T = TypeVar("T")
Item = TypeVar("Item")
_DASK_CONNECT_TIMEOUT_SECONDS = 10


def run_locally(jobs: Sequence[Callable[[], T]], max_thread_count: int, description: str) -> list[T]:
    """Return the result of each of `jobs`, in order, and report their progress under `description`."""
    completed_counts = count(1)

    def run_job(job: Callable[[], T]) -> T:
        result = job()
        report_progress(description, next(completed_counts), len(jobs))
        return result

    report_progress(description, 0, len(jobs))
    if max_thread_count == 1:
        return [run_job(job) for job in jobs]
    with limit_blas_threads():  # idle BLAS threads would spin on the cores that the jobs need
        return map_in_threads(run_job, jobs, max_thread_count)


def has_joblib_backend() -> bool:
    """Return whether the caller chose a backend or a number of jobs with `joblib.parallel_config`."""
    if "joblib" not in sys.modules:  # importing it takes longer than most fits
        return False
    from joblib.parallel import ThreadingBackend, get_active_backend

    backend, job_count = get_active_backend(prefer="threads")
    return not isinstance(backend, ThreadingBackend) or job_count not in (None, 1)


def run_on_joblib_backend(function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """Return `function(item)` for each of `items`, in order. Workers need kensemble, but no plugin files."""
    import cloudpickle
    from joblib import Parallel, delayed

    for name, module in list(sys.modules.items()):
        if name.startswith(PLUGIN_MODULE_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    # Backends send an array to each worker once, however many tasks use it.
    payload = np.frombuffer(cloudpickle.dumps(function), np.uint8)
    return Parallel()(delayed(_call_pickled)(payload, item) for item in items)


def _call_pickled(payload: Array, item: object) -> Any:
    return pickle.loads(payload.data)(item)


@contextmanager
def use_dask_scheduler(address: str) -> Iterator[None]:
    """Make the Dask scheduler at `address` the joblib backend inside the block."""
    from joblib import parallel_config

    try:
        from distributed import Client
    except ImportError:
        raise KensembleError('Dask is not installed; run: pip install "dask[distributed]"') from None
    try:
        client = Client(address, timeout=_DASK_CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise KensembleError(f"cannot connect to the Dask scheduler at {address}: {error}") from None
    with client, parallel_config(backend="dask"):
        yield
