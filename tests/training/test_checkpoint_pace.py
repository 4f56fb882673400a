"""How often checkpoints come by default."""

import pytest

from stagewise.training.checkpoint.pace import CheckpointPace


@pytest.mark.parametrize(("saving", "callbacks", "pause"), [(0.01, 0, 5), (1, 0, 50), (1, 2, 150), (60, 0, 600)])
def test_the_pause_follows_the_cost(saving, callbacks, pause):
    pace = CheckpointPace(0, 0)
    pace.began(100)
    assert not pace.is_due(1e9)
    pace.completed(100 + saving, callbacks)
    due = 100 + saving + callbacks + pause
    assert (pace.is_due(due - 0.1), pace.is_due(due + 0.1)) == (False, True)


def test_a_large_model_is_not_saved_early_just_to_time_it():
    assert CheckpointPace(0, 10**6).is_due(5)
    assert not CheckpointPace(0, 10**10).is_due(599)
