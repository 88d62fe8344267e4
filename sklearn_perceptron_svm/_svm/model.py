"""The fitted model f(x) = Σᵢ βᵢ·K(xᵢ, x) + b, which computes every kernel SVM's scores.

The xᵢ are the support vectors, β their dual coefficients, K the kernel and b the intercept. With a linear kernel,
f(x) = w·x + b for the weight vector w = Σβᵢxᵢ.

The model consists of plain arrays, in the layout and signs of scikit-learn's `SVC`, and depends on neither the
estimators nor the solver. A classifier has one score for each pair of classes. A regressor or a one-class SVM counts as
one pair: it has one row of `dual_coef`, and one score.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from .._kernels.hybrid_matrix import HybridMatrix
from .._kernels.kernel import Kernel
from .._kernels.precomputed import count_rows, evaluate_callable, take_rows
from .._utils.sparse import find_used_columns
from .._utils.typing import Data, Floats, Ints, Matrix
from .class_pairs import compute_class_scores, compute_pair_kernel_sums, compute_pair_sums, get_pair_indices
from .linear_weights import LinearWeights, compute_linear_weights, has_zero_sum
from .pairwise_coupling import couple_pairwise_probabilities

# Rows are scored in chunks whose temporary arrays have about this many entries in total.
_CHUNK_ENTRIES = 2**22
# Weight vectors are cached for scoring if they have at most this many entries, or at most this multiple of the entries
# of the support vectors.
_MAX_CACHED_WEIGHT_ENTRIES = 2**20
_MAX_CACHED_WEIGHT_RATIO = 4
# They are stored in the model, and so in its pickle, up to this many entries or as many as the support vectors have.
_MAX_STORED_WEIGHT_ENTRIES = 2**14


@dataclass
class FittedModel:
    """A kernel expansion for each pair of classes. It caches derived arrays, so changed fields need a new instance."""

    kernel: Kernel
    support: Ints  # the indices of the support vectors among the training rows
    support_vectors: Data  # unused if the kernel is precomputed
    n_support: Ints  # the number of support vectors of each class
    dual_coef: Floats  # β, of shape (n_classes − 1, n_support_vectors)
    intercept: Floats  # b, of shape (n_pairs,)
    # Platt's parameters for each pair, or empty: P(first class) = 1/(1 + exp(A·score + B)).
    probA: Floats = field(default_factory=lambda: np.empty(0))
    probB: Floats = field(default_factory=lambda: np.empty(0))
    # The upper bound on |β| for each support vector; of the shape of `dual_coef` if it depends on the pair.
    box: Floats | None = None
    # The weight vectors of a linear kernel, for any subset of the pairs. They are more accurate than Σβx.
    weights: LinearWeights | None = None
    # All the training rows, for a callable kernel whose values depend on the other rows in the call.
    training_rows: Data = None
    # These are true only for a model that was unpickled from release 0.1, so that it keeps its predictions.
    converts_rows: bool = False  # whether rows are converted to float64 arrays for a callable kernel
    predicts_likeliest: bool = False  # whether the predicted class has the highest probability, not the most votes

    def compute_scores(self, X: Data, postprocess: Callable[[Floats], Any] = np.asarray) -> Any:
        """Score X in chunks of rows, and return the concatenated results of `postprocess`.

        `postprocess` receives each chunk's scores, of shape (n_rows, n_pairs).
        """
        if self.training_rows is not None and callable(self.kernel.name):
            # The kernel values can depend on the other rows of X too, so the callable must not be given chunks.
            X = evaluate_callable(self.kernel.name, X, self.training_rows)

        row_count = count_rows(X)
        chunk_size = self._choose_chunk_size(X)
        if row_count <= chunk_size:
            return postprocess(self._score_chunk(X))
        chunks = (take_rows(X, slice(start, start + chunk_size)) for start in range(0, row_count, chunk_size))
        return np.concatenate([postprocess(self._score_chunk(chunk)) for chunk in chunks])

    def score_in_dual_coef_layout(self, X: Data, rows: Ints, labels: Ints) -> Floats:
        """Return the scores of X[rows] against each other class, of shape (n_classes − 1, len(rows)).

        `labels` holds the class index of each of `rows`. Entry (k, i) is the score of X[rows[i]] in the pair of its own
        class and the k-th of the other classes. For the support vectors, that aligns the scores with `dual_coef`, so
        that the elementwise product gives the terms of βᵀKβ.
        """
        pair_indices = get_pair_indices(len(self.dual_coef) + 1)
        chunk_size = self._choose_chunk_size(X)
        result = np.empty((len(pair_indices), len(rows)))
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            scores = self.compute_scores(take_rows(X, rows[chunk]))
            result[:, chunk] = scores[np.arange(len(scores)), pair_indices[:, labels[chunk]]]
        return result

    # Classification

    def predict_class_indices(self, scores: Floats, break_ties: bool) -> Ints:
        """Return the index of each row's predicted class, from `scores` of shape (n_rows, n_pairs)."""
        if len(self.dual_coef) == 1:
            return (scores[:, 0] >= 0).astype(np.intp)
        if self.predicts_likeliest:
            return self.compute_log_probabilities(scores).argmax(axis=1)
        return compute_class_scores(scores, len(self.n_support), break_ties).argmax(axis=1)

    def compute_log_probabilities(self, scores: Floats) -> Floats:
        """Return log probabilities of shape (n_rows, n_classes), from `scores` of shape (n_rows, n_pairs)."""
        # A positive score favors a pair's first class, except in a binary classifier.
        first_class_scores = -scores if len(self.dual_coef) == 1 else scores
        logits = -(self.probA * first_class_scores + self.probB)
        return couple_pairwise_probabilities(logits, self.n_support > 0)

    # The linear kernel

    def compute_coef(self) -> Floats:
        """Return the weight vectors of all pairs, of shape (n_pairs, n_features)."""
        weights = self._cached_weights or self._compute_all_weights()
        return weights.expand_columns(self.support_vectors.shape[1]).values

    def undo_centering(self, center: Matrix) -> Self:
        """Return the model for rows x, given that this one was fitted to x − `center`, of shape (1, n_features).

        The intercept becomes b − w·center. A large `center` magnifies any change in the round-off of w, so the result
        stores the weight vectors that were used, unless they are too large.
        """
        model = self
        if not self._has_all_weights:
            column_count = len(find_used_columns(self.support_vectors))
            if self._are_weights_within(column_count, _MAX_STORED_WEIGHT_ENTRIES, max_ratio=1):
                model = replace(self, weights=self._compute_all_weights())
        return replace(model, intercept=model.intercept - model._compute_sums(center)[0])

    @property
    def _has_all_weights(self) -> bool:
        return self.weights is not None and len(self.weights.pairs) == len(self.intercept)

    def _compute_all_weights(self) -> LinearWeights:
        """Return `weights`, completed with Σβx for the pairs that it lacks."""
        if self.weights is not None and self._has_all_weights:
            return self.weights
        return compute_linear_weights(self.dual_coef, self.n_support, self.support_vectors, self.weights)

    def _are_weights_within(self, column_count: int, max_entries: int, max_ratio: int) -> bool:
        """Whether n_pairs × `column_count` is within `max_entries`, or `max_ratio` times the support vectors' size."""
        return len(self.intercept) * column_count <= max(max_entries, max_ratio * self.support_vectors.size)

    @cached_property
    def _cached_weights(self) -> LinearWeights | None:
        """The weight vectors of all pairs; None if the kernel is not linear or they would need too much memory."""
        if self.kernel.name != "linear":
            return None

        n_features = self.support_vectors.shape[1]
        if self._are_weights_within(n_features, _MAX_CACHED_WEIGHT_ENTRIES, _MAX_CACHED_WEIGHT_RATIO):
            return self._compute_all_weights().expand_columns(n_features)
        if self._has_all_weights:
            return self.weights
        column_count = len(find_used_columns(self.support_vectors))
        if self._are_weights_within(column_count, _MAX_CACHED_WEIGHT_ENTRIES, _MAX_CACHED_WEIGHT_RATIO):
            return self._compute_all_weights()
        return None

    @cached_property
    def _centering_offsets(self) -> Floats:
        """The constant that centering adds to each pair's linear kernel sum. It is that sum at x = 0, where w·x = 0.

        Without cached weight vectors, a linear kernel may be evaluated on rows from which the support vectors' column
        medians are subtracted.
        """
        return self._compute_kernel_sums(sp.csr_array((1, self.support_vectors.shape[1])))

    # Scoring one chunk of rows

    def _choose_chunk_size(self, X: Data) -> int:
        """Return the number of rows of X whose temporary arrays have about `_CHUNK_ENTRIES` entries."""
        kernel_entries = self._kernel_entries_per_row or X.shape[1]
        score_entries = 4 * len(self.intercept)  # The scores are copied a few times.
        return 1 + _CHUNK_ENTRIES // (score_entries + kernel_entries)

    @property
    def _takes_gram_rows(self) -> bool:
        """Whether a chunk holds kernel values with all the training rows, in place of features."""
        return self.kernel.name == "precomputed" or self.training_rows is not None

    @cached_property
    def _kernel_entries_per_row(self) -> int | None:
        """An estimate of the temporary entries in evaluating the kernel for one row; None if it is not evaluated."""
        if self._takes_gram_rows:
            return None
        support_count = max(self.dual_coef.shape[1], 1)
        if callable(self.kernel.name):  # A callable that broadcasts needs several entries for each kernel value.
            return 8 * support_count
        if self._cached_weights is not None:
            return 1
        if isinstance(self.support_vectors, np.ndarray):
            return self.support_vectors.shape[1]
        return 64 + 4 * self.support_vectors.size // support_count  # The last factor is the mean count of nonzeros.

    def _score_chunk(self, X: Data) -> Floats:
        """Return f(x) for each row and pair. Raise ValueError if a score is not finite."""
        if not self.dual_coef.size:  # Without support vectors the model is constant.
            return np.tile(self.intercept, (count_rows(X), 1))
        if callable(self.kernel.name) and self.training_rows is None:
            X = evaluate_callable(self.kernel.name, X, self.support_vectors)

        with np.errstate(all="ignore"):
            scores = self._compute_sums(X)
            scores += self.intercept
        if np.count_nonzero(np.isfinite(scores)) < scores.size:  # For one row, `all` takes several times as long.
            raise ValueError("The scores overflow float64: some rows of X are far larger than the training rows.")
        return scores

    def _compute_sums(self, X: Matrix) -> Floats:
        """Return f(x) − b for each row and pair, from the weight vectors where they are available."""
        if self._cached_weights is not None:
            return self._cached_weights.multiply_rows(X)

        sums = self._compute_kernel_sums(X)
        if self.kernel.name == "linear":
            sums -= self._centering_offsets
            if self.weights is not None:
                sums[:, self.weights.pairs] = self.weights.multiply_rows(X)
        return sums

    def _compute_kernel_sums(self, X: Matrix) -> Floats:
        """Return Σβ·K for each row and pair. For a precomputed or callable kernel, X already holds values of K."""
        if not self.kernel.takes_vectors:
            kernel_values = X[:, self.support] if self._takes_gram_rows else X
            return compute_pair_sums(self.dual_coef, self.n_support, kernel_values.T).T

        support = self._support_matrix
        queries = self.kernel.to_hybrid_matrix(X, support)
        return compute_pair_kernel_sums(self.kernel.kernel_function, queries, support, self.dual_coef, self.n_support)

    @cached_property
    def _support_matrix(self) -> HybridMatrix:
        """The support vectors in the kernels' format. A linear kernel centers them if Σβ = 0, to reduce round-off."""
        can_center = self.kernel.name == "linear" and bool(has_zero_sum(self.dual_coef, self.n_support).all())
        return replace(self.kernel, centred=can_center).to_hybrid_matrix(self.support_vectors)
