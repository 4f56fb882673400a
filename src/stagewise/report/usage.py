"""Where the time of a step goes: medians over the traced steps."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator

from stagewise.planning.schedule import BACKWARD, FORWARD, UPDATE, WAIT, WEIGHTS
from stagewise.report.steps import TracedStep

_ACTIONS = (FORWARD, BACKWARD, WEIGHTS)
_HARDLY_LONGER = 1.3


class Usage:
    """Says where the time of a step goes, as medians over the timed steps."""

    def __init__(self, steps: list[TracedStep]) -> None:
        self.typical = sorted(steps, key=lambda step: step.seconds)[(len(steps) - 1) // 2]
        self.period = statistics.median(step.seconds for step in steps)
        self.steps = steps
        self._totals: list[defaultdict[Hashable, float]] = [defaultdict(float) for _ in steps]
        for step, totals in zip(steps, self._totals, strict=True):
            for what, seconds in _amounts(step):
                totals[what] += seconds

    def _median(self, *what: object) -> float:
        return statistics.median(totals.get(what, 0.0) for totals in self._totals)

    def spent(self, rank: int, kind: str) -> float:
        return self._median("kind", rank, kind)

    def computing(self, rank: int) -> float:
        return sum(self.spent(rank, kind) for kind in (*_ACTIONS, UPDATE))

    def on_stage(self, rank: int, stage: int) -> float:
        return self._median("stage", rank, stage)

    def on_layer(self, rank: int, layer: str) -> float:
        """Return the seconds of a layer's forward passes in a step."""
        return self._median("layer", rank, layer)

    def on_the_wire(self, sender: int, receiver: int) -> float:
        """Return for how long the receiver waited for messages that had already left."""
        return self._median("wire", sender, receiver)

    def is_latency(self, one: int, other: int) -> bool:
        """Return whether the link's usual message takes hardly longer than its quickest, and so never queues."""
        transits: defaultdict[tuple[int, int], list[float]] = defaultdict(list)
        for step in self.steps:
            for sender, receiver, _, _, left, arrived in step.transfers():
                transits[sender, receiver].append(arrived - left)
        both = [transits[ends] or [0.0] for ends in ((one, other), (other, one))]
        return sum(map(statistics.mean, both)) < _HARDLY_LONGER * sum(map(min, both))


def _amounts(step: TracedStep) -> Iterator[tuple[Hashable, float]]:
    transfers = {(transfer.sender, transfer.receiver, transfer.key): transfer for transfer in step.transfers()}
    for rank, worker in enumerate(step.workers):
        for layer, seconds in worker.layers.items():
            yield ("layer", rank, layer), seconds
        for kind, start, end, about in worker.spans:
            yield ("kind", rank, kind), end - start
            if kind in _ACTIONS:
                yield ("stage", rank, about[0]), end - start
            elif kind == WAIT and (transfer := transfers.get((about[0], rank, about[1]))):
                yield ("wire", about[0], rank), max(0.0, min(end, transfer.arrived) - max(start, transfer.left))
