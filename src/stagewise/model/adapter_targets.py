"""Finds the modules and the experts that `adapter.targets` means, and names them as PEFT wants them."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from stagewise._compat.modules import saved_tensors_of
from stagewise.config.typed import show
from stagewise.errors import StagewiseError, suggest
from stagewise.kernels.products import is_fused_experts, is_linear

Modules = Mapping[str, nn.Module]
_ALL_LINEAR = "all-linear"  # PEFT's word for the default
# Their weights are read by the module above them, which never calls them, so an adapter would do nothing.
_NEVER_CALLED = {"MultiheadAttention": ("out_proj",), "Mixer": ("dt_proj", "out_proj", "conv1d")}
# What each expert's matrices are called in files, by the name of the parameter that transformers stacks them in.
_FUSED_FROM = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("down_proj", "w2")}


def named_targets(patterns: Sequence[str], modules: Modules, output: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the modules, and the fused experts' parameters. Those count once a pattern names nothing but them."""
    plain = {name: module for name, module in modules.items() if not is_fused_experts(module)}
    experts = {
        f"{name}.{attribute}": [name, *(f"{name}.{end}" for end in (attribute, *_FUSED_FROM.get(attribute, ())))]
        for name in (name for name in modules if name not in plain)
        for attribute, weight in modules[name].named_parameters(recurse=False)
        if weight.dim() == 3
    }

    def experts_of(*given: str) -> list[str]:
        return [name for name, aliases in experts.items() if any(_matches(a, p) for a in aliases for p in given)]

    only = [one for one in patterns if experts_of(one) and not any(_matches(name, one) for name in plain)]
    named = matching([one for one in patterns if one not in (*only, _ALL_LINEAR)], plain, "adapter.targets")
    default = _all_linear(modules, output) if not patterns or _ALL_LINEAR in patterns else []
    wanted = {*named, *default}
    return [name for name in modules if name in wanted], experts_of(*patterns) if only else []


def _all_linear(modules: Modules, output: Collection[str]) -> list[str]:
    names = [name for name, module in modules.items() if is_linear(module) and name not in output]
    return [name for name in names if not _is_never_called(name, modules) and _gives_its_product(modules[name])]


def _gives_its_product(module: nn.Module) -> bool:
    """Return False for transformers' routers and grouped projections, which are a `Linear` only by their class."""
    if not (isinstance(module, nn.Linear) and type(module).__module__.startswith("transformers.")):
        return True
    try:
        with torch.no_grad():
            result = module(module.weight.new_zeros(2, 3, module.in_features))
    except Exception:
        return False
    return isinstance(result, Tensor) and result.shape == (2, 3, module.out_features)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def matching(patterns: Sequence[str], modules: Modules, key: str) -> list[str]:
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in modules):
            ends = dict.fromkeys(name.rpartition(".")[2] for name, part in modules.items() if saved_tensors_of(part))
            raise StagewiseError(
                f"{key}={show(patterns)}: the model has no module '{pattern}'. {suggest(pattern, ends)}"
            )
    return [name for name in modules if name and any(_matches(name, pattern) for pattern in patterns)]


def is_within(name: str, parents: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def _is_never_called(name: str, modules: Modules) -> bool:
    parent, _, last = name.rpartition(".")
    kind = type(modules.get(parent))
    is_known = kind.__module__.startswith(("torch.", "transformers."))
    return is_known and any(kind.__name__.endswith(end) and last in children for end, children in _NEVER_CALLED.items())


def check_targets(targets: Sequence[str], modules: Modules, are_given: bool) -> None:
    """Refuse what LoRA cannot adapt. Targets that a PEFT folder gives may be without effect, as in PEFT."""
    for name in targets:
        module = modules[name]
        is_convolution = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups == 1
        if not (is_linear(module) or is_convolution or isinstance(module, nn.Embedding)):
            raise StagewiseError(
                f"adapter.targets: '{name}' is a {type(module).__name__}, and LoRA adapts linear layers, embeddings "
                "and convolutions without groups. Name those inside it, or put it in adapter.also_train."
            )
        if _is_never_called(name, modules) and not are_given:
            raise StagewiseError(f"adapter.targets: '{name}' is never called, so an adapter would do nothing. Drop it.")
        if not _gives_its_product(module):
            raise StagewiseError(
                f"adapter.targets: '{name}' is a {type(module).__name__}, which does more than multiply by its weight. "
                "Drop it, or put it in adapter.also_train."
            )


def _end(name: str, length: int) -> str:
    return ".".join(name.split(".")[-length:])


def peft_pattern(targets: Sequence[str], modules: Modules) -> list[str] | str:
    """Return PEFT's `target_modules`. It matches a list by suffix, so use a regex if another module ends alike."""
    choices = [sorted({_end(name, 1) for name in targets}), list(targets)]
    # PEFT takes a bare `down_proj` for the fused experts too, wraps those, and so changes their weights' names.
    if any(map(is_fused_experts, modules.values())):
        fused = {end for ends in _FUSED_FROM.values() for end in ends}
        choices[0] = sorted({_end(name, 2 if _end(name, 1) in fused else 1) for name in targets})
    # On a vision wrapper's text model alone, PEFT would match the ends, and then load none of the adapter's tensors.
    if any(vars(module).get("reads_no_text") for module in modules.values()):
        del choices[0]
    for ends in choices:
        dotted = tuple(f".{end}" for end in ends)
        if {name for name in modules if f".{name}".endswith(dotted)} == set(targets):
            return ends
    return "|".join(map(re.escape, targets))
