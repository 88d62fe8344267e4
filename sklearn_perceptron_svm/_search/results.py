"""Build `cv_results_` in the format of `GridSearchCV`, report failed fits, and select the best candidate.

A `FoldResult` describes one candidate on one fold. Its `scores` omit the scorers that failed, and its `skipped_scorers`
name those whose sample_weight is 0 for every test sample.

`SINGLE_METRIC_NAME` is "score", the name of the metric if there is only one scorer.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.exceptions import FitFailedWarning

from .._utils.parameters import check_parameter
from .._utils.typing import Floats, Mask
from .grid import FoldResult
from .scoring import SINGLE_METRIC_NAME


def report_failures(results: Sequence[FoldResult], error_score: float | str) -> None:
    """Warn about the fits and the scorer calls that failed, or raise ValueError if no candidate has any score."""
    fit_errors = [result.fit_error for result in results if result.fit_error]
    score_errors = [error for result in results for error in result.score_errors]
    if not any(result.scores for result in results):
        causes = _format_error_counts(fit_errors + score_errors) or "\nsample_weight is 0 for every test sample."
        raise ValueError(f"No candidate has a score on any fold:{causes}")

    for errors, operations, category in (
        (fit_errors, "fits", FitFailedWarning),
        (score_errors, "scorings", UserWarning),
    ):
        if errors:
            message = (
                f"{len(errors)} {operations} failed, and their scores are set to error_score={error_score}. "
                "Set error_score='raise' to see the traceback."
            )
            # The stack is this function, `fit`, its `as_atomic_fit` wrapper, and the user's code.
            warnings.warn(message + _format_error_counts(errors), category, stacklevel=4)


def _format_error_counts(errors: list[str]) -> str:
    """Return one line, which starts with a newline, for each distinct message and its number of occurrences."""
    return "".join(f"\n{count} × {error}" for error, count in Counter(errors).items())


def build_cv_results(
    param_grid: dict[str, Sequence[Any]], results: Sequence[FoldResult], scorer_names: Iterable[str], error_score: float
) -> dict[str, Any]:
    """Return the `cv_results_` dict, whose values have one entry per candidate.

    The candidates are the Cartesian product of the values in `param_grid`. `results` is ordered by candidate, and then
    by fold. A score that is missing because of an error becomes `error_score`.
    """
    candidates = [dict(zip(param_grid, values, strict=True)) for values in product(*param_grid.values())]
    shape = (len(candidates), -1)  # (n_candidates, n_folds)

    cv_results: dict[str, Any] = {}
    for name in ("fit_time", "score_time"):
        times = np.reshape([getattr(result, name) for result in results], shape)
        cv_results[f"mean_{name}"] = times.mean(axis=1)
        cv_results[f"std_{name}"] = times.std(axis=1)

    for name, values in param_grid.items():
        dtype = object if any(isinstance(value, str) for value in values) else float
        cv_results[f"param_{name}"] = np.ma.array([candidate[name] for candidate in candidates], dtype, mask=False)
    cv_results["params"] = candidates

    metrics = list(scorer_names)
    if metrics == [SINGLE_METRIC_NAME]:  # A single callable may return a dict of several metrics.
        metrics = list(dict.fromkeys(metric for result in results for metric in result.scores))
    for metric in metrics:
        scores = np.reshape([result.scores.get(metric, error_score) for result in results], shape)
        is_scored = [result.skipped_scorers.isdisjoint({metric, SINGLE_METRIC_NAME}) for result in results]
        is_fold_scored = np.reshape(is_scored, shape)[0]  # It is the same for every candidate.
        cv_results |= _summarize_scores(metric, scores, is_fold_scored)
    return cv_results


def _summarize_scores(metric: str, scores: Floats, is_fold_scored: Mask) -> dict[str, Any]:
    """Return the entries of `cv_results_` for one metric, from `scores` of shape (n_candidates, n_folds).

    A fold that was not scored, because its test samples have zero weight, shows NaN and is excluded from the means.
    A candidate whose mean is NaN ranks last.
    """
    scores = np.where(is_fold_scored, scores, np.nan)
    entries: dict[str, Any] = {f"split{index}_test_{metric}": column for index, column in enumerate(scores.T)}

    included_scores = scores[:, is_fold_scored] if is_fold_scored.any() else scores
    with np.errstate(invalid="ignore"):  # error_score may be infinite.
        means = included_scores.mean(axis=1)
        standard_deviations = included_scores.std(axis=1)
    ranks = rankdata(np.where(np.isnan(means), np.inf, -means), method="min").astype(np.int32)

    entries[f"mean_test_{metric}"] = means
    entries[f"std_test_{metric}"] = standard_deviations
    entries[f"rank_test_{metric}"] = ranks
    return entries


def get_metric_names(cv_results: Mapping[str, Any]) -> list[str]:
    """Return the names of the metrics in a `cv_results_` dict."""
    return [key.removeprefix("mean_test_") for key in cv_results if key.startswith("mean_test_")]


def resolve_refit_metric(refit: Any, metrics: list[str]) -> str | None:
    """Return the name of the metric that selects the best candidate, and that the search's `score` returns.

    With several `metrics`, `refit` must be one of their names, or else False or a callable, for which this is None.
    """
    if metrics == [SINGLE_METRIC_NAME]:
        return SINGLE_METRIC_NAME
    is_metric_name = isinstance(refit, str) and refit in metrics
    is_valid = is_metric_name or not refit or callable(refit)
    check_parameter(is_valid, "refit", refit, f"False, a callable or a name in scoring, {metrics}")
    return refit if is_metric_name else None


def select_best_candidate(cv_results: dict[str, Any], refit: Any) -> dict[str, Any]:
    """Return the attributes `best_index_`, `best_params_` and `best_score_`, by name.

    As in `GridSearchCV`, a callable `refit` defines no `best_score_`, and refit=False with several metrics defines
    none of the three.
    """
    metric = resolve_refit_metric(refit, get_metric_names(cv_results))
    candidates = cv_results["params"]
    if callable(refit):
        index = refit(cv_results)
        is_valid_index = isinstance(index, Integral) and 0 <= int(index) < len(candidates)
        check_parameter(is_valid_index, "The result of refit", index, f"an index below {len(candidates)}")
        return {"best_index_": int(index), "best_params_": candidates[index]}
    if metric is None:
        return {}

    means = cv_results[f"mean_test_{metric}"]
    if np.isnan(means).all():
        raise ValueError(
            f"mean_test_{metric} is NaN for all {len(candidates)} candidates, so none is best. Check scoring and cv."
        )
    index = int(cv_results[f"rank_test_{metric}"].argmin())
    return {"best_index_": index, "best_params_": candidates[index], "best_score_": float(means[index])}
