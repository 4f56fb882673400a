"""Worker 0 schedules prefill and decode, with a group of answers under way for each worker so that none waits."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from stagewise.common.tree import describe
from stagewise.data.microbatches import Microbatches
from stagewise.data.packing import packed_input
from stagewise.data.prompts import Prompt, uncached_input
from stagewise.devices.allocator import release_freed_memory
from stagewise.errors import StagewiseError
from stagewise.generation.sampling import Sampler, Settings
from stagewise.huggingface.head import Head
from stagewise.huggingface.kv_cache import KVCache
from stagewise.model.frozen.prepacked import prepack
from stagewise.pipeline.commands import Command, CommandKind
from stagewise.pipeline.pipeline import Pipeline
from stagewise.planning.costs import PROMPT_TOKENS


@dataclass
class Answer:
    """What has been generated so far for the prompt of this number. `content` leaves out the end token."""

    number: int
    prompt: Prompt
    tokens: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None

    @property
    def content(self) -> list[int]:
        return self.tokens[:-1] if self.finish_reason == "stop" else self.tokens


class Generator:
    """Answers prompts. Each answer under way has a slot in the KV caches, which a waiting prompt then takes over."""

    def __init__(self, pipeline: Pipeline, builder: Any, leave_training: Callable[[], None]) -> None:
        self._pipeline, self._builder, self._leave_training = pipeline, builder, leave_training
        self._takes_turns = builder.resolved.takes_turns(pipeline.spec)
        self._head = Head(builder.model) if builder.resolved.packed else None  # only packed models have a cache
        self.free_cache()

    def generate(self, prompts: Sequence[Prompt], settings: Settings, seed_words: Sequence[object]) -> list[Answer]:
        """Return the finished answers in the prompts' order, and free the caches."""
        answers = [Answer(number, prompt) for number, prompt in enumerate(prompts)]
        deque(self.stream(answers, settings, seed_words, min(len(answers), self._pipeline.spec.data.batch_size)), 0)
        self.free_cache(self._pipeline.commands.issue(Command(CommandKind.FREE_CACHE)))
        return answers

    def stream(
        self, answers: Iterable[Answer], settings: Settings, seed_words: Sequence[object], at_once: int
    ) -> Iterator[Answer]:
        """Write the answers, and yield one whenever it gains a token. `seed_words` set this call's draws apart."""
        self._waiting, self._settings, self._seed_words = iter(answers), settings, seed_words
        self._slots: dict[int, Answer] = {}
        under_way = deque(filter(None, map(self._begin_pass, self._groups(max(1, at_once)))))
        while under_way:
            group, slots, await_tokens = under_way.popleft()
            yield from [self._append(slot, token) for slot, token in zip(slots, await_tokens(), strict=True)]
            under_way += filter(None, [self._begin_pass(group)])

    def _groups(self, at_once: int) -> list[range]:
        pipeline = self._pipeline
        takes_turns = self._takes_turns and all(device.type == "cpu" for device in pipeline.devices)
        count = 1 if takes_turns else min(at_once, pipeline.plan.replica_size)
        size = -(-at_once // count) if self._head else 1
        return [range(start, start + size) for start in range(0, count * size, size)]

    def _append(self, slot: int, token: int) -> Answer:
        answer, settings = self._slots[slot], self._settings
        answer.tokens.append(token)
        # A model of bytes has no limit, since it reads only the last tokens that fit.
        is_full = settings.config is not None and len(answer.prompt.tokens + answer.tokens) >= settings.context_length
        if token in settings.end_tokens or is_full or len(answer.tokens) >= settings.max_new_tokens:
            self._slots.pop(slot).finish_reason = "stop" if token in settings.end_tokens else "length"
        return answer

    def _begin_pass(self, group: range) -> tuple[range, list[int], Callable[[], list[int]]] | None:
        """Start a prefill of the group's new prompts or, if there are none, a decode step for all its answers."""
        if not (slots := self._admit(group) or [slot for slot in group if slot in self._slots]):
            return None
        command = Command(CommandKind.GENERATE, instructions=[(slot, self._new_sampler(slot)) for slot in slots])
        command = self._pipeline.commands.issue(command, Microbatches([len(slots)], [self._input(slots)], None))
        finish = self.run_pass(command)

        def await_tokens() -> list[int]:
            finish()
            return self._pipeline.exchange.receive(self._pipeline.plan.loss_worker, f"{command.label}/tokens")

        return group, slots, await_tokens

    def _admit(self, group: range) -> list[int]:
        admitted, tokens = [], 0
        for slot in group:
            if slot not in self._slots and tokens < PROMPT_TOKENS and (answer := next(self._waiting, None)):
                self._slots[slot], tokens = answer, tokens + len(answer.prompt.tokens)
                admitted.append(slot)
        return admitted

    def _new_sampler(self, slot: int) -> dict[str, object] | None:
        answer, settings = self._slots[slot], self._settings
        seed_words = [self._pipeline.spec.seed, *self._seed_words, answer.number]
        prompt = answer.prompt.tokens if settings.config else []  # only logits processors read it
        return None if answer.tokens else {"settings": vars(settings), "prompt": prompt, "seed_words": seed_words}

    def _input(self, slots: list[int]) -> object:
        answers, settings = [self._slots[slot] for slot in slots], self._settings
        prompt, written = answers[0].prompt.tokens, answers[0].tokens
        if settings.config is None:
            return torch.tensor([(prompt + written)[-settings.context_length :]])
        if not self._head:
            return uncached_input(prompt, written, settings.decoder_start)
        unread = [torch.tensor(answer.tokens[-1:] or answer.prompt.tokens) for answer in answers]
        starts = [len(answer.prompt.tokens + answer.tokens) - 1 if answer.tokens else 0 for answer in answers]
        return packed_input(unread, None, starts, slots)

    # What every worker does.

    def get_ready(self) -> None:
        """Lay the weights out for decoding, in a run that only generates."""
        pipeline, spec = self._pipeline, self._pipeline.spec
        if self._head and spec.trainer.kernels != "default":
            layers = (built.module for built in pipeline.shard.layers.values())
            with pipeline.precision():
                prepack(layers, may_pad=not spec.partition.memory_gb)
            release_freed_memory()
        # A worker's threads spin for each other. Beside one that is still loading, a pass takes ten times as long.
        pipeline.exchange.total("ready", range(pipeline.plan.workers), None)

    def free_cache(self, _: Command | None = None) -> None:
        self._cache, self._samplers = KVCache(), dict[int, Sampler]()

    def run_pass(self, command: Command) -> Callable[[], None]:
        """Run the first stage if it is here. Return the function that does the rest, and sends worker 0 the tokens."""
        self._leave_training()
        with self._cache.in_use():
            take_outputs = self._pipeline.begin_forward(command)

        @torch.no_grad()
        def finish() -> None:
            with self._cache.in_use():
                outputs = take_outputs()
            for output in outputs:
                rows = zip(command.instructions, self._logits(output), strict=True)
                tokens = [self._sampler(*instruction).choose(logits) for instruction, logits in rows]
                self._pipeline.exchange.send(0, f"{command.label}/tokens", tokens)

        return finish

    def _sampler(self, slot: int, new: dict[str, Any] | None) -> Sampler:
        if new:
            model = getattr(self._builder, "model", None)
            self._samplers[slot] = Sampler(model, Settings(**new["settings"]), new["prompt"], new["seed_words"])
        return self._samplers[slot]

    def _logits(self, output: Any) -> torch.Tensor:
        if self._head:
            with self._pipeline.precision():
                return self._head.logits(self._builder.restore_output(output))
        logits = getattr(output := self._builder.restore_output(output), "logits", output)
        if not (isinstance(logits, torch.Tensor) and logits.dim() == 3):
            raise StagewiseError(
                f"Generating needs logits for each token, but the model gave {describe(output)}. Name them with "
                "model.output, or use action=predict."
            )
        return logits[:, -1].float()
