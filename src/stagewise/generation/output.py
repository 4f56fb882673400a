"""Answers as the user gets them: streamed to the terminal, and as lines of generations.jsonl."""

import json
from typing import Any

from stagewise.generation.generator import Answer
from stagewise.generation.settings import Settings
from stagewise.messages.control import Control
from stagewise.messages.protocol import Streamed


class TextStream:
    """Sends one answer's text to the terminal as it grows."""

    def __init__(self, settings: Settings, control: Control) -> None:
        self._settings, self._control, self._shown = settings, control, 0

    def show(self, answer: Answer) -> None:
        text = self._settings.text(answer.tokens, is_finished=bool(answer.finish_reason))
        self._control.send(Streamed(text[self._shown :] + ("\n" if answer.finish_reason else "")))
        self._shown = max(self._shown, len(text))


def line_of(answer: Answer, settings: Settings, **further: Any) -> str:
    line = {"prompt": answer.prompt.given, "text": settings.text(answer.tokens)}
    if answer.prompt.reference is not None:
        line["reference"] = answer.prompt.reference
    line |= {"finish_reason": answer.finish_reason, **further}
    return json.dumps(line, ensure_ascii=False, default=str) + "\n"
