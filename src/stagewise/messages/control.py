"""A worker's line to the coordinator, through the agent on its host."""

import dataclasses
import itertools
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable

from stagewise.common.threads import in_a_thread
from stagewise.common.tracebacks import user_frames
from stagewise.messages import protocol, wire
from stagewise.net.channel import ChannelClosed, SocketChannel


class Stopped(Exception):
    """The action ends early, but what it learned is saved. With a message, it counts as failed."""

    def __init__(self, error: str = "", culprit: int | None = None) -> None:
        super().__init__(error)
        self.culprit = culprit  # the worker that had the error


class Control:
    """Sends the worker's messages, and listens in a thread of its own, so that a busy worker still answers."""

    def __init__(self, connected: socket.socket) -> None:
        self.stop_requested = False
        self.waiting_for: int | None = None  # the peer, while the worker waits for one
        self.orders: queue.SimpleQueue[protocol.Message] = queue.SimpleQueue()  # for the main thread
        self.checkpoints: queue.SimpleQueue[tuple[str, float]] = queue.SimpleQueue()  # complete ones, and since when
        self.interrupt: Callable[[protocol.Conclude], None] = lambda _: None  # called in the listening thread
        self._channel = SocketChannel(connected)
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._replies: defaultdict[int, queue.SimpleQueue[bytes]] = defaultdict(queue.SimpleQueue)
        in_a_thread(self._listen)

    def send(self, message: protocol.ToCoordinator) -> None:
        data = wire.pack(message)
        with self._sending:
            self._channel.send(data)

    def ask(self, request: protocol.Request) -> bytes:
        number = next(self._numbers)
        replies = self._replies[number]
        self.send(dataclasses.replace(request, number=number))
        reply = replies.get()
        del self._replies[number]
        return reply

    def post(self, key: str, value: bytes) -> bytes:
        return self.ask(protocol.Post(key, value))

    def read(self, key: str) -> bytes:
        return self.ask(protocol.LookUp(key))

    def report_signal(self, number: int, _: object) -> None:
        """Report a signal from a new thread, since the handler may have interrupted a `send`."""
        in_a_thread(self.send, protocol.Signal(signal.Signals(number).name))

    def _listen(self) -> None:
        while True:
            try:
                if data := self._channel.receive():
                    self._handle(wire.unpack(data))
            except protocol.ProtocolError as error:
                self.send(protocol.rejection(error))
            except ChannelClosed:
                os.killpg(0, signal.SIGKILL)  # an orphan takes its data loaders with it

    def _handle(self, message: protocol.Message) -> None:
        match message:
            case protocol.Reply():
                self._replies[message.number].put(message.blob)
            case protocol.Stop():
                self.stop_requested = True
            case protocol.Checkpointed():
                self.checkpoints.put((message.path, time.monotonic()))
            case protocol.Conclude(at_once=True):
                self.stop_requested = True
                self.orders.put(message)
                self.interrupt(message)
            case protocol.Where():
                frame = sys._current_frames()[threading.main_thread().ident or 0]
                self.send(protocol.Here(self.waiting_for, user_frames(traceback.extract_stack(frame))))
            case _:
                self.orders.put(message)
