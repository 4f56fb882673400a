"""A host that is waiting for rank 0's answer."""

import os
import signal
import socket
import threading

from stagewise.cluster.job import Job
from stagewise.cluster.rendezvous.base import Rendezvous
from stagewise.cluster.rendezvous.keys import KeyFile
from stagewise.cluster.rendezvous.member import meet
from stagewise.config.spec import make_spec
from stagewise.messages.events import Events
from stagewise.net.channel import SocketChannel

from support.runs import compose


def test_a_signal_ends_the_wait_for_a_master_that_does_not_answer(tmp_path, monkeypatch):
    monkeypatch.setattr("stagewise.cluster.rendezvous.member.ZYGOTE.warm_up", lambda: None)
    spec = make_spec(compose(tmp_path, "backend=gloo", "timeouts.join=100000", "timeouts.heartbeat=100000"))
    is_over, was_let_go = threading.Event(), threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def be_silent():
            with listener.accept()[0] as connected:
                SocketChannel(connected).receive()
                os.kill(os.getpid(), signal.SIGTERM)
                if not is_over.wait(120):
                    was_let_go.set()

        threading.Thread(target=be_silent, daemon=True).start()
        rendezvous = Rendezvous(1, ["127.0.0.1"], [listener.getsockname()[1]], "", KeyFile("key"))
        result = meet(Job(spec, tmp_path), Events(lambda _: None), rendezvous)
        is_over.set()
    assert result.status == "interrupted" and not was_let_go.is_set()
