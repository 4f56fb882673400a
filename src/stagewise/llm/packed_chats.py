"""Supervised training on chats that lie end to end, with no padding."""

from collections.abc import Iterator
from typing import Any

import torch

from stagewise.data.loader import Batch
from stagewise.data.microbatches import Microbatches
from stagewise.data.packing import pack
from stagewise.huggingface.head import Head
from stagewise.model.loss import Loss
from stagewise.training.objective import Objective


class PackedChats(Objective):
    """Learns what `Supervised` learns from padded chats. The model gives hidden states, and `Head` does the rest."""

    def divide(self, batch: Batch) -> Microbatches:
        return pack(batch, self.spec.trainer.microbatches)

    def make_loss(self, builder: Any, device: torch.device) -> Loss:
        self._head = Head(builder.model)
        return Loss(builder.resolved, self.spec.seed, device, builder.restore_output, self._head)

    def for_metrics(self, output: Any, target: Any) -> Iterator[tuple[Any, Any]]:
        for hidden, labels in self._head.pieces(output, torch.cat(target)):
            yield self._head.logits(hidden), labels
