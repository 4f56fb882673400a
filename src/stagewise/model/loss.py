"""Computes the loss of a batch from its micro-batches, exactly.

A mean over the batch is not the mean of its micro-batches' means: each must count by its share of the batch's
denominator, which for cross-entropy depends on `ignore_index` and on class weights. Where that share is not known,
the loss is called once, on the outputs of the whole batch.
"""

import copy
import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagewise._compat.modules import buffers_of, unsaved_buffers_of
from stagewise.common.seeding import reseed
from stagewise.common.tracebacks import describe_exception
from stagewise.common.tree import describe
from stagewise.config.instantiate import instantiate_callable
from stagewise.errors import StagewiseError
from stagewise.model.builder import CPU, BuiltLayer, attach
from stagewise.model.calling import fields_of
from stagewise.planning.plan import Layer
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.storage.weights import LOSS

_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_SAMPLE_LOSSES = (
    nn.MSELoss,
    nn.L1Loss,
    nn.SmoothL1Loss,
    nn.HuberLoss,
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.KLDivLoss,
    nn.PoissonNLLLoss,
    nn.SoftMarginLoss,
    nn.MultiMarginLoss,
    nn.MultiLabelMarginLoss,
    nn.MultiLabelSoftMarginLoss,
    nn.HingeEmbeddingLoss,
)
_MODULE_FOR: dict[Any, Callable[..., nn.Module]] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.mse_loss: nn.MSELoss,
    functional.l1_loss: nn.L1Loss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


Terms = dict[str, Tensor]  # "loss", and the further numbers that the loss gives
_TAKEN = {"step", "lr", "samples", "seconds", "loss_scale", "skipped", "accuracy"}  # keys of metrics.jsonl


class Loss:
    """The user's loss, with what is known of how it combines the samples of a batch."""

    def __init__(
        self,
        resolved: ResolvedModel,
        seed: int,
        device: torch.device = CPU,
        restore: Callable[[Any], Any] = lambda output: output,
        function: Any = None,
        label: str | None = None,
    ) -> None:
        """Build the loss. An objective may give a `function` in place of `model.loss`, and a `label` for messages."""
        self.device, self.restore = device, restore
        self.name = name_of_loss(resolved)
        reseed(seed, "build", LOSS)
        self._label = label or f"model.loss ({self.name})"
        function = function or (instantiate_callable(resolved.loss, "model.loss") if resolved.loss else _own_loss)
        if isinstance(function, functools.partial) and function.func in _MODULE_FOR:
            function = _MODULE_FOR[function.func](**function.keywords)
        self.reduction = _reduction_of(function) if resolved.reduction == "auto" else resolved.reduction
        self.is_torchs = type(function) in _CLASS_LOSSES + _SAMPLE_LOSSES
        self._function = self._on_host = function  # weighing targets on the CPU spares a wait for the device
        self.layer = BuiltLayer(Layer(LOSS, (), ()), nn.Module(), lambda: ())  # holds its state
        if isinstance(function, nn.Module):
            self._on_host = function if device == CPU else copy.deepcopy(function)
            attach(self.layer.module, LOSS, function.to(device))
            for module in function.modules():  # class weights are settings, which a stored value must not override
                if type(module).__module__ == nn.CrossEntropyLoss.__module__:
                    unsaved_buffers_of(module).update(buffers_of(module))
        self._summing = None
        if type(function) in _CLASS_LOSSES and self.reduction == "mean":
            self._summing = copy.copy(function)
            self._summing.reduction = "sum"

    @property
    def needs_whole_batch(self) -> bool:
        """Return whether the loss must see the whole batch at once, unless probing shows otherwise."""
        return self.reduction == "batch"

    def weight(self, target: Any, samples: int) -> float:
        """Return the denominator of the mean over these samples. The target is on the CPU."""
        if hasattr(self._on_host, "denominator"):
            return float(self._on_host.denominator(target))
        if self._summing is None or not isinstance(target, Tensor) or target.is_floating_point():
            return samples
        counted = target[target != self._summing.ignore_index]
        weights = self._on_host.weight
        return counted.numel() if weights is None else weights[counted.clamp(0, len(weights) - 1).long()].sum().item()

    def share_of_mean(self, output: Any, target: Any, weight: float, batch_weight: float) -> Terms:
        """Return a micro-batch's share of the batch's loss."""
        if self._summing is not None and isinstance(target, Tensor) and not target.is_floating_point():
            return {"loss": self._call(self._summing, output, target)["loss"] / batch_weight}
        if not weight:
            return {"loss": torch.tensor(0.0 if batch_weight else float("nan"), device=self.device)}
        return {name: value * (weight / batch_weight) for name, value in self(output, target).items()}

    def __call__(self, output: Any, target: Any) -> Terms:
        return self._call(self._function, output, target)

    def _call(self, function: Callable[..., Any], output: Any, target: Any) -> Terms:
        try:
            value = function(self.restore(output), target)
        except StagewiseError:
            raise
        except Exception as error:
            raise StagewiseError(
                f"{self._label} failed on output {describe(output)} and target {describe(target)}:\n"
                + describe_exception(error)
            ) from None
        terms = dict(value) if isinstance(value, Mapping) else {"loss": value}
        if not isinstance(terms.get("loss"), Tensor) or not all(map(_is_one_number, terms.values())):
            raise StagewiseError(
                f"{self._label} gave {describe(value)}. It must give a tensor of one number: "
                "use reduction=mean or sum. For more numbers, give a dict that has that tensor as 'loss'."
            )
        return {
            f"loss_{name}" if name in _TAKEN or str(name).startswith("val_") else str(name): self._as_scalar(number)
            for name, number in terms.items()
        }

    def _as_scalar(self, number: Tensor | float) -> Tensor:
        return number.reshape(()) if isinstance(number, Tensor) else torch.tensor(float(number), device=self.device)

    def accuracy(self, output: Any, target: Any) -> tuple[Tensor | int, Tensor | int]:
        """Return how many class predictions are right, and out of how many, or (0, 0) if the task has no classes."""
        if hasattr(self._function, "accuracy"):
            return self._function.accuracy(self.restore(output), target)
        if not (isinstance(output, Tensor) and isinstance(target, Tensor) and target.dtype == torch.long):
            return 0, 0
        for axis in (1,) if type(self._function) in _CLASS_LOSSES else (output.dim() - 1, 1):
            if 0 < axis < output.dim() and output.shape[axis] > 1 and output.select(axis, 0).shape == target.shape:
                counted = target != getattr(self._function, "ignore_index", -100)
                return ((output.argmax(axis) == target) & counted).sum(), counted.sum()
        return 0, 0


def name_of_loss(resolved: ResolvedModel) -> str:
    return resolved.loss["_target_"] if resolved.loss else "the model's own"


def _is_one_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)


def _own_loss(output: Any, target: Any) -> Any:
    """Return the output itself, its first part, or its field `loss` and other scalars, for `model.loss=null`."""
    fields = fields_of(output)
    if fields is None:
        fields = {"loss": output[0] if isinstance(output, list | tuple) and output else output}
    if not (isinstance(fields.get("loss"), Tensor) and _is_one_number(fields["loss"])):
        raise StagewiseError(
            f"model.loss=null, but the model gave {describe(output)}, which holds no loss. Give the labels to it in "
            "its input, and return one number or a dict with 'loss'; or set model.loss."
        )
    return {name: value for name, value in fields.items() if name == "loss" or getattr(value, "shape", None) == ()}


def _reduction_of(function: Any) -> str:
    if hasattr(function, "denominator"):
        return "mean"
    # isinstance would not do, since a subclass may compute anything.
    if type(function) in _CLASS_LOSSES + _SAMPLE_LOSSES:
        return "sum" if function.reduction == "sum" else "mean"
    return "batch"
