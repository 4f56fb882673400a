"""Decides, from each worker's memory and disk, what it streams. Says what that costs, and refuses too small a disk."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from stagewise.cluster.hosts import Host
from stagewise.cluster.machines import Machines
from stagewise.cluster.network import ask_hosts
from stagewise.config.actions import Scope
from stagewise.errors import in_bytes, in_time
from stagewise.messages import protocol
from stagewise.planning.costs import MachineCosts, estimated_times
from stagewise.planning.offload import needs_offload, offloaded
from stagewise.planning.plan import Plan
from stagewise.planning.planner import Planner
from stagewise.planning.simulation import LinkSpeed

_PLANNED = 0.95  # of a worker's memory, since its needs are an estimate
_PINNED = 0.5  # of a GPU worker's share of its host's memory
# Where nothing was measured, these only choose the order of the work.
_CORE_FLOPS, _GPU_FLOPS = 5e10, 2e13
_LAN, _INTERNET = LinkSpeed(1e-4, 1e9 / 8), LinkSpeed(0.02, 1e8 / 8)


class Fitted(NamedTuple):
    plan: Plan
    costs: MachineCosts  # by which it was chosen
    notes: Sequence[str] = ()
    lacks_of_space: Sequence[str] = ()  # a message for each host whose disk is too small


def fit_to_memory(machines: Machines, plan: Plan, costs: MachineCosts | None) -> Fitted:
    """Return the same plan, or one that streams if memory is short. Without `costs`, typical ones are assumed."""
    pool, planner, spec = machines.pool, machines.planner, machines.planner.spec
    costs, rooms = costs or _typical_costs(machines, plan), machines.rooms(plan, with_reserve=True)
    if not needs_offload(planner, plan, rooms):
        return Fitted(plan, costs)
    disks = ask_hosts(pool, spec, dict.fromkeys(pool.hosts, protocol.MeasureDisk()), protocol.DiskMeasured)
    given = (spec.plan.disk_mb or 0) * 1e6 if spec.action_traits.scope is Scope.PLAN else 0
    places = [(machines.host_of(rank), len(machines.neighbours(rank))) for rank in range(plan.workers)]
    costs = dataclasses.replace(
        costs,
        memory=[room * _PLANNED for room in rooms],
        disks=[given or disks[host].bytes_per_second / count for host, count in places[: plan.replica_size]],
        host_memory={rank: _PINNED * places[rank][0].info.memory / places[rank][1] for rank in machines.gpu_memory},
    )
    plan = _best(planner, plan, costs)
    lacks = {host.info.name: _lack_of_space(machines, plan, host, disk) for host, disk in disks.items()}
    return Fitted(plan, costs, _notes(planner, plan, costs), list(filter(None, lacks.values())))


def _best(planner: Planner, plan: Plan, costs: MachineCosts) -> Plan:
    plans = [plan]
    if planner.measured and not planner.spec.partition.cuts:
        other = planner.best_plan(planner.bound_by_disks(costs))
        # The links have been checked and opened by now, so there can be no new one.
        if planner.allows(other) and set(other.connections()) <= set(plan.connections()):
            plans.append(other)
    return offloaded(planner, plans, costs)


def _typical_costs(machines: Machines, plan: Plan) -> MachineCosts:
    pool, planner = machines.pool, machines.planner
    ranks, between = range(plan.replica_size), _INTERNET if planner.spec.topology.traits.crosses_internet else _LAN
    rates = [_GPU_FLOPS if rank in machines.gpu_memory else _CORE_FLOPS * pool.fair_threads(rank) for rank in ranks]
    apart = [pair for pair in plan.connections() if pair[1] not in machines.neighbours(pair[0])]
    return MachineCosts([estimated_times(planner.profile, rate) for rate in rates], links=dict.fromkeys(apart, between))


def _lack_of_space(machines: Machines, plan: Plan, host: Host, disk: protocol.DiskMeasured) -> str | None:
    planner, profile = machines.planner, machines.planner.profile
    forms = {matrix.form for layer in profile.layers for matrix in layer.matrices}
    is_as_stored = forms <= ({None, "bf16"} if profile.stored_bytes == 2 else {None})
    # The coordinator's own workers read such weights from the model's files.
    here = machines.neighbours(host.ranks[0])
    ranks = [rank for rank in here if not (is_as_stored and machines.host_of(rank).is_own)]
    needed = sum(planner.streamed_bytes(plan, worker) for worker in {rank % plan.replica_size for rank in ranks})
    if needed <= disk.free + disk.kept:
        return None
    return (
        f"{host.info.name} needs {in_bytes(needed)} of disk for the weights that it streams, and {disk.folder} has "
        f"{in_bytes(disk.free)} free. Set STAGEWISE_CACHE there to a folder on a larger disk."
    )


def _notes(planner: Planner, plan: Plan, costs: MachineCosts) -> list[str]:
    """Say what each worker keeps and streams, and how long its disk takes."""
    spec, notes, slowest = planner.spec, [], 0.0
    unit = "token" if spec.action_traits.generates else "step" if spec.action_traits.plans_for_training else "batch"
    for worker, streaming in enumerate(plan.streaming):
        if streaming.weights:
            streamed, read = planner.streamed_bytes(plan, worker), planner.bytes_read(plan, worker)
            seconds = read / (speed := planner.reading_speed(plan, worker, costs))
            slowest += seconds
            pinned = f", with {in_bytes(streaming.host_bytes)} in the host's memory" if streaming.host_bytes else ""
            notes.append(
                f"  worker {worker} keeps {in_bytes(planner.frozen_bytes(plan, worker) - streamed)} and streams "
                f"{in_bytes(streamed)}: {in_bytes(read)} a {unit}, in {in_time(seconds)} at {in_bytes(speed)}/s{pinned}"
            )
    if notes:
        why = "as model.offload=always asks" if spec.model.offload == "always" else "since they do not fit in memory"
        notes.insert(0, f"Frozen weights are streamed from disk, {why}. That changes no result.")
    if plan.is_dealt_out:
        notes.append("The layers are dealt out to the workers in turn, so that each is read less often.")
    if plan.recomputes:
        notes.append("Activations are computed again in the backward pass, which leaves more memory for weights.")
    if plan.spills:
        written = sum(planner.bytes_spilled(plan, worker) for worker in range(plan.replica_size))
        notes.append(
            f"To spare most of that arithmetic, the workers write {in_bytes(written)} of activations a step to their "
            "disks. With schedule.recompute=true they write nothing, and are slower."
        )
    if slowest and spec.action_traits.generates:
        notes.append(f"Expect about {in_time(slowest)} a token, for one answer or for all that are under way at once.")
    return notes
