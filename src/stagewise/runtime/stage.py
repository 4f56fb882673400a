"""Runs one stage's layers on one micro-batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stagewise.errors import MEMORY_ADVICE, StagewiseError, listing
from stagewise.model.blueprint import BuiltLayer
from stagewise.model.part import Part
from stagewise.planning.plan import Plan, StagePlan
from stagewise.seeding import reseed
from stagewise.tracebacks import describe_exception
from stagewise.tree import describe

# Seeding costs as much as a small layer does, and these draw no random numbers.
_NEVER_RANDOM = (nn.Linear, nn.LayerNorm, nn.Embedding, nn.ReLU, nn.GELU, nn.Tanh, nn.Flatten, nn.Identity)
_CONTAINERS = (nn.Module, nn.ModuleList, nn.Sequential)


class Stage:
    def __init__(self, own: StagePlan, plan: Plan, part: Part) -> None:
        self.index = own.index
        self.is_last = own.index == len(plan.stages) - 1
        self.incoming = [edge for edge in plan.edges if edge.target == own.index]
        self.outgoing = [edge for edge in plan.edges if edge.source == own.index]
        self._layers = [part.layers[name] for name in own.layers]
        self.output = self._layers[-1].layer.outputs[-1]
        self._random = [_may_be_random(built) for built in self._layers]
        kept = {name for edge in self.outgoing for name in edge.values}
        last_reader = {name: built.layer.name for built in self._layers for name in built.layer.inputs}
        self._spent = {
            built.layer.name: {name for name in built.layer.inputs if last_reader[name] == built.layer.name} - kept
            for built in self._layers
        }

    def forward(self, values: dict[str, Any], seed_words: tuple[object, ...]) -> None:
        """Adds the layers' outputs to `values`, and drops each value after its last use."""
        for built, is_random in zip(self._layers, self._random, strict=True):
            layer = built.layer
            inputs = [values[name] for name in layer.inputs]
            if is_random:
                reseed(*seed_words, layer.name)
            try:
                values.update(zip(layer.outputs, built.call(*inputs), strict=True))
            except Exception as error:
                raise _failure(
                    f"layer '{layer.name}' failed on input {listing(map(describe, inputs))}", error
                ) from error
            for name in self._spent[layer.name]:
                del values[name]

    def backward(self, roots: Sequence[tuple[Any, torch.Tensor | None]]) -> None:
        if not roots:
            return
        try:
            torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])
        except Exception as error:
            names = listing(built.layer.name for built in self._layers)
            raise _failure(f"the backward pass failed in one of the layers {names}", error) from error


def _may_be_random(built: BuiltLayer) -> bool:
    modules = list(built.module.modules())
    plain = all(type(module) in _NEVER_RANDOM + _CONTAINERS and not module._forward_hooks for module in modules)
    return not (plain and built.runs_only_its_modules)


def _failure(what: str, error: Exception) -> StagewiseError:
    out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
    advice = f"\nThis worker is out of memory. {MEMORY_ADVICE}" if out_of_memory else ""
    return StagewiseError(f"{what}:\n{describe_exception(error)}{advice}")
