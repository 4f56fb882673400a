"""The other ranks' side of a rendezvous: find rank 0, then be the agent for one worker."""

import contextlib
import socket
import time

from stagewise.cluster.agent.agent import Agent
from stagewise.cluster.agent.zygote import ZYGOTE
from stagewise.cluster.connection import Abort, Closed, Connection, OwnSignal
from stagewise.cluster.coordinator import coordinate
from stagewise.cluster.hosts import HostLost
from stagewise.cluster.job import Job
from stagewise.cluster.network import public_address_refusal
from stagewise.cluster.rendezvous.base import Rendezvous, shared_config
from stagewise.cluster.rendezvous.handshake import Greeter, Refused
from stagewise.cluster.rendezvous.master import Master
from stagewise.cluster.restarts import Restarts
from stagewise.common.signals import on_stop_signal
from stagewise.errors import Fault, StagewiseError, listing
from stagewise.messages import protocol
from stagewise.messages.events import Error, Events
from stagewise.net import addresses, diagnosis, tcp
from stagewise.net.channel import Channel, SocketChannel
from stagewise.net.diagnosis import DialError
from stagewise.storage.result import RunResult

_RETRY_SECONDS = 0.2
_GONE_SECONDS = 2.0  # of refusals, after which a master that was once there counts as gone
_KEY_SECONDS = 3.0  # for a shared disk to show a new key file
_OFFER_SECONDS = 20.0  # in which a launcher's rank 0 will have handed its key on
_FIXES = {
    diagnosis.UNRESOLVED: "Give its address instead: topology.master=ADDRESS.",
    diagnosis.REFUSED: "Start rank 0 there, with the same topology.master and backend.",
    diagnosis.FILTERED: "Use an open port (topology.master=HOST:PORT) or range (backend.ports=A-B).",
    diagnosis.UNREACHABLE: "Give topology.master an address on a network that the hosts share.",
    diagnosis.NO_FAMILY: "That is an address family mismatch: give topology.master an address in a shared family.",
    diagnosis.WRONG_KEY: "",  # it depends on how the key is shared
    diagnosis.NOT_STAGEWISE: "Use the same backend on every host, and a port that is free: topology.master=HOST:PORT.",
    diagnosis.NOT_THERE: "Use the same backend on every host, and a port that is free: topology.master=HOST:PORT.",
    diagnosis.OTHER_VERSION: "Install the same version on every host.",
}
_MOST_TELLING_FIRST = list(reversed(_FIXES))


def meet(job: Job, events: Events, rendezvous: Rendezvous) -> RunResult:
    with contextlib.closing(rendezvous.keys):
        if rendezvous.rank == 0:
            return coordinate(job, Master(job.spec, rendezvous, events), events)
        return _Member(job, rendezvous, events).run()


class _Aborted(Exception):
    pass


class _Member:
    def __init__(self, job: Job, rendezvous: Rendezvous, events: Events) -> None:
        self._events = events
        self._job, self._rendezvous, self._spec = job, rendezvous, job.spec
        self._greeter = Greeter(job.spec.timeouts.heartbeat, rendezvous.threads)
        self._uplink: Connection | None = None
        self._signals: list[str] = []
        self._key = b""
        self._lost: str | None = None  # how the last connection ended
        self._master = listing(rendezvous.masters, most=3)

    def run(self) -> RunResult:
        ZYGOTE.warm_up()
        result = RunResult(self._job.run_dir, "failed", elsewhere=True)
        try:
            with on_stop_signal(self._on_signal):
                ending = self._serve_until_the_end()
            result.status, result.error = ending.status, ending.error
            if result.error and not self._rendezvous.quiet:
                self._events.emit(Error(result.error))
            elif not result.error:
                self._say(
                    f"The run has {'completed' if result.ok else 'been interrupted'}; results are on {self._master}."
                )
        except _Aborted:
            result.status = "interrupted"
        except StagewiseError as error:
            result.error = f"worker {self._rendezvous.rank} on {socket.gethostname()}: {error}"
            self._events.emit(Error(result.error))
        return result

    def _on_signal(self, name: str) -> None:
        self._signals.append(name)
        if self._uplink:
            self._uplink.inbox.put((None, Abort() if self._signals.count("SIGINT") > 1 else OwnSignal(name)))

    def _say(self, text: str) -> None:
        if not self._rendezvous.quiet:
            self._events.note(text)

    def _serve_until_the_end(self) -> protocol.End:
        try:
            return Restarts(self._spec.trainer.max_restarts).run(self._serve_once, self._warn_of)
        except Refused as refusal:
            return protocol.End("failed", str(refusal))

    def _serve_once(self) -> protocol.End:
        spec = self._spec
        self._uplink = self._join()
        self._rendezvous.keys.close()
        self._say(f"Joined {self._master} as worker {self._rendezvous.rank}.")
        ending = Agent(self._uplink, spec.interface, spec.timeouts.heartbeat, self._say, self._key).serve()
        self._uplink.close(linger=1.0)
        if isinstance(ending, Abort):
            raise _Aborted
        if isinstance(ending, Closed):
            self._lost = f"worker 0 on {self._master} was lost: {ending.cause}."
            raise HostLost(self._lost, ending.cause.silent)
        return ending

    def _warn_of(self, fault: Fault) -> None:
        if isinstance(fault, HostLost) and fault.may_return:
            self._events.warn(f"{fault} Trying to join again.")

    def _join(self) -> Connection:
        timeouts, lost = self._spec.timeouts, self._lost
        seconds = max(timeouts.join, timeouts.for_rejoining) if lost else timeouts.join
        began = last_hope = time.monotonic()
        told, fixes = None, {**_FIXES, diagnosis.WRONG_KEY: self._rendezvous.keys.advice}
        last_other_cause = began
        while not self._signals:
            try:
                return self._try_all(min(tcp.CONNECT_SECONDS, max(1.0, began + seconds - time.monotonic())))
            except DialError as error:
                cause = error.cause
            now = time.monotonic()
            last_hope = last_hope if cause in (diagnosis.REFUSED, diagnosis.NOT_THERE, diagnosis.WRONG_KEY) else now
            if lost and now - last_hope > _GONE_SECONDS:
                raise StagewiseError(lost)
            problem = f"worker 0 on {self._master} (port {listing(self._rendezvous.ports, most=1)}): {cause}."
            last_other_cause = last_other_cause if cause == diagnosis.WRONG_KEY else now
            # Among several ports, one may be another run's. And a key that rank 0 has just made takes a while to show.
            is_only_port = len(self._rendezvous.ports) == 1 and not self._rendezvous.relaunched
            hopeless = cause in (diagnosis.UNRESOLVED, diagnosis.NO_FAMILY, diagnosis.OTHER_VERSION) or (
                is_only_port and now - last_other_cause > _KEY_SECONDS
            )
            if hopeless and not lost:
                raise StagewiseError(f"cannot reach {problem} {fixes[cause]}")
            if now > began + seconds:
                advice = lost or fixes[cause]
                raise StagewiseError(f"within {seconds:g} s (timeouts.join), it did not reach {problem} {advice}")
            if not lost and (not self._rendezvous.quiet or now - began > 10):
                is_early = cause == diagnosis.REFUSED or (cause == diagnosis.WRONG_KEY and now - began < _OFFER_SECONDS)
                is_on_its_way = self._rendezvous.relaunched and is_early
                waiting = f"worker 0 on {self._master} to start." if is_on_its_way else f"{problem} {fixes[cause]}"
                if waiting != told:
                    self._events.note(f"Waiting for {waiting}")
                told = waiting
            time.sleep(_RETRY_SECONDS)
        raise _Aborted

    def _try_all(self, seconds: float) -> Connection:
        endpoints = [(address, port) for address in self._master_addresses() for port in self._rendezvous.ports]
        causes = set()
        # In lots, so that a job of many nodes does not run out of descriptors.
        for start in range(0, len(endpoints), 256):
            results = tcp.connect_many(endpoints[start : start + 256], seconds, first=True)
            with contextlib.ExitStack() as cleanup:
                reached = {
                    key: cleanup.enter_context(sock) for key, sock in results.items() if not isinstance(sock, str)
                }
                causes |= {cause for cause in results.values() if isinstance(cause, str)}
                for endpoint, connected in reached.items():
                    try:
                        return self._greet(endpoint, connected)
                    except DialError as error:
                        causes.add(error.cause)
        raise DialError(min(causes, key=_MOST_TELLING_FIRST.index))

    def _master_addresses(self) -> list[str]:
        spec = self._spec
        found = list(dict.fromkeys(address for host in self._rendezvous.masters for address in addresses.resolve(host)))
        if not found and self._rendezvous.masters[0] in (socket.gethostname(), socket.getfqdn()):
            found = ["127.0.0.1"]  # this very host, whose own name resolves to nothing
        if not found:
            raise DialError(diagnosis.UNRESOLVED)
        found = [address for address in found if spec.interface.family in ("auto", addresses.family_of(address))]
        families = {addresses.family_of(ip) for ip in addresses.local_addresses() if not addresses.is_loopback(ip)}
        found = [
            address for address in found if addresses.is_loopback(address) or addresses.family_of(address) in families
        ]
        if not found:
            raise DialError(diagnosis.NO_FAMILY)
        if spec.backend.authenticated or spec.interface.allow_public:
            return found
        if all(map(addresses.is_public, found)):
            raise public_address_refusal(spec.backend.kind, f"The master's address {found[0]}")
        return [address for address in found if not addresses.is_public(address)]

    def _greet(self, endpoint: tcp.Endpoint, connected: socket.socket) -> Connection:
        # A master that is busy with a large checkpoint still pings; anything else falls silent or closes.
        greeted = self._greeter.greet(
            self._open_channel(endpoint, connected),
            "worker 0",
            self._spec.timeouts.join,
            self._abort_if_signalled,
            token=self._rendezvous.token,
            rank=self._rendezvous.rank,
            config=shared_config(self._spec),
            dialed=endpoint[0],
            source=connected.getsockname()[0],
        )
        if greeted is None:
            raise DialError(diagnosis.NOT_THERE)
        return greeted[0]

    def _abort_if_signalled(self) -> None:
        if self._signals:
            raise _Aborted

    def _open_channel(self, endpoint: tcp.Endpoint, connected: socket.socket) -> Channel:
        spec = self._spec
        if not spec.backend.authenticated:
            return SocketChannel(connected.dup(), spec.timeouts.heartbeat)
        from stagewise.net import secure
        from stagewise.net.tls import Credentials

        keys = self._rendezvous.keys
        for key in [self._key] if self._lost else keys.find():
            try:
                channel = secure.dial(*endpoint, Credentials(key), secure.CONTROL, spec.timeouts.heartbeat, knocks=True)
            except DialError as error:
                if error.cause != diagnosis.WRONG_KEY:
                    raise
            else:
                self._key = key
                return channel
        keys.look_further()
        raise DialError(diagnosis.WRONG_KEY)
