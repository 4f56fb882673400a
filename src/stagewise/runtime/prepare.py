"""Before the other workers start, worker 0 looks at the data and the model, refuses mistakes, and plans the cut."""

import dataclasses
import multiprocessing
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from stagewise.config.checks import check_cuts
from stagewise.config.facts import fill_facts
from stagewise.config.instantiate import check_imports
from stagewise.config.schema import Spec
from stagewise.data.facts import DataFacts
from stagewise.data.loader import Batch
from stagewise.data.microbatches import microbatch_sizes, split
from stagewise.errors import StagewiseError
from stagewise.huggingface.pretrained import adopt
from stagewise.model.loss import Loss
from stagewise.model.sources import open_blueprint, with_tracing
from stagewise.model.survey import Survey, survey_model
from stagewise.planning.partition import balance, connect, cut
from stagewise.planning.plan import Layer, Plan, StagePlan, Tie
from stagewise.runtime.datasets import Datasets
from stagewise.runtime.disclosure import disclose
from stagewise.runtime.optimization import check_optimization
from stagewise.tracebacks import describe_exception

T = TypeVar("T")
DEFAULT_STEPS = 100


def prepare(spec: Spec, datasets: Datasets, known_facts: dict[str, Any]) -> dict[str, Any]:
    check_imports(spec)
    batch = datasets.sample()
    if spec.trainer.steps is None and spec.trainer.epochs is None:
        spec = dataclasses.replace(spec, trainer=dataclasses.replace(spec.trainer, steps=DEFAULT_STEPS))
    total_steps = _total_steps(spec, datasets.main.batches_per_epoch)
    facts = DataFacts(datasets.main, batch, known_facts)
    spec = fill_facts(spec, lambda name, key, optional: _look_up(spec, facts, total_steps, name, key, optional))
    spec, pretrained = adopt(spec, datasets.processor, batch, facts, datasets.fitted)
    datasets.rewind()
    loss = Loss(spec.model)
    sizes = microbatch_sizes(batch.samples, spec.trainer.microbatches)
    spec = with_tracing(spec, batch.input, sizes)
    layers, survey = _in_a_child(lambda: _survey(spec, batch, sizes))
    if spec.action == "train":
        check_optimization(spec, [name for layer in survey.layers for name in layer.trainable])
    plan = _plan(spec, layers, survey, loss)
    notes, warnings = _remarks(spec, plan, survey, loss)
    if spec.topology.kind == "cloud":
        sent, worries = disclose(spec, plan, survey, batch, sizes[0])
        notes, warnings = notes + sent, warnings + worries
    return {
        "spec": spec.plain(),
        "plan": dataclasses.asdict(plan),
        "total_steps": total_steps,
        "facts": facts.known,
        "fitted": datasets.fitted,
        "state": {layer.name: layer.state for layer in survey.layers},
        "canonical": {name: tie for layer in survey.layers for name, tie in layer.canonical.items()},
        "parameters": sum({name: size for layer in survey.layers for name, size in layer.parameters.items()}.values()),
        "pretrained": dataclasses.asdict(pretrained),
        "notes": pretrained.notes + notes,
        "warnings": warnings,
    }


def _total_steps(spec: Spec, batches_per_epoch: int | None) -> int | None:
    by_epochs = spec.trainer.epochs and batches_per_epoch and spec.trainer.epochs * batches_per_epoch
    return min(filter(None, (spec.trainer.steps, by_epochs)), default=None)


def _look_up(spec: Spec, facts: DataFacts, total_steps: int | None, name: str, key: str, optional: bool) -> Any:
    if name not in ("steps", "steps_after_warmup"):
        return facts.look_up(name, key, optional)
    if total_steps is None:
        raise StagewiseError(f"{key} needs the run's length, but the data is a stream. Set trainer.steps.")
    warmup = spec.lr_scheduler.get("warmup_steps") if name == "steps_after_warmup" else 0
    return max(1, total_steps - (warmup if isinstance(warmup, int) else 0))


def _survey(spec: Spec, batch: Batch, sizes: list[int]) -> tuple[list[Layer], Survey]:
    blueprint = open_blueprint(spec.model, spec.seed)
    check_cuts(spec.partition, [layer.name for layer in blueprint.layers])
    needs_costs = not spec.partition.cuts and 1 < spec.partition.stage_count < len(blueprint.layers)
    sample = split(batch.input, sizes)[0]
    return list(blueprint.layers), survey_model(blueprint, sample, run=needs_costs or spec.topology.kind == "cloud")


def _in_a_child(work: Callable[[], T]) -> T:
    """Users' layers may cache what they compute, and this process must not keep meta tensors for its real work."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run() -> None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        try:
            sender.send(work())
        except StagewiseError as error:
            sender.send(error)
        except BaseException as error:
            sender.send(StagewiseError(f"the model cannot be built:\n{describe_exception(error)}"))

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    sender.close()
    try:
        outcome = receiver.recv()
    except EOFError:
        outcome = StagewiseError("the process died while it built and tried the layers. See logs/worker-0.log.")
    child.join()
    if isinstance(outcome, StagewiseError):
        raise outcome
    return outcome


def _plan(spec: Spec, layers: list[Layer], survey: Survey, loss: Loss) -> Plan:
    names, workers = [layer.name for layer in layers], spec.partition.stage_workers
    cuts = [names.index(name) for name in spec.partition.cuts]
    stages = cut(layers, cuts or balance([layer.cost for layer in survey.layers], workers), workers)
    across_the_internet = spec.trainer.microbatches if spec.topology.kind == "cloud" else None
    return Plan(
        stages=stages,
        edges=connect(layers, stages),
        ties=_ties(stages, survey),
        schedule="gpipe" if loss.needs_whole_batch else spec.schedule.kind,
        in_flight=spec.schedule.in_flight or across_the_internet,
        smallest_microbatch=2 if any(layer.has_batch_norm for layer in survey.layers) else 1,
    )


def _ties(stages: tuple[StagePlan, ...], survey: Survey) -> tuple[Tie, ...]:
    worker_of = {layer: stage.worker for stage in stages for layer in stage.layers}
    holders: dict[str, list[tuple[bool, int]]] = {}
    for layer in survey.layers:
        for name in layer.parameters:
            holders.setdefault(name, []).append((name not in layer.state, worker_of[layer.name]))
    ties = [Tie(name, tuple(dict.fromkeys(worker for _, worker in sorted(held)))) for name, held in holders.items()]
    return tuple(tie for tie in ties if len(tie.workers) > 1)


def _remarks(spec: Spec, plan: Plan, survey: Survey, loss: Loss) -> tuple[list[str], list[str]]:
    notes, warnings = [], []
    if spec.action != "train" or spec.trainer.microbatches == 1:
        return [], []
    if plan.smallest_microbatch > 1:
        first = next(layer.name for layer in survey.layers if layer.has_batch_norm)
        warnings.append(
            f"BatchNorm (first in '{first}') takes its statistics from each micro-batch, so results differ from "
            "whole-batch training. trainer.microbatches=1 matches it; GroupNorm and LayerNorm are not affected."
        )
    if loss.needs_whole_batch and spec.model.reduction == "auto":
        notes.append(
            f"{loss.name} is called on whole batches, which is exact but holds more activations. "
            "If it is a plain mean or sum over samples, say so with model.reduction=mean or sum."
        )
    return notes, warnings
