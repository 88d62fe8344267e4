"""Compare this package's SVMs with their scikit-learn equivalents on the same cross-validation folds.

The helpers that time a fit, recompute a dual objective and format a table are also used by `__main__` and by the
benchmarks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import check_cv
from sklearn.utils import column_or_1d, get_tags, indexable

from ._kernels.kernel import Kernel
from ._kernels.precomputed import count_rows, evaluate_callable, take_rows
from ._svm.base import BaseKernelSVM, get_fitted_model, validate_prediction_input
from ._svm.class_pairs import get_pair_indices, list_class_pairs
from ._svm.model import FittedModel
from ._utils.pipelines import unwrap_estimator
from ._utils.sparse_validation import validate_sparse
from ._utils.typing import Data, Floats, Ints, Labels
from .export import get_sklearn_equivalent

__all__ = ["Comparison", "Figures", "compare_with_svc"]

# The parameters that are passed on to the scikit-learn equivalent, in addition to `kernel`.
_MODEL_PARAMETERS = {"C", "nu", "epsilon", "degree", "gamma", "coef0", "class_weight", "break_ties"}
_SHARED_PARAMETERS = _MODEL_PARAMETERS | {"shrinking", "tol", "cache_size"}

# Two regression predictions agree if they differ by at most this fraction of the targets' standard deviation.
_AGREEMENT_STD_FRACTION = 0.01


class Figures(NamedTuple):
    """One model's results, averaged over the folds."""

    fit_time: float
    """Seconds."""
    predict_time: float
    """Seconds."""
    accuracy: float
    """On the test samples. For a regressor it is R², and for a one-class SVM the fraction of inliers."""
    n_support: float
    """The number of support vectors."""
    dual_objective: float
    """Summed over class pairs. Higher is closer to the optimum."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare_with_svc`, which prints as a table."""

    ours: Figures
    """The results of this package's estimator."""
    svc: Figures
    """The results of its scikit-learn equivalent."""
    agreement: float
    """The fraction of test samples for which the two predict the same label, or for regressors, values that differ by
    at most 1% of the targets' standard deviation."""
    names: tuple[str, str] = ("KernelSVC", "SVC")
    metric: str = "accuracy"
    """The name of the metric in `Figures.accuracy`."""

    def __repr__(self) -> str:
        row_names = ("fit time (s)", "predict time (s)", self.metric, "support vectors", "dual objective")
        format_specs = (".4f", ".4f", ".4f", ".1f", ".10g")
        rows = [("", *self.names)]
        for name, spec, our_value, svc_value in zip(row_names, format_specs, self.ours, self.svc, strict=True):
            rows.append((name, format(our_value, spec), format(svc_value, spec)))
        rows.append(("agreement", f"{self.agreement:.4f}", ""))
        return format_table(rows)


class Split(NamedTuple):
    """A training set and a test set."""

    X_train: Data
    y_train: Labels
    X_test: Data
    y_test: Labels


class Trial(NamedTuple):
    """The result of one timed fit and prediction on a `Split`."""

    model: BaseEstimator  # fitted
    fit_time: float  # seconds
    predict_time: float  # seconds
    predictions: Labels  # for the test set
    accuracy: float  # on the test set; R² for a regressor


def compare_with_svc(estimator: BaseEstimator, X: Data, y: ArrayLike | None = None, cv: Any = 5) -> Comparison:
    """Cross-validate a kernel SVM and its equivalent in `sklearn.svm`, with the same parameters and folds.

    Pipeline steps before the SVM are fitted once per fold for both, and are not timed. `probability` changes no
    prediction, and is disabled. `NuSVC` ignores `class_weight`, so it gets the class weights as `sample_weight`.

    Parameters
    ----------
    estimator : KernelSVC, KernelNuSVC, KernelSVR, KernelNuSVR or KernelOneClassSVM
        Or a Pipeline that ends in one. It is cloned, not fitted.
    X, y
        The data. A one-class SVM needs no y.
    cv : int, splitter or iterable of splits, default=5
        As in `sklearn.model_selection.cross_validate`.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> from sklearn_perceptron_svm import KernelSVC
    >>> result = compare_with_svc(make_pipeline(StandardScaler(), KernelSVC()), *load_wine(return_X_y=True))
    >>> result.agreement, result.ours.dual_objective >= result.svc.dual_objective
    (1.0, True)
    """
    transformers, model = unwrap_estimator(estimator)
    if not isinstance(model, BaseKernelSVM):
        raise TypeError(
            "compare_with_svc needs a KernelSVC or another kernel SVM, or a Pipeline that ends in one; "
            f"got estimator={estimator!r}."
        )

    metric = _get_metric_name(model)
    X = validate_sparse(X)
    # With the target +1 for every sample, a one-class model's accuracy is its fraction of inliers.
    targets = np.ones(count_rows(X), dtype=int) if metric == "inliers" else column_or_1d(y)
    X, targets = indexable(X, targets)
    splitter = check_cv(cv, targets, classifier=is_classifier(model))
    is_pairwise = get_tags(estimator).input_tags.pairwise

    figures = []  # (n_folds, 2) of `Figures`
    agreements = []  # for each fold, whether the predictions for each test sample agree
    for fold_index, (train, test) in enumerate(splitter.split(X, targets)):
        split = _build_split(clone(transformers), X, targets, train, test, is_pairwise)
        our_model = clone(model)
        disabled_options = {"probability", "warm_start"} & our_model.get_params().keys()
        our_model.set_params(**dict.fromkeys(disabled_options, False))
        if fold_index == 0:
            run_trial(our_model, split)  # This warm-up keeps the loading of compiled code out of the timings.
        our_trial = run_trial(our_model, split)

        sample_weight = None
        if is_classifier(our_model) and hasattr(our_model, "nu"):
            sample_weight = our_model.class_weight_[np.searchsorted(our_model.classes_, split.y_train)]
        sklearn_trial = run_trial(_build_sklearn_equivalent(our_model), split, sample_weight=sample_weight)

        our_figures = _compute_figures(our_trial, our_model, split, sample_weight)
        sklearn_figures = _compute_figures(sklearn_trial, our_model, split, sample_weight)
        figures.append([our_figures, sklearn_figures])
        if is_regressor(our_model):
            atol = _AGREEMENT_STD_FRACTION * np.std(targets)
            agreements.append(np.isclose(our_trial.predictions, sklearn_trial.predictions, rtol=1e-12, atol=atol))
        else:
            agreements.append(our_trial.predictions == sklearn_trial.predictions)

    our_means, sklearn_means = np.mean(figures, axis=0).tolist()
    return Comparison(
        ours=Figures(*our_means),
        svc=Figures(*sklearn_means),
        agreement=float(np.concatenate(agreements).mean()),
        names=(type(model).__name__, type(sklearn_trial.model).__name__),
        metric=metric,
    )


def _get_metric_name(model: BaseKernelSVM) -> str:
    """Return the value of `Comparison.metric` for a classifier, a regressor or a one-class model."""
    if is_classifier(model):
        return "accuracy"
    if is_regressor(model):
        return "R²"
    return "inliers"


def _build_split(
    transformers: Sequence[BaseEstimator], X: Data, y: Labels, train: Ints, test: Ints, is_pairwise: bool
) -> Split:
    """Select the samples `train` and `test`, fit `transformers` on the former, and transform both.

    If `is_pairwise`, `X` is a kernel matrix, of which only the columns of the training samples are kept.
    """
    X_train = take_rows(X, train)
    X_test = take_rows(X, test)
    if is_pairwise:
        X_train = np.asarray(X_train)[:, train]
        X_test = np.asarray(X_test)[:, train]
    for transformer in transformers:
        X_train = transformer.fit_transform(X_train, y[train])
        X_test = transformer.transform(X_test)
    return Split(_to_libsvm_format(X_train), y[train], _to_libsvm_format(X_test), y[test])


def _to_libsvm_format(X: Data) -> Data:
    """Return a dense `X` unchanged, and a sparse one as a canonical CSR copy with int32 indices.

    `SVC` rejects int64 indices, and would sort the indices of the caller's matrix in place.
    """
    if not sp.issparse(X):
        return X
    X = sp.csr_array(validate_sparse(X), copy=True)
    X.indices, X.indptr = sp.safely_cast_index_arrays(X, np.int32)
    X.sum_duplicates()
    return X


def run_trial(model: BaseEstimator, split: Split, **fit_parameters: Any) -> Trial:
    """Fit `model` in place on the training set of `split`, predict the test set, and time both steps."""
    start_time = perf_counter()
    model.fit(split.X_train, split.y_train, **fit_parameters)
    fit_end_time = perf_counter()
    predictions = model.predict(split.X_test)
    predict_end_time = perf_counter()

    score = r2_score(split.y_test, predictions) if is_regressor(model) else np.mean(predictions == split.y_test)
    return Trial(model, fit_end_time - start_time, predict_end_time - fit_end_time, predictions, float(score))


def _build_sklearn_equivalent(fitted_model: BaseKernelSVM) -> BaseEstimator:
    """Return an unfitted estimator of `sklearn.svm` with the parameters of `fitted_model`."""
    kernel = fitted_model.kernel
    if kernel in ("laplacian", "cosine", "chi2"):  # SVC takes these only as callables.
        kernel = partial(pairwise_kernels, metric=kernel, filter_params=True, gamma=fitted_model.gamma_)
    parameters = {name: value for name, value in fitted_model.get_params().items() if name in _SHARED_PARAMETERS}
    return get_sklearn_equivalent(fitted_model)(kernel=kernel, **parameters)


def _compute_figures(result: Trial, our_model: BaseKernelSVM, split: Split, sample_weight: Floats | None) -> Figures:
    """Summarise the `result` of either library on one fold. The kernel of `our_model` evaluates the dual objective."""
    X_train = validate_prediction_input(our_model, split.X_train)
    kernel = get_fitted_model(our_model).kernel
    objective = compute_dual_objective(result.model, kernel, X_train, split.y_train, sample_weight)
    return Figures(result.fit_time, result.predict_time, result.accuracy, len(result.model.support_), objective)


def compute_dual_objective(
    model: BaseEstimator, kernel: Kernel, X_train: Data, y_train: Any = None, sample_weight: Floats | None = None
) -> float:
    """Return the dual objective, summed over class pairs, of any fitted SVM that has scikit-learn's attributes.

    With β = `dual_coef_`, the kernel matrix K of the support vectors, and ‖w‖² = βᵀKβ, the maximised objectives are:

    - C-SVC: Σ|β| − ½‖w‖².
    - ν-SVC: −½ρ²‖w‖², since `dual_coef_` holds the solution divided by the margin parameter ρ.
    - SVR: yᵀβ − ε·Σ|β| − ½‖w‖², where ε is `epsilon`, or 0 for ν-SVR.
    - One-class: −½‖w‖².

    A regressor needs `y_train`. A ν-classifier needs `y_train`, and the `sample_weight` of its fit if it had one.
    """
    beta = np.array(model.dual_coef_.toarray() if sp.issparse(model.dual_coef_) else model.dual_coef_, order="C")
    if callable(kernel.name):  # Evaluate it on all training samples in one call, as `SVC.fit` does.
        X_train = evaluate_callable(kernel.name, X_train, X_train)
        kernel = replace(kernel, name="precomputed")

    support = model.support_
    n_support = model.n_support_
    support_vectors = take_rows(X_train, support) if kernel.takes_vectors else None
    support_labels = np.arange(len(n_support)).repeat(n_support)
    zero_intercepts = np.zeros(len(model.intercept_))
    kernel_expansion = FittedModel(kernel, support, support_vectors, n_support, beta, zero_intercepts)
    # βᵢ·(Kβ)ᵢ, in the shape of β. The terms of one class pair sum to its ‖w‖².
    quadratic_terms = beta * kernel_expansion.score_in_dual_coef_layout(X_train, support, support_labels)

    if is_regressor(model):
        epsilon = getattr(model, "epsilon", 0)
        return float(beta[0] @ y_train[support] - epsilon * abs(beta).sum() - quadratic_terms.sum() / 2)
    if not is_classifier(model):
        return float(-quadratic_terms.sum() / 2)
    if "nu" not in model.get_params():  # `hasattr` would not do: SVC also has an attribute `nu`.
        return float(abs(beta).sum() - quadratic_terms.sum() / 2)

    # Before the division by ρ, a pair's Σ|β| was ν times the total weight of its two classes, which determines ρ.
    first_classes, second_classes = list_class_pairs(len(n_support))
    pair_indices = get_pair_indices(len(n_support))[:, support_labels].ravel()  # of each entry of β
    class_totals = np.bincount(np.searchsorted(model.classes_, y_train), sample_weight)
    pair_totals = class_totals[first_classes] + class_totals[second_classes]
    abs_beta_sums = np.bincount(pair_indices, abs(beta).ravel(), minlength=len(first_classes))
    squared_norms = np.bincount(pair_indices, quadratic_terms.ravel(), minlength=len(first_classes))
    rho = model.nu * pair_totals / np.where(abs_beta_sums > 0, abs_beta_sums, np.inf)
    return float(-(rho**2) @ squared_norms / 2)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` as a plain-text table, with the first column aligned left and the others aligned right."""
    name_width, *cell_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for name, *cells in rows:
        padded_cells = [cell.rjust(width) for cell, width in zip(cells, cell_widths, strict=True)]
        lines.append("   ".join([name.ljust(name_width), *padded_cells]).rstrip())
    return "\n".join(lines)
