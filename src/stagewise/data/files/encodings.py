"""Opens a text file in whichever encoding it was saved."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import chardet

from stagewise.data.files.compression import unpacked
from stagewise.errors import StagewiseError

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]
_SAMPLE_BYTES = 1 << 20
_FOREIGN_WORD = re.compile(rb"[\xc0-\xff]{4,}")  # no Western word has so many accents in a row


@contextlib.contextmanager
def open_text(file: Path, encoding: str | None, advice: str) -> Iterator[TextIO]:
    """Open the file with every kind of line end read as a newline. `advice` is the fix for a file that is not text."""
    with unpacked(file) as plain, _open_plain(plain, file, encoding, advice) as stream:
        yield stream


@contextlib.contextmanager
def _open_plain(plain: Path, file: Path, encoding: str | None, advice: str) -> Iterator[TextIO]:
    try:
        with plain.open("rb") as raw:
            pieces = iter(lambda: raw.read(_SAMPLE_BYTES) + raw.readline(_SAMPLE_BYTES), b"")
            sample = next(pieces, b"")
            encoding = str(encoding or _encoding_of(sample, pieces))
        start = sample[:4096].decode(encoding, "replace")
        if "\0" in start:
            raise StagewiseError(
                f"{file} is not text. {advice} For UTF-16 with no byte-order mark, add data.encoding=utf-16-le."
            )
        stream = plain.open(encoding=encoding)
    except LookupError:
        raise StagewiseError(f"data.encoding={encoding} is unknown. Give one such as utf-8 or cp1252.") from None
    except OSError as error:
        raise StagewiseError(f"{file} cannot be read: {error.strerror}.") from None
    try:
        with stream:
            stream.read(start.startswith("\ufeff"))  # a named encoding leaves the byte-order mark in the text
            yield stream
    except UnicodeError:
        line = 1
        with plain.open(encoding=encoding, errors="replace") as lenient, contextlib.suppress(UnicodeError):
            line = next((number for number, text in enumerate(lenient, 1) if "\ufffd" in text), 1)
        raise StagewiseError(
            f"{file}, line {line}: this is not {encoding.removesuffix('-sig')} text. Type that line again, save the "
            "file as UTF-8, or name its encoding, as data.encoding=cp1252 for Western text."
        ) from None


def _encoding_of(sample: bytes, rest: Iterator[bytes]) -> str:
    """Return the likely encoding. Where there is none, return UTF-8, so that the first bad line is refused."""
    found = chardet.detect(sample, max_bytes=2 * _SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False)
    if found["encoding"] != "cp1252":
        return found["encoding"] or "utf-8"
    # Any bytes pass for cp1252, so one stray byte would garble a whole UTF-8 file. Real cp1252 seldom looks like UTF-8.
    stray_bytes = utf8_letters = foreign_letters = 0
    for piece in itertools.chain([sample], rest):
        readable = piece.decode("utf-8", "ignore")
        stray_bytes += len(piece) - (size := len(readable.encode()))
        utf8_letters += size - len(readable)
        foreign_letters += sum(map(len, _FOREIGN_WORD.findall(piece)))
    return "utf-8" if 10 * utf8_letters >= stray_bytes or 2 * foreign_letters > stray_bytes else "cp1252"
