"""The pieces that a worker has in memory. A thread reads those that come next, while the worker computes."""

import itertools
import mmap
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from stagewise._compat.autograd import is_in_backward
from stagewise.devices.allocator import release_freed_memory
from stagewise.huggingface.kv_cache import KVCache
from stagewise.kernels.formats import Matrix
from stagewise.offload.pieces import Piece
from stagewise.planning.plan import Streaming
from stagewise.storage.weight_disk import WeightFile, buffer_for
from stagewise.transport.staging import pinned, upload_aside

_MEASURE_SECONDS = 0.5


class Source(NamedTuple):
    piece: Piece
    file: WeightFile
    device: torch.device


class Window:
    """Holds the running layer's pieces, and as many of the next layers' as the plan's room allows.

    A layer stays whole while micro-batches pass through it, so they share one read, as do its recomputed forward pass
    and its backward pass. For an accelerator, some also stay in the host's pinned memory.
    """

    def __init__(self, streaming: Streaming) -> None:
        self.bytes_read = 0
        self._streaming, self._host_room = streaming, streaming.host_bytes
        self._layers: list[list[Source]] = []
        self._layer_of: dict[Source, int] = {}
        self._held: dict[Source, tuple[Future[Matrix], mmap.mmap | None]] = {}  # the longest unwanted come first
        self._on_host: dict[Source, dict[str, Tensor]] = {}
        self._reader = ThreadPoolExecutor(1)
        self._position: object = None
        self._planned_room = self._measured_room = streaming.window_bytes
        self._measured_at = 0.0

    def add_layer(self, sources: Sequence[Source]) -> None:
        """Name the pieces of the worker's next layer, in the order in which its forward pass needs them."""
        self._layer_of |= dict.fromkeys(sources, len(self._layers))
        self._layers.append(list(sources))

    def fetch(self, source: Source) -> Matrix:
        """Return the piece. It is valid until the next call."""
        room = self._streaming.window_bytes - (self._streaming.lent_bytes if KVCache.is_in_use() else 0)
        if room != self._planned_room:
            self._planned_room, self._position = room, None
        position = self._layer_of.get(source), is_in_backward()
        if position != self._position or source not in self._held:
            if source.device.type == "cpu" and time.monotonic() - self._measured_at > _MEASURE_SECONDS:
                self._measure_room()
            # Only reading ahead yields to the measure, since a layer that is not whole is read for each micro-batch.
            layer = self._layers[position[0]] if position[0] is not None else []
            room = min(room, max(self._measured_room, sum(other.piece.size for other in layer)))
            wanted = self._first_that_fit(source, *position, room)
            self._make_room_and_read(wanted, room)
            # Where only a part of the layer fits, the window moves on with each piece.
            self._position = position if layer and wanted.keys() >= set(layer) else None
        return self._held[source][0].result()

    def empty(self) -> None:
        """Give the memory back, until the next piece is wanted."""
        for future, _ in self._held.values():
            future.cancel()
        self._held, self._position = {}, None

    def _measure_room(self) -> None:
        """Find what the rest of the process leaves, which may be less than was planned."""
        release_freed_memory()  # the window fills the worker's memory, which leaves none for holes in the heap
        self._measured_at = time.monotonic()
        if self._streaming.ceiling:
            filled = sum(source.piece.size for source, (future, _) in self._held.items() if future.done())
            self._measured_room = self._streaming.ceiling - psutil.Process().memory_info().rss + filled

    def _first_that_fit(self, source: Source, layer: int | None, is_backward: bool, room: int) -> dict[Source, None]:
        wanted, size = {source: None}, source.piece.size
        for other in () if layer is None else self._after(source, layer, is_backward):
            if other not in wanted:
                if (size := size + other.piece.size) > room:
                    break
                wanted[other] = None
        return wanted

    def _after(self, source: Source, layer: int, is_backward: bool) -> Iterator[Source]:
        pieces = self._layers[layer]
        place = pieces.index(source)
        later = reversed(self._layers[:layer]) if is_backward else self._layers[layer + 1 :]
        return itertools.chain(pieces[place:], pieces[:place], *later)

    def _make_room_and_read(self, wanted: dict[Source, None], room: int) -> None:
        held = self._held
        unwanted = [source for source in held if source not in wanted]
        missing = [source for source in wanted if source not in held]
        size = sum(source.piece.size for source in (*held, *missing))
        spare: list[mmap.mmap] = []  # reused, since each page of new memory costs a fault
        for source in unwanted:
            if held[source][0].cancel() or size > room:
                spare += filter(None, [held.pop(source)[1]])
                size -= source.piece.size
        for source in wanted:
            if source in held:
                held[source] = held.pop(source)
                continue
            buffer = buffer_for(source.piece.size) if source.device.type == "cpu" else None
            if fitting := next((other for other in spare if buffer and len(other) == len(buffer)), None):
                spare.remove(buffer := fitting)
            held[source] = self._reader.submit(self._read, source, buffer), buffer

    def _read(self, source: Source, buffer: mmap.mmap | None) -> Matrix:
        piece, file, device = source
        if (tensors := self._on_host.get(source)) is None:
            tensors = piece.tensors_in(file.read(piece.offset, piece.size, buffer or buffer_for(piece.size)))
            self.bytes_read += piece.size
            if device.type == "cpu":
                return piece.matrix(tensors)
            tensors = {name: pinned(tensor, device) for name, tensor in tensors.items()}
            if piece.size <= self._host_room:
                self._on_host[source], self._host_room = tensors, self._host_room - piece.size
        return piece.matrix({name: upload_aside(tensor, device) for name, tensor in tensors.items()})
