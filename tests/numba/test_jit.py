"""The `jit` decorator and its on-disk cache of compiled code."""

import ast
import os
import shutil
from importlib.util import find_spec, resolve_name

import pytest

from sklearn_perceptron_svm._numba import cache, jit
from tests.helpers.paths import PACKAGE_DIRECTORY
from tests.helpers.processes import posix_only, start_python, wait_for_output

FIT_SCRIPT = "print(Perceptron().fit(X, X[:, 0] > 9 * X[:, 1]).score(X, X[:, 0] > 9 * X[:, 1]) > 0.9)\n"


SAMPLE_SOURCES = {
    "__init__": "",
    "unrelated": "",
    "constants": "FACTOR = 2",
    "inner/__init__": "from .helpers import scale",
    "inner/helpers": """
from numba.extending import register_jitable
from .. import (
    constants as numbers,
)
@register_jitable
def scale(x):
    return numbers.FACTOR * x
""",
    "loops": """
from .jit import jit
from .inner import scale
@jit
def loop(x):
    return scale(x)
""",
}


class SamplePackage:
    """A small package with copies of `jit` and `cache`, which imports and compiles faster than the real package."""

    def __init__(self, directory):
        self.directory = directory
        (directory / "sample/inner").mkdir(parents=True)
        shutil.copy(jit.__file__, directory / "sample/jit.py")
        shutil.copy(cache.__file__, directory / "sample/cache.py")
        for name, source in SAMPLE_SOURCES.items():
            (directory / f"sample/{name}.py").write_text(source)

    def start(self, arguments="1", setup=""):
        """Start a process that runs `setup`, prints `loop` of each argument, then "compiled" or "loaded"."""
        script = f"{setup}\nprint(*map(loop, [{arguments}]), 'compiled' if loop.stats.cache_misses else 'loaded')"
        environment = {"NUMBA_CACHE_DIR": str(self.directory / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
        return start_python(script, "from sample.loops import loop\n", cwd=self.directory, env=os.environ | environment)

    def run(self, arguments="1", setup=""):
        stdout, stderr = wait_for_output(self.start(arguments, setup))
        assert not stderr
        return stdout.strip()


@pytest.fixture
def sample_package(tmp_path):
    return SamplePackage(tmp_path)


def test_fit_works_without_writable_cache_directory(tmp_path):
    # A regular file at each cache directory's path blocks writes, even for root.
    package = tmp_path / PACKAGE_DIRECTORY.name
    shutil.copytree(PACKAGE_DIRECTORY, package, ignore=shutil.ignore_patterns("__pycache__"))
    for blocked_path in [
        tmp_path / "home",
        *(source.parent / "__pycache__" for source in package.rglob("__init__.py")),
    ]:
        blocked_path.touch()
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    script = FIT_SCRIPT + "import inspect; print(inspect.getfile(Perceptron))"
    assert wait_for_output(start_python(script, cwd=tmp_path, env=os.environ | environment)) == (
        f"True\n{package / 'perceptron.py'}\n",
        "",
    )


def test_first_call_raises_when_jit_is_disabled():
    stdout, stderr = wait_for_output(
        start_python("print('imported')\n" + FIT_SCRIPT, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    )
    assert stdout == "imported\n"
    assert stderr.endswith("unset NUMBA_DISABLE_JIT.\n")


def test_cache_is_invalidated_only_by_imported_modules(sample_package):
    assert sample_package.run() == "2 compiled"
    (sample_package.directory / "sample/unrelated.py").write_text("OTHER = 1")
    assert sample_package.run() == "2 loaded"
    (sample_package.directory / "sample/constants.py").write_text("FACTOR = 3")
    assert sample_package.run() == "3 compiled"
    assert len(list(sample_package.directory.rglob("*.nbc"))) == 1


def test_source_change_after_import_leaves_no_stale_cache_entry(sample_package):
    edit_source = "import pathlib; pathlib.Path('sample/constants.py').write_text('FACTOR = 3')"
    assert sample_package.run(setup=edit_source) == "2 compiled"
    assert sample_package.run() == "3 compiled"


def test_cache_import_scan_matches_python_imports():
    def resolve_file(module, name):
        spec = find_spec(module)
        return ((spec.submodule_search_locations and find_spec(f"{module}.{name}")) or spec).origin

    for file in PACKAGE_DIRECTORY.rglob("*.py"):
        package = ".".join(file.relative_to(PACKAGE_DIRECTORY.parent).parts[:-1])
        expected = set()
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith(PACKAGE_DIRECTORY.name) for alias in node.names), (
                    f"{file} must use relative imports."
                )
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                if module.startswith(PACKAGE_DIRECTORY.name):
                    expected |= {resolve_file(module, alias.name) for alias in node.names}
        assert cache._scan_source(str(file))[1] == expected


def test_corrupt_cache_files_are_replaced(sample_package):
    assert sample_package.run("1, 1.5, 1j") == "2 3.0 2j compiled"
    empty_path, truncated_path, zeroed_path = sample_package.directory.rglob("*.nbc")
    os.truncate(empty_path, 0)
    os.truncate(truncated_path, truncated_path.stat().st_size // 2)
    with zeroed_path.open("r+b") as file:  # Corrupt the machine code, which unpickling does not check.
        file.seek(600)
        file.write(bytes(1000))
    assert sample_package.run("1, 1.5, 1j") == "2 3.0 2j compiled"
    assert sample_package.run("1, 1.5, 1j") == "2 3.0 2j loaded"


@posix_only
def test_cache_write_failure_is_ignored(sample_package):
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))"
    assert sample_package.run(setup=limit_file_size) == "2 compiled"
    assert sample_package.run() == "2 compiled"


@posix_only
def test_cache_works_without_file_locks(sample_package):
    assert sample_package.run(setup="import fcntl; del fcntl.flock, fcntl.lockf, fcntl.fcntl") == "2 compiled"
    assert sample_package.run() == "2 loaded"


def test_concurrent_compilation_leaves_valid_cache(sample_package):
    processes = [sample_package.start(argument) for argument in ("1", "1.5", "1")]
    assert [wait_for_output(process)[0].split()[0] for process in processes] == ["2", "3.0", "2"]
    assert sample_package.run("1, 1.5") == "2 3.0 loaded"
