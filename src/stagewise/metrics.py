"""The shipped metrics. Most are torchmetrics', set up from the first batch so that they need no settings."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stagewise.common.tree import describe
from stagewise.data.flat import IGNORED
from stagewise.errors import StagewiseError


class _Fitted(ABC):
    higher_is_better = True

    def __init__(self) -> None:
        self._metric: Any = None

    def update(self, output: Any, target: Tensor) -> None:
        import torchmetrics  # slow to import, and only the last stage needs it

        scores, target = self._arrange(output["logits"] if isinstance(output, Mapping) else output, target)
        if self._metric is None:
            self._metric = self._make(torchmetrics, scores.shape[-1]).to(scores.device)
        self._metric.update(scores, target)

    def compute(self) -> Tensor:
        return self._metric.compute()

    def reset(self) -> None:
        self._metric = None

    @abstractmethod
    def _arrange(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _make(self, torchmetrics: Any, width: int) -> Any: ...


class _OfClasses(_Fitted):
    _name: str

    def _arrange(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return flat probabilities and targets. Classes may be on the last axis or, as in torch, on the second."""
        for axis in (-1, 1) if output.dim() > 1 and not target.is_floating_point() else ():
            if output.shape[axis] > 1 and output.select(axis, 0).shape == target.shape:
                return output.float().movedim(axis, -1).flatten(0, -2).softmax(1), target.flatten()
        raise StagewiseError(
            f"it needs a score for each class and a class as the target, but got {describe(output)} and "
            f"{describe(target)}. Choose another metric, or name one of torchmetrics by its _target_."
        )

    def _make(self, torchmetrics: Any, width: int) -> Any:
        return getattr(torchmetrics.classification, self._name)(width, average="macro", ignore_index=IGNORED)


class F1(_OfClasses):
    """The F1 score of each class, averaged over the classes."""

    _name = "MulticlassF1Score"


class Precision(_OfClasses):
    """The precision of each class, averaged over the classes."""

    _name = "MulticlassPrecision"


class Recall(_OfClasses):
    """The recall of each class, averaged over the classes."""

    _name = "MulticlassRecall"


class Auroc(_OfClasses):
    """The area under the ROC curve of each class against the rest, averaged over the classes."""

    _name = "MulticlassAUROC"


class Perplexity(_OfClasses):
    """The exponential of the mean cross-entropy of the tokens that have a label."""

    higher_is_better = False

    def _arrange(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        probabilities, target = super()._arrange(output, target)
        return probabilities.log()[None], target[None].long()

    def _make(self, torchmetrics: Any, width: int) -> Any:
        return torchmetrics.text.Perplexity(ignore_index=IGNORED)


class ExactMatch:
    """The share of a chat model's generated answers that equal the held-out ones, but for space at their ends."""

    higher_is_better = True

    def __init__(self) -> None:
        self.reset()

    def update(self, answer: str, reference: str) -> None:
        self._right += answer.strip() == reference.strip()
        self._count += 1

    def compute(self) -> float:
        return self._right / self._count

    def reset(self) -> None:
        self._right = self._count = 0


class _OfNumbers(_Fitted):
    def _arrange(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if output.numel() != target.numel():
            raise StagewiseError(
                f"it needs a number for each number of the target, but got {describe(output)} and {describe(target)}. "
                "Choose another metric."
            )
        width = target.shape[-1] if target.dim() == 2 else 1
        return output.float().reshape(-1, width).squeeze(1), target.float().reshape(-1, width).squeeze(1)


class MeanAbsoluteError(_OfNumbers):
    """The mean absolute error. `scale` undoes the scaling of a table's target."""

    higher_is_better = False

    def __init__(self, scale: float | None = None) -> None:
        super().__init__()
        self._scale = scale or 1.0

    def _make(self, torchmetrics: Any, width: int) -> Any:
        return torchmetrics.MeanAbsoluteError()

    def compute(self) -> Tensor:
        return super().compute() * self._scale


class R2(_OfNumbers):
    """The coefficient of determination, averaged over the target's columns."""

    def _make(self, torchmetrics: Any, width: int) -> Any:
        return torchmetrics.R2Score()
