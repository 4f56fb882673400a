"""backend=grpc: no link is open to a stranger. The lower rank dials, so worker 0 never listens.

Between machines a link is a resumable gRPC stream with mutual TLS. Within one it is a private Unix socket, so a local
run opens no port and does not load gRPC.
"""

import contextlib
import json
import queue
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from stagewise.errors import Fault
from stagewise.net.addresses import resolve, show_endpoint, worker_name
from stagewise.net.channel import Channel
from stagewise.net.diagnosis import UNRESOLVED, DialError
from stagewise.net.unix import PrivateListener, dial_privately
from stagewise.transport.codec import Bytes
from stagewise.transport.link import Link, LinkSettings
from stagewise.transport.local_stream import LocalStream

if TYPE_CHECKING:
    from stagewise.net.tls import Credentials

_RANK_BYTES = 4


def connect(settings: LinkSettings) -> Link:
    return GrpcLink(settings)


class GrpcLink(Link):
    def __init__(self, settings: LinkSettings) -> None:
        super().__init__(settings)
        self._writers: dict[int, Callable[[Bytes], None]] = {}
        self._closing = contextlib.ExitStack()
        self._connect_nearby([peer for peer in settings.peers if peer in settings.neighbours])
        if distant := [peer for peer in settings.peers if peer not in self._writers]:
            self._connect_with_tls(distant)

    def _connect_nearby(self, peers: list[int]) -> None:
        """Connect by Unix sockets. Dialers post whether they got through, so both ends know which links need TLS."""
        rank, store = self.settings.rank, self.settings.store
        callers = [peer for peer in peers if peer < rank]
        with contextlib.ExitStack() as listening:
            if callers:
                listener = listening.enter_context(contextlib.closing(PrivateListener(len(callers))))
                store.post(f"socket/{rank}", listener.path.encode())
            for peer in (peer for peer in peers if peer > rank):
                if connected := dial_privately(store.read(f"socket/{peer}").decode()):
                    connected.sendall(rank.to_bytes(_RANK_BYTES))
                    self._attach_socket(peer, connected)
                store.post(f"socket/{peer}/{rank}", b"dialled" if connected else b"failed")
            for _ in [peer for peer in callers if store.read(f"socket/{rank}/{peer}") == b"dialled"]:
                accepted = listener.accept()
                self._attach_socket(int.from_bytes(accepted.recv(_RANK_BYTES, socket.MSG_WAITALL)), accepted)

    def _attach_socket(self, peer: int, connected: socket.socket) -> None:
        stream = LocalStream(connected)  # it closes with the process
        self._writers[peer] = stream.write
        self._keep_doing(peer, stream.flush_next)
        self._keep_doing(peer, lambda: self._deliver(peer, stream.read()))

    def _connect_with_tls(self, peers: list[int]) -> None:
        from stagewise.net.secure import SecureListener
        from stagewise.net.tls import Credentials

        settings, credentials = self.settings, Credentials(self.settings.key)
        callers = [peer for peer in peers if peer < settings.rank]
        accepted: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        if callers:
            listener = SecureListener(credentials, worker_name(settings.rank), accepted.put)
            self._closing.callback(listener.close)
            port = listener.open([settings.address], settings.backend.port_range or [0])
            settings.store.post(worker_name(settings.rank), json.dumps([settings.address, port]).encode())
        for peer in peers:
            if peer > settings.rank:
                self._attach_channel(peer, self._dial(peer, credentials))
        for _ in callers:
            channel = accepted.get()
            self._attach_channel(int(bytes(channel.receive())), channel)

    def _dial(self, peer: int, credentials: "Credentials") -> Channel:
        from stagewise.net.secure import dial

        name = worker_name(peer)
        posted = json.loads(self.settings.store.read(name))
        host, port = self.settings.gateways.get(peer, posted)
        port = port or posted[1]
        try:
            address = next(iter(resolve(host)), None)
            if address is None:
                raise DialError(UNRESOLVED)
            channel = dial(address, port, credentials, name, self.settings.timeouts.heartbeat, busy_peer=True)
        except DialError as error:
            fix = (
                "Set topology.peer_addresses to addresses at which the VMs reach each other."
                if self.settings.gateways.get(peer, ("", 0))[1] and host != "127.0.0.1"
                else "Set backend.ports to a range that is open between the hosts, as backend.ports=53550-53559."
            )
            raise Fault(f"cannot reach worker {peer} at {show_endpoint(host, port)}: {error}. {fix}") from None
        channel.send(str(self.settings.rank).encode())
        return channel

    def _attach_channel(self, peer: int, channel: Channel) -> None:
        outbox: queue.SimpleQueue[Bytes] = queue.SimpleQueue()
        self._writers[peer], self.pinging[peer] = outbox.put, channel
        self._closing.callback(channel.close)
        self._keep_doing(peer, lambda: channel.send(outbox.get().data))
        self._keep_doing(peer, lambda: self._deliver(peer, np.frombuffer(channel.receive(), np.uint8)))

    def _transmit(self, peer: int, message: Bytes, aside: Sequence[Tensor]) -> None:
        self._writers[peer](message)

    def close(self) -> None:
        self._closing.close()
