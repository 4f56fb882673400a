"""Picks the builder for a model's config."""

import json
from typing import Any

from stagewise.common.limits import usable_memory
from stagewise.config.actions import Scope
from stagewise.config.schema import Spec
from stagewise.config.typed import convert
from stagewise.data.loader import Batch
from stagewise.data.packing import examples
from stagewise.kernels.products import AUTOCAST_TYPES
from stagewise.model.builder import ModelBuilder
from stagewise.model.existing import ModuleBuilder
from stagewise.model.layered import LayeredBuilder
from stagewise.model.remembering import remembered
from stagewise.model.tracing.builder import TracedBuilder
from stagewise.model.tracing.graph import TracedModule
from stagewise.model.tracing.trace import trace_module
from stagewise.planning.sizing import room_of
from stagewise.storage.resolved_model import ResolvedModel


def open_builder(model: ResolvedModel, seed: int) -> ModelBuilder:
    if model.module is None:
        return LayeredBuilder(model, seed)
    whole = ModuleBuilder(model, seed)
    return TracedBuilder(whole, convert(TracedModule, model.tracing)) if model.tracing else whole


def needs_tracing(spec: Spec, model: ResolvedModel) -> bool:
    """Tell whether the model is an existing module that must be cut into layers."""
    # Recomputing saves nothing in a model of one layer, and streaming could not order its work by layer.
    is_large = 2 * sum(tensor.size for tensor in model.files.tensors.values()) > room_of(spec, usable_memory())
    may_stream = model.offload == "always" or (model.offload == "auto" and is_large)
    recomputes = (spec.schedule.recompute or may_stream) and (model.packed or model.adapter)
    return bool(
        model.module and (spec.partition.stage_count > 1 or spec.action_traits.scope is Scope.PLAN or recomputes)
    )


def trace_model(spec: Spec, model: ResolvedModel, batch: Batch, first_size: int) -> dict[str, Any]:
    """Return the trace of an existing module, as JSON. This runs the user's forward."""
    # Use few samples, since the real blocks run. A model that takes only a whole micro-batch gets that in the end.
    counts = dict.fromkeys(min(count, batch.samples) for count in (2, 1, 3))
    inputs = [
        batch.select([(first + place) % batch.samples for place in range(count)])[0]
        for first, count in enumerate(counts)
    ]
    usual = batch.select(range(first_size))[0]
    if model.packed:
        inputs, usual = examples(), examples()[0]
    partition = spec.partition
    return _trace(model, spec.seed, inputs, usual, partition.cuts, partition.stage_count, spec.trainer.precision)


@remembered
def _trace(
    model: ResolvedModel, seed: int, inputs: list[Any], usual: Any, cuts: tuple[str, ...], stages: int, precision: str
) -> dict[str, Any]:
    traced = trace_module(ModuleBuilder(model, seed), inputs, usual, cuts, stages, AUTOCAST_TYPES.get(precision))
    return json.loads(json.dumps(traced, default=vars))
