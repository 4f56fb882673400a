"""A frozen weight that stays on the disk, and is multiplied a piece at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.kernels.formats import Floats, Matrix
from stagewise.offload.pieces import Piece
from stagewise.offload.window import Source, Window
from stagewise.storage.weight_disk import WeightFile, buffer_for


class Streamed(Matrix):
    def __init__(self, pieces: Sequence[Piece], file: WeightFile, device: torch.device, window: Window) -> None:
        self.shape, self.device = (pieces[-1].stop, pieces[0].settings["shape"][1]), device
        self.sources, self._window = [Source(piece, file, device) for piece in pieces], window
        self.float_type = getattr(torch, pieces[0].extents[0].dtype) if pieces[0].kind == Floats.__name__ else None

    def rows(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        rows = torch.empty(stop - start, self.shape[1], dtype=dtype, device=self.device)
        for source in self.sources:
            first = source.piece.start
            if (low := max(start, first)) < (high := min(stop, source.piece.stop)):
                rows[low - start : high - start] = self._window.fetch(source).rows(low - first, high - first, dtype)
        return rows

    def add_times(self, total: Any, rows: Tensor) -> Tensor:
        for source in self.sources:
            total = self._window.fetch(source).add_times(total, rows[:, source.piece.start : source.piece.stop])
        return total

    def project(self, rows: Tensor) -> Tensor:
        parts = [self._window.fetch(source).project(rows) for source in self.sources]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def take(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """Look rows up, as an embedding does. Only those rows are read."""
        if self.float_type is None:
            return super().take(indices, dtype)
        numbers, places = indices.cpu().unique(return_inverse=True)
        rows = torch.empty(len(numbers), self.shape[1], dtype=self.float_type)
        size, height = self.shape[1] * self.float_type.itemsize, self.sources[0].piece.stop
        buffer = buffer_for(size)
        for row, number in zip(rows, numbers.tolist(), strict=True):
            if not 0 <= number < self.shape[0]:
                raise IndexError(f"index {number} is out of range for an embedding of {self.shape[0]} rows")
            piece, file, _ = self.sources[number // height]
            row.copy_(torch.frombuffer(file.read(piece.offset + number % height * size, size, buffer), dtype=row.dtype))
        return torch.embedding(rows.to(self.device), places.to(self.device)).to(dtype)
