"""The benchmark's data: bundled with scikit-learn, generated, or read from a directory of real sets."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import StandardScaler, minmax_scale

from sklearn_perceptron_svm.comparison import Split

BUNDLED = ("iris", "wine", "breast_cancer", "digits")
GENERATED = {  # rows, features, classes
    "generated-narrow": (12_500, 20, 2),
    "generated-wide": (10_000, 300, 2),
    "generated-classes": (6_250, 50, 5),
    "generated-large": (1_250_000, 20, 2),
    "generated-tall": (375_000, 30, 2),
    "generated-short": (375, 3000, 2),
}
CLOUDS = {
    f"clouds-{k}x{rows_per_class}": (k, rows_per_class)
    for k, rows_per_class in [(60, 20), (200, 6), (400, 4), (600, 3)]
}  # classes, rows
WEAK_SIGNAL = {f"weak-{n_features}": n_features for n_features in (1, 2, 3, 5, 8, 15)}
PREPARATIONS = {"none": "unscaled", "pca": "unscaled, after PCA", "tiny": "beside a tiny column"}


@dataclass(frozen=True)
class Dataset:
    """A shuffled set, of which four fifths train, up to `rows`, and up to 4,000 others test."""

    name: str
    rows: int | None = None
    scaling: str = "standard"  # tf-idf for text; or "guide": all rows, in [−1, 1]; or one of PREPARATIONS
    two_classes: bool = False  # even labels against odd
    data_directory: Path | None = None

    def __str__(self):
        labels = "even/odd" if self.two_classes else None
        return ", ".join(filter(None, [self.name, labels, PREPARATIONS.get(self.scaling)]))

    @property
    def is_available(self):
        return self.name in (*BUNDLED, *GENERATED, *CLOUDS, *WEAK_SIGNAL) or bool(
            self.data_directory and self._file.exists()
        )

    @property
    def _file(self):
        return self.data_directory / f"{self.name}.npz"

    def _read_arrays(self):
        if self.name in BUNDLED:
            return getattr(datasets, f"load_{self.name}")(return_X_y=True)
        if self.name in GENERATED:
            n, d, k = GENERATED[self.name]
            return datasets.make_classification(n, d, n_informative=min(d // 2, 30), n_classes=k, random_state=0)
        if self.name in WEAK_SIGNAL:
            rng = np.random.default_rng(0)
            X = rng.normal(size=(6250, WEAK_SIGNAL[self.name]))
            risk = X[:, 0] / 2 + rng.logistic(size=len(X))
            return X, (risk > np.quantile(risk, 0.9)).astype(int)
        with np.load(self._file) as file:
            if "X" in file:
                return file["X"].astype(float), file["y"]
            parts = file["data"].astype(float), file["indices"], file["indptr"]
            return sp.csr_matrix(parts, shape=file["shape"]), file["y"]


def generate_clouds(n_classes, rows_per_class, rows):
    """Unit-variance clouds, with exactly `rows_per_class` training rows a class, and 200 test rows."""
    rng = np.random.default_rng(0)
    y = np.arange(n_classes * rows_per_class + 200) % n_classes
    X = rng.normal(size=(n_classes, 32))[y] + rng.normal(size=(len(y), 32))
    return Split(X[:-200][:rows], y[:-200][:rows], X[-200:], y[-200:])


@lru_cache(maxsize=2)
def load_split(data):
    """Return the training and test rows of a `Dataset`, scaled as it specifies."""
    if data.name in CLOUDS:
        return generate_clouds(*CLOUDS[data.name], data.rows)
    X, y = data._read_arrays()
    y = y % 2 if data.two_classes else y
    if data.scaling == "guide":
        X = minmax_scale(X, (-1, 1))
        return Split(X, y, X, y)
    order = np.random.default_rng(0).permutation(len(y))
    n_train = min(len(y) * 4 // 5, data.rows or len(y))
    train, test = order[:n_train], order[n_train:][:4000]
    X_train, X_test = X[train], X[test]
    is_text = sp.issparse(X) and X.shape[1] > 1000
    if data.scaling != "none" and (is_text or not sp.issparse(X)):
        scaler = (TfidfTransformer() if is_text else PCA() if data.scaling == "pca" else StandardScaler()).fit(X_train)
        X_train, X_test = scaler.transform(X_train), scaler.transform(X_test)
    if data.scaling == "tiny":
        rng = np.random.default_rng(1)
        X_train, X_test = (np.c_[rows, 1e-9 * rng.normal(size=len(rows))] for rows in (X_train, X_test))
    if sp.issparse(X):
        X_train.sort_indices()
        X_test.sort_indices()
    return Split(X_train, y[train], X_test, y[test])
