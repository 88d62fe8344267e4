"""The interface of `KernelSVCCV`: its grid, scorers, refit and attributes."""

import pickle
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import RFE
from sklearn.metrics import accuracy_score, f1_score, make_scorer, roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_perceptron_svm import KernelSVC, KernelSVCCV, svm_cv
from tests.helpers.datasets import generate_blobs
from tests.helpers.memory import measure_peak_megabytes
from tests.helpers.search import GAMMAS

X, Y = generate_blobs(150, n_classes=3, n_features=4)
WEIGHTS = np.random.default_rng(0).lognormal(size=150)
GROUPS = np.arange(150) % 8


class RecordingSplitter(KFold):
    def split(self, X, y=None, groups=None):
        self.arguments = X, y, groups
        return super().split(X)


def test_search_calls_svc_fit_only_for_refit():
    with patch.object(KernelSVC, "fit", autospec=True, side_effect=KernelSVC.fit) as fit:
        search = KernelSVCCV(Cs=[1, 10], gammas=GAMMAS, scoring=["accuracy", "roc_auc"], refit="roc_auc").fit(X, Y > 0)
    assert fit.call_count == 1
    assert search.kkt_violation_.max() < 1e-6


def test_default_grid_adapts_to_feature_scale():
    unscaled = KernelSVCCV().fit(X, Y)
    scaled = KernelSVCCV().fit(1024 * X, Y)
    assert_allclose(scaled.cv_results_["mean_test_score"], unscaled.cv_results_["mean_test_score"])
    assert scaled.gamma_ == pytest.approx(unscaled.gamma_ / 1024**2)
    assert {"C": 1.0, "gamma": KernelSVC().fit(X, Y).gamma_} in unscaled.cv_results_["params"]


def test_search_works_as_last_pipeline_step():
    pipeline = make_pipeline(StandardScaler(), KernelSVCCV(Cs=2, gammas=2)).fit(X * [1, 1, 1e4, 1], Y)
    assert pipeline.score(X * [1, 1, 1e4, 1], Y) > 0.7


def test_scorer_receives_fitted_model_and_dataframe():
    frame = pd.DataFrame(X, columns=list("abcd"))

    def check_and_score(model, rows, y):
        assert_allclose(model.decision_function(rows), model.decision_function(rows[::-1])[::-1], atol=2e-3)
        assert list(rows) == list(model.feature_names_in_)
        assert model.support_.max() < len(frame) - len(rows)
        assert not hasattr(model, "predict_proba")
        return -len(model.support_)

    with pytest.warns(UserWarning, match="takes no sample_weight"):
        search = KernelSVCCV(Cs=[1e-3, 10], gammas=1, scoring=check_and_score).fit(frame, Y, np.ones(len(Y)))
    assert search.C_ == 10


@pytest.mark.parametrize("kernel", ["rbf", "sigmoid", "precomputed"])
@pytest.mark.parametrize(
    ("make_matrix", "make_vector"),
    [
        (pd.DataFrame, lambda values: pd.Series(values, index=np.arange(len(values))[::-1])),
        (pl.DataFrame, pl.Series),
        (np.ndarray.tolist, np.ndarray.tolist),
        (np.float32, np.asarray),
    ],
    ids=["pandas", "polars", "list", "float32"],
)
def test_splitter_and_scorer_receive_input_container_types(make_matrix, make_vector, kernel):
    features = rbf_kernel(X) if kernel == "precomputed" else X
    labels = np.array(["a", "b", "c"])[Y]
    inputs = make_matrix(features), make_vector(labels), make_vector(WEIGHTS), make_vector(GROUPS)
    calls = []

    def score_and_record(model, X_test, y_test, sample_weight):
        calls.append((X_test, y_test, sample_weight))
        return accuracy_score(y_test, model.predict(X_test), sample_weight=sample_weight)

    splitter = RecordingSplitter(2)
    search = KernelSVCCV(Cs=[1], gammas=[0.1], kernel=kernel, cv=splitter, scoring=score_and_record).fit(*inputs)
    assert list(map(id, splitter.arguments)) == [id(inputs[0]), id(inputs[1]), id(inputs[3])]
    assert list(map(type, calls[1])) == list(map(type, inputs[:3]))
    X_test, y_test, test_weights = calls[1]
    assert_allclose(X_test, features[75:, :75], rtol=1e-6, atol=1e-30)
    assert_array_equal(y_test, labels[75:])
    assert_array_equal(test_weights, WEIGHTS[75:])
    expected = KernelSVCCV(Cs=[1], gammas=[0.1], kernel=kernel, cv=KFold(2)).fit(features, labels, WEIGHTS)
    assert search.best_score_ == pytest.approx(expected.best_score_, abs=0.004)


def test_predict_during_refit_uses_one_model():
    search = KernelSVCCV(Cs=1, gammas=1, warm_start=True).fit(X, Y)
    expected = search.decision_function(X)

    class RefittingArray:
        def __array__(self, dtype=None, copy=None):
            search.fit(X, Y > 0)
            return X

    assert_array_equal(search.decision_function(RefittingArray()), expected)
    assert len(search.classes_) == 2


def test_score_during_refit_uses_one_model(monkeypatch):
    def score_by_class_count(model, X_test, y_test):
        return {"score": 1.0} if len(model.classes_) == 2 else {"first": 2.0, "second": 3.0}

    search = KernelSVCCV(Cs=1, gammas=1, scoring=score_by_class_count, refit=lambda results: 0).fit(X, Y)

    def refit_and_get_scorers(scoring):
        monkeypatch.undo()
        search.fit(X, Y > 0)
        return svm_cv.build_scorers(scoring)

    monkeypatch.setattr(svm_cv, "build_scorers", refit_and_get_scorers)
    assert search.score(X, Y) == {"first": 2.0, "second": 3.0}
    assert search.score(X, Y) == 1.0


def test_score_follows_scoring_and_refit():
    y = Y > 0
    scoring = {"area": "roc_auc", "f": make_scorer(f1_score)}
    search = KernelSVCCV(Cs=2, gammas=2, scoring="roc_auc").fit(X, y)
    assert search.score(X, y, WEIGHTS) == roc_auc_score(y, search.decision_function(X), sample_weight=WEIGHTS)
    assert search.scorer_(search, X, y) == search.score(X, y)
    assert not search.multimetric_
    search.set_params(scoring=scoring, refit="f").fit(X, y)
    assert search.score(X, y) == f1_score(y, search.predict(X))
    assert (search.multimetric_, list(search.scorer_)) == (True, ["area", "f"])
    search.set_params(refit=lambda results: 3).fit(X, y)
    assert (search.C_, list(search.score(X, y))) == (1000, ["area", "f"])
    assert not hasattr(search, "best_score_")


def test_search_without_refit_has_no_model():
    search = KernelSVCCV(Cs=2, gammas=["auto", 1]).fit(X, Y)
    best_params = search.best_params_
    assert search.set_params(refit=False).fit(X, Y).best_params_ == best_params
    assert not any(hasattr(search, name) for name in ("best_estimator_", "predict", "support_", "C_"))
    assert [type(parameters["gamma"]) for parameters in search.cv_results_["params"]] == [str, float] * 2


def test_search_exposes_attributes_of_best_estimator():
    search = KernelSVCCV(Cs=2, kernel="linear", probability=True).fit(pd.DataFrame(X, columns=list("abcd")), Y)
    for name in ["coef_", *(name for name in vars(search.best_estimator_) if name.endswith("_"))]:
        assert_array_equal(getattr(search, name), getattr(search.best_estimator_, name))
    search.intercept_ = np.full(3, 1e6)
    assert not pickle.loads(pickle.dumps(search)).predict(pd.DataFrame(X, columns=list("abcd"))).any()
    X_noisy = np.c_[np.random.default_rng(0).normal(size=(150, 2)), Y + X[:, 0] / 10]
    assert RFE(KernelSVCCV(Cs=2, kernel="linear"), n_features_to_select=1).fit(X_noisy, Y).support_[2]


def test_refit_warns_when_tol_is_missed():
    with pytest.warns(ConvergenceWarning, match="KKT violation"):
        KernelSVCCV(Cs=[10, 1000], gammas=2, tol=1e-18).fit(X, Y)


def test_search_memory_does_not_scale_with_pairs_times_rows():
    rows, y = generate_blobs(6000, n_classes=90, n_features=10)
    search = KernelSVCCV(Cs=[1], gammas=[0.1], cv=2, cache_size=20, refit=False)
    search.fit(X, Y)
    fold_score_bytes = 8 * (len(y) // 2) * (90 * 89 // 2)  # One float64 for each test row and each pair of classes.
    assert measure_peak_megabytes(lambda: search.fit(rows, y)) < fold_score_bytes / 2**20


@pytest.mark.parametrize(
    "parameters",
    [
        {"Cs": 0},
        {"Cs": []},
        {"Cs": [1, -1]},
        {"Cs": ["scale"]},
        {"gammas": ["large"]},
        {"gammas": "scale"},
        {"gammas": [np.inf]},
        {"scoring": []},
        {"scoring": ["f1", "f1"]},
        {"refit": True, "scoring": ["f1"]},
        {"refit": 0.5},
        {"error_score": "ignore"},
        {"n_jobs": 0},
        {"cv": []},
    ],
    ids=str,
)
def test_fit_rejects_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        KernelSVCCV(**parameters).fit(X, Y)
