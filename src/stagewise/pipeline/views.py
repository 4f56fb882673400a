"""Lets tensors cross a cut with their strides, and with the memory that they share. A message alone keeps neither."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from stagewise._compat.dispatch import base_of
from stagewise.common.tree import flatten, unflatten


def split_views(values: list[Any], keeps_views: bool) -> Any:
    """Split views differentiably into their bases and recipes. Contiguous tensors that share nothing need none."""
    skeleton, tensors = flatten(values)
    carriers = _shared_bases(tensors) if keeps_views else {}
    if not carriers and all(tensor.layout != torch.strided or tensor.is_contiguous() for tensor in tensors):
        return values
    sent: dict[int, Tensor] = {}
    recipes = []
    for tensor in tensors:
        source = carriers.get(id(tensor), tensor)
        order = _memory_order(source)
        sent.setdefault(id(source), source.permute(order) if order != sorted(order) else source)
        if id(tensor) in carriers:
            offset = tensor.storage_offset() - source.storage_offset()
            recipe = ["view", list(tensor.shape), list(tensor.stride()), offset, tensor.requires_grad]
        else:
            recipe = ["axes", *map(order.index, range(len(order)))]
        recipes.append([list(sent).index(id(source)), *recipe])
    return {"skeleton": skeleton, "recipes": recipes, "tensors": list(sent.values())}


def restore_views(sent: Any) -> list[Any]:
    if isinstance(sent, list):
        return sent
    tensors, copies = [], dict[int, Tensor]()
    for number, kind, *recipe in sent["recipes"]:
        source = sent["tensors"][number]
        if kind == "axes":
            tensors.append(source if recipe == sorted(recipe) else source.permute(recipe))
            continue
        if number not in copies:
            copies[number] = source.clone(memory_format=torch.contiguous_format)
        base = copies[number] if recipe[3] else copies[number].detach()
        tensors.append(base.as_strided(*recipe[:3]))
    return unflatten(sent["skeleton"], tensors)


def _memory_order(tensor: Tensor) -> list[int]:
    axes = list(range(tensor.dim()))
    if tensor.layout != torch.strided or tensor.is_contiguous() or 0 in tensor.stride():
        return axes
    return sorted(axes, key=lambda axis: -tensor.stride()[axis])


def _shared_bases(tensors: list[Tensor]) -> dict[int, Tensor]:
    """Map the id of each tensor that shares memory with another to the base tensor that holds them all."""
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.layout == torch.strided and tensor.numel():
            groups[tensor.untyped_storage().data_ptr(), tensor.dtype].append(tensor)
    carriers: dict[int, Tensor] = {}
    for group in [group for group in groups.values() if len(group) > 1]:
        bases = [view if (base := base_of(view)) is None else base for view in group]
        base = max(bases, key=lambda candidate: (candidate.requires_grad, candidate.numel()))
        if base.dtype == group[0].dtype and base.permute(_memory_order(base)).is_contiguous():
            carriers |= dict.fromkeys(map(id, group), base)
    return carriers
