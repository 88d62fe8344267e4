"""The thread limits of the BLAS libraries: lowering them to 1 during a fit, and restoring them afterwards.

A fit runs as many threads as BLAS was allowed. With the threads of BLAS too, it would oversubscribe the cores.
Most BLAS builds have one limit for the process. MKL and OpenMP builds have a separate limit in each thread.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from joblib import cpu_count
from threadpoolctl import LibController, ThreadpoolController

type _SavedLimits = dict[LibController, int]  # the limit that each library had before it was lowered


class _Host(NamedTuple):
    process_wide_blas: list[LibController]
    per_thread_blas: list[LibController]
    openmp: list[LibController]
    core_count: int  # within the container's CPU quota, which BLAS ignores


class _ProcessWideLimits:
    """Concurrent fits share these limits: the first to start lowers them, and the last to end restores them."""

    def __init__(self) -> None:
        self.saved_limits: _SavedLimits = {}
        self.reset_holders()

    def reset_holders(self) -> None:
        """A forked child also calls this, since the threads that held the lock or ran fits do not exist there."""
        self.lock = threading.Lock()
        self.holders: set[object] = set()  # a token for each running fit


_process_limits = _ProcessWideLimits()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process_limits.reset_holders)


@contextmanager
def acquire_blas_threads() -> Iterator[int]:
    """Limit every BLAS to one thread within the block, and yield the number of threads that the caller may run."""
    host = _inspect_host()
    token = object()
    per_thread_limits: _SavedLimits = {}
    try:
        with _process_limits.lock:
            _process_limits.holders.add(token)
            _lower_limits(host.process_wide_blas, _process_limits.saved_limits)
            _lower_limits(host.per_thread_blas, per_thread_limits)
            thread_count = max([1, *_process_limits.saved_limits.values(), *per_thread_limits.values()])
        if not (host.process_wide_blas or host.per_thread_blas):  # threadpoolctl cannot see Apple's Accelerate.
            accelerate_limit = int(os.environ.get("VECLIB_MAXIMUM_THREADS") or 0) or host.core_count
            thread_count = min([accelerate_limit, *(library.num_threads for library in host.openmp)])
        yield min(thread_count, host.core_count)
    finally:
        with _process_limits.lock:
            _process_limits.holders.discard(token)
            _restore_limits(per_thread_limits)
            if not _process_limits.holders:
                _restore_limits(_process_limits.saved_limits)


@contextmanager
def limit_per_thread_blas() -> Iterator[None]:
    """In a worker thread, limit the libraries whose limit is per thread, which `acquire_blas_threads` cannot reach."""
    saved_limits: _SavedLimits = {}
    _lower_limits(_inspect_host().per_thread_blas, saved_limits)
    yield
    _restore_limits(saved_limits)


@cache
def _inspect_host() -> _Host:
    """Return the loaded libraries that run threads, and the number of cores."""
    host = _Host([], [], [], cpu_count())
    for library in ThreadpoolController().lib_controllers:
        threading_layer = getattr(library, "threading_layer", None)
        if library.user_api == "openmp":
            host.openmp.append(library)
        elif library.user_api == "blas" and threading_layer not in ("disabled", "sequential"):
            if threading_layer == "openmp" or library.internal_api == "mkl":
                host.per_thread_blas.append(library)
            else:
                host.process_wide_blas.append(library)
    return host


def _lower_limits(libraries: list[LibController], saved_limits: _SavedLimits) -> None:
    """Set each library's limit to 1, and record in `saved_limits` any that was higher."""
    for library in libraries:
        limit = library.get_num_threads() or 1
        if limit > 1:
            saved_limits[library] = limit
            _set_limit(library, 1)


def _restore_limits(saved_limits: _SavedLimits) -> None:
    """Undo `_lower_limits`. A limit that is no longer 1 was set by the user in the meantime, and is kept."""
    for library, limit in saved_limits.items():
        if library.get_num_threads() == 1:
            _set_limit(library, limit)
    saved_limits.clear()


def _set_limit(library: LibController, limit: int) -> None:
    # threadpoolctl's `set_num_threads` for OpenBLAS obeys only the first thread that calls it, so it is bypassed.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(limit)
