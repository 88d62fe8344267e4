"""Fits and parallel maps in a forked process."""

import os
import signal
import threading

from threadpoolctl import threadpool_info

from sklearn_perceptron_svm._utils import blas_threads
from sklearn_perceptron_svm._utils.parallel import limit_blas_threads, map_in_parallel
from tests.helpers.processes import posix_only, start_python, wait_for_output


def fork_while_lock_is_held():
    """Fork while another thread limits BLAS and holds the limit's lock. This ends the process that calls it."""
    original_limits = threadpool_info()
    context = limit_blas_threads()
    thread = threading.Thread(target=lambda: (context.__enter__(), blas_threads._process_limits.lock.acquire()))
    thread.start()
    thread.join()

    if os.fork() == 0:
        signal.alarm(60)  # End the child if it deadlocks.
        print(map_in_parallel(abs, [-1, -2]), threadpool_info() == original_limits, flush=True)
        os._exit(0)
    os.wait()
    os._exit(0)


@posix_only
def test_fit_works_after_fork():
    script = """
import multiprocessing
def fit_and_score(Estimator):
    return Estimator().fit(X, y).score(X, y)
estimators = [KernelSVC, Perceptron, SigmoidNeuron]
expected = list(map(fit_and_score, estimators))
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(fit_and_score, estimators) == expected)
"""
    assert wait_for_output(start_python(script))[0] == "True\n"


@posix_only
def test_fork_resets_blas_limit_held_by_another_thread():
    script = f"from {__name__} import {fork_while_lock_is_held.__name__} as main; main()"
    assert wait_for_output(start_python(script))[0] == "[1, 2] True\n"
