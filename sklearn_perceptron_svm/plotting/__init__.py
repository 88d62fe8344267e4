"""Plots of models and searches, in the style of scikit-learn's displays. They need matplotlib (the `plot` extra)."""

from ._learning import LossCurveDisplay
from ._margin import MarginDisplay
from ._search import SearchDisplay
from ._tube import TubeDisplay

__all__ = ["LossCurveDisplay", "MarginDisplay", "SearchDisplay", "TubeDisplay"]
