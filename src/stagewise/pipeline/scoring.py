"""The end of the last stage: turns one batch's outputs into its loss, piece by piece."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.common.seeding import reseed
from stagewise.data.microbatches import join, split
from stagewise.model.loss import Loss, Terms
from stagewise.pipeline.boundary import StageInput, StageOutput
from stagewise.pipeline.commands import Command
from stagewise.pipeline.exchange import Exchange
from stagewise.planning.plan import Combining
from stagewise.storage.weights import LOSS
from stagewise.transport.staging import all_to_device

Roots = Sequence[tuple[Any, Tensor | None]]


class Scoring:
    """Computes a loss that is a mean or a sum, one micro-batch at a time.

    Its figures stay on the device until asked for.
    """

    def __init__(
        self, loss: Loss, command: Command, combining: Combining, scale: float | None, seed_words: tuple[object, ...]
    ) -> None:
        """`scale` multiplies the gradients. Without one, the batch is evaluated, and right answers are counted."""
        self._loss, self._command, self._combining, self._scale = loss, command, combining, scale
        self._seed_words = seed_words
        self.is_sum = (combining.reduction or loss.reduction) == "sum"
        self._terms: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._counts: list[tuple[Any, Any]] = []
        self._roots: dict[int, Roots] = {}
        self.weight = self._weigh()

    def _weigh(self) -> float:
        """Split and weigh the targets, and return what the batch's mean divides by."""
        command, counter = self._command, self._combining.counter
        self._targets = split(command.target, command.sizes, command.target_layout)
        pieces = zip(self._targets, command.sizes, strict=True)
        self._weights = (
            list(itertools.starmap(self._loss.weight, pieces)) if counter is None else command.counts[counter]
        )
        return sum(self._weights)

    def add(self, microbatch: int, output: Any) -> None:
        loss, target = self._loss, all_to_device(self._targets[microbatch], self._loss.device)
        self._seed(microbatch)
        weights = self._weights[microbatch], self.weight
        terms = loss(output, target) if self.is_sum else loss.share_of_mean(output, target, *weights)
        self._roots[microbatch] = self._record(terms, output, target)

    def roots(self, microbatch: int) -> Roots:
        return self._roots.pop(microbatch)

    def totals(self) -> dict[str, float]:
        """Return this replica's part of the batch's loss, and of the loss's other terms."""
        return {"loss": 0.0} | {name: sum(torch.stack(values).tolist()) for name, values in self._terms.items()}

    def accuracy(self) -> tuple[int, int]:
        return int(sum(right for right, _ in self._counts)), int(sum(counted for _, counted in self._counts))

    def _seed(self, microbatch: int) -> None:
        """Reseed for a custom loss, since the random state that the last layer leaves depends on the cut."""
        if not self._loss.is_torchs:
            reseed(*self._seed_words, microbatch, LOSS, device=self._loss.device)

    def _record(self, terms: Terms, output: Any, target: Any) -> Roots:
        loss = terms["loss"]
        for name, value in terms.items():
            self._terms[name].append(value.detach().to(loss.device, torch.promote_types(value.dtype, torch.float32)))
        if self._scale is None:
            self._counts.append(self._loss.accuracy(output, target))
        if not loss.requires_grad:
            return []
        return [(loss if self._scale in (None, 1) else loss.float() * self._scale, None)]


class WholeBatchScoring(Scoring):
    """Computes any other loss: replica 0 gathers all outputs, calls it once, and hands the gradients back."""

    def __init__(self, *basics: Any, exchange: Exchange, by_rank: dict[int, range]) -> None:
        """`by_rank` gives the micro-batches of each replica, by the rank of its last stage."""
        super().__init__(*basics)
        self._exchange, self._key, self._by_rank = exchange, f"{self._command.label}/whole", by_rank
        self._outputs: list[Any] = []

    def _weigh(self) -> float:
        return float(sum(self._command.sizes))

    def add(self, microbatch: int, output: Any) -> None:
        exchange, scorer = self._exchange, min(self._by_rank)
        microbatches = self._by_rank[exchange.rank]
        self._outputs.append(output)
        if microbatch != microbatches[-1]:
            return
        outputs, self._outputs = self._outputs, []
        exchange.send(scorer, self._key, outputs)
        if exchange.rank == scorer:
            self._score()
        if self._scale is not None:
            answers = zip(microbatches, outputs, exchange.receive(scorer, self._key), strict=True)
            self._roots = {number: StageOutput(output).roots(gradients) for number, output, gradients in answers}

    def _score(self) -> None:
        exchange, device = self._exchange, self._loss.device
        ranks = [rank for rank, microbatches in self._by_rank.items() if microbatches]
        entries = [[StageInput(output, device) for output in exchange.receive(rank, self._key)] for rank in ranks]
        pieces = [entry.take() for of_replica in entries for entry in of_replica]
        output = join(pieces, self._command.counts, self._combining.layout)
        target = all_to_device(self._command.target, device)
        self._seed(0)
        for root, _ in self._record(self._loss(output, target), output, target):
            root.backward()
        for rank, of_replica in zip(ranks, entries, strict=True) if self._scale is not None else ():
            exchange.send(rank, self._key, [entry.gradients for entry in of_replica])
