"""The auto classes by task, and small helpers, which this package's modules share."""

AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "text_classification": "AutoModelForSequenceClassification",
    "image_classification": "AutoModelForImageClassification",
    "seq2seq_lm": "AutoModelForSeq2SeqLM",
    "audio_classification": "AutoModelForAudioClassification",
}


def listed(tokens: int | list[int] | None) -> list[int]:
    """Return an `eos_token_id` as a list."""
    return tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
