"""`data=lab_chats`: made-up chats about where a lab keeps its instruments. No model can know that untrained."""

import random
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
    rows = [("data=lab_chats", row) for row in conversations(split)]
    template, record = chosen_template(processor.template, None, None, own_fitted(fitted, "chat"))
    reading = Reading(template, record, processor.max_length, Columns(), purpose=rows_for)
    store = reading.store(repr(rows), lambda: [rows])
    chats = reading.dataset(store, np.arange(len(store)), "data=lab_chats", ["data=lab_chats"])
    part = "held out" if split == "val" else "not held out"
    chats.source = Source("data=lab_chats", part, lambda: [checksum([repr(rows).encode()])])
    return chats


def conversations(split: str) -> list[dict[str, Any]]:
    """Return rows with `messages`, of one to three questions each."""
    chance, rows = random.Random(split), []
    for _ in range(_COUNTS[split]):
        messages = []
        for thing in chance.sample(list(PLACES), chance.choice((1, 1, 2, 3))):
            messages.append({"role": "user", "content": chance.choice(_QUESTIONS).format(thing)})
            messages.append({"role": "assistant", "content": f"The {thing} is {PLACES[thing]}."})
        rows.append({"messages": messages})
    return rows
