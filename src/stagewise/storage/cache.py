"""What a host keeps from run to run: parsed data, measurements, and weights that came over the network.

An entry is a folder that is named for a digest of all that its content depends on. The least recently used go first,
but never one that a run is using: where a run needs more than the limit, the part that fits stays.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from stagewise.errors import StagewiseError
from stagewise.version import VERSION

T = TypeVar("T")
FORMAT = 1
_DEFAULT_GB = 20
_DRAFT = "draft-"
_ABANDONED_SECONDS = 24 * 3600
_SPARE_BYTES = 1 << 30  # left free on the disk, since checkpoints matter more
_IN_USE_SECONDS = 60  # a run's workers come to the cache at about the same time
_LISTINGS = 50  # how often a process lists the folder while it fills the cache once


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stagewise")
    return Path(os.environ.get("STAGEWISE_CACHE") or usual).expanduser() / f"entries-{FORMAT}"


def _limit() -> float:
    given = os.environ.get("STAGEWISE_CACHE_GB") or _DEFAULT_GB
    try:
        return float(given) * 1e9
    except ValueError:
        raise StagewiseError(f"STAGEWISE_CACHE_GB={given} is no number. Give one, or 0 for no cache.") from None


def digest_of_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        try:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        except OSError as error:
            raise StagewiseError(f"{file} cannot be read: {error.strerror}.") from None
    return digest.hexdigest()


def cached(key: object, write: Callable[[Path], object], read: Callable[[Path], T]) -> T:
    """Return `read` of a folder that `write` filled, now or in an earlier run. Memory maps outlive the folder."""
    if (found := look_up(key, read)) is not None:
        return found
    with contextlib.suppress(OSError):
        if store(key, write) and (found := look_up(key, read)) is not None:
            return found
    return uncached(write, read)


def uncached(write: Callable[[Path], object], read: Callable[[Path], T]) -> T:
    try:
        with tempfile.TemporaryDirectory() as temporary:
            write(Path(temporary))
            return read(Path(temporary))
    except OSError as error:
        raise StagewiseError(
            f"the data cannot be unpacked into {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with room for it."
        ) from None


def look_up(key: object, read: Callable[[Path], T]) -> T | None:
    """Return `read` of the entry, or None if it is missing or damaged, for which `read` raises, as gzip does."""
    entry = _entry(key)
    try:
        os.utime(entry)
        if (entry / ".sizes").read_text() != _sizes(entry):
            raise ValueError
        return read(entry)
    except (OSError, ValueError, EOFError, zlib.error):
        shutil.rmtree(entry, ignore_errors=True)
        return None


def reserve(keys: Iterable[object]) -> None:
    """Mark the entries that this run is about to read, so that none of its workers evicts them first."""
    for key in keys:
        with contextlib.suppress(OSError):
            os.utime(_entry(key))


def store(key: object, write: Callable[[Path], object], size: int = 0) -> bool:
    """Store an entry, or return False if there is no room. `size` is what it will take, where that is known."""
    folder, limit = cache_folder(), _limit()
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    if size >= limit or shutil.disk_usage(folder).free < size + _SPARE_BYTES:
        return False
    ledger = _ledger(folder, limit, os.getpid())
    if not ledger.make_room(size):
        return False
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder) as draft:
        write(Path(draft))
        if not ledger.make_room(size := _size_of(Path(draft))):
            return False
        for file in Path(draft).iterdir():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        Path(draft, ".sizes").write_text(_sizes(Path(draft)))
        with contextlib.suppress(OSError):  # another process was quicker
            os.rename(draft, _entry(key))
    ledger.add(size)
    return True


def _entry(key: object) -> Path:
    return cache_folder() / hashlib.sha256(repr((VERSION, key)).encode()).hexdigest()[:32]


def _sizes(entry: Path) -> str:
    return repr(sorted((file.name, file.stat().st_size) for file in entry.iterdir() if file.name != ".sizes"))


def _size_of(entry: Path) -> int:
    return sum(file.stat().st_size for file in entry.iterdir())


class _Ledger:
    """One process's account of the cache's size. It lists the folder only now and then, to see what others added."""

    def __init__(self, folder: Path, limit: float) -> None:
        self._folder, self._limit = folder, limit
        os.utime(folder)
        self._in_use_since = folder.stat().st_mtime - _IN_USE_SECONDS  # by the disk's clock, as the entries' times are
        self._list()

    def _list(self) -> None:
        self._total = self._added = 0
        entries = []
        for entry in self._folder.iterdir():
            with contextlib.suppress(OSError):
                used_at = entry.stat().st_mtime
                if not entry.name.startswith(_DRAFT):
                    entries.append((used_at, size := _size_of(entry), entry))
                    self._total += size
                elif time.time() - used_at > _ABANDONED_SECONDS:
                    shutil.rmtree(entry, ignore_errors=True)
        self._idle = sorted((listed for listed in entries if listed[0] < self._in_use_since), reverse=True)

    def make_room(self, size: int) -> bool:
        """Evict idle entries, the oldest first, until `size` more bytes fit. Return whether they do."""
        while size <= self._limit < self._total + size and self._idle:
            _, freed, entry = self._idle.pop()
            with contextlib.suppress(OSError):  # another process has evicted it, and may have taken the room
                if entry.stat().st_mtime < self._in_use_since:
                    shutil.rmtree(entry, ignore_errors=True)
                    self._total -= freed
        return self._total + size <= self._limit

    def add(self, size: int) -> None:
        self._total += size
        self._added += size
        if self._added > self._limit / _LISTINGS:
            self._list()


@functools.cache
def _ledger(folder: Path, limit: float, pid: int) -> _Ledger:
    """Return this process's ledger. `pid` is part of the cache key, so that a forked process gets its own."""
    return _Ledger(folder, limit)
