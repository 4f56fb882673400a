"""Tokenized chats on disk, and the dataset that reads them from there."""

import contextlib
import functools
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from stagewise.data.chats.columns import Columns
from stagewise.data.chats.conversation import Chat, Prompt, Purpose
from stagewise.data.chats.formats import understand
from stagewise.data.chats.repeats import groups_of, signatures
from stagewise.data.chats.rows import Row
from stagewise.data.chats.tokens import Tokenizer
from stagewise.data.files.spool import map_array
from stagewise.data.flat import IGNORED
from stagewise.data.samples import Array, Samples
from stagewise.data.source import checksum
from stagewise.errors import StagewiseError

CHATS, TEXTS = "chats", "texts"
_FILES = ("tokens", "sequences", "prompts", "signatures", "rows")
_PIECE_BYTES = 1 << 23


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except StagewiseError as error:
        raise StagewiseError(f"{place}: {error}") from None


def write_store(
    folder: Path, sources: Iterable[Iterable[Row]], columns: Columns, purpose: Purpose, tokenize: Tokenizer
) -> None:
    """Write the rows of each file. A token that is not trained on is stored as its complement.

    The file `rows` has, for each row that is kept, where it ends in three of the others, and the number of its file.
    """
    counts, largest, extra_columns = tokenize.counts, 0, dict[str, None]()
    with contextlib.ExitStack() as files:
        tokens, sequences, prompts, hashes, rows = (files.enter_context((folder / own).open("wb")) for own in _FILES)
        for source, place, given in ((source, *row) for source, own in enumerate(sources) for row in own):
            with blaming(place):
                found = tokenize(row := understand(given, columns, purpose))
            counts[CHATS if (row if isinstance(row, Chat) else row.prompt).messages else TEXTS] += 1
            if not found.sequences:
                continue
            for sequence in found.sequences:
                values = np.array(sequence.tokens, np.int32)
                tokens.write(np.where(sequence.trained, values, ~values).tobytes())
                sequences.write(np.int64(tokens.tell() // 4).tobytes())
                largest = max(largest, int(values.max()))
            if prompt := found.prompt:
                extra_columns |= dict.fromkeys(prompt.columns)
                line = place.rpartition(", ")[2]  # the cache knows a file by its content, and not by its name
                record = prompt.given, len(prompt.tokens), prompt.reference, prompt.columns, line
                prompts.write(json.dumps(record, default=str).encode())
            hashes.write(np.array(signatures(row), np.int64).tobytes())
            rows.write(
                np.array([sequences.tell() // 8, prompts.tell(), hashes.tell() // 8, source], np.int64).tobytes()
            )
    about = {"counts": counts, "largest": largest, "renamed": sorted(columns.seen), "columns": list(extra_columns)}
    (folder / "about").write_text(json.dumps(about))


class ChatStore:
    """Reads what `write_store` wrote. Tokens are read as they are needed, so they take no memory."""

    def __init__(self, folder: Path) -> None:
        about = json.loads((folder / "about").read_text())
        self.counts, self.largest_token = Counter[str](about["counts"]), int(about["largest"])
        self.renamed: list[str] = about["renamed"]  # the keys of data.columns that some row had
        self._columns = dict.fromkeys(about["columns"])
        self._sequence_ends, self._hashes = (map_array(folder / name, np.int64) for name in ("sequences", "signatures"))
        rows = map_array(folder / "rows", np.int64).reshape(-1, 4)
        self._chat_ends, self._prompt_ends, self._hash_ends, self.file_numbers = rows.T
        self._files = [(folder / name).open("rb", buffering=0) for name in ("tokens", "prompts")]
        self._tokens, self._prompts = (file.fileno() for file in self._files)

    def __del__(self) -> None:
        for file in getattr(self, "_files", ()):
            file.close()

    def __len__(self) -> int:
        return len(self._chat_ends)

    @property
    def token_count(self) -> int:
        return int(self._sequence_ends[-1])

    def groups(self) -> Array:
        return groups_of(self._hashes, self._hash_ends)

    def repeats(self, other: "ChatStore") -> Array:
        """Return for each row whether the other store has it, whole or as the start of a chat."""
        return np.isin(self._hashes[self._hash_ends - 1], other._hashes)  # noqa: SLF001

    def digest(self) -> str:
        read = functools.partial(os.pread, self._tokens, _PIECE_BYTES)
        tokens = map(read, range(0, 4 * self.token_count, _PIECE_BYTES))
        return checksum([self._chat_ends, self._sequence_ends]) + checksum(tokens)

    def sequences(self, chat: int) -> list[Array]:
        spans = [_span(self._sequence_ends, number) for number in _span(self._chat_ends, chat)]
        return [np.frombuffer(os.pread(self._tokens, 4 * len(run), 4 * run.start), np.int32) for run in spans]

    def prompt(self, chat: int, files: Sequence[object]) -> Prompt | None:
        if not (span := _span(self._prompt_ends, chat)):
            return None
        given, length, reference, columns, line = json.loads(os.pread(self._prompts, len(span), span.start))
        stored = self.sequences(chat)[-1][:length]
        tokens = np.maximum(stored, ~stored).tolist()
        return Prompt(given, tokens, reference, self._columns | columns, f"{files[self.file_numbers[chat]]}, {line}")


def _span(ends: Array, number: int) -> range:
    return range(int(ends[number - 1]) if number else 0, int(ends[number]))


class Chats(Samples):
    """A dataset of chats, in batches padded on the right, with next-token targets.

    A row gives one or more sequences, which follow each other in the batch: a pair its chosen one and then its rejected
    one. `files` names the files that the store was written from.
    """

    reads_last_token = False  # the last token predicts nothing, but a router's balance loss counts it

    def __init__(
        self, store: ChatStore, rows: Array, fitted: dict[str, Any], notes: Sequence[str], files: Sequence[object]
    ) -> None:
        super().__init__(rows, lambda chosen: [[self._item(int(row)) for row in chosen]], {}, fitted, notes=notes)
        self._store, self._files, self.largest_token = store, files, store.largest_token

    def _item(self, row: int) -> Any:
        return self._store.sequences(row)

    def count_repeats_of(self, other: "Chats") -> int:
        """Count the rows that repeat those of a dataset from other files."""
        return int(self._store.repeats(other._store)[self.rows].sum())  # noqa: SLF001

    def prompt(self, index: int) -> Prompt | None:
        """Return the prompt of a row's last answer, with that answer as its reference. A plain text has none."""
        return self._store.prompt(int(self.rows[index]), self._files)

    def collate(self, samples: list[tuple[Any, ...]]) -> tuple[dict[str, Tensor], Any]:
        stored = [torch.from_numpy(sequence.astype(np.int64)) for (sequences,) in samples for sequence in sequences]
        read = stored if self.reads_last_token else [tokens[:-1] for tokens in stored]
        targets = [tokens[1:].masked_fill(tokens[1:] < 0, IGNORED) for tokens in stored]
        if self.reads_last_token:
            targets = [functional.pad(labels, (0, 1), value=IGNORED) for labels in targets]
        input = _padded([torch.maximum(tokens, ~tokens) for tokens in read])
        return input, pad_sequence(targets, batch_first=True, padding_value=IGNORED)


class Tasks(Chats):
    """Prompts whose answers are rewarded. A batch's input is their tokens, and its target a `Prompt` for each."""

    def _item(self, row: int) -> Any:
        return self._store.prompt(row, self._files)

    def collate(self, samples: list[tuple[Any, ...]]) -> tuple[dict[str, Tensor], Any]:
        prompts = [prompt for (prompt,) in samples]
        return _padded([torch.tensor(prompt.tokens) for prompt in prompts]), prompts


def _padded(sequences: list[Tensor]) -> dict[str, Tensor]:
    return {
        "input_ids": pad_sequence(sequences, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(tokens) for tokens in sequences], batch_first=True),
    }
