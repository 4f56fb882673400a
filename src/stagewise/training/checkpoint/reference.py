"""The model that a run started from, for objectives that compare with it, as DPO does."""

import contextlib
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from stagewise.errors import StagewiseError
from stagewise.model.shard import ModelShard
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.storage.weights import REFERENCE
from stagewise.training.checkpoint.tensor_store import TensorStore


class Reference:
    """A frozen copy of this worker's trained parameters, as they were before the run's first step.

    A new adapter adds nothing at first, so its copy gives the model with the adapter off. The copy is written once, to
    the run's frozen/, from where restarts and resumes read it.
    """

    def __init__(
        self, model: ResolvedModel, shard: ModelShard, tensors: TensorStore, trains: bool, resumes: bool
    ) -> None:
        """Call it once the weights are loaded. A run that only scores them, and finds no copy, has the adapter off."""
        self._parameters = {REFERENCE + model.stored_name(name): param for name, param in shard.trainable.items()}
        self._values: dict[str, Tensor] = {}
        for key, parameter in self._parameters.items():
            if key in tensors.stored:
                self._values[key] = tensors.read(key).to(parameter)
            elif trains and resumes:
                raise StagewiseError(
                    "The objective now compares with the model from before training, as with objective.beta above 0. "
                    "But the run began without that, so it has kept no copy. Resume with the run's own objective, or "
                    "give from_run in place of trainer.resume, which makes the present weights the reference."
                )
            else:
                self._values[key] = parameter.detach().clone() if trains else _switched_off(key, parameter)
        self._is_written = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Compute with the copy. Run no backward pass and no update meanwhile."""
        trained = {key: parameter.data for key, parameter in self._parameters.items()}
        self._assign(self._values)
        try:
            yield
        finally:
            self._assign(trained)

    def _assign(self, values: dict[str, Tensor]) -> None:
        for key, parameter in self._parameters.items():
            parameter.data = values[key]

    def to_write_once(self) -> list[dict[str, Tensor]]:
        """Return the tensors of each file to write: the copy at the first call, and then nothing."""
        was_written, self._is_written = self._is_written, True
        return [self._values] if self._values and not was_written else []


def _switched_off(key: str, parameter: Tensor) -> Tensor:
    if not re.search(r"\.lora_(embedding_)?[AB]\.", key):
        raise StagewiseError(
            f"The objective compares with the model from before training, but {key.removeprefix(REFERENCE)} was "
            "trained, and these weights have no copy of its first values. Score a run of this objective."
        )
    return torch.zeros_like(parameter)
