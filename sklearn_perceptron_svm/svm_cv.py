"""The kernel support vector machine, with C and gamma chosen by cross-validation."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from numbers import Integral, Real
from time import perf_counter
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, clone
from sklearn.model_selection import check_cv
from sklearn.utils import Tags, indexable
from sklearn.utils.metadata_routing import AutoRequestMixin, MetadataRouter
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ._compat import SEARCH_FORMATS, add_format_version, migrate_state
from ._kernels.kernel import KernelName
from ._search.grid import FoldResult, GridEvaluator
from ._search.regularization_path import Fold
from ._search.results import (
    build_cv_results,
    get_metric_names,
    report_failures,
    resolve_refit_metric,
    select_best_candidate,
)
from ._search.scoring import (
    SINGLE_METRIC_NAME,
    Metadata,
    Scorer,
    build_metadata_router,
    build_scorers,
    call_scorer,
    is_accuracy,
    is_single_scorer,
    route_metadata,
)
from ._svm.base import check_parameters
from ._svm.classifier import check_probability_enabled
from ._svm.dataset import TrainingSet
from ._svm.trainers import build_kernel
from ._utils.atomic_fit import as_atomic_fit
from ._utils.inspection import InspectableEstimator
from ._utils.parameters import check_integer, check_parameter, is_finite_number
from ._utils.progress import show_progress
from ._utils.typing import Data, Floats, Labels
from ._utils.validation import ClassWeight, validate_sample_weight
from .svm import KernelSVC

# The parameters of the search itself. All the others are passed to `KernelSVC`.
_SEARCH_PARAMETERS = ("Cs", "gammas", "cv", "scoring", "refit", "error_score", "n_jobs")

# An integer `Cs` gives values from _C_GRID_CENTER / _C_GRID_FACTOR to _C_GRID_CENTER * _C_GRID_FACTOR.
_C_GRID_CENTER = 10.0
_C_GRID_FACTOR = 100
# An integer `gammas` gives values within this factor of gamma="scale".
_GAMMA_GRID_FACTOR = 16
# The number of folds for cv=None, unless even the largest class has fewer samples.
_DEFAULT_N_FOLDS = 5


def _check_refit_enabled(search: Any) -> bool:
    """The `available_if` condition of the methods that need `best_estimator_`."""
    if not search.refit:
        raise AttributeError(
            "With refit=False the search has no best_estimator_. Fit a KernelSVC with its best_params_."
        )
    return True


def _check_refit_and_probability_enabled(search: Any) -> bool:
    """The `available_if` condition of the methods that need the probabilities of `best_estimator_`."""
    return _check_refit_enabled(search) and check_probability_enabled(search)


class _BestEstimatorAttribute:
    """A descriptor that forwards reads and writes to the attribute of the same name on `best_estimator_`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, search: Any, owner: type | None = None) -> Any:
        return self if search is None else getattr(search._best_estimator, self.name)

    def __set__(self, search: Any, value: Any) -> None:
        setattr(search._best_estimator, self.name, value)


class KernelSVCCV(AutoRequestMixin, ClassifierMixin, InspectableEstimator):
    """A `KernelSVC` that selects C and gamma by cross-validation, and refits the best candidate on all samples.

    It is a faster replacement for `GridSearchCV(KernelSVC(), ...)`. The folds share one kernel matrix for each gamma,
    warm-start each C from the next smaller one, and stop as soon as their test predictions are stable. The refit is an
    ordinary fit, finished by cvxopt.

    Parameters
    ----------
    Cs : int or sequence of float, default=5
        The values of C to try, or the number of logarithmically spaced values from 0.1 to 1000.
    gammas : int or sequence of float, "scale" and "auto", default=5
        The values of gamma to try, or the number of logarithmically spaced values from 1/16 to 16 times the "scale"
        of all samples. A listed "scale" is computed on each training fold. Kernels without a gamma ignore `gammas`.
    cv : int, splitter, iterable of splits or None, default=None
        As in `GridSearchCV`. None means five stratified folds, or fewer if no class has five samples.
    scoring : str, callable, list, dict or None, default=None
        One scorer or several, as in `GridSearchCV`. None means accuracy.
    refit : bool, str or callable, default=True
        Whether to fit the best candidate on all samples. With several scorers, the name of the one that selects it. A
        callable takes `cv_results_`, and returns the index of the best candidate.
    error_score : float or "raise", default=numpy.nan
        The score of a candidate on a fold where it fails, with a warning. NaN ranks last.
    n_jobs : int or None, default=None
        The number of workers: threads, unless a joblib backend is set. `cache_size` applies to each worker.
    kernel, degree, coef0, shrinking, probability, tol, cache_size, class_weight, verbose, max_iter, \
decision_function_shape, break_ties, random_state, presolve, warm_start
        As in `KernelSVC`. `warm_start` applies to the refit.

    Attributes
    ----------
    C_, gamma_ : float
        The values of C and gamma in `best_estimator_`.
    best_estimator_ : KernelSVC
        The estimator with the best parameters, fitted on all samples.
    best_params_, best_index_, best_score_, cv_results_, n_splits_, refit_time_, scorer_, multimetric_
        As in `GridSearchCV`. A fold whose test samples all have zero weight shows NaN, and is excluded from the means.
    classes_, coef_, support_, dual_coef_, kkt_violation_, …
        Every fitted attribute of `best_estimator_`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn_perceptron_svm import KernelSVCCV
    >>> search = KernelSVCCV(Cs=[0.1, 1, 10], gammas=[0.01, 0.1]).fit(*load_iris(return_X_y=True))
    >>> search.best_params_, round(search.best_score_, 2)
    ({'C': 1.0, 'gamma': 0.1}, 0.98)
    """

    best_params_: dict[str, Any]
    classes_ = _BestEstimatorAttribute()
    class_weight_ = _BestEstimatorAttribute()
    gamma_ = _BestEstimatorAttribute()
    support_ = _BestEstimatorAttribute()
    support_vectors_ = _BestEstimatorAttribute()
    n_support_ = _BestEstimatorAttribute()
    dual_coef_ = _BestEstimatorAttribute()
    coef_ = _BestEstimatorAttribute()
    intercept_ = _BestEstimatorAttribute()
    probA_ = _BestEstimatorAttribute()
    probB_ = _BestEstimatorAttribute()
    margin_ = _BestEstimatorAttribute()
    kkt_violation_ = _BestEstimatorAttribute()
    dual_objective_ = _BestEstimatorAttribute()
    relative_gap_ = _BestEstimatorAttribute()
    n_iter_ = _BestEstimatorAttribute()
    fit_status_ = _BestEstimatorAttribute()
    shape_fit_ = _BestEstimatorAttribute()
    n_features_in_ = _BestEstimatorAttribute()
    feature_names_in_ = _BestEstimatorAttribute()

    def __init__(
        self,
        *,
        Cs: int | Sequence[float] = 5,
        gammas: int | Sequence[float | str] = 5,
        cv: Any = None,
        scoring: Any = None,
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        error_score: float | str = np.nan,
        n_jobs: int | None = None,
        kernel: KernelName = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: ClassWeight = None,
        verbose: int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: int | np.random.RandomState | None = None,
        presolve: bool = True,
        warm_start: bool = False,
    ) -> None:
        self.Cs = Cs
        self.gammas = gammas
        self.cv = cv
        self.scoring = scoring
        self.refit = refit
        self.error_score = error_score
        self.n_jobs = n_jobs
        self.kernel = kernel
        self.degree = degree
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.presolve = presolve
        self.warm_start = warm_start

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = KernelSVC(kernel=self.kernel).__sklearn_tags__().input_tags
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cv_results_")

    def __getstate__(self) -> dict[str, Any]:
        return add_format_version(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_state(state, SEARCH_FORMATS))

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the requests of the fits, the splitter and the scorers, as `GridSearchCV` does."""
        return build_metadata_router(self)

    @as_atomic_fit
    def fit(
        self,
        X: Data,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        **metadata: Any,
    ) -> Self:
        """Score every C and gamma on every fold, and refit the best.

        Parameters
        ----------
        X, y
            As in `KernelSVC.fit`.
        sample_weight : array of shape (n_samples,), default=None
            Weights for both training and scoring.
        groups : array of shape (n_samples,), default=None
            Group labels for the splitter.
        **metadata
            With metadata routing enabled, any other metadata that the splitter and the scorers request.

        Returns
        -------
        self : KernelSVCCV
        """
        parameters = self.get_params(deep=False)
        template = KernelSVC(**{name: value for name, value in parameters.items() if name not in _SEARCH_PARAMETERS})
        self._check_parameters(template)
        template.set_params(verbose=False)  # The search shows one progress bar for all the fits.

        routed = route_metadata(self, "fit", {"sample_weight": sample_weight, "groups": groups} | metadata)
        data = TrainingSet.validate(template, X, y, routed.sample_weight)
        scorers, scoring_weights = self._prepare_scorers(routed.scorers, len(data.labels))
        param_grid = self._build_param_grid(template, data)

        indexable_X, indexable_y = indexable(X, y)
        accuracy_weights = scoring_weights[SINGLE_METRIC_NAME] if is_accuracy(self.scoring) else None
        folds = self._make_folds(data, indexable_X, indexable_y, routed.splitter, accuracy_weights)

        raises_errors = self.error_score == "raise"
        grid = GridEvaluator(
            template=template,
            data=data,
            X=indexable_X,
            y=indexable_y,
            Cs=param_grid["C"],
            gammas=param_grid.get("gamma", [1.0]),  # A kernel without a gamma ignores this placeholder.
            folds=folds,
            scorers=scorers,
            raises_errors=raises_errors,
        )
        results = self._evaluate_grid(grid)
        report_failures(results, self.error_score)

        previous_estimator = vars(self).get("best_estimator_") if self.warm_start else None
        self._delete_fitted_attributes()
        error_score = np.nan if raises_errors else float(self.error_score)
        self.cv_results_ = build_cv_results(param_grid, results, scorers, error_score)
        self.n_splits_ = len(folds)
        self.__dict__.update(select_best_candidate(self.cv_results_, self.refit))

        if self.refit:
            start_time = perf_counter()
            estimator = clone(template) if previous_estimator is None else deepcopy(previous_estimator)
            estimator.set_params(**template.get_params(deep=False) | self.best_params_)
            self.best_estimator_: KernelSVC = estimator.fit(X, data.classes[data.labels], routed.sample_weight)
            self.C_ = estimator.C
            self.refit_time_ = perf_counter() - start_time
        return self

    def _check_parameters(self, template: KernelSVC) -> None:
        """Validate `refit`, `error_score`, `n_jobs`, `scoring`, and the `KernelSVC` parameters in `template`."""
        check_parameters(template)

        is_valid_refit = isinstance(self.refit, bool | np.bool_ | str) or callable(self.refit)
        check_parameter(is_valid_refit, "refit", self.refit, "True, False, the name of a scorer, or a callable")
        is_valid_error_score = isinstance(self.error_score, Real) or self.error_score == "raise"
        check_parameter(is_valid_error_score, "error_score", self.error_score, "a number or 'raise'")
        is_valid_n_jobs = self.n_jobs is None or (isinstance(self.n_jobs, Integral) and self.n_jobs != 0)
        check_parameter(is_valid_n_jobs, "n_jobs", self.n_jobs, "None or an integer other than 0")

        # It raises ValueError, before any fit, if `refit` does not match `scoring`.
        resolve_refit_metric(self.refit, list(build_scorers(self.scoring)))

    def _prepare_scorers(
        self, routed_metadata: dict[str, Metadata], n_samples: int
    ) -> tuple[dict[str, tuple[Scorer, Metadata]], dict[str, Floats]]:
        """Return two dicts by metric name: each scorer with its keyword arguments, and its validated sample weights."""
        scorers = {}
        scoring_weights = {}
        for name, scorer in build_scorers(self.scoring).items():
            metadata = dict(routed_metadata[name])
            sample_weight = metadata.get("sample_weight")
            scoring_weights[name] = validate_sample_weight(sample_weight, n_samples)
            # A scalar is broadcast. Any other weights reach the scorer in the caller's container type.
            if np.isscalar(sample_weight):
                metadata["sample_weight"] = scoring_weights[name]
            scorers[name] = (scorer, metadata)
        return scorers, scoring_weights

    def _build_param_grid(self, template: KernelSVC, data: TrainingSet) -> dict[str, Sequence[Any]]:
        """Validate `Cs` and `gammas`, and return the values to try for "C" and, if the kernel has one, "gamma"."""
        Cs = _expand_grid_values("Cs", self.Cs, lambda: _C_GRID_CENTER, _C_GRID_FACTOR)
        check_parameter(all(isinstance(C, float) and C > 0 for C in Cs), "Cs", self.Cs, "positive numbers")
        if not build_kernel(template, 1.0).uses_gamma:
            return {"C": Cs}

        gammas = _expand_grid_values(
            "gammas", self.gammas, lambda: data.resolve_gamma("scale", self.kernel), _GAMMA_GRID_FACTOR
        )
        are_valid = all(gamma in ("scale", "auto") or (is_finite_number(gamma) and gamma >= 0) for gamma in gammas)
        expected = "'scale', 'auto', or numbers that are finite and not negative"
        check_parameter(are_valid, "gammas", self.gammas, expected)
        return {"C": Cs, "gamma": gammas}

    def _make_folds(
        self, data: TrainingSet, X: Data, y: ArrayLike, split_params: Metadata, accuracy_weights: Floats | None
    ) -> list[Fold]:
        """Split the samples as `cv` specifies. The splitter gets the caller's `X` and `y`, and `split_params`.

        `accuracy_weights` has the scoring weight of every sample if accuracy is the only metric, and is otherwise None.
        """
        cv = self.cv
        if cv is None:
            max_class_size = np.bincount(data.labels).max()
            cv = int(np.clip(max_class_size, 2, _DEFAULT_N_FOLDS))
        splitter = check_cv(cv, data.classes[data.labels], classifier=True)
        indices = np.arange(len(data.labels))  # Indexing it converts the masks or lists that a splitter may yield.
        splits = [(indices[train], indices[test]) for train, test in splitter.split(X, y, **split_params)]

        folds = []
        for train, test in splits:
            test_weights = None if accuracy_weights is None else accuracy_weights[test]
            folds.append(Fold(train, test, test_weights, len(splits)))

        are_valid = len(folds) > 0 and all(data.weights[fold.train].any() and len(fold.test) > 0 for fold in folds)
        expected = "splits that each have a test sample, and a training sample with a positive sample_weight"
        check_parameter(are_valid, "cv", self.cv, expected)
        return folds

    def _evaluate_grid(self, grid: GridEvaluator) -> list[FoldResult]:
        """Run the search, with a progress bar if `verbose`. Return the results ordered by C, gamma and fold index."""
        n_fits = len(grid.Cs) * len(grid.gammas) * len(grid.folds)
        with show_progress(self, self.verbose, n_fits, "fit") as report:
            results = grid.evaluate(self.n_jobs, report)
        return [results[key] for key in sorted(results)]

    def _delete_fitted_attributes(self) -> None:
        """Delete the results of any previous fit. With another `refit` or `scoring`, not all would be overwritten."""
        for name in list(vars(self)):
            if name.endswith("_"):
                del self.__dict__[name]

    @property
    def multimetric_(self) -> bool:
        """Whether the search computed several metrics."""
        check_is_fitted(self)
        return get_metric_names(self.cv_results_) != [SINGLE_METRIC_NAME]

    @property
    def scorer_(self) -> Any:
        """The scorer, or a dict of scorers by metric name."""
        check_is_fitted(self)
        scorers = build_scorers(self.scoring)
        return scorers[SINGLE_METRIC_NAME] if is_single_scorer(self.scoring) else scorers

    @property
    def _best_estimator(self) -> KernelSVC:
        return self._get_best_estimator(vars(self))

    def _get_best_estimator(self, state: Mapping[str, Any]) -> KernelSVC:
        """Return `best_estimator_` from `state`, or raise NotFittedError or AttributeError if there is none.

        `state` is the result of one call to `vars(self)`. A concurrent fit replaces that dict and never modifies it,
        so all of its entries belong to the same fit.
        """
        if "best_estimator_" not in state:
            check_is_fitted(self)
            raise AttributeError("The search was fitted with refit=False, so it has no best_estimator_.")
        return state["best_estimator_"]

    @available_if(_check_refit_enabled)
    def decision_function(self, X: Data) -> Floats:
        """Return `best_estimator_.decision_function(X)`."""
        return self._best_estimator.decision_function(X)

    @available_if(_check_refit_enabled)
    def predict(self, X: Data) -> Labels:
        """Return `best_estimator_.predict(X)`."""
        return self._best_estimator.predict(X)

    @available_if(_check_refit_and_probability_enabled)
    def predict_proba(self, X: Data) -> Floats:
        """Return `best_estimator_.predict_proba(X)`."""
        return self._best_estimator.predict_proba(X)

    @available_if(_check_refit_and_probability_enabled)
    def predict_log_proba(self, X: Data) -> Floats:
        """Return `best_estimator_.predict_log_proba(X)`."""
        return self._best_estimator.predict_log_proba(X)

    def score(self, X: Data, y: ArrayLike, sample_weight: ArrayLike | None = None, **metadata: Any) -> Any:
        """Score `best_estimator_` by `scoring`: with several scorers, by the one that `refit` names.

        With several scorers and a callable `refit`, return a dict of all the scores.
        """
        state = vars(self)
        estimator = self._get_best_estimator(state)
        scorers = build_scorers(self.scoring)
        refit_metric = resolve_refit_metric(self.refit, get_metric_names(state["cv_results_"]))
        routed = route_metadata(self, "score", {"sample_weight": sample_weight} | metadata)

        # `refit_metric` is not the name of a scorer if it is None, or a key of the dict that a single callable returns.
        scorer_names = [refit_metric] if refit_metric in scorers else list(scorers)
        scores: dict[str, float] = {}
        for name in scorer_names:
            scores |= call_scorer(name, scorers[name], estimator, X, y, routed.scorers[name])
        return scores[refit_metric] if refit_metric else scores


def _expand_grid_values(name: str, value: Any, compute_center: Callable[[], float], factor: float) -> list[Any]:
    """Convert the `value` of the parameter `name`, which is "Cs" or "gammas", to a list of floats and strings.

    An integer gives that many logarithmically spaced values from center / `factor` to center * `factor`, or only the
    center if it is 1. `compute_center` is called only for an integer.
    """
    if isinstance(value, Integral):
        n_values = int(value)
        check_integer(name, n_values, 1)
        exponents = np.linspace(-1, 1, n_values) if n_values > 1 else np.zeros(1)
        return (compute_center() * factor**exponents).tolist()

    entries = np.asarray(value, dtype=object)
    is_valid = entries.ndim == 1 and entries.size > 0 and all(isinstance(entry, Real | str) for entry in entries)
    check_parameter(is_valid, name, value, "a count, or a list of values")
    return [str(entry) if isinstance(entry, str) else float(entry) for entry in entries]
