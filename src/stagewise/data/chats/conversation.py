"""What a row means, whatever its format. Messages have the keys that transformers' chat templates read."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
REASONING = "reasoning_content"
TRAINED = "weight"  # a message's key, which is there only if the file says whether to train on the message
THINK, END_THINK = "<think>", "</think>"

Message = dict[str, Any]
Purpose = Literal["supervised", "dpo", "grpo", "generate"]


@dataclass(frozen=True)
class Chat:
    """A conversation, or else a plain text."""

    messages: list[Message] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: `tools`, `documents` and the row's own
    given: int = 0  # how many of the messages are the prompt, whoever speaks in them
    text: str | None = None
    segments: list[tuple[str, bool]] | None = None  # a plain text in pieces, and whether each is trained on
    is_wanted: bool = True  # false if the row is marked as not to be trained on


@dataclass(frozen=True)
class Pair:
    """A prompt with a better and a worse answer. The answers are texts if the prompt is one, and else messages."""

    prompt: Chat
    chosen: Any
    rejected: Any


@dataclass(frozen=True)
class Task:
    """A prompt whose answers are to be rewarded. `given` and `columns` are as the file has them."""

    prompt: Chat
    given: Any
    columns: dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    """A prompt and its tokens. `given` is its text, or its messages where it has several."""

    given: Any
    tokens: list[int]
    reference: str | None = None  # the file's answer, without its reasoning
    columns: dict[str, Any] = field(default_factory=dict)  # the rest of the row, for reward functions
    place: str = ""  # the file and the line, for messages


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return how many letters, tokens or messages both start with."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def shown(messages: list[Message]) -> Any:
    """Return a prompt as results show it: a lone message as its text."""
    return messages[0]["content"] if len(messages) == 1 else messages


def reference_of(answer: Message) -> str | None:
    return split_reasoning(answer["content"])[1].strip() or None


def split_reasoning(
    content: str, is_open: bool = False, tags: tuple[str, str] = (THINK, END_THINK)
) -> tuple[str | None, str]:
    """Return the reasoning that an answer starts with, and the rest.

    Reasoning lacks its opening tag where a prompt had that (`is_open`), and is then known by a closing tag that starts
    a line. Any other tag is only mentioned.
    """
    opening, closing = tags
    reasoning, closed, rest = content.partition(closing)
    if closed and reasoning.lstrip().startswith(opening):
        return reasoning.partition(opening)[2], rest
    if closed and opening not in reasoning and (is_open or reasoning.endswith("\n")):
        return reasoning, rest
    return None, content
