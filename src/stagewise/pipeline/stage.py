"""Runs one stage's layers on one micro-batch."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stagewise._compat.dynamo import is_compile_error
from stagewise.common.seeding import reseed
from stagewise.common.tracebacks import describe_exception
from stagewise.common.tree import describe
from stagewise.config.schema import Spec
from stagewise.devices.selection import is_out_of_memory, out_of_memory_advice
from stagewise.errors import StagewiseError, WeightsLost, listing
from stagewise.kernels.deferral import DeferredGradients, is_worth_deferring
from stagewise.kernels.products import in_precision, uses_onednn
from stagewise.kernels.routing import TrainedRouter
from stagewise.model.builder import BuiltLayer
from stagewise.model.shard import ModelShard
from stagewise.model.simple import is_simple
from stagewise.pipeline.finite import is_finite
from stagewise.pipeline.recompute import call_recomputing
from stagewise.pipeline.spill import Spill, Tape
from stagewise.planning.plan import Plan, StagePlan
from stagewise.planning.schedule import ZERO_BUBBLE
from stagewise.storage.peft_format import adapted_module
from stagewise.storage.weights import LOSS


class Stage:
    """Consecutive layers on one device, with their forward and backward pass for one micro-batch."""

    def __init__(
        self,
        stage: StagePlan,
        plan: Plan,
        shard: ModelShard,
        spec: Spec,
        device: torch.device,
        spill: Spill | None = None,
    ) -> None:
        self.index, self.device, self.spill = stage.index, device, spill
        self.is_last = stage.index == len(plan.stages) - 1
        self.incoming = [edge for edge in plan.edges if edge.target == stage.index]
        self.outgoing = [edge for edge in plan.edges if edge.source == stage.index]
        self._layers = [shard.layers[name] for name in stage.layers]
        self.output = self._layers[-1].layer.outputs[-1]
        self._not_simple = {
            built.layer.name for built in self._layers if not (built.runs_only_its_modules and is_simple(built.module))
        }
        self._precision = spec.trainer.precision
        self._draws_random = plan.behaviour.draws_random
        self._recompute = spec.schedule.recompute or plan.recomputes
        kept = {name for edge in self.outgoing for name in edge.values}
        last_reader = {name: built.layer.name for built in self._layers for name in built.layer.inputs}
        self._spent = {
            built.layer.name: {name for name in built.layer.inputs if last_reader[name] == built.layer.name} - kept
            for built in self._layers
        }
        self._holders = [*self._layers, shard.layers[LOSS]] if self.is_last and LOSS in shard.layers else self._layers
        self.trained = [param for built in self._holders for param in built.module.parameters() if param.requires_grad]
        # An adapter's low-rank matrices have a fast path of their own.
        plain = {id(param) for name, param in shard.trainable.items() if not adapted_module(name)}
        reroutes = not spec.trainer.compile and any(
            is_worth_deferring(param) for param in self.trained if id(param) in plain
        )
        deferral = DeferredGradients(self.trained, spec.schedule.defer_mb * 2**20)
        self.deferral = deferral if reroutes and plan.schedule == ZERO_BUBBLE else None
        self._has_kernels = reroutes and uses_onednn() and device.type == "cpu"
        self._router = TrainedRouter(deferral) if self.deferral or self._has_kernels else None
        is_plain = not (self._not_simple or self._has_kernels or self._recompute or self._precision != "fp32")
        if self._router and is_plain:
            self._router.route_simple(module for built in self._layers for module in built.module.modules())
            self._router = None  # the modules now defer by themselves, so nothing need watch them
        self._linears = {
            built.layer.name: self._router.linears_of(built.module)
            for built in self._layers
            if self._router and built.runs_only_its_modules
        }

    def _routing(self, layer: str) -> contextlib.AbstractContextManager[Any]:
        if self._router and (self._has_kernels or torch.is_grad_enabled()):
            return self._router.routing(self._linears.get(layer))
        return contextlib.nullcontext()

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return in_precision(self._precision, self.device)

    def forward(
        self, values: dict[str, Any], seed_words: tuple[object, ...], entering: Callable[[str], None] = lambda _: None
    ) -> list[Tape]:
        """Add the layers' outputs to `values`, dropping each after its last use. `entering` gets each layer's name.

        Return what was spilled, in the order in which the backward pass wants it.
        """
        training, tapes = torch.is_grad_enabled(), []
        with self.precision():
            for built in self._layers:
                layer = built.layer
                entering(layer.name)
                inputs = [values[name] for name in layer.inputs]
                try:
                    if self._recompute and training:
                        run = functools.partial(self._call, built, seed_words)
                        tape = self.spill.new_tape() if self.spill else None
                        outputs = call_recomputing(run, built.module, inputs, tape)
                        tapes += [tape] if tape and tape.outputs else []
                    else:
                        outputs = self._call(built, seed_words, inputs)
                except Exception as error:
                    raise self._failure(
                        f"layer '{layer.name}' failed on input {listing(map(describe, inputs))}", error
                    ) from error
                values.update(zip(layer.outputs, outputs, strict=True))
                for name in self._spent[layer.name]:
                    del values[name]
        return tapes[::-1]

    def _call(self, built: BuiltLayer, seed_words: tuple[object, ...], inputs: Sequence[Any]) -> Sequence[Any]:
        if self._draws_random and built.layer.name in self._not_simple:
            reseed(*seed_words, built.layer.seed_name, device=self.device)
        # These are entered here, so that a recomputed pass has them too.
        with self.precision() if self._recompute else contextlib.nullcontext(), self._routing(built.layer.name):
            return built.call(*inputs)

    def backward(self, roots: Sequence[tuple[Any, torch.Tensor | None]]) -> None:
        if not roots:
            return
        try:
            with self.deferral.collecting() if self.deferral else contextlib.nullcontext():
                torch.autograd.backward(*zip(*roots, strict=True))
        except Exception as error:
            names = listing(built.layer.name for built in self._layers)
            raise self._failure(f"the backward pass failed in one of the layers {names}", error) from error

    def suspects(self) -> list[str]:
        """Return the last layer with a non-finite gradient, and those after it up to one with finite gradients."""
        if self.deferral:
            self.deferral.compute()
        names: list[str] = []
        for built in reversed(self._holders):
            gradients = [param.grad for param in built.module.parameters() if param.grad is not None]
            if not is_finite(gradients):
                return [built.layer.name, *names]
            names = [built.layer.name, *([] if gradients else names)]
        return names

    def _failure(self, what: str, error: Exception) -> StagewiseError:
        if isinstance(error, WeightsLost):
            return WeightsLost(str(error))
        advice = ""
        if is_out_of_memory(error):
            advice = f"\n{out_of_memory_advice([self.index], [self.device])}"
        elif is_compile_error(error):
            advice = "\ntorch.compile failed. On the CPU it needs a C++ compiler; trainer.compile=false does without."
        return StagewiseError(f"{what}:\n{describe_exception(error)}{advice}")
