"""The held-out prompts that a chat model answers when it is evaluated: a few as samples, and all for exact match."""

import dataclasses
import functools
from collections.abc import Iterator

from stagewise.config.actions import Scope
from stagewise.config.schema import Spec
from stagewise.data.chats.conversation import Prompt
from stagewise.data.chats.store import Chats
from stagewise.errors import StagewiseError, counted
from stagewise.generation.settings import Settings, settings_for
from stagewise.planning.costs import cache_room
from stagewise.planning.plan import Behaviour
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.training.datasets import Datasets

_ROWS_FOR_SAMPLES = 1000  # that are looked at
_MOST_AT_ONCE = 16


class HeldOut:
    """Knows which prompts of the evaluated data are answered, with which settings, and what cache that takes."""

    def __init__(self, spec: Spec, model: ResolvedModel, behaviour: Behaviour, datasets: Datasets) -> None:
        self._spec, self._datasets, traits = spec, datasets, spec.action_traits
        loader = datasets.main if traits.scores else datasets.val if traits.trains else None
        self._scores_answers = bool(loader and spec.answer_metrics)
        if traits.scope is Scope.PLAN and datasets.has_validation():  # a plan opens only the training data
            loader = datasets.main
        gives_logits = model.output == "logits" and model.loss and not spec.data.collate
        self._chats = loader.dataset if loader and isinstance(loader.dataset, Chats) and gives_logits else None
        # Further forward passes would change what such a model learns.
        self._keeps_state = bool(behaviour.changed or behaviour.changes_buffers) or (
            behaviour.needs_one_microbatch and not model.packed
        )
        self.at_once = min(spec.data.batch_size, _MOST_AT_ONCE)

    def _prompts(self, rows: int | None = None) -> Iterator[Prompt]:
        if self._chats is not None:
            yield from filter(None, map(self._chats.prompt, range(len(self._chats))[:rows]))

    @functools.cached_property
    def samples(self) -> list[Prompt]:
        """The first few prompts that differ. One that repeats a reference is taken only for want of others."""
        wanted, distinct, varied = self._spec.generate.samples, dict[object, Prompt](), dict[object, Prompt]()
        for prompt in () if self._keeps_state else self._prompts(_ROWS_FOR_SAMPLES):
            if len(varied) == wanted:
                break
            if distinct.setdefault(tokens := tuple(prompt.tokens), prompt) is prompt:
                varied.setdefault(prompt.reference or tokens, prompt)
        chosen = list(varied.values())
        return (chosen + [prompt for prompt in distinct.values() if prompt not in chosen])[:wanted]

    def with_references(self) -> Iterator[Prompt]:
        return (prompt for prompt in self._prompts() if prompt.reference is not None)

    @functools.cached_property
    def settings(self) -> Settings:
        assert self._datasets.processor and self._chats is not None
        ends = self._chats.fitted["end_tokens"]
        return settings_for(self._spec.generate, self._datasets.processor, ends, strict=False)

    @functools.cached_property
    def _references(self) -> tuple[int, int, int]:
        """How many prompts have a reference, and the tokens of the longest such prompt and of the longest reference."""
        count = prompt_length = reference_length = 0
        processor = self._datasets.processor
        for prompt in self.with_references():
            assert processor and prompt.reference
            tokens = processor.template.encode(prompt.reference, processor.positions)
            count, prompt_length = count + 1, max(prompt_length, len(prompt.tokens))
            reference_length = max(reference_length, len(tokens))
        return count, prompt_length, reference_length

    @property
    def settings_for_matching(self) -> Settings:
        """The settings for exact match. Unless the user has set a limit, the longest reference has room."""
        if self._spec.generate.max_new_tokens:
            return self.settings
        limit = self.settings.max_new_tokens + self._references[2]
        return dataclasses.replace(self.settings, max_new_tokens=limit, max_length=None, max_seconds=None)

    def check(self) -> list[str]:
        """Refuse exact match where there is nothing to match, and return notes for the user."""
        notes = []
        if self._keeps_state and self._spec.generate.samples and next(self._prompts(_ROWS_FOR_SAMPLES), None):
            notes.append("There are no samples, since generating could change the state that this model keeps.")
        for name in self._spec.answer_metrics if self._scores_answers else ():
            if not (count := self._references[0]):
                raise StagewiseError(
                    f"metrics.{name} compares a chat model's answers with held-out ones, and the evaluated data has "
                    f"none. Give it chats that end in an answer, with data=chat; or add metrics.{name}=null."
                )
            if self._chats is not None and (lacking := len(self._chats) - count):
                notes.append(
                    f"val_{name} leaves out {counted(lacking, 'row')} with no whole prompt or no text to match."
                )
        return notes

    @property
    def cache_shape(self) -> tuple[int, int]:
        """The answers under way at once, and the most positions of each, for whichever use takes more."""
        uses = []
        if self.samples:
            uses.append((len(self.samples), max(len(prompt.tokens) for prompt in self.samples), self.settings))
        if self._spec.answer_metrics and self._references[0]:
            uses.append((*self._references[:2], self.settings_for_matching))
        shapes = [
            (min(count, self.at_once), cache_room(min(longest + settings.max_new_tokens, settings.context_length)))
            for count, longest, settings in uses
        ]
        return max(shapes, key=lambda shape: shape[0] * shape[1], default=(0, 0))
