"""Renders each turn of a chat as the prompt that generating would see, and the text that it would produce.

A template renders finished chats, and those differ from what was generated: it may strip reasoning, or add to the
generation prompt what no finished turn has. So each shape of chat is first rendered with made-up words. They show what
the template leaves out, and where an answer starts.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stagewise.data.chats.conversation import (
    ASSISTANT,
    END_THINK,
    REASONING,
    SYSTEM,
    THINK,
    TRAINED,
    USER,
    Chat,
    Message,
    split_reasoning,
)
from stagewise.data.chats.tokens import INLINED, JOINED_SYSTEM, UNTHOUGHT
from stagewise.errors import StagewiseError
from stagewise.huggingface.template_dialect import ANSWER, NAME, OTHER, SWITCHES, Dialect, shared_length, word
from stagewise.huggingface.turn_ends import TurnEnd

_EMPTY_REASONING = re.compile(rf"\s*({THINK}\s*)?{END_THINK}\s*")
_MOST_SHAPES, _MOST_CHECKED_TURNS = 10_000, 200
_FIX = "Give a template that has it with data.template, or change the row."


@dataclass(frozen=True)
class Grammar:
    """What all chats share under one template. `escape` breaks the control tokens in a value from the given role."""

    dialect: Dialect
    escape: Callable[[Any, str], Any]
    end: Callable[[Message], TurnEnd]
    settings: dict[str, Any]  # data.template_kwargs
    reads: Callable[[str], bool]
    checked: set[object] = field(default_factory=set)  # the shapes of which the template leaves nothing out


@dataclass(frozen=True)
class _Reasoned:
    """An answer with reasoning, taken apart for a template that would strip it."""

    text: str  # the reasoning in its tags, as it is generated
    content: str  # the rest of the answer's text
    is_empty: bool


class Turns:
    """One chat under one template. Numbers are those of the chat's messages, and `counts` notes what was changed."""

    def __init__(self, chat: Chat, grammar: Grammar, counts: Counter[str]) -> None:
        self._grammar, self._dialect, self._counts = grammar, grammar.dialect, counts
        variables = {
            key: grammar.escape(value, SYSTEM if key == "tools" else "") for key, value in chat.variables.items()
        }
        switches = grammar.settings | variables
        self._switches = {name: switches.get(name) for name in SWITCHES if grammar.reads(name)}
        self._variables, self._reasoned = variables, dict[int, _Reasoned]()
        messages = [self._escaped(number, message) for number, message in enumerate(chat.messages)]
        self._messages, self._variables = self._dialect.translate(messages, variables)
        self._shift, self._checked_to = len(self._messages) - len(messages), 0
        counts[JOINED_SYSTEM] += self._shift < 0

    def prompt(self, number: int) -> str:
        """Return the prompt from which this message would be generated."""
        history = self._messages[: number + self._shift]
        text = self._render(history, True)
        self._check(history, None)
        # Turns that are only context must not be lost either.
        for earlier in range(self._checked_to, min(len(history), _MOST_CHECKED_TURNS)):
            if history[earlier]["role"] == ASSISTANT and any(own["role"] == USER for own in history[:earlier]):
                self._check(history[:earlier], None)
                reasoned = self._reasoned.get(earlier - self._shift)  # only their reasoning may be
                self._check(history[:earlier], history[earlier] | ({"content": reasoned.content} if reasoned else {}))
        self._checked_to = len(history)
        return text

    def whole(self, number: int) -> str:
        """Return the messages before this one, as a finished chat."""
        return self._render(self._messages[: number + self._shift], False)

    def before_next_turn(self, number: int) -> str:
        """Return what stands before this message's text, in a chat that goes on."""
        history = self._messages[: number + self._shift + 1]
        return self._render([*history[:-1], history[-1] | {"content": OTHER}], True).partition(OTHER)[0]

    def answer(self, number: int, prompt: str) -> tuple[str, str]:
        """Return what is generated after the prompt, with its end token, and what the template writes after that."""
        history, message = self._messages[: number + self._shift], self._messages[number + self._shift]
        opening, closing = self._dialect.reasoning_tags if number in self._reasoned else self._dialect.inline_tags
        reasoning = ""
        if reasoned := self._reasoned.get(number):
            ending = prompt[-100:].rstrip()
            is_closed = ending.endswith(END_THINK) or (ending.endswith(closing.strip()) and opening.strip() in ending)
            rest = {key: value for key, value in message.items() if key != REASONING} | {"content": reasoned.content}
            if not self._may_reason(history, is_closed, reasoned):
                message = rest
            elif not self._starts_with_reasoning(history, _stand_in_answer(message, (opening, closing))):
                message, reasoning = rest, reasoned.text
        text = self._render([*history, message], False)
        self._check(history, message)
        text = text[len(prompt) :] if text.startswith(prompt) else self._after(_stand_ins(history), message)
        if not (reasoned and message["content"] != reasoned.content):
            self._check_text(history, message, text)
        if reasoning:
            text = text[empty.end() :] if (empty := _EMPTY_REASONING.match(text)) else text
            text = text[: len(text) - len(text.lstrip())] + reasoning + text.lstrip()
        return self._grammar.end(message).cut(_after_opening(prompt[-100:], text, opening.strip(), closing.strip()))

    def _escaped(self, number: int, message: Message) -> Message:
        """Return the message with its text escaped, and its reasoning where the template looks for it."""
        role, escape = message["role"], self._grammar.escape
        escaped = {key: escape(value, role) for key, value in message.items() if key != TRAINED}
        own_tags = self._dialect.inline_tags
        tags = own_tags if role == ASSISTANT and own_tags[1] in message["content"] else (THINK, END_THINK)
        if role != ASSISTANT or not (REASONING in message or tags[1] in message["content"]):
            return escaped
        is_open = self._dialect.trial([], True, **self._variables).rstrip().endswith(tags[0])
        inline, content = split_reasoning(message["content"], is_open, tags)
        if inline is None and REASONING not in message:
            return escaped
        given = message.get(REASONING, "")
        both = dict.fromkeys(filter(str.strip, (given, (inline or "").strip("\n"))))
        reasoning, answer = escape("\n\n".join(both), role), content if inline is None else content.lstrip()
        rest = {key: value for key, value in escaped.items() if key != REASONING} | {"content": escape(answer, role)}
        opening, closing = self._dialect.reasoning_tags
        if inline is None or given or opening.strip() != tags[0]:
            text = opening + reasoning + closing
        else:
            text = tags[0] + escape(inline, role) + tags[1] + content[: len(content) - len(answer)]
        self._reasoned[number] = _Reasoned(text, rest["content"], not reasoning)
        if self._dialect.has_reasoning:
            return rest | {REASONING: reasoning} if reasoning else rest
        self._counts[INLINED] += bool(given)
        return rest | {"content": text + rest["content"]}

    def _starts_with_reasoning(self, history: list[Message], stand_in: Message) -> bool:
        """Return whether the template shows the answer's reasoning, and does so before its calls."""
        return OTHER in self._after(_stand_ins(history), stand_in).partition(NAME)[0]

    def _may_reason(self, history: list[Message], is_closed: bool, reasoned: _Reasoned) -> bool:
        """Return whether the prompt lets the model reason. Refuse reasoning that the user has not chosen to lose."""
        if False in self._switches.values():
            self._counts[UNTHOUGHT] += not reasoned.is_empty
            return False
        short, unset = _stand_ins(history), [name for name, value in self._switches.items() if value is None]
        off = [name for name in unset if self._render(short, True, **{name: True}) != self._render(short, True)]
        if (off or is_closed) and not reasoned.is_empty:
            switch = f"Add 'data.template_kwargs={{{off[0]}: true}}'" if off else "Give another with data.template"
            raise StagewiseError(
                f"an answer has reasoning, but the chat template prompts the model to answer without any. {switch}, or "
                f"leave the reasoning out with 'data.ignore_columns=[{REASONING}]'."
            )
        return not (off or is_closed)

    def _after(self, history: list[Message], answer: Message) -> str:
        """Return an answer as it is rendered after a history of made-up words, without what the prompt has already."""
        prompt, text = self._render(history, True), self._render([*history, answer], False)
        last = word(_slot(len(history) - 1))
        if last in prompt and last in text:  # earlier turns may be rendered differently in the two
            prompt, text = prompt.rpartition(last)[2], text.partition(last)[2]
        if text.startswith(prompt):
            return text[len(prompt) :]
        plain = self._render([*history, {"role": ASSISTANT, "content": ANSWER}], False).rpartition(ANSWER)[0]
        start = shared_length(text, plain.partition(last)[2] or plain)
        if prompt.rstrip().endswith(THINK) and text[:start].rstrip().endswith(END_THINK):
            start = text.rindex(END_THINK, 0, start)
        return text[start:]

    def _check(self, history: list[Message], answer: Message | None) -> None:
        """Check a prompt, or the answer to it, unless one of the same shape has passed."""
        messages = [*history, answer] if answer else history
        shapes = [(own["role"], bool(own["content"]), len(own.get("tool_calls", ()))) for own in messages]
        shape, checked = hash((*shapes, answer is None, *self._variables)), self._grammar.checked
        if shape in checked:
            return
        if answer:
            self._check_answer(history, answer)
        else:
            self._check_prompt(history)
        if len(checked) < _MOST_SHAPES:
            checked.add(shape)

    def _check_prompt(self, history: list[Message]) -> None:
        """Refuse a prompt that lacks a message since the last answer. Earlier ones a template may rewrite."""
        text = self._render(_stand_ins(history), True)
        for number, message in reversed(list(enumerate(history))):
            if message["role"] == ASSISTANT:
                return
            if message["content"] and word(_slot(number)) not in text:
                raise StagewiseError(
                    f"the chat template leaves out turn {number - self._shift + 1} ({message['role']}). {_FIX}"
                )

    def _check_answer(self, history: list[Message], message: Message) -> None:
        *before, answer = _stand_ins([*history, {key: message[key] for key in message if key != REASONING}])
        text, name = self._render([*before, answer], False), f"turn {len(history) - self._shift + 1}"
        if any(call.get("function", call)["name"] not in text for call in answer.get("tool_calls", ())):
            raise StagewiseError(f"the chat template leaves out a tool call of {name}. {_FIX}")
        if answer["content"] not in text:
            raise StagewiseError(f"the chat template leaves out the text of {name}. {_FIX}")

    def _check_text(self, history: list[Message], message: Message, rendered: str) -> None:
        """Refuse an answer that the template shortens, as by a tag that only the real text has."""
        content = message["content"]
        if content.strip() in rendered:
            return
        texts = (self._after(_stand_ins(history), message | {"content": own}) for own in (content, ANSWER))
        real, made_up, written = (len("".join(text.split())) for text in (*texts, content))
        if real < made_up - len(ANSWER) + written:
            turn = len(history) - self._shift + 1
            raise StagewiseError(f"the chat template leaves out a part of the text of turn {turn}. {_FIX}")

    def _render(self, messages: list[Message], with_prompt: bool, **variables: Any) -> str:
        return self._dialect.render(messages, with_prompt, self._variables | variables)


def _after_opening(prompt: str, answer: str, opening: str, closing: str) -> str:
    """Fit an answer to a prompt that ends in a tag of the reasoning, which the answer must not repeat or leave open."""
    if prompt.rstrip().endswith(END_THINK) and (empty := _EMPTY_REASONING.match(answer)):
        return answer[empty.end() :]
    if not prompt.rstrip().endswith(opening):
        return answer
    if answer.lstrip().startswith(opening):
        answer = answer.lstrip().removeprefix(opening)
        return answer.removeprefix(prompt[len(prompt.rstrip()) :])
    if closing in answer:
        return answer
    return (f"\n{closing}\n\n" if prompt.endswith(f"{THINK}\n") else closing) + answer


def _slot(number: int) -> int:
    return 100 * (number + 1)


def _stand_ins(messages: list[Message]) -> list[Message]:
    """Return the messages with a made-up word for each text and each call's name."""
    made: list[Message] = []
    for number, message in enumerate(messages):
        own: Message = message | {"content": word(_slot(number)) if message["content"] else ""}
        made.append(own)
        own |= {REASONING: "?"} if REASONING in own else {}
        if calls := own.get("tool_calls"):
            own["tool_calls"] = [_renamed(call, word(_slot(number) + n)) for n, call in enumerate(calls, 1)]
    return made


def _renamed(call: dict[str, Any], name: str) -> dict[str, Any]:
    return call | {"function": call["function"] | {"name": name}} if "function" in call else call | {"name": name}


def _stand_in_answer(message: Message, tags: tuple[str, str]) -> Message:
    """Return the answer with the word `OTHER` as its reasoning, in the place where it has its own."""
    if calls := message.get("tool_calls"):
        message = message | {"tool_calls": [_renamed(call, NAME) for call in calls]}
    if REASONING in message:
        return message | {REASONING: OTHER, "content": message["content"] and ANSWER}
    return message | {"content": OTHER.join(tags) + ANSWER}
