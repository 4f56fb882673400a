"""`model.config`: changes single settings of a pretrained model's config, at any depth."""

from collections.abc import Mapping
from typing import Any

from stagewise.common.extras import library
from stagewise.config.typed import show
from stagewise.errors import StagewiseError, suggest

_REPLACED_WHOLE = ("id2label", "label2id")  # merging would keep classes that are gone
_OF_ROPE = ("rope_parameters", "rope_scaling")


def change_settings(config: Any, changes: Mapping[str, Any], owner: str, section: str = "model.config") -> None:
    """Apply the changes in place. Every setting that they do not name keeps its value. `owner` is for messages."""
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in changes.items():
        key = f"{section}.{name}"
        if not hasattr(config, name) or callable(getattr(config, name)):
            raise StagewiseError(f"{key}={show(value)}: {owner} has no such setting. {_advice(config, section, name)}")
        if _is_section(present := getattr(config, name)):
            if not isinstance(value, Mapping):
                raise StagewiseError(f"{key}={show(value)}: that is a section. Set one of its keys, as +{key}.KEY=...")
            change_settings(present, value, owner, key)
            continue
        changed = value if name in _REPLACED_WHOLE else _merged(present, value, key)
        if name in _OF_ROPE and isinstance(value, Mapping) and "type" in value:  # the older word, which would lose
            changed = {**changed, "rope_type": value["type"]}
        try:
            setattr(config, name, changed)
        except Exception as error:
            raise StagewiseError(f"{key}={show(value)}: {' '.join(str(error).split())}") from None
    if getattr(config, "num_hidden_layers", None) != depth:  # the layers that are kept stay of their kinds
        for name, kinds in list(vars(config).items()):
            if "layer" in name and name not in changes and isinstance(kinds, list) and len(kinds) == depth:
                setattr(config, name, kinds[: config.num_hidden_layers])


def _merged(present: Any, value: Any, key: str) -> Any:
    if not isinstance(value, Mapping) or present is None:
        return float(value) if type(value) is int and isinstance(present, float) else value
    if not isinstance(present, Mapping):
        raise StagewiseError(f"{key} is {show(present)}, and has no keys. Give its whole value, as +{key}=VALUE.")
    return {**present, **{name: _merged(present.get(name), item, f"{key}.{name}") for name, item in value.items()}}


def _is_section(value: object) -> bool:
    return isinstance(value, library().PreTrainedConfig)


def _advice(config: Any, section: str, name: str) -> str:
    parts = ((part, vars(value) if _is_section(value) else value) for part, value in vars(config).items())
    homes = [part for part, keys in parts if isinstance(keys, Mapping) and name in keys]
    if homes:
        return f"Did you mean {' or '.join(f'{section}.{part}.{name}' for part in homes)}?"
    return suggest(name, config.to_dict())
