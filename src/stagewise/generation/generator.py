"""Worker 0 schedules prefill and decode, with a group of answers under way for each worker so that none waits."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stagewise.data.microbatches import Microbatches, microbatch_sizes
from stagewise.data.packing import spanned_input
from stagewise.data.prompts import Prompt, uncached_input
from stagewise.generation.passes import GenerationPasses
from stagewise.generation.settings import FinishReason, Settings
from stagewise.generation.slots import CachedTokens
from stagewise.messages.control import Control, Stopped
from stagewise.messages.protocol import Progress
from stagewise.pipeline.commands import Command, CommandKind
from stagewise.planning.costs import PROMPT_TOKENS

_PROGRESS_SECONDS = 1.0


@dataclass
class Answer:
    """What has been generated so far for the prompt of this number. `Settings.text` gives its text."""

    number: int
    prompt: Prompt
    tokens: list[int] = field(default_factory=list)  # with the end token, if one came
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # of the prompt, which were not computed again
    began: float = 0.0


@dataclass(frozen=True)
class _Pass:
    """One GENERATE command that is under way. It gives a token for each of `slots`, the group's slots in use."""

    group: range
    slots: list[int]
    await_tokens: Callable[[], list[int]]


class Generator:
    """Answers prompts. Each answer under way has a slot in the KV caches, which a waiting prompt then takes over."""

    def __init__(self, passes: GenerationPasses, control: Control) -> None:
        self._passes, self._pipeline, self._control = passes, passes.pipeline, control
        self._cached: CachedTokens | None = None  # a model that is not packed has no cache
        self._reported = 0.0

    def generate(
        self, prompts: Sequence[Prompt], settings: Settings, seed_words: Sequence[object], at_once: int | None = None
    ) -> list[Answer]:
        """Return the finished answers in the prompts' order. By default, `data.batch_size` are under way at once.

        If the run is asked to stop, this raises `Stopped`, since the answers could take longer than a scheduler waits.
        """
        answers = [Answer(number, prompt) for number, prompt in enumerate(prompts)]
        at_once = min(len(answers), at_once or self._pipeline.spec.data.batch_size)
        waiting = itertools.takewhile(lambda _: not self._control.stop_requested, answers)
        for answer in self.stream(waiting, settings, seed_words, at_once):
            if self._control.stop_requested:
                self.cut_off(answer)
        if self._control.stop_requested:
            raise Stopped
        return answers

    def stream(
        self,
        answers: Iterable[Answer],
        settings: Settings,
        seed_words: Sequence[object],
        at_once: int,
        keeps_cache: bool = False,
    ) -> Iterator[Answer]:
        """Write the answers, and yield one whenever it gains a token. `seed_words` set this call's draws apart.

        With `keeps_cache`, the next such call goes on from this one's cache, so the weights must not change between.
        """
        self._waiting, self._settings, self._seed_words = iter(answers), settings, seed_words
        self._active: dict[int, Answer] = {}
        builder = self._passes.builder
        if builder.resolved.packed and not (keeps_cache and self._cached):
            self._cached = CachedTokens(builder.model.config)
        under_way = deque(filter(None, map(self._begin_pass, self._groups(max(1, at_once)))))
        try:
            while under_way:
                done = under_way.popleft()
                yield from [self._append(*pair) for pair in zip(done.slots, done.await_tokens(), strict=True)]
                under_way += filter(None, [self._begin_pass(done.group)])
        except GeneratorExit:  # the caller has stopped early, and other workers may still wait for this one's stages
            for unfinished in under_way:
                unfinished.await_tokens()
            raise
        if not keeps_cache:
            self._cached = None
            self._passes.free_cache(self._pipeline.commands.issue(Command(CommandKind.FREE_CACHE)))

    def cut_off(self, answer: Answer) -> None:
        """End the answer that `stream` has just yielded, and free its slot."""
        answer.finish_reason = answer.finish_reason or "length"
        self._active = {slot: active for slot, active in self._active.items() if active is not answer}

    def _groups(self, at_once: int) -> list[range]:
        """Share the slots out into groups, each of which goes through the stages as one micro-batch."""
        pipeline = self._pipeline
        is_on_cpu = all(device.type == "cpu" for device in pipeline.devices)
        takes_turns = is_on_cpu and self._passes.builder.resolved.takes_turns(pipeline.spec)
        count = 1 if takes_turns or pipeline.plan.streams else min(at_once, pipeline.plan.replica_size)
        sizes = microbatch_sizes(at_once, count) if self._cached else [1] * count
        return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))

    def _append(self, slot: int, token: int) -> Answer:
        answer, now = self._active[slot], time.perf_counter()
        answer.tokens.append(token)
        answer.finish_reason = self._settings.finish_reason(answer.prompt.tokens, answer.tokens, now - answer.began)
        if answer.finish_reason:
            del self._active[slot]
        if now - self._reported > _PROGRESS_SECONDS:
            self._reported = now
            self._control.send(Progress())
        return answer

    def _begin_pass(self, group: range) -> _Pass | None:
        """Start a pass that decodes the group's answers, and prefills the prompts that take its free slots."""
        slots, input = self._cached_pass(group, self._cached) if self._cached else self._uncached_pass(group[0])
        if not slots:
            return None
        pipeline = self._pipeline
        input, place = _of_several_tokens(input)
        samplers = [(slot, self._sampler_arguments(slot)) for slot in slots]
        command = Command(CommandKind.GENERATE, instructions=(place, samplers))
        command = pipeline.commands.issue(command, Microbatches([len(slots)], [input], None))
        finish = self._passes.begin(command)

        def await_tokens() -> list[int]:
            finish()
            return pipeline.exchange.receive(pipeline.plan.loss_worker, f"{command.label}/tokens")

        return _Pass(group, slots, await_tokens)

    def _cached_pass(self, group: range, cached: CachedTokens) -> tuple[list[int], Any]:
        """Return the slots and the packed input of a pass: the answers' newest tokens, and then any new prompts."""
        spans = [cached.decode(slot, self._active[slot].tokens[-1]) for slot in group if slot in self._active]
        prefilled = 0
        for slot in group:
            if slot not in self._active and prefilled < PROMPT_TOKENS and (answer := self._admit(slot)):
                spans.append(span := cached.prefill(slot, answer.prompt.tokens))
                answer.cached_tokens, prefilled = span.start, prefilled + span.length
        tokens = [token for span in spans for token in cached.of(span)]
        return [span.slot for span in spans], spanned_input(torch.tensor(tokens), spans) if spans else None

    def _uncached_pass(self, slot: int) -> tuple[list[int], Any]:
        """Return the slots and the input of a pass that reads one answer's whole text again."""
        if not (answer := self._active.get(slot) or self._admit(slot)):
            return [], None
        settings, prompt = self._settings, answer.prompt.tokens
        if settings.config is None:
            return [slot], torch.tensor([(prompt + answer.tokens)[-settings.context_length :]])
        return [slot], uncached_input(prompt, answer.tokens, settings.decoder_start)

    def _admit(self, slot: int) -> Answer | None:
        """Give the slot to the next waiting answer, if there is one."""
        if answer := next(self._waiting, None):
            self._active[slot], answer.began = answer, time.perf_counter()
        return answer

    def _sampler_arguments(self, slot: int) -> dict[str, Any] | None:
        """Return what the last stage makes a new answer's `Sampler` from, or None if the answer has one already."""
        if (answer := self._active[slot]).tokens:
            return None
        seed_words = [self._pipeline.spec.seed, *self._seed_words, answer.number]
        return {"seed_words": seed_words, **self._settings.for_sampler(answer.prompt.tokens)}


def _of_several_tokens(input: Any) -> tuple[Any, int]:
    """Pad a causal model's lone token, and return the place of the logits that are wanted.

    Hybrid models take a lone token for a step of cached decoding, and go another way than their trace does.
    """
    if isinstance(input, dict) and "attention_mask" in input and input["input_ids"].shape[1] == 1:
        return {"input_ids": input["input_ids"].repeat(1, 2), "attention_mask": torch.tensor([[1, 0]])}, 0
    return input, -1
