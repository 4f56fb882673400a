"""Finding users' files, reading them as text, and keeping what was read on disk rather than in memory."""

import codecs
import contextlib
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TextIO

import numpy as np
from numpy.typing import DTypeLike

from stagewise.data.samples import Array
from stagewise.errors import StagewiseError

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "icon\r")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SAMPLE_BYTES = 1 << 20


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def files_under(folder: Path) -> list[Path]:
    """In a fixed order, without what systems and editors leave about. Links are followed, each folder once."""
    found: list[Path] = []
    seen: set[str] = set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse_unreadable):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        found += [Path(parent, name) for name in sorted(names) if not is_clutter(name)]
    for file in found:
        if not file.is_file():
            raise StagewiseError(f"{file} is a broken link or no ordinary file. Mend it or move it away.")
    return found


def _refuse_unreadable(error: OSError) -> None:
    raise StagewiseError(f"{error.filename} cannot be read: {error.strerror}.") from None


def stamp(files: Iterable[Path]) -> tuple[object, ...]:
    """A cache key that changes with the files: the training and validation splits share one reading."""
    return tuple((status.st_ino, status.st_size, status.st_ctime_ns) for status in map(Path.stat, files))


@contextlib.contextmanager
def open_text(file: Path, encoding: str | None, advice: str) -> Iterator[TextIO]:
    """Every kind of line end reads as a newline. `advice` is for a file that is no text at all."""
    try:
        encoding = str(encoding or _detect_encoding(file))
        if codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"
        stream = file.open(encoding=encoding)
    except LookupError:
        raise StagewiseError(f"data.encoding={encoding} is unknown. Give one such as utf-8 or cp1252.") from None
    except OSError as error:
        raise StagewiseError(f"{file} cannot be read: {error.strerror}.") from None
    with file.open(encoding=encoding, errors="replace") as lenient, stream:
        try:
            if "\0" in lenient.read(4096):
                raise StagewiseError(
                    f"{file} is not text. {advice} For UTF-16 with no byte-order mark, add data.encoding=utf-16-le."
                )
            yield stream
        except UnicodeDecodeError:
            lenient.seek(0)
            line = next((number for number, text in enumerate(lenient, 1) if "\ufffd" in text), 1)
            raise StagewiseError(
                f"{file}, line {line}: this is not {encoding.removesuffix('-sig')} text. "
                "Save the file as UTF-8, or name its encoding, as data.encoding=cp1252."
            ) from None
        except UnicodeError as error:
            raise StagewiseError(f"{file} is not {encoding} text: {error}. Change data.encoding.") from None


def _detect_encoding(file: Path) -> str:
    from charset_normalizer import from_bytes

    with file.open("rb") as stream:
        sample = stream.read(_SAMPLE_BYTES)
    if len(sample) == _SAMPLE_BYTES and b"\0" not in sample:
        sample = sample.rstrip(bytes(range(128, 256)))  # half a character would rule UTF-8 out
    # Data is not prose, so how odd it looks must not count: the first encoding that fits is taken.
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    fitting = {name for match in matches for name in match.could_be_from_charset}
    return next((name for name in _ENCODINGS if name in fitting), "utf_8")


def spool(write: Callable[[IO[bytes]], object]) -> Any:
    """What `write` puts in a nameless temporary file, as a mapped, read-only buffer."""
    try:
        with tempfile.TemporaryFile() as stream:
            write(stream)
            stream.flush()
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if stream.tell() else b""
    except OSError as error:
        if error.strerror is None:
            raise
        raise StagewiseError(
            f"the data cannot be unpacked into {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with room for it."
        ) from None


def spool_array(pieces: Iterable[Array], dtype: DTypeLike) -> Array:
    """The pieces, end to end, as one flat mapped array."""
    return np.frombuffer(spool(lambda out: out.writelines(part.astype(dtype).tobytes() for part in pieces)), dtype)
