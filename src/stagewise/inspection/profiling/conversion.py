"""How long this worker takes to upcast or dequantize frozen weights, which each pass through a layer does anew."""

import contextlib
import time

import torch

from stagewise.common.extras import library
from stagewise.errors import StagewiseError
from stagewise.kernels.formats import Floats, Matrix, compact
from stagewise.kernels.quantized import EightBits, FourBits, Mxfp4
from stagewise.model.builder import CPU
from stagewise.planning.costs import ModelProfile

_ROWS = 48  # of the input; with few, the conversion stands out from the product
_ROUNDS = 5


def conversion_seconds(profile: ModelProfile, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Return, for each format of the model's weights, the seconds that an entry in it adds to a product in `dtype`."""
    seconds, width = {}, 1024 if device == CPU else 4096
    for form in {matrix.form for layer in profile.layers for matrix in layer.matrices if matrix.form}:
        values = torch.rand(width, width)
        with contextlib.suppress(StagewiseError):  # a plan can be made without bitsandbytes
            held = _held_as(values, form, device, torch.bfloat16 if profile.stored_bytes == 2 else torch.float32)
            extra = _seconds(held, dtype) - _seconds(Floats(values.to(device, dtype)), dtype)
            seconds[form] = max(0.0, extra) / values.numel()
    return seconds


def _held_as(values: torch.Tensor, form: str, device: torch.device, stored: torch.dtype) -> Matrix:
    width, codes = len(values), (256 * values).byte()
    match form:
        case "published nf4":
            library("bitsandbytes")
            scales = values.flatten()[::64].clone()
            return FourBits(codes[: width // 2].flatten(), scales, (width, width), 64, "nf4", stored).to(device)
        case "published int8":
            return EightBits(codes.view(torch.int8), values[:, :1].clone(), (width, width)).to(device)
        case "published mxfp4":
            blocks = codes[: width // 2].view(1, width, -1, 16)
            return Mxfp4(blocks, torch.full(blocks.shape[:-1], 127, dtype=torch.uint8)).to(device)
    return compact(values, form, device)


def _seconds(matrix: Matrix, dtype: torch.dtype) -> float:
    """Return the time of a product, forward or backward. On a CPU, that leaves out the turns of other programs."""
    rows, rounds = torch.rand(_ROWS, matrix.shape[1]).to(matrix.device, dtype), []
    clock = time.thread_time if rows.is_cpu else time.perf_counter
    for _ in range(_ROUNDS):
        began = clock()
        matrix.times(matrix.project(rows))[0, 0].item()  # which waits for a GPU
        rounds.append(clock() - began)
    return min(rounds) / 2
