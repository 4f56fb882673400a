"""Worker 0 issues a numbered command for each piece of work, and all workers carry them out in the same order."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from stagewise.data.counters import SAMPLES, count
from stagewise.data.microbatches import Microbatches, split
from stagewise.errors import StagewiseError
from stagewise.pipeline.exchange import Exchange
from stagewise.planning.plan import Combining, Plan


class CommandKind(StrEnum):
    """What a command asks for. The values of the first three go into the layers' seeds, and must never change."""

    TRAIN = "train"  # one optimizer step
    EVALUATE = "evaluate"  # the forward pass and the loss of one batch
    PREDICT = "predict"  # the forward pass alone
    FORWARD = "forward"  # a forward pass that the objective has asked for
    GENERATE = "generate"  # a prefill or a decode step
    FREE_CACHE = "free_cache"  # drop what generating has kept
    MEASURE = "measure"  # compute the metrics of the batches that were just evaluated
    SAMPLE = "sample"  # send worker 0 what action=verify compares
    OBSERVE = "observe"  # show the learning-rate scheduler an evaluation's score
    SAVE = "save"
    FINISH = "finish"


@dataclass(frozen=True)
class Command:
    """One piece of work for all workers. It travels over the backend, like the activations."""

    kind: CommandKind
    step: int = 0  # outside training, the number of the batch
    traced: bool = False  # the step is timed for the report
    last: bool = False  # no training follows this save
    score: float = 0.0
    purpose: str = ""  # what a FORWARD is for, in the objective's own words
    instructions: Any = None  # what to do with the output where there is no loss; only last stages get it
    # `CommandQueue.issue` fills in the rest.
    label: str = ""  # starts the key of each message that the command leads to
    is_evaluating: bool = False  # it is part of an evaluation, which an error only abandons
    sizes: list[int] = field(default_factory=list)  # of the micro-batches
    held: int = 0  # as in `Microbatches`
    inputs: list[Any] = field(default_factory=list)  # only for first stages: their replica's micro-batches
    target: Any = None  # the whole batch's target; this and the rest are only for last stages
    target_layout: Any = None
    counts: dict[str, list[float]] = field(default_factory=dict)  # by counter, for each micro-batch


def combining_for(plan: Plan, command: Command) -> Combining:
    return plan.behaviour.training if command.kind == CommandKind.TRAIN else plan.behaviour.evaluation


class CommandQueue:
    def __init__(self, plan: Plan, exchange: Exchange, caveat: Callable[[str], None]) -> None:
        self._plan, self._exchange = plan, exchange
        self._caveat, self._number = caveat, 0
        self.is_evaluating = False

    @property
    def issued(self) -> int:
        return self._number

    def issue(self, command: Command, pieces: Microbatches | None = None) -> Command:
        """On worker 0, send each worker its command with its share of the batch, and return worker 0's own."""
        self._number += 1
        plan, command = self._plan, dataclasses.replace(command, is_evaluating=self.is_evaluating)
        fields: list[dict[str, Any]] = [{"label": str(self._number), "instructions": None} for _ in range(plan.workers)]
        if pieces:
            sizes, inputs = pieces.sizes, pieces.inputs
            command = dataclasses.replace(command, sizes=sizes, held=pieces.held)
            of_the_target = {"target": pieces.target, "target_layout": pieces.target_layout}
            fields[0]["counts"] = counts = self._count(command, pieces)
            for rank, chosen in zip(plan.counterparts(0), plan.microbatches_by_replica(len(sizes)), strict=True):
                fields[rank]["inputs"] = inputs[chosen.start : chosen.stop]
            for rank in plan.counterparts(plan.loss_worker) if command.kind != CommandKind.PREDICT else ():
                fields[rank] |= {**of_the_target, "counts": counts, "instructions": command.instructions}
        for rank in range(1, plan.workers):
            try:
                self._exchange.send(rank, str(self._number), vars(command) | fields[rank])
            except StagewiseError as error:
                raise StagewiseError(f"the batch cannot be sent to worker {rank}: {error}") from None
        return dataclasses.replace(command, **fields[0])

    def _count(self, command: Command, batch: Microbatches) -> dict[str, list[float]]:
        combining, sizes = combining_for(self._plan, command), command.sizes
        wanted = [*combining.counters, *combining.assumed_even]
        if not wanted or command.kind in (CommandKind.FORWARD, CommandKind.GENERATE):  # their outputs are not joined
            return {SAMPLES: list(sizes)}
        pieces = list(zip(batch.inputs, split(batch.target, sizes, batch.target_layout), sizes, strict=True))
        counts = {counter: [count(counter, *piece) for piece in pieces] for counter in (SAMPLES, *wanted)}
        for counter in combining.assumed_even:  # only where the user has asked for several micro-batches or replicas
            if len({round(found / size, 6) for found, size in zip(counts[counter], sizes, strict=True)}) > 1:
                self._caveat(
                    "The model gives a number that it averages over labels and over samples at once, and the samples "
                    "now differ in how many labels count. Return those parts apart, or set trainer.microbatches=1."
                )
        return counts

    def take(self) -> Command:
        self._number += 1
        fields = self._exchange.receive(0, str(self._number))
        command = Command(**fields | {"kind": CommandKind(fields["kind"])})
        if command.traced:
            self._exchange.timeline.begin()
            self._exchange.timeline.arrived(0, command.label, self._exchange.link.arrived_at)
        return command
