"""How tokens are chosen and when an answer ends, from the `generate` keys and the model's generation_config.json."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from stagewise._compat.transformers import logits_processors
from stagewise.common.extras import library
from stagewise.config.schema import DEFAULT_NEW_TOKENS, GenerateSpec
from stagewise.config.typed import show
from stagewise.errors import StagewiseError, suggest
from stagewise.huggingface.library import first_line, listed
from stagewise.huggingface.source import PretrainedSource

FinishReason = Literal["stop", "length", "interrupted"]

# Each field of transformers' GenerationConfig is in one of these groups. A field that is in none is refused.
FOR_LOGITS = (
    *("sequence_bias", "repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "bad_words_ids"),
    *("encoder_no_repeat_ngram_size", "min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("remove_invalid_values", "exponential_decay_length_penalty", "suppress_tokens", "begin_suppress_tokens"),
    *("watermarking_config", "renormalize_logits"),
)
FOR_SAMPLING = ("top_k", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
FOR_ENDS = ("max_length", "max_time", "stop_strings", "eos_token_id", "bos_token_id", "decoder_start_token_id")
WITH_OWN_KEY = {"do_sample": "temperature", **{name: name for name in ("temperature", "top_p", "max_new_tokens")}}
# These other ways of decoding are refused, unless they have a value that switches them off.
SWITCHED_OFF_BY: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale"), (1,)),
    **dict.fromkeys(("penalty_alpha", "token_healing", "is_assistant"), (0,)),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers"), ()),
}
# These concern only speed, what is returned besides the tokens, or a way of decoding that is refused.
WITHOUT_EFFECT = (
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
    *("continuous_batching_config", "low_memory", "prefill_chunk_size", "pad_token_id", "transformers_version"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "use_mtp", "speculation_type"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "target_lookbehind"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "assistant_lookbehind"),
    "assistant_ensemble_weight",
)


def _decode_bytes(tokens: Sequence[int]) -> str:
    return bytes(tokens).decode(errors="replace")


@dataclass(frozen=True)
class Settings:
    """The settings of one call of the generator."""

    max_new_tokens: int
    temperature: float  # 0 is greedy
    top_p: float
    end_tokens: list[int]
    context_length: int
    config: dict[str, Any] | None = None  # fields of a GenerationConfig, for its processors; None for a model of bytes
    vocabulary: int = 256
    decoder_start: int | None = None  # only for an encoder-decoder
    max_length: int | None = None  # with the prompt
    max_seconds: float | None = None
    stop: Sequence[str] = ()  # an answer ends before these texts
    stop_strings: Any = None  # transformers' criteria, which end an answer after their text
    decode: Callable[[Sequence[int]], str] = _decode_bytes
    notes: Sequence[str] = ()  # for the user

    def decoder_prompt(self, prompt: list[int]) -> list[int]:
        """Return the tokens that the answer follows."""
        return prompt if self.decoder_start is None else [self.decoder_start]

    def most_tokens(self, prompt: list[int]) -> int:
        """Return the limit that the settings put on the length of this prompt's answer."""
        if self.max_length is None:
            return self.max_new_tokens
        return max(1, self.max_length - len(self.decoder_prompt(prompt)))

    def for_sampler(self, prompt: list[int]) -> dict[str, Any]:
        """Return the arguments of an answer's `Sampler`, as plain values."""
        if self.config is None:  # a model of bytes runs without transformers
            return {"temperature": self.temperature, "top_p": self.top_p}
        fields = dict(self.config)
        prompt = prompt if fields.keys() - set(FOR_SAMPLING) else prompt[:0]  # the last stage gets it only if need be
        if self.temperature:
            fields |= {"do_sample": True, "temperature": float(self.temperature), "top_p": float(self.top_p)}
        if not fields:
            return {}
        before = self.decoder_prompt(prompt)
        fields |= {"eos_token_id": self.end_tokens or None, "max_length": len(before) + self.most_tokens(prompt)}
        fields["decoder_start_token_id"] = self.decoder_start
        processing = {"fields": fields, "prompt": prompt, "start": len(before), "vocabulary": self.vocabulary}
        # The processors apply the temperature, so the sampler needs only to know whether to draw.
        return {"temperature": float(self.temperature > 0), "before": before, "processing": processing}

    def finish_reason(self, prompt: list[int], tokens: list[int], seconds: float) -> FinishReason | None:
        """Return why the answer ends with these tokens, or None if it goes on."""
        before = self.decoder_prompt(prompt)
        if tokens[-1] in self.end_tokens or (self.stop and any(map(self.decode(tokens).__contains__, self.stop))):
            return "stop"
        if self.stop_strings and self.stop_strings(torch.tensor([before + tokens]), None)[0]:
            return "stop"
        # A model of bytes is never full, since it reads only the last tokens that fit.
        is_full = self.config is not None and len(before) + len(tokens) >= self.context_length
        is_late = self.max_seconds is not None and seconds > self.max_seconds
        return "length" if is_full or is_late or len(tokens) >= self.most_tokens(prompt) else None

    def text(self, tokens: list[int], is_finished: bool = True) -> str:
        """Return an answer's text. An unfinished one leaves out what the next tokens may still change."""
        text = self.decode(tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens)
        if found := [place for place in map(text.find, self.stop) if place >= 0]:
            return text[: min(found)]
        if is_finished:
            return text
        text = text.rstrip("\ufffd")  # a character may take several tokens
        begun = [size for stop in self.stop for size in range(len(stop)) if text.endswith(stop[:size])]
        return text[: len(text) - max(begun, default=0)]


def settings_for_bytes(asked: GenerateSpec, context_length: int) -> Settings:
    if asked.config:
        raise StagewiseError("generate.config is for a model from transformers, and this one reads bytes. Drop it.")
    length = asked.max_new_tokens or DEFAULT_NEW_TOKENS
    return Settings(length, asked.temperature, asked.top_p or 1.0, [], context_length, stop=asked.stop)


def settings_for(
    asked: GenerateSpec, source: PretrainedSource, end_tokens: Iterable[int], strict: bool = True
) -> Settings:
    """Combine the `generate` keys with the model's own settings, and with the `end_tokens` that its data ends in.

    A way of decoding that stagewise lacks is refused. Without `strict`, one that only the model asks for is left out.
    """
    given = _fields(asked, source, strict)
    tokenizer, vocabulary = source.tokenizer, source.config.get_text_config().vocab_size
    if not all(type(token) is int and 0 <= token < vocabulary for token in listed(asked.config.get("eos_token_id"))):
        raise StagewiseError(
            f"generate.config.eos_token_id={show(asked.config['eos_token_id'])} must be the numbers of tokens, below "
            f"{vocabulary:,}. To end an answer at a text, set generate.stop."
        )
    spelled = [token for text, token in tokenizer.get_added_vocab().items() if text in asked.stop]
    config = {name: given[name] for name in FOR_LOGITS + (FOR_SAMPLING if asked.temperature else ()) if name in given}
    if "min_new_tokens" in config:
        config.pop("min_length", None)
    length = asked.max_new_tokens or given.get("max_new_tokens")
    start = given.get("decoder_start_token_id", given.get("bos_token_id"))
    settings = Settings(
        max_new_tokens=length or DEFAULT_NEW_TOKENS,
        temperature=asked.temperature,
        top_p=asked.top_p or given.get("top_p", 1.0),
        end_tokens=list(dict.fromkeys([*listed(given.get("eos_token_id")), *end_tokens, *spelled])),
        context_length=source.positions,
        config=config,
        vocabulary=vocabulary,
        decoder_start=start if source.task == "seq2seq_lm" else None,
        max_length=None if length else given.get("max_length"),
        max_seconds=given.get("max_time"),
        stop=asked.stop,
        decode=lambda tokens: source.template.decode(tokens, with_special=False),
        notes=_sampling_notes(given) if not asked.temperature else (),
    )
    try:  # so that a bad value is refused before the first prompt
        if arguments := settings.for_sampler([0]).get("processing"):
            logits_processors(**arguments)(torch.tensor([[0]]), torch.zeros(1, settings.vocabulary))
        settings.finish_reason([0], [0], 0.0)
        texts = given.get("stop_strings")
        return dataclasses.replace(settings, stop_strings=texts and library().StopStringCriteria(tokenizer, texts))
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise StagewiseError(
            f"{source.key}: transformers refuses its generation settings: {first_line(error)}\n"
            "Correct the setting with +generate.config.NAME=VALUE, or switch it off with null."
        ) from None


def _fields(asked: GenerateSpec, source: PretrainedSource, strict: bool) -> dict[str, Any]:
    """Return the fields that are set, with `generate.config` over the model's own."""
    names = [name for name in vars(library().GenerationConfig()) if not name.startswith("_")]
    for name, value in asked.config.items():
        if name not in names:
            raise StagewiseError(
                f"generate.config.{name}={show(value)}: there is no such setting. {suggest(name, names)}"
            )
        if name in WITH_OWN_KEY:
            raise StagewiseError(f"generate.config.{name}={show(value)}: set generate.{WITH_OWN_KEY[name]} instead.")
    merged = source.generation_config.to_dict() | dict(asked.config)
    given = {name: merged[name] for name in names if merged.get(name) is not None}
    known = {*FOR_LOGITS, *FOR_SAMPLING, *FOR_ENDS, *WITH_OWN_KEY, *WITHOUT_EFFECT}
    lacking = [
        name
        for name, value in given.items()
        if (name not in known and value not in SWITCHED_OFF_BY.get(name, ()))
        or (name, value) == ("cache_implementation", "quantized")
    ]
    if lacking := [name for name in lacking if strict or name in asked.config]:
        values = ", ".join(f"{name}={show(given[name])}" for name in lacking)
        where = "generate.config" if set(lacking) <= asked.config.keys() else f"The generation config of {source.key}"
        raise StagewiseError(
            f"{where} has {values}, which stagewise cannot do: it writes one answer for each prompt, a token at a "
            f"time. To go without, add {' '.join(f'++generate.config.{name}=null' for name in lacking)}."
        )
    return given


def _sampling_notes(given: dict[str, Any]) -> list[str]:
    if not given.get("do_sample"):
        return []
    key = f"generate.temperature={given.get('temperature', 1.0)}"
    return [f"Answers are greedy, though the model's own settings have do_sample. To sample as they say, add {key}."]
