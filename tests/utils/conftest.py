"""Fixtures for the tests of the thread pool."""

from types import SimpleNamespace

import pytest

from sklearn_perceptron_svm._utils import blas_threads


@pytest.fixture
def mock_host(monkeypatch):
    """Return a function that replaces the process's thread-pool libraries and its number of cores."""

    def install_libraries(*libraries, n_cores=8):
        monkeypatch.setattr(blas_threads, "ThreadpoolController", lambda: SimpleNamespace(lib_controllers=libraries))
        monkeypatch.setattr(blas_threads, "cpu_count", lambda: n_cores)
        blas_threads._inspect_host.cache_clear()

    monkeypatch.delenv("VECLIB_MAXIMUM_THREADS", raising=False)
    yield install_libraries
    blas_threads._inspect_host.cache_clear()
