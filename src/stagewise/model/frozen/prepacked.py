"""16-bit weights in the layout of FBGEMM, whose kernel upcasts them in registers.

Upcasting a tile in memory takes as long as its product with the few rows of one token. Packing costs as much as some
tens of tokens, so only generation does it.
"""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from stagewise.kernels.formats import Floats, Matrix
from stagewise.kernels.frozen_weight import FrozenWeight
from stagewise.kernels.products import computing_type

_BLOCK = 512  # FBGEMM pads a row to a multiple of this
_TILE = 1 << 21  # entries that are in fp32 at a time, on each thread, while they are packed
_FP16_EXPONENT = 16  # of the first power of two that fp16 cannot hold
_USUAL = 2.0**-64, 2.0**64  # a largest entry outside these would take the scale or a product out of fp32's range


class Prepacked(Matrix):
    """A matrix in fp16, scaled by a power of two. It holds every bf16 value down to 2**-32 of the largest exactly."""

    def __init__(self, values: Tensor, largest: float) -> None:
        self.shape, self.device = (values.shape[0], values.shape[1]), values.device
        self._scale = 2.0 ** (_FP16_EXPONENT - math.frexp(largest)[1])
        self._height = max(1, _TILE // _BLOCK // math.ceil(values.shape[1] / _BLOCK))
        self._tiles = [
            torch.ops.quantized.linear_prepack_fp16(tile.float().mul_(self._scale), None)
            for tile in values.split(self._height)
        ]

    def project(self, rows: Tensor) -> Tensor:
        if rows.dtype is not torch.float32:
            return super().project(rows)
        parts = [torch.ops.quantized.linear_dynamic_fp16.default(rows, tile) for tile in self._tiles]
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).div_(self._scale)

    def rows(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        tiles = self._tiles[start // self._height : math.ceil(stop / self._height)]
        values = torch.cat([torch.ops.quantized.linear_unpack_fp16(tile)[0] for tile in tiles])
        return values[start % self._height :][: stop - start].div_(self._scale).to(dtype)


def has_fbgemm() -> bool:
    engines = torch.backends.quantized
    is_chosen = "fbgemm" in engines.supported_engines and engines.engine in ("x86", "fbgemm")
    return is_chosen and hasattr(torch.ops.quantized, "linear_dynamic_fp16")


def prepack(holders: Iterable[nn.Module], may_pad: bool) -> None:
    """Pack the 16-bit weights that only `Linear` layers hold, and that compute in fp32 under the current autocast."""
    if not has_fbgemm():
        return
    held = [
        (module, weight)
        for holder in holders
        for module in holder.modules()
        for weight in module.parameters(recurse=False)
        if isinstance(weight, FrozenWeight)
    ]
    others = {id(weight) for module, weight in held if type(module) is not nn.Linear}
    weights = {id(weight): weight for _, weight in held if id(weight) not in others and _suits(weight, may_pad)}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(_pack, weights.values()))


def _suits(weight: FrozenWeight, may_pad: bool) -> bool:
    matrix, width = weight.matrix, weight.shape[-1]
    if not (isinstance(matrix, Floats) and matrix.values.is_cpu and matrix.values.element_size() == 2):
        return False
    # Padded, it still takes no more than it would in fp32.
    return computing_type(weight, weight) is torch.float32 and -width % _BLOCK <= (width if may_pad else 0)


def _pack(weight: FrozenWeight) -> None:
    assert isinstance(weight.matrix, Floats)
    values = weight.matrix.values
    largest = float(torch.stack(values.aminmax()).abs().max())
    if _USUAL[0] < largest < _USUAL[1]:  # and so it is finite
        weight.matrix = Prepacked(values, largest)
