"""The formats that a frozen weight is held in. Each decides how it is multiplied.

A weight counts as a matrix, with all its axes but the last as the rows.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from stagewise.common.extras import library
from stagewise.kernels.decode import is_decoding
from stagewise.kernels.native import NativeWeight
from stagewise.kernels.products import add_product, project, uses_blocked, uses_onednn

_NF4_BLOCK = 64  # entries that share one scale
# This many entries are converted at a time. A CPU thread's share stays in its cache; a GPU wants few, large products.
_CPU_TILE, _DEVICE_TILE = 1 << 18, 1 << 26
_FEWEST_ROWS = 256  # of a tile; with fewer, going through the input again for each would cost more
_FEW_ROWS, _VECTOR = range(7, 33), 16
_scratch: dict[torch.dtype, Tensor] = {}


class Matrix(ABC):
    """A weight that gives any of its rows in a floating-point type. Products convert it a tile at a time."""

    shape: tuple[int, int]
    device: torch.device

    @abstractmethod
    def rows(self, start: int, stop: int, dtype: torch.dtype) -> Tensor: ...

    def take(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.embedding(self.rows(0, self.shape[0], dtype), indices)

    def tiles(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Yield each tile's slice of rows and its values. A tile is valid only until the next one is yielded."""
        for part in _tiles(self.shape, self.device):
            yield part, self.rows(part.start, part.stop, dtype)

    def tensors(self) -> dict[str, Tensor]:
        """Return what holds the values. In each format, these tensors' first axis runs along the rows."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def settings(self) -> dict[str, Any]:
        """Return all else that `restored` needs, as values that JSON can hold."""
        plain = {name: value for name, value in vars(self).items() if isinstance(value, int | str | torch.dtype)}
        named = {name: str(value) if isinstance(value, torch.dtype) else value for name, value in plain.items()}
        return named | {"shape": self.shape}

    @classmethod
    def restored(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        matrix = cls.__new__(cls)
        for name, value in settings.items():
            vars(matrix)[name] = getattr(torch, value[6:]) if str(value).startswith("torch.") else value
        vars(matrix).update(tensors, shape=tuple(matrix.shape), device=next(iter(tensors.values())).device)
        return matrix

    @functools.cached_property
    def native(self) -> NativeWeight | None:
        """The weight as the kernels in C read it, or None if they do not know this format."""
        return None

    def _blocked_product(self, rows: Tensor, transposes: bool, total: Tensor | None = None) -> Tensor | None:
        is_large = uses_blocked(len(rows) * math.prod(self.shape))
        return self.native.multiply(rows, transposes, total) if is_large and self.native else None

    def project(self, rows: Tensor) -> Tensor:
        """Return `rows @ matrix.T`."""
        if is_decoding() and self.native and (decoded := self.native.decode(rows.contiguous())) is not None:
            return decoded
        if (blocked := self._blocked_product(rows, transposes=True)) is not None:
            return blocked
        count, is_mkl = rows.shape[0], rows.is_cpu and not uses_onednn()
        if count in _FEW_ROWS and is_mkl and rows.dtype is torch.float32:
            # With few rows, as in decoding, MKL is faster with the weight on the left and a full vector on the right.
            columns = functional.pad(rows.T, (0, -count % _VECTOR)).contiguous()
            output = rows.new_empty(self.shape[0], columns.shape[1])
            for part, tile in self.tiles(rows.dtype):
                torch.mm(tile, columns, out=output[part])
            return output.T[:count].clone(memory_format=torch.contiguous_format)
        for part, tile in self.tiles(rows.dtype):
            if part.stop - part.start == self.shape[0]:
                return project(rows, tile)
            output = output if part.start else rows.new_empty(count, self.shape[0])
            if is_mkl:
                torch.mm(rows, tile.T, out=output[:, part])
            else:
                output[:, part] = project(rows, tile)
        return output

    def times(self, rows: Tensor) -> Tensor:
        """Return `rows @ matrix`. The tiles' products are summed in fp32, as one product would be."""
        return self.add_times(None, rows).to(rows.dtype)

    def add_times(self, total: Any, rows: Tensor) -> Tensor:
        """Add `rows @ matrix` to `total` in place and return it. With no `total`, return the product."""
        if (blocked := self._blocked_product(rows, transposes=False, total=total)) is not None:
            return blocked
        for part, tile in self.tiles(rows.dtype):
            total = total if total is None else total.to(torch.promote_types(rows.dtype, torch.float32))
            total = add_product(total, rows[:, part], tile)
        return total


def _tiles(shape: tuple[int, int], device: torch.device) -> list[slice]:
    entries = _CPU_TILE * torch.get_num_threads() * (4 if uses_onednn() else 1)  # oneDNN takes longer to call
    return _even_parts(shape[0], max(_FEWEST_ROWS, (entries if device.type == "cpu" else _DEVICE_TILE) // shape[1]))


@functools.cache
def _even_parts(rows: int, about: int) -> list[slice]:
    """Split the rows into even slices, each of which starts an NF4 block whatever the matrix's width."""
    step = _NF4_BLOCK * math.ceil(rows / max(1, round(rows / about)) / _NF4_BLOCK)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def _scratch_for(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the scratch buffer that all tiles are upcast into. Allocating for each would cost more than the copy."""
    if len(_scratch.get(dtype, ())) < stored.numel():
        _scratch[dtype] = torch.empty(2 * stored.numel(), dtype=dtype, device=stored.device)
    return _scratch[dtype][: stored.numel()].view(stored.shape)


class Floats(Matrix):
    """A matrix of unquantized values, in 16 or 32 bits."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.shape, self.device = values, (values.shape[0], values.shape[1]), values.device

    def rows(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return (self.values if stop - start == self.shape[0] else self.values[start:stop]).to(dtype)

    def take(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.embedding(self.values, indices).to(dtype)

    @functools.cached_property
    def native(self) -> NativeWeight:
        return NativeWeight(self.shape, self.values)

    @functools.cached_property
    def _steps(self) -> dict[torch.dtype, list[tuple[slice, Tensor, Tensor]]]:
        """For each dtype, each tile's slice, its stored values, and where they are upcast to."""
        return {}

    def tiles(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        if dtype == self.values.dtype:
            return iter([(slice(0, self.shape[0]), self.values)])
        if not self.values.is_cpu:
            return super().tiles(dtype)
        if dtype not in self._steps:
            parts = [(part, self.values[part]) for part in _tiles(self.shape, self.device)]
            self._steps[dtype] = [(part, stored, _scratch_for(stored, dtype)) for part, stored in parts]
        return ((part, upcast.copy_(stored)) for part, stored, upcast in self._steps[dtype])


class Int8(Matrix):
    """A matrix in bitsandbytes' int8, with a scale per row. Unlike LLM.int8(), it leaves the activations alone."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        quantize = library("bitsandbytes.functional").int8_vectorwise_quant
        self.shape, self.device = (values.shape[0], values.shape[1]), device
        self._codes = torch.empty(self.shape, dtype=torch.int8, device=device)
        self._scales = torch.empty(len(values), 1, device=device)
        for part in _tiles(self.shape, values.device):
            codes, largest, _ = quantize(values[part].float())
            self._codes[part], self._scales[part] = codes, largest[:, None] / 127

    def rows(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return self._codes[start:stop].float().mul_(self._scales[start:stop]).to(dtype)

    @functools.cached_property
    def native(self) -> NativeWeight:
        return NativeWeight(self.shape, self._codes, self._scales)


class Nf4(Matrix):
    """A matrix in bitsandbytes' 4-bit NF4. It is quantized on the CPU, so that it is the same for every device."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        library("bitsandbytes")
        self.shape, self.device = (values.shape[0], values.shape[1]), device
        blocks = -(-values.numel() // _NF4_BLOCK)
        self._codes = torch.empty(blocks, _NF4_BLOCK // 2, dtype=torch.uint8, device=device)
        self._scales = torch.empty(blocks, device=device)
        for part in _tiles(self.shape, values.device):
            flat = values[part].flatten().float()
            flat = functional.pad(flat, (0, -len(flat) % _NF4_BLOCK))
            codes, scales = torch.ops.bitsandbytes.quantize_4bit(flat, _NF4_BLOCK, "nf4", torch.uint8)
            first = part.start * self.shape[1] // _NF4_BLOCK
            self._codes[first : first + len(scales)] = codes.view(len(scales), -1)
            self._scales[first : first + len(scales)] = scales

    def rows(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        begin, end = start * self.shape[1], stop * self.shape[1]
        blocks = slice(begin // _NF4_BLOCK, -(-end // _NF4_BLOCK))
        scales = self._scales[blocks]
        values = torch.ops.bitsandbytes.dequantize_4bit(
            self._codes[blocks].view(-1, 1), scales, _NF4_BLOCK, "nf4", (len(scales), _NF4_BLOCK), dtype
        )
        return values.view(-1)[begin % _NF4_BLOCK :][: end - begin].view(stop - start, -1)

    @functools.cached_property
    def native(self) -> NativeWeight:
        levels = library("bitsandbytes.functional").get_4bit_type("nf4", device="cpu")
        return NativeWeight(self.shape, self._codes, self._scales, levels)


def compact(values: Tensor, form: str, device: torch.device) -> Matrix:
    """Return the values as a matrix in `form`, which is any value of `model.frozen_dtype` but fp32."""
    rows = values.detach().reshape(-1, values.shape[-1])
    if form in ("int8", "nf4"):
        return (Int8 if form == "int8" else Nf4)(rows, device)
    return Floats(rows.to(device, torch.bfloat16 if form == "bf16" else rows.dtype))
