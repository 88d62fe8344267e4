"""The base class of the linear classifiers: prediction, pickling, warm starts and the driver of `partial_fit`.

An *output* is one pair of w and b, that is, one row of `coef_` with its intercept. Where both are in one array of
weights, the intercept is the last column, with the index n_features.

`coef_` and `intercept_` define the model. Beside them, `partial_fit` keeps a `SparseOptimizerState`, which has a
*record* (a vector of solver-specific fields, the weights first) for each column seen so far, and for the intercept.
`coef_` is computed from the records only when it is read, since with many features that costs more than a batch.
Once `coef_` exists, the user may have modified it, so the next batch compares it with the records.

`on_snapshot` runs a method on a shallow copy of the estimator, so that a concurrent fit cannot change what it reads.
`as_atomic_fit` also uses a copy, so that an error leaves the estimator unchanged.
"""

from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted

from .._compat import add_format_version
from .._utils.atomic_fit import as_atomic_fit, on_snapshot
from .._utils.inspection import InspectableEstimator, compute_or_preview
from .._utils.parameters import check_flags, check_integer, check_parameter, check_positive, is_finite_number
from .._utils.sparse import drop_unused_columns, find_nonzero_columns, gather_columns, scatter_columns
from .._utils.sparse_validation import convert_to_sparse_interface, validate_sparse
from .._utils.typing import Data, Floats, Ints, Labels, Mask, Matrix
from .._utils.validation import ClassWeight, to_canonical_format, validate_prediction_data_as_stored
from .dataset import LinearDataset, count_outputs, validate_classes, validate_partial_fit_dataset
from .optimizer_state import SparseOptimizerState

# The intercept of an absent class: one whose samples all had weight 0. The class is never predicted, and its score
# is still finite for code that reads `decision_function`.
ABSENT_CLASS_INTERCEPT = -1e300
# An intercept below this marks an absent class. It is far above ABSENT_CLASS_INTERCEPT, so that a class stays absent
# when a user averages several models.
_ABSENT_CLASS_THRESHOLD = ABSENT_CLASS_INTERCEPT / 1e100
# `coef_` and `intercept_` count as unmodified within this relative difference from the weights in the records.
_UNMODIFIED_WEIGHTS_RTOL = 1e-12


class LinearClassifier(ClassifierMixin, AutoRequestMixin, InspectableEstimator):
    """A classifier whose scores are `X @ coef_.T + intercept_`, with one output per class, or one for two classes.

    A subclass implements `fit`, and for `partial_fit` it implements `_train_on_batch`, `_extract_weights` and
    `_build_records`.

    `AutoRequestMixin` is scikit-learn's default routing of `sample_weight`. `InspectableEstimator` is a `BaseEstimator`
    whose `dir()` and HTML display do not compute a lazy attribute.
    """

    class_weight: ClassWeight
    eta0: float
    fit_intercept: bool
    l1_ratio: float
    max_iter: int
    warm_start: bool

    classes_: Labels
    intercept_: Floats
    n_features_in_: int

    _CURVE_ATTRIBUTE: ClassVar[str]  # the name of the fitted attribute that holds the learning curve
    _optimizer_state: SparseOptimizerState | None = None
    _trained_intercept: Floats  # the intercepts in `_optimizer_state`; `intercept_` differs if it was edited
    _curve_and_buffer: tuple[Any, Any] = (None, None)  # the last learning curve, and the array of which it is a view

    @cached_property
    @on_snapshot
    def coef_(self) -> Matrix:
        """The weights w of each output, with shape (n_outputs, n_features)."""
        optimizer_state = self._optimizer_state
        if optimizer_state is None:
            raise NotFittedError(f"This {type(self).__name__} has no coef_ until it is fitted.")
        n_outputs = len(self._trained_intercept)
        n_features = optimizer_state.n_columns - 1

        def compute_coef() -> Floats:
            columns, records = optimizer_state.read_all_records()
            weights = self._extract_weights(records)
            return scatter_columns(weights[:, :-1], columns[:-1], n_features)

        # Code that only lists or displays the attributes gets a lazy placeholder if the array is large.
        return compute_or_preview(compute_coef, (n_outputs, n_features))

    @as_atomic_fit
    def partial_fit(
        self, X: Data, y: ArrayLike, classes: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Train for one epoch on a batch, continuing from `coef_` and `intercept_` if they exist.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples of the batch.
        y : array-like of shape (n_samples,)
            Their labels.
        classes : array-like of shape (n_classes,), default=None
            Every label that any batch may contain. Required on the first call.
        sample_weight : array-like of shape (n_samples,), default=None
            A finite, non-negative factor on each sample's step. If all are zero, the model is unchanged.

        Returns
        -------
        self
            The updated estimator.
        """
        self._check_parameters()
        batch = validate_partial_fit_dataset(self, X, y, classes, sample_weight)
        # `batch.weights` is each sample's weight times that of its class, and `batch.labels` its index in `classes`.
        has_positive_weight = batch.weights.any()
        if not has_positive_weight and hasattr(self, "classes_"):
            return self
        self.classes_ = batch.classes

        # Train on the records of the columns that this batch uses, and of the intercept.
        X_compact, feature_columns = drop_unused_columns(batch.X)
        columns = np.append(feature_columns, batch.X.shape[1])
        optimizer_state = self._resume_optimizer_state(batch)
        records = optimizer_state.read_records(columns)
        if has_positive_weight:
            _reset_absent_intercepts(records[: batch.n_outputs, -1], batch)
            curve_value = self._train_on_batch(records, batch._replace(X=X_compact))
            self._append_to_curve(curve_value)

        self.n_iter_ = 1 if has_positive_weight else 0
        self._set_optimizer_state(optimizer_state.with_records(columns, records), records)
        return self

    @on_snapshot
    def decision_function(self, X: Data) -> Floats:
        """Return the scores w·x + b.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples to score.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, a score of 0 or more means `classes_[1]`. With more, the highest score wins.
        """
        if not hasattr(self, "classes_"):  # This test is much faster than `check_is_fitted`, which raises the error.
            check_is_fitted(self, "classes_")
        X = validate_prediction_data_as_stored(self, X)
        X, coef = self._select_scoring_operands(X)
        scores = X @ (coef[0] if len(coef) == 1 else coef.T)
        scores += self._validate_intercept()
        return scores

    @on_snapshot
    def predict(self, X: Data) -> Labels:
        """Return the class of each sample.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples to classify.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        scores = self.decision_function(X)
        class_indices = scores >= 0 if scores.ndim == 1 else scores.argmax(axis=1)
        return np.asarray(self.classes_).take(class_indices)

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse matrix. A pickle then holds only the weights that are not zero.

        It is a `csr_matrix` or a `csr_array`, as scikit-learn's `sparse_interface` setting selects.

        Returns
        -------
        self
            The estimator, which gives the same scores.
        """
        self.coef_ = convert_to_sparse_interface(validate_sparse(self.coef_, "coef_"))
        return self

    def densify(self) -> Self:
        """Store `coef_` as an array, as `fit` and `partial_fit` do.

        Returns
        -------
        self
            The estimator, which gives the same scores.
        """
        coef = validate_sparse(self.coef_, "coef_")
        self.coef_ = coef.toarray(order="F") if sp.issparse(coef) else coef
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @on_snapshot
    def __getstate__(self) -> dict[str, Any]:
        """Return plain arrays: `coef_`, and under "_entries" the columns and records of the optimizer state."""
        state = add_format_version(super().__getstate__())
        state.pop("_curve_and_buffer", None)
        optimizer_state = state.pop("_optimizer_state", None)
        if optimizer_state is not None:
            state["coef_"] = self.coef_
            if not sp.issparse(self.coef_):  # After `sparsify`, the pickle holds only the non-zero weights.
                state["_entries"] = optimizer_state.read_all_records()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        entries = self.__dict__.pop("_entries", None)
        if entries:
            columns, records = entries
            intercept_column = columns[-1]
            self._optimizer_state = SparseOptimizerState(intercept_column + 1, columns, records)

    # The methods that a subclass implements. `records` has shape (n_fields, n_columns) and weights have shape
    # (n_outputs, n_columns), both with the intercept last. The first n_outputs fields are the weights being trained.

    def _train_on_batch(self, records: Floats, batch: LinearDataset, /) -> float:
        """Train for one epoch, in place on the records of the batch's columns. Return the learning curve's value."""
        raise NotImplementedError

    def _extract_weights(self, records: Floats, /) -> Floats:
        """Return the weights with which the model predicts, for the columns of `records`."""
        raise NotImplementedError

    def _build_records(self, weights: Floats, previous_records: Floats | None, /) -> Floats:
        """Return the records from which to train, given initial `weights` that did not come from `_train_on_batch`.

        `previous_records` holds the records that the same columns had until now, if there were any.
        """
        raise NotImplementedError

    def _check_parameters(self) -> None:
        """Raise ValueError if a constructor parameter is invalid. A subclass extends this with its parameters."""
        check_positive("eta0", self.eta0)
        is_valid_l1_ratio = is_finite_number(self.l1_ratio) and 0 <= self.l1_ratio <= 1
        check_parameter(is_valid_l1_ratio, "l1_ratio", self.l1_ratio, "from 0 to 1")
        check_integer("max_iter", self.max_iter, minimum=1)
        check_flags(self, "fit_intercept", "warm_start")
        check_integer("verbose", self.verbose, minimum=0)

    def _select_scoring_operands(self, X: Matrix) -> tuple[Matrix, Floats]:
        """Return X and a dense `coef_`, both restricted to the columns that X uses if that avoids reading all of it."""
        n_features = X.shape[1]
        n_outputs = count_outputs(validate_classes(self.classes_))
        if not self._is_coef_materialized():
            optimizer_state = self._get_matching_optimizer_state(n_outputs, n_features)
            if optimizer_state is not None:
                X, columns = drop_unused_columns(X)
                records = optimizer_state.read_records(np.append(columns, n_features))
                return X, self._extract_weights(records)[:, :-1]

        coef = self._validate_coef(n_features)
        # For a sparse X, SciPy would copy the whole of a `coef_` that is not in Fortran order.
        if isinstance(coef, np.ndarray) and (coef.flags.f_contiguous or isinstance(X, np.ndarray)):
            return X, coef
        X, columns = drop_unused_columns(X)
        return X, gather_columns(coef, columns)

    def _is_coef_materialized(self) -> bool:
        """Whether `coef_` has been assigned or read since the last batch, so that the user may have modified it."""
        return "coef_" in vars(self)

    def _get_matching_optimizer_state(self, n_outputs: int, n_features: int) -> SparseOptimizerState | None:
        """Return the optimizer state, if any, unless an edit of `classes_` or `n_features_in_` changed the shape."""
        optimizer_state = self._optimizer_state
        if optimizer_state is None:
            return None
        has_same_shape = optimizer_state.n_columns == n_features + 1 and len(self._trained_intercept) == n_outputs
        return optimizer_state if has_same_shape else None

    def _validate_coef(self, n_features: int) -> Matrix:
        """Return `coef_`, which the user may have assigned, as a float64 array or a canonical CSR matrix."""
        coef = self.coef_
        if isinstance(coef, np.ndarray) or not sp.issparse(coef):
            coef = np.array(coef, dtype=np.float64, ndmin=2, copy=None)
        else:
            coef = to_canonical_format(validate_sparse(coef, "coef_"))

        expected_shape = (count_outputs(self.classes_), n_features)
        if coef.shape != expected_shape:
            raise ValueError(
                f"coef_ has shape {coef.shape}, but {len(self.classes_)} classes_ and {n_features} features "
                f"need {expected_shape}."
            )
        return coef

    def _validate_intercept(self) -> Floats:
        """Return `intercept_`, or 0 if there is none, as a float64 array that broadcasts to shape (n_outputs,)."""
        n_outputs = count_outputs(self.classes_)
        intercept = np.asarray(getattr(self, "intercept_", 0), dtype=np.float64).ravel()
        if len(intercept) not in (1, n_outputs):
            raise ValueError(
                f"intercept_ has {len(intercept)} entries, but {len(self.classes_)} classes_ need {n_outputs}."
            )
        return intercept

    def _gather_weights(self, coef: Matrix, columns: Ints) -> Floats:
        """Return `coef[:, columns]` as a dense array, with `intercept_` appended as the last column."""
        weights = np.empty((coef.shape[0], len(columns) + 1))
        weights[:, :-1] = gather_columns(coef, columns)
        weights[:, -1] = self._validate_intercept()
        return weights

    def _get_warm_start_coef(self, dataset: LinearDataset) -> Matrix | None:
        """Return the `coef_` from which `fit` starts, or None for a cold start.

        The start is cold if the classes have changed, or if `coef_` or `intercept_` has the wrong shape.
        """
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        validate_sparse(self.coef_, "coef_")  # A malformed matrix raises, unlike one of the wrong shape.

        has_same_classes = np.array_equal(getattr(self, "classes_", dataset.classes), dataset.classes)
        self.classes_ = dataset.classes  # The shapes are validated against `classes_`.
        with suppress(ValueError):
            self._validate_intercept()
            if has_same_classes:
                return self._validate_coef(dataset.X.shape[1])
        return None

    def _resume_optimizer_state(self, batch: LinearDataset) -> SparseOptimizerState:
        """Return the optimizer state from which to train on `batch`.

        That is the stored state if it still agrees with `coef_` and `intercept_`. Otherwise a new one is built from
        these attributes, or from zeros if the estimator has none.
        """
        n_features = batch.X.shape[1]
        stored_state = self._get_matching_optimizer_state(batch.n_outputs, n_features)
        if stored_state is not None:
            is_intercept_unmodified = (self._validate_intercept() == self._trained_intercept).all()
            if is_intercept_unmodified and not self._is_coef_materialized():
                return stored_state

        if hasattr(self, "coef_"):
            coef = self._validate_coef(n_features)
        else:
            coef = sp.csr_array((batch.n_outputs, n_features))

        # Every column that has a non-zero weight or a record, in ascending order, so the intercept is last.
        stored_columns = [n_features] if stored_state is None else stored_state.read_all_records()[0]
        columns = np.union1d(find_nonzero_columns(coef), stored_columns)
        weights = self._gather_weights(coef, columns[:-1])
        if not np.isfinite(weights).all():
            raise ValueError("coef_ and intercept_ must be finite for partial_fit to continue from them.")

        stored_records = None
        if stored_state is not None:
            stored_records = stored_state.read_records(columns)
            if np.allclose(weights, self._extract_weights(stored_records), rtol=_UNMODIFIED_WEIGHTS_RTOL, atol=0):
                return stored_state
        return SparseOptimizerState(n_features + 1, columns, self._build_records(weights, stored_records))

    def _set_optimizer_state(self, optimizer_state: SparseOptimizerState, records: Floats) -> None:
        """Make `optimizer_state` the model: set `intercept_` from the last of `records`, and invalidate `coef_`."""
        self._optimizer_state = optimizer_state
        self._trained_intercept = self._extract_weights(records[:, -1:])[:, 0]
        self.intercept_ = self._trained_intercept.copy()
        self.__dict__.pop("coef_", None)

    def _append_to_curve(self, value: float) -> None:
        """Append `value` to the learning curve in amortised constant time: the curve is a view of a longer buffer."""
        curve = getattr(self, self._CURVE_ATTRIBUTE, ())
        length = len(curve)
        buffered_curve, buffer = self._curve_and_buffer
        # `fit`, unpickling or the user may have replaced the curve with an array that is not in the buffer.
        if curve is not buffered_curve or length == len(buffer):
            buffer = np.full(2 * length + 1, value)  # The dtype is that of `value`: int or float.
            buffer[:length] = curve

        buffer[length] = value
        extended_curve = buffer[: length + 1]
        self._curve_and_buffer = (extended_curve, buffer)
        setattr(self, self._CURVE_ATTRIBUTE, extended_curve)


def is_class_absent(intercepts: Floats) -> Mask:
    """Return for each output whether its intercept marks a class that had no sample of positive weight."""
    return intercepts < _ABSENT_CLASS_THRESHOLD


def _reset_absent_intercepts(intercepts: Floats, batch: LinearDataset) -> None:
    """Set to 0, in place, the intercept of each absent class that has a sample of positive weight in `batch`."""
    is_absent = is_class_absent(intercepts)
    if is_absent.any():
        is_in_batch = np.isin(np.arange(len(intercepts)), batch.labels[batch.weights > 0])
        intercepts[is_absent & is_in_batch] = 0
