"""Decides which of a layer's weights can be held compactly, and in which format."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stagewise._compat.modules import has_own_state_protocol
from stagewise.kernels.formats import compact
from stagewise.kernels.products import is_fused_experts, is_linear
from stagewise.model.builder import CPU, ModelBuilder
from stagewise.model.shard import is_frozen
from stagewise.storage.peft_format import adapted_module

# torch's recurrent layers keep weak references to their weights, which then cannot be swapped for compact ones.
_OF_RNN = ("weight_ih_l", "weight_hh_l", "weight_hr_l")


@dataclass(frozen=True)
class Candidate:
    """A weight of two axes or more. Embeddings, convolutions and a language model's output are never quantized."""

    name: str
    parameter: nn.Parameter
    is_frozen: bool
    is_quantizable: bool
    is_lookup: bool

    def form(self, wanted: str, stored_bytes: int | None) -> str | None:
        """Return the format to hold the weight in, or None if it stays as the layer built it."""
        if not self.is_frozen or wanted == "fp32":
            return None
        if wanted == "bf16" or (wanted != "stored" and self.is_quantizable):
            return wanted
        return "stored" if stored_bytes and stored_bytes < self.parameter.element_size() else None


def candidates(builder: ModelBuilder, holder: nn.Module, trains: bool) -> Iterator[Candidate]:
    resolved, model = builder.resolved, getattr(builder, "model", None)
    # A published model that is only run has nothing that changes.
    all_frozen = not (trains or resolved.adapter or resolved.freeze) and bool(
        resolved.name or resolved.frozen_dtype != "stored"
    )
    head = model.get_output_embeddings() if resolved.name and model else None
    modules = model.named_modules() if head and model else ()
    exact = tuple(f"{path}." for path, part in modules if part is head or vars(part).get("reads_no_text"))
    # The user's own loading code must see the real tensors.
    custom_loading = [f"{path}.".lstrip(".") for path, part in holder.named_modules() if has_own_state_protocol(part)]
    # The layers that share a weight might round it differently, and between workers it is not rounded at all.
    shared = (
        _shared(builder, holder) if resolved.frozen_dtype not in ("stored", "fp32") and not resolved.name else set()
    )
    for path, module in holder.named_modules():
        if vars(module).get("changes_its_weight"):
            continue
        for attribute, parameter in module.named_parameters(recurse=False):
            name = f"{path}.{attribute}".lstrip(".")
            is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided and parameter.numel()
            if not (is_plain and parameter.is_floating_point() and parameter.dim() > 1) or id(parameter) in shared:
                continue
            if (resolved.adapter and adapted_module(name)) or (
                not resolved.name and name.startswith(tuple(custom_loading))
            ):
                continue
            if attribute.startswith(_OF_RNN) or name in builder.unused:
                continue
            is_experts = bool(resolved.name) and parameter.dim() == 3 and is_fused_experts(module)
            frozen = all_frozen or not parameter.requires_grad or is_frozen(builder, [name])
            is_quantizable = (is_linear(module) or is_experts) and not name.startswith(exact)
            yield Candidate(name, parameter, frozen, is_quantizable, isinstance(module, nn.Embedding))


def _shared(builder: ModelBuilder, holder: nn.Module) -> set[int]:
    tied = {builder.resolved.stored_name(name) for group in builder.ties for name in group}
    named = list(holder.named_parameters(remove_duplicate=False))
    uses = Counter(id(weight) for _, weight in named)
    return {id(weight) for name, weight in named if uses[id(weight)] > 1 or builder.resolved.stored_name(name) in tied}


@torch.no_grad()
def round_as_held(builder: ModelBuilder, model: nn.Module, trains: bool) -> None:
    """Round an ordinary model's frozen weights to the values that workers compute with."""
    wanted, done = builder.resolved.frozen_dtype, set[int]()
    for candidate in candidates(builder, model, trains) if wanted not in ("stored", "fp32") else ():
        weight: Tensor = candidate.parameter
        if id(weight) not in done and candidate.form(wanted, None):
            matrix = compact(weight, wanted, CPU)
            weight.copy_(matrix.rows(0, matrix.shape[0], weight.dtype).view(weight.shape))
        done.add(id(weight))
