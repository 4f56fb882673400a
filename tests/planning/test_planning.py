import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagewise.planning.partition import balance, connect, cut
from stagewise.planning.plan import Edge, Layer
from stagewise.planning.schedule import BACKWARD, FORWARD, WEIGHTS, Pass, schedule
from stagewise.planning.simulation import Deadlock, LinkSpeed, Times, Traffic, simulate


@st.composite
def placements(draw, most=6):
    workers = [0]
    for _ in range(draw(st.integers(0, most - 1))):
        workers.append(draw(st.integers(0, max(workers) + 1)))
    return tuple(workers)


@given(placements(4), st.lists(st.integers(0, 50), min_size=4, max_size=9))
def test_balance_is_as_good_as_trying_every_cut(workers, costs):
    def busiest(cuts):
        bounds = itertools.pairwise([0, *cuts, len(costs)])
        return max(sum(costs[a:b]) * Counter(workers)[worker] for worker, (a, b) in zip(workers, bounds, strict=True))

    cuts = balance(costs, workers)
    every = list(itertools.combinations(range(1, len(costs)), len(workers) - 1))
    assert tuple(cuts) in every
    assert busiest(cuts) == min(map(busiest, every))


def test_a_skip_goes_straight_to_the_next_stage_that_reads_it():
    reads = {"a": ["input"], "b": ["a"], "c": ["b"], "d": ["c", "a", "input"]}
    layers = [Layer(name, tuple(inputs), (name,)) for name, inputs in reads.items()]
    assert connect(layers, cut(layers, [1, 2, 3], [0, 1, 2, 3])) == (
        Edge(0, 1, ("a",)),
        Edge(0, 3, ("input",)),
        Edge(1, 2, ("b",)),
        Edge(1, 3, ("a",)),
        Edge(2, 3, ("c",)),
    )


def play(actions, stages):
    """Runs each worker until it would block. Returns what was done, in order."""
    queues, done = [list(own) for own in actions], []
    while ready := [own for own in queues if own and set(needs(own[0], stages)) <= set(done)]:
        done += [own.pop(0) for own in ready]
    return done


def needs(action, stages):
    kind, stage, microbatch = action
    if kind == FORWARD:
        return [Pass(FORWARD, earlier, microbatch) for earlier in range(stage)]
    return [Pass(FORWARD, stage, microbatch), *(Pass(BACKWARD, s, microbatch) for s in range(stage + 1, stages))]


@given(
    st.sampled_from(["zero_bubble", "1f1b", "gpipe", "interleaved"]),
    placements(),
    st.integers(1, 9),
    st.none() | st.integers(1, 10),
)
def test_schedules_do_everything_once_without_deadlock(kind, workers, microbatches, in_flight):
    actions = schedule(kind, workers, microbatches, in_flight)
    everything = itertools.product((FORWARD, BACKWARD), range(len(workers)), range(microbatches))
    assert sorted(each for each in play(actions, len(workers)) if each.kind != WEIGHTS) == sorted(everything)
    for stage, worker in enumerate(workers):
        last = [action for action in actions[worker] if action.stage == stage][-1]
        assert last == (WEIGHTS if kind == "zero_bubble" else BACKWARD, stage, microbatches - 1)
    assert forecast(actions, workers).step_seconds >= 3 * microbatches * max(Counter(workers).values())
    assert all(workers[action.stage] == worker for worker, own in enumerate(actions) for action in own)


@given(st.integers(1, 6), st.integers(1, 12))
def test_1f1b_fills_the_pipeline_and_holds_no_more(stages, microbatches):
    for stage, own in enumerate(schedule("1f1b", tuple(range(stages)), microbatches)):
        held = itertools.accumulate(1 if action.kind == FORWARD else -1 for action in own)
        assert max(held) == min(stages - stage, microbatches)


def forecast(actions, workers, **more):
    chain = [Traffic(stage, stage + 1, 100, 100) for stage in range(len(workers) - 1)]
    return simulate(actions, workers, [Times(1, 1, 1)] * len(workers), chain, **more)


@given(st.sampled_from(["1f1b", "gpipe"]), st.integers(1, 6), st.integers(1, 12))
def test_the_simulator_gives_the_textbook_bubble(kind, stages, microbatches):
    workers = tuple(range(stages))
    played = forecast(schedule(kind, workers, microbatches), workers)
    assert played.step_seconds == 3 * (microbatches + stages - 1)
    assert played.idle_share == pytest.approx((stages - 1) / (microbatches + stages - 1))


@given(st.integers(2, 8), st.integers(1, 70))
def test_zero_bubble_is_never_slower_than_1f1b_however_many_microbatches(stages, microbatches):
    workers = tuple(range(stages))
    ours, plain = (forecast(schedule(kind, workers, microbatches), workers) for kind in ("zero_bubble", "1f1b"))
    assert ours.step_seconds <= plain.step_seconds


def test_better_schedules_idle_less_and_a_slow_link_is_the_limit():
    assert forecast(schedule("zero_bubble", (0, 1), 8), (0, 1)).idle_share == 0
    plain, dealt = (forecast(schedule("1f1b", own, 8), own) for own in ((0, 1, 2, 3), (0, 1, 2, 3) * 2))
    assert dealt.idle_share < plain.idle_share
    assert forecast(schedule("zero_bubble", (0, 1, 2, 3), 8), (0, 1, 2, 3)).idle_share < 0.6 * plain.idle_share
    assert forecast(schedule("zero_bubble", (0, 1), 8, 8), (0, 1), link=lambda *_: LinkSpeed(0, 10)).step_seconds > 80


@given(st.integers(1, 4), st.integers(7, 16), st.sampled_from([0, 1, 3]))
def test_a_u_pays_a_slow_link_once_a_step_and_not_once_a_microbatch(others, microbatches, latency):
    workers = (0, *range(1, others + 1), 0)
    times = [Times(0.1, 0.1), *[Times(1, 1)] * others, Times(0.9, 0.9)]
    chain = [Traffic(stage, stage + 1, 1, 1) for stage in range(others + 1)]
    passes = schedule("zero_bubble", workers, microbatches, microbatches)
    played = simulate(passes, workers, times, chain, lambda *_: LinkSpeed(latency))
    assert played.step_seconds <= 2 * (microbatches + others) + 2 * (others + 1) * latency + 1e-6


def test_the_simulator_finds_a_deadlock():
    first, second = schedule("gpipe", (0, 1), 2)
    with pytest.raises(Deadlock):
        forecast(((first[0], first[2], first[1], first[3]), second), (0, 1))


def test_a_large_last_layer_leaves_no_stage_idle():
    """distilgpt2: embeddings, six blocks, a norm, and an output layer of five blocks' cost."""
    assert balance([0.1, *[7] * 6, 0.1, 38], range(4)) == [3, 5, 8]
