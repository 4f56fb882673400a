"""The config's `metrics`. One worker feeds them each whole batch, so that cuts and replicas make no difference."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stagewise.common.tracebacks import describe_exception
from stagewise.common.tree import describe
from stagewise.config.instantiate import instantiate
from stagewise.config.schema import Node
from stagewise.data.layout import parts_of
from stagewise.errors import StagewiseError
from stagewise.messages.control import Control
from stagewise.messages.protocol import Warn

_MOST_VALUES = 1000


class MetricSet:
    """Holds the config's metrics by name. Each has torchmetrics' methods `update`, `compute` and `reset`."""

    def __init__(self, nodes: Mapping[str, Node | None], device: torch.device) -> None:
        self._metrics = {name: instantiate(node, f"metrics.{name}") for name, node in nodes.items() if node}
        for name, metric in self._metrics.items():
            if name == "loss":
                raise StagewiseError("metrics.loss would be written as val_loss, which is taken. Rename it.")
            if not all(hasattr(metric, method) for method in ("update", "compute", "reset")):
                raise StagewiseError(
                    f"metrics.{name} is a {type(metric).__name__}. It must be a torchmetrics.Metric, or have its "
                    "methods update, compute and reset."
                )
            if isinstance(metric, torch.nn.Module):
                metric.to(device)

    def directions(self) -> dict[str, bool | None]:
        """Return whether higher is better for each metric, or None where it does not say."""
        return {f"val_{name}": getattr(metric, "higher_is_better", None) for name, metric in self._metrics.items()}

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset()

    def update(self, output: Any, target: Any) -> None:
        for name, metric in self._metrics.items():
            wants_logits = isinstance(output, Mapping) and type(metric).__module__.startswith("torchmetrics.")
            with _naming(name, f"failed on output {describe(output)} and target {describe(target)}"):
                metric.update(output.get("logits", output) if wants_logits else output, target)

    def compute(self) -> dict[str, float]:
        numbers: dict[str, float] = {}
        for name, metric in self._metrics.items():
            with _naming(name, "failed"):
                numbers.update(_numbers(name, metric.compute()))
        return numbers


def finite_only(numbers: Mapping[str, float], control: Control) -> dict[str, float]:
    """Return the numbers that JSON can hold, and warn of each other one."""
    for name, value in numbers.items():
        if not math.isfinite(value):
            control.send(Warn(f"{name} is {value}, so it is left out of metrics.jsonl whenever that happens."))
    return {name: value for name, value in numbers.items() if math.isfinite(value)}


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Tensor) and value.numel() > _MOST_VALUES:
        raise StagewiseError(f"it gives {value.numel():,} numbers, and the limit is {_MOST_VALUES:,}. Average them.")
    if isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if (parts := parts_of(value)) is not None:
        for key, part in parts.items():
            yield from _numbers(f"{name}_{key}", part)
    else:
        yield name, float(value)


@contextlib.contextmanager
def _naming(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except StagewiseError as error:
        raise StagewiseError(f"metrics.{name}: {error}") from None
    except Exception as error:
        raise StagewiseError(f"metrics.{name} {what}:\n{describe_exception(error)}") from None
