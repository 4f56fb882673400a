"""Chooses an answer's tokens from the logits, where the last stage is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise._compat.transformers import logits_processors
from stagewise.common.seeding import derive_seed
from stagewise.errors import StagewiseError

_LIKELY = 1e-4  # most draws fall on a token with this probability or more, and those are few enough to sort quickly


class Sampler:
    """Serves one answer. Its random numbers come from `seed_words`, so no device or other answer changes a choice."""

    def __init__(
        self,
        seed_words: Sequence[object],
        temperature: float = 0.0,
        top_p: float = 1.0,
        before: Sequence[int] = (),
        processing: dict[str, Any] | None = None,
    ) -> None:
        """`processing` describes transformers' logits processors, which read the tokens `before` the answer too."""
        self._seed_words, self._temperature, self._top_p = seed_words, temperature, top_p
        self._tokens, self._start = list(before), len(before)
        self._processors = logits_processors(**processing) if processing else None
        self.is_greedy = not (temperature or self._processors)  # its choice is simply the largest logit

    def choose(self, logits: Tensor) -> int:
        if self._processors:
            logits = self._processors(torch.tensor([self._tokens], dtype=torch.long), logits[None])[0]
        if self._temperature:
            number = derive_seed(*self._seed_words, len(self._tokens) - self._start) / 2**32
            token = draw((logits.double() / self._temperature).softmax(0), number, self._top_p)
        else:
            token = int(logits.argmax())
        self._tokens.append(token)
        return token


def draw(shares: Tensor, number: float, top_p: float = 1.0) -> int:
    """Return the token at which the probabilities, largest first, add up to `number`, which lies in [0, 1)."""
    tokens = (shares >= _LIKELY).nonzero()[:, 0]
    is_enough = top_p == 1 and shares[tokens].sum() > number
    tokens = tokens if is_enough else torch.arange(len(shares))
    ranked, order = shares[tokens].sort(descending=True, stable=True)
    sums = ranked.masked_fill(ranked.cumsum(0) - ranked >= top_p, 0).cumsum(0)
    if not sums[-1] > 0:
        raise StagewiseError(
            "no token can be drawn, since the probabilities are NaN. Look for NaN in the weights, for an overflow "
            "under trainer.precision=fp16, and for generation settings that forbid every token."
        )
    place = torch.searchsorted(sums, number if is_enough else number * float(sums[-1]))
    return int(tokens[order[place.clamp(max=len(order) - 1)]])
