"""What transformers' Auto classes would choose, and what its models fetch as they are built."""

import importlib
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def model_class_for(auto: Any, config: Any) -> Any:
    """Return the model class that `auto` would choose for the config, or None if it has none."""
    if type(config) not in auto._model_mapping:
        return None
    factory = importlib.import_module("transformers.models.auto.auto_factory")
    return factory._get_model_class(config, auto._model_mapping)


def without_hub_kernels() -> AbstractContextManager[object]:
    """Refuse downloads of Hub kernels, which a few model families would fetch unasked where there is a GPU."""
    refusal = RuntimeError("stagewise downloads no kernels")
    return mock.patch("transformers.integrations.hub_kernels.get_kernel", side_effect=refusal)


def logits_processors(model: Any, fields: dict[str, Any], start: int, prompt: Any) -> Any:
    """Return the processors that `model.generate` would use, for an answer that begins at position `start`."""
    config = importlib.import_module("transformers").GenerationConfig(**fields)
    model._prepare_special_tokens(config, device="cpu", batch_size=1)
    return model._get_logits_processor(config, start, prompt, device="cpu")
