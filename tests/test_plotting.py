"""The displays of `sklearn_perceptron_svm.plotting`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_perceptron_svm import (
    KernelNuSVC,
    KernelNuSVR,
    KernelOneClassSVM,
    KernelSVC,
    KernelSVCCV,
    KernelSVR,
    Perceptron,
    SigmoidNeuron,
)
from sklearn_perceptron_svm.plotting._learning import LossCurveDisplay
from sklearn_perceptron_svm.plotting._margin import MarginDisplay
from sklearn_perceptron_svm.plotting._search import SearchDisplay
from sklearn_perceptron_svm.plotting._tube import TubeDisplay
from tests.helpers.datasets import generate_blobs, generate_sine_data


@pytest.mark.parametrize("Estimator", [Perceptron, SigmoidNeuron, KernelSVC])
def test_margin_display_contours_match_decision_function(Estimator):
    X, y = generate_blobs()
    X = 100 * X + 5
    model = make_pipeline(StandardScaler(), Estimator()).fit(X, y)
    display = MarginDisplay.from_estimator(model, X, y)
    assert len(display.margins_) == (Estimator is KernelSVC)
    for contours in display.boundaries_ + display.margins_:
        for level, path in zip(contours.levels, contours.get_paths(), strict=True):
            assert_allclose(model.decision_function(path.vertices), level, atol=1e-2)


def test_margin_display_separates_free_and_bounded_support_vectors():
    X, y = generate_blobs()
    model = KernelSVC(kernel="linear").fit(X, y, np.linspace(0.1, 2, len(y)))
    display = MarginDisplay.from_estimator(model, X[:10], y[:10])
    free, bounded = (np.asarray(markers.get_offsets()) for markers in (display.free_, display.bounded_))
    assert len(free) + len(bounded) == len(model.support_)
    assert_allclose(abs(model.decision_function(free)), 1, atol=1e-6)
    assert not np.isclose(abs(model.decision_function(bounded)), 1).any()


@pytest.mark.parametrize("model", [SigmoidNeuron(), KernelSVCCV(Cs=1, gammas=1)])
def test_margin_display_accepts_string_labels_and_feature_names(model):
    X, y = generate_blobs(90, n_classes=3, gap=5)
    X = pd.DataFrame(X, columns=["width", "height"])
    y = np.array(list("abc"))[y]
    display = MarginDisplay.from_estimator(model.fit(X, y), X, y, grid_resolution=50)
    assert len(display.boundaries_) == 3
    assert (display.ax_.get_xlabel(), display.ax_.get_ylabel()) == ("width", "height")


def test_displays_reject_unsupported_input():
    X, y = generate_blobs(n_features=3)
    with pytest.raises(ValueError, match="2 features"):
        MarginDisplay.from_estimator(KernelSVC().fit(X, y), X, y)
    pipeline = make_pipeline(StandardScaler(), KernelSVC()).fit(X[:, :2], y)
    with pytest.raises(ValueError, match="training rows"):
        MarginDisplay.from_estimator(pipeline, X[:9, :2], y[:9])
    with pytest.raises(ValueError, match="both C and gamma"):
        SearchDisplay.from_estimator(KernelSVCCV(kernel="linear", Cs=2).fit(X, y))


def test_search_display_is_same_for_svc_cv_and_grid_search():
    X, y = generate_blobs()
    search = KernelSVCCV(Cs=[10, 0.01], gammas=[0.1, 100, 1]).fit(X, y)
    grid = {
        "kernelsvc__C": [0.01, 10],
        "kernelsvc__gamma": [1, 0.1, 100],
        "kernelsvc__shrinking": [True, False],
    }
    reference = GridSearchCV(make_pipeline(KernelSVC()), grid).fit(X, y)
    display = SearchDisplay.from_estimator(search)
    assert (display.Cs, display.gammas) == ([0.01, 10], [0.1, 1, 100])
    assert display.scores[1, 2] == search.cv_results_["mean_test_score"][1]
    assert_array_equal(
        SearchDisplay.from_cv_results(pd.DataFrame(reference.cv_results_)).im_.get_array(), display.scores
    )


@pytest.mark.parametrize(
    "search", [KernelSVCCV(Cs=[0.1, 1], gammas=[0.1, 9]), GridSearchCV(KernelSVC(), {"C": [0.1, 1], "gamma": [0.1, 9]})]
)
@pytest.mark.parametrize(("refit", "default_metric"), [("roc_auc", "roc_auc"), (False, "f1")])
def test_search_display_selects_one_of_several_scorers(search, refit, default_metric):
    results = search.set_params(scoring=["f1", "roc_auc"], refit=refit).fit(*generate_blobs()).cv_results_
    for display, metric in [
        (SearchDisplay.from_estimator(search), default_metric),
        (SearchDisplay.from_estimator(search, metric="f1"), "f1"),
        (SearchDisplay.from_cv_results(results), "f1"),
        (SearchDisplay.from_cv_results(pd.DataFrame(results), metric="roc_auc"), "roc_auc"),
    ]:
        assert_array_equal(display.scores.ravel(), results[f"mean_test_{metric}"])
        assert display.im_.colorbar.ax.get_ylabel() == f"mean test {metric}"
    with pytest.raises(ValueError, match=r"metric.*roc_auc"):
        SearchDisplay.from_estimator(search, metric="recall")


@pytest.mark.parametrize(("model", "level"), [(KernelNuSVC(nu=0.4), 1), (KernelOneClassSVM(nu=0.2), 0)])
def test_margin_display_marks_free_support_vectors_of_nu_models(model, level):
    X, y = generate_blobs()
    targets = [] if isinstance(model, KernelOneClassSVM) else [y]
    display = MarginDisplay.from_estimator(model.fit(X, y), X, *targets)
    assert len(display.margins_) == level
    assert min(len(display.free), len(display.bounded)) > 0
    assert_allclose(abs(model.decision_function(display.free)), level, atol=1e-4)
    assert not np.isclose(abs(model.decision_function(display.bounded)), level, atol=1e-4).any()
    assert_allclose(model.decision_function(display.boundaries_[0].get_paths()[0].vertices), 0, atol=1e-2)
    corner_class = display.classes[display.regions.response[0, 0]]
    assert corner_class == (model.predict([X.min(axis=0) - 0.1 * np.ptp(X, axis=0)])[0] if level else "outlier")


@pytest.mark.parametrize("model", [KernelSVR(epsilon=0.2), KernelNuSVR(nu=0.3)])
def test_tube_display_separates_free_and_bounded_support_vectors(model):
    X, y = generate_sine_data(KernelSVR)
    X = pd.DataFrame({"dose": 100 * X[:, 0]})
    y = pd.Series(y, name="effect")
    display = TubeDisplay.from_estimator(make_pipeline(StandardScaler(), model).fit(X, y), X, y)
    free, bounded = (
        abs(target - np.interp(x, *display.line_.get_data())) for x, target in (display.free.T, display.bounded.T)
    )
    assert len(free) + len(bounded) == len(model.support_)
    assert_allclose(free, model.epsilon_, atol=1e-3)
    assert bounded.min() > model.epsilon_
    assert (display.ax_.get_xlabel(), display.ax_.get_ylabel()) == ("dose", "effect")
    with pytest.raises(ValueError, match="1 feature"):
        TubeDisplay.from_estimator(model.fit(*generate_blobs()), *generate_blobs())
    with pytest.raises(TypeError, match="TubeDisplay"):
        MarginDisplay.from_estimator(model, *generate_blobs())


@pytest.mark.parametrize(("model", "curve"), [(Perceptron(), "mistakes_"), (SigmoidNeuron(), "loss_curve_")])
def test_loss_curve_display_plots_learning_curve(model, curve):
    display = LossCurveDisplay.from_estimator(make_pipeline(StandardScaler(), model).fit(*generate_blobs()))
    assert_array_equal(display.line_.get_ydata(), getattr(model, curve))
    with pytest.raises(TypeError, match="Perceptron or a SigmoidNeuron"):
        LossCurveDisplay.from_estimator(KernelSVC().fit(*generate_blobs()))


@pytest.mark.parametrize("n_classes", [2, 12])
def test_margin_display_legend_does_not_overlap_data(n_classes):
    X, y = generate_blobs(120, n_classes=n_classes)
    display = MarginDisplay.from_estimator(KernelSVC().fit(X, y), X, y, grid_resolution=20)
    display.figure_.draw_without_rendering()
    legend = display.ax_.get_legend().get_window_extent()
    assert display.ax_.transData.transform(X)[:, 1].max() < legend.y0
    assert legend.width < display.ax_.bbox.width
