"""Stops a run in which no trained weight gets a gradient, since it would end normally and have learned nothing."""

import math
from collections.abc import Sequence

from torch import Tensor

from stagewise.errors import StagewiseError, counted, listing
from stagewise.model.shard import ModelShard
from stagewise.pipeline.commands import Command
from stagewise.pipeline.exchange import Exchange

_MOST_FLAT_STEPS = 10  # a clamp may make one batch's gradients zero, but hardly those of so many


class LearningCheck:
    """Watches a run from its first step, until a gradient other than zero reaches a weight of a worker in `team`."""

    def __init__(self, shard: ModelShard, exchange: Exchange, team: Sequence[int]) -> None:
        self._shard, self._exchange, self._team = shard, exchange, team
        self._is_waiting = False
        self._reached: list[bool] = []  # for each step so far, whether the backward pass came to a weight at all
        self._flat_steps = 0  # those with a loss, and with only zeros for gradients

    def check_step(self, command: Command, loss: float) -> None:
        """Call this on every worker, after the backward passes."""
        self._is_waiting |= command.step == 1
        if not (self._is_waiting and command.sizes):  # an objective may find nothing to learn in a batch
            return
        gradients = [weight.grad for weight in self._shard.trainable.values() if weight.grad is not None]
        reached, moved = (
            self._exchange.total(f"{command.label}/{name}", self._team, int(found))
            for name, found in (("reached", bool(gradients)), ("moved", any(map(_is_nonzero, gradients))))
        )
        self._is_waiting = not moved
        self._reached.append(bool(reached))
        # A loss may give a constant zero for a batch with nothing to learn. One that is NaN has its own message.
        if moved or not (loss and math.isfinite(loss)) or self._exchange.rank:
            return
        if not any(self._reached):
            raise self._refusal(f"at step {command.step}, though the loss is {loss:.4g}")
        self._flat_steps += 1
        if self._flat_steps == _MOST_FLAT_STEPS:
            self.check_end()

    def check_end(self) -> None:
        """Call this on worker 0, after the last step."""
        if self._is_waiting and self._reached and (self._flat_steps or not any(self._reached)):
            raise self._refusal(f"other than zero in {counted(len(self._reached), 'step')}")

    def _refusal(self, when: str) -> StagewiseError:
        names = list(self._shard.trainable)
        examples = f" ({listing(names, most=2)})" if names else ""
        return StagewiseError(
            f"no trained weight gets a gradient {when}, so this run learns nothing. The loss does not depend on what "
            f"is trained{examples}. Check that adapter.targets and model.freeze leave a weight that this data reaches, "
            "and look for detach, no_grad, argmax or rounding in the model and the loss."
        )


def _is_nonzero(gradient: Tensor) -> bool:
    return bool((gradient.coalesce().values() if gradient.is_sparse else gradient).any())
