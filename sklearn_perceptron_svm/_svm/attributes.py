"""Keeps a kernel SVM's `FittedModel` consistent with its public attributes, which users may assign or edit in place.

A `FittedModel` caches arrays that it derives from the attributes. To detect a stale cache, each attribute is
fingerprinted when it is first read, and the fingerprint is compared before every later use of the model. An attribute
that has never been read cannot have changed, so it needs no comparison.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._utils.deduplication import hash_rows
from .._utils.inspection import is_inspecting
from .._utils.sparse_validation import convert_to_sparse_interface, validate_sparse
from .._utils.typing import Data, Matrix
from .consistency import check_model_arrays
from .model import FittedModel

# The fields of `FittedModel` that are public attributes, under the same name with a trailing underscore.
_MODEL_FIELDS = ("support", "support_vectors", "n_support", "dual_coef", "intercept")
_PROBABILITY_FIELDS = ("probA", "probB")  # only in classifiers
# An edit to one of these attributes invalidates the stored weight vectors of a linear kernel.
_WEIGHT_DEPENDENCIES = {"support_vectors_", "n_support_", "dual_coef_"}


class ModelAttribute:
    """A descriptor for a fitted attribute, which notifies the estimator's `ModelCache` when it is read or assigned."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        state = vars(estimator)
        if self.name not in state:
            raise AttributeError(f"{type(estimator).__name__!r} object has no attribute {self.name!r}")
        # An inspection only lists or displays the attributes, so it gives the user no reference to edit.
        if "_model_cache" in state and not is_inspecting():
            state["_model_cache"].watch_attribute(self.name, state[self.name])
        return state[self.name]

    def __set__(self, estimator: Any, value: Any) -> None:
        getattr(estimator, self.name, None)  # Reading the old value records its fingerprint.
        vars(estimator)[self.name] = value


def convert_to_attributes(model: FittedModel, has_classes: bool) -> dict[str, Any]:
    """Return the public attributes that describe `model`, by name."""
    names = _MODEL_FIELDS + _PROBABILITY_FIELDS if has_classes else _MODEL_FIELDS
    attributes = {f"{name}_": getattr(model, name) for name in names}
    attributes["gamma_"] = model.kernel.gamma
    # A callable kernel receives `support_vectors_`, so for it they stay in the caller's container.
    if model.kernel.takes_vectors and sp.issparse(model.support_vectors):
        attributes["support_vectors_"] = convert_to_sparse_interface(model.support_vectors)
    return attributes


def convert_to_model_fields(attributes: dict[str, Any], takes_vectors: bool) -> dict[str, Any]:
    """Return the `FittedModel` fields for these public attributes, converted from any form that a user may assign.

    `takes_vectors` is false for a precomputed or callable kernel, whose support vectors are not converted.
    """
    fields = {name: attributes[f"{name}_"] for name in _MODEL_FIELDS}
    fields |= {name: attributes.get(f"{name}_", ()) for name in _PROBABILITY_FIELDS}
    for name in ("support", "n_support"):
        fields[name] = np.asarray(fields[name], dtype=np.int32)
    for name in ("intercept", *_PROBABILITY_FIELDS):
        fields[name] = np.ravel(fields[name]).astype(np.float64)

    dual_coef = _to_canonical_matrix(fields["dual_coef"], "dual_coef_")
    fields["dual_coef"] = dual_coef if isinstance(dual_coef, np.ndarray) else dual_coef.toarray()
    convert_vectors = _to_canonical_matrix if takes_vectors else validate_sparse
    fields["support_vectors"] = convert_vectors(fields["support_vectors"], "support_vectors_")
    return fields


class _Fingerprint(NamedTuple):
    content: Any  # the attribute's shape, and its bytes or their hashes
    # The model shares memory with an attribute. If an equal copy replaces that, the model must move to the copy,
    # since edits to the original are no longer seen.
    object_ids: tuple[int, ...]


class _CacheEntry(NamedTuple):
    model: FittedModel
    fingerprints: dict[str, _Fingerprint]  # of the watched attributes, when the model was built from them
    is_checked: bool  # whether the model has passed `check_model_arrays`


class ModelCache:
    """The model that an estimator's attributes describe, rebuilt and checked whenever one of them changes.

    Threads may share it without a lock: a model and its fingerprints are replaced together, as one entry.
    """

    def __init__(self, model: FittedModel, is_checked: bool) -> None:
        self._entry = _CacheEntry(model, {}, is_checked)
        self._initial_fingerprints: dict[str, _Fingerprint] = {}

    @property
    def last_model(self) -> FittedModel:
        """The model as of its last use. It is unchecked, so read only its kernel and its shapes, and never score."""
        return self._entry.model

    def watch_attribute(self, name: str, value: Any) -> None:
        """Record an attribute's fingerprint before a user first gets a reference to it."""
        if name not in self._initial_fingerprints:
            self._initial_fingerprints.setdefault(name, self._compute_fingerprint(name, value))

    def get_model(self, attributes: dict[str, Any]) -> FittedModel:
        """Return the model that these attributes now describe. Raise ValueError if its arrays are inconsistent."""
        entry = self._entry
        if self._initial_fingerprints:
            expected = self._initial_fingerprints | entry.fingerprints
            actual = {name: self._compute_fingerprint(name, attributes[name]) for name in expected}
            if actual != expected:
                edited_names = {name for name in actual if actual[name].content != expected[name].content}
                entry = _CacheEntry(_rebuild_model(entry.model, attributes, edited_names), actual, is_checked=False)
        if not entry.is_checked:
            check_model_arrays(entry.model)
            self._entry = entry._replace(is_checked=True)
        return entry.model

    def _compute_fingerprint(self, name: str, value: Any) -> _Fingerprint:
        """Return a value that changes if the attribute `name` is edited in place or replaced."""
        content: Any
        if name == "support_vectors_" and not self.last_model.kernel.takes_vectors:
            validate_sparse(value, name)
            content = None  # The model references this object, and derives nothing from them.
        elif name in ("support_vectors_", "dual_coef_"):
            matrix = _validate_matrix(value, name)
            content = matrix.shape, sp.issparse(matrix), hash_rows(matrix).tobytes()
        else:
            array = np.asarray(value, dtype=np.float64)
            content = array.shape, array.tobytes()
        is_csr = isinstance(value, sp.csr_array | sp.csr_matrix)  # The model copies any other sparse format.
        objects = (value, value.data, value.indices, value.indptr) if is_csr else (value,)
        return _Fingerprint(content, tuple(map(id, objects)))


def _rebuild_model(previous: FittedModel, attributes: dict[str, Any], edited_names: set[str]) -> FittedModel:
    """Return the model of these attributes, with those private arrays of `previous` that the edits leave valid.

    These are `weights`, the weight vectors of a linear kernel, and `box`, the upper bounds on |dual_coef| that a warm
    start requires.
    """
    model = replace(previous, **convert_to_model_fields(attributes, previous.kernel.takes_vectors))
    model.kernel = replace(previous.kernel, gamma=float(attributes["gamma_"]))
    if edited_names & _WEIGHT_DEPENDENCIES:
        model.weights = None
    if model.dual_coef.shape != previous.dual_coef.shape:
        model.box = None
    return model


def _validate_matrix(value: Data, name: str) -> Matrix:
    """Return a two-dimensional float64 matrix: C-ordered, or CSR whose entries may be unsorted or repeated."""
    if sp.issparse(value):
        matrix = validate_sparse(value, name).tocsr().astype(np.float64, copy=False)
    else:
        matrix = np.array(value, dtype=np.float64, order="C", ndmin=2, copy=None)
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be two-dimensional; got shape {matrix.shape}.")
    return matrix


def _to_canonical_matrix(value: Data, name: str) -> Matrix:
    """Return a C-ordered float64 array, or a CSR array with sorted, unique entries. `value` is not modified."""
    matrix = _validate_matrix(value, name)
    if isinstance(matrix, np.ndarray):
        return matrix
    matrix = sp.csr_array(matrix)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix
