"""Tests of `sklearn_perceptron_svm._utils`."""
