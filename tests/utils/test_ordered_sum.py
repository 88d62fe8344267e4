"""`add_in_order`, which sums terms that are computed in parallel in a fixed order."""

import time

import numpy as np
import pytest

from sklearn_perceptron_svm._utils.parallel import add_in_order
from tests.helpers.threads import create_mock_library


def test_add_in_order_buffers_few_terms_behind_slow_task(mock_host):
    started = []
    backlog = []

    def compute_term(index):
        started.append(index)
        if index == 0:
            time.sleep(0.1)
            backlog.extend(started)
        return np.full(1, index)

    mock_host(create_mock_library(3))
    total = np.zeros(1)
    add_in_order(total, compute_term, range(100))
    assert total == sum(range(100))
    assert len(backlog) <= 3 * 3


def test_add_in_order_raises_error_of_blocking_task(mock_host):
    def compute_term(index):
        if index == 0:
            time.sleep(0.05)
            raise KeyError(index)
        return np.ones(1)

    mock_host(create_mock_library(3))
    with pytest.raises(KeyError):
        add_in_order(np.zeros(1), compute_term, range(100))
