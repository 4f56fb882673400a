"""The formats of checkpoints that were published quantized. A weight is held with the codes that its file has."""

import functools
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from stagewise.common.extras import library
from stagewise.kernels.formats import Matrix
from stagewise.kernels.native import NativeWeight

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits; the fourth is the sign


class Published(Matrix):
    """A matrix of codes and scales, as its publisher quantized it."""

    def __init__(self, codes: Tensor, scales: Tensor, shape: tuple[int, int]) -> None:
        self._codes, self._scales, self.shape, self.device = codes, scales, shape, codes.device

    def to(self, device: torch.device) -> Self:
        return self.restored(self.settings(), {name: tensor.to(device) for name, tensor in self.tensors().items()})


class FourBits(Published):
    """bitsandbytes' NF4 or FP4, in blocks of any size. Its values are rounded to `dtype`, as bitsandbytes does."""

    def __init__(
        self, codes: Tensor, scales: Tensor, shape: tuple[int, int], block: int, kind: str, dtype: torch.dtype
    ) -> None:
        if missing := len(scales) * block // 2 - len(codes):
            codes = functional.pad(codes, (0, missing))
        super().__init__(codes.view(len(scales), -1), scales, shape)
        self._block, self._kind, self._dtype = block, kind, dtype

    def rows(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        begin, end, block = start * self.shape[1], stop * self.shape[1], self._block
        blocks = slice(begin // block, -(-end // block))
        scales = self._scales[blocks]
        values = torch.ops.bitsandbytes.dequantize_4bit(
            self._codes[blocks].view(-1, 1), scales, block, self._kind, (len(scales), block), self._dtype
        )
        return values.view(-1)[begin % block :][: end - begin].view(stop - start, -1).to(dtype)

    @functools.cached_property
    def native(self) -> NativeWeight | None:
        if self._block != 64:
            return None
        levels = library("bitsandbytes.functional").get_4bit_type(self._kind, device="cpu")
        return NativeWeight(self.shape, self._codes, self._scales, levels, rounded_to=self._dtype)


class EightBits(Published):
    """bitsandbytes' int8, with a scale for each row."""

    def rows(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return self._codes[start:stop].float().mul_(self._scales[start:stop]).to(dtype)

    @functools.cached_property
    def native(self) -> NativeWeight:
        return NativeWeight(self.shape, self._codes, self._scales)


class Mxfp4(Published):
    """Experts in MXFP4: 32 values share a power of two. Files hold each expert transposed, outputs first."""

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        experts, outputs, blocks, size = codes.shape
        super().__init__(codes, scales, (experts * blocks * size * 2, outputs))

    def rows(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        height = self.shape[0] // len(self._codes)
        experts = slice(start // height, -(-stop // height))
        values = torch.tensor([*_FP4, *(-value for value in _FP4)], device=self.device)
        pairs = torch.cartesian_prod(values, values).flip(1)  # by a byte, whose low half comes first
        decoded = torch.embedding(pairs, self._codes[experts].int()).flatten(3)
        decoded *= torch.exp2(self._scales[experts, :, :, None].float() - 127)
        return decoded.flatten(2).mT.flatten(0, 1)[start % height :][: stop - start].to(dtype)
