"""Plot the training curve of a linear model."""

from typing import Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from .._utils.pipelines import unwrap_estimator
from .._utils.typing import Floats
from ._common import get_or_create_axes

# The labels of the x and y axes for each fitted attribute that holds a curve.
_AXIS_LABELS = {"mistakes_": ("pass", "mistakes"), "loss_curve_": ("step", "loss")}
# A curve with more points than this is drawn without markers.
_MAX_MARKED_POINTS = 50


class LossCurveDisplay:
    """The learning curve of a linear model: a perceptron's mistakes in each pass, or a neuron's loss after each step.

    Create it with `from_estimator`. Each call of `partial_fit` counts as one pass or step.

    Parameters
    ----------
    values : ndarray of shape (n_steps,)
        The number of mistakes in each pass, or the loss after each step.
    xlabel, ylabel : str
        The axis labels.

    Attributes
    ----------
    ax_, figure_
        The axes and the figure that contain the plot.
    line_ : Line2D
        The curve.
    """

    def __init__(self, *, values: Floats, xlabel: str, ylabel: str) -> None:
        self.values = values
        self.xlabel = xlabel
        self.ylabel = ylabel

    @classmethod
    def from_estimator(cls, estimator: BaseEstimator, *, ax: Axes | None = None, name: str | None = None) -> Self:
        """Draw a fitted model's `mistakes_` or `loss_curve_`.

        Parameters
        ----------
        estimator : Perceptron or SigmoidNeuron
            Or a pipeline or search that ends in one.
        ax : matplotlib Axes, default=None
            The axes to draw on. By default, a new figure is created.
        name : str, default=None
            The curve's label in the legend, to distinguish several curves on one `ax`.

        Examples
        --------
        >>> from sklearn_perceptron_svm import Perceptron
        >>> display = LossCurveDisplay.from_estimator(Perceptron().fit([[0], [1], [3], [4]], [0, 0, 1, 1]))
        >>> display.ylabel, int(display.values[-1])
        ('mistakes', 0)
        """
        check_is_fitted(estimator)
        _, model = unwrap_estimator(estimator)
        for attribute, (xlabel, ylabel) in _AXIS_LABELS.items():
            if hasattr(model, attribute):
                display = cls(values=np.array(getattr(model, attribute)), xlabel=xlabel, ylabel=ylabel)
                return display.plot(ax, name=name)
        raise TypeError(f"LossCurveDisplay needs a Perceptron or a SigmoidNeuron; got {type(model).__name__}.")

    def plot(self, ax: Axes | None = None, *, name: str | None = None) -> Self:
        """Draw on `ax`, or in a new figure. `name` is the curve's label in the legend."""
        ax = get_or_create_axes(ax)
        steps = np.arange(1, len(self.values) + 1)
        marker_size = 4 if len(steps) <= _MAX_MARKED_POINTS else 0
        (self.line_,) = ax.plot(steps, self.values, marker="o", markersize=marker_size, label=name)

        ax.update_datalim([(1, 0)])  # Extend the y axis to 0.
        ax.autoscale_view()
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        ax.set(xlabel=self.xlabel, ylabel=self.ylabel)
        if name:
            ax.legend()

        self.ax_ = ax
        self.figure_ = ax.figure
        return self
