"""Predicts the memory that each stage of a plan takes."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from stagewise.config.schema import Spec
from stagewise.planning.costs import LayerProfile, ModelProfile
from stagewise.planning.plan import Plan, StagePlan
from stagewise.planning.schedule import BACKWARD, WEIGHTS, ZERO_BUBBLE, most_held
from stagewise.planning.sizing import training_bytes


@dataclass(frozen=True)
class StageMemory:
    state: float  # parameters, buffers, gradients and optimizer state
    activations: float
    cache: float  # generation's keys and values at their full length, less the room that training has free meanwhile

    @property
    def total(self) -> float:
        return self.state + self.activations + self.cache


def stage_memory(spec: Spec, profile: ModelProfile, plan: Plan, microbatches: int) -> list[StageMemory]:
    """Return each stage's memory. What a worker needs only once is counted in one of its stages."""
    training, is_one_group = spec.action_traits.plans_for_training, plan.group >= microbatches
    keeps_all = training and not (spec.schedule.recompute or plan.recomputes)
    by_name, nodes = {layer.name: layer for layer in profile.layers}, {node.name: node for node in profile.graph}
    actions, memory, passing, gradients = plan.passes(microbatches), [], [], []
    for stage in plan.stages:
        layers = [by_name[name] for name in stage.layers]
        gradients.append(sum(layer.trainable_bytes for layer in layers))
        state = sum(layer.state_bytes for layer in layers) + training * training_bytes(profile, plan, stage)
        state -= _not_held(layers, set(plan.streaming_of(stage.worker).weights))
        held = _held(profile, plan, most_held(actions[stage.worker], stage.index, BACKWARD), microbatches)
        if keeps_all:
            activations, running = held * sum(layer.activation_bytes for layer in layers), 0.0
        else:
            inputs = [name for layer in stage.layers for name in nodes[layer].inputs if name in profile.values]
            activations = training * held * sum(profile.values[name].float_bytes for name in inputs)
            # While a layer runs, what another has spilled is on its way to the disk or from it.
            spilled = max(profile.spilled(layer)[0] for layer in layers) if plan.spills else 0
            running = (max(layer.activation_bytes for layer in layers) + spilled) * profile.longest_ratio
        passing.append(running + max(layer.passing_bytes for layer in layers))
        if training and plan.schedule == ZERO_BUBBLE:
            deferring = sum(layer.activation_bytes for layer in layers if _defers(layer))
            deferred = most_held(actions[stage.worker], stage.index, WEIGHTS) * deferring
            activations += min(deferred, spec.schedule.defer_mb * 2**20)
        activations *= profile.longest_ratio
        # A trunk's keys and values outlast recomputing, and their gradients add up until its own backward pass.
        copies = training * ((not keeps_all) + (not is_one_group))
        trunk_tokens = profile.trunk_ratio * profile.microbatch_tokens
        activations += copies * trunk_tokens * sum(layer.cache_bytes for layer in layers)
        cache = max(0.0, sum(map(profile.full_cache_bytes, layers)) - activations)  # they are never held together
        memory.append(StageMemory(state, activations, cache))
    for worker in range(plan.replica_size):
        if training and is_one_group and plan.replicas == 1:
            _let_gradients_replace_activations(plan.stages_of(worker), gradients, memory)
        # A worker runs one stage at a time, and all of them stream through one window.
        index = max((stage.index for stage in plan.stages_of(worker)), key=passing.__getitem__)
        own, streaming = memory[index], plan.streaming_of(worker)
        window = streaming.window_bytes - streaming.lent_bytes  # the rest is counted as the cache
        memory[index] = StageMemory(own.state + window, own.activations + passing[index], own.cache)
    return memory


def _held(profile: ModelProfile, plan: Plan, scheduled: int, microbatches: int) -> float:
    """Return how many of the longest micro-batches a stage keeps, if the schedule alone would keep `scheduled`."""
    trunk = profile.trunk_ratio / profile.longest_ratio
    if not plan.group:
        return scheduled + trunk
    # A trunk holds its whole group back, but no more than the batch can be held.
    with_trunk = min(scheduled + plan.group * bool(trunk), microbatches) + trunk
    return min(with_trunk, profile.batch_ratio / profile.longest_ratio)


def _let_gradients_replace_activations(
    stages: Sequence[StagePlan], gradients: Sequence[int], memory: list[StageMemory]
) -> None:
    """Count the peak of the two. In one group, a stage frees its activations before the next gets gradients."""
    sizes = [gradients[stage.index] for stage in stages]
    kept = list(itertools.accumulate(memory[stage.index].activations for stage in stages))
    peak = max(size + sum(sizes[number:]) for number, size in enumerate(kept))
    spared = (kept[-1] + sum(sizes) - peak) / (sum(sizes) or 1)
    for stage, size in zip(stages, sizes, strict=True):
        memory[stage.index] = replace(memory[stage.index], state=memory[stage.index].state - spared * size)


def _defers(layer: LayerProfile) -> bool:
    """Return whether the layer defers weight gradients, which it does not if only an adapter is trained."""
    return any(not matrix.is_frozen for matrix in layer.matrices) if layer.matrices else bool(layer.trainable)


def _not_held(layers: Sequence[LayerProfile], streamed: Collection[str]) -> float:
    """Return the bytes of these layers' state that take no memory, since they are streamed or counted twice."""
    held = [(matrix.name, matrix.held_bytes) for layer in layers for matrix in layer.matrices]
    return sum(size for _, size in held) - sum(size for name, size in dict(held).items() if name not in streamed)
