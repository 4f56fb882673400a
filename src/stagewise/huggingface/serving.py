"""What servers need of an exported model's small files, beyond what transformers itself does."""

import json
from pathlib import Path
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
    ropes = [getattr(one.get_text_config(), "rope_parameters", None) for one in (config, opened(both))]
    return json.dumps(both if ropes[0] == ropes[1] else plain, indent=2, sort_keys=True) + "\n"


def _with_dtype(settings: dict[str, Any], dtype: str) -> dict[str, Any]:
    inner = {name: _with_dtype(part, dtype) for name, part in settings.items() if isinstance(part, dict)}
    return settings | inner | ({"dtype": dtype} if "dtype" in settings else {})


def _older_rope_keys(parameters: dict[str, Any]) -> dict[str, Any]:
    if "full_attention" in parameters:
        local = (parameters.get("sliding_attention") or {}).get("rope_theta")
        return _older_rope_keys(parameters["full_attention"] or {}) | ({"rope_local_base_freq": local} if local else {})
    keys = {name: parameters[name] for name in ("rope_theta", "partial_rotary_factor") if name in parameters}
    return keys | ({"rope_scaling": parameters} if parameters.get("rope_type", "default") != "default" else {})


def state_added_tokens(folder: Path, adds_start: bool) -> None:
    """Say in tokenizer_config.json which tokens go around a prompt. Ollama goes by that file alone."""
    file, wanted = folder / "tokenizer_config.json", {"add_bos_token": adds_start, "add_eos_token": False}
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    if changes := {name: value for name, value in wanted.items() if bool(settings.get(name)) != value}:
        file.write_text(json.dumps(settings | changes, indent=2, ensure_ascii=False), encoding="utf-8")


def is_split_alike_by_ollama(folder: Path) -> bool:
    """Return False if Ollama cannot tell how the tokenizer splits text: it knows them by their regular expressions."""
    if (folder / "tokenizer.model").exists() or not (folder / "tokenizer.json").exists():
        return (folder / "tokenizer.model").exists()
    steps = (json.loads((folder / "tokenizer.json").read_bytes()).get("pre_tokenizer") or {}).get("pretokenizers", ())
    return any(step["type"] == "Split" for step in steps)
