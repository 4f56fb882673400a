"""The output layer and the loss of a packed model. They work on a few positions at a time, as logits are large."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from stagewise.planning.costs import LOGITS_AT_ONCE

# With fewer rows, MKL on AMD sums the gradient over the whole vocabulary in one run, which is 200 times less exact.
_FEWEST_ROWS = 4

Target = Sequence[Mapping[str, Tensor]]  # the batch's target has an item for each micro-batch, so this has one


class Head:
    """The output layer and cross-entropy as one loss.

    It takes the hidden states of the scored places, and a target as data/tree_packing.py describes it.
    """

    def __init__(self, model: Any) -> None:
        self._layer, config = model.get_output_embeddings(), model.config.get_text_config()
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._vocabulary = config.vocab_size
        self._is_right = torch.zeros(0, dtype=torch.bool)  # by row, in the last call without gradients

    def logits(self, hidden: Tensor) -> Tensor:
        if hidden.requires_grad and len(hidden) < _FEWEST_ROWS:
            logits = self._layer(functional.pad(hidden, (0, 0, 0, _FEWEST_ROWS - len(hidden))))[: len(hidden)]
        else:
            logits = self._layer(hidden)
        logits = logits if self._scale == 1 else logits * self._scale
        return (torch.tanh(logits / self._cap) * self._cap if self._cap else logits).float()

    def pieces(self, hidden: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Cut both tensors into so few rows at a time that their logits stay small."""
        most = LOGITS_AT_ONCE * (1 if hidden.is_cpu else 8)
        count = -(-len(labels) // max(1, most // self._vocabulary))
        return zip(hidden.chunk(count), labels.chunk(count), strict=True) if count else iter(())

    def denominator(self, target: Target) -> int:
        return len(target[0]["rows"])

    def accuracy(self, hidden: Tensor, target: Target) -> tuple[Tensor | int, int]:
        """Return how many predictions were right in the last call without gradients, and out of how many."""
        rows = target[0]["rows"]
        return self._is_right[rows].sum() if len(rows) else 0, len(rows)

    def __call__(self, hidden: Tensor, target: Target) -> Tensor:
        return -self.log_probs(hidden, target[0]["labels"])[target[0]["rows"]].mean()

    def log_probs(self, hidden: Tensor, labels: Tensor, temperature: float = 1.0) -> Tensor:
        """Return each row's log-probability of its label."""
        if not (pieces := [(*piece, temperature) for piece in self.pieces(hidden, labels)]):
            return hidden.new_zeros(0, dtype=torch.float32)
        if not torch.is_grad_enabled():
            found, rights = zip(*(self._evaluate(*piece) for piece in pieces), strict=True)
            self._is_right = torch.cat(rights)
        elif any(parameter.requires_grad for parameter in self._layer.parameters()):
            again = (checkpoint(self._plainly, *piece, use_reentrant=False) for piece in pieces[:-1])
            found = (*again, self._plainly(*pieces[-1]))
        else:
            found = tuple(self._with_gradient(*piece) for piece in pieces)
        return torch.cat(found)

    def _tempered(self, hidden: Tensor, temperature: float) -> Tensor:
        return self.logits(hidden) if temperature == 1 else self.logits(hidden) / temperature

    def _plainly(self, hidden: Tensor, labels: Tensor, temperature: float) -> Tensor:
        return -functional.cross_entropy(self._tempered(hidden, temperature), labels, reduction="none")

    def _evaluate(self, hidden: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        logits = self._tempered(hidden, temperature)
        return -functional.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels

    def _with_gradient(self, hidden: Tensor, labels: Tensor, temperature: float) -> Tensor:
        """For a frozen output layer, find the gradient at once, so that no logits are kept or computed again."""
        logits = self._tempered(start := hidden.detach().requires_grad_(), temperature)
        scores, places = logits.detach(), labels[:, None]
        chosen = scores.sub_(scores.amax(1, keepdim=True)).gather(1, places)
        totals = scores.exp_().sum(1, keepdim=True)
        scores.div_(-totals).scatter_add_(1, places, torch.ones_like(totals))
        (gradient,) = torch.autograd.grad(logits, start, scores)
        # Each result has its row's value, and that row of `gradient` as its gradient.
        return (chosen - totals.log())[:, 0] + ((hidden - hidden.detach()).float() * gradient).sum(1)
