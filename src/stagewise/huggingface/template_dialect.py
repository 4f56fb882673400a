"""Finds out in which form a chat template takes messages, by rendering small chats and looking for their words."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stagewise.data.chats.conversation import ASSISTANT, END_THINK, REASONING, SYSTEM, THINK, TOOL, USER, Message
from stagewise.data.chats.values import as_json
from stagewise.errors import StagewiseError

Render = Callable[[list[Message], bool, dict[str, Any]], str]  # messages, with a generation prompt, variables
_ATOM = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|.", re.DOTALL)
_CLOSING_TAG = re.compile(r"</[\w:]+>|\[/\w+\]|\u25c1/\w+\u25b7|<\w+\|>")


def word(number: int) -> str:
    """Return a word that no template holds, and that none of its filters changes."""
    return f"80716253{number:06}"


QUESTION, ANSWER, NEXT, OTHER, NAME, VALUE = map(word, range(6))
SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates let a model reason
_THINKING: dict[str, Any] = dict.fromkeys(SWITCHES, True)


def shared_length(first: str, second: str) -> int:
    """Return the length of the texts' common start, which never ends inside a tag."""
    pairs = zip(_ATOM.finditer(first), _ATOM.finditer(second), strict=False)
    return next((one.start() for one, other in pairs if one[0] != other[0]), min(len(first), len(second)))


@dataclass(frozen=True)
class _CallForm:
    """How a template takes a tool call."""

    has_text_arguments: bool = False
    is_flat: bool = False  # without the key `function`
    has_short_id: bool = False  # of nine letters and digits, as Mistral's templates demand


class Dialect:
    """What one template understands. Each fact is found when a chat first needs it."""

    def __init__(self, render: Render, source: str) -> None:
        self._render, self._source, self._shown = render, source, dict[tuple[str, str], bool]()
        forms = itertools.product(([], [{"role": SYSTEM, "content": word(6)}]), (False, True))
        for self._opening, self._wants_parts in forms:
            if ANSWER in self.trial([{"role": ASSISTANT, "content": ANSWER}]):
                return
        self._opening, self._wants_parts = [], False
        self.render(self.asked([{"role": ASSISTANT, "content": ANSWER}]), False, {})
        raise StagewiseError("the chat template leaves out the assistant's answers. Give another with data.template.")

    def render(self, messages: list[Message], with_prompt: bool, variables: dict[str, Any]) -> str:
        if self._wants_parts:
            messages = [own | {"content": [{"type": "text", "text": own["content"]}]} for own in messages]
        return self._render(messages, with_prompt, variables)

    def asked(self, messages: list[Message]) -> list[Message]:
        return [*self._opening, {"role": USER, "content": QUESTION}, *messages]

    def trial(self, messages: list[Message], with_prompt: bool = False, **variables: Any) -> str:
        """Render a question and then these messages. Return nothing if the template refuses them."""
        return self._tried(self.asked(messages), with_prompt, variables)

    def _tried(self, messages: list[Message], with_prompt: bool, variables: dict[str, Any]) -> str:
        try:
            return self.render(messages, with_prompt, variables)
        except StagewiseError:
            return ""

    def shows(self, role: str, key: str, value: Any) -> bool:
        """Return whether a key of a message changes the rendering. Its first value settles that."""
        if (role, key) not in self._shown:
            message = self.example_result() if role == TOOL else {"role": self._role(role), "content": OTHER}
            before = {ASSISTANT: self.asked([]), TOOL: self.asked([self.example_call] if role == TOOL else [])}
            after = [] if role in (USER, ASSISTANT, TOOL) else [{"role": USER, "content": QUESTION}]
            # A value may also be the one that the template takes by default, so another is tried too.
            forms = (message, message | {key: value}, message | {key: not value if isinstance(value, bool) else NEXT})
            texts = [self._tried([*before.get(role, ()), own, *after], False, {}) for own in forms]
            self._shown[role, key] = texts[1] != texts[0] or texts[2] not in (texts[0], "")
        return self._shown[role, key]

    @functools.cached_property
    def has_system(self) -> bool:
        return OTHER in self._tried([{"role": SYSTEM, "content": OTHER}, {"role": USER, "content": QUESTION}], True, {})

    @functools.cached_property
    def has_reasoning(self) -> bool:
        """Return whether the template reads a message's reasoning from a key of its own."""
        return OTHER in self.trial([{"role": ASSISTANT, "content": ANSWER, REASONING: OTHER}], **_THINKING)

    @functools.cached_property
    def reasoning_tags(self) -> tuple[str, str]:
        """Return what stands before and after the reasoning. Some templates show theirs only beside a tool call."""
        answer, by_key = {"role": ASSISTANT, "content": ANSWER}, {REASONING: OTHER}
        as_block = {"content": [{"type": "thinking", "thinking": OTHER}, {"type": "text", "text": ANSWER}]}
        for plain, reasoning in ((answer, by_key), (self.example_call, by_key), (answer, as_block)):
            before, found, after = self.trial([plain | reasoning], **_THINKING).partition(OTHER)
            without = self.trial([plain], **_THINKING)
            opening = before[shared_length(before, without) :]
            closing = after.removesuffix(without[len(before) - len(opening) :])
            is_tagged = reasoning is by_key or _CLOSING_TAG.fullmatch(closing.strip())  # not a list, written out
            if found and opening.strip() and closing.strip() and closing != after and is_tagged:
                return opening, closing
        closing = next(filter(self._strips, [END_THINK, *_CLOSING_TAG.findall(self._source)]), END_THINK)
        return f"{closing.replace('/', '')}\n", f"\n{closing}\n\n"

    def _strips(self, closing: str) -> bool:
        """Return whether the template drops what an earlier answer has before this tag."""
        answer = {"role": ASSISTANT, "content": closing.replace("/", "") + OTHER + closing + ANSWER}
        text = self.trial([answer, {"role": USER, "content": NEXT}], True) if "/" in closing else ""
        return ANSWER in text and OTHER not in text

    @functools.cached_property
    def inline_tags(self) -> tuple[str, str]:
        """Return the template's tags for reasoning within an answer's text. Those that frame a turn are none."""
        opening, closing = map(str.strip, self.reasoning_tags)
        return (opening, closing) if _CLOSING_TAG.fullmatch(closing) else (THINK, END_THINK)

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        """Return the first form whose arguments come out neither as Python writes a dict, nor encoded twice."""
        for is_flat, has_short_id, as_text in itertools.product((False, True), repeat=3):
            form = _CallForm(as_text, is_flat, has_short_id)
            text = self.trial([self._example_call(form)])
            if NAME in text and VALUE in text and "{'place': " not in text and '\\"place\\"' not in text:
                return form
        return _CallForm()

    @property
    def example_call(self) -> Message:
        return self._example_call(self._call_form)

    def _example_call(self, form: _CallForm) -> Message:
        call = {"type": "function", "function": {"name": NAME, "arguments": {"place": VALUE}}}
        return {"role": ASSISTANT, "content": "", "tool_calls": [_in_form(call, form, "")]}

    def example_result(self, role: str | None = None, content: Any = OTHER) -> Message:
        return {"role": role or self._tool_role, "content": content, "name": NAME, "tool_call_id": _short_id("")}

    @functools.cached_property
    def _tool_role(self) -> str:
        roles = [TOOL, *(role for role in ("ipython", "function", "observation") if self._names(role))]
        return next((own for own in roles if OTHER in self.trial([self.example_call, self.example_result(own)])), TOOL)

    @functools.cached_property
    def _encodes_results(self) -> bool:
        """Return whether the template writes a tool's result as JSON itself."""
        result = self.example_result(content={"place": OTHER})
        return f'"place": "{OTHER}"' in self.trial([self.example_call, result])

    @functools.cached_property
    def _place_of_tools(self) -> str | None:
        function = {"name": NAME, "description": OTHER, "parameters": {"type": "object", "properties": {}}}
        for place, tool in (("variable", {"type": "function", "function": function}), ("flat", function)):
            if NAME in self.trial([], True, tools=[tool]):
                return place
        chat = [{"role": SYSTEM, "content": OTHER, "tools": NAME}, {"role": USER, "content": QUESTION}]
        return "system" if NAME in self._tried(chat, True, {}) else None

    def translate(self, messages: list[Message], variables: dict[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        """Return the chat in the template's form. Only messages before the first answer are ever added or removed."""
        messages = [own | {"role": self._role(own["role"])} for own in self._with_calls(messages)]
        if tools := variables.get("tools"):
            if self._place_of_tools == "flat":
                variables = variables | {"tools": [tool.get("function", tool) for tool in tools]}
            elif self._place_of_tools == "system":
                first = [] if messages[0]["role"] == SYSTEM else [{"role": SYSTEM, "content": ""}]
                messages = [*first, *messages]
                messages[0]["tools"] = as_json([tool.get("function", tool) for tool in tools])
            elif self._place_of_tools is None:
                raise _left_out("tools")
        if variables.get("documents") and OTHER not in self.trial([], True, documents=[{"title": NAME, "text": OTHER}]):
            raise _left_out("documents")
        if [own["role"] for own in messages[:2]] == [SYSTEM, USER] and not self.has_system:
            joined = "\n\n".join(filter(None, (own["content"] for own in messages[:2])))
            messages = [messages[1] | {"content": joined}, *messages[2:]]
        return messages, variables

    def _names(self, role: str) -> bool:
        return bool(re.search(rf"role[^%}}]*['\"]{role}['\"]", self._source))

    def _role(self, role: str) -> str:
        if role == "developer" and not self._names(role):
            return SYSTEM
        return self._tool_role if role == TOOL else role

    def _with_calls(self, messages: list[Message]) -> list[Message]:
        """Put calls in the template's form, and give each result the id and the name of its call."""
        translated: list[Message] = []
        waiting: list[tuple[Any, dict[str, Any]]] = []
        for number, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                formed = [_in_form(call, self._call_form, f"{number} {n}") for n, call in enumerate(calls)]
                message = message | {"tool_calls": formed}
                waiting = [(call.get("id"), own) for call, own in zip(calls, formed, strict=True)]
            elif message["role"] == TOOL:
                if not (isinstance(message["content"], str) or self._encodes_results):
                    message = message | {"content": as_json(message["content"])}
                if waiting:
                    place = next((n for n, own in enumerate(waiting) if own[0] == message.get("tool_call_id")), 0)
                    call = waiting.pop(place)[1]
                    message = {"name": call.get("function", call)["name"], **message}
                    message |= {"tool_call_id": call["id"]} if "id" in call else {}
            translated.append(message)
        return translated


def _in_form(call: dict[str, Any], form: _CallForm, place: str) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str) != form.has_text_arguments:
        arguments = as_json(arguments) if form.has_text_arguments else json.loads(arguments)
    function = call["function"] | {"arguments": arguments}
    if form.has_short_id and not re.fullmatch(r"[A-Za-z0-9]{9}", str(call.get("id"))):
        call = call | {"id": _short_id(str(call.get("id", place)))}
    rest = {key: value for key, value in call.items() if key != "function"}
    return rest | function if form.is_flat else rest | {"function": function}


def _short_id(given: str) -> str:
    return hashlib.sha256(given.encode()).hexdigest()[:9]


def _left_out(key: str) -> StagewiseError:
    return StagewiseError(
        f"the chat template leaves out `{key}`, so the model would never see them. Give a template that has them with "
        f"data.template, or add 'data.ignore_columns=[{key}]'."
    )
