"""The base of objectives whose loss is a function of the log-probabilities of answers' tokens."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from stagewise.data.chats.store import Chats
from stagewise.data.flat import IGNORED
from stagewise.data.loader import Batch
from stagewise.data.microbatches import Microbatches, microbatch_sizes, split
from stagewise.data.tree_packing import Packer, Sequences
from stagewise.errors import StagewiseError
from stagewise.huggingface.head import Head
from stagewise.model.loss import Loss
from stagewise.training.datasets import Datasets
from stagewise.training.objective import Objective

Part = dict[str, Any]  # a micro-batch's target: the keys of data/tree_packing.py, and those that `prepare` adds


class AnswerObjective(Objective):
    """Lays sequences out for a packed or a padded model, and gives `terms` each labelled token's log-probability."""

    takes_packed = True
    has_dropout = False  # it would make the model differ from its own reference, and from the one that answered
    temperature = 1.0

    def __init__(self) -> None:
        self._verified: list[tuple[Sequences, Part]] = []

    def open(self, datasets: Datasets) -> list[str]:
        self._datasets, name = datasets, f"objective={self.rows_for}"
        if not isinstance(datasets.main.dataset, Chats) or self.spec.data.collate:
            raise StagewiseError(f"{name} needs model=huggingface and data=chat, with no data.collate.")
        if self.model.output != "logits":
            raise StagewiseError(
                f"{name} needs the model's logits alone, and has no place for a router's balance loss. Drop "
                "model.output, or add +model.config.output_router_logits=false."
            )
        has_dropout = self.spec.action_traits.trains and self.model.adapter and self.model.adapter.dropout
        return [f"adapter.dropout is off under {name}, as is all other dropout."] if has_dropout else []

    def terms(self, log_probs: Tensor, part: Part) -> Mapping[str, Tensor]:
        """Return a micro-batch's mean loss as "loss", and further means.

        `log_probs` has an entry for each labelled token, and `part["sequences"]` the number of that token's sequence.
        """
        raise NotImplementedError

    def as_reference(self, log_probs: Tensor, part: Part) -> Tensor:
        """Return `part["reference"]` for a whole batch, from the reference's log-probabilities."""
        return log_probs

    def lay_out(self, sequences: Sequences) -> Microbatches:
        if self.model.packed and sequences.tokens:
            return Packer.of_run(self.spec, self.model, self.plan.replicas).pack(*sequences)
        return _padded(sequences, self.spec.trainer.microbatches)

    def during(self, purpose: str) -> contextlib.AbstractContextManager[Any]:
        return self.reference.in_use() if self.needs_reference else contextlib.nullcontext()

    def make_loss(self, builder: Any, device: torch.device) -> Loss:
        self._head = Head(builder.model) if self.model.packed else None
        return super().make_loss(builder, device)

    def summarize(self, purpose: str, output: Tensor, target: list[Part]) -> Tensor:
        return self._log_probs(output, target[0]).cpu()

    def __call__(self, output: Tensor, target: list[Part]) -> Mapping[str, Tensor]:
        return self.terms(self._log_probs(output, target[0]), target[0])

    def _log_probs(self, output: Tensor, part: Part) -> Tensor:
        if not self._head:
            return self._of_logits(output, part)
        labels, rows = (part[name].to(output.device) for name in ("labels", "rows"))
        return self._head.log_probs(output, labels, self.temperature)[rows]

    def _of_logits(self, logits: Tensor, part: Part) -> Tensor:
        chosen = logits.flatten(0, 1)[part["rows"]].float() / self.temperature
        return -functional.cross_entropy(chosen, part["labels"].to(logits.device), reduction="none")

    def token_logits(self, output: Tensor, parts: list[Part]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield a whole batch's labelled tokens in pieces: their logits, their labels and their sequences."""
        if not self._head:
            for logits, part in zip(output.split([part["count"] for part in parts]), parts, strict=True):
                yield logits.flatten(0, 1)[part["rows"]], part["labels"], part["sequences"]
            return
        for hidden, part in zip(output.split([len(part["labels"]) for part in parts]), parts, strict=True):
            for rows, sequences in self._head.pieces(part["rows"], part["sequences"]):
                yield self._head.logits(hidden[rows]), part["labels"][rows], sequences

    def note_for_verifying(self, sequences: Sequences, **additions: Any) -> None:
        """Keep a step's sequences, and the keys that its `Part` needs, for `plain_twin`."""
        if self.spec.action_traits.verifies:
            self._verified.append((sequences, additions))

    def plain_twin(self, model: nn.Module, forward: Callable[[Any], Any]) -> Callable[[Batch], Tensor]:
        model.eval()
        steps = []
        for sequences, additions in self._verified:
            whole = _padded(sequences, 1)
            input, part = whole.inputs[0], whole.target[0] | additions
            with torch.no_grad():  # the model is still the one that the run started from
                part["reference"] = self.as_reference(self._of_logits(forward(input), part), part)
            steps.append((input, part))

        def loss(_: Batch) -> Tensor:
            input, part = steps.pop(0)
            return self.terms(self._of_logits(forward(input), part), part)["loss"]

        return loss


def _padded(sequences: Sequences, count: int) -> Microbatches:
    """Return padded micro-batches. In their targets, `rows` are the labels' places in the flattened input."""
    if not sequences.tokens:
        return Microbatches([], [], [], ["items"])
    masks = list(map(torch.ones_like, sequences.tokens))
    whole = {"input_ids": pad_sequence(sequences.tokens, True), "attention_mask": pad_sequence(masks, True)}
    sizes = [size * sequences.together for size in microbatch_sizes(len(masks) // sequences.together, count)]
    first, parts = 0, []
    for labels in pad_sequence(sequences.labels, True, IGNORED).split(sizes):
        rows = (labels.flatten() != IGNORED).nonzero()[:, 0]
        owners = first + rows // labels.shape[1]
        parts.append({"labels": labels.flatten()[rows], "rows": rows, "sequences": owners, "count": len(labels)})
        first += len(labels)
    return Microbatches([1] * len(sizes), split(whole, sizes), parts, ["items"])
