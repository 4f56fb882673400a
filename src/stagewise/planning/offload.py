"""Fits a model into too little memory: decides which frozen weights are streamed, and in what order the work runs.

Each layer becomes a stage of its own, which a group of micro-batches passes before the next stage begins. So a layer is
read once for the group's forward passes, and once for its backward passes. If a worker's layers are consecutive, the
others wait for longer the larger the group is. If the layers are dealt out in turn, nobody waits however large it is,
but activations cross a link after every layer. The simulator chooses.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from stagewise.planning.costs import PIECE_BYTES, LayerProfile, MachineCosts, MatrixProfile
from stagewise.planning.partition import connect, cut
from stagewise.planning.plan import Plan, Streaming
from stagewise.planning.planner import Planner

_FEWEST_PIECES = 3
_SECONDS_A_BYTE = 2e-10  # that even a hidden read takes from computing, which favours the plan that reads less
_WORTH_WRITING = 1.1  # spilling wears the disk, so it must be this much faster
_KEPT_ACTIVATIONS = 0.25  # of a worker's memory; estimates are too rough to fill more without recomputing


def needs_offload(planner: Planner, plan: Plan, rooms: Sequence[float]) -> bool:
    """Return whether to stream. The cache of action=generate is left out, since fewer prompts at once cure that."""
    wanted = planner.spec.model.offload
    if wanted == "never" or not any(_streamable(layer, plan) for layer in planner.profile.layers):
        return False
    needs = planner.worker_memory(plan)
    if planner.spec.action_traits.generates:
        needs = [needed - cache for needed, cache in zip(needs, _cache_bytes(planner, plan), strict=True)]
    return wanted == "always" or any(needed > room for needed, room in zip(needs, rooms, strict=True))


def _cache_bytes(planner: Planner, plan: Plan) -> list[float]:
    memory = planner.memory(plan)
    return [sum(memory[stage.index].cache for stage in plan.stages_of(worker)) for worker in range(plan.replica_size)]


def offloaded(planner: Planner, plans: Sequence[Plan], machines: MachineCosts) -> Plan:
    """Return the fastest variant of the plans that fits `machines.memory`, or else the nearest to fitting."""
    may_spill = planner.profile.is_packed and not machines.host_memory  # a GPU recomputes faster than a disk reads
    variants = [
        _with_streaming(planner, dataclasses.replace(ordered, recomputes=recomputes, spills=spills), machines)
        for plan in plans
        for ordered in _orders(planner, plan)
        for recomputes in _recomputing_choices(planner, ordered, machines.memory)
        for spills in ([False, True] if recomputes and may_spill else [False])
    ]

    def score(plan: Plan) -> tuple[float, float]:
        needs = zip(planner.worker_memory(plan), machines.memory, strict=True)
        read = max(planner.bytes_read(plan, worker) for worker in range(plan.replica_size))
        seconds = planner.forecast(plan, machines).step_seconds + read * _SECONDS_A_BYTE
        seconds *= _WORTH_WRITING if plan.spills else 1
        return sum(max(0.0, needed - room) for needed, room in needs), seconds

    return min(variants, key=score)


def _streamable(layer: LayerProfile, plan: Plan) -> list[MatrixProfile]:
    changing = {*plan.behaviour.changed, *(tie.name for tie in plan.ties)}
    return [matrix for matrix in layer.matrices if matrix.is_frozen and matrix.name not in changing]


def _recomputing_choices(planner: Planner, plan: Plan, rooms: Sequence[float]) -> list[bool]:
    spec, found = planner.spec, plan.behaviour
    was_probed = planner.profile.is_packed or spec.trainer.microbatches > 1 or spec.partition.stage_count > 1
    is_exact = was_probed and not (found.changed or found.unchecked)
    if spec.schedule.recompute or not (spec.action_traits.plans_for_training and is_exact):
        return [False]
    kept = [0.0] * plan.replica_size
    for stage, memory in zip(plan.stages, planner.memory(plan), strict=True):
        kept[stage.worker] += memory.activations
    is_small = all(size <= _KEPT_ACTIVATIONS * room for size, room in zip(kept, rooms, strict=True))
    return [False, True] if is_small else [True]


def _orders(planner: Planner, plan: Plan) -> Iterator[Plan]:
    """Yield the plan as it is, and with a stage for each layer under each size of group."""
    yield plan
    spec, layers = planner.spec, planner.profile.layers
    if spec.action_traits.generates or plan.behaviour.changed or planner.microbatches == 1:
        return
    worker_of = {name: stage.worker for stage in plan.stages for name in stage.layers}
    read = [
        number for number, layer in enumerate(layers) if not all(part.is_lookup for part in _streamable(layer, plan))
    ]
    owners = [worker_of[layer.name] for layer in layers]
    cuts = sorted({*read[1:], *(number for number in range(1, len(layers)) if owners[number] != owners[number - 1])})
    placements: list[tuple[list[int], list[int], int | None]] = [(cuts, [owners[at] for at in (0, *cuts)], None)]
    is_free = not (spec.partition.cuts or spec.partition.placement) and len(spec.partition.devices) == 1
    if is_free and spec.backend.compression == "none" and len(read) > plan.replica_size > 1:
        in_turn = [number % plan.replica_size for number in range(len(read) - 1)]
        placements.append((read[1:], [*in_turn, plan.loss_worker], 1))
    sizes = sorted({-(-planner.microbatches // groups) for groups in (1, 2, 3, 4, 8, 16)}, reverse=True)
    for places, workers, in_flight in placements:
        stages = cut(planner.profile.graph, places, workers)
        finer = dataclasses.replace(
            plan,
            stages=stages,
            edges=connect(planner.profile.graph, stages, plan.behaviour.aliases),
            ties=planner.ties(stages),
            schedule="gpipe" if planner.profile.loss_needs_whole_batch else "1f1b",
            in_flight=in_flight,
        )
        # The links have been checked and opened by now, so there can be no new one.
        if planner.allows(finer) and set(finer.connections()) <= set(plan.connections()):
            yield from (dataclasses.replace(finer, group=size) for size in sizes)


def _with_streaming(planner: Planner, plan: Plan, machines: MachineCosts) -> Plan:
    by_name = {layer.name: _streamable(layer, plan) for layer in planner.profile.layers}
    by_worker = [[by_name[name] for name in plan.layers_of(worker)] for worker in range(plan.replica_size)]
    everything = tuple(Streaming(tuple(_sizes(layers))) for layers in by_worker)
    bare = planner.worker_memory(plan := dataclasses.replace(plan, streaming=everything))
    idle = _cache_bytes(planner, plan) if planner.spec.action_traits.plans_for_training else [0.0] * len(bare)
    keeps = planner.spec.model.offload != "always"
    streaming = [
        _choose(
            layers, machines.memory[worker] - bare[worker], idle[worker], keeps, machines.host_memory.get(worker, 0)
        )
        for worker, layers in enumerate(by_worker)
    ]
    if planner.process_bytes:  # otherwise the limit is not one on the whole process
        streaming = [dataclasses.replace(own, ceiling=int(machines.memory[at])) for at, own in enumerate(streaming)]
    return dataclasses.replace(plan, streaming=tuple(streaming))


def _sizes(layers: Sequence[Sequence[MatrixProfile]]) -> dict[str, float]:
    return {matrix.name: matrix.held_bytes for matrices in layers for matrix in matrices}


def _choose(layers: list[list[MatrixProfile]], spare: float, idle: float, keeps: bool, host_memory: float) -> Streaming:
    """Return what a worker streams, if it has `spare` bytes for these weights. The window has room for two layers.

    It may also use the `idle` bytes of a KV cache, which a training run needs only while it generates.
    """
    streamed = _sizes(layers)
    if not streamed or (keeps and sum(streamed.values()) <= spare):
        return Streaming()
    read = [matrices for layer in layers if (matrices := [matrix for matrix in layer if not matrix.is_lookup])]
    sizes = [sum(_sizes([matrices]).values()) for matrices in read]
    wanted = max(map(sum, zip(sizes, [*sizes[1:], 0], strict=True)), default=0)
    smallest = min(wanted, _FEWEST_PIECES * PIECE_BYTES)
    window = int(max(smallest, min(wanted, spare + idle)))
    lent = int(min(idle, window - smallest))
    spare = spare - window + lent if keeps else 0
    # The layers that stay are spread evenly, so that the disk works while they compute. Lookups cost least to stream.
    spread = sorted(range(len(read)), key=lambda number: f"{len(read) - 1 - number:032b}"[::-1])
    for name, size in _sizes([*(read[number] for number in spread), *layers]).items():
        if size <= spare:
            spare -= streamed.pop(name)
    return Streaming(tuple(streamed), window, int(min(host_memory, sum(streamed.values()))), lent)
