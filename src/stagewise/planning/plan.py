"""What every worker needs to know about the cut model."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from stagewise.config.schema import Placement
from stagewise.planning.schedule import FORWARD, Schedule, in_groups, schedule

RANDOM_STATE = "#random"  # ends the name of a value that is the random generator's state
# What one instance of the optimizer is given: a worker's parameters, a single parameter, or all of the model's.
OptimizerScope = Literal["worker", "parameter", "model"]
LayoutNode = list[Any]  # says where a value keeps its samples; see data/layout.py


@dataclass(frozen=True)
class Layer:
    """A piece that is never cut. It reads and writes named values."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    begins_forward: bool = False  # it is the first piece of an existing module's forward

    @property
    def seed_name(self) -> str:
        """The name that seeds its random numbers. That of a forward's first piece may change with the cuts."""
        return "(start)" if self.begins_forward else self.name


def source_of(value: str) -> str:
    """Return the name of the layer that makes this value. Messages show that, since users never named the value."""
    return value.partition("#")[0]


def sources_of(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(source_of, values)))


@dataclass(frozen=True)
class StagePlan:
    index: int
    worker: int
    layers: tuple[str, ...]

    @property
    def layer_range(self) -> str:
        return self.layers[0] if len(self.layers) == 1 else f"{self.layers[0]} .. {self.layers[-1]}"


@dataclass(frozen=True)
class Edge:
    """Values that one stage hands to a later one. Their gradients return along the same edge."""

    source: int
    target: int
    values: tuple[str, ...]
    keeps_views: bool = False  # its tensors share memory that a later layer changes in place


@dataclass(frozen=True)
class Tie:
    """A parameter of which several workers hold a copy. The first of them has the initial value."""

    name: str
    workers: tuple[int, ...]
    stages: tuple[int, ...] = ()  # those that hold it, if a forward pass changes it


@dataclass(frozen=True)
class Combining:
    """How the micro-batches of one mode, training or evaluation, make up their batch. None stands for unknown."""

    layout: LayoutNode | None = None  # of the model's output
    reduction: str | None = None  # mean or sum, where probing has shown that of the loss
    counter: str | None = None  # what that mean divides by; see data/counters.py
    counters: tuple[str, ...] = ()  # all that the layout and the loss need
    assumed_even: tuple[str, ...] = ()  # counters that must grow with the number of samples, for this to be exact


@dataclass(frozen=True)
class Behaviour:
    """What probing has found out about the model, the loss and the optimizer."""

    training: Combining = Combining()
    evaluation: Combining = Combining()
    aliases: tuple[tuple[str, ...], ...] = ()  # groups of values that share memory which a layer changes
    changed: dict[str, str] = field(default_factory=dict)  # parameters that a forward pass changes, and in which layer
    unchecked: str | None = None  # a caveat, if probing failed and the batch is cut all the same
    draws_random: bool = True  # false only where probing has shown that no layer does
    needs_one_microbatch: bool = False  # any more may change what the model learns
    changes_buffers: bool = False  # that are saved, whether or not micro-batches matter to them
    optimizer_scope: OptimizerScope = "worker"
    parameter_order: tuple[str, ...] = ()  # of the trained parameters, for an optimizer that is given them all


@dataclass(frozen=True)
class Streaming:
    """The frozen weights that a worker reads from its disk whenever they are needed, by their canonical names."""

    weights: tuple[str, ...] = ()
    window_bytes: int = 0  # that they may take on its device at a time
    host_bytes: int = 0  # that an accelerator's worker may keep of them in the host's memory
    lent_bytes: int = 0  # of the window, which a training run's KV cache has while it generates
    ceiling: int = 0  # of the process's memory, past which the window reads less far ahead; 0 if there is none


@dataclass(frozen=True)
class Plan(Placement):
    """Where the model is cut, what crosses each cut, and in which order micro-batches run.

    Stages and ties name the workers of replica 0. The other replicas follow, each with as many workers.
    """

    stages: tuple[StagePlan, ...]
    edges: tuple[Edge, ...]
    ties: tuple[Tie, ...]
    schedule: str
    in_flight: int | None
    smallest_microbatch: int = 1
    replicas: int = 1
    behaviour: Behaviour = field(default_factory=Behaviour)
    # planning/offload.py sets these, where memory is short.
    streaming: tuple[Streaming, ...] = ()  # by worker
    group: int = 0  # this many micro-batches pass a stage before its worker begins the next stage
    recomputes: bool = False  # as under schedule.recompute
    spills: bool = False  # recomputing reads the outputs of frozen linear layers back from the disk

    def passes(self, microbatches: int, trains: bool = True, held: int = 0) -> Schedule:
        """Return each worker's passes for one batch. `schedule` explains `held`."""
        settings = self.schedule if trains else FORWARD, self.stage_workers, microbatches, self.in_flight, held
        return in_groups(*settings, self.group) if self.group else schedule(*settings)

    def streaming_of(self, worker: int) -> Streaming:
        return self.streaming[worker % self.replica_size] if self.streaming else Streaming()

    @property
    def streams(self) -> bool:
        return any(streaming.weights for streaming in self.streaming)

    @property
    def is_dealt_out(self) -> bool:
        """Whether the workers hold the layers in turn, so that one group of micro-batches keeps them all busy."""
        return bool(self.group) and self.in_flight == 1

    @property
    def stage_workers(self) -> tuple[int, ...]:
        return tuple(stage.worker for stage in self.stages)

    @property
    def loss_worker(self) -> int:
        return self.stages[-1].worker

    @property
    def has_central_optimizer(self) -> bool:
        """Whether worker 0 runs the optimizer for all workers."""
        return self.behaviour.optimizer_scope == "model" and self.replica_size > 1

    def team(self, worker: int) -> range:
        first = worker - worker % self.replica_size
        return range(first, first + self.replica_size)

    def counterparts(self, worker: int) -> range:
        """Return the workers that hold the same stages as this one, one in each replica."""
        return range(worker % self.replica_size, self.workers, self.replica_size)

    def microbatches_by_replica(self, microbatches: int) -> list[range]:
        """Return each replica's micro-batches. They keep their numbers, and so their dropout masks."""
        size, larger = divmod(microbatches, self.replicas)
        starts = [replica * size + min(replica, larger) for replica in range(self.replicas + 1)]
        return list(itertools.starmap(range, itertools.pairwise(starts)))

    def stages_of(self, worker: int) -> list[StagePlan]:
        position = worker % self.replica_size
        return [stage for stage in self.stages if stage.worker == position]

    def layers_of(self, worker: int) -> list[str]:
        return [layer for stage in self.stages_of(worker) for layer in stage.layers]

    def values_leaving(self, worker: int) -> list[str]:
        return [name for edge in self.edges if self._ends(edge, worker) == (True, False) for name in edge.values]

    def values_arriving(self, worker: int) -> list[str]:
        return [name for edge in self.edges if self._ends(edge, worker) == (False, True) for name in edge.values]

    def layers_sending_between(self, one: int, other: int) -> list[str]:
        team = self.team(one)
        ends = [{team[self.stages[stage].worker] for stage in (edge.source, edge.target)} for edge in self.edges]
        edges = [edge for edge, pair in zip(self.edges, ends, strict=True) if pair == {one, other}]
        return sources_of(name for edge in edges for name in edge.values)

    def _ends(self, edge: Edge, worker: int) -> tuple[bool, bool]:
        return self.stages[edge.source].worker == worker, self.stages[edge.target].worker == worker

    def links(self) -> list[tuple[int, int]]:
        """Return the pairs of workers that send each other messages, lower rank first. Worker 0 talks to all."""
        size = self.replica_size
        within = {(0, worker) for worker in range(size)}
        within |= {(self.stages[edge.source].worker, self.stages[edge.target].worker) for edge in self.edges}
        within |= {(tie.workers[0], other) for tie in self.ties for other in tie.workers}
        within |= {pair for tie in self.ties if tie.stages for pair in itertools.combinations(tie.workers, 2)}
        pairs = {(first + one, first + other) for first in self.counterparts(0) for one, other in within}
        pairs |= {(0, worker) for worker in range(self.workers)}
        pairs |= {(self.loss_worker, other) for other in self.counterparts(self.loss_worker)}
        return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})

    def connections(self) -> list[tuple[int, int]]:
        """Return the pairs in `links`, and those that collectives connect."""
        groups = map(self.counterparts, range(self.replica_size))
        return sorted({*self.links(), *(pair for group in groups for pair in itertools.combinations(group, 2))})
