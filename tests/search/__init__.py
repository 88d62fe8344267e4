"""Tests of `KernelSVCCV` and of `sklearn_perceptron_svm._search`."""
