"""The one path through a linear layer: trained or frozen, in any format, with or without LoRA."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stagewise._compat.autograd import bare_apply, is_transformed
from stagewise.common.ambient import Ambient
from stagewise.kernels.decode import is_decoding
from stagewise.kernels.deferral import DeferredGradients, Product
from stagewise.kernels.formats import Floats, Matrix
from stagewise.kernels.frozen_weight import FrozenWeight
from stagewise.kernels.products import as_rows, computing_type, is_dense, project

Lora = tuple[Tensor, Tensor, float]  # A, B and their scale


@dataclass
class ProductHook(Ambient):
    """Gives the output of each frozen layer that records a gradient. It gets the function that would compute it."""

    call: Callable[[Callable[[], Tensor]], Tensor]


def linear(input: Any, product: Product, deferral: DeferredGradients | None, lora: Lora | None = None) -> Tensor | None:
    """Apply a layer that trains through `deferral`, or else a frozen one. None leaves the call to torch."""
    weight, bias, transposed = product
    # In a decode step the checks below take half as long as the product, and the kernel makes its own.
    is_direct = is_decoding() and not (transposed or torch.is_autocast_enabled("cpu"))
    native = weight.matrix.native if is_direct and isinstance(weight, FrozenWeight) else None
    if native and (output := native.decode(input, lora)) is not None:
        return output if bias is None else output.add_(bias)
    if not is_dense(input) or is_transformed() or weight.requires_grad != (deferral is not None):
        return None
    dtype, width = computing_type(input, weight), weight.shape[transposed]
    if dtype is None or input.shape[-1] != weight.shape[not transposed]:
        return None
    if not input.numel():
        return None if deferral else input.new_empty((*input.shape[:-1], width), dtype=dtype)
    rows = as_rows(input).to(dtype)
    if deferral:
        output = _apply_trained(rows, weight, bias, product, deferral)
    else:
        matrix = weight.matrix if isinstance(weight, FrozenWeight) else Floats(weight)
        output = _frozen(rows, bias, lora, matrix, transposed)
    return output if input.dim() == 2 else output.view(*input.shape[:-1], width)


def _frozen(rows: Tensor, bias: Tensor | None, lora: Lora | None, matrix: Matrix, transposed: bool) -> Tensor:
    down, up, scale = lora or (None, None, 0.0)
    low_rank = None if down is None else project(rows.detach(), down.detach().to(rows.dtype))
    compute = functools.partial(_frozen_product, rows, bias, up, low_rank, scale, matrix, transposed)
    if not torch.is_grad_enabled():
        return compute()
    # Recomputing stops at the last tensor that is saved. Since saving comes first, it stops before the last product.
    output = _apply_frozen(rows, bias, down, up, low_rank, scale, matrix, transposed)
    is_hooked = output.requires_grad and ProductHook.is_in_use()
    with torch.no_grad():
        output.data = ProductHook.current().call(compute) if is_hooked else compute()
    return output


def _frozen_product(
    rows: Tensor, bias: Tensor | None, up: Any, low_rank: Tensor | None, scale: float, matrix: Matrix, transposed: bool
) -> Tensor:
    """Return the layer's output. `low_rank` is the output of LoRA's A."""
    output = matrix.times(rows) if transposed else matrix.project(rows)
    if bias is not None:
        output += bias
    if low_rank is not None:
        output.addmm_(low_rank, up.to(rows.dtype).T, alpha=scale)
    return output


class _Frozen(torch.autograd.Function):
    """Saves no copy of the weight. The backward pass upcasts or dequantizes it again."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, bias: Any, down: Any, up: Any, low_rank: Any, *settings: Any) -> Tensor:
        """Return a tensor of the output's shape, which `_frozen` gives its values."""
        ctx.settings = _, matrix, transposed = settings
        if down is not None:
            ctx.save_for_backward(rows, low_rank, down, up)
        return rows.new_empty_strided((len(rows), matrix.shape[transposed]), (0, 0))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (scale, matrix, transposed), needed = incoming, ctx.settings, ctx.needs_input_grad
        is_differentiated = torch.is_grad_enabled()  # as for a gradient penalty
        of_rows = of_down = of_up = None
        if needed[0]:
            of_rows = _frozen(gradient, None, None, matrix, not transposed)
        if saved := ctx.saved_tensors:
            rows, down, up = saved[0], saved[2].to(gradient.dtype), saved[3].to(gradient.dtype)
            low_rank, of_low_rank = rows @ down.T if is_differentiated else saved[1], gradient @ up * scale
            of_down, of_up = of_low_rank.T @ rows, gradient.T @ (low_rank * scale)
            if of_rows is not None:
                of_rows = of_rows + of_low_rank @ down if is_differentiated else of_rows.addmm_(of_low_rank, down)
        return of_rows, gradient.sum(0) if needed[1] else None, of_down, of_up, None, None, None, None


class _Trained(torch.autograd.Function):
    """Computes in the dtype of `rows`, and defers the gradients of the weight and the bias where it may."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, product: Product, deferral: Any) -> Tensor:
        ctx.deferral, ctx.product, cast = deferral, product, weight.to(rows.dtype)
        ctx.save_for_backward(rows, cast)
        ctx.set_materialize_grads(False)
        return project(rows, cast.T if product.transposed else cast, None if bias is None else bias.to(rows.dtype))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        if (gradient := incoming[0]) is None:
            return None, None, None, None, None
        (rows, weight), product, needed = ctx.saved_tensors, ctx.product, ctx.needs_input_grad
        is_differentiated = torch.is_grad_enabled()  # as for a gradient penalty
        times = functional.linear if is_differentiated else project
        weight = product.weight.to(rows.dtype) if is_differentiated else weight
        of_rows = times(gradient, weight if product.transposed else weight.T) if needed[0] else None
        if ctx.deferral.is_collecting and not (is_differentiated or ctx.deferral.is_full):
            ctx.deferral.defer(product, rows.detach(), gradient)
            return of_rows, None, None, None, None
        left, right = product.factors(rows, gradient)
        return of_rows, times(left, right.T), gradient.sum(0) if needed[2] else None, None, None


_apply_frozen, _apply_trained = bare_apply(_Frozen), bare_apply(_Trained)
