"""Sums a worker's gradients with those of the other replicas, in buckets, while its backward pass ends.

Buckets leave in one fixed order, each as soon as its gradients seem complete. A bucket takes them away from their
parameters, so whatever comes after all, as when a layer runs a backward pass of its own, is seen and summed at the end.
"""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from stagewise.pipeline.exchange import Exchange
from stagewise.pipeline.stage import Stage
from stagewise.planning.schedule import REDUCE
from stagewise.transport.collective import Collective


class Reducer:
    """Sums this worker's gradients with those of its counterparts in the other replicas."""

    def __init__(
        self, stages: Iterable[Stage], collective: Collective, exchange: Exchange, bucket_bytes: float
    ) -> None:
        self._collective, self._exchange = collective, exchange
        # A parameter of several stages is complete after the earliest, whose backward pass comes last.
        self._stage_of: dict[int, Stage] = {}
        found: list[nn.Parameter] = []
        for stage in stages:
            found += [part for part in dict.fromkeys(stage.trained) if id(part) not in self._stage_of]
            self._stage_of = dict.fromkeys(map(id, stage.trained), stage) | self._stage_of
        self._buckets = self._in_buckets(reversed(found), bucket_bytes)
        self._ending: Stage | None = None
        self._complete: set[int] = set()
        self._under_way: list[_Bucket] = []
        # Hook the autograd nodes, since a hook on a parameter would keep `TrainedRouter` away.
        self._nodes = [get_gradient_edge(part).node for part in found]
        for node, part in zip(self._nodes, found, strict=True):
            node.register_hook(functools.partial(self._accumulated, part))

    def _in_buckets(self, parameters: Iterable[nn.Parameter], most_bytes: float) -> list[list[nn.Parameter]]:
        """Group the parameters by stage and dtype, and never by device, which may differ between replicas."""
        buckets: list[list[nn.Parameter]] = []
        size, previous = 0, None
        for part in parameters:
            kind = self._stage_of[id(part)].index, part.dtype
            if kind != previous or size + part.nbytes > most_bytes:
                buckets.append([])
                size, previous = 0, kind
            buckets[-1].append(part)
            size += part.nbytes
        return buckets

    def last_backward_begins(self, stage: Stage) -> None:
        self._ending = stage

    def _accumulated(self, parameter: nn.Parameter, *_: object) -> None:
        stage = self._stage_of[id(parameter)]
        if stage is self._ending and not (stage.deferral and stage.deferral.holds(parameter)):
            self.complete(stage, parameter)

    def complete(self, stage: Stage, parameter: Tensor | None) -> None:
        """Note that the stage has finished this parameter's gradient, and start the buckets that are ready."""
        if self._stage_of.get(id(parameter)) is stage:
            self._complete.add(id(parameter))
        for bucket in self._buckets[len(self._under_way) :]:
            if not self._complete.issuperset(map(id, reversed(bucket))):
                break
            self._under_way.append(_Bucket(bucket, self._collective))

    def finish(self, loss: float) -> float:
        """Give the parameters their summed gradients, and return the sum of the replicas' losses."""
        buckets = self._under_way + [_Bucket(rest, self._collective) for rest in self._buckets[len(self._under_way) :]]
        self._ending, self._complete, self._under_way = None, set(), []
        parameters = [part for bucket in buckets for part in bucket.parameters]
        had = [had for bucket in buckets for had in bucket.had_gradient]
        tally = torch.tensor([loss, *had, *(part.grad is not None for part in parameters)], dtype=torch.float64)
        self._wait(self._collective.start_sum(tally))
        loss, *counts = tally.tolist()
        late = [part for part, count in zip(parameters, counts[len(parameters) :], strict=True) if count]
        stragglers = [_Bucket([part], self._collective) for part in late]
        # A parameter that no replica used keeps no gradient, and so the optimizer passes it over.
        used = {id(part) for part, count in zip(parameters, counts, strict=False) if count}.union(map(id, late))
        for bucket in buckets + stragglers:
            self._wait(bucket.wait)
            for part, total in zip(bucket.parameters, bucket.gradients, strict=True):
                if id(part) in used:
                    part.grad = total if part.grad is None else part.grad.add_(total)
        return loss

    def _wait(self, wait: Callable[[], None]) -> None:
        self._exchange.wait(wait, REDUCE, self._collective.neighbour)


class _Bucket:
    def __init__(self, parameters: list[nn.Parameter], collective: Collective) -> None:
        self.parameters = parameters
        self.had_gradient = [part.grad is not None for part in parameters]
        sizes = [part.numel() for part in parameters]
        flat = parameters[0].detach().new_empty(sum(sizes))
        self.gradients = [piece.view(part.shape) for piece, part in zip(flat.split(sizes), parameters, strict=True)]
        for part, piece in zip(parameters, self.gradients, strict=True):
            if part.grad is None:
                piece.zero_()
            else:
                piece.copy_(part.grad.detach().to_dense())
            part.grad = None
        self.wait = collective.start_sum(flat)
