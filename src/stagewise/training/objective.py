"""An objective says what a batch means, how it is cut, what the last stage computes, and what that reports.

Each worker has an instance of its own. Whatever must get from worker 0 to the last stage travels in the target.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.config.instantiate import instantiate
from stagewise.config.schema import Spec
from stagewise.data.chats.conversation import Prompt
from stagewise.data.loader import Batch, Loader
from stagewise.data.microbatches import Microbatches
from stagewise.data.tree_packing import Sequences, unpadded
from stagewise.errors import StagewiseError
from stagewise.generation.generator import Generator
from stagewise.messages.control import Control
from stagewise.model.builder import ModelBuilder
from stagewise.model.loss import Loss
from stagewise.planning.plan import Plan
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.training.checkpoint.reference import Reference
from stagewise.training.datasets import Datasets

Forward = Callable[[Microbatches, str], list[Any]]  # runs a pass for a purpose, and returns the summaries


class Objective:
    """The base of all objectives. A subclass defines `__call__` and `denominator`, or else its own `make_loss`."""

    spec: Spec
    model: ResolvedModel
    plan: Plan
    generator: Generator  # `prepare` may generate with it
    needs_reference = False
    reference: Reference  # with `needs_reference`; `during` may return its `in_use()`

    step = 0  # the number of the step that is being prepared, or else of the last one taken
    figures: Mapping[str, float] = {}  # what `prepare` has found, for the step's line of metrics
    higher_is_better: Sequence[str] = ()  # its figures whose highest value marks the best step, for `trainer.monitor`
    rows_for = "supervised"  # the kind of rows that it reads with data=chat
    takes_packed = False  # it can train a packed model
    left_out_of_plans = ""  # what `prepare` spends time on, in words
    has_dropout = True  # false leaves the layers in evaluation mode

    # On worker 0.

    def open(self, datasets: Datasets) -> list[str]:
        """Refuse what cannot work, and return notes for the user. It is called when inspecting too, with no plan."""
        return []

    def sequences(self, batch: Batch) -> Sequences:
        """Return the sequences that a packed model trains on. If `prepare` generates them, return the longest case."""
        return unpadded(batch.input, batch.target)

    def answers_at_once(self) -> int:
        """Return how many answers `prepare` generates together, so that the plan counts their caches."""
        return 0

    def begin(self, control: Control, forward: Forward) -> None:
        """Do what must precede the action, once the weights and any `state` are loaded."""

    def state(self) -> dict[str, Tensor]:
        """Return what a checkpoint must hold of the objective."""
        return {}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        pass

    def evaluate(self, loader: Loader) -> dict[str, float] | None:
        """Return "loss" and further scores of a whole dataset, or None to score its batches as in training."""
        return None

    def score_samples(
        self, prompts: Sequence[Prompt], texts: Sequence[str], tokens: Sequence[list[int]]
    ) -> list[dict[str, float]]:
        """Return the numbers to show beside each answer to a held-out prompt, as its reward."""
        return [{} for _ in prompts]

    def divide(self, batch: Batch) -> Microbatches:
        """Cut the batch into micro-batches, with no pass through the model."""
        return batch.divide(self.spec.trainer.microbatches, self.plan.smallest_microbatch)

    def prepare(self, batch: Batch, forward: Forward) -> Microbatches:
        """Return the micro-batches to train or evaluate on. Forward passes may come first, as for a reference."""
        return self.divide(batch)

    def plain_twin(self, model: nn.Module, forward: Callable[[Any], Any]) -> Callable[[Batch], Tensor]:
        """Return a function that gives a whole batch's loss in plain PyTorch, for `action=verify`.

        Worker 0 calls this once, after the pipeline has taken its steps. `model` is unsplit, unpacked and untrained, so
        a reference can be copied from it, and `forward(input)` calls it. The function then gets each step's batch.
        """
        raise NotImplementedError

    # On every worker.

    def during(self, purpose: str) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which the layers run for a pass that `prepare` began. They are in evaluation mode."""
        return contextlib.nullcontext()

    # Where the last stage is.

    def summarize(self, purpose: str, output: Any, target: Any) -> Any:
        """Return what worker 0 gets of one micro-batch of such a pass. The target is on the CPU."""
        return output

    def make_loss(self, builder: ModelBuilder, device: torch.device) -> Loss:
        """Return what the pipeline scores each micro-batch with. By default, that calls this object."""
        label = f"objective ({type(self).__qualname__})"
        return Loss(builder.resolved, self.spec.seed, device, builder.restore_output, self, label)

    def __call__(self, output: Any, target: Any) -> Tensor | Mapping[str, Any]:
        """Return a micro-batch's mean loss, or a dict with that as "loss" and with further means to report."""
        raise NotImplementedError("an objective must define __call__(output, target)")

    def denominator(self, target: Any) -> float:
        """Return what the mean loss divides by, so that the micro-batches' losses add up to the whole batch's."""
        raise NotImplementedError("an objective must define denominator(target)")

    def for_metrics(self, output: Any, target: Any) -> Iterator[tuple[Any, Any]]:
        """Yield a whole batch as the predictions and targets that the config's metrics take."""
        yield output, target


class Supervised(Objective):
    """Compares the model's output with the batch's target by `model.loss`."""

    def make_loss(self, builder: ModelBuilder, device: torch.device) -> Loss:
        return Loss(builder.resolved, self.spec.seed, device, builder.restore_output)


def open_objective(spec: Spec, model: ResolvedModel, supervised: type[Objective] = Supervised) -> Objective:
    """Build the run's objective. Its constructor gets only the config's keys, but for the optimizer's default rate."""
    node = {key: value for key, value in spec.objective.items() if key != "adamw_lr"}
    objective = supervised() if spec.is_supervised or spec.action_traits.generates else instantiate(node, "objective")
    if not isinstance(objective, Objective):
        raise StagewiseError(
            f"objective._target_={spec.objective['_target_']} gives a {type(objective).__name__}. "
            f"Make it a subclass of {Objective.__module__}.Objective."
        )
    objective.spec, objective.model = spec, model
    return objective
