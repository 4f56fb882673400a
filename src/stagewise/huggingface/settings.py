"""`model.config`: changes single settings of a pretrained model's config, at any depth."""

from collections.abc import Mapping
from typing import Any

from stagewise.common.extras import library
from stagewise.config.typed import show
from stagewise.errors import StagewiseError, suggest

_REPLACED_WHOLE = ("id2label", "label2id")  # merging would keep classes that are gone


def change_settings(config: Any, changes: Mapping[str, Any], owner: str, section: str = "model.config") -> None:
    """Apply the changes in place. Every setting that they do not name keeps its value. `owner` is for messages."""
    for name, value in changes.items():
        key = f"{section}.{name}"
        if not hasattr(config, name):
            raise StagewiseError(f"{key}={show(value)}: {owner} has no such setting. {_advice(config, section, name)}")
        if _is_section(present := getattr(config, name)):
            if not isinstance(value, Mapping):
                raise StagewiseError(f"{key}={show(value)}: that is a section. Set one of its keys, as +{key}.KEY=...")
            change_settings(present, value, owner, key)
            continue
        changed = value if name in _REPLACED_WHOLE else _merged(present, value, key)
        try:
            setattr(config, name, changed)
        except Exception as error:
            raise StagewiseError(f"{key}={show(value)}: {' '.join(str(error).split())}") from None


def _merged(present: Any, value: Any, key: str) -> Any:
    if not isinstance(value, Mapping) or present is None:
        return float(value) if type(value) is int and isinstance(present, float) else value
    if not isinstance(present, Mapping):
        raise StagewiseError(f"{key} is {show(present)}, and has no keys. Give its whole value, as +{key}=VALUE.")
    return {**present, **{name: _merged(present.get(name), item, f"{key}.{name}") for name, item in value.items()}}


def _is_section(value: object) -> bool:
    return isinstance(value, library().PreTrainedConfig)


def _advice(config: Any, section: str, name: str) -> str:
    homes = [part for part, value in vars(config).items() if _is_section(value) and hasattr(value, name)]
    if homes:
        return f"Did you mean {' or '.join(f'{section}.{part}.{name}' for part in homes)}?"
    return suggest(name, config.to_dict())
