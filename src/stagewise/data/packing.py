"""Lays sequences end to end, as the input of a model that huggingface/packed.py has prepared.

input_ids, position_ids   [1, tokens]; a token's position is that in its sequence
spans                     a row for each run of tokens, with the fields of `Span` in huggingface/kv_cache.py
scored                    the places whose next token is wanted
"""

from collections.abc import Sequence

import torch
from torch import Tensor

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


def examples() -> list[dict[str, Tensor]]:
    """Return short inputs for tracing, which differ in every size."""
    shapes = ((5, 7), (1,), (4, 3, 6))
    return [packed_input([torch.arange(length) % 3 for length in lengths]) for lengths in shapes]
