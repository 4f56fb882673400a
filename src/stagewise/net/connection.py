"""Control messages on a channel: a JSON object with a "kind", and optionally bytes under "blob"."""

import contextlib
import json
import queue
import struct
import threading
from typing import Any

from stagewise.net.channel import MAX_CONTROL_BYTES, NOT_OUR_PROTOCOL, Channel, ChannelClosed

Message = dict[str, Any]
Inbox = queue.SimpleQueue[tuple["Connection | None", Message]]

_LENGTH = struct.Struct("!I")


def pack(message: Message) -> bytes:
    header = json.dumps({key: value for key, value in message.items() if key != "blob"}).encode()
    return _LENGTH.pack(len(header)) + header + message.get("blob", b"")


def unpack(data: bytes | bytearray) -> Message:
    try:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        if not end <= len(data) <= MAX_CONTROL_BYTES:
            raise ValueError
        message = json.loads(data[_LENGTH.size : end])
        if type(message) is not dict or type(message.get("kind")) is not str:
            raise ValueError
    except (ValueError, RecursionError, struct.error):
        raise ChannelClosed(NOT_OUR_PROTOCOL) from None
    return {**message, "blob": bytes(data[end:])}


def ping_interval(patience: float) -> float:
    return min(1.0, patience / 20)


class Connection:
    """Sends without blocking, and pings while idle. What arrives goes to `inbox`, ending with kind "closed"."""

    def __init__(self, channel: Channel, inbox: Inbox | None = None) -> None:
        self.channel = channel
        self.inbox: Inbox = queue.SimpleQueue() if inbox is None else inbox
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        self.forward({"kind": kind, **fields})

    def forward(self, message: Message) -> None:
        self._outbox.put(pack(message))

    def close(self, linger: float = 0.0) -> None:
        """Waits up to `linger` seconds for what is queued to leave."""
        self._outbox.put(None)
        self._writer.join(linger)
        if self._writer.is_alive():
            self.channel.close()

    def _write(self) -> None:
        with contextlib.suppress(ChannelClosed):
            while True:
                patience = self.channel.patience
                try:
                    data = self._outbox.get(timeout=patience and ping_interval(patience))
                except queue.Empty:
                    data = b""
                if data is None:
                    self.channel.close()
                    return
                self.channel.send(data)

    def _read(self) -> None:
        try:
            while True:
                if data := self.channel.receive():
                    self.inbox.put((self, unpack(data)))
        except ChannelClosed as closed:
            self.inbox.put((self, {"kind": "closed", "reason": str(closed), "silent": closed.silent}))
            self.close()


def next_message(inbox: Inbox, timeout: float | None) -> tuple[Connection | None, Message]:
    """Kind "idle" when nothing came in time."""
    try:
        return inbox.get(timeout=None if timeout is None else max(timeout, 0))
    except queue.Empty:
        return None, {"kind": "idle"}
