"""Carries out one worker's passes for one batch, under any schedule.

    input -> [stage 0] --values--> [stage 1] --values--> [stage 2] -> loss <- target
                       <-gradients-          <-gradients-

The last gradient message of a step also carries the loss, so the first stage learns it at no extra cost. Each also says
where a gradient stopped being finite, if one has.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stagewise.config.layers import INPUT
from stagewise.errors import StagewiseError, listing
from stagewise.model.carried import Carried, Left
from stagewise.pipeline.boundary import StageInput, StageOutput
from stagewise.pipeline.data_parallel.reducer import Reducer
from stagewise.pipeline.exchange import Exchange
from stagewise.pipeline.finite import is_finite
from stagewise.pipeline.scoring import Scoring
from stagewise.pipeline.spill import Tape
from stagewise.pipeline.stage import Stage
from stagewise.pipeline.ties import Ties
from stagewise.pipeline.views import restore_views, split_views
from stagewise.planning.plan import Edge, sources_of
from stagewise.planning.schedule import BACKWARD, FORWARD, WAIT, WEIGHTS, Pass, backward_order
from stagewise.planning.transfers import Launch
from stagewise.transport.staging import all_to_device


@dataclass(frozen=True)
class Work:
    """One replica's share of a batch."""

    label: str  # sets this batch's messages apart
    seed_words: tuple[object, ...]
    microbatches: range
    held: int  # the first so many of them leave tensors for the others
    inputs: list[Any]  # only on the worker with the first stage
    scoring: Scoring | None  # only on the worker with the last stage
    keeps_outputs: bool  # the last stage's results go to `Executor.outputs`
    ties: Ties


class Executor:
    """Goes through one worker's schedule for one batch: forward, backward and weights passes, with their messages."""

    def __init__(
        self, stages: dict[int, Stage], ranks: Sequence[int], exchange: Exchange, reducer: Reducer | None, work: Work
    ) -> None:
        """`ranks` gives the worker of each stage in this replica."""
        self.terms = {"loss": 0.0}
        self.suspects: list[str] = []  # the layers in one of which a gradient stopped being finite
        self.outputs: list[Any] = []
        self._stages, self._ranks, self._exchange, self._reducer, self._work = stages, ranks, exchange, reducer, work
        self._timeline = exchange.timeline
        self._open: dict[tuple[int, int], tuple[list[StageInput], list[StageOutput], Left]] = {}
        self._tapes: dict[tuple[int, int], list[Tape]] = {}  # likewise by stage and micro-batch
        self._following: dict[tuple[int, int], tuple[int, int]] = {}  # for each backward pass, the next
        self._carried = Carried()
        self._backward_of = dict(zip(work.microbatches, backward_order(work.microbatches, work.held), strict=True))

    def run(self, passes: Sequence[Pass | Launch]) -> None:
        for stage in self._stages.values():
            if stage.deferral:
                stage.deferral.begin_step()
        backward = [entry for entry in passes if isinstance(entry, Pass) and entry.kind == BACKWARD]
        order = [(entry.stage, self._backward_of[self._work.microbatches[entry.microbatch]]) for entry in backward]
        self._following = dict(itertools.pairwise(order))
        handlers = {FORWARD: self._forward, BACKWARD: self._backward, WEIGHTS: self._weights}
        for entry in passes:
            if isinstance(entry, Pass):
                with self._carried.in_use():
                    handlers[entry.kind](self._stages[entry.stage], self._work.microbatches[entry.microbatch])
                self._timeline.enter(None)
            else:
                self._launch(entry)

    def _launch(self, transfers: Launch) -> None:
        exchange, keys = self._exchange, dict[bool, str]()
        for item in transfers:
            sender, receiver = (self._ranks[stage] for stage in item.stages)
            direction = ">" if item.kind == FORWARD else "<"
            keys[sender == exchange.rank] = self._key(item.edge, self._work.microbatches[item.microbatch], direction)
        peer = sender + receiver - exchange.rank
        exchange.wait(
            lambda: exchange.link.launch(peer, keys.get(True), keys.get(False)), WAIT, peer, keys.get(False, "")
        )

    def _forward(self, stage: Stage, microbatch: int) -> None:
        work, values, entries = self._work, {}, []
        arrived = [self._receive(edge.source, edge, microbatch, ">") for edge in stage.incoming]
        entering = functools.partial(self._timeline.enter, FORWARD, stage.index, microbatch)
        entering()
        if stage.index == 0:
            values[INPUT] = all_to_device(work.inputs.pop(0), stage.device)
        for edge in stage.incoming:
            entries.append(StageInput(arrived.pop(0), stage.device))
            values.update(zip(edge.values, restore_views(entries[-1].take()), strict=True))
        collecting = self._carried.collecting(microbatch in work.microbatches[: work.held])
        with work.ties.handing_on_changes(stage.index, f"{work.label}/{microbatch}"), collecting as left:
            tapes = stage.forward(values, (*work.seed_words, microbatch), entering)
        if stage.is_last and work.scoring:
            with stage.precision():
                work.scoring.add(microbatch, values[stage.output])
        if stage.is_last and work.keeps_outputs:
            self.outputs.append(values[stage.output])
        entering()
        exits = [self._hand_on(edge, microbatch, [values[name] for name in edge.values]) for edge in stage.outgoing]
        if torch.is_grad_enabled():
            self._open[stage.index, microbatch] = entries, exits, left
            self._tapes[stage.index, microbatch] = tapes

    def _hand_on(self, edge: Edge, microbatch: int, values: list[Any]) -> StageOutput:
        try:
            sendable = split_views(values, edge.keeps_views)
            self._send(edge.target, edge, microbatch, ">", sendable)
            return StageOutput(sendable)
        except StagewiseError as error:
            layers = listing(sources_of(edge.values))
            raise StagewiseError(f"the output of {layers} cannot cross the cut: {error}") from None

    def _backward(self, stage: Stage, turn: int) -> None:
        """Run the backward pass that the schedule numbers `turn`, which also names its messages.

        That is the pass of micro-batch `turn`, unless some are held: those come last, and the others move up.
        """
        microbatch = self._backward_of[turn]
        entries, exits, left = self._open.pop(key := (stage.index, microbatch))
        tapes, next_tapes = self._tapes.pop(key), self._tapes.get(self._following.get(key, key), [])
        if stage.spill:
            stage.spill.expect([*tapes, *next_tapes])
        scoring = self._work.scoring if stage.is_last else None
        is_last_microbatch = turn == self._work.microbatches[-1]
        arrived = [self._receive(edge.target, edge, turn, "<") for edge in stage.outgoing]
        self._timeline.enter(BACKWARD, stage.index, microbatch)
        roots: list[Any] = [*left.roots(), *(scoring.roots(microbatch) if scoring else ())]
        for leaving in exits:
            gradients, self.terms, suspects = arrived.pop(0)
            self.suspects = self.suspects or suspects
            roots += leaving.roots(gradients)
        if is_last_microbatch and self._reducer:
            self._reducer.last_backward_begins(stage)
        stage.backward(roots)
        if stage.spill:  # it lets go of any tape that the pass had no use for
            stage.spill.expect(next_tapes)
        if is_last_microbatch and scoring:
            self.terms = scoring.totals()
        if not (self.suspects or all(is_finite(entry.gradients) for entry in entries)):
            self.suspects = stage.suspects()
        for edge, entry in zip(stage.incoming, entries, strict=True):
            self._send(edge.source, edge, turn, "<", [entry.gradients, self.terms, self.suspects])
        if stage.deferral and stage.deferral.is_full:
            self._weights(stage, turn)

    def _weights(self, stage: Stage, microbatch: int) -> None:
        if not stage.deferral:
            return
        self._timeline.enter(WEIGHTS, stage.index, microbatch)
        if self._reducer and microbatch == self._work.microbatches[-1]:
            stage.deferral.compute(functools.partial(self._reducer.complete, stage))
        else:
            stage.deferral.compute()

    def _send(self, stage: int, edge: Edge, microbatch: int, direction: str, value: Any) -> None:
        self._exchange.send(self._ranks[stage], self._key(edge, microbatch, direction), value, lossy=True)

    def _receive(self, stage: int, edge: Edge, microbatch: int, direction: str) -> Any:
        return self._exchange.receive(self._ranks[stage], self._key(edge, microbatch, direction))

    def _key(self, edge: Edge, microbatch: int, direction: str) -> str:
        return f"{self._work.label}/{microbatch}/{edge.source}{direction}{edge.target}"
