"""What an evaluation has scored: which data, how much of it, and which weights."""

from pathlib import Path
from typing import Any

from torch import Tensor

from stagewise.data.chats.store import Chats
from stagewise.data.flat import IGNORED
from stagewise.data.loader import Batch, Loader
from stagewise.training.context import ActionContext


def samples_in(batch: Batch, loader: Loader) -> int:
    """Count as `data.batch_size` does. A pair is one sample, and so is a chat that becomes several sequences."""
    return batch.drawn if isinstance(loader.dataset, Chats) else batch.samples


class Tally:
    """Counts the samples of one evaluation, and a language model's tokens that have a label."""

    def __init__(self, context: ActionContext, loader: Loader) -> None:
        self._context, self._loader = context, loader
        processor = context.datasets.processor
        self._has_tokens = processor.task.endswith("_lm") if processor else bool(context.order.facts.get("vocabulary"))
        self._samples = self._tokens = 0

    def add(self, batch: Batch) -> None:
        self._samples += samples_in(batch, self._loader)
        if self._has_tokens and isinstance(batch.target, Tensor):
            self._tokens += int((batch.target != IGNORED).sum())

    def record(self, step: int) -> dict[str, Any]:
        source, spec = self._loader.source, self._context.engine.spec
        # Without stored weights, the split was only just made, so nothing was trained on it.
        has_split = spec.action_traits.trains or (
            self._context.datasets.inherited and (spec.model.weights or spec.trainer.resume)
        )
        return {
            "data": source.path if source else self._loader.name,
            "part": source.part if source else "all",
            "samples": self._samples,
            **({"tokens": self._tokens} if self._tokens else {}),
            **({"trained_on": True} if source and source.trained_on and has_split else {}),
            "weights": self._weights(step),
        }

    def _weights(self, step: int) -> str:
        spec = self._context.engine.spec
        if spec.action_traits.trains:
            return f"{self._context.run_dir.resolve()} at step {step}"
        if spec.trainer.resume:
            return f"{_whole(spec.trainer.resume)} at step {step}"
        base = _whole(spec.model.weights or spec.model.name or "new weights")
        return f"{base} with the adapter {_whole(spec.adapter.weights)}" if spec.adapter.weights else base


def _whole(given: str) -> str:
    """Return the absolute form of a path that exists. A name on the hub stays as it is."""
    path = Path(given).expanduser()
    return str(path.resolve()) if path.exists() else given
