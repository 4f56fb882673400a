"""An objective of a user's own that needs the reference: it reports how far the outputs have moved from that."""

import dataclasses

import torch
from torch.nn import functional

from stagewise.training.objective import Objective


class Drift(Objective):
    needs_reference = True

    def prepare(self, batch, forward):
        microbatches = self.divide(batch)
        first = torch.cat(forward(microbatches, "reference"))
        return dataclasses.replace(microbatches, target=(batch.target, first), target_layout=None)

    def during(self, purpose):
        return self.reference.in_use()

    def __call__(self, output, target):
        labels, first = target
        return {"loss": functional.cross_entropy(output, labels), "drift": (output - first).abs().mean()}

    def denominator(self, target):
        return len(target[0])
