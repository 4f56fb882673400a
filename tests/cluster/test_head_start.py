"""The zygote starts before the config is known, and is kept only if that has changed nothing."""

import psutil
import pytest

from stagewise.cluster.agent.zygote import Zygote

from support.runs import wait_until


@pytest.fixture
def zygote(monkeypatch):
    monkeypatch.delenv("STAGEWISE_START", raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    yield (zygote := Zygote())
    zygote.stop()


def process_of(zygote):
    return psutil.Process(zygote._running[0].pid)


def started(zygote):
    zygote.start_ahead()
    return process_of(zygote)


def test_a_run_takes_it_over(zygote):
    early = started(zygote)
    zygote.warm_up()
    zygote.stop_if_unused()
    assert process_of(zygote) == early and early.is_running()


def test_variables_that_hydra_has_set_since_reach_torch(zygote, monkeypatch):
    early = started(zygote)
    monkeypatch.setenv("MKL_ENABLE_INSTRUCTIONS", "AVX2")
    zygote.warm_up()
    assert not early.is_running() and wait_until(process_of(zygote).environ)["MKL_ENABLE_INSTRUCTIONS"] == "AVX2"


def test_a_login_node_is_left_without_it(zygote):
    early = started(zygote)
    zygote.stop_if_unused()
    assert not early.is_running()
