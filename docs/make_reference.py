"""Build the API reference in docs/api:  python docs/make_reference.py"""

from pathlib import Path

import sklearn_perceptron_svm as package

if __name__ == "__main__":
    import pdoc  # The tests import this file, and run without it.

    pdoc.render.configure(docformat="numpy")
    modules = [f"{package.__name__}.{name}" for name in ("comparison", "export", "plotting")]
    pdoc.pdoc(package.__name__, *modules, output_directory=Path(__file__).parent / "api")
