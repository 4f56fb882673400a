"""What a run says of the chats that it read."""

import numpy as np

from stagewise.data.chats.conversation import Purpose
from stagewise.data.chats.store import CHATS, TEXTS, ChatStore
from stagewise.data.chats.tokens import (
    CUT_OFF,
    CUT_SHORT,
    INLINED,
    JOINED_SYSTEM,
    NO_ANSWER,
    UNTHOUGHT,
    UNWANTED,
    TokenSequence,
    marked,
)
from stagewise.data.pretrained_input import Template
from stagewise.errors import StagewiseError, counted, printable

_NOUNS = {"dpo": "pair", "grpo": "prompt"}
_CHANGES = {
    JOINED_SYSTEM: "The chat template has no system role, so a system prompt starts the first question ({:,} times).",
    INLINED: "The chat template has no place for reasoning, so it stands in tags before its answer ({:,} times).",
    UNTHOUGHT: "Thinking is switched off, so reasoning is left out ({:,} times).",
}


def notes_on(store: ChatStore, first: int, template: Template, source: str, length: int, purpose: Purpose) -> list[str]:
    counts, stored = store.counts, store.sequences(first)[0]
    sample = marked(TokenSequence(np.maximum(stored, ~stored).tolist(), (stored >= 0).tolist()), template)
    notes = [
        f"{source}: {counted(counts[CHATS] + counts[TEXTS], _NOUNS.get(purpose, 'chat'))}, of which "
        f"{store.token_count:,} tokens are used{_losses(store, length)}. "
        f"The first{'' if purpose == 'grpo' else ', with the trained part in [[ ]]'}:\n  "
        + printable(sample).replace("\n", "\n  ")
    ]
    if template.is_plain and counts[CHATS]:
        notes.append("The model has no chat template, so a plain one is used, and saved with the results.")
    return notes + [wording.format(counts[kind]) for kind, wording in _CHANGES.items() if counts[kind]]


def nothing_to_train(store: ChatStore, source: str, length: int, purpose: Purpose) -> StagewiseError:
    fix = "Give it rows, or raise data.length."
    if purpose == "supervised" and store.counts[NO_ANSWER]:
        fix = "Give each an assistant's turn, or set data.train_on=all. For prompts and rewards, use objective=grpo."
    found = _losses(store, length).removeprefix("; ") or "it is empty"
    return StagewiseError(f"{source} has no {_NOUNS.get(purpose, 'chat with an answer')} to train on ({found}). {fix}")


def _losses(store: ChatStore, length: int) -> str:
    wordings = {
        CUT_SHORT: f"cut short to {length:,} tokens (data.length)",
        NO_ANSWER: "left out, with no answer",
        CUT_OFF: f"left out, with no answer in the first {length:,} tokens",
        UNWANTED: "left out, for their label or their weight",
    }
    return "".join(f"; {store.counts[kind]:,} {wording}" for kind, wording in wordings.items() if store.counts[kind])
