"""Chooses the plan, by estimates or by what workers measure, and says when a model will not fit."""

import dataclasses
import shlex
from collections.abc import Mapping
from typing import Any

from stagewise.cluster.crew import Crew
from stagewise.cluster.fleet import Fleet
from stagewise.cluster.prepared import Prepared
from stagewise.cluster.topology import Topology
from stagewise.errors import StagewiseError, counted, in_bytes
from stagewise.planning.costs import Machines, estimated_times
from stagewise.planning.plan import Plan
from stagewise.planning.planner import Planner
from stagewise.planning.simulation import LinkSpeed, Times
from stagewise.report.plan import describe_plan, pinning_overrides, prediction


def choose_plan(fleet: Fleet, topology: Topology, planner: Planner, prepared: Prepared, again: bool) -> Plan:
    """For `action=plan`, it also shows the plan."""
    spec, plan = planner.spec, planner.first_plan()
    if spec.partition.measure and spec.action in ("train", "plan"):
        fleet.report.note("Measuring the layers and links on the workers.")
        crew = Crew(fleet, topology, spec, plan, again)
        crew.muster()
        crew.start("profile", {}, lambda _: {"survey": dataclasses.asdict(planner.survey)})
        machines = _measured_machines(fleet, planner, crew.finish("measuring a layer"), crew.gpu_memory)
        fleet.halt(spec.timeouts.shutdown)
        plan, basis = plan if spec.partition.cuts else planner.best_plan(machines), "measured on the workers"
        expected = prediction(planner, planner.forecast(plan, machines))
        fleet.report.note(
            f"Predicted: {expected}. To skip the measuring next time: {shlex.join(pinning_overrides(plan))}"
        )
    elif spec.action == "plan":
        machines = Machines([estimated_times(planner.survey, prepared.flops_per_second or 1.0)])
        basis = "estimated for workers with this machine's speed, and instant links; partition=auto measures"
    if spec.action == "plan":
        fleet.report.note(describe_plan(planner, plan, machines, basis))
        _check_fit_apart(fleet, planner, plan, machines)
    return plan


def _check_fit_apart(fleet: Fleet, planner: Planner, plan: Plan, machines: Machines) -> None:
    """With estimates alone, each worker is taken to have a machine like this one, unless the run is local."""
    spec = planner.spec
    for rank, needed in enumerate(planner.worker_memory(plan)):
        is_placed = spec.partition.memory_gb or spec.topology.kind == "local"
        room = (
            machines.memory[rank]
            if machines.memory
            else _room_of(fleet, rank, {})
            if is_placed
            else fleet.host_of(0).memory
        )
        if needed > room:
            fleet.report.warn(
                f"{_shortage(planner, f'worker {rank}', needed, room)} partition.memory_gb sets the size."
            )
            return


def _room_of(fleet: Fleet, rank: int, gpu_memory: Mapping[int, float]) -> float:
    if given := fleet.job.spec.partition.memory_gb:
        return given * 1e9
    return gpu_memory.get(rank) or fleet.host_of(rank).memory / len(fleet.neighbours(rank))


def _measured_machines(
    fleet: Fleet, planner: Planner, reports: dict[int, dict[str, Any]], gpu_memory: Mapping[int, float]
) -> Machines:
    """A layer that a worker could not try gets its estimate, scaled as that worker's other layers were."""
    estimates, rows = estimated_times(planner.survey), []
    for report in reports.values():
        pairs = [(profile, own) for profile, own in zip(report["layers"], estimates, strict=True) if profile]
        work = sum(own.forward for _, own in pairs)
        rate = work / sum(profile["times"][0] for profile, _ in pairs) if work else report["flops_per_second"]
        scaled = estimated_times(planner.survey, rate)
        rows.append(
            [
                Times(*profile["times"]) if profile else own
                for profile, own in zip(report["layers"], scaled, strict=True)
            ]
        )
    for layer, profile in zip(planner.survey.layers, reports[0]["layers"], strict=True):
        if profile and not planner.spec.schedule.recompute:
            layer.activation_bytes = profile["saved"]
    links = {
        (link["workers"][0], link["workers"][1]): LinkSpeed(
            link["round_trip_seconds"] / 2, link["bytes_per_second"], link["seconds_a_message"], link["seconds_a_byte"]
        )
        for report in reports.values()
        for link in report["links"]
    }
    return Machines(rows, [_room_of(fleet, rank, gpu_memory) for rank in reports], links)


def _shortage(planner: Planner, who: str, needed: float, room: float) -> str:
    stages = planner.stages_that_fit(room)
    advice = (
        f"{counted(stages, 'stage')} would do (partition.stages={stages}), each with that much memory to itself."
        if stages
        else "No number of stages would do: one layer is too large. Split it, or try schedule.recompute=true."
    )
    return f"The model will not fit: {who} needs about {in_bytes(needed)} and has {in_bytes(room)}. {advice}"


def check_fit(fleet: Fleet, planner: Planner, plan: Plan, gpu_memory: Mapping[int, float]) -> None:
    """Refuses only what is sure to fail, since activations are an estimate."""
    memory, separately = planner.memory(plan), fleet.job.spec.partition.memory_gb
    for rank in range(plan.workers):
        on_the_host = [other for other in fleet.neighbours(rank) if other not in gpu_memory]
        sharing = [rank] if separately or rank in gpu_memory else on_the_host
        held = [memory[stage.index] for other in sharing for stage in plan.stages_of(other)]
        needed = sum(own.total for own in held)
        room = _room_of(fleet, rank, gpu_memory) if separately or rank in gpu_memory else fleet.host_of(rank).memory
        if needed > room:
            text = _shortage(planner, fleet.name(rank) if len(sharing) == 1 else fleet.host_of(rank).name, needed, room)
            if sum(own.state for own in held) > room:
                raise StagewiseError(text)
            fleet.report.warn(text.replace("will not", "may not", 1) + " More trainer.microbatches would help too.")
            return
