"""Lets a layer leave tensors for the later micro-batches of a batch, and hands their gradients back.

That is how a shared prefix's keys and values reach the branches. Only a *held* micro-batch leaves any. Those come first
in the forward pass, and their backward pass is held back until all others have added their gradients.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stagewise.common.ambient import Ambient


class Left:
    """The tensors that one forward pass has left. Later passes read detached copies, in which gradients add up."""

    def __init__(self) -> None:
        self._pairs: list[tuple[GradientEdge, torch.dtype, Tensor]] = []

    def copy(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        wide = torch.promote_types(tensor.dtype, torch.float32)  # a sum in 16 bits would be rounded at each term
        self._pairs.append((get_gradient_edge(tensor), tensor.dtype, leaf := tensor.detach().to(wide).requires_grad_()))
        return leaf

    def roots(self) -> list[tuple[GradientEdge, Tensor]]:
        """Return each tensor's place in the graph with its summed gradient, from which the backward pass starts too."""
        return [(edge, leaf.grad.to(dtype)) for edge, dtype, leaf in self._pairs if leaf.grad is not None]


class Carried(Ambient):
    """All that the micro-batches of one batch have left on one worker."""

    def __init__(self) -> None:
        self.tensors: dict[Hashable, list[Tensor]] = {}
        self.left: Left | None = None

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
    if Carried.is_in_use() and (left := Carried.current().left):
        Carried.current().tensors[key] = list(map(left.copy, tensors))


def take(key: Hashable) -> list[Tensor]:
    """Return what an earlier micro-batch has left under this key, in 32 bits or more if it has a gradient."""
    return Carried.current().tensors[key]
