"""Cuts a batch into micro-batches, and joins their outputs again, as a layout (layout.py) says."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stagewise.common.tree import describe, sequence_like, tensors_in
from stagewise.data.counters import SAMPLES
from stagewise.data.layout import Layout, layout_of_part, parts_of
from stagewise.errors import StagewiseError


@dataclass(frozen=True)
class Microbatches:
    """A batch, ready to be sent. The target stays whole, and the last stage splits it by `sizes`."""

    sizes: list[int]
    inputs: list[Any]
    target: Any
    target_layout: Layout = None
    held: int = 0  # each replica's first so many leave tensors for its later ones: see model/carried.py


def microbatch_sizes(samples: int, wanted: int, smallest: int = 1) -> list[int]:
    count = max(1, min(wanted, samples // smallest))
    size, larger = divmod(samples, count)
    return [size + 1] * larger + [size] * (count - larger)


def split(value: Any, sizes: Sequence[int], layout: Layout = None) -> list[Any]:
    starts = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [select(value, sum(sizes), range(start, end), layout) for start, end in starts]


def select(value: Any, samples: int, chosen: Sequence[int], layout: Layout = None) -> Any:
    """Return the chosen samples as a batch. Without a layout, samples are assumed to lie on the first axis.

    Tensors are copied: views would share a version counter, and an in-place layer would spoil their backward.
    """
    kind = layout[0] if layout else None
    if isinstance(value, Tensor):
        if kind == "same" or value.dim() == 0 or chosen == range(samples):
            return value.clone()
        axis = layout[1] if layout and kind == "axis" else 0
        if value.shape[axis] != samples:
            raise StagewiseError(
                f"a batch of {samples} samples holds a tensor of {describe(value)}, which cannot be cut into "
                "micro-batches. Put the samples on the first axis of every tensor or name their axis with "
                "data.batch_axis, or set trainer.microbatches=1."
            )
        if isinstance(chosen, range):
            return value.narrow(axis, chosen.start, len(chosen)).clone()
        return value.index_select(axis, torch.tensor(chosen))
    if (parts := parts_of(value)) is None:
        return value
    is_listed = kind is None and not isinstance(value, Mapping) and _holds_an_item_a_sample(value, samples)
    if kind == "items" or is_listed:
        return sequence_like(value, [value[index] for index in chosen])
    return _like(
        value, {key: select(part, samples, chosen, layout_of_part(layout, key)) for key, part in parts.items()}
    )


def _like(original: Any, parts: dict[Any, Any]) -> Any:
    return parts if isinstance(original, Mapping) else sequence_like(original, list(parts.values()))


def _holds_an_item_a_sample(items: Sequence[Any], samples: int) -> bool:
    """Tell a per-sample list, as of strings or ragged tensors, from a tuple of fields that happens to be as long."""
    if len(items) != samples or hasattr(items, "_fields"):
        return False
    tensors = tensors_in(items)
    if not tensors:
        return not all(isinstance(item, list | tuple) and len(item) == samples for item in items)
    return any(tensor.dim() and len(tensor) != samples for tensor in tensors) or not any(map(Tensor.dim, tensors))


def join(pieces: Sequence[Any], counts: Mapping[str, Sequence[float]], layout: Layout = None) -> Any:
    """Join the micro-batches' outputs into the batch's. `counts` has each counter's value for each micro-batch.

    Where the layout is not known, tensors are joined on their first axis, and those with none are averaged.
    """
    first, kind = pieces[0], layout[0] if layout else None
    if len(pieces) == 1 or kind == "same":
        return first
    if kind == "sum":
        return sum(pieces[1:], first)
    if kind == "mean" or (kind is None and isinstance(first, Tensor) and first.dim() == 0):
        weights = counts[layout[1] if layout else SAMPLES]
        # A mean over nothing is NaN, and must not spoil the others.
        return sum(
            piece * (weight / sum(weights))
            for piece, weight in zip(pieces, weights, strict=True)
            if weight or not any(weights)
        )
    if isinstance(first, Tensor):
        return _concatenate(pieces, *(layout[1:] if layout and kind == "axis" else (0, 1)))
    if (parts := parts_of(first)) is None:
        return first
    sized = zip(pieces, counts[SAMPLES], strict=True)
    is_listed = (
        kind is None
        and not isinstance(first, Mapping)
        and all(_holds_an_item_a_sample(piece, int(size)) for piece, size in sized)
    )
    if kind == "items" or is_listed:
        return [item for piece in pieces for item in piece]
    return _like(
        first, {key: join([piece[key] for piece in pieces], counts, layout_of_part(layout, key)) for key in parts}
    )


def _concatenate(pieces: Sequence[Tensor], axis: int, outer: int) -> Tensor:
    if len({(*piece.shape[:axis], *piece.shape[axis + 1 :]) for piece in pieces}) > 1:
        raise StagewiseError(
            f"the model's outputs for one batch, {describe(pieces)}, cannot be joined along axis {axis}. "
            "Pad them to one shape, or set trainer.microbatches=1."
        )
    if outer == 1:
        return torch.cat(list(pieces), axis)
    return torch.cat([piece.unflatten(axis, (outer, -1)) for piece in pieces], axis + 1).flatten(axis, axis + 1)
