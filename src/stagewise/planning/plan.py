"""What every worker needs to know about the cut model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layer:
    """A piece that is never cut. It reads and writes named values."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class StagePlan:
    index: int
    worker: int
    layers: tuple[str, ...]


@dataclass(frozen=True)
class Edge:
    """Values that one stage hands to a later one. Their gradients return along the same edge."""

    source: int
    target: int
    values: tuple[str, ...]


@dataclass(frozen=True)
class Tie:
    """A parameter of which several workers hold a copy. The first of them has the initial value."""

    name: str
    workers: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    stages: tuple[StagePlan, ...]
    edges: tuple[Edge, ...]
    ties: tuple[Tie, ...]
    schedule: str
    in_flight: int | None
    smallest_microbatch: int = 1

    @property
    def workers(self) -> int:
        return max(stage.worker for stage in self.stages) + 1

    @property
    def loss_worker(self) -> int:
        return self.stages[-1].worker

    def layers_of(self, worker: int) -> list[str]:
        return [layer for stage in self.stages if stage.worker == worker for layer in stage.layers]

    def values_leaving(self, worker: int) -> list[str]:
        return [name for edge in self.edges if self._ends(edge, worker) == (True, False) for name in edge.values]

    def values_arriving(self, worker: int) -> list[str]:
        return [name for edge in self.edges if self._ends(edge, worker) == (False, True) for name in edge.values]

    def _ends(self, edge: Edge, worker: int) -> tuple[bool, bool]:
        return self.stages[edge.source].worker == worker, self.stages[edge.target].worker == worker

    def links(self) -> list[tuple[int, int]]:
        """The pairs of workers that talk, lower rank first. Worker 0 talks to all."""
        pairs = {(0, worker) for worker in range(self.workers)}
        pairs |= {(self.stages[edge.source].worker, self.stages[edge.target].worker) for edge in self.edges}
        pairs |= {(tie.workers[0], other) for tie in self.ties for other in tie.workers}
        return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})

    def peers_of(self, worker: int) -> list[int]:
        return [sum(pair) - worker for pair in self.links() if worker in pair]
