"""A prediction that overlaps a refit in another thread uses either the old model or the new one."""

import copy
import sys
from itertools import count

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from sklearn.base import clone

from sklearn_perceptron_svm import KernelOneClassSVM, KernelSVC, KernelSVCCV, KernelSVR, Perceptron, SigmoidNeuron
from tests.helpers.datasets import generate_blobs

X, Y = generate_blobs(42, n_classes=3, n_features=4)
OTHER_Y = 10 + np.arange(42) % 7


def call_with_interleaving(call, interleaved_call, line_index):
    """Run `interleaved_call` before the package's line of this index in `call`, as a thread switch there would.

    Return the result of `call`, and whether it reached that line.
    """
    remaining_line_count = line_index

    def trace(frame, event, _):
        nonlocal remaining_line_count
        if not frame.f_globals.get("__name__", "").startswith("sklearn_perceptron_svm"):
            return None
        if event == "line":
            if remaining_line_count == 0:
                interleaved_call()
            remaining_line_count -= 1
        return trace

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        result = call()
    finally:
        sys.settrace(previous_trace)
    return result, remaining_line_count < 0


def assert_every_interleaving_uses_one_model(create_model, predict, update):
    expected_before = predict(create_model())
    expected_after = predict(update(create_model()))
    assert not np.array_equal(expected_before, expected_after)
    for line_index in count():
        model = create_model()
        result, is_interleaved = call_with_interleaving(lambda: predict(model), lambda: update(model), line_index)  # noqa: B023
        assert np.array_equal(result, expected_before) or np.array_equal(result, expected_after), line_index
        assert_array_equal(predict(model), expected_after if is_interleaved else expected_before)
        if not is_interleaved:
            break
    assert line_index > 10


@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (KernelSVC(), "predict"),
        (KernelSVC(), "decision_function"),
        (KernelSVCCV(Cs=1, gammas=1), "predict"),
        (KernelSVR(), "predict"),
        (KernelOneClassSVM(), "score_samples"),
        (Perceptron(), "predict"),
        (SigmoidNeuron(), "predict_proba"),
    ],
    ids=str,
)
def test_predict_during_refit_uses_one_model(estimator, method):
    before = clone(estimator).fit(X, Y)
    after = clone(estimator).fit(2 * X, OTHER_Y)

    def replace_state(model):
        """Perform the last step of `fit`, which is the only one visible to other threads."""
        model.__dict__ = copy.deepcopy(after).__dict__
        return model

    assert_every_interleaving_uses_one_model(
        lambda: copy.deepcopy(before), lambda model: getattr(model, method)(X), replace_state
    )


@pytest.mark.parametrize("estimator", [KernelSVC(), KernelSVR(), Perceptron(), SigmoidNeuron()], ids=repr)
def test_predict_validates_input_against_the_model_that_scores_it(estimator):
    model = clone(estimator).fit(X, Y)
    expected = model.predict(X)

    class RefittingArray:
        shape = X.shape

        def __array__(self, dtype=None, copy=None):
            model.fit(pd.DataFrame(X[:, :2], columns=["a", "b"]), OTHER_Y)
            return X

    assert_array_equal(model.predict(RefittingArray()), expected)


@pytest.mark.parametrize("estimator", [Perceptron(), SigmoidNeuron()], ids=repr)
@pytest.mark.parametrize("container", [np.array, sp.csr_array])
def test_predict_during_partial_fit_uses_one_model(estimator, container):
    # As sparse rows, the first batches use one of 200 columns, and the later ones add three.
    rows = np.c_[X, np.zeros((42, 196))]
    first_rows = container(rows * (np.arange(200) == 0))
    rows = container(rows)

    def create_model():
        return clone(estimator).partial_fit(first_rows, Y, classes=[0, 1, 2]).partial_fit(first_rows, Y)

    def update(model):
        return model.partial_fit(rows, Y).partial_fit(rows, 2 - Y)

    assert_every_interleaving_uses_one_model(create_model, lambda model: model.decision_function(rows), update)
