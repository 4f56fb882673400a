"""What each host is doing, for the live page."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from stagewise.messages import events


class HostRow(NamedTuple):
    name: str
    ranks: list[int]
    state: str
    is_well: bool


class HostStates:
    """Follows the events that tell of hosts. One that has gone for good keeps its row, with no workers."""

    def __init__(self) -> None:
        self._workers: Sequence[dict[str, Any]] = ()
        self._phase = "starting"
        self._lost: dict[str, str] = {}  # the reason, by host
        self._silent: dict[str, Sequence[str]] = {}  # the hosts in doubt, by link

    def record(self, event: object) -> None:
        match event:
            case events.WorkersPlaced(workers=workers):
                present = {worker["host"] for worker in workers}
                self._lost = {host: why for host, why in self._lost.items() if host not in present}
                self._workers, self._phase, self._silent = workers, "starting", {}
            case events.TrainingBegan():
                self._phase = "training"
            case events.Restarting():
                self._phase = "restarting"
            case events.WorkersDone():
                self._phase = "finishing"
            case events.HostDropped(host, reason):
                self._lost[host] = reason
            case events.LinkFellSilent(link, hosts):
                self._silent[link] = hosts
            case events.LinkReturned(link):
                self._silent.pop(link, None)

    def rows(self) -> list[HostRow]:
        """Return a row for each host. Another thread may call this."""
        workers, lost, silent = self._workers, dict(self._lost), dict(self._silent)
        rows = []
        for host in dict.fromkeys([*(worker["host"] for worker in workers), *lost]):
            troubles = [f"lost: {lost[host]}"] if host in lost else []
            troubles += [f"the link {link} is silent" for link, hosts in silent.items() if host in hosts]
            ranks = [worker["rank"] for worker in workers if worker["host"] == host]
            rows.append(HostRow(host, ranks, troubles[0] if troubles else self._phase, not troubles))
        return rows
