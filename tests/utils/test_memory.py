"""The available memory under the limits of the host, the process and mock cgroups."""

import sys
import tracemalloc
from types import SimpleNamespace

import psutil
import pytest
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel

from sklearn_perceptron_svm import KernelSVC, KernelSVCCV
from sklearn_perceptron_svm._utils import memory
from sklearn_perceptron_svm._utils.memory import get_available_memory, limit_cache_size
from tests.helpers.datasets import generate_blobs

MEGABYTE = 2**20
HOST_BYTES = 2**40


@pytest.fixture(autouse=True)
def write_cgroups(tmp_path, monkeypatch):
    """Replace the host's memory and cgroups, and return a function that writes mock cgroup files."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_BYTES))
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)

    def write_files(contents):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


def test_available_memory_is_host_memory_without_cgroups(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1234))
    assert get_available_memory() == 1234


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param(
            {
                "membership": "0::/",
                "memory.max": 1000,
                "memory.current": 700,
                "memory.stat": "anon 400\nactive_file 100\ninactive_file 200",
            },
            600,
            id="v2 with page cache",
        ),
        pytest.param(
            {
                "membership": "0::/pod/task/step",
                "pod/task/step/memory.max": "max",
                "pod/task/memory.max": 900,
                "pod/task/memory.current": 100,
                "pod/memory.max": 1000,
                "pod/memory.current": 700,
            },
            300,
            id="v2 with a tighter ancestor",
        ),
        pytest.param(
            {
                "membership": "5:cpu,cpuacct:/other\n4:memory:/job\n0::/",
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 1000,
                "memory/job/memory.usage_in_bytes": 700,
                "memory/job/memory.stat": "inactive_file 50\ntotal_inactive_file 200",
            },
            500,
            id="v1",
        ),
        pytest.param(
            {"membership": "4:memory:/docker/abc", "memory/memory.limit_in_bytes": 1000},
            1000,
            id="v1 mounted at the root",
        ),
        pytest.param({"membership": "0::/", "memory.max": 1000, "memory.current": 1001}, 0, id="over the limit"),
    ],
)
def test_available_memory_respects_cgroup_limits(write_cgroups, files, expected):
    write_cgroups(files)
    assert get_available_memory() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
@pytest.mark.parametrize(("resource_name", "usage_name"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_available_memory_respects_process_limits(resource_name, usage_name):
    process = psutil.Process()
    resource = getattr(psutil, resource_name)
    original_limits = process.rlimit(resource)
    soft_limit = getattr(process.memory_info(), usage_name) + 500 * MEGABYTE
    process.rlimit(resource, (soft_limit, original_limits[1]))
    try:
        available = get_available_memory()
    finally:
        process.rlimit(resource, original_limits)
    assert available == pytest.approx(500 * MEGABYTE, rel=0.05)


def test_limit_cache_size_divides_half_of_available_memory_among_workers(write_cgroups):
    write_cgroups({"membership": "0::/", "memory.max": 1000 * MEGABYTE})
    assert limit_cache_size(400) == 400
    assert limit_cache_size(16_000) == 500
    assert limit_cache_size(16_000, n_workers=4) == 125


def test_search_stores_no_matrix_larger_than_available_memory(write_cgroups):
    X, y = generate_blobs(4000, gap=10)
    search = KernelSVCCV(Cs=1, gammas=1, cv=2, cache_size=1, refit=False)
    expected = search.fit(X, y).best_score_
    write_cgroups({"membership": "0::/", "memory.max": 30 * MEGABYTE})
    tracemalloc.start()
    search.set_params(cache_size=16_000).fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert search.best_score_ == pytest.approx(expected, abs=0.004)
    assert peak_bytes < 4 * len(X) ** 2


@pytest.mark.parametrize(
    "model", [KernelSVC(probability=True), KernelSVC(kernel=rbf_kernel)], ids=["named", "callable"]
)
def test_fit_stores_no_matrix_larger_than_available_memory(model, write_cgroups):
    X, y = generate_blobs(4000, gap=10)
    clone(model).set_params(cache_size=1).fit(X, y)  # Compilation must not count towards the peak.
    write_cgroups({"membership": "0::/", "memory.max": 30 * MEGABYTE})
    tracemalloc.start()
    model = clone(model).set_params(cache_size=16_000).fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.score(X, y) == 1
    assert peak_bytes < 4 * len(X) ** 2


def test_fit_without_presolve_raises_above_cgroup_limit(write_cgroups):
    write_cgroups({"membership": "0::/", "memory.max": 100 * MEGABYTE})
    with pytest.raises(ValueError, match=r"presolve=False.* only 0\.1 GB"):
        KernelSVC(presolve=False).fit(*generate_blobs(4000))
