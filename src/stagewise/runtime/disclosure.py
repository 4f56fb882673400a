"""Says what worker 0 will send to other machines, and refuses to send the input itself or its own weights."""

import torch

from stagewise.config.schema import Spec
from stagewise.data.loader import Batch
from stagewise.errors import StagewiseError, in_bytes, listing
from stagewise.model.survey import Survey, ValueSurvey
from stagewise.planning.plan import Plan
from stagewise.transport.compression import BLOCK
from stagewise.tree import describe, tensors_in

_KEEP_LABELS = "partition=ushape computes the loss here and keeps them."


def disclose(spec: Spec, plan: Plan, survey: Survey, batch: Batch, surveyed: int) -> tuple[list[str], list[str]]:
    """Notes and warnings. `surveyed` is how many of the batch's samples the survey ran on."""
    for tie in plan.ties:
        if 0 in tie.workers:
            raise StagewiseError(
                f"{tie.name} is tied between this machine and a VM, which would send it and its gradients, and "
                "those show the input. Use partition=ushape, which keeps the first and last layers here."
            )
    at_home = {stage.index for stage in plan.stages if stage.worker == 0}
    leaving = [
        name for edge in plan.edges if edge.source in at_home and edge.target not in at_home for name in edge.values
    ]
    arriving = [
        name for edge in plan.edges if edge.source not in at_home and edge.target in at_home for name in edge.values
    ]
    _refuse_raw_input(spec, survey, leaving)
    if not leaving:
        return ["Nothing leaves this machine: all stages are on worker 0."], []
    sent = [survey.values[name] for name in leaving if name in survey.values]
    returned = [survey.values[name] for name in arriving if name in survey.values] if spec.action == "train" else []
    size = sum(_wire_bytes(value, spec) + value.other_bytes for value in sent)
    size += sum(_wire_bytes(value, spec) for value in returned if value.gradient_bytes)
    labels_go = plan.loss_worker != 0 and spec.action != "predict"
    size = size * batch.samples / surveyed + labels_go * sum(part.nbytes for part in tensors_in(batch.target))
    shapes = [f"{name} {survey.values[name].shapes if name in survey.values else ''}".strip() for name in leaving]
    notes = [
        f"What leaves this machine, about {in_bytes(size)} a step:",
        f"  activations of each micro-batch: {listing(shapes)}" + (", and gradients" if returned else ""),
        f"  labels: {describe(batch.target)} a batch. {_KEEP_LABELS}" if labels_go else "  labels: none",
    ]
    if labels_go and _labels_are_the_data(batch):
        return notes, [f"The labels are the data itself, so the VM can read it. {_KEEP_LABELS}"]
    return notes, []


def _refuse_raw_input(spec: Spec, survey: Survey, leaving: list[str]) -> None:
    for name in [] if spec.topology.allow_raw_input else leaving:
        if name not in survey.values:
            raise StagewiseError(
                f"It is not known whether '{name}' holds raw input, since the layers up to it fail on a trial batch. "
                "Run with topology=local to see why, or add topology.allow_raw_input=true."
            )
        if survey.values[name].raw:
            raise StagewiseError(
                f"This partition would send the raw input to the VM: '{name}' has passed no layer with parameters. "
                "Cut later with partition.cuts=[LAYER], keep the layers that read it on worker 0 with "
                "partition.placement, or add topology.allow_raw_input=true."
            )


def _wire_bytes(value: ValueSurvey, spec: Spec) -> float:
    each = {"bf16": 2.0, "int8": 1 + 4 / BLOCK}.get(spec.backend.compression)
    return min(value.float_bytes, value.elements * each) if each else value.float_bytes


def _labels_are_the_data(batch: Batch) -> bool:
    """True for targets that repeat the input, as it is or one place later."""
    for source in tensors_in(batch.input):
        for target in tensors_in(batch.target):
            if source.numel() != target.numel() or source.numel() < 2 * batch.samples:
                continue
            given, wanted = source.reshape(batch.samples, -1), target.reshape(batch.samples, -1)
            counted = wanted != -100
            for agreement in ((given == wanted)[counted], (given[:, 1:] == wanted[:, :-1])[counted[:, :-1]]):
                if agreement.numel() and agreement.to(torch.float).mean() > 0.5:
                    return True
    return False
