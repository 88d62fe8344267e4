"""The solvers of `SigmoidNeuron` (logistic regression): `solver` for `fit`, and `ftrl` for `partial_fit`."""
