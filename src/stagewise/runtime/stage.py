"""Runs one stage's layers on one micro-batch."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stagewise.config.schema import Spec
from stagewise.errors import MEMORY_ADVICE, StagewiseError, listing
from stagewise.model.blueprint import BuiltLayer
from stagewise.model.part import Part
from stagewise.planning.plan import Plan, StagePlan
from stagewise.planning.schedule import ZERO_BUBBLE
from stagewise.runtime.deferral import Deferral
from stagewise.runtime.recompute import call_recomputing
from stagewise.seeding import reseed
from stagewise.tracebacks import describe_exception
from stagewise.tree import describe

# Seeding costs as much as a small layer does, and these draw no random numbers.
_NEVER_RANDOM = (nn.Linear, nn.LayerNorm, nn.Embedding, nn.ReLU, nn.GELU, nn.Tanh, nn.Flatten, nn.Identity)
_CONTAINERS = (nn.Module, nn.ModuleList, nn.Sequential)


class Stage:
    def __init__(self, own: StagePlan, plan: Plan, part: Part, spec: Spec) -> None:
        self.index = own.index
        self.is_last = own.index == len(plan.stages) - 1
        self.incoming = [edge for edge in plan.edges if edge.target == own.index]
        self.outgoing = [edge for edge in plan.edges if edge.source == own.index]
        self._layers = [part.layers[name] for name in own.layers]
        self.output = self._layers[-1].layer.outputs[-1]
        self._random = {built.layer.name for built in self._layers if _may_be_random(built)}
        self._recompute, self._use_bf16 = spec.schedule.recompute, spec.trainer.precision == "bf16"
        kept = {name for edge in self.outgoing for name in edge.values}
        last_reader = {name: built.layer.name for built in self._layers for name in built.layer.inputs}
        self._spent = {
            built.layer.name: {name for name in built.layer.inputs if last_reader[name] == built.layer.name} - kept
            for built in self._layers
        }
        trained = [each for built in self._layers for each in built.module.parameters() if each.requires_grad]
        defers = plan.schedule == ZERO_BUBBLE and not (self._recompute or self._use_bf16) and Deferral.may_help(trained)
        self.deferral = Deferral(trained, spec.schedule.defer_mb * 2**20) if defers else None

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast("cpu", torch.bfloat16) if self._use_bf16 else contextlib.nullcontext()

    def forward(self, values: dict[str, Any], seed_words: tuple[object, ...]) -> None:
        """Adds the layers' outputs to `values`, and drops each value after its last use."""
        training = torch.is_grad_enabled()
        with self.precision(), self.deferral if self.deferral and training else contextlib.nullcontext():
            for built in self._layers:
                layer = built.layer
                inputs = [values[name] for name in layer.inputs]
                try:
                    if self._recompute and training:
                        outputs = call_recomputing(
                            functools.partial(self._call, built, seed_words), built.module, inputs
                        )
                    else:
                        outputs = self._call(built, seed_words, inputs)
                except Exception as error:
                    raise _failure(
                        f"layer '{layer.name}' failed on input {listing(map(describe, inputs))}", error
                    ) from error
                values.update(zip(layer.outputs, outputs, strict=True))
                for name in self._spent[layer.name]:
                    del values[name]

    def _call(self, built: BuiltLayer, seed_words: tuple[object, ...], inputs: Sequence[Any]) -> Sequence[Any]:
        if built.layer.name in self._random:
            reseed(*seed_words, built.layer.name)
        return built.call(*inputs)

    def backward(self, roots: Sequence[tuple[Any, torch.Tensor | None]]) -> None:
        if not roots:
            return
        try:
            with self.deferral.collecting() if self.deferral else contextlib.nullcontext():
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
