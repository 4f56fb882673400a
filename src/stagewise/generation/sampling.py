"""The settings of generating, and the sampler that applies them where the last stage is."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stagewise._compat.transformers import logits_processors
from stagewise.common.seeding import derive_seed
from stagewise.config.schema import GenerateSpec
from stagewise.huggingface.source import PretrainedSource

_FOR_LOGITS = (
    *("repetition_penalty", "no_repeat_ngram_size", "min_length", "min_new_tokens", "bad_words_ids"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
)


@dataclass(frozen=True)
class Settings:
    """The settings of one call of the generator. They are plain values, since the last stage gets them too."""

    max_new_tokens: int
    temperature: float  # 0 is greedy
    top_p: float
    end_tokens: list[int]
    context_length: int
    config: dict[str, Any] | None = None  # the fields of a GenerationConfig; None for a model of bytes
    decoder_start: int | None = None  # only for an encoder-decoder


def settings_for(asked: GenerateSpec, source: PretrainedSource, has_template: bool) -> Settings:
    """Combine the `generate` keys with a pretrained model's generation_config.json."""
    config = source.generation_config
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if has_template and source.template.is_plain:
        ends = [*ends, source.template.end_token]
    ends = [token for token in ends if token is not None]
    fields = {name: value for name in _FOR_LOGITS if (value := getattr(config, name)) is not None}
    start = config.decoder_start_token_id if source.task == "seq2seq_lm" else None
    return Settings(asked.max_new_tokens, asked.temperature, asked.top_p, ends, source.positions, fields, start)


class Sampler:
    """Serves one answer. Its random numbers come from `seed_words`, so no device or other answer changes a choice."""

    def __init__(self, model: Any, settings: Settings, prompt: list[int], seed_words: list[object]) -> None:
        self._settings, self._seed_words = settings, seed_words
        self._tokens = list(prompt) if settings.decoder_start is None else [settings.decoder_start]
        self._start = len(self._tokens)
        self._processors = None
        if settings.config is not None:
            fields = settings.config | {"eos_token_id": settings.end_tokens or None}
            fields["max_length"] = self._start + settings.max_new_tokens
            if settings.temperature:
                fields |= {"do_sample": True, "temperature": float(settings.temperature), "top_p": settings.top_p}
            self._processors = logits_processors(model, fields, self._start, torch.tensor([prompt]))

    def choose(self, logits: Tensor) -> int:
        temperature, top_p = self._settings.temperature, self._settings.top_p
        if self._processors:
            logits = self._processors(torch.tensor([self._tokens]), logits.cpu()[None])[0]
        if not temperature:
            token = int(logits.argmax())
        else:
            number = derive_seed(*self._seed_words, len(self._tokens) - self._start) / 2**32
            # A model of bytes runs without transformers, whose processors have otherwise applied these two.
            token = draw(logits, number, temperature, top_p) if self._processors is None else draw(logits, number)
        self._tokens.append(token)
        return token


def draw(logits: Tensor, number: float, temperature: float = 1.0, top_p: float = 1.0) -> int:
    """Return the token at which the probabilities, largest first, add up to `number`, which lies in [0, 1)."""
    shares, tokens = (logits.cpu().double() / temperature).softmax(0).sort(descending=True, stable=True)
    sums = shares.masked_fill(shares.cumsum(0) - shares >= top_p, 0).cumsum(0)
    return int(tokens[torch.searchsorted(sums, number * sums[-1])])
