"""Finds the linear layers in any code, and sends their calls to `linear`.

Wherever that might not be exact, the call goes through untouched: weights with hooks or parametrizations, tensor
subclasses, a layer's own activation checkpointing, functorch transforms, and gradients that a layer takes by itself.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, has_torch_function

from stagewise._compat.autograd import has_gradient_hooks, saving_hooks, version_of
from stagewise._compat.modules import has_hooks
from stagewise.kernels.adapters import adapter_forward, is_active
from stagewise.kernels.deferral import DeferredGradients, Product, is_worth_deferring
from stagewise.kernels.frozen_weight import FrozenWeight
from stagewise.kernels.linear import Lora, linear
from stagewise.kernels.products import as_rows, is_conv1d, is_dense, is_torchs_linear, uses_onednn

_LINEAR = (functional.linear, torch.ops.aten.linear.default)
_ADDMM = (torch.addmm, torch.ops.aten.addmm.default)  # GPT-2's Conv1D, whose weight is inputs x outputs


def route_frozen(holder: nn.Module, compiles: bool) -> None:
    """Reroute the frozen linear layers, and the adapters, for good."""
    module: Any
    for module in holder.modules():
        forward: Any = None
        if _is_frozen_linear(module) and (isinstance(module.weight, FrozenWeight) or (uses_onednn() and not compiles)):
            forward = functools.partial(_frozen_forward, module.forward, module, None)
        elif _is_plain_lora(module) and not compiles:
            factors = module.lora_A["default"].weight, module.lora_B["default"].weight
            forward = functools.partial(_lora_forward, module.forward, module, module.base_layer, factors)
        elif adapted := adapter_forward(module):
            forward = adapted
        elif compiles and any(isinstance(weight, FrozenWeight) for weight in module.parameters(recurse=False)):
            forward = module.forward
        if forward:
            vars(module)["forward"] = torch.compiler.disable(forward) if compiles else forward


def _is_frozen_linear(module: Any) -> bool:
    is_linear = is_torchs_linear(module) or (is_conv1d(module) and "forward" not in vars(module))
    return is_linear and type(module.weight) in (nn.Parameter, FrozenWeight) and not module.weight.requires_grad


def _is_plain_lora(module: Any) -> bool:
    if not (getattr(module, "is_stagewise_adapter", False) and type(module).__name__ == "Linear"):
        return False
    if module.lora_variant or module.lora_bias["default"] or not _is_frozen_linear(module.base_layer):
        return False
    return type(module.lora_dropout["default"]) is nn.Identity and not any(map(has_hooks, module.modules()))


def _lora_forward(usual: Any, module: Any, layer: Any, factors: tuple[Any, Any], *args: Any, **kwargs: Any) -> Tensor:
    if not is_active(module):
        return usual(*args, **kwargs)
    return _frozen_forward(usual, layer, (*factors, module.scaling["default"]), *args, **kwargs)


def _frozen_forward(usual: Any, layer: Any, lora: Lora | None, *args: Any, **kwargs: Any) -> Tensor:
    product = Product(layer.weight, layer.bias, type(layer) is not nn.Linear)
    output = linear(args[0], product, None, lora) if len(args) == 1 and not kwargs else None
    return usual(*args, **kwargs) if output is None else output


class TrainedRouter(TorchFunctionMode):
    """Reroutes a stage's large trained layers, to defer their weight gradients and to give them this host's kernels."""

    def __init__(self, deferral: DeferredGradients) -> None:
        super().__init__()
        self._deferral = deferral
        self._plain = {id(p) for p in deferral.parameters if type(p) is nn.Parameter and p.is_floating_point()}
        self._large = {id(p) for p in deferral.parameters if is_worth_deferring(p)}
        self._hooks: object = None
        self._forwards: dict[int, Callable[..., Tensor]] = {}  # reused, or the user's torch.compile would recompile

    def linears_of(self, holder: nn.Module) -> list[nn.Module] | None:
        """Return the submodules that hold large weights, or None unless all are torch's own `Linear`."""
        found = [sub for sub in holder.modules() if self._large.intersection(map(id, sub.parameters(recurse=False)))]
        return found if all(map(is_torchs_linear, found)) else None

    @contextlib.contextmanager
    def routing(self, linears: list[nn.Module] | None = None) -> Iterator[None]:
        """Reroute these modules. With none, watch every operation, at the cost of a call into Python for each."""
        self._hooks = saving_hooks()  # a checkpoint that is open now comes back here to recompute; later ones cannot
        routed = list(filter(is_torchs_linear, linears or ()))
        for module in routed:
            vars(module)["forward"] = self._forwards.setdefault(id(module), functools.partial(self._forward, module))
        try:
            with contextlib.nullcontext() if linears else self:
                yield
        finally:
            for module in routed:
                del vars(module)["forward"]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = None
        if func in _LINEAR and not kwargs:
            output = self._reroute(*args)
        elif func in _ADDMM and not kwargs and len(args) == 3 and args[1].dim() == 2:
            output = self._reroute(args[1], args[2], args[0], transposed=True)
        return func(*args, **kwargs or {}) if output is None else output

    def _forward(self, module: Any, input: Any) -> Tensor:
        # A mode or a compiler of the user's must see the usual call.
        is_seen = torch.compiler.is_compiling() or has_torch_function((input,))
        output = None if is_seen else self._reroute(input, module.weight, module.bias)
        return functional.linear(input, module.weight, module.bias) if output is None else output

    def _reroute(self, input: Any, weight: Tensor, bias: Any = None, transposed: bool = False) -> Tensor | None:
        is_exact = self._is_plain(weight, bias, transposed) and saving_hooks() == self._hooks
        return linear(input, Product(weight, bias, transposed), self._deferral) if is_exact else None

    def _is_plain(self, weight: Tensor, bias: Tensor | None, transposed: bool) -> bool:
        if id(weight) not in self._large:
            return False
        if bias is not None and (bias.shape, bias.dtype) != ((weight.shape[transposed],), weight.dtype):
            return False
        parameters = (weight,) if bias is None else (weight, bias)
        return all(id(p) in self._plain and p.requires_grad and not has_gradient_hooks(p) for p in parameters)

    def route_simple(self, modules: Iterable[Any]) -> None:
        """Reroute the linear layers for good, in a stage of only torch's simplest modules, which needs no watching."""
        for module in modules:
            if is_torchs_linear(module) and self._is_plain(module.weight, module.bias, False):
                vars(module)["forward"] = functools.partial(self._simple, Product(module.weight, module.bias, False))

    def _simple(self, product: Product, input: Tensor) -> Tensor:
        """Apply the layer with constant weights, so that autograd's fast code finds only the input's gradient."""
        weight, bias, _ = product
        if not (torch.is_grad_enabled() and is_dense(input) and input.dtype == weight.dtype):
            return functional.linear(input, weight, bias)
        if not input.requires_grad:
            output: Any = linear(input, product, self._deferral)
            return functional.linear(input, weight, bias) if output is None else output
        rows = as_rows(input)
        output = functional.linear(rows, weight.data, None if bias is None else bias.data)
        output.grad_fn.register_prehook(functools.partial(self._defer, product, [rows], version_of(rows)))
        return output if rows is input else output.view(*input.shape[:-1], output.shape[1])

    def _defer(self, product: Product, boxed: list[Tensor], version: int, gradients: Any) -> None:
        if version_of(rows := boxed.pop()) != version:
            raise RuntimeError("the input of a linear layer has been modified by an inplace operation")
        if gradients[0] is not None:
            self._deferral.defer(product, rows.data, gradients[0])
