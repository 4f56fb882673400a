"""A worker gives up the threads that wait for a core, and takes them back later."""

import pytest
import torch

from stagewise.devices import threads


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_threads_follow_the_wait_for_cores(four_threads, monkeypatch):
    waits = iter([0.0, 0.1, 0.55, 0.55, 0.55])
    monkeypatch.setattr(threads, "_seconds_waited", lambda: next(waits))
    monkeypatch.setattr(threads, "_RETRY_SECONDS", float("inf"))
    governor, counts = threads.ThreadGovernor(), []
    for _ in range(4):
        governor.adapt(1.0)
        counts.append(torch.get_num_threads())
    assert counts == [4, 4, 3, 3]
    monkeypatch.setattr(threads, "_RETRY_SECONDS", 0.0)
    governor.adapt(1.0)
    assert torch.get_num_threads() == 4
