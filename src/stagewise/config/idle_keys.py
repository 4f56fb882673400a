"""Refuses a value that differs from the one that `from_run` gave, and that would change nothing."""

import re
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stagewise.config.actions import Scope
from stagewise.config.inherited import Inheritance, is_shipped
from stagewise.config.instantiate import targets
from stagewise.config.keys import flat_keys
from stagewise.config.schema import DataSpec, Spec
from stagewise.config.typed import field_types, show
from stagewise.errors import StagewiseError

_SPLITS = ("train", "val", "predict")
_ONLY_TRAINING = (
    *("model.freeze", "model.adamw_lr", "model.partial_weights", "adapter.dropout", "data.shuffle", "data.sampler"),
)
_ONLY_WITH_TARGETS = ("model.loss", "model.reduction", "metrics")
_OF_THE_ADAPTER = ("adapter.rank", "adapter.alpha", "adapter.targets", "adapter.also_train")
_FOR_PROMPTS = ("data.path", "data.encoding", "data.batch_size", "data.columns", "data.ignore_columns")
_OF_THE_TEMPLATE = ("data.template", "data.template_kwargs")
# Keys of the shipped formats. The first are fitted in training, and are part of the model from then on.
_FITTED = ("task", "ignore", "numeric", "categorical", "text", "images", "size", "channels")
_FOR_PREDICTIONS = ("probabilities",)


def refuse_idle_keys(spec: Spec, written: dict[str, Any], inheritance: Inheritance) -> None:
    """Refuse changed keys that would have no effect. `written` is the config before it was resolved."""
    for key, value in inheritance.changed.items():
        section = key.partition(".")[0]
        if section in inheritance.replaced and key != "model.name":
            continue
        if section == "adapter" and spec.adapter.kind == "none" and not written["adapter"].get(key.partition(".")[2]):
            continue  # it went with the adapter
        if section == "data":
            why = _why_idle_in_data(key, spec, written, inheritance)
        else:
            why = _why_idle_elsewhere(key, spec, inheritance)
        if why := why or _why_idle_in_action(key, spec):
            raise StagewiseError(f"{key}={show(value)} would change nothing with from_run={inheritance.given}: {why}")
    if not spec.action_traits.needs_trained_model and "data" not in inheritance.replaced:
        _refuse_old_validation_files(spec, written, inheritance)


def _is_under(key: str, sections: tuple[str, ...]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _why_idle_in_action(key: str, spec: Spec) -> str | None:
    traits = spec.action_traits
    is_dropout = re.fullmatch(r"model\.config\..*(dropout|pdrop|layerdrop|drop_path).*", key) or (
        key.startswith("model.") and key.endswith(".dropout") and _has_known_layers(spec)
    )
    if traits.needs_trained_model and (_is_under(key, _ONLY_TRAINING) or is_dropout):
        return f"it is for training, not for action={spec.action}. Drop it."
    if not traits.needs_targets and _is_under(key, _ONLY_WITH_TARGETS):
        return f"action={spec.action} scores nothing. Drop it, or use action=evaluate."
    return None


def _has_known_layers(spec: Spec) -> bool:
    """Return whether all layers are torch's or stagewise's, and so draw no random numbers outside training."""
    paths = [str(path) for _, path in targets([spec.model.layers, spec.model.module], "model")]
    return all(path.startswith(("stagewise.", "torch.nn.")) for path in paths)


def _why_idle_elsewhere(key: str, spec: Spec, inheritance: Inheritance) -> str | None:
    traits, run = spec.action_traits, inheritance.run
    if key == "seed" and traits.generates:
        return None if spec.generate.temperature else "nothing is drawn at generate.temperature=0. Raise that."
    if key.startswith("metrics.") and traits.trains and not spec.data.val:
        return "there is no data.val to score. Add data.val_path=FILE."
    if (
        key == "model.frozen_dtype"
        and not traits.needs_trained_model
        and not (spec.model.freeze or spec.adapter.kind != "none")
    ):
        return "no weight is frozen. Add adapter=lora, or drop it."
    is_our_loss = str((spec.model.loss or {}).get("_target_")).startswith("stagewise.")
    if key == "model.reduction" and spec.model.reduction in ("mean", "sum") and is_our_loss:
        return "it describes a loss of your own, and this one is known to be a mean. Drop it."
    if not inheritance.keeps_weights:
        return None
    if key == "seed" and traits.needs_trained_model:
        is_fixed = _has_known_layers(spec) and is_shipped(getattr(spec.data, spec.main_split or "train"))
        return f"action={spec.action} draws no random numbers here. Drop it." if is_fixed else None
    if key == "model.new_tokens" and not set(spec.model.new_tokens) - set(
        inheritance.stored["model"].get("new_tokens", ())
    ):
        return "the run's own tokens stay, and this adds none. Drop it."
    if (
        key in ("model.name", "model.revision")
        and getattr(spec.model, key.partition(".")[2])
        and "frozen" not in run.description
    ):
        return "the run's weights replace all of that model's. To use the model's own, add model.weights=null."
    if run.has_adapter and spec.adapter.kind != "none" and _is_under(key, _OF_THE_ADAPTER):
        return "the adapter is trained already. Drop it. For a new adapter on the base model, give no from_run."
    if key == "adapter.kind" and not run.has_adapter and traits.needs_trained_model and not spec.adapter.weights:
        return "the run has no adapter, and a new one adds nothing. Drop it, or add adapter.weights=FOLDER."
    return None


def _why_idle_in_data(key: str, spec: Spec, written: dict[str, Any], inheritance: Inheritance) -> str | None:
    traits, (_, name, *inner) = spec.action_traits, key.split(".")
    if traits.generates and _is_under(key, _OF_THE_TEMPLATE):
        return None
    if traits.scope is Scope.WEIGHTS:
        return f"action={spec.action} reads no data. Drop it."
    if traits.converses:
        return f"action={spec.action} reads its prompts from standard input. Drop it, or use action=generate."
    if traits.generates and not _is_under(key, _FOR_PROMPTS):
        return f"action={spec.action} reads only the prompts in data.path. Drop it."
    if traits.generates:
        return None if spec.generate.prompt is None else "generate.prompt is the one prompt. Drop one of them."
    opened = [spec.main_split] if traits.needs_trained_model else ["train", "val"]
    if name in _SPLITS:
        stored = dict(flat_keys(inheritance.stored)).get(key)
        if name not in opened and (inheritance.keeps_weights or name != "train") and (inner or name != "predict"):
            return f"action={spec.action} reads data.{opened[0]}. Change that."
        if name == "predict" and not inner and "predict" not in traits.splits:
            return "it is for action=predict. Drop it."
        if is_shipped(written["data"][name]) and (inner == ["split"] or str(stored).startswith("${")):
            return f"the run has it as {stored}, and it must fit the other splits. Set a key of `data` itself."
        return None
    if name == "batch_axis" and is_shipped(written["data"]["train"]) and not spec.data.collate:
        return "this format has its samples on the first axis. Drop it."
    if name in field_types(DataSpec):
        return None
    if not _is_read(name, [written["data"][split] for split in opened], written):
        return f"data.{opened[0]}, which action={spec.action} reads, does not use it. Drop it, or choose other data."
    return _why_idle_in_format(name, spec, inheritance) if is_shipped(written["data"]["train"]) else None


def _is_read(name: str, nodes: list[Any], written: dict[str, Any]) -> bool:
    """Return whether these datasets or the rest of the config refer to `data.NAME`, also through other keys."""
    data = written["data"]
    readers = [*nodes, *(data[key] for key in field_types(DataSpec) if key not in _SPLITS and key in data)]
    text, found = str([readers, *(value for key, value in written.items() if key != "data")]), set[str]()
    while more := set(re.findall(r"\$\{(?:data\.|\.+)(\w+)", text)) - found:
        found, text = found | more, str([data.get(key) for key in more])
    return name in found


def _why_idle_in_format(name: str, spec: Spec, inheritance: Inheritance) -> str | None:
    traits, train = spec.action_traits, spec.data.train or {}
    if name in _FOR_PREDICTIONS and not traits.writes_outputs:
        return "it is for action=predict. Drop it."
    if name in ("size", "channels") and spec.model.name:
        return "a pretrained model's image processor decides that. Drop it."
    if not traits.needs_trained_model:
        if name == "val_fraction" and train.get("val_path"):
            return "data.val_path is the validation data. Add data.val_path=null."
        return (
            "there is no data.val. Drop it."
            if name == "val_path" and train.get("val_path") and not spec.data.val
            else None
        )
    if name == "weights":
        return "it mixes the rows that are trained on. Drop it."
    if name in _FITTED and spec.model.weights:
        return "the model needs its data read as in training. Drop it, or train a new model."
    if name == "val_fraction" or (name == "val_path" and not traits.scores):
        return f"the run has chosen its held-out part. To run action={spec.action} on another file, give data.path."
    is_for_targets = name == "train_on" or (name == "target" and "input" in train)
    if is_for_targets and not traits.needs_targets:
        return f"action={spec.action} reads no targets. Drop it."
    return "the classes' names are for action=predict. Drop it." if name == "classes" and traits.scores else None


def _refuse_old_validation_files(spec: Spec, written: dict[str, Any], inheritance: Inheritance) -> None:
    """Refuse new training files beside old validation files. Only the user knows what should replace those."""
    if not (spec.data.val and any(key.startswith("data.") for key in inheritance.changed)):
        return
    try:
        old: Any = OmegaConf.to_container(OmegaConf.create({**written, **inheritance.stored}).data, resolve=True)
    except OmegaConfBaseException:  # it refers to keys that this config lacks
        return
    training = set(_files(spec.data.train).values())
    if not training - set(_files(old.get("train")).values()):
        return
    for key, file in _files(spec.data.val).items():
        as_written = str(dict(flat_keys(written["data"]["val"])).get(key))
        names = [*re.findall(r"\$\{(data\.[\w.]+)\}", as_written), f"data.val.{key}"]
        if file in _files(old.get("val")).values() and file not in training and not inheritance.typed & set(names):
            raise StagewiseError(
                f"data.train has new files, but data.val would still read {file}, as from_run={inheritance.given} did. "
                f"Add {names[0]}=FILE, which may be that one, or data.val=null."
            )


def _files(node: object) -> dict[str, str]:
    leaves = [(key, item) for key, value in flat_keys(node) for item in (value if isinstance(value, list) else [value])]
    return {key: item for key, item in leaves if key != "split" and isinstance(item, str) and _exists(item)}


def _exists(path: str) -> bool:
    try:
        return bool(path) and Path(path).expanduser().exists()
    except (OSError, RuntimeError, ValueError):
        return False
