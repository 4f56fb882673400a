"""Finds the weights of a language model's encoders for images and sounds, which text alone never reaches."""

from collections import Counter

from torch import nn

from stagewise.storage.resolved_model import ResolvedModel


def freeze_unused(model: nn.Module, resolved: ResolvedModel) -> frozenset[str]:
    """Freeze the large weights that the data never reaches, and return their names. An adapter's own ones stay."""
    if not resolved.only_text:
        return frozenset()
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    unused = {
        f"{path}.{attribute}": weight
        for path, module in model.named_modules()
        if vars(module).get("is_never_called_on_text")
        for attribute, weight in module.named_parameters(recurse=False)
        if weight.dim() > 1 and weight.numel() and weight.is_floating_point() and uses[id(weight)] == 1
        if not (resolved.adapter and weight.requires_grad)
    }
    for weight in unused.values():
        weight.requires_grad_(False)
    return frozenset(unused)
