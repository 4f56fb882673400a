"""Concludes from probing how micro-batches are combined, and what keeps them from being exact."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from stagewise.common.tree import tensors_in
from stagewise.config.schema import Node, Spec
from stagewise.data.layout import Layout, nodes_of, with_fields
from stagewise.data.loader import Batch
from stagewise.errors import StagewiseError
from stagewise.inspection.probe.loss import LossProbe
from stagewise.inspection.probe.model import ModelFindings, ModelProbe
from stagewise.inspection.probe.relations import by_shape, leaves, part_of, settle_means, unexplained
from stagewise.inspection.probe.trial import Three, Trial
from stagewise.model.builder import CPU
from stagewise.model.loss import Loss
from stagewise.model.remembering import remembered
from stagewise.model.sources import open_builder
from stagewise.planning.costs import LayerProfile
from stagewise.planning.plan import Behaviour, Combining
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.training.measuring import MetricSet

_MOST_VARIANTS = 8
_CHEAP = 3e8  # operations in the forward pass of a batch, up to which the whole of it is tried too


@dataclass(frozen=True)
class Conclusions:
    """What probing has found. `misfit` is a mistake in the config that it has brought to light."""

    behaviour: Behaviour
    cause: str | None = None  # a sentence on why several micro-batches give other results than one
    blames_the_loss: bool = False  # the only cause is that the loss is not the mean or sum that it claims to be
    misfit: str | None = None
    is_divisible: bool = False  # any number of micro-batches gives the same result


@dataclass(frozen=True)
class _Settings:
    """The part of the config that probing depends on, beside the model and the metrics."""

    seed: int
    microbatches: int
    has_replicas: bool
    needs_targets: bool
    is_supervised: bool


def probe(
    spec: Spec, model: ResolvedModel, batch: Batch, layers: list[LayerProfile], trains: bool, evaluates: bool
) -> Conclusions:
    """Probe the model and the loss. Run this in a process of its own, since it spoils the layers' weights and state."""
    has_replicas, needs_targets = spec.partition.replicas > 1, spec.action_traits.needs_targets
    settings = _Settings(spec.seed, spec.trainer.microbatches, has_replicas, needs_targets, spec.is_supervised)
    return _probe(model, settings, spec.output_metrics, batch, layers, trains, evaluates)


@remembered
def _probe(
    model: ResolvedModel,
    settings: _Settings,
    metrics: Mapping[str, Node | None],
    batch: Batch,
    layers: list[LayerProfile],
    trains: bool,
    evaluates: bool,
) -> Conclusions:
    try:
        return _Prober(model, settings, metrics, batch, layers, is_careful=False).conclude(trains, evaluates)
    except Exception:  # the model may need its initial weights, or more than one sample
        return _Prober(model, settings, metrics, batch, layers, is_careful=True).conclude(trains, evaluates)


class _Prober:
    def __init__(
        self,
        model: ResolvedModel,
        settings: _Settings,
        metrics: Mapping[str, Node | None],
        batch: Batch,
        layers: list[LayerProfile],
        is_careful: bool,
    ) -> None:
        builder = open_builder(model, settings.seed)
        self._settings, self._metrics, self._layers = settings, metrics, layers
        self._model = ModelProbe(builder, layers, shake=not is_careful)
        self._trial, self._other = (Trial.of(batch, first, not is_careful) for first in (0, batch.samples // 2 + 1))
        self._loss = Loss(model, settings.seed, CPU, builder.restore_output)
        work = sum(layer.work for layer in layers) * settings.microbatches
        is_cheap = work < _CHEAP and all(layer.work for layer in layers if layer.parameters)
        self._full = Trial.of_all(batch) if is_cheap and batch.samples > sum(self._trial.sizes) else None
        self._is_known_loss = self._loss.is_torchs or self._loss.name.startswith("stagewise.")
        self._finds_reduction = model.reduction == "auto"
        self._has_loss = settings.needs_targets and settings.is_supervised

    def conclude(self, trains: bool, evaluates: bool) -> Conclusions:
        behaviour, causes, misfit, is_sound = Behaviour(), list[str | None](), None, True
        is_divisible = self._is_known_loss and self._settings.is_supervised  # another loss may be random
        for training in [True] * trains + [False] * evaluates:
            found = self._model.run(self._trial, training)
            if any(tensor.isnan().any() for tensor in tensors_in(found.outputs[2]) if tensor.is_floating_point()):
                raise StagewiseError("its output is NaN for the weights that are tried")
            misfit = misfit if training else self._misfit_of_metrics(found)
            combining, cause, loss_holds = self._combining(found, training)
            if self._full and not cause:  # a capacity or a top k may be in force only in a batch of the real size
                cause = self._combining(self._model.run(self._full, training), training)[1]
            is_sound &= loss_holds
            is_divisible &= loss_holds and not (cause or found.has_drawn or found.changed or combining.assumed_even)
            causes.append(cause)
            behaviour = dataclasses.replace(
                behaviour,
                training=combining if training else behaviour.training,
                evaluation=behaviour.evaluation if training else combining,
                aliases=behaviour.aliases or tuple(tuple(sorted(group)) for group in found.aliases),
                changed=behaviour.changed | found.changed,
                changes_buffers=behaviour.changes_buffers or found.changes_buffers,
            )
        cause = next(filter(None, [*causes, self._changed_parameter_cause(behaviour)]), None)
        if cause or is_sound:
            return Conclusions(behaviour, cause, False, misfit, is_divisible)
        cause = (
            f"model.loss ({self._loss.name}) is called on each micro-batch, but with this model it is no plain "
            f"{self._loss.reduction} over samples"
        )
        return Conclusions(behaviour, cause, True, misfit)

    def _combining(self, found: ModelFindings, training: bool) -> tuple[Combining, str | None, bool]:
        found, assumed_even = self._with_uneven_labels(found, training)
        self._loss.layer.module.train(training)
        loss, layout, reduction = LossProbe(self._loss, found), found.layout, None
        doubtful = [part for part in unexplained(found.outputs, layout) if not self._has_loss or loss.uses(part[2])]
        if self._has_loss and not any(self._metrics.values()):
            layout = _without_unused(found.outputs, layout, doubtful)
        is_sound = not (self._has_loss and not self._loss.needs_whole_batch) or self._holds(loss, found)
        if self._has_loss and not self._loss.needs_whole_batch and is_sound:
            doubtful = [part for part in doubtful if not _is_ragged(part)]
        cause = found.certain_cause
        if doubtful:
            mixing = found.mixing or "The model gives values that depend on which samples are in a batch together"
            cause = mixing if not cause or mixing.startswith("BatchNorm") else cause
        is_known = all(relation for _, relation in leaves(found.outputs, layout))
        if self._has_loss and self._finds_reduction and self._loss.needs_whole_batch and is_known:
            reduction = loss.reduction()
        layout = by_shape(found.outputs, layout)
        counters = dict.fromkeys(node[1] for node in (*nodes_of(layout), *nodes_of(reduction)) if node[0] == "mean")
        kind, counter = [*(reduction or ()), None, None][:2]
        return Combining(layout, kind, counter, tuple(counters), assumed_even), cause, is_sound

    def _holds(self, loss: LossProbe, found: ModelFindings) -> bool:
        is_by_sample = all(node[0] == "axis" for node in nodes_of(found.layout)) and found.layout is not None
        return (is_by_sample and self._is_known_loss and self._finds_reduction) or loss.holds_as_declared()

    def _with_uneven_labels(self, found: ModelFindings, training: bool) -> tuple[ModelFindings, tuple[str, ...]]:
        """Probe again with some labels ignored, since until then a mean over labels looks like one over samples."""
        assumed_even = []
        if not any(node[0] == "mean" for node in nodes_of(found.layout)):
            return found, ()
        runs = [self._model.run(self._other, training), found]
        for number, value in list(found.trial.ways_to_ignore(0, found.ignored))[:_MOST_VARIANTS]:
            with contextlib.suppress(Exception):  # the data cannot have a value on which the model fails
                other = self._model.run(found.trial.ignoring(0, number, value), training)
                if len(unexplained(other.outputs, other.layout)) > len(unexplained(found.outputs, found.layout)):
                    assumed_even.append(f"input/{number}/{value}/0")
                else:
                    runs.append(found := other)
        counted = [(run.outputs, run.trial.count(found.trial.counts)) for run in runs]
        return dataclasses.replace(found, layout=settle_means(found.layout, counted)), tuple(assumed_even)

    def _changed_parameter_cause(self, behaviour: Behaviour) -> str | None:
        for name, layer in behaviour.changed.items():
            is_tied = sum(canonical == name for profile in self._layers for canonical in profile.canonical.values()) > 1
            if is_tied or self._settings.has_replicas:
                shared = "another layer uses too" if is_tied else "each replica has a copy of"
                return f"Layer '{layer}' changes {name} in its forward pass, which {shared}"
        return None

    def _misfit_of_metrics(self, found: ModelFindings) -> str | None:
        try:
            metrics = MetricSet(self._metrics if self._has_loss else {}, CPU)
            metrics.update(self._loss.restore(found.outputs[2]), found.trial.whole[1])
        except StagewiseError as error:
            return str(error)
        return None


def _is_ragged(values: Three) -> bool:
    """Tell whether the values may be padded to each piece's longest sample, so that only the loss can judge them."""
    if not all(isinstance(value, Tensor) for value in values) or len({value.dim() for value in values}) > 1:
        return True
    return sum(len(set(sizes)) > 1 for sizes in zip(*(value.shape for value in values), strict=True)) > 1


def _without_unused(values: Three, layout: Layout, used: list[Three]) -> Layout:
    """Return the layout with the parts that the loss does not use marked "same", since they need no joining."""
    if layout and layout[0] == "fields":
        return with_fields((key, _without_unused(part_of(values, key), part, used)) for key, part in layout[1])
    is_unused = bool(unexplained(values, layout)) and not any(values[2] is part[2] for part in used)
    return ["same"] if is_unused else layout
