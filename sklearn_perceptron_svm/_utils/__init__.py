"""Plumbing that the estimators and the solvers share. It knows nothing of kernels or of any solver."""
