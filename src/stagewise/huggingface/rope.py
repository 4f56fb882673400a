"""Rotary embeddings whose frequencies depend on a sequence's length: longrope and dynamic scaling.

transformers takes that length from the longest sequence of a call, so sequences would change each other, and the size
of a micro-batch would change what is learned. Here each sequence gets the frequencies that it would get alone.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _parameters(config: Any) -> list[dict[str, Any]]:
    """Return the rope's parameters, of which some models have a set for each type of layer."""
    found = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [own for own in (found, *found.values()) if isinstance(own, dict) and "rope_type" in own]


def longrope_lengths(config: Any) -> list[int]:
    """Return the lengths beyond which all of a sequence's positions get other frequencies."""
    return [own["original_max_position_embeddings"] for own in _parameters(config) if own["rope_type"] == "longrope"]


def is_dynamic(config: Any) -> bool:
    return any("dynamic" in own["rope_type"] for own in _parameters(config))


def static_length(config: Any) -> int | None:
    """Return the length up to which a token's rotation depends on its position alone, or None if it always does."""
    dynamic = [config.get_text_config().max_position_embeddings] if is_dynamic(config) else []
    return min([*longrope_lengths(config), *dynamic], default=None)


def rotate_sequences_apart(model: Any) -> None:
    if static_length(model.config) is None:
        return
    for owner in model.modules():
        if names := [name for name, child in owner.named_children() if hasattr(child, "rope_type")]:
            vars(owner)["forward"] = functools.partial(_owner_forward, owner, names)
            for rotary in map(owner.get_submodule, names):
                vars(rotary)["forward"] = functools.partial(_rotary_forward, rotary)


def _owner_forward(owner: nn.Module, names: list[str], *args: Any, **kwargs: Any) -> Any:
    """Give the rotary modules the sequences' bounds as arguments, which a trace can follow."""
    bounds = {"spans": kwargs.get("packed_spans"), "mask": kwargs.get("attention_mask")}
    vars(owner).update({name: functools.partial(owner.get_submodule(name), **bounds) for name in names})
    try:
        return type(owner).forward(owner, *args, **kwargs)
    finally:
        for name in names:
            del vars(owner)[name]


def _rotary_forward(
    rotary: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, spans: Any = None, mask: Any = None, **kwargs: Any
) -> Any:
    def rotations(positions: Tensor) -> Any:
        return type(rotary).forward(rotary, x, positions, *args, **kwargs)

    if x.is_meta:  # only costs are wanted
        return rotations(position_ids)
    if spans is not None:
        return _one_by_one(rotations, position_ids.split(spans[:, 0].tolist(), -1), axis=-2)
    if isinstance(mask, Tensor) and mask.dim() == position_ids.dim() == 2:  # padding must not count as length
        last = (position_ids * mask[:, -position_ids.shape[1] :].bool()).amax(1, keepdim=True)
        return _one_by_one(rotations, position_ids.minimum(last).split(1), axis=0)
    return _one_by_one(rotations, (position_ids,), axis=0)


def _one_by_one(rotations: Callable[[Tensor], Any], sequences: tuple[Tensor, ...], axis: int) -> Any:
    results = []
    for positions in sequences:
        results.append(rotations(positions))
        rotations(torch.zeros_like(positions[..., :1]))  # a short call makes the module forget the long one
    if isinstance(results[0], Tensor):
        return torch.cat(results, axis)
    return tuple(torch.cat(parts, axis) for parts in zip(*results, strict=True))
