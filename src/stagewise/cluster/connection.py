"""Control messages on a channel, and the notices that reach a process's inbox beside them."""

import contextlib
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass

from stagewise.common.threads import in_a_thread
from stagewise.messages.protocol import Message, ProtocolError, rejection
from stagewise.messages.wire import pack, unpack
from stagewise.net.channel import Channel, ChannelClosed, ping_interval

# A signal that lands just before a wait, or on another thread, does not end it, and its handler runs only afterwards.
_LONGEST_SLEEP_SECONDS = 0.1


@dataclass(frozen=True)
class Closed:
    """The last item that a connection delivers, with the cause of its end."""

    cause: ChannelClosed


@dataclass(frozen=True)
class OwnSignal:
    name: str


@dataclass(frozen=True)
class Abort:
    """An agent is to kill its workers and return at once."""


@dataclass(frozen=True)
class Call:
    """Work that another thread leaves to the one that reads the inbox."""

    work: Callable[[], None]


Arrival = Message | Closed | OwnSignal | Abort | Call
Inbox = queue.SimpleQueue[tuple["Connection | None", Arrival]]


class Connection:
    """Sends messages without blocking, and pings while it is idle. What arrives is checked, and put into `inbox`."""

    def __init__(self, channel: Channel, inbox: Inbox | None = None) -> None:
        self.channel = channel
        self.inbox: Inbox = queue.SimpleQueue() if inbox is None else inbox
        self._delivering = threading.Lock()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writer = in_a_thread(self._write)
        in_a_thread(self._read)

    def send(self, message: Message) -> None:
        self._outbox.put(pack(message))

    def deliver_to(self, inbox: Inbox) -> None:
        """Switch to another inbox, and move along what has arrived but has not been taken."""
        with self._delivering:
            while self.inbox is not inbox and not self.inbox.empty():
                inbox.put(self.inbox.get())
            self.inbox = inbox

    def close(self, linger: float = 0.0) -> None:
        """Close the channel, after waiting up to `linger` seconds for queued messages to be sent."""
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
                    self._deliver(unpack(data))
        except ProtocolError as error:
            self.send(rejection(error))  # else the other end would take this for a lost host
            self.close(linger=1.0)
            self._deliver(Closed(error))
        except ChannelClosed as closed:
            self._deliver(Closed(closed))
            self.close()

    def _deliver(self, arrival: Arrival) -> None:
        with self._delivering:
            self.inbox.put((self, arrival))


def next_arrival(inbox: Inbox, seconds: float) -> tuple[Connection | None, Arrival | None]:
    """Return the next sender and arrival, or two Nones. This may give up before `seconds`, so call it in a loop."""
    try:
        return inbox.get(timeout=min(max(seconds, 0), _LONGEST_SLEEP_SECONDS))
    except queue.Empty:
        return None, None
