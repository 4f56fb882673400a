"""One try at a run, with fresh workers: from their start until they finish, or one fails."""

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from stagewise.cluster.fleet import Fleet, Host, Interrupted
from stagewise.cluster.network import LinksFailed, Seat, check_links, seat_hosts
from stagewise.cluster.origin import Origin
from stagewise.cluster.services import Services
from stagewise.cluster.topology import Topology
from stagewise.config.schema import Spec
from stagewise.config.typed import convert
from stagewise.errors import Fault, StagewiseError, listing
from stagewise.net.connection import Message
from stagewise.planning.plan import Plan
from stagewise.report import doctor
from stagewise.storage.checkpoints import CheckpointFolder

_ANSWER_SECONDS = 1.0


def prepare(fleet: Fleet, origin: Origin) -> dict[str, Any]:
    """Starts worker 0 alone, to open the data, check the model and plan the cut."""
    spec = fleet.job.spec
    if origin.checkpoint and origin.description["seed"] != spec.seed:
        spec = dataclasses.replace(spec, seed=origin.description["seed"])
        fleet.report.note(f"Using the checkpoint's seed={spec.seed}.")
    fleet.spawn(0)
    known = origin.description
    fleet.send(0, "prepare", spec=spec.plain(), facts=known.get("facts", {}), fitted=known.get("fitted"))
    return _await_all(fleet, "prepared", [0], "opening the data and checking the model")[0]


class Attempt:
    def __init__(self, fleet: Fleet, topology: Topology, prepared: dict[str, Any], origin: Origin, again: bool) -> None:
        self._fleet, self._topology, self._prepared, self._origin, self._again = (
            fleet,
            topology,
            prepared,
            origin,
            again,
        )
        self._report = fleet.report
        self._spec, self._plan = convert(Spec, prepared["spec"]), convert(Plan, prepared["plan"])
        self._ranks = range(self._plan.workers)
        self._stored = origin.stored_for_workers(self._spec, self._plan, prepared)
        self._resumed = origin.progress(self._spec)
        description = {
            **{key: prepared["spec"][key] for key in ("seed", "model", "optimizer", "lr_scheduler")},
            **{key: prepared[key] for key in ("facts", "fitted")},
        }
        self.services = Services(fleet, CheckpointFolder(fleet.job.run_dir / "checkpoints"), self._stored, description)

    def run(self) -> dict[int, Message]:
        """Each worker's closing report."""
        fleet, timeouts = self._fleet, self._spec.timeouts
        self._topology.gather(fleet, self._again)
        seats = seat_hosts(fleet)
        workers = [self._describe(rank, seats[fleet.host_of(rank)]) for rank in self._ranks]
        if self._topology.needs_link_checks and len(fleet.hosts) > 1:
            self._check_links(seats, workers)
        fleet.handlers = {**self.services.handlers(), **self._progress_handlers()}
        if resumed := self._resumed:
            self._report.metrics.rewind(resumed["step"], evaluated=resumed["val_loss"] is not None)
        else:
            self._report.metrics.rewind(0, evaluated=False)
        for rank in self._ranks:
            self._start(rank, seats)
        joined = fleet.collect("joined", self._ranks, timeouts.join)
        if late := [fleet.name(rank) for rank in self._ranks if rank not in joined]:
            raise Fault(
                f"{listing(late)} did not connect within {timeouts.join:g} s (timeouts.join). Try action=doctor."
            )
        self._report.workers_joined([{**worker, "pid": joined[worker["rank"]]["pid"]} for worker in workers])
        _await_all(fleet, "ready", self._ranks, "building the layers")
        fleet.can_stop_gracefully = True
        if self._spec.action == "train":
            fleet.tell_hosts("All workers have joined; training. Progress and results are on worker 0's host.")
            self._report.training_began(self._prepared["total_steps"])
        done = _await_all(fleet, "done", self._ranks, "a step")
        if self._spec.action == "doctor":
            self._report.note(doctor.worker_table([{**worker, **done[worker["rank"]]} for worker in workers]))
            self._report.note(doctor.link_table([link for rank in self._ranks for link in done[rank]["links"]]))
        self._let_exit()
        return done

    def _describe(self, rank: int, seat: Seat) -> dict[str, Any]:
        host, layers = self._fleet.host_of(rank), self._plan.layers_of(rank)
        if not self._again:
            stages = [stage.layers for stage in self._plan.stages if stage.worker == rank]
            held = ", ".join(own[0] if len(own) == 1 else f"{own[0]} .. {own[-1]}" for own in stages)
            network = f"  [{seat.interface}, {seat.address}: {seat.reason}]" if self._topology.needs_link_checks else ""
            self._report.note(f"  {self._fleet.name(rank)}: {held}{network}")
        return {"rank": rank, "host": host.name, "address": seat.address, "interface": seat.interface, "layers": layers}

    def _check_links(self, seats: dict[Host, Seat], workers: list[dict[str, Any]]) -> None:
        try:
            check_links(self._fleet, self._plan, seats, self._again)
        except LinksFailed as failed:
            if self._spec.action == "doctor":
                self._report.note(doctor.worker_table(workers))
                self._report.note(doctor.link_table(failed.links))
            raise

    def _progress_handlers(self) -> dict[str, Any]:
        def counting_as_progress(handle: Any) -> Any:
            def handler(message: Message) -> None:
                self._fleet.last_progress = time.monotonic()
                handle(message)

            return handler

        handlers = {
            "step": self._report.step,
            "evaluation": self._report.evaluation,
            "note": lambda message: self._report.note(message["text"]),
            "progress": lambda _: None,
        }
        return {kind: counting_as_progress(handle) for kind, handle in handlers.items()}

    def _start(self, rank: int, seats: dict[Host, Seat]) -> None:
        fleet = self._fleet
        host = fleet.host_of(rank)
        seat = seats[host]
        if rank or self._again:
            fleet.spawn(rank)
        spec = self._prepared["spec"]
        if rank:  # only worker 0 has any business with the data
            spec = {**spec, "data": {**spec["data"], **dict.fromkeys(("train", "val", "predict", "collate"))}}
        neighbours = Counter(other.name for other in fleet.hosts for _ in other.ranks)[host.name]
        fleet.send(
            rank,
            "start",
            spec=spec,
            plan=self._prepared["plan"],
            threads=self._spec.trainer.threads or host.threads or max(1, host.cores // neighbours),
            address=seat.address,
            interface=seat.interface,
            network=f"interface {seat.interface} ({seat.address}), chosen by {seat.reason}",
            gateways=self._topology.gateways(fleet, rank),
            stored=self._stored[rank],
            resumed=self._resumed,
            fitted=None if rank else self._prepared["fitted"],
            run_dir=str(fleet.job.run_dir) if host.is_own else None,
        )

    def _let_exit(self) -> None:
        fleet, seconds = self._fleet, self._spec.timeouts.shutdown
        running = set(self._ranks)
        deadline = time.monotonic() + seconds
        for rank in self._ranks:
            fleet.send(rank, "exit")
        # The work is done and saved, so nothing that goes wrong from here on fails the run.
        with fleet.ignoring("error", "link_lost"), contextlib.suppress(Fault, Interrupted):
            fleet.handlers["exited"] = lambda message: running.discard(message["rank"])
            while running and time.monotonic() < deadline:
                fleet.pump(deadline - time.monotonic())
            if running:
                names = listing(map(fleet.name, sorted(running)))
                self._report.warn(f"{names} did not exit within {seconds:g} s (timeouts.shutdown), and is killed.")


def _await_all(fleet: Fleet, kind: str, ranks: Sequence[int], doing: str) -> dict[int, Message]:
    seconds = fleet.job.spec.timeouts.step
    answers = fleet.collect(kind, ranks, seconds, sliding=True)
    late = [rank for rank in ranks if rank not in answers]
    if not late:
        return answers
    for rank in late:
        fleet.send(rank, "where")
    places = fleet.collect("here", late, _ANSWER_SECONDS)
    busy = [rank for rank in late if places.get(rank, {}).get("waiting_for") is None]
    lines = [f"{fleet.name(rank)} is still busy.\n{places.get(rank, {}).get('frames', '')}".rstrip() for rank in busy]
    lines = lines or [f"{fleet.name(rank)} waits for worker {places[rank]['waiting_for']}." for rank in late]
    raise StagewiseError(
        "\n".join([f"{doing} took more than {seconds:g} s. If that is normal, raise timeouts.step.", *lines])
    )
