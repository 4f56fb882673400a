"""A link as the runtime uses it: with messages to oneself, sums across workers, and work for idle moments."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from stagewise.runtime.control import Control
from stagewise.transport.link import Link


class Exchange:
    def __init__(self, link: Link, control: Control) -> None:
        self.rank, self.workers = link.site.rank, link.site.workers
        self.seconds_waited = 0.0
        self.chores: list[Callable[[], bool]] = []  # each does a little, or returns False if it has nothing to do
        self._link, self._control = link, control
        self._own: dict[str, Any] = {}

    def send(self, peer: int, key: str, value: Any, lossy: bool = False) -> None:
        if peer == self.rank:
            self._own[key] = value
        else:
            self._link.send(peer, key, value, lossy)

    def receive(self, peer: int, key: str) -> Any:
        if peer == self.rank:
            return self._own.pop(key)
        while not self._link.ready(peer, key) and any(chore() for chore in self.chores):
            pass
        began, self._control.waiting_for = time.perf_counter(), peer
        value = self._link.receive(peer, key)
        self._control.waiting_for = None
        self.seconds_waited += time.perf_counter() - began
        return value

    def total(self, key: str, workers: Sequence[int], value: Any) -> Any:
        """The sum of the workers' values, bit for bit the same on each. None counts as absent."""
        root, *others = workers
        if len(workers) == 2:
            other = sum(workers) - self.rank
            self.send(other, key, value)
            return _add([value, self.receive(other, key)])
        if self.rank != root:
            self.send(root, key, value)
            return self.receive(root, key)
        result = _add([value, *(self.receive(other, key) for other in others)])
        for other in others:
            self.send(other, key, result)
        return result


def _add(values: list[Any]) -> Any:
    present = [value for value in values if value is not None]
    return sum(present[1:], present[0]) if present else None
