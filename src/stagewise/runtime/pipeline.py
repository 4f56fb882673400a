"""One worker's share of the model, and what it does with each ticket.

Worker 0 issues a numbered ticket for each piece of work (a step, a batch to evaluate, a checkpoint), and every
worker carries out the same tickets in the same order.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from stagewise.config.schema import Spec
from stagewise.data.loader import Batch
from stagewise.data.microbatches import join, microbatch_sizes, split
from stagewise.model.loss import Loss
from stagewise.model.part import Part
from stagewise.model.sources import open_blueprint
from stagewise.planning.plan import Plan
from stagewise.planning.schedule import FORWARD, schedule
from stagewise.runtime.exchange import Exchange
from stagewise.runtime.executor import Executor
from stagewise.runtime.optimization import Optimization
from stagewise.runtime.scoring import Scoring
from stagewise.runtime.stage import Stage

Ticket = dict[str, Any]


class Pipeline:
    def __init__(self, spec: Spec, plan: Plan, exchange: Exchange) -> None:
        self.spec, self.plan, self.exchange, self.rank = spec, plan, exchange, exchange.rank
        blueprint = open_blueprint(spec.model, spec.seed)
        self.part = Part(blueprint, plan.layers_of(self.rank))
        self.optimization = Optimization(spec, self.part.trainable) if spec.action == "train" else None
        self._ties = [tie for tie in plan.ties if self.rank in tie.workers]
        self.borrowed = {tie.name for tie in self._ties if tie.workers[0] != self.rank}
        self._stages = {own.index: Stage(own, plan, self.part, spec) for own in plan.stages if own.worker == self.rank}
        self._loss = Loss(spec.model, blueprint.restore_output) if self.rank == plan.loss_worker else None
        self._number = 0
        self._training: bool | None = None

    @torch.no_grad()
    def share_tied_values(self) -> None:
        for tie in self._ties:
            parameter, key = self.part.parameters[tie.name], f"initial/{tie.name}"
            if tie.name in self.borrowed:
                parameter.copy_(self.exchange.receive(tie.workers[0], key))
            else:
                for other in tie.workers[1:]:
                    self.exchange.send(other, key, parameter)

    def issue(self, ticket: Ticket, batch: Batch | None = None) -> Ticket:
        """On worker 0. Only the worker that computes the loss gets the targets."""
        self._number += 1
        ticket = {**ticket, "number": self._number}
        with_target = ticket
        if batch:
            ticket["sizes"] = microbatch_sizes(
                batch.samples, self.spec.trainer.microbatches, self.plan.smallest_microbatch
            )
            with_target = {**ticket, "target": None if ticket["kind"] == "predict" else batch.target}
        for worker in range(1, self.plan.workers):
            self.exchange.send(worker, f"{self._number}", with_target if worker == self.plan.loss_worker else ticket)
        return with_target

    def follow(self, save: Callable[[Ticket], None]) -> None:
        """On the other workers."""
        handlers: dict[str, Callable[[Ticket], object]] = {
            "train": self.train,
            "evaluate": self.infer,
            "predict": self.infer,
            "observe": self.observe,
            "save": save,
        }
        while True:
            self._number += 1
            ticket = self.exchange.receive(0, f"{self._number}")
            if ticket["kind"] == "finish":
                return
            handlers[ticket["kind"]](ticket)

    def train(self, ticket: Ticket, input: Any = None) -> tuple[float, float]:
        """One optimizer step. Returns the loss, which only worker 0 knows, and the learning rate."""
        assert self.optimization
        executor, _ = self._execute(ticket, input, self.plan.schedule)
        self._sum_tied_gradients(ticket["number"])
        if self.spec.trainer.clip_norm:
            self._clip(ticket["number"], self.spec.trainer.clip_norm)
        return executor.loss, self.optimization.step(ticket["step"])

    @torch.no_grad()
    def infer(self, ticket: Ticket, input: Any = None) -> None:
        """Forward only. The scores or the outputs go to worker 0, which takes them with `result`."""
        executor, scoring = self._execute(ticket, input, FORWARD)
        key = f"{ticket['number']}/result"
        if scoring and self._loss:
            is_sum = self._loss.reduction == "sum"
            self.exchange.send(
                0, key, [sum(scoring.shares), None if is_sum else scoring.weight, scoring.right, scoring.counted]
            )
        elif self._loss:
            self.exchange.send(0, key, join(executor.outputs, ticket["sizes"]))

    def result(self, ticket: Ticket) -> Any:
        return self.exchange.receive(self.plan.loss_worker, f"{ticket['number']}/result")

    def observe(self, ticket: Ticket) -> None:
        assert self.optimization
        self.optimization.observe(ticket["val_loss"])

    def _execute(self, ticket: Ticket, input: Any, kind: str) -> tuple[Executor, Scoring | None]:
        sizes, training = ticket["sizes"], kind != FORWARD
        if training != self._training:
            self.part.train(training)
            self._training = training
        scoring = None
        if self._loss and ticket["kind"] != "predict":
            scoring = Scoring(self._loss, ticket["target"], sizes, count_accuracy=not training)
        executor = Executor(
            self.plan,
            self._stages,
            self.exchange,
            label=str(ticket["number"]),
            seed_words=(self.spec.seed, ticket["kind"], ticket["step"]),
            inputs=split(input, sizes) if self.rank == 0 else [],
            scoring=scoring,
        )
        workers = tuple(stage.worker for stage in self.plan.stages)
        executor.run(schedule(kind, workers, len(sizes), self.plan.in_flight)[self.rank])
        return executor, scoring

    def _sum_tied_gradients(self, number: int) -> None:
        for tie in self._ties:
            parameter = self.part.parameters[tie.name]
            if parameter.requires_grad:
                own = None if parameter.grad is None else parameter.grad.to_dense()
                parameter.grad = self.exchange.total(f"{number}/tie/{tie.name}", tie.workers, own)

    def _clip(self, number: int, limit: float) -> None:
        gradients = {name: part.grad for name, part in self.part.parameters.items() if part.grad is not None}
        owned = [gradient for name, gradient in gradients.items() if name not in self.borrowed]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in owned]
        squares = sum(torch.linalg.vector_norm(gradient).item() ** 2 for gradient in dense)
        norm = math.sqrt(self.exchange.total(f"{number}/norm", range(self.plan.workers), squares))
        if (factor := limit / (norm + 1e-6)) < 1:  # as torch.nn.utils.clip_grad_norm_ has it
            for gradient in gradients.values():
                gradient.mul_(factor)
