"""Lets worker 0 run one optimizer over all trained parameters.

Worker 0 keeps a mirror of each parameter that other workers hold. In each step they send it their gradients, and it
sends each of them the new values of that worker's own parameters. Nothing else leaves worker 0.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.common.tree import tensors_in
from stagewise.model.shard import ModelShard
from stagewise.pipeline.exchange import Exchange
from stagewise.planning.plan import Plan
from stagewise.transport.staging import to_device

_MESSAGE_BYTES = 32 << 20


class Hub:
    """Worker 0's side of the central optimizer. It is made once all workers have loaded their weights."""

    def __init__(self, plan: Plan, shard: ModelShard, exchange: Exchange, device: torch.device) -> None:
        self._plan, self._post, self._device = plan, _Post(exchange), device
        self.parameters, self.homes = shard.trainable, dict(shard.homes)
        self._held = [list(self.parameters)]  # the parameters' names, for each worker of a replica
        for rank in range(1, plan.replica_size):
            self._held.append([])
            for name, (home, value) in self._post.receive(rank):
                self._held[rank].append(name)
                if home:
                    self.homes.setdefault(name, home)
                if value is not None:
                    self.parameters[name] = nn.Parameter(value.to(device, copy=True))

    @torch.no_grad()
    def gather_gradients(self) -> None:
        for rank in range(1, self._plan.replica_size):
            for name, (gradient, value) in self._post.receive(rank):
                parameter = self.parameters[name]
                if value is not None:
                    parameter.copy_(value)
                if isinstance(gradient, list):
                    gradient = torch.sparse_coo_tensor(gradient[0], gradient[1], parameter.shape, check_invariants=True)
                parameter.grad = None if gradient is None else to_device(gradient, self._device)

    def share_values(self, have_changed: bool) -> None:
        for rank in range(1, self._plan.workers):
            names = self._held[rank % self._plan.replica_size] if have_changed else []
            self._post.send(rank, {name: self.parameters[name].detach() for name in names})


class Spoke:
    """Another worker's side of the central optimizer. Only replica 0 sends, since all have the same gradients."""

    def __init__(self, plan: Plan, shard: ModelShard, exchange: Exchange) -> None:
        self._parameters, self._post = shard.trainable, _Post(exchange)
        self._sends = exchange.rank < plan.replica_size
        left_to_others = {tie.name for tie in plan.ties if 0 in tie.workers or tie.workers[0] != exchange.rank}
        self._mirrored = {name: parameter for name, parameter in self._parameters.items() if name not in left_to_others}
        if self._sends:
            values = {name: parameter.detach() for name, parameter in self._mirrored.items()}
            self._post.send(0, {name: [shard.homes.get(name), values.get(name)] for name in self._parameters})
        self._sums = self._current_sums()

    def _current_sums(self) -> dict[str, Tensor]:
        """Return each parameter's checksum. The version counter would miss a change through `.data`."""
        values = {name: parameter.detach() for name, parameter in self._mirrored.items() if self._sends}
        return {name: torch.stack([value.sum(), torch.linalg.vector_norm(value)]) for name, value in values.items()}

    def send_gradients(self) -> None:
        """Send worker 0 the gradients, with the value of any parameter that a forward pass or a hook changed."""
        if self._sends:
            changed = {name for name, now in self._current_sums().items() if not torch.equal(now, self._sums[name])}
            entries = {
                name: [_sendable(parameter.grad), parameter.detach() if name in changed else None]
                for name, parameter in self._mirrored.items()
            }
            self._post.send(0, entries)
        for parameter in self._parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def take_values(self) -> None:
        has_taken = False
        for name, value in self._post.receive(0):
            self._parameters[name].copy_(value)
            has_taken = True
        if has_taken:
            self._sums = self._current_sums()


def _sendable(gradient: Tensor | None) -> Any:
    if gradient is None or not gradient.is_sparse:
        return gradient
    gradient = gradient.coalesce()
    return [gradient.indices(), gradient.values()]


class _Post:
    """Carries a dict in messages of bounded size. They are numbered, so a wait that an alarm ends can go on later."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._sent, self._received = exchange, Counter[int](), Counter[int]()

    def send(self, rank: int, entries: Mapping[str, Any]) -> None:
        lots: list[dict[str, Any]] = [{}]
        size = 0
        for name, entry in entries.items():
            if size > _MESSAGE_BYTES:
                lots.append({})
                size = 0
            lots[-1][name] = entry
            size += sum(tensor.nbytes for tensor in tensors_in(entry))
        for lot in lots:
            self._exchange.send(rank, f"optimizer/{self._sent[rank]}", [lot, lot is lots[-1]])
            self._sent[rank] += 1

    def receive(self, rank: int) -> Iterator[tuple[str, Any]]:
        is_last = False
        while not is_last:
            lot, is_last = self._exchange.receive(rank, f"optimizer/{self._received[rank]}")
            self._received[rank] += 1
            yield from lot.items()
