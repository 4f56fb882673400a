"""The dataset that every file format becomes, and the columns that show its predictions."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from stagewise.data.source import Source

Array = NDArray[Any]
Columns = dict[str, list[Any]]
Split = Literal["train", "val", "predict"]
TargetKind = Literal["auto", "class", "number"]


class Samples(Dataset[tuple[Any, ...]]):
    """Some rows of a source. `read(rows)` gives their inputs and, where they are known, their targets.

    `encode` makes one batch of a list of inputs that are no tensors yet, as texts are; `encode_targets` likewise.
    """

    largest_token: int | None = None  # of a whole file that a pretrained model's tokenizer has read

    def __init__(
        self,
        rows: Array,
        read: Callable[[Array], Sequence[Any]],
        facts: dict[str, Any],
        fitted: dict[str, Any] | None,
        decode: Callable[[Any], Columns] | None = None,
        encode: Callable[[list[Any]], Any] | None = None,
        notes: Sequence[str] = (),
        encode_targets: Callable[[list[Any]], Any] | None = None,
        source: Source | None = None,
    ) -> None:
        self.rows, self.facts, self.notes, self.source = rows, facts, notes, source
        self.warnings: list[str] = []
        self._read, self._encode = read, encode or default_collate
        self._encode_targets = encode_targets or default_collate
        if fitted:
            self.fitted = fitted
        if decode:
            self.decode = decode

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Any, ...]]:
        return list(zip(*self._read(self.rows[indices]), strict=True))

    def collate(self, samples: list[tuple[Any, ...]]) -> tuple[Any, ...]:
        inputs, *targets = map(list, zip(*samples, strict=True))
        return self._encode(inputs), *map(self._encode_targets, targets)


def own_fitted(fitted: Mapping[str, Any] | None, kind: str) -> dict[str, Any]:
    """Return `fitted` if this kind of data made it. What another kind left with the weights does not apply."""
    return dict(fitted) if fitted and fitted.get("kind") == kind else {}


def class_columns(name: str, classes: Sequence[str], output: Any, every_class: bool = False) -> Columns:
    scores = output.get("logits") if isinstance(output, Mapping) else output
    if not isinstance(scores, Tensor) or scores.shape[1:] != (len(classes),):
        return {}
    shares = scores.float().softmax(1)
    probabilities, chosen = shares.max(1)
    per_class = zip(classes, shares.T.tolist(), strict=True) if every_class else ()
    return {
        name: [classes[index] for index in chosen.tolist()],
        "probability": [round(value, 6) for value in probabilities.tolist()],
        **{f"probability_{label}": [round(value, 6) for value in column] for label, column in per_class},
    }


def natural_order(name: str) -> tuple[int, int, str]:
    """Return a sort key: integers by value, so that the class '10' has the index 10, then the rest by spelling."""
    return (0, int(name), name) if re.fullmatch(r"-?[0-9]{1,18}", name) else (1, 0, name)
