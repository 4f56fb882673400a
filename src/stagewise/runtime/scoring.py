"""The end of the last stage: turns one batch's outputs into its loss, piece by piece."""

from collections.abc import Sequence
from typing import Any

import torch

from stagewise.data.microbatches import join, split
from stagewise.model.loss import Loss
from stagewise.runtime.boundary import Entry, Exit

Roots = Sequence[tuple[Any, torch.Tensor | None]]


class Scoring:
    def __init__(self, loss: Loss, target: Any, sizes: list[int], count_accuracy: bool) -> None:
        self.shares = [0.0] * len(sizes)
        self.right = self.counted = 0
        self._loss, self._sizes, self._count_accuracy = loss, sizes, count_accuracy
        self._roots: dict[int, Roots] = {}
        self._held: list[tuple[Exit, Entry]] = []
        if loss.needs_whole_batch:
            self._targets, self._weights = [target], [float(sum(sizes))]
        else:
            self._targets = split(target, sizes)
            self._weights = [loss.weight(piece, size) for piece, size in zip(self._targets, sizes, strict=True)]
        self.weight = sum(self._weights)

    def add(self, microbatch: int, output: Any) -> None:
        if self._loss.needs_whole_batch:
            self._held.append((Exit(output), Entry(output)))
            if len(self._held) == len(self._sizes):
                self._score_whole_batch()
            return
        target = self._targets[microbatch]
        share = self._loss.share(output, target, self._weights[microbatch], self.weight)
        self.shares[microbatch] = share.item()
        self._roots[microbatch] = [(share, None)] if share.requires_grad else []
        self._count(output, target)

    def roots(self, microbatch: int) -> Roots:
        """Where the micro-batch's backward pass starts."""
        return self._roots.pop(microbatch)

    def _score_whole_batch(self) -> None:
        output = join([entry.take() for _, entry in self._held], self._sizes)
        value = self._loss(output, self._targets[0])
        self.shares[0] = value.item()
        self._count(output, self._targets[0])
        if value.requires_grad:
            value.backward()
        self._roots = {number: leaving.roots(entry.gradients) for number, (leaving, entry) in enumerate(self._held)}
        self._held.clear()

    def _count(self, output: Any, target: Any) -> None:
        if self._count_accuracy:
            right, counted = self._loss.accuracy(output, target)
            self.right += right
            self.counted += counted
