"""Products with a large weight that was never made, such as one expert of many. Two thin matrices stand in for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
RANK, _TILE = 16, 10007


def pattern(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return values that look like a random weight's, far faster than drawing them."""
    count = torch.Size(shape).numel()
    tile = (torch.arange(_TILE, dtype=torch.float64) ** 2).sin() * (2 * shape[0] / count) ** 0.5
    return tile.to(dtype).repeat(-(-count // _TILE))[:count].view(shape)


def thin_product(func: Any, args: Sequence[Any], is_large: Callable[[Tensor], bool]) -> Tensor | None:
    """Return a stand-in for the product if `func` multiplies by a large weight or a view of one, else None."""
    if func not in _PRODUCTS:
        return None
    *bias, left, right = args
    if is_large(right) and not is_large(left):
        first, second = _factors(right)
        product = left @ first @ second
    elif is_large(left) and not is_large(right):
        first, second = _factors(left)
        product = first @ (second @ right)
    else:
        return None
    return product + bias[0] if bias else product


def _factors(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight's two thin factors, transposed for a transposed view, so that backward agrees with forward."""
    rows, columns = weight.shape[-2:]
    is_transposed = weight.stride(-1) > weight.stride(-2)
    rows, columns = (columns, rows) if is_transposed else (rows, columns)
    expert = int(weight.storage_offset()) // max(1, rows * columns)
    first, second = pattern((rows, RANK), weight.dtype), pattern((RANK, columns), weight.dtype).roll(expert, 1)
    return (second.T, first.T) if is_transposed else (first, second)
