"""Settles a run's adapter: a new one, that of the weights it starts from, or that of a PEFT folder."""

import copy
import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stagewise.common.extras import library
from stagewise.common.forking import in_a_child
from stagewise.config.actions import Scope
from stagewise.config.schema import AdapterSpec, Spec
from stagewise.config.stored_run import open_run
from stagewise.config.typed import show
from stagewise.errors import StagewiseError
from stagewise.huggingface.architectures import beside_the_text
from stagewise.huggingface.conversion import misread_by_peft, read_tensor, sketch_for
from stagewise.huggingface.matching import head_modules
from stagewise.kernels.products import is_linear
from stagewise.model.adapter import Sketch, adapter_of_folder, inherit_adapter, new_adapter
from stagewise.model.peft_folder import PeftFolder, cached_file, for_todays_layout, open_adapter
from stagewise.model.sources import open_builder
from stagewise.storage.peft_format import TENSORS, adapted_module
from stagewise.storage.resolved_model import ResolvedAdapter, ResolvedModel, stored_adapter
from stagewise.storage.tensor_files import StoredTensor, TensorBytes, index_tensors, same_bytes, write_tensors
from stagewise.storage.weights import open_weights, overlaid
from stagewise.training.checkpoint.tensor_store import bytes_of, read_stored


def with_adapter(spec: Spec, model: ResolvedModel, start: Mapping[str, Any]) -> ResolvedModel:
    """Return the model with its adapter, if any. `start` describes the weights that the run starts from."""
    if stored := stored_adapter(start):
        _refuse_other_origin(spec, start)
    elif spec.adapter.kind == "none":
        _refuse_settings_of_no_adapter(spec.adapter)
        return model
    elif spec.trainer.resume:
        raise StagewiseError(
            f"trainer.resume={spec.trainer.resume} was trained with no adapter. Drop adapter=lora, or start a new run "
            f"from it with model.weights={spec.trainer.resume}."
        )

    def settle() -> ResolvedModel:
        sketch = _of_pretrained(model) if model.name else _of_own_model(model, spec.seed)
        if spec.adapter.weights and not stored:
            return _from_folder(spec, model, sketch, open_adapter(spec.adapter.weights))
        adapter = inherit_adapter(spec.adapter, stored, sketch) if stored else new_adapter(spec.adapter, sketch)
        return dataclasses.replace(model, adapter=adapter)

    return settle() if model.name else in_a_child(settle)


def _refuse_settings_of_no_adapter(adapter: AdapterSpec) -> None:
    for key, value in vars(adapter).items():
        if value and value != getattr(AdapterSpec(), key):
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


def _of_pretrained(model: ResolvedModel) -> Sketch:
    assert model.module
    sketch, files = sketch_for(model), model.files
    modules: dict[str, Any] = dict(sketch.named_modules())
    # A new parameter that lies directly in the body, as wav2vec2's mask, does not make the body a head.
    owners = [name.rpartition(".")[0] for name in files.new]
    new = [name for name in owners if not isinstance(modules[name], library().PreTrainedModel)]
    heads = [*new, *(head_modules(sketch) if model.module["task"].endswith("_classification") else ())]
    output = [name for name, module in modules.items() if module is sketch.get_output_embeddings()]
    left_out = {*output, *beside_the_text(sketch), *_with_a_shared_weight(modules), *misread_by_peft(sketch)}
    return Sketch(modules, left_out, heads, files.grown, files.new_token_ids, new)


def _with_a_shared_weight(modules: Mapping[str, Any]) -> list[str]:
    """List the linear layers that share a weight, as Zamba's do. Their adapters could not be merged into it."""
    weights = {name: id(module.weight) for name, module in modules.items() if is_linear(module)}
    uses = Counter(weights.values())
    return [name for name, weight in weights.items() if uses[weight] > 1]


def _of_own_model(model: ResolvedModel, seed: int) -> Sketch:
    modules = open_builder(model, seed).modules()
    return Sketch(modules, [name for name, module in modules.items() if is_linear(module)][-1:])


def _from_folder(spec: Spec, model: ResolvedModel, sketch: Sketch, folder: PeftFolder) -> ResolvedModel:
    wanted = spec.adapter
    if spec.from_run and open_run(spec.from_run).has_adapter:
        # The folder replaces the run's adapter, whose rank and modules the config has only inherited.
        wanted = AdapterSpec(wanted.kind, dropout=wanted.dropout, weights=wanted.weights, merge=wanted.merge)
    adapted = {name.replace(".base_layer", "") for name in filter(None, map(adapted_module, folder.tensors))}
    if model.name and adapted - sketch.modules.keys():
        folder = for_todays_layout(folder, sketch_for(model))
    base = overlaid(model.files.tensors, open_weights(model.weights).tensors if model.weights else {})
    tensors = folder.tensors
    # PEFT saves embeddings that are targets, whether they have changed or not.
    unchanged = [name for name, stored in tensors.items() if name in base and same_bytes(stored, base[name])]
    adapter = adapter_of_folder(wanted, folder, sketch, unchanged)
    if spec.action_traits.trains and folder.config.get("ensure_weight_tying") and _adapts_both_ends(adapter, sketch):
        raise folder.refusal(
            "ensure_weight_tying",
            "by which PEFT's optimizer steps twice on one adapter, for the embedding and for the output. stagewise "
            "can run it, but not train it so. Set that to false in adapter_config.json to train the two apart.",
        )
    tensors = {name: stored for name, stored in tensors.items() if name not in unchanged}
    if adapter.changes_base and spec.action_traits.scope is not Scope.PLAN:
        tensors |= _residuals(model, adapter, sketch, folder, base)
    files = dataclasses.replace(model.files, of_adapter=tensors)
    stored_bytes = 4 if adapter.changes_base else model.stored_bytes
    return dataclasses.replace(model, adapter=adapter, files=files, stored_bytes=stored_bytes)


def _adapts_both_ends(adapter: ResolvedAdapter, sketch: Sketch) -> bool:
    return len({id(sketch.modules[name].weight) for name in adapter.targets}) < len(adapter.targets)


def _residuals(
    model: ResolvedModel, adapter: ResolvedAdapter, sketch: Sketch, folder: PeftFolder, base: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Return the targets' weights as the adapter's initialisation leaves them. PEFT repeats that on loading too."""
    if adapter.parameters:
        raise folder.refusal("init_lora_weights", "which stagewise cannot repeat on target_parameters. Merge it first.")

    def residual(name: str) -> Iterator[Any]:
        weight = read_tensor(model, f"{name}.weight", base, lambda key: read_stored(base[key]))
        if weight is None:
            raise folder.refusal("init_lora_weights", f"which needs the base's {name}.weight. Add model.weights=PATH.")
        try:
            yield bytes_of(_initialised(copy.deepcopy(sketch.modules[name]), weight, name, adapter))
        except (ImportError, ValueError, TypeError, LookupError, RuntimeError) as error:
            raise folder.refusal("init_lora_weights", f"which PEFT fails to repeat on '{name}': {error}") from None

    def write(entry: Path) -> None:
        weights: dict[str, Any] = {name: sketch.modules[name].weight for name in adapter.targets}
        tensors = {
            f"{name}.weight": TensorBytes("F32", list(weight.shape), 4 * weight.numel(), residual(name))
            for name, weight in weights.items()
        }
        write_tensors(entry / TENSORS, tensors)

    return index_tensors([cached_file(folder, base, write)])


def _initialised(layer: Any, weight: Tensor, name: str, adapter: ResolvedAdapter) -> Tensor:
    peft, (rank, alpha) = library("peft"), adapter.sizes_of(name)
    layer.to_empty(device="cpu").float().weight.detach().copy_(weight)
    settings = {"r": rank, "lora_alpha": alpha, "use_rslora": adapter.use_rslora, **adapter.initialisation}
    with warnings.catch_warnings(action="ignore"):
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"], **settings), nn.Sequential(layer))
    return layer.weight.detach()
