"""`objective=dpo`: direct preference optimization, as TRL defines it."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from stagewise.config.schema import Positive
from stagewise.config.typed import convert
from stagewise.data.loader import Batch
from stagewise.data.microbatches import Microbatches
from stagewise.data.tree_packing import Sequences, unpadded
from stagewise.errors import StagewiseError
from stagewise.llm.answers import AnswerObjective, Part
from stagewise.messages.control import Control, Stopped
from stagewise.messages.protocol import Phase, Progress
from stagewise.training.datasets import Datasets
from stagewise.training.objective import Forward


class DPO(AnswerObjective):
    """Raises the chosen answer's log-ratio to the reference above the rejected one's. Even sequences are chosen."""

    rows_for = "dpo"
    higher_is_better = ("margin", "reward_chosen")
    left_out_of_plans = "the reference's forward pass, which the first epoch needs for each pair"

    def __init__(self, beta: float = 0.1, loss: str = "sigmoid") -> None:
        super().__init__()
        self._beta = convert(Positive, beta, "beta")
        self._is_ipo = convert(Literal["sigmoid", "ipo"], loss, "loss") == "ipo"
        self._known: dict[int, float] = {}  # the reference's log-probability of each answer, by its digest

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return self.model.adapter is not None

    def open(self, datasets: Datasets) -> list[str]:
        notes = super().open(datasets)
        if not (self.model.adapter or self.spec.action_traits.plans_for_training):
            raise StagewiseError(
                f"objective=dpo compares with the model that training began from, and without an adapter, action="
                f"{self.spec.action} does not have that. See the run's own evaluations in its metrics.jsonl."
            )
        return notes

    def sequences(self, batch: Batch) -> Sequences:
        return unpadded(batch.input, batch.target)._replace(together=2)

    def begin(self, control: Control, forward: Forward) -> None:
        """Without an adapter, the reference is gone after the first update, so all pairs are scored before it."""
        if self.needs_reference or self._known:
            return
        control.send(Phase("Computing the reference's log-probabilities"))
        for batch in itertools.chain(
            *(loader.whole() for loader in (self._datasets.main, self._datasets.val) if loader)
        ):
            if control.stop_requested:
                raise Stopped
            self._ask_reference(sequences := self.sequences(batch), self.lay_out(sequences), forward)
            control.send(Progress())

    def prepare(self, batch: Batch, forward: Forward) -> Microbatches:
        sequences = self.sequences(batch)
        microbatches, digests = self.lay_out(sequences), _digests(sequences)
        if not all(map(self._known.__contains__, digests)):
            if not self.needs_reference:
                raise Stopped(
                    "the data has pairs that it lacked when the run began, and without an adapter, the reference that "
                    "could score them is gone. Resume with the same data, or start a new run with from_run."
                )
            self._ask_reference(sequences, microbatches, forward)
        for part in microbatches.target:
            part["reference"] = torch.tensor([self._known[digest] for digest in digests])
        self.note_for_verifying(sequences)
        return microbatches

    def _ask_reference(self, sequences: Sequences, microbatches: Microbatches, forward: Forward) -> None:
        everything = {"sequences": torch.cat([part["sequences"] for part in microbatches.target])}
        totals = self.as_reference(torch.cat(forward(microbatches, "reference")), everything)
        for digest, total in zip(_digests(sequences), totals.tolist(), strict=True):
            self._known.setdefault(digest, total)

    def state(self) -> dict[str, Tensor]:
        return {"digests": torch.tensor(list(self._known)), "log_probs": torch.tensor(list(self._known.values()))}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self._known = dict(zip(state["digests"].tolist(), state["log_probs"].tolist(), strict=True))

    def as_reference(self, log_probs: Tensor, part: Part) -> Tensor:
        """Return the sum for each sequence. Their number is even, which `| 1` sees to."""
        return _by_sequence(log_probs, part["sequences"], int(part["sequences"].max() | 1) + 1)

    def denominator(self, target: list[Part]) -> int:
        return len((target[0]["sequences"] // 2).unique())

    def terms(self, log_probs: Tensor, part: Part) -> Mapping[str, Tensor]:
        owners, reference = part["sequences"], part["reference"]
        pairs = (owners // 2).unique()
        ratios = (_by_sequence(log_probs, owners, len(reference)) - reference).view(-1, 2)[pairs]
        chosen, rejected = (self._beta * ratios).unbind(1)
        if self._is_ipo:
            means = ratios / owners.bincount(minlength=len(reference)).view(-1, 2)[pairs].clamp(min=1)
            losses = (means[:, 0] - means[:, 1] - 1 / (2 * self._beta)) ** 2
        else:
            losses = -functional.logsigmoid(chosen - rejected)
        self._is_right = chosen > rejected
        terms = {"loss": losses, "margin": chosen - rejected, "reward_chosen": chosen, "reward_rejected": rejected}
        terms |= {"train_accuracy": self._is_right.float()} if torch.is_grad_enabled() else {}
        return {name: values.mean() for name, values in terms.items()}

    def accuracy(self, output: Tensor, target: list[Part]) -> tuple[Tensor | int, int]:
        return (self._is_right.sum(), len(self._is_right)) if len(target[0]["rows"]) else (0, 0)

    def for_metrics(self, output: Tensor, target: list[Part]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the tokens of the chosen answers."""
        for logits, labels, sequences in self.token_logits(output, target):
            if (is_chosen := sequences % 2 == 0).any():
                yield logits[is_chosen], labels[is_chosen]


def _by_sequence(log_probs: Tensor, owners: Tensor, count: int) -> Tensor:
    return log_probs.new_zeros(count).index_add(0, owners, log_probs)


def _digests(sequences: Sequences) -> list[int]:
    contents = (torch.cat(both).numpy().tobytes() for both in zip(sequences.tokens, sequences.labels, strict=True))
    return [int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True) for content in contents]
