"""Schedules in which a group of micro-batches passes one stage before its worker begins the next."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from stagewise.planning.schedule import BACKWARD, FORWARD, Pass, backward_order, in_groups
from stagewise.planning.simulation import Times, Traffic, simulate


def played(passes, workers):
    traffic = [Traffic(stage, stage + 1, 0, 0) for stage in range(len(workers) - 1)]
    return simulate(passes, workers, [Times(1, 2)] * len(workers), traffic)


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=9),
    st.sampled_from(["1f1b", "gpipe"]),
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([None, 1]),
    st.integers(0, 3),
)
def test_each_pass_runs_once_in_an_order_that_can_finish(owners, kind, microbatches, group, in_flight, held):
    workers, held = tuple(list(dict.fromkeys(owners)).index(owner) for owner in owners), min(held, microbatches - 1)
    passes = in_groups(kind, workers, microbatches, in_flight, held, group)
    wanted = itertools.product((BACKWARD, FORWARD), range(len(workers)), range(microbatches))
    assert sorted(itertools.chain(*passes)) == list(wanted)
    played(passes, workers)
    turns = backward_order(range(microbatches), held)
    for order in passes:
        for place, (direction, stage, turn) in enumerate(order):
            assert direction == FORWARD or Pass(FORWARD, stage, turns[turn]) in order[:place]
        visits = [key for key, _ in itertools.groupby(order, lambda entry: entry[:2])]
        assert max(map(visits.count, visits)) <= -(-microbatches // group)


def test_layers_that_are_dealt_out_keep_the_workers_busy_in_one_group():
    dealt, consecutive = (0, 1) * 12, (0,) * 12 + (1,) * 12
    assert played(in_groups("1f1b", dealt, 8, 1, 0, 8), dealt).idle_share < 0.03
    assert played(in_groups("1f1b", consecutive, 8, None, 0, 8), consecutive).idle_share > 0.4
