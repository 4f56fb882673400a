"""One worker's share of a run: its pipeline, its objective and its optimizer, and what each command does with them."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stagewise.config.schema import Spec
from stagewise.data.loader import Batch, Loader
from stagewise.data.microbatches import Microbatches, join, split
from stagewise.generation.generator import Generator
from stagewise.generation.passes import GenerationPasses
from stagewise.kernels.routing import route_frozen
from stagewise.messages.control import Control, Stopped
from stagewise.messages.protocol import Caveat, Progress, Traced
from stagewise.model.builder import BuildOptions, ModelBuilder
from stagewise.model.no_randomness import NoRandomness
from stagewise.model.shard import ModelShard
from stagewise.model.sources import open_builder
from stagewise.pipeline.buffer_guard import BufferGuard
from stagewise.pipeline.commands import Command, CommandKind
from stagewise.pipeline.exchange import Exchange
from stagewise.pipeline.pipeline import Pipeline
from stagewise.planning.plan import Plan
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.storage.weights import PART_SEPARATOR
from stagewise.training.checkpoint.frozen import FrozenWeights
from stagewise.training.checkpoint.tensor_store import TensorStore
from stagewise.training.checkpoint.unread import leave_unread
from stagewise.training.datasets import Datasets
from stagewise.training.learning import LearningCheck
from stagewise.training.measuring import MetricSet
from stagewise.training.objective import Objective
from stagewise.training.optim.update import Update
from stagewise.training.stopping import dropping_unread_step, following_evaluation, leading_evaluation
from stagewise.transport.staging import all_to_device

_BATCHES_AHEAD = 2


class Engine:
    """Runs the commands. Worker 0 issues each through a public method, and the others carry it out in `follow`."""

    def __init__(
        self,
        spec: Spec,
        model: ResolvedModel,
        plan: Plan,
        objective: Objective,
        devices: Sequence[torch.device],
        exchange: Exchange,
        control: Control,
        tensors: TensorStore,
        fingerprints: Mapping[str, str],
    ) -> None:
        """Build the layers, and read their frozen weights from `tensors`. `load_weights` reads the rest."""
        self.spec, self.plan, self.exchange, self.rank = spec, plan, exchange, exchange.rank
        self.model, self.objective, self._control = model, objective, control
        trains, builder = spec.action_traits.plans_for_training, open_builder(model, spec.seed)
        changing = {*plan.behaviour.changed, *(tie.name for tie in plan.ties)}
        self.frozen = FrozenWeights(builder, tensors, fingerprints, changing, trains, plan.streaming_of(self.rank))
        is_last = self.rank in plan.counterparts(plan.loss_worker)
        self._loss = objective.make_loss(builder, devices[-1]) if is_last else None
        self._has_metrics = bool(spec.output_metrics) and spec.action_traits.needs_targets
        measures = self._has_metrics and self.rank == plan.loss_worker
        self._metrics = MetricSet(spec.output_metrics if measures else {}, devices[-1])
        self.shard = self._build_layers(builder, devices, tensors)
        self.pipeline = Pipeline(spec, plan, self.shard, devices, exchange, self.caveat, objective.has_dropout)
        self.commands = self.pipeline.commands
        self._generation = GenerationPasses(self.pipeline, builder, self._leave_training)
        self.generator = objective.generator = Generator(self._generation, control)
        self.update = Update(spec, plan, self.shard, self.pipeline.ties, exchange) if trains else None
        self.learning = LearningCheck(self.shard, exchange, plan.team(self.rank))
        self._guard: BufferGuard | None = None
        # Collectives cannot be left halfway, and half a step would leave its mark on state that a pass changes.
        is_reversible = not (plan.behaviour.changes_buffers or plan.behaviour.changed or exchange.link.is_ordered)
        self._may_drop_steps = spec.action_traits.trains and plan.streams and plan.replicas == 1 and is_reversible

    def _build_layers(self, builder: ModelBuilder, devices: Sequence[torch.device], tensors: TensorStore) -> ModelShard:
        spec, plan = self.spec, self.plan
        # A user's loading code may read the initial values, so only pretrained models skip initialisation.
        loaded = frozenset(name.partition(PART_SEPARATOR)[0] for name in tensors.stored if self.model.name)
        options: dict[str, BuildOptions] = {}
        for stage, device in zip(plan.stages_of(self.rank), devices, strict=True):
            compact = functools.partial(self._compact, builder, tensors, device)
            building = BuildOptions(device, spec.trainer.compile, loaded, compact, plan.behaviour.draws_random)
            options |= dict.fromkeys(stage.layers, building)
        shard = ModelShard(builder, options, self._loss.layer if self._loss else None)
        for built in shard.layers.values():
            route_frozen(built.module, spec.trainer.compile)
        self.frozen.streamed.arrange(built.module for built in shard.layers.values())
        return shard

    def _compact(
        self, builder: ModelBuilder, tensors: TensorStore, device: torch.device, holder: nn.Module, initialise: Any
    ) -> None:
        leave_unread(builder, tensors, device, holder, self.spec.action_traits.plans_for_training)
        self.frozen.compact(device, holder, initialise)

    @torch.no_grad()
    def load_weights(self) -> None:
        self.shard.load(self.frozen.read, self.inexact)
        self.pipeline.share_weights()
        self.frozen.check(self.shard)
        self.frozen.watch(self.shard)
        if self.update:
            self.update.start(self.pipeline.devices[0])
        spec, found = self.spec, self.plan.behaviour
        is_divided = spec.trainer.microbatches > 1 and self.plan.replicas == 1  # replicas watch their own buffers
        if spec.action_traits.trains and is_divided and not (found.needs_one_microbatch or found.changes_buffers):
            self._guard = BufferGuard(spec, self.shard, self.exchange, self._control)

    def caveat(self, text: str) -> None:
        """Report a difference from plain PyTorch that a key which the user typed has caused."""
        self._control.send(Caveat(text))

    def inexact(self, text: str) -> None:
        """Refuse a difference that no setting removes, unless it is allowed. Call this only before the first step."""
        self.caveat(self.spec.trainer.caveat_or_refusal(text))

    def follow(self, others: Mapping[CommandKind, Callable[[Command], object]]) -> None:
        """Carry out worker 0's commands until the last. `others` handle the kinds that are not the engine's own."""
        handlers: dict[CommandKind, Callable[[Command], object]] = {
            CommandKind.TRAIN: self._train,
            CommandKind.EVALUATE: self._infer,
            CommandKind.PREDICT: self._infer,
            CommandKind.FORWARD: self._forward,
            CommandKind.GENERATE: lambda command: self._generation.begin(command)(),
            CommandKind.FREE_CACHE: self._generation.free_cache,
            CommandKind.OBSERVE: self._observe,
            CommandKind.MEASURE: self._measure,
            **others,
        }
        while (command := self.commands.take()).kind != CommandKind.FINISH:
            with following_evaluation(self.exchange.link) if command.is_evaluating else self._watching_streams():
                handlers[command.kind](command)

    def _watching_streams(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which all workers drop a step if one cannot read its streamed weights."""
        return dropping_unread_step(self.exchange.link) if self._may_drop_steps else contextlib.nullcontext()

    def begin(self, datasets: Datasets, step: int) -> None:
        """Let the objective get ready on worker 0, for an action that goes on from this step."""
        if self.spec.action_traits.needs_targets:
            self.objective.step = step
            self.objective.open(datasets)
            self.objective.begin(self._control, self.forward)

    # Training.

    def train(self, batch: Batch, step: int) -> dict[str, float]:
        """Take one optimizer step, and return its line of metrics."""
        self.objective.step, issued = step, self.commands.issued
        with self._watching_streams():
            microbatches = self.objective.prepare(batch, self.forward)
            if self.exchange.timeline.is_on and self.commands.issued > issued:
                self.exchange.timeline.begin()  # the others traced no earlier pass, so this worker would look slow
            command = Command(CommandKind.TRAIN, step, traced=self.exchange.timeline.is_on)
            return self._train(self.commands.issue(command, microbatches)) | dict(self.objective.figures)

    def _train(self, command: Command) -> dict[str, float]:
        """Carry out a TRAIN command on this worker: all passes of the batch, and then the update."""
        assert self.update
        pipeline = self.pipeline
        self.update.train(True)
        scoring = pipeline.scoring(command, self._loss, self.update.scale.value) if self._loss else None
        with NoRandomness() if self.spec.action_traits.verifies else contextlib.nullcontext():
            terms, suspects = pipeline.find_gradients(command, scoring)
        if self._may_drop_steps:  # so no worker updates its weights unless all could read theirs
            self.exchange.total(f"{command.label}/read", range(self.plan.workers), None)
        self.learning.check_step(command, terms["loss"])
        if not command.sizes:  # the objective found nothing to learn, but momentum goes on
            for parameter in self.shard.trainable.values():
                parameter.grad = torch.zeros_like(parameter)
        check = functools.partial(pipeline.check_gradients, command.step, terms["loss"], suspects)
        metrics = terms | self.update.apply(command.label, command.step, check)
        if self._guard:
            self._guard.check(command.step)
        if traced := self.exchange.timeline.end():
            self._control.send(Traced(command.step, traced, pipeline.figures()))
        return metrics

    def observe(self, score: float) -> None:
        """Show an evaluation's score to a learning-rate scheduler that follows it."""
        if self.update and any(optimizer.follows_validation for optimizer in self.update.optimizers):
            self._observe(self.commands.issue(Command(CommandKind.OBSERVE, score=score)))

    def _observe(self, command: Command) -> None:
        assert self.update
        for optimizer in self.update.optimizers:
            optimizer.observe(command.score)

    # The forward passes that an objective asks for.

    def forward(self, microbatches: Microbatches, purpose: str) -> list[Any]:
        """Run a forward pass, and return each micro-batch's `Objective.summarize`."""
        self._forward(command := self.commands.issue(Command(CommandKind.FORWARD, purpose=purpose), microbatches))
        return [summary for of_replica in self._results(command) for summary in of_replica]

    @torch.no_grad()
    def _forward(self, command: Command) -> None:
        objective, pipeline = self.objective, self.pipeline
        self._leave_training()
        with objective.during(command.purpose):
            outputs = pipeline.forward(command, None, keeps_outputs=True)
            if self._loss:
                targets = split(command.target, command.sizes, command.target_layout)
                with pipeline.precision():
                    summaries = [
                        objective.summarize(command.purpose, self._loss.restore(output), targets[number])
                        for number, output in zip(pipeline.microbatches_of(command), outputs, strict=True)
                    ]
                self.exchange.send(0, f"{command.label}/result", summaries)

    def _leave_training(self) -> None:
        """Switch to the weights that are evaluated, which differ with `trainer.ema` or a schedule-free optimizer."""
        if self.update:
            self.update.train(False)

    # Evaluating and predicting.

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Wrap commands that change no weights, so that an error on any worker still lets all of them save."""
        self.commands.is_evaluating = True
        try:
            with leading_evaluation(self.exchange.link):
                yield
        finally:
            self.commands.is_evaluating = False

    def infer_all(self, kind: CommandKind, loader: Loader) -> Iterator[tuple[Command, list[Any]]]:
        """Yield each batch's results in order, one from each replica. A few batches are under way at a time."""
        objective, waiting = self.objective, deque[Command]()
        for number, batch in enumerate(loader.batches()):
            if self._control.stop_requested:
                raise Stopped
            is_scored = kind == CommandKind.EVALUATE
            microbatches = objective.prepare(batch, self.forward) if is_scored else objective.divide(batch)
            waiting.append(self.commands.issue(Command(kind, number), microbatches))
            self._infer(waiting[-1])
            self._control.send(Progress())
            if len(waiting) > _BATCHES_AHEAD:
                yield waiting[0], self._results(waiting.popleft())
        if not waiting:
            raise loader.empty()
        yield from zip(waiting, map(self._results, waiting), strict=True)

    @torch.no_grad()
    def _infer(self, command: Command) -> None:
        """Send worker 0 the batch's scores, or for a prediction its outputs."""
        self._leave_training()
        is_scored = command.kind == CommandKind.EVALUATE
        scoring = self.pipeline.scoring(command, self._loss, None) if self._loss and is_scored else None
        result = self.pipeline.forward(command, scoring, keeps_outputs=self._has_metrics or not scoring)
        if scoring:
            if self._has_metrics:
                self._feed_metrics(command, result)
            result = [scoring.totals(), None if scoring.is_sum else scoring.weight, *scoring.accuracy()]
        if self._loss:
            self.exchange.send(0, f"{command.label}/result", result)

    def _results(self, command: Command) -> list[Any]:
        ranks = self.plan.counterparts(self.plan.loss_worker)
        results = [self.exchange.receive(rank, f"{command.label}/result") for rank in ranks]
        if command.step == 0 and command.kind != CommandKind.FORWARD and (unchecked := self.plan.behaviour.unchecked):
            self.caveat(unchecked)  # only now, since a model that fails has a better message of its own
        return results

    def _feed_metrics(self, command: Command, outputs: list[Any]) -> None:
        key, measurer = f"{command.label}/metrics", self.plan.loss_worker
        self.exchange.send(measurer, key, outputs)
        if not (self._loss and self.rank == measurer):
            return
        pieces = [piece for rank in self.plan.counterparts(measurer) for piece in self.exchange.receive(rank, key)]
        pieces, target = all_to_device([pieces, command.target], self._loss.device)
        output = self._loss.restore(join(pieces, command.counts, self.plan.behaviour.evaluation.layout))
        if command.step == 0:
            self._metrics.reset()
        for pair in self.objective.for_metrics(output, target):
            self._metrics.update(*pair)

    def metrics(self) -> dict[str, float]:
        """Return the config's metrics, after the last batch of an evaluation."""
        if not self._has_metrics:
            return {}
        self._measure(command := self.commands.issue(Command(CommandKind.MEASURE)))
        return self.exchange.receive(self.plan.loss_worker, f"{command.label}/metrics")

    def _measure(self, command: Command) -> None:
        if self.rank == self.plan.loss_worker:
            self.exchange.send(0, f"{command.label}/metrics", self._metrics.compute())
