"""Cuts the model anew for the workers that are left when hosts are gone for good."""

import dataclasses
from collections.abc import Mapping, Sequence

from stagewise.cluster.hosts import HostPool
from stagewise.cluster.job import Job, list_override
from stagewise.cluster.machines import Machines
from stagewise.cluster.planning import check_fit, choose_plan
from stagewise.cluster.topologies.base import HostsGone, Topology
from stagewise.config.schema import PartitionSpec
from stagewise.errors import StagewiseError, counted, listing
from stagewise.messages.events import Events, ModelRecut
from stagewise.messages.protocol import Inspection
from stagewise.planning.costs import MachineCosts, estimated_times
from stagewise.planning.disclosure import objection
from stagewise.planning.plan import Plan
from stagewise.planning.planner import Planner


class Recutter:
    """Fits a run to the hosts that it still has. The command of `job` is one that can go on with it."""

    def __init__(self, job: Job, pool: HostPool, topology: Topology, events: Events) -> None:
        self.job = self._as_typed = job
        self._pool, self._topology, self._events = pool, topology, events
        self._gone: list[str] = []  # since a cut last fitted
        self._naming: list[str] = []  # the overrides for the hosts that are left
        self._fitted = job.spec.partition

    def shrink(self, gone: HostsGone, inspection: Inspection) -> Inspection:
        """Renumber the workers that are left. The model's layers stay as they were found, so it learns the same."""
        pool, spec = self._pool, inspection.spec
        left = sorted(rank for host in pool.hosts for rank in host.ranks)
        new_ranks = {rank: new for new, rank in enumerate(left)}
        pool.reassign({host: tuple(new_ranks[rank] for rank in host.ranks) for host in pool.hosts}, len(left))
        self._naming = self._topology.renumber(new_ranks)
        self._gone += gone.names
        hosts = listing(dict.fromkeys(pool.host_of(rank).info.name for rank in range(len(left))))
        text = f"{gone} The model is cut anew for {counted(len(left), 'worker')}, on {hosts}."
        self._events.emit(ModelRecut(text))
        pool.announce(text)
        return dataclasses.replace(
            inspection, spec=dataclasses.replace(spec, partition=partition_for(spec.partition, left))
        )

    def plan(self, planner: Planner, inspection: Inspection) -> Plan:
        spec, layers = planner.spec, len(planner.profile.layers)
        if spec.partition.stage_count > layers:
            raise self._giving_up(f"The model's {counted(layers, 'layer')} are too few for the workers that are left.")
        plan = choose_plan(self._pool, self._topology, self._events, planner, inspection, is_restart=True)
        plan = plan if spec.partition.measure else _within_limits(self._pool, planner, plan)
        if refusal := spec.topology.traits.crosses_internet and objection(spec, plan, planner.profile):
            raise self._giving_up(refusal)
        return plan

    def confirm(self, planner: Planner, plan: Plan, gpu_memory: Mapping[int, float]) -> None:
        """Check that a new cut fits, once its workers' devices are known. Do nothing if the cut is not new."""
        if not self._gone:
            return
        pool, partition = self._pool, planner.spec.partition
        try:
            check_fit(Machines(pool, planner, gpu_memory), plan, self._events)
        except StagewiseError as error:
            # Where only each worker's limit is in the way, the hosts that are left can hold more workers.
            has_room = sum(planner.worker_memory(plan)) <= sum(host.info.memory for host in pool.hosts)
            if partition.memory_gb and has_room and (self._naming or len(pool.hosts) == 1):
                self.job = self._typed_for(self._fitted)
                advice = (
                    f"The run has stopped. Resuming puts {self._fitted.workers} workers on the hosts that are left."
                )
                raise StagewiseError(f"{error}\n{advice}") from None
            raise self._giving_up(str(error)) from None
        self._gone, self._fitted, self.job = [], partition, self._typed_for(partition)

    def _typed_for(self, partition: PartitionSpec) -> Job:
        job, spec = self._as_typed, self._as_typed.spec
        overrides = partition_overrides(spec.partition, partition) if partition != spec.partition else []
        if len(self._pool.hosts) == 1:
            return job.typed_with(["topology=local", f"backend={spec.backend.kind}", *overrides], ("topology.",))
        return job.typed_with([*self._naming, *overrides])

    def _giving_up(self, why: str) -> StagewiseError:
        return StagewiseError(
            f"{why}\nThe run cannot go on without {listing(self._gone)}. Resume it when that is back, or with another "
            "machine in its place."
        )


def partition_for(before: PartitionSpec, left: Sequence[int]) -> PartitionSpec:
    """Return the partition for the old ranks in `left`. Replicas are given up before a pipeline gets shorter."""
    count = len(left)
    whole = [n for n in range(1, before.replicas + 1) if count % n == 0 and count // n >= before.replica_size]
    replicas = max(whole, default=1)
    size = count // replicas
    # Where worker 0 computed the loss, the labels have stayed at home, and they still must.
    is_ushape = size > 1 and before.replica_size > 1 and before.stage_workers[-1] == 0
    after = dataclasses.replace(
        before, stages=size + is_ushape, cuts=(), placement="ushape" if is_ushape else None, replicas=replicas
    )
    if len(before.devices) == 1:
        return after
    ranks = [replica * size + worker for replica in range(replicas) for worker in after.stage_workers]
    return dataclasses.replace(after, devices=tuple(_device_of(before, left[rank]) for rank in ranks))


def _device_of(partition: PartitionSpec, rank: int) -> str:
    replica, worker = divmod(rank, partition.replica_size)
    stage = replica * partition.stage_count + partition.stage_workers.index(worker)
    return partition.devices[stage % len(partition.devices)]


def partition_overrides(before: PartitionSpec, after: PartitionSpec) -> list[str]:
    changed = {
        f"partition.stages={after.stages}": True,
        "partition.cuts=[]": before.cuts,
        f"partition.placement={after.placement or 'null'}": before.placement != after.placement,
        f"partition.replicas={after.replicas}": before.replicas != after.replicas,
        list_override("partition.devices", after.devices): before.devices != after.devices,
    }
    return [override for override, is_needed in changed.items() if is_needed]


def _within_limits(pool: HostPool, planner: Planner, balanced: Plan) -> Plan:
    """Return `balanced`, or the best other plan if that one would send raw input or outgrow a host."""
    rooms = Machines(pool, planner).rooms(balanced)
    fits = all(needed <= room for needed, room in zip(planner.worker_memory(balanced), rooms, strict=True))
    if fits and planner.allows(balanced):
        return balanced
    return planner.best_plan(MachineCosts([estimated_times(planner.profile)], rooms))
