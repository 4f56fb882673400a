"""PEFT's files: `adapter_config.json` and `adapter_model.safetensors`, and the names of the tensors in them."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stagewise.storage.tensor_files import StoredTensor, index_tensors

if TYPE_CHECKING:
    from stagewise.storage.resolved_model import ResolvedAdapter, ResolvedModel

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
PREFIX = "base_model.model."
_TASK_TYPES = {"causal_lm": "CAUSAL_LM", "seq2seq_lm": "SEQ_2_SEQ_LM", "text_classification": "SEQ_CLS"}
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
_OF_ADAPTER = re.compile(rf"(.+)\.(?:lora_(?:embedding_)?[AB]|lora_magnitude_vector|{TOKEN_ROWS})(?=\.|$)")
_WRAPPERS = re.compile(r"(\.token_adapter)?(\.base_layer)+(?=\.)")
# With a saved module that is an embedding, PEFT also writes its wrapper's own tensors.
_OF_SAVED_MODULE = re.compile(r"\.(original_module|modules_to_save)\.")


def peft_name(name: str, adapter: "ResolvedAdapter") -> str | None:
    """Return a tensor's name in PEFT's files, or None if they have no place for it."""
    if found := _OF_ADAPTER.match(name):
        rest = name.removeprefix(f"{found[0]}.default")
        return PREFIX + found[0] + ("" if found[0].endswith("magnitude_vector") else rest)
    is_bias = adapter.options.get("bias") and name.rpartition(".")[2] == "bias"
    is_saved = any(name.startswith(f"{module}.") for module in adapter.saved)
    return PREFIX + adapter.wrapped_name(name) if is_saved or is_bias or name in adapter.replaced else None


def adapted_module(name: str) -> str | None:
    """Return the module that one of an adapter's own tensors lies in, or None for any other tensor."""
    found = _OF_ADAPTER.match(name)
    return found[1] if found else None


def unwrapped_name(name: str) -> str:
    return name if adapted_module(name) else _WRAPPERS.sub("", name)


def index_adapter(file: Path) -> dict[str, StoredTensor]:
    """Return the tensors of PEFT's file, by `ResolvedModel.stored_name`."""
    tensors = {}
    for name, stored in index_tensors([file]).items():
        if not _OF_SAVED_MODULE.search(name):
            whole = f"{name}.weight" if name.endswith(".lora_magnitude_vector") else name
            tensors[unwrapped_name(_OF_ADAPTER.sub(r"\g<0>.default", whole.removeprefix(PREFIX)))] = stored
    return tensors


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"))


def lora_settings(adapter: "ResolvedAdapter") -> dict[str, Any]:
    """Return the adapter's arguments for PEFT's LoraConfig."""
    return {
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": adapter.pattern,
        "use_rslora": adapter.use_rslora,
        "target_parameters": list(adapter.parameters) or None,
        "trainable_token_indices": adapter.tokens or None,
        **adapter.options,
    }


def adapter_config(model: "ResolvedModel", base: str | None) -> dict[str, Any]:
    adapter = model.adapter
    assert adapter
    task_type = auto_mapping = None
    if model.name and model.module:
        (kind,) = json.loads(model.module["config"])["architectures"]
        # PEFT has no task for images or sounds. For a vision wrapper, that of text would find another class, or none.
        is_wrapper = model.module["task"] == "causal_lm" and kind.endswith("ForConditionalGeneration")
        if is_wrapper or not (task_type := _TASK_TYPES.get(model.module["task"])):
            auto_mapping = {"base_model_class": kind, "parent_library": "transformers"}
    return {
        "peft_type": "LORA",
        "task_type": task_type,
        "auto_mapping": auto_mapping,
        "base_model_name_or_path": base,
        "revision": model.revision if base == model.name else None,
        "inference_mode": True,
        "bias": "none",
        "fan_in_fan_out": bool(adapter.targets) and adapter.transposed == adapter.targets,
        "modules_to_save": list(adapter.saved) or None,
        **lora_settings(adapter),
        **adapter.initialisation,
    }
