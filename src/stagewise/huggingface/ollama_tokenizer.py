"""Makes Ollama split an exported model's prompts as its tokenizer does, as far as Ollama can be told to."""

import copy
import hashlib
import json
from pathlib import Path
from typing import Any

from stagewise.common.extras import library

# Ollama's converter knows a tokenizer by the SHA-256 of the regular expressions in its Split steps.
_KNOWN = (
    "d98f9631be1e9607a9848c26c1f9eac1aa9fc21ac6ba82a2fc0741af9780a48f",  # Llama 3
    "03df5c5863ad70781dcfdef491ead25140f895fe8010964be0daefe27be32b02",  # DeepSeek LLM
    "21cde974d587f0d54dc8d56b183cc1e6239600172035c68fbd6d4b9f8da0576e",  # DeepSeek Coder
    "1ff7f41064896984db5d1bb6ff64fa4bc29007d08c1b439e505b7392777a319e",  # Qwen2
    "00431aed57e696b747435f734d1e3b9b1bfd931a121fb5cac7129e97c181e9ba",  # Qwen3.5
)
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TRIAL = "user\nWhat's in the (old) \"blue\" box, 12 or 2024?\nI don't know - it's 3.50, so x_1 = f(y) + 100%! Grüße."
_REMEDY = "For the trained tokens, convert with llama.cpp, and make the Modelfile's first line FROM ./model.gguf."


def state_added_tokens(folder: Path, adds_start: bool) -> None:
    """Say in tokenizer_config.json which tokens go around a prompt. Ollama goes by that file alone."""
    file, wanted = folder / "tokenizer_config.json", {"add_bos_token": adds_start, "add_eos_token": False}
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    if changes := {name: value for name, value in wanted.items() if bool(settings.get(name)) != value}:
        file.write_text(json.dumps(settings | changes, indent=2, ensure_ascii=False), encoding="utf-8")


def state_splitting(folder: Path, tokenizer: Any) -> str | None:
    """Have Ollama choose the nearest way of splitting text that it knows, and return what may still differ."""
    if (folder / "tokenizer.model").exists():  # Ollama then uses SentencePiece, which splits nothing beforehand
        return None
    file = folder / "tokenizer.json"
    saved = json.loads(file.read_bytes()) if file.exists() else {}
    whole = saved.get("pre_tokenizer") or {}
    steps = whole.get("pretokenizers", [whole] if whole else [])
    # This step changes no token: its expression matches all of any text, and contiguous matches are joined again.
    marker = {"type": "Split", "pattern": {"Regex": _QWEN2}, "behavior": "Contiguous", "invert": False}
    own = [step for step in steps if step != marker]
    expressions = "".join(step["pattern"].get("Regex", "") for step in own if step["type"] == "Split")
    if "pretokenizers" in whole and hashlib.sha256(expressions.encode()).hexdigest() in _KNOWN:
        return None
    if expressions or not any(step["type"] == "ByteLevel" for step in own) or not _splits_like_qwen2(tokenizer):
        return f"Ollama's converter does not know this tokenizer, so Ollama may split texts differently. {_REMEDY}"
    saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [marker, *own]}
    file.write_text(json.dumps(saved, ensure_ascii=False), encoding="utf-8")
    return (
        "Ollama lacks this tokenizer's way of splitting text, and will use the nearest that it has. That differs at "
        f"blank lines, at indents and in names such as O'Sullivan. {_REMEDY}"
    )


def _splits_like_qwen2(tokenizer: Any) -> bool:
    """Tell whether Qwen2's expression gives the same tokens for plain lines, as it does if digits are never joined."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return False
    tokenizers, other = library("tokenizers"), copy.deepcopy(tokenizer.backend_tokenizer)
    steps = tokenizers.pre_tokenizers
    other.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(_QWEN2), "isolated"), steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    return other.encode(_TRIAL).ids == tokenizer.backend_tokenizer.encode(_TRIAL).ids
