"""A worker's access to stored tensors: directly on the coordinator's host, and through the coordinator elsewhere."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from stagewise.errors import StagewiseError
from stagewise.messages.control import Control
from stagewise.messages.protocol import Progress, ReadTensor, WriteFile
from stagewise.storage import cache
from stagewise.storage.checkpoints import CheckpointFolder
from stagewise.storage.run_directory import CHECKPOINTS
from stagewise.storage.tensor_files import CHUNK_BYTES, StoredTensor, read_bytes

_SMALLEST_CACHED_BYTES = 1 << 10
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def read_stored(stored: StoredTensor) -> Tensor:
    return _assemble(stored, lambda offset: read_bytes(stored, offset))


def dtype_of(stored: StoredTensor) -> torch.dtype:
    if stored.dtype not in DTYPES:
        raise StagewiseError(f"{stored.file} holds a tensor of type {stored.dtype}. Save it as one of {list(DTYPES)}.")
    return DTYPES[stored.dtype]


def _assemble(stored: StoredTensor, chunk_at: Callable[[int], bytes]) -> Tensor:
    tensor = torch.empty(stored.shape, dtype=dtype_of(stored))
    if stored.size:
        raw = bytes_of(tensor)
        for offset in range(0, stored.size, CHUNK_BYTES):
            raw[offset : offset + CHUNK_BYTES] = chunk_at(offset)
    return tensor


def bytes_of(tensor: Tensor) -> memoryview:
    """Return the tensor's own memory, or a copy if it is not contiguous."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def _key_of(stored: StoredTensor) -> object:
    return "tensor", stored.stamp, stored.start


def _read_cached(stored: StoredTensor, folder: Path) -> Tensor:
    tensor = read_stored(dataclasses.replace(stored, file=str(folder / "bytes"), start=0))
    if str(zlib.crc32(bytes_of(tensor))) != (folder / "crc32").read_text():
        raise ValueError
    return tensor


def _write_cached(tensor: Tensor, folder: Path) -> None:
    (folder / "bytes").write_bytes(bytes_of(tensor))
    (folder / "crc32").write_text(str(zlib.crc32(bytes_of(tensor))))


class TensorStore:
    """Reads stored tensors and writes checkpoint files: directly on the coordinator's host, else through it."""

    def __init__(self, control: Control, stored: dict[str, StoredTensor], run_dir: str | None) -> None:
        self.stored, self.bytes_fetched = stored, 0
        self._control, self.is_local = control, bool(run_dir)
        self._folder = CheckpointFolder(Path(run_dir, CHECKPOINTS)) if run_dir else None
        if not self._folder:
            cache.reserve(_key_of(tensor) for tensor in stored.values() if tensor.stamp)

    def read(self, name: str) -> Tensor:
        if self._folder:
            return read_stored(self.stored[name])
        stored = self.stored[name]
        key, is_kept = _key_of(stored), stored.stamp and stored.size >= _SMALLEST_CACHED_BYTES
        if is_kept and (tensor := cache.look_up(key, functools.partial(_read_cached, stored))) is not None:
            self._control.send(Progress())
            return tensor
        tensor = _assemble(stored, lambda offset: self._control.ask(ReadTensor(name, offset)))
        self.bytes_fetched += stored.size
        if is_kept:
            with contextlib.suppress(OSError):  # it is then fetched again the next time
                cache.store(key, functools.partial(_write_cached, tensor), stored.size)
        return tensor

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        """Return some rows of a tensor, whose rows are all its axes but the last."""
        stored = self.stored[name]
        row_bytes = stored.shape[-1] * dtype_of(stored).itemsize
        first, size = start * row_bytes, (stop - start) * row_bytes
        part = StoredTensor(stored.file, stored.dtype, [stop - start, stored.shape[-1]], stored.start + first, size)
        if self._folder:
            return read_stored(part)
        self.bytes_fetched += size
        return _assemble(part, lambda offset: self._control.ask(ReadTensor(name, first + offset))[: size - offset])

    def show_progress(self) -> None:
        self._control.send(Progress())

    def write(self, step: int, name: str, content: bytes) -> None:
        if self._folder:
            self._folder.append(step, name, content, last=True)
            return
        for offset in range(0, len(content), CHUNK_BYTES):
            chunk, last = content[offset : offset + CHUNK_BYTES], offset + CHUNK_BYTES >= len(content)
            self._control.ask(WriteFile(step, name, last, chunk))
