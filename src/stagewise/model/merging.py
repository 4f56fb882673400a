"""Adds an adapter into one weight of its model."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from stagewise.kernels.adapters import factors_of
from stagewise.storage.peft_format import TOKEN_ROWS
from stagewise.storage.resolved_model import ResolvedAdapter


def changed_by(adapter: ResolvedAdapter) -> set[str]:
    """Return the names of the tensors that merging changes."""
    biases = adapter.targets if adapter.options.get("lora_bias") else ()
    weights = (f"{module}.weight" for module in (*adapter.targets, *adapter.tokens))
    return {*weights, *adapter.parameters, *(f"{module}.bias" for module in biases)}


def merge_into(
    weight: Tensor, name: str, adapter: ResolvedAdapter, names: Collection[str], read: Callable[[str], Tensor]
) -> None:
    """Change the fp32 `weight` in place. `read` gives the adapter's tensors, which are among `names`, in fp32."""
    module, _, attribute = name.rpartition(".")
    if name in adapter.parameters:
        down, up = (read(f"{adapter.wrapper_of(name)}.lora_{side}.default.weight") for side in "AB")
        stacked = weight.view(-1, *weight.shape[-2:])
        stacked.baddbmm_(*factors_of(down, up, len(stacked), name in adapter.transposed), alpha=adapter.scale_of(name))
    elif module in adapter.tokens:
        weight[adapter.tokens[module]] = read(f"{module}.{TOKEN_ROWS}.default")
    elif attribute == "bias":
        weight.add_(read(f"{module}.lora_B.default.bias"), alpha=adapter.scale_of(module))
    else:
        is_embedding = f"{module}.lora_embedding_A.default" in names
        form = "{}.lora_embedding_{}.default" if is_embedding else "{}.lora_{}.default.weight"
        down, up = (read(form.format(module, side)).flatten(1) for side in "AB")
        rows = weight.T if module in adapter.transposed else weight.view(len(weight), -1)  # one for each output
        rows.addmm_(up, down, alpha=adapter.scale_of(module))
        if adapter.options.get("use_dora"):
            magnitude = read(f"{module}.lora_magnitude_vector.default.weight").view(-1, 1)
            rows *= magnitude / torch.linalg.vector_norm(rows, dim=1, keepdim=True)
