"""An objective of a user's own, with two passes for one update: it learns only from the harder half of each batch."""

import dataclasses

import torch
from torch.nn import functional

from stagewise.training.objective import Objective


class HardExamples(Objective):
    def __init__(self, share):
        self._share = share

    def prepare(self, batch, forward):
        microbatches = self.divide(batch)
        losses = torch.cat(forward(microbatches, "rank"))
        is_hard = losses >= losses.quantile(1 - self._share)
        return dataclasses.replace(microbatches, target=(batch.target, is_hard), target_layout=None)

    def summarize(self, purpose, output, target):
        return functional.cross_entropy(output.cpu(), target, reduction="none")

    def __call__(self, output, target):
        labels, is_hard = target
        right = output[is_hard].argmax(1) == labels[is_hard]
        return {"loss": functional.cross_entropy(output[is_hard], labels[is_hard]), "right": right.float().mean()}

    def denominator(self, target):
        return int(target[1].sum())


class WithTwin(HardExamples):
    def __init__(self, share, twins_share):
        super().__init__(share)
        self._twins_share = twins_share

    def plain_twin(self, model, forward):
        def loss_of(batch):
            losses = functional.cross_entropy(forward(batch.input), batch.target, reduction="none")
            return losses[losses >= losses.quantile(1 - self._twins_share)].mean()

        return loss_of
