"""Rosenblatt's perceptron, as a scikit-learn estimator.

The solver's weights and accumulators for one column of X are that column's *record*. An array of `records` has one
column per feature in use, and a last one for the intercept. `PerceptronState` gives names to its rows.
"""

import math
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from ._compat import PERCEPTRON_FORMATS, migrate_state
from ._linear_model.base import ABSENT_CLASS_INTERCEPT, LinearClassifier, is_class_absent
from ._linear_model.dataset import LinearDataset, validate_fit_dataset
from ._linear_model.optimizer_state import SparseOptimizerState
from ._linear_model.perceptron.regularization import WeightDecay, apply_pending_decay
from ._linear_model.perceptron.state import PerceptronState, build_initial_counts, build_initial_records
from ._linear_model.perceptron.training import PerceptronOptions, train_perceptron
from ._linear_model.perceptron.visits import VisitSequence, build_visits_by_content, build_visits_by_position
from ._utils.atomic_fit import as_atomic_fit
from ._utils.parameters import check_choice, check_flags, check_integer, check_parameter, is_finite_number
from ._utils.progress import ProgressCallback, discard_progress, show_progress
from ._utils.sparse import drop_unused_columns, find_nonzero_columns, scatter_columns
from ._utils.typing import Data, Floats, Ints, Mask, Matrix
from ._utils.validation import ClassWeight


class Perceptron(LinearClassifier):
    """A linear classifier trained by Rosenblatt's rule.

    A sample with y(w·x + b) ≤ 0, where y = ±1, is a mistake: it adds `eta0`·weight·y·x to w and `eta0`·weight·y
    to b. Training ends at the first epoch without a mistake or, if the classes overlap, when the mistakes stop
    decreasing. An output is one pair of w and b. Two classes share one output. With more, each class has an
    output that learns it against the rest.

    Parameters
    ----------
    penalty : "l2", "l1", "elasticnet" or None, default=None
        The regularization applied to w at every visit to a sample, as in scikit-learn's `Perceptron`.
    alpha : float, default=0.0001
        The strength of the penalty.
    l1_ratio : float, default=0.15
        The L1 fraction of the penalty, if `penalty="elasticnet"`.
    eta0 : float, default=1.0
        The step size. Without a penalty or a warm start, it only scales the weights.
    fit_intercept : bool, default=True
        Whether to learn b.
    max_iter : int, default=1000
        The maximum number of epochs in `fit`.
    n_iter_no_change : int or None, default=5
        An output may stop after this many epochs that do not reduce its mistakes by a quarter. Without a penalty,
        it first searches for a margin of at least 1/1000 of a typical sample's norm. None disables this rule.
    shuffle : bool, default=True
        Whether to visit the samples in a random order. In `fit`, that order depends on `random_state` and on
        the samples' content, not on their position, and a weight of k is the same as k copies of the sample.
        Otherwise a weight scales the step.
    random_state : int, RandomState instance or None, default=0
        The seed of the shuffle.
    average : "auto" or bool, default="auto"
        Whether to return the weights averaged over all visits, which vary far less if the classes overlap.
        "auto" returns an output's separating weights if it found them, and otherwise the averaged ones.
        With an L1 penalty it returns the last weights, since their average would not be sparse.
    class_weight : dict, "balanced" or None, default=None
        A factor on the weights of each class's samples. "balanced" gives each class the same total weight.
    warm_start : bool, default=False
        Whether `fit` starts from `coef_` and `intercept_`, if the classes and the number of features are unchanged.
    verbose : int, default=0
        Whether `fit` shows a progress bar.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        Each output's w. It may be assigned or edited, as may `intercept_`.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        Each output's b, which is minus its threshold.
    converged_ : bool
        Whether every output had an epoch without a mistake, which proves the classes linearly separable. After
        `partial_fit`, whether the batches since each output's last mistake have at least as many samples as that
        output has made mistakes in total.
    mistakes_ : ndarray of shape (n_epochs,)
        The mistakes in each epoch, summed over the outputs. Each call of `partial_fit` appends one count.
    n_iter_ : int
        The largest number of epochs that any output ran in the last call.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of the features, if X had string column names.

    Examples
    --------
    >>> from sklearn_perceptron_svm import Perceptron
    >>> X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> model = Perceptron(shuffle=False).fit(X, [0, 0, 0, 1])
    >>> model.converged_, model.coef_, model.intercept_
    (True, array([[3., 2.]]), array([-4.]))
    >>> Perceptron().fit(X, [0, 1, 1, 0]).converged_  # No line separates XOR.
    False
    """

    _CURVE_ATTRIBUTE = "mistakes_"

    # Pickles store these three, under these names and as plain values.
    _counts: Ints  # (3, n_outputs): the `counts` of the `PerceptronState`
    _decay: tuple[float, ...]  # the fields of the `WeightDecay` with which the records were trained
    _averaged: Mask  # (n_outputs,): whether `coef_` holds the output's averaged weights or its last ones

    def __init__(
        self,
        *,
        penalty: Literal["l2", "l1", "elasticnet"] | None = None,
        alpha: float = 0.0001,
        l1_ratio: float = 0.15,
        eta0: float = 1.0,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        n_iter_no_change: int | None = 5,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = 0,
        average: Literal["auto"] | bool = "auto",
        class_weight: ClassWeight = None,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self.penalty = penalty
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.eta0 = eta0
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.n_iter_no_change = n_iter_no_change
        self.shuffle = shuffle
        self.random_state = random_state
        self.average = average
        self.class_weight = class_weight
        self.warm_start = warm_start
        self.verbose = verbose

    @as_atomic_fit
    def fit(self, X: Data, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train until the classes are separated, or the mistakes stop decreasing.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), default=None
            A finite, non-negative weight for each sample.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_parameters()
        dataset = validate_fit_dataset(self, X, y, sample_weight)
        present_classes = dataset.find_present_classes()
        X_compact, used_columns = drop_unused_columns(dataset.X)
        if self.shuffle:
            visits = build_visits_by_content(dataset, self._draw_seed())
        else:
            visits = build_visits_by_position(dataset.labels, dataset.weights, seed=None)

        columns, initial_weights = self._build_initial_weights(dataset, used_columns)
        records = self._build_records(initial_weights, None)
        state = PerceptronState(records, self._counts)
        with show_progress(self, self.verbose, None, "pass") as report_progress:
            self.mistakes_ = np.array(self._run_solver(state, X_compact, visits, self.max_iter, report_progress))

        self.classes_ = dataset.classes
        self.n_iter_ = len(self.mistakes_)
        self._set_convergence(is_separated=state.mistake_free_visit_counts > 0)
        for absent_class in set(range(len(self.classes_))).difference(present_classes):
            records[absent_class :: dataset.n_outputs] = 0  # every field of that class's output
            state.weights[absent_class, -1] = ABSENT_CLASS_INTERCEPT

        n_features = self.n_features_in_
        optimizer_state = SparseOptimizerState(n_features + 1, np.append(columns, n_features), records)
        self._set_optimizer_state(optimizer_state, records)
        self.coef_ = scatter_columns(state.compute_model_weights(self._averaged)[:, :-1], columns, n_features)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_state(state, PERCEPTRON_FORMATS))

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.penalty is not None:
            check_choice("penalty", self.penalty, ("l2", "l1", "elasticnet", None))
        check_parameter(is_finite_number(self.alpha) and self.alpha >= 0, "alpha", self.alpha, "a non-negative number")
        check_flags(self, "shuffle")
        check_choice("average", self.average, ("auto", True, False))
        if self.n_iter_no_change is not None:
            check_integer("n_iter_no_change", self.n_iter_no_change, 1)

        seed = self.random_state
        is_valid_seed = seed >= 0 if isinstance(seed, Integral) else isinstance(seed, np.random.RandomState | None)
        check_parameter(is_valid_seed, "random_state", seed, "a non-negative integer, a RandomState or None")

    def _draw_seed(self) -> int:
        """Return `random_state` if it is an integer, and otherwise draw a seed from the generator that it selects."""
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _compute_decay(self) -> WeightDecay:
        """Return the penalty of one visit, from the current `penalty`, `alpha`, `l1_ratio` and `eta0`."""
        l1_ratio = float({"l2": 0, "l1": 1}.get(str(self.penalty), self.l1_ratio))
        strength = float(self.eta0) * float(self.alpha) if self.penalty else 0.0
        # An L2 step above 1 would flip the signs of the weights.
        return WeightDecay(l2_step=min(strength * (1 - l1_ratio), 1.0), l1_step=strength * l1_ratio)

    def _build_initial_weights(self, dataset: LinearDataset, used_columns: Ints) -> tuple[Ints, Floats]:
        """Return the columns that `fit` trains, and their initial weights with the intercepts appended.

        The columns begin with `used_columns`, which are those of the compacted X. A warm start adds the other columns
        in which `coef_` is non-zero: no sample updates those weights, but a penalty decays them.
        """
        coef = self._get_warm_start_coef(dataset)
        if coef is None:
            return used_columns, np.zeros((dataset.n_outputs, len(used_columns) + 1))

        other_columns = np.setdiff1d(find_nonzero_columns(coef), used_columns)
        columns = np.concatenate([used_columns, other_columns])
        weights = self._gather_weights(coef, columns)
        intercepts = weights[:, -1]
        if self.fit_intercept:
            intercepts[is_class_absent(intercepts)] = 0
        else:
            intercepts[:] = 0
        return columns, weights

    def _run_solver(
        self,
        state: PerceptronState,
        X: Matrix,
        visits: VisitSequence,
        max_epochs: int,
        report_progress: ProgressCallback,
    ) -> list[int]:
        """Train `state` in place with the step sizes scaled by `eta0`, and return the mistakes of each epoch."""
        options = PerceptronOptions(
            fit_intercept=self.fit_intercept,
            decay=WeightDecay(*self._decay),
            max_epochs=max_epochs,
            max_iter_no_change=self.n_iter_no_change or math.inf,
            can_reorder=self.shuffle,
        )
        scaled_visits = visits._replace(step_sizes=float(self.eta0) * visits.step_sizes)
        return train_perceptron(state, X, scaled_visits, options, report_progress)

    def _set_convergence(self, is_separated: Mask) -> None:
        """Set `converged_`, and which outputs use their averaged weights, given which ones separate their class."""
        self.converged_ = bool(is_separated.all())
        if self.average != "auto":
            self._averaged = np.full_like(is_separated, self.average)
        elif WeightDecay(*self._decay).l1_step:  # The average of sparse iterates is not sparse.
            self._averaged = np.zeros_like(is_separated)
        else:
            self._averaged = ~is_separated

    def _build_decayed_state(self, records: Floats) -> PerceptronState:
        """Return the state of `records` with all pending decay applied. It is a copy if there is a penalty."""
        decay = WeightDecay(*self._decay)
        if decay.is_active:
            records = np.array(records, order="C")
        state = PerceptronState(records, np.array(self._counts))
        apply_pending_decay(state, decay)
        return state

    # The methods through which the base class implements `partial_fit` and `coef_`.

    def _train_on_batch(self, records: Floats, batch: LinearDataset) -> int:
        """Train for one epoch, in place on the records of the batch's columns, and return the number of mistakes."""
        self._counts = np.array(self._counts)  # a copy, so that a failed call leaves the counts unchanged
        state = PerceptronState(records, self._counts)
        apply_pending_decay(state, WeightDecay(*self._decay))

        seed = None
        if self.shuffle:  # The visit count in the high bits gives each batch a different permutation.
            seed = self._draw_seed() + (int(state.visit_counts[0]) << 32)
        visits = build_visits_by_position(batch.labels, batch.weights, seed)
        (mistake_count,) = self._run_solver(state, batch.X, visits, max_epochs=1, report_progress=discard_progress)

        # One batch can be free of mistakes by chance, so require as many such visits as there have been mistakes.
        self._set_convergence(is_separated=state.mistake_free_visit_counts >= np.maximum(state.mistake_counts, 1))
        return mistake_count

    def _extract_weights(self, records: Floats) -> Floats:
        """Return each output's averaged or last weights, for the columns of `records`."""
        return self._build_decayed_state(records).compute_model_weights(self._averaged)

    def _build_records(self, weights: Floats, previous_records: Floats | None) -> Floats:
        """Return records that start from `weights`, and reset the counts. The average restarts, too."""
        n_outputs = len(weights)
        decay = self._compute_decay()
        self._counts = build_initial_counts(n_outputs)
        self._decay = tuple(decay)
        self._set_convergence(is_separated=np.zeros(n_outputs, dtype=bool))
        return build_initial_records(weights, has_penalty=decay.is_active)

    def _resume_optimizer_state(self, batch: LinearDataset) -> SparseOptimizerState:
        """Return the base class's state, converted to the current penalty if that has changed since the last batch."""
        optimizer_state = super()._resume_optimizer_state(batch)
        new_decay = self._compute_decay()
        if new_decay == self._decay:
            return optimizer_state

        # The old penalty applies to all visits so far, and the new one starts with no pending steps.
        columns, records = optimizer_state.read_all_records()
        state = self._build_decayed_state(records)
        self._decay = tuple(new_decay)
        blocks = [state.weights, state.average_offset]
        if new_decay.is_active:
            cumulative_penalty = np.sign(state.weights) * state.visit_counts[:, None]
            blocks.append(cumulative_penalty)
        return SparseOptimizerState(optimizer_state.n_columns, columns, np.concatenate(blocks))
