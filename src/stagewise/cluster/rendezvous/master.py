"""Rank 0's side of a rendezvous: it listens, and admits the hosts that belong to this run."""

import contextlib
import functools
import socket
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from stagewise.cluster.connection import Arrival, Connection
from stagewise.cluster.hosts import Host, HostLost, HostPool, Interrupted
from stagewise.cluster.network import public_address_refusal
from stagewise.cluster.rendezvous import handshake
from stagewise.cluster.rendezvous.base import Rendezvous, config_difference, shared_config
from stagewise.cluster.topologies.base import HostsGone, Topology
from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError, listing
from stagewise.messages import protocol
from stagewise.messages.events import Detail, Events
from stagewise.net import addresses, tcp
from stagewise.net.channel import Channel
from stagewise.storage.result import RunResult

if TYPE_CHECKING:
    from stagewise.net import secure

_REMINDER_SECONDS = 10.0
_LATECOMER_SECONDS = 3.0


class Master(Topology):
    """The topology of manual, torchrun and Slurm runs, in the process of rank 0. The other ranks dial it."""

    def __init__(self, spec: Spec, rendezvous: Rendezvous, events: Events) -> None:
        self._spec, self._rendezvous, self._events = spec, rendezvous, events
        self._listener: tcp.Listener | secure.SecureListener | None = None
        self._where = ""
        self._skipped_public: list[str] = []
        self._admitted: dict[int, protocol.Hello] = {}  # each rank's latest
        self._rank_of = {rank: rank for rank in range(spec.partition.workers)}  # by the rank given at the start
        self._heard: set[int] = set()  # also those that were refused
        self._complete = False
        self._error: str | None = None

    def open(self, pool: HostPool) -> None:
        spec = self._spec

        def accept(channel: Channel) -> None:
            Connection(channel, pool.inbox)

        key = b""
        if spec.backend.authenticated:
            from stagewise.net import secure
            from stagewise.net.tls import Credentials

            key = self._rendezvous.keys.make(self._events.note)
            self._listener = secure.SecureListener(
                Credentials(key), secure.CONTROL, accept, spec.timeouts.heartbeat, knocks=True
            )
        else:
            self._listener = tcp.Listener(accept, spec.timeouts.heartbeat)
        pool.greet_strangers_with(functools.partial(self._greet, pool))
        listening_on = self._addresses()
        self._where = f"port {self._listener.open(listening_on, self._rendezvous.ports)} of {listing(listening_on)}"
        self._events.emit(Detail(f"listening on {self._where}"))
        pool.add_own_host([0], key, self._rendezvous.threads)

    def _addresses(self) -> list[str]:
        """Return the addresses to listen on: all at first, since a name may resolve differently for the peers."""
        spec, master = self._spec, self._rendezvous.masters[0]
        local = addresses.local_addresses()
        named = addresses.resolve(master)
        if spec.interface.kind == "loopback" or master == "localhost":
            return [address for address in local if addresses.is_loopback(address)]
        if addresses.is_address(master) and (master in local or addresses.is_loopback(master)):
            local = [master]
        is_elsewhere = named and not any(address in local or addresses.is_loopback(address) for address in named)
        if is_elsewhere and spec.topology.traits.typed_on_each_host:
            text = (
                f"topology.rank=0 must run on topology.master={master} ({named[0]}), but this is "
                f"{socket.gethostname()} ({listing(local)}). Give this host another rank, or name it as the master."
            )
            if not spec.backend.authenticated:
                raise StagewiseError(text)
            self._events.warn(f"{text} Worker 0 waits, in case that address leads here through NAT.")
        if not addresses.is_address(master):
            local += [address for address in addresses.resolve(socket.gethostname()) if address.startswith("127.")]
        if not (spec.backend.authenticated or spec.interface.allow_public):
            self._skipped_public = [address for address in local if addresses.is_public(address)]
            private = [address for address in local if address not in self._skipped_public]
            if (
                self._skipped_public
                and all(map(addresses.is_loopback, private))
                and spec.topology.traits.typed_on_each_host
            ):
                raise public_address_refusal(spec.backend.kind, self._skipped_public[0])
            local = private
        return list(dict.fromkeys(local))

    def _greet(self, pool: HostPool, connection: Connection, hello: Arrival) -> None:
        if (
            not isinstance(hello, protocol.Hello | protocol.OtherVersion)
            or hello.token != self._rendezvous.token
            or hello.rank is None
        ):
            connection.close()
            return
        rank = self._rank_of.get(hello.rank, -1)
        holder = next((host for host in pool.hosts if rank in host.ranks), None)
        self._heard.add(rank)
        if refusal := self._error or self._refusal(hello, holder):
            handshake.refuse(connection, refusal)
            if self._error or self._complete:  # a stray command must not end a run that is under way
                return
            raise StagewiseError(refusal)
        assert isinstance(hello, protocol.Hello)
        handshake.welcome(connection)
        self._admitted[rank] = hello
        pool.admit(Host(connection, (rank,), hello.host))
        if not pool.missing():
            self._rendezvous.keys.close()
        if holder:
            pool.lose(holder, "it gave up its connection and came back", may_return=True)

    def _refusal(self, hello: protocol.Hello | protocol.OtherVersion, holder: Host | None) -> str | None:
        """Return why the host may not join, or None if it may. `holder` is the host that has its rank already."""
        if isinstance(hello, protocol.OtherVersion):
            return handshake.version_mismatch(f"worker {hello.rank}", hello.version, "worker 0")
        who = f"worker {hello.rank} on {hello.host.name}"
        if difference := config_difference(who, hello.config, shared_config(self._spec)):
            return difference
        if hello.rank not in self._rank_of:
            return f"The run has gone on without worker {hello.rank}, which was away for longer than timeouts.rejoin."
        earlier = self._admitted.get(self._rank_of[hello.rank])
        if holder and not (earlier and earlier.identity == hello.identity):
            both = f"{holder.info.name} and {hello.host.name}"
            return f"{both} both have topology.rank={hello.rank}. Give each host its own rank."
        return None

    def gather(self, pool: HostPool, is_restart: bool) -> None:
        may_shrink = self._complete and not self._rendezvous.relaunched
        seconds = self._spec.timeouts.for_rejoining if may_shrink else self._spec.timeouts.join
        began = time.monotonic()
        announced: list[int] = []
        remind_at = began + (_REMINDER_SECONDS if self._rendezvous.quiet else 0)
        while missing := pool.missing():
            now = time.monotonic()
            who = f"worker{'s' * (len(missing) > 1)} {listing(self._as_given(missing))}"
            if now > began + seconds and may_shrink:
                raise HostsGone([self._admitted[rank].host.name for rank in missing], seconds)
            if now > began + seconds:
                raise self._not_joined(f"{who} did not join within {seconds:g} s (timeouts.join).", is_restart)
            if now >= remind_at or (announced and announced != missing):
                self._events.note(f"Waiting for {who} to join ({began + seconds - now:.0f} s left).")
                pool.announce(f"Waiting for {who} to join.")
                announced, remind_at = missing, now + _REMINDER_SECONDS * 3
            pool.pump(min(1.0, began + seconds - now))
        if self._listener and not self._complete:
            self._listener.keep_only(hello.dialed for hello in self._admitted.values())
        self._complete = True

    def _as_given(self, ranks: list[int]) -> list[int]:
        return [given for given, rank in self._rank_of.items() if rank in ranks]

    def renumber(self, new_ranks: Mapping[int, int]) -> list[str]:
        self._rank_of = {given: new_ranks[rank] for given, rank in self._rank_of.items() if rank in new_ranks}
        self._admitted = {new_ranks[rank]: hello for rank, hello in self._admitted.items() if rank in new_ranks}
        self._heard = set(new_ranks.values())
        return []

    def _not_joined(self, text: str, is_restart: bool) -> StagewiseError:
        if is_restart:
            return StagewiseError(f"{text} It was lost in the course of the run.")
        text += f" Worker 0 listened on {self._where}; each missing host says what it met."
        if self._skipped_public:
            text += f"\n{public_address_refusal(self._spec.backend.kind, self._skipped_public[0])}"
        return StagewiseError(text)

    def route_from(self, host: Host) -> str | None:
        """Return this host's address for a remote host, and a remote host's address for workers on this host."""
        remote = {
            rank: hello
            for rank, hello in self._admitted.items()
            if hello.source != hello.dialed and not addresses.is_loopback(hello.dialed)
        }
        outward = next((hello.source for hello in remote.values()), None)
        return remote[host.ranks[0]].dialed if host.ranks[0] in remote else outward

    def can_replace(self, lost: HostLost) -> bool:
        return lost.may_return or not self._rendezvous.relaunched

    def close(self, pool: HostPool, result: RunResult) -> None:
        error = result.error
        self._error = error or "The run has ended."
        # Hosts that are just starting should hear the cause, not wait for timeouts.join.
        deadline = time.monotonic() + _LATECOMER_SECONDS * bool(error and pool.hosts)
        while set(pool.missing()) - self._heard and time.monotonic() < deadline:
            with contextlib.suppress(StagewiseError, Interrupted):
                pool.pump(deadline - time.monotonic())
        super().close(pool, result)
        if self._listener:
            self._listener.close()
