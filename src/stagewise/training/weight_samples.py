"""Small records of a model's tensors, so that a model of any size can be compared."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from stagewise.pipeline.commands import Command
from stagewise.training.engine import Engine

ENTRIES = 4096
INITIAL, GRADIENT, FINAL, LOSSES = "initial/", "gradient/", "final/", "losses"
Record = dict[str, Tensor]


def _flat(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense().cpu()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).flatten().float()


def sampled(prefix: str, tensors: Mapping[str, Tensor]) -> Record:
    """Return evenly spaced entries of each tensor."""
    flat = ((name, _flat(tensor)) for name, tensor in tensors.items())
    return {prefix + name: values[:: len(values) // ENTRIES | 1].clone() for name, values in flat}


def gradient_sums(parameters: Mapping[str, Tensor]) -> Record:
    """Reduce each gradient to `ENTRIES` sums, so that every one of its entries counts."""
    flat = ((name, _flat(parameter.grad)) for name, parameter in parameters.items() if parameter.grad is not None)
    return {
        GRADIENT + name: functional.pad(grad, (0, -len(grad) % ENTRIES)).view(-1, ENTRIES).sum(0) for name, grad in flat
    }


class WorkerSamples:
    """Records a worker's initial weights and first gradients, and sends them to worker 0 with its last weights."""

    def __init__(self, engine: Engine) -> None:
        assert engine.update
        self._engine, self._update = engine, engine.update
        self._record = self._weights(INITIAL)
        self._update.before_step = self._take_gradients

    def _weights(self, prefix: str) -> Record:
        shard = self._engine.shard
        return {name: value for layer in shard.layers for name, value in sampled(prefix, shard.state_of(layer)).items()}

    def _take_gradients(self) -> None:
        self._record |= gradient_sums(self._engine.shard.parameters)
        self._update.before_step = lambda: None

    def send(self, command: Command) -> None:
        if self._engine.pipeline.replica == 0:
            self._engine.exchange.send(0, f"{command.label}/samples", self._record | self._weights(FINAL))

    def gather(self, command: Command) -> Record:
        """Return the records of all workers of replica 0. Call this on worker 0."""
        self.send(command)
        parts = [self._engine.exchange.receive(rank, f"{command.label}/samples") for rank in self._engine.plan.team(0)]
        return {name: values.clone() for part in parts for name, values in part.items()}
