"""Quantities of support vector theory: linear separability, slack variables, the VC bound and Mercer's condition.

Notation: y = ±1 is a sample's label, f(x) = w·φ(x) + b the decision function, and φ the kernel's feature map.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.preprocessing import normalize
from sklearn.utils import check_array, check_consistent_length, check_X_y, column_or_1d
from sklearn.utils.validation import check_is_fitted

from ._kernels.kernel import Kernel
from ._kernels.mercer import is_positive_semidefinite
from ._kernels.operators import KernelOperator
from ._kernels.precomputed import build_callable_gram, build_gram_operator, validate_precomputed_gram
from ._svm.base import get_fitted_model, validate_prediction_input
from ._svm.classifier import BaseKernelSVC
from ._svm.enclosing_ball import compute_enclosing_radius
from ._svm.formulations import NotSeparableError
from ._utils.atomic_fit import take_snapshot
from ._utils.parallel import limit_blas_threads
from ._utils.pipelines import apply_transformers, unwrap_estimator
from ._utils.sparse_validation import validate_sparse
from ._utils.typing import Data, Floats
from ._utils.validation import encode_labels
from .svm import KernelSVC

__all__ = ["Capacity", "capacity", "is_linearly_separable", "satisfies_mercer", "slacks"]

# The relative error that R²A² may have before it is rounded down, so that a computed 2.999999999 counts as 3.
_VC_BOUND_RTOL = 1e-7


def is_linearly_separable(X: Data, y: ArrayLike) -> bool:
    """Return whether a hyperplane strictly separates the two classes.

    The result does not depend on the scale or the offset of any feature. A margin below about 1e-6 times the spread of
    the data counts as no margin.

    Parameters
    ----------
    X : array, data frame or sparse matrix of shape (n_samples, n_features)
    y : array of shape (n_samples,)
        Labels of two classes.

    Examples
    --------
    >>> square = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> is_linearly_separable(square, [0, 0, 0, 1]), is_linearly_separable(square, [0, 1, 1, 0])
    (True, False)
    """
    X, y = check_X_y(validate_sparse(X), y, accept_sparse="csr", dtype=np.float64)
    classes, labels = encode_labels(np.asarray(y))
    _require_two_classes("is_linearly_separable", len(classes))

    # The classes are separable if and only if some w has w·z > 0 for every z = y·(x, 1), that is, if a hyperplane
    # separates all z from the origin. The length of each z is irrelevant, so it is normalised to 1.
    signs = 2.0 * labels - 1
    signed_samples = normalize(sp.diags_array(signs) @ _build_scaled_design_matrix(X))
    origin = sp.csr_array((1, signed_samples.shape[1]))
    points = sp.vstack([signed_samples, origin], format="csr")
    point_labels = np.append(np.ones(len(labels)), 0)
    try:
        KernelSVC(kernel="linear", C=np.inf, tol=1.0).fit(points, point_labels)  # a hard margin, solved coarsely
    except NotSeparableError:
        return False
    return True


def _build_scaled_design_matrix(X: Data) -> Any:
    """Return `X` with a constant column, as a well-scaled CSR array that is separable exactly when `X` is.

    The columns are reordered, centred on their medians, and divided by the geometric mean of their nonzero magnitudes.
    """
    matrix = sp.csr_array(X, copy=True)
    matrix.sum_duplicates()
    n_samples, n_features = matrix.shape

    # Only a column that is more than half nonzero can have a nonzero median, and it costs little memory to densify.
    is_dense_column = np.bincount(matrix.indices, minlength=n_features) > n_samples / 2
    dense_columns = matrix[:, is_dense_column].toarray()
    medians = np.sort(dense_columns, axis=0)[n_samples // 2]
    blocks = [sp.csr_array(dense_columns - medians), matrix[:, ~is_dense_column], np.ones((n_samples, 1))]
    matrix = sp.hstack(blocks, format="csr")
    matrix.eliminate_zeros()

    log_sums = np.bincount(matrix.indices, np.log(abs(matrix.data)))
    nonzero_counts = np.maximum(np.bincount(matrix.indices), 1)
    geometric_means = np.exp(log_sums / nonzero_counts)
    matrix.data /= geometric_means[matrix.indices]
    return matrix


def slacks(svc: BaseEstimator, X: Data, y: ArrayLike) -> Floats:
    """Return each sample's slack ξ = max(0, 1 − y·f(x)): 0 outside the margin, and above 1 if it is misclassified.

    Parameters
    ----------
    svc : KernelSVC or KernelNuSVC
        A fitted model of two classes, or a pipeline or search that ends in one.
    X, y
        The samples and their labels.

    Examples
    --------
    >>> svc = KernelSVC(kernel="linear", C=10).fit([[-1], [1]], [0, 1])
    >>> slacks(svc, [[2], [0.25], [-1]], [1, 1, 1]).round(6)
    array([0.  , 0.75, 2.  ])
    """
    model, X = _unwrap_binary_svc("slacks", svc, X)
    labels = column_or_1d(y)
    scores = model.decision_function(X)
    check_consistent_length(scores, labels)
    if not np.isin(labels, model.classes_).all():
        raise ValueError(f"y has labels that are not among the model's classes, {model.classes_.tolist()}.")

    functional_margins = np.where(labels == model.classes_[1], scores, -scores)
    return np.maximum(0, 1 - functional_margins)


class Capacity(NamedTuple):
    """The result of `capacity`."""

    radius: float
    """R, the radius of the smallest ball that contains the samples in feature space."""
    weight_norm: float
    """A = ‖w‖, the norm of the weight vector in feature space."""
    vc_bound: int
    """min([R²A²], N) + 1, where [·] is the integer part, and N is the dimension of the feature space."""


def capacity(svc: BaseEstimator, X: Data) -> Capacity:
    """Bound the VC dimension of the classifiers on X whose margin is at least this model's.

    Parameters
    ----------
    svc : KernelSVC or KernelNuSVC
        A fitted model of two classes with a Mercer kernel, or a pipeline or search that ends in one.
    X : array, data frame or sparse matrix
        The samples that the ball must contain. For a precomputed kernel, the Gram matrix of the training samples.

    Examples
    --------
    >>> X, y = [[1, 1], [-1, -1], [1, -1], [-1, 1]], [0, 0, 1, 1]
    >>> svc = KernelSVC(kernel="poly", degree=2, gamma=1, coef0=1, C=float("inf")).fit(X, y)
    >>> radius, weight_norm, vc_bound = capacity(svc, X)
    >>> round(radius**2, 6), round(weight_norm**2, 6), vc_bound
    (6.0, 0.5, 4)
    """
    model, X = _unwrap_binary_svc("capacity", svc, X)
    if np.isnan(model.margin_[0]):
        raise ValueError("capacity needs a feature space, and this kernel is indefinite: it fails Mercer's condition.")
    if not model.margin_[0]:
        raise ValueError("capacity needs a margin, and this model's nu leaves none: its margin_ is 0.")

    kernel = get_fitted_model(model).kernel
    X = validate_prediction_input(model, X)
    with limit_blas_threads(), np.errstate(all="ignore"):
        radius = compute_enclosing_radius(_build_kernel_operator(kernel, X, model.cache_size))

    weight_norm = float(2 / model.margin_[0])
    margin_bound = math.floor((radius * weight_norm) ** 2 * (1 + _VC_BOUND_RTOL))
    dimension = _compute_feature_space_dimension(kernel, model.n_features_in_)
    return Capacity(radius, weight_norm, int(min(margin_bound, dimension)) + 1)


def _build_kernel_operator(kernel: Kernel, X: Data, cache_size: float) -> KernelOperator:
    """Return an operator for the Gram matrix of the validated `X`, which is that matrix if `kernel` is precomputed."""
    if callable(kernel.name):
        gram, _ = build_callable_gram(kernel.name, X, cache_size)
        return build_gram_operator(gram)
    if kernel.takes_vectors:
        return kernel.build_operator(kernel.to_hybrid_matrix(X))
    return build_gram_operator(validate_precomputed_gram(X))


def _compute_feature_space_dimension(kernel: Kernel, n_features: int) -> float:
    """Return the dimension of the feature space for `n_features` inputs, or inf if it is infinite or unknown."""
    if kernel.name == "poly":
        # Count the monomials of exactly `degree`. A nonzero `coef0` acts as one more variable.
        n_variables = n_features + 1 if kernel.coef0 != 0 else n_features
        return math.comb(n_variables + kernel.degree - 1, kernel.degree)
    if kernel.name in ("linear", "cosine"):
        return n_features
    return math.inf


def satisfies_mercer(K: Data) -> bool:
    """Return whether a Gram matrix is symmetric and positive semi-definite, up to the round-off of its dtype.

    Parameters
    ----------
    K : array of shape (n_samples, n_samples)

    Examples
    --------
    >>> satisfies_mercer([[1, 1], [1, 1]]), satisfies_mercer([[1, 2], [2, 1]])
    (True, False)
    """
    K = validate_sparse(K, "K")
    K = check_array(K.toarray() if sp.issparse(K) else K, dtype=[np.float64, np.float32], input_name="K")
    if K.shape[0] != K.shape[1]:
        raise ValueError(f"The Gram matrix K must be square; got shape {K.shape}.")

    # Independent errors in the entries change an eigenvalue by about √n times their size, here up to 16 units of
    # round-off. The second term allows for the float64 round-off in the test itself.
    n_samples = len(K)
    rtol = 16 * math.sqrt(n_samples) * float(np.finfo(K.dtype).eps) + 1e-13 * n_samples
    atol = float(abs(K).max()) * rtol
    is_symmetric = bool(abs(K - K.T).max() <= atol)
    return is_symmetric and is_positive_semidefinite(K.astype(np.float64), atol)


def _unwrap_binary_svc(function_name: str, estimator: BaseEstimator, X: Data) -> tuple[BaseKernelSVC, Data]:
    """Return the fitted two-class SVM inside `estimator`, and `X` transformed by any pipeline steps before it.

    `estimator` may be the SVM itself, a pipeline or a search. `function_name` is the caller's, for error messages.
    """
    check_is_fitted(estimator)
    transformers, model = unwrap_estimator(estimator)
    if not isinstance(model, BaseKernelSVC):
        raise TypeError(f"{function_name} needs a KernelSVC or a KernelNuSVC; got {type(model).__name__}.")
    model = take_snapshot(model)  # Another thread may refit the original.
    _require_two_classes(function_name, len(model.classes_))
    return model, apply_transformers(transformers, validate_sparse(X))


def _require_two_classes(function_name: str, n_classes: int) -> None:
    if n_classes != 2:
        raise ValueError(
            f"{function_name} is defined for two classes; got {n_classes}. Apply it to each pair of classes separately."
        )
