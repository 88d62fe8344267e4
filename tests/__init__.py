"""The test suite. Its packages mirror those of `sklearn_perceptron_svm`."""
