"""Makes the `ModelProfile`, which is all that planning knows of the model."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch

from stagewise.common.tree import describe, tensors_in
from stagewise.config.actions import Scope
from stagewise.config.checks import check_cuts
from stagewise.config.schema import PartitionSpec, Spec
from stagewise.data.loader import Batch
from stagewise.data.microbatches import microbatch_sizes
from stagewise.inspection.profiling.workload import add_head, packed_workload, shape_of_head
from stagewise.model.builder import ModelBuilder
from stagewise.model.loss import Loss
from stagewise.model.outline import outline_of
from stagewise.model.profile import profile_model, profile_state
from stagewise.model.remembering import remembered
from stagewise.model.sources import open_builder
from stagewise.planning.costs import Labels, LayerProfile, ModelProfile, ValueProfile
from stagewise.planning.microbatching import may_choose_for_speed
from stagewise.planning.plan import Behaviour, Layer
from stagewise.planning.sizing import held_as
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.training.datasets import Datasets
from stagewise.training.objective import open_objective
from stagewise.training.optim.trials import check_optimizer

_PROCESS_BYTES, _LIBRARY_BYTES = 330 << 20, 130 << 20  # of an idle worker, and of transformers and PEFT


@dataclass(frozen=True)
class _Found:
    """The part of a profile for which the model must be built."""

    graph: tuple[Layer, ...]
    layers: tuple[LayerProfile, ...]
    values: dict[str, ValueProfile]
    loss: LayerProfile
    trained: tuple[str, ...]
    head_shape: tuple[int, int]


def profile_job(spec: Spec, model: ResolvedModel, datasets: Datasets, batch: Batch, loss: Loss) -> ModelProfile:
    """Profile the layers one at a time. This runs the user's code, so call it in a child process."""
    sizes = microbatch_sizes(batch.samples, spec.trainer.microbatches)
    partition, trains = spec.partition, spec.action_traits.plans_for_training
    needs_costs = (
        partition.measure
        or model.packed
        or may_choose_for_speed(spec)
        or spec.action_traits.verifies
        or spec.action_traits.scope is Scope.PLAN
        or spec.topology.traits.crosses_internet
    )
    input, target = batch.select(range(sizes[0]))
    load = packed_workload(spec, model, datasets) if model.packed else None
    found = _profile_layers(model, spec.seed, partition, load.typical if load else input, needs_costs, trains)
    if load:
        add_head(found.layers[-1], found.head_shape, load)
        sizes = microbatch_sizes(load.samples or batch.samples, spec.trainer.microbatches)
    copies = check_optimizer(spec, list(found.trained)) if trains else 0.0
    labels = Labels(
        shapes=describe(batch.target),
        size=sum(part.nbytes for part in tensors_in(batch.target)),
        repeat_the_input=_labels_repeat_the_input(batch),
        outline=None if loss.needs_whole_batch or load or not (trains and spec.is_supervised) else outline_of(target),
    )
    profile = ModelProfile(
        found.graph,
        found.layers,
        found.values,
        labels,
        tuple(sizes),
        copies,
        loss.needs_whole_batch,
        found.loss,
        Behaviour(parameter_order=found.trained),
        stored_bytes=model.stored_bytes,
        process_bytes=_PROCESS_BYTES + _LIBRARY_BYTES * bool(model.name or model.adapter),
        tokens=load.batch_tokens if load else batch.tokens if model.name else None,
        longest_ratio=load.longest_ratio if load else 1.0,
        trunk_ratio=load.trunk_ratio if load else 0.0,
        batch_ratio=load.batch_ratio if load else math.inf,
        shared_fraction=load.shared_fraction if load else 0.0,
        left_out=open_objective(spec, model).left_out_of_plans,
        cache_shape=load.cache_shape if load else (0, 0),
        is_packed=model.packed,
        has_adapter=bool(model.adapter),
    )
    return held_as(profile, model.frozen_dtype)


@remembered
def _profile_layers(
    model: ResolvedModel, seed: int, partition: PartitionSpec, sample: Any, needs_costs: bool, trains: bool
) -> _Found:
    builder = open_builder(model, seed)
    check_cuts(partition, [layer.name for layer in builder.layers])
    has_a_choice = not partition.cuts and 1 < partition.stage_count < len(builder.layers)
    layers, values = profile_model(builder, sample, has_a_choice or needs_costs, trains)
    loss = profile_state(builder, Loss(model, seed).layer)
    trained = _in_the_models_order(builder, [name for layer in (*layers, loss) for name in layer.trainable])
    head_shape = shape_of_head(builder) if model.packed else (0, 0)
    return _Found(tuple(builder.layers), tuple(layers), values, loss, trained, head_shape)


def _in_the_models_order(builder: ModelBuilder, names: list[str]) -> tuple[str, ...]:
    """Return the names as `parameters()` lists them. A traced module's layers are in the order of their calls."""
    model = getattr(builder, "model", None)
    place = {name: number for number, (name, _) in enumerate(model.named_parameters())} if model is not None else {}
    return tuple(sorted(dict.fromkeys(names), key=lambda name: place.get(name, len(place))))


def _labels_repeat_the_input(batch: Batch) -> bool:
    """Tell whether most labels equal the input, as it is or shifted by one place."""
    for source, target in itertools.product(tensors_in(batch.input), tensors_in(batch.target)):
        if source.numel() != target.numel() or source.numel() < 2 * batch.samples or source.numel() % batch.samples:
            continue
        given, wanted = source.reshape(batch.samples, -1), target.reshape(batch.samples, -1)
        counted = wanted != -100
        for agreement in ((given == wanted)[counted], (given[:, 1:] == wanted[:, :-1])[counted[:, :-1]]):
            if agreement.numel() and agreement.to(torch.float).mean() > 0.5:
                return True
    return False
