"""Turns what a row means into token sequences, and marks the tokens that the loss covers.

Each answer follows the very tokens of the prompt that it would be generated from. Where a template rewrites earlier
turns, as by dropping their reasoning, a chat therefore becomes several sequences.
"""

import dataclasses
import itertools
from collections import Counter
from dataclasses import dataclass, field

from stagewise.data.chats.conversation import (
    ASSISTANT,
    REASONING,
    TRAINED,
    Chat,
    Message,
    Pair,
    Prompt,
    Task,
    reference_of,
    shared_start,
    shown,
)
from stagewise.data.pretrained_input import Template
from stagewise.errors import StagewiseError

# What is counted while rows are tokenized.
CUT_SHORT, NO_ANSWER, CUT_OFF, UNWANTED = "cut short", "no answer", "cut off", "unwanted"
INLINED, JOINED_SYSTEM, UNTHOUGHT = "inlined", "joined system", "unthought"


@dataclass
class TokenSequence:
    """Tokens, and for each whether the loss covers it."""

    tokens: list[int]
    trained: list[bool]

    @classmethod
    def trained_from(cls, tokens: list[int], start: int) -> "TokenSequence":
        return cls(tokens, [place >= start for place in range(len(tokens))])


@dataclass
class Tokenized:
    """A row's sequences, and the prompt of its last answer, whose tokens the last sequence starts with."""

    sequences: list[TokenSequence] = field(default_factory=list)
    prompt: Prompt | None = None


class Tokenizer:
    """Tokenizes rows to at most `length` tokens a sequence, and counts what it had to cut or leave out."""

    def __init__(self, template: Template, length: int, trains_on_all: bool) -> None:
        self._template, self._length, self._trains_on_all = template, length, trains_on_all
        self.counts = Counter[str]()

    def __call__(self, row: Chat | Pair | Task) -> Tokenized:
        if isinstance(row, Chat) and not row.is_wanted:
            self.counts[UNWANTED] += 1
            return Tokenized()
        found = (
            self._task(row) if isinstance(row, Task) else self._pair(row) if isinstance(row, Pair) else self._chat(row)
        )
        length, whole = self._length, found.sequences
        kept = [TokenSequence(own.tokens[:length], own.trained[:length]) for own in whole if any(own.trained[1:length])]
        if isinstance(row, Task):
            kept = whole if len(whole[0].tokens) < length else []
        elif isinstance(row, Pair) and len(kept) < 2:
            kept = []
        is_long = any(len(own.tokens) > length for own in whole)
        if is_long or not kept:
            self.counts[CUT_SHORT if kept else CUT_OFF if is_long or isinstance(row, Task) else NO_ANSWER] += 1
        prompt = found.prompt if kept else None
        is_there = prompt and kept[-1].tokens[: len(prompt.tokens)] == prompt.tokens
        return Tokenized(kept, prompt if is_there else None)

    def _chat(self, chat: Chat) -> Tokenized:
        if chat.segments is not None:
            return Tokenized([self._segments(chat.segments)])
        if chat.text is not None:
            tokens = self._template.text_tokens(chat.text, True, self._length) if chat.text.strip() else []
            return Tokenized([TokenSequence.trained_from(tokens, 0)])
        if not self._trains_on_all and any(message.get(TRAINED) for message in chat.messages):
            raise StagewiseError(
                "a turn that is not the assistant's is marked for training. Set data.train_on=all, which spares the "
                "turns that are marked false, or name the mark's key in data.ignore_columns."
            )
        return self._by_answer(chat) if chat.messages else Tokenized()

    def _segments(self, segments: list[tuple[str, bool]]) -> TokenSequence:
        sequence = TokenSequence([], [])
        for text, is_trained in segments:
            tokens = self._template.encode(text, self._length) if len(sequence.tokens) <= self._length else []
            sequence.tokens += tokens
            sequence.trained += [is_trained or self._trains_on_all] * len(tokens)
        return sequence

    def _by_answer(self, chat: Chat) -> Tokenized:
        template, length, messages, on_all = self._template, self._length, chat.messages, self._trains_on_all
        turns, found, done = template.turns(chat, self.counts), Tokenized(), 0
        first = max(1, 0 if on_all else chat.given)  # a template cannot render a prompt without turns

        def add(tokens: list[int], start: int, is_trained: bool, number: int) -> None:
            """Add the tokens of the messages from `done` on. Those from `start` are the answer, message `number`."""
            last = found.sequences[-1] if found.sequences else None
            if last is None or tokens[: len(last.tokens)] != last.tokens:
                # The earlier turns have been trained in their own sequence.
                before = template.encode(turns.before_next_turn(done), length) if on_all and 0 < done < number else []
                known = shared_start(before, tokens) if before else start if done else 0
                found.sequences.append(last := TokenSequence(tokens[:known], [False] * known))
            spared = self._spared(chat, range(done, number), tokens) if on_all else [range(start)]
            last.trained += [
                is_trained if place >= start else not any(place in span for span in spared)
                for place in range(len(last.tokens), len(tokens))
            ]
            last.tokens = tokens

        for number, message in enumerate(messages):
            is_trained = message.get(TRAINED, True)
            if number < first or not _is_answer(message) or not (is_trained or on_all):
                continue
            asked = template.encode(prompt := turns.prompt(number), length)
            if len(asked) >= length:  # so are those of all later turns
                add([*asked, 0][: length + 1], length, False, number)
                return found
            answer, tail = turns.answer(number, prompt)
            answer += tail if on_all and number == len(messages) - 1 else ""
            add(template.encode_after(prompt, asked, answer, length), len(asked), is_trained, number)
            if is_trained:
                found.prompt = Prompt(shown(messages[:number]), asked, reference_of(message))
            done = number + 1
        if on_all and done < len(messages):
            tokens = template.encode(turns.whole(len(messages)), length)
            add(tokens, len(tokens), False, len(messages))
        return found

    def _spared(self, chat: Chat, numbers: range, tokens: list[int]) -> list[range]:
        """Return the places of those of these messages that are marked as not to be trained on."""
        template, messages = self._template, chat.messages
        spared = [number for number in numbers if not messages[number].get(TRAINED, True)]
        if spared and (len(spared) == len(numbers) or not all(isinstance(messages[n]["content"], str) for n in spared)):
            return [range(len(tokens))]

        def first_change(number: int, content: str) -> int:
            changed = [*messages[:number], messages[number] | {"content": content}, *messages[number + 1 :]]
            turns = template.turns(dataclasses.replace(chat, messages=changed))
            text = turns.prompt(numbers.stop) if numbers.stop < len(messages) else turns.whole(numbers.stop)
            return shared_start(template.encode(text, self._length), tokens)

        def span(number: int, text: str) -> range:
            other = "1" if text.lstrip().startswith("0") else "0"
            return range(first_change(number, other), first_change(number, text + "0") + 1)

        return [span(number, text) for number in spared if (text := messages[number]["content"]).strip()]

    def _pair(self, pair: Pair) -> Tokenized:
        """Tokenize a pair as TRL does: an answer is all that follows the prompt, also after its end token."""
        template, length, prompt = self._template, self._length, pair.prompt
        if prompt.text is not None:
            both = [template.text_tokens(prompt.text + answer, True, length) for answer in (pair.chosen, pair.rejected)]
            tokens = template.text_tokens(prompt.text, False, length)
            tokens = tokens[: min(shared_start(tokens, own) for own in both)]
            given, reference = prompt.text, pair.chosen.strip()
        else:
            (tokens, chosen), (_, rejected) = (self._answered(prompt, own) for own in (pair.chosen, pair.rejected))
            both, given, reference = [chosen, rejected], shown(prompt.messages), reference_of(pair.chosen[-1])
        sequences = [TokenSequence.trained_from(own, len(tokens)) for own in both]
        return Tokenized(sequences, Prompt(given, tokens, reference))

    def _answered(self, chat: Chat, answer: list[Message]) -> tuple[list[int], list[int]]:
        """Return the tokens of the prompt, and those of the prompt with the answer."""
        template, number = self._template, len(chat.messages)
        turns = template.turns(dataclasses.replace(chat, messages=[*chat.messages, *answer]), self.counts)
        tokens = template.encode(prompt := turns.prompt(number), self._length)
        if len(answer) == 1:
            text = "".join(turns.answer(number, prompt))
        elif (text := turns.whole(number + len(answer))).startswith(prompt):
            text = text[len(prompt) :]
        else:
            raise StagewiseError(
                "an answer has several turns, and the chat template rewrites their prompt. Move all but the last into "
                "the prompt, or give another template with data.template."
            )
        return tokens, template.encode_after(prompt, tokens, text, self._length)

    def _task(self, task: Task) -> Tokenized:
        tokens = prompt_tokens(task.prompt, self._template, self._length, self.counts)
        return Tokenized([TokenSequence(tokens, [False] * len(tokens))], Prompt(task.given, tokens, None, task.columns))


def prompt_tokens(chat: Chat, template: Template, most: int, counts: Counter[str] | None = None) -> list[int]:
    """Return the tokens from which an answer to the chat is generated. A result of more than `most` has been cut."""
    if not (chat.text or any(message["content"] for message in chat.messages)):
        raise StagewiseError("the prompt is empty. Give it some text.")
    if chat.text is not None:
        return template.text_tokens(chat.text, False, most)
    return template.encode(template.turns(chat, counts).prompt(len(chat.messages)), most)


def _is_answer(message: Message) -> bool:
    return message["role"] == ASSISTANT and bool(
        message["content"].strip() or message.keys() & {"tool_calls", REASONING}
    )


def marked(sequence: TokenSequence, template: Template) -> str:
    """Return an excerpt of the sequence as text, with the trained parts in double brackets."""
    runs = itertools.groupby(zip(sequence.tokens, sequence.trained, strict=True), key=lambda pair: pair[1])
    parts = [(trained, template.decode([token for token, _ in run], with_special=True)) for trained, run in runs]
    parts = [(trained, text if len(text) <= 300 else f"{text[:200]} ... {text[-80:]}") for trained, text in parts]
    return "".join(f"[[{text}]]" if trained else text for trained, text in parts[:6]) + " ..." * (len(parts) > 6)
