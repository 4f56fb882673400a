"""Sessions over gRPC streams with mutual TLS.

A stream names whom it is for. A server also passes streams on to the workers behind it, which is how one port serves
them all; the session then runs from end to end.
"""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

from stagewise.common.threads import in_a_thread
from stagewise.errors import StagewiseError
from stagewise.net import diagnosis, tcp
from stagewise.net.addresses import family_of, show_endpoint
from stagewise.net.channel import MAX_CONTROL_BYTES, MAX_MESSAGE_BYTES, Channel, ChannelClosed, ping_interval
from stagewise.net.diagnosis import DialError
from stagewise.net.session import CHUNK_BYTES, HEADER, Session
from stagewise.net.tls import SERVER_NAME, Credentials, why_handshake_failed

# gRPC reads these as it loads. Forked data loaders never use it, and refused handshakes are not news.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
import grpc

CONTROL = "control"
_METHOD = "/stagewise.v1.Link/Stream"
_FIRST_ANSWER_SECONDS = 15.0
_BIND_TRIES = 20
# Together, these take longer than a live dialer needs to connect again.
_KNOCKS, _KNOCK_SECONDS = 24, 0.25
_OPTIONS = [
    ("grpc.max_receive_message_length", CHUNK_BYTES + HEADER.size),
    ("grpc.so_reuseport", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
]
_CAUSES = {
    grpc.StatusCode.NOT_FOUND: diagnosis.NOT_THERE,
    grpc.StatusCode.UNIMPLEMENTED: diagnosis.OTHER_VERSION,
}


def _limit(name: str) -> int:
    return MAX_CONTROL_BYTES if name == CONTROL else MAX_MESSAGE_BYTES


class SecureListener:
    """A gRPC server that accepts channels from holders of the key, or relays them to a worker behind it."""

    def __init__(
        self,
        credentials: Credentials,
        name: str,
        accept: Callable[[Channel], None],
        patience: float | None = None,
        knocks: bool = False,
    ) -> None:
        """With `knocks`, a dead peer is told from a cut link, as `_has_died` describes."""
        self._knocks = knocks
        self.relays: dict[str, tcp.Endpoint] = {}  # by name, where to pass streams on to
        self._credentials, self._name, self._accept, self._patience = credentials, name, accept, patience
        self._sessions: dict[str, Session] = {}
        self._lock = threading.Lock()
        service, method = _METHOD[1:].split("/")
        handler = grpc.method_handlers_generic_handler(
            service, {method: grpc.stream_stream_rpc_method_handler(self._stream)}
        )
        self._server = grpc.server(ThreadPoolExecutor(max_workers=1024), handlers=[handler], options=_OPTIONS)

    def open(self, addresses: Sequence[str], ports: Sequence[int]) -> int:
        pem = self._credentials
        tls = grpc.ssl_server_credentials([(pem.private_key, pem.certificate)], pem.authority, require_client_auth=True)
        for _ in range(_BIND_TRIES):
            # gRPC cannot give a port back, so plain sockets look for a free one.
            trial = tcp.bind_all(addresses, ports)
            endpoints = [listening.getsockname()[:2] for listening in trial]
            for listening in trial:
                listening.close()
            try:
                for address, port in endpoints:
                    self._server.add_secure_port(show_endpoint(address, port), tls)
            except RuntimeError:  # most likely, another process took it in between
                time.sleep(secrets.randbelow(50) / 1000)
                continue
            self._server.start()
            return port
        raise StagewiseError(
            f"gRPC cannot listen on {show_endpoint(address, port)}, though that port is free. Choose another address "
            "with interface.name or interface.family, or another port with backend.ports."
        )

    def keep_only(self, addresses: Iterable[str]) -> None:
        """Do nothing, since gRPC cannot close single addresses. Each of them still needs the key."""

    def close(self) -> None:
        self._server.stop(grace=None).wait(2)

    def _stream(self, frames: Iterator[bytes], context: Any) -> Iterator[bytes]:
        labels = dict(context.invocation_metadata())
        name = labels.get("to", "")
        if name in self.relays:
            yield from self._relay(self.relays[name], frames, context, labels)
            return
        session = self._session(labels) if name == self._name else None
        if session is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "no such session")
            return
        outgoing = session.new_connection()
        in_a_thread(self._listen_to, frames, session, context.peer())
        yield from outgoing

    def _listen_to(self, frames: Iterator[bytes], session: Session, peer: str) -> None:
        _feed(frames, session)
        address, _, port = unquote(peer).partition(":")[2].rpartition(":")
        if self._knocks and _has_died(session, address.strip("[]"), int(port)):
            session.end(ChannelClosed())

    def _session(self, labels: dict[str, str]) -> Session | None:
        identity = labels.get("session", "")
        with self._lock:
            self._sessions = {key: session for key, session in self._sessions.items() if not session.ended}
            if identity not in self._sessions and labels.get("new") == "yes":
                self._sessions[identity] = Session(self._patience, float(labels["ping"]), _limit(self._name))
                self._accept(self._sessions[identity])
            return self._sessions.get(identity)

    def _relay(
        self, to: tcp.Endpoint, frames: Iterator[bytes], context: Any, labels: dict[str, str]
    ) -> Iterator[bytes]:
        def until_broken() -> Iterator[bytes]:
            with contextlib.suppress(grpc.RpcError):
                yield from frames

        passed_on = {key: labels[key] for key in ("to", "session", "new", "ping")}
        with _open_stream(*to, self._credentials, until_broken(), passed_on) as call:
            context.add_callback(call.cancel)
            try:
                yield from call
            except grpc.RpcError as error:
                context.abort(error.code(), "the worker's stream ended")


def _feed(frames: Iterable[bytes], session: Session) -> None:
    with contextlib.suppress(grpc.RpcError):
        for frame in frames:
            session.accept(frame)


def _has_died(session: Session, address: str, port: int) -> bool:
    """Tell whether the host of a peer whose stream has ended keeps refusing this port, while the peer is not heard.

    The link then works in both directions, so a live peer would be back. A router or a tunnel might refuse in the
    host's place, so this holds only on a network that the hosts share.
    """
    heard = session.frames_heard
    for _ in range(_KNOCKS):
        if session.ended or _knock(address, port, _KNOCK_SECONDS) != diagnosis.REFUSED:
            return False
        time.sleep(_KNOCK_SECONDS)
        if session.frames_heard != heard:
            return False
    return True


def _knock(address: str, port: int, seconds: float) -> str | None:
    """Return why the port does not answer, or None if it does."""
    try:
        tcp.connect(address, port, seconds).close()
    except DialError as error:
        return error.cause
    return None


@contextlib.contextmanager
def _open_stream(
    address: str, port: int, credentials: Credentials, frames: Iterator[bytes], labels: dict[str, str]
) -> Iterator[Any]:
    tls = grpc.ssl_channel_credentials(credentials.authority, credentials.private_key, credentials.certificate)
    options = [*_OPTIONS, ("grpc.ssl_target_name_override", SERVER_NAME)]
    with grpc.secure_channel(f"{family_of(address)}:{show_endpoint(address, port)}", tls, options) as channel:
        stream: Any = channel.stream_stream(_METHOD)
        yield stream(frames, metadata=tuple(labels.items()))


def dial(
    address: str,
    port: int,
    credentials: Credentials,
    name: str,
    heartbeat: float,
    busy_peer: bool = False,
    knocks: bool = False,
) -> Channel:
    """Open a session that reconnects by itself until it has heard nothing for `heartbeat` seconds.

    A `busy_peer` is a worker, which a long computation can silence. It is lost only if its port is gone too.
    With `knocks`, a dead peer is told from a cut link, as `_has_died` describes.
    """
    tcp.connect(address, port).close()
    dialer = _Dialer(address, port, credentials, name, heartbeat, busy_peer)
    in_a_thread(dialer.run, knocks)
    while not dialer.session.frames_heard:
        if dialer.session.ended:
            raise DialError(dialer.cause or why_handshake_failed(address, port, credentials))
        time.sleep(0.005)
    return dialer.session


class _Dialer:
    def __init__(
        self, address: str, port: int, credentials: Credentials, name: str, heartbeat: float, busy_peer: bool
    ) -> None:
        self.session = Session(None if busy_peer else heartbeat, ping_interval(heartbeat), _limit(name))
        self.cause: str | None = None
        self._endpoint, self._credentials, self._heartbeat = (address, port), credentials, heartbeat
        self._labels = {"to": name, "session": secrets.token_hex(16), "ping": str(ping_interval(heartbeat))}

    def run(self, knocks: bool) -> None:
        session = self.session
        self._connect_once(new=True)
        while not session.ended:
            if not session.frames_heard or self.cause:
                session.end(ChannelClosed("it no longer knows this connection"))
            elif time.monotonic() - session.last_heard > self._heartbeat and _knock(*self._endpoint, seconds=2):
                session.end(ChannelClosed.after_silence(self._heartbeat))
            elif knocks and _has_died(session, *self._endpoint):
                session.end(ChannelClosed())
            else:
                time.sleep(0.1)
                self._connect_once(new=False)

    def _connect_once(self, new: bool) -> None:
        # After a cut, TCP may back off for longer than the cut lasted; a new connection does not.
        stall = _FIRST_ANSWER_SECONDS if new else min(max(self._heartbeat / 10, 1.0), 4.0)
        session, began = self.session, time.monotonic()
        labels = {**self._labels, "new": "yes" if new else "no"}
        with _open_stream(*self._endpoint, self._credentials, session.new_connection(), labels) as call:
            reader = in_a_thread(_feed, call, session)
            while reader.is_alive() and time.monotonic() - max(began, session.last_heard) < stall:
                reader.join(0.25)
                if session.frames_heard:
                    stall = min(stall, max(self._heartbeat / 10, 1.0))
            call.cancel()
            reader.join()
            self.cause = _CAUSES.get(call.code())
