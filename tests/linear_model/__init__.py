"""Tests of `Perceptron`, `SigmoidNeuron` and `sklearn_perceptron_svm._linear_model`."""
