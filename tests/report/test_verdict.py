"""The verdict says only what made-up timings support."""

import pytest

from stagewise.config.spec import make_spec
from stagewise.inspection.job import inspect_job
from stagewise.messages import protocol
from stagewise.planning.planner import Planner
from stagewise.report.layout import Layout
from stagewise.report.steps import Span, TracedStep, WorkerStep
from stagewise.report.usage import Usage
from stagewise.report.verdict import Outage, judge
from stagewise.training.datasets import Datasets

from support.runs import compose


@pytest.fixture
def verdict(tmp_path):
    def verdict(shares, *overrides, seconds=0.1, hosts="aa", outages=(), total=0.0):
        """`shares` has, for each step, how much of it each worker computes."""
        spec = make_spec(compose(tmp_path, f"partition.stages={len(shares[0])}", *overrides))
        planner = Planner(spec, inspect_job(protocol.Inspect(0, spec, {}, None), Datasets(spec, None), print).profile)
        plan = planner.plan([4] * (len(shares[0]) - 1))
        workers = [{"host": host, "host_cores": 8, "threads": 1, "devices": ["cpu"]} for host in hosts[: plan.workers]]

        def worker(rank, share):
            spans = [Span("forward", 0, share * seconds, [rank, 0]), Span("wait", share * seconds, seconds, [0, ""])]
            return WorkerStep(spans, {}, [], [])

        steps = [TracedStep(n, [worker(*each) for each in enumerate(own)]) for n, own in enumerate(shares)]
        return judge(Layout(planner, plan, workers), Usage(steps), outages, total)[0]

    return verdict


def test_a_few_short_steps_are_no_evidence(verdict):
    assert verdict([(0.1, 0.9)] * 2, seconds=10) is None
    assert verdict([(0.1, 0.9)] * 7) is None
    assert verdict([(0.1, 0.9)] * 8).startswith("Stage 1")
    assert verdict([(0.1, 0.9)] * 3, seconds=1).startswith("Stage 1")


def test_a_cause_that_comes_and_goes_is_not_named(verdict):
    assert verdict([(0.1, 0.9)] * 5 + [(0.9, 0.1)] * 3) is None


def test_an_outage_is_named_and_its_steps_are_not_held_against_the_pipeline(verdict):
    stalled, outages = [(0.9, 0.9)] * 4 + [(0.01, 0.01)] * 3, [Outage("between a and b", 20.2, 4)]
    short, long = (verdict(stalled, seconds=1, outages=outages, total=total) for total in (25, 1000))
    assert short == "The link between a and b was silent for 20 s of the 25 s of training. That held the run back."
    assert long.startswith("No stage or link holds") and "a and b was silent for 20 s, which is not counted" in long


def test_one_worker_is_no_pipeline(verdict):
    assert verdict([(0.5,)] * 8).startswith("No stage or link holds")


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_only_two_machines_can_differ(verdict, hosts):
    text = verdict(
        [(0.1, 0.9)] * 8, "topology=cloud", "topology.hosts=[vm]", "topology.allow_raw_input=true", hosts=hosts
    )
    assert ("machines differ" in text) == (hosts == "ab")
