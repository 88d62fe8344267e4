"""The disk cache of compiled functions, which replaces numba's own.

numba's cache has two faults. It watches only the file that defines a function, so an edit to a callee in another file
leaves stale code. And it keeps an index file, which processes that compile at the same time can corrupt.

Here each signature of a function has one file and there is no index. The file starts with a checksum of its content and
of every source file that the function's module imports. A stale, truncated or half-written file fails that checksum
and is replaced, so no lock is needed.
"""

import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from os.path import dirname, isfile, join, normpath
from pathlib import Path
from typing import Any

import numba
import numpy as np
import scipy
from numba.core.caching import FunctionCache, NullCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

_CHECKSUM_BYTES = 32
# A relative import statement. Its groups are the leading dots, the module, and the imported names.
_RELATIVE_IMPORT = re.compile(r"from (\.+)([\w.]*) import (\([^)]*|.*)")


@cache
def _scan_source(file: str) -> tuple[bytes, set[str]]:
    """Return the hash of a module's source, and the files of its relative imports.

    It uses a regular expression, since parsing every module with `ast` would slow the import of the package.
    """
    source = Path(file).read_bytes()
    imported_files = set()
    for dots, module, names in _RELATIVE_IMPORT.findall(source.decode()):
        parents = [".."] * (len(dots) - 1)
        module_path = normpath(join(dirname(file), *parents, *module.split(".")))
        package_file = join(module_path, "__init__.py")
        if isfile(f"{module_path}.py"):
            imported_files.add(f"{module_path}.py")
        elif isfile(package_file):
            # A name that is imported from a package is a module, a subpackage, or an attribute of the package.
            for name in re.findall(r"(\w+)(?: as \w+)?", names):
                candidates = [join(module_path, f"{name}.py"), join(module_path, name, "__init__.py"), package_file]
                imported_files.add(next(filter(isfile, candidates)))
    return sha256(source).digest(), imported_files


def _list_dependencies(file: str) -> list[str]:
    """Return a module's file, and the files of all modules that it reaches through relative imports."""
    files = [file]
    for visited_file in files:  # a breadth-first search: the list grows during the loop
        _, imported_files = _scan_source(visited_file)
        files += sorted(imported_files.difference(files))
    return files


@cache
def _compute_fingerprint(file: str) -> bytes:
    """Return bytes that change whenever the code that is compiled from this file could change."""
    versions = f"{numba.__version__} {np.__version__} {scipy.__version__}".encode()
    source_hashes = [_scan_source(dependency)[0] for dependency in _list_dependencies(file)]
    return b"".join([versions, *source_hashes])


class ChecksumCache(NullCache):
    """The cache of one function. numba calls `load_overload` before it compiles, and `save_overload` afterwards."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # It is computed at import. By the first call, an upgrade may have replaced the files of the running code.
        self._fingerprint = _compute_fingerprint(function.__code__.co_filename)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the compiled code for the signature `sig`, or None. Any error counts as a cache miss."""
        # Loading needs only numba's runtime. Its own cache initialises the whole compiler, which takes twice as long.
        rtsys.initialize(target_context)
        with suppress(Exception):
            serializer, key, path = self._locate_entry(sig, target_context.codegen())
            stored = path.read_bytes()
            content = stored[_CHECKSUM_BYTES:]
            if stored[:_CHECKSUM_BYTES] == self._compute_checksum(content):
                stored_key, code = pickle.loads(content)
                if stored_key == key:
                    return serializer.rebuild(target_context, code)
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        """Store numba's compile result `cres`, unless no directory is writable or the disk is full."""
        with suppress(OSError, RuntimeError):
            serializer, key, path = self._locate_entry(sig, cres.codegen)
            if serializer.check_cachable(cres):
                content = dumps((key, serializer.reduce(cres)))
                path.write_bytes(self._compute_checksum(content) + content)

    def _compute_checksum(self, content: bytes) -> bytes:
        return sha256(self._fingerprint + content).digest()

    def _locate_entry(self, signature: Any, codegen: Any) -> tuple[Any, Any, Path]:
        """Return numba's serializer, its key for this signature and processor, and the path of the cache file."""
        numba_cache: Any = FunctionCache(self._function)  # It finds a writable directory, or raises RuntimeError.
        key = numba_cache._index_key(signature, codegen)
        key_hash = sha256(repr(key).encode()).hexdigest()[:16]
        file_name = f"{numba_cache._impl.filename_base}.{key_hash}.nbc"
        return numba_cache._impl, key, Path(numba_cache.cache_path, file_name)
