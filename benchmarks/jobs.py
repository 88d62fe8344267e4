"""The timed jobs. Each takes a `Split` last, and returns a `Measurement`."""

import os
import subprocess
import sys
import tempfile
import timeit
from time import perf_counter
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from joblib.externals.loky import process_executor
from numba.core.event import install_recorder
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel

from sklearn_perceptron_svm._kernels.kernel import Kernel, compute_scale_gamma
from sklearn_perceptron_svm.comparison import compute_dual_objective, run_trial


class Measurement(NamedTuple):
    seconds: float
    accuracy: float | None = None
    objective: float | None = None
    note: str = ""
    is_comparable: bool = True  # whether it reached the accuracy that the ratio requires
    columns: dict[str, str] | None = None  # further cells of its table row, by heading


def _disable_worker_recycling():
    process_executor._MAX_MEMORY_LEAK_SIZE = np.inf  # Else loky replaces a worker that grows, with all it has loaded.


def start_worker():
    return process_executor.ProcessPoolExecutor(1, initializer=_disable_worker_recycling)


def run_fastest_trial(make_model, split):
    """The fastest of several quick fits, or one slow fit. One that had to compile does not count."""
    with install_recorder("numba:compile") as compilations:
        first = run_trial(make_model(), split)
    if compilations.buffer:
        first = run_trial(make_model(), split)
    times = [first.fit_time]
    # Repeat a fit of under 2 s once, one of under 1 s in all up to five times, and any fit until 0.1 s is spent.
    while sum(times) < (2 if len(times) < 2 else 1 if len(times) < 5 else 0.1):
        model = make_model()
        start_time = perf_counter()
        model.fit(split.X_train, split.y_train)
        times.append(perf_counter() - start_time)
    return first._replace(fit_time=min(times))


def time_fit(make_model, split):
    result = run_fastest_trial(make_model, split)
    return Measurement(result.fit_time, result.accuracy)


def time_svm_fit(make_model, split):
    if make_model().kernel == "precomputed":
        split = split._replace(X_train=rbf_kernel(split.X_train), X_test=rbf_kernel(split.X_test, split.X_train))
    result = run_fastest_trial(make_model, split)
    X = sp.csr_array(split.X_train) if sp.issparse(split.X_train) else split.X_train
    gamma = compute_scale_gamma(X, np.ones(X.shape[0])) if result.model.gamma == "scale" else result.model.gamma
    kernel = Kernel(result.model.kernel, gamma, 3, 0.0)
    return Measurement(result.fit_time, result.accuracy, compute_dual_objective(result.model, kernel, X))


def time_linear_fit(make_model, split):
    """The objective is ½‖w‖² + C·Σ hinge. With more than two classes the peers pose different problems: none."""
    result = run_fastest_trial(make_model, split)
    model = result.model
    if len(model.classes_) > 2:
        return Measurement(result.fit_time, result.accuracy)
    w = np.ravel(model.coef_.toarray() if sp.issparse(model.coef_) else model.coef_)
    margins = np.where(split.y_train == model.classes_[1], 1, -1) * (split.X_train @ w + model.intercept_[0])
    return Measurement(result.fit_time, result.accuracy, w @ w / 2 + model.C * np.maximum(1 - margins, 0).sum())


def time_probability_fit(make_model, split):
    result = run_fastest_trial(make_model, split)
    loss = log_loss(split.y_test, result.model.predict_proba(split.X_test), labels=result.model.classes_)
    return Measurement(result.fit_time, result.accuracy, loss)


def time_method(make_model, method, n_rows, split):
    model = make_model().fit(split.X_train, split.y_train)
    rows = np.arange(n_rows) % len(split.y_test)
    X = split.X_test[rows]
    seconds = min(timeit.repeat(lambda: getattr(model, method)(X), number=1, repeat=200 if n_rows == 1 else 3))
    return Measurement(seconds, model.score(split.X_test, split.y_test))


def time_start_up(import_line, is_first_run, split):
    """Time a whole script that imports an estimator as M and fits it. A first run has an empty compilation cache."""
    script = f"from sklearn.datasets import load_breast_cancer as load\n{import_line}\nM().fit(*load(return_X_y=True))"

    def run_script(**settings):
        settings["PYTHONDONTWRITEBYTECODE"] = ""  # Python's own bytecode is cached, as it is in an installed package.
        start_time = perf_counter()
        subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
        return perf_counter() - start_time

    if not is_first_run:
        return Measurement(min(run_script() for _ in range(3)))
    with tempfile.TemporaryDirectory() as empty_directory:
        return Measurement(run_script(NUMBA_CACHE_DIR=empty_directory))
