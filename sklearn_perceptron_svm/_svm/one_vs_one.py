"""One-vs-one training: a binary problem for each pair of classes, for one or several weightings of the same samples.

A weighting gives each sample its upper bound C·weight. A cross-validation fold is a weighting that is 0 on the held-out
samples. Dual coefficients β have the layout of `dual_coef_`, (n_classes − 1, n_samples): pair (i, j), with i < j,
stores class i's coefficients in row j − 1 and class j's in row i. Class i is the positive class.

A *formulation* is the function that solves a batch of concatenated binary duals. In its `DualSolution`, `neg_gradient`
is y − Kβ, `certificate` has each problem's intercept and measures of optimality, and `weights` has any weight vectors w
of a linear kernel, by problem index. A warm start's `C_ratio` is the new C over the old one.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._kernels.matrix import compute_submatrix
from .._kernels.operators import KernelOperator, PrecomputedKernel
from .._numba.jit import get_index_range, jit
from .._qp.problem import SolverOptions
from .._qp.solver import check_available_memory, should_store_submatrices, split_into_batches, store_matrix_if_cheaper
from .._utils.parallel import get_thread_count, map_in_parallel
from .._utils.typing import Floats, Ints, Mask
from .c_svc import solve_c_svc
from .class_pairs import list_class_pairs
from .formulations import Certificate, DualSolution, Formulation, TrainingRows, WarmStart


class _BatchLayout(NamedTuple):
    """The indices that relate a batch of concatenated binary problems to the weightings and to `dual_coef_`."""

    # For each problem:
    weightings: Ints  # in ascending order
    pairs: Ints
    offsets: Ints  # the index of its first variable, followed by the total count
    # For each variable:
    variable_weightings: Ints
    coef_rows: Ints  # its row of `dual_coef_`
    sample_indices: Ints  # its column of `dual_coef_`
    signs: Floats  # +1 in the pair's first class, and −1 in its second


class _SolutionBuffer:
    """The solutions of all weightings. Threads may write disjoint batches of problems concurrently."""

    def __init__(self, has_class: Mask, sample_count: int) -> None:
        """`has_class`, of shape (n_weightings, n_classes), marks the classes of positive weight."""
        weighting_count, class_count = has_class.shape
        first, second = list_class_pairs(class_count)
        self._beta = np.zeros((weighting_count, class_count - 1, sample_count))
        self._neg_gradient = np.full(self._beta.shape, np.nan)
        self._certificate_fields = np.zeros((len(Certificate._fields), weighting_count, len(first)))
        self._n_outer_iterations = np.ones((weighting_count, len(first)), dtype=np.int32)
        self._weights: list[dict[int, Floats]] = [{} for _ in range(weighting_count)]

        # A pair that lacks a class is never written. Its constant score is ±1 for the class that it has, or else 0.
        certificates = Certificate(*self._certificate_fields)
        certificates.intercept[:] = has_class[:, first].astype(np.float64) - has_class[:, second]
        certificates.squared_norm[:] = np.nan

    def write_batch(self, layout: _BatchLayout, solution: DualSolution) -> None:
        """Scatter the concatenated `solution` of one batch."""
        variable_indices = (layout.variable_weightings, layout.coef_rows, layout.sample_indices)
        self._beta[variable_indices] = solution.beta
        self._neg_gradient[variable_indices] = solution.neg_gradient
        self._certificate_fields[:, layout.weightings, layout.pairs] = solution.certificate
        self._n_outer_iterations[layout.weightings, layout.pairs] = solution.n_outer_iterations
        for problem, vector in solution.weights.items():
            self._weights[layout.weightings[problem]][layout.pairs[problem]] = vector

    def get_solution(self, weighting: int) -> DualSolution:
        return DualSolution(
            self._beta[weighting],
            self._neg_gradient[weighting],
            Certificate(*self._certificate_fields[:, weighting]),
            self._n_outer_iterations[weighting],
            self._weights[weighting],
        )


class OneVsOneSolver:
    """Solves the `formulation` for all pairs of classes, with one kernel and one set of samples.

    `rows` holds each sample's row in `kernel_operator`, and `labels` its class index, in ascending order. The kernel
    matrix is precomputed if that is cheaper over about `n_fits` fits.
    """

    def __init__(
        self,
        kernel_operator: KernelOperator,
        rows: Ints,
        labels: Ints,
        n_classes: int,
        options: SolverOptions,
        n_fits: int,
        formulation: Formulation = solve_c_svc,
    ) -> None:
        self.rows = rows
        self.labels = labels
        self.n_classes = n_classes
        self.formulation = formulation

        self._class_offsets = labels.searchsorted(np.arange(n_classes + 1))
        class_sizes = self._class_offsets[1:] - self._class_offsets[:-1]
        first, second = list_class_pairs(n_classes)
        self._pair_sizes = class_sizes[first] + class_sizes[second]
        # With `presolve=False`, raise ValueError if the largest pair exceeds the available memory.
        check_available_memory(kernel_operator, self._pair_sizes, options)

        self._original_operator = kernel_operator
        self.cache_bytes = options.cache_bytes  # the whole budget; `self.options` has what a stored matrix leaves
        self.matrix: Floats | None = None  # set by `store_matrix`
        self.kernel_operator, self.options = store_matrix_if_cheaper(kernel_operator, self._pair_sizes, n_fits, options)

    def compute_kernel_submatrix(self, sample_indices: Ints, dtype: Any) -> Floats:
        """Return the square kernel matrix of the samples `sample_indices`."""
        return compute_submatrix(self._original_operator, self.rows[sample_indices], dtype)

    def store_matrix(self, dtype: Any) -> None:
        """Set `matrix` to the kernel matrix of all samples in `dtype`, or to None if that exceeds `cache_bytes`."""
        if self.matrix is not None and self.matrix.dtype == dtype:
            return

        # Release any earlier matrix before allocating the new one.
        self.kernel_operator = self._original_operator
        self.matrix = None
        remaining_bytes = self.cache_bytes - np.dtype(dtype).itemsize * len(self.rows) ** 2
        if remaining_bytes < 0:
            self.options = replace(self.options, cache_bytes=self.cache_bytes)
            return

        self.options = replace(self.options, cache_bytes=remaining_bytes)
        self.matrix = self.compute_kernel_submatrix(np.arange(len(self.rows)), dtype)
        # The matrix can replace the operator only if both index the samples alike.
        if np.array_equal(self.rows, np.arange(len(self._original_operator.diagonal))):
            self.kernel_operator = PrecomputedKernel(self.matrix, self._original_operator)

    def fit(
        self, boxes: Floats, warm_starts: list[WarmStart] | None = None, coarse_tol: float | None = None
    ) -> list[DualSolution]:
        """Return a solution for each weighting, in the layout of `dual_coef_`.

        `boxes`, of shape (n_weightings, n_samples), holds each sample's C·weight, or 0 to exclude it. `warm_starts` has
        an entry for each weighting. With `coarse_tol` the solutions are approximate, and stop at that KKT violation.
        """
        first, second = list_class_pairs(self.n_classes)
        has_class = np.array([np.bincount(self.labels, box > 0, self.n_classes) > 0 for box in boxes])
        weightings, pairs = (has_class[:, first] & has_class[:, second]).nonzero()  # one entry per problem to solve
        sizes = self._pair_sizes[pairs]
        buffer = _SolutionBuffer(has_class, len(self.labels))

        thread_count = get_thread_count()
        bytes_per_thread = self.options.cache_bytes / thread_count
        # Whether each problem is solved separately, on a precomputed copy of its kernel submatrix.
        stores_each_problem = not warm_starts and should_store_submatrices(
            self.kernel_operator, sizes, bytes_per_thread
        )
        if stores_each_problem:
            batches = [slice(problem, problem + 1) for problem in range(len(sizes))]
        else:
            batches = split_into_batches(sizes, thread_count)

        # With fewer batches than threads, the batches run in sequence and the threads share each kernel product.
        concurrent_count = thread_count if len(batches) >= thread_count else 1
        cache_bytes = self.options.cache_bytes / concurrent_count
        options = replace(self.options, cache_bytes=cache_bytes, coarse_tol=coarse_tol)

        def solve_batch(batch: slice) -> None:
            layout = self._build_layout(weightings[batch], pairs[batch])
            kernel_operator = self.kernel_operator
            rows = self.rows[layout.sample_indices]
            if stores_each_problem:
                kernel_operator = kernel_operator.precompute_submatrix(rows)
                rows = np.arange(len(rows))
            box = boxes[layout.variable_weightings, layout.sample_indices]
            samples = TrainingRows(layout.offsets, rows, layout.signs, box)
            warm_start = _gather_warm_start(warm_starts, layout) if warm_starts else None
            buffer.write_batch(layout, self.formulation(kernel_operator, samples, warm_start, options))

        if concurrent_count > 1:
            map_in_parallel(solve_batch, batches)
        else:
            for batch in batches:
                map_in_parallel(solve_batch, [batch])
        return [buffer.get_solution(weighting) for weighting in range(len(boxes))]

    def _build_layout(self, weightings: Ints, pairs: Ints) -> _BatchLayout:
        """Return the layout of the batch whose problem k is pair pairs[k] under weighting weightings[k]."""
        offsets = np.zeros(len(pairs) + 1, dtype=np.int64)
        self._pair_sizes[pairs].cumsum(out=offsets[1:])
        indices = np.empty((3, offsets[-1]), dtype=np.int64)
        signs = np.empty(offsets[-1])
        first, second = list_class_pairs(self.n_classes)
        _fill_variable_indices(self._class_offsets, weightings, first[pairs], second[pairs], indices, signs)
        return _BatchLayout(weightings, pairs, offsets, indices[0], indices[1], indices[2], signs)


@jit
def _fill_variable_indices(
    class_offsets: Ints, weightings: Ints, first: Ints, second: Ints, indices: Ints, signs: Floats
) -> None:
    """List the variables of each problem: the samples of its `first` class, then those of its `second`.

    The three rows of `indices` receive each variable's weighting, row of `dual_coef_` and sample index.
    """
    variable = 0
    for problem in range(len(first)):
        positive_class = (first[problem], second[problem] - 1, 1.0)
        negative_class = (second[problem], first[problem], -1.0)
        for label, coef_row, sign in (positive_class, negative_class):
            for sample_index in get_index_range(class_offsets, label):
                indices[0, variable] = weightings[problem]
                indices[1, variable] = coef_row
                indices[2, variable] = sample_index
                signs[variable] = sign
                variable += 1


def _gather_warm_start(warm_starts: list[WarmStart], layout: _BatchLayout) -> WarmStart:
    """Copy each weighting's warm start from the layout of `dual_coef_` to the concatenated variables of a batch."""
    variable_count = len(layout.signs)
    beta = np.empty(variable_count)
    neg_gradient = np.full(variable_count, np.nan)
    C_ratios = np.empty(variable_count)
    for weighting in range(layout.weightings[0], layout.weightings[-1] + 1):
        warm_start = warm_starts[weighting]
        variables = slice(*layout.variable_weightings.searchsorted([weighting, weighting + 1]))
        coef_indices = (layout.coef_rows[variables], layout.sample_indices[variables])
        beta[variables] = warm_start.beta[coef_indices]
        C_ratios[variables] = warm_start.C_ratio
        if warm_start.neg_gradient is not None:
            neg_gradient[variables] = warm_start.neg_gradient[coef_indices]
    return WarmStart(beta, neg_gradient, C_ratios)
