"""Files that are compressed, and known for that by their suffix."""

import contextlib
import lzma
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stagewise.errors import StagewiseError

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}


def content_suffix(file: Path) -> str:
    """Return the suffix of what the file holds: .jsonl for chats.jsonl.gz."""
    return (file.with_suffix("") if file.suffix.lower() in _CODECS else file).suffix.lower()


@contextlib.contextmanager
def unpacked(file: Path) -> Iterator[Path]:
    """Give the file itself, or a temporary one with its content if it is compressed."""
    if not (codec := _CODECS.get(file.suffix.lower())):
        yield file
        return
    import pyarrow

    with tempfile.NamedTemporaryFile() as plain:
        try:
            with lzma.open(file) if codec == "xz" else pyarrow.input_stream(file, codec) as packed:
                shutil.copyfileobj(packed, plain)
            plain.flush()
        except (OSError, EOFError, lzma.LZMAError, pyarrow.ArrowException) as error:
            raise StagewiseError(
                f"{file} cannot be unpacked into {tempfile.gettempdir()} ({error}). Check that it is a whole {codec} "
                "file, and that TMPDIR has room for it."
            ) from None
        yield Path(plain.name)
