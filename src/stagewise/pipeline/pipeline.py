"""One worker's stages, and the passes that it runs on them. It knows nothing of what a batch means."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from stagewise.config.schema import Spec
from stagewise.devices.selection import peak_memory
from stagewise.errors import StagewiseError, listing
from stagewise.kernels.frozen_weight import FrozenWeight
from stagewise.model.loss import Loss
from stagewise.model.shard import ModelShard
from stagewise.pipeline.commands import Command, CommandQueue, combining_for
from stagewise.pipeline.data_parallel.buffers import ReplicaBuffers
from stagewise.pipeline.data_parallel.reducer import Reducer
from stagewise.pipeline.exchange import Exchange
from stagewise.pipeline.executor import Executor, Work
from stagewise.pipeline.finite import is_finite
from stagewise.pipeline.scoring import Scoring, WholeBatchScoring
from stagewise.pipeline.spill import Spill
from stagewise.pipeline.stage import Stage
from stagewise.pipeline.ties import Ties
from stagewise.planning.plan import Plan
from stagewise.planning.schedule import REDUCE, UPDATE, Pass
from stagewise.planning.transfers import Launch, with_transfers
from stagewise.transport.collective import open_collective


class Pipeline:
    """Runs a command's micro-batches through this worker's stages, in step with the other workers."""

    def __init__(
        self,
        spec: Spec,
        plan: Plan,
        shard: ModelShard,
        devices: Sequence[torch.device],
        exchange: Exchange,
        caveat: Callable[[str], None],
        has_dropout: bool = True,
    ) -> None:
        """`devices` gives the device of each of this worker's stages."""
        self.spec, self.plan, self.shard, self.devices, self.exchange = spec, plan, shard, devices, exchange
        self.rank = exchange.rank
        self.replica, self._position = divmod(self.rank, plan.replica_size)
        self.commands = CommandQueue(plan, exchange, caveat)
        self.ties = Ties(plan, shard, exchange)
        self._ranks = [plan.team(self.rank)[worker] for worker in plan.stage_workers]
        placed = zip(plan.stages_of(self.rank), devices, strict=True)
        self.spill = Spill(plan.workers) if plan.spills else None
        self._stages = {stage.index: Stage(stage, plan, shard, spec, device, self.spill) for stage, device in placed}
        self._collective = open_collective(exchange.link, plan.counterparts(self.rank)) if plan.replicas > 1 else None
        self._reducer = self._buffers = None
        if self._collective and spec.action_traits.plans_for_training:
            self._reducer = Reducer(self._stages.values(), self._collective, exchange, spec.backend.bucket_mb * 2**20)
            self._buffers = ReplicaBuffers(shard, self._collective, caveat)
        self._has_dropout = has_dropout
        self._training: bool | None = None
        self._began: tuple[float, float] | None = None

    @torch.no_grad()
    def share_weights(self) -> None:
        """Give every copy of a weight, in other replicas and other stages, the same value."""
        # Replicas have drawn the same weights, but machines of two kinds may have rounded them differently.
        for parameter in self.shard.parameters.values():
            if self._collective and not isinstance(parameter, FrozenWeight):
                self._collective.copy_from_first(parameter.detach())
        self.ties.share_values()

    def scoring(self, command: Command, loss: Loss, scale: float | None) -> Scoring:
        """Return what applies the loss to the command's micro-batches. `scale` is None outside training."""
        combining = combining_for(self.plan, command)
        basics = loss, command, combining, scale, self._seed_words(command)
        if combining.reduction or not loss.needs_whole_batch:
            return Scoring(*basics)
        by_replica = self.plan.microbatches_by_replica(len(command.sizes))
        by_rank = dict(zip(self.plan.counterparts(self.rank), by_replica, strict=True))
        return WholeBatchScoring(*basics, exchange=self.exchange, by_rank=by_rank)

    def find_gradients(self, command: Command, scoring: Scoring | None) -> tuple[dict[str, float], list[str]]:
        """Run the forward and backward passes. Return the loss's terms, and the layers that may have made a NaN."""
        if self._buffers:
            self._buffers.begin_step()
        executor, passes = self._prepare(command, True, scoring, keeps_outputs=False)
        self._run(command, executor, passes)
        self.exchange.timeline.enter(UPDATE)
        return self._join_replicas(command, executor.terms), executor.suspects

    @torch.no_grad()
    def forward(self, command: Command, scoring: Scoring | None, keeps_outputs: bool) -> list[Any]:
        """Run the forward passes alone. The last stage returns its outputs, if it is to keep them."""
        executor, passes = self._prepare(command, False, scoring, keeps_outputs)
        self._run(command, executor, passes)
        return executor.outputs

    @torch.no_grad()
    def begin_forward(self, command: Command) -> Callable[[], list[Any]]:
        """Run only the first stage's forward passes, and return the function that does the rest of `forward`.

        In between, worker 0 can start other work instead of waiting for the micro-batches to come back to it.
        """
        executor, passes = self._prepare(command, False, None, keeps_outputs=True)
        if self.exchange.link.is_ordered or any(tie.stages for tie in self.plan.ties):  # the peers allow no pause
            self._run(command, executor, passes)
            return lambda: executor.outputs
        first = list(itertools.takewhile(lambda entry: isinstance(entry, Pass) and entry.stage == 0, passes))
        executor.run(first)

        @torch.no_grad()
        def finish() -> list[Any]:
            executor.run(passes[len(first) :])
            return executor.outputs

        return finish

    def _prepare(
        self, command: Command, training: bool, scoring: Scoring | None, keeps_outputs: bool
    ) -> tuple[Executor, Sequence[Pass | Launch]]:
        if training != self._training:
            self.shard.train(training and self._has_dropout)
            self._training = training
        chosen = self.microbatches_of(command)
        seed_words = self._seed_words(command)
        work = Work(command.label, seed_words, chosen, command.held, command.inputs, scoring, keeps_outputs, self.ties)
        # Sums that left in mid-step would have no fixed place among the transfers.
        is_ordered, plan = self.exchange.link.is_ordered, self.plan
        executor = Executor(self._stages, self._ranks, self.exchange, None if is_ordered else self._reducer, work)
        if not chosen:  # a short last batch may leave a replica none
            return executor, ()
        passes = plan.passes(len(chosen), training, command.held)
        ordered = with_transfers(passes, plan.stage_workers, plan.edges) if is_ordered else passes
        return executor, ordered[self._position]

    def _run(self, command: Command, executor: Executor, passes: Sequence[Pass | Launch]) -> None:
        if passes:
            executor.run(passes)
            self.ties.settle_changes(command.label)

    def microbatches_of(self, command: Command) -> range:
        return self.plan.microbatches_by_replica(len(command.sizes))[self.replica]

    def _seed_words(self, command: Command) -> tuple[object, ...]:
        return self.spec.seed, command.kind.value, command.step

    def _join_replicas(self, command: Command, terms: dict[str, float]) -> dict[str, float]:
        if not (self._reducer and self._buffers and self._collective):
            return terms
        key, others = f"{command.label}/terms", self.plan.counterparts(0)[1:]
        if self.rank in others:
            self.exchange.send(0, key, terms)
        loss = self._reducer.finish(terms["loss"])
        self.exchange.wait(self._buffers.merge, REDUCE, self._collective.neighbour)
        for name in sorted(self.plan.behaviour.changed.keys() & self.shard.parameters.keys()):
            self._collective.copy_from_first(self.shard.parameters[name].data)
        parts = [terms, *(self.exchange.receive(rank, key) for rank in others if self.rank == 0)]
        return add_up(parts) | {"loss": loss}

    def check_gradients(self, step: int, loss: float, suspects: list[str]) -> None:
        """Refuse gradients that are not finite. A loss that is not finite is left for the trainer to report."""
        if not math.isfinite(loss) or is_finite(parameter.grad for parameter in self.shard.parameters.values()):
            return
        faulty = [stage for stage in self._stages.values() if not is_finite(param.grad for param in stage.trained)]
        first, *later = [f"'{name}'" for name in suspects or faulty[-1].suspects()]
        or_later = f" or just after it ({listing(later)})" if later else ""
        raise StagewiseError(
            f"a gradient is NaN or infinite at step {step}, though the loss is {loss:.4g}. It arises in the backward "
            f"pass of layer {first}{or_later}. The step was not saved. "
            "Look there for a root, a logarithm, a norm or a division at zero, also in the unused side of torch.where."
        )

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Return the autocast context of this worker's last stage."""
        return self._stages[max(self._stages)].precision()

    def start_clock(self) -> None:
        self._began = time.perf_counter(), self.exchange.seconds_waited

    def figures(self) -> dict[str, Any]:
        """Return this worker's memory, traffic and busy time since `start_clock`."""
        assert self._began
        seconds, waited = time.perf_counter() - self._began[0], self.exchange.seconds_waited - self._began[1]
        sent = dict(self.exchange.link.bytes_sent)
        if self._collective:
            sent[self._collective.neighbour] = sent.get(self._collective.neighbour, 0) + self._collective.bytes_sent
        return {
            **peak_memory(self.devices),
            "bytes_sent": sum(sent.values()),
            "bytes_sent_to": {str(peer): size for peer, size in sent.items()},
            "busy_fraction": round(1 - waited / seconds, 4),
        }


def add_up(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for part in parts:
        totals |= {name: totals.get(name, 0.0) + value for name, value in part.items()}
    return totals
