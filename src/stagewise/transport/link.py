"""The interface of every backend: send without blocking, receive by key, close."""

import contextlib
import importlib
import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from stagewise.common.threads import in_a_thread
from stagewise.common.tree import tensors_in
from stagewise.config.schema import BackendSpec, TimeoutsSpec
from stagewise.errors import StagewiseError
from stagewise.net.channel import Channel
from stagewise.net.interfaces import INTERFACE_VARIABLES
from stagewise.planning.device_assignment import sole_gpu
from stagewise.transport.codec import Bytes, MalformedMessage, decode, encode
from stagewise.transport.staging import HostCopier

_ALARM = "alarm"


class LinkLost(Exception):
    def __init__(self, peer: int, reason: str) -> None:
        super().__init__(reason)
        self.peer = peer


class Alarm(Exception):
    """A peer has had an error, so what this worker waits for may never come."""

    def __init__(self, peer: int, text: str) -> None:
        super().__init__(text)
        self.peer = peer


class Store(Protocol):
    """Where workers leave their addresses for each other, so that no backend needs a rendezvous port."""

    def post(self, key: str, value: bytes) -> bytes:
        """Post a value, and return the one that now stands, which is an earlier one if there was one."""

    def read(self, key: str) -> bytes:
        """Return the key's value, waiting until it has been posted."""


@dataclass(frozen=True)
class LinkSettings:
    rank: int
    workers: int
    peers: list[int]
    address: str
    interface: str
    backend: BackendSpec
    timeouts: TimeoutsSpec
    store: Store
    key: bytes = field(default=b"", repr=False)
    gateways: dict[int, tuple[str, int]] = field(default_factory=dict)  # as in `protocol.Connect`
    devices: Sequence[Sequence[str]] = ()  # of each worker's stages
    neighbours: Sequence[int] = ()  # the workers on this machine

    def sole_gpu(self, rank: int) -> str | None:
        return sole_gpu(self.devices[rank]) if self.devices else None


class Link(ABC):
    """A worker's connections to all its peers. Each backend has a subclass.

    One thread sends and receives. It also decodes: a backend's threads would only fight it for Python's lock.
    """

    is_ordered = False  # the tensors that cross a cut move only when both ends `launch` them

    def __init__(self, settings: LinkSettings) -> None:
        self.settings = settings
        self.bytes_sent = dict.fromkeys(settings.peers, 0)
        self.warning: str | None = None  # for the user
        self.pinging: dict[int, Channel] = {}  # by peer, the channels that are never silent while they work
        self.arrived_at = 0.0  # when the value that `receive` last returned had arrived
        self._inbox: queue.SimpleQueue[tuple[int, Bytes | Exception, Sequence[Tensor], float]] = queue.SimpleQueue()
        self._arrived: dict[tuple[int, str], tuple[Any, float]] = {}
        self._lost: dict[int, Exception] = {}
        self._copier = HostCopier() if settings.devices and set(settings.devices[settings.rank]) != {"cpu"} else None
        self._sending = threading.Lock()  # shared with the copier
        self._heeds_alarms = self._has_alarmed = False

    def send(self, peer: int, key: str, value: Any, lossy: bool = False) -> None:
        """Send under a key that is new for this pair. `lossy` marks what crosses a cut, for `backend.compression`."""
        if self._copier and not all(part.is_cpu or self._goes_aside(peer, part, lossy) for part in tensors_in(value)):
            self._copier.fetch(
                value, lambda fetched: self._send(peer, key, fetched, lossy), lambda error: self._lose(peer, error)
            )
        else:
            self._send(peer, key, value, lossy)

    def _send(self, peer: int, key: str, value: Any, lossy: bool) -> None:
        aside: list[Tensor] = []

        def set_aside(tensor: Tensor) -> bool:
            if carried := self._goes_aside(peer, tensor, lossy):
                aside.append(tensor.new_empty(tensor.shape).copy_(tensor))
            return carried

        message = encode(key, value, self.settings.backend.compression if lossy else "none", set_aside)
        with self._sending:
            self.bytes_sent[peer] += len(message) + sum(tensor.nbytes for tensor in aside)
            self._transmit(peer, message, aside)

    def _goes_aside(self, peer: int, tensor: Tensor, crosses_a_cut: bool) -> bool:
        return (crosses_a_cut or not self.is_ordered) and self._carries(peer, tensor)

    def launch(self, peer: int, sent: str | None, wanted: str | None) -> None:
        """Move the tensors of a message that was sent, of one that is wanted, or of both at once."""
        raise NotImplementedError

    def ready(self, peer: int, key: str) -> bool:
        while (peer, key) not in self._arrived and not self._inbox.empty():
            self._sort_next()
        return (peer, key) in self._arrived or peer in self._lost

    def receive(self, peer: int, key: str) -> Any:
        self._await(peer, key)
        value, self.arrived_at = self._arrived.pop((peer, key))
        return value

    def _await(self, peer: int, key: str) -> None:
        while not self.ready(peer, key):
            for other in self.settings.peers if self._heeds_alarms else ():
                if (other, _ALARM) in self._arrived:
                    raise Alarm(other, self._arrived[other, _ALARM][0])
            self._sort_next()
        if (peer, key) not in self._arrived:
            cause = self._lost[peer]
            raise cause if isinstance(cause, StagewiseError) else LinkLost(peer, str(cause))

    def raise_alarm(self, peers: Iterable[int], text: str) -> None:
        """Tell the peers that this worker has had an error. Only its first alarm is sent."""
        for peer in () if self._has_alarmed else peers:
            self.send(peer, _ALARM, text)
        self._has_alarmed = True

    @contextlib.contextmanager
    def heeding_alarms(self) -> Iterator[None]:
        """Make `receive` raise `Alarm` in this context instead of waiting, once a peer has raised an alarm."""
        before, self._heeds_alarms = self._heeds_alarms, True
        try:
            yield
        finally:
            self._heeds_alarms = before

    def give_up(self) -> None:
        """Make `receive` stop waiting for any peer. This may be called from any thread."""
        for peer in self.settings.peers:
            self._lose(peer, ConnectionAbortedError("the run has failed"))

    def _sort_next(self) -> None:
        peer, message, aside, arrived_at = self._inbox.get()
        if isinstance(message, Exception):
            self._lost.setdefault(peer, message)
            return
        try:
            key, value = decode(message, self._beside(peer, message, aside))
            self._arrived[peer, key] = value, arrived_at
        except MalformedMessage as error:
            self._lost.setdefault(peer, error)

    @abstractmethod
    def close(self) -> None:
        """Close the connections. This is called once every worker has received all that it needs."""

    @abstractmethod
    def _transmit(self, peer: int, message: Bytes, aside: Sequence[Tensor]) -> None: ...

    def _carries(self, peer: int, tensor: Tensor) -> bool:
        """Return whether the tensor travels beside its message, straight to the peer's device."""
        return False

    def _beside(self, peer: int, message: Bytes, aside: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the tensors that travel beside this message."""
        return aside

    def _deliver(self, peer: int, message: Bytes, aside: Sequence[Tensor] = ()) -> None:
        self._inbox.put((peer, message, aside, time.perf_counter()))

    def _lose(self, peer: int, reason: Exception) -> None:
        self._inbox.put((peer, reason, (), 0.0))

    def _keep_doing(self, peer: int, work: Callable[[], None]) -> None:
        """Repeat a backend's blocking call in a thread until it fails, and then count the peer as lost."""

        def repeat() -> None:
            try:
                while True:
                    work()
            except Exception as error:
                self._lose(peer, error)

        in_a_thread(repeat)


class _NoPeers(Link):
    def _transmit(self, peer: int, message: Bytes, aside: Sequence[Tensor]) -> None:
        raise AssertionError("a lone worker has nobody to send to")

    def close(self) -> None:
        pass


def before_devices(backend: str) -> None:
    if backend == "nccl":
        # Loading a kernel at its first use waits for the whole GPU, and so for NCCL's kernels, which wait for peers.
        os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")


def open_link(settings: LinkSettings) -> Link:
    """Connect to the peers. Import only the chosen backend, since torch may lack RPC and gRPC is slow to load."""
    # Without these, torch listens on whatever the host's name resolves to, often 127.0.1.1.
    os.environ.update(dict.fromkeys(INTERFACE_VARIABLES, settings.interface))
    if settings.workers == 1:
        return _NoPeers(settings)
    return importlib.import_module(f"stagewise.transport.{settings.backend.kind}").connect(settings)
