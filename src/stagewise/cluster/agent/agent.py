"""The supervisor on one host. It runs no user code, so it can always answer, and always kill."""

import dataclasses
import json
import time
from collections.abc import Callable

from stagewise.cluster.agent.probes import Probes
from stagewise.cluster.agent.process import WorkerProcess
from stagewise.cluster.agent.zygote import ZYGOTE
from stagewise.cluster.connection import Abort, Arrival, Closed, Connection, OwnSignal, next_arrival
from stagewise.config.schema import InterfaceSpec
from stagewise.errors import StagewiseError
from stagewise.messages import protocol
from stagewise.net.addresses import worker_name
from stagewise.net.channel import ping_interval
from stagewise.net.interfaces import choose_interface
from stagewise.net.silence import PEER_SECONDS, SilenceWatch
from stagewise.storage import kept_code, weight_disk

_KILL_SECONDS = 10.0


class Agent:
    """Obeys the coordinator at the other end of `uplink`, and passes messages between it and this host's workers."""

    def __init__(
        self,
        uplink: Connection,
        interface: InterfaceSpec,
        heartbeat: float,
        tell_user: Callable[[str], None] = lambda _: None,
        key: bytes = b"",
        main_objects: bytes = b"",
        endpoints: dict[str, tuple[str, int]] | None = None,
    ) -> None:
        """`endpoints` is filled with where each worker listens, by name, for a host that relays streams to them."""
        self._endpoints = endpoints
        self._uplink, self._interface, self._heartbeat = uplink, interface, heartbeat
        self._tell_user, self._key, self._main_objects = tell_user, key, main_objects
        self._environment = {kept_code.VARIABLE: str(kept_code.folder() or "")}
        self._workers: dict[int, WorkerProcess] = {}
        self._probes = Probes(uplink.inbox, heartbeat)
        self._next_look = 0.0
        self._silences = SilenceWatch[int](PEER_SECONDS)
        ZYGOTE.warm_up()

    def serve(self) -> protocol.End | Closed | Abort:
        """Carry out orders until the coordinator ends the run or is lost, or the user aborts."""
        look_every = ping_interval(self._heartbeat) / 2
        try:
            while True:
                source, arrival = next_arrival(self._uplink.inbox, look_every)
                if arrival is None:
                    pass
                elif source is self._uplink or source is None:
                    if isinstance(arrival, protocol.End | Closed | Abort):
                        return arrival
                    self._obey(arrival)
                elif source in self._probes.watched:
                    if isinstance(arrival, Closed) and arrival.cause.silent:
                        self._uplink.send(protocol.LinkBroke(self._probes.watched[source], str(arrival.cause)))
                else:
                    self._pass_up(source, arrival)
                self._look_for_frozen(look_every)
                self._look_for_silent()
        finally:
            self._halt()

    def _obey(self, order: Arrival) -> None:
        try:
            if answer := self._carry_out(order):
                self._uplink.send(answer)
        except StagewiseError as error:
            self._uplink.send(protocol.Failure(str(error)))

    def _carry_out(self, order: Arrival) -> protocol.ToCoordinator | None:
        match order:
            case protocol.ToWorker() if not isinstance(order, protocol.Setup):
                forwarded = dataclasses.replace(order, blob=self._key) if isinstance(order, protocol.Connect) else order
                if order.rank in self._workers:
                    self._workers[order.rank].connection.send(forwarded)
            case protocol.Spawn(rank):
                self._workers[rank] = WorkerProcess(rank, self._uplink, self._main_objects, self._environment)
            case protocol.Halt(number):
                self._halt()
                return protocol.Halted(number)
            case protocol.Announce(text):
                self._tell_user(text)
            case protocol.ChooseInterface(toward, local_run):
                choice = choose_interface(self._interface, toward, local_run)
                return protocol.InterfaceChosen(choice, self._interface.family, self._interface.allow_public)
            case protocol.Listen(address, ports, watch):
                return protocol.Listening(self._probes.listen(address, ports, watch))
            case protocol.Probe(targets, watch, seconds):
                return protocol.Probed(self._probes.probe(targets, watch, seconds))
            case protocol.StopListening():
                self._probes.stop_listening()
            case protocol.MeasureDisk():
                folder, speed = weight_disk.folder(), weight_disk.bytes_per_second()
                return protocol.DiskMeasured(str(folder), *weight_disk.space(), speed)
            case OwnSignal(name):
                return protocol.Signal(name)
            case protocol.Failure():
                pass  # the coordinator could not read a message, and is ending the run
            case _:
                return protocol.rejection(protocol.out_of_place(order))
        return None

    def _pass_up(self, source: Connection, arrival: Arrival) -> None:
        rank = next((worker.rank for worker in self._workers.values() if worker.connection is source), None)
        if rank is None:
            return
        if isinstance(arrival, protocol.ToCoordinator):
            if self._endpoints is not None and isinstance(arrival, protocol.Post) and arrival.key == worker_name(rank):
                self._endpoints[arrival.key] = tuple(json.loads(arrival.blob))
            self._uplink.send(dataclasses.replace(arrival, rank=rank))
            return
        cause = arrival.cause if isinstance(arrival, Closed) else protocol.out_of_place(arrival)
        if isinstance(cause, protocol.ProtocolError):  # any other closing is a death, which is reported with its cause
            self._uplink.send(dataclasses.replace(protocol.rejection(cause, "it"), rank=rank))

    def _look_for_frozen(self, look_every: float) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + look_every
        for worker in self._workers.values():
            if worker.seconds_stopped() > self._heartbeat - 4 * look_every:
                how = f"froze: its process has been stopped for {self._heartbeat:g} s (timeouts.heartbeat)"
                self._uplink.send(protocol.Exited(how, rank=worker.rank))

    def _look_for_silent(self) -> None:
        heard = {peer: connection.channel.last_heard for connection, peer in self._probes.watched.items()}
        for peer, silence in self._silences.look(heard).items():
            self._uplink.send(protocol.LinkSilent(peer, *silence))

    def _halt(self) -> None:
        """Kill all workers and close the probes. Nothing from those workers is passed on afterwards."""
        for worker in self._workers.values():
            worker.kill()
        for worker in self._workers.values():
            worker.wait(_KILL_SECONDS)
        self._workers.clear()
        self._probes.close()
