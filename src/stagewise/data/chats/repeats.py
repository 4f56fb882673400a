"""Finds the rows that repeat one another, so that none is validated on after it was trained on."""

import hashlib
from typing import Any

import numpy as np

from stagewise.data.chats.conversation import ASSISTANT, Chat, Pair, Task
from stagewise.data.samples import Array

_MOST_CHARACTERS = 1 << 16  # of a text, which no model is trained further into


def signatures(row: Chat | Pair | Task) -> list[int]:
    """Return a hash of the row up to each of its answers, and last of all of it. Case and spacing do not count.

    Pairs and tasks are known by their prompt, which a model learns whatever the answers are.
    """
    chat, digest, found = row if isinstance(row, Chat) else row.prompt, hashlib.blake2b(digest_size=8), []
    digest.update(_plain([chat.text, chat.segments]))
    for message in chat.messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        digest.update(_plain([message["role"], message["content"], calls or None]))
        if message["role"] == ASSISTANT and isinstance(row, Chat):
            found.append(int.from_bytes(digest.digest(), signed=True))
    return found or [int.from_bytes(digest.digest(), signed=True)]


def _plain(values: list[Any]) -> bytes:
    return "".join(" ".join(str(value)[:_MOST_CHARACTERS].casefold().split()) + "\0" for value in values).encode()


def groups_of(hashes: Array, ends: Array) -> Array:
    """Number the rows, in order, so that repeats get one number. So does a chat with those that go on from it.

    `hashes` has all rows' signatures, and `ends` says where each row's end.
    """
    whole = np.flatnonzero(np.isin(hashes, hashes[ends - 1]))
    shortest = hashes[whole[np.searchsorted(whole, np.concatenate([[0], ends[:-1]]))]]
    _, first, groups = np.unique(shortest, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[groups]
