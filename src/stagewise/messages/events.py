"""What `cluster` tells of a run. `report` listens, and turns it into the terminal view and files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, dataclass_transform

from stagewise.config.schema import Spec
from stagewise.messages.protocol import LinkMeasurement, Note, Output, Report, Warn
from stagewise.planning.costs import MachineCosts
from stagewise.planning.plan import Plan
from stagewise.planning.planner import Planner
from stagewise.storage.result import RunResult


@dataclass_transform(frozen_default=True)
class Event:
    """The base of the events that the launcher makes itself. The workers' `Report`s and `Output` are events too."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Error(Event):
    """A failure that is not this process's own result, as that of a queued job."""

    text: str


class Detail(Event):
    """A line for the run's log alone."""

    text: str


class RunStarted(Event):
    """This process coordinates the run, and so keeps its files from here on.

    If `tentative`, the directory is still an earlier run's, and nothing may be written before `RunAccepted`.
    """

    run_dir: Path
    spec: Spec
    command: Sequence[str]
    tentative: bool = False


class RunAccepted(Event):
    """A tentative run has passed all checks, and the directory is its own."""


class CutMeasured(Event):
    planner: Planner
    plan: Plan
    machines: MachineCosts


class PlanRequested(Event):
    """The result of `action=plan`. `basis` says where the costs come from."""

    planner: Planner
    plan: Plan
    machines: MachineCosts
    basis: str
    total_steps: int | None = None


class WorkersPlaced(Event):
    """Each worker has a host. `workers` are the entries of workers.json, as far as they are known."""

    planner: Planner
    plan: Plan
    workers: list[dict[str, Any]]


class NetworkChecked(Event):
    """The result of `action=doctor`: the links' speeds, or for each link why it failed, if it did."""

    workers: list[dict[str, Any]]
    links: Sequence[LinkMeasurement] = ()
    failures: Sequence[tuple[tuple[int, int], str | None]] = ()


class AttemptBegan(Event):
    """Fresh workers go on after this step, so what was recorded of later ones will come again."""

    step: int
    evaluated: bool


class WorkersConnected(Event):
    """The workers' links are open. `workers` are the entries of workers.json."""

    workers: list[dict[str, Any]]


class TrainingBegan(Event):
    total_steps: int | None


class CheckpointComing(Event):
    """A checkpoint is about to count, so the metrics up to it must be on the disk."""


class Restarting(Event):
    """All workers start again. `text` is the warning, which begins with `cause`."""

    cause: str
    text: str


class HostDropped(Event):
    """A host's connection has ended. It may come back before the next `WorkersPlaced`."""

    host: str
    reason: str


class LinkFellSilent(Event):
    """Nothing has come over a link for a while. `hosts` are those at its ends that may be the cause."""

    link: str
    hosts: Sequence[str]


class LinkReturned(Event):
    """A link that was silent for this long is heard again, so nothing restarts. `link` reads "between n1 and n2"."""

    link: str
    seconds: float


class ModelRecut(Event):
    """Hosts are gone for good, and the next workers have another plan. `text` is the warning."""

    text: str


class WorkersDone(Event):
    """The workers have finished. `figures` has each one's entry in summary.json."""

    figures: dict[int, dict[str, Any]]


class RunEnded(Event):
    """The run is over. The listener adds what it has recorded to the result, and writes the summary."""

    result: RunResult
    resume_command: str | None
    outputs: str | None = None  # how many an unfinished run has written, as "3 of 8 answers"


class RunAbandoned(Event):
    """A run whose coordinator never started, or was killed, has this result."""

    result: RunResult


class Events:
    def __init__(self, listener: Callable[[Event | Report | Output], None]) -> None:
        self.emit = listener

    def note(self, text: str) -> None:
        self.emit(Note(text))

    def warn(self, text: str) -> None:
        self.emit(Warn(text, once=False))
