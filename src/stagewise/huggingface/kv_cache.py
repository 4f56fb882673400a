"""The keys and values that generating keeps, so that each new token needs a pass over itself alone."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.planning.costs import cache_room

_in_use: list["KVCache"] = []


class Span(NamedTuple):
    """The tokens that one sequence has in a pass: their number, the position of the first, and the sequence's slot."""

    length: int
    start: int
    slot: int


class KVCache:
    """The cache of all attention layers on one worker. It lives as long as its owner holds it."""

    def __init__(self) -> None:
        self.layers: defaultdict[nn.Module, LayerCache] = defaultdict(LayerCache)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Let the attention find this cache, since the model's own layers would not pass it down."""
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use.pop()


def cache_of(attention: nn.Module) -> "LayerCache":
    return _in_use[-1].layers[attention]


class LayerCache:
    """One layer's keys and values, by slot, head and position. A new prompt takes over a finished one's slot."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def _make_room(self, new: tuple[Tensor, Tensor], spans: tuple[Span, ...]) -> None:
        slots, length = 1 + max(span.slot for span in spans), max(span.start + span.length for span in spans)
        had_slots, had_length = self._held[0].shape[::2] if self._held else (0, 0)
        if slots > had_slots or length > had_length:
            length = had_length if length <= had_length else cache_room(length)
            larger = [kv.new_zeros(max(slots, had_slots), kv.shape[1], length, kv.shape[3]) for kv in new]
            for old, room in zip(self._held, larger, strict=False):
                room[:had_slots, :, :had_length] = old
            self._held = larger

    def prefill(self, key: Tensor, value: Tensor, spans: tuple[Span, ...]) -> None:
        self._make_room((key, value), spans)
        for held, new in zip(self._held, (key, value), strict=True):
            for span, piece in zip(spans, new[0].split([span.length for span in spans], 1), strict=True):
                held[span.slot, :, : span.length] = piece

    def decode(
        self, query: Tensor, key: Tensor, value: Tensor, spans: tuple[Span, ...], window: int | None, attention: Any
    ) -> Tensor:
        """Cache one new token for each sequence, and return its attention output. Slots must be in rising order."""
        self._make_room((key, value), spans)
        slots, positions, mask = _places(spans, window, query.device)
        first, last = spans[0].slot, spans[-1].slot
        seen = []
        for held, new in zip(self._held, (key, value), strict=True):
            held[slots, :, positions] = new[0].transpose(0, 1)
            seen.append(held[slice(first, last + 1) if last - first < len(spans) else slots, :, : mask.shape[3]])
        # The query heads that share a key are laid along the axis of positions.
        grouped = query[0].transpose(0, 1).reshape(len(spans), key.shape[1], -1, query.shape[3])
        return attention(grouped, *seen, mask).reshape(1, len(spans), query.shape[1], -1)


@functools.lru_cache(maxsize=1)
def _places(spans: tuple[Span, ...], window: int | None, device: torch.device) -> tuple[Tensor, ...]:
    _, positions, slots = torch.tensor(spans).unbind(1)
    distance = positions[:, None, None, None] - torch.arange(int(positions.max()) + 1)
    mask = (distance >= 0) & (distance < window) if window else distance >= 0
    return slots.to(device), positions.to(device), mask.to(device)
