"""NCCL's order of launches, in a model where each device runs one operation at a time and a transfer needs both."""

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from stagewise.planning.schedule import FORWARD, schedule
from stagewise.planning.transfers import with_transfers

from support.link_worker import SCHEDULES, crossing, with_skips


def finishes(programs, workers, edges):
    queues, made, moved = list(map(deque, programs)), set(), set()
    while any(queues):
        for queue in filter(None, queues):
            if not isinstance(head := queue[0], list):
                assert moved.issuperset(crossing(head, workers, edges, side=1))
                made.update(crossing(queue.popleft(), workers, edges, side=0))
                break
            ends = [queues[workers[stage]] for stage in head[0].stages]
            if all(end and end[0] == head for end in ends):
                assert made.issuperset(head)
                moved.update(*(end.popleft() for end in ends))
                break
        else:
            return False
    return made == moved


@given(
    st.sampled_from([*SCHEDULES, FORWARD]),
    st.lists(st.integers(0, 3), min_size=2, max_size=7),
    st.integers(1, 10),
    st.none() | st.integers(1, 12),
    st.integers(0, 4),
)
def test_no_schedule_deadlocks(kind, places, microbatches, in_flight, held):
    workers = tuple(map(list(dict.fromkeys(places)).index, places))
    passes, edges = schedule(kind, workers, microbatches, in_flight, held), with_skips(len(workers))
    programs = with_transfers(passes, workers, edges)
    assert [tuple(entry for entry in own if not isinstance(entry, list)) for own in programs] == list(passes)
    assert finishes(programs, workers, edges)


def test_opposite_transfers_are_paired_and_the_plain_order_would_deadlock():
    workers, edges = (0, 1), with_skips(2)
    passes = schedule("1f1b", workers, 4)
    launches = [entry for entry in with_transfers(passes, workers, edges)[0] if isinstance(entry, list)]
    assert {tuple(own.kind for own in launch) for launch in launches if len(launch) == 2} == {("forward", "backward")}

    def as_needed(entry):
        before, after = ([[own] for own in crossing(entry, workers, edges, side)] for side in (1, 0))
        return [*before, entry, *after]

    assert not finishes([[part for entry in own for part in as_needed(entry)] for own in passes], workers, edges)
