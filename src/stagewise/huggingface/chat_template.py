"""Turns chats into a model's tokens: by its own template, by the user's, or by a plain one."""

import functools
import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stagewise.data.chats.conversation import ASSISTANT, END_THINK, SYSTEM, THINK, USER, Chat, Message
from stagewise.errors import StagewiseError, suggest
from stagewise.huggingface.control_tokens import ChatEncoder, escaper, first_tokens
from stagewise.huggingface.library import first_line
from stagewise.huggingface.template_dialect import ANSWER, NEXT, Dialect
from stagewise.huggingface.turn_ends import TurnEnd, end_of_answers, end_of_calls
from stagewise.huggingface.turns import Grammar, Turns

TEMPLATE_FILE = "chat_template.jinja"
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% if tools %}{{ '### Tools:\\n' + tools | tojson + '\\n\\n' }}{% endif %}"
    "{% if documents %}{{ '### Documents:\\n' + documents | tojson + '\\n\\n' }}{% endif %}"
    "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' }}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}{{ call | tojson }}{% endfor %}"
    "{{ eos_token or '' if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
_NO_LIMIT = 1 << 40


class ChatTemplate:
    """A tokenizer with a chat template. `identity` changes with anything that could change the tokens.

    `stops` are the tokens at which the model is published to stop. `text` replaces the tokenizer's own template, and
    `settings` are values for the template's variables.
    """

    def __init__(
        self,
        tokenizer: Any,
        identity: str,
        stops: Sequence[int] = (),
        text: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer, self._identity, self._stops, self._settings = tokenizer, identity, stops, dict(settings or {})
        self._source = text or _own_template(tokenizer) or PLAIN_TEMPLATE
        self.is_plain = self._source == PLAIN_TEMPLATE
        for name, value in self._settings.items():
            if not (name.isidentifier() and self.reads(name)) or name in self._reserved:
                advice = suggest(name, sorted(set(re.findall(r"(?<![.\w])(\w+) is (?:not )?defined", self._source))))
                raise StagewiseError(
                    f"data.template_kwargs.{name}={value}: the template has no such variable. {advice}"
                )
        # The settings become the template's defaults, so that whoever opens the saved one prompts the model alike.
        defaults = "".join(
            f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
            for name, value in self._settings.items()
        )
        self.text = defaults + self._source.removeprefix(defaults)
        self.identity = f"{identity} {list(stops)} {hashlib.sha256(self.text.encode()).hexdigest()}"

    def changed(self, text: str | None, settings: Mapping[str, Any] | None) -> "ChatTemplate":
        if not (text or settings):
            return self
        return ChatTemplate(self._tokenizer, self._identity, self._stops, text, settings)

    def reads(self, name: str) -> bool:
        """Return whether the template may read a variable of this name."""
        return name in self._names

    def shows(self, role: str, key: str, value: Any) -> bool:
        """Return whether such a key of a message is meant for the template, and would not be lost on it."""
        return self.reads(key) and self._dialect.shows(role, key, value)

    @functools.cached_property
    def _names(self) -> set[str]:
        code = " ".join(re.findall(r"\{[{%].*?[%}]\}", self._source, re.DOTALL))
        return set(re.findall(r"\w+", code))

    def turns(self, chat: Chat, counts: Counter[str] | None = None) -> Turns:
        return Turns(chat, self._grammar, Counter() if counts is None else counts)

    def encode(self, text: str, most: int = _NO_LIMIT) -> list[int]:
        """Encode what `turns` rendered. A result of more than `most` tokens has been cut."""
        return self._encoder.encode(text, most)

    def encode_after(self, start: str, tokens: list[int], text: str, most: int = _NO_LIMIT) -> list[int]:
        return self._encoder.encode_after(start, tokens, text, most)

    def text_tokens(self, text: str, is_whole: bool, most: int = _NO_LIMIT) -> list[int]:
        """Tokenize a plain text as transformers does, but with one BOS at most. A whole text gets the end token."""
        tokenizer, end = self._tokenizer, self.end_token
        tokens = first_tokens(lambda part: tokenizer(part, verbose=False)["input_ids"], text, most + 1)
        if tokenizer.bos_token and text.startswith(tokenizer.bos_token) and tokens[:2] == [tokenizer.bos_token_id] * 2:
            del tokens[0]
        if is_whole and end is not None and text[-200:].rstrip().endswith(tokenizer.eos_token):
            return tokens[:-1] if tokens[-2:] == [end, end] else tokens
        return [*tokens, end] if is_whole and end is not None and tokens[-1:] != [end] else tokens

    @property
    def end_token(self) -> int | None:
        """Return the token that ends a plain text."""
        return self._tokenizer.eos_token_id

    @property
    def start_token(self) -> int | None:
        """Return the token that the tokenizer puts before a plain text, if it does."""
        start = self._tokenizer.bos_token_id
        return start if self._tokenizer("a", verbose=False)["input_ids"][:1] == [start] else None

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """Return the tokens that end the assistant's turn: that of an answer first, and then that of a tool call."""
        return tuple(dict.fromkeys(self._tokenizer.convert_tokens_to_ids(end.token) for end in self._ends))

    def decode(self, tokens: Sequence[int], with_special: bool) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=not with_special)

    @functools.cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer)

    @functools.cached_property
    def _dialect(self) -> Dialect:
        return Dialect(self._render, self._source)

    @functools.cached_property
    def _ends(self) -> tuple[TurnEnd, TurnEnd]:
        stops = {token for token, number in self._encoder.added.items() if number in (*self._stops, self.end_token)}
        of_answers = end_of_answers(self._dialect, self._encoder, stops, self._tokenizer.eos_token)
        return of_answers, end_of_calls(self._dialect, self._encoder, stops, of_answers)

    @functools.cached_property
    def _grammar(self) -> Grammar:
        """Choose the tokens that each role's text cannot spell.

        No text may spell a special token, or one that frames turns. The assistant and the system prompt may use the
        template's other tokens, such as <tool_call>, as the model would write them.
        """
        encoder, ends, tags = self._encoder, self._ends, {THINK, END_THINK, *self._dialect.inline_tags}
        chat = [{"role": ASSISTANT, "content": ANSWER}, {"role": USER, "content": NEXT}]
        framing = {*encoder.pattern.findall(self._dialect.trial(chat, True)), *(end.token for end in ends)} - tags
        control = encoder.special | framing
        of_others = escaper(control | {token for token in encoder.added if token in self._source or token in tags})
        escapers = {SYSTEM: escaper(control), ASSISTANT: escaper(control | tags)}
        return Grammar(
            self._dialect,
            lambda value, role: escapers.get(role, of_others)(value),
            lambda message: ends[bool(message.get("tool_calls"))],
            self._settings,
            self.reads,
        )

    @functools.cached_property
    def _reserved(self) -> set[str]:
        """Return the names that transformers would take as its own arguments."""
        return {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters} - {"tools", "documents"}

    def _render(self, messages: list[Message], with_prompt: bool, variables: dict[str, Any]) -> str:
        if taken := self._reserved & variables.keys():
            raise StagewiseError(
                f"`chat_template_kwargs` has `{min(taken)}`, which is no template's variable. Drop it."
            )
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self.text, add_generation_prompt=with_prompt, tokenize=False, **variables
            )
        except Exception as error:
            raise StagewiseError(
                f"the chat template refuses it ({first_line(error)}). Change it, or give another template with "
                "data.template."
            ) from None


def _own_template(tokenizer: Any) -> str | None:
    """Return the tokenizer's template. Where it has another for chats with tools, return one that holds both."""
    if not isinstance(own := tokenizer.chat_template, Mapping):
        return own
    usual, for_tools = (own.get(name, "").removesuffix("\n") for name in ("default", "tool_use"))
    if usual and for_tools:
        return f"{{% if tools %}}\n{for_tools}{{% else %}}\n{usual}{{% endif %}}"
    return usual or for_tools


def saved_template(fitted: Any, own: Callable[[], ChatTemplate]) -> dict[str, str]:
    """Return the file that makes a run's saved tokenizer prompt the model as it was trained, if it needs one."""
    fitted = fitted if isinstance(fitted, Mapping) and fitted.get("kind") == "chat" else {}
    text, settings = fitted.get("template_text"), fitted.get("template_kwargs")
    if text or settings or fitted.get("template") == "plain":
        return {TEMPLATE_FILE: own().changed(text, settings).text}
    return {}
