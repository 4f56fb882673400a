"""Decides for each pair of hosts whether their workers connect directly, or inside ssh."""

from collections.abc import Mapping

from stagewise.cluster.hosts import Host, HostPool
from stagewise.cluster.network import HostAddress, ask_hosts
from stagewise.cluster.topologies.ssh.remote import Session
from stagewise.config.schema import Spec
from stagewise.errors import listing
from stagewise.messages import protocol
from stagewise.net.addresses import is_loopback, is_public, resolve
from stagewise.net.multiplexer import Entrances
from stagewise.net.tcp import Endpoint
from stagewise.planning.plan import Plan

_PROBE_SECONDS = 1.0  # a closed port costs every start this long, and a wrong "no" costs only speed
_LOOPBACK = HostAddress("127.0.0.1", "loopback", "no other host dials it directly")


class Routes:
    """The route of each link. The lower rank dials, so nobody dials this machine; undialled hosts use loopback."""

    def __init__(
        self, pool: HostPool, spec: Spec, plan: Plan, sessions: Mapping[Host, Session], entrances: Entrances
    ) -> None:
        """Try the direct links, and open tunnels for the rest. `entrances` lead from this machine into them."""
        self._pool, self._spec, self._sessions = pool, spec, sessions
        self._links = [pair for pair in plan.connections() if pool.host_of(pair[0]) is not pool.host_of(pair[1])]
        self._pairs = list(dict.fromkeys((pool.host_of(low), pool.host_of(high)) for low, high in self._links))
        outward = self._outward_addresses()
        self._direct = self._probe(outward)
        dialled = {target for _, target in self._direct}
        self.addresses = {host: outward[host] if host in dialled else _LOOPBACK for host in pool.hosts}
        self._tunnel_ports = self._open_tunnels(entrances)

    def _outward_addresses(self) -> dict[Host, HostAddress]:
        found = {
            host: HostAddress(serving.address, serving.interface, "ssh arrives there")
            for host, session in self._sessions.items()
            if (serving := session.serving).interface
        }
        if self._spec.interface.kind == "loopback":
            return {}
        orders = dict.fromkeys(self._sessions, protocol.ChooseInterface(None, local_run=True))
        for host, answer in ask_hosts(self._pool, self._spec, orders, protocol.InterfaceChosen).items():
            if not is_loopback(address := (choice := answer.choice).addresses[0]):  # so the user has named it
                found[host] = HostAddress(address, choice.name, choice.reason)
        return {host: outward for host, outward in found.items() if not is_loopback(outward.address)}

    def _address_of(self, target: Host, outward: HostAddress, source: Host) -> str | None:
        """Return an address known to mean `target` at `source`. Elsewhere, a private address may be a stranger's."""
        topology, callee, caller = self._spec.topology, self._sessions[target], self._sessions.get(source)
        if caller and topology.peer_addresses:
            return next(iter(resolve(topology.peer_addresses[topology.hosts.index(target.info.name)])), None)
        is_beside_us = caller is None or (
            caller.serving.address in caller.dialled and not is_public(caller.serving.address)
        )
        if outward.address != callee.serving.address:  # interface.* names it, for a network that the hosts share
            return outward.address if is_beside_us and callee.serving.address in callee.dialled else None
        if outward.address in callee.dialled:
            return outward.address if is_beside_us or is_public(outward.address) else None
        if callee.dialled:  # behind a provider's NAT, only ports that the user has opened lead to it
            address = callee.dialled[0]
            is_known = not is_loopback(address) and (is_beside_us or is_public(address))
            return address if self._spec.backend.ports and is_known else None
        share_a_jump_host = caller and not caller.dialled and caller.serving.client == callee.serving.client
        return outward.address if share_a_jump_host else None

    def _probe(self, outward: Mapping[Host, HostAddress]) -> dict[tuple[Host, Host], str]:
        pool, spec = self._pool, self._spec
        hopeful = {
            (source, target): address
            for source, target in self._pairs
            if target in outward and (address := self._address_of(target, outward[target], source))
        }
        ports = list(spec.backend.port_range or [0])
        listens = {target: protocol.Listen(outward[target].address, ports, False) for _, target in hopeful}
        listening = ask_hosts(pool, spec, listens, protocol.Listening)
        dials: dict[Host, dict[int, Endpoint]] = {source: {} for source, _ in hopeful}
        for (source, target), address in hopeful.items():
            dials[source][target.ranks[0]] = address, listening[target].port
        probes = {source: protocol.Probe(targets, False, _PROBE_SECONDS) for source, targets in dials.items()}
        probed = ask_hosts(pool, spec, probes, protocol.Probed)
        for host in listens:
            host.connection.send(protocol.StopListening())
        return {(by, to): address for (by, to), address in hopeful.items() if to.ranks[0] not in probed[by].failures}

    def _open_tunnels(self, entrances: Entrances) -> dict[Host, dict[int, int]]:
        pool = self._pool
        peers: dict[Host, list[int]] = {host: [] for host in pool.hosts}
        for low, high in self._links:
            if (pool.host_of(low), pool.host_of(high)) not in self._direct:
                peers[pool.host_of(low)].append(high)
        orders = {host: protocol.OpenTunnels(peers[host]) for host in self._sessions}
        opened = ask_hosts(pool, self._spec, orders, protocol.TunnelsOpen)
        ports, here = {host: answer.ports for host, answer in opened.items()}, pool.host_of(0)
        return {here: {peer: entrances.port_for(peer) for peer in peers[here]}} | ports

    def gateways(self, rank: int) -> dict[int, Endpoint]:
        host = self._pool.host_of(rank)
        direct = {peer: (address, 0) for (by, to), address in self._direct.items() if by is host for peer in to.ranks}
        return direct | {peer: (_LOOPBACK.address, port) for peer, port in self._tunnel_ports[host].items()}

    def __str__(self) -> str:
        inside = [f"{by.info.name} to {to.info.name}" for by, to in self._pairs if (by, to) not in self._direct]
        if not inside:
            return "The hosts connect directly, with TLS."
        which = f"Traffic from {listing(inside, most=8)}" if self._direct else "All traffic"
        return f"{which} goes inside ssh, through this machine."
