"""Before the other workers start, worker 0 looks at the data and the model, and refuses mistakes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from stagewise.common.extras import library
from stagewise.config.actions import Scope
from stagewise.config.from_data import fill_from_data
from stagewise.config.instantiate import check_imports
from stagewise.config.schema import Spec
from stagewise.data.info import DataInfo
from stagewise.errors import StagewiseError
from stagewise.inspection.exact_settings import ExactSettings
from stagewise.inspection.notices import caveats_of_config, notes_on_adapter, notes_on_speed, warnings_on_data
from stagewise.inspection.profiling.speed import speed_here
from stagewise.inspection.resolving import packed_if_possible, resolve_model
from stagewise.messages.protocol import Inspect, Inspection
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.storage.unfinished import DATASETS
from stagewise.training.datasets import Datasets
from stagewise.training.held_out import HeldOut
from stagewise.training.monitor import with_monitor
from stagewise.training.objective import open_objective
from stagewise.training.same_data import check_same_data, describe_data

DEFAULT_STEPS = 60


def inspect_job(order: Inspect, datasets: Datasets, phase: Callable[[str], None]) -> Inspection:
    if order.spec.action_traits.generates:
        datasets.generation_settings(order.data_info)  # so that bad ones are refused before the weights are read
    check_imports(order.spec)
    batch = datasets.sample()
    info = DataInfo(datasets.main, batch, order.data_info)
    spec, total_steps = _with_open_values(order.spec, info, datasets.main.batches_per_epoch)

    phase("Looking at the model")
    model = resolve_model(spec, datasets, batch, info, order.start)
    _check_frozen_dtype(spec, model)
    model = dataclasses.replace(model, notes=(*model.notes, *_notes_of_objective(spec, model, datasets)))
    datasets.rewind()
    spec, warnings = with_monitor(spec, open_objective(spec, model).higher_is_better)
    warnings += [*check_same_data(spec, datasets, batch, info.known), *warnings_on_data(spec, model, datasets, batch)]
    info.known[DATASETS] = describe_data(datasets, info.known)
    if model.adapter:
        library("peft")  # import it once, before the child processes are forked
    exact = ExactSettings(spec, packed_if_possible(spec, model, datasets), datasets, batch)
    return _report(exact, datasets, total_steps, info, warnings)


def _notes_of_objective(spec: Spec, model: ResolvedModel, datasets: Datasets) -> list[str]:
    return open_objective(spec, model).open(datasets) if spec.action_traits.needs_targets else []


def _report(
    exact: ExactSettings, datasets: Datasets, total_steps: int | None, info: DataInfo, warnings: list[str]
) -> Inspection:
    spec, model = exact.spec, exact.model
    is_plan = spec.action_traits.scope is Scope.PLAN
    rate, conversion, gpu = speed_here(spec, exact.profile) if is_plan else (None, {}, None)
    profile = dataclasses.replace(exact.profile, process_bytes=0) if gpu else exact.profile
    notes = [*notes_on_adapter(model.adapter), *datasets.notes, *model.notes, *(model.tracing or {}).get("notes", ())]
    notes += [*exact.notes, *notes_on_speed(spec, model, profile)]
    held_out = HeldOut(spec, model, profile.behaviour, datasets)
    notes += held_out.check()
    profile = dataclasses.replace(profile, cache_shape=max(profile.cache_shape, held_out.cache_shape, key=math.prod))
    caveats = [*exact.caveats, *caveats_of_config(spec)]
    return Inspection(
        spec, model, profile, total_steps, info.known, datasets.fitted, rate, notes, warnings, caveats, gpu, conversion
    )


def _with_open_values(spec: Spec, info: DataInfo, batches_per_epoch: int | None) -> tuple[Spec, int | None]:
    """Fill in what the config leaves to the data, and return the run's number of steps too. A stream may have none."""
    steps = spec.trainer.steps if spec.trainer.steps or spec.trainer.epochs else DEFAULT_STEPS
    microbatches = max(spec.trainer.microbatches, spec.partition.replicas)
    spec = dataclasses.replace(spec, trainer=dataclasses.replace(spec.trainer, steps=steps, microbatches=microbatches))
    total_steps = spec.trainer.total_steps(batches_per_epoch)
    return fill_from_data(spec, functools.partial(_look_up, spec, info, total_steps)), total_steps


def _look_up(spec: Spec, info: DataInfo, total_steps: int | None, name: str, key: str, optional: bool) -> Any:
    if name not in ("steps", "steps_after_warmup"):
        return info.look_up(name, key, optional)
    if total_steps is None:
        raise StagewiseError(f"{key} needs the run's length, but the data is a stream. Set trainer.steps.")
    warmup = spec.lr_scheduler.get("warmup_steps") if name == "steps_after_warmup" else 0
    return max(1, total_steps - (warmup if isinstance(warmup, int) else 0))


def _check_frozen_dtype(spec: Spec, model: ResolvedModel) -> None:
    is_small = model.frozen_dtype not in ("stored", "fp32")
    if is_small and spec.action_traits.plans_for_training and model.name and not (model.adapter or model.freeze):
        raise StagewiseError(
            f"model.frozen_dtype={model.frozen_dtype}, but no weight is frozen. Add adapter=lora, or drop it."
        )
