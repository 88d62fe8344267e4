"""Tests of the SVM estimators and of `sklearn_perceptron_svm._svm`."""
