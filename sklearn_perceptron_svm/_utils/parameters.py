"""Checks of hyperparameters, with errors that name the parameter and what it may be."""

import math
from numbers import Integral, Real

import numpy as np


def check_parameter(is_valid: object, name: str, value: object, expected: str) -> None:
    """Raise ValueError unless `is_valid`. `expected` completes the sentence "<name> must be …"."""
    if not is_valid:
        raise ValueError(f"{name} must be {expected}; got {value!r}.")


def is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def check_positive(name: str, value: float, *, allow_inf: bool = False) -> None:
    is_number = isinstance(value, Real) if allow_inf else is_finite_number(value)
    check_parameter(is_number and value > 0, name, value, "a positive number" + (" or inf" if allow_inf else ""))


def check_integer(name: str, value: int, minimum: int) -> None:
    check_parameter(isinstance(value, Integral) and value >= minimum, name, value, f"an integer of at least {minimum}")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not (np.isscalar(value) and value in choices):  # The message is built only on failure, as that is slow.
        check_parameter(False, name, value, "one of " + ", ".join(map(repr, choices)))


def check_flags(estimator: object, *names: str) -> None:
    """Require each named parameter of the estimator to be True or False."""
    for name in names:
        check_choice(name, getattr(estimator, name), (True, False))
