"""The base class of the kernel SVMs: their common parameters, fitted state, pickling and scoring.

`on_snapshot` runs a method on a shallow copy of the estimator, so that a concurrent fit cannot change what it reads.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from .._compat import SVM_FORMATS, add_format_version, deserialize_fitted_model, migrate_state, serialize_fitted_model
from .._kernels.kernel import KERNEL_NAMES
from .._utils.atomic_fit import on_snapshot
from .._utils.inspection import InspectableEstimator, compute_or_preview
from .._utils.parameters import (
    check_choice,
    check_flags,
    check_integer,
    check_parameter,
    check_positive,
    is_finite_number,
)
from .._utils.sparse_validation import validate_sparse
from .._utils.typing import Data, Floats
from .._utils.validation import validate_prediction_data
from .attributes import ModelAttribute, ModelCache, convert_to_attributes
from .consistency import check_model_dimensions
from .model import FittedModel


class BaseKernelSVM(AutoRequestMixin, InspectableEstimator):
    """An estimator whose fitted attributes describe a `FittedModel`.

    Fitting ends in `_set_fitted_attributes`, and predictions come from `_compute_scores`. Users may edit the attributes
    below, and `_model_cache` rebuilds the model when they do.
    """

    support_ = ModelAttribute()
    support_vectors_ = ModelAttribute()
    n_support_ = ModelAttribute()
    dual_coef_ = ModelAttribute()
    intercept_ = ModelAttribute()
    gamma_ = ModelAttribute()

    _model_cache: ModelCache
    _fitted_C = np.nan  # the C of the last fit; a warm start scales the dual coefficients by the ratio of the two

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.positive_only = self.kernel == "chi2"
        tags.input_tags.allow_nan = callable(self.kernel)
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_model_cache" in vars(self)

    @on_snapshot
    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes, with the model cache replaced by plain values under the key "_stored"."""
        state = add_format_version(super().__getstate__())
        if state.pop("_model_cache", None) is not None:
            state["_stored"] = serialize_fitted_model(get_fitted_model(self))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle of any release. Its arrays are checked for consistency when they are first used."""
        state = migrate_state(state, SVM_FORMATS)
        stored = state.pop("_stored", None)
        if stored is not None:
            model = deserialize_fitted_model(stored, state)
            state["_model_cache"] = ModelCache(model, is_checked=False)
        super().__setstate__(state)

    def __copy__(self) -> Self:
        return deepcopy(self)  # With shared arrays, an edit through one estimator would make the other's cache stale.

    @property
    @on_snapshot
    def coef_(self) -> Floats:
        """The weights of a linear kernel, of shape (n_pairs, n_features). They are read-only."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        model = self._model_cache.last_model
        if model.kernel.name != "linear":
            raise AttributeError(f"coef_ exists only for the linear kernel; got kernel={model.kernel.name!r}.")
        shape = len(model.intercept), model.support_vectors.shape[1]
        # Code that only lists or displays the attributes gets a lazy placeholder if the array is large.
        return compute_or_preview(self._compute_coef, shape)

    def _compute_coef(self) -> Floats:
        coef = get_fitted_model(self).compute_coef().view()
        coef.flags.writeable = False
        return coef

    def _check_parameters(self) -> None:
        """Raise ValueError if a parameter is invalid, or if the model for a warm start is inconsistent."""
        if not callable(self.kernel):
            check_choice("kernel", self.kernel, KERNEL_NAMES)
        is_keyword = isinstance(self.gamma, str) and self.gamma in ("scale", "auto")
        is_number = is_finite_number(self.gamma) and float(self.gamma) >= 0
        check_parameter(
            is_keyword or is_number, "gamma", self.gamma, "'scale', 'auto' or a number that is not negative"
        )
        check_integer("degree", self.degree, minimum=0)
        check_parameter(is_finite_number(self.coef0), "coef0", self.coef0, "a finite number")

        check_positive("tol", self.tol)
        check_positive("cache_size", self.cache_size)
        check_integer("max_iter", self.max_iter, minimum=-1)
        check_parameter(self.max_iter != 0, "max_iter", self.max_iter, "-1 or at least 1")
        check_integer("verbose", int(self.verbose) if isinstance(self.verbose, np.bool_) else self.verbose, minimum=0)
        check_flags(self, "shrinking", "presolve", "warm_start")
        if hasattr(self, "nu"):
            is_fraction = is_finite_number(self.nu) and 0 < self.nu <= 1
            check_parameter(is_fraction, "nu", self.nu, "a number above 0 and at most 1")

        # The previous model must be checked now, before validating the new X replaces `n_features_in_`.
        if self.warm_start and self.__sklearn_is_fitted__():
            get_fitted_model(self)

    def _get_warm_start_model(self) -> FittedModel | None:
        """Return the previous model if `warm_start` is set and that model can be used, and otherwise None."""
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return None
        model = self._model_cache.get_model(self.__dict__)
        # `box` holds the upper bounds on |dual_coef_|. It is None if the user has added or removed support vectors.
        return model if model.kernel.name == self.kernel and model.box is not None else None

    def _set_fitted_attributes(self, model: FittedModel, other_attributes: dict[str, Any]) -> None:
        """Set the attributes of `model` and `other_attributes` in one update, which bypasses the descriptors."""
        self.__dict__.update(
            convert_to_attributes(model, has_classes="classes_" in other_attributes),
            _model_cache=ModelCache(model, is_checked=True),
            **other_attributes,
        )

    @on_snapshot
    def _compute_scores(self, X: Data, postprocess: Callable[[FittedModel, Floats], Any]) -> Any:
        """Call `score_snapshot` on a snapshot of this estimator."""
        return score_snapshot(self, X, postprocess)


def score_snapshot(snapshot: BaseKernelSVM, X: Data, postprocess: Callable[[FittedModel, Floats], Any]) -> Any:
    """Validate X, score it in chunks of rows, and return the concatenated results of `postprocess`.

    `snapshot` is a shallow copy of an estimator, which a concurrent `fit` cannot change. `postprocess` receives the
    model and one chunk's scores, of shape (n_rows, n_pairs).
    """
    model = get_fitted_model(snapshot)
    X = _validate_rows(snapshot, model, X)
    return model.compute_scores(X, lambda scores: postprocess(model, scores))


def check_parameters(estimator: BaseKernelSVM) -> None:
    """Raise ValueError if a parameter of `estimator` is invalid."""
    estimator._check_parameters()


def get_fitted_model(estimator: BaseKernelSVM) -> FittedModel:
    """Return the model that an estimator's attributes describe, or raise ValueError if they are inconsistent."""
    attributes = estimator.__dict__
    if "_model_cache" not in attributes:  # `check_is_fitted` takes longer than scoring one row.
        check_is_fitted(estimator)
    model = attributes["_model_cache"].get_model(attributes)
    check_model_dimensions(model, attributes)
    return model


def validate_prediction_input(estimator: BaseKernelSVM, X: Data) -> Data:
    """Validate X, and return it in the form that the estimator's `FittedModel` scores."""
    return _validate_rows(estimator, get_fitted_model(estimator), X)


def _validate_rows(estimator: BaseKernelSVM, model: FittedModel, X: Data) -> Data:
    """Return X as a float64 matrix, or unconverted for a callable kernel, after checking it against the training X."""
    # `converts_rows` marks a model from release 0.1, whose callable kernel expects float64 arrays.
    if model.converts_rows or not callable(model.kernel.name):
        return validate_prediction_data(estimator, X)
    X = validate_sparse(X)
    if hasattr(estimator, "n_features_in_"):
        return validate_data(estimator, X, reset=False, skip_check_array=True)
    return X
