"""A worker's line to the coordinator, through the agent on its host."""

import itertools
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from collections import defaultdict
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.net.channel import ChannelClosed, SocketChannel
from stagewise.net.connection import Message, pack, unpack
from stagewise.tracebacks import user_frames


class Stopped(Exception):
    """The run ends early, but what it learned is saved. With a message, it counts as failed."""


class Control:
    def __init__(self, connected: socket.socket) -> None:
        self.rank: int | None = None  # once the work has started
        self.stop_requested = False
        self.waiting_for: int | None = None
        self.orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.checkpoints: queue.SimpleQueue[str] = queue.SimpleQueue()  # paths of those that are complete
        self._channel = SocketChannel(connected)
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._replies: defaultdict[int, queue.SimpleQueue[Message]] = defaultdict(queue.SimpleQueue)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        data = pack({"kind": kind, **fields})
        with self._sending:
            self._channel.send(data)

    def ask(self, kind: str, **fields: Any) -> Message:
        number = next(self._numbers)
        replies = self._replies[number]
        self.send(kind, request=number, **fields)
        reply = replies.get()
        del self._replies[number]
        if "error" in reply:
            raise StagewiseError(reply["error"])
        return reply

    def post(self, key: str, value: bytes) -> bytes:
        return self.ask("post", key=key, blob=value)["blob"]

    def read(self, key: str) -> bytes:
        return self.ask("look_up", key=key)["blob"]

    def report_signal(self, number: int, _: object) -> None:
        """From a new thread: the handler may have interrupted a `send`."""
        fields = {"name": signal.Signals(number).name}
        threading.Thread(target=self.send, args=("signal",), kwargs=fields, daemon=True).start()

    def _listen(self) -> None:
        try:
            while True:
                if data := self._channel.receive():
                    self._handle(unpack(data))
        except ChannelClosed:
            os.killpg(0, signal.SIGKILL)  # an orphan takes its data loaders with it

    def _handle(self, message: Message) -> None:
        if message["kind"] == "reply":
            self._replies[message["request"]].put(message)
        elif message["kind"] == "stop":
            self.stop_requested = True
        elif message["kind"] == "checkpointed":
            self.checkpoints.put(message["path"])
        elif message["kind"] == "where":
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            self.send("here", waiting_for=self.waiting_for, frames=user_frames(traceback.extract_stack(frame)))
        else:
            self.orders.put(message)
