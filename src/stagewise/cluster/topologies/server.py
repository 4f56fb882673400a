"""action=serve: a VM that takes one job at a time from whoever holds its key."""

import dataclasses
import getpass
import os
import queue
import shlex
import threading
from pathlib import Path

from stagewise.cluster.agent.agent import Agent
from stagewise.cluster.agent.zygote import ZYGOTE
from stagewise.cluster.code_keeping import keeping_code_of
from stagewise.cluster.connection import Abort, Closed, Connection, OwnSignal
from stagewise.cluster.job import Job
from stagewise.cluster.rendezvous import handshake
from stagewise.common.signals import on_stop_signal
from stagewise.common.threads import in_a_thread
from stagewise.config.schema import Spec
from stagewise.messages import protocol
from stagewise.messages.events import Events
from stagewise.net import secure
from stagewise.net.channel import Channel
from stagewise.net.interfaces import choose_interface
from stagewise.net.keys import create_key_file, read_key_file
from stagewise.net.tls import Credentials
from stagewise.storage import kept_code
from stagewise.storage.result import RunResult

_HANDOVER_SECONDS = 3.0  # for the previous job to clean up


def run(job: Job, events: Events) -> RunResult:
    _Server(job.spec, events).run()
    return RunResult(job.run_dir, "completed")


class _Server:
    def __init__(self, spec: Spec, events: Events) -> None:
        self._spec, self._events = spec, events
        self._kept_code = kept_code.folder()  # jobs are attended to in other threads
        self._made_key = create_key_file(spec.topology.key_file)
        self._key = read_key_file(spec.topology.key_file)
        self._listener = secure.SecureListener(
            Credentials(self._key), secure.CONTROL, self._accept, spec.timeouts.heartbeat
        )
        self._slot = threading.Lock()
        self._current: tuple[str, Connection] | None = None

    def run(self) -> None:
        interface, port = self._spec.interface, self._spec.topology.port
        restricted = interface.kind != "auto" or interface.name or interface.subnet
        address = choose_interface(interface, None, local_run=True).addresses[0] if restricted else "0.0.0.0"
        signals: queue.SimpleQueue[str] = queue.SimpleQueue()
        with on_stop_signal(signals.put):
            self._listener.open([address], [port])
            ZYGOTE.warm_up()
            self._events.note(self._instructions(port))
            name = signals.get()
            if self._current:
                self._events.note(f"{name}: asking the job to save and stop. Press Ctrl-C to stop at once.")
                self._tell_job(OwnSignal(name))
            while not self._slot.acquire(timeout=0.1):
                if not signals.empty() and signals.get() == "SIGINT":
                    self._tell_job(Abort())
            self._listener.close()

    def _instructions(self, port: int) -> str:
        key_file = Path(self._spec.topology.key_file).expanduser().absolute()
        source = shlex.quote(f"{getpass.getuser()}@ADDRESS:{key_file}")
        return (
            f"{'Made' if self._made_key else 'Using'} the key {key_file}. Whoever has it can run code here as you.\n"
            f"Serving on port {port}; allow it in the VM's firewall. Your modules are imported from {os.getcwd()}.\n"
            "On your own machine, with this VM's public address for ADDRESS:\n"
            f"  mkdir -p ~/.stagewise && scp {source} ~/.stagewise/key\n"
            f"  python train.py topology=cloud topology.hosts=[ADDRESS]{f' topology.port={port}' * (port != 50051)}"
        )

    def _tell_job(self, notice: OwnSignal | Abort) -> None:
        if current := self._current:
            current[1].inbox.put((None, notice))

    def _accept(self, channel: Channel) -> None:
        in_a_thread(self._attend, Connection(channel))

    def _attend(self, connection: Connection) -> None:
        try:
            hello = handshake.first_arrival(connection, self._spec.timeouts.heartbeat)
            if isinstance(hello, protocol.OtherVersion):
                handshake.refuse(connection, handshake.version_mismatch("worker 0", hello.version, "the VM"))
            if not isinstance(hello, protocol.Hello):
                return
            if self._current and self._current[0] == hello.identity:
                self._tell_job(Abort())  # its own earlier connection, which it has given up
            if not self._slot.acquire(timeout=_HANDOVER_SECONDS):
                error = (
                    "The VM is busy with another job. Try again when that has ended; if its laptop is gone, "
                    "the VM frees itself after that job's timeouts.heartbeat."
                )
                handshake.refuse(connection, error)
                return
            try:
                self._work_for(connection, hello)
            finally:
                self._current = None
                self._listener.relays.clear()
                self._slot.release()
        finally:
            connection.close(linger=2.0)

    def _work_for(self, connection: Connection, hello: protocol.Hello) -> None:
        self._current = hello.identity, connection
        connection.channel.patience = hello.heartbeat
        handshake.welcome(connection)
        self._events.note("A job has started.")
        loopback = dataclasses.replace(self._spec.interface, kind="loopback", name=None, subnet=None, per_host={})
        with keeping_code_of(self._kept_code, hello.identity):
            agent = Agent(connection, loopback, hello.heartbeat, key=self._key, endpoints=self._listener.relays)
            ending = agent.serve()
        cause = ending.cause if isinstance(ending, Closed) else "it was replaced or aborted"
        how = ending.status if isinstance(ending, protocol.End) else f"dropped: {cause}"
        self._events.note(f"The job has ended ({how}), and its workers are freed.")
