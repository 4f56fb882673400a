"""Weights for probing. How a layer treats a batch does not depend on their values, so large ones are never made."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stagewise._compat.dispatch import TorchDispatchMode, named_arguments, written_names
from stagewise.common.tree import tensors_in
from stagewise.inspection.probe.thin_products import RANK, pattern, thin_product

LARGE = 1 << 18  # entries
_ROWS = 97


class StandIns(TorchFunctionMode):
    """Replaces a layer's large parameters, and shakes the small ones, where a gate at zero would hide things."""

    def __init__(self, module: nn.Module, shake: bool) -> None:
        super().__init__()
        parameters = [param for param in module.parameters() if param.is_floating_point()]
        self._large = {id(param) for param in parameters if param.numel() > LARGE}
        self._by_memory = {_memory_of(param): param for param in parameters if id(param) in self._large}
        self._unfilled, self.written = dict(self._by_memory), set[int]()
        self._small: dict[tuple[Any, ...], Tensor] = {}
        self.parameters = [param for param in module.parameters() if id(param) not in self._large]
        for param in parameters:
            if id(param) in self._large:
                param.requires_grad_(False)
            elif shake and param.element_size() > 1:
                noise = torch.randn(param.shape)
                param.data += (
                    noise * 0.5 * param[0].numel() ** -0.5 if param.dim() > 1 and param.numel() else 0.1 * noise.abs()
                )

    @property
    def trained(self) -> list[Tensor]:
        return [tensor for tensor in (*self.parameters, *self._small.values()) if tensor.requires_grad]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._large:
                stack.enter_context(self)
                stack.enter_context(_Filling(self))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_replaceable = func in (functional.linear, functional.embedding) and len(args) > 1
        result = self._replace(func, *args, **kwargs) if is_replaceable else None
        return func(*args, **kwargs) if result is None else result

    def _replace(self, function: Any, input: Any, weight: Any = None, *rest: Any, **keywords: Any) -> Tensor | None:
        if id(weight) not in self._large or weight.dim() != 2:
            return None
        if function is functional.linear:
            thin = functional.linear(input, self._matrix(weight, RANK, weight.shape[1]))
            return functional.linear(
                thin, self._matrix(weight, weight.shape[0], RANK, trained=False), *rest, **keywords
            )
        if rest or keywords.get("max_norm") or not 0 <= input.min() <= input.max() < len(weight):
            return None
        table = self._matrix(weight, _ROWS, weight.shape[1])
        keywords["padding_idx"] = None
        return functional.embedding(input % _ROWS, table, **keywords) * table.shape[1] ** 0.5

    def _matrix(self, weight: Tensor, *shape: int, trained: bool = True) -> Tensor:
        if (key := (id(weight), *shape)) not in self._small:
            self._small[key] = pattern(shape, weight.dtype).requires_grad_(trained)
        return self._small[key]

    def is_large(self, tensor: Tensor) -> bool:
        return _memory_of(tensor) in self._by_memory

    def rewritten(self) -> list[nn.Parameter]:
        """Return the large parameters that a call has written to, or has given other memory."""
        return [
            param for memory, param in self._by_memory.items() if memory in self.written or _memory_of(param) != memory
        ]

    def fill(self, tensor: Tensor) -> None:
        if (whole := self._unfilled.pop(_memory_of(tensor), None)) is not None:
            whole.data.copy_(pattern(tuple(whole.shape), whole.dtype))


def _memory_of(tensor: Tensor) -> int:
    is_plain = tensor.layout == torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return (is_plain and tensor.untyped_storage().data_ptr()) or id(tensor)


class _Filling(TorchDispatchMode):
    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and (product := thin_product(func, args, self._stand_ins.is_large)) is not None:
            return product
        for tensor in () if func.is_view else tensors_in(args):
            self._stand_ins.fill(tensor)
        for name in written_names(func):
            self._stand_ins.written.update(map(_memory_of, tensors_in(named_arguments(func, args, kwargs or {})[name])))
        return func(*args, **(kwargs or {}))
