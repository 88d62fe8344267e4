"""The thread pool that the solvers use in place of BLAS's threads. Compiled loops release the GIL, so they scale."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any

from .blas_threads import acquire_blas_threads, limit_per_thread_blas
from .typing import Floats

# `add_in_order` buffers at most this many terms for each thread, until all earlier terms have been added.
_MAX_PENDING_PER_THREAD = 2
# The seconds between checks for cancellation while a thread waits in `add_in_order`.
_POLL_INTERVAL = 0.05


class _ThreadPool:
    """The threads of one `limit_blas_threads` block. Workers start when first needed, and then wait on a queue.

    A `ThreadPoolExecutor` takes longer to hand over a job, and refuses work once the main thread has ended.
    """

    def __init__(self, size: int) -> None:
        self.size = size  # including the thread that owns the pool
        self._workers: list[threading.Thread] = []
        self._queue: SimpleQueue[Any] = SimpleQueue()

    def submit(self, job: Callable[[], None], worker_count: int) -> list[threading.RLock]:
        """Queue `job` for `worker_count` workers, and return a lock for each queued copy.

        A worker holds the lock while it runs its copy. So acquiring the lock either waits for that worker to finish,
        or cancels a copy that no worker has started.
        """
        with suppress(RuntimeError):  # If the system cannot start another thread, fewer workers do the job.
            while len(self._workers) < worker_count:
                worker = threading.Thread(target=self._run_worker, daemon=True)
                worker.start()
                self._workers.append(worker)
        locks = [threading.RLock() for _ in self._workers[:worker_count]]
        for lock in locks:
            self._queue.put((lock, copy_context(), job))  # The context carries NumPy's error state.
        return locks

    def close(self) -> None:
        """Stop the workers, and wait for them."""
        self._queue.put(None)
        for worker in self._workers:
            worker.join()

    def _run_worker(self) -> None:
        with limit_per_thread_blas():
            while entry := self._queue.get():
                lock, context, job = entry
                is_acquired = lock.acquire(blocking=False)
                if is_acquired:
                    context.run(job)
                del entry, job  # An idle worker must not keep the job's arrays alive.
                if is_acquired:
                    lock.release()
            self._queue.put(None)  # Pass the stop signal on to the next worker.


class _ThreadState(threading.local):
    pool: _ThreadPool | None = None  # set inside a `limit_blas_threads` block
    failures: list[BaseException] | None = None  # set while the thread works for a `map_in_parallel`, whose list it is


_thread_state = _ThreadState()


@contextmanager
def limit_blas_threads(caller_count: int = 1) -> Iterator[None]:
    """Limit BLAS to one thread, and give `map_in_parallel` a pool of as many threads as BLAS was allowed.

    Wrap it around a loop that calls `map_in_parallel` often, to reuse the pool. If `caller_count` threads do so
    at once, each gets that fraction of the threads. A nested block does nothing.
    """
    if _thread_state.pool or _thread_state.failures is not None:
        yield
        return
    with acquire_blas_threads() as thread_count:
        pool = _ThreadPool(max(thread_count // caller_count, 1))
        try:
            _thread_state.pool = pool
            yield
        finally:
            _thread_state.pool = None
            pool.close()


def get_thread_count() -> int:
    """Return how many threads a `map_in_parallel` would use here. Inside one of several parallel tasks, that is 1."""
    if _thread_state.failures is not None:
        return 1
    if _thread_state.pool:
        return _thread_state.pool.size
    with limit_blas_threads():
        return get_thread_count()


def raise_if_cancelled() -> None:
    """Inside a task of `map_in_parallel`, raise CancelledError if another task has failed or Ctrl-C was pressed."""
    if _thread_state.failures:
        raise CancelledError


def map_in_parallel[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `[function(item) for item in items]`, computed by the calling thread and the pool's workers.

    Items are started in order. A nested call runs serially. A single item is a plain call, so its own calls of this
    function still run in parallel.
    """
    results: list[Any] = [None] * len(items)
    failures: list[BaseException] = []
    indices = iter(range(len(items)))
    index_lock = threading.Lock()  # Without the GIL, threads that share an iterator lose and repeat its items.

    def take_index() -> int | None:
        with index_lock:
            return next(indices, None)

    def process_items() -> None:
        while (index := take_index()) is not None:
            raise_if_cancelled()
            results[index] = function(items[index])

    def process_items_and_record_failure() -> None:
        try:
            _thread_state.failures = failures
            process_items()
        except BaseException as failure:
            failures.append(failure)
        finally:
            _thread_state.failures = None

    if len(items) < 2 or _thread_state.failures is not None:
        process_items()
        return results
    pool = _thread_state.pool
    if not pool:
        with limit_blas_threads():
            return map_in_parallel(function, items)

    locks = []
    try:
        locks = pool.submit(process_items_and_record_failure, min(pool.size, len(items)) - 1)
        process_items_and_record_failure()
        for lock in locks:
            lock.acquire()
    except BaseException as interruption:
        failures.append(interruption)
        # A worker that is still in a task must not write to the caller's arrays after this call has raised.
        # The locks are reentrant, so those acquired above do not block.
        for lock in locks:
            lock.acquire()
    if failures:
        # The first failure caused the others. A KeyboardInterrupt takes precedence, since callers may catch Exception.
        raise min(failures, key=lambda failure: isinstance(failure, Exception))
    return results


def add_in_order[Item](total: Floats, compute_term: Callable[[Item], Floats], items: Sequence[Item]) -> None:
    """Compute each item's term in the thread pool, and add the terms to `total` in the order of `items`.

    The round-off then does not depend on which thread finishes first.
    The number of terms in memory is bounded by a multiple of the number of threads.
    """
    max_pending = _MAX_PENDING_PER_THREAD * get_thread_count()
    pending_terms: dict[int, Floats] = {}
    next_index = 0
    condition = threading.Condition()

    def run_task(index: int) -> None:
        nonlocal next_index
        term = compute_term(items[index])
        with condition:
            pending_terms[index] = term
            while next_index in pending_terms:
                total[:] += pending_terms.pop(next_index)
                next_index += 1
            condition.notify_all()
            # `map_in_parallel` starts items in order, so task `next_index` is running in another thread, or has failed.
            while index - next_index >= max_pending:
                raise_if_cancelled()
                condition.wait(_POLL_INTERVAL)

    map_in_parallel(run_task, range(len(items)))
