"""Puts off the weight gradients of linear layers, and computes them later for several micro-batches at once.

It works on any layer that calls `linear` with a plain parameter. Wherever that might not be exact, the call goes
through untouched: weights with hooks or parametrizations, tensor subclasses, autocast, activation checkpointing,
functorch transforms, and gradients that a layer takes by itself.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LINEAR = (functional.linear, torch.ops.aten.linear.default)
_SMALLEST_WEIGHT = 128 * 128  # below this, Python costs more than putting off saves
_ROWS_WORTH_MERGING = 256  # a product with more rows is efficient already, and joining would only copy


class Deferral(TorchFunctionMode):
    """For one stage. Forward passes run under it, backward passes under `collecting`."""

    def __init__(self, parameters: Iterable[nn.Parameter], most_bytes: float) -> None:
        super().__init__()
        self.is_collecting = False
        self._parameters = list(parameters)
        self._own = {id(part) for part in self._parameters if type(part) is nn.Parameter and part.is_floating_point()}
        self._large = {id(part) for part in self._parameters if self.may_help([part])}
        self._most_bytes = most_bytes
        self._pending: dict[tuple[int, int], _Pending] = {}
        self._bytes = 0
        self._without_gradient = list(self._parameters)

    @staticmethod
    def may_help(parameters: Iterable[nn.Parameter]) -> bool:
        return any(part.dim() == 2 and part.numel() >= _SMALLEST_WEIGHT for part in parameters)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            return func(*args, **kwargs)
        if func in _LINEAR and self._can_defer(*args):
            return _apply_linear(self, *args) if len(args) == 3 else _apply_linear(self, *args, None)
        return func(*args)

    def take_over(self, modules: Iterable[nn.Module]) -> None:
        """For a stage of nothing but torch's simplest modules, which then needs no watching."""
        for module in modules:
            if type(module) is nn.Linear and self._has_plain(module.weight, module.bias):
                vars(module)["forward"] = functools.partial(self._simple_linear, module.weight, module.bias)

    def _simple_linear(self, weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
        """Autograd sees constant weights, and so finds only the input's gradient, by its own fast code."""
        if not (torch.is_grad_enabled() and _is_dense(input)):
            return functional.linear(input, weight, bias)
        if not input.requires_grad:
            return _apply_linear(self, input, weight, bias)
        rows = _as_rows(input)
        output = functional.linear(rows, weight.data, None if bias is None else bias.data)
        node: Any = output.grad_fn
        node.register_prehook(functools.partial(self._note, weight, bias, [rows], rows._version))
        return output if rows is input else output.view(*input.shape[:-1], output.shape[1])

    def _note(self, weight: Tensor, bias: Tensor | None, boxed: list[Tensor], version: int, gradients: Any) -> None:
        if (input := boxed.pop())._version != version:
            raise RuntimeError("the input of a linear layer has been modified by an inplace operation")
        if gradients[0] is not None:
            self.put_off(weight, bias, input.data, gradients[0])

    def _can_defer(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        return (
            self._has_plain(weight, bias)
            and _is_dense(input)
            and torch.is_grad_enabled()
            and not torch._C._is_any_autocast_enabled()
            and not torch._C._are_functorch_transforms_active()
            and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
        )

    def _has_plain(self, weight: Tensor, bias: Tensor | None) -> bool:
        return (
            id(weight) in self._large
            and self._is_plain(weight)
            and (bias is None or (self._is_plain(bias) and bias.shape == weight.shape[:1]))
        )

    def _is_plain(self, parameter: Tensor) -> bool:
        return (
            id(parameter) in self._own
            and parameter.requires_grad
            and not parameter._backward_hooks
            and not parameter._post_accumulate_grad_hooks
        )

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        self.is_collecting = True
        try:
            yield
        finally:
            self.is_collecting = False
        # Autograd may adopt a gradient's memory as a parameter's .grad and add to it while it is still held here.
        for parameter in self._without_gradient:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        self._without_gradient = [part for part in self._without_gradient if part.grad is None]

    def put_off(self, weight: Tensor, bias: Tensor | None, input: Tensor, gradient: Tensor) -> None:
        key = id(weight), id(bias)
        pending = self._pending.get(key) or self._pending.setdefault(key, _Pending(weight, bias))
        pending.inputs.append(input)
        pending.gradients.append(gradient)
        self._bytes += input.nbytes + gradient.nbytes

    def holds(self, parameter: Tensor) -> bool:
        return any(id(parameter) in key for key in self._pending)

    @property
    def is_full(self) -> bool:
        return self._bytes > self._most_bytes

    @torch.no_grad()
    def catch_up(self, computed: Callable[[Tensor | None], None] = lambda _: None) -> None:
        """In the order of a backward pass. `computed` is told each parameter."""
        for key in list(self._pending):
            pending = self._pending.pop(key)
            pending.compute()
            computed(pending.weight)
            computed(pending.bias)
        self._bytes = 0
        self._without_gradient = [part for part in self._without_gradient if part.grad is None]  # these are our own

    def begin_step(self) -> None:
        self._without_gradient = list(self._parameters)


class _Pending:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self.inputs: list[Tensor] = []
        self.gradients: list[Tensor] = []

    def compute(self) -> None:
        weight, bias = self.weight, self.bias
        inputs, gradients = ([_as_rows(each) for each in held] for held in (self.inputs, self.gradients))
        if len(inputs) > 1 and len(inputs[0]) < _ROWS_WORTH_MERGING:
            inputs, gradients = [torch.cat(inputs)], [torch.cat(gradients)]
        for input, gradient in zip(inputs, gradients, strict=True):
            if weight.grad is None:
                weight.grad = torch.mm(gradient.T, input, out=torch.empty_like(weight))
            else:
                weight.grad = weight.grad.to_dense().addmm_(gradient.T, input)
            if bias is not None:
                bias.grad = gradient.sum(0) if bias.grad is None else bias.grad.add_(gradient.sum(0))


def _is_dense(input: Any) -> bool:
    return type(input) is Tensor and input.layout is torch.strided and not input.is_nested


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deferral: Deferral, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.deferral, ctx.parameters = deferral, (weight, bias)
        ctx.save_for_backward(input, weight)
        ctx.set_materialize_grads(False)
        # Detached, because a view made in here could not be changed in place by the next layer.
        output = functional.linear(input, weight, bias)
        return output if input.dim() == 2 else output.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        if (gradient := incoming[0]) is None:
            return None, None, None, None
        input, weight = ctx.saved_tensors
        input_gradient = gradient.matmul(weight) if ctx.needs_input_grad[1] else None
        if ctx.deferral.is_collecting and not torch.is_grad_enabled():
            ctx.deferral.put_off(*ctx.parameters, input.detach(), gradient)
            return None, input_gradient, None, None
        rows = _as_rows(gradient)
        bias_gradient = rows.sum(0) if ctx.needs_input_grad[3] else None
        return None, input_gradient, rows.T @ _as_rows(input), bias_gradient


# Function.apply itself only prepares for functorch, which is ruled out here, and costs as much as the call.
_apply_linear: Any = vars(torch._C._FunctionBase)["apply"].__get__(None, _Linear)
