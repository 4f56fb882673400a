"""Supervised training on chats that lie end to end, with no padding and with shared prefixes computed once."""

from collections.abc import Iterator
from typing import Any

import torch

from stagewise.data.loader import Batch
from stagewise.data.microbatches import Microbatches
from stagewise.data.tree_packing import Packer
from stagewise.huggingface.head import Head
from stagewise.model.loss import Loss
from stagewise.training.objective import Objective


class PackedChats(Objective):
    """Learns what `Supervised` learns from padded chats. The model gives hidden states, and `Head` does the rest."""

    def divide(self, batch: Batch) -> Microbatches:
        return Packer.of_run(self.spec, self.model, self.plan.replicas).pack(*self.sequences(batch))

    def make_loss(self, builder: Any, device: torch.device) -> Loss:
        self._head = Head(builder.model)
        return Loss(builder.resolved, self.spec.seed, device, builder.restore_output, self._head)

    def for_metrics(self, output: Any, target: Any) -> Iterator[tuple[Any, Any]]:
        """Yield the logits and labels of the batch's labelled tokens, a few at a time."""
        for hidden, part in zip(output.split([len(part["labels"]) for part in target]), target, strict=True):
            for rows, labels in self._head.pieces(part["rows"], part["labels"][part["rows"]]):
                yield self._head.logits(hidden[rows]), labels
