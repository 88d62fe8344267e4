"""The routing of `sample_weight` and other metadata through `KernelSVCCV`."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from sklearn_perceptron_svm import KernelSVCCV
from tests.helpers.datasets import generate_blobs
from tests.helpers.search import assert_same_results, create_searches

X, Y = generate_blobs(150, n_classes=3, n_features=4)
WEIGHTS = np.random.default_rng(0).lognormal(size=150)
GROUPS = np.arange(150) % 8


@pytest.fixture
def _enable_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.usefixtures("_enable_routing")
@pytest.mark.parametrize("score_request", [True, False, "test_weight"])
@pytest.mark.parametrize("fit_request", [True, False, "fit_weight"])
@pytest.mark.parametrize("has_scorer", [True, False])
def test_metadata_routing_matches_grid_search(has_scorer, fit_request, score_request):
    scorer = make_scorer(accuracy_score).set_score_request(sample_weight=score_request) if has_scorer else None
    search, grid_search = create_searches(cv=GroupKFold(3), scoring=scorer)
    for consumer in (search, grid_search.estimator):
        consumer.set_fit_request(sample_weight=fit_request)
        if not has_scorer:
            consumer.set_score_request(sample_weight=score_request)
    metadata_by_request = {
        True: ("sample_weight", WEIGHTS),
        "fit_weight": ("fit_weight", GROUPS),
        "test_weight": ("test_weight", 1 / WEIGHTS),
    }
    metadata = dict(
        [("groups", GROUPS), *(metadata_by_request[alias] for alias in (fit_request, score_request) if alias)]
    )
    for estimator in (search, grid_search):
        make_pipeline(StandardScaler().set_fit_request(sample_weight=False), estimator).fit(X, Y, **metadata)
    assert_same_results(search, grid_search, atol=0.004)
    assert_allclose(
        *(cross_val_score(estimator, X, Y, cv=GroupKFold(2), params=metadata) for estimator in (search, grid_search))
    )


@pytest.mark.usefixtures("_enable_routing")
def test_scorers_receive_requested_metadata():
    def compute_gain(y, predicted, price, fee):
        return np.sum(price * (y == predicted)) - fee

    scoring = {
        "gain": make_scorer(compute_gain).set_score_request(price=True, fee=True),
        "plain": make_scorer(accuracy_score).set_score_request(sample_weight=False),
    }
    search, grid_search = create_searches(scoring=scoring, refit="gain")
    grid_search.estimator.set_fit_request(sample_weight=True)
    metadata = {"price": GROUPS.tolist(), "fee": 3}
    assert_same_results(
        *(estimator.fit(X, Y, sample_weight=GROUPS % 3, **metadata) for estimator in (search, grid_search))
    )
    assert search.score(X, Y, **metadata) == grid_search.score(X, Y, **metadata)


@pytest.mark.usefixtures("_enable_routing")
@pytest.mark.parametrize("scoring", [None, "f1_macro"])
@pytest.mark.parametrize("fit_request", [{}, {"sample_weight": False}])
def test_sample_weight_request_matches_grid_search_of_svc(scoring, fit_request):
    search = KernelSVCCV(Cs=[1, 10], gammas=[0.1], scoring=scoring).set_fit_request(**fit_request)
    expected = GridSearchCV(SVC(gamma=0.1, tol=1e-9).set_fit_request(**fit_request), {"C": [1, 10]}, scoring=scoring)
    pipelines = [make_pipeline(StandardScaler(), estimator) for estimator in (search, expected)]
    scores = [pipeline.fit(X, Y, sample_weight=WEIGHTS).score(X, Y, sample_weight=WEIGHTS) for pipeline in pipelines]
    assert_allclose(search.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], atol=0.004)
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.usefixtures("_enable_routing")
def test_automatic_request_can_be_disabled():
    search = KernelSVCCV(Cs=1, gammas=1)
    with sklearn.config_context(enable_metadata_auto_requests=False), pytest.raises(UnsetMetadataPassedError):
        search.fit(X, Y, WEIGHTS)
    with pytest.raises(UnsetMetadataPassedError):
        search.set_fit_request(sample_weight=None).fit(X, Y, WEIGHTS)


def test_fit_rejects_unrequested_metadata():
    search = KernelSVCCV(Cs=1, gammas=1)
    with pytest.raises(TypeError, match="enable_metadata_routing"):
        search.fit(X, Y, price=WEIGHTS)
    expected = search.fit(X, Y, WEIGHTS).best_score_
    with sklearn.config_context(enable_metadata_routing=True):
        assert search.fit(X, Y, WEIGHTS).best_score_ == expected
        with pytest.raises(TypeError, match="groups"):
            search.fit(X, Y, groups=GROUPS)
        assert make_pipeline(search).fit(X, Y, sample_weight=WEIGHTS)[-1].best_score_ == expected
        unset_scorer = make_scorer(accuracy_score).set_score_request(sample_weight=None)
        with pytest.raises(UnsetMetadataPassedError):
            search.set_params(scoring=unset_scorer).fit(X, Y, WEIGHTS)
