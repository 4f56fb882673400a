"""The prompts of `action=generate`: the one that was typed, or those in a file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from stagewise.config.typed import show
from stagewise.data.chats.columns import Columns
from stagewise.data.chats.conversation import ASSISTANT, SYSTEM, Chat, Message, Pair, Prompt, Task, reference_of, shown
from stagewise.data.chats.files import chat_files
from stagewise.data.chats.formats import understand
from stagewise.data.chats.rows import SUFFIXES, Row, rows_of
from stagewise.data.chats.store import blaming
from stagewise.data.chats.templates import chosen_template
from stagewise.data.chats.tokens import prompt_tokens
from stagewise.data.files.compression import content_suffix
from stagewise.data.files.encodings import open_text
from stagewise.data.files.paths import existing_paths
from stagewise.data.samples import own_fitted
from stagewise.data.source import checksum
from stagewise.errors import StagewiseError, listing, shown_path


class Prompts(IterableDataset[Any]):
    """The prompts to answer. As a dataset, it gives only the start of the first, for inspecting the model."""

    def __init__(
        self,
        prompt: str | None,
        path: str | list[str] | None,
        encoding: str | None = None,
        fitted: Mapping[str, Any] | None = None,
        processor: Any = None,
        system: str | None = None,
        columns: Mapping[str, str] | None = None,
        ignore_columns: Sequence[str] | None = None,
        template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Read and check the prompts, of which there may be none yet. With no `processor`, tokens are bytes.

        `system` is the system prompt of those that have none.
        """
        if processor and processor.task not in ("causal_lm", "seq2seq_lm"):
            raise StagewiseError(f"{processor.key} is for {processor.task}, and writes no text. Use action=predict.")
        self._prompt, self._encoding, self._processor, self._system = prompt, encoding, processor, system
        self._path, self._fitted = path, fitted or {}
        found = [chat_files(own) for own in existing_paths(path, "data.path")] if path and prompt is None else []
        self._files, unread = ([file for own in found for file in own[side]] for side in (0, 1))
        self.warnings = (
            [f"Not read, since it is of another format: {listing(map(shown_path, unread))}."] if unread else []
        )
        self.template: Any = None
        self._columns, self._changes = Columns(columns, ignore_columns), dict[str, Any]()
        if processor:
            learned = own_fitted(fitted, "chat")
            self.template, self._changes = chosen_template(processor.template, template, template_kwargs, learned)
            self._columns.template_shows = self.template.shows
        is_causal, is_conversation = processor and processor.task == "causal_lm", prompt is None and not path
        if is_conversation and not is_causal:
            raise StagewiseError("A conversation needs a causal language model from transformers. Use action=generate.")
        self.has_template = bool(is_causal and (template or is_conversation or self._speaks_in_turns()))
        self._uses_template = self.has_template
        self._is_as_published = not (is_conversation or template or self._fitted.get("kind") == "chat")
        lengths = [len(prompt.tokens) for prompt in self.all()]  # so that a bad row is refused before any work
        self.count, self.longest = len(lengths), max(lengths, default=0)
        if self._files and not self.count:
            raise StagewiseError(f"{self.name} holds no prompt. Give it one on each line.")
        if self._files:
            self._columns.refuse_unused(self._columns.seen, self._fitted.get("columns", {}), self.name)

    def _speaks_in_turns(self) -> bool:
        """Return whether to use the chat template: a model is prompted as it was last trained."""
        if self._fitted.get("kind") in ("chat", "text"):
            return bool(self._fitted.get("template"))
        return not self.template.is_plain

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """Return the tokens that end an answer: those that the model was trained on, and the template's.

        A published model that answers under its own template stops only where transformers would stop it.
        """
        ends_turns = self._uses_template and (self.template.is_plain or not self._is_as_published)
        of_turns = self.template.end_tokens if ends_turns else ()
        return tuple(dict.fromkeys([*of_turns, *self._fitted.get("end_tokens", ())]))

    @property
    def digest(self) -> str:
        """Return a checksum of the prompts as given, since a template may write today's date into the tokens."""
        chats = (repr((own.text, own.messages, own.variables or None)).encode() for _, own, _ in self._chats())
        return checksum(chats) + (checksum([self.template.text.encode()]) if self._changes else "")

    @property
    def name(self) -> str:
        return f"data.path={show(self._path)}" if self._prompt is None else "generate.prompt"

    def all(self) -> Iterator[Prompt]:
        for place, chat, reference in self._chats():
            with blaming(place):
                prompt = self._as_prompt(chat)
            yield replace(prompt, reference=prompt.reference or reference, place=place)

    def of_messages(self, messages: Sequence[Message]) -> Prompt:
        """Return the prompt for the next answer in a conversation."""
        chat = understand({"messages": list(messages)}, Columns())
        assert isinstance(chat, Chat)
        prompt = self._as_prompt(chat)
        if token_range := self._processor.token_range:
            token_range.check(max(prompt.tokens))
        return prompt

    def _chats(self) -> Iterator[tuple[str, Chat, str | None]]:
        """Yield each row's place and its chat, and its answer if that is not in the chat."""
        for place, given in self._rows():
            with blaming(place):
                row = self._understand(given)
            if isinstance(row, Pair):
                yield (
                    place,
                    row.prompt,
                    row.chosen.strip() if isinstance(row.chosen, str) else reference_of(row.chosen[-1]),
                )
            else:
                yield place, row.prompt if isinstance(row, Task) else row, None

    def _understand(self, row: Any) -> Chat | Pair | Task:
        if isinstance(row, str):
            return understand({"prompt": row}, Columns(), "generate")
        # After training on rewards, a prompt's other keys are the rewards' columns, and no part of the prompt.
        is_task = self._fitted.get("rows_for") == "grpo" and isinstance(row, dict) and "chosen" not in row
        is_task = is_task and "prompt" in self._columns.of_row(row)
        return understand(row, self._columns, "grpo" if is_task else "generate")

    def _rows(self) -> Iterator[Row]:
        if self._prompt is not None:
            yield "generate.prompt", self._prompt
        for file in self._files:
            if content_suffix(file) in (*SUFFIXES, ".csv", ".tsv"):
                yield from rows_of(file, self._encoding)
                continue
            with open_text(file, self._encoding, "Give JSONL, or a text file with a prompt on each line.") as lines:
                for number, line in enumerate(lines, 1):
                    if line.strip():
                        yield f"{file}, line {number}", line.removesuffix("\n")

    def _as_prompt(self, chat: Chat) -> Prompt:
        messages, reference, processor = list(chat.messages), None, self._processor
        while messages and messages[-1]["role"] == ASSISTANT:  # as in a file that was trained on
            reference = reference_of(messages.pop())
        given = shown(messages) if chat.text is None else chat.text
        if self._system and chat.text is None and not any(own["role"] == SYSTEM for own in messages):
            messages.insert(0, {"role": SYSTEM, "content": self._system})
        if chat.text is None and len(messages) == 1 and not self.has_template:
            chat = Chat(text=given)
        if not given:
            raise StagewiseError("the prompt is empty. Give it some text.")
        if not processor and chat.text is None:
            raise StagewiseError("this model has no tokenizer, so it cannot take a chat. Give it plain text.")
        if not processor:
            return Prompt(given, list(given.encode()), reference)
        self._uses_template |= chat.text is None
        if not (tokens := prompt_tokens(replace(chat, messages=messages), self.template, processor.positions)):
            raise StagewiseError("the prompt is empty. Give it some text.")
        if len(tokens) >= processor.positions:
            raise StagewiseError(
                f"it leaves no room for an answer: the model reads {processor.positions:,} tokens. Shorten it."
            )
        return Prompt(given, tokens, reference)

    def __iter__(self) -> Iterator[Any]:
        # Give several tokens, since a trace would take a size of one for a constant.
        first = next(self.all(), None) or self._as_prompt(Chat(text="Hello"))
        tokens, processor = (first.tokens * 4)[:4], self._processor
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
