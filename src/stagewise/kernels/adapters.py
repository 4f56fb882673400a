"""Forwards for PEFT's adapters on fused experts and on single tokens.

PEFT's own build the whole adapted weight in each pass, and autograd keeps it. These leave the weight as it is held.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagewise._compat.pytree import tree_map_only

_PRODUCTS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__)


def factors_of(down: Tensor, up: Tensor, experts: int, transposed: bool) -> tuple[Tensor, Tensor]:
    """Return two stacks of matrices whose product is the experts' change, from LoRA's A and B in PEFT's layout."""
    down, up = down.view(experts, -1, down.shape[1]), up.view(len(up), -1, experts).permute(2, 0, 1)
    return (down.mT, up.mT) if transposed else (up, down)


class _Adapted:
    """Stands for `weight + left @ right` in an experts module. Only an operation other than a product forms the sum."""

    def __init__(self, weight: Tensor, left: Tensor, right: Tensor) -> None:
        self._weight, self._left, self._right, self.shape, self.dtype = weight, left, right, weight.shape, weight.dtype

    @functools.cached_property
    def _experts(self) -> list[tuple[Tensor, Tensor]]:
        # Indexing would give each expert a gradient of the whole stack's size.
        return list(zip(self._left.unbind(), self._right.unbind(), strict=True))

    def _sum(self) -> Tensor:
        return self._weight + (self._left @ self._right).to(self.dtype)

    def __getitem__(self, index: Any) -> Any:
        is_one = isinstance(index, int) or (isinstance(index, Tensor) and index.dim() == 0)
        if not is_one or len(self.shape) != 3:
            return self._sum()[index]
        return _Adapted(self._weight[number := operator.index(index)], *self._experts[number])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sum(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 2 and not kwargs and isinstance(args[0], Tensor) and isinstance(adapted := args[1], cls):
            rows, weight, left, right = args[0], adapted._weight, adapted._left, adapted._right  # noqa: SLF001
            if func is functional.linear:
                return func(rows, weight) + func(func(rows, right), left)
            if func in _PRODUCTS:
                return rows @ weight + rows @ left @ right
        args, kwargs = tree_map_only(cls, cls._sum, (args, kwargs or {}))
        return func(*args, **kwargs)


def _parameter_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    owner, name = module.get_base_layer(), module.parameter_name
    weight, down = getattr(owner, name), module.lora_A["default"].weight
    up = module.lora_B["default"].weight * module.scaling["default"]
    if weight.dim() == 2:
        vars(owner)[name] = weight + (up @ down).to(weight.dtype)
    else:
        vars(owner)[name] = _Adapted(weight, *factors_of(down, up, len(weight), getattr(owner, "is_transposed", False)))
    try:
        return module.base_layer(*args, **kwargs)
    finally:
        del vars(owner)[name]


def _tokens_forward(module: Any, input: Tensor) -> Tensor:
    layer, rows = module.base_layer, module.trainable_tokens_delta["default"]
    tokens = torch.tensor(module.token_indices["default"], device=input.device)
    if isinstance(layer, nn.Linear):
        logits = layer(input)
        trained = functional.linear(input, rows, None if layer.bias is None else layer.bias[tokens])
        return logits.index_copy(-1, tokens, trained.to(logits.dtype))
    if layer.padding_idx is not None:  # its row gets no gradient from the input
        rows = torch.where((tokens == layer.padding_idx)[:, None], rows.detach(), rows)
    is_trained, place = (input[..., None] == tokens).max(-1)
    scale = torch.as_tensor(getattr(layer, "embed_scale", 1.0), dtype=rows.dtype)  # as Gemma's embedding has
    return torch.where(is_trained[..., None], functional.embedding(place, rows) * scale, layer(input))


_FORWARDS = {"ParamWrapper": _parameter_forward, "TrainableTokensLayer": _tokens_forward}


def adapter_forward(module: Any) -> Callable[..., Any] | None:
    """Return the forward for one of those adapters, or None for any other module."""
    if not (getattr(module, "is_stagewise_adapter", False) and (forward := _FORWARDS.get(type(module).__name__))):
        return None
    return functools.partial(_if_active, module.forward, forward, module)


def is_active(module: Any) -> bool:
    """Return whether a layer of PEFT's is as stagewise made it. PEFT can disable, merge or add adapters at any time."""
    return not (module.disable_adapters or module.merged) and module.active_adapters == ["default"]


def _if_active(usual: Any, forward: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    return forward(module, *args, **kwargs) if is_active(module) else usual(*args, **kwargs)
