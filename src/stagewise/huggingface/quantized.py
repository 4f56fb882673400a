"""Reads checkpoints that were published quantized: by bitsandbytes in 4 or 8 bits, or in MXFP4."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stagewise.common.extras import library
from stagewise.errors import StagewiseError
from stagewise.kernels.frozen_weight import FrozenWeight
from stagewise.kernels.quantized import EightBits, FourBits, Mxfp4
from stagewise.storage.tensor_files import StoredTensor, read_bytes

_OF_4_BITS = re.compile(r"\.(absmax|quant_map|nested_absmax|nested_quant_map|quant_state\.bitsandbytes__\w+)$")
_OF_8_BITS = re.compile(r"\.(SCB|weight_format)$")
_OF_MXFP4 = re.compile(r"_(blocks|scales)$")


def quantization_of(config: Mapping[str, Any], key: str) -> str | None:
    """Return "nf4", "int8" or "mxfp4" for the content of a config.json, or None. Refuse other quantizations."""
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, Mapping) else settings
    if isinstance(settings, Mapping) and method in ("bitsandbytes", None):
        for flag, form in (("load_in_4bit", "nf4"), ("load_in_8bit", "int8")):
            if settings.get(flag) or settings.get(f"_{flag}"):
                return form
    if method == "mxfp4":
        return "mxfp4"
    raise StagewiseError(
        f"{key} is quantized with {method or 'an unknown method'}, and stagewise reads only bitsandbytes' 4 and 8 bits "
        "and MXFP4. Use the model's full weights; model.frozen_dtype=nf4 then holds them in 4 bits."
    )


def weights_in(names: Iterable[str]) -> dict[str, list[str]]:
    """Return each weight's stored tensors: itself alone, or else its codes, its scales and their description."""
    names, weights = dict.fromkeys(names), dict[str, list[str]]()
    for name in names:
        weight = _OF_8_BITS.sub(".weight", _OF_4_BITS.sub("", name))
        stem = _OF_MXFP4.sub("", name)
        if f"{stem}_blocks" in names and f"{stem}_scales" in names:
            weight = stem
        elif weight not in names:
            weight = name
        weights.setdefault(weight, []).append(name)
    return weights


def shape_of(weight: str, parts: list[str], stored: Mapping[str, StoredTensor], key: str) -> list[int]:
    if weight not in parts:
        experts, outputs, blocks, size = stored[f"{weight}_blocks"].shape
        return [experts, blocks * size * 2, outputs]
    if state := next((part for part in parts if ".quant_state." in part), None):
        return list(json.loads(read_bytes(stored[state], 0))["shape"])
    layout = next((read_bytes(stored[part], 0) for part in parts if part.endswith(".weight_format")), b"")
    if len(parts) > 1 and (any(layout) or not any(part.endswith(".SCB") for part in parts)):
        raise StagewiseError(
            f"{key}: {weight} is quantized, but lacks its scales or is in an old layout. Download the model again, or "
            "save it again with today's transformers."
        )
    return stored[weight].shape


def read_weight(weight: str, parts: list[str], read: Callable[[str], Tensor]) -> Tensor:
    """Return a stored weight. A quantized one stays so, and looks like the tensor that it stands for."""
    if parts == [weight]:
        return read(weight)
    if weight not in parts:
        experts = Mxfp4(codes := read(f"{weight}_blocks"), read(f"{weight}_scales"))
        return FrozenWeight(experts, (len(codes), experts.shape[0] // len(codes), experts.shape[1]), torch.float32)
    codes, others = read(weight), {part: read(part) for part in parts if part != weight}
    if (largest := others.get(f"{weight.removesuffix('weight')}SCB")) is not None:
        matrix = EightBits(codes, largest.float()[:, None] / 127, (codes.shape[0], codes.shape[1]))
        return FrozenWeight(matrix, matrix.shape, torch.float32)
    functions = library("bitsandbytes.functional")
    state = functions.QuantState.from_dict(others, codes.device)
    scales = functions.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    shape = state.shape[:-1].numel(), state.shape[-1]
    codes = codes.flatten().view(torch.uint8)  # for FSDP, they may be stored as floats
    four_bits = FourBits(codes, scales.float(), shape, state.blocksize, state.quant_type, state.dtype)
    return FrozenWeight(four_bits, tuple(state.shape), state.dtype)
