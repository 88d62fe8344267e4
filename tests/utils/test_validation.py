"""The encoding of class labels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sklearn_perceptron_svm._utils.validation import encode_labels


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 1], bool),
        ([-128, 5, 127], np.int8),
        ([255, 3], np.uint8),
        ([2**64 - 1, 2**64 - 3], np.uint64),
        ([-(2**63), 2**63 - 1], np.int64),
        ([-1, 1], np.float32),
        ([1e9, 1e9 + 2], float),
        (["b", "a"], str),
        (["b", "a"], object),
    ],
)
def test_encode_labels_matches_numpy_unique(values, dtype):
    y = np.array(values * 200, dtype=dtype)
    classes, labels = encode_labels(y)
    expected = np.unique(y, return_inverse=True)
    assert classes.dtype == y.dtype
    assert_array_equal(classes, expected[0])
    assert_array_equal(labels, expected[1])
