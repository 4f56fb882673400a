"""The datasets that worker 0 opens for an action."""

import dataclasses
import functools
from collections import deque
from typing import Any

from torch.utils.data import IterableDataset

from stagewise.common.limits import usable_memory
from stagewise.config.actions import Scope
from stagewise.config.instantiate import takes, target_of
from stagewise.config.schema import DataSpec, Spec
from stagewise.data.chats.store import Chats
from stagewise.data.loader import Batch, Loader
from stagewise.data.prompts import Prompts
from stagewise.data.samples import Samples
from stagewise.errors import StagewiseError
from stagewise.generation.settings import Settings, settings_for, settings_for_bytes
from stagewise.huggingface.rope import static_length
from stagewise.huggingface.source import PretrainedSource
from stagewise.planning.sizing import converted_bytes


class Datasets:
    """The datasets that an action needs. It runs on `main`, and `val` reuses whatever was fitted to that."""

    def __init__(self, spec: Spec, fitted: dict[str, Any] | None) -> None:
        if spec.action_traits.generates:
            spec = dataclasses.replace(spec, data=_prompts_as_data(spec))
        self._spec, self.fitted = spec, fitted
        self.inherited = fitted  # from the weights that the run starts with
        self.is_checked = False  # whether it was compared with the data that the run began with
        assert spec.main_split
        self._split = spec.main_split
        objective = target_of(spec.objective, "objective") if spec.objective else None
        self._rows_for = getattr(objective, "rows_for", "supervised")
        source = getattr(spec.data, self._split)
        only_plans = spec.action_traits.scope is Scope.PLAN
        key = f"data.{self._split}"
        conversion = functools.partial(converted_bytes, spec, usable_memory())
        self.processor = (
            PretrainedSource(spec.model, source, key, only_plans, conversion, spec) if spec.model.name else None
        )
        if fitted is None and self._split != "train" and spec.data.train and takes(source, key, "fitted"):
            self.fitted = getattr(self._open("train").dataset, "fitted", None)
        self.main = self._open(self._split)
        self.fitted = getattr(self.main.dataset, "fitted", self.fitted)
        self.val = self._open("val") if spec.action_traits.trains and self.has_validation() else None

    def has_validation(self) -> bool:
        """Return whether there is a `data.val`, and it is not the held-out part of a file of which none is held out."""
        data, source, trainer = self._spec.data, self.main.source, self._spec.trainer
        if not data.val or not source or source.has_validation or data.val != {**(data.train or {}), "split": "val"}:
            return bool(data.val)
        for key, value in (
            ("eval_every", trainer.eval_every),
            ("monitor", trainer.monitor != "val_loss" and trainer.monitor),
        ):
            if value:
                raise StagewiseError(
                    f"trainer.{key}={value}, but data.val_fraction=0 leaves nothing to evaluate on. Add "
                    f"data.val_path=FILE, or drop trainer.{key}."
                )
        return False

    @property
    def notes(self) -> list[str]:
        """Return what a built-in format guessed. A user's dataset may use `notes` for something else."""
        return list(self.main.dataset.notes) if isinstance(self.main.dataset, Samples) else []

    @property
    def warnings(self) -> list[str]:
        main, val = self.main.dataset, self.val.dataset if self.val else None
        warnings = list(main.warnings) if isinstance(main, Samples | Prompts) else []
        if isinstance(main, Chats) and isinstance(val, Chats) and val.source and val.source.part == "all":
            repeats = val.count_repeats_of(main)
            if repeats:
                warnings.append(f"The training data has {repeats:,} of the {len(val):,} rows for validation too.")
        return warnings

    def _open(self, split: str, **changes: Any) -> Loader:
        data = dataclasses.replace(self._spec.data, **changes)
        loader = Loader(data, split, self._spec.seed, self.fitted, self.processor, self._rows_for)
        loader.needs_targets = self._spec.action_traits.needs_targets
        if isinstance(loader.dataset, Chats) and self.processor and loader.needs_targets:
            settings = self.processor.config.get_text_config()
            counts_length = static_length(self.processor.config) is not None
            loader.dataset.reads_last_token = counts_length or bool(getattr(settings, "output_router_logits", False))
        return loader

    def generation_settings(self, facts: dict[str, Any]) -> Settings:
        """Return the settings of an action whose data is prompts. `facts` are those of the data it was trained on."""
        if self.processor:
            return settings_for(self._spec.generate, self.processor, self.main.dataset.end_tokens)
        if facts.get("vocabulary") != 256:
            raise StagewiseError(
                f"action={self._spec.action} needs a language model: model=huggingface, or a run that was trained on "
                "data=text."
            )
        return settings_for_bytes(self._spec.generate, facts["length"])

    def reopened(self, batch_size: int) -> Loader:
        """Return another loader of the main dataset, whose reading leaves `main` as it is."""
        return self._open(self._split, batch_size=batch_size)

    def sample(self) -> Batch:
        """Return the first batch, and check that no dataset is empty or has a token that the model lacks."""
        if self.val:
            self.val.first_batch()
        batch = self.main.first_batch()
        self._check_tokens()
        return batch

    def _check_tokens(self) -> None:
        """Refuse a token that the model has no row for now, and not when training comes to it."""
        if not (self.processor and (token_range := self.processor.token_range) and token_range.may_be_exceeded):
            return
        for loader in filter(None, (self.main, self.val)):
            if isinstance(loader.dataset, Prompts):
                token_range.check(max((max(prompt.tokens) for prompt in loader.dataset.all()), default=0))
            elif isinstance(largest := getattr(loader.dataset, "largest_token", None), int):
                token_range.check(largest)
            elif not isinstance(loader.dataset, IterableDataset):  # a stream may never end
                deque(loader.whole(), 0)  # each batch is checked as it is made

    def rewind(self) -> None:
        """Reopen the streams, since reading a sample may have consumed part of them."""
        if isinstance(self.main.dataset, IterableDataset):
            self.main = self._open(self._split)
        if self.val and isinstance(self.val.dataset, IterableDataset):
            self.val = self._open("val")


def _prompts_as_data(spec: Spec) -> DataSpec:
    given = spec.data.predict or {}
    prompts = {
        "_target_": f"{Prompts.__module__}.{Prompts.__name__}",
        "prompt": spec.generate.prompt,
        "system": spec.generate.system,
        **{
            key: given.get(key)
            for key in ("path", "encoding", "columns", "ignore_columns", "template", "template_kwargs")
        },
    }
    if spec.action_traits.converses:
        prompts["path"] = None
    return DataSpec(None, None, prompts, batch_size=3, shuffle=False, num_workers=0, collate=None)
