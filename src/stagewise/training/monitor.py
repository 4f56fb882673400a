"""Follows `trainer.monitor` through a run's evaluations."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from stagewise.callbacks import EarlyStopping
from stagewise.common.forking import in_a_child
from stagewise.config.instantiate import target_of
from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError, suggest
from stagewise.messages.protocol import TrainingState
from stagewise.model.builder import CPU
from stagewise.storage.result import SCORED
from stagewise.training.measuring import MetricSet


def with_monitor(spec: Spec, rising: Sequence[str]) -> tuple[Spec, list[str]]:
    """Settle which number decides the best step and which way is better, and return warnings too.

    While `trainer.monitor` is left alone, it is the number that early stopping watches. A key that the loss or a
    callback may add can be checked only at the first evaluation. `rising` is the objective's `higher_is_better`.
    """
    mode, key = str(spec.trainer.monitor_mode), spec.trainer.monitor
    stoppers = {
        name: node
        for name, node in spec.callbacks.items()
        if node and target_of(node, f"callbacks.{name}") is EarlyStopping
    }
    if stoppers and key == "val_loss" and mode != "max":
        stopper = next(iter(stoppers.values()))
        mode, key = stopper.get("mode", "min"), stopper.get("metric", "val_loss")
    higher_is_better: dict[str, bool | None] = {f"val_{name}": True for name in ("accuracy", *rising)}
    watched = {key, *(node.get("metric", "val_loss") for node in stoppers.values())}
    if watched != {"val_loss"} and (spec.action_traits.trains or spec.action_traits.scores):
        higher_is_better |= in_a_child(lambda: MetricSet(spec.metrics, CPU).directions())

    def settled(mode: str, key: str) -> Any:
        return mode if mode != "auto" else "max" if higher_is_better.get(key) else "min"

    callbacks = spec.callbacks | {
        name: {**node, "mode": settled(node.get("mode", "min"), node.get("metric", "val_loss"))}
        for name, node in stoppers.items()
    }
    trainer = dataclasses.replace(spec.trainer, monitor=key, monitor_mode=settled(mode, key))
    spec = dataclasses.replace(spec, trainer=trainer, callbacks=callbacks)
    if key == "val_loss" or not (spec.action_traits.trains or spec.action_traits.scores):
        return spec, []
    if spec.data.val is None:
        raise StagewiseError(f"trainer.monitor={key}, but data.val is not set. Set it, or drop trainer.monitor.")
    if f"val_{key}" in higher_is_better:
        raise StagewiseError(f"trainer.monitor={key} is not in the evaluation. Did you mean val_{key}?")
    if higher_is_better.get(key) is not (trainer.monitor_mode == "min"):
        return spec, []
    wanted = "max" if mode == "min" else "min"
    return spec, [
        f"The best step is taken to be that with the worst {key}. Did you mean trainer.monitor_mode={wanted}?"
    ]


class Monitor:
    """Knows the current step's evaluation, if it had one, and the best so far."""

    def __init__(self, spec: Spec, state: TrainingState) -> None:
        self._mode, self._key = spec.trainer.monitor_mode, spec.trainer.monitor
        is_same = state.monitor == f"{self._mode} {self._key}"
        self.evaluation = state.evaluation or ({} if state.val_loss is None else {"val_loss": state.val_loss})
        self._score, self._best_score = (state.score, state.best_score) if is_same else (None, None)
        self._best_val_loss = state.best_val_loss

    @property
    def val_loss(self) -> float | None:
        return self.evaluation.get("val_loss")

    def forget_evaluation(self) -> None:
        self.evaluation, self._score = {}, None

    def observe(self, record: dict[str, Any]) -> bool:
        """Take in an evaluation, and return whether it is the best so far."""
        if self._key not in record or self._key == SCORED:
            raise StagewiseError(f"trainer.monitor={self._key} is not in the evaluation. {suggest(self._key, record)}")
        score = record[self._key] * (1 if self._mode == "min" else -1)
        is_best = self._best_score is None or score < self._best_score
        self.evaluation, self._score, self._best_score = record, score, score if is_best else self._best_score
        self._best_val_loss = min(loss for loss in (self._best_val_loss, record["val_loss"]) if loss is not None)
        return is_best

    def state(self) -> dict[str, Any]:
        return {
            "val_loss": self.val_loss,
            "best_val_loss": self._best_val_loss,
            "evaluation": self.evaluation or None,
            "monitor": f"{self._mode} {self._key}",
            "score": self._score,
            "best_score": self._best_score,
        }
