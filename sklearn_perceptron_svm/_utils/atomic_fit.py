"""A model's fitted state is replaced at the end of a call, at once, and a reader sees one state or the other."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast


def take_snapshot[Estimator](estimator: Estimator) -> Estimator:
    """Return a shallow copy of the estimator, which keeps its attributes if another thread refits the original."""
    snapshot = object.__new__(type(estimator))
    snapshot.__dict__ = estimator.__dict__.copy()
    return snapshot


def on_snapshot[Method: Callable[..., Any]](method: Method) -> Method:
    """Run a method that only reads the estimator on a snapshot, so that all its reads see the same fit."""

    @wraps(method)
    def call_on_snapshot(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return method(take_snapshot(self), *arguments, **keywords)

    return cast(Method, call_on_snapshot)


def as_atomic_fit[Method: Callable[..., Any]](fit: Method) -> Method:
    """Run a fitting method on a shallow copy, so that an error or Ctrl-C leaves the estimator as it was.

    The method may rebind attributes freely. If it writes into an array of the old state, it must undo that itself.
    """

    @wraps(fit)
    def fit_atomically(self: Any, *arguments: Any, **keywords: Any) -> Any:
        working_copy = take_snapshot(self)
        fit(working_copy, *arguments, **keywords)
        self.__dict__ = working_copy.__dict__
        return self

    return cast(Method, fit_atomically)
