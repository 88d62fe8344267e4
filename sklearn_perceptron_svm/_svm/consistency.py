"""Checks that a kernel SVM's fitted attributes describe one model. The compiled loops do not check bounds.

A model's `training_rows` is None unless its kernel is a callable that must receive all the training rows.
`kernel.takes_vectors` means a built-in kernel on feature vectors: neither precomputed nor a callable.
"""

from typing import Any, NoReturn

import numpy as np
import scipy.sparse as sp

from .._kernels.precomputed import count_rows
from .model import FittedModel


def check_model_arrays(model: FittedModel) -> None:
    """Check the model's arrays against each other. It reads them all, so it runs once for each model."""
    row_count, support_count = model.dual_coef.shape
    pair_count = row_count * (row_count + 1) // 2
    if not row_count:
        _raise_inconsistency("dual_coef_ must have at least one row")
    if len(model.intercept) != pair_count:
        _raise_inconsistency(
            f"dual_coef_ has {row_count} rows, so intercept_ must have length {pair_count}; got {len(model.intercept)}"
        )
    if not np.isfinite(model.dual_coef).all():
        _raise_inconsistency("dual_coef_ must be finite")
    if model.n_support.ndim != 1 or (model.n_support < 0).any():
        _raise_inconsistency(f"n_support_ must be a list of non-negative counts; got {model.n_support}")
    # With one row of dual_coef_, the scores do not depend on which class a support vector belongs to.
    if row_count > 1 and (len(model.n_support) != row_count + 1 or model.n_support.sum() != support_count):
        _raise_inconsistency(f"n_support_ must divide the {support_count} columns of dual_coef_ among the classes")

    if _is_indexed_by_support(model):
        if model.support.shape != (support_count,):
            _raise_inconsistency(f"support_ needs an entry for each of the {support_count} columns of dual_coef_")
        if (model.support < 0).any():
            _raise_inconsistency(f"support_ must not be negative; got {model.support.min()}")
        return
    vectors = model.support_vectors
    if count_rows(vectors) != support_count:
        _raise_inconsistency(f"support_vectors_ needs a row for each of the {support_count} columns of dual_coef_")
    if model.kernel.takes_vectors and not np.isfinite(vectors.data if sp.issparse(vectors) else vectors).all():
        _raise_inconsistency("support_vectors_ must be finite")


def check_model_dimensions(model: FittedModel, attributes: dict[str, Any]) -> None:
    """Check `classes_`, `n_features_in_` and `shape_fit_` against a model. It is cheap, and runs on every use."""
    class_count = len(model.dual_coef) + 1
    if "classes_" in attributes:
        classes_shape = np.asarray(attributes["classes_"]).shape
        if classes_shape != (class_count,) or len(model.n_support) != class_count:
            _raise_inconsistency(
                f"dual_coef_ is for {class_count} classes, but classes_ has shape {classes_shape} and n_support_ has "
                f"shape {model.n_support.shape}"
            )
    elif class_count != 2:
        _raise_inconsistency(f"dual_coef_ must have one row in a model without classes_; got {class_count - 1}")

    feature_count: Any = attributes.get("n_features_in_")
    if model.kernel.takes_vectors:
        column_count = model.support_vectors.shape[1]
        if feature_count != column_count:
            _raise_inconsistency(f"support_vectors_ has {column_count} columns, but n_features_in_ is {feature_count}")
    elif _is_indexed_by_support(model):
        # `support_` selects among the kernel values with the training rows.
        training_row_count = feature_count if model.training_rows is None else count_rows(model.training_rows)
        shape_fit = attributes.get("shape_fit_", ())
        if np.ravel(shape_fit)[:1].tolist() != [training_row_count]:
            count_description = "n_features_in_" if model.training_rows is None else "the number of training rows"
            _raise_inconsistency(f"shape_fit_ is {shape_fit}, but {count_description} is {training_row_count}")
        if model.support.max(initial=-1) >= training_row_count:
            _raise_inconsistency(f"support_ holds index {model.support.max()}, but shape_fit_ is {shape_fit}")


def _is_indexed_by_support(model: FittedModel) -> bool:
    """Whether the model finds its support vectors through `support_`, and not in `support_vectors_`."""
    return model.kernel.name == "precomputed" or model.training_rows is not None


def _raise_inconsistency(reason: str) -> NoReturn:
    raise ValueError(f"The fitted attributes do not describe a model: {reason}.")
