"""Slow reference implementations of the SVMs' kernels, duals and KKT conditions, from public attributes only."""

from itertools import combinations

import cvxopt.solvers
import numpy as np
import scipy.sparse as sp
from numpy.testing import assert_array_less
from sklearn import svm
from sklearn.base import is_classifier, is_regressor

from sklearn_perceptron_svm import KernelNuSVC, KernelNuSVR, KernelOneClassSVM, KernelSVR

SKLEARN_EQUIVALENTS = {
    KernelNuSVC: svm.NuSVC,
    KernelSVR: svm.SVR,
    KernelNuSVR: svm.NuSVR,
    KernelOneClassSVM: svm.OneClassSVM,
}


def compute_kernel_matrix(model, A, B):
    """Return the kernel of `model` between the rows of A and B, from its definition, in extended precision."""
    A, B = (np.asarray(X.toarray() if sp.issparse(X) else X, dtype=np.longdouble) for X in (A, B))
    gamma = model.gamma_

    def sum_over_features(term):
        return sum(term(a[:, None], b[None]) for a, b in zip(A.T, B.T, strict=True))

    def normalize_rows(X):
        return X / np.maximum(np.sqrt((X * X).sum(axis=1, keepdims=True)), 1e-300)

    return {
        "linear": lambda: A @ B.T,
        "poly": lambda: (gamma * A @ B.T + model.coef0) ** model.degree,
        "sigmoid": lambda: np.tanh(gamma * A @ B.T + model.coef0),
        "cosine": lambda: normalize_rows(A) @ normalize_rows(B).T,
        "rbf": lambda: np.exp(-gamma * sum_over_features(lambda a, b: (a - b) ** 2)),
        "laplacian": lambda: np.exp(-gamma * sum_over_features(lambda a, b: abs(a - b))),
        "chi2": lambda: np.exp(-gamma * sum_over_features(lambda a, b: (a - b) ** 2 / np.maximum(a + b, 1e-300))),
    }[model.kernel]()


def iter_class_pairs(model, y):
    """Yield, for each one-vs-one pair, the row indices, their signs ±1, and their multipliers β = sign·α."""
    labels = np.searchsorted(model.classes_, y)
    n_classes = len(model.classes_)
    dual_coef = np.zeros((n_classes - 1, len(y)))
    dual_coef[:, model.support_] = model.dual_coef_
    for i, j in combinations(range(n_classes), 2):
        rows = np.flatnonzero((labels == i) | (labels == j))
        signs = np.where(labels[rows] == (j if n_classes == 2 else i), 1, -1)
        yield rows, signs, np.where(labels[rows] == i, dual_coef[j - 1, rows], dual_coef[i, rows])


def compute_svc_violations(model, X, y, weights=None):
    """Assert that the multipliers of a fitted `KernelSVC` are feasible, and return the KKT violation of each pair."""
    weights = model.class_weight_[np.searchsorted(model.classes_, y)] * (1 if weights is None else weights)
    upper_bounds = np.multiply(model.C, weights, out=np.zeros(len(y)), where=weights > 0)
    violations = []
    for pair, (rows, signs, beta) in enumerate(iter_class_pairs(model, y)):
        alpha = signs * beta
        upper = upper_bounds[rows]
        is_support = beta != 0
        assert alpha.min() >= 0
        assert_array_less(alpha, upper * (1 + 1e-12) + 1e-300)
        assert abs(beta.sum()) <= 1e-9 * alpha.sum()

        if model.kernel == "linear":
            scores = X[rows] @ model.coef_[pair].astype(np.longdouble)
        elif model.kernel == "precomputed":
            scores = X[np.ix_(rows, rows[is_support])] @ beta[is_support]
        else:
            scores = compute_kernel_matrix(model, X[rows], X[rows[is_support]]) @ beta[is_support]
        neg_gradient = signs - scores

        is_below_upper = alpha < upper * (1 - 1e-12)
        in_up_set = np.where(signs > 0, is_below_upper, is_support)
        in_low_set = np.where(signs > 0, is_support, is_below_upper)
        g_max = neg_gradient[in_up_set].max(initial=-np.inf)
        g_min = neg_gradient[in_low_set].min(initial=np.inf)
        violations.append(float(g_max - g_min))
    return np.maximum(violations, 0)


def solve_svc_dual(K, signs, C):
    """Solve the C-SVC dual densely with cvxopt. Return the multipliers α, the intercept and the objective."""
    n_samples = len(signs)
    arrays = (
        np.outer(signs, signs) * K,
        -np.ones(n_samples),
        np.vstack([-np.eye(n_samples), np.eye(n_samples)]),
        np.r_[np.zeros(n_samples), C * np.ones(n_samples)],
        signs[None],
        np.zeros(1),
    )
    options = {"show_progress": False, "abstol": 1e-11, "reltol": 1e-12}
    result = cvxopt.solvers.qp(*(cvxopt.matrix(array.astype(float)) for array in arrays), options=options)
    return np.ravel(result["x"]), result["y"][0], -result["primal objective"]


def compute_scores(model, X):
    """Return `decision_function(X)`, or `predict(X)` for a regressor."""
    return getattr(model, "decision_function", model.predict)(X)


def solve_box_qp(P, q, lower, upper, A, b):
    """Minimize ½xᵀPx + qᵀx with lower ≤ x ≤ upper and Ax = b. Return x, the equalities' multipliers and the minimum."""
    arrays = P, q, np.vstack([-np.eye(len(q)), np.eye(len(q))]), np.r_[-lower, upper], A, b
    options = {"show_progress": False, "abstol": 1e-11, "reltol": 1e-12}
    result = cvxopt.solvers.qp(*(cvxopt.matrix(np.array(array, float)) for array in arrays), options=options)
    return np.ravel(result["x"]), np.ravel(result["y"]), result["primal objective"]


def solve_reference_dual(model, K, y, weights):
    """Solve the dual of a binary ν-SVC, an SVR or a one-class SVM densely. Return the training scores and objective."""
    ones = np.ones(len(K))
    alpha_sum = getattr(model, "nu", 0) * weights.sum()
    if is_regressor(model):
        signs = np.r_[ones, -ones]
        upper = model.C * np.r_[weights, weights]
        A, b = ([signs], [0]) if isinstance(model, KernelSVR) else ([signs, abs(signs)], [0, model.C * alpha_sum])
        P = np.outer(signs, signs) * np.tile(K, (2, 2))
        q = getattr(model, "epsilon", 0) - signs * np.r_[y, y]
        alpha, multipliers, value = solve_box_qp(P, q, 0 * upper, upper, A, b)
        return K @ (alpha[: len(K)] - alpha[len(K) :]) + multipliers[0], -value
    if is_classifier(model):
        signs = 2.0 * y - 1
        alpha, (b, minus_rho), value = solve_box_qp(
            np.outer(signs, signs) * K, 0 * ones, 0 * ones, weights, [signs, ones], [0, alpha_sum]
        )
        return (K @ (signs * alpha) + b) / -minus_rho, -value
    alpha, (minus_rho,), value = solve_box_qp(K, 0 * ones, 0 * ones, weights, [ones], [alpha_sum])
    return K @ alpha + minus_rho, -value


def compute_svm_violation(model, X, y, weights, has_fallback=False):
    """Assert that the multipliers of a ν-SVC, an SVR or a one-class SVM are feasible. Return the max KKT violation.

    The violation is relative to the margin, the range of y, or `offset_`, respectively. `has_fallback` says that a
    pair of a ν-SVC may have fallen back to a C-SVC, and so may have a larger ν than `model.nu`.
    """
    if is_classifier(model):
        return _compute_nu_svc_violation(model, X, y, weights, has_fallback)

    beta = np.zeros(len(X))
    beta[model.support_] = model.dual_coef_[0]
    if is_regressor(model):
        return _compute_svr_violation(model, X, y, weights, beta)
    return _compute_one_class_violation(model, X, weights, beta)


def _compute_kernel_sums(model, X, beta, pair=0):
    """Return Kβ, where K is the kernel matrix of X. A linear model uses the primal weights of this `pair`."""
    if model.kernel == "linear":
        return X @ model.coef_[pair].astype(np.longdouble)
    return compute_kernel_matrix(model, X, X[beta != 0]) @ beta[beta != 0]


def _compute_group_violation(neg_gradient, alpha, upper):
    """Assert 0 ≤ alpha ≤ upper, and return the KKT violation of variables that share one equality constraint."""
    assert (alpha >= 0).all()
    assert (alpha <= upper * (1 + 1e-9)).all()
    g_max = neg_gradient[alpha < upper * (1 - 1e-9)].max(initial=-np.inf)
    g_min = neg_gradient[alpha > 0].min(initial=np.inf)
    return g_max - g_min


def _compute_nu_svc_violation(model, X, y, weights, has_fallback):
    weights = weights * model.class_weight_[y]
    max_violation = 0.0
    for pair, (rows, signs, beta) in enumerate(iter_class_pairs(model, y)):
        if not beta.any():
            continue
        assert abs(beta.sum()) <= 1e-9 * abs(beta).sum()

        pair_weights = weights[rows]
        if has_fallback:  # The pair's ν is unknown, so its largest multiplier gives its C.
            is_weighted = pair_weights > 0
            upper = pair_weights * (abs(beta[is_weighted]) / pair_weights[is_weighted]).max()
        else:
            upper = pair_weights * abs(beta).sum() / (model.nu * pair_weights.sum())

        alpha = signs * beta
        neg_gradient = -signs * _compute_kernel_sums(model, X[rows], beta, pair)
        for in_class in (signs > 0, signs < 0):
            violation = _compute_group_violation(neg_gradient[in_class], alpha[in_class], upper[in_class])
            max_violation = max(max_violation, violation)
    return float(max_violation)


def _compute_one_class_violation(model, X, weights, beta):
    assert abs(beta.sum() / (model.nu * weights.sum()) - 1) < 1e-9
    training_scores = _compute_kernel_sums(model, X, beta)
    violation = _compute_group_violation(-training_scores, beta, weights)

    # The estimator may lower the scores of its outliers by 2e-4 of the score range.
    offset = abs(model.offset_[0])
    max_shift = 2e-4 * max(np.ptp(training_scores[weights > 0]), offset)
    return float((violation - max_shift) / offset)


def _compute_svr_violation(model, X, y, weights, beta):
    upper = np.multiply(model.C, weights, out=0 * weights, where=weights > 0)
    assert (abs(beta) <= upper * (1 + 1e-9)).all()
    assert abs(beta.sum()) <= 1e-9 * (abs(beta).sum() if isinstance(model, KernelSVR) else upper.sum())
    if isinstance(model, KernelNuSVR):
        nu_ratio = abs(beta).sum() / upper.sum() / model.nu
        assert nu_ratio < 1 + 1e-9
        assert nu_ratio > 1 - 1e-6 or model.epsilon_ <= model.tol * np.ptp(y)

    # The term ε·|β| has one derivative for an increase of β and another for a decrease.
    residuals = y - _compute_kernel_sums(model, X, beta)
    up_gradients = residuals - np.where(beta < 0, -1, 1) * model.epsilon_
    low_gradients = residuals - np.where(beta > 0, 1, -1) * model.epsilon_
    g_max = up_gradients[beta < upper * (1 - 1e-9)].max(initial=-np.inf)
    g_min = low_gradients[beta > -upper * (1 - 1e-9)].min(initial=np.inf)
    return float((g_max - g_min) / (np.ptp(y[weights > 0]) or 1))


def compute_pair_scores(model, rows):
    """Return the scores of each pair of classes, from the public attributes."""
    K = compute_kernel_matrix(model, rows, model.support_vectors_).astype(float)
    beta = np.asarray(model.dual_coef_)
    labels = np.arange(len(model.n_support_)).repeat(model.n_support_)
    n_classes = len(model.classes_)
    pairs = zip(*np.triu_indices(n_classes, 1), strict=True)
    pair_coefs = [beta[j - 1] * (labels == i) + beta[i] * (labels == j) for i, j in pairs]
    return (K @ np.transpose(pair_coefs) + model.intercept_).squeeze()
