"""Plot the decision boundary, the margins and the support vectors of a model with two features."""

from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_outlier_detector, is_regressor
from sklearn.inspection import DecisionBoundaryDisplay
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from .._svm.base import BaseKernelSVM, get_fitted_model, validate_prediction_input
from .._svm.class_pairs import list_class_pairs
from .._utils.pipelines import apply_transformers, unwrap_estimator
from .._utils.typing import Data, Floats, Labels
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

# The grid extends beyond the samples by this fraction of each feature's range.
_GRID_PADDING = 0.1


class MarginDisplay:
    """The decision boundary of a classifier or a one-class SVM in the plane, with any margins and support vectors.

    Create it with `from_estimator`.

    Parameters
    ----------
    regions : DecisionBoundaryDisplay
        The grid, with the index of the class predicted at each point.
    X, y, classes : ndarray
        The samples to show, their labels, and the model's classes.
    scores : ndarray of shape (n_pairs, *grid.shape)
        Each class pair's decision values on the grid; NaN where its classes are not the two highest ranked.
    free, bounded : ndarray of shape (n, 2), or None
        The support vectors with 0 < α < C, and those with α = C for some pair.
    has_margins : bool, default=True
        Whether to draw the margins, at decision values of ±1, if there are support vectors. A one-class SVM has none.

    Attributes
    ----------
    ax_, figure_
        The axes and the figure that contain the plot.
    boundaries_, margins_ : list of ContourSet
        The contours at which a decision value is 0, and those at which it is ±1.
    free_, bounded_ : PathCollection or None
        The markers of the support vectors.
    """

    def __init__(
        self,
        *,
        regions: DecisionBoundaryDisplay,
        X: Floats,
        y: Labels,
        classes: Labels,
        scores: Floats,
        free: Floats | None = None,
        bounded: Floats | None = None,
        has_margins: bool = True,
    ) -> None:
        self.regions = regions
        self.X = X
        self.y = y
        self.classes = classes
        self.scores = scores
        self.free = free
        self.bounded = bounded
        self.has_margins = has_margins

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: Data,
        y: ArrayLike | None = None,
        *,
        ax: Axes | None = None,
        grid_resolution: int = 300,
    ) -> Self:
        """Draw a fitted model over samples with two features.

        Parameters
        ----------
        estimator : Perceptron, SigmoidNeuron, KernelSVC, KernelNuSVC or KernelOneClassSVM
            Or a pipeline or search that ends in one.
        X, y
            The samples to show and their labels. For an SVM in a pipeline they must be the training samples. For a
            one-class SVM, y is ignored, and the samples are labelled as predicted inliers or outliers.
        ax : matplotlib Axes, default=None
            The axes to draw on. By default, a new figure is created.
        grid_resolution : int, default=300
            The number of grid points along each axis.

        Examples
        --------
        >>> from sklearn.datasets import make_moons
        >>> from sklearn_perceptron_svm import KernelSVC
        >>> X, y = make_moons(noise=0.2, random_state=0)
        >>> display = MarginDisplay.from_estimator(KernelSVC().fit(X, y), X, y)
        >>> len(display.free), len(display.bounded)
        (8, 25)
        """
        check_is_fitted(estimator)
        points = to_dense_array(X)
        if points.shape[1] != 2:
            raise ValueError(f"MarginDisplay draws in the plane, so X needs 2 features; got {points.shape[1]}.")
        transformers, model = unwrap_estimator(estimator)
        if is_regressor(model):
            raise TypeError(
                f"MarginDisplay needs a classifier or a one-class SVM; got the regressor {type(model).__name__}. "
                "Use TubeDisplay."
            )

        is_one_class = is_outlier_detector(model)
        if is_one_class:
            classes = np.array(["inlier", "outlier"])
            labels = np.where(estimator.predict(X) < 0, "outlier", "inlier")
        else:
            classes = model.classes_
            labels = column_or_1d(y)
            check_consistent_length(points, labels)

        grid_values = np.linspace(*compute_padded_limits(points, _GRID_PADDING), grid_resolution)
        xx0, xx1 = np.meshgrid(grid_values[:, 0], grid_values[:, 1])
        grid_points = np.column_stack([xx0.ravel(), xx1.ravel()])
        X_grid = apply_transformers(transformers, with_feature_names(grid_points, X))

        predictions = model.predict(X_grid).reshape(xx0.shape)
        class_indices = np.where(predictions < 0, 1, 0) if is_one_class else np.searchsorted(classes, predictions)
        xlabel, ylabel = getattr(X, "columns", (None, None))
        regions = DecisionBoundaryDisplay(
            xx0=xx0, xx1=xx1, n_classes=len(classes), response=class_indices, xlabel=xlabel, ylabel=ylabel
        )

        free = None
        bounded = None
        if isinstance(model, BaseKernelSVM):
            support_vectors = get_fitted_model(model).support_vectors
            if transformers:  # The model's support vectors are transformed, so their coordinates must come from X.
                coordinates = points[get_support_indices(model, len(points))]
            else:
                coordinates = to_dense_array(support_vectors)
            free, bounded = split_support_vectors(model, coordinates)

        return cls(
            regions=regions,
            X=points,
            y=labels,
            classes=classes,
            scores=_compute_boundary_scores(model, X_grid).T.reshape(-1, *xx0.shape),
            free=free,
            bounded=bounded,
            has_margins=not is_one_class,
        ).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw on `ax`, or in a new figure."""
        ax = get_or_create_axes(ax)
        n_classes = len(self.classes)
        colormap = plt.get_cmap("tab10" if n_classes <= 10 else "turbo", max(n_classes, 10))
        class_colors = colormap(range(n_classes))
        region_colors = 0.82 + 0.18 * class_colors  # blended with white
        self.regions.plot(plot_method="pcolormesh", ax=ax)
        self.regions.surface_.set(cmap=ListedColormap(region_colors), clim=(-0.5, n_classes - 0.5))

        self.boundaries_ = self._draw_contours(ax, [0], linewidths=1.5)
        self.margins_ = []
        if self.has_margins and self.free is not None:
            self.margins_ = self._draw_contours(ax, [-1, 1], linewidths=0.8, linestyles="dashed")

        for label, color in zip(self.classes, class_colors, strict=True):
            class_points = self.X[self.y == label]
            ax.scatter(class_points[:, 0], class_points[:, 1], color=color, s=16, label=str(label))
        self.free_ = None
        self.bounded_ = None
        if self.free is not None and self.bounded is not None:
            self.free_, self.bounded_ = mark_support_vectors(ax, self.free, self.bounded)
        add_legend(ax, self.regions.xx1.min(), self.regions.xx1.max())

        self.ax_ = ax
        self.figure_ = ax.figure
        return self

    def _draw_contours(self, ax: Axes, levels: list[float], **style: Any) -> list[Any]:
        """Draw the contours at `levels` for each class pair whose scores are not all NaN, and return their artists."""
        return [
            ax.contour(self.regions.xx0, self.regions.xx1, pair_scores, levels=levels, colors="black", **style)
            for pair_scores in self.scores
            if not np.isnan(pair_scores).all()
        ]


def _compute_boundary_scores(model: BaseEstimator, X_grid: Data) -> Floats:
    """Return the decision values of each class pair, in shape (n_grid_points, n_pairs).

    With more than two classes, a pair has NaN wherever its classes are not the two highest ranked, so that its zero
    contour is drawn only where it is a decision boundary.
    """
    decision_values = model.decision_function(X_grid)
    if decision_values.ndim == 1:
        return decision_values[:, None]

    n_classes = len(model.classes_)
    first_classes, second_classes = list_class_pairs(n_classes)
    if isinstance(model, BaseKernelSVM):
        pair_scores = get_fitted_model(model).compute_scores(validate_prediction_input(model, X_grid))
        # Rank each class by its lowest score against any other class, which unlike its vote count is continuous.
        class_scores = np.empty((len(pair_scores), n_classes))
        for label in range(n_classes):
            scores_as_first = pair_scores[:, first_classes == label]
            scores_as_second = -pair_scores[:, second_classes == label]
            class_scores[:, label] = np.hstack([scores_as_first, scores_as_second]).min(axis=1)
    else:
        class_scores = decision_values
        pair_scores = class_scores[:, first_classes] - class_scores[:, second_classes]

    second_highest = np.sort(class_scores, axis=1)[:, [-2]]
    is_in_top_two = class_scores >= second_highest
    return np.where(is_in_top_two[:, first_classes] & is_in_top_two[:, second_classes], pair_scores, np.nan)
