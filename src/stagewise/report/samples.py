"""Words the answers that a model gives to held-out prompts, for the terminal and the page."""

import textwrap
from collections.abc import Sequence
from typing import Any

from stagewise.errors import counted, printable

Sample = dict[str, Any]  # a line of samples.jsonl
_USUAL = ("step", "prompt", "text", "reference", "finish_reason")
_LINE_LETTERS = 200


def shown_prompt(sample: Sample) -> str:
    """Return the prompt's text, or that of a conversation's last message."""
    if isinstance(prompt := sample["prompt"], str):
        return prompt
    return "\N{HORIZONTAL ELLIPSIS} " * (len(prompt) > 1) + str(prompt[-1].get("content"))


def shown_answer(sample: Sample) -> str:
    return sample["text"] + (" [cut off]" if sample["finish_reason"] == "length" else "")


def shown_scores(sample: Sample) -> str:
    """Return the numbers that the objective has added, as a reward."""
    return "  ".join(f"{name} {value:.4g}" for name, value in sample.items() if name not in _USUAL)


def for_terminal(samples: Sequence[Sample], when: str) -> str:
    lines = [f"{when}{counted(len(samples), 'sample')}:"]
    for sample in samples:
        parts = {
            "prompt": shown_prompt(sample),
            "answer": shown_answer(sample),
            "reference": sample["reference"],
            "scores": shown_scores(sample) or None,
        }
        lines += [f"{name:<10} {_one_line(text)}" for name, text in parts.items() if text is not None]
    return "\n".join([lines[0], textwrap.indent("\n".join(lines[1:]), "  ")])


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return printable(line if len(line) <= _LINE_LETTERS else f"{line[: _LINE_LETTERS - 45]} ... {line[-40:]}")
