"""Spills the outputs of frozen linear layers to the disk, so that recomputing a layer need not multiply again.

Those products are nearly all of a layer's arithmetic. The disk is only a cache: what it cannot take or give back is
computed again.
"""

import contextlib
import functools
import itertools
import os
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

from stagewise.kernels.linear import ProductHook
from stagewise.storage import weight_disk
from stagewise.storage.weight_disk import BLOCK

_SHARE_OF_DISK = 0.5  # of its free space, for all of a run's workers together, since checkpoints need room too


@dataclass
class _Spilled:
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    written: Future[bool]
    reading: tuple[Tensor, Future[bool]] | None = None

    @property
    def size(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def view_of(self, buffer: Tensor) -> Tensor:
        return buffer[: self.size].view(self.dtype).view(self.shape)


class Spill:
    """One worker's file. It has no name, so that it ends with the process, and a thread writes and reads it."""

    def __init__(self, workers: int) -> None:
        self.bytes_written = 0
        self._workers, self._end, self._thread = workers, 0, ThreadPoolExecutor(1)
        self._tapes: weakref.WeakSet[Tape] = weakref.WeakSet()  # those that a backward pass may still want
        self._writes: deque[list[Future[bool]]] = deque()  # for each of the latest tapes
        self._expected: deque[Tape] = deque()

    @functools.cached_property
    def _file(self) -> tuple[int, float]:
        """The descriptor and the most bytes. There are none where writing would take memory, as a page cache does."""
        folder = weight_disk.folder()
        with contextlib.suppress(OSError, AttributeError), tempfile.NamedTemporaryFile(dir=folder) as named:
            if not _is_in_memory(folder):
                room = _SHARE_OF_DISK * shutil.disk_usage(folder).free / self._workers
                weakref.finalize(self, os.close, descriptor := os.open(named.name, os.O_RDWR | os.O_DIRECT))
                return descriptor, room
        return -1, 0

    def new_tape(self) -> "Tape":
        """Begin a layer's forward pass. Only the one before it may still wait in memory to be written."""
        while len(self._writes) > 1:
            wait(self._writes.popleft())
        self._writes.append([])
        if not any(tape.outputs for tape in self._tapes):
            self._end = 0
        self._tapes.add(tape := Tape(self))
        return tape

    def write(self, output: Tensor) -> _Spilled | None:
        descriptor, room = self._file
        if not output.is_cpu or self._end + output.nbytes > room:
            return None
        spilled = _Spilled(self._end, output.shape, output.dtype, Future())
        spilled.view_of(buffer := _aligned(spilled.size)).copy_(output)
        spilled.written = self._thread.submit(_transfer, os.pwritev, descriptor, buffer, self._end)
        self._writes[-1].append(spilled.written)
        self._end += len(buffer)
        self.bytes_written += len(buffer)
        return spilled

    def expect(self, tapes: Iterable["Tape"]) -> None:
        """Name the tapes that are played next, in order. Each is read while the one before it is played."""
        self._expected = deque(tapes)
        if self._expected:
            self._read(self._expected[0])

    def begin_playing(self, tape: "Tape") -> None:
        self._read(tape)
        while tape in self._expected:
            self._expected.popleft()
        if self._expected:
            self._read(self._expected[0])

    def _read(self, tape: "Tape") -> None:
        for spilled in tape.outputs.values():
            if not spilled.reading:
                buffer = _aligned(spilled.size)
                read = self._thread.submit(_transfer, os.preadv, self._file[0], buffer, spilled.offset)
                spilled.reading = buffer, read


class Tape:
    """The products of one layer on one micro-batch, by their number in the order of the calls."""

    def __init__(self, spill: Spill) -> None:
        self.outputs: dict[int, _Spilled] = {}
        self._spill = spill

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Spill all products but the last, which recomputing seldom reaches: most layers only add it to their input."""
        outputs: list[_Spilled | None] = []
        latest: list[Tensor] = []

        def record(compute: Callable[[], Tensor]) -> Tensor:
            if latest:
                outputs.append(self._spill.write(latest.pop()))
            output = compute()
            latest.append(output.clone())  # the layer may change its own in place
            return output

        with ProductHook(record).in_use():
            yield
        self.outputs = {number: spilled for number, spilled in enumerate(outputs) if spilled}

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        self._spill.begin_playing(self)
        outputs, self.outputs, numbers = self.outputs, {}, itertools.count()

        def play(compute: Callable[[], Tensor]) -> Tensor:
            spilled = outputs.pop(next(numbers), None)
            if spilled and spilled.reading and spilled.written.result() and spilled.reading[1].result():
                return spilled.view_of(spilled.reading[0])
            return compute()

        with ProductHook(play).in_use():
            yield


def _aligned(size: int) -> Tensor:
    """Return bytes that begin and end at a block, as a transfer past the page cache needs."""
    size += -size % BLOCK
    # In the allocator's heap, these would leave holes between the layers' inputs that still count as memory.
    return torch.frombuffer(weight_disk.buffer_for(size), dtype=torch.uint8)[:size]


def _transfer(move: Callable[..., int], descriptor: int, buffer: Tensor, offset: int) -> bool:
    try:
        return move(descriptor, [buffer.numpy()], offset) == len(buffer)
    except OSError:  # such as a full disk
        return False


def _is_in_memory(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")
