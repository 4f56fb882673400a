"""How hosts that were started separately find each other, and what they must agree on."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stagewise.cluster.rendezvous.keys import KeyFile
from stagewise.config.keys import flat_keys
from stagewise.config.schema import Spec
from stagewise.config.typed import show
from stagewise.errors import StagewiseError, counted

_CANDIDATE_PORTS = 8
_PER_HOST_KEYS = (
    "topology.rank",
    "topology.master",
    "topology.key_file",
    "interface.",
    "trainer.threads",
    "trainer.resume",
    "repeat",
    "reusable",
)


@dataclass(frozen=True)
class Rendezvous:
    """What a host needs to find rank 0 of its own run."""

    rank: int
    masters: Sequence[str]  # the hosts on which rank 0 may be
    ports: Sequence[int]  # rank 0 takes the first that is free
    token: str  # sets this run apart from others that use the same hosts and ports
    keys: KeyFile  # for backend=grpc
    relaunched: bool = False  # a launcher started all hosts at once, and will not start a dead one again
    threads: int | None = None
    quiet: bool = False  # all hosts write to one terminal


def derived_ports(spec: Spec, token: str) -> Sequence[int]:
    """Return ports that are the same on every host and, unless backend.ports is set, below Linux's ephemeral range."""
    first = 20000 + int.from_bytes(hashlib.sha256(token.encode()).digest()[:4], "big") % 9000
    return spec.backend.port_range or range(first, first + _CANDIDATE_PORTS)


def check_process_count(spec: Spec, started: int, what: str, fix: Callable[[int], str]) -> None:
    if started != (workers := spec.partition.workers):
        stages, spare = divmod(started, spec.partition.replicas)
        raise StagewiseError(
            f"{what} started {counted(started, 'task')}, but the partition has {counted(workers, 'worker')}. "
            f"Use {fix(workers)}{'' if spare else f', or partition.stages={stages}'}."
        )


def shared_config(spec: Spec) -> dict[str, str]:
    shared = {key: show(value) for key, value in flat_keys(spec.plain()) if not key.startswith(_PER_HOST_KEYS)}
    return {**shared, "the order of model.layers": ",".join(spec.model.layers)}


def config_difference(who: str, joining: dict[str, str], expected: dict[str, str]) -> str | None:
    lines = [
        f"  {key}: {joining.get(key, 'not set')} there, {expected.get(key, 'not set')} on worker 0"
        for key in {**expected, **joining}
        if joining.get(key) != expected.get(key)
    ]
    if not lines:
        return None
    more = [f"  and {len(lines) - 12} more"] if len(lines) > 12 else []
    return "\n".join([f"The config of {who} differs:", *lines[:12], *more, "Type the same command on every host."])
