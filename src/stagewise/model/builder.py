"""A model that is described but not yet built."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stagewise._compat.dynamo import allow_recompiling
from stagewise._compat.modules import children_of
from stagewise.planning.plan import Layer
from stagewise.storage.resolved_model import ResolvedModel

CPU = torch.device("cpu")


@dataclass(frozen=True)
class BuildOptions:
    device: torch.device = CPU
    compile: bool = False
    loaded: frozenset[str] = frozenset()  # names of tensors that stored values will overwrite
    # This gets the layer on the CPU, to compact its frozen weights, and a function that initialises one weight.
    compact: Callable[[nn.Module, Callable[[Tensor], None]], None] = lambda *_: None
    draws_random: bool = True  # if false, no layer hands on the state of the generators

    def runner(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        if not self.compile:
            return forward
        # Layers of one class share their code, and torch gives up on code that it has compiled too often.
        allow_recompiling(4096)
        return torch.compile(forward, options={"fallback_random": True})  # the same dropout masks as in eager mode


PLAIN = BuildOptions()


@dataclass(frozen=True)
class BuiltLayer:
    layer: Layer
    module: nn.Module  # holds the layer's parameters and buffers under their names in the whole model
    call: Callable[..., Sequence[Any]]  # from a value for each of layer.inputs to one for each of layer.outputs
    runs_only_its_modules: bool = False  # `call` computes nothing itself
    likeness: str | None = None  # shared by layers that differ only in their weights


class ModelBuilder(ABC):
    """Lists a model's layers, and builds any one of them without allocating the others.

    The first layers read the value "input"; the last layer's one output is the model's.
    """

    resolved: ResolvedModel
    layers: Sequence[Layer]
    ties: Sequence[Sequence[str]]  # groups of parameter names; the first name of each stands for it
    unused: frozenset[str] = frozenset()  # frozen weights that the data never reaches, which no worker holds

    @abstractmethod
    def build(self, layer: Layer, options: BuildOptions = PLAIN) -> BuiltLayer:
        """Allocate only this layer. Its initial weights are made on the CPU, and depend only on the seed."""

    @abstractmethod
    def sketch(self, layer: Layer) -> BuiltLayer:
        """Build the layer on the meta device."""

    @abstractmethod
    def assemble(self, built: Mapping[str, BuiltLayer]) -> nn.Module:
        """Return the ordinary, unsplit model, made from all its built layers."""

    def restore_output(self, output: Any) -> Any:
        """Return the last layer's output as the model itself would give it, for the loss."""
        return output

    def modules(self) -> dict[str, nn.Module]:
        """Return all of the model's modules by name. Their tensors may be empty."""
        found: dict[str, nn.Module] = {}
        for layer in self.layers:
            try:
                found |= self.sketch(layer).module.named_modules()
            except Exception:  # its constructor reads values, or is at fault
                found |= self.build(layer).module.named_modules()
        return found

    def canonical(self, parameter: str) -> str:
        return next((group[0] for group in self.ties if parameter in group), parameter)


def attach(root: nn.Module, path: str, module: nn.Module) -> None:
    """Put `module` at `path`. Unlike `add_module`, allow names such as "type" that nn.Module has a method for."""
    *parents, last = path.split(".")
    for name in parents:
        if name not in children_of(root):
            children_of(root)[name] = nn.ModuleList()
        root = child_of(root, name)
    children_of(root)[last] = module


def child_of(module: nn.Module, *names: str) -> nn.Module:
    for name in names:
        child = children_of(module)[name]
        assert child is not None
        module = child
    return module
