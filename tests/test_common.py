"""Behavior that the estimators share: weights, input formats, validation, progress output and pickling."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from sklearn_perceptron_svm import KernelOneClassSVM, KernelSVC, KernelSVCCV, KernelSVR, Perceptron, SigmoidNeuron
from tests.helpers.datasets import generate_blobs

parametrize_estimators = pytest.mark.parametrize("Estimator", [KernelSVC, Perceptron, SigmoidNeuron])


def to_csr_with_int64_indices(X):
    X = sp.csr_array(X)
    X.indices = X.indices.astype(np.int64)
    X.indptr = X.indptr.astype(np.int64)
    return X


def to_non_canonical_csr(X):
    """Return a read-only CSR matrix that stores each entry, zeros included, as two halves in descending order."""
    columns = np.tile(np.arange(X.shape[1])[::-1], 2)
    arrays = (X[:, columns] / 2).ravel(), np.tile(columns, len(X)), np.arange(len(X) + 1) * len(columns)
    X = sp.csr_matrix(arrays, shape=X.shape)
    for array in (X.data, X.indices, X.indptr):
        array.flags.writeable = False
    return X


def to_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


CONTAINERS = {
    "uint8": lambda X: X.astype(np.uint8),
    "float32": lambda X: X.astype(np.float32),
    "big-endian": lambda X: X.astype(">f8"),
    "objects": lambda X: X.astype(object),
    "fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "read-only": to_read_only,
    "lists": np.ndarray.tolist,
    "frame": pd.DataFrame,
    "nullable frame": lambda X: pd.DataFrame(X).astype("Int64"),
    "csc": sp.csc_matrix,
    "coo": sp.coo_array,
    "lil": sp.lil_array,
    "64-bit indices": to_csr_with_int64_indices,
    "not canonical": to_non_canonical_csr,
}


@pytest.mark.parametrize(("interface", "expected_type"), [("spmatrix", sp.csr_matrix), ("sparray", sp.csr_array)])
@pytest.mark.parametrize("container", [sp.csr_matrix, sp.coo_array])
def test_sparse_attributes_follow_sparse_interface(interface, expected_type, container):
    X, y = generate_blobs()
    with sklearn.config_context(sparse_interface=interface):
        for model in KernelSVC(), KernelSVR(), KernelOneClassSVM(), KernelSVCCV(Cs=1, gammas=1):
            assert type(model.fit(container(X), y).support_vectors_) is expected_type
        for model in Perceptron(), SigmoidNeuron():
            assert type(model.fit(container(X), y).sparsify().coef_) is expected_type


@parametrize_estimators
def test_zero_weight_class_is_kept_and_never_predicted(Estimator):
    X, y = generate_blobs(90, n_classes=4, gap=9)
    for model in (Estimator().fit(X, y, y > 1), Estimator(class_weight={0: 0, 1: 0, 2: 1, 3: 1}).fit(X, y)):
        assert_array_equal(model.classes_, [0, 1, 2, 3])
        assert set(model.predict(X)) == {2, 3}
        assert model.score(X[y > 1], y[y > 1]) == 1


@parametrize_estimators
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3, 1: 1, 2: 0.5}])
def test_sample_weight_equals_repeated_samples(Estimator, class_weight):
    X, y = generate_blobs(n_classes=3)
    counts = np.random.default_rng(0).integers(4, size=len(y))
    weighted = Estimator(class_weight=class_weight).fit(X, y, counts)
    repeated = Estimator(class_weight=class_weight).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(weighted.decision_function(X), repeated.decision_function(X), atol=1e-6)


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("model", [KernelSVC(), KernelSVC(kernel="linear"), Perceptron(), SigmoidNeuron(tol=1e-12)])
def test_input_format_does_not_change_model(model, container):
    rng = np.random.default_rng(0)
    X = rng.integers(1, 20, size=(80, 50)) * (rng.random((80, 50)) < np.r_[[0.9] * 5, [0.05] * 45]).astype(float)
    y = np.digitize(X[:, 0] + X[:, 1] + 3 * rng.normal(size=80), [14, 22])
    reference = clone(model).fit(X, y)
    expected = reference.decision_function(X)
    assert_allclose(clone(model).fit(container(X), y).decision_function(X), expected, atol=1e-4)
    assert_allclose(reference.decision_function(container(X)), expected, atol=1e-9)


@parametrize_estimators
def test_fit_and_predict_do_not_modify_inputs(Estimator):
    X, y = generate_blobs()
    weights = np.linspace(0, 2, len(y))
    originals = X.copy(), y.copy(), weights.copy()
    Estimator(class_weight="balanced").fit(X, y, weights).predict(X)
    for actual, expected in zip((X, y, weights), originals, strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("Estimator", [KernelSVC, KernelSVCCV, Perceptron, SigmoidNeuron])
@pytest.mark.parametrize(
    ("X", "y", "weights", "message"),
    [
        ([[0], [np.nan]], [0, 1], None, "NaN"),
        ([[0], [np.inf]], [0, 1], None, "infinity"),
        ([[0], [1]], [1, 1], None, "one class"),
        ([[0], [1]], [0.5, 1.5], None, "continuous"),
        (np.empty((0, 2)), [], None, "0 sample"),
        ([[0], [1]], [0, 1, 1], None, "inconsistent"),
        ([[0], [1]], [0, 1], [1, -1], "sample_weight"),
        ([[0], [1]], [0, 1], [1, np.inf], "sample_weight"),
        ([[0], [1]], [0, 1], [1, 0], "two classes"),
    ],
)
def test_fit_rejects_invalid_input(Estimator, X, y, weights, message):
    with pytest.raises(ValueError, match=message):
        Estimator().fit(X, y, weights)


@parametrize_estimators
def test_predict_rejects_wrong_feature_count(Estimator):
    with pytest.raises(ValueError, match="expecting 2 features"):
        Estimator().fit(*generate_blobs()).predict([[1, 2, 3]])


@pytest.mark.parametrize("model", [Perceptron(), SigmoidNeuron(), KernelSVC(probability=True), KernelSVCCV(Cs=2)])
def test_pickle_references_no_private_module(model):
    X, y = generate_blobs(n_classes=3)
    expected = model.fit(X, y).decision_function(X)
    pickled = pickle.dumps(model)
    assert b"sklearn_perceptron_svm._" not in pickled
    assert_array_equal(pickle.loads(pickled).decision_function(X), expected)


@parametrize_estimators
def test_verbose_shows_one_progress_bar(Estimator, capsys):
    Estimator(verbose=True).fit(*generate_blobs())
    output = capsys.readouterr().err
    assert Estimator.__name__ in output
    assert output.count("\n") == 1
