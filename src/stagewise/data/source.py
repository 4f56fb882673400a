"""Where the samples of a shipped format come from, and the checksums that recognise them."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

_PIECE_BYTES = 1 << 23


@dataclass(frozen=True)
class Source:
    """A dataset's file or folder, and which part of it the dataset holds.

    `digests` reads all of the content. It gives one or more checksums, and data that shares any of them is the same.
    """

    path: str
    part: str  # "all", "held out", "not held out", or the file's own name for the part
    digests: Callable[[], list[str]]
    trained_on: bool = False  # the model was trained on samples of it
    has_validation: bool = True  # false if nothing is held out, and no other file or part is for validation
    sha256: str | None = None  # of all the files that it was read from


def checksum(parts: Iterable[Any]) -> str:
    """Return the CRC of arrays and bytes, which are read a piece at a time."""
    crc = 0
    for part in parts:
        array = np.frombuffer(part, np.uint8) if isinstance(part, bytes) else part
        step = max(1, _PIECE_BYTES // max(1, array[:1].nbytes))
        for start in range(0, len(array), step):
            crc = zlib.crc32(np.ascontiguousarray(array[start : start + step]).view(np.uint8).data, crc)
    return f"{crc:08x}"
