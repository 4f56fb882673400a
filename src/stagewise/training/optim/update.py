"""The end of a step: from a worker's finished gradients to its new weights."""

import math
from collections.abc import Callable

import torch

from stagewise.config.schema import Spec
from stagewise.model.shard import ModelShard
from stagewise.pipeline.exchange import Exchange
from stagewise.pipeline.ties import Ties
from stagewise.planning.plan import Plan
from stagewise.storage.run_directory import GROUP_RATE
from stagewise.training.optim.average import Average
from stagewise.training.optim.central import Hub, Spoke
from stagewise.training.optim.hooks import hold_hooks, run_hooks
from stagewise.training.optim.loss_scale import LossScale
from stagewise.training.optim.optimizer import ShardOptimizer


class Update:
    """Ends a step on one worker: sums tied gradients, runs hooks, clips, and lets the optimizer step."""

    def __init__(self, spec: Spec, plan: Plan, shard: ModelShard, ties: Ties, exchange: Exchange) -> None:
        """Leave the optimizer to `start`, which must be called once the weights are loaded."""
        self.scale = LossScale(spec.trainer.precision == "fp16")
        self.scope = plan.behaviour.optimizer_scope
        self.before_step: Callable[[], None] = lambda: None  # called once the gradients are final
        self._spec, self._plan, self._clip_norm, self._is_training = spec, plan, spec.trainer.clip_norm, True
        self._shard, self._ties, self._exchange, self._team = shard, ties, exchange, plan.team(exchange.rank)
        self._hub: Hub | None = None
        self._spoke: Spoke | None = None

    def start(self, device: torch.device) -> None:
        """Make the optimizer, which may copy the parameters' values. Other workers' parameters go to `device`."""
        plan, shard, parameters = self._plan, self._shard, self._shard.trainable
        # For each parameter whose optimizer state this worker saves, the layer in whose file it goes.
        self.homes = {name: layer for name, layer in shard.homes.items() if name not in self._ties.borrowed}
        if plan.has_central_optimizer and self._exchange.rank:
            self._spoke, parameters, self.homes = Spoke(plan, shard, self._exchange), {}, {}
        elif plan.has_central_optimizer:
            self._hub = Hub(plan, shard, self._exchange, device)
            parameters, self.homes = self._hub.parameters, self._hub.homes
        place = {name: number for number, name in enumerate(plan.behaviour.parameter_order)}
        names = sorted(parameters, key=lambda name: place.get(name, len(place)))
        groupings = [[name] for name in names] if self.scope == "parameter" and names else [names]
        self.parameters = parameters
        self.optimizers: list[ShardOptimizer] = []  # usually one, and at most one for each parameter
        self.make_optimizers([] if self._spoke else groupings)
        self.average = Average(parameters, self._spec.trainer.ema)

    def make_optimizers(self, groupings: list[list[str]]) -> None:
        """Make an instance of the optimizer for each list of parameter names. Call this before the first step."""
        if groupings != [list(optimizer.parameters) for optimizer in self.optimizers]:
            given = ({name: self.parameters[name] for name in names} for names in groupings)
            self.optimizers = [ShardOptimizer(self._spec, parameters) for parameters in given]
            self._set_mode(True)

    @property
    def _has_modes(self) -> bool:
        return any(optimizer.has_modes for optimizer in self.optimizers)

    def _set_mode(self, training: bool) -> None:
        for optimizer in self.optimizers:
            optimizer.train(training)

    @torch.no_grad()
    def begin_in_evaluation(self) -> None:
        """Enter evaluation mode for weights that were saved in it. A still stateless optimizer must not move them."""
        parameters = self.parameters.values() if self._has_modes else ()
        loaded = [(parameter, parameter.clone()) for parameter in parameters]
        self._set_mode(False)
        for parameter, value in loaded:
            parameter.copy_(value)
        self._is_training = False

    def train(self, mode: bool) -> None:
        """Switch between the weights that are trained and those that are evaluated and saved."""
        if mode != self._is_training:
            if mode:
                self.average.swap()
                self._set_mode(True)
            else:
                self._set_mode(False)
                self.average.swap()
            self._share_values(self._has_modes or bool(self.average.aside))
        self._is_training = mode
        hold_hooks(self._shard.parameters.values())

    def _share_values(self, have_changed: bool) -> None:
        if self._hub:
            self._hub.share_values(have_changed)
        if self._spoke:
            self._spoke.take_values()

    def apply(self, label: str, step: int, check: Callable[[], None]) -> dict[str, float]:
        """Update the weights, and return the learning rates and loss scale. `check` may refuse the gradients."""
        self._ties.sum_gradients(label)
        if self.scale.enabled:
            self._multiply_gradients(1 / self.scale.value)
        for name, parameter in self._shard.parameters.items():
            if name not in self._ties.borrowed:
                run_hooks(parameter)
        self._ties.share_hooked_gradients(label)
        if not self.scale.enabled:  # with loss scaling, gradients overflow by design
            check()
        norm = self._norm(label) if self._clip_norm or self.scale.enabled else 0.0
        if self._clip_norm and (factor := self._clip_norm / (norm + 1e-6)) < 1:  # as clip_grad_norm_ has it
            self._multiply_gradients(factor)
        self.before_step()
        used, overflowed = self.scale.value, self.scale.enabled and not math.isfinite(norm)
        if self._spoke:
            self._spoke.send_gradients()
        if self._hub:
            self._hub.gather_gradients()
        rates = [optimizer.step(step, overflowed) for optimizer in self.optimizers]
        default, *of_groups = rates[0] if rates else [0.0]
        metrics = {"lr": default, **{f"{GROUP_RATE}{number}": rate for number, rate in enumerate(of_groups)}}
        self._share_values(not overflowed)
        self.average.update()
        if self.scale.enabled:
            self.scale.learn(overflowed)
            metrics |= {"loss_scale": used, "skipped": overflowed}
        return metrics

    def _gradients(self) -> dict[str, torch.Tensor]:
        return {name: part.grad for name, part in self._shard.parameters.items() if part.grad is not None}

    def _norm(self, label: str) -> float:
        """Return the norm of the whole model's gradients, over all workers of this replica."""
        owned = [gradient for name, gradient in self._gradients().items() if name not in self._ties.borrowed]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in owned]
        squares = torch.nn.utils.get_total_norm(dense).item() ** 2
        return math.sqrt(self._exchange.total(f"{label}/norm", self._team, squares))

    def _multiply_gradients(self, factor: float) -> None:
        for gradient in self._gradients().values():
            gradient.mul_(factor)
