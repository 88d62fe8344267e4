"""The comparison of `KernelSVCCV` with `GridSearchCV(KernelSVC())`."""

from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV

from sklearn_perceptron_svm import KernelSVC, KernelSVCCV

CS = [10, 0.1, 1000]
GAMMAS = [0.01, 0.3]


def create_searches(Cs=CS, gammas=GAMMAS, model=(), **search_parameters):
    """Return a `KernelSVCCV` and the equivalent `GridSearchCV`. `model` holds the parameters of the SVC."""
    search = KernelSVCCV(Cs=Cs, gammas=gammas, **dict(model), **search_parameters)
    grid = (
        {"C": Cs}
        if callable(search.kernel) or search.kernel in ("linear", "precomputed")
        else {"C": Cs, "gamma": gammas}
    )
    return search, GridSearchCV(KernelSVC(**dict(model)), grid, **search_parameters)


def assert_same_results(search, grid_search, atol=1e-12):
    """Assert that `cv_results_` agree. With `atol` above the default, only the mean scores are compared."""
    assert list(search.cv_results_) == list(grid_search.cv_results_)
    assert search.cv_results_["params"] == grid_search.cv_results_["params"]
    for name in search.cv_results_:
        if "_test_" in name and (atol <= 1e-12 or name.startswith("mean")):
            assert_allclose(search.cv_results_[name], grid_search.cv_results_[name], atol=atol)
