"""The keys and values that generating keeps, so that each new token needs a pass over itself alone."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.common.ambient import Ambient
from stagewise.kernels.fused import decode_attention
from stagewise.planning.costs import cache_room


class Span(NamedTuple):
    """Consecutive tokens of one sequence in a pass. `source` says where the keys and values before them are.

    In generating, `source` is a slot of the cache, from which they are copied unless it is the span's own. In training,
    `slot` is NO_SLOT, and `source` is the `number` of an earlier span of the batch: see tree_attention.py.
    """

    length: int
    start: int  # the first token's position in its sequence
    slot: int  # the sequence's place in the cache
    source: int
    number: int = 0


class KVCache(Ambient):
    """The cache of all attention layers on one worker. It lives as long as its owner holds it."""

    def __init__(self) -> None:
        self.layers: defaultdict[nn.Module, LayerCache] = defaultdict(LayerCache)


class LayerCache:
    """One layer's keys and values, by slot, head and position. A new prompt takes over a finished one's slot."""

    def __init__(self) -> None:
        self._cached: list[Tensor] = []  # the keys and the values, once a pass has shown their shapes

    def _make_room(self, new: tuple[Tensor, Tensor], spans: tuple[Span, ...]) -> None:
        slots, length = 1 + max(span.slot for span in spans), max(span.start + span.length for span in spans)
        had_slots, had_length = self._cached[0].shape[::2] if self._cached else (0, 0)
        if slots > had_slots or length > had_length:
            length = had_length if length <= had_length else cache_room(length)
            larger = [kv.new_zeros(max(slots, had_slots), kv.shape[1], length, kv.shape[3]) for kv in new]
            for old, room in zip(self._cached, larger, strict=False):
                room[:had_slots, :, :had_length] = old
            self._cached = larger

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, spans: tuple[Span, ...], window: int | None, attention: Any
    ) -> Tensor:
        """Cache the spans' keys and values, and return their attention output, with the heads on the third axis."""
        self._make_room((key, value), spans)
        if (count := _count_decodable(spans)) == len(spans):
            return self._decode((query, key, value), spans, window, attention)
        sizes = [count, *(span.length for span in spans[count:])]
        first, *others = zip(*(part.split_with_sizes(sizes, 2) for part in (query, key, value)), strict=True)
        results = [self._decode(first, spans[:count], window, attention)] if count else []
        # In order, since a span may copy what an earlier one of this pass has written.
        results += [
            self._prefill(parts, span, window, attention) for parts, span in zip(others, spans[count:], strict=True)
        ]
        return torch.cat(results, 1) if len(results) > 1 else results[0]

    def _prefill(self, parts: tuple[Tensor, ...], span: Span, window: int | None, attention: Any) -> Tensor:
        """Read a prompt, or the rest of one. `parts` are its queries, keys and values."""
        (query, *new), end = parts, span.start + span.length
        for cached, piece in zip(self._cached, new, strict=True):
            if span.source != span.slot:
                cached[span.slot, :, : span.start] = cached[span.source, :, : span.start]
            cached[span.slot, :, span.start : end] = piece[0]
        mask = None
        if span.start or (window and end > window):
            mask = _visible(torch.arange(span.start, end, device=query.device)[:, None], end, window)
        return attention(query, *(cached[span.slot, None, :, :end] for cached in self._cached), mask).transpose(1, 2)

    def _decode(self, parts: tuple[Tensor, ...], spans: tuple[Span, ...], window: int | None, attention: Any) -> Tensor:
        """Add one token to each span's slot. The mask hides what a longer, earlier answer has left in the slot."""
        if all(name == "scale" or given in (None, 0) for name, given in attention.keywords.items()):  # no soft cap
            places = tuple((span.start, span.slot) for span in spans)
            output = decode_attention(parts, self._cached, places, window or 0, attention.keywords["scale"])
            if output is not None:
                return output
        query, *new = parts
        slots, positions, mask = _places(spans, window, query.device)
        first, last = spans[0].slot, spans[-1].slot
        seen = []
        for cached, piece in zip(self._cached, new, strict=True):
            cached[slots, :, positions] = piece[0].transpose(0, 1)
            seen.append(cached[slice(first, last + 1) if last - first < len(spans) else slots, :, : mask.shape[3]])
        # The query heads that share a key are laid along the axis of positions.
        grouped = query[0].transpose(0, 1).reshape(len(spans), seen[0].shape[1], -1, query.shape[3])
        return attention(grouped, *seen, mask).reshape(1, len(spans), query.shape[1], -1)


@functools.lru_cache(maxsize=1)
def _count_decodable(spans: tuple[Span, ...]) -> int:
    """Return how many of the first spans can be decoded together: each adds one token to its slot, and slots rise."""
    for count, span in enumerate(spans):
        if span.length > 1 or span.source != span.slot or (count and span.slot < spans[count - 1].slot):
            return count
    return len(spans)


@functools.lru_cache(maxsize=1)
def _places(spans: tuple[Span, ...], window: int | None, device: torch.device) -> tuple[Tensor, ...]:
    positions, slots = torch.tensor([(span.start, span.slot) for span in spans]).unbind(1)
    mask = _visible(positions[:, None, None, None], int(positions.max()) + 1, window)
    return slots.to(device), positions.to(device), mask.to(device)


def _visible(positions: Tensor, length: int, window: int | None) -> Tensor:
    distance = positions - torch.arange(length, device=positions.device)
    return (distance >= 0) & (distance < window) if window else distance >= 0
