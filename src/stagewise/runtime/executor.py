"""Carries out one worker's actions for one batch, under any schedule.

    input -> [stage 0] --values--> [stage 1] --values--> [stage 2] -> loss <- target
                       <-gradients-          <-gradients-

Each gradient message also carries the micro-batch's share of the loss, so worker 0 learns it at no extra cost.
"""

from collections.abc import Iterable
from typing import Any

import torch

from stagewise.config.layers import INPUT
from stagewise.errors import StagewiseError, listing
from stagewise.planning.plan import Edge, Plan
from stagewise.planning.schedule import BACKWARD, FORWARD, WEIGHTS, Action
from stagewise.runtime.boundary import Entry, Exit
from stagewise.runtime.exchange import Exchange
from stagewise.runtime.scoring import Scoring
from stagewise.runtime.stage import Stage


class Executor:
    def __init__(
        self,
        plan: Plan,
        stages: dict[int, Stage],
        exchange: Exchange,
        label: str,
        seed_words: tuple[object, ...],
        inputs: list[Any],
        scoring: Scoring | None,
    ) -> None:
        """`label` sets this batch's messages apart. Without `scoring`, the last stage's results go to `outputs`."""
        self.loss = 0.0
        self.outputs: list[Any] = []
        self._plan, self._stages, self._exchange, self._label = plan, stages, exchange, label
        self._seed_words, self._scoring = seed_words, scoring
        self._inputs = dict(enumerate(inputs))
        self._open: dict[tuple[int, int], tuple[list[Entry], list[Exit]]] = {}

    def run(self, actions: Iterable[Action]) -> None:
        for stage in self._stages.values():
            if stage.deferral:
                stage.deferral.begin_step()
        handlers = {FORWARD: self._forward, BACKWARD: self._backward, WEIGHTS: self._weights}
        for kind, index, microbatch in actions:
            handlers[kind](self._stages[index], microbatch)

    def _forward(self, stage: Stage, microbatch: int) -> None:
        values = {INPUT: self._inputs.pop(microbatch)} if stage.index == 0 else {}
        entries = []
        for edge in stage.incoming:
            entries.append(Entry(self._exchange.receive(self._worker(edge.source), self._key(edge, microbatch, ">"))))
            values.update(zip(edge.values, entries[-1].take(), strict=True))
        stage.forward(values, (*self._seed_words, microbatch))
        if stage.is_last and self._scoring:
            with stage.precision():
                self._scoring.add(microbatch, values[stage.output])
        elif stage.is_last:
            self.outputs.append(values[stage.output])
        exits = [self._hand_on(edge, microbatch, [values[name] for name in edge.values]) for edge in stage.outgoing]
        if torch.is_grad_enabled():
            self._open[stage.index, microbatch] = entries, exits

    def _hand_on(self, edge: Edge, microbatch: int, values: list[Any]) -> Exit:
        try:
            self._exchange.send(self._worker(edge.target), self._key(edge, microbatch, ">"), values, lossy=True)
            return Exit(values)
        except StagewiseError as error:
            raise StagewiseError(f"the output of {listing(edge.values)} cannot cross the cut: {error}") from None

    def _backward(self, stage: Stage, microbatch: int) -> None:
        entries, exits = self._open.pop((stage.index, microbatch))
        roots: list[Any] = []
        share = 0.0
        if stage.is_last and self._scoring:
            roots += self._scoring.roots(microbatch)
            share = self._scoring.shares[microbatch]
        for edge, leaving in zip(stage.outgoing, exits, strict=True):
            gradients, share = self._exchange.receive(self._worker(edge.target), self._key(edge, microbatch, "<"))
            roots += leaving.roots(gradients)
        stage.backward(roots)
        for edge, entry in zip(stage.incoming, entries, strict=True):
            key = self._key(edge, microbatch, "<")
            self._exchange.send(self._worker(edge.source), key, [entry.gradients, share], lossy=True)
        if stage.index == 0:
            self.loss += share
        if stage.deferral:
            stage.deferral.keep_within_bound()

    def _weights(self, stage: Stage, _: int) -> None:
        if stage.deferral:
            stage.deferral.catch_up()

    def _worker(self, stage: int) -> int:
        return self._plan.stages[stage].worker

    def _key(self, edge: Edge, microbatch: int, direction: str) -> str:
        return f"{self._label}/{microbatch}/{edge.source}{direction}{edge.target}"
