"""The `_target_` of a pretrained model. It needs no files, so that it runs on any host."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stagewise._compat.transformers import without_hub_kernels
from stagewise.common.extras import library
from stagewise.errors import StagewiseError
from stagewise.huggingface.architectures import auto_class, prepare_for_text
from stagewise.huggingface.packed import pack_model
from stagewise.huggingface.rope import rotate_sequences_apart


def from_config(
    task: str, config: str, packed: bool = False, experts_implementation: str | None = None, untied: Sequence[str] = ()
) -> nn.Module:
    """Build the model, with initial weights in fp32, from `config`, the text of a config.json.

    `untied` are parameters that the config ties to another, although the model's files give them their own values.
    """
    transformers, settings = library(), json.loads(config, object_hook=special_float)
    if settings["model_type"] == "mra":
        raise StagewiseError(
            "model.name is an MRA model, whose attention gives only zeros without a kernel from the hub, and "
            "stagewise downloads no code. Choose a model of another family."
        )
    described = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    options = {"experts_implementation": experts_implementation} if experts_implementation else {}
    with without_hub_kernels():
        model = auto_class(task, described).from_config(described, dtype=torch.float32, **options)
    for name in untied:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(model.get_parameter(name).detach().clone()))
        model.all_tied_weights_keys.pop(name, None)
    if task == "causal_lm":
        prepare_for_text(model)
        rotate_sequences_apart(model)
    if packed:
        pack_model(model)
    return model


def special_float(node: dict[str, Any]) -> Any:
    """Decode a float that JSON lacks: transformers writes infinity as {"__float__": "Infinity"}."""
    return float(node["__float__"]) if node.keys() == {"__float__"} else node
