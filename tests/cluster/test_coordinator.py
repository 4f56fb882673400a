"""When the coordinator restarts and when it gives up, with hosts that play their workers' parts."""

import pytest

from stagewise.cluster.coordinator import Coordinator
from stagewise.cluster.job import Job
from stagewise.cluster.topologies.base import Topology
from stagewise.config.spec import make_spec
from stagewise.inspection.job import inspect_job
from stagewise.messages import events, protocol
from stagewise.net.interfaces import InterfaceChoice
from stagewise.planning.device_assignment import DeviceInventory
from stagewise.training.datasets import Datasets

from support.runs import compose
from support.scripted_host import ScriptedHost

DEATH = [protocol.Exited("was killed", rank=1)]
READY = [protocol.Ready({}, rank=rank) for rank in (0, 1)]


def done(**outcome):
    return [*READY, *(protocol.Done({}, protocol.Outcome(**outcome), rank=rank) for rank in (0, 1))]


class Scripted(Topology):
    """Each time that the workers are told to work, the next of `attempts` is played. None loses the host."""

    def __init__(self, spec, attempts, replaces):
        self.inspections = 0
        self._inspection = inspect_job(protocol.Inspect(0, spec, {}, None), Datasets(spec, None), print)
        self._attempts, self._replaces = iter(attempts), replaces

    def open(self, pool):
        self._host = ScriptedHost(pool, (0, 1), "n1", self._answer)

    def gather(self, pool, is_restart):
        if pool.missing():
            self.open(pool)

    def can_replace(self, lost):
        return self._replaces

    def _answer(self, order):
        match order:
            case protocol.Inspect():
                self.inspections += 1
                return [self._inspection]
            case protocol.ChooseInterface():
                return [protocol.InterfaceChosen(InterfaceChoice("lo", ("127.0.0.1",), "127.0.0.1", ""), "auto", False)]
            case protocol.ListDevices(rank):
                return [protocol.DevicesListed(DeviceInventory(), protocol.Kernels(), rank=rank)]
            case protocol.Connect(rank):
                return [protocol.Connected(0, None, rank=rank)]
            case protocol.RunAction(1) | protocol.Diagnose(1):
                return next(self._attempts) or self._host.channel.close() or []
            case protocol.Exit(rank):
                return [protocol.Exited("exited", rank=rank)]
        return []


@pytest.fixture
def play(tmp_path):
    def play(*attempts, overrides=(), replaces=True):
        spec = make_spec(compose(tmp_path, "trainer.max_restarts=2", *overrides))
        topology, heard = Scripted(spec, attempts, replaces), []
        result = Coordinator(Job(spec, tmp_path), topology, events.Events(heard.append)).run()
        assert topology.inspections == 1 and isinstance(heard[-1], events.RunEnded)
        assert sum(isinstance(event, events.Restarting) for event in heard) == result.restarts
        return result

    return play


def test_faults_are_cured_by_restarts(play):
    result = play(DEATH, None, done(step=20, loss=0.5))
    assert (result.status, result.restarts, result.steps, result.final_loss) == ("completed", 2, 20, 0.5)


def test_restarts_are_limited(play):
    result = play(DEATH, DEATH, DEATH)
    assert (result.status, result.restarts) == ("failed", 2)
    assert result.error == "worker 1 was killed.\nThe run has used its trainer.max_restarts=2."


def test_an_error_is_not_tried_again(play):
    result = play([protocol.Failure("the layer failed", rank=1)])
    assert (result.status, result.restarts, result.error) == ("failed", 0, "worker 1: the layer failed")


def test_a_host_that_nobody_will_start_again_ends_the_run(play):
    result = play(None, replaces=False)
    assert (result.status, result.restarts, result.host_lost) == ("failed", 0, True)


def test_the_doctor_reports_a_fault(play):
    result = play(DEATH, overrides=["action=doctor"])
    assert (result.status, result.restarts) == ("failed", 0)


def test_a_run_that_is_stopping_does_not_restart(play):
    result = play([*READY, protocol.Signal("SIGTERM"), *DEATH])
    assert (result.status, result.signal, result.restarts) == ("interrupted", "SIGTERM", 0)


def test_an_action_may_end_in_an_error_with_its_workers_sound(play):
    result = play(done(stopped=True, error="the validation loss is nan", step=4))
    assert (result.status, result.steps, result.error) == ("failed", 4, "the validation loss is nan")


def test_a_host_that_is_lost_while_the_workers_are_halted_ends_the_run_too(play, monkeypatch):
    answer = Scripted._answer

    def dies_then_closes(self, order):
        if isinstance(order, protocol.RunAction) and order.rank == 1:
            self._host.say(*DEATH)
            return self._host.channel.close() or []
        return answer(self, order)

    monkeypatch.setattr(Scripted, "_answer", dies_then_closes)
    result = play(replaces=False)
    assert (result.status, result.host_lost) == ("failed", True)
