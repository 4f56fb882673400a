"""Where each tensor that a traced forward touches has come from."""

import weakref
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from stagewise._compat.modules import own_attributes
from stagewise.model.tracing.arguments import leaves
from stagewise.model.tracing.graph import Step


class Source(IntEnum):
    """The most changeable thing that a value depends on."""

    SIZES = 0
    CHANCE = 1
    DATA = 2  # or weights


@dataclass
class InnerTensor:
    """A tensor that a called submodule made and did not return. `tap` says where a worker can pick it up."""

    step: Step
    source: Source
    tap: list[Any] | None = None


class Provenance:
    """Numbers the values of one trace, and knows the model's own tensors and objects by name."""

    def __init__(self, model: nn.Module) -> None:
        self.numbers = WeakTensorKeyDictionary()
        self.inner = WeakTensorKeyDictionary()
        self.sources: list[Source] = []  # by number
        self.memory: dict[int, int] = {}  # by a tensor's number, an id of its storage
        self._storages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._storage_count = 0
        self.state: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
        self._held: dict[int, Any] = {id(tensor): (tensor, ["state", name]) for name, tensor in self.state.items()}
        for path, module in model.named_modules():
            self._held.setdefault(id(module), (module, ["module", path]))
            for name, value in own_attributes(module).items():
                for place, leaf in enumerate(leaves(value)):
                    if isinstance(leaf, Tensor) or hasattr(leaf, "__dict__"):
                        self._held.setdefault(id(leaf), (leaf, ["attribute", path, name, place]))

    def reference_to_held(self, thing: Any) -> list[Any] | None:
        """Return the reference to something that the model held when the trace began, or else None."""
        return self._held[id(thing)][1] if id(thing) in self._held else None

    def add(self, source: Source, tensor: Tensor | None = None) -> int:
        self.sources.append(source)
        number = len(self.sources) - 1
        if tensor is not None:
            self.numbers[tensor], self.memory[number] = number, self.memory_of(tensor)
        return number

    def source_of(self, tensor: Tensor) -> Source:
        if tensor in self.numbers:
            return self.sources[self.numbers[tensor]]
        if tensor in self.inner:
            return self.inner[tensor].source
        return Source.DATA if id(tensor) in self._held else Source.SIZES

    def memory_of(self, tensor: Tensor) -> int:
        self._storage_count += 1
        if tensor.layout != torch.strided:
            return self._storage_count
        return self._storages.setdefault(tensor.untyped_storage(), self._storage_count)

    def shares_traced_memory(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._storages

    def changeable(self) -> list[Tensor]:
        """List the tensors that are still alive, and that depend on the data or on chance."""
        return [tensor for tensor in (*self.numbers.keys(), *self.inner.keys()) if self.source_of(tensor)]
