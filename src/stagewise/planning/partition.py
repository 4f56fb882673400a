"""Chooses cuts, and works out what crosses them."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence

from stagewise.config.layers import INPUT
from stagewise.planning.plan import Edge, Layer, StagePlan


def balance(costs: Sequence[float], workers: Sequence[int], slowness: Sequence[float] = ()) -> list[int]:
    """Return the index of each later stage's first layer, such that the busiest stage has least to do.

    `workers` holds each stage's worker; a stage that shares its worker with n others counts n + 1 times.
    `slowness` weighs the stages further.
    Among equally good cuts, each stage takes the one nearest to its fair share.
    """
    held = Counter(workers)
    weights = [held[worker] * (slowness[stage] if slowness else 1.0) for stage, worker in enumerate(workers)]
    totals = [0.0, *itertools.accumulate(costs)]
    low, high = 0.0, totals[-1] * max(weights) + 1
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if 0 in _starts(totals, weights, middle)[0] else (middle, high)
    starts = _starts(totals, weights, high)
    # A layer that outweighs a whole stage must not raise the others' share, which would leave the last of them nothing.
    capped = [0.0, *itertools.accumulate(_capped(costs, len(workers)))]
    cuts = [0]
    for stage in range(1, len(workers)):
        done, weight = totals[cuts[-1]], weights[stage - 1]
        fair = capped[cuts[-1]] + (capped[-1] - capped[cuts[-1]]) / weight / sum(
            1 / later for later in weights[stage - 1 :]
        )
        fitting = [start for start in starts[stage] if start > cuts[-1] and (totals[start] - done) * weight <= high]
        cuts.append(min((abs(capped[start] - fair), start) for start in fitting)[1])
    return cuts[1:]


def _capped(costs: Sequence[float], stages: int) -> list[float]:
    """Cap the costs at what each remaining stage has to do, once the largest layers have a stage each."""
    left = sum(costs)
    for cost in sorted(costs, reverse=True):
        if stages == 1 or cost <= left / stages:
            break
        left, stages = left - cost, stages - 1
    return [min(cost, left / stages) for cost in costs]


def _starts(totals: Sequence[float], weights: Sequence[float], limit: float) -> list[list[int]]:
    """Return, for each stage, the layers at which it may start so that it and all later ones stay within `limit`."""
    starts = [[len(totals) - 1]]
    for weight in reversed(weights):
        ends = starts[0]
        possible = range(ends[-1]) if ends else ()
        nearest = ((start, ends[bisect.bisect_right(ends, start)]) for start in possible)
        starts.insert(0, [start for start, end in nearest if (totals[end] - totals[start]) * weight <= limit])
    return starts


def cut(layers: Sequence[Layer], cuts: Sequence[int], workers: Sequence[int]) -> tuple[StagePlan, ...]:
    bounds = itertools.pairwise([0, *cuts, len(layers)])
    return tuple(
        StagePlan(index, worker, tuple(layer.name for layer in layers[start:end]))
        for index, (worker, (start, end)) in enumerate(zip(workers, bounds, strict=True))
    )


def connect(
    layers: Sequence[Layer], stages: Sequence[StagePlan], aliases: Sequence[Sequence[str]] = ()
) -> tuple[Edge, ...]:
    """Return the edges between stages. A value goes from the last stage that used it straight to the next that does.

    Sending it from where it was made would hide an in-place change by a stage between. For the same reason, values that
    share memory which a layer changes travel together.
    """
    stage_of = {name: stage.index for stage in stages for name in stage.layers}
    last_read = {value: number for number, layer in enumerate(layers) for value in layer.inputs}
    companions = {value: group for group in aliases for value in group}
    held_by = {INPUT: 0}
    crossing: dict[tuple[int, int], list[str]] = {}
    for number, layer in enumerate(layers):
        here = stage_of[layer.name]
        for value in [alias for wanted in layer.inputs for alias in companions.get(wanted, [wanted])]:
            if held_by.get(value, here) != here and last_read.get(value, -1) >= number:
                crossing.setdefault((held_by[value], here), []).append(value)
                held_by[value] = here
        held_by.update(dict.fromkeys(layer.outputs, here))
    return tuple(
        Edge(source, target, tuple(values), keeps_views=any(value in companions for value in values))
        for (source, target), values in sorted(crossing.items())
    )
