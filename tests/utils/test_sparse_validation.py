"""A malformed sparse matrix raises ValueError at every entry point. A valid one is accepted and not modified."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

from sklearn_perceptron_svm import (
    KernelNuSVC,
    KernelNuSVR,
    KernelOneClassSVM,
    KernelSVC,
    KernelSVCCV,
    KernelSVR,
    Perceptron,
    SigmoidNeuron,
    compare_with_svc,
    plotting,
    theory,
)
from sklearn_perceptron_svm._utils.sparse_validation import validate_sparse
from tests.helpers.datasets import generate_blobs

X, Y = generate_blobs(24, n_features=6)
GRAM = X @ X.T


def compute_linear_kernel(A, B):
    return A @ B.T


def create_one_based(dense):
    matrix = sp.csr_array(dense)
    return sp.csr_array((matrix.data, matrix.indices + 1, matrix.indptr), shape=matrix.shape)


def make_element_edit(name, position, value):
    return lambda matrix: getattr(matrix, name).put(position, value)


def make_array_edit(name, transform):
    return lambda matrix: setattr(matrix, name, transform(getattr(matrix, name)))


COMPRESSED_DEFECTS = {
    "large index": (make_element_edit("indices", 3, 2**30), "index 1073741824 is outside"),
    "negative index": (make_element_edit("indices", 3, -1), "index -1 is outside"),
    "big-endian index": (make_array_edit("indices", lambda old: (old + 256).astype(">i4")), "is outside"),
    "64-bit index": (make_array_edit("indices", lambda old: old.astype(np.int64) + 2**32), "is outside"),
    "float indices": (make_array_edit("indices", np.float64), "integer dtype"),
    "2-D indices": (make_array_edit("indices", lambda old: old[:, None]), "1-dimensional"),
    "short indices": (make_array_edit("indices", lambda old: old[1:]), "but indices has length"),
    "short data": (make_array_edit("data", lambda old: old[1:]), "data has length"),
    "short indptr": (make_array_edit("indptr", lambda old: old[:-1]), "indptr must have length"),
    "long indptr": (make_array_edit("indptr", lambda old: np.r_[old, old[-1]]), "indptr must have length"),
    "negative start": (make_element_edit("indptr", 0, -5), "must start at 0"),
    "decreasing indptr": (make_element_edit("indptr", 1, 2**30), "must not decrease"),
    "overlong indptr": (make_element_edit("indptr", -1, 2**30), "indptr ends at"),
}


ESTIMATORS = [
    Perceptron(),
    SigmoidNeuron(),
    KernelSVC(probability=True),
    KernelSVC(kernel="linear"),
    KernelSVC(kernel="precomputed"),
    KernelSVC(kernel=compute_linear_kernel),
    KernelNuSVC(),
    KernelSVR(),
    KernelSVR(kernel=compute_linear_kernel),
    KernelNuSVR(),
    KernelOneClassSVM(),
    KernelSVCCV(Cs=1, gammas=1),
]


def create_with_unused_capacity():
    matrix = sp.csr_array(X)
    matrix.data = np.r_[matrix.data, np.nan]
    matrix.indices = np.r_[matrix.indices, np.int32(2**30)]
    return matrix


def create_with_stale_canonical_flag():
    matrix = sp.csr_matrix(X)
    assert matrix.has_canonical_format
    matrix.data = np.repeat(X[:, ::-1] / 2, 2)
    matrix.indices = np.repeat(matrix.indices[::-1], 2)
    matrix.indptr = 2 * matrix.indptr
    return matrix


def create_with_index_dtype(dtype):
    matrix = sp.csr_array(X)
    matrix.indices = matrix.indices.astype(dtype)
    return matrix


VALID_MATRICES = {
    "unused capacity": create_with_unused_capacity,
    "stale flag": create_with_stale_canonical_flag,
    "big-endian indices": lambda: create_with_index_dtype(">i4"),
    "uint8 indices": lambda: create_with_index_dtype(np.uint8),
    "mixed index dtypes": lambda: create_with_index_dtype(np.int64),
    "bsr": lambda: sp.bsr_array(X, blocksize=(4, 3)),
    "dia": lambda: sp.dia_array(X),
    "dok": lambda: sp.dok_array(X),
}


@pytest.mark.parametrize(("corrupt", "message"), COMPRESSED_DEFECTS.values(), ids=COMPRESSED_DEFECTS)
@pytest.mark.parametrize("container", [sp.csr_array, sp.csr_matrix, sp.csc_array, sp.bsr_matrix])
def test_fit_rejects_malformed_compressed_matrix(container, corrupt, message):
    matrix = container(X, blocksize=(2, 2)) if container is sp.bsr_matrix else container(X)
    corrupt(matrix)
    with pytest.raises(ValueError, match=message):
        SigmoidNeuron().fit(matrix, Y)


@pytest.mark.parametrize(
    ("container", "corrupt", "message"),
    [
        (sp.coo_array, make_element_edit("row", 0, 24), "axis 0 index 24"),
        (sp.coo_matrix, make_element_edit("col", 0, -1), "axis 1 index -1"),
        (sp.coo_array, make_array_edit("data", lambda old: old[1:]), "data has length"),
        (sp.csc_array, make_element_edit("indices", 0, 24), "row index 24"),
        (sp.bsr_array, make_array_edit("data", lambda old: np.ones((len(old), 5, 5))), "block size"),
        (sp.lil_array, lambda matrix: matrix.rows[0].__setitem__(0, 6), "column index 6"),
        (sp.lil_array, lambda matrix: matrix.data[0].append(1.0), "matching lengths"),
        (sp.dia_array, make_array_edit("data", lambda old: old[1:]), "offsets has length"),
        (sp.dia_array, make_array_edit("offsets", lambda old: old.astype(np.int64) + 2**32), "out of range"),
    ],
)
def test_fit_rejects_malformed_matrix_of_any_format(container, corrupt, message):
    matrix = container(X)
    corrupt(matrix)
    with pytest.raises(ValueError, match=message):
        SigmoidNeuron().fit(matrix, Y)


def test_validate_sparse_rejects_negative_int32_index_in_very_wide_matrix():
    matrix = sp.csr_array((np.ones(1), [0], [0, 1]), shape=(1, 2**33))
    matrix.indices = np.array([-1], dtype=np.int32)
    with pytest.raises(ValueError, match="index -1"):
        validate_sparse(matrix)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_every_method_rejects_one_based_indices(estimator):
    dense = GRAM if getattr(estimator, "kernel", None) == "precomputed" else X
    malformed = create_one_based(dense)
    width = dense.shape[1]
    message = rf"shape \(24, {width}\): column index {width} .* one-based"
    model = clone(estimator).fit(sp.csr_array(dense), Y)
    for name in "fit", "partial_fit", "score":
        if hasattr(model, name):
            with pytest.raises(ValueError, match=message):
                getattr(model, name)(malformed, Y)
    for name in "predict", "decision_function", "predict_proba", "predict_log_proba", "score_samples":
        if hasattr(model, name):
            with pytest.raises(ValueError, match=message):
                getattr(model, name)(malformed)


def test_fit_rejects_malformed_result_of_kernel_callable():
    with pytest.raises(ValueError, match="result of the kernel callable is a malformed"):
        KernelSVC(kernel=lambda A, B: create_one_based(A @ B.T)).fit(X, Y)


@pytest.mark.parametrize(
    "call",
    [
        lambda: theory.is_linearly_separable(create_one_based(X), Y),
        lambda: theory.satisfies_mercer(create_one_based(GRAM)),
        lambda: theory.capacity(KernelSVC().fit(X, Y), create_one_based(X)),
        lambda: theory.slacks(make_pipeline(MaxAbsScaler(), KernelSVC()).fit(X, Y), create_one_based(X), Y),
        lambda: plotting.MarginDisplay.from_estimator(KernelSVC().fit(X[:, :2], Y), create_one_based(X[:, :2]), Y),
        lambda: compare_with_svc(make_pipeline(MaxAbsScaler(), KernelSVC()), create_one_based(X), Y),
    ],
)
def test_public_functions_reject_one_based_indices(call):
    with pytest.raises(ValueError, match="one-based"):
        call()


@pytest.mark.parametrize("create_matrix", VALID_MATRICES.values(), ids=VALID_MATRICES)
@pytest.mark.parametrize("estimator", [Perceptron(), KernelSVC()], ids=repr)
def test_unusual_valid_matrix_gives_dense_result_and_is_not_modified(estimator, create_matrix):
    matrix = create_matrix()
    arrays = {name: value for name, value in vars(matrix).items() if isinstance(value, np.ndarray)}
    copies = {name: array.copy() for name, array in arrays.items()}
    expected = clone(estimator).fit(X, Y).decision_function(X)
    assert_allclose(clone(estimator).fit(matrix, Y).decision_function(matrix), expected, atol=1e-6)
    for name, array in arrays.items():
        assert getattr(matrix, name) is array
        assert_array_equal(array, copies[name])
