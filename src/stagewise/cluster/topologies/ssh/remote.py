"""One try at reaching a host, in a thread of its own, and the connection that comes of it."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass

from stagewise.cluster.connection import Closed, Connection
from stagewise.cluster.rendezvous.handshake import first_arrival
from stagewise.cluster.topologies.ssh.client import Login
from stagewise.cluster.topologies.ssh.preparation import Payload, Preparation
from stagewise.common.threads import in_a_thread
from stagewise.errors import StagewiseError
from stagewise.messages import protocol
from stagewise.net.addresses import resolve
from stagewise.net.channel import SocketChannel
from stagewise.net.multiplexer import Multiplexer


@dataclass(frozen=True)
class Session:
    connection: Connection
    tunnel: Multiplexer
    serving: protocol.Serving
    dialled: list[str]  # the addresses of the name that ssh connects to; none behind a jump host


class Remote:
    """One login, which ends with a `session` or an `error` and calls `on_settled`. Callbacks run in other threads."""

    def __init__(
        self,
        host: str,
        payload: Payload,
        order: protocol.Serve,
        seconds: float,
        dial: Callable[[int], socket.socket],
        tell: Callable[[str], None],
        on_settled: Callable[[], None],
    ) -> None:
        """Start to log in. The agent has `seconds` to start. `dial` connects this host's workers to others."""
        self.session: Session | None = None
        self.error: StagewiseError | None = None
        self.is_logged_in = False
        self.login = Login(host, order.heartbeat)
        self._preparation = Preparation(self.login, payload, order.heartbeat, tell)
        self._order, self._seconds, self._dial, self._on_settled = order, seconds, dial, on_settled
        in_a_thread(self._run)

    def _run(self) -> None:
        try:
            self._preparation.log_in()
            self.is_logged_in = True
            self._preparation.start_agent()
            self.session = self._greet()
        except Exception as error:  # the host's answers may be anything
            self.error = error if isinstance(error, StagewiseError) else self._preparation.ended_early(repr(error))
            self.login.close()
        self._on_settled()

    def _greet(self) -> Session:
        stream = self.login.stream.fileno()
        tunnel = Multiplexer(os.dup(stream), os.dup(stream), self._dial)
        connection = Connection(SocketChannel(tunnel.control, self._seconds))
        connection.send(self._order)
        name = self.login.config.dialled_name
        dialled = resolve(name) if name else []
        answer = first_arrival(connection, self._seconds)
        if not isinstance(answer, protocol.Serving):
            connection.close()
            late = f"it did not start within {self._seconds:g} s (timeouts.join)"
            raise self._preparation.ended_early(answer.cause if isinstance(answer, Closed) else late)
        connection.channel.patience = self._order.heartbeat
        return Session(connection, tunnel, answer, dialled)

    def close(self, linger: float = 0.0) -> None:
        self.login.close(linger if self.session else 0.0)
