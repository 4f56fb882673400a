"""An objective says what a batch means, how it is cut, what the last stage computes, and what that reports.

Each worker has an instance of its own. `prepare` and `divide` run on worker 0, `during` on every worker, and the other
methods where the last stage is. Whatever must get from the first of these to the last travels in the target.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.config.schema import Spec
from stagewise.data.loader import Batch
from stagewise.data.microbatches import Microbatches
from stagewise.generation.generator import Generator
from stagewise.model.builder import ModelBuilder
from stagewise.model.loss import Loss
from stagewise.planning.plan import Plan
from stagewise.storage.resolved_model import ResolvedModel

Forward = Callable[[Microbatches, str], list[Any]]  # runs a pass for a purpose, and returns the summaries


class Objective:
    """The base of all objectives. A subclass defines `__call__` and `denominator`, or else its own `make_loss`."""

    spec: Spec
    model: ResolvedModel
    plan: Plan
    generator: Generator  # `prepare` may generate with it

    def attach(self, spec: Spec, model: ResolvedModel, plan: Plan) -> None:
        """Take these before any other call, so that the constructor needs only the config's keys."""
        self.spec, self.model, self.plan = spec, model, plan

    def divide(self, batch: Batch) -> Microbatches:
        return batch.divide(self.spec.trainer.microbatches, self.plan.smallest_microbatch)

    def prepare(self, batch: Batch, forward: Forward) -> Microbatches:
        """Return the micro-batches to train or evaluate on. Forward passes may come first, as for a reference."""
        return self.divide(batch)

    def during(self, purpose: str) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which the layers run for a pass that `prepare` began. They are in evaluation mode."""
        return contextlib.nullcontext()

    def summarize(self, purpose: str, output: Any, target: Any) -> Any:
        """Return what worker 0 gets of one micro-batch of such a pass. The target is on the CPU."""
        return output

    def make_loss(self, builder: ModelBuilder, device: torch.device) -> Loss:
        label = f"objective ({type(self).__qualname__})"
        return Loss(builder.resolved, self.spec.seed, device, builder.restore_output, self, label)

    def __call__(self, output: Any, target: Any) -> Tensor | Mapping[str, Any]:
        """Return a micro-batch's mean loss, or a dict with that as "loss" and with further means to report."""
        raise NotImplementedError("an objective must define __call__(output, target)")

    def denominator(self, target: Any) -> float:
        """Return what the mean loss divides by, so that the micro-batches' losses add up to the whole batch's."""
        raise NotImplementedError("an objective must define denominator(target)")

    def plain_twin(self, model: nn.Module, forward: Callable[[Any], Any]) -> Callable[[Batch], Tensor]:
        """Return a function that gives a whole batch's loss in plain PyTorch, for `action=verify`.

        Worker 0 calls this once, after the pipeline has taken its steps. `model` is unsplit, unpacked and untrained, so
        a reference can be copied from it, and `forward(input)` calls it. The function then gets each step's batch.
        """
        raise NotImplementedError

    def for_metrics(self, output: Any, target: Any) -> Iterator[tuple[Any, Any]]:
        """Yield a whole batch as the predictions and targets that the config's metrics take."""
        yield output, target


class Supervised(Objective):
    """Compares the model's output with the batch's target by `model.loss`."""

    def make_loss(self, builder: ModelBuilder, device: torch.device) -> Loss:
        return Loss(builder.resolved, self.spec.seed, device, builder.restore_output)
