"""The groups of the two searches over C and gamma, and their jobs."""

from functools import partial

import numpy as np
from joblib.externals.loky import get_reusable_executor
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

from sklearn_perceptron_svm import KernelSVC, KernelSVCCV

from .cases import Case, Group
from .datasets import Dataset
from .jobs import Measurement, run_fastest_trial

N_JOBS = 2
_peer_results = {}  # in the process that runs the jobs, so that both groups share them


def build_small_grid(X):
    return {"C": [0.1, 1, 10, 100], "gamma": np.array([0.1, 0.3, 1, 3]) / X.shape[1]}


def build_guide_grid(X):
    """The grid of Hsu, Chang and Lin's "A Practical Guide to Support Vector Classification"."""
    return {"C": 2.0 ** np.arange(-5, 16, 2), "gamma": 2.0 ** np.arange(-15, 4, 2)}


def make_grid_search(svm, grid):
    return GridSearchCV(svm(), grid, n_jobs=N_JOBS)


def make_kernel_svc_cv(grid):
    return KernelSVCCV(Cs=grid["C"], gammas=grid["gamma"], n_jobs=N_JOBS)


def time_search(make_model, make_grid, split):
    """The accuracy is the best mean over the folds."""
    subsample = slice(None, None, len(split.y_train) // 300 + 1)  # The rows may be sorted by class.
    make_model(build_small_grid(split.X_train)).fit(
        split.X_train[subsample], split.y_train[subsample]
    )  # starts the workers
    result = run_fastest_trial(partial(make_model, make_grid(split.X_train)), split)
    get_reusable_executor().shutdown()
    return Measurement(result.fit_time, result.model.best_score_)


def time_peer_search(data, make_grid, split):
    key = data, make_grid.__name__, split.X_train.shape
    if key not in _peer_results:
        _peer_results[key] = time_search(partial(make_grid_search, SVC), make_grid, split)
    return _peer_results[key]


def build_search_case(make_model, data, make_grid):
    timed = {
        "ours": partial(time_search, make_model, make_grid),
        "GridSearchCV(SVC)": partial(time_peer_search, data, make_grid),
    }
    return Case(data, "the guide's 11 × 10" if make_grid is build_guide_grid else "4 × 4", timed)


SEARCHES = [
    (Dataset("digits"), build_small_grid),
    (Dataset("generated-wide", 2000), build_small_grid),
    (Dataset("generated-classes", 2500), build_small_grid),
    (Dataset("spambase"), build_small_grid),
    (Dataset("letter", 4000), build_small_grid),
    (Dataset("magic", 8000), build_small_grid),
    (Dataset("svmguide3", scaling="guide"), build_guide_grid),
    (Dataset("svmguide1", scaling="guide"), build_guide_grid),
    (Dataset("covtype-15k", 800), build_guide_grid),
]

GROUPS = [
    Group(
        "GridSearchCV(KernelSVC)",
        6,
        "",
        [build_search_case(partial(make_grid_search, KernelSVC), *settings) for settings in SEARCHES],
    ),
    Group("KernelSVCCV", 15, "", [build_search_case(make_kernel_svc_cv, *settings) for settings in SEARCHES]),
]
