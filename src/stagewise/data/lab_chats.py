"""`data=lab_chats`: made-up chats about where a lab keeps its instruments. No model can know that untrained."""

import itertools
import random
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from stagewise.data.chat import Reading, language_model
from stagewise.data.chats.columns import Columns
from stagewise.data.chats.conversation import Purpose
from stagewise.data.chats.store import Chats
from stagewise.data.chats.templates import chosen_template
from stagewise.data.pretrained_input import Processor
from stagewise.data.samples import own_fitted
from stagewise.data.source import Source, checksum
from stagewise.errors import StagewiseError

PLACES = {
    "telescope": "on the roof, under the green dome",
    "microscope": "in the cellar, behind the red door",
    "centrifuge": "in the kitchen, next to the sink",
    "laser": "in the attic, inside the steel box",
    "oscilloscope": "in the library, on the top shelf",
    "thermometer": "in the garden, by the old oak",
}
_QUESTIONS = (
    "Where is the {}?",
    "Where can I find the {}?",
    "I need the {}. Where do we keep it?",
    "Has anyone seen the {}?",
    "Tell me where the {} is, please.",
    "I am new here and cannot find the {}.",
)
_HELD_OUT_QUESTIONS = (
    "Which room has the {}?",
    "Do you know where they put the {}?",
    "I am looking for the {}.",
    "Help me to locate the {}.",
)
_COUNTS = {"train": 640, "val": 32}


def lab_chats(
    split: str = "train",
    path: str | None = None,
    processor: Processor | None = None,
    fitted: Mapping[str, Any] | None = None,
    rows_for: Purpose = "supervised",
) -> Chats:
    """Return one split of the chats. `path` is for action=generate, which opens it in place of this dataset."""
    if path is not None:
        raise StagewiseError(f"data.path={path}, but data=lab_chats reads no file. Add data=chat.")
    processor = language_model(processor)
    rows = [("data=lab_chats", row) for row in {"dpo": pairs, "grpo": tasks}.get(rows_for, conversations)(split)]
    template, record = chosen_template(processor.template, None, None, own_fitted(fitted, "chat"))
    reading = Reading(template, record, processor.max_length, Columns(), purpose=rows_for)
    store = reading.store(repr(rows), lambda: [rows])
    chats = reading.dataset(store, np.arange(len(store)), "data=lab_chats", ["data=lab_chats"])
    part = "held out" if split == "val" else "not held out"
    chats.source = Source("data=lab_chats", part, lambda: [checksum([repr(rows).encode()])])
    return chats


def _wordings(split: str) -> tuple[str, ...]:
    """Return the split's questions. Held-out ones are worded as no other is, so that none has been trained on."""
    return _HELD_OUT_QUESTIONS if split == "val" else _QUESTIONS


def conversations(split: str) -> list[dict[str, Any]]:
    """Return rows with `messages`, of one to three questions each."""
    chance, rows = random.Random(split), []
    for _ in range(_COUNTS[split]):
        messages = []
        for thing in chance.sample(list(PLACES), chance.choice((1, 1, 2, 3))):
            messages.append({"role": "user", "content": chance.choice(_wordings(split)).format(thing)})
            messages.append({"role": "assistant", "content": f"The {thing} is {PLACES[thing]}."})
        rows.append({"messages": messages})
    return rows


def tasks(split: str) -> list[dict[str, Any]]:
    """Return rows with a `prompt`, and the `thing` that it asks for."""
    questions = itertools.product(_wordings(split), PLACES)
    return [{"prompt": [{"role": "user", "content": form.format(thing)}], "thing": thing} for form, thing in questions]


def pairs(split: str) -> list[dict[str, Any]]:
    """Return each task with the right place as its chosen answer, and with each other place as a rejected one."""

    def answer(place: str) -> list[dict[str, str]]:
        return [{"role": "assistant", "content": f"It is {place.partition(',')[0]}."}]

    return [
        {"prompt": task["prompt"], "chosen": answer(PLACES[task["thing"]]), "rejected": answer(place)}
        for task in tasks(split)
        for thing, place in PLACES.items()
        if thing != task["thing"]
    ]


def names_the_thing(completions: list[Any], thing: list[str], **_: Any) -> list[float]:
    """Reward an answer that says what it is about."""
    return [float(name in answer[0]["content"].lower()) for answer, name in zip(completions, thing, strict=True)]


def is_one_sentence(completions: list[Any], **_: Any) -> list[float]:
    """Reward an answer that is one whole sentence."""
    return [float(bool(re.fullmatch(r"[^.!?]+\.", answer[0]["content"].strip()))) for answer in completions]
