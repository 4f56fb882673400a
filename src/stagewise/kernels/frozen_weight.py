"""A frozen weight that looks like the full-precision one to any code, but holds only its compact format."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise._compat.dispatch import named_arguments, wrapper_like, written_names
from stagewise._compat.pytree import tree_map_only
from stagewise.common.tree import tensors_in
from stagewise.errors import StagewiseError
from stagewise.kernels.formats import Matrix, compact
from stagewise.kernels.quantized import Published

aten = torch.ops.aten
_VIEWS = (aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default, aten.unsqueeze.default)


class FrozenWeight(Tensor):
    """A compact weight that each operation upcasts or dequantizes. Views stay compact, so autograd saves no copy."""

    matrix: Matrix
    first_row: int
    stored_shape: tuple[int, ...]  # before `views`
    views: tuple[Callable[[Tensor], Tensor], ...]

    def __new__(
        cls,
        matrix: Matrix,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        first_row: int = 0,
        views: tuple[Callable[[Tensor], Tensor], ...] = (),
    ) -> "FrozenWeight":
        outline = torch.empty(shape, dtype=dtype, device="meta")
        for view in views:
            outline = view(outline)
        with torch.inference_mode(False):  # a view shares the weight's version counter, and so needs one
            made = wrapper_like(cls, outline, matrix.device)
        made.matrix, made.first_row, made.stored_shape, made.views = matrix, first_row, shape, views
        return made

    def materialize(self) -> Tensor:
        stop = self.first_row + math.prod(self.stored_shape[:-1])
        values = self.matrix.rows(self.first_row, stop, self.dtype).reshape(self.stored_shape)
        for view in self.views:
            values = view(values)
        return values

    def _like(self, dtype: torch.dtype, *views: Callable[[Tensor], Tensor]) -> "FrozenWeight":
        return FrozenWeight(self.matrix, self.stored_shape, dtype, self.first_row, (*self.views, *views))

    def _still_compact(self, func: Any, rest: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if func in (aten.detach.default, aten.alias.default):
            return self._like(self.dtype)
        if func in _VIEWS:
            return self._like(self.dtype, lambda values: func(values, *rest, **kwargs))
        if func is aten._to_copy.default and (kwargs.get("device") or self.device) == self.device:  # noqa: SLF001
            dtype = kwargs.get("dtype") or self.dtype
            return self._like(dtype) if dtype.is_floating_point else None
        if self.views:
            return None
        if func is aten.select.int and rest[0] == 0 and self.dim() > 2:  # one expert of many
            first = self.first_row + range(len(self))[rest[1]] * math.prod(self.stored_shape[1:-1])
            return FrozenWeight(self.matrix, self.stored_shape[1:], self.dtype, first)
        if func is aten.embedding.default and self.stored_shape == self.matrix.shape:
            return self.matrix.take(rest[0], self.dtype)
        return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls) and (result := args[0]._still_compact(func, args[1:], kwargs)) is not None:  # noqa: SLF001
            return result
        given = named_arguments(func, args, kwargs)
        if any(isinstance(tensor, cls) for name in written_names(func) for tensor in tensors_in(given[name])):
            raise StagewiseError(
                "a frozen weight is changed in place. Set model.frozen_dtype=fp32, which allows that, and "
                "model.offload=never."
            )
        args, kwargs = tree_map_only(cls, cls.materialize, (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"FrozenWeight({type(self.matrix).__name__}, {list(self.shape)})"


def dequantized(tensor: Tensor) -> Tensor:
    return tensor.materialize() if isinstance(tensor, FrozenWeight) else tensor


def held_as(values: Tensor, form: str, device: torch.device) -> Matrix:
    """Return stored values as a matrix in `form`. In "stored", those of a quantized checkpoint keep their codes."""
    if form == "stored" and isinstance(values, FrozenWeight) and isinstance(values.matrix, Published):
        return values.matrix.to(device)
    return compact(dequantized(values), form, device)
