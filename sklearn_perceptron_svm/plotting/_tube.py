"""Plot the prediction and the ε-insensitive tube of a support vector regressor with one feature."""

from typing import Self

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_regressor
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from .._svm.base import BaseKernelSVM
from .._utils.pipelines import unwrap_estimator
from .._utils.typing import Data, Floats
from ._common import (
    add_legend,
    compute_padded_limits,
    get_or_create_axes,
    get_support_indices,
    mark_support_vectors,
    split_support_vectors,
    to_dense_array,
    with_feature_names,
)

# The axes extend beyond the data by these fractions of its range.
_X_PADDING = 0.03
_Y_PADDING = 0.05


class TubeDisplay:
    """A kernel regressor's prediction, its ε-insensitive tube, and its support vectors.

    Create it with `from_estimator`.

    Parameters
    ----------
    curve : ndarray of shape (grid_resolution, 2)
        Values of the feature, and the prediction at each.
    epsilon : float
        Half the width of the tube.
    points, free, bounded : ndarray of shape (n, 2)
        The feature and the target of every sample, of the support vectors on the tube's edge, and of those outside it.
    xlabel, ylabel : str or None
        The names of the feature and the target.

    Attributes
    ----------
    ax_, figure_
        The axes and the figure that contain the plot.
    line_, tube_, free_, bounded_
        The artists of the prediction, of the tube, and of the support vectors' markers.
    """

    def __init__(
        self,
        *,
        curve: Floats,
        epsilon: float,
        points: Floats,
        free: Floats,
        bounded: Floats,
        xlabel: str | None = None,
        ylabel: str | None = None,
    ) -> None:
        self.curve = curve
        self.epsilon = epsilon
        self.points = points
        self.free = free
        self.bounded = bounded
        self.xlabel = xlabel
        self.ylabel = ylabel

    @classmethod
    def from_estimator(
        cls, estimator: BaseEstimator, X: Data, y: ArrayLike, *, ax: Axes | None = None, grid_resolution: int = 500
    ) -> Self:
        """Draw a regressor of one feature over its training samples.

        Parameters
        ----------
        estimator : KernelSVR or KernelNuSVR
            Or a pipeline or search that ends in one.
        X, y
            The training samples and their targets.
        ax : matplotlib Axes, default=None
            The axes to draw on. By default, a new figure is created.
        grid_resolution : int, default=500
            The number of points on the curve.

        Examples
        --------
        >>> from sklearn_perceptron_svm import KernelSVR
        >>> X, y = [[0], [1], [2]], [0, 1, 2]
        >>> TubeDisplay.from_estimator(KernelSVR(kernel="linear", epsilon=0.5).fit(X, y), X, y).free
        array([[0., 0.],
               [2., 2.]])
        """
        check_is_fitted(estimator)
        _, model = unwrap_estimator(estimator)
        features = to_dense_array(X)
        targets = column_or_1d(y, dtype=np.float64)
        if not (isinstance(model, BaseKernelSVM) and is_regressor(model)):
            raise TypeError(f"TubeDisplay needs a KernelSVR or a KernelNuSVR; got {type(model).__name__}.")
        if features.shape[1] != 1:
            raise ValueError(f"TubeDisplay draws along one axis, so X needs 1 feature; got {features.shape[1]}.")
        check_consistent_length(features, targets)

        points = np.column_stack([features, targets])
        free, bounded = split_support_vectors(model, points[get_support_indices(model, len(points))])
        grid = np.linspace(*compute_padded_limits(features, _X_PADDING), grid_resolution)
        predictions = estimator.predict(with_feature_names(grid, X))
        return cls(
            curve=np.column_stack([grid, predictions]),
            epsilon=model.epsilon_,
            points=points,
            free=free,
            bounded=bounded,
            xlabel=getattr(X, "columns", [None])[0],
            ylabel=getattr(y, "name", None),
        ).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw on `ax`, or in a new figure."""
        ax = get_or_create_axes(ax)
        x, predictions = self.curve.T
        lower_edge = predictions - self.epsilon
        upper_edge = predictions + self.epsilon
        (self.line_,) = ax.plot(x, predictions, color="black", label="prediction")
        tube_label = f"tube, ε = {self.epsilon:.3g}"
        self.tube_ = ax.fill_between(x, lower_edge, upper_edge, color="C0", alpha=0.18, lw=0, label=tube_label)

        ax.scatter(self.points[:, 0], self.points[:, 1], color="C0", s=16)
        self.free_, self.bounded_ = mark_support_vectors(ax, self.free, self.bounded)
        ax.set(xlim=(x[0], x[-1]), xlabel=self.xlabel, ylabel=self.ylabel)
        y_values = np.concatenate([lower_edge, upper_edge, self.points[:, 1]])
        y_min, y_max = compute_padded_limits(y_values, _Y_PADDING)
        add_legend(ax, float(y_min), float(y_max))

        self.ax_ = ax
        self.figure_ = ax.figure
        return self
