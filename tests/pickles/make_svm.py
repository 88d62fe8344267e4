"""The script that wrote 0.1.0-svm.pkl under release 0.1.0: SVMs of every kind, with their outputs."""

import pickle
from importlib.metadata import version
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from sklearn.metrics.pairwise import rbf_kernel

from sklearn_perceptron_svm import KernelSVC, KernelSVCCV

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    X = rng.integers(200, size=(80, 3)).astype(np.uint8)
    y = np.arange(80) % 4
    wide = sp.random_array((80, 200_000), density=2e-5, rng=rng, format="csr")
    wide = sp.hstack([wide, X / 100], format="csr")
    cases = [
        (KernelSVC(), X, y),  # with tied votes
        (KernelSVC(probability=True, C=10), X, y),
        (KernelSVC(probability=True), X, X[:, 0] > 90),
        (KernelSVC(kernel="laplacian"), sp.csr_array(X), y),
        (KernelSVC(kernel="linear"), X + 1e4, y > 1),
        (KernelSVC(kernel="linear"), wide, y),  # with no stored weights
        (KernelSVC(kernel="precomputed"), rbf_kernel(X / 100, X[:24] / 100), y),
        (KernelSVC(kernel=np.inner, C=1e-3), X, y),  # whose products would overflow in uint8
        (KernelSVCCV(Cs=2, gammas=1, probability=True), X, y),
    ]
    stored = []
    for model, rows, labels in cases:
        model.fit(rows[:24], labels[:24])
        probabilities = model.predict_proba(rows) if model.probability else None
        stored.append((model, rows, model.decision_function(rows), model.predict(rows), probabilities))
    Path(__file__).with_name(f"{version('sklearn-perceptron-svm')}-svm.pkl").write_bytes(pickle.dumps(stored))
