"""The traced steps of a run, with all workers' times on worker 0's clock."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

_KEPT_STEPS = 8
_LONGEST_DELIVERY = 1.0  # seconds; the clocks of two machines count from their boots, and differ by far more


class Transfer(NamedTuple):
    """One message between two workers, with when it was ordered, when it left and when it arrived."""

    sender: int
    receiver: int
    key: str
    ordered: float
    left: float
    arrived: float


class Span(NamedTuple):
    kind: str
    start: float
    end: float
    about: list[Any]  # an action's stage and micro-batch; a wait's peer and key


@dataclass(frozen=True)
class WorkerStep:
    spans: list[Span]
    layers: dict[str, float]  # seconds of forward passes
    sent: list[tuple[int, str, float, float]]  # peer, key, time, and when the device had made the value
    arrived: list[tuple[int, str, float]]  # peer, key and time

    def shifted(self, by: float) -> "WorkerStep":
        spans = [Span(kind, start + by, end + by, about) for kind, start, end, about in self.spans]
        sent = [(peer, key, at + by, made + by) for peer, key, at, made in self.sent]
        return WorkerStep(spans, self.layers, sent, [(peer, key, at + by) for peer, key, at in self.arrived])


@dataclass(frozen=True)
class TracedStep:
    number: int
    workers: list[WorkerStep]

    @property
    def start(self) -> float:
        return self.workers[0].spans[0].start

    @property
    def seconds(self) -> float:
        """The step's length on worker 0. Others may finish later, but then they also start the next step later."""
        return self.workers[0].spans[-1].end - self.start

    def transfers(self) -> Iterator[Transfer]:
        arrivals = {(peer, rank, key): at for rank, w in enumerate(self.workers) for peer, key, at in w.arrived}
        for rank, worker in enumerate(self.workers):
            for peer, key, at, made in worker.sent:
                if (arrived := arrivals.get((rank, peer, key))) is not None:
                    yield Transfer(rank, peer, key, at, min(made, arrived), arrived)


class TracedSteps:
    """Gathers the workers' timed steps, and keeps the last few that all have reported."""

    def __init__(self) -> None:
        self._complete: deque[TracedStep] = deque(maxlen=_KEPT_STEPS)
        self.expect(0)

    def expect(self, workers: int) -> None:
        self._workers, self._count = workers, 0
        self._partial: defaultdict[int, dict[int, WorkerStep]] = defaultdict(dict)

    def add(self, rank: int, step: int, timeline: dict[str, Any]) -> None:
        self._partial[step][rank] = WorkerStep(**timeline).shifted(0.0)
        if len(self._partial[step]) < self._workers:
            return
        if self._count < 2:  # the first step is slow, and stands only until there is another
            self._complete.clear()
        self._complete.append(TracedStep(step, [worker for _, worker in sorted(self._partial.pop(step).items())]))
        self._count += 1

    def aligned(self) -> list[TracedStep]:
        """Return the steps on worker 0's clock. Only consecutive steps share their offsets, since clocks drift."""
        windows: list[list[TracedStep]] = []
        for step in self._complete:
            if not windows or windows[-1][-1].number != step.number - 1:
                windows.append([])
            windows[-1].append(step)
        return [
            TracedStep(step.number, [worker.shifted(-offsets[rank]) for rank, worker in enumerate(step.workers)])
            for window, offsets in zip(windows, map(clock_offsets, windows), strict=True)
            for step in window
        ]


def clock_offsets(steps: list[TracedStep]) -> list[float]:
    """Return how far each worker's clock is ahead of worker 0's.

    No message arrives before it has left, so the quickest in each direction bounds a clock from one side. If the bounds
    admit a clock that is known already, it is the same machine's. Otherwise the middle is off by at most half a round
    trip.
    """
    quickest: defaultdict[tuple[int, int], float] = defaultdict(lambda: math.inf)
    for step in steps:
        for sender, receiver, _, ordered, _, arrived in step.transfers():
            quickest[sender, receiver] = min(quickest[sender, receiver], arrived - ordered)
    offsets = [0.0]
    for rank in range(1, len(steps[0].workers)):
        earliest = max(known - quickest[rank, other] for other, known in enumerate(offsets))
        latest = min(known + quickest[other, rank] for other, known in enumerate(offsets))
        if not math.isfinite(earliest):  # it has only heard from the workers before it
            earliest = latest - _LONGEST_DELIVERY
            fallback = latest
        else:
            fallback = (earliest + latest) / 2
        offsets.append(next((known for known in offsets if earliest <= known <= latest), fallback))
    return offsets
