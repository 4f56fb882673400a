"""Cuts a run of tokens into consecutive windows. The target is the input, one token later."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagewise.config.schema import Count
from stagewise.config.typed import convert
from stagewise.data.pretrained_input import Processor
from stagewise.data.samples import Array, Samples
from stagewise.errors import StagewiseError, counted

_OF_BYTES, _OF_TOKENS = 64, 512
_FEWEST_WINDOWS = 10


def fitting_length(count: int, processor: Processor | None, trained: int | None) -> int:
    """Return the default window for `count` tokens: that of training, or else one that suits the model and the text."""
    if processor is None:
        return _OF_BYTES
    if trained:
        return max(1, min(trained, count - 1))
    # A short text gets shorter windows, so that some can be held out, and little is left over.
    shorter = max((count - 1) // _FEWEST_WINDOWS, min(_OF_BYTES, (count - 1) // 2), 1)
    return min(_OF_TOKENS, processor.max_length, shorter)


class TokenWindows:
    """Cuts tokens into samples of `data.length`. Tokens are UTF-8 bytes, unless the model has a tokenizer."""

    def __init__(self, length: int, processor: Processor | None) -> None:
        self._length, self._processor = convert(Count, length, "data.length"), processor
        if processor and length > processor.max_length:
            raise StagewiseError(
                f"data.length={length} is more than the model can take. Use {processor.max_length} or less."
            )

    def count(self, tokens: Array, source: object) -> int:
        if len(tokens) <= self._length:
            raise StagewiseError(
                f"{source} holds {counted(len(tokens), 'token')}, but one sample of data.length={self._length} needs "
                f"{self._length + 1}. Add text, or lower data.length."
            )
        return (len(tokens) - 1) // self._length

    def samples(self, tokens: Array, rows: Array, fitted: dict[str, Any] | None = None) -> Samples:
        length, processor = self._length, self._processor

        def read(rows: Array) -> tuple[Any, Tensor]:
            windows = torch.from_numpy(tokens[rows[:, None] * length + np.arange(length + 1)]).long()
            return [{"input_ids": ids} for ids in windows[:, :-1]] if processor else windows[:, :-1], windows[:, 1:]

        facts = {"length": length} if processor else {"length": length, "vocabulary": 256, "outputs": 256}
        return Samples(rows, read, facts, fitted)
