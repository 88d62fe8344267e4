"""`sklearn_perceptron_svm.theory`: separability, slacks, capacity and Mercer's condition."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from sklearn.datasets import load_breast_cancer
from sklearn.metrics.pairwise import rbf_kernel, sigmoid_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_perceptron_svm import KernelSVC, Perceptron
from sklearn_perceptron_svm.theory import capacity, is_linearly_separable, satisfies_mercer, slacks
from tests.helpers.datasets import generate_blobs

XOR = np.array([[1.0, 1], [-1, -1], [1, -1], [-1, 1]]), [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("X", "y", "expected"),
    [
        (*XOR, False),
        (XOR[0], [1, 0, 0, 0], True),
        ([[0], [1], [2]], [0, 1, 0], False),
        ([[0], [0]], [0, 1], False),
        ([[0, 0], [2, 0], [1, 0], [1, 1]], [0, 0, 1, 1], False),  # the hulls touch
        ([[0, 0], [2, 0], [1, 1e-4], [1, 1]], [0, 0, 1, 1], True),
        ([[0], [1], [2], [3], [1e12]], [0, 0, 1, 1, 1], True),
        (*load_breast_cancer(return_X_y=True), True),
    ],
)
@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
def test_is_linearly_separable_on_known_cases(X, y, expected, container):
    assert is_linearly_separable(container(X), y) is expected


@given(st.integers(0, 2**32))
def test_is_linearly_separable_matches_linear_program_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    X, y = generate_blobs(rng.integers(4, 40), n_features=rng.integers(2, 8), gap=rng.uniform(0, 5), seed=seed)
    rows = (2 * y - 1)[:, None] * np.c_[X, np.ones(len(y))]
    expected = linprog(np.zeros(rows.shape[1]), -rows, -np.ones(len(y)), bounds=(None, None)).success
    assert is_linearly_separable((X + 1e5) * 10.0 ** rng.uniform(-12, 12, X.shape[1]), y) == expected


def test_slacks_give_primal_objective_equal_to_dual():
    X, y = generate_blobs(200)
    pipeline = make_pipeline(StandardScaler(), KernelSVC(C=3)).fit(X, y)
    primal = 2 / pipeline[-1].margin_ ** 2 + 3 * slacks(pipeline, X, y).sum()
    assert_allclose(primal, pipeline[-1].dual_objective_)


@pytest.mark.parametrize("kernel", ["poly", "precomputed", lambda A, B: (A @ B.T + 1) ** 2])
def test_capacity_of_xor_matches_closed_form(kernel):
    X = (XOR[0] @ XOR[0].T + 1) ** 2 if kernel == "precomputed" else XOR[0]
    svc = KernelSVC(kernel=kernel, degree=2, gamma=1, coef0=1, C=np.inf).fit(X, XOR[1])
    assert_allclose(abs(svc.dual_coef_), 1 / 8)
    assert_allclose(capacity(svc, X), [6**0.5, 0.5**0.5, 4])


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_capacity_radius_of_obtuse_triangle_is_half_its_longest_side(scale):
    X = scale * (np.array([[0, 0], [10, 0], [4, 1], [5, 0.5]]) + 1000)
    result = capacity(KernelSVC(kernel="linear", C=np.inf).fit(X, [0, 0, 1, 1]), X)
    assert_allclose(result, [5 * scale, 4 / scale, 3], rtol=1e-6)  # R²A² is 400, but the plane has two dimensions.


def test_capacity_of_distant_points_under_rbf_matches_simplex():
    X = 100.0 * np.arange(10)[:, None]
    result = capacity(KernelSVC(gamma=1, C=np.inf).fit(X, np.arange(10) % 2), X)
    assert_allclose(result, [0.9**0.5, 10**0.5, 10])


def test_satisfies_mercer_tolerates_only_roundoff():
    X = generate_blobs(300)[0]
    for K in (rbf_kernel(X), 1e12 * X @ X.T, (X @ X.T).astype(np.float32), np.zeros((2, 2))):
        assert satisfies_mercer(K)
    for K in (sigmoid_kernel(X), np.triu(rbf_kernel(X)), 1e-12 * (X @ X.T - 1e-6 * np.eye(300))):
        assert not satisfies_mercer(K)


def test_theory_functions_reject_unsupported_input():
    X, y = generate_blobs(n_classes=3)
    multiclass_svc = KernelSVC().fit(X, y)
    sigmoid_svc = KernelSVC(kernel="sigmoid").fit(X, y > 0)
    for call, message in [
        (lambda: slacks(multiclass_svc, X, y), "two classes"),
        (lambda: capacity(multiclass_svc, X), "two classes"),
        (lambda: is_linearly_separable(X, y), "two classes"),
        (lambda: capacity(sigmoid_svc, X), "indefinite"),
        (lambda: slacks(sigmoid_svc, X, y), "not among"),
        (lambda: satisfies_mercer(X), "square"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="KernelSVC"):
        capacity(Perceptron().fit(X, y), X)
