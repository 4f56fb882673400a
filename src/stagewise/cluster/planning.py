"""Chooses the plan, by estimates or by what workers measure, and says when it will not fit their memory."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from stagewise.cluster.hosts import HostPool
from stagewise.cluster.offload import fit_on_paper, notes_on_offload
from stagewise.cluster.topologies.base import Topology
from stagewise.cluster.worker_group import WorkerGroup
from stagewise.config.actions import Scope
from stagewise.errors import StagewiseError, counted, in_bytes
from stagewise.messages import protocol
from stagewise.messages.events import CutMeasured, Events, PlanRequested
from stagewise.planning.costs import MachineCosts, estimated_times
from stagewise.planning.device_assignment import Gpu
from stagewise.planning.plan import Plan
from stagewise.planning.planner import Planner
from stagewise.planning.remedies import remedies
from stagewise.planning.simulation import LinkSpeed


def choose_plan(
    pool: HostPool,
    topology: Topology,
    events: Events,
    planner: Planner,
    inspection: protocol.Inspection,
    is_restart: bool,
) -> Plan:
    """Return the plan, after measuring the workers if that is asked for. For `action=plan`, also show it."""
    spec, plan, machines = planner.spec, planner.first_plan(), None
    if spec.partition.measure and spec.action_traits.plans_for_training:
        events.note("Measuring the layers and links on the workers.")
        group = WorkerGroup(pool, topology, events, inspection, plan, is_restart)
        group.spawn()
        group.start(lambda rank: protocol.MeasureLayers(rank, planner.profile))
        measured = group.await_all(protocol.LayersMeasured, "measuring a layer")
        group.let_exit()
        machines = planner.measured = _measured_machines(pool, planner, measured, group.gpu_memory)
        pool.halt(spec.timeouts.shutdown)
        plan = plan if spec.partition.cuts else planner.best_plan(machines)
        events.emit(CutMeasured(planner, plan, machines))
    if spec.action_traits.scope is Scope.PLAN:
        basis = "measured on the workers"
        if machines is None:
            machines, basis = _estimated_machines(planner, plan, inspection.flops_per_second or 1.0, inspection.gpu)
        rooms = machines.memory or _rooms_on_paper(pool, planner, plan)
        plan, machines, warnings = fit_on_paper(pool, planner, plan, machines, rooms)
        events.emit(PlanRequested(planner, plan, machines, basis, inspection.total_steps))
        for note in notes_on_offload(planner, plan, machines):
            events.note(note)
        for warning in (*warnings, *_too_large(planner, plan, rooms)):
            events.warn(warning)
    return plan


def _estimated_machines(planner: Planner, plan: Plan, local_rate: float, gpu: Gpu | None) -> tuple[MachineCosts, str]:
    given = planner.spec.plan
    rate = given.gflops * 1e9 if given.gflops else local_rate
    times = estimated_times(planner.profile, rate)
    if planner.spec.schedule.recompute:
        times = [dataclasses.replace(t, backward=t.backward + t.forward * bool(t.backward)) for t in times]
    speed = LinkSpeed(given.latency_ms / 1000, given.link_mbit * 1e6 / 8 if given.link_mbit else math.inf)
    local_speed = f"the speed of this machine's {gpu.name}" if gpu else "this machine's speed"
    workers = f"{given.gflops:g} GFLOP/s" if given.gflops else f"{local_speed}, {rate / 1e9:,.0f} GFLOP/s"
    links = f"links of {given.link_mbit:g} Mbit/s" if given.link_mbit else "instant links"
    links += f" with {given.latency_ms:g} ms each way" * bool(given.latency_ms)
    basis = f"estimated for workers with {workers}, and {links}; see plan.gflops and plan.link_mbit, or partition=auto"
    rooms = [float(gpu.memory)] * plan.workers if gpu and gpu.memory and not planner.spec.partition.memory_gb else []
    return MachineCosts([times], rooms, dict.fromkeys(plan.connections(), speed)), basis


def _measured_machines(
    pool: HostPool, planner: Planner, reports: dict[int, protocol.LayersMeasured], gpu_memory: Mapping[int, float]
) -> MachineCosts:
    """Return the measured costs. An untried layer gets its estimate, scaled as its worker's other layers were."""
    estimates, rows = estimated_times(planner.profile), []
    for report in reports.values():
        pairs = [(timed, estimate) for timed, estimate in zip(report.layers, estimates, strict=True) if timed]
        work = sum(estimate.forward for _, estimate in pairs)
        rate = work / sum(timed.times.forward for timed, _ in pairs) if work else report.flops_per_second
        scaled = estimated_times(planner.profile, rate)
        rows.append([timed.times if timed else estimate for timed, estimate in zip(report.layers, scaled, strict=True)])
    for layer, timed in zip(planner.profile.layers, reports[0].layers, strict=True):
        if timed and not planner.spec.schedule.recompute:
            layer.activation_bytes = timed.activation_bytes
    links = {
        link.workers: LinkSpeed(
            link.round_trip_seconds / 2, link.bytes_per_second, link.seconds_a_message, link.seconds_a_byte
        )
        for report in reports.values()
        for link in report.links
    }
    return MachineCosts(rows, [room_of(pool, planner, rank, gpu_memory) for rank in reports], links)


def room_of(pool: HostPool, planner: Planner, rank: int, gpu_memory: Mapping[int, float]) -> float:
    if given := planner.spec.partition.memory_gb:
        return given * 1e9
    return gpu_memory.get(rank) or pool.host_of(rank).info.memory / len(pool.neighbours(rank))


def _rooms_on_paper(pool: HostPool, planner: Planner, plan: Plan) -> list[float]:
    """Return each worker's memory for `action=plan`. Unstarted ones are taken to have a machine like this each."""
    is_placed = planner.spec.partition.memory_gb or planner.spec.topology.traits.one_host
    ranks = range(plan.replica_size)
    return [room_of(pool, planner, rank, {}) if is_placed else pool.host_of(0).info.memory for rank in ranks]


def _too_large(planner: Planner, plan: Plan, rooms: Sequence[float]) -> list[str]:
    for rank, (needed, room) in enumerate(zip(planner.worker_memory(plan), rooms, strict=False)):
        if needed > room:
            return [f"{_shortage(planner, f'worker {rank}', needed, room)}\npartition.memory_gb sets the size."]
    return []


def check_fit(pool: HostPool, events: Events, planner: Planner, plan: Plan, gpu_memory: Mapping[int, float]) -> None:
    """Refuse weights, or a cache for generating, that cannot fit. Activations are an estimate, so they only warn."""
    memory, separately, doubt = planner.memory(plan), planner.spec.partition.memory_gb, ""
    for rank in range(plan.workers):
        is_alone = separately or rank in gpu_memory
        sharing = [rank] if is_alone else [other for other in pool.neighbours(rank) if other not in gpu_memory]
        held = [memory[stage.index] for other in sharing for stage in plan.stages_of(other)]
        processes = planner.process_bytes * len(sharing) * (rank not in gpu_memory)
        needed = processes + sum(usage.total for usage in held)
        room = room_of(pool, planner, rank, gpu_memory) if is_alone else pool.host_of(rank).info.memory
        if needed > room:
            who = pool.name(rank) if len(sharing) == 1 else pool.host_of(rank).info.name
            if needed - (cache := sum(usage.cache for usage in held)) < room:
                raise StagewiseError(f"{_needs(who, needed, room)} {_cache_advice(planner, cache, needed - room)}")
            text = _shortage(planner, who, needed, room)
            if sum(usage.state for usage in held) > room:
                raise StagewiseError(text)
            more = "" if plan.behaviour.needs_one_microbatch else "\nMore trainer.microbatches would help too."
            doubt = doubt or text.replace("will not", "may not", 1) + more
    if doubt:
        events.warn(doubt)


def _cache_advice(planner: Planner, cache: float, excess: float) -> str:
    at_once = planner.profile.cache_shape[0]
    fitting = int(at_once * (1 - excess / cache))
    fewer = f"data.batch_size={fitting} would fit, with the same answers. Or lower" if fitting else "Lower"
    if not planner.spec.action_traits.generates:
        fewer = "Lower generate.samples, data.batch_size or"
    return (
        f"Of that, {in_bytes(cache)} are the cache for answering {counted(at_once, 'prompt')} at once. "
        f"{fewer} generate.max_new_tokens."
    )


def _shortage(planner: Planner, who: str, needed: float, room: float) -> str:
    found = remedies(planner, room)
    advice = "No number of stages would do: one layer is too large. Split it, or use more trainer.microbatches."
    if found and len(found[0]) == 1 and found[0][0].startswith("partition.stages="):
        stages = int(found.pop(0)[0].partition("=")[2])
        advice = (
            f"{counted(stages, 'stage')} would do (partition.stages={stages}), each with that much memory to itself."
        )
        advice += " So would:" * bool(found)
    elif found:
        advice = "It would fit with:"
    lines = "".join(f"\n  {' '.join(overrides)}" for overrides in found)
    return f"{_needs(who, needed, room)} {advice}{lines}"


def _needs(who: str, needed: float, room: float) -> str:
    return f"The model will not fit: {who} needs about {in_bytes(needed)} and has {in_bytes(room)}."
