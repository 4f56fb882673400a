"""A piece is some rows of a weight, in the format that it is held in. It is what is read from the disk at a time."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.common.tree import dtype_name
from stagewise.kernels.formats import Matrix
from stagewise.planning.costs import PIECE_BYTES

_ROWS = 64  # a piece starts at a multiple of this, and so at one of NF4's blocks
ALIGNMENT = 64  # of each tensor within a piece


class Extent(NamedTuple):
    """One tensor of a piece. `attribute` is its name in the `Matrix`."""

    attribute: str
    dtype: str
    shape: list[int]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize


@dataclasses.dataclass(eq=False)
class Piece:
    """Where the rows from `start` to `stop` lie in a file, and all else that is needed to make them a `Matrix`."""

    start: int
    stop: int
    offset: int
    kind: str  # the name of the matrix's class
    settings: dict[str, Any]  # its attributes that are no tensors
    extents: list[Extent]

    @classmethod
    def of(cls, matrix: Matrix, start: int, offset: int) -> "Piece":
        extents = [Extent(name, dtype_name(part.dtype), list(part.shape)) for name, part in matrix.tensors().items()]
        return cls(start, start + matrix.shape[0], offset, type(matrix).__name__, matrix.settings(), extents)

    @property
    def size(self) -> int:
        return sum(extent.size + -extent.size % ALIGNMENT for extent in self.extents[:-1]) + self.extents[-1].size

    def tensors_in(self, content: memoryview) -> dict[str, Tensor]:
        tensors, start = {}, 0
        for extent in self.extents:
            flat = torch.frombuffer(content[start : start + extent.size], dtype=getattr(torch, extent.dtype))
            tensors[extent.attribute] = flat.view(extent.shape)
            start += extent.size + -extent.size % ALIGNMENT
        return tensors

    def matrix(self, tensors: dict[str, Tensor]) -> Matrix:
        return _kinds(Matrix)[self.kind].restored(self.settings, tensors)


def _kinds(base: type[Any]) -> dict[str, type[Any]]:
    return {base.__name__: base} | {name: kind for sub in base.__subclasses__() for name, kind in _kinds(sub).items()}


def row_ranges(rows: int, size: float, step: int = _ROWS) -> list[tuple[int, int]]:
    """Divide a matrix of `size` bytes evenly into pieces. Each starts at a multiple of `step`."""
    height = step * math.ceil(rows / math.ceil(size / PIECE_BYTES) / step)
    return [(start, min(start + height, rows)) for start in range(0, rows, height)]


def cut(matrix: Matrix) -> Iterator[Matrix]:
    """Cut a matrix in any format into pieces."""
    rows, tensors = matrix.shape[0], matrix.tensors()
    step = math.lcm(_ROWS, *(rows // math.gcd(rows, len(tensor)) for tensor in tensors.values()))
    for start, stop in row_ranges(rows, sum(tensor.nbytes for tensor in tensors.values()), step):
        parts = {name: whole[start * len(whole) // rows : stop * len(whole) // rows] for name, whole in tensors.items()}
        yield matrix.restored(matrix.settings() | {"shape": (stop - start, matrix.shape[1])}, parts)
