"""Lets a layer leave tensors for the later micro-batches of a batch, and hands their gradients back.

Only a held micro-batch leaves any. Those come first in the forward pass, and last in the backward pass.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

_in_use: list["Carried"] = []


class Left:
    """What one pass has left. Later passes read copies, in which their gradients add up."""

    def __init__(self) -> None:
        self._pairs: list[tuple[GradientEdge, torch.dtype, Tensor]] = []

    def copy(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        wide = torch.promote_types(tensor.dtype, torch.float32)  # a sum in 16 bits would be rounded at each term
        self._pairs.append((get_gradient_edge(tensor), tensor.dtype, leaf := tensor.detach().to(wide).requires_grad_()))
        return leaf

    def roots(self) -> list[tuple[GradientEdge, Tensor]]:
        """Return what the pass's backward pass starts from, besides its output."""
        return [(edge, leaf.grad.to(dtype)) for edge, dtype, leaf in self._pairs if leaf.grad is not None]


class Carried:
    """All that the micro-batches of one batch have left on one worker."""

    def __init__(self) -> None:
        self.tensors: dict[Hashable, list[Tensor]] = {}
        self.left: Left | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Let the layers find this, since a model's own code would not pass it down."""
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use.pop()

    @contextlib.contextmanager
    def collecting(self, is_held: bool) -> Iterator[Left]:
        """Wrap one forward pass. A pass that is computed again lies outside, and so leaves nothing a second time."""
        left = Left()
        self.left = left if is_held else None
        try:
            yield left
        finally:
            self.left = None


def leave(key: Hashable, tensors: Sequence[Tensor]) -> None:
    """Keep the tensors for later micro-batches, if the present one is held."""
    if _in_use and (left := _in_use[-1].left):
        _in_use[-1].tensors[key] = list(map(left.copy, tensors))


def take(key: Hashable) -> list[Tensor]:
    """Return what an earlier micro-batch has left under this key, in 32 bits or more if it has a gradient."""
    return _in_use[-1].tensors[key]
