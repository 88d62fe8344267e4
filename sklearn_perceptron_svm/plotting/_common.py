"""Helpers that the displays share: input conversion, evaluation grids, support vector markers and the legend."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from sklearn.utils import check_array

from .._svm.base import BaseKernelSVM, get_fitted_model
from .._utils.sparse_validation import validate_sparse
from .._utils.typing import Data, Floats, Ints

# A dual coefficient within this relative distance of its upper bound counts as bounded.
_BOUND_RTOL = 1e-12
# The legend has at most this many columns.
_MAX_LEGEND_COLUMNS = 5
# The padding below the legend, and the limit on the height reserved for it, as fractions of the height of the axes.
_LEGEND_PADDING = 0.04
_MAX_LEGEND_FRACTION = 0.6


def get_or_create_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    return ax or plt.subplots(layout="constrained")[1]


def to_dense_array(X: Data) -> Floats:
    """Validate `X`, which may be sparse or empty, and return it as a two-dimensional array."""
    points = check_array(validate_sparse(X), accept_sparse=True, ensure_min_samples=0)
    return points if isinstance(points, np.ndarray) else points.toarray()


def compute_padded_limits(points: Floats, padding: float) -> tuple[Floats, Floats]:
    """Return the minimum and the maximum of each column, extended by the fraction `padding` of the column's range.

    A constant column is treated as having a range of 1.
    """
    ranges = np.ptp(points, axis=0)
    extension = padding * np.where(ranges > 0, ranges, 1)
    return points.min(axis=0) - extension, points.max(axis=0) + extension


def with_feature_names(grid: Floats, X: Data) -> Data:
    """Return `grid` as a data frame with the type and the column names of `X`, or unchanged if `X` has no names."""
    if not hasattr(X, "columns"):
        return grid
    return type(X)(dict(zip(X.columns, grid.T, strict=True)))


def get_support_indices(model: BaseKernelSVM, n_samples: int) -> Ints:
    """Return `model.support_`, after checking that the plotted X, with `n_samples` rows, can be the training set."""
    n_training_samples = model.shape_fit_[0]
    if n_samples != n_training_samples:
        raise ValueError(
            f"To locate the support vectors, X must be the model's {n_training_samples} training rows; "
            f"got {n_samples} rows."
        )
    return model.support_


def split_support_vectors(model: BaseKernelSVM, coordinates: Floats) -> tuple[Floats, Floats]:
    """Split `coordinates`, which has one row per support vector of `model`, into the free and the bounded ones.

    A support vector is bounded if its dual coefficient is at its upper bound in at least one class pair.
    """
    fitted_model = get_fitted_model(model)
    alpha = abs(fitted_model.dual_coef)
    threshold = np.inf if fitted_model.box is None else fitted_model.box * (1 - _BOUND_RTOL)
    is_bounded = np.any((alpha > 0) & (alpha >= threshold), axis=0)
    return coordinates[~is_bounded], coordinates[is_bounded]


def mark_support_vectors(ax: Axes, free: Floats, bounded: Floats) -> tuple[Any, Any]:
    """Draw circles at the coordinates `free` and squares at the coordinates `bounded`, and return the two artists."""
    style: dict[str, Any] = {"facecolors": "none", "edgecolors": "black", "linewidths": 0.8}
    return (
        ax.scatter(free[:, 0], free[:, 1], s=90, marker="o", label="free support vector", **style),
        ax.scatter(bounded[:, 0], bounded[:, 1], s=60, marker="s", label="bounded support vector", **style),
    )


def add_legend(ax: Axes, y_min: float, y_max: float) -> None:
    """Add a legend at the top of `ax`, and extend the y axis so that it does not cover the data in [y_min, y_max]."""
    _, labels = ax.get_legend_handles_labels()
    n_rows = max(2, math.ceil(len(labels) / _MAX_LEGEND_COLUMNS))
    legend = ax.legend(loc="upper center", ncols=math.ceil(len(labels) / n_rows), frameon=False)

    legend_fraction = min(legend.get_window_extent().height / ax.bbox.height + _LEGEND_PADDING, _MAX_LEGEND_FRACTION)
    ax.set_ylim(y_min, y_max + (y_max - y_min) * legend_fraction / (1 - legend_fraction))
