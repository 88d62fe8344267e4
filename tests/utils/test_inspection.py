"""`dir()` and the HTML representation list the fitted attributes without building or fingerprinting them."""

from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr

from sklearn_perceptron_svm import KernelOneClassSVM, KernelSVC, KernelSVCCV, KernelSVR, Perceptron, SigmoidNeuron
from sklearn_perceptron_svm._svm import attributes
from tests.helpers.datasets import generate_blobs
from tests.helpers.memory import measure_peak_megabytes

X, Y = generate_blobs(45, n_classes=3)
WIDE_X = sp.random_array((60, 2**17), density=1e-4, rng=0, format="csr")
WIDE_Y = np.arange(60) % 12


def inspect_model(model):
    """Return the names that `dir` lists, and the HTML of the model as a step of a pipeline."""
    estimator_html_repr(model)
    return dir(model), estimator_html_repr(make_pipeline(model))


@pytest.mark.parametrize("estimator", [KernelSVC(kernel="linear"), KernelSVCCV(Cs=1, cv=2, kernel="linear")], ids=repr)
def test_inspection_does_not_build_large_coef(estimator):
    model = clone(estimator).fit(WIDE_X, WIDE_Y)
    assert measure_peak_megabytes(lambda: inspect_model(model)) < 10  # coef_ would need 66 MiB.
    names, html = inspect_model(model)
    assert "coef_" in names
    assert f"LazyArray[float64]{model.coef_.shape}" in html
    assert isinstance(model.coef_, np.ndarray)


@pytest.mark.parametrize("estimator", [Perceptron(), SigmoidNeuron()], ids=repr)
@pytest.mark.parametrize(("rows", "y", "type_name"), [(X, Y, "ndarray"), (WIDE_X, WIDE_Y, "LazyArray")])
def test_inspection_does_not_build_coef_after_partial_fit(estimator, rows, y, type_name):
    model = clone(estimator).partial_fit(rows, y, classes=np.unique(y))
    names, html = inspect_model(model)
    assert "coef_" in names
    assert "coef_" not in vars(model)
    assert f"{type_name}[float64]{model.coef_.shape}" in html


@pytest.mark.parametrize(
    "estimator", [KernelSVC(kernel="linear"), KernelSVCCV(Cs=1, gammas=1), KernelSVR(), KernelOneClassSVM()], ids=repr
)
def test_inspection_does_not_add_fingerprinting_to_predict(estimator):
    model = clone(estimator).fit(X, Y)
    with patch.object(attributes, "hash_rows", side_effect=AssertionError):
        names, html = inspect_model(model)
        model.predict(X)
    assert {"support_vectors_", "dual_coef_", "intercept_"} <= set(names)
    assert ("coef_" in names) == (model.kernel == "linear")
    assert f"ndarray[float64]{model.support_vectors_.shape}" in html
    assert "LazyArray" not in html


def test_attribute_edits_after_inspection_change_model():
    model = KernelSVR().fit(X, Y)
    expected = 2 * model.predict(X)
    inspect_model(model)
    model.dual_coef_ *= 2
    model.intercept_ *= 2
    assert_allclose(model.predict(X), expected)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_inspection_accepts_inconsistent_model(kernel):
    model = KernelSVC(kernel=kernel).fit(X, Y)
    model.classes_ = np.arange(7)
    names, html = inspect_model(model)
    assert "classes_" in names
    assert "(7,)" in html
