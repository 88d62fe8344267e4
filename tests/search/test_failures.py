"""`KernelSVCCV` when a fit or a scorer raises an exception."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import FitFailedWarning

from sklearn_perceptron_svm import KernelSVCCV
from tests.helpers.datasets import generate_blobs

X, Y = generate_blobs(150, n_classes=3, n_features=4)


@pytest.mark.parametrize("error_score", [np.nan, -1])
@pytest.mark.parametrize(
    ("model", "Cs", "gammas"), [({"kernel": "linear"}, [np.inf, 1], 1), ({"kernel": "poly"}, [1], [1e200, 0.1])]
)
def test_failed_candidate_gets_error_score_and_last_rank(model, Cs, gammas, error_score):
    search = KernelSVCCV(Cs=Cs, gammas=gammas, cv=3, error_score=error_score, **model)
    with pytest.warns(FitFailedWarning, match="3 fits failed"):
        search.fit(X, Y)
    assert_array_equal(search.cv_results_["rank_test_score"], [2, 1])
    assert_array_equal(search.cv_results_["mean_test_score"][0], error_score)
    with pytest.raises(ValueError, match=r"not separable|overflow"):
        search.set_params(error_score="raise").fit(X, Y)


def test_failure_in_one_fold_does_not_affect_other_folds():
    rows = np.arange(12.0)[:, None]
    y = np.array([1, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1])
    folds = [(np.arange(1, 11), [11]), (np.arange(11), [11])]
    with pytest.warns(FitFailedWarning):
        search = KernelSVCCV(Cs=[np.inf], kernel="linear", cv=folds, error_score=0, refit=False).fit(rows, y)
    assert search.best_score_ == 0.5


def test_failing_scorer_does_not_affect_other_scorers():
    scoring = {"plain": "accuracy", "failing": lambda model, X, y: 1 / (model.C - 1)}
    with pytest.warns(UserWarning, match="5 × ZeroDivisionError"):
        search = KernelSVCCV(Cs=[1, 2], gammas=1, scoring=scoring, refit="failing").fit(X, Y)
    assert search.C_ == 2
    assert search.cv_results_["mean_test_plain"].min() > 0.5


def test_search_raises_original_error_when_all_fits_fail():
    with pytest.raises(ValueError, match="not separable"):
        KernelSVCCV(Cs=[np.inf], kernel="linear", error_score=0).fit(X, Y)
