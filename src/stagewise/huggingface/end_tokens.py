"""Makes a run's results stop at the tokens that end an answer in its data. A base model's own are often others."""

import copy
from collections.abc import Mapping
from typing import Any

from stagewise.huggingface.library import listed

GENERATION_CONFIG = "generation_config.json"


def add_trained_ends(config: Any, fitted: Mapping[str, Any] | None) -> bool:
    """Add them to a GenerationConfig, and return whether it lacked any."""
    own = listed(config.eos_token_id)
    if new := [token for token in (fitted or {}).get("end_tokens", ()) if token not in own]:
        config.eos_token_id = [*own, *new]
    return bool(new)


def saved_generation_config(source: Any, fitted: Mapping[str, Any] | None) -> dict[str, str]:
    """Return the file's text by its name, unless the model's own file will do."""
    if not (fitted or {}).get("end_tokens"):
        return {}
    config = copy.deepcopy(source.generation_config)
    return {GENERATION_CONFIG: config.to_json_string()} if add_trained_ends(config, fitted) else {}
