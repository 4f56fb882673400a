"""A fresh worker for every rank, connected to the others."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stagewise.cluster.hosts import AnswerType, Handlers, HostPool
from stagewise.cluster.network import check_links
from stagewise.cluster.services import StoreService
from stagewise.cluster.topologies.base import Topology
from stagewise.errors import Fault, StagewiseError, listing
from stagewise.messages import protocol
from stagewise.messages.events import Events
from stagewise.planning.device_assignment import assign_devices, gpu_memory
from stagewise.planning.plan import Plan
from stagewise.storage.resolved_model import PretrainedFiles

_ANSWER_SECONDS = 1.0


class WorkerGroup:
    """The workers of one attempt, or of one measurement. Call `spawn`, `start`, `await_all` and `let_exit` in turn."""

    def __init__(
        self,
        pool: HostPool,
        topology: Topology,
        events: Events,
        inspection: protocol.Inspection,
        plan: Plan,
        is_restart: bool,
    ) -> None:
        self._pool, self._topology, self._events = pool, topology, events
        self._spec, self._model, self._plan, self._is_restart = inspection.spec, inspection.model, plan, is_restart
        self._ranks = range(plan.workers)
        topology.gather(pool, is_restart)
        self._addresses = topology.addresses(pool, self._spec, plan)
        self.workers = [self._describe(rank) for rank in self._ranks]  # the entries of workers.json
        self.gpu_memory: Mapping[int, float] = {}
        self._troubles: dict[str, str] = {}  # why a host's GPU cannot be used, by host name

    def _describe(self, rank: int) -> dict[str, Any]:
        host = self._pool.host_of(rank)
        share = host.info.cores if self._model.takes_turns(self._spec) else self._pool.fair_threads(rank)
        return {
            "rank": rank,
            "host": host.info.name,
            "address": self._addresses[host].address,
            "interface": self._addresses[host].interface,
            "replica": rank // self._plan.replica_size,
            "layers": self._plan.layers_of(rank),
            "threads": self._spec.trainer.threads or host.info.threads or share,
            "host_cores": host.info.cores,
        }

    def show_places(self) -> None:
        for rank in self._ranks:
            at = self._addresses[self._pool.host_of(rank)]
            held = ", ".join(stage.layer_range for stage in self._plan.stages_of(rank))
            network = f"  [{at.interface}, {at.address}: {at.reason}]" * self._spec.topology.traits.shared_network
            self._events.note(f"  {self._pool.name(rank)}: {held}{network}")

    def spawn(self) -> None:
        """Check the links, start the workers' processes, and give each stage its device."""
        pool, spec = self._pool, self._spec
        if spec.topology.traits.shared_network and len(pool.hosts) > 1:
            check_links(pool, spec, self._plan, self._addresses, self._is_restart)
        self._events.emit(protocol.Phase("Starting and connecting the workers"))
        wants_devices = spec.partition.devices != ("cpu",) or spec.backend.kind == "nccl"
        for rank in self._ranks:
            pool.spawn(rank)
            pool.send(
                protocol.ListDevices(
                    rank, spec.backend.kind, wants_devices, spec.trainer.kernels, spec.trainer.precision
                )
            )
        answers = list(self._await_joining(protocol.DevicesListed, "start").values())
        inventories = [answer.inventory for answer in answers]
        devices = assign_devices(spec, self._plan, inventories, list(map(pool.name, self._ranks)))
        self.gpu_memory = gpu_memory(devices, inventories)
        for worker, assigned, answer in zip(self.workers, devices, answers, strict=True):
            kernels = pool.kernels.setdefault(worker["host"], answer.kernels)
            worker["devices"], worker["kernels"] = assigned, "onednn" if kernels.onednn else "default"
            worker["precision"] = "fp32" if kernels.upcasts and set(assigned) == {"cpu"} else spec.trainer.precision
            if answer.inventory.trouble:
                self._troubles[worker["host"]] = answer.inventory.trouble

    def replan(self, plan: Plan) -> None:
        """Give the workers that were spawned other stages. A layer that stays with its worker keeps its device."""
        for rank, worker in enumerate(self.workers):
            placed = zip(self._plan.stages_of(rank), worker["devices"], strict=True)
            device_of = {layer: device for stage, device in placed for layer in stage.layers}
            devices = [device_of.get(stage.layers[0], worker["devices"][0]) for stage in plan.stages_of(rank)]
            worker |= {"layers": plan.layers_of(rank), "devices": devices}
        self._plan = plan

    def show_devices(self) -> None:
        for host, trouble in self._troubles.items():
            self._events.warn(f"The GPU of {host} is not used: {trouble}")
        wanted = self._spec.trainer.precision
        if hosts := dict.fromkeys(worker["host"] for worker in self.workers if worker["precision"] != wanted):
            self._events.note(
                f"The CPU of {listing(hosts)} is much slower in {wanted} than in fp32, so it computes in fp32. "
                f"trainer.kernels=default insists on {wanted}."
            )
        devices = [",".join(dict.fromkeys(worker["devices"])) for worker in self.workers]
        if set(devices) != {"cpu"}:
            is_left_out = "cpu" in devices and self._spec.partition.devices == ("auto",)
            advice = " Those on the CPU have no GPU of their own; partition.devices=cuda shares GPUs." * is_left_out
            self._events.note(f"Devices, by worker: {listing(devices)}.{advice}")

    def start(self, order_for: Callable[[int], protocol.ToWorker], handlers: Handlers | None = None) -> None:
        """Connect the workers and give each its order. `handlers` serve them while they carry it out."""
        pool = self._pool
        pool.handle_with({**StoreService(pool).handlers(), **(handlers or {})})
        for rank in self._ranks:
            pool.send(self._connect_order(rank))
            pool.send(order_for(rank))
        connected = self._await_joining(protocol.Connected, "connect")
        for worker in self.workers:
            worker["pid"] = connected[worker["rank"]].pid
        if warning := next(filter(None, (answer.warning for answer in connected.values())), None):
            self._events.emit(protocol.Warn(warning))

    def _connect_order(self, rank: int) -> protocol.Connect:
        spec, model, listening = self._spec, self._model, self._addresses[self._pool.host_of(rank)]
        if rank:  # only worker 0 has any business with the data, the callbacks and the model's files
            no_data = dataclasses.replace(spec.data, train=None, val=None, predict=None, collate=None, sampler=None)
            no_prompt = dataclasses.replace(spec.generate, prompt=None)
            spec = dataclasses.replace(
                spec, data=no_data, generate=no_prompt, callbacks={}, reusable={}, from_run=None, repeat=None
            )
            model = dataclasses.replace(model, files=PretrainedFiles(), notes=())
        return protocol.Connect(
            rank,
            spec=spec,
            model=model,
            plan=self._plan,
            threads=self.workers[rank]["threads"],
            kernels=self._pool.kernels[self.workers[rank]["host"]],
            devices=[worker["devices"] for worker in self.workers],
            address=listening.address,
            interface=listening.interface,
            reason=listening.reason,
            gateways=self._topology.gateways(rank),
            neighbours=self._pool.neighbours(rank),
        )

    def _await_joining(self, kind: type[AnswerType], verb: str) -> dict[int, AnswerType]:
        pool, seconds = self._pool, self._spec.timeouts.join
        answers = pool.collect(kind, self._ranks, seconds)
        if late := [pool.name(rank) for rank in self._ranks if rank not in answers]:
            raise Fault(f"{listing(late)} did not {verb} within {seconds:g} s (timeouts.join). Try action=doctor.")
        return answers

    def await_all(self, kind: type[AnswerType], doing: str, ranks: Sequence[int] = ()) -> dict[int, AnswerType]:
        return await_answers(self._pool, kind, ranks or self._ranks, self._spec.timeouts.step, doing)

    def let_exit(self) -> None:
        seconds = self._spec.timeouts.shutdown
        if running := self._pool.let_exit(self._ranks, seconds):
            names = listing(map(self._pool.name, running))
            self._events.warn(f"{names} did not exit within {seconds:g} s (timeouts.shutdown), and is killed.")


def await_answers(
    pool: HostPool, kind: type[AnswerType], ranks: Sequence[int], seconds: float, doing: str
) -> dict[int, AnswerType]:
    """Return each rank's answer. After `seconds` with no progress, raise an error that says where the late ones are."""
    answers = pool.collect(kind, ranks, seconds, sliding=True)
    late = [rank for rank in ranks if rank not in answers]
    if not late:
        return answers
    for rank in late:
        pool.send(protocol.Where(rank))
    places = dict.fromkeys(late, protocol.Here(None, "")) | pool.collect(protocol.Here, late, _ANSWER_SECONDS)
    busy = [rank for rank in late if places[rank].waiting_for is None]
    lines = [f"{pool.name(rank)} is still busy.\n{places[rank].frames}".rstrip() for rank in busy]
    lines = lines or [f"{pool.name(rank)} waits for worker {places[rank].waiting_for}." for rank in late]
    raise StagewiseError(
        "\n".join([f"{doing} took more than {seconds:g} s. If that is normal, raise timeouts.step.", *lines])
    )
