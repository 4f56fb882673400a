"""Decides, from each worker's memory and disk, what it streams. Says what that costs, and refuses too small a disk."""

import dataclasses
from collections.abc import Mapping, Sequence

from stagewise.cluster.hosts import Host, HostPool
from stagewise.cluster.network import ask_hosts
from stagewise.errors import StagewiseError, in_bytes, in_time
from stagewise.messages import protocol
from stagewise.planning.costs import MachineCosts, estimated_times
from stagewise.planning.offload import needs_offload, offloaded
from stagewise.planning.plan import Plan
from stagewise.planning.planner import Planner
from stagewise.planning.simulation import LinkSpeed

# Of a limit, the share that is planned for. A whole machine's memory is also the system's and the launcher's.
_OF_A_LIMIT, _OF_A_MACHINE = 0.97, 0.8
_PINNED = 0.5  # of a GPU worker's share of its host's memory
# Where nothing was measured, these only choose the order of the work.
_CORE_FLOPS, _GPU_FLOPS = 5e10, 2e13
_LAN, _INTERNET = LinkSpeed(1e-4, 1e9 / 8), LinkSpeed(0.02, 1e8 / 8)


def fit_to_memory(
    pool: HostPool, planner: Planner, plan: Plan, gpu_memory: Mapping[int, float]
) -> tuple[Plan, list[str]]:
    """Return the plan for workers that have started, and notes. It is the same one, unless their memory is short."""
    rooms = _rooms(pool, planner, plan, gpu_memory)
    if not needs_offload(planner, plan, rooms):
        return plan, []
    disks, ranks = _measure_disks(pool, planner), range(plan.replica_size)
    machines = dataclasses.replace(
        planner.measured or _typical_machines(pool, planner, plan, gpu_memory),
        memory=[room * _OF_A_LIMIT for room in rooms],
        disks=[disks[pool.host_of(rank)].bytes_per_second / len(pool.neighbours(rank)) for rank in ranks],
        host_memory={
            rank: _PINNED * pool.host_of(rank).info.memory / len(pool.neighbours(rank)) for rank in gpu_memory
        },
    )
    plan = _best(planner, plan, machines)
    for host, disk in disks.items():
        if problem := _lack_of_space(planner, plan, host.ranks, host.is_own, disk):
            raise StagewiseError(f"{host.info.name} {problem}")
    return plan, notes_on_offload(planner, plan, machines)


def fit_on_paper(
    pool: HostPool, planner: Planner, plan: Plan, machines: MachineCosts, rooms: Sequence[float]
) -> tuple[Plan, MachineCosts, list[str]]:
    """Do the same for `action=plan`, and return warnings too. A host that has not joined counts as like this one."""
    rooms, spec = rooms[: plan.replica_size], planner.spec
    if not needs_offload(planner, plan, rooms):
        return plan, machines, []
    disks, has_all = _measure_disks(pool, planner), spec.topology.traits.one_host or planner.measured
    hosts = [pool.host_of(rank if has_all else 0) for rank in range(plan.replica_size)]
    sharing = [len(host.ranks) if has_all else 1 for host in hosts]
    given = (spec.plan.disk_mb or 0) * 1e6
    speeds = [given or disks[host].bytes_per_second / count for host, count in zip(hosts, sharing, strict=True)]
    share = _OF_A_LIMIT * (1 if spec.partition.memory_gb else _OF_A_MACHINE)
    machines = dataclasses.replace(machines, memory=[room * share for room in rooms], disks=speeds)
    plan = _best(planner, plan, machines)
    lacks = {host: _lack_of_space(planner, plan, host.ranks, host.is_own, disk) for host, disk in disks.items()}
    return plan, machines, [f"{host.info.name} {problem}" for host, problem in lacks.items() if problem]


def _best(planner: Planner, plan: Plan, machines: MachineCosts) -> Plan:
    plans = [plan]
    if planner.measured and not planner.spec.partition.cuts:
        plans.append(planner.best_plan(planner.bound_by_disks(machines)))
    linked = [other for other in plans if set(other.connections()) <= set(plan.connections())]
    return offloaded(planner, linked, machines)


def _rooms(pool: HostPool, planner: Planner, plan: Plan, gpu_memory: Mapping[int, float]) -> list[float]:
    """Return the memory of each worker of a replica. Workers on one CPU divide it only if it is short."""
    needs, rooms = planner.worker_memory(plan) * plan.replicas, []
    for rank in range(plan.workers):
        sharing = [other for other in pool.neighbours(rank) if other not in gpu_memory]
        memory = pool.host_of(rank).info.memory
        if room := (planner.spec.partition.memory_gb or 0) * 1e9 or gpu_memory.get(rank):
            rooms.append(room)
        elif (together := sum(needs[other] for other in sharing)) <= memory:
            rooms.append(needs[rank] + (memory - together) / len(sharing))
        else:
            rooms.append(_OF_A_MACHINE * memory / len(sharing))
    return [min(rooms[rank] for rank in plan.counterparts(worker)) for worker in range(plan.replica_size)]


def _measure_disks(pool: HostPool, planner: Planner) -> dict[Host, protocol.DiskMeasured]:
    return ask_hosts(pool, planner.spec, dict.fromkeys(pool.hosts, protocol.MeasureDisk()), protocol.DiskMeasured)


def _typical_machines(pool: HostPool, planner: Planner, plan: Plan, gpu_memory: Mapping[int, float]) -> MachineCosts:
    ranks, between = range(plan.replica_size), _INTERNET if planner.spec.topology.traits.crosses_internet else _LAN
    rates = [_GPU_FLOPS if rank in gpu_memory else _CORE_FLOPS * pool.fair_threads(rank) for rank in ranks]
    apart = [pair for pair in plan.connections() if pool.host_of(pair[0]) is not pool.host_of(pair[1])]
    return MachineCosts([estimated_times(planner.profile, rate) for rate in rates], links=dict.fromkeys(apart, between))


def _lack_of_space(
    planner: Planner, plan: Plan, ranks: Sequence[int], has_the_files: bool, disk: protocol.DiskMeasured
) -> str | None:
    is_quantized = any(matrix.quantization for layer in planner.profile.layers for matrix in layer.matrices)
    if has_the_files and planner.spec.model.frozen_dtype in ("stored", "fp32") and not is_quantized:
        return None  # the weights are read from where they lie
    needed = sum(planner.streamed_bytes(plan, worker) for worker in {rank % plan.replica_size for rank in ranks})
    if needed <= disk.free + disk.kept:
        return None
    return (
        f"needs {in_bytes(needed)} of disk for the weights that it streams, and {disk.folder} has "
        f"{in_bytes(disk.free)} free. Set STAGEWISE_CACHE there to a folder on a larger disk."
    )


def notes_on_offload(planner: Planner, plan: Plan, machines: MachineCosts) -> list[str]:
    """Say what each worker keeps and streams, and how long its disk takes."""
    spec, notes, slowest = planner.spec, [], 0.0
    unit = "token" if spec.action_traits.generates else "step" if spec.action_traits.plans_for_training else "batch"
    for worker, streaming in enumerate(plan.streaming):
        if streaming.weights:
            streamed, read = planner.streamed_bytes(plan, worker), planner.bytes_read(plan, worker)
            seconds = read / machines.disks[worker]
            slowest += seconds
            notes.append(
                f"  worker {worker} keeps {in_bytes(planner.frozen_bytes(plan, worker) - streamed)} and streams "
                f"{in_bytes(streamed)}: {in_bytes(read)} a {unit}, in {in_time(seconds)} at "
                f"{in_bytes(machines.disks[worker])}/s"
            )
    if notes:
        why = "as model.offload=always asks" if spec.model.offload == "always" else "since they do not fit in memory"
        notes.insert(0, f"Frozen weights are streamed from disk, {why}. That changes no result.")
    if plan.is_dealt_out:
        notes.append("The layers are dealt out to the workers in turn, so that each is read less often.")
    if plan.recomputes:
        notes.append("Activations are computed again in the backward pass, since they would not fit in memory.")
    if slowest and spec.action_traits.generates:
        notes.append(f"Expect about {in_time(slowest)} a token, for one answer or for all that are under way at once.")
    return notes
