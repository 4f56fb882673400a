"""SHA-256 digests of the files that a run reads. Those of large files are cached, so that each is read only once."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.storage.cache import cached, digest_of_files

_WORTH_CACHING_BYTES = 1 << 24


def sha256_of(files: Sequence[Path]) -> str:
    """Return what `sha256sum` gives for one file, and for several the digest of their digests."""
    try:
        real = files[0].resolve()
        if len(files) == 1 and real.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", real.name):
            return real.name  # the hub's cache names large files by their digests
        stamps = [
            (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns) for status in map(Path.stat, files)
        ]
        if sum(stamp[2] for stamp in stamps) < _WORTH_CACHING_BYTES:
            return _read(files)
        return cached(
            ("sha256", real, stamps),
            lambda folder: (folder / "digest").write_text(_read(files)),
            lambda folder: (folder / "digest").read_text(),
        )
    except OSError as error:
        raise StagewiseError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _read(files: Sequence[Path]) -> str:
    if len(files) > 1:
        return digest_of_files(files)
    with files[0].open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
