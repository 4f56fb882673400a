"""Plain TCP: listening on chosen addresses, and trying many endpoints at once."""

import contextlib
import errno
import selectors
import socket
import time
from collections.abc import Callable, Iterable, Sequence

from stagewise.common.threads import in_a_thread
from stagewise.errors import StagewiseError, listing
from stagewise.net.addresses import FAMILIES, family_of
from stagewise.net.channel import Channel, SocketChannel
from stagewise.net.diagnosis import FILTERED, DialError, cause_of

Endpoint = tuple[str, int]
CONNECT_SECONDS = 4.0


def bind_all(addresses: Sequence[str], ports: Sequence[int]) -> list[socket.socket]:
    """Return listening sockets on the first of `ports` that is free on all the addresses that can be bound."""
    for port in ports:
        bound: list[socket.socket] = []
        for address in addresses:
            try:
                bound.append(socket.create_server((address, port), family=FAMILIES[family_of(address)], backlog=512))
                port = bound[-1].getsockname()[1]
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    break
        else:
            if bound:
                return bound
        for listening in bound:
            listening.close()
    raise StagewiseError(
        f"{socket.gethostname()} cannot listen on port {listing(ports, most=10)}: in use, or not allowed. Choose "
        "another with topology.master=HOST:PORT, topology.port (cloud), or a wider backend.ports."
    )


class Listener:
    """Accepts plain TCP connections on several addresses, and hands each on as a channel."""

    def __init__(self, accept: Callable[[Channel], None], patience: float) -> None:
        self._accept, self._patience = accept, patience
        self._sockets: list[socket.socket] = []

    def open(self, addresses: Sequence[str], ports: Sequence[int]) -> int:
        self._sockets = bind_all(addresses, ports)
        for listening in self._sockets:
            in_a_thread(self._serve, listening)
        return self._sockets[0].getsockname()[1]

    def _serve(self, listening: socket.socket) -> None:
        while listening.fileno() >= 0:
            try:
                self._accept(SocketChannel(listening.accept()[0], self._patience))
            except OSError:
                time.sleep(0.05)

    def keep_only(self, addresses: Iterable[str]) -> None:
        kept = set(addresses)
        for listening in [bound for bound in self._sockets if bound.getsockname()[0] not in kept]:
            self._sockets.remove(listening)
            with contextlib.suppress(OSError):
                listening.shutdown(socket.SHUT_RDWR)
            listening.close()

    def close(self) -> None:
        self.keep_only([])


def connect_many(
    endpoints: Sequence[Endpoint], seconds: float, first: bool = False
) -> dict[Endpoint, socket.socket | str]:
    """Return a socket or a cause of failure for each endpoint. With `first`, wait only briefly once one answers."""
    results: dict[Endpoint, socket.socket | str] = dict.fromkeys(endpoints, FILTERED)
    deadline = time.monotonic() + seconds
    with selectors.DefaultSelector() as selector:
        for endpoint in results:
            attempt = None
            try:
                attempt = socket.socket(FAMILIES[family_of(endpoint[0])])
                attempt.setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    attempt.connect(endpoint)
                selector.register(attempt, selectors.EVENT_WRITE, (endpoint, attempt))
            except OSError as error:
                results[endpoint] = cause_of(error.errno)
                if attempt:
                    attempt.close()
        while selector.get_map() and (ready := selector.select(max(0, deadline - time.monotonic()))):
            for key, _ in ready:
                endpoint, attempt = key.data
                selector.unregister(attempt)
                if number := attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    results[endpoint] = cause_of(number)
                    attempt.close()
                else:
                    results[endpoint] = attempt
                    deadline = min(deadline, time.monotonic() + 0.1) if first else deadline
        for key in list(selector.get_map().values()):
            key.data[1].close()
    return results


def connect(address: str, port: int, seconds: float = CONNECT_SECONDS) -> socket.socket:
    result = connect_many([(address, port)], seconds)[address, port]
    if isinstance(result, str):
        raise DialError(result)
    return result
