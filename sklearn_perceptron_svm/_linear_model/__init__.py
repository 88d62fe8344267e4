"""The linear classifiers: their shared estimator base and data layout, and the solver of each."""
