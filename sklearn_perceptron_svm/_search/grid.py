"""Evaluate every candidate (C, gamma) on every fold: task scheduling, scoring and error handling.

A task is one gamma on a subset of the folds. Its folds share one kernel, and it solves them for each C in ascending
order with warm starts. A fold that cannot be solved that way gets an ordinary `KernelSVC.fit`.

A `RegularizationPath` is that sequence of warm-started solves. A `Fold` has the sample indices `train` and `test`, and
`accuracy_weights`: the test samples' weights if accuracy is the only metric, and otherwise None.
"""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from traceback import format_exception_only
from typing import Any, NamedTuple

import numpy as np
from joblib.parallel import get_active_backend
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils.parallel import Parallel, delayed

from .._kernels.kernel import compute_scale_gamma
from .._kernels.mercer import is_conditionally_positive
from .._svm.dataset import TrainingSet
from .._svm.trainers import ClassifierTrainer, build_kernel
from .._utils.memory import limit_cache_size
from .._utils.parallel import limit_blas_threads
from .._utils.progress import ProgressCallback, discard_progress
from .._utils.typing import Data, Ints
from ..svm import KernelSVC
from .containers import select_columns, select_metadata, select_rows
from .fold_estimator import FoldEstimator
from .regularization_path import Fold, FoldSolution, RegularizationPath
from .scoring import Metadata, Scorer, call_scorer

# The largest number of folds that are solved together. It bounds the memory of their dual variables.
_MAX_FOLDS_PER_PATH = 10
# With at least this many gammas per worker, one task per gamma balances the load, and the folds are not divided.
_MIN_GAMMAS_PER_WORKER = 3


class FoldResult(NamedTuple):
    """The scores, errors and timings of one candidate on one fold."""

    scores: dict[str, float]  # by metric name, without the scorers that failed or were skipped
    skipped_scorers: set[str]  # the names of the scorers whose sample_weight is 0 for every test sample
    fit_error: str | None  # the exception's type and message, if the fit failed
    score_errors: list[str]  # the same for each scorer that failed
    fit_time: float  # seconds
    score_time: float  # seconds


type FoldResults = dict[tuple[int, int, int], FoldResult]  # The key is (C index, gamma index, fold index).


class SearchTask(NamedTuple):
    """The unit of parallel work: every C for one gamma, on a subset of the folds."""

    gamma_index: int
    gamma: float  # the numeric value, also where the grid lists "scale" or "auto"
    fold_indices: list[int]


@dataclass
class GridEvaluator:
    """The inputs of one search, which all of its workers share. `evaluate` runs the search."""

    template: KernelSVC  # unfitted, with the parameters that all candidates share
    data: TrainingSet  # the validated samples, labels and weights
    X: Data  # in the caller's container type, which the scorers receive
    y: ArrayLike  # also in the caller's container type
    Cs: Sequence[float]
    gammas: Sequence[float | str]
    folds: Sequence[Fold]
    scorers: dict[str, tuple[Scorer, Metadata]]  # each with its keyword arguments for all samples
    raises_errors: bool  # whether error_score="raise"
    n_workers_per_process: int = 1  # They divide the process's threads and memory among them.
    is_stopped: bool = False  # Once it is set, running tasks return before their next C.

    def __sizeof__(self) -> int:
        """Estimate the size in bytes. Dask sends a large argument once per worker, and a small one with every task."""
        return sys.getsizeof(self.data.X) + 64 * len(self.data.labels) + 1024

    def evaluate(self, n_jobs: int | None, report: ProgressCallback) -> FoldResults:
        """Fit and score every candidate on every fold with `n_jobs` workers, and `report` the completed fits."""
        # Threads are preferred: starting processes and sending them the data can take longer than the search, and the
        # solver seldom holds the GIL.
        backend = get_active_backend(prefer="threads")[0]
        configured_n_jobs = get_active_backend()[1]  # With `prefer`, joblib would report 1 in place of this setting.
        n_workers = 1 if n_jobs == 1 else backend.effective_n_jobs(n_jobs or configured_n_jobs)
        tasks = self._create_tasks(n_workers)

        results: FoldResults = {}
        if n_workers == 1:
            for task in tasks:
                results |= _run_task(self, task, report)
            return results

        uses_threads = getattr(backend, "uses_threads", False)
        self.n_workers_per_process = min(n_workers, len(tasks)) if uses_threads else 1
        streams_results = report is not discard_progress and backend.supports_return_generator
        parallel = Parallel(n_workers, prefer="threads", return_as="generator" if streams_results else "list")
        try:
            for task_results in parallel(delayed(_run_task)(self, task, discard_progress) for task in tasks):
                results |= task_results
                report(len(task_results), "")
        finally:
            self.is_stopped = True  # joblib cannot stop running threads after an exception or KeyboardInterrupt.
        return results

    def _create_tasks(self, n_workers: int) -> list[SearchTask]:
        """Divide the grid into tasks, in descending order of gamma, because the largest gammas take longest."""
        n_folds = len(self.folds)
        n_gammas = len(self.gammas)
        n_tasks_per_gamma = 1
        if n_gammas < _MIN_GAMMAS_PER_WORKER * n_workers:
            # Make the total number of tasks a multiple of `n_workers`, if there are enough folds.
            n_tasks_per_gamma = min(n_folds, n_workers // math.gcd(n_workers, n_gammas))

        tasks = []
        for gamma_index, gamma in enumerate(self.gammas):
            if gamma == "scale":  # Its value depends on the training samples, so each fold has a different kernel.
                for fold_index, fold in enumerate(self.folds):
                    value = compute_scale_gamma(self.data.X, fold.mask_training_weights(self.data.weights))
                    tasks.append(SearchTask(gamma_index, value, [fold_index]))
            else:
                value = self.data.resolve_gamma(gamma, self.template.kernel)
                for fold_indices in np.array_split(np.arange(n_folds), n_tasks_per_gamma):
                    tasks.append(SearchTask(gamma_index, value, fold_indices.tolist()))
        return sorted(tasks, key=lambda task: -task.gamma)

    def build_shared_trainer(self, gamma: float) -> ClassifierTrainer | None:
        """Return a trainer on all samples, whose kernel the folds can share, or None if each needs a separate fit.

        Sharing is valid if a fold's kernel matrix is a submatrix of the full one, and if its dual is convex. With an
        indefinite kernel the dual has many local optima, and a warm start could reach another one than a plain fit.
        """
        kernel = build_kernel(self.template, gamma)
        # `needs_all_rows` marks a callable kernel whose value for two rows depends on the other rows in the call.
        if kernel.is_indefinite or self.data.needs_all_rows:
            return None

        with suppress(ValueError):  # The separate fits will raise the error for the folds to which it applies.
            n_fits = 0  # So the trainer does not store the kernel matrix: the regularization path decides that.
            trainer = ClassifierTrainer(self._clone_template(), self.data, kernel, n_fits, discard_progress)
            # A precomputed or callable kernel may be indefinite, which only its values can show.
            if kernel.takes_vectors or is_conditionally_positive(trainer.solver.kernel_operator, trainer.solver.rows):
                return trainer
        return None

    def score_candidate(
        self, parameters: dict[str, Any], fold: Fold, solution: FoldSolution | None, solve_time: float
    ) -> FoldResult:
        """Score the candidate with `parameters` (C and gamma) on the test samples of `fold`.

        `solution` comes from the regularization path, where it took `solve_time` seconds. If it is None, the fold
        gets an ordinary fit here, whose duration is added to the fit time.
        """
        start_time = perf_counter()
        test_metadata = {
            name: select_metadata(metadata, fold.test, len(self.data.labels))
            for name, (_, metadata) in self.scorers.items()
        }
        skipped_scorers = {name for name, metadata in test_metadata.items() if _has_zero_weight(metadata)}
        scorer_names = [name for name in self.scorers if name not in skipped_scorers]
        if not scorer_names:
            return FoldResult(
                scores={},
                skipped_scorers=skipped_scorers,
                fit_error=None,
                score_errors=[],
                fit_time=solve_time,
                score_time=0.0,
            )

        if solution is not None and fold.accuracy_weights is not None:
            # Accuracy is computed here, because scikit-learn's scorer takes longer than a warm-started fit.
            is_correct = solution.predictions == self.data.labels[fold.test]
            accuracy = float(fold.accuracy_weights @ is_correct / fold.accuracy_weights.sum())
            score_time = perf_counter() - start_time
            return FoldResult(
                scores=dict.fromkeys(scorer_names, accuracy),
                skipped_scorers=skipped_scorers,
                fit_error=None,
                score_errors=[],
                fit_time=solve_time,
                score_time=score_time,
            )

        X_test = self._select_samples(fold.test, fold)
        y_test = select_rows(self.y, fold.test)
        fit_estimator = partial(self._fit_fold, parameters, fold)
        fit_errors: list[str] = []
        if solution is None:
            estimator = self._call_recording_errors(fit_estimator, fit_errors)
        else:
            estimator = FoldEstimator(self.template, parameters, X_test, solution, fit_estimator)
        fit_end_time = perf_counter()
        fit_time = solve_time + fit_end_time - start_time
        if fit_errors:
            return FoldResult(
                scores={},
                skipped_scorers=skipped_scorers,
                fit_error=fit_errors[0],
                score_errors=[],
                fit_time=fit_time,
                score_time=0.0,
            )

        scores: dict[str, float] = {}
        score_errors: list[str] = []
        for name in scorer_names:
            scorer, _ = self.scorers[name]
            compute_scores = partial(call_scorer, name, scorer, estimator, X_test, y_test, test_metadata[name])
            scores |= self._call_recording_errors(compute_scores, score_errors) or {}
        return FoldResult(
            scores=scores,
            skipped_scorers=skipped_scorers,
            fit_error=None,
            score_errors=score_errors,
            fit_time=fit_time,
            score_time=perf_counter() - fit_end_time,
        )

    def _clone_template(self) -> KernelSVC:
        """Return an estimator with a separate copy of `random_state`, and a `cache_size` that one worker may use."""
        cache_size = limit_cache_size(self.template.cache_size, self.n_workers_per_process)
        return clone(self.template).set_params(cache_size=cache_size)

    def _select_samples(self, indices: Ints, fold: Fold) -> Data:
        """Return the rows `indices` of X. Of a precomputed kernel, keep the columns of the fold's training samples."""
        rows = select_rows(self.X, indices)
        if self.template.kernel != "precomputed":
            return rows
        return select_columns(rows, fold.train)

    def _fit_fold(self, parameters: dict[str, Any], fold: Fold) -> KernelSVC:
        """Return an ordinary `KernelSVC` with `parameters`, fitted on the training samples of `fold`."""
        estimator = self._clone_template().set_params(**parameters)
        X_train = self._select_samples(fold.train, fold)
        y_train = self.data.classes[self.data.labels[fold.train]]
        return estimator.fit(X_train, y_train, self.data.weights[fold.train])

    def _call_recording_errors(self, function: Callable[[], Any], errors: list[str]) -> Any:
        """Return `function()`. If it raises, append the message to `errors` and return None, unless `raises_errors`."""
        try:
            return function()
        except Exception as error:
            if self.raises_errors:
                raise
            errors.append("".join(format_exception_only(error)).strip())
        return None


def _has_zero_weight(metadata: Metadata) -> bool:
    """Whether a scorer's keyword arguments include a `sample_weight` whose values are all 0."""
    return not np.asarray(metadata.get("sample_weight", 1), float).any()


def _run_task(grid: GridEvaluator, task: SearchTask, report: ProgressCallback) -> FoldResults:
    """Evaluate every C, in ascending order, with the task's gamma on the task's folds."""
    results: FoldResults = {}
    with limit_blas_threads(grid.n_workers_per_process):
        start_time = perf_counter()
        with np.errstate(all="ignore"):
            trainer = grid.build_shared_trainer(task.gamma)

        for start in range(0, len(task.fold_indices), _MAX_FOLDS_PER_PATH):
            fold_indices = task.fold_indices[start : start + _MAX_FOLDS_PER_PATH]
            folds = [grid.folds[fold_index] for fold_index in fold_indices]
            path = None if trainer is None else RegularizationPath(trainer, folds)

            for C_index in np.argsort(grid.Cs).tolist():
                if grid.is_stopped:
                    return results
                C = grid.Cs[C_index]
                solutions = _try_solve_path(path, C, len(folds))
                solve_time_per_fold = (perf_counter() - start_time) / len(folds)

                parameters = {"C": C, "gamma": grid.gammas[task.gamma_index]}
                for fold_index, fold, solution in zip(fold_indices, folds, solutions, strict=True):
                    result = grid.score_candidate(parameters, fold, solution, solve_time_per_fold)
                    results[C_index, task.gamma_index, fold_index] = result
                report(len(folds), f"C={C:.3g}")
                start_time = perf_counter()
    return results


def _try_solve_path(path: RegularizationPath | None, C: float, n_folds: int) -> list[FoldSolution | None]:
    """Return each fold's solution at `C`, or None for every fold if there is no `path` or it raises ValueError.

    A fold with None gets a separate fit, which raises the error again if it applies to that fold.
    """
    if path is not None:
        with suppress(ValueError), np.errstate(all="ignore"):
            return path.solve(C)
    return [None] * n_folds
