"""Opens a LoRA folder that PEFT wrote, and accounts for each of its settings."""

import contextlib
import json
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from stagewise._compat.peft import converted_adapter
from stagewise.common.extras import library
from stagewise.config.typed import convert, show
from stagewise.errors import StagewiseError
from stagewise.storage import cache
from stagewise.storage.peft_format import CONFIG, PREFIX, TENSORS, adapted_module, index_adapter
from stagewise.storage.tensor_files import StoredTensor
from stagewise.storage.weights import DESCRIPTION

_PICKLED = "adapter_model.bin"
_TYPES: dict[str, Any] = {
    "r": int,
    "lora_alpha": float,
    "lora_dropout": float | None,
    "bias": str | None,
    "rank_pattern": dict[str, int] | None,
    "alpha_pattern": dict[str, float] | None,
    "modules_to_save": list[str] | None,
    "target_parameters": list[str] | None,
    "trainable_token_indices": list[int] | dict[str, list[int]] | None,
    "init_lora_weights": bool | str | None,
}
_HONOURED = (*_TYPES, "use_rslora", "use_dora", "lora_bias", "ensure_weight_tying", "loftq_config")
# The folder's tensors show what these chose.
_OF_TARGETS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out")
# These describe the folder, or belong to an initialisation or a variant that has a setting of its own.
_WITHOUT_EFFECT = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "merge_weights", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
KEEPING_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")
# These change the base's weights in a way that can be repeated from those weights alone.
_REPEATABLE = ("pissa", "olora", "loftq")


@dataclass(frozen=True)
class PeftFolder:
    key: str  # for messages
    path: Path
    config: dict[str, Any]
    file: Path  # the safetensors

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return index_adapter(self.file)

    @property
    def is_ours(self) -> bool:
        return (self.path / DESCRIPTION).exists()

    def refusal(self, setting: str, why: str) -> StagewiseError:
        return StagewiseError(f"{self.key} has {setting}={show(self.config.get(setting))}, {why}")


def find_adapter(given: str) -> Path:
    path = Path(given).expanduser().absolute()
    return path / "adapter" if (path / "adapter" / CONFIG).exists() else path


def open_adapter(given: str) -> PeftFolder:
    key, path = f"adapter.weights={given}", find_adapter(given)
    file = next((path / name for name in (TENSORS, _PICKLED) if (path / name).is_file()), None)
    if not ((path / CONFIG).is_file() and file):
        raise StagewiseError(f"{key} lacks {CONFIG} or {TENSORS}. Give a folder that PEFT or a LoRA run wrote.")
    try:
        folder = PeftFolder(key, path, config := {**json.loads((path / CONFIG).read_bytes())}, file)
        if config["peft_type"] != "LORA":
            raise folder.refusal("peft_type", "and stagewise trains only LoRA. Merge it, and start from that model.")
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise StagewiseError(f"{key}: its {CONFIG} is damaged ({error!r}). Copy it again.") from None
    _check_settings(folder)
    if file.name == TENSORS:
        return folder
    return replace(folder, file=derived_file(folder, "unpickled", lambda: _unpickled(key, file)))


def _check_settings(folder: PeftFolder) -> None:
    config = folder.config
    for name, kind in _TYPES.items():
        config[name] = convert(kind, config.get(name), f"{folder.key}: its {name}")
    for name in ("rank_pattern", "alpha_pattern"):
        try:
            list(map(re.compile, config[name] or ()))
        except re.error as error:
            raise folder.refusal(name, f"which is no regular expression ({error}). Copy the folder again.") from None
    if config["r"] < 1:
        raise folder.refusal("r", "which is no rank. Copy the folder again.")
    for name, value in config.items():
        if value and name not in (*_HONOURED, *_OF_TARGETS, *_WITHOUT_EFFECT):
            raise folder.refusal(
                name, "which stagewise cannot train. Merge it with PEFT's merge_and_unload, and start from that model."
            )
    if isinstance(init := config["init_lora_weights"], str):
        config["init_lora_weights"] = init = init.lower()
    if init not in (*KEEPING_THE_BASE, *_REPEATABLE):
        raise folder.refusal(
            "init_lora_weights",
            "which changed the base model by data or by random numbers that the folder does not hold. Save the adapter "
            "with path_initial_model_for_weight_conversion, or merge it and start from that model.",
        )


def _unpickled(key: str, file: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
        return {name: tensor.detach().clone() for name, tensor in tensors.items()}
    except Exception:
        raise StagewiseError(
            f"{key}: its {_PICKLED} is damaged, or holds more than tensors, and no code in it is run. Copy it again."
        ) from None


def for_todays_layout(folder: PeftFolder, model: Any) -> PeftFolder:
    """Convert an adapter from before transformers renamed the model's modules or fused its experts."""
    names = ("r", "lora_alpha", "target_modules", "target_parameters", "rank_pattern", "alpha_pattern")
    config = library("peft").LoraConfig(**{name: value for name in names if (value := folder.config.get(name))})
    try:
        with warnings.catch_warnings(action="ignore"):
            tensors = converted_adapter(model, config, load_file(folder.file))
    except (ValueError, LookupError, RuntimeError) as error:
        raise StagewiseError(f"{folder.key} is for another layout of the model, and PEFT says: {error}") from None
    if not config.alpha_pattern:  # its names would no longer match, unnoticed
        tensors = {_todays_name(name, model): tensor for name, tensor in tensors.items()}
    settings = {"target_parameters": sorted(config.target_parameters or ())}
    settings |= {name: getattr(config, name) for name in ("rank_pattern", "alpha_pattern")}
    file = derived_file(folder, (model.config.model_type, sorted(tensors)), lambda: tensors)
    return replace(folder, config=folder.config | settings, file=file)


def _todays_name(key: str, model: Any) -> str:
    """Rename a tensor whose module has moved at the top of the model, as in vision wrappers. PEFT would drop it."""
    name, loading = key.removeprefix(PREFIX), library("transformers.core_model_loading")
    owner = (adapted_module(name) or name.rpartition(".")[0]).replace(".base_layer", "")
    with contextlib.suppress(AttributeError):
        model.get_submodule(owner)
        return key
    changes = library("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [change for change in changes if isinstance(change, loading.WeightRenaming)]
    return PREFIX + loading.rename_source_key(name, renamings, [])[0]


def derived_file(folder: PeftFolder, what: object, make: Callable[[], Mapping[str, Tensor]]) -> Path:
    """Return a file of tensors that were computed from the folder. It lies in the cache, to outlast this process."""

    def write(entry: Path) -> None:
        save_file({name: tensor.contiguous() for name, tensor in make().items()}, entry / TENSORS)

    return cached_file(folder, what, write)


def cached_file(folder: PeftFolder, what: object, write: Callable[[Path], None]) -> Path:
    key = "adapter", cache.digest_of_files([folder.path / CONFIG, folder.file]), what
    if not cache.look_up(key, Path):
        try:
            cache.store(key, write)
        except OSError as error:
            print(f"The cache cannot be written: {error}")
    if entry := cache.look_up(key, Path):
        return entry / TENSORS
    raise StagewiseError(
        f"{folder.key} must be converted, and the cache in {cache.cache_folder()} has no room for that. Raise "
        "STAGEWISE_CACHE_GB, or set STAGEWISE_CACHE to a folder with room."
    )
