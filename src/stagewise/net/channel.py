"""An ordered, reliable stream of byte messages, and its form on a plain socket."""

import contextlib
import selectors
import socket
import struct
import time
from typing import Protocol

MAX_MESSAGE_BYTES = 8 << 30
MAX_CONTROL_BYTES = 64 << 20
_LENGTH = struct.Struct("!I")


class ChannelClosed(Exception):
    def __init__(self, reason: str = "its connection closed", silent: bool = False) -> None:
        super().__init__(reason)
        self.silent = silent  # the peer may still be running, behind a cut

    @classmethod
    def after_silence(cls, seconds: float) -> "ChannelClosed":
        return cls(f"it has been silent for {seconds:g} s (timeouts.heartbeat)", silent=True)


class Channel(Protocol):
    """An ordered, reliable stream of byte messages between two processes."""

    patience: float | None  # seconds of silence after which `receive` gives up
    last_heard: float  # when anything last arrived, by `time.monotonic`

    def send(self, message: bytes | memoryview) -> None: ...

    def receive(self) -> bytearray: ...

    def close(self) -> None: ...


class SocketChannel:
    def __init__(self, connected: socket.socket, patience: float | None = None) -> None:
        self.patience = patience
        self.last_heard = time.monotonic()
        self._socket = connected
        self._socket.settimeout(None)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: bytes | memoryview) -> None:
        try:
            self._socket.sendall(_LENGTH.pack(len(message)) + message)
        except OSError:
            raise ChannelClosed from None

    def receive(self) -> bytearray:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > MAX_CONTROL_BYTES:
            raise ChannelClosed("it does not speak stagewise's protocol")
        return self._read(length)

    def _read(self, length: int) -> bytearray:
        data = bytearray()
        try:
            while len(data) < length:
                if self.patience is not None:
                    self._await_data(self.patience)
                if not (piece := self._socket.recv(min(length - len(data), 1 << 20))):
                    raise ChannelClosed
                data += piece
                self.last_heard = time.monotonic()
        except (OSError, ValueError):
            raise ChannelClosed from None
        return data

    def _await_data(self, seconds: float) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            # The second poll covers the case in which this process was suspended, and the peer was not.
            if not selector.select(seconds) and not selector.select(0):
                raise ChannelClosed.after_silence(seconds)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def ping_interval(patience: float) -> float:
    return min(1.0, patience / 20)
