"""Convert fitted estimators to scikit-learn's classes, so that they can be served without this package.

This is the only module that sets scikit-learn's private attributes. They may change in any release, so each converted
estimator is verified against the original on a few samples.
"""

import math
import pickle
from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from io import BytesIO
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import sklearn
from sklearn import linear_model, svm
from sklearn.base import BaseEstimator, is_classifier, is_outlier_detector, is_regressor
from sklearn.metrics.pairwise import chi2_kernel, cosine_similarity, laplacian_kernel
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted

from ._svm.base import get_fitted_model
from ._utils.atomic_fit import take_snapshot
from ._utils.sparse_validation import validate_sparse
from ._utils.typing import Data, Floats, Ints, Labels
from .nu_svc import KernelNuSVC
from .one_class import KernelOneClassSVM
from .perceptron import Perceptron
from .sigmoid_neuron import SigmoidNeuron
from .svm import KernelSVC
from .svr import KernelNuSVR, KernelSVR

__all__ = ["to_sklearn"]

_SKLEARN_EQUIVALENTS: dict[type, type] = {
    Perceptron: linear_model.Perceptron,
    SigmoidNeuron: linear_model.LogisticRegression,
    KernelSVC: svm.SVC,
    KernelNuSVC: svm.NuSVC,
    KernelSVR: svm.SVR,
    KernelNuSVR: svm.NuSVR,
    KernelOneClassSVM: svm.OneClassSVM,
}

# The parameters that define the model are copied. Solver settings are not, as they mean something else in scikit-learn.
_SVM_PARAMETERS = {"C", "nu", "epsilon", "kernel", "degree", "coef0", "decision_function_shape", "break_ties"}
_LINEAR_PARAMETERS = {"fit_intercept", "penalty", "alpha", "l1_ratio", "eta0"}
_COPIED_PARAMETERS = _SVM_PARAMETERS | _LINEAR_PARAMETERS | {"class_weight"}
_COPIED_ATTRIBUTES = ("classes_", "class_weight_", "n_features_in_", "feature_names_in_", "n_iter_", "fit_status_")

# The largest difference between the two estimators' scores, as a fraction of the range of the scores.
_SCORE_RANGE_RTOL = 1e-8
# The largest absolute difference between their probabilities. libsvm's pairwise coupling is only approximate.
_PROBABILITY_ATOL = 0.01
# The largest number of samples on which a conversion is verified, and of entries in them if they are generated.
_MAX_PROBE_SAMPLES = 16
_MAX_PROBE_ENTRIES = 2**22
# A score of at least this magnitude is a linear model's placeholder for a class of zero weight.
_MIN_PLACEHOLDER_SCORE = 1e299
# A magnitude of Platt's B at which the probability 1 / (1 + exp(B)) is effectively 0 or 1.
_SATURATING_LOGIT = 50
# The smallest normal float32. It stays nonzero in ONNX, and where subnormal numbers are flushed to zero.
_MIN_NORMAL_FLOAT32 = float(np.finfo(np.float32).tiny)


def to_sklearn(model: BaseEstimator) -> Any:
    """Return the fitted scikit-learn equivalent of a model. Nothing is trained, and `model` is left as it is.

    The result predicts the same labels, with scores within 1e-8 of their range and an SVM's probabilities within
    0.01. Its pickle opens where this package is not installed.

    Parameters
    ----------
    model : fitted estimator
        One of this package's estimators, a search, whose `best_estimator_` is converted, or a `Pipeline`.

    Returns
    -------
    estimator
        `Perceptron`, `LogisticRegression`, the equivalent class of `sklearn.svm`, or a `Pipeline` whose steps are
        converted. Estimators from other packages are copied.

    Raises
    ------
    ValueError
        If scikit-learn cannot express the model, or gives different results on a few verification samples.
    RuntimeError
        If this release of scikit-learn stores its fitted state in other private attributes.

    Examples
    --------
    >>> from sklearn_perceptron_svm import KernelSVC, to_sklearn
    >>> svc = to_sklearn(KernelSVC(gamma=0.5).fit([[0], [1], [3], [4]], ["low", "low", "high", "high"]))
    >>> svc, svc.predict([[5]]).tolist()
    (SVC(gamma=0.5), ['high'])
    """
    check_is_fitted(model)
    converted = _convert_estimator(model)
    _PackageReferenceChecker(BytesIO()).dump(converted)
    return converted


def get_sklearn_equivalent(model: Any) -> Any:
    """Return the scikit-learn class that corresponds to an estimator of this package, or None for any other object."""
    for package_class, sklearn_class in _SKLEARN_EQUIVALENTS.items():
        if isinstance(model, package_class):
            return sklearn_class
    return None


def _convert_estimator(model: Any) -> Any:
    """Return the verified scikit-learn equivalent of `model`, recursing into searches and pipelines."""
    if hasattr(model, "best_estimator_"):
        return _convert_estimator(model.best_estimator_)
    if isinstance(model, Pipeline):
        pipeline = copy(model)
        pipeline.steps = [(name, _convert_estimator(step)) for name, step in model.steps]
        return pipeline
    sklearn_class = get_sklearn_equivalent(model)
    if sklearn_class is None:
        return deepcopy(model)

    model = take_snapshot(model)  # Another thread may refit the original during the conversion.
    parameters = model.get_params(deep=False)
    converted = sklearn_class()
    common_names = _COPIED_PARAMETERS.intersection(converted.get_params(), parameters)
    converted.set_params(**{name: deepcopy(parameters[name]) for name in common_names})
    for name in _COPIED_ATTRIBUTES:
        if hasattr(model, name):
            setattr(converted, name, deepcopy(getattr(model, name)))

    if "kernel" in parameters:
        _set_svm_attributes(converted, model)
    else:
        _set_linear_attributes(converted, model)
    _verify_conversion(converted, model)
    return converted


class _PackageReferenceChecker(pickle.Pickler):
    """A pickler whose `dump` raises ValueError if the object refers to a class or function of this package.

    It is used only to traverse the object. Its output is not a valid pickle.
    """

    def persistent_id(self, value: Any) -> str | None:
        """Check one object of the traversal. A result of None lets the pickler descend into it."""
        if not isinstance(value, type | FunctionType):
            return None
        for definition in getattr(value, "__mro__", [value]):  # a class and its bases, or a function
            if str(definition.__module__).partition(".")[0] == __package__:
                raise ValueError(
                    f"to_sklearn cannot replace the {definition.__name__} inside this estimator. It converts only the "
                    "steps of a Pipeline, and the best_estimator_ of a search. Convert the inner estimator separately."
                )
        return ""  # Skip pickling it: that would fail for a lambda, which does not prevent using the estimator.


def _to_dense(matrix: Any) -> Floats:
    """Return a dense, C-contiguous float64 copy of an array or a sparse matrix."""
    return np.array(matrix.toarray() if sp.issparse(matrix) else matrix, dtype=np.float64, order="C")


def _increment_intercept(intercept: Floats) -> Floats:
    """Return the next larger intercept, so that a score is positive exactly where it was non-negative."""
    return np.where(intercept == 0, _MIN_NORMAL_FLOAT32, np.nextafter(intercept, np.inf))


def _set_linear_attributes(converted: Any, model: Any) -> None:
    """Copy the coefficients of `model` to `converted`, which is a `Perceptron` or a `LogisticRegression`."""
    converted.coef_ = _to_dense(validate_sparse(model.coef_, "coef_"))
    converted.intercept_ = _to_dense(validate_sparse(model.intercept_, "intercept_"))
    converted.n_features_in_ = converted.coef_.shape[1]
    if len(converted.coef_) == 1:  # At a score of 0, scikit-learn predicts the first class, and `model` the second.
        converted.intercept_ = _increment_intercept(converted.intercept_)

    if isinstance(converted, linear_model.LogisticRegression):
        if converted.l1_ratio:
            converted.solver = "saga"  # A refit needs a solver that supports every l1_ratio.
        # scikit-learn deprecates C in favour of alpha = 1 / C, so C is reset to its default.
        converted.set_params(alpha=1 / model.C, C=type(converted)().C)


def _set_svm_attributes(converted: Any, model: Any) -> None:
    """Set the public and private fitted attributes of `converted`, an estimator of `sklearn.svm`, from `model`."""
    get_fitted_model(model)  # It raises ValueError if the attributes are inconsistent.
    n_classes = len(model.classes_) if is_classifier(model) else 0
    if n_classes == 2:
        converted.break_ties = False
    elif n_classes and model.decision_function_shape == "ovo":
        if model.break_ties:
            raise ValueError('scikit-learn cannot combine break_ties=True with decision_function_shape="ovo".')
        converted.probability = False  # skl2onnx reads the default as true, and then expects a column for each class.
    converted.gamma = float(model.gamma_)
    converted._gamma = converted.gamma
    _set_kernel_expansion(converted, model, n_classes)

    converted.intercept_ = _to_dense(model.intercept_)
    if is_outlier_detector(model):  # At a score of 0, libsvm predicts an outlier, and `model` an inlier.
        converted.intercept_ = _increment_intercept(converted.intercept_)
        converted.offset_ = -converted.intercept_
    elif n_classes > 2:
        # A pair of two classes without weight scores 0. That is a vote for its second class, but SVC's "ovr" decision
        # function would count it for the first, so the score is made negative.
        converted.intercept_[converted.intercept_ == 0] = -_MIN_NORMAL_FLOAT32

    # In libsvm's attributes, a positive score means the first class of a pair. With two classes, scikit-learn's public
    # attributes have the opposite sign.
    sign = -1 if n_classes == 2 else 1
    converted._intercept_ = sign * converted.intercept_
    converted._dual_coef_ = sign * converted.dual_coef_
    if converted._sparse:
        converted._dual_coef_ = _to_csr_with_explicit_zeros(converted._dual_coef_)

    converted._probA = np.empty(0)
    converted._probB = np.empty(0)
    converted._effective_probability = hasattr(model, "predict_proba")
    if converted._effective_probability:
        _set_platt_parameters(converted, model)


def _to_csr_with_explicit_zeros(matrix: Floats) -> Any:
    """Return a CSR matrix that stores every entry, because libsvm reads its `data` as the full dense matrix."""
    csr = sp.csr_matrix(np.ones_like(matrix))
    csr.data = matrix.ravel()
    return csr


def _set_kernel_expansion(converted: Any, model: Any, n_classes: int) -> None:
    """Set the kernel, the support vectors and the dual coefficients. `n_classes` is 0 except for a classifier."""
    support_vectors = deepcopy(model.support_vectors_)
    is_sparse = sp.issparse(support_vectors)
    dual_coef = _to_dense(model.dual_coef_)
    support = np.array(model.support_, np.int32)
    n_support: Ints = np.array(model.n_support_, np.int32)
    converted.shape_fit_ = model.shape_fit_

    is_builtin_kernel = not (callable(model.kernel) or model.kernel == "precomputed")
    if model.kernel == "linear" or (is_builtin_kernel and len(support) == 0):
        # On unscaled data, the sum over the support vectors loses precision to cancellation. So each class pair gets
        # its weight vector as its only support vector. A constant model gets a zero vector, since ONNX requires one.
        converted.kernel = "linear"
        support_vectors = model.coef_ if len(support) else np.zeros((len(model.intercept_), model.n_features_in_))
        dual_coef, n_support = _build_unit_dual_coef(max(n_classes, 2))
        support = np.arange(dual_coef.shape[1], dtype=np.int32)
    elif kernel_function := _get_kernel_function(model):
        # scikit-learn evaluates a callable kernel against its stored training samples, and then selects `support_`.
        # Here the support vectors are the only stored samples.
        converted.kernel = kernel_function
        converted._BaseLibSVM__Xfit = support_vectors
        support = np.arange(len(support), dtype=np.int32)
        converted.shape_fit_ = (len(support), *model.shape_fit_[1:])

    # libsvm takes its loop bounds from `support` and `n_support`, even where the scores of `model` do not use them.
    support_count = dual_coef.shape[1]
    if support.shape != (support_count,) or (n_classes and n_support.sum() != support_count):
        raise ValueError(f"support_ and n_support_ must each account for the {support_count} columns of dual_coef_.")

    _set_support_vectors(converted, support_vectors, is_sparse)
    converted.support_ = support
    converted.dual_coef_ = dual_coef
    # libsvm stores a regressor or a one-class model as if it had two classes.
    converted._n_support = n_support if n_classes else np.full(2, len(support), np.int32)


def _build_unit_dual_coef(n_classes: int) -> tuple[Floats, Ints]:
    """Return `dual_coef_` and `n_support_` for a model in which pair k has only support vector k, with coefficient 1.

    That vector is assigned to the first class i of its pair (i, j), so its coefficient is in row j − 1.
    """
    first_classes, second_classes = np.triu_indices(n_classes, 1)
    n_pairs = len(first_classes)
    dual_coef = np.zeros((n_classes - 1, n_pairs))
    dual_coef[second_classes - 1, np.arange(n_pairs)] = 1
    return dual_coef, np.bincount(first_classes, minlength=n_classes).astype(np.int32)


def _set_support_vectors(converted: Any, support_vectors: Any, is_sparse: bool) -> None:
    """Set `support_vectors_` and `_sparse` in the format that libsvm requires for `converted.kernel`."""
    if callable(converted.kernel) or converted.kernel == "precomputed":
        converted._sparse = False
        converted.support_vectors_ = np.empty((0, 0))
    elif is_sparse:
        csr = sp.csr_matrix(support_vectors, dtype=np.float64, copy=True)  # skl2onnx does not support `csr_array`.
        csr.sum_duplicates()
        csr.indices, csr.indptr = sp.safely_cast_index_arrays(csr, np.int32)
        converted._sparse = True
        converted.support_vectors_ = csr
    else:
        converted._sparse = False
        converted.support_vectors_ = _to_dense(support_vectors)


def _get_kernel_function(model: Any) -> Callable[..., Any] | None:
    """Return the kernel of `model` as a callable if libsvm does not implement it, and otherwise None."""
    if callable(model.kernel):
        return model.kernel
    if model.kernel == "chi2" and sp.issparse(model.support_vectors_):
        raise ValueError("scikit-learn's chi2 kernel takes no sparse input. Fit the model on a dense array.")
    return {
        "chi2": partial(chi2_kernel, gamma=float(model.gamma_)),
        "cosine": cosine_similarity,
        "laplacian": partial(laplacian_kernel, gamma=float(model.gamma_)),
    }.get(model.kernel)


def _set_platt_parameters(converted: Any, model: Any) -> None:
    """Set A and B of each class pair, whose first class has the probability 1 / (1 + exp(A·score + B)).

    `model` excludes a class of zero weight from the pairwise coupling, and gives it the probability 0. libsvm cannot
    exclude a class, so each pair with that class gets A = 0, and a B that gives the class a probability of almost 0.
    """
    X = _make_probe_samples(model)
    log_probabilities = _copy_for_input(model, X).predict_log_proba(X)
    is_absent = np.isneginf(log_probabilities).all(axis=0)
    first_classes, second_classes = np.triu_indices(len(is_absent), 1)
    has_absent_class = is_absent[first_classes] | is_absent[second_classes]
    # +1 if only the first class is absent, −1 if only the second is, and 0 if both are.
    logit_signs = is_absent[first_classes].astype(float) - is_absent[second_classes].astype(float)

    converted.probability = True
    converted._probA = np.where(has_absent_class, 0.0, _to_dense(model.probA_))
    converted._probB = np.where(has_absent_class, _SATURATING_LOGIT * logit_signs, _to_dense(model.probB_))


def _make_probe_samples(model: Any) -> Data:
    """Return a few valid inputs for `model`: evenly spaced support vectors if it stores any, or else random samples."""
    support_count = len(getattr(model, "support_", ()))
    if support_count and model.kernel != "precomputed":
        stride = math.ceil(support_count / _MAX_PROBE_SAMPLES)
        return _safe_indexing(model.support_vectors_, np.arange(0, support_count, stride))

    n_features = model.coef_.shape[1] if hasattr(model, "coef_") else model.n_features_in_
    n_samples = np.clip(_MAX_PROBE_ENTRIES // n_features, 2, _MAX_PROBE_SAMPLES)
    return np.random.default_rng(0).random((n_samples, n_features))


def _copy_for_input(estimator: Any, X: Data) -> Any:
    """Return a shallow copy of `estimator` that does not warn if `X` has no feature names."""
    estimator = copy(estimator)
    if not hasattr(X, "columns"):
        vars(estimator).pop("feature_names_in_", None)
    return estimator


class _ProbeOutputs(NamedTuple):
    """An estimator's outputs for the samples on which a conversion is verified."""

    labels: Labels | None  # None for a regressor
    scores: Floats  # (n_samples, n_outputs): the decision values, or a regressor's predictions
    probabilities: Floats | None  # None if there is no `predict_proba`


def _verify_conversion(converted: Any, model: Any) -> None:
    """Compare both estimators on a few samples. Raise RuntimeError if `converted` fails, ValueError if it differs."""
    X = _make_probe_samples(model)
    expected = _compute_outputs(model, X)
    try:
        actual = _compute_outputs(converted, X)
    except Exception as error:
        raise RuntimeError(
            f"The {type(converted).__name__} of scikit-learn {sklearn.__version__} cannot predict from the attributes "
            "that to_sklearn sets. If that release has moved them, upgrade sklearn-perceptron-svm."
        ) from error

    offset = np.abs(getattr(model, "offset_", 0)).max()
    mismatch = _find_mismatch(expected, actual, offset)
    if mismatch is None:
        return
    if callable(getattr(model, "kernel", None)):
        cause = "Its callable kernel gets only the support vectors, so it must not depend on other training samples."
    else:
        cause = "Large unscaled features, a very large C or a high degree can cause that much round-off."
    raise ValueError(
        f"scikit-learn's {type(converted).__name__} would give other {mismatch} than this model. {cause} "
        f"Otherwise a parameter has changed since the fit, or scikit-learn {sklearn.__version__} has moved the "
        "private attributes that to_sklearn sets."
    )


def _compute_outputs(estimator: Any, X: Data) -> _ProbeOutputs:
    """Return the labels, scores and probabilities of `estimator` for `X`. An SVM gives the score of each class pair."""
    estimator = _copy_for_input(estimator, X)
    labels = None if is_regressor(estimator) else estimator.predict(X)
    probabilities = estimator.predict_proba(X) if hasattr(estimator, "predict_proba") else None

    if hasattr(estimator, "decision_function_shape"):
        # "ovr" counts votes, which would hide errors in the pairs' scores, and magnify their round-off near 0.
        estimator.set_params(decision_function_shape="ovo")
    scores = estimator.predict(X) if labels is None else estimator.decision_function(X)
    return _ProbeOutputs(labels, scores.reshape(len(scores), -1), probabilities)


def _find_mismatch(expected: _ProbeOutputs, actual: _ProbeOutputs, offset: float) -> str | None:
    """Return the name of the first output that differs by more than its tolerance, or None if all agree.

    `offset` is the magnitude of a one-class model's `offset_`, and otherwise 0. It is added to the range of the scores,
    because that model's support vectors may all score 0, while other samples score as low as −`offset`.
    """
    regular_scores = expected.scores[abs(expected.scores) < _MIN_PLACEHOLDER_SCORE]
    score_range = np.ptp(regular_scores) if regular_scores.size else 0
    atol = _SCORE_RANGE_RTOL * (score_range + offset) + _MIN_NORMAL_FLOAT32
    if actual.scores.shape != expected.scores.shape:
        return "scores"
    if not np.allclose(actual.scores, expected.scores, rtol=1e-13, atol=atol):  # `rtol` allows for float64 round-off.
        return "scores"

    if expected.labels is not None:
        # Where a score has changed its sign within the tolerance, round-off decides the label.
        has_same_signs = (np.sign(expected.scores) == np.sign(actual.scores)).all(axis=1)
        if actual.labels is None or not np.array_equal(expected.labels[has_same_signs], actual.labels[has_same_signs]):
            return "labels"

    if expected.probabilities is not None:
        if actual.probabilities is None:
            return "probabilities"
        if not abs(expected.probabilities - actual.probabilities).max() <= _PROBABILITY_ATOL:  # This includes NaN.
            return "probabilities"
    return None
