"""Makes the `ResolvedModel`: which module and loss the config means, how it is adapted, and whether it is packed."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stagewise.common.extras import library
from stagewise.common.forking import in_a_child
from stagewise.config.schema import AdapterSpec, Spec
from stagewise.config.stored_run import open_run
from stagewise.config.typed import show
from stagewise.data.chats.store import Chats
from stagewise.data.info import DataInfo
from stagewise.data.loader import Batch
from stagewise.errors import StagewiseError
from stagewise.huggingface.conversion import sketch_for
from stagewise.huggingface.matching import head_modules
from stagewise.huggingface.pretrained import resolve_pretrained
from stagewise.inspection.probe.packing import Verdict, try_packing
from stagewise.kernels.products import is_linear
from stagewise.model.adapter import Modules, inherit_adapter, resolve_adapter
from stagewise.model.existing import ModuleBuilder
from stagewise.model.sources import open_builder
from stagewise.storage.resolved_model import ResolvedAdapter, ResolvedModel, stored_adapter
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
        return dataclasses.replace(model, adapter=_adapter_for(spec, model, start))
    model = ResolvedModel(**vars(spec.model))
    # A module that takes `labels` computes the loss of dict samples itself, unless another loss was chosen.
    may_have_loss = batch.is_flat and model.module and model.loss == _DEFAULT_LOSS and model.output is None
    if may_have_loss and in_a_child(lambda: ModuleBuilder(model, spec.seed).caller.takes_labels):
        model = dataclasses.replace(model, loss=None)
    model = dataclasses.replace(model, adapter=_adapter_for(spec, model, start))
    if model.weights and (model.adapter or model.freeze):
        return dataclasses.replace(model, stored_bytes=bytes_an_entry(open_weights(model.weights).tensors.values()))
    return model


def _adapter_for(spec: Spec, model: ResolvedModel, start: Mapping[str, Any]) -> ResolvedAdapter | None:
    if stored := stored_adapter(start):
        _refuse_other_origin(spec, start)
    elif spec.adapter.kind == "none":
        _refuse_settings_of_no_adapter(spec.adapter)
        return None
    elif spec.trainer.resume:
        raise StagewiseError(
            f"trainer.resume={spec.trainer.resume} was trained with no adapter. Drop adapter=lora, or start a new run "
            f"from it with model.weights={spec.trainer.resume}."
        )

    def settle() -> ResolvedAdapter:
        modules, output, heads = _of_pretrained(model) if model.name else _of_own_model(model, spec.seed)
        if stored:
            return inherit_adapter(spec.adapter, stored, modules, output, heads)
        wanted = spec.adapter
        if wanted.weights and spec.from_run and open_run(spec.from_run).has_adapter:
            # The folder replaces the run's adapter, whose rank and modules the config has only inherited.
            wanted = AdapterSpec(wanted.kind, dropout=wanted.dropout, weights=wanted.weights, merge=wanted.merge)
        return resolve_adapter(wanted, modules, output, heads)

    return settle() if model.name else in_a_child(settle)


def _refuse_settings_of_no_adapter(adapter: AdapterSpec) -> None:
    for key, value in vars(adapter).items():
        if value != getattr(AdapterSpec(), key):
            raise StagewiseError(
                f"adapter.{key}={show(value)}, but this run has no adapter. Add adapter=lora, or drop it."
            )


def _refuse_other_origin(spec: Spec, start: Mapping[str, Any]) -> None:
    """Refuse `adapter.weights` unless it names the folder that the stored adapter itself began from."""
    given, run = spec.adapter.weights, spec.trainer.resume or spec.model.weights
    if not (given and run):
        return
    began_from = start.get("reusable", {}).get("adapter", {}).get("weights")
    if not began_from or Path(given).expanduser().resolve() != Path(began_from).expanduser().resolve():
        raise StagewiseError(
            f"adapter.weights={given}, but {run} has an adapter of its own, and a run has only one. Drop "
            "adapter.weights, or give it with the base model: model.name or model.weights, and adapter=lora."
        )


def _of_pretrained(model: ResolvedModel) -> tuple[Modules, list[str], list[str]]:
    """Return the model's modules, the names of its output layer, and those of its heads."""
    assert model.module
    sketch = sketch_for(model)
    modules: dict[str, Any] = dict(sketch.named_modules())
    # A new parameter that lies directly in the body, as wav2vec2's mask, does not make the body a head.
    owners = [name.rpartition(".")[0] for name in model.files.new]
    heads = [name for name in owners if not isinstance(modules[name], library().PreTrainedModel)]
    heads += head_modules(sketch) if model.module["task"].endswith("_classification") else []
    output = [name for name, module in modules.items() if module is sketch.get_output_embeddings()]
    return modules, output, heads


def _of_own_model(model: ResolvedModel, seed: int) -> tuple[Modules, list[str], list[str]]:
    modules = open_builder(model, seed).modules()
    return modules, [name for name, module in modules.items() if is_linear(module)][-1:], []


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
