"""Leaves the weights that the data never reaches in their files, where they take none of a worker's memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.errors import StagewiseError
from stagewise.huggingface.conversion import read_tensor
from stagewise.kernels.formats import Matrix
from stagewise.kernels.frozen_weight import FrozenWeight, dequantized
from stagewise.storage.weights import by_tensor
from stagewise.training.checkpoint.tensor_store import TensorStore


class Unread(Matrix):
    """A weight that is read anew for whoever asks, as for its fingerprint or to be saved."""

    def __init__(self, shape: torch.Size, device: torch.device, read: Callable[[], Any]) -> None:
        self.shape, self.device, self._read = (shape[:-1].numel(), shape[-1]), device, read

    def rows(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return dequantized(self._read()).reshape(self.shape)[start:stop].to(self.device, dtype)


def leave_unread(builder: Any, tensors: TensorStore, device: torch.device, holder: nn.Module, trains: bool) -> None:
    """Replace the layer's weights that are in `builder.unused`, before anything is loaded into them."""
    resolved = builder.resolved
    weights = {name: weight for name, weight in holder.named_parameters() if name in builder.unused}
    stored = by_tensor(tensors.stored) if weights else {}
    for name, weight in weights.items():
        if (stored_name := resolved.stored_name(name)) not in stored:  # it keeps its initial values
            continue
        read = functools.partial(read_tensor, resolved, stored_name, tensors.stored, tensors.read)
        unread = FrozenWeight(Unread(weight.shape, device, read), tuple(weight.shape), weight.dtype)
        torch.utils.swap_tensors(weight, nn.Parameter(unread, requires_grad=False))
        if trains and not resolved.adapter:
            owner = builder.model.get_submodule(name.rpartition(".")[0])
            owner.register_forward_pre_hook(functools.partial(_refuse_use, name))


def _refuse_use(name: str, *_: object) -> None:
    raise StagewiseError(
        f"{name} was frozen as being only for images or sounds, but this model uses it on text too, so it cannot be "
        "trained whole. Use adapter=lora."
    )
