"""The training loop. It runs on worker 0, which reads the data and decides what all workers do next."""

import math
import time

from stagewise.data.feed import BatchStream
from stagewise.data.loader import Batch
from stagewise.errors import StagewiseError
from stagewise.messages.control import Stopped
from stagewise.messages.protocol import Failing, Outcome, StepDone, TrainingState
from stagewise.pipeline.commands import Command, CommandKind
from stagewise.pipeline.timeline import is_traced
from stagewise.planning.schedule import DATA
from stagewise.training.checkpoint.pace import CheckpointPace
from stagewise.training.context import ActionContext
from stagewise.training.evaluation import evaluate
from stagewise.training.measuring import finite_only
from stagewise.training.monitor import Monitor
from stagewise.training.samples import Samples
from stagewise.training.stopping import between_steps
from stagewise.training.tally import samples_in


class Trainer:
    """Owns the loop: take a batch, step, evaluate, save, stop. Each of those is a command that all workers follow."""

    def __init__(self, context: ActionContext) -> None:
        self._context, self._engine, state = context, context.engine, context.state
        self._settings, self._timeline = self._engine.spec.trainer, self._engine.exchange.timeline
        self._batches = BatchStream(context.datasets.main, self._settings.epochs, state.epoch, state.offset)
        self._step, self._loss, self._monitor = state.step, state.loss, Monitor(self._engine.spec, state)
        self._samples = Samples(context, self._settings.total_steps(context.datasets.main.batches_per_epoch))
        self._saved: tuple[int, float | None] | None = None
        self._data_error: Exception | None = None  # raised while reading ahead, and kept for later
        trained_bytes = sum(parameter.nbytes for parameter in self._engine.shard.trainable.values())
        # Until a checkpoint has been timed, assume that all workers are like this one, with two moments a weight.
        self._pace = CheckpointPace(time.monotonic(), 3 * trained_bytes * self._engine.plan.replica_size)
        context.callbacks.after_checkpoint = self._pace.completed
        self._engine.exchange.chores.append(self._read_ahead)

    def train(self) -> Outcome:
        stopped, error = False, None
        try:
            stopped = not self._train_to_the_end()
            self._save(last=True)
        except Stopped as why:  # an error that has left the weights good
            stopped, error = True, str(why)
            self._context.control.send(Failing(error, why.culprit))
            self._save(last=True, after_error=True)
        return Outcome(stopped, error, self._step, self._loss)

    def _train_to_the_end(self) -> bool:
        """Run the loop, and return False if a signal stopped it early."""
        try:
            self._loop()
        except Stopped as why:
            if str(why):
                raise
            return False
        return True

    def _loop(self) -> None:
        if not self._step:
            self._samples.take(0)
        self._evaluate_if_due()  # a stop may have cut the checkpoint's own evaluation short
        while not self._is_finished():
            began, position = time.perf_counter(), (self._batches.epoch, self._batches.offset)
            if (batch := self._take_batch()) is None:
                break
            self._train_on(batch, position, began)
            is_best = self._evaluate_if_due()
            if self._is_finished():
                break
            if self._context.control.stop_requested:
                raise Stopped
            if self._checkpoint_is_due(is_best):
                self._save(last=False)
        self._engine.learning.check_end()
        if not self._monitor.evaluation:
            self._evaluate(is_last=True)
        self._samples.finish(self._step)

    def _is_finished(self) -> bool:
        steps = self._settings.steps
        return self._context.callbacks.stopped or (steps is not None and self._step >= steps)

    def _take_batch(self) -> Batch | None:
        """Return the next batch, or None once the last epoch is over."""
        if is_traced(self._step - self._context.state.step, self._settings.trace_every):
            self._timeline.begin()
        with self._timeline.aside(DATA), between_steps():
            if self._data_error:
                raise self._data_error
            batch = self._batches.take()
        if batch is None:
            self._timeline.end()
        return batch

    def _read_ahead(self) -> bool:
        """Read the next batch while worker 0 waits for a peer. Return False if there is nothing to do."""
        if self._batches.has_read_ahead or self._data_error or self._is_finished():
            return False
        with self._timeline.aside(DATA):
            try:
                self._batches.read_ahead()
            except Exception as error:  # it is raised once this step is complete
                self._data_error = error
        return True

    def _train_on(self, batch: Batch, position: tuple[int, int], began: float) -> None:
        """Take a step. `position` is the data's before this batch."""
        self._step += 1
        try:
            metrics = self._engine.train(batch, self._step)
        except Stopped:  # the step was dropped before any weight changed, so a resume takes it again
            self._step, (self._batches.epoch, self._batches.offset) = self._step - 1, position
            raise
        self._monitor.forget_evaluation()
        self._loss = metrics["loss"]
        if not math.isfinite(self._loss):
            in_fp16 = "use trainer.precision=bf16, " if self._settings.precision == "fp16" else ""
            raise StagewiseError(
                f"the loss is {self._loss} at step {self._step}. Lower optimizer.lr, set trainer.clip_norm, {in_fp16}"
                "or look for NaN and for batches whose targets are all ignored."
            )
        seconds = round(time.perf_counter() - began, 6)
        if self._step == self._context.state.step + 1 and (unchecked := self._engine.plan.behaviour.unchecked):
            self._engine.caveat(unchecked)  # only now, since a model that fails has a better message of its own
        metrics = finite_only(metrics, self._context.control)
        samples = samples_in(batch, self._context.datasets.main)
        record = {"step": self._step, **metrics, "samples": samples, "seconds": seconds}
        if self._context.datasets.processor and (tokens := batch.tokens):
            record.setdefault("tokens", tokens)
        try:
            with between_steps():
                record = self._context.callbacks.step(record)
        finally:
            self._context.control.send(StepDone(record))

    def _evaluate_if_due(self) -> bool:
        """Evaluate if this step is due for it, and return whether the score is a new best."""
        every = self._settings.eval_every
        if not (every and self._step and self._step % every == 0 and not self._monitor.evaluation):
            return False
        is_best = self._evaluate()
        if (score := self._monitor.val_loss) is not None:
            self._engine.observe(score)
        return is_best

    def _evaluate(self, is_last: bool = False) -> bool:
        if not (loader := self._context.datasets.val):
            return False
        self._samples.take(self._step, is_last)  # first, so that a checkpoint with an evaluation has its samples too
        record = evaluate(self._context, loader, self._step)
        with between_steps():
            return self._monitor.observe(record)

    def _checkpoint_is_due(self, is_best: bool) -> bool:
        every = self._settings.checkpoint_every
        return is_best or (self._step % every == 0 if every else self._pace.is_due(time.monotonic()))

    def _save(self, last: bool, after_error: bool = False) -> None:
        if not self._step or self._saved == (self._step, self._monitor.val_loss):
            return
        self._pace.began(time.monotonic())
        with between_steps():
            callbacks = self._context.callbacks.last_good_state() if after_error else self._context.callbacks.state()
        state = TrainingState(
            step=self._step,
            loss=self._loss,
            epoch=self._batches.epoch,
            offset=self._batches.offset,
            callbacks=callbacks,
            **self._monitor.state(),
        )
        command = self._engine.commands.issue(Command(CommandKind.SAVE, self._step, last=last))
        self._context.checkpointer.save(command, state)
        self._saved = self._step, self._monitor.val_loss
