"""`map_in_parallel` and `limit_blas_threads`: thread counts, BLAS limits, errors and cleanup."""

import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import cvxopt.solvers
import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

from sklearn_perceptron_svm import KernelSVC, Perceptron, SigmoidNeuron
from sklearn_perceptron_svm._utils import parallel
from sklearn_perceptron_svm._utils.parallel import (
    get_thread_count,
    limit_blas_threads,
    map_in_parallel,
    raise_if_cancelled,
)
from tests.helpers.datasets import generate_blobs
from tests.helpers.processes import start_python, wait_for_output
from tests.helpers.threads import create_mock_library

parametrize_estimators = pytest.mark.parametrize("Estimator", [KernelSVC, Perceptron, SigmoidNeuron])


def get_blas_limits():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def count_worker_threads():
    """Return the number of distinct threads on which `map_in_parallel` runs its tasks."""

    def get_thread_id(_):
        time.sleep(0.02)
        return threading.get_ident()

    return len(set(map_in_parallel(get_thread_id, range(12))))


def run_on_every_thread(function):
    """Call `function` once on each thread of the pool, and return the results."""
    count = get_thread_count()
    barrier = threading.Barrier(count, timeout=30)
    return map_in_parallel(lambda _: (barrier.wait(), function())[1], range(count))


def run_overlapping_limits(get_limits):
    """Enter `limit_blas_threads` in one thread and then in a second, and exit in the same order.

    Return `get_limits()` of both threads after the first exit, the second thread's `get_thread_count()` at that time,
    and `get_limits()` of both threads after the second exit.
    """
    contexts = limit_blas_threads(), limit_blas_threads()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(contexts[0].__enter__).result()
        second.submit(contexts[1].__enter__).result()
        first.submit(contexts[0].__exit__, None, None, None).result()
        limits_between = [thread.submit(get_limits).result() for thread in (first, second)]
        thread_count = second.submit(get_thread_count).result()
        second.submit(contexts[1].__exit__, None, None, None).result()
        return limits_between, thread_count, [thread.submit(get_limits).result() for thread in (first, second)]


class SlowSequence(list):
    """A list that releases the GIL during each read, to expose the races of free-threaded Python."""

    def __getitem__(self, index):
        time.sleep(0.001)
        return super().__getitem__(index)

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))


@parametrize_estimators
def test_concurrent_fits_agree_and_restore_global_state(Estimator, capfd):
    X, y = generate_blobs(2500, n_classes=3, n_features=10)
    expected = Estimator().fit(X, y).decision_function(X)

    def get_global_state():
        return threadpool_info(), dict(cvxopt.solvers.options), threading.active_count()

    before = get_global_state()
    with ThreadPoolExecutor(3) as pool:
        for scores in pool.map(lambda _: Estimator().fit(X, y).decision_function(X), range(9)):
            assert_allclose(scores, expected, atol=1e-9)
    assert get_global_state() == before
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("limit", [1, 2])
def test_threadpool_limits_sets_thread_count(limit):
    with threadpool_limits(limit):
        assert count_worker_threads() == get_thread_count() == min(limit, joblib.cpu_count())


def test_overlapping_limits_restore_blas_thread_count():
    # This thread holds threadpoolctl's exclusive right to set OpenBLAS's limit.
    with threadpool_limits(2), ThreadPoolExecutor(1) as executor:
        before = executor.submit(get_blas_limits).result()
        limits_between, _, after = run_overlapping_limits(get_blas_limits)
    assert set(limits_between[1]) <= {1}
    assert after == [before, before]


def test_other_thread_can_limit_blas_after_fit():
    def get_limited_blas_limits():
        with threadpool_limits(1):
            return get_blas_limits()

    Perceptron().fit(*generate_blobs())
    count_worker_threads()
    with ThreadPoolExecutor(1) as executor:
        assert set(executor.submit(get_limited_blas_limits).result()) <= {1}


def test_process_wide_blas_limit_is_restored_on_last_exit(mock_host):
    blas = create_mock_library(3)
    mock_host(blas)
    assert run_overlapping_limits(blas.get_num_threads) == ([1, 1], 3, [3, 3])


def test_blas_limit_set_inside_context_is_kept(mock_host):
    blas = create_mock_library(3)
    mock_host(blas)
    with limit_blas_threads():
        blas.set_num_threads(5)
    assert blas.num_threads == 5


@pytest.mark.parametrize("library_options", [{"layer": "openmp"}, {"internal_api": "mkl", "layer": "intel"}])
def test_thread_local_blas_limit_is_set_on_each_thread(mock_host, library_options):
    blas = create_mock_library(3, per_thread=True, **library_options)
    mock_host(blas)
    assert run_on_every_thread(blas.get_num_threads) == [1, 1, 1]
    assert blas.num_threads == 3
    assert run_overlapping_limits(blas.get_num_threads) == ([3, 1], 3, [3, 3])


def test_thread_count_without_blas_follows_cores_and_other_limits(mock_host, monkeypatch):
    mock_host(create_mock_library(1, layer="disabled"), n_cores=3)
    assert run_on_every_thread(lambda: "ran") == ["ran"] * 3
    mock_host(create_mock_library(2, user_api="openmp"), n_cores=3)
    assert get_thread_count() == 2
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", "1")
    assert count_worker_threads() == 1


def test_cpu_quota_limits_thread_count():
    # joblib reads LOKY_MAX_CPU_COUNT along with the container's CPU quota.
    script = f"from {parallel.__name__} import {get_thread_count.__name__} as get_count; print(get_count())"
    assert wait_for_output(start_python(script, env=os.environ | {"LOKY_MAX_CPU_COUNT": "1"})) == ("1\n", "")


def test_nested_map_in_parallel_is_serial_unless_outer_has_one_task(mock_host):
    mock_host(create_mock_library(3))
    assert run_on_every_thread(lambda: (get_thread_count(), count_worker_threads())) == [(1, 1)] * 3
    assert map_in_parallel(lambda _: get_thread_count(), ["only task"]) == [3]


def test_worker_threads_start_lazily_are_reused_and_exit(mock_host):
    mock_host(create_mock_library(3))
    before = threading.active_count()
    with limit_blas_threads():
        assert threading.active_count() == before
        assert len({thread for _ in range(5) for thread in run_on_every_thread(threading.current_thread)}) == 3
        for n in range(300):
            assert map_in_parallel(abs, range(0, -(n % 7), -1)) == list(range(n % 7))
    assert threading.active_count() == before


def test_worker_threads_inherit_errstate_and_release_results(mock_host):
    mock_host(create_mock_library(3))
    with limit_blas_threads(), np.errstate(over="raise"):
        assert run_on_every_thread(lambda: np.geterr()["over"]) == ["raise"] * 3
        references = [weakref.ref(array) for array in run_on_every_thread(lambda: np.ones(3))]
        assert [reference() for reference in references] == [None] * 3


def test_map_in_parallel_runs_serially_when_threads_cannot_start(mock_host, monkeypatch):
    def raise_start_error(_):
        raise RuntimeError("can't start new thread")

    mock_host(create_mock_library(3))
    monkeypatch.setattr(threading.Thread, "start", raise_start_error)
    assert map_in_parallel(abs, [-1, -2, -3]) == [1, 2, 3]


def test_fit_and_map_in_parallel_work_after_main_thread_exits():
    script = f"""
import threading
from {parallel.__name__} import {map_in_parallel.__name__} as map_in_parallel
def fit_after_main_thread():
    threading.main_thread().join()
    print(Perceptron(max_iter=3).fit(X, y).predict(X).shape, map_in_parallel(abs, [-1, -2]))
threading.Thread(target=fit_after_main_thread).start()
"""
    assert wait_for_output(start_python(script))[0] == "(3000,) [1, 2]\n"


def test_map_in_parallel_raises_worker_error_and_remains_usable(mock_host):
    def raise_or_wait():
        if threading.current_thread() is not threading.main_thread():
            raise KeyError("worker error")
        while True:
            raise_if_cancelled()
            time.sleep(0.001)

    blas = create_mock_library(3)
    mock_host(blas)
    with limit_blas_threads():
        with pytest.raises(KeyError, match="worker error"):
            run_on_every_thread(raise_or_wait)
        assert run_on_every_thread(lambda: "ran") == ["ran"] * 3
    assert blas.num_threads == 3


def test_map_in_parallel_cancels_remaining_tasks_after_error():
    results = []

    def run_task(item):
        time.sleep(0.01)
        results.append(1 / (item - 3))

    with pytest.raises(ZeroDivisionError):
        map_in_parallel(run_task, range(1000))
    assert len(results) < 500


def test_map_in_parallel_runs_each_task_once(mock_host):
    mock_host(create_mock_library(4))
    calls = []
    results = map_in_parallel(lambda item: calls.append(item) or item, SlowSequence(range(200)))
    assert results == sorted(calls) == list(range(200))


def test_interrupted_map_in_parallel_waits_for_running_tasks(mock_host):
    has_started = threading.Event()
    is_interrupted = threading.Event()
    finished = []
    submit = parallel._ThreadPool.submit

    def raise_interrupt():
        is_interrupted.set()
        raise KeyboardInterrupt

    def submit_and_interrupt_first_wait(pool, job, n_workers):
        (lock,) = submit(pool, job, n_workers)
        has_started.wait(30)
        return [SimpleNamespace(acquire=lambda: lock.acquire() if is_interrupted.is_set() else raise_interrupt())]

    def run_task(index):
        if index == 0:
            has_started.set()
            is_interrupted.wait(30)
            time.sleep(0.05)
        finished.append(index)

    mock_host(create_mock_library(2))
    with patch.object(parallel._ThreadPool, "submit", submit_and_interrupt_first_wait), limit_blas_threads():
        with pytest.raises(KeyboardInterrupt):
            map_in_parallel(run_task, range(2))
        assert finished == [1, 0]
