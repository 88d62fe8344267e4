"""Kernel values: the only part of the SVM code that reads X.

From the solver down to the data:

- `KernelMatrix` is the block-diagonal matrix of a batch of dual problems, with an optional cache of columns.
- `KernelOperator` computes or looks up the kernel values among the training rows. Its three operations are `matvec`,
  `fill_block` and `fill_triangle`.
- For a built-in kernel, the `tiles` module applies a `KernelFunction` to the inner products or negated distances
  between the rows of a `HybridMatrix`, which holds X as dense and sparse columns.
"""
