"""A link as the pipeline uses it: with messages to oneself, sums across workers, and work for idle moments."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from stagewise.messages.control import Control
from stagewise.pipeline.timeline import Timeline
from stagewise.planning.schedule import WAIT
from stagewise.transport.link import Link

T = TypeVar("T")


class Exchange:
    """Sends and receives values by key. A worker may send to itself, and does its chores while it waits."""

    def __init__(self, link: Link, control: Control, timeline: Timeline) -> None:
        self.link, self.timeline, self.rank = link, timeline, link.settings.rank
        self.seconds_waited = 0.0
        self.chores: list[Callable[[], bool]] = []  # each does a little, or returns False if it has nothing to do
        self._control = control
        self._sent_to_self: dict[str, Any] = {}

    def send(self, peer: int, key: str, value: Any, lossy: bool = False) -> None:
        if peer == self.rank:
            self._sent_to_self[key] = value
        else:
            self.timeline.sending(peer, key)
            self.link.send(peer, key, value, lossy)

    def receive(self, peer: int, key: str) -> Any:
        if peer == self.rank:
            return self._sent_to_self.pop(key)
        link = self.link
        while not (ready := link.ready(peer, key)) and any(chore() for chore in self.chores):
            pass
        value = link.receive(peer, key) if ready else self.wait(lambda: link.receive(peer, key), WAIT, peer, key)
        self.timeline.arrived(peer, key, link.arrived_at)
        return value

    def wait(self, block: Callable[[], T], kind: str, peer: int, key: str = "") -> T:
        began, self._control.waiting_for = time.perf_counter(), peer
        with self.timeline.aside(kind, peer, key):
            value = block()
        self._control.waiting_for = None
        self.seconds_waited += time.perf_counter() - began
        return value

    def total(self, key: str, workers: Sequence[int], value: Any, place: Callable[[Any], Any] = lambda x: x) -> Any:
        """Return the sum of the workers' values, bit for bit the same on each. None counts as absent.

        `place` brings what arrives to this worker's device.
        """

        def value_of(other: int) -> Any:
            received = self.receive(other, key)
            return None if received is None else place(received)

        root, *others = workers
        if len(workers) == 2:
            other = sum(workers) - self.rank
            self.send(other, key, value)
            return _add([value, value_of(other)])
        if self.rank != root:
            self.send(root, key, value)
            return value_of(root)
        result = _add([value, *map(value_of, others)])
        for other in others:
            self.send(other, key, result)
        return result


def _add(values: list[Any]) -> Any:
    present = [value for value in values if value is not None]
    return sum(present[1:], present[0]) if present else None
