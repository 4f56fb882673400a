"""What the user is told of the data and the config before a run starts."""

import re
from collections.abc import Mapping

from torch import Tensor

from stagewise.config.schema import Spec
from stagewise.data.flat import IGNORED
from stagewise.data.loader import Batch
from stagewise.errors import counted, listing
from stagewise.model.loss import name_of_loss
from stagewise.planning.costs import ModelProfile
from stagewise.storage.resolved_model import ResolvedAdapter, ResolvedModel
from stagewise.training.datasets import Datasets


def notes_on_adapter(adapter: ResolvedAdapter | None) -> list[str]:
    if not adapter:
        return []
    ends = dict.fromkeys(".".join(name.split(".")[-2:]) for name in adapter.parameters)
    patterns = adapter.pattern if isinstance(adapter.pattern, list) else adapter.targets
    kinds = dict.fromkeys(re.sub(r".*\.\d+\.(?=\D)", "", name) for name in patterns)  # without the number of a block
    names = listing([*kinds, *ends], most=8)
    whole = f"; trained whole: {listing(adapter.trained, most=6)}" if adapter.trained else ""
    rows = f"; and the rows of {counted(len(max(adapter.tokens.values(), key=len)), 'token')}" if adapter.tokens else ""
    kind, count = "DoRA" if adapter.options.get("use_dora") else "LoRA", len(adapter.targets) + len(adapter.parameters)
    return [f"{kind} of rank {adapter.rank} on {counted(count, 'module')} ({names}){whole}{rows}."]


def notes_on_speed(spec: Spec, model: ResolvedModel, profile: ModelProfile) -> list[str]:
    notes = profile.notes_on_sharing
    if not spec.action_traits.trains or spec.trainer.microbatches == 1:
        return notes
    if spec.trainer.microbatches % (replicas := spec.partition.replicas):
        notes.append(
            f"{replicas} replicas share {spec.trainer.microbatches} micro-batches unevenly. "
            f"trainer.microbatches={-(-spec.trainer.microbatches // replicas) * replicas} would be faster."
        )
    if profile.loss_needs_whole_batch and model.reduction == "auto":
        notes.append(
            f"The loss ({name_of_loss(model)}) is called on whole batches, which holds more activations: it was "
            "not found to be a plain mean or sum."
        )
    return notes


def warnings_on_data(spec: Spec, model: ResolvedModel, datasets: Datasets, batch: Batch) -> list[str]:
    warnings = list(datasets.warnings)
    is_causal = datasets.processor.task == "causal_lm" if datasets.processor else "models.gpt." in repr(model.layers)
    if is_causal and model.loss and spec.action_traits.needs_targets and _is_unshifted(batch):
        warnings.append(
            "The target equals the input, so the model learns to repeat each token, not to predict the next. Give "
            "pairs (tokens[:-1], tokens[1:]), or samples that are dicts with unshifted `labels`."
        )
    return warnings


def _is_unshifted(batch: Batch) -> bool:
    tokens = batch.input.get("input_ids") if isinstance(batch.input, Mapping) else batch.input
    if not (isinstance(tokens, Tensor) and isinstance(batch.target, Tensor) and tokens.shape == batch.target.shape):
        return False
    counted = batch.target != IGNORED
    return bool(counted.any() and (tokens == batch.target)[counted].all() and len(tokens.unique()) > 1)


def caveats_of_config(spec: Spec) -> list[str]:
    caveats = []
    if spec.backend.compression != "none" and spec.partition.replica_size > 1:
        caveats.append(
            f"backend.compression={spec.backend.compression} rounds the values and gradients that cross a cut, so "
            "results differ a little from those of the uncut model. backend.compression=none matches it."
        )
    return caveats
