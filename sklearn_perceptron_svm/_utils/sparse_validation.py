"""Sparse matrices that come from users or go to them: validation of their structure, and their container type.

SciPy's constructors accept indices that are out of range, and a matrix's arrays can be edited afterwards. Neither
SciPy's conversions nor our compiled loops check bounds, so `validate_sparse` must see a matrix before they do.
SciPy's own `check_format` is no substitute: it writes to the matrix, and exists only for the compressed formats.
"""

from itertools import chain
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn import get_config

from .typing import Data, Ints

# For each index dtype that SciPy and the compiled loops use: its unsigned counterpart, and its largest value plus 1.
_INDEX_DTYPES: dict[np.dtype, tuple[np.dtype, int]] = {
    np.dtype(np.int32): (np.dtype(np.uint32), 2**31),
    np.dtype(np.int64): (np.dtype(np.uint64), 2**63),
}
# A diagonal may lie outside its matrix, but SciPy adds its offset to a row index in 32 bits.
_MAX_DIAGONAL_OFFSET = 2**30


class _StructureError(ValueError):
    """A defect of a sparse matrix. `validate_sparse` adds the matrix's name, format and shape to the message."""


def validate_sparse(X: Data, name: str = "X") -> Data:
    """Raise ValueError if X is a sparse matrix whose arrays do not match its shape or each other. X is not written.

    Return X itself, unless it is a compressed matrix with unused capacity or unusual index dtypes. Then return an equal
    matrix of the same type without them.
    """
    if isinstance(X, np.ndarray) or not sp.issparse(X):
        return X
    try:
        match X.format:
            case "csr" | "csc" | "bsr":
                return _validate_compressed(X)
            case "coo":
                _check_coordinates(X)
            case "lil":
                _check_row_lists(X)
            case "dia":
                _check_diagonals(X)
            # DOK needs no check: SciPy converts it through the COO constructor, which checks every index.
    except _StructureError as error:
        raise ValueError(f"{name} is a malformed {X.format.upper()} matrix of shape {X.shape}: {error}.") from None
    return X


def convert_to_sparse_interface(matrix: Data) -> sp.csr_array | sp.csr_matrix:
    """Return `matrix` in the CSR container that scikit-learn's `sparse_interface` setting selects."""
    if get_config()["sparse_interface"] == "sparray":
        return sp.csr_array(matrix)
    return sp.csr_matrix(matrix)


def _validate_compressed(X: Any) -> Any:
    indices = _validate_index_array(X.indices, "indices")
    indptr = _validate_index_array(X.indptr, "indptr")
    major_count, minor_count, minor_axis = _get_compressed_axes(X)
    if len(X.data) != len(indices):
        raise _StructureError(f"data has length {len(X.data)}, but indices has length {len(indices)}")
    if len(indptr) != major_count + 1:
        raise _StructureError(f"indptr must have length {major_count + 1}; got {len(indptr)}")
    if indptr.item(0) != 0:
        raise _StructureError(f"indptr must start at 0; got {indptr[0]}")
    entry_count = indptr.item(-1)
    if not 0 <= entry_count <= len(indices):
        raise _StructureError(f"indptr ends at {entry_count}, but indices has length {len(indices)}")
    if major_count > 1 and np.count_nonzero(indptr[1:] < indptr[:-1]):
        raise _StructureError("indptr must not decrease")

    # SciPy ignores the entries after indptr[-1], whatever they hold.
    if entry_count < len(indices):
        indices = indices[:entry_count]
    _check_index_range(indices, minor_count, minor_axis)
    if indices is X.indices and indptr is X.indptr and indices.dtype == indptr.dtype:
        return X
    return type(X)((X.data[:entry_count], indices, indptr), shape=X.shape)


def _get_compressed_axes(X: Any) -> tuple[int, int, str]:
    """Return the length of the axis that `indptr` spans, and the length and the name of the one that `indices` do."""
    shape = X.shape
    if X.format == "bsr":
        _check_ndim(X.data, 3, "data")
        block_height, block_width = X.blocksize
        if 0 in X.blocksize or shape[0] % block_height or shape[1] % block_width:
            raise _StructureError(f"the block size {X.blocksize} must divide the shape")
        return shape[0] // block_height, shape[1] // block_width, "block column"
    _check_ndim(X.data, 1, "data")
    if X.format == "csc":
        return shape[1], shape[0], "row"
    row_count = shape[0] if len(shape) == 2 else 1
    return row_count, shape[-1], "column"


def _check_coordinates(X: Any) -> None:
    _check_ndim(X.data, 1, "data")
    if len(X.coords) != X.ndim:
        raise _StructureError(f"coords must hold {X.ndim} arrays; got {len(X.coords)}")
    for axis, size in enumerate(X.shape):
        indices = _validate_index_array(X.coords[axis], f"coords[{axis}]")
        if len(indices) != len(X.data):
            raise _StructureError(f"data has length {len(X.data)}, but coords[{axis}] has length {len(indices)}")
        _check_index_range(indices, size, f"axis {axis}")


def _check_row_lists(X: Any) -> None:
    row_count, column_count = X.shape
    if len(X.rows) != row_count or list(map(len, X.rows)) != list(map(len, X.data)):
        raise _StructureError(f"rows and data must each hold {row_count} lists, of matching lengths")
    indices = np.fromiter(chain.from_iterable(X.rows), dtype=np.int64)
    _check_index_range(indices, column_count, "column")


def _check_diagonals(X: Any) -> None:
    _check_ndim(X.data, 2, "data")
    offsets = _validate_index_array(X.offsets, "offsets")
    if len(offsets) != len(X.data):
        raise _StructureError(f"data has {len(X.data)} diagonals, but offsets has length {len(offsets)}")
    if X.offsets.dtype not in _INDEX_DTYPES:  # SciPy counts the entries in this dtype, which must not wrap around.
        raise _StructureError(f"offsets must have dtype int32 or int64; got {X.offsets.dtype}")
    limit = max(*X.shape, _MAX_DIAGONAL_OFFSET)
    is_out_of_range = (offsets < -limit) | (offsets > limit)
    if is_out_of_range.any():
        raise _StructureError(f"diagonal offset {offsets[is_out_of_range][0]} is out of range")


def _check_ndim(array: Any, ndim: int, name: str) -> None:
    if not isinstance(array, np.ndarray) or array.ndim != ndim:
        raise _StructureError(f"{name} must be a {ndim}-dimensional array")


def _validate_index_array(array: Any, name: str) -> Ints:
    """Return a one-dimensional integer array in one of `_INDEX_DTYPES`."""
    _check_ndim(array, 1, name)
    if array.dtype in _INDEX_DTYPES:
        return array
    if array.dtype.kind not in "iu":
        raise _StructureError(f"{name} must have an integer dtype; got {array.dtype}")
    return array.astype(np.int64)


def _check_index_range(indices: Ints, size: int, axis_name: str) -> None:
    """Require 0 <= indices < size, in one pass: read as unsigned, a negative index exceeds every other."""
    if not len(indices):
        return
    unsigned_dtype, dtype_limit = _INDEX_DTYPES[indices.dtype]
    unsigned_indices = indices.view(unsigned_dtype)
    if int(np.maximum.reduce(unsigned_indices)) < min(size, dtype_limit):
        return
    index = int(indices[unsigned_indices.argmax()])
    message = f"{axis_name} index {index} is outside the range 0 to {size - 1}"
    if index == size:
        message += ". If the indices are one-based, subtract 1 from them"
    raise _StructureError(message)
