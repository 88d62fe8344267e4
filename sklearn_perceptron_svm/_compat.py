"""The versions of the pickle format, and the migration from each to the next.

An estimator's pickled state is a dict of its parameters, its public attributes, and private entries that hold only
plain values, so that no private class is named in a pickle.

=======  =======  ==========================================================================
Version  Release  Change
=======  =======  ==========================================================================
1        0.1
2        0.2      Further parameters, and the private entries that the migrations below build
3        0.3      The state stores its version under "_format_version"
=======  =======  ==========================================================================

To change the format, increment `FORMAT_VERSION` and add a migration from the previous version.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ._kernels.kernel import Kernel
from ._linear_model.perceptron.state import PerceptronState
from ._linear_model.smooth.ftrl import StreamStatistics
from ._svm.attributes import convert_to_model_fields
from ._svm.linear_weights import LinearWeights
from ._svm.model import FittedModel

type PickledState = dict[str, Any]

FORMAT_VERSION = 3

# The fields of `FittedModel`, besides the kernel and the linear weights, that no public attribute holds: the
# support vectors' bounds, the retained training rows, whether a callable kernel gets its rows as a float64 array, and
# whether `predict` follows the probabilities.
_PRIVATE_MODEL_FIELDS = ("box", "training_rows", "converts_rows", "predicts_likeliest")


class FormatHistory(NamedTuple):
    """The earlier formats of one kind of estimator."""

    # Versions 1 and 2 stored no version, so this function distinguishes them by the state's keys.
    is_version_1: Callable[[PickledState], bool]
    # The function that converts a state in place from each version to the next. A version without one needs no change.
    migrations: Mapping[int, Callable[[PickledState], None]]


def add_format_version(state: PickledState) -> PickledState:
    """Return a copy of `state` with the current format version."""
    return state | {"_format_version": FORMAT_VERSION}


def migrate_state(state: PickledState, history: FormatHistory) -> PickledState:
    """Return a copy of a pickled `state` in the current format, without the entry that holds the version."""
    state = dict(state)
    version = state.pop("_format_version", None)
    if version is None:
        version = 1 if history.is_version_1(state) else 2
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The pickle has format version {version}, and this release reads versions up to {FORMAT_VERSION}. "
            "Upgrade sklearn-perceptron-svm to load it."
        )

    for source_version in range(version, FORMAT_VERSION):
        if source_version in history.migrations:
            history.migrations[source_version](state)
    return state


def serialize_fitted_model(model: FittedModel) -> dict[str, Any]:
    """Return the parts of a kernel SVM's model that its public attributes omit: the state's entry "_stored"."""
    stored = {name: getattr(model, name) for name in _PRIVATE_MODEL_FIELDS}
    stored["kernel"] = {"name": model.kernel.name, "degree": model.kernel.degree, "coef0": model.kernel.coef0}
    stored["weights"] = None if model.weights is None else model.weights._asdict()
    return stored


def deserialize_fitted_model(stored: dict[str, Any], attributes: dict[str, Any]) -> FittedModel:
    """Rebuild a kernel SVM's model from the result of `serialize_fitted_model` and the public `attributes`."""
    kernel = Kernel(gamma=float(attributes["gamma_"]), **stored["kernel"])
    weights = None if stored["weights"] is None else LinearWeights(**stored["weights"])
    public_fields = convert_to_model_fields(attributes, kernel.takes_vectors)
    private_fields = {name: stored[name] for name in _PRIVATE_MODEL_FIELDS}
    return FittedModel(kernel, weights=weights, **public_fields, **private_fields)


def _migrate_svm_from_version_1(state: PickledState) -> None:
    """Gather the private entries of a fitted `KernelSVC` under "_stored".

    The model keeps the predictions of release 0.1 until it is refitted. With probabilities, `predict` there returned
    the most probable class. "_coef" held the dense weights of a linear kernel, and None for any other kernel.
    """
    kernel = state.pop("_kernel")
    coef = state.pop("_coef")
    weights = None
    if coef is not None:
        # The weights are stored for the listed class pairs and columns of X, which here are all of them.
        weights = {"pairs": np.arange(coef.shape[0]), "columns": np.arange(coef.shape[1]), "values": coef}

    state["_stored"] = {
        "kernel": {name: kernel[name] for name in ("name", "degree", "coef0")},
        "weights": weights,
        "box": state.pop("_support_box"),
        "training_rows": None,
        "converts_rows": callable(kernel["name"]) and "n_features_in_" in state,
        "predicts_likeliest": bool(state["probability"] and len(state["probA_"])),
    }


def _migrate_search_from_version_1(state: PickledState) -> None:
    """Add the parameters that `KernelSVCCV` lacked."""
    state.update(refit=True, error_score=np.nan)


def _migrate_perceptron_from_version_1(state: PickledState) -> None:
    """Add the penalty's parameters and `mistakes_`, and convert the training state.

    A fitted model stored five arrays under "_state": the weights and the average offsets, each of shape
    (n_outputs, n_features + 1), and the three rows of `PerceptronState`'s counts.
    """
    state.update(penalty=None, alpha=0.0001, l1_ratio=0.15)
    if "_state" not in state:  # not fitted
        return

    weights, average_offset, *count_rows = state.pop("_state")
    records = np.concatenate([weights, average_offset])
    counts = np.array(count_rows)
    model_weights = PerceptronState(records, counts).compute_model_weights(state["_averaged"])

    state["_entries"] = (np.arange(records.shape[1]), records)
    state["_trained_intercept"] = model_weights[:, -1]
    state["_counts"] = counts
    state["_decay"] = (0.0, 0.0)  # the L2 and L1 steps of the penalty
    state["mistakes_"] = np.empty(0, dtype=int)
    state.setdefault("coef_", model_weights[:, :-1])


def _migrate_neuron_from_version_1(state: PickledState) -> None:
    """Add `l1_ratio` and `loss_curve_`, and convert the statistics that `partial_fit` continues from.

    The last item of a fitted model's "_history" held AdaGrad's sums of squared gradients, with the intercept's last.
    `partial_fit` now uses FTRL, whose per-feature state it rebuilds from `coef_`, so those sums are dropped. Only the
    sum of squared errors carries over, which keeps the next steps small. The other statistics start as in a new stream.
    """
    state["l1_ratio"] = 0.0
    if "_history" not in state:  # not fitted
        return

    squared_gradient_sums = np.ravel(state["_history"][-1])
    # The intercept's input is 1, so its sum is that of the squared errors.
    state["_history"] = tuple(StreamStatistics(squared_error_sum=float(squared_gradient_sums[-1])))
    state["loss_curve_"] = np.empty(0)


# An SVM that is not fitted has the same format in versions 1 and 2.
SVM_FORMATS = FormatHistory(lambda state: "_coef" in state, {1: _migrate_svm_from_version_1})
SEARCH_FORMATS = FormatHistory(lambda state: "refit" not in state, {1: _migrate_search_from_version_1})
PERCEPTRON_FORMATS = FormatHistory(lambda state: "penalty" not in state, {1: _migrate_perceptron_from_version_1})
NEURON_FORMATS = FormatHistory(lambda state: "l1_ratio" not in state, {1: _migrate_neuron_from_version_1})
