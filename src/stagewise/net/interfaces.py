"""Chooses this host's network interface."""

import ipaddress
import os
import socket
from dataclasses import dataclass

from stagewise.config.schema import InterfaceSpec
from stagewise.errors import StagewiseError
from stagewise.net.addresses import is_loopback, local_interfaces, source_toward

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@dataclass(frozen=True)
class InterfaceChoice:
    name: str
    addresses: tuple[str, ...]  # the best first
    first_address: str  # the one that a library takes when it is given only the name
    reason: str


def choose_interface(spec: InterfaceSpec, toward: str | None, local_run: bool = False) -> InterfaceChoice:
    """Choose by an explicit setting, then by the environment, then by the route to `toward` (None: no other host)."""
    present = {name: addresses for name, addresses in local_interfaces().items() if addresses}
    source = source_toward(toward) if toward else None
    host = socket.gethostname()
    name, reason = (
        _explicit(spec, present, host) or (None if local_run else _from_environment(present, host)) or ("", "")
    )
    if not name and spec.kind != "loopback" and toward and not is_loopback(toward):
        name = next((name for name, addresses in present.items() if source in addresses), "")
        reason = f"the route to {toward}"
        if not name:
            raise StagewiseError(f"{host} has no route to {toward}. {_existing(present)} Set interface.name.")
    if not name:
        name = next(name for name, addresses in present.items() if is_loopback(addresses[0]))
        reason = "interface=loopback" if spec.kind == "loopback" else "all workers are on one host"
    inside = _in_subnet(present[name], spec.subnet) if reason.startswith("interface.subnet") else present[name]
    return InterfaceChoice(name, tuple(sorted(inside, key=lambda address: address != source)), present[name][0], reason)


def _explicit(spec: InterfaceSpec, present: dict[str, list[str]], host: str) -> tuple[str, str] | None:
    for key in (host, host.partition(".")[0]):
        if key in spec.per_host:
            return _first_present(spec.per_host[key], f"interface.per_host.{key}", present, host)
    if spec.name:
        names = spec.name if isinstance(spec.name, str) else ",".join(spec.name)
        return _first_present(names, "interface.name", present, host)
    if spec.subnet:
        for name, addresses in present.items():
            if _in_subnet(addresses, spec.subnet):
                return name, f"interface.subnet={spec.subnet}"
        raise StagewiseError(f"interface.subnet={spec.subnet}: {host} has no address in it. {_existing(present)}")
    return ("", "") if spec.kind == "loopback" else None


def _from_environment(present: dict[str, list[str]], host: str) -> tuple[str, str] | None:
    for variable in INTERFACE_VARIABLES:
        value = os.environ.get(variable, "")
        # NCCL's variable may hold prefixes and exclusions, which name no one interface.
        if value and (variable != "NCCL_SOCKET_IFNAME" or value in present):
            return _first_present(value, f"the environment's {variable}", present, host)
    return None


def _first_present(names: str, origin: str, present: dict[str, list[str]], host: str) -> tuple[str, str]:
    for name in names.split(","):
        if name.strip() in present:
            return name.strip(), f"{origin}={names}"
    raise StagewiseError(
        f"{origin}={names}: {host} has no such interface with an address. {_existing(present)} "
        "Drop the setting to let stagewise choose, or use interface.subnet or interface.per_host."
    )


def _in_subnet(addresses: list[str], subnet: str | None) -> list[str]:
    network = ipaddress.ip_network(str(subnet), strict=False)
    return [address for address in addresses if ipaddress.ip_address(address) in network]


def _existing(present: dict[str, list[str]]) -> str:
    return "It has " + ", ".join(f"{name} ({addresses[0]})" for name, addresses in present.items()) + "."
