"""Agrees on each host's address, and checks the links before a backend can fail on them."""

import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stagewise.cluster.hosts import AnswerType, Host, HostPool
from stagewise.config.schema import Spec
from stagewise.errors import Fault, StagewiseError, listing
from stagewise.messages import protocol
from stagewise.net import diagnosis
from stagewise.net.addresses import family_of, is_loopback, is_public, show_endpoint
from stagewise.net.interfaces import InterfaceChoice
from stagewise.planning.plan import Plan


@dataclass(frozen=True)
class HostAddress:
    """The address on which a host's workers listen, its interface, and why that was chosen."""

    address: str
    interface: str
    reason: str


class LinksFailed(StagewiseError):
    """Some hosts cannot reach each other. `failures` has every link, with its cause if it failed."""

    def __init__(self, text: str, failures: list[tuple[tuple[int, int], str | None]]) -> None:
        super().__init__(text)
        self.failures = failures


def public_address_refusal(backend: str, what: str) -> StagewiseError:
    return StagewiseError(
        f"{what} is a public address, and backend={backend} has no authentication: whoever reaches it can run code "
        "as you. Use backend=grpc or a private network; if a firewall shields the hosts, add "
        "interface.allow_public=true."
    )


def choose_addresses(pool: HostPool, spec: Spec, route_from: Callable[[Host], str | None]) -> dict[Host, HostAddress]:
    """Choose each host's address. `route_from` gives an address whose route shows a host's interface."""
    hosts_dial_directly = spec.topology.traits.shared_network
    orders = {host: protocol.ChooseInterface(route_from(host), not hosts_dial_directly) for host in pool.hosts}
    answers = ask_hosts(pool, spec, orders, protocol.InterfaceChosen)
    choices = {host: answer.choice for host, answer in answers.items()}
    # TensorPipe is told only an interface's name, and takes its first address.
    usable = {
        host: [
            address
            for address in ((choice.first_address,) if spec.backend.kind == "rpc" else choice.addresses)
            if answers[host].family in ("auto", family_of(address))
        ]
        for host, choice in choices.items()
    }
    shared = [family for family in ("ipv4", "ipv6") if all(family in map(family_of, ips) for ips in usable.values())]
    if not shared:
        raise _family_mismatch(spec, choices)
    family = next((family_of(ips[0]) for ips in usable.values() if family_of(ips[0]) in shared), shared[0])
    addresses = {}
    for host, choice in choices.items():
        address = next(address for address in usable[host] if family_of(address) == family)
        if is_public(address) and not (spec.backend.authenticated or answers[host].allow_public):
            raise public_address_refusal(spec.backend.kind, f"{address} ({choice.name} on {host.info.name})")
        if hosts_dial_directly and is_loopback(address) and (toward := route_from(host)) and not is_loopback(toward):
            raise StagewiseError(
                f"{host.info.name} would listen on {address} ({choice.reason}), where other hosts cannot reach it. "
                "Drop that setting, and use interface=auto."
            )
        addresses[host] = HostAddress(address, choice.name, choice.reason)
    return addresses


def _family_mismatch(spec: Spec, choices: dict[Host, InterfaceChoice]) -> StagewiseError:
    has = "; ".join(
        f"{host.info.name} has {listing(choice.addresses)} on {choice.name}" for host, choice in choices.items()
    )
    for family in ("ipv4", "ipv6"):
        everywhere = all(family in map(family_of, choice.addresses) for choice in choices.values())
        if everywhere and spec.backend.kind == "rpc" and spec.interface.family in ("auto", family):
            return StagewiseError(
                f"Address family mismatch: {has}. They could share {family}, but backend=rpc always takes an "
                "interface's first address. Use backend=gloo."
            )
    return StagewiseError(
        f"Address family mismatch: {has}, and interface.family={spec.interface.family}. All hosts need IPv4, or all "
        "IPv6: set interface.subnet to a network that they share."
    )


def check_links(pool: HostPool, spec: Spec, plan: Plan, addresses: dict[Host, HostAddress], is_restart: bool) -> None:
    """Raise LinksFailed unless the hosts reach each other. After a fault, a link gets timeouts.join to come back."""
    deadline = time.monotonic() + is_restart * spec.timeouts.join
    while True:
        try:
            return _check_links_once(pool, spec, plan, addresses)
        except LinksFailed:
            if time.monotonic() > deadline:
                raise
            pool.pause(1.0)


def _check_links_once(pool: HostPool, spec: Spec, plan: Plan, addresses: dict[Host, HostAddress]) -> None:
    backend = spec.backend
    # RPC connects all pairs as it starts. With it and with Gloo, either end may be the one that dials.
    pairs = list(itertools.combinations(range(plan.workers), 2)) if backend.kind == "rpc" else plan.connections()
    dials = pairs if backend.authenticated else pairs + [(high, low) for low, high in pairs]
    watch, ports = not backend.authenticated, list(backend.port_range or [0])
    listens = {host: protocol.Listen(addresses[host].address, ports, watch) for host in pool.hosts}
    listening = ask_hosts(pool, spec, listens, protocol.Listening)
    endpoints = {host.ranks[0]: (addresses[host].address, reply.port) for host, reply in listening.items()}
    probes = {
        host: protocol.Probe({target: endpoints[target] for source, target in dials if source in host.ranks}, watch)
        for host in pool.hosts
    }
    probed = ask_hosts(pool, spec, probes, protocol.Probed)
    failures = {(host.ranks[0], peer): cause for host in probed for peer, cause in probed[host].failures.items()}
    for host in pool.hosts:
        host.connection.send(protocol.StopListening())
    if failures:
        links = [(pair, failures.get(pair) or failures.get(pair[::-1])) for pair in pairs]
        raise LinksFailed(_explain(pool, spec, addresses, endpoints, failures), links)


def _explain(
    pool: HostPool,
    spec: Spec,
    addresses: dict[Host, HostAddress],
    endpoints: dict[int, tuple[str, int]],
    failures: dict[tuple[int, int], str],
) -> str:
    lines = [
        f"{pool.name(source)} cannot reach {pool.name(target)} at {show_endpoint(*endpoints[target])}: {cause}."
        for (source, target), cause in list(failures.items())[:6]
    ]
    backend = spec.backend
    involved = dict.fromkeys(pool.host_of(rank) for pair in failures for rank in pair)
    set_by_user = [
        f"{addresses[host].reason} on {host.info.name}" for host in involved if "=" in addresses[host].reason
    ]
    if set_by_user:
        lines.append(f"The interface comes from {listing(set_by_user, most=4)}. Drop what is wrong of that.")
    if backend.ports:
        lines.append(f"Check that backend.ports={backend.ports} is open between the hosts.")
    elif not set_by_user or diagnosis.FILTERED in failures.values():
        other = "" if backend.authenticated else "backend=grpc "
        lines.append(
            f"All hosts reached the master's port, so a firewall probably closes the others, and {backend.kind} "
            f"picks its ports at random. Name a range that is open: {other}backend.ports=53550-53559."
        )
    return "\n".join(lines)


def ask_hosts(
    pool: HostPool, spec: Spec, orders: Mapping[Host, protocol.ToAgent], kind: type[AnswerType]
) -> dict[Host, AnswerType]:
    """Send each agent its order, and return their answers. Raise Fault if one is late."""
    for host, order in orders.items():
        host.connection.send(order)
    answers = pool.collect(kind, [host.ranks[0] for host in orders], spec.timeouts.join + 5)
    if silent := [host.info.name for host in orders if host.ranks[0] not in answers]:
        raise Fault(f"{listing(silent)} did not answer in time (timeouts.join).")
    return {host: answers[host.ranks[0]] for host in orders}
