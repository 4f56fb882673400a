"""Maps the tensors in a published model's files to those of the model as transformers builds it today.

Most are only renamed. Some are quantized, or rearranged, as when each expert's matrices are stacked into one. Those are
made by the worker that needs it, from its parts, so nothing is ever converted or stored a second time.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.common.extras import library
from stagewise.errors import StagewiseError, listing
from stagewise.huggingface.build import from_config
from stagewise.huggingface.library import first_line
from stagewise.huggingface.quantized import read_weight, shape_of, weights_in
from stagewise.kernels.frozen_weight import dequantized
from stagewise.kernels.products import is_linear
from stagewise.storage.peft_format import TOKEN_ROWS
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.storage.tensor_files import StoredTensor
from stagewise.storage.weights import PART_SEPARATOR


class Found(NamedTuple):
    """One of the model's tensors as its files hold it."""

    shape: list[int]
    entries: dict[str, StoredTensor]  # for `PretrainedFiles.tensors`


def find_stored(model: Any, stored: Mapping[str, StoredTensor], key: str) -> dict[str, Found]:
    """Return the stored tensors under transformers' names for them, whether or not the model has such a tensor."""
    weights = weights_in(stored)
    shapes = {old: shape_of(old, parts, stored, key) for old, parts in weights.items()}
    renamed, groups = _sort_out(model, weights)

    def parts_of(new: str, *olds: str) -> dict[str, StoredTensor]:
        return {f"{new}{PART_SEPARATOR}{part}": stored[part] for old in olds for part in weights[old]}

    found = {
        new: Found(shapes[old], {new: stored[old]} if weights[old] == [old] else parts_of(new, old))
        for new, old in renamed.items()
    }
    for first, group in groups.items():
        try:
            made = _convert(model, first, group, lambda old: torch.empty(shapes[old], device="meta"))
        except (RuntimeError, ValueError, LookupError) as error:
            raise StagewiseError(
                f"{key}: {first} cannot be put together from {listing((old for old, _ in group[1]), most=8)} "
                f"({first_line(error)}). A part is missing or has another shape. Copy or download the model again."
            ) from None
        for new, tensor in made.items():
            found[new] = Found(list(tensor.shape), parts_of(new, *(old for old, _ in group[1])))
    return found


def read_tensor(
    resolved: ResolvedModel, name: str, keys: Iterable[str], read: Callable[[str], Tensor]
) -> Tensor | None:
    """Return the stored value of one of the model's tensors, or None if `keys` has neither it nor its parts."""
    if name in keys:
        return read(name)
    if resolved.adapter and TOKEN_ROWS in name:  # trained rows start as they are in the whole matrix
        layer = name.partition(f".{TOKEN_ROWS}")[0]
        whole = read_tensor(resolved, f"{layer}.weight", keys, read)
        return None if whole is None else whole[resolved.adapter.tokens[layer]]
    if not resolved.name:
        return None
    prefix = name + PART_SEPARATOR
    parts = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
    if not parts:
        return None
    model, weights = sketch_for(resolved), weights_in(parts)
    renamed, groups = _sort_out(model, weights)

    def weight(old: str) -> Tensor:
        return read_weight(old, weights[old], lambda part: read(prefix + part))

    if not groups:
        return weight(renamed[name])
    ((first, group),) = groups.items()
    return _convert(model, first, group, lambda old: dequantized(weight(old)))[name]


@functools.cache
def sketch_of(task: str, config: str, *untied: str) -> Any:
    with torch.device("meta"):
        return from_config(task, config, untied=untied)


def sketch_for(resolved: ResolvedModel) -> Any:
    """Return the pretrained model on the meta device and without its adapter."""
    assert resolved.module
    return sketch_of(resolved.module["task"], resolved.module["config"], *resolved.module.get("untied", ()))


def misread_by_peft(model: Any) -> list[str]:
    """List the linear layers whose adapters PEFT would not find again, since it renames even today's names."""
    loading, mappings = library("transformers.core_model_loading"), library("transformers.conversion_mapping")
    if not mappings.get_checkpoint_conversion_mapping(model.config.model_type):
        return []
    changes = mappings.get_model_conversion_mapping(model)
    renamings = [change for change in changes if isinstance(change, loading.WeightRenaming)]
    keys = {name: f"{name}.lora_A.weight" for name, part in model.named_modules() if is_linear(part)}
    # PEFT undoes a renaming that only drops a prefix.
    return [name for name, key in keys.items() if not key.endswith(loading.rename_source_key(key, renamings, [])[0])]


_Group = tuple[Any, list[tuple[str, str]]]  # a converter, and the stored names with the pattern that each matches


def _sort_out(model: Any, names: Iterable[str]) -> tuple[dict[str, str], dict[str, _Group]]:
    """Return the stored names by the model's names, and the groups to rearrange by the first tensor each gives."""
    loading = library("transformers.core_model_loading")
    changes = library("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [change for change in changes if isinstance(change, loading.WeightRenaming)]
    converters = [change for change in changes if isinstance(change, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state, renamed, groups = model.state_dict(), {}, dict[str, _Group]()
    for old in sorted(names, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(old, renamings, converters, model.base_model_prefix, state)
        if new not in state and old in state:
            new, pattern = old, None
        if pattern and new in state:
            groups.setdefault(new, (by_pattern[pattern], []))[1].append((old, pattern))
        else:
            renamed[new] = old
    return renamed, groups


def _convert(model: Any, first: str, group: _Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
    converter = copy.deepcopy(group[0])
    for old, pattern in group[1]:
        converter.add_tensor(first, old, pattern, functools.partial(read, old))
    made = converter.convert(first, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
