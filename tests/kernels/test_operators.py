"""The operations of the kernel operators."""

import numpy as np

from sklearn_perceptron_svm._kernels.block_ranges import BlockRanges, OutputBuffer
from sklearn_perceptron_svm._kernels.operators import PrecomputedKernel


def test_precomputed_fill_block_accepts_negative_column_start():
    K = np.array([[2.0, 1, 0], [1, 3, 1], [0, 1, 4]])
    blocks = BlockRanges(rows=np.arange(3), columns=np.array([2]), limits=np.array([[1, 3, 0, 1]]))  # K[1:3, 2]
    values = np.zeros(4)
    PrecomputedKernel(K).fill_block(blocks, OutputBuffer(values, column_starts=np.array([-1])))
    assert values.tolist() == [1, 4, 0, 0]
