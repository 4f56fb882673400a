"""What servers need of an exported model's small files, beyond what transformers itself does."""

import json
from typing import Any

from stagewise.common.extras import library
from stagewise.huggingface.build import special_float


def config_text(settings: dict[str, Any], dtype: str) -> str:
    """Return a config.json that also has the keys of transformers 4, which Ollama and older servers read."""
    kind = library().CONFIG_MAPPING[settings["model_type"]]

    def opened(values: dict[str, Any]) -> Any:
        return kind.from_dict(json.loads(json.dumps(values), object_hook=special_float))

    config = opened(_with_dtype(settings, dtype))
    plain = json.loads(config.to_json_string()) | {"torch_dtype": dtype}
    both = json.loads(json.dumps(plain))
    for section in (both, both.get("text_config") or {}):
        section |= _older_rope_keys(section.get("rope_parameters") or {})
    # A few families would read those keys as something else.
    return json.dumps(both if _rope_of(config) == _rope_of(opened(both)) else plain, indent=2, sort_keys=True) + "\n"


def _rope_of(config: Any) -> Any:
    """Return the rope's settings without `type`, which is an older name of `rope_type`."""

    def current(settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        return {name: current(value) for name, value in settings.items() if name != "type"}

    return current(getattr(config.get_text_config(), "rope_parameters", None))


def _with_dtype(settings: dict[str, Any], dtype: str) -> dict[str, Any]:
    inner = {name: _with_dtype(part, dtype) for name, part in settings.items() if isinstance(part, dict)}
    return settings | inner | ({"dtype": dtype} if "dtype" in settings else {})


def _older_rope_keys(parameters: dict[str, Any]) -> dict[str, Any]:
    if "full_attention" in parameters:
        local = (parameters.get("sliding_attention") or {}).get("rope_theta")
        return _older_rope_keys(parameters["full_attention"] or {}) | ({"rope_local_base_freq": local} if local else {})
    keys = {name: parameters[name] for name in ("rope_theta", "partial_rotary_factor") if name in parameters}
    kind = parameters.get("rope_type", "default")
    return keys | ({"rope_scaling": {"type": kind, **parameters}} if kind != "default" else {})
