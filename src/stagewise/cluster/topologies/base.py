"""What a topology gives the coordinator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from stagewise.cluster.hosts import Host, HostLost, HostPool
from stagewise.cluster.job import list_override
from stagewise.cluster.network import HostAddress, choose_addresses
from stagewise.config.schema import Spec, TopologySpec
from stagewise.errors import StagewiseError, listing
from stagewise.planning.plan import Plan
from stagewise.storage.result import RunResult


class HostsGone(StagewiseError):
    """Lost hosts have stayed away for `timeouts.rejoin`. The run may go on without them."""

    def __init__(self, names: Sequence[str], seconds: float) -> None:
        super().__init__(f"{listing(names)} did not come back within {seconds:g} s (timeouts.rejoin).")
        self.names = names


class Topology(ABC):
    """Brings hosts into the pool. What the rest of stagewise must know of it is in config/topologies.py."""

    @abstractmethod
    def open(self, pool: HostPool) -> None:
        """Add this host to the pool, and start to admit others without waiting for them."""

    def gather(self, pool: HostPool, is_restart: bool) -> None:  # noqa: B027
        """Wait until every worker has a host. Raise HostsGone where the run may go on with fewer."""

    def can_replace(self, lost: HostLost) -> bool:
        """Return whether a later `gather` may find a host for the lost one's workers."""
        return True

    def renumber(self, new_ranks: Mapping[int, int]) -> list[str]:
        """Keep only these workers, given as new ranks by old. Return the overrides that name their hosts."""
        return []

    def addresses(self, pool: HostPool, spec: Spec, plan: Plan) -> dict[Host, HostAddress]:
        return choose_addresses(pool, spec, self.route_from)

    def route_from(self, host: Host) -> str | None:
        """Return an address whose route shows the interface on which this host meets the others."""
        return None

    def gateways(self, rank: int) -> dict[int, tuple[str, int]]:
        """Return the endpoints of peers that a worker does not dial at their own address. Port 0 means the peer's."""
        return {}

    def close(self, pool: HostPool, result: RunResult) -> None:
        pool.dismiss(result.status, result.error)


def naming_hosts(topology: TopologySpec, hosts: Sequence[str]) -> list[str]:
    peers = [peer for host, peer in zip(topology.hosts, topology.peer_addresses, strict=False) if host in hosts]
    of_peers = [list_override("topology.peer_addresses", peers)] if topology.peer_addresses else []
    return [list_override("topology.hosts", hosts), *of_peers]
