"""Lets `save_pretrained` of a run's model write one that transformers opens with the same outputs."""

import copy
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from stagewise.common.extras import library
from stagewise.storage.peft_format import adapted_module, unwrapped_name


def load_generation_config(model: Any, folders: Iterable[Path]) -> None:
    """Load the generation config from the first folder with one. Often only it names a chat model's end tokens."""
    folder = next((path for path in folders if (path / "generation_config.json").exists()), None)
    if folder and model.can_generate():
        model.generation_config = library().GenerationConfig.from_pretrained(folder)


def save_merged_from_now(model: Any) -> None:
    """Make `save_pretrained` merge the adapter. transformers would write PEFT's names, and not find them again."""
    vars(model)["save_pretrained"] = functools.partial(_save_merged, model)


def _save_merged(model: Any, *args: Any, state_dict: Mapping[str, Tensor] | None = None, **kwargs: Any) -> Any:
    state = model.state_dict() if state_dict is None else state_dict
    plain = {unwrapped_name(name): tensor for name, tensor in state.items() if not adapted_module(name)}
    for name, module in model.named_modules(remove_duplicate=False):
        if hasattr(type(module), "get_base_layer") and not (module.merged or module.disable_adapters):
            merged, owner = copy.deepcopy(module), unwrapped_name(f"{name}.").removesuffix("token_adapter.")
            merged.merge()
            changed = [module.parameter_name] if hasattr(type(module), "get_param") else ["weight", "bias"]
            plain |= {
                owner + key: value for key, value in merged.get_base_layer().state_dict().items() if key in changed
            }
    # transformers drops tied names that share memory, even once the one that they are tied to has other values.
    pairs = [pair for pair in model.all_tied_weights_keys.items() if all(name in plain for name in pair)]
    plain |= {name: plain[name].clone() for name, source in pairs if plain[name].data_ptr() != plain[source].data_ptr()}
    return type(model).save_pretrained(model, *args, state_dict=plain, **kwargs)
