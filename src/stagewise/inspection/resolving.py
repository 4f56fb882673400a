"""Makes the `ResolvedModel`: which module and loss the config means, how it is adapted, and whether it is packed."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from stagewise.common.forking import in_a_child
from stagewise.common.tree import tensors_in
from stagewise.config.schema import Spec
from stagewise.data.chats.store import Chats
from stagewise.data.info import DataInfo
from stagewise.data.loader import Batch
from stagewise.errors import StagewiseError
from stagewise.huggingface.pretrained import resolve_pretrained
from stagewise.inspection.adapting import with_adapter
from stagewise.inspection.probe.packing import Verdict, try_packing
from stagewise.model.existing import ModuleBuilder
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.storage.tensor_files import bytes_an_entry
from stagewise.storage.weights import open_weights
from stagewise.training.datasets import Datasets
from stagewise.training.objective import open_objective

_DEFAULT_LOSS = {"_target_": "torch.nn.CrossEntropyLoss"}
_PLAIN_LOSS = {"_target_": "stagewise.models.loss.SupervisedLoss"}


def resolve_model(
    spec: Spec, datasets: Datasets, batch: Batch, info: DataInfo, start: Mapping[str, Any]
) -> ResolvedModel:
    """Return the model, whole and padded. `start` is the stored description of the weights that the run starts from."""
    if datasets.processor:
        model = resolve_pretrained(spec, datasets.processor, batch, info, datasets.fitted, start)
        return with_adapter(spec, dataclasses.replace(model, only_text=_has_only_text(spec, datasets, batch)), start)
    model = ResolvedModel(**vars(spec.model))
    # A module that takes `labels` computes the loss of dict samples itself, unless another loss was chosen.
    may_have_loss = batch.is_flat and model.module and model.loss == _DEFAULT_LOSS and model.output is None
    if may_have_loss and in_a_child(lambda: ModuleBuilder(model, spec.seed).caller.takes_labels):
        model = dataclasses.replace(model, loss=None)
    model = with_adapter(spec, model, start)
    if model.weights and (model.adapter or model.freeze):
        return dataclasses.replace(model, stored_bytes=bytes_an_entry(open_weights(model.weights).tensors.values()))
    return model


def _has_only_text(spec: Spec, datasets: Datasets, batch: Batch) -> bool:
    """Tell whether all batches are only tokens. The user's own dataset or collate function may bring an image later."""
    loaders = filter(None, (datasets.main, datasets.val))
    is_built_in = all(type(loader.dataset).__module__.startswith("stagewise.") for loader in loaders)
    return is_built_in and not spec.data.collate and not any(map(torch.is_floating_point, tensors_in(batch.input)))


def packed_if_possible(spec: Spec, model: ResolvedModel, datasets: Datasets) -> ResolvedModel:
    """Return a language model packed, or else with a note on why it is not."""
    traits, trains = spec.action_traits, spec.action_traits.plans_for_training
    has_chats = isinstance(datasets.main.dataset, Chats) and traits.needs_targets and not spec.data.collate
    if not (datasets.processor and (has_chats or traits.generates)):
        return model
    reason: str | None
    objective = open_objective(spec, model)
    trains = trains and objective.has_dropout
    has_own_metrics = any(node and not node["_target_"].startswith("stagewise.") for node in spec.metrics.values())
    if has_chats and (
        model.loss != _PLAIN_LOSS
        or not (spec.is_supervised or objective.takes_packed)
        or model.reduction != "auto"
        or has_own_metrics
    ):
        reason = "the loss or a metric needs the whole of the model's output"
    elif datasets.processor.task != "causal_lm" or model.output != "logits" or model.keywords.keys() - {"use_cache"}:
        reason = "the model is not called as a plain causal one"
    else:
        verdict = _tried(model, spec.seed, trains)
        if not (reason := verdict.obstacle):
            draws = verdict.draws_random or bool(trains and model.adapter and model.adapter.dropout)
            # Under dropout, each chat has a prefix of its own. A plan with no data imagines chats that are all alike.
            is_imagined = datasets.processor.only_plans and not datasets.main.source
            limit = verdict.sharing_limit if spec.trainer.share_prefixes and not (draws or is_imagined) else 0
            return dataclasses.replace(model, packed=True, draws_random=draws, sharing_limit=limit)
    cost = "Chats are padded, which is slower than packing them"
    if traits.generates:
        cost = "Each token needs a pass over the whole text, as no cache is used"
    return dataclasses.replace(model, notes=(*model.notes, f"{cost}: {reason}."))


def _tried(model: ResolvedModel, seed: int, trains: bool) -> Verdict:
    try:
        return in_a_child(lambda: try_packing(model, seed, trains))
    except StagewiseError as error:
        print(f"Packing could not be tried: {error}")
        return Verdict("packing could not be tried on this model (see logs/worker-0.log)")
