"""PEFT's files: `adapter_config.json` and `adapter_model.safetensors`, and the names of the tensors in them."""

import json
import re
from pathlib import Path
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.storage.resolved_model import ResolvedAdapter, ResolvedModel
from stagewise.storage.tensor_files import StoredTensor, index_tensors

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_TASK_TYPES = {"causal_lm": "CAUSAL_LM", "seq2seq_lm": "SEQ_2_SEQ_LM", "text_classification": "SEQ_CLS"}
# Each of these makes it another method than plain LoRA.
_VARIANTS = (
    *("use_dora", "lora_bias", "rank_pattern", "alpha_pattern", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora"),
)
_LORA_TENSOR = re.compile(r"(.+)\.lora_(?:embedding_)?[AB](?=\.|$)")


def peft_name(name: str, adapter: ResolvedAdapter) -> str | None:
    """Return a tensor's name in PEFT's files, or None if they have no place for it."""
    if _LORA_TENSOR.match(name):
        return _PREFIX + re.sub(r"(\.lora_(?:embedding_)?[AB])\.default", r"\1", name)
    return _PREFIX + name if any(name.startswith(f"{module}.") for module in adapter.saved) else None


def adapted_module(name: str) -> str | None:
    found = _LORA_TENSOR.match(name)
    return found[1] if found else None


def index_adapter(folder: Path) -> dict[str, StoredTensor]:
    """Return a PEFT folder's tensors, by the names that they have in the adapted model."""
    return {
        _LORA_TENSOR.sub(r"\g<0>.default", name.removeprefix(_PREFIX)): stored
        for name, stored in index_tensors([folder / TENSORS]).items()
        if ".base_layer." not in name  # PEFT adds the embeddings, unchanged, where they are targets
    }


def lora_settings(adapter: ResolvedAdapter) -> dict[str, Any]:
    """Return the adapter's arguments for PEFT's LoraConfig."""
    return {
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": adapter.pattern,
        "use_rslora": adapter.use_rslora,
    }


def adapter_config(model: ResolvedModel, base: str | None) -> dict[str, Any]:
    adapter = model.adapter
    assert adapter
    task_type = auto_mapping = None
    if model.name and model.module and not (task_type := _TASK_TYPES.get(model.module["task"])):
        # PEFT has no task for images or sounds, and finds the model's class by this.
        (kind,) = json.loads(model.module["config"])["architectures"]
        auto_mapping = {"base_model_class": kind, "parent_library": "transformers"}
    return {
        "peft_type": "LORA",
        "task_type": task_type,
        "auto_mapping": auto_mapping,
        "base_model_name_or_path": base,
        "revision": model.revision if base == model.name else None,
        "inference_mode": True,
        "bias": "none",
        "fan_in_fan_out": adapter.transposed == adapter.targets,
        "modules_to_save": list(adapter.saved) or None,
        **lora_settings(adapter),
    }


def open_adapter(given: str) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    key, folder = f"adapter.weights={given}", Path(given).expanduser()
    folder = folder / "adapter" if (folder / "adapter" / CONFIG).exists() else folder
    if not ((folder / CONFIG).is_file() and (folder / TENSORS).is_file()):
        raise StagewiseError(f"{key} lacks {CONFIG} or {TENSORS}. Give a folder that PEFT or a LoRA run wrote.")
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        unsupported = [name for name in _VARIANTS if config.get(name)]
        unsupported += ["bias"] * (config.get("bias", "none") != "none")
        unsupported += ["peft_type"] * (config["peft_type"] != "LORA")
        if not unsupported:
            config |= {"r": int(config["r"]), "lora_alpha": float(config["lora_alpha"])}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise StagewiseError(f"{key}: its {CONFIG} is damaged ({error!r}). Copy it again.") from None
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        unsupported.append("init_lora_weights")  # those change the base model too
    if unsupported:
        raise StagewiseError(
            f"{key} has {unsupported[0]}={config[unsupported[0]]}, and stagewise trains only plain LoRA. "
            "Merge it into its model with PEFT's merge_and_unload, and start from that."
        )
    return config, index_adapter(folder)
