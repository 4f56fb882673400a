"""Recognises a row's format by its keys. A key whose value is null counts as absent, as in Parquet."""

import re
from collections.abc import Mapping
from typing import Any

from stagewise.data.chats.columns import Columns
from stagewise.data.chats.conversation import (
    ASSISTANT,
    REASONING,
    SYSTEM,
    TRAINED,
    USER,
    Chat,
    Message,
    Pair,
    Purpose,
    Task,
    shared_start,
)
from stagewise.data.chats.messages import flag_of, read_messages, read_tools, text_in, text_turn
from stagewise.data.chats.values import check_nested, objects_in, parsed, present, short, text_of
from stagewise.errors import StagewiseError, listing

_LISTS = ("messages", "conversations", "conversation", "contents")
_ANSWERS = ("completion", "output", "response")
_SYSTEMS = ("system", "system_prompt", "system_instruction", "systemInstruction")
_OF_APIS = ("parallel_tool_calls", "tool_choice", "temperature", "top_p", "top_k", "stream")  # no template reads them
_OF_PAIRS = re.compile(r"(chosen|rejected)[-_](score|rating|reward)|(score|rating|reward)[-_](chosen|rejected)")
_GIVEN_TO_REWARDS = ("prompts", "completions", "completion_ids")
_KINDS = {
    "supervised": "a text or a conversation to imitate",
    "dpo": "a pair of a `chosen` and a `rejected` answer",
    "grpo": "a `prompt` with no answer",
}


def understand(given: Any, columns: Columns, purpose: Purpose = "supervised") -> Chat | Pair | Task:
    """Return what the row means: a `Pair` for dpo, a `Task` for grpo, and for generating whichever it is."""
    if not isinstance(given, Mapping):
        raise StagewiseError(f"a row must be an object with keys such as `messages`, but this is {short(given)}.")
    row = columns.of_row(given)
    check_nested(row, "it")
    if "preferred_output" in row and isinstance(row.get("input"), Mapping):  # OpenAI's preference rows
        row |= present(row.pop("input"))
        row |= {"chosen": row.pop("preferred_output"), "rejected": row.pop("non_preferred_output", None)}
    kind = _kind(row)
    if purpose == "grpo" and kind == "supervised" and "prompt" in row:
        kind = "grpo"  # its answer is a column like any other
    if purpose not in (kind, "generate") and (purpose, kind) != ("supervised", "grpo"):
        pair = f" To read the rest of it, add {columns.ignoring('chosen', 'rejected')}." if kind == "dpo" else ""
        raise StagewiseError(
            f"this is {_KINDS[kind]}, but objective={purpose} needs {_KINDS[purpose]}. Use objective={kind}."
            + (pair if any(key in row for key in (_LISTS if purpose == "supervised" else ("prompt",))) else "")
        )
    reader = _Row(row, columns)
    if kind == "dpo":
        return reader.pair()
    return reader.task(purpose) if kind == "grpo" and purpose != "supervised" else reader.chat(kind)


def _kind(row: Mapping[str, Any]) -> str:
    if "chosen" in row and "rejected" in row:
        return "dpo"
    if any(key in row for key in (*_LISTS, "instruction", "segments", "text")):
        return "supervised"
    if "prompt" in row:
        return "supervised" if any(key in row for key in _ANSWERS) else "grpo"
    if "input" in row and "output" in row:
        return "supervised"
    raise StagewiseError(
        f"its keys ({listing(row, most=8) or 'none'}) are of no known format. Give it `messages`, `conversations`, "
        "`instruction` and `output`, `prompt` and `completion`, or `text`. Or say which key is which, as "
        "'data.columns={prompt: question, completion: answer}', and name those to leave out in data.ignore_columns."
    )


class _Row:
    """Takes keys out of a row as it reads them, so that it can refuse what is left."""

    def __init__(self, row: dict[str, Any], columns: Columns) -> None:
        self._left, self._columns = {key: value for key, value in row.items() if key not in _OF_APIS}, columns
        self._takes_context = not any(key in row for key in (*_LISTS, "context", "chosen")) and not isinstance(
            row.get("prompt"), list
        )

    def chat(self, kind: str) -> Chat:
        left, is_wanted = self._left, self._is_wanted()
        has_answer = any(key in left for key in (*_LISTS, *_ANSWERS))
        if "segments" in left:
            return self._finished(Chat(segments=self._segments(), is_wanted=is_wanted), "text")
        if "text" in left and not has_answer:
            is_answer = any(key in left for key in ("prompt", "instruction"))
            advice = " If `text` is the answer, add 'data.columns={completion: text}'." if is_answer else ""
            return self._finished(Chat(text=text_of(left.pop("text"), "`text`"), is_wanted=is_wanted), "text", advice)
        is_whole = any(key in left for key in _LISTS)
        keys = ("completion",) if is_whole else _ANSWERS
        has_history = "history" in left  # its answers are trained too, as in LLaMA-Factory
        prompt = self._prompt()
        answer = next((self._turns(ASSISTANT, key) for key in keys if key in left), [])
        given = 0 if has_history or (is_whole and not answer) else len(prompt)
        chat = Chat([*prompt, *answer], self._variables(), given, is_wanted=is_wanted)
        advice = " To reward a model's own answers, use objective=grpo." if kind == "grpo" else ""
        return self._finished(chat, self._vacant_key(prompt) if has_answer else "completion", advice)

    def pair(self) -> Pair:
        left = self._left
        for key in [key for key in left if _OF_PAIRS.fullmatch(key)]:
            del left[key]
        if left.get("messages") == left["chosen"]:
            del left["messages"]
        is_text = all(isinstance(left.get(key, ""), str) for key in ("prompt", "chosen", "rejected"))
        if is_text and not any(key in left for key in (*_LISTS, *_SYSTEMS, "instruction", "history", "tools")):
            return self._text_pair()
        chosen, rejected = (self._turns(ASSISTANT, key) for key in ("chosen", "rejected"))
        shared = shared_start(chosen[:-1], rejected[:-1])
        if shared and left.get("prompt") in [message["content"] for message in chosen[:shared]]:
            del left["prompt"]
        prompt = self._prompt()
        prompt += chosen[len(prompt) if chosen[: len(prompt)] == prompt else 0 : shared]
        chat = self._finished(Chat(prompt, self._variables()), self._vacant_key(prompt))
        if not prompt or any(not answer or answer[shared]["role"] != ASSISTANT for answer in (chosen, rejected)):
            raise StagewiseError(
                "`chosen` and `rejected` must each be the assistant's answer to one and the same prompt."
            )
        return Pair(chat, chosen[shared:], rejected[shared:])

    def _text_pair(self) -> Pair:
        chosen, rejected = self._left.pop("chosen"), self._left.pop("rejected")
        vacant = "system" if "prompt" in self._left else "prompt"
        if (prompt := self._left.pop("prompt", None)) is None:  # TRL's rule, by which an answer starts with its space
            prompt = chosen[: shared_start(chosen, rejected)]
            prompt = prompt[:-1] if prompt in (chosen, rejected) else prompt.removesuffix(" ")
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        return Pair(self._finished(Chat(text=prompt), vacant), chosen, rejected)

    def task(self, purpose: Purpose) -> Task:
        given = self._left["prompt"]
        columns = {key: value for key, value in self._left.items() if key != "prompt"}
        if purpose != "generate" and (taken := [key for key in _GIVEN_TO_REWARDS if key in columns]):
            raise StagewiseError(
                f"rewards get their own `{taken[0]}`. Rename that key, or add {self._columns.ignoring(*taken)}."
            )
        if purpose == "generate":
            return Task(Chat(self._prompt(), self._variables()), given, columns)
        if not isinstance(given, list) and columns.keys().isdisjoint(_SYSTEMS):  # as TRL, with no template
            return Task(Chat(text=text_of(given, "`prompt`")), given, columns)
        return Task(Chat(self._with_system(self._turns(USER, "prompt")), self._variables()), given, columns)

    def _prompt(self) -> list[Message]:
        left = self._left
        if key := next((key for key in _LISTS if key in left), None):
            return self._with_system(read_messages(left.pop(key), key, self._columns))
        history, lead = self._history(), "instruction" if "instruction" in left else "prompt"
        if isinstance(left.get(lead), list):
            return self._with_system([*history, *self._turns(USER, lead)])
        parts = [text_of(left.pop(key), f"`{key}`") for key in (lead, "input", "context") if key in left]
        question = [{"role": USER, "content": "\n\n".join(filter(None, parts))}] if parts else []
        return self._with_system([*history, *question])

    def _history(self) -> list[Message]:
        history = parsed(self._left.pop("history", None), "`history`") or []
        if not (isinstance(history, list) and all(isinstance(turns, list) and len(turns) == 2 for turns in history)):
            return read_messages(history, "history", self._columns)
        return [
            text_turn(role, text_of(text, "a turn of `history`"), self._columns)
            for turns in history
            for role, text in zip((USER, ASSISTANT), turns, strict=True)
        ]

    def _with_system(self, messages: list[Message]) -> list[Message]:
        keys = [key for key in _SYSTEMS if key in self._left]
        texts = [text for key in keys if (text := text_in(self._left.pop(key), f"`{key}`"))]
        if not texts:
            return messages
        has_own = bool(messages) and messages[0]["role"] == SYSTEM
        texts += [messages[0]["content"]] if has_own else []
        return [{"role": SYSTEM, "content": "\n\n".join(filter(None, dict.fromkeys(texts)))}, *messages[has_own:]]

    def _turns(self, role: str, key: str) -> list[Message]:
        if isinstance(value := self._left.pop(key), list | Mapping):
            return read_messages(value, key, self._columns)
        reasoning = self._left.pop(REASONING, "") if key in _ANSWERS else ""
        return [text_turn(role, text_of(value, f"`{key}`"), self._columns, text_of(reasoning, f"`{REASONING}`"))]

    def _segments(self) -> list[tuple[str, bool]]:
        """Read Axolotl's rows that need no template, in which each piece of text says whether it is trained on."""
        return [
            (text_of(segment.get("text"), "a segment's `text`"), flag_of(segment.get("label"), "a segment's `label`"))
            for segment in objects_in(self._left.pop("segments"), "`segments`")
        ]

    def _variables(self) -> dict[str, Any]:
        left = self._left
        own = parsed(left.pop("chat_template_kwargs", None), "`chat_template_kwargs`") or {}
        if not isinstance(own, Mapping):
            raise StagewiseError(f"`chat_template_kwargs` must be an object, but is {short(own)}.")
        tools = [tool for key in ("tools", "functions") for tool in read_tools(left.pop(key, None), key)]
        documents = objects_in(left.pop("documents", None), "`documents`")
        return present({"tools": tools or None, "documents": documents or None}) | present(own)

    def _is_wanted(self) -> bool:
        """Read the row's own marks. A `label` that is no truth value, or that a plain text has, is a class."""
        left, is_text = self._left, "text" in self._left and "completion" not in self._left
        marks = [left.pop(key) for key in ("label", "kto_tag") if isinstance(left.get(key), bool) and not is_text]
        return all([*marks, flag_of(left.pop(TRAINED, 1), f"its `{TRAINED}`")])

    def _vacant_key(self, prompt: list[Message]) -> str:
        """Return a key under which more of the prompt would be read."""
        if not any(message["role"] == USER for message in prompt):
            return "prompt"
        return "context" if self._takes_context else "system"

    def _finished(self, chat: Chat, vacant_key: str, advice: str = "") -> Chat:
        contents = [own["content"].strip() for own in chat.messages if own["role"] in (USER, ASSISTANT)]
        left = {key: value for key, value in self._left.items() if not _repeats(key, value, contents)}
        self._columns.refuse_unread(left, "it", vacant_key, advice)
        return chat


def _repeats(key: str, value: Any, contents: list[str]) -> bool:
    """Return whether a key only repeats the messages, as UltraChat's `prompt` and Alpaca's `text` do."""
    if not isinstance(value, str) or not contents:
        return False
    if key == "text":
        return all(part.strip() in value for content in contents for part in content.split("\n\n"))
    return value.strip() in contents
