"""`data=chat`: conversations, preference pairs or prompts in files, for a language model with a tokenizer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from stagewise.config.typed import Bounds, convert
from stagewise.data.chats.columns import Columns
from stagewise.data.chats.conversation import Purpose
from stagewise.data.chats.files import chat_splits
from stagewise.data.chats.mixing import checked_weights, mixed
from stagewise.data.chats.notes import notes_on, nothing_to_train
from stagewise.data.chats.rows import Row, rows_of
from stagewise.data.chats.store import CHATS, TEXTS, Chats, ChatStore, Tasks, write_store
from stagewise.data.chats.templates import chosen_template
from stagewise.data.chats.tokens import Tokenizer
from stagewise.data.files.compression import content_suffix
from stagewise.data.files.holdout import Holdout
from stagewise.data.files.splits import files_to_read, unread_files
from stagewise.data.pretrained_input import Processor, Template, require_task
from stagewise.data.samples import Array, own_fitted
from stagewise.data.source import checksum
from stagewise.errors import StagewiseError
from stagewise.storage.cache import cached, digest_of_files

_PLANNED_CHATS = 1000
_STORE_FORMAT = 3


def chat(
    path: str | list[str] | None,
    split: str = "train",
    length: int = 2048,
    train_on: str = "assistant",
    encoding: str | None = None,
    val_path: str | list[str] | None = None,
    val_fraction: float = 0.1,
    seed: int = 0,
    fitted: Mapping[str, Any] | None = None,
    processor: Processor | None = None,
    columns: Mapping[str, str] | None = None,
    ignore_columns: Sequence[str] = (),
    template: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    weights: Sequence[float] | None = None,
    rows_for: Purpose = "supervised",
) -> Chats:
    """Return one split of the rows at `path`, for the objective `rows_for`. conf/data/chat.yaml explains the rest."""
    processor, learned = language_model(processor), own_fitted(fitted, "chat")
    length = min(convert(Annotated[int, Bounds(2)], length, "data.length"), processor.max_length)
    trains_on_all = convert(Literal["assistant", "all"], train_on, "data.train_on") == "all"
    if trains_on_all and rows_for != "supervised":
        raise StagewiseError(
            f"data.train_on=all, but objective={rows_for} learns only from answers. Set it to assistant."
        )
    chosen, record = chosen_template(processor.template, template, template_kwargs, learned, rereads=split == "train")
    names = Columns(columns, ignore_columns, chosen.shows)
    reading = Reading(chosen, record, length, names, trains_on_all, rows_for)
    if path is None and processor.only_plans:
        return _imagined(reading)
    if path is None:
        raise StagewiseError("data.path has no value. Add data.path=FILE to the command.")
    holdout = Holdout(split, path, val_path, val_fraction, seed, takes_several=True)
    parts = files_to_read(splits := chat_splits(holdout.paths), holdout)
    files = [file for part in parts for file in part]
    store, content = reading.store_of(files, encoding)
    if not len(store):
        raise nothing_to_train(store, holdout.name, length, rows_for)
    names.refuse_unused(store.renamed, learned.get("columns", {}), holdout.name)
    record |= {"columns": names.renamed} if names.renamed else {}
    rows, record["split"] = holdout.choose(len(store), files, learned, store.groups())
    notes, warnings = unread_files(splits, files, holdout)
    if split == "train" and (shares := checked_weights(weights, path)):
        part_of_file = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        rows, note = mixed(rows, part_of_file[store.file_numbers[rows]], shares, holdout.paths, seed)
        notes.append(note)
    chats = reading.dataset(store, rows, holdout.name, files, notes)
    chats.warnings += warnings
    # A template may write today's date, which changes the tokens of the same file.
    changes = [names.renamed, names.ignored, record.get("template_text"), record.get("template_kwargs")]
    settings = f"{content} {length} {train_on}" + (f" {checksum([repr(changes).encode()])}" if any(changes) else "")
    chats.source = holdout.source(lambda: [settings] if rows_for == "grpo" else [store.digest(), settings])
    return chats


def language_model(processor: Processor | None) -> Processor:
    if processor is None:
        raise StagewiseError("chats need a model with a tokenizer. Add model=huggingface model.name=NAME.")
    require_task(processor, "causal_lm", "chat")
    return processor


@dataclass(frozen=True)
class Reading:
    """How rows become a dataset. `record` is what the run keeps of that, as its `fitted`."""

    template: Template
    record: dict[str, Any]
    length: int
    columns: Columns
    trains_on_all: bool = False
    purpose: Purpose = "supervised"

    def store_of(self, files: list[Path], encoding: str | None) -> tuple[ChatStore, str]:
        """Return the files' tokenized rows, and the digest of the files."""
        content = digest_of_files(files), list(map(content_suffix, files)), encoding
        return self.store(content, lambda: (rows_of(file, encoding) for file in files)), content[0]

    def store(self, content: object, files: Callable[[], Iterable[Iterable[Row]]]) -> ChatStore:
        """Return the tokenized rows. `content` identifies them, so they are read only if the cache lacks them."""
        how = self.template.identity, self.length, self.trains_on_all, self.columns.renamed, self.columns.ignored

        def write(folder: Path) -> None:
            tokenizer = Tokenizer(self.template, self.length, self.trains_on_all)
            write_store(folder, files(), self.columns, self.purpose, tokenizer)

        return cached(("chat", _STORE_FORMAT, content, self.purpose, how), write, ChatStore)

    def dataset(
        self, store: ChatStore, rows: Array, name: str, files: Sequence[object], notes: Sequence[str] = ()
    ) -> Chats:
        template, has_turns = self.template, bool(store.counts[CHATS])
        ends = template.end_tokens if has_turns else ()
        ends += (template.end_token,) if store.counts[TEXTS] and template.end_token is not None else ()
        fitted = self.record | {
            "kind": "chat",
            "rows_for": self.purpose,
            "template": None if not has_turns else "plain" if template.is_plain else "own",
            "end_tokens": list(dict.fromkeys([*ends, *self.record.get("end_tokens", ())])),
        }
        if fitted["template"] == "plain":  # so that it stays with the weights, whatever they are trained on next
            fitted["template_text"] = template.text
        notes = [*notes_on(store, int(rows[0]), template, name, self.length, self.purpose), *notes]
        return (Tasks if self.purpose == "grpo" else Chats)(store, rows, fitted, notes, files)


def _imagined(reading: Reading) -> Chats:
    """Return rows of `data.length` tokens. A pair's prompt, and a task's, is about half of that."""
    length, text = reading.length, "word " * 2 * reading.length
    tokens_a_word = len(reading.template.text_tokens("word " * 100, False, 1000)) / 100
    prompt = "word " * max(1, int(length / 2 / tokens_a_word))
    pair = {"prompt": prompt, "chosen": f" a {text}", "rejected": f" b {text}"}
    row = {"dpo": pair, "grpo": {"prompt": prompt}}.get(reading.purpose, {"text": text})
    store = reading.store("imagined", lambda: [[("", row)]])
    chats = reading.dataset(store, np.zeros(_PLANNED_CHATS, int), "", [""])
    chats.notes = [
        f"There is no data.path, so the plan is for {_PLANNED_CHATS:,} chats of {length:,} tokens (data.length)."
    ]
    return chats
