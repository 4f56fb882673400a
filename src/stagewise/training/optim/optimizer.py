"""One instance of the optimizer, with its learning-rate schedule. All have the same groups, some of them empty."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stagewise.common.seeding import reseed
from stagewise.common.tracebacks import describe_exception
from stagewise.common.tree import flatten, tensors_in, unflatten
from stagewise.config.instantiate import instantiate, target_of
from stagewise.config.schema import Index, Node, Spec
from stagewise.config.typed import convert
from stagewise.devices.selection import is_out_of_memory
from stagewise.errors import StagewiseError
from stagewise.model.shard import matches
from stagewise.training.optim.running import SCHEDULED, RunningValues

warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler.step\(\)` before")
_FUSING_DEVICES = ("cpu", "cuda", "xpu", "mps")  # a plug-in may lack the kernels


class ShardOptimizer:
    def __init__(self, spec: Spec, parameters: Mapping[str, nn.Parameter]) -> None:
        self.parameters, self._seed = parameters, spec.seed
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._warmup: int = convert(Index, spec.lr_scheduler.get("warmup_steps", 0), "lr_scheduler.warmup_steps")
        groups: list[Node] = [{"params": []}, *({**group, "params": []} for group in groups_of(spec))]
        patterns = [patterns_of(group) for group in groups_of(spec)]
        for name, parameter in parameters.items():
            matching = (number for number, of_group in enumerate(patterns, 1) if in_group(name, of_group))
            groups[next(matching, 0)]["params"].append(parameter)
        self._configured_groups = len(groups)  # the optimizer may add its own
        self._optimizer = instantiate(_fused_if_possible(spec, parameters), "optimizer", groups)
        if not isinstance(self._optimizer, torch.optim.Optimizer):
            raise StagewiseError(f"optimizer._target_={spec.optimizer['_target_']} is not a torch.optim.Optimizer.")
        self.is_torchs = type(self._optimizer).__module__.startswith("torch.optim.")
        scheduler = _without(spec.lr_scheduler, "warmup_steps")
        self._scheduler = None
        if scheduler.get("_target_") is not None:
            self._scheduler = instantiate(scheduler, "lr_scheduler", self._optimizer)
        elif unused := [key for key in scheduler if key != "_target_"]:
            raise StagewiseError(
                f"lr_scheduler.{unused[0]} is set, but lr_scheduler._target_ is not. Name a scheduler class there."
            )
        self.running = RunningValues(self._optimizer)

    @property
    def follows_validation(self) -> bool:
        return isinstance(self._scheduler, ReduceLROnPlateau)

    def step(self, number: int, skip: bool = False) -> list[float]:
        """Take step `number`, counted from 1, and return each group's rate. With `skip`, only the schedule moves."""
        groups = self._optimizer.param_groups
        rates = [group["lr"] for group in groups]
        warmth = min(1.0, number / self._warmup) if self._warmup else 1.0
        for group in groups if warmth < 1 else ():
            group["lr"] = group["lr"] * number / self._warmup
        scheduled = [{key: group.get(key) for key in SCHEDULED} for group in groups]
        used = [float(group["lr"]) for group in groups[: self._configured_groups]]
        for parameter in self.parameters.values() if groups[0].get("fused") else ():
            if parameter.grad is not None:  # fused kernels take only dense gradients, laid out like their parameters
                parameter.grad = parameter.grad.to_dense().contiguous()
        for group in () if self.is_torchs else groups:
            group["params"] = _Seeding(group["params"], lambda parameter: self._reseed(number, parameter))
        try:
            if self.parameters and not skip:
                if not self.is_torchs:  # the random state that the last layer leaves depends on the cut
                    reseed(self._seed, "optimizer", number, device=next(iter(self.parameters.values())).device)
                self._optimizer.step()
            for group, rate, before in zip(groups, rates, scheduled, strict=True):
                changed = {key for key, value in before.items() if group.get(key) is not value}
                self.running.self_scheduled |= changed
                group["lr"], group["params"] = group["lr"] / warmth if "lr" in changed else rate, group["params"][:]
            self._advance_schedule(number)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise StagewiseError(f"the optimizer or lr_scheduler failed:\n{describe_exception(error)}") from error
        for parameter in self.parameters.values():
            parameter.grad = None
        return used

    def _reseed(self, step: int, parameter: Tensor) -> None:
        reseed(self._seed, "optimizer", step, self._names.get(id(parameter)), device=parameter.device)

    @property
    def has_modes(self) -> bool:
        return any(callable(getattr(self._optimizer, name, None)) for name in ("train", "eval"))

    def train(self, mode: bool) -> None:
        """Switch the optimizer's mode. A schedule-free one puts other values into the parameters for evaluation."""
        if self.parameters and (switch := getattr(self._optimizer, "train" if mode else "eval", None)):
            switch()

    def _advance_schedule(self, number: int) -> None:
        if self._scheduler and not self.follows_validation and number > self._warmup:
            self._scheduler.step()

    def observe(self, val_loss: float) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(val_loss)

    def state_of(self, name: str) -> dict[str, Any]:
        return self._optimizer.state.get(self.parameters[name], {})

    def set_state(self, name: str, state: dict[str, Any]) -> None:
        parameter = self.parameters[name]
        # As torch's own load_state_dict has it: only fused and capturable optimizers count steps on the device.
        counts_on_device = any(map(self._optimizer.defaults.get, ("fused", "capturable")))

        def placed(key: str, value: Any) -> Any:
            if not isinstance(value, Tensor) or (key == "step" and not counts_on_device):
                return value
            is_like = key != "step" and value.is_floating_point() and parameter.is_floating_point()
            return value.to(parameter.device, parameter.dtype if is_like else value.dtype)

        self._optimizer.state[parameter] = {key: placed(key, value) for key, value in state.items()}

    def further_state(self) -> Any:
        """Return the state dict if it may hold more than per-parameter state and group settings, else None."""
        optim = self._optimizer
        has_more = any(id(key) not in self._names for key in optim.state)
        return (
            optim.state_dict() if has_more or type(optim).state_dict is not torch.optim.Optimizer.state_dict else None
        )

    def load_further_state(self, state: Any) -> None:
        """Load the optimizer's state dict, but keep the config's settings."""
        settings = [
            {key: value for key, value in group.items() if key in self.settings}
            for group in self._optimizer.param_groups
        ]
        self._optimizer.load_state_dict(state)
        for group, configured in zip(self._optimizer.param_groups, settings, strict=False):
            group.update({key: value for key, value in configured.items() if not isinstance(value, Tensor)})

    def schedule_state(self) -> Any:
        """Return the schedule's state for JSON, or None if it holds more than plain values and must be replayed."""
        groups = [
            {key: value for key, value in _without(group, "params", "fused").items() if not tensors_in(value)}
            for group in self._optimizer.param_groups
        ]
        if any(isinstance(group["lr"], Tensor) for group in self._optimizer.param_groups):
            return None
        try:
            skeleton, tensors = flatten([groups, self._scheduler.state_dict() if self._scheduler else None])
        except StagewiseError:
            return None
        return None if tensors else skeleton

    def restore_schedule(self, skeleton: Any, step: int) -> None:
        if skeleton is None:
            for number in range(1, step + 1):
                self._advance_schedule(number)
            return
        groups, state = unflatten(skeleton, [])
        if self._scheduler:
            self._scheduler.load_state_dict(_with_counters(state, self._scheduler.state_dict()))
        for group, saved in zip(self._optimizer.param_groups, groups, strict=True):
            group.update(saved)

    def needs_closure(self) -> bool:
        closure = inspect.signature(self._optimizer.step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    @property
    def settings(self) -> list[str]:
        return list(self._optimizer.defaults)


class _Seeding(list[Tensor]):
    """A group's parameters. Iterating reseeds by each one's name, so an optimizer's draws do not depend on the cut."""

    def __init__(self, parameters: list[Tensor], seed: Callable[[Tensor], None]) -> None:
        super().__init__(parameters)
        self._seed = seed

    def __iter__(self) -> Iterator[Tensor]:
        for parameter in super().__iter__():
            self._seed(parameter)
            yield parameter


def _fused_if_possible(spec: Spec, parameters: Mapping[str, nn.Parameter]) -> Node:
    """Return the config, with Adam fused if possible. Fused SGD fails when only some parameters have had a gradient."""
    node = _without(spec.optimizer, "groups")
    is_adam = target_of(node, "optimizer") in (torch.optim.Adam, torch.optim.AdamW)
    is_plain = all(part.is_floating_point() and part.is_contiguous() for part in parameters.values())
    is_plain &= all(part.device.type in _FUSING_DEVICES for part in parameters.values())
    return {**node, "fused": True} if is_adam and is_plain and not node.keys() & {"fused", "foreach"} else node


def groups_of(spec: Spec) -> tuple[Node, ...]:
    return convert(tuple[Node, ...], spec.optimizer.get("groups", ()), "optimizer.groups")


def patterns_of(group: Node) -> tuple[str, ...]:
    return convert(tuple[str, ...], group.get("params"), "optimizer.groups[].params")


def in_group(name: str, patterns: tuple[str, ...]) -> bool:
    return any(matches(name, pattern) for pattern in patterns)


def _without(node: Mapping[str, Any], *keys: str) -> Node:
    return {key: value for key, value in node.items() if key not in keys}


def _with_counters(saved: Any, fresh: Any) -> Any:
    """Restore the `Counter`s in a scheduler's state, as MultiStepLR's, which JSON has turned into dicts."""
    if isinstance(fresh, Counter):
        return Counter(saved)
    if isinstance(saved, dict) and isinstance(fresh, dict):
        return {key: _with_counters(value, fresh.get(key)) for key, value in saved.items()}
    return saved
