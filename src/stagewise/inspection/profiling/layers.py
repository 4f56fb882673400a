"""Times each layer on this worker, one layer at a time, on stand-ins for the data."""

import contextlib
import dataclasses
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from stagewise.common.limits import usable_memory
from stagewise.common.tree import flatten, tensors_in
from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError
from stagewise.messages.protocol import LayerMeasurement
from stagewise.model.builder import BuildOptions, ModelBuilder
from stagewise.model.cost_counter import counting_saved
from stagewise.model.loss import Loss
from stagewise.model.outline import stand_in
from stagewise.model.shard import ModelShard
from stagewise.model.sources import open_builder
from stagewise.pipeline.boundary import StageInput, StageOutput
from stagewise.pipeline.stage import Stage
from stagewise.pipeline.stopwatch import Stopwatch
from stagewise.planning.costs import ModelProfile
from stagewise.planning.plan import Layer, Plan, StagePlan
from stagewise.planning.schedule import BACKWARD, FORWARD, UPDATE, WEIGHTS
from stagewise.planning.simulation import Times
from stagewise.planning.sizing import room_of
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.training.optim.optimizer import ShardOptimizer
from stagewise.transport.staging import all_to_device

_MOST_MICROBATCHES = 8
_ROUNDS = 3  # after one that warms up
# A machine's speed wavers from second to second, so a small model is gone through several times.
_MOST_PASSES, _ENOUGH_SECONDS = 8, 5.0


def measure_layers(
    spec: Spec, model: ResolvedModel, profile: ModelProfile, plan: Plan, device: torch.device, tick: Callable[[], None]
) -> list[LayerMeasurement | None]:
    """Time each layer, or give None if it cannot be tried here. The run itself starts in fresh processes."""
    builder = open_builder(model, spec.seed)
    room = room_of(spec, usable_memory())  # the workers of a host measure at the same time
    inputs_known = [
        layer
        for layer in profile.graph
        if all(name in profile.values and profile.values[name].outline is not None for name in layer.inputs)
        # A trial holds the layer in fp32, where the run may quantize or stream it.
        and not (model.name and profile.process_bytes + 4 * profile.parameters_in([layer.name]) > room)
    ]
    rounds: dict[Layer, list[Times]] = {layer: [] for layer in inputs_known}
    saved: dict[Layer, int] = {}
    enough = time.monotonic() + _ENOUGH_SECONDS
    for _ in range(_MOST_PASSES):
        for layer in list(rounds):
            try:
                saved[layer], times = _Trial(spec, profile, plan, builder, layer, device).measure()
                rounds[layer] += times
            except StagewiseError as error:
                print(f"layer '{layer.name}' was not measured: {error}")
                del rounds[layer]
            tick()
        if time.monotonic() > enough:
            break
    return [
        LayerMeasurement(Times(*typical_times(rounds[layer])), saved[layer]) if layer in rounds else None
        for layer in profile.graph
    ]


def typical_times(rounds: list[Times]) -> list[float]:
    """Return the median round's time, divided among its parts in proportion to their sums.

    On a shared core a short part is interrupted in few rounds, so its own median would leave the interruptions out.
    """
    rows = [dataclasses.astuple(times) for times in rounds]
    sums = [sum(column) for column in zip(*rows, strict=True)]
    scale = statistics.median(map(sum, rows)) / (sum(sums) or 1)
    return [part * scale for part in sums]


class _Trial:
    def __init__(
        self, spec: Spec, profile: ModelProfile, plan: Plan, builder: ModelBuilder, layer: Layer, device: torch.device
    ) -> None:
        self._profile, self._layer, self._device = profile, layer, device
        self._shard = ModelShard(builder, {layer.name: BuildOptions(device)})
        self._shard.train(True)
        alone = StagePlan(0, 0, (layer.name,))
        self._stage = Stage(alone, dataclasses.replace(plan, stages=(alone,), edges=()), self._shard, spec, device)
        self._optimizer = ShardOptimizer(dataclasses.replace(spec, lr_scheduler={}), self._shard.trainable)
        has_loss = layer == profile.graph[-1] and profile.labels.outline
        self._loss = Loss(builder.resolved, spec.seed, device) if has_loss else None
        self._target = all_to_device(stand_in(profile.labels.outline), device) if self._loss else None

    def measure(self) -> tuple[int, list[Times]]:
        """Return the bytes that the layer saves for the backward pass, and the times of each round."""
        with counting_saved(self._shard.layers[self._layer.name].module) as saved:
            self._forward(self._inputs())
        return sum(saved.values()), [self._step() for _ in range(1 + _ROUNDS)][1:]

    def _inputs(self) -> dict[str, Any]:
        values = {name: stand_in(self._profile.values[name].outline) for name in self._layer.inputs}
        return StageInput(values, self._device).take()

    def _forward(self, values: dict[str, Any]) -> Any:
        self._stage.forward(values, ())
        outputs = [values[name] for name in self._layer.outputs]
        if self._loss:
            with contextlib.suppress(StagewiseError), self._stage.precision():
                return self._loss(outputs[0], self._target)["loss"]
        return tensors_in(outputs)

    def _step(self) -> Times:
        count = min(len(self._profile.microbatch_sizes), _MOST_MICROBATCHES)
        inputs = [self._inputs() for _ in range(count)]
        stopwatch = Stopwatch([self._device])
        while inputs:
            stopwatch.enter(FORWARD)
            outputs = self._forward(inputs.pop())
            stopwatch.enter(None)
            roots = StageOutput(outputs).roots([torch.ones_like(tensor) for tensor in flatten(outputs)[1]])
            stopwatch.enter(BACKWARD)
            self._stage.backward(roots)
        stopwatch.enter(WEIGHTS)
        if self._stage.deferral:
            self._stage.deferral.compute()
        stopwatch.enter(UPDATE)
        self._optimizer.step(1)
        seconds: defaultdict[str, float] = defaultdict(float)
        for kind, start, end in stopwatch.stop():
            seconds[kind] += end - start
        return Times(seconds[FORWARD] / count, seconds[BACKWARD] / count, seconds[WEIGHTS] / count, seconds[UPDATE])
