"""The directories that tests read from."""

from pathlib import Path

import sklearn_perceptron_svm

PROJECT_ROOT = Path(__file__).parents[2]
PICKLE_DIRECTORY = PROJECT_ROOT / "tests" / "pickles"
PACKAGE_DIRECTORY = Path(sklearn_perceptron_svm.__file__).parent
