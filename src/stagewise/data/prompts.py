"""The prompts of `action=generate`: the one that was typed, or those in a file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from stagewise.data.chats.formats import ASSISTANT, Chat
from stagewise.data.chats.rows import SUFFIXES, Row, chat_files, rows_of
from stagewise.data.chats.store import chats_in
from stagewise.data.files.encodings import open_text
from stagewise.data.source import checksum
from stagewise.errors import StagewiseError


@dataclass(frozen=True)
class Prompt:
    """A prompt and its tokens. `given` is its text, or its messages where it has several."""

    given: Any
    tokens: list[int]


class Prompts(IterableDataset[Any]):
    """The prompts to answer. As a dataset, it gives only the start of the first, for inspecting the model."""

    def __init__(
        self,
        prompt: str | None,
        path: str | None,
        encoding: str | None = None,
        fitted: Mapping[str, Any] | None = None,
        processor: Any = None,
    ) -> None:
        """Read and check the prompts. With no `processor`, tokens are bytes."""
        if processor and processor.task not in ("causal_lm", "seq2seq_lm"):
            raise StagewiseError(f"{processor.key} is for {processor.task}, and writes no text. Use action=predict.")
        self._prompt, self._path, self._encoding, self._processor = prompt, path, encoding, processor
        self.has_template = bool(processor and processor.task == "causal_lm" and _speaks_in_turns(processor, fitted))
        lengths = [len(prompt.tokens) for prompt in self.all()]  # so that a bad row is refused before any work
        self.count, self.longest = len(lengths), max(lengths, default=0)
        if not self.count:
            raise StagewiseError(f"data.path={path} holds no prompt. Give it one on each line.")

    @property
    def digest(self) -> str:
        """Return a checksum of the prompts as given, since a template may write today's date into the tokens."""
        return checksum(repr((chat.text, chat.messages, chat.tools)).encode() for _, chat in chats_in(self._rows()))

    @property
    def name(self) -> str:
        return f"data.path={self._path}" if self._prompt is None else "generate.prompt"

    def all(self) -> Iterator[Prompt]:
        for place, chat in chats_in(self._rows()):
            try:
                yield self._as_prompt(chat)
            except StagewiseError as error:
                raise StagewiseError(f"{place}: {error}") from None

    def _rows(self) -> Iterator[Row]:
        if self._prompt is not None:
            yield "generate.prompt", {"prompt": self._prompt}
            return
        if not (path := Path(str(self._path)).expanduser()).exists():
            raise StagewiseError(f"data.path={self._path}: there is no such file or folder (looked from {Path.cwd()}).")
        for file in chat_files(path):
            if file.suffix.lower() in SUFFIXES:
                rows = rows_of(file, self._encoding)
                yield from ((place, {"prompt": row} if isinstance(row, str) else row) for place, row in rows)
                continue
            if file.suffix.lower() in (".csv", ".tsv"):
                raise StagewiseError(
                    f"{file} is a table. Give prompts as JSONL, or as a text file with one on each line."
                )
            with open_text(file, self._encoding, "Give JSONL, or a text file with a prompt on each line.") as lines:
                for number, line in enumerate(lines, 1):
                    if line.strip():
                        yield f"{file}, line {number}", {"prompt": line.removesuffix("\n")}

    def _as_prompt(self, chat: Chat) -> Prompt:
        messages = list(chat.messages)
        while messages and messages[-1]["role"] == ASSISTANT:  # as in a file that was trained on
            messages.pop()
        text = chat.text if chat.text is not None else messages[0]["content"] if len(messages) == 1 else None
        processor = self._processor
        if not (messages or text):
            tokens = []
        elif chat.text is None and (self.has_template or (text is None and processor)):
            tokens = processor.template.chat_tokens(messages, chat.tools, with_prompt=True)
        elif text is None:
            raise StagewiseError("this model has no tokenizer, so it cannot take a chat. Give it plain text.")
        else:
            tokens = processor.template.text_tokens(text, is_whole=False) if processor else list(text.encode())
        if not tokens:
            raise StagewiseError("the prompt is empty. Give it some text.")
        if processor and len(tokens) >= processor.positions:
            raise StagewiseError(
                f"it has {len(tokens):,} tokens, and the model reads {processor.positions:,}. Shorten it."
            )
        return Prompt(messages if text is None else text, tokens)

    def decode(self, tokens: list[int]) -> str:
        if self._processor:
            return self._processor.template.decode(tokens, with_special=False)
        return bytes(tokens).decode(errors="replace")

    def __iter__(self) -> Iterator[Any]:
        # Give several tokens, since a trace would take a size of one for a constant.
        tokens, processor = (next(self.all()).tokens * 4)[:4], self._processor
        if not processor:
            return iter([(torch.tensor(tokens),)] * 3)
        start = processor.generation_config.decoder_start_token_id if processor.task == "seq2seq_lm" else None
        return iter([({key: ids[0] for key, ids in uncached_input(tokens, tokens[:2], start).items()},)] * 3)


def uncached_input(prompt: list[int], answer: list[int], decoder_start: int | None) -> dict[str, torch.Tensor]:
    """Return a batch of one with all the tokens so far. Its keys are those that a model is traced with on chats."""
    if decoder_start is not None:
        return {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([[decoder_start, *answer]])}
    tokens = torch.tensor([prompt + answer])
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _speaks_in_turns(processor: Any, fitted: Mapping[str, Any] | None) -> bool:
    """Return whether to use the chat template: a model is prompted as it was last trained."""
    if fitted and fitted.get("kind") in ("chat", "text"):
        return bool(fitted.get("template"))
    return not processor.template.is_plain
