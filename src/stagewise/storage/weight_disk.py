"""The disk that a host streams frozen weights from: where converted ones are kept, how to read it, and its speed."""

import contextlib
import mmap
import os
import shutil
import tempfile
import time
from pathlib import Path

from stagewise.errors import StagewiseError, WeightsLost
from stagewise.storage import cache

FORMAT = 1
BLOCK = 4096  # reads that bypass the page cache must begin and end at multiples of this
_UNUSED_SECONDS = 30 * 24 * 3600
_TRIAL_BYTES, _TRIAL_READS = 8 << 20, 8


def folder() -> Path:
    """Return the folder of converted weights. It lies beside the cache, whose limit on size would be too small."""
    path = cache.cache_folder().with_name(f"streamed-{FORMAT}")
    try:
        path.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError as error:
        raise no_room(path, error) from None
    return path


def no_room(path: Path, error: OSError) -> StagewiseError:
    return StagewiseError(
        f"The weights that are streamed cannot be written to {path}: {error.strerror}. Set STAGEWISE_CACHE to a folder "
        "on a disk with room."
    )


def space() -> tuple[int, int]:
    """Delete the weights that no run has used for a month. Return the free bytes, and those of the weights left."""
    kept = 0
    for file in sorted(folder().iterdir()):  # an index, which tells of the last use, comes after its weight
        with contextlib.suppress(OSError):  # another process may be deleting too
            index = file.with_suffix(".json")
            if time.time() - (index if index.exists() else file).stat().st_mtime > _UNUSED_SECONDS:
                file.unlink()
            else:
                kept += file.stat().st_size
    return shutil.disk_usage(folder()).free, kept


def identity_of(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def buffer_for(size: int) -> mmap.mmap:
    """Return memory that `WeightFile.read` can fill with this many bytes from any offset."""
    return mmap.mmap(-1, size + -size % BLOCK + BLOCK, mmap.MAP_PRIVATE)


class WeightFile:
    """An open file that must stay as it is. It is read past the page cache, which a cgroup counts as memory."""

    def __init__(self, path: str, is_temporary: bool = False) -> None:
        """A temporary file is deleted at once, and lives on until this object is gone."""
        self.path, self._identity = path, None if is_temporary else identity_of(path)
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        with contextlib.suppress(OSError, AttributeError):  # macOS and some file systems always go through the cache
            self._file = open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0)  # noqa: SIM115
        if is_temporary:
            os.unlink(path)

    def read(self, offset: int, size: int, buffer: mmap.mmap) -> memoryview:
        """Return the bytes, as a part of the buffer."""
        lead = offset % BLOCK
        blocks = memoryview(buffer)[: lead + size + -(lead + size) % BLOCK]
        try:
            is_whole = os.preadv(self._file.fileno(), [blocks], offset - lead) >= lead + size
            is_the_same = not self._identity or identity_of(self.path) == self._identity
            problem = None if is_whole and is_the_same else "changed"
        except OSError as error:
            problem = "vanished" if isinstance(error, FileNotFoundError) else f"become unreadable ({error.strerror})"
        if problem:
            raise WeightsLost(
                f"{self.path} has {problem}, and frozen weights are streamed from it. Put the model's files back as "
                "they were, and resume. Converted weights are made again."
            )
        return blocks[lead : lead + size]


def bytes_per_second() -> float:
    """Return how fast this disk reads. It is measured once, and then remembered."""
    return cache.cached(
        ("disk speed", os.uname().nodename, str(folder())),
        lambda entry: (entry / "speed").write_text(str(_measure())),
        lambda entry: float((entry / "speed").read_text()),
    )


def _measure() -> float:
    with tempfile.NamedTemporaryFile(dir=folder()) as trial:
        try:
            trial.writelines([os.urandom(_TRIAL_BYTES)] * _TRIAL_READS)
            trial.flush()
            os.fsync(trial)
        except OSError as error:
            raise no_room(folder(), error) from None
        file, buffer, began = WeightFile(trial.name), buffer_for(_TRIAL_BYTES), time.perf_counter()
        for number in range(_TRIAL_READS):
            file.read(number * _TRIAL_BYTES, _TRIAL_BYTES, buffer)
        return _TRIAL_BYTES * _TRIAL_READS / (time.perf_counter() - began)
