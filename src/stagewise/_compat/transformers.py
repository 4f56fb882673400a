"""What transformers' Auto classes would choose, and what its models fetch as they are built."""

import importlib
from contextlib import AbstractContextManager
from types import SimpleNamespace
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


def logits_processors(fields: dict[str, Any], prompt: list[int], start: int, vocabulary: int) -> Any:
    """Return the processors that `generate` would use with these settings, for an answer from position `start` on."""
    transformers, torch = map(importlib.import_module, ("transformers", "torch"))
    model, config = transformers.GenerationMixin(), transformers.GenerationConfig(**fields)
    has_encoder = config.decoder_start_token_id is not None
    model.config = SimpleNamespace(is_encoder_decoder=has_encoder, vocab_size=vocabulary)
    model.config.get_text_config = lambda: model.config
    model._prepare_special_tokens(config, device="cpu", batch_size=1)
    return model._get_logits_processor(config, start, torch.tensor([prompt], dtype=torch.long), device="cpu")
