"""The interface of every backend: send without blocking, receive by key, close."""

import importlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from stagewise.config.schema import BackendSpec, TimeoutsSpec
from stagewise.transport.codec import Bytes, decode, encode


class LinkLost(Exception):
    def __init__(self, peer: int, reason: str) -> None:
        super().__init__(reason)
        self.peer = peer


class Board(Protocol):
    """Where workers leave their addresses for each other, so that no backend needs a rendezvous port."""

    def post(self, key: str, value: bytes) -> bytes:
        """Returns the value that now stands, which is an earlier one if there was one."""

    def read(self, key: str) -> bytes:
        """Waits until the key has been posted."""


@dataclass(frozen=True)
class Site:
    """One worker's place in the network."""

    rank: int
    workers: int
    peers: list[int]
    address: str
    interface: str
    backend: BackendSpec
    timeouts: TimeoutsSpec
    board: Board
    key: bytes = field(default=b"", repr=False)
    gateways: dict[int, tuple[str, int]] = field(default_factory=dict)  # peers that are reached through a server


class Link(ABC):
    def __init__(self, site: Site) -> None:
        self.site = site
        self.bytes_sent = 0
        self._arrived: dict[tuple[int, str], Any] = {}
        self._lost: dict[int, str] = {}
        self._change = threading.Condition()

    def send(self, peer: int, key: str, value: Any, lossy: bool = False) -> None:
        """`lossy` lets `backend.compression` apply. A key is used once between two workers."""
        message = encode(key, value, self.site.backend.compression if lossy else "none")
        self.bytes_sent += len(message)
        self._transmit(peer, message)

    def ready(self, peer: int, key: str) -> bool:
        return (peer, key) in self._arrived or peer in self._lost

    def receive(self, peer: int, key: str) -> Any:
        with self._change:
            self._change.wait_for(lambda: self.ready(peer, key))
            if (peer, key) not in self._arrived:
                raise LinkLost(peer, self._lost[peer])
            return self._arrived.pop((peer, key))

    @abstractmethod
    def close(self) -> None:
        """Called once every worker has received all that it needs."""

    @abstractmethod
    def _transmit(self, peer: int, message: Bytes) -> None: ...

    def _deliver(self, peer: int, message: Bytes) -> None:
        key, value = decode(message)
        with self._change:
            self._arrived[peer, key] = value
            self._change.notify_all()

    def _lose(self, peer: int, reason: object) -> None:
        with self._change:
            self._lost.setdefault(peer, str(reason))
            self._change.notify_all()

    def _keep_receiving(self, peer: int, read: Callable[[], Bytes]) -> None:
        self._keep_doing(peer, lambda: self._deliver(peer, read()))

    def _keep_doing(self, peer: int, work: Callable[[], None]) -> None:
        """In a thread, for a backend's blocking calls, until one fails."""

        def repeat() -> None:
            try:
                while True:
                    work()
            except Exception as error:
                self._lose(peer, error)

        threading.Thread(target=repeat, daemon=True).start()


class _NoPeers(Link):
    def _transmit(self, peer: int, message: Bytes) -> None:
        raise AssertionError("a lone worker has nobody to send to")

    def close(self) -> None:
        pass


def open_link(site: Site) -> Link:
    """Only the chosen backend is imported: torch may lack RPC, and gRPC is slow to load."""
    if site.workers == 1:
        return _NoPeers(site)
    return importlib.import_module(f"stagewise.transport.{site.backend.kind}").connect(site)
