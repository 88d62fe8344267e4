"""The kernel SVMs between their public estimators and the QP solver: training data, dual problems and fitted models."""
