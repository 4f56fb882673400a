"""The matrix products of linear layers, by the kernel that this host has chosen. None of them records a gradient."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stagewise._compat.dispatch import onednn_linear

AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SMALLEST_WORK = 1 << 21  # multiplications; below this, another kernel costs more to call than it saves
_onednn = _upcasts = _blocked = False


def use_kernels(onednn: bool, upcasts: bool, blocked: bool = False) -> None:
    """Set this process's kernels. With `upcasts`, the CPU upcasts to fp32 where 16 bits are asked for."""
    global _onednn, _upcasts, _blocked
    _onednn, _upcasts, _blocked = onednn, upcasts, blocked


def in_precision(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if precision not in AUTOCAST_TYPES:
        return contextlib.nullcontext()
    return _upcasting() if _upcasts and device.type == "cpu" else torch.autocast(device.type, AUTOCAST_TYPES[precision])


@contextlib.contextmanager
def _upcasting() -> Iterator[None]:
    """Autocast to fp32, since other stages may send 16 bits. torch.autocast itself accepts only 16-bit types."""
    with torch.autocast("cpu", torch.bfloat16):
        torch.set_autocast_dtype("cpu", torch.float32)
        yield


def uses_onednn() -> bool:
    return _onednn


def uses_blocked(work: int) -> bool:
    """Return whether blocked.c should take a product of this many multiplications with a compact weight."""
    return _blocked and work >= _SMALLEST_WORK


def project(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ weight.T + bias`. The weight may be a transposed view."""
    if _onednn and rows.is_cpu and rows.dtype is torch.float32 and len(rows) * weight.numel() >= _SMALLEST_WORK:
        return onednn_linear(_row_major(rows), weight, bias)
    return functional.linear(rows, weight, bias)


def _row_major(matrix: Tensor) -> Tensor:
    """Make a transposed view, as for a weight's gradient, contiguous. A channel shuffle beats oneDNN's own copy."""
    if matrix.is_contiguous() or not matrix.T.is_contiguous():
        return matrix
    return torch.channel_shuffle(matrix.T.view(1, 1, 1, -1).permute(0, 3, 1, 2), matrix.shape[1]).view(matrix.shape)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to `total` in place and return it. With no `total`, return the product."""
    if total is None or total.dtype != left.dtype or (_onednn and left.is_cpu and min(right.shape) >= 64):
        product = project(left, right.T)
        return product if total is None else total.add_(product)
    return total.addmm_(left, right)


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def computing_type(input: Tensor, weight: Tensor) -> torch.dtype | None:
    """Return the dtype that a linear layer computes in, autocast or not, or None if torch would refuse the pair."""
    kind = input.device.type
    if torch.is_autocast_enabled(kind) and torch.float64 not in (input.dtype, weight.dtype):
        return torch.get_autocast_dtype(kind) if input.is_floating_point() else None
    return input.dtype if input.dtype == weight.dtype else None


def is_dense(input: object) -> bool:
    return type(input) is Tensor and input.layout is torch.strided and not input.is_nested and input.dim() > 0


def is_conv1d(module: torch.nn.Module) -> bool:
    """Return whether this is GPT-2's linear layer, whose weight is inputs x outputs."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_torchs_linear(module: torch.nn.Module) -> bool:
    """Return whether this is an unpatched `Linear`. Research code may replace its `forward` or `functional.linear`."""
    if type(module) is not torch.nn.Linear or "forward" in vars(module) or not inspect.isbuiltin(functional.linear):
        return False
    return getattr(torch.nn.Linear.forward, "__globals__", None) is vars(torch.nn.modules.linear)


def is_fused_experts(module: torch.nn.Module) -> bool:
    """Return whether the module stacks its experts' matrices in a parameter with three axes, as transformers does."""
    return "Experts" in type(module).__name__ and any(weight.dim() == 3 for weight in module.parameters(recurse=False))


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)
