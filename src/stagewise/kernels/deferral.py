"""Holds the deferred weight gradients, and computes them for several micro-batches at once."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stagewise.kernels.products import add_product

_ROWS_WORTH_MERGING = 256  # a product with more rows is efficient already, and joining would only copy
_SMALLEST_WEIGHT = 128 * 128  # below this, Python costs more than deferring saves


def is_worth_deferring(parameter: Tensor) -> bool:
    return parameter.dim() == 2 and parameter.numel() >= _SMALLEST_WEIGHT


class Product(NamedTuple):
    """A linear layer's parameters. A `transposed` weight is inputs x outputs."""

    weight: Tensor
    bias: Tensor | None
    transposed: bool

    def factors(self, input: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two matrices whose product is the weight's gradient."""
        return (input.T, gradient) if self.transposed else (gradient.T, input)


class DeferredGradients:
    """Keeps what one stage needs to compute its weight gradients later, as the zero_bubble schedule wants.

    The stage's backward passes run under `collecting`, and `linear` feeds it.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], most_bytes: float) -> None:
        self.is_collecting = False
        self.parameters = list(parameters)
        self._most_bytes = most_bytes
        self._pending: dict[tuple[int, int, bool], tuple[Product, list[tuple[Tensor, ...]]]] = {}
        self._held: set[int] = set()
        self._bytes = 0
        self._without_gradient = list(self.parameters)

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

    def defer(self, product: Product, rows: Tensor, gradient: Tensor) -> None:
        key = id(product.weight), id(product.bias), product.transposed
        self._pending.setdefault(key, (product, []))[1].append((rows, gradient))
        self._held.update(key[:2])
        self._bytes += rows.nbytes + gradient.nbytes

    def holds(self, parameter: Tensor) -> bool:
        return id(parameter) in self._held

    @property
    def is_full(self) -> bool:
        return self._bytes > self._most_bytes

    @torch.no_grad()
    def compute(self, computed: Callable[[Tensor | None], None] = lambda _: None) -> None:
        """Compute the deferred gradients in the order of a backward pass, and call `computed` with each parameter."""
        for key in list(self._pending):
            product, pairs = self._pending.pop(key)
            _accumulate(product, pairs)
            computed(product.weight)
            computed(product.bias)
        self._held.clear()
        self._bytes = 0
        self._without_gradient = [part for part in self._without_gradient if part.grad is None]  # ours need no clone

    def begin_step(self) -> None:
        self._without_gradient = list(self.parameters)


def _accumulate(product: Product, pairs: list[tuple[Tensor, ...]]) -> None:
    """Add to a layer's gradients, from its input and its output's gradient in each micro-batch."""
    weight, bias, _ = product
    # A product in 16 bits is rounded, so merging those would make the result depend on the schedule.
    if len(pairs) > 1 and len(pairs[0][0]) < _ROWS_WORTH_MERGING and all(r.dtype == weight.dtype for r, _ in pairs):
        pairs = [tuple(map(torch.cat, zip(*pairs, strict=True)))]
    for rows, gradient in pairs:
        total = add_product(None if weight.grad is None else weight.grad.to_dense(), *product.factors(rows, gradient))
        is_like = total.dtype == weight.dtype and total.stride() == weight.stride()
        weight.grad = total if is_like else torch.empty_like(weight).copy_(total)
        if bias is not None:
            bias.grad = gradient.sum(0).to(bias.dtype) if bias.grad is None else bias.grad.add_(gradient.sum(0))
