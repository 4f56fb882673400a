"""Before the other workers start, worker 0 looks at the data and the model, and refuses mistakes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from stagewise.common.extras import library
from stagewise.common.forking import in_a_child
from stagewise.common.tree import describe, tensors_in
from stagewise.config.actions import Scope
from stagewise.config.checks import check_cuts
from stagewise.config.from_data import fill_from_data
from stagewise.config.instantiate import check_imports
from stagewise.config.schema import Spec
from stagewise.data.info import DataInfo
from stagewise.data.loader import Batch
from stagewise.data.microbatches import microbatch_sizes
from stagewise.errors import StagewiseError
from stagewise.huggingface.pretrained import adopt
from stagewise.inspection.adapting import notes_on_adapter, with_adapter, with_packing
from stagewise.inspection.exact_settings import settle
from stagewise.inspection.notices import caveats_of_config, notes_on_speed, warnings_on_data
from stagewise.inspection.profiling.speed import speed_here
from stagewise.inspection.profiling.workload import add_head, packed_workload
from stagewise.messages.protocol import Inspect, Inspection
from stagewise.model.builder import ModelBuilder
from stagewise.model.loss import Loss
from stagewise.model.outline import outline_of
from stagewise.model.profile import profile_model, profile_state
from stagewise.model.sources import open_builder, with_own_loss, with_tracing
from stagewise.planning.costs import Labels, ModelProfile
from stagewise.planning.microbatching import may_choose_for_speed
from stagewise.planning.plan import Behaviour
from stagewise.planning.sizing import held_as
from stagewise.storage.tensor_files import bytes_an_entry
from stagewise.storage.weights import PretrainedFiles, open_weights
from stagewise.training.datasets import Datasets
from stagewise.training.monitor import with_monitor
from stagewise.training.optim.trials import check_optimizer
from stagewise.training.same_data import check_same_data

DEFAULT_STEPS = 60
_PROCESS_BYTES, _LIBRARY_BYTES = 330 << 20, 130 << 20  # of an idle worker, and of transformers and PEFT


def inspect_job(order: Inspect, datasets: Datasets, phase: Callable[[str], None]) -> Inspection:
    spec, known_info = order.spec, order.data_info
    if spec.action_traits.generates and not (datasets.processor or known_info.get("vocabulary") == 256):
        raise StagewiseError(
            "action=generate needs a language model: model=huggingface, or a run that was trained on data=text."
        )
    check_imports(spec)
    batch = datasets.sample()
    if spec.trainer.steps is None and spec.trainer.epochs is None:
        spec = dataclasses.replace(spec, trainer=dataclasses.replace(spec.trainer, steps=DEFAULT_STEPS))
    if spec.trainer.microbatches < spec.partition.replicas:
        spec = dataclasses.replace(
            spec, trainer=dataclasses.replace(spec.trainer, microbatches=spec.partition.replicas)
        )
    total_steps = _total_steps(spec, datasets.main.batches_per_epoch)
    info = DataInfo(datasets.main, batch, known_info)
    spec = fill_from_data(spec, lambda name, key, optional: _look_up(spec, info, total_steps, name, key, optional))
    spec, pretrained = adopt(spec, datasets.processor, batch, info, datasets.fitted)
    datasets.rewind()
    spec, warnings = with_monitor(spec)
    warnings += [*check_same_data(spec, datasets, batch, info.known), *warnings_on_data(spec, datasets, batch)]
    phase("Looking at the model")
    spec = in_a_child(functools.partial(with_own_loss, spec)) if batch.is_flat else spec
    spec = with_adapter(spec, pretrained, order.adapter)
    _check_frozen_dtype(spec)
    if spec.model.resolved_adapter:
        library("peft")  # import it once, before the child processes are forked
    spec, draws_random, on_packing = with_packing(spec, datasets)
    look = functools.partial(_traced_and_profiled, datasets, batch, _bytes_an_entry(spec, pretrained))
    settled = settle(spec, look, batch, datasets.val is not None, draws_random)
    spec, profile = settled.spec, settled.profile
    rate, gpu = speed_here(spec) if spec.action_traits.scope is Scope.PLAN else (None, None)
    profile = dataclasses.replace(profile, process_bytes=0) if gpu else profile
    traced = spec.model.tracing or {}
    notes = [*notes_on_adapter(spec), *datasets.notes, *pretrained.notes, *on_packing, *traced.get("notes", ())]
    notes += [*settled.notes, *notes_on_speed(spec, profile)]
    caveats = [*settled.caveats, *caveats_of_config(spec)]
    return Inspection(
        spec, profile, total_steps, info.known, datasets.fitted, pretrained, rate, notes, warnings, caveats, gpu
    )


def _traced_and_profiled(
    datasets: Datasets, batch: Batch, stored_bytes: int, spec: Spec, traces: bool
) -> tuple[Spec, ModelProfile]:
    sizes, loss = microbatch_sizes(batch.samples, spec.trainer.microbatches), Loss(spec.model, spec.seed)
    if spec.model.module and not (spec.model.packs_chats and spec.model.tracing):  # a packed trace fits any sizes
        spec = dataclasses.replace(spec, model=dataclasses.replace(spec.model, tracing=None))
        spec = in_a_child(functools.partial(with_tracing, spec, batch, sizes)) if traces else spec
    return spec, in_a_child(functools.partial(_profile, spec, datasets, batch, loss, stored_bytes))


def _total_steps(spec: Spec, batches_per_epoch: int | None) -> int | None:
    by_epochs = spec.trainer.epochs and batches_per_epoch and spec.trainer.epochs * batches_per_epoch
    return min(filter(None, (spec.trainer.steps, by_epochs)), default=None)


def _look_up(spec: Spec, info: DataInfo, total_steps: int | None, name: str, key: str, optional: bool) -> Any:
    if name not in ("steps", "steps_after_warmup"):
        return info.look_up(name, key, optional)
    if total_steps is None:
        raise StagewiseError(f"{key} needs the run's length, but the data is a stream. Set trainer.steps.")
    warmup = spec.lr_scheduler.get("warmup_steps") if name == "steps_after_warmup" else 0
    return max(1, total_steps - (warmup if isinstance(warmup, int) else 0))


def _check_frozen_dtype(spec: Spec) -> None:
    model = spec.model
    is_small = model.frozen_dtype not in ("stored", "fp32")
    if (
        is_small
        and spec.action_traits.plans_for_training
        and model.name
        and not (model.resolved_adapter or model.freeze)
    ):
        raise StagewiseError(
            f"model.frozen_dtype={model.frozen_dtype}, but no weight is frozen. Add adapter=lora, or drop it."
        )


def _bytes_an_entry(spec: Spec, pretrained: PretrainedFiles) -> int:
    """Return the bytes for each entry in the files that the frozen weights come from."""
    if spec.model.weights and not spec.model.name and (spec.model.resolved_adapter or spec.model.freeze):
        return bytes_an_entry(open_weights(spec.model.weights).tensors.values())
    return pretrained.bytes_an_entry


def _profile(spec: Spec, datasets: Datasets, batch: Batch, loss: Loss, stored_bytes: int) -> ModelProfile:
    sizes = microbatch_sizes(batch.samples, spec.trainer.microbatches)
    builder = open_builder(spec.model, spec.seed)
    partition = spec.partition
    check_cuts(partition, [layer.name for layer in builder.layers])
    has_a_choice = not partition.cuts and 1 < partition.stage_count < len(builder.layers)
    run = (
        has_a_choice
        or partition.measure
        or spec.model.packs_chats
        or may_choose_for_speed(spec)
        or spec.action_traits.verifies
        or spec.action_traits.scope is Scope.PLAN
        or spec.topology.traits.crosses_internet
    )
    input, target = batch.select(range(sizes[0]))
    load = packed_workload(spec, datasets) if spec.model.packs_chats else None
    layers, values = profile_model(builder, load.typical if load else input, run, spec.action_traits.plans_for_training)
    if load:
        add_head(layers[-1], builder, load)
    of_the_loss = profile_state(builder, loss.layer)
    trains = spec.action_traits.plans_for_training
    trained = _in_the_models_order(builder, [name for layer in (*layers, of_the_loss) for name in layer.trainable])
    copies = check_optimizer(spec, list(trained)) if trains else 0.0
    labels = Labels(
        shapes=describe(batch.target),
        size=sum(part.nbytes for part in tensors_in(batch.target)),
        repeat_the_input=_labels_repeat_the_input(batch),
        outline=None if loss.needs_whole_batch or load or not (trains and spec.is_supervised) else outline_of(target),
    )
    profile = ModelProfile(
        tuple(builder.layers),
        tuple(layers),
        values,
        labels,
        tuple(sizes),
        copies,
        loss.needs_whole_batch,
        of_the_loss,
        Behaviour(parameter_order=trained),
        stored_bytes=stored_bytes,
        process_bytes=_PROCESS_BYTES + _LIBRARY_BYTES * bool(spec.model.name or spec.model.resolved_adapter),
        tokens=load.batch_tokens if load else batch.tokens if spec.model.name else None,
        longest_ratio=load.longest_ratio if load else 1.0,
        cache_shape=load.cache_shape if load else (0, 0),
    )
    return held_as(profile, spec.model.frozen_dtype)


def _in_the_models_order(builder: ModelBuilder, names: list[str]) -> tuple[str, ...]:
    """Return the names as `parameters()` lists them. A traced module's layers are in the order of their calls."""
    model = getattr(builder, "model", None)
    place = {name: number for number, (name, _) in enumerate(model.named_parameters())} if model is not None else {}
    return tuple(sorted(dict.fromkeys(names), key=lambda name: place.get(name, len(place))))


def _labels_repeat_the_input(batch: Batch) -> bool:
    """Tell whether most labels equal the input, as it is or shifted by one place."""
    for source, target in itertools.product(tensors_in(batch.input), tensors_in(batch.target)):
        if source.numel() != target.numel() or source.numel() < 2 * batch.samples or source.numel() % batch.samples:
            continue
        given, wanted = source.reshape(batch.samples, -1), target.reshape(batch.samples, -1)
        counted = wanted != -100
        for agreement in ((given == wanted)[counted], (given[:, 1:] == wanted[:, :-1])[counted[:, :-1]]):
            if agreement.numel() and agreement.to(torch.float).mean() > 0.5:
                return True
    return False
