"""Many byte streams inside one, as inside an ssh session.

A frame is `stream (i32) | length (u32) | payload`, big-endian. Stream 0 is there from the start. The first frame of any
other has its target's number, and an empty frame ends it. Each end numbers the streams that it opens from 1, and knows
the other end's by their negatives.
"""

import contextlib
import itertools
import os
import queue
import socket
import struct
import threading
from collections.abc import Callable

from stagewise.common.threads import in_a_thread

_HEADER, _TARGET = struct.Struct("!iI"), struct.Struct("!I")
_PIECE_BYTES = 1 << 17


def _write_all(descriptor: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        left = left[os.write(descriptor, left) :]


class Multiplexer:
    """Joins sockets at this end to sockets at the other. `control` is stream 0.

    The streams take turns, and a slow reader holds up no other. Nothing bounds what waits for such a reader, so each
    stream must have its own flow control, as a `Session` has.
    """

    def __init__(
        self,
        reading: int,
        writing: int,
        dial: Callable[[int], socket.socket],
        write: Callable[[int, bytes], None] = _write_all,
    ) -> None:
        """Take over both descriptors. `dial` connects to a target that the other end asks for, or raises OSError."""
        self._dial, self._numbers = dial, itertools.count(1)
        self._streams: dict[int, queue.SimpleQueue[bytes]] = {}
        self._outgoing: queue.Queue[bytes | None] = queue.Queue(maxsize=2)
        self._lock, self._has_ended = threading.Lock(), False
        self.control, inner = socket.socketpair()
        in_a_thread(self._write, writing, write)
        self._attach(0, inner)
        in_a_thread(self._read, reading)

    def carry(self, connected: socket.socket, target: int) -> None:
        """Take over the socket, and join it to `target` at the other end."""
        self._attach(next(self._numbers), connected, _TARGET.pack(target))

    def _attach(self, number: int, connected: socket.socket, opening: bytes = b"") -> None:
        if connected.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.settimeout(None)
        with self._lock:
            if self._has_ended:
                connected.close()
                return
            arrived = self._streams[number] = queue.SimpleQueue()
        in_a_thread(self._serve, number, connected, arrived, opening)

    def _serve(self, number: int, connected: socket.socket, arrived: queue.SimpleQueue[bytes], opening: bytes) -> None:
        with connected:
            delivering = in_a_thread(_deliver, arrived, connected)
            if opening:
                self._send(number, opening)
            with contextlib.suppress(OSError):
                while piece := connected.recv(_PIECE_BYTES):
                    self._send(number, piece)
            self._send(number, b"")
            delivering.join()

    def _send(self, number: int, payload: bytes) -> None:
        while not self._has_ended:
            with contextlib.suppress(queue.Full):
                return self._outgoing.put(_HEADER.pack(number, len(payload)) + payload, timeout=1.0)

    def _write(self, descriptor: int, write: Callable[[int, bytes], None]) -> None:
        with contextlib.suppress(OSError), open(descriptor, "wb", buffering=0):
            while frame := self._outgoing.get():
                write(descriptor, frame)

    def _read(self, descriptor: int) -> None:
        with contextlib.suppress(OSError, struct.error), open(descriptor, "rb") as incoming:
            while True:
                number, length = _HEADER.unpack(incoming.read(_HEADER.size))
                if length > _PIECE_BYTES or len(payload := incoming.read(length)) < length:
                    break
                self._accept(-number, payload)
        with self._lock:
            self._has_ended = True
        for arrived in self._streams.values():
            arrived.put(b"")
        with contextlib.suppress(queue.Full):  # then the writer is about to fail
            self._outgoing.put_nowait(None)

    def _accept(self, number: int, payload: bytes) -> None:
        if arrived := self._streams.get(number):
            arrived.put(payload)
            if not payload:
                del self._streams[number]
        elif payload:
            try:
                connected = self._dial(*_TARGET.unpack(payload))
            except OSError:
                connected, nobody = socket.socketpair()
                nobody.close()
            self._attach(number, connected)


def _deliver(arrived: queue.SimpleQueue[bytes], connected: socket.socket) -> None:
    while piece := arrived.get():
        with contextlib.suppress(OSError):
            connected.sendall(piece)
    with contextlib.suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)


class Entrances:
    """A loopback port for each target. Whatever connects to it is handed to `carry`."""

    def __init__(self, carry: Callable[[socket.socket, int], None]) -> None:
        self._carry = carry
        self._listening: dict[int, socket.socket] = {}

    def port_for(self, target: int) -> int:
        if target not in self._listening:
            self._listening[target] = socket.create_server(("127.0.0.1", 0))
            in_a_thread(self._serve, self._listening[target], target)
        return self._listening[target].getsockname()[1]

    def _serve(self, listening: socket.socket, target: int) -> None:
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(ConnectionAbortedError):
                    self._carry(listening.accept()[0], target)

    def close(self) -> None:
        for listening in self._listening.values():
            with contextlib.suppress(OSError):
                listening.shutdown(socket.SHUT_RDWR)
            listening.close()
