"""What PEFT does as it loads an adapter that was trained with an older layout of a model."""

import importlib
from typing import Any


def converted_adapter(model: Any, config: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Return an adapter's tensors for the model as transformers builds it today, and change `config` to match."""
    conversion = importlib.import_module("peft.utils.transformers_weight_conversion")
    conversion.convert_peft_config_for_transformers(config, model, None)
    return conversion.convert_peft_adapter_state_dict_for_transformers(model, config, tensors)
