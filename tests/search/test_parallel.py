"""`KernelSVCCV` on joblib's backends."""

import multiprocessing
import threading
import time
from unittest.mock import patch

import joblib
import numpy as np
import pytest
from dask.distributed import Client, LocalCluster, get_worker
from numpy.testing import assert_array_equal

from sklearn_perceptron_svm import KernelSVCCV
from sklearn_perceptron_svm._svm.dataset import TrainingSet
from tests.helpers.datasets import generate_blobs
from tests.helpers.search import CS

X, Y = generate_blobs(150, n_classes=3, n_features=4)


def test_error_in_one_worker_stops_other_workers():
    calls = []
    has_started = threading.Event()

    def score_or_raise(model, X, y):
        if model.gamma == 1:
            has_started.wait(30)
            raise KeyError
        has_started.set()
        calls.append(time.sleep(0.01))
        return 0.0

    search = KernelSVCCV(Cs=200, gammas=[1, 2], cv=2, scoring=score_or_raise, n_jobs=2, error_score="raise")
    with pytest.raises(KeyError):
        search.fit(*generate_blobs(60))
    time.sleep(0.5)
    call_count = len(calls)
    time.sleep(0.3)
    assert len(calls) == call_count < 400


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("backend", ["sequential", "threading", "loky", "multiprocessing"])
def test_every_backend_gives_same_scores_and_one_progress_bar(backend, capsys):
    expected = KernelSVCCV(Cs=2, gammas=3).fit(X, Y).cv_results_["mean_test_score"]
    with joblib.parallel_config(backend):
        search = KernelSVCCV(Cs=2, gammas=3, verbose=True, n_jobs=2).fit(X, Y)
    assert_array_equal(search.cv_results_["mean_test_score"], expected)
    output = capsys.readouterr().err
    assert output.count("\n") == 1
    assert "30/30" in output


@pytest.mark.parametrize(("n_jobs", "configured_n_jobs"), [(2, 1), (None, 2)])
def test_n_jobs_uses_threads_in_daemonic_process(n_jobs, configured_n_jobs, monkeypatch):
    barrier = threading.Barrier(2, timeout=30)

    def wait_for_other_worker(model, X_test, y_test):
        return barrier.wait()

    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    search = KernelSVCCV(Cs=1, gammas=2, cv=2, scoring=wait_for_other_worker, error_score="raise", n_jobs=n_jobs)
    with joblib.parallel_config(n_jobs=configured_n_jobs):
        assert search.fit(X, Y).cv_results_["mean_test_score"].sum() == 1


def test_workers_do_not_share_random_state():
    random_state = np.random.RandomState(0)
    search = KernelSVCCV(Cs=1, gammas=[0.1, 0.1], probability=True, scoring="neg_log_loss", n_jobs=2)
    first, second = search.set_params(random_state=random_state).fit(X, Y).cv_results_["mean_test_score"]
    assert first == second


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")  # Dask emits these.
def test_dask_backend_serializes_training_set_once():
    def score_on_worker(model, rows, y):
        get_worker()  # Raises outside a Dask worker.
        return model.score(rows, y)

    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    serializations = []
    count_serializations = patch.object(
        TrainingSet, "__getstate__", lambda data: serializations.append(1) or vars(data)
    )
    with cluster, Client(cluster), joblib.parallel_config("dask"), count_serializations:
        distributed = KernelSVCCV(Cs=CS, gammas=8, scoring=score_on_worker).fit(X, Y)
    local = KernelSVCCV(Cs=CS, gammas=8).fit(X, Y)
    assert_array_equal(distributed.cv_results_["mean_test_score"], local.cv_results_["mean_test_score"])
    assert 1 <= len(serializations) <= 3  # There are 8 tasks, and Dask tries three picklers in turn.
