"""What the host pool makes of the messages and troubles of its hosts."""

import threading

import pytest

import stagewise
from stagewise import StagewiseError
from stagewise.cluster.hosts import HostLost, HostPool, Interrupted
from stagewise.config.spec import make_spec
from stagewise.errors import Fault
from stagewise.messages import protocol, wire
from stagewise.messages.events import Events, LinkFellSilent, LinkReturned

from support.runs import wait_until
from support.scripted_host import ScriptedHost

LONG = 60


@pytest.fixture
def heard():
    return []


@pytest.fixture
def pool(heard):
    spec = make_spec(stagewise.compose(["topology=torchrun", "partition.stages=3"]))
    pool = HostPool(spec, Events(heard.append))
    yield pool
    pool.dismiss("completed", None)


def test_it_knows_who_is_missing_and_who_shares_a_machine(pool):
    ScriptedHost(pool, (0,), "n1")
    assert (pool.missing(), pool.name(0), pool.name(1)) == ([1, 2], "worker 0 on n1", "worker 1")
    ScriptedHost(pool, (2,), "n1")
    ScriptedHost(pool, (1,), "n2")
    assert (pool.missing(), pool.neighbours(2), pool.neighbours(1)) == ([], [0, 2], [1])


def test_a_signal_ends_the_wait_for_slow_work(pool, heard):
    assert pool.wait_for(lambda: 7, "Counting") == 7
    pool.signal("SIGINT")
    with pytest.raises(Interrupted):
        pool.wait_for((never := threading.Event()).wait, "Reading")
    never.set()
    assert heard[-1] == protocol.Phase("Reading")


def test_answers_wait_for_their_turn_and_reports_become_events(pool, heard):
    host = ScriptedHost(pool, (1, 2), "n2")
    host.say(protocol.Ready({}, rank=2), protocol.Note("hello", rank=2), protocol.Listening(7))
    assert pool.collect(protocol.Listening, [1], LONG) == {1: protocol.Listening(7)}
    assert heard == [protocol.Note("hello", rank=2)]
    assert list(pool.collect(protocol.Ready, [1, 2], 0)) == [2]


@pytest.mark.parametrize(
    ("message", "kind", "words"),
    [
        (protocol.Exited("was killed", rank=1), Fault, "worker 1 on n2 was killed."),
        (protocol.Failure("it broke", rank=1), StagewiseError, "worker 1 on n2: it broke"),
        (protocol.Failure("no route", is_fault=True), Fault, "no route"),
        (protocol.Failure("no lib.", not_importable=True), StagewiseError, "no lib. Copy it."),
        (protocol.LinkBroke(0, "errno 104", rank=1), Fault, "lost its link to worker 0: the connection broke"),
        (protocol.Note("mine", rank=0), StagewiseError, "n2 spoke for worker 0"),
        (protocol.Spawn(1), StagewiseError, "'spawn' message, which has no place here"),
        (protocol.LookUp("key"), StagewiseError, "'look_up' message, which has no place here"),
    ],
)
def test_only_what_a_restart_may_cure_is_a_fault(pool, message, kind, words):
    ScriptedHost(pool, (1,), "n2", import_advice=" Copy it.").say(message)
    with pytest.raises(StagewiseError, match=words) as caught:
        pool.pause(LONG)
    assert caught.type is kind


def test_a_malformed_message_is_an_error_at_both_ends(pool):
    host = ScriptedHost(pool, (1,), "n2")
    host.channel.send(wire.pack(protocol.Listening("seven")))
    with pytest.raises(StagewiseError, match=r"worker 1 on n2 cannot be understood.*port=seven") as caught:
        pool.pause(LONG)
    assert caught.type is StagewiseError
    assert "port=seven" in wait_until(lambda: host.orders)[0].text


def test_a_death_is_reported_rather_than_the_link_that_it_broke(pool):
    ScriptedHost(pool, (1, 2), "n2").say(protocol.LinkBroke(2, "reset", rank=1), protocol.Exited("crashed", rank=2))
    with pytest.raises(Fault, match="worker 2 on n2 crashed"):
        pool.pause(LONG)


def test_a_host_whose_connection_closes_leaves_the_pool(pool):
    ScriptedHost(pool, (1, 2), "n2").channel.close()
    with pytest.raises(HostLost, match="worker 1 on n2 was lost") as caught:
        pool.pause(LONG)
    assert not caught.value.may_return and pool.missing() == [0, 1, 2]


def test_a_silent_link_between_workers_is_told_once_although_both_ends_report_it(pool, heard):
    one, other = ScriptedHost(pool, (0,), "n1"), ScriptedHost(pool, (1, 2), "n2")
    for is_over, seconds in ((False, 7.0), (True, 20.0)):
        one.say(protocol.LinkSilent(1, seconds, is_over, rank=0), protocol.Ready({}))
        other.say(protocol.LinkSilent(0, seconds, is_over, rank=1), protocol.Ready({}))
        pool.collect(protocol.Ready, [0, 1], LONG)
    assert heard == [
        protocol.Note("The link between n1 and n2 has been silent for 7 s. The run waits."),
        LinkFellSilent("between n1 and n2", ["n1", "n2"]),
        protocol.Note("The link between n1 and n2 is back, after 20 s."),
        LinkReturned("between n1 and n2", 20.0),
    ]


def test_a_halt_forgets_the_old_workers_and_drops_a_deaf_host(pool):
    good, _ = ScriptedHost(pool, (0,), "n1"), ScriptedHost(pool, (1,), "n2", deaf=True)
    pool.spawn(0)
    pool.spawn(0)
    good.say(protocol.Ready({}), protocol.Exited("was killed"))
    pool.halt(2)
    assert pool.missing() == [1, 2] and pool.collect(protocol.Ready, [0], 0) == {}
    pool.spawn(0)
    wait_until(lambda: len(good.orders) == 3)
    assert good.orders == [protocol.Spawn(0), protocol.Halt(1), protocol.Spawn(0)]


def test_a_signal_before_the_first_step_stops_at_once(pool):
    pool.signal("SIGTERM")
    with pytest.raises(Interrupted):
        pool.pump(0)


def test_later_signals_let_the_step_finish_until_the_second_ctrl_c(pool):
    host = ScriptedHost(pool, (0,), "n1")
    pool.stop_gracefully_from_now()
    for name in ("SIGUSR1", "SIGTERM", "SIGINT"):
        pool.signal(name)
        pool.pump(0)
    host.say(protocol.Signal("SIGINT"), protocol.Ready({}))  # the same Ctrl-C, as a worker got it
    pool.collect(protocol.Ready, [0], LONG)
    assert (pool.stop_signal, wait_until(lambda: host.orders)) == ("SIGUSR1", [protocol.Stop(0)])
    pool.signal("SIGINT")
    with pytest.raises(Interrupted):
        pool.pump(0)
