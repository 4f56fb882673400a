"""Finds, reads and copies tensors in safetensors files as bytes, so that a process without torch can do it."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from stagewise.errors import StagewiseError

CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class StoredTensor:
    file: str
    dtype: str
    shape: list[int]
    start: int
    size: int
    stamp: str = ""  # changes with the file; only for files that a run may refer to, unlike a checkpoint's


def index_tensors(files: Iterable[Path], lasting: bool = False) -> dict[str, StoredTensor]:
    index = {}
    for file in files:
        try:
            with safe_open(file, "numpy"), file.open("rb") as stream:  # the library checks the header
                length = int.from_bytes(stream.read(8), "little")
                header = json.loads(stream.read(length))
        except (SafetensorError, OSError, ValueError) as error:
            raise StagewiseError(
                f"{file} is not a whole safetensors file ({error}). "
                "Copy it again, or write it with safetensors.torch.save_file(model.state_dict(), PATH)."
            ) from None
        header.pop("__metadata__", None)
        status = file.stat()
        identity = repr((str(file.resolve()), status.st_ino, status.st_size, status.st_ctime_ns))
        stamp = hashlib.sha256(identity.encode()).hexdigest()[:24] * lasting
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            index[name] = StoredTensor(
                str(file.absolute()), entry["dtype"], entry["shape"], 8 + length + begin, end - begin, stamp
            )
    return index


def read_bytes(stored: StoredTensor, offset: int) -> bytes:
    with open(stored.file, "rb", buffering=0) as stream:
        return os.pread(stream.fileno(), max(0, min(CHUNK_BYTES, stored.size - offset)), stored.start + offset)


def same_bytes(one: StoredTensor, other: StoredTensor) -> bool:
    offsets = range(0, one.size, CHUNK_BYTES)
    return one.size == other.size and all(read_bytes(one, offset) == read_bytes(other, offset) for offset in offsets)


class TensorBytes(NamedTuple):
    """A tensor that is to be written, a piece at a time."""

    dtype: str
    shape: list[int]
    size: int
    chunks: Iterator[bytes]

    @classmethod
    def of(cls, stored: StoredTensor) -> "TensorBytes":
        chunks = (read_bytes(stored, offset) for offset in range(0, stored.size, CHUNK_BYTES))
        return cls(stored.dtype, stored.shape, stored.size, chunks)


def write_tensors(file: Path, tensors: Mapping[str, TensorBytes]) -> None:
    """Write a safetensors file in pieces. The library would need all tensors in memory, and torch for bf16."""
    # Wide types first, so that each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].size // max(1, math.prod(item[1].shape)))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end := end + tensor.size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            stream.writelines(tensor.chunks)


def bytes_an_entry(tensors: Iterable[StoredTensor]) -> int:
    """Return the size of an element: 2 if most of the bytes are of 16-bit floats, and otherwise 4."""
    sizes = [(tensor.size, tensor.dtype in ("BF16", "F16")) for tensor in tensors]
    return 2 if 2 * sum(size for size, is_half in sizes if is_half) > sum(size for size, _ in sizes) else 4
