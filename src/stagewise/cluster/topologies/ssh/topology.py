"""Starts the hosts of topology=ssh, gives them their workers, and starts a lost one again."""

import contextlib
import dataclasses
import functools
import itertools
import socket
import time
from collections.abc import Mapping

from stagewise.cluster.hosts import Host, HostPool
from stagewise.cluster.imports import Imports
from stagewise.cluster.job import Job
from stagewise.cluster.network import HostAddress
from stagewise.cluster.topologies.base import HostsGone, Topology, naming_hosts
from stagewise.cluster.topologies.ssh import files
from stagewise.cluster.topologies.ssh.packages import Packages
from stagewise.cluster.topologies.ssh.preparation import Payload
from stagewise.cluster.topologies.ssh.remote import Remote
from stagewise.cluster.topologies.ssh.routes import Routes
from stagewise.cluster.topologies.ssh.sharing import count_gpus, workers_per_host
from stagewise.cluster.topologies.ssh.shipment import Shipment
from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError, counted, listing
from stagewise.messages import protocol
from stagewise.messages.events import Detail, Events
from stagewise.net.keys import new_key
from stagewise.net.multiplexer import Entrances
from stagewise.net.tcp import Endpoint
from stagewise.planning.plan import Plan
from stagewise.storage.result import RunResult

_LONGEST_PAUSE_SECONDS = 10.0
_FAREWELL_SECONDS = 3.0
_IMPORT_ADVICE = "\nIf that is a file of your own, add it to what the run sends: 'topology.sync=[PATH]'."


class Ssh(Topology):
    """The topology of topology=ssh. It knows each host by its entry in `topology.hosts`."""

    def __init__(self, job: Job, events: Events) -> None:
        self._job, self._spec, self._events = job, job.spec, events
        self._names = job.spec.topology.hosts[: job.spec.partition.workers - 1]
        self._remotes: dict[str, Remote] = {}
        self._ranks: dict[str, tuple[int, ...]] = {}
        self._is_complete = False  # all have been reached once
        self._entrances = Entrances(self._carry)
        self._routes: Routes | None = None
        self._routes_told = ""

    def open(self, pool: HostPool) -> None:
        spec, key = self._spec, new_key()
        pool.add_own_host([0], key)
        if unused := spec.topology.hosts[len(self._names) :]:
            self._events.warn(
                f"The partition has {counted(spec.partition.workers, 'worker')}, so none is left for "
                f"{listing(unused)}. partition.stages={len(spec.topology.hosts) + 1} would use every host."
            )
        if not self._names:
            return
        has_spare_workers = spec.partition.workers > len(self._names) + 1
        wants_gpus = has_spare_workers and set(spec.partition.devices) != {"cpu"}
        self._order = protocol.Serve(spec.interface, spec.timeouts.heartbeat, wants_gpus, key)
        self._payload = self._pack()
        for name in self._names:
            self._start(pool, name)

    def _pack(self) -> Payload:
        imports = Imports(self._spec)
        packages = Packages(self._spec, imports.packages)
        self._shipment = Shipment(self._job, imports.files, self._events)
        return Payload(files.library(), self._shipment.tree, packages, self._spec.topology.python)

    def _start(self, pool: HostPool, name: str) -> None:
        def tell(text: str) -> None:
            pool.call_soon(functools.partial(self._events.note, text))

        def fail_early() -> None:
            """Raise a host's error at once, so that the user need not wait while worker 0 downloads a model."""
            if not self._is_complete and (error := self._remotes[name].error):
                raise error

        on_settled = functools.partial(pool.call_soon, fail_early)
        seconds = self._spec.timeouts.join
        self._remotes[name] = Remote(name, self._payload, self._order, seconds, self._dial, tell, on_settled)

    def gather(self, pool: HostPool, is_restart: bool) -> None:
        if self._is_complete:
            self._await_lost(pool)
        elif self._names:
            self._shipment.release_after_inspection(pool)
            self._await_all(pool)

    def _await_all(self, pool: HostPool) -> None:
        """Wait for all hosts with no deadline: each setup step has its own, and building a Python may take long."""
        while not all(remote.session for remote in self._remotes.values()):
            if error := next((remote.error for remote in self._remotes.values() if remote.error), None):
                raise error
            pool.pump(1.0)
        servings = [remote.session.serving for remote in self._remotes.values() if remote.session]
        hosts = [pool.host_of(0).info, *(serving.host for serving in servings)]
        gpus = [count_gpus() if self._order.wants_gpus else 0, *(serving.gpus for serving in servings)]
        starts = [0, *itertools.accumulate(workers_per_host(self._spec.partition.workers, hosts, gpus))]
        local_ranks, *others = (tuple(range(*bounds)) for bounds in itertools.pairwise(starts))
        pool.reassign({pool.host_of(0): local_ranks}, starts[-1])
        self._ranks, self._is_complete = dict(zip(self._names, others, strict=True)), True
        for name in self._names:
            self._admit(pool, name)

    def _admit(self, pool: HostPool, name: str) -> None:
        session = self._remotes[name].session
        assert session
        info = dataclasses.replace(session.serving.host, name=name)
        heard = self._remotes[name].login.last_heard  # control messages may queue behind the tunnels' traffic
        pool.admit(Host(session.connection, self._ranks[name], info, import_advice=_IMPORT_ADVICE, last_heard=heard))

    def _await_lost(self, pool: HostPool) -> None:
        seconds, began = self._spec.timeouts.for_rejoining, time.monotonic()
        retry_at = dict.fromkeys(self._lost(pool), began)
        if retry_at:
            self._events.note(f"Trying for {seconds:g} s (timeouts.rejoin) to start {listing(retry_at)} again.")
        for name in retry_at:
            self._stop(name)
        causes: dict[str, StagewiseError] = {}
        while lost := self._lost(pool):
            now = time.monotonic()
            # A host that has accepted the login counts as back, however long it then takes to start.
            if now >= began + seconds and not any(self._is_starting(name) for name in lost):
                for name in lost:
                    self._stop(name)
                    self._events.emit(Detail(str(causes.get(name, f"{name} did not answer"))))
                raise HostsGone(lost, seconds)
            for name in lost:
                if (remote := self._remotes.get(name)) is None:
                    if retry_at[name] <= now < began + seconds:
                        self._start(pool, name)
                elif remote.session:
                    self._admit(pool, name)
                elif remote.error:
                    causes[name] = remote.error
                    self._stop(name)
                    retry_at[name] = now + min(1 + (now - began) / 4, _LONGEST_PAUSE_SECONDS)
            pool.pump(0.1)

    def _lost(self, pool: HostPool) -> list[str]:
        missing = pool.missing()
        return [name for name, ranks in self._ranks.items() if ranks[0] in missing]

    def _is_starting(self, name: str) -> bool:
        return name in self._remotes and self._remotes[name].is_logged_in and not self._remotes[name].error

    def _stop(self, name: str, linger: float = 0.0) -> None:
        if remote := self._remotes.pop(name, None):
            remote.close(linger)
            for line in remote.login.output:
                self._events.emit(Detail(f"ssh {name}: {line}"))

    def renumber(self, new_ranks: Mapping[int, int]) -> list[str]:
        self._ranks = {
            name: tuple(new_ranks[rank] for rank in ranks)
            for name, ranks in self._ranks.items()
            if ranks[0] in new_ranks
        }
        self._names = tuple(self._ranks)
        return naming_hosts(self._spec.topology, self._names)

    def addresses(self, pool: HostPool, spec: Spec, plan: Plan) -> dict[Host, HostAddress]:
        remotes = {pool.host_of(ranks[0]): self._remotes[name] for name, ranks in self._ranks.items()}
        sessions = {host: remote.session for host, remote in remotes.items() if remote.session}
        self._routes = Routes(pool, spec, plan, sessions, self._entrances)
        if sessions and str(self._routes) != self._routes_told:
            self._routes_told = str(self._routes)
            self._events.note(self._routes_told)
        return self._routes.addresses

    def gateways(self, rank: int) -> dict[int, Endpoint]:
        return self._routes.gateways(rank) if self._routes else {}

    def _dial(self, rank: int) -> socket.socket:
        """Return a socket to the worker `rank`, for a worker on another host."""
        near_end, tunnel_end = socket.socketpair()
        self._carry(tunnel_end, rank)
        return near_end

    def _carry(self, connected: socket.socket, rank: int) -> None:
        remote = next((self._remotes.get(name) for name, ranks in self._ranks.items() if rank in ranks), None)
        if remote and remote.session:
            remote.session.tunnel.carry(connected, rank)
        else:
            connected.close()

    def close(self, pool: HostPool, result: RunResult) -> None:
        with contextlib.closing(self._entrances):
            super().close(pool, result)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for name in list(self._remotes):
            self._stop(name, max(0.0, deadline - time.monotonic()))
