"""Which machine each worker is on, and how much of its memory the worker has."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

from stagewise.cluster.hosts import Host, HostPool
from stagewise.config.actions import Scope
from stagewise.planning.plan import Plan
from stagewise.planning.planner import Planner
from stagewise.planning.sizing import room_of

# What the system and the launcher need of a host's memory: this share, but no more than this many bytes.
_RESERVED_SHARE, _MOST_RESERVED = 0.2, 4e9


@dataclass(frozen=True)
class Machines:
    """The workers' machines. Where `action=plan` has started no others, each worker gets one that is like this one."""

    pool: HostPool
    planner: Planner
    gpu_memory: Mapping[int, float] = field(default_factory=dict)  # of the workers whose stages are all on GPUs

    @property
    def _are_assumed(self) -> bool:
        spec = self.planner.spec
        return spec.action_traits.scope is Scope.PLAN and not (spec.topology.traits.one_host or spec.partition.measure)

    def host_of(self, rank: int) -> Host:
        return self.pool.host_of(0 if self._are_assumed else rank)

    def neighbours(self, rank: int) -> list[int]:
        """Return the workers on the same machine, this one included."""
        return [rank] if self._are_assumed else self.pool.neighbours(rank)

    def has_own_memory(self, rank: int) -> bool:
        return bool(self.planner.spec.partition.memory_gb) or rank in self.gpu_memory

    def sharing(self, rank: int) -> list[int]:
        """Return the workers that draw on the same memory, this one included."""
        if self.has_own_memory(rank):
            return [rank]
        return [other for other in self.neighbours(rank) if not self.has_own_memory(other)]

    def share(self, rank: int, with_reserve: bool = False) -> float:
        """Return the worker's even share of its memory. `with_reserve` leaves some of a host's to its system."""
        memory: float = self.host_of(rank).info.memory
        if with_reserve:
            memory -= min(_RESERVED_SHARE * memory, _MOST_RESERVED)
        return room_of(self.planner.spec, memory, len(self.sharing(rank)), self.gpu_memory.get(rank))

    def rooms(self, plan: Plan, with_reserve: bool = False) -> list[float]:
        """Return the memory of each worker of a replica. Workers divide a host's evenly only if it is short."""
        needs, rooms = self.planner.worker_memory(plan) * plan.replicas, []
        for rank, needed in enumerate(needs):
            share = self.share(rank, with_reserve)
            mean = statistics.fmean(needs[other] for other in self.sharing(rank))
            rooms.append(share + (needed - mean) if mean <= share else share)
        return [min(rooms[rank] for rank in plan.counterparts(worker)) for worker in range(plan.replica_size)]
