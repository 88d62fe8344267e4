"""Plot the mean test scores of a search over C and gamma as a heat map."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from .._search.results import get_metric_names
from .._utils.parameters import check_parameter
from .._utils.typing import Floats
from ._common import get_or_create_axes

# The colour scale starts at this quantile of the scores. Otherwise a few low scores would make the rest look alike.
_COLOR_SCALE_QUANTILE = 0.4
# The cells show their scores as text if neither axis has more values than this.
_MAX_ANNOTATED_GRID_SIZE = 12


class SearchDisplay:
    """A heat map of the mean test scores of a C × gamma search.

    Create it with `from_cv_results` or `from_estimator`.

    Parameters
    ----------
    Cs, gammas : sequence
        The values tried.
    scores : ndarray of shape (len(Cs), len(gammas))
        NaN where a combination was not tried.
    metric : str, default="score"
        The name of the score, for the colour bar.

    Attributes
    ----------
    ax_, figure_
        The axes and the figure that contain the plot.
    im_ : AxesImage
        The heat map.
    """

    def __init__(self, *, Cs: Sequence[Any], gammas: Sequence[Any], scores: Floats, metric: str = "score") -> None:
        self.Cs = Cs
        self.gammas = gammas
        self.scores = scores
        self.metric = metric

    @classmethod
    def from_estimator(cls, search: BaseEstimator, *, ax: Axes | None = None, metric: str | None = None) -> Self:
        """Draw the `cv_results_` of a fitted `KernelSVCCV` or `GridSearchCV`.

        With several scorers, `metric` names one. By default it is the one that `refit` names, or else the first.
        """
        check_is_fitted(search)
        cv_results = search.cv_results_
        refit = getattr(search, "refit", None)
        if metric is None and refit in get_metric_names(cv_results):
            metric = refit
        return cls.from_cv_results(cv_results, ax=ax, metric=metric)

    @classmethod
    def from_cv_results(
        cls, cv_results: Mapping[str, Any], *, ax: Axes | None = None, metric: str | None = None
    ) -> Self:
        """Draw a search's results. If it varied other parameters too, each cell shows the best score over them.

        Parameters
        ----------
        cv_results : dict or data frame
            The `cv_results_` of a search over C and gamma, whose names may have a pipeline's prefix.
        ax : matplotlib Axes, default=None
            The axes to draw on. By default, a new figure is created.
        metric : str, default=None
            For a search with several scorers, the name of one. By default, the first.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from sklearn_perceptron_svm import KernelSVCCV
        >>> search = KernelSVCCV(Cs=3, gammas=4).fit(*load_iris(return_X_y=True))
        >>> SearchDisplay.from_cv_results(search.cv_results_).scores.shape
        (3, 4)
        """
        metrics = get_metric_names(cv_results)
        if metric is None:
            metric = next(iter(metrics), "score")
        check_parameter(metric in metrics, "metric", metric, f"one of the search's scores, {metrics}")

        cells = []  # (C, gamma, mean score) of each candidate
        for params, score in zip(cv_results["params"], cv_results[f"mean_test_{metric}"], strict=True):
            unprefixed_params = {name.rpartition("__")[2]: value for name, value in params.items()}
            if "C" in unprefixed_params and "gamma" in unprefixed_params:
                cells.append((unprefixed_params["C"], unprefixed_params["gamma"], score))
        if not cells:
            raise ValueError(
                'SearchDisplay needs a search over both C and gamma; no entry of cv_results["params"] has both.'
            )

        Cs = _sort_axis_values({C for C, _, _ in cells})
        gammas = _sort_axis_values({gamma for _, gamma, _ in cells})
        scores = np.full((len(Cs), len(gammas)), np.nan)
        for C, gamma, score in cells:
            index = (Cs.index(C), gammas.index(gamma))
            scores[index] = np.fmax(scores[index], score)
        return cls(Cs=Cs, gammas=gammas, scores=scores, metric=metric).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw on `ax`, or in a new figure."""
        ax = get_or_create_axes(ax)
        quantile_score, max_score = np.nanquantile(self.scores, [_COLOR_SCALE_QUANTILE, 1]).tolist()
        vmin = quantile_score if quantile_score < max_score else float(np.nanmin(self.scores))
        self.im_ = ax.imshow(self.scores, norm=Normalize(vmin, max_score), origin="lower", aspect="auto")
        ax.figure.colorbar(self.im_, ax=ax, label=f"mean test {self.metric}", extend="min")

        for axis, values, name in ((ax.xaxis, self.gammas, "gamma"), (ax.yaxis, self.Cs, "C")):
            axis.set_ticks(range(len(values)), [_format_tick_label(value) for value in values])
            axis.set_label_text(name)
        ax.tick_params(axis="x", labelrotation=45)
        if max(self.scores.shape) <= _MAX_ANNOTATED_GRID_SIZE:
            self._annotate_cells(ax, quantile_score, max_score)

        self.ax_ = ax
        self.figure_ = ax.figure
        return self

    def _annotate_cells(self, ax: Axes, quantile_score: float, max_score: float) -> None:
        """Write each score in its cell, with the best in bold. The colours span `quantile_score` to `max_score`."""
        font_size = "small" if max(self.scores.shape) <= 8 else "x-small"
        light_cell_threshold = 0.4 * quantile_score + 0.6 * max_score  # The top 40% of the colour map is light.
        for (row, column), score in np.ndenumerate(self.scores):
            if np.isnan(score):
                continue
            ax.text(
                column,
                row,
                f"{score:.3f}",
                ha="center",
                va="center",
                color="black" if score > light_cell_threshold else "white",
                fontsize=font_size,
                fontweight="bold" if score == max_score else "normal",
            )


def _sort_axis_values(values: set[Any]) -> list[Any]:
    """Return the numbers in ascending order, followed by the strings, such as "scale", in alphabetical order."""
    return sorted(values, key=lambda value: (isinstance(value, str), value))


def _format_tick_label(value: float | str) -> str:
    """Return a string unchanged, and a number with three significant digits."""
    if isinstance(value, str):
        return value
    rounded = float(f"{value:.3g}")
    return f"{rounded:g}"  # Unlike ".3g", this gives "1000" and not "1e+03".
