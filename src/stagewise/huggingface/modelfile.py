"""Writes Ollama's Modelfile. Ollama runs no Jinja, so the chat template is rebuilt in Go's from what it renders."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stagewise.errors import StagewiseError

Render = Callable[[str | None, Sequence[str]], str]  # the prompt for a system message, and turns from the user's on
_SYSTEM, _TURNS = "Zqsystem", ("Zqone", "Zqtwo", "Zqthree")
_TRIAL = ("What is 2 + 2?", "It is 4.\n\nAnything else?", 'Say "four".', "Four", "Thanks, that's all")


@dataclass(frozen=True)
class Frame:
    """The texts that a template puts around the messages. A pair goes around the system message."""

    start: str
    start_with_system: tuple[str, str] | None  # None if the template has no place for one
    before_answer: str
    before_question: str
    last_with_system: tuple[str, str] | None  # where the system message moves to the last question, as with Mistral
    end: str

    def render(self, system: str | None, turns: Sequence[str]) -> str:
        """Return what `go_template` gives in Ollama."""
        before = [self.start, *[self.before_answer, self.before_question] * (len(turns) // 2)]
        if system and self.last_with_system and len(turns) > 1:
            before[-1] = system.join(self.last_with_system)
        elif system and self.start_with_system:
            before[0] = system.join(self.start_with_system)
        return "".join(text + turn for text, turn in zip(before, turns, strict=True)) + self.end

    def go_template(self) -> str:
        is_last = "(eq (len (slice $.Messages $index)) 1)"

        def opening(usual: str, around: tuple[str, str] | None) -> str:
            if not around:
                return _text(usual)
            when = f"and $.System {is_last}" if self.last_with_system else "$.System"
            with_system = f"{_text(around[0])}{{{{ $.System }}}}{_text(around[1])}"
            return f"{{{{ if {when} }}}}{with_system}{{{{ else }}}}{_text(usual)}{{{{ end }}}}"

        lines = (
            '{{- $role := "" }}',
            '{{- range $index, $message := .Messages }}{{ if ne .Role "system" }}',
            "{{- if not $role }}" + opening(self.start, self.start_with_system),
            '{{- else if ne .Role "assistant" }}' + opening(self.before_question, self.last_with_system),
            '{{- end }}{{ if eq .Role "assistant" }}' + _text(self.before_answer) + "{{ end }}",
            "{{- .Content }}{{ $role = .Role }}",
            "{{- end }}{{ end }}",
            '{{- if ne $role "assistant" }}' + _text(self.end) + "{{ end }}",
        )
        return "\n".join(lines)


def _text(literal: str) -> str:
    """Return an action that writes the text. A string in JSON is one in Go too."""
    string = json.dumps(literal, ensure_ascii=False)
    string = "".join(f"\\U{ord(letter):08x}" if _is_dropped(letter) else letter for letter in string)
    return f"{{{{ {string} }}}}" if literal else ""


def _is_dropped(letter: str) -> bool:
    """Tell whether Ollama skips this character when it reads a Modelfile, as it does a no-break space."""
    return not letter.isprintable() and letter not in "\t\r\n"


def frame_of(render: Render) -> Frame | None:
    """Return a template's frame, or None if it does more than put fixed texts around the messages."""
    usual = _between(render(None, _TURNS), _TURNS)
    if not usual:
        return None
    try:
        first = _between(render(_SYSTEM, _TURNS[:1]), (_SYSTEM, _TURNS[0]))
        last = _between(render(_SYSTEM, _TURNS), (*_TURNS[:2], _SYSTEM, _TURNS[2]))
        systems = [None, "Be brief.\nBe kind."]
    except StagewiseError:  # the template refuses a system message, or leaves it out
        first, last, systems = [], [], [None]
    around_first, around_last = (first[0], first[1]) if first else None, (last[2], last[3]) if last else None
    frame = Frame(usual[0], around_first, usual[1], usual[2], around_last, usual[3])
    chats = [(system, _TRIAL[:count]) for system in systems for count in (1, 3, 5)]
    return frame if all(frame.render(*chat) == render(*chat) for chat in chats) else None


def _between(text: str, words: Sequence[str]) -> list[str]:
    """Return the texts before, between and after the words. It is empty unless each comes once, in this order."""
    pattern = "|".join(words)
    return re.split(pattern, text) if re.findall(pattern, text) == list(words) else []


def modelfile(template: str, system: str | None, parameters: Mapping[str, Any], stops: Sequence[str]) -> str:
    lines = ["FROM .", f"TEMPLATE {_quoted(template)}", *([f"SYSTEM {_quoted(system)}"] if system else [])]
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join([*lines, *(f"PARAMETER stop {_quoted(stop)}" for stop in stops)]) + "\n"


def _quoted(text: str) -> str:
    if '"""' in text:
        raise StagewiseError(f"A Modelfile cannot hold three quotation marks in a row, as in {text!r}. Change that.")
    if dropped := next(filter(_is_dropped, text), None):
        raise StagewiseError(
            f"A Modelfile cannot hold the character U+{ord(dropped):04X}, as in {text!r}. Change that."
        )
    return f'"""{text}"""'
