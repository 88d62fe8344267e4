"""The estimators inside scikit-learn's searches, ensembles and metadata routing."""

import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import linear_model, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_wine
from sklearn.ensemble import BaggingClassifier, StackingClassifier
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.metadata_routing import get_routing_for_object

from sklearn_perceptron_svm import (
    KernelNuSVC,
    KernelNuSVR,
    KernelOneClassSVM,
    KernelSVC,
    KernelSVR,
    Perceptron,
    SigmoidNeuron,
)
from tests.helpers.datasets import generate_blobs

parametrize_estimators = pytest.mark.parametrize("Estimator", [KernelSVC, Perceptron, SigmoidNeuron])


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (KernelSVC(), {"kernelsvc__C": [1e-3, 10]}),
        (SigmoidNeuron(), {"sigmoidneuron__C": [1e-6, 10]}),
        (Perceptron(), {"perceptron__class_weight": [{0: 0, 1: 1, 2: 1}, None]}),
    ],
)
def test_parallel_grid_search_selects_better_parameters(model, grid):
    search = GridSearchCV(make_pipeline(StandardScaler(), model), grid, n_jobs=2)
    search.fit(*load_wine(return_X_y=True, as_frame=True))
    assert search.best_index_ == 1
    assert search.best_score_ > 0.94


@parametrize_estimators
@pytest.mark.parametrize(
    "wrap",
    [
        CalibratedClassifierCV,
        lambda model: BaggingClassifier(model, n_estimators=3, random_state=0),
        lambda model: StackingClassifier([("model", model)], SigmoidNeuron()),
    ],
)
def test_meta_estimators_accept_estimator(Estimator, wrap):
    X, y = generate_blobs(150, n_classes=3, gap=5)
    assert wrap(Estimator()).fit(X, y).score(X, y) > 0.95


@parametrize_estimators
def test_routed_sample_weight_reaches_fit(Estimator):
    X, y = generate_blobs(90, n_classes=3, gap=8)
    with sklearn.config_context(enable_metadata_routing=True):
        model = Estimator().set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        scores = cross_validate(model, X, y, cv=3, params={"sample_weight": y > 0})["test_score"]
    assert_allclose(scores, 2 / 3)


@pytest.mark.parametrize(
    ("model", "equivalent"),
    [
        (Perceptron(), linear_model.Perceptron()),
        (SigmoidNeuron(), linear_model.SGDClassifier()),  # LogisticRegression has no partial_fit.
        (KernelSVC(), svm.SVC()),
        (KernelNuSVC(), svm.NuSVC()),
        (KernelSVR(), svm.SVR()),
        (KernelNuSVR(), svm.NuSVR()),
        (KernelOneClassSVM(), svm.OneClassSVM()),
    ],
    ids=repr,
)
def test_sample_weight_request_matches_sklearn_equivalent(model, equivalent):
    with sklearn.config_context(enable_metadata_routing=True):
        assert get_routing_for_object(model).consumes("fit", ["sample_weight"]) == {"sample_weight"}
        for method in "fit", "partial_fit", "score", "fit_predict":
            expected = get_routing_for_object(equivalent).consumes(method, ["sample_weight"])
            assert get_routing_for_object(model).consumes(method, ["sample_weight"]) == expected


@parametrize_estimators
def test_routed_sample_weight_needs_no_explicit_request(Estimator):
    X, y = generate_blobs(90, n_classes=3, gap=8)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(Estimator()).fit(X, y, sample_weight=y > 0)
        assert pipeline.score(X, y, sample_weight=y > 0) == 1
    assert 0 not in pipeline.predict(X)
