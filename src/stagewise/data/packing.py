"""Lays sequences end to end, as the input of a model that huggingface/packed.py has prepared.

input_ids, position_ids   [1, tokens]; positions start again with each sequence
spans                     a row for each, with the fields of `Span` in huggingface/kv_cache.py
scored                    the places whose next token is wanted
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stagewise.data.flat import IGNORED
from stagewise.data.loader import Batch
from stagewise.data.microbatches import Microbatches

NO_SLOT = -1


def packed_input(sequences: Sequence[Tensor], scored: Tensor | None = None) -> dict[str, Tensor]:
    """Lay whole sequences end to end. By default, the last position of each is scored."""
    spans = [(len(sequence), 0, NO_SLOT, NO_SLOT) for sequence in sequences]
    return spanned_input(torch.cat(list(sequences)), spans, scored)


def spanned_input(tokens: Tensor, spans: Sequence[tuple[int, ...]], scored: Tensor | None = None) -> dict[str, Tensor]:
    """Return the input for tokens that `spans` divide. By default, the last position of each span is scored."""
    rows = torch.tensor(spans)
    return {
        "input_ids": tokens[None],
        "position_ids": torch.cat([torch.arange(start, start + length) for length, start, *_ in spans])[None],
        "spans": rows,
        "scored": rows[:, 0].cumsum(0) - 1 if scored is None else scored,
    }


def pack(batch: Batch, count: int) -> Microbatches:
    """Pack a right-padded batch into micro-batches. The target becomes a list of each chat's labels."""
    lengths = batch.input["attention_mask"].sum(1).tolist()
    groups, inputs, labels = balanced_groups(lengths, count), [], []
    for group in groups:
        targets = [batch.target[chat, : lengths[chat]] for chat in group]
        scored = (torch.cat(targets) != IGNORED).nonzero()[:, 0]
        inputs.append(packed_input([batch.input["input_ids"][chat, : lengths[chat]] for chat in group], scored))
        labels += [target[target != IGNORED] for target in targets]
    return Microbatches([len(group) for group in groups], inputs, labels, ["items"])


def balanced_groups(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Form up to `count` groups of similar length. The shortest go first and last, where the other stages wait."""
    groups: list[list[int]] = [[] for _ in range(min(count, len(lengths)))]

    def total(group: list[int]) -> int:
        return sum(lengths[chat] for chat in group)

    for chat in sorted(range(len(lengths)), key=lambda chat: -lengths[chat]):
        min(groups, key=total).append(chat)
    rising = sorted(groups, key=total)
    return [*rising[1::2], *rising[::2][::-1]]


def examples() -> list[dict[str, Tensor]]:
    """Return short inputs for tracing, which differ in every size."""
    shapes = ((5, 7), (1,), (4, 3, 6))
    return [packed_input([torch.arange(length) % 3 for length in lengths]) for lengths in shapes]
