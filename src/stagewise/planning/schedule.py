"""A schedule is a list of passes for each worker.

With 3 stages and 4 micro-batches (F forward, B backward, W the weight gradients that were put off):

    gpipe        0  F0 F1 F2 F3 .  .  .  .  B0 B1 B2 B3      1f1b  F0 F1 F2 .  .  B0 F3 B1 .  B2 .  B3
                 1  .  F0 F1 F2 F3 .  .  B0 B1 B2 B3               .  F0 F1 .  B0 F2 B1 F3 B2 .  B3
                 2  .  .  F0 F1 F2 F3 B0 B1 B2 B3                  .  .  F0 B0 F1 B1 F2 B2 F3 B3

zero_bubble is 1f1b with short backward passes, which compute only the gradients that the stage before waits for. In a
long step, all stages catch up on their weight gradients at the same intervals. Of the last few micro-batches, a stage
does some early and the rest at the end, while the stages after it have work in hand.

Later micro-batches may read what the first few computed. Those are then held: every stage runs that many further ahead,
and their backward passes come last. Backward and weights passes are numbered in the order in which they run.
"""

import functools
import heapq
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHTS = "forward", "backward", "weights"
# What else a worker spends a step on:
UPDATE, DATA, WAIT, REDUCE = "update", "data", "wait", "reduce"
ZERO_BUBBLE = "zero_bubble"
_MERGED = 8  # micro-batches whose weight gradients are computed together


class Pass(NamedTuple):
    """One entry of a schedule: a forward, backward or weights pass of one stage on one micro-batch."""

    kind: str
    stage: int
    microbatch: int  # for WEIGHTS, the last of those whose weight gradients it computes


Schedule = tuple[tuple[Pass, ...], ...]


@functools.lru_cache(maxsize=64)
def schedule(
    kind: str, workers: tuple[int, ...], microbatches: int, in_flight: int | None = None, held: int = 0
) -> Schedule:
    """Return each worker's passes in one step. `workers` holds each stage's worker; kind "forward" has no backward."""
    stages = range(len(workers))
    leads = [min(microbatches, held + (_lead(kind, stage, workers, in_flight) or microbatches)) for stage in stages]
    orders = [_stage_order(kind, stage, microbatches, leads[stage]) for stage in stages]
    passes = _merge(orders, workers, backward_time=1 if kind == ZERO_BUBBLE else 2)
    if is_ushape(workers) and leads[0] == microbatches:
        # However slow the links are, worker 0 then never waits for a micro-batch while it could send another.
        passes[0].sort(key=lambda entry: 1 if entry.stage else 0 if entry.kind == FORWARD else 2)
    if kind == ZERO_BUBBLE:
        passes = [_with_weights(worker_passes, microbatches, len(workers)) for worker_passes in passes]
    return tuple(map(tuple, passes))


@functools.lru_cache(maxsize=64)
def in_groups(
    kind: str, workers: tuple[int, ...], microbatches: int, in_flight: int | None, held: int, group: int
) -> Schedule:
    """Return the schedule in which `group` micro-batches count as one, as do a worker's consecutive stages."""
    runs = [list(stages) for _, stages in itertools.groupby(range(len(workers)), workers.__getitem__)]
    of_runs = tuple(workers[run[0]] for run in runs)
    coarse = schedule(kind, of_runs, -(-microbatches // group), in_flight, -(-held // group))
    return tuple(
        tuple(
            Pass(entry.kind, stage, microbatch)
            for entry in passes
            for stage in runs[entry.stage][:: 1 if entry.kind == FORWARD else -1]
            for microbatch in range(microbatches)[entry.microbatch * group :][:group]
        )
        for passes in coarse
    )


def backward_order(microbatches: range, held: int) -> list[int]:
    """Return the micro-batch of each backward pass. A held one follows all that have read it."""
    return [*microbatches[held:], *reversed(microbatches[:held])]


def is_ushape(workers: Sequence[int]) -> bool:
    """Return whether worker 0 holds the first stage and the last, and other workers all those in between."""
    return len(workers) > 2 and workers[0] == workers[-1] == 0 and all(workers[1:-1])


def _lead(kind: str, stage: int, workers: tuple[int, ...], in_flight: int | None) -> int | None:
    """Return how many forward passes a stage runs before its first backward pass, or None for all of them."""
    if kind in ("gpipe", FORWARD):
        return None
    if len(set(workers[stage:])) == 1:
        return 1  # nothing to wait for
    remaining = len(workers) - stage
    # With short backward passes, a micro-batch's round trip lasts two forward passes for each later stage.
    usual = 2 * remaining if kind == ZERO_BUBBLE else remaining
    if in_flight is None:
        return usual
    return in_flight if in_flight > len(workers) else min(usual, in_flight)


def _stage_order(kind: str, stage: int, microbatches: int, lead: int) -> deque[Pass]:
    order: deque[Pass] = deque()
    for tick in range(microbatches + lead):
        if kind != FORWARD and tick >= lead:
            order.append(Pass(BACKWARD, stage, tick - lead))
        if tick < microbatches:
            order.append(Pass(FORWARD, stage, tick))
    return order


def _merge(orders: list[deque[Pass]], workers: tuple[int, ...], backward_time: int) -> list[list[Pass]]:
    """Merge the stages' orders into the workers' by simulating the step, so that they cannot deadlock."""
    passes: list[list[Pass]] = [[] for _ in range(max(workers) + 1)]
    free_at = [0] * len(passes)
    done_at: dict[Pass | None, int] = {None: 0}
    ready = [(0, 0)]  # the earliest start of a stage's next pass, and the stage negated: later stages go first
    while ready:
        start, stage = (abs(part) for part in heapq.heappop(ready))
        worker = workers[stage]
        if start < free_at[worker]:
            heapq.heappush(ready, (free_at[worker], -stage))
            continue
        entry = orders[stage].popleft()
        passes[worker].append(entry)
        free_at[worker] = done_at[entry] = start + (1 if entry.kind == FORWARD else backward_time)
        for near in range(max(stage - 1, 0), min(stage + 2, len(workers))):
            needed = waits_for(orders[near][0], len(workers)) if orders[near] else Pass("", 0, 0)
            if needed == entry or (near == stage and needed in done_at):
                heapq.heappush(ready, (done_at[needed], -near))
    assert not any(orders), "the schedule deadlocks"
    return passes


def _with_weights(passes: Sequence[Pass], microbatches: int, stages: int) -> list[Pass]:
    """Insert the weight-gradient passes. Few large ones are faster, but one that is too large starves other stages."""
    ending = min(microbatches, max(_MERGED, 2 * stages))
    steady = microbatches - ending
    # Of two stages, the first can wait until it has no forward pass left, and so starts the next step sooner.
    early = steady + (ending * 5 // 8 if stages == 2 else ending // 2)
    filled: list[Pass] = []
    held = sorted({entry.stage for entry in passes})
    # A worker that holds both ends has a wait after the last stage's last pass, which that stage's weights can fill.
    turn = Pass(BACKWARD, stages - 1, microbatches - 1) if stages > 2 and held == [0, stages - 1] else None
    for entry in passes:
        filled.append(entry)
        done = entry.microbatch + 1
        is_due = (done <= steady and (steady - done) % _MERGED == 0) or (done == early and entry.stage < stages - 1)
        if (entry.kind == BACKWARD and is_due) or entry == turn:
            filled.append(entry._replace(kind=WEIGHTS))
    return filled + [Pass(WEIGHTS, stage, microbatches - 1) for stage in (held[:1] if turn else held)]


def waits_for(entry: Pass, stages: int) -> Pass | None:
    if entry.kind == FORWARD:
        return entry._replace(stage=entry.stage - 1) if entry.stage else None
    return entry._replace(stage=entry.stage + 1) if entry.stage < stages - 1 else entry._replace(kind=FORWARD)


def most_held(passes: Sequence[Pass], stage: int, until: str = BACKWARD) -> int:
    """Return the most micro-batches for which a stage at once keeps what it needs for passes of the kind `until`."""
    most = freed = 0
    for kind, pass_stage, microbatch in passes:
        if pass_stage == stage and kind == until:
            freed = microbatch + 1
        elif pass_stage == stage and kind == FORWARD:
            most = max(most, microbatch + 1 - freed)
    return most
