"""Child Python processes, for tests that need a fresh interpreter, a signal or a fork."""

import os
import subprocess
import sys

import pytest

from tests.helpers.paths import PROJECT_ROOT

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")


PRELUDE = """
import numpy as np
from sklearn_perceptron_svm import *
rng = np.random.default_rng(0)
X, y = rng.normal(size=(3000, 30)), rng.integers(3, size=3000)
"""


def start_python(script, prelude=PRELUDE, cwd=PROJECT_ROOT, **options):
    """Start a Python process that runs `prelude` and then `script`. `options` are passed to `Popen`."""
    command = [sys.executable, "-c", prelude + script]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=cwd, **options)


def wait_for_output(process):
    """Wait for `process` to exit, or kill it after a timeout. Return its stdout and stderr."""
    with process:
        try:
            return process.communicate(timeout=120)
        finally:
            process.kill()
