"""Tests of `sklearn_perceptron_svm._qp`."""
