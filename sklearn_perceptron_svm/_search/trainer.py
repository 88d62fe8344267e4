"""Solve the one-vs-one duals of several folds approximately, with one shared kernel.

Every fold has a variable β = y·α for every sample, whose upper bound is 0 outside the fold's training set. The first
method is compiled SMO on a stored kernel matrix, in float32 and then in float64 if round-off requires it. The general
dual solver takes the folds for which that is unavailable or does not converge.

K is the kernel matrix, and `neg_gradient` is y − Kβ. A fold's `beta` and `neg_gradient` have the layout of
`SVC.dual_coef_`. `has_valid_gradient` says that its `neg_gradient` was computed from the kernel values that are stored
now. `intercept`, `violation` (of the KKT conditions) and `beta_norm` (‖β‖) have an entry for each fold and class pair.
"""

import math
from itertools import product
from typing import Any

import numpy as np

from .._svm.class_pairs import list_class_pairs
from .._svm.formulations import Certificate, DualSolution, WarmStart
from .._svm.one_vs_one import OneVsOneSolver
from .._utils.parallel import get_thread_count, map_in_parallel
from .._utils.typing import Floats, Ints
from .stored_presolve import (
    CLASS_PAIR_DTYPE,
    ClassPairs,
    FoldArrays,
    PairWorkspace,
    StoredKernelValues,
    solve_stored_problems,
)

# The number of dual variables, summed over class pairs and folds, in one compiled call. It limits the call's duration.
_VARIABLES_PER_TASK = 24_000
# The number of tasks that each thread after the first adds, for load balancing.
_TASKS_PER_EXTRA_THREAD = 4


class FoldTrainer:
    """Holds the dual variables of `n_folds` folds. Each fit is warm-started from them, and overwrites them.

    `solver` is the general one-vs-one solver on all samples, which are deduplicated and sorted by class. It also
    computes and stores the kernel matrix.
    """

    def __init__(self, solver: OneVsOneSolver, n_folds: int) -> None:
        self._solver = solver
        self._pairs = _build_class_pairs(solver.labels, solver.n_classes)
        self._max_pair_size = int(self._pairs["class_size"].sum(axis=1).max())
        self._workspace_pool: list[PairWorkspace] = []

        n_samples = len(solver.labels)
        beta, neg_gradient = np.zeros((2, n_folds, solver.n_classes - 1, n_samples))
        intercept, violation, beta_norm = np.zeros((3, n_folds, len(self._pairs)))
        self._folds = FoldArrays(
            upper_bounds=np.empty((n_folds, 0)),  # `fit` replaces it.
            beta=beta,
            neg_gradient=neg_gradient,
            has_valid_gradient=np.zeros(n_folds, bool),
            intercept=intercept,
            violation=violation,
            beta_norm=beta_norm,
        )
        # For each fold, any weight vectors that the general solver returned for a linear kernel, by pair index.
        self._weight_vectors: list[dict[int, Floats]] = [{} for _ in range(n_folds)]
        self._is_first_fit = True
        self._set_precision(np.float32 if solver.matrix is None else solver.matrix.dtype.type)

    def fit(self, upper_bounds: Floats, fold_indices: Ints, C_ratio: float, tol: float) -> None:
        """Solve the folds `fold_indices` to a KKT violation of `tol`.

        `upper_bounds` has the bounds on α of all folds, in shape (n_folds, n_samples). `C_ratio` is the factor by
        which C has changed since the previous fit of these folds. The first call must include every fold.
        """
        folds = self._folds._replace(upper_bounds=upper_bounds)
        self._folds = folds

        if self._is_first_fit:
            # The training sets overlap, so the solution of the first fold is a good warm start for the others.
            self._is_first_fit = False
            self.fit(upper_bounds, fold_indices[:1], C_ratio, tol)
            for array in (folds.beta, folds.neg_gradient, folds.has_valid_gradient):
                array[1:] = array[0]
            fold_indices = fold_indices[1:]

        if self._uses_stored_kernel and np.isfinite(upper_bounds).all() and len(fold_indices):
            self._fit_with_stored_kernel(fold_indices, C_ratio, tol)
            is_converged = folds.violation[fold_indices].max(axis=1) <= tol
            fold_indices = fold_indices[~is_converged]
            C_ratio = 1.0  # β has been rescaled to the new C.

            gradient_roundoff = self._roundoff_scale * folds.beta_norm[fold_indices].max(initial=0)
            if gradient_roundoff > tol and self._dtype is np.float32 and self._can_store_kernel(np.float64):
                self._set_precision(np.float64)
                self.fit(upper_bounds, fold_indices, C_ratio, tol)
                return

        if len(fold_indices):
            self._fit_with_general_solver(fold_indices, C_ratio, tol)

    def get_solution(self, fold: int) -> DualSolution:
        """Return a fold's solution, as views that the next fit overwrites.

        Its certificate has the intercepts and the violations, and NaN for the statistics that were not computed.
        """
        n_pairs = len(self._pairs)
        uncomputed = Certificate._make([np.full(n_pairs, np.nan)] * len(Certificate._fields))
        # `box_factor` multiplies the bounds on α, and differs from 1 only for a ν-classifier.
        certificate = uncomputed._replace(
            intercept=self._folds.intercept[fold], violation=self._folds.violation[fold], box_factor=np.ones(n_pairs)
        )
        return DualSolution(
            self._folds.beta[fold],
            self._folds.neg_gradient[fold],
            certificate,
            np.ones(n_pairs, np.int32),  # the iteration counts, which are not tracked
            self._weight_vectors[fold],
        )

    def is_solved_from_stored_kernel(self, fold: int) -> bool:
        """Whether the fold's solution was computed from the kernel values that are stored now."""
        return bool(self._folds.has_valid_gradient[fold])

    def _set_precision(self, dtype: Any) -> None:
        """Use kernel values of `dtype` from now on, and store the whole matrix if it fits in the cache."""
        solver = self._solver
        self._dtype = dtype
        self._folds.has_valid_gradient[:] = False
        # The round-off in K[i, j] is about machine epsilon times √(error_scale[i]·error_scale[j]). That gives this
        # estimate of the round-off in an entry of the gradient, per unit of ‖β‖.
        self._roundoff_scale = float(np.finfo(dtype).eps * solver.kernel_operator.error_scale.mean() / 2)
        self._uses_stored_kernel = (
            solver.options.presolve and solver.kernel_operator.supports_float32 and self._can_store_kernel(dtype)
        )
        if self._uses_stored_kernel:
            solver.store_matrix(dtype)

    def _can_store_kernel(self, dtype: Any) -> bool:
        """Whether the cache can hold, in `dtype`, either the whole kernel matrix or one pair's block per thread."""
        n_entries = min(len(self._solver.labels) ** 2, self._max_pair_size**2 * get_thread_count())
        return n_entries * np.dtype(dtype).itemsize <= self._solver.cache_bytes

    def _fit_with_general_solver(self, fold_indices: Ints, C_ratio: float, tol: float) -> None:
        """Solve these folds by the general dual solver, which calls cvxopt if its presolve stalls.

        The gradients that it returns are approximate, and rescaling them with C would magnify their error. So they
        are never part of a warm start.
        """
        folds = self._folds
        warm_starts = [WarmStart(folds.beta[fold], neg_gradient=None, C_ratio=C_ratio) for fold in fold_indices]
        solutions = self._solver.fit(folds.upper_bounds[fold_indices], warm_starts, tol)

        for fold, solution in zip(fold_indices, solutions, strict=True):
            folds.beta[fold] = solution.beta
            folds.neg_gradient[fold] = solution.neg_gradient
            folds.has_valid_gradient[fold] = False
            folds.intercept[fold] = solution.certificate.intercept
            # The round-off in the gradient is only known to be below `tol`, so a smaller violation is not reliable.
            folds.violation[fold] = np.maximum(solution.certificate.violation, tol)
            self._weight_vectors[fold] = solution.weights

    def _fit_with_stored_kernel(self, fold_indices: Ints, C_ratio: float, tol: float) -> None:
        """Solve every class pair of these folds by SMO on stored kernel values, in parallel. Some may miss `tol`."""

        def run_task(task: tuple[ClassPairs, Ints]) -> None:
            pairs, task_folds = task
            matrix = self._solver.matrix
            if matrix is None:
                matrix, pairs = self._compute_pair_block(pairs)
            try:
                workspace = self._workspace_pool.pop()  # `pop` is atomic, so the threads need no lock.
            except IndexError:
                workspace = PairWorkspace.allocate(self._max_pair_size)

            kernel = StoredKernelValues(matrix, self._roundoff_scale)
            # This overwrites these problems' β, gradient, intercept, violation and ‖β‖ in `self._folds`.
            solve_stored_problems(kernel, pairs, task_folds, self._folds, C_ratio, tol, workspace)
            self._workspace_pool.append(workspace)

        map_in_parallel(run_task, self._split_into_tasks(fold_indices))
        self._folds.has_valid_gradient[fold_indices] = True
        for fold in fold_indices:
            self._weight_vectors[fold] = {}

    def _split_into_tasks(self, fold_indices: Ints) -> list[tuple[ClassPairs, Ints]]:
        """Partition the problems into tasks, each of which is a group of class pairs in a group of folds.

        The folds of one pair read the same kernel rows, so they are divided only if there are more tasks than pairs.
        """
        n_pairs = len(self._pairs)
        if self._solver.matrix is None:
            n_tasks = n_pairs  # Each task computes the block of one pair.
        else:
            n_variables = n_pairs * len(fold_indices) * self._max_pair_size
            min_tasks = 1 + _TASKS_PER_EXTRA_THREAD * (get_thread_count() - 1)
            n_tasks = max(math.ceil(n_variables / _VARIABLES_PER_TASK), min_tasks)

        pair_groups = np.array_split(self._pairs, min(n_tasks, n_pairs))
        fold_groups = np.array_split(fold_indices, min(math.ceil(n_tasks / n_pairs), len(fold_indices)))
        return list(product(pair_groups, fold_groups))

    def _compute_pair_block(self, pairs: ClassPairs) -> tuple[Floats, ClassPairs]:
        """Return the kernel matrix of the one class pair in `pairs`, and a copy of `pairs` that indexes that matrix."""
        block_pairs = pairs.copy()
        pair = block_pairs[0]  # a view
        class_ranges = zip(pair["first_column"], pair["class_size"], strict=True)
        sample_indices = np.concatenate([np.arange(start, start + size) for start, size in class_ranges])
        pair["first_matrix_row"] = (0, pair["class_size"][0])
        return self._solver.compute_kernel_submatrix(sample_indices, self._dtype), block_pairs


def _build_class_pairs(labels: Ints, n_classes: int) -> ClassPairs:
    """Return the location of each class pair in β and in the whole kernel matrix, for sorted class indices `labels`.

    As in `SVC.dual_coef_`, the pair (i, j) has the variables of class i in row j − 1, and those of class j in row i.

    The fields other than `pair_index` have an entry for each of the two classes. `first_column` is where the class
    starts in β, and `first_matrix_row` where it starts in the kernel matrix.
    """
    class_sizes = np.bincount(labels, minlength=n_classes)
    class_starts = class_sizes.cumsum() - class_sizes
    first_classes, second_classes = list_class_pairs(n_classes)
    pair_classes = np.column_stack([first_classes, second_classes])

    pairs = np.zeros(len(pair_classes), CLASS_PAIR_DTYPE)
    pairs["pair_index"] = np.arange(len(pairs))
    pairs["class_size"] = class_sizes[pair_classes]
    pairs["beta_row"] = np.column_stack([second_classes - 1, first_classes])
    pairs["first_column"] = class_starts[pair_classes]
    pairs["first_matrix_row"] = class_starts[pair_classes]
    return pairs
