"""A schedule is a list of actions for each worker.

With 3 stages and 4 micro-batches (F forward, B backward):

    gpipe  stage 0  F0 F1 F2 F3 .  .  .  .  B0 B1 B2 B3      1f1b  F0 F1 F2 .  .  B0 F3 B1 .  B2 .  B3
           stage 1  .  F0 F1 F2 F3 .  .  B0 B1 B2 B3               .  F0 F1 .  B0 F2 B1 F3 B2 .  B3
           stage 2  .  .  F0 F1 F2 F3 B0 B1 B2 B3                  .  .  F0 B0 F1 B1 F2 B2 F3 B3
"""

import functools
from collections import deque
from typing import NamedTuple

FORWARD, BACKWARD = "forward", "backward"
_DURATION = {FORWARD: 1, BACKWARD: 2}


class Action(NamedTuple):
    kind: str
    stage: int
    microbatch: int


@functools.lru_cache(maxsize=64)
def schedule(
    kind: str, workers: tuple[int, ...], microbatches: int, in_flight: int | None = None
) -> tuple[tuple[Action, ...], ...]:
    """Each worker's actions in one step. `workers` holds each stage's worker; kind "forward" has no backward pass."""
    orders = [
        _stage_order(stage, microbatches, _lead(kind, stage, workers, microbatches, in_flight), kind != FORWARD)
        for stage in range(len(workers))
    ]
    return _merge(orders, workers)


def _lead(kind: str, stage: int, workers: tuple[int, ...], microbatches: int, in_flight: int | None) -> int:
    """How many forward passes a stage runs before its first backward pass."""
    if kind != "1f1b":
        return microbatches
    if len(set(workers[stage:])) == 1:
        return 1  # nothing to wait for
    remaining = len(workers) - stage
    if in_flight is None:
        return remaining
    return in_flight if in_flight > len(workers) else min(remaining, in_flight)


def _stage_order(stage: int, microbatches: int, lead: int, backward: bool) -> deque[Action]:
    order: deque[Action] = deque()
    for tick in range(microbatches + min(lead, microbatches)):
        if backward and tick >= min(lead, microbatches):
            order.append(Action(BACKWARD, stage, tick - min(lead, microbatches)))
        if tick < microbatches:
            order.append(Action(FORWARD, stage, tick))
    return order


def _merge(orders: list[deque[Action]], workers: tuple[int, ...]) -> tuple[tuple[Action, ...], ...]:
    """Plays the step through, so that the order in which a worker serves its stages cannot deadlock."""
    actions: list[list[Action]] = [[] for _ in range(max(workers) + 1)]
    free_at = [0] * len(actions)
    done_at: dict[Action | None, int] = {None: 0}
    while any(orders):
        start, _, action = min(
            (max(free_at[workers[order[0].stage]], done_at[needed]), -order[0].stage, order[0])
            for order in orders
            if order and (needed := waits_for(order[0], len(workers))) in done_at
        )
        worker = workers[action.stage]
        actions[worker].append(orders[action.stage].popleft())
        free_at[worker] = done_at[action] = start + _DURATION[action.kind]
    return tuple(map(tuple, actions))


def waits_for(action: Action, stages: int) -> Action | None:
    if action.kind == FORWARD:
        return action._replace(stage=action.stage - 1) if action.stage else None
    return action._replace(stage=action.stage + 1) if action.stage < stages - 1 else action._replace(kind=FORWARD)
