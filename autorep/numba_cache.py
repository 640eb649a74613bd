"""Verification of Numba's disk cache. A corrupt entry is a miss, and is compiled again."""

import pickle
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock

_MARKER = b"autorep-crc32"
_CHECKSUM_LENGTH = 4
_TRAILER_LENGTH = len(_MARKER) + 2 * _CHECKSUM_LENGTH


class _VerifiedCacheFile(caching.IndexDataCacheFile):
    """Each entry ends with checksums of its content and its key, which unpickling ignores.

    Numba writes the index before the data. If the process is killed between the two writes, or
    another process writes concurrently, the index can point to the code of another key or source
    version.
    """

    def save(self, key: Hashable, data: Any) -> None:
        self._key = key
        with suppress(OSError):  # a full or read-only disk costs only a later compilation
            super().save(key, data)

    def load(self, key: Hashable) -> Any:
        self._key = key
        return super().load(key)

    def _load_index(self) -> dict:
        try:
            return super()._load_index()
        except Exception:  # unpickling corrupt bytes can raise any exception
            return {}

    def _save_data(self, name: str, data: Any) -> None:
        content = self._dump(data)
        with self._open_for_write(self._data_path(name)) as file:
            file.write(content + self._compute_trailer(content))

    def _load_data(self, name: str) -> Any:
        content = Path(self._data_path(name)).read_bytes()
        body = content[:-_TRAILER_LENGTH]
        trailer = content[-_TRAILER_LENGTH:]
        # An entry that PyTensor wrote outside autorep has no trailer.
        if trailer.startswith(_MARKER) and trailer != self._compute_trailer(body):
            return None
        try:
            return pickle.loads(content)
        except Exception:
            return None

    def _compute_trailer(self, content: bytes) -> bytes:
        entry_id = repr((self._source_stamp, self._key)).encode()
        checksums = [zlib.crc32(part).to_bytes(_CHECKSUM_LENGTH) for part in (content, entry_id)]
        return _MARKER + b"".join(checksums)


@contextmanager
def verify_cache_entries() -> Iterator[None]:
    """Give each Numba function that is defined inside the block a verified cache."""
    with global_compiler_lock:
        original_class = caching.IndexDataCacheFile
        caching.IndexDataCacheFile = _VerifiedCacheFile
        try:
            yield
        finally:
            caching.IndexDataCacheFile = original_class


def jit_with_cache(function: Callable) -> Any:
    """Apply `numba.njit` with a verified disk cache."""
    with verify_cache_entries():
        return numba.njit(function, cache=True)
