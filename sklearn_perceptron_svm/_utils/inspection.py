"""`dir()` and the HTML representation of an estimator, without the side effects of reading its attributes.

scikit-learn reads every attribute for both. An ordinary read can build a `coef_` far larger than the model, and makes
later calls check that attribute for edits. While `is_inspecting()` is true, the attributes skip both.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from .atomic_fit import on_snapshot

_MAX_PREVIEW_SIZE = 2**16  # The most elements of a derived array that are computed only to be displayed.
_is_inspecting = ContextVar("is_inspecting", default=False)


class InspectableEstimator(BaseEstimator):
    """A base class for estimators whose attributes, or those that they forward, consult `is_inspecting`."""

    @on_snapshot
    def __dir__(self) -> list[str]:
        with _enable_inspection():
            return super().__dir__()

    # scikit-learn has no public hook for the table of fitted attributes. If it renames this one, nothing calls the
    # override, and the table reads the attributes as a user does.
    @on_snapshot
    def _get_fitted_attr_html(self, *arguments: Any, **keywords: Any) -> Any:
        with _enable_inspection():
            return super()._get_fitted_attr_html(*arguments, **keywords)


@dataclass(frozen=True, repr=False)
class LazyArray:
    """What the HTML representation shows in place of an array that was not computed."""

    shape: tuple[int, int]
    dtype = np.dtype(np.float64)

    def __repr__(self) -> str:
        return "computed on access"


def is_inspecting() -> bool:
    """Whether attributes are being read only to list or display them, so that no user can get a reference."""
    return _is_inspecting.get()


def compute_or_preview(compute: Callable[[], Any], shape: tuple[int, int]) -> Any:
    """Return `compute()`, an array of this shape. An inspection gets a `LazyArray` if that is large or fails."""
    if not is_inspecting():
        return compute()
    if shape[0] * shape[1] <= _MAX_PREVIEW_SIZE:
        with suppress(ValueError):  # A model with inconsistent attributes can still be displayed.
            return compute()
    return LazyArray(shape)


@contextmanager
def _enable_inspection() -> Iterator[None]:
    with _is_inspecting.set(True):
        yield
