"""Chooses the settings under which a run is exact. A caveat is left only where a typed key prevents that."""

import dataclasses
import functools
from collections import Counter

from stagewise.common.forking import in_a_child
from stagewise.common.limits import usable_memory
from stagewise.config.actions import Scope
from stagewise.config.layers import INPUT
from stagewise.config.schema import Spec
from stagewise.data.loader import Batch
from stagewise.data.microbatches import microbatch_sizes
from stagewise.errors import StagewiseError, in_bytes
from stagewise.inspection.probe.conclusions import Conclusions, probe
from stagewise.inspection.probe.optimizer import probe_optimizer
from stagewise.inspection.profiling.job import profile_job
from stagewise.model.loss import Loss
from stagewise.model.sources import needs_tracing, trace_model
from stagewise.model.tracing.graph import CannotBeCut, Misfit
from stagewise.planning.costs import ModelProfile
from stagewise.planning.microbatching import best_count, may_choose_for_speed
from stagewise.planning.plan import Behaviour, OptimizerScope
from stagewise.planning.sizing import MIRROR_COPIES, room_of
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.training.datasets import Datasets

_UNTRIED = "The model could not be tried on other numbers of samples (see logs/worker-0.log)"
_MIXED_MEANS = "The model gives a number that it averages over labels and over samples at once"


class ExactSettings:
    """The spec and the model with the chosen settings, the profile under them, and what the user is told of them."""

    profile: ModelProfile

    def __init__(self, spec: Spec, model: ResolvedModel, datasets: Datasets, batch: Batch) -> None:
        self.spec, self.model, self._datasets, self._batch = spec, model, datasets, batch
        self.notes: list[str] = []
        self.caveats: list[str] = []
        self._may_trace = True
        self._look_first()
        # A model is packed only if it keeps sequences apart and has no state, so that leaves nothing to probe.
        of_packed = Conclusions(Behaviour(draws_random=model.draws_random), is_divisible=not model.draws_random)
        behaviour = self._choose_microbatches(of_packed if model.packed else self._probe_model())
        scope = self._choose_optimizer_scope()
        order = self.profile.behaviour.parameter_order if scope == "model" else ()
        self.profile = dataclasses.replace(
            self.profile,
            behaviour=dataclasses.replace(behaviour, optimizer_scope=scope, parameter_order=order),
            loss_needs_whole_batch=self.profile.loss_needs_whole_batch and not behaviour.training.reduction,
        )

    def _look_again(self) -> None:
        spec, model, batch = self.spec, self.model, self._batch
        size, loss = microbatch_sizes(batch.samples, spec.trainer.microbatches)[0], Loss(model, spec.seed)
        if not (self._may_trace and needs_tracing(spec, model)):
            model = dataclasses.replace(model, tracing=None)
        elif not (model.packed and model.tracing):  # a packed trace fits any sizes
            model = dataclasses.replace(model, tracing=in_a_child(lambda: trace_model(spec, model, batch, size)))
        self.model, self.profile = model, in_a_child(lambda: profile_job(spec, model, self._datasets, batch, loss))

    def _set_microbatches(self, count: int) -> None:
        self.spec = dataclasses.replace(self.spec, trainer=dataclasses.replace(self.spec.trainer, microbatches=count))

    @property
    def _may_keep_batches_whole(self) -> bool:
        """Tell whether the run may choose one micro-batch. With replicas it cannot, since each needs one."""
        trainer = self.spec.trainer
        return trainer.chooses_microbatches and trainer.microbatches > 1 and self.spec.partition.replicas == 1

    def _keep_batches_whole(self, cause: str) -> None:
        self._set_microbatches(1)
        workers = self.spec.partition.replica_size
        cost = "a whole batch's activations are held at once"
        if workers > 1 and self.spec.action_traits.plans_for_training:
            cost = f"the {workers} workers take turns, so a step takes up to {workers} times as long, and {cost}"
        self.notes.append(f"{cause}. To be exact, the run uses trainer.microbatches=1: {cost}.")

    def _look_first(self) -> None:
        """Trace and profile the model, with whole batches if it takes no smaller ones."""
        if self._may_keep_batches_whole and not _can_be_divided(self._batch):
            self._keep_batches_whole("The batch holds a tensor that cannot be cut by sample (see data.batch_axis)")
        try:
            self._look_or_leave_uncut()
        except Misfit:
            if not self._may_keep_batches_whole:
                raise
            self._keep_batches_whole("The model fails on fewer samples than a batch has")
            self._look_or_leave_uncut()

    def _look_or_leave_uncut(self) -> None:
        try:
            self._look_again()
        except CannotBeCut as refusal:
            if not _may_be_left_uncut(self.spec):
                raise
            self._leave_uncut(str(refusal).splitlines()[0].removesuffix("."))
            # A model that needs whole batches gains no speed from a cut. Any other is better mended.
            if not ((found := self._probe(insists=True)) and found.cause and not found.blames_the_loss):
                raise
        for cause in (self.model.tracing or {}).get("caveats", ()):
            if _may_be_left_uncut(self.spec):
                self._leave_uncut(cause)
            else:
                self._accept(
                    f"{cause}: only its parameters and buffers are saved and loaded, as they are. Move that code into "
                    "a block that the forward calls, or use partition=single."
                )

    def _leave_uncut(self, cause: str) -> None:
        partition, self._may_trace = dataclasses.replace(self.spec.partition, stages=1), False
        self.spec = dataclasses.replace(self.spec, partition=partition)
        self.notes.append(f"{cause}. To be exact, the run uses partition=single: one worker holds the whole model.")
        self._look_again()

    def _accept(self, problem: str) -> None:
        """Add a caveat, or refuse the run unless that is allowed. An action that runs no model is never refused."""
        runs = self.spec.action_traits.scope is Scope.MODEL
        self.caveats.append(self.spec.trainer.caveat_or_refusal(problem) if runs else problem)

    def _probe_model(self) -> Conclusions | None:
        """Probe the model, using whole batches for the loss if it needs them. Return None if the probe fails."""
        found = self._probe()
        is_ours_to_set = self.model.reduction == "auto" and self.spec.trainer.microbatches > 1
        if found and found.blames_the_loss and is_ours_to_set:
            self.notes.append(
                f"{found.cause}. To be exact, the run uses model.reduction=batch: a whole batch's activations are held "
                "at once."
            )
            self.model = dataclasses.replace(self.model, reduction="batch")
            self._look_again()
            return self._probe()
        return found

    def _probe(self, insists: bool = False) -> Conclusions | None:
        spec, traits, has_val = self.spec, self.spec.action_traits, self._datasets.val is not None
        is_plain = not (
            spec.trainer.microbatches > 1
            or spec.partition.stage_count > 1
            or spec.schedule.recompute
            or spec.output_metrics
            or (has_val and self.profile.loss_needs_whole_batch)
        )
        if (is_plain and not insists) or traits.scope is Scope.NETWORK or traits.generates:
            return Conclusions(Behaviour())
        trains = traits.plans_for_training or insists
        layers, evaluates = list(self.profile.layers), has_val or not traits.plans_for_training
        work = functools.partial(probe, spec, self.model, self._batch, layers, trains, evaluates)
        try:
            found = in_a_child(work, spec.timeouts.step / 4)
        except StagewiseError as error:
            print(f"The model could not be probed: {error}")
            return None
        if found.misfit:
            raise StagewiseError(found.misfit)
        return found

    def _choose_microbatches(self, found: Conclusions | None) -> Behaviour:
        before, replicas = self.spec.trainer.microbatches, self.spec.partition.replicas
        cause: str | None = _UNTRIED
        if found:
            is_assumed_even = found.behaviour.training.assumed_even or found.behaviour.evaluation.assumed_even
            cause = found.cause or (_MIXED_MEANS if is_assumed_even else None)
        if cause and self._may_keep_batches_whole:
            self._keep_batches_whole(cause)
        elif found and found.cause and self.spec.trainer.chooses_microbatches:
            self._set_microbatches(replicas)  # the nearest to a whole batch
        elif found and found.is_divisible and may_choose_for_speed(self.spec):
            self._set_microbatches(best_count(self.spec, self.profile))
        if self.spec.trainer.microbatches != before:
            self._look_again()
        if found and found.cause and self.spec.trainer.microbatches > 1:
            fix = "model.reduction=batch" if found.blames_the_loss else self._settings_for_whole_batches()
            self.caveats.append(f"{found.cause}, so results differ from those of whole batches. {fix} matches it.")
        if found and found.cause and self.spec.schedule.recompute and self.spec.action_traits.plans_for_training:
            self.caveats += [
                f"Layer '{layer}' changes {name} in its forward pass, which schedule.recompute=true runs twice, so "
                "results may differ from plain PyTorch's. schedule.recompute=false matches them."
                for name, layer in list(found.behaviour.changed.items())[:1]
            ]
        behaviour = found.behaviour if found else self._assuming_the_worst()
        return dataclasses.replace(behaviour, needs_one_microbatch=cause is not None)

    def _settings_for_whole_batches(self) -> str:
        if self.spec.partition.replicas == 1:
            return "trainer.microbatches=1"
        is_typed = not self.spec.trainer.chooses_microbatches
        return "trainer.microbatches=1 with partition.replicas=1" if is_typed else "partition.replicas=1"

    def _assuming_the_worst(self) -> Behaviour:
        """Assume that all values are views and all tied weights change. With one micro-batch, that is always exact."""
        spec, profile = self.spec, self.profile
        has_barred_views = self.model.module and not spec.partition.cuts  # tracing has kept the cuts away from them
        values = (INPUT, *(name for layer in profile.graph for name in layer.outputs))
        aliases = () if has_barred_views else (values,)
        if spec.trainer.microbatches > 1:
            unchecked = (
                f"{_UNTRIED}, so it is not known whether micro-batches change its results. "
                f"{self._settings_for_whole_batches()} is exact, and action=verify tells whether that is needed."
            )
            return Behaviour(aliases=aliases, unchecked=unchecked)
        holders = Counter(name for layer in profile.layers for name in layer.parameters if not self.model.name)
        changed = {name: layer.name for layer in profile.layers for name in layer.parameters if holders[name] > 1}
        return Behaviour(aliases=aliases, changed=changed)

    def _choose_optimizer_scope(self) -> OptimizerScope:
        spec, profile, target = self.spec, self.profile, str(self.spec.optimizer.get("_target_"))
        if not spec.action_traits.plans_for_training or target.startswith("torch.optim."):
            return "worker"
        stored = {
            name: shape for layer in (*profile.layers, profile.loss) if layer for name, shape in layer.state.items()
        }
        shapes = {name: stored.get(name, (1,)) for name in profile.behaviour.parameter_order}
        cause = f"The optimizer {target} moves each parameter by what it knows of the others"
        try:
            scope = in_a_child(functools.partial(probe_optimizer, spec, shapes), spec.timeouts.step / 4)
        except StagewiseError as error:
            print(f"The optimizer could not be probed: {error}")
            scope = "model"
            cause = f"The optimizer {target} could not be tried on single parameters (see logs/worker-0.log)"
        if scope != "model" or spec.partition.replica_size == 1:
            return scope
        trained = sum(layer.trainable_bytes for layer in profile.layers)
        elsewhere = trained * (1 - 1 / spec.partition.replica_size)
        needed = trained * profile.optimizer_copies + elsewhere * MIRROR_COPIES
        room = room_of(spec, usable_memory(), sharing=1)
        if needed > room:
            self._accept(
                f"{cause}, so it is exact only in one place. It would need about {in_bytes(needed)} on worker 0, which "
                f"has {in_bytes(room)}, and with one on each worker, results depend on the cut. Choose another "
                "optimizer, or train fewer parameters, as adapter=lora does."
            )
            return "worker"
        self.notes.append(
            f"{cause}. To be exact, it runs on worker 0 for all workers: that takes about {in_bytes(needed)} there, "
            f"and about {in_bytes(elsewhere)} travel each way in each step."
        )
        return "model"


def _can_be_divided(batch: Batch) -> bool:
    try:
        batch.select(range(1))
    except StagewiseError:
        return False
    return True


def _may_be_left_uncut(spec: Spec) -> bool:
    """Tell whether the model is on one worker anyway, or has the default partition on one host."""
    partition = spec.partition
    is_untouched = not (partition.cuts or partition.placement or partition.measure or len(partition.devices) > 1)
    is_default = partition.stages == 2 and partition.replicas == 1 and spec.topology.traits.one_host
    return is_untouched and (partition.stages == 1 or is_default)
