"""Chooses the plan, by estimates or by what workers measure, and says when it will not fit their memory."""

import math
from collections.abc import Sequence

from stagewise.cluster.hosts import HostPool
from stagewise.cluster.machines import Machines
from stagewise.cluster.offload import fit_to_memory
from stagewise.cluster.topologies.base import Topology
from stagewise.cluster.worker_group import WorkerGroup
from stagewise.config.actions import Scope
from stagewise.errors import StagewiseError, counted, in_bytes
from stagewise.messages import protocol
from stagewise.messages.events import CutMeasured, Events, PlanRequested
from stagewise.planning.costs import MachineCosts, estimated_times, with_conversion
from stagewise.planning.plan import Plan
from stagewise.planning.planner import Planner
from stagewise.planning.remedies import remedies
from stagewise.planning.simulation import LinkSpeed, Times


def choose_plan(
    pool: HostPool,
    topology: Topology,
    events: Events,
    planner: Planner,
    inspection: protocol.Inspection,
    is_restart: bool,
) -> Plan:
    """Return the plan, after measuring the workers if that is asked for. For `action=plan`, also show it."""
    spec, plan, gpu = planner.spec, planner.first_plan(), inspection.gpu
    machines = Machines(pool, planner, dict.fromkeys(range(plan.workers), gpu.memory) if gpu and gpu.memory else {})
    if spec.partition.measure and spec.action_traits.plans_for_training:
        events.note("Measuring the layers and links on the workers.")
        group = WorkerGroup(pool, topology, events, inspection, plan, is_restart)
        group.spawn()
        group.start(lambda rank: protocol.MeasureLayers(rank, planner.profile))
        reports = group.await_all(protocol.LayersMeasured, "measuring a layer")
        group.let_exit()
        machines = Machines(pool, planner, group.gpu_memory)
        measured = planner.measured = _measured_costs(machines, reports)
        pool.halt(spec.timeouts.shutdown)
        plan = plan if spec.partition.cuts else planner.best_plan(measured)
        events.emit(CutMeasured(planner, plan, measured))
    if spec.action_traits.scope is Scope.PLAN:
        costs, basis = planner.measured, "measured on the workers"
        if costs is None:
            costs, basis = _estimated_costs(planner, plan, inspection)
        fitted = fit_to_memory(machines, plan, costs)
        events.emit(PlanRequested(planner, fitted.plan, fitted.costs, basis, inspection.total_steps))
        for note in fitted.notes:
            events.note(note)
        for warning in (*fitted.lacks_of_space, *_too_large(planner, fitted.plan, machines.rooms(fitted.plan))):
            events.warn(warning)
    return plan


def _estimated_costs(planner: Planner, plan: Plan, inspection: protocol.Inspection) -> tuple[MachineCosts, str]:
    """Return the costs that `action=plan` assumes, and words that say so."""
    given, gpu, local_rate = planner.spec.plan, inspection.gpu, inspection.flops_per_second or 1.0
    rate = given.gflops * 1e9 if given.gflops else local_rate
    conversion = {form: seconds * local_rate / rate for form, seconds in inspection.conversion_seconds.items()}
    times = with_conversion(_estimates(planner, rate), planner.profile, conversion, planner.spec.schedule.recompute)
    speed = LinkSpeed(given.latency_ms / 1000, given.link_mbit * 1e6 / 8 if given.link_mbit else math.inf)
    local_speed = f"the speed of this machine's {gpu.name}" if gpu else "this machine's speed"
    workers = f"{given.gflops:g} GFLOP/s" if given.gflops else f"{local_speed}, {rate / 1e9:,.0f} GFLOP/s"
    links = f"links of {given.link_mbit:g} Mbit/s" if given.link_mbit else "instant links"
    links += f" with {given.latency_ms:g} ms each way" * bool(given.latency_ms)
    basis = f"estimated for workers with {workers}, and {links}; see plan.gflops and plan.link_mbit, or partition=auto"
    return MachineCosts([times], links=dict.fromkeys(plan.connections(), speed)), basis


def _estimates(planner: Planner, rate: float) -> list[Times]:
    """Return each layer's estimated times. As in a measurement, the backward pass includes any recomputing."""
    times = estimated_times(planner.profile, rate)
    if planner.spec.schedule.recompute:
        return [cost + Times(backward=cost.forward) if cost.backward else cost for cost in times]
    return times


def _measured_costs(machines: Machines, reports: dict[int, protocol.LayersMeasured]) -> MachineCosts:
    """Return the measured costs. An untried layer gets its estimate, scaled as its worker's other layers were."""
    planner = machines.planner
    estimates, rows = estimated_times(planner.profile), []
    for report in reports.values():
        pairs = [(timed, estimate) for timed, estimate in zip(report.layers, estimates, strict=True) if timed]
        work = sum(estimate.forward for _, estimate in pairs)
        rate = work / sum(timed.times.forward for timed, _ in pairs) if work else report.flops_per_second
        scaled = _estimates(planner, rate)
        times = [timed.times if timed else estimate for timed, estimate in zip(report.layers, scaled, strict=True)]
        # A layer is timed with its weights in fp32.
        rows.append(with_conversion(times, planner.profile, report.conversion_seconds, planner.spec.schedule.recompute))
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
    return MachineCosts(rows, list(map(machines.share, reports)), links)


def _too_large(planner: Planner, plan: Plan, rooms: Sequence[float]) -> list[str]:
    for rank, (needed, room) in enumerate(zip(planner.worker_memory(plan), rooms, strict=False)):
        if needed > room:
            return [f"{_shortage(planner, f'worker {rank}', needed, room)}\npartition.memory_gb sets the size."]
    return []


def check_fit(machines: Machines, plan: Plan, events: Events) -> None:
    """Refuse weights, or a cache for generating, that cannot fit. Activations are an estimate, so they only warn."""
    pool, planner = machines.pool, machines.planner
    memory, doubt = planner.memory(plan), ""
    for rank in range(plan.workers):
        sharing = machines.sharing(rank)
        held = [memory[stage.index] for other in sharing for stage in plan.stages_of(other)]
        processes = planner.process_bytes * len(sharing) * (rank not in machines.gpu_memory)
        needed, room = processes + sum(usage.total for usage in held), machines.share(rank) * len(sharing)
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
