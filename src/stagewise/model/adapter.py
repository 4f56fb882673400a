"""`adapter=lora`: finds the modules that the config means, and has PEFT adapt them."""

import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from stagewise._compat.modules import saved_tensors_of
from stagewise.common.extras import library
from stagewise.config.schema import AdapterSpec
from stagewise.config.typed import show
from stagewise.errors import StagewiseError, suggest
from stagewise.kernels.products import is_conv1d, is_fused_experts, is_linear
from stagewise.storage.peft_format import adapted_module, lora_settings, open_adapter
from stagewise.storage.resolved_model import ResolvedAdapter

Modules = Mapping[str, nn.Module]
# Their weights are read by the module above them, which never calls them, so an adapter would do nothing.
_NEVER_CALLED = {"MultiheadAttention": ("out_proj",), "Mixer": ("dt_proj", "out_proj", "conv1d")}
_NEW_ADAPTER = "For another adapter, merge this one with adapter.merge=true, and start from that weights/ folder."
_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def resolve_adapter(
    spec: AdapterSpec, modules: Modules, output: Collection[str], heads: Collection[str]
) -> ResolvedAdapter:
    """Choose the modules to adapt. `output` gets no adapter unless the user names it; `heads` are trained whole."""
    rank, alpha, use_rslora, also_train = spec.rank, spec.alpha, False, list(spec.also_train)
    targets = _matching(spec.targets, modules, "adapter.targets")
    if spec.weights:
        config, tensors = open_adapter(spec.weights)
        rank, alpha, use_rslora = config["r"], config["lora_alpha"], bool(config.get("use_rslora"))
        _refuse_other_sizes(spec, rank, alpha, f"adapter.weights={spec.weights}")
        key = f"adapter.weights={spec.weights} is for another model"
        targets = list(dict.fromkeys(filter(None, map(adapted_module, tensors))))
        whole = [name.rpartition(".")[0] for name in tensors if not adapted_module(name)]
        for name in {*targets, *whole} - modules.keys():
            raise StagewiseError(f"{key}: this one has no module '{name}'. Give the model that it was trained on.")
        heads = [*heads, *whole]
    trained = _with_tied(modules, [*heads, *_matching(also_train, modules, "adapter.also_train")])
    targets = targets or _all_linear(modules, output)
    targets = [name for name in targets if not _is_within(name, trained)]
    _check_targets(spec, targets, modules)
    changing = [name for name, module in modules.items() if _has_statistics(module) and not _is_within(name, targets)]
    # PEFT matches a saved module's name against the end of every other module's name.
    saved = [name for name in modules if name and name.endswith((*trained, *changing))]
    transposed = [name for name in targets if is_conv1d(modules[name]) or isinstance(modules[name], nn.Embedding)]
    adapter = ResolvedAdapter(
        rank,
        alpha,
        spec.dropout,
        tuple(targets),
        tuple(trained),
        tuple(name for name in saved if not _is_within(name.rpartition(".")[0], saved)),
        tuple(transposed),
        _pattern(targets, modules),
        use_rslora,
    )
    if spec.weights:
        _refuse_other_targets(spec, adapter, modules, output, f"adapter.weights={spec.weights}")
    return adapter


def inherit_adapter(
    spec: AdapterSpec, stored: ResolvedAdapter, modules: Modules, output: Collection[str], heads: Collection[str]
) -> ResolvedAdapter:
    """Return the adapter of the weights that a run starts from. Only its dropout can change."""
    _refuse_other_sizes(spec, stored.rank, stored.alpha, "the stored adapter")
    if named := _matching(spec.also_train, modules, "adapter.also_train"):
        wanted = _with_tied(modules, [*heads, *named, *(stored.trained if spec.weights else ())])
        added = [name for name in named if not _is_within(name, stored.trained)]
        for name in [*added, *(name for name in stored.trained if not _is_within(name, wanted))][:1]:
            raise StagewiseError(
                f"adapter.also_train={show(spec.also_train)}, but the stored adapter was trained "
                f"{'without' if added else 'with'} '{name}'. Drop adapter.also_train. {_NEW_ADAPTER}"
            )
    _refuse_other_targets(spec, stored, modules, output, "the stored adapter")
    if spec.merge:
        _refuse_merging_shared([name for name in stored.targets if name in modules], modules)
    return dataclasses.replace(stored, dropout=spec.dropout) if spec.kind != "none" or spec.dropout else stored


def _refuse_other_sizes(spec: AdapterSpec, rank: int, alpha: float, owner: str) -> None:
    for key, was in (("rank", rank), ("alpha", alpha)):
        value = getattr(spec, key)
        gives_way = (spec.weights or spec.kind == "none") and value == getattr(AdapterSpec(), key)
        if value != was and not gives_way:
            raise StagewiseError(f"adapter.{key}={value:g}, but {owner} has {was:g}. Set adapter.{key}={was:g}.")


def _refuse_other_targets(
    spec: AdapterSpec, adapter: ResolvedAdapter, modules: Modules, output: Collection[str], owner: str
) -> None:
    if not spec.targets:
        return
    named, stored = _matching(spec.targets, modules, "adapter.targets") or _all_linear(modules, output), adapter.targets
    for name in sorted({name for name in named if not _is_within(name, adapter.trained)} ^ {*stored})[:1]:
        how = "also adapts" if name in stored else "does not adapt"
        raise StagewiseError(
            f"adapter.targets={show(spec.targets)}, but {owner} {how} '{name}'. Drop adapter.targets. {_NEW_ADAPTER}"
        )


def _refuse_merging_shared(targets: Sequence[str], modules: Modules) -> None:
    uses = Counter(id(parameter) for module in modules.values() for parameter in module.parameters(recurse=False))
    for name in targets:
        if uses[id(modules[name].weight)] > 1:
            raise StagewiseError(
                f"adapter.merge=true would change the weight of '{name}', which another layer shares. "
                "Leave it out of adapter.targets, or drop adapter.merge."
            )


def adapt(root: nn.Module, adapter: ResolvedAdapter) -> None:
    """Add the adapter in place. `root` is the model, or holds one of its layers under that layer's full name."""
    modules: dict[str, Any] = dict(root.named_modules())
    targets = [name for name in adapter.targets if name in modules]
    if targets:
        peft = library("peft")
        config = peft.LoraConfig(**lora_settings(adapter) | {"target_modules": _pattern(targets, modules)})
        with warnings.catch_warnings(action="ignore"):  # PEFT warns of settings that it corrects by itself
            peft.inject_adapter_in_model(config, root)
    else:
        root.requires_grad_(False)
    for name in targets:
        vars(root.get_submodule(name))["is_stagewise_adapter"] = True
    for name in modules.keys() & adapter.trained:
        modules[name].requires_grad_(True)
    for module in modules.values():
        if isinstance(module, nn.TransformerEncoderLayer):  # its fast path reads the weights, and would skip adapters
            module.register_forward_pre_hook(_keep_off_the_fast_path)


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


def _keep_off_the_fast_path(module: nn.Module, inputs: Any) -> None:
    pass


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def _matching(patterns: Sequence[str], modules: Modules, key: str) -> list[str]:
    if tuple(patterns) == ("all-linear",):  # PEFT's word for the default
        return []
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in modules):
            ends = dict.fromkeys(name.rpartition(".")[2] for name, part in modules.items() if saved_tensors_of(part))
            raise StagewiseError(
                f"{key}={show(patterns)}: the model has no module '{pattern}'. {suggest(pattern, ends)}"
            )
    return [name for name in modules if name and any(_matches(name, pattern) for pattern in patterns)]


def _is_within(name: str, parents: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def _is_never_called(name: str, modules: Modules) -> bool:
    parent, _, last = name.rpartition(".")
    kind = type(modules.get(parent))
    is_known = kind.__module__.startswith(("torch.", "transformers."))
    return is_known and any(kind.__name__.endswith(end) and last in children for end, children in _NEVER_CALLED.items())


def _has_statistics(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None


def _with_tied(modules: Modules, trained: Sequence[str]) -> list[str]:
    """Add the modules that are tied to a trained one, since training either changes both."""
    ids = {id(parameter) for name in trained for parameter in modules[name].parameters()}
    tied = [name for name, module in modules.items() if ids & set(map(id, module.parameters(recurse=False)))]
    names = list(dict.fromkeys([*trained, *tied]))
    return [name for name in names if not _is_within(name.rpartition(".")[0], names)]


def _check_targets(spec: AdapterSpec, targets: Sequence[str], modules: Modules) -> None:
    if not targets:
        raise StagewiseError(
            "adapter=lora finds no linear layer but the output. Name modules with adapter.targets=[NAME], or train "
            "the model's own weights with adapter=none."
        )
    for name in targets:
        module = modules[name]
        is_convolution = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups == 1
        if not (is_linear(module) or is_convolution or isinstance(module, nn.Embedding)):
            raise StagewiseError(
                f"adapter.targets: '{name}' is a {type(module).__name__}, and LoRA adapts linear layers, embeddings "
                "and convolutions without groups. Name those inside it, or put it in adapter.also_train."
            )
        if _is_never_called(name, modules):
            raise StagewiseError(f"adapter.targets: '{name}' is never called, so an adapter would do nothing. Drop it.")
        if not _gives_its_product(module):
            raise StagewiseError(
                f"adapter.targets: '{name}' is a {type(module).__name__}, which does more than multiply by its weight. "
                "Drop it, or put it in adapter.also_train."
            )
    if spec.merge:
        _refuse_merging_shared(targets, modules)


def _end(name: str, length: int) -> str:
    return ".".join(name.split(".")[-length:])


def _pattern(targets: Sequence[str], modules: Modules) -> list[str] | str:
    """Return PEFT's `target_modules`. It matches a list by suffix, so use a regex if another module ends alike."""
    choices = [sorted({_end(name, 1) for name in targets}), list(targets)]
    # PEFT takes a bare `down_proj` for the fused experts too, wraps those, and so changes their weights' names.
    if any(map(is_fused_experts, modules.values())):
        choices[0] = sorted({_end(name, 2 if _end(name, 1) in _OF_EXPERTS else 1) for name in targets})
    for ends in choices:
        dotted = tuple(f".{end}" for end in ends)
        if {name for name in modules if f".{name}".endswith(dotted)} == set(targets):
            return ends
    return "|".join(map(re.escape, targets))
