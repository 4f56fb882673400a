"""Where an attempt's state comes from: a checkpoint, weights, or the seed alone."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stagewise.cluster.job import Job
from stagewise.config.schema import Spec, TrainerSpec
from stagewise.config.stored_run import is_same_content, open_run
from stagewise.config.typed import field_types
from stagewise.errors import StagewiseError
from stagewise.messages.protocol import Inspection, TrainingState
from stagewise.planning.plan import Plan
from stagewise.storage.checkpoints import (
    OBJECTIVE,
    OPTIMIZER,
    OPTIMIZER_SEPARATOR,
    Checkpoint,
    CheckpointFolder,
    find_checkpoint,
    newest_sound,
)
from stagewise.storage.resolved_model import stored_adapter
from stagewise.storage.starting_point import StartingPoint
from stagewise.storage.tensor_files import StoredTensor, index_tensors
from stagewise.storage.weights import LOSS, PART_SEPARATOR, REFERENCE, Weights, open_weights


class ResumeSource:
    """Finds the checkpoint or the weights that an attempt starts from, and shares their tensors out to the workers."""

    def __init__(self, job: Job, own: CheckpointFolder, warn: Callable[[str], None], own_first: bool) -> None:
        """With `own_first`, the run's own checkpoints come before those that it was started from."""
        spec = job.spec
        self.checkpoint: Checkpoint | None = newest_sound(own.newest_first(), warn) if own_first else None
        if self.checkpoint is None and spec.trainer.resume:
            self.checkpoint = find_checkpoint(spec.trainer.resume, warn)
            if job.resumes_in_place():
                _refuse_overwriting_later(self.checkpoint, own)
        self.weights: Weights | None = None
        if self.checkpoint:
            self.weights = Weights.of(self.checkpoint)
        elif spec.model.weights:
            self.weights = open_weights(spec.model.weights)
        self._base = self.weights and self.weights.base(self._moved_base(spec))
        stored = self.weights.description if self.weights else {}
        self.start: dict[str, Any] = {key: stored[key] for key in ("model", "reusable") if key in stored}
        # Fine-tuning on new data fits that data anew; everything else must see data as the trained model did.
        self.description = stored if self.checkpoint or not spec.action_traits.trains else {}
        if spec.from_run and spec.action_traits.scores:
            self.description = _with_held_out_part(self.description, spec)
        if spec.adapter.merge and spec.action_traits.needs_trained_model and not stored_adapter(stored):
            raise StagewiseError(
                f"adapter.merge=true with action={spec.action} merges the adapter of a run, and there is none. "
                "Add from_run=RUN, or drop it."
            )

    def _moved_base(self, spec: Spec) -> str | None:
        """Return a resumed run's `model.weights`, unless that is a run which left its frozen weights elsewhere."""
        given = spec.model.weights
        return given if given and self.checkpoint and not open_weights(given).left_out else None

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprints of the frozen weights that the checkpoint or the adapter only names."""
        return self.weights.left_out if self.weights else {}

    def base_weights(self, spec: Spec) -> str | None:
        """Return the path of the frozen weights that come neither from a pretrained model nor from a checkpoint."""
        given = spec.model.weights
        if self.weights and "frozen" in self.weights.description:
            given = self._moved_base(spec) or self.weights.description["frozen"].get("weights")
        return given and str(Path(given).expanduser().absolute())

    def stored_for_workers(self, inspection: Inspection, plan: Plan) -> dict[int, dict[str, StoredTensor]]:
        spec, model, profile = inspection.spec, inspection.model, inspection.profile
        layers = {layer.name: layer for layer in (*profile.layers, profile.loss) if layer}
        canonical = {name: tie for layer in layers.values() for name, tie in layer.canonical.items()}
        shapes = {name: list(shape) for layer in layers.values() for name, shape in layer.state.items()}
        fix = (
            "Give the --config-dir, model and data options that it was trained with, or load what fits: "
            "model.weights=PATH model.partial_weights=true."
        )
        start = StartingPoint(self.weights, self._base)
        found = start.tensors(model, shapes, canonical, model.partial_weights and not self.checkpoint, fix)
        if spec.action_traits.plans_for_training and not self.checkpoint:  # a new run's config sets the loss's buffers
            found = {name: entry for name, entry in found.items() if name in canonical or not name.startswith(LOSS)}
        moments = (
            index_tensors(self.checkpoint.files(OPTIMIZER)) if self.checkpoint and spec.action_traits.trains else {}
        )
        # A new run on these weights has them as its reference, and not the one that they were trained against.
        keeps_reference = self.checkpoint if spec.action_traits.trains else spec.action_traits.scores
        reference = self.weights.reference() if self.weights and keeps_reference and not spec.is_supervised else {}
        stored = {}
        for rank in range(plan.workers):
            held = [*plan.layers_of(rank), *[LOSS] * (rank in plan.counterparts(plan.loss_worker))]
            names = {model.stored_name(name) for layer in held if layer in layers for name in layers[layer].state}
            parameters = {canonical.get(name) for name in names}
            if plan.has_central_optimizer:
                parameters = set() if rank else set(canonical.values())
            owners = {*parameters, OBJECTIVE} if rank == 0 else parameters
            stored[rank] = {key: entry for key, entry in found.items() if key.partition(PART_SEPARATOR)[0] in names} | {
                key: entry for key, entry in moments.items() if key.rpartition(OPTIMIZER_SEPARATOR)[0] in owners
            }
            ties = {tie for layer in held if layer in layers for tie in layers[layer].canonical.values()}
            stored[rank] |= {
                key: reference[key] for tie in ties if (key := REFERENCE + model.stored_name(tie)) in reference
            }
        return stored

    def earlier_checkpoints(self) -> list[Path]:
        """Return the checkpoint that this attempt starts from and those before it, newest first."""
        if not self.checkpoint:
            return []
        path = self.checkpoint.path
        return [other for other in CheckpointFolder(path.parent).newest_first() if other.name <= path.name]

    def training_state(self, spec: Spec) -> TrainingState | None:
        if self.checkpoint is None:
            return None
        manifest = self.checkpoint.manifest
        state = {key: manifest[key] for key in field_types(TrainingState) if key in manifest}
        state |= {"score": self.checkpoint.score, "best_score": manifest.get("best_score", manifest["best_val_loss"])}
        before, now = manifest["optimizer"].get("_target_"), spec.optimizer.get("_target_")
        if spec.action_traits.trains and before != now:
            raise StagewiseError(
                f"optimizer._target_={now}, but {self.checkpoint.path} holds the state of {before}. Use that "
                f"optimizer, or start afresh from the weights with model.weights={self.checkpoint.path}."
            )
        if (manifest["optimizer"], manifest["lr_scheduler"]) != (spec.optimizer, spec.lr_scheduler):
            state["schedule_state"] = None  # the new settings are played forward to this step
        return TrainingState(**state)


def _with_held_out_part(description: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """Put in the split of `from_run`, so that weights trained on other data are scored on the same samples."""
    fitted, split = description.get("fitted"), open_run(str(spec.from_run)).split
    if not (split and isinstance(fitted, dict) and isinstance(fitted.get("split"), dict)):
        return description
    if (spec.data.val or {}).get("val_path") or is_same_content(fitted["split"], split):
        return description
    return description | {"fitted": fitted | {"split": split}}


def with_seed(spec: Spec, seed: int) -> Spec:
    """Change the seed, also where the data takes it as `${seed}`, as the held-out part does."""

    def changed(value: Any, written: Any) -> Any:
        if isinstance(value, dict) and isinstance(written, dict):
            return {key: changed(item, written.get(key)) for key, item in value.items()}
        return seed if written == "${seed}" else value

    data = dataclasses.replace(spec.data, **changed(vars(spec.data), spec.reusable.get("data")))
    return dataclasses.replace(spec, seed=seed, data=data, reusable=spec.reusable | {"seed": seed})


def past_the_end(trainer: TrainerSpec, total_steps: int | None, checkpoint: Checkpoint) -> str | None:
    """Return what to set if this checkpoint leaves nothing to train. A run ends at the first of its two limits."""
    step, manifest = checkpoint.step, checkpoint.manifest
    if total_steps is None or total_steps > step:
        return None
    more, settings = [], []
    if trainer.steps is not None and trainer.steps <= step:
        more.append(f"{trainer.steps} more")
        settings.append(f"trainer.steps={step + trainer.steps}")
    begun = manifest["epoch"] + (manifest["offset"] > 0)
    if trainer.epochs is not None and (trainer.epochs <= begun or not settings):
        more.append(f"{trainer.epochs} more {'epoch' if trainer.epochs == 1 else 'epochs'}")
        settings.append(f"trainer.epochs={begun + trainer.epochs}")
    return (
        "No step is left to train: trainer.steps and trainer.epochs count from the run's start, and the checkpoint is "
        f"at step {step}, in epoch {begun}. For {more[0] if len(more) == 1 else 'more'}, set {' '.join(settings)}."
    )


def _refuse_overwriting_later(checkpoint: Checkpoint, own: CheckpointFolder) -> None:
    later = [path for path in own.newest_first() if path.name > checkpoint.path.name]
    if newest := newest_sound(later, lambda _: None):
        raise StagewiseError(
            f"Resuming {checkpoint.path.name} in its own run directory would overwrite {newest.path.name}. "
            "Choose another hydra.run.dir."
        )
