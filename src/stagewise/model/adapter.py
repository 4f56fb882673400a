"""`adapter=lora`: settles what an adapter changes in a model, and has PEFT add it."""

import dataclasses
import json
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import nn

from stagewise.common.extras import library
from stagewise.config.schema import AdapterSpec
from stagewise.config.typed import show
from stagewise.errors import StagewiseError
from stagewise.kernels.products import is_conv1d
from stagewise.model.adapter_targets import Modules, check_targets, is_within, matching, named_targets, peft_pattern
from stagewise.model.peft_folder import KEEPING_THE_BASE, PeftFolder
from stagewise.storage.peft_format import TOKEN_ROWS, adapted_module, has_tokenizer, lora_settings
from stagewise.storage.resolved_model import ResolvedAdapter, stored_adapter
from stagewise.storage.weights import DESCRIPTION

_NEW_ADAPTER = "For another adapter, merge this one with adapter.merge=true, and start from that weights/ folder."
_OPTIONS = ("rank_pattern", "alpha_pattern", "use_dora", "lora_bias", "bias")


class Sketch(NamedTuple):
    """A model before it is adapted."""

    modules: dict[str, Any]
    output: Collection[str] = ()  # layers that get no adapter unless the user names them
    heads: Collection[str] = ()  # modules that are trained whole
    grown: Collection[str] = ()  # tensors whose vocabulary is not the published one
    new_tokens: Sequence[int] = ()
    new: Collection[str] = ()  # modules with a parameter that no file holds

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        owned = ((name, module.named_parameters(recurse=False)) for name, module in self.modules.items())
        return {f"{name}.{attribute}".lstrip("."): value for name, pairs in owned for attribute, value in pairs}


def new_adapter(spec: AdapterSpec, sketch: Sketch) -> ResolvedAdapter:
    trained = _with_tied(
        sketch.modules, [*sketch.heads, *matching(spec.also_train, sketch.modules, "adapter.also_train")]
    )
    return _completed(spec, sketch, *named_targets(spec.targets, sketch.modules, sketch.output), trained)


def adapter_of_folder(
    spec: AdapterSpec, folder: PeftFolder, sketch: Sketch, unchanged: Collection[str]
) -> ResolvedAdapter:
    """Return the adapter that PEFT would make of the folder. Its tensors in `unchanged` equal the model's own."""
    config, modules, tensors, parameters = folder.config, sketch.modules, folder.tensors, sketch.parameters
    _refuse_other_sizes(spec, config["r"], config["lora_alpha"], folder.key)
    adapted = {name: owner.replace(".base_layer", "") for name in tensors if (owner := adapted_module(name))}
    whole = {name: name.rpartition(".")[0] for name in tensors if name not in adapted}
    for name in {*adapted.values(), *whole.values()} - modules.keys():
        raise StagewiseError(
            f"{folder.key} is for another model: this one has no module '{name}'. "
            "Give the model that it was trained on."
        )
    owners = {owner for name, owner in adapted.items() if TOKEN_ROWS not in name}
    named = [name for name in parameters if _ends_with(name, config["target_parameters"])]
    weights = [name for name in named if name.rpartition(".")[0] in owners]
    targets = [name for name in modules if name in owners - {weight.rpartition(".")[0] for weight in weights}]

    saved = [name for name in modules if _ends_with(name, config["modules_to_save"])]
    # The folder may adapt a pretrained part of the head instead, as ModernBERT's.
    heads = [head for head in sketch.heads if head in sketch.new or not any(is_within(name, [head]) for name in owners)]
    saved = _outermost([*heads, *(owner for owner in whole.values() if is_within(owner, saved))])
    ours = stored_adapter(json.loads((folder.path / DESCRIPTION).read_bytes())) if folder.is_ours else None
    # PEFT trains a copy of each saved module, which shares no weight with another unless it is told to.
    stays_tied = config.get("ensure_weight_tying") or (ours and not ours.untied)
    untied = [] if stays_tied else _tied_within(saved, parameters)
    also = _with_tied(modules, matching(spec.also_train, modules, "adapter.also_train"))
    trained = _outermost([*(_with_tied(modules, saved) if stays_tied else saved), *also])

    options = {name: config[name] for name in _OPTIONS if config.get(name) and config[name] != "none"}
    frozen = [name for name, owner in whole.items() if not (is_within(owner, trained) or name in unchanged)]
    init = config["init_lora_weights"]
    has_lasting_effects = init == "mica" or init not in KEEPING_THE_BASE
    adapter = _completed(
        dataclasses.replace(spec, dropout=config["lora_dropout"] if spec.dropout is None else spec.dropout),
        sketch,
        targets,
        weights,
        trained,
        rank=config["r"],
        alpha=config["lora_alpha"],
        use_rslora=bool(config.get("use_rslora")),
        tokens=_tokens_of(folder, [owner for name, owner in adapted.items() if TOKEN_ROWS in name], modules),
        replaced=tuple(name for name in frozen if not ("bias" in options and name.endswith(".bias"))),
        untied=tuple(untied),
        options=options,
        initialisation={
            key: config[key] for key in ("init_lora_weights", "loftq_config") if has_lasting_effects and config.get(key)
        },
        tokenizer=str(folder.path) if has_tokenizer(folder.path) else None,
        vocabulary=modules[""].config.get_text_config().vocab_size if sketch.grown and not sketch.new_tokens else None,
    )
    brought = {id(parameters[name]) for name in whole if name in parameters and name not in untied}
    for name in () if sketch.new_tokens else sketch.grown:
        if name not in whole and (name in untied or id(parameters[name]) not in brought):
            raise StagewiseError(
                f"{folder.key} has another vocabulary than the model, but no {name} for it. Save the adapter with "
                "save_embedding_layers=True, or give the resized model as model.name."
            )
    _refuse_other_targets(spec, adapter, sketch, folder.key)
    return adapter


def _ends_with(name: str, ends: Sequence[str] | None) -> bool:
    return any(f".{name}".endswith(f".{end}") for end in ends or ())


def _tied_within(saved: Sequence[str], parameters: dict[str, nn.Parameter]) -> list[str]:
    """Return the parameters of the saved modules that they share with another module."""

    def is_shared(name: str, module: str) -> bool:
        return any(value is parameters[name] and not is_within(other, [module]) for other, value in parameters.items())

    return [name for module in saved for name in parameters if is_within(name, [module]) and is_shared(name, module)]


def _tokens_of(folder: PeftFolder, layers: Sequence[str], modules: dict[str, Any]) -> dict[str, list[int]]:
    """Return the trained rows of these layers, and of those that are tied to them."""
    given, tokens = folder.config["trainable_token_indices"], dict[str, list[int]]()
    for name in layers:
        by_layer: dict[str, list[int]] = given if isinstance(given, dict) else {name: given}
        rows = next((rows for end, rows in by_layer.items() if _ends_with(name, [end])), None)
        if not rows or not all(0 <= row < len(modules[name].weight) for row in rows):
            raise folder.refusal("trainable_token_indices", f"which are no rows of '{name}'. Give its own model.")
        tokens = dict.fromkeys(_with_tied(modules, [name]), rows) | tokens | {name: rows}
    return tokens


def _completed(
    spec: AdapterSpec, sketch: Sketch, targets: list[str], parameters: list[str], trained: list[str], **fields: Any
) -> ResolvedAdapter:
    """Return the adapter with all that follows from its targets. `fields` are those that a PEFT folder gives."""
    modules = sketch.modules
    targets, parameters = ([name for name in names if not is_within(name, trained)] for names in (targets, parameters))
    if not (targets or parameters):
        raise StagewiseError(
            "adapter=lora finds no linear layer but the output. Name modules with adapter.targets=[NAME], or train "
            "the model's own weights with adapter=none."
        )
    check_targets(targets, modules, are_given=bool(spec.weights))
    changing = [name for name, module in modules.items() if _has_statistics(module) and not is_within(name, targets)]
    transposed = [name for name in targets if is_conv1d(modules[name]) or isinstance(modules[name], nn.Embedding)]
    transposed += [name for name in parameters if getattr(modules[name.rpartition(".")[0]], "is_transposed", False)]
    adapter = ResolvedAdapter(
        spec.rank,
        spec.alpha,
        spec.dropout or 0.0,
        tuple(targets),
        tuple(trained),
        # PEFT matches a saved module's name against the end of every other module's name.
        tuple(_outermost([name for name in modules if name and name.endswith((*trained, *changing))])),
        tuple(transposed),
        peft_pattern(targets, modules),
        parameters=tuple(parameters),
    )
    adapter = _with_new_tokens(dataclasses.replace(adapter, **fields), sketch)
    _check(spec, adapter, modules)
    return adapter


def _with_new_tokens(adapter: ResolvedAdapter, sketch: Sketch) -> ResolvedAdapter:
    """Bring the grown tensors along, and train the new tokens' rows in those that nothing else trains."""
    if not sketch.new_tokens:
        return adapter
    frozen = [name for name in sketch.grown if not is_within(name, adapter.trained)]
    layers = [name.removesuffix(".weight") for name in frozen if name.endswith(".weight")]
    if any(name in adapter.targets for name in layers):  # PEFT cannot wrap a layer twice, and LoRA reaches every row
        layers = []
    tokens = {name: list(dict.fromkeys([*adapter.tokens.get(name, ()), *sketch.new_tokens])) for name in layers}
    replaced = tuple(dict.fromkeys([*adapter.replaced, *frozen]))
    return dataclasses.replace(adapter, tokens=adapter.tokens | tokens, replaced=replaced)


def inherit_adapter(spec: AdapterSpec, stored: ResolvedAdapter, sketch: Sketch) -> ResolvedAdapter:
    """Return the adapter of the weights that a run starts from. Only its dropout can change."""
    modules = sketch.modules
    _refuse_other_sizes(spec, stored.rank, stored.alpha, "the stored adapter")
    if named := matching(spec.also_train, modules, "adapter.also_train"):
        wanted = [*_with_tied(modules, [*sketch.heads, *named]), *(stored.trained if spec.weights else ())]
        added = [name for name in named if not is_within(name, stored.trained)]
        for name in [*added, *(name for name in stored.trained if not is_within(name, wanted))][:1]:
            raise StagewiseError(
                f"adapter.also_train={show(spec.also_train)}, but the stored adapter was trained "
                f"{'without' if added else 'with'} '{name}'. Drop adapter.also_train. {_NEW_ADAPTER}"
            )
    _refuse_other_targets(spec, stored, sketch, "the stored adapter")
    adapter = stored if spec.dropout is None else dataclasses.replace(stored, dropout=spec.dropout)
    _check(spec, adapter, modules)
    return adapter


def _refuse_other_sizes(spec: AdapterSpec, rank: int, alpha: float, owner: str) -> None:
    for key, was in (("rank", rank), ("alpha", alpha)):
        value = getattr(spec, key)
        gives_way = (spec.weights or spec.kind == "none") and value == getattr(AdapterSpec(), key)
        if value != was and not gives_way:
            raise StagewiseError(f"adapter.{key}={value:g}, but {owner} has {was:g}. Set adapter.{key}={was:g}.")


def _refuse_other_targets(spec: AdapterSpec, adapter: ResolvedAdapter, sketch: Sketch, owner: str) -> None:
    if not spec.targets:
        return
    named = {name for names in named_targets(spec.targets, sketch.modules, sketch.output) for name in names}
    stored = {*adapter.targets, *adapter.parameters}
    for name in sorted({name for name in named if not is_within(name, adapter.trained)} ^ stored)[:1]:
        how = "also adapts" if name in stored else "does not adapt"
        raise StagewiseError(
            f"adapter.targets={show(spec.targets)}, but {owner} {how} '{name}'. Drop adapter.targets. {_NEW_ADAPTER}"
        )


def _check(spec: AdapterSpec, adapter: ResolvedAdapter, modules: dict[str, Any]) -> None:
    if adapter.dropout and adapter.parameters:
        raise StagewiseError(f"adapter.dropout={adapter.dropout:g}, but PEFT has none for fused experts. Set it to 0.")
    if not spec.merge:
        return
    targets = [name for name in adapter.targets if name in modules]
    if adapter.options.get("lora_bias") and (name := next((n for n in targets if modules[n].bias is None), None)):
        raise StagewiseError(f"adapter.merge=true, but the adapter's lora_bias has no place in '{name}'. Drop it.")
    if hasattr(modules.get(""), "all_tied_weights_keys"):  # a pretrained model's config can untie its weights
        return
    uses = Counter(id(parameter) for module in modules.values() for parameter in module.parameters(recurse=False))
    for name in (*targets, *(name.rpartition(".")[0] for name in adapter.untied)):
        if any(uses[id(parameter)] > 1 for parameter in modules[name].parameters(recurse=False)):
            raise StagewiseError(
                f"adapter.merge=true would change the weight of '{name}', which another layer shares. "
                "Leave it out of adapter.targets, or drop adapter.merge."
            )


def adapt(root: nn.Module, adapter: ResolvedAdapter) -> None:
    """Add the adapter in place. `root` is the model, or holds one of its layers under that layer's full name."""
    modules: dict[str, Any] = dict(root.named_modules())
    for owner, _, attribute in (name.rpartition(".") for name in adapter.untied):
        setattr(modules[owner], attribute, nn.Parameter(getattr(modules[owner], attribute).detach().clone()))
    targets = [name for name in adapter.targets if name in modules]
    if targets or any(name.rpartition(".")[0] in modules for name in adapter.parameters):
        peft, tokens = library("peft"), {name: rows for name, rows in adapter.tokens.items() if name in modules}
        here = {"target_modules": peft_pattern(targets, modules), "trainable_token_indices": tokens or None}
        with warnings.catch_warnings(action="ignore"):  # PEFT warns of settings that it corrects by itself
            peft.inject_adapter_in_model(peft.LoraConfig(**lora_settings(adapter) | here), root)
    else:
        root.requires_grad_(False)
    known = set(modules.values())
    for module in root.modules():
        if module not in known and hasattr(type(module), "get_base_layer"):
            vars(module)["is_stagewise_adapter"] = True
    for name, parameter in root.named_parameters():
        if adapter.options.get("bias") == "all" and name.endswith(".bias"):
            parameter.requires_grad_(True)
        if adapter.initialisation.get("init_lora_weights") == "mica" and ".lora_B." in name:  # MiCA trains only A
            parameter.requires_grad_(False)
    for name in modules.keys() & adapter.trained:
        modules[name].requires_grad_(True)
    for module in modules.values():
        if isinstance(module, nn.TransformerEncoderLayer):  # its fast path reads the weights, and would skip adapters
            module.register_forward_pre_hook(_keep_off_the_fast_path)


def _keep_off_the_fast_path(module: nn.Module, inputs: Any) -> None:
    pass


def _has_statistics(module: nn.Module) -> bool:
    """Tell whether training changes the module without gradients. It never calls an image encoder on text."""
    return getattr(module, "running_mean", None) is not None and not vars(module).get("reads_no_text")


def _with_tied(modules: Modules, trained: Sequence[str]) -> list[str]:
    """Add the modules that are tied to a trained one, since training either changes both."""
    ids = {id(parameter) for name in trained for parameter in modules[name].parameters()}
    tied = [name for name, module in modules.items() if ids & set(map(id, module.parameters(recurse=False)))]
    return _outermost([*trained, *tied])


def _outermost(names: Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if not is_within(name.rpartition(".")[0], names)]
