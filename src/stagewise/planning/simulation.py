"""Predicts the time of a step, by playing a schedule through with given costs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagewise.planning.schedule import BACKWARD, FORWARD, WEIGHTS, Pass, Schedule

_STEPS = 4  # the first ones fill the pipeline


class Deadlock(Exception):
    """A schedule cannot finish, since its workers wait for each other."""


@dataclass(frozen=True)
class Times:
    """What a layer or a stage costs, in seconds: the first three for a micro-batch, the last for a step."""

    forward: float = 0.0
    backward: float = 0.0
    weights: float = 0.0  # the part of the backward pass that can be put off
    update: float = 0.0

    @property
    def per_microbatch(self) -> float:
        return self.forward + self.backward + self.weights

    def __add__(self, other: "Times") -> "Times":
        return Times(*(left + right for left, right in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class LinkSpeed:
    """What it costs to send over a link, in seconds."""

    latency: float = 0.0  # one way
    bytes_per_second: float = float("inf")
    # What a message takes from each end's computing:
    seconds_a_message: float = 0.0
    seconds_a_byte: float = 0.0


class Traffic(NamedTuple):
    source: int
    target: int
    forward_bytes: float
    backward_bytes: float


class SimulatedSpan(NamedTuple):
    entry: Pass
    start: float
    end: float


@dataclass(frozen=True)
class Forecast:
    step_seconds: float
    idle_share: float
    timeline: list[list[SimulatedSpan]]  # each worker's, in a typical step


def simulate(
    passes: Schedule,
    workers: Sequence[int],
    times: Sequence[Times],
    traffic: Sequence[Traffic],
    link: Callable[[int, int], LinkSpeed] = lambda *_: LinkSpeed(),
    in_lockstep: bool = False,
    reducing: Sequence[float] = (),
) -> Forecast:
    """Predict a step. With `in_lockstep`, all workers meet before they update, as for clipping and tied weights.

    `reducing` holds the seconds that each worker waits for the other replicas' gradients.
    """
    player = _Player(workers, times, traffic, link, defers=any(entry.kind == WEIGHTS for entry in passes[0]))
    ends = []
    for _ in range(_STEPS):
        timeline = player.play(passes)
        for worker, seconds in enumerate(reducing):
            player.clocks[worker] += seconds
        if in_lockstep:
            player.clocks = [max(player.clocks)] * len(passes)
        for stage, worker in enumerate(workers):
            player.clocks[worker] += times[stage].update
        ends.append(player.clocks[0])
    busy = sum(span.end - span.start for spans in timeline for span in spans) + sum(cost.update for cost in times)
    step = (ends[-1] - ends[-3]) / 2
    return Forecast(step, max(0.0, 1 - busy / len(passes) / step) if step else 0.0, timeline)


class _Player:
    def __init__(
        self,
        workers: Sequence[int],
        times: Sequence[Times],
        traffic: Sequence[Traffic],
        link: Callable[[int, int], LinkSpeed],
        defers: bool,
    ) -> None:
        self.clocks = [0.0] * (max(workers) + 1)
        self._workers, self._times, self._link, self._defers = workers, times, link, defers
        self._wire_free: defaultdict[tuple[int, int], float] = defaultdict(float)
        self._sends: defaultdict[tuple[str, int], list[tuple[int, float]]] = defaultdict(list)
        self._receives: defaultdict[tuple[str, int], list[tuple[int, float]]] = defaultdict(list)
        for source, target, forward, backward in traffic:
            for kind, sender, receiver, size in (
                (FORWARD, source, target, forward),
                (BACKWARD, target, source, backward),
            ):
                self._sends[kind, sender].append((receiver, size))
                self._receives[kind, receiver].append((sender, size))

    def play(self, passes: Schedule) -> list[list[SimulatedSpan]]:
        timeline: list[list[SimulatedSpan]] = [[] for _ in passes]
        arrivals: dict[tuple[int, Pass], float] = {}
        weights_done = [0] * len(self._workers)
        awake = set(range(len(passes)))
        while awake:
            spans, queued = timeline[worker := awake.pop()], passes[worker]
            while len(spans) < len(queued):
                entry = queued[len(spans)]
                needed = [(sender, entry) for sender, _ in self._receives[entry.kind, entry.stage]]
                if not all(key in arrivals for key in needed):
                    break
                start = max([self.clocks[worker], *map(arrivals.pop, needed)])
                self.clocks[worker] = end = start + self._duration(entry, weights_done)
                spans.append(SimulatedSpan(entry, start, end))
                for receiver, size in self._sends[entry.kind, entry.stage]:
                    arrivals[entry.stage, entry._replace(stage=receiver)] = self._arrival(worker, receiver, size)
                    awake.add(self._workers[receiver])
        if stuck := [row[len(spans)] for row, spans in zip(passes, timeline, strict=True) if len(spans) < len(row)]:
            raise Deadlock(stuck)
        return timeline

    def _duration(self, entry: Pass, weights_done: list[int]) -> float:
        kind, stage, microbatch = entry
        times = self._times[stage]
        if kind == WEIGHTS:
            count, weights_done[stage] = microbatch + 1 - weights_done[stage], microbatch + 1
            return count * times.weights
        seconds = times.forward if kind == FORWARD else times.backward + times.weights * (not self._defers)
        for other, size in self._sends[kind, stage] + self._receives[kind, stage]:
            if self._workers[other] != self._workers[stage]:
                speed = self._link(self._workers[stage], self._workers[other])
                seconds += speed.seconds_a_message + size * speed.seconds_a_byte
        return seconds

    def _arrival(self, worker: int, receiver: int, size: float) -> float:
        wire = worker, self._workers[receiver]
        if wire[0] == wire[1]:
            return self.clocks[worker]
        speed = self._link(*wire)
        self._wire_free[wire] = max(self._wire_free[wire], self.clocks[worker]) + size / speed.bytes_per_second
        return self._wire_free[wire] + speed.latency
