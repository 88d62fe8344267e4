"""Index the caller's data without changing its container type: array, sparse matrix, data frame, series or list.

Scorers receive a fold's samples in the same type of container that was passed to `fit`, as in `GridSearchCV`.
"""

from typing import Any

from .._kernels.precomputed import count_rows, take_rows
from .._utils.typing import Data, Ints
from .scoring import Metadata


def select_rows(container: Any, indices: Ints) -> Any:
    """Return the rows at the positions `indices`, in the same type of container."""
    return container.take(indices) if _is_pyarrow(container) else take_rows(container, indices)


def select_columns(matrix: Data, indices: Ints) -> Data:
    """Return the columns at the positions `indices` of a data frame, PyArrow table, array or list of rows."""
    if hasattr(matrix, "iloc"):
        return matrix.iloc[:, indices]
    if _is_pyarrow(matrix):
        return matrix.select(indices.tolist())
    if hasattr(matrix, "shape"):
        return matrix[:, indices]
    return [take_rows(row, indices) for row in matrix]


def select_metadata(metadata: Metadata, indices: Ints, n_samples: int) -> Metadata:
    """Select `indices` from each value that has one entry per sample, and pass the other values unchanged."""
    return {
        name: select_rows(value, indices) if _has_length(value, n_samples) else value
        for name, value in metadata.items()
    }


def _has_length(value: Any, length: int) -> bool:
    """Whether `value` is an array-like with `length` rows. Strings, dicts and scalars are not array-like."""
    is_array = len(getattr(value, "shape", ())) > 0
    is_array_like = is_array or isinstance(value, list | tuple | range) or _is_pyarrow(value)
    return is_array_like and count_rows(value) == length


def _is_pyarrow(container: Any) -> bool:
    """Whether `container` is a PyArrow table or array, which cannot be subscripted with an array of indices."""
    return hasattr(container, "to_pylist")
