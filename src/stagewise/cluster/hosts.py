"""The hosts of a run, as the coordinator sees them."""

import contextlib
import dataclasses
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from stagewise.cluster.agent.agent import Agent
from stagewise.cluster.agent.capacity import describe_this_host
from stagewise.cluster.connection import Arrival, Call, Closed, Connection, Inbox, next_arrival
from stagewise.cluster.outages import Outages
from stagewise.common.threads import in_a_thread
from stagewise.config.schema import Spec
from stagewise.errors import Fault, StagewiseError
from stagewise.messages import protocol
from stagewise.messages.events import Events, HostDropped
from stagewise.net.channel import SocketChannel
from stagewise.net.silence import Silence

Result = TypeVar("Result")
AnswerType = TypeVar("AnswerType", bound=protocol.Answer)
# The handler for each class of message, which is called with the sender's rank and the message.
Handlers = Mapping[type[protocol.ToCoordinator], Callable[[int, Any], None]]

# A broken link is usually the symptom of a death, whose own report may come a little later.
_CAUSE_SECONDS = 1.0
_LOOK_SECONDS = 0.25
_QUICK_SECONDS = 1.0


class Interrupted(Exception):
    """A signal has ended the run."""


class HostLost(Fault):
    """A host's connection has ended. With `may_return` it only fell silent, and may be running behind a cut."""

    def __init__(self, text: str, may_return: bool) -> None:
        super().__init__(text)
        self.may_return = may_return


@dataclass(frozen=True, eq=False)
class Host:
    """One agent, and the workers that it holds. Several agents may share a machine, and then have the same name."""

    connection: Connection
    ranks: tuple[int, ...]
    info: protocol.HostInfo
    is_own: bool = False  # it runs in the coordinator's process
    import_advice: str = ""  # what to do when it cannot import the user's code
    last_heard: Callable[[], float] | None = None  # for a host with a better source of that time than its connection


class HostPool:
    """Knows which hosts are there, sends to them, waits for them, and turns their troubles into exceptions.

    Only its own methods change its state. Messages are handled in `pump`, in the thread that calls it.
    """

    def __init__(self, spec: Spec, events: Events) -> None:
        self.inbox: Inbox = queue.SimpleQueue()
        self.kernels: dict[str, protocol.Kernels] = {}  # by host name. The first choice holds for the whole run
        self._spec, self._events = spec, events
        self._ranks = range(spec.partition.workers)
        self._hosts: list[Host] = []
        self._handlers: Handlers = {}
        self._on_stranger: Callable[[Connection, Arrival], None] = lambda connection, _: connection.close()
        self._answers: dict[type, dict[int, Any]] = {}
        self._spawned: set[int] = set()
        self._dead: set[int] = set()
        self._own_agent: threading.Thread | None = None
        self._last_progress = time.monotonic()
        self._broken_link: tuple[float, str] | None = None
        self._can_stop_gracefully = False
        self.stop_signal: str | None = None  # the name of the first signal that asked the run to stop
        self._ctrl_c_count = self._halts = 0
        self._outages, self._next_look = Outages(events, spec.timeouts.heartbeat), 0.0

    # Membership.

    @property
    def hosts(self) -> tuple[Host, ...]:
        return tuple(self._hosts)

    def add_own_host(
        self, ranks: Iterable[int], key: bytes, threads: int | None = None, main_objects: bytes = b""
    ) -> None:
        pool_end, agent_end = socket.socketpair()
        uplink = Connection(SocketChannel(agent_end))
        agent = Agent(uplink, self._spec.interface, self._spec.timeouts.heartbeat, key=key, main_objects=main_objects)

        def serve() -> None:
            with contextlib.closing(uplink):
                agent.serve()

        self._own_agent = in_a_thread(serve)
        self.admit(Host(Connection(SocketChannel(pool_end)), tuple(ranks), describe_this_host(threads), is_own=True))

    def admit(self, host: Host) -> None:
        self._hosts.append(host)
        host.connection.deliver_to(self.inbox)

    def lose(self, host: Host, reason: str, may_return: bool) -> None:
        """Drop the host from the pool, and raise HostLost."""
        who = self.name(host.ranks[0])
        self._drop(host)
        self._events.emit(HostDropped(host.info.name, reason))
        raise HostLost(f"{who} was lost: {reason}.", may_return)

    def _drop(self, host: Host) -> None:
        self._hosts.remove(host)
        host.connection.close()

    def reassign(self, ranks: Mapping[Host, tuple[int, ...]], workers: int) -> None:
        """Give these hosts other ranks, in a run of `workers` workers. A worker that is running keeps its rank."""
        self._hosts = [dataclasses.replace(host, ranks=ranks.get(host, host.ranks)) for host in self._hosts]
        self._ranks = range(workers)

    def missing(self) -> list[int]:
        return sorted(set(self._ranks).difference(*(host.ranks for host in self._hosts)))

    def host_of(self, rank: int) -> Host:
        return next(host for host in self._hosts if rank in host.ranks)

    def neighbours(self, rank: int) -> list[int]:
        """Return the ranks of the workers on the same machine, this one included."""
        name = self.host_of(rank).info.name
        return [other for host in self._hosts if host.info.name == name for other in host.ranks]

    def fair_threads(self, rank: int) -> int:
        """Return a worker's share of its host's cores, counting other containers or launchers on the same CPUs."""
        info = self.host_of(rank).info
        rivals = [
            host for host in self._hosts if host.info.machine == info.machine and set(host.info.cpus) & set(info.cpus)
        ]
        share = info.cores // len(self.neighbours(rank))
        if info.machine and rivals:
            share = min(share, info.machine_cores // sum(len(host.ranks) for host in rivals))
        return max(1, share)

    def name(self, rank: int) -> str:
        on = next((host.info.name for host in self._hosts if rank in host.ranks), None)
        return f"worker {rank} on {on}" if on and not self._spec.topology.traits.one_host else f"worker {rank}"

    # Sending.

    def spawn(self, rank: int) -> None:
        if rank not in self._spawned:
            self._spawned.add(rank)
            self.host_of(rank).connection.send(protocol.Spawn(rank))

    def send(self, order: protocol.ToWorker) -> None:
        """Send an order to its worker. Drop it if the host is lost, since that loss has been raised already."""
        if order.rank not in self.missing():
            self.host_of(order.rank).connection.send(order)

    def announce(self, text: str) -> None:
        for host in () if self._spec.keeps_data_home else self._hosts:  # a fault's text may quote the data
            host.connection.send(protocol.Announce(text))

    # Receiving.

    def handle_with(self, handlers: Handlers) -> None:
        """Serve the workers' requests with these handlers from now on, in place of any earlier ones."""
        self._handlers = handlers

    def greet_strangers_with(self, greet: Callable[[Connection, Arrival], None]) -> None:
        """Set the handler for what reaches `inbox` on a connection that belongs to no host."""
        self._on_stranger = greet

    def collect(
        self, kind: type[AnswerType], ranks: Iterable[int], seconds: float, sliding: bool = False
    ) -> dict[int, AnswerType]:
        """Return the answer of class `kind` from each rank that gives it in time. A host answers as its first rank.

        With `sliding`, the time counts from the last sign of progress.
        """
        wanted, found = set(ranks), self._answers.setdefault(kind, {})
        began = self._last_progress = time.monotonic()
        while not wanted <= found.keys():
            left = (self._last_progress if sliding else began) + seconds - time.monotonic()
            if left <= 0 and self.inbox.empty():
                break
            self.pump(left)
        return {rank: found.pop(rank) for rank in sorted(wanted & found.keys())}

    def call_soon(self, work: Callable[[], None]) -> None:
        """Queue work from any thread. `pump` calls it, and passes on what it raises."""
        self.inbox.put((None, Call(work)))

    def wait_for(self, work: Callable[[], Result], phase: str) -> Result:
        """Do work in a thread, so that a signal or a death is noticed meanwhile. If it is slow, announce `phase`."""
        outcome = Future[Result]()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        in_a_thread(run).join(_QUICK_SECONDS)
        if not outcome.done():
            self._events.emit(protocol.Phase(phase))
        while not outcome.done():
            self.pump(_QUICK_SECONDS)
        return outcome.result()

    def pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.pump(left)

    def pump(self, seconds: float) -> None:
        """Handle the next message, if one comes. This may give up before `seconds`, so call it in a loop."""
        self._look_for_silent_hosts()
        source, arrival = next_arrival(self.inbox, seconds)
        host = next((host for host in self._hosts if host.connection is source), None)
        if isinstance(arrival, Call):
            arrival.work()
        elif host and isinstance(arrival, protocol.ToCoordinator):
            self._dispatch(host, host.ranks[0] if arrival.rank is None else arrival.rank, arrival)
        elif host and isinstance(arrival, Closed):
            self._on_closed(host, arrival)
        elif host:
            raise self._not_understood(host.ranks[0], protocol.out_of_place(arrival))
        elif source and arrival:
            self._on_stranger(source, arrival)
        if self._broken_link and time.monotonic() > self._broken_link[0]:
            raise Fault(self._broken_link[1])

    def _look_for_silent_hosts(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        here = next((host.info.name for host in self._hosts if host.is_own), "this machine")
        last_heard: dict[str, float] = {}
        for host in self._hosts:
            if host.info.name != here and host.connection.channel.patience:  # the others do not ping
                heard = host.last_heard() if host.last_heard else host.connection.channel.last_heard
                last_heard[host.info.name] = max(heard, last_heard.get(host.info.name, heard))
        self._outages.look(here, last_heard)

    def _dispatch(self, host: Host, rank: int, message: protocol.ToCoordinator) -> None:
        if rank not in host.ranks:
            raise StagewiseError(f"{host.info.name} spoke for worker {rank}, which it does not hold.")
        match message:
            case _ if type(message) in self._handlers:
                self._last_progress = time.monotonic()
                self._handlers[type(message)](rank, message)
            case protocol.Answer():
                self._answers.setdefault(type(message), {})[rank] = message
            case protocol.Report():
                self._last_progress = time.monotonic()
                self._events.emit(message)
            case protocol.Output():
                self._events.emit(message)
            case protocol.Signal():
                self._on_signal(message.name, is_own=False)
            case protocol.Exited():
                self._dead.add(rank)
                raise Fault(f"{self.name(rank)} {message.how}.")
            case protocol.Failure():
                text = message.text + host.import_advice * message.not_importable
                if message.before_start:
                    raise StagewiseError(text)
                raise (Fault if message.is_fault else StagewiseError)(f"{self.name(rank)}: {text}")
            case protocol.LinkBroke():
                self._on_broken_link(rank, message)
            case protocol.LinkSilent(peer, seconds, is_over):
                if other := next((candidate for candidate in self._hosts if peer in candidate.ranks), None):
                    self._outages.hear_of(host.info.name, other.info.name, Silence(seconds, is_over))
            case protocol.Halted():
                pass  # it is late for a halt that was given up
            case _:
                raise self._not_understood(rank, protocol.out_of_place(message))

    def _on_closed(self, host: Host, closed: Closed) -> None:
        if isinstance(closed.cause, protocol.ProtocolError):
            error = self._not_understood(host.ranks[0], closed.cause)
            self._drop(host)
            raise error
        self.lose(host, str(closed.cause), closed.cause.silent)

    def _not_understood(self, rank: int, error: protocol.ProtocolError) -> StagewiseError:
        return StagewiseError(protocol.rejection(error, self.name(rank)).text)

    def _on_broken_link(self, rank: int, message: protocol.LinkBroke) -> None:
        # A backend's own wording helps nobody; it is in the worker's log.
        reason = message.reason if "timeouts." in message.reason else "the connection broke"
        text = f"{self.name(rank)} lost its link to {self.name(message.peer)}: {reason}."
        self._broken_link = self._broken_link or (time.monotonic() + _CAUSE_SECONDS, f"{text} Try action=doctor.")

    # Stopping.

    def signal(self, name: str) -> None:
        """Queue a stop signal for `pump`. This is safe to call from a signal handler."""
        self.call_soon(lambda: self._on_signal(name, is_own=True))

    def stop_gracefully_from_now(self) -> None:
        """Let worker 0 finish its step and save when a signal comes, from now until the next `halt`."""
        self._can_stop_gracefully = True

    def _on_signal(self, name: str, is_own: bool) -> None:
        is_ctrl_c = name == "SIGINT" and is_own
        self._ctrl_c_count += is_ctrl_c
        is_first, self.stop_signal = self.stop_signal is None, self.stop_signal or name
        if not self._can_stop_gracefully or self._ctrl_c_count > 1:
            raise Interrupted
        if is_first:
            again = " Press Ctrl-C again to stop at once." if is_ctrl_c else ""
            self._events.note(f"{name}: finishing the step and saving.{again}")
            self.send(protocol.Stop(0))

    def let_exit(self, ranks: Iterable[int], seconds: float) -> list[int]:
        """Ask workers whose work is done to exit, ignoring any failure. Return the ranks that did not exit in time."""
        running, deadline = set(ranks), time.monotonic() + seconds
        for rank in running:
            self.send(protocol.Exit(rank))
        with self._winding_down({protocol.Exited: lambda rank, _: running.discard(rank)}):
            try:
                while running and time.monotonic() < deadline:
                    self.pump(deadline - time.monotonic())
            except (Fault, Interrupted):
                return []
        return sorted(running)

    def last_order(self, order: protocol.ToWorker, answer: type[protocol.Answer], seconds: float) -> bool:
        """Send an order in a failed run, ignoring further failures. Return False if the worker is alive but late."""
        self._can_stop_gracefully, self._broken_link = False, None
        waiting, deadline = ({order.rank} & self._spawned) - self._dead, time.monotonic() + seconds
        self.send(order)
        with self._winding_down(dict.fromkeys((answer, protocol.Exited), lambda rank, _: waiting.discard(rank))):
            while waiting.difference(self.missing()):
                if time.monotonic() >= deadline:
                    return False
                with contextlib.suppress(StagewiseError, OSError):
                    self.pump(deadline - time.monotonic())
        return True

    def halt(self, seconds: float) -> list[HostLost]:
        """Kill all workers, forget their answers, and drop hosts that are late. Return the host losses meanwhile."""
        losses = []
        self._can_stop_gracefully, self._broken_link = False, None
        self._halts += 1
        waiting = {host.ranks[0]: host for host in self._hosts}
        for host in self._hosts:
            host.connection.send(protocol.Halt(self._halts))

        def on_halted(rank: int, message: protocol.Halted) -> None:
            if message.number == self._halts:
                waiting.pop(rank, None)

        deadline = time.monotonic() + seconds
        with self._winding_down({protocol.Halted: on_halted}):
            while any(host in self._hosts for host in waiting.values()) and time.monotonic() < deadline:
                try:
                    self.pump(deadline - time.monotonic())
                except HostLost as lost:
                    losses.append(lost)
        for host in waiting.values():
            if host in self._hosts and not host.is_own:
                self._drop(host)
        self._outages.forget_workers()
        self._answers.clear()
        self._spawned.clear()
        self._dead.clear()
        return losses

    @contextlib.contextmanager
    def _winding_down(self, handlers: Handlers) -> Iterator[None]:
        """Ignore exits, failures and broken links, since workers that end break each other's links."""
        before = self._handlers
        troubles = (protocol.Exited, protocol.Failure, protocol.LinkBroke)
        self._handlers = {**before, **dict.fromkeys(troubles, lambda *_: None), **handlers}
        try:
            yield
        finally:
            self._handlers = before

    def dismiss(self, status: str, error: str | None) -> None:
        error = None if self._spec.keeps_data_home else error  # it may quote the data
        for host in self._hosts:
            host.connection.send(protocol.End(status, error))
        for host in self._hosts:
            host.connection.close(linger=2.0)
        if self._own_agent:
            self._own_agent.join()
