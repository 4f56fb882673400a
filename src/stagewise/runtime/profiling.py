"""Times each layer on this worker, one layer at a time, on stand-ins for the data."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError
from stagewise.model.blueprint import Blueprint
from stagewise.model.loss import Loss
from stagewise.model.outline import counting_saved, stand_in
from stagewise.model.part import Part
from stagewise.model.sources import open_blueprint
from stagewise.planning.costs import Survey
from stagewise.planning.plan import Layer, Plan, StagePlan
from stagewise.planning.simulation import Times
from stagewise.runtime.boundary import Entry, Exit
from stagewise.runtime.optimization import Optimization
from stagewise.runtime.stage import Stage
from stagewise.tree import flatten, tensors_in

_MOST_MICROBATCHES = 8
_ROUNDS = 3  # after one that warms up


def profile_layers(spec: Spec, survey: Survey, plan: Plan, tick: Callable[[], None]) -> list[dict[str, Any] | None]:
    """None for a layer that cannot be tried here. The run itself starts in fresh processes afterwards."""
    blueprint = open_blueprint(spec.model, spec.seed)
    profiles = []
    for layer in survey.graph:
        profile = None
        outlines = [survey.values[name].outline if name in survey.values else None for name in layer.inputs]
        if None not in outlines:
            try:
                profile = _Trial(spec, survey, plan, blueprint, layer).measure()
            except StagewiseError as error:
                print(f"layer '{layer.name}' was not measured: {error}")
        profiles.append(profile)
        tick()
    return profiles


class _Trial:
    def __init__(self, spec: Spec, survey: Survey, plan: Plan, blueprint: Blueprint, layer: Layer) -> None:
        self._survey, self._layer = survey, layer
        self._part = Part(blueprint, [layer.name])
        self._part.train(True)
        alone = StagePlan(0, 0, (layer.name,))
        self._stage = Stage(alone, dataclasses.replace(plan, stages=(alone,), edges=()), self._part, spec)
        self._optimization = Optimization(dataclasses.replace(spec, lr_scheduler={}), self._part.trainable)
        self._loss = Loss(spec.model) if layer == survey.graph[-1] and survey.labels.outline else None

    def measure(self) -> dict[str, Any]:
        with counting_saved(self._part.layers[self._layer.name].module) as saved:
            self._forward(self._inputs())
        rounds = [dataclasses.astuple(self._step()) for _ in range(1 + _ROUNDS)][1:]
        return {
            "times": [statistics.median(column) for column in zip(*rounds, strict=True)],
            "saved": sum(saved.values()),
        }

    def _inputs(self) -> dict[str, Any]:
        return Entry({name: stand_in(self._survey.values[name].outline) for name in self._layer.inputs}).take()

    def _forward(self, values: dict[str, Any]) -> Any:
        self._stage.forward(values, ())
        outputs = [values[name] for name in self._layer.outputs]
        if self._loss:
            with contextlib.suppress(StagewiseError), self._stage.precision():
                return self._loss(outputs[0], stand_in(self._survey.labels.outline))
        return tensors_in(outputs)

    def _step(self) -> Times:
        count = min(len(self._survey.microbatch_sizes), _MOST_MICROBATCHES)
        forward = backward = 0.0
        for _ in range(count):
            values = self._inputs()
            began = time.perf_counter()
            outputs = self._forward(values)
            forward += time.perf_counter() - began
            roots = Exit(outputs).roots([torch.ones_like(tensor) for tensor in flatten(outputs)[1]])
            began = time.perf_counter()
            self._stage.backward(roots)
            backward += time.perf_counter() - began
        began = time.perf_counter()
        if self._stage.deferral:
            self._stage.deferral.catch_up()
        weights = time.perf_counter() - began
        self._optimization.step(1)
        return Times(forward / count, backward / count, weights / count, time.perf_counter() - began - weights)


def flops_per_second() -> float:
    """What a matrix product of a typical size reaches here, less the share that real layers lose."""
    left, right = torch.rand(256, 512), torch.rand(512, 512)
    seconds = []
    for _ in range(7):
        began = time.perf_counter()
        left @ right
        seconds.append(time.perf_counter() - began)
    return 0.85 * 2 * 256 * 512 * 512 / statistics.median(seconds)
