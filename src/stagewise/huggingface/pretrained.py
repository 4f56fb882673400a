"""Fits a pretrained model to the data, and refuses it if its files and its tensors do not match."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stagewise.common.tree import describe, dtype_name, tensors_in
from stagewise.config.instantiate import target_of
from stagewise.config.schema import Node, Spec
from stagewise.data.info import DataInfo
from stagewise.data.loader import Batch
from stagewise.errors import StagewiseError, counted, listing
from stagewise.huggingface.architectures import model_class, text_only_class
from stagewise.huggingface.build import from_config
from stagewise.huggingface.chat_template import saved_template
from stagewise.huggingface.conversion import sketch_of
from stagewise.huggingface.end_tokens import saved_generation_config
from stagewise.huggingface.folder import CONFIG
from stagewise.huggingface.loss import WithRouterLoss
from stagewise.huggingface.matching import Match, match_files, untied_in_files
from stagewise.huggingface.new_tokens import NewTokens
from stagewise.huggingface.source import PretrainedSource
from stagewise.model.peft_folder import open_adapter
from stagewise.storage.resolved_model import PretrainedFiles, ResolvedModel, stored_adapter
from stagewise.storage.tensor_files import bytes_an_entry
from stagewise.storage.weights import open_weights

_DATA_FOR = {
    "causal_lm": "token ids, with the next tokens as the target, as data=text gives",
    "text_classification": "token ids, with a class or a number as the target, as data=csv gives for a column of text",
    "seq2seq_lm": "token ids, with other token ids as the target, as data=csv gives for two columns of text",
    "audio_classification": "waveforms or spectrograms, with a class as the target",
    "image_classification": "images, with a class as the target, as data=image_folder gives",
}


def resolve_pretrained(
    spec: Spec, source: PretrainedSource, batch: Batch, info: DataInfo, fitted: Any, start: Mapping[str, Any]
) -> ResolvedModel:
    """Return the pretrained model as an ordinary module. `start` describes the weights that the run starts from."""
    _keep_the_class_of_the_start(spec, source, start)
    config, kind = source.config, source.model_class(source.task)
    _check_data(source, kind.main_input_name, batch)
    if source.task.endswith("_classification"):
        _set_labels(config, batch, info, (fitted or {}).get("classes"))
    dtype = start.get("model", {}).get("published_dtype") or (config.dtype and dtype_name(config.dtype))
    in_16_bits = config.dtype in (torch.bfloat16, torch.float16)
    config.architectures, config.dtype = [kind.__name__], torch.float32
    config.name_or_path = ""  # a path on this host
    text = _config_of_class(config, kind).to_json_string(use_diff=False)
    sketch, untied = sketch_of(source.task, text), list[str]()
    if source.only_plans and not any(source.folder.glob("*.safetensors")):
        match, stored_bytes = Match(), 2 if in_16_bits else 4
    else:
        untied = untied_in_files(source.folder, source.key, sketch)
        if trained := start.get("model", {}).get("module"):
            untied = trained.get("untied", [])  # its weights were trained with these ties
        match = match_files(source.folder, source.key, sketch_of(source.task, text, *untied), source.is_resized)
        stored_bytes = (2 if in_16_bits else 4) if source.quantization else bytes_an_entry(match.tensors.values())
    # Stored weights that a run starts from are checked against the whole model themselves.
    notes = [*source.notes, *([] if spec.model.weights or spec.trainer.resume else _account(spec, source.key, match))]
    module: Node = {"_target_": f"{from_config.__module__}.{from_config.__name__}", "task": source.task, "config": text}
    if untied:
        module["untied"] = untied
    if (spec.adapter.kind != "none" or spec.action_traits.generates) and _has_fused_experts(sketch):
        module["experts_implementation"] = "eager"  # the others upcast all experts at once
    texts = {CONFIG: text, **saved_template(fitted, lambda: source.template)}
    texts |= saved_generation_config(source, fitted)
    new = [name for name, _ in sketch.named_parameters() if name in {*match.new_head, *match.missing} - {*untied}]
    files = PretrainedFiles(
        match.tensors,
        source.companions,
        texts,
        source.name,
        new,
        source.has_other_config(),
        match.files_of_old_head,
        quantization_config=source.quantization_config,
    )
    if source.new_tokens:
        files = _with_new_tokens(spec, source.new_tokens, files, sketch_of(source.task, text, *untied), start)
    elif match.grown:  # the adapter brings them
        tensors = {name: stored for name, stored in files.tensors.items() if name not in match.grown}
        files = dataclasses.replace(files, tensors=tensors, grown=match.grown)
    model = ResolvedModel(**vars(spec.model), files=files, stored_bytes=stored_bytes, notes=tuple(notes))
    model = dataclasses.replace(model, published_dtype=dtype, quantization=source.quantization)
    no_cache = {"use_cache": False} if _takes_use_cache(sketch) else {}
    output = None if model.loss is None and model.output == "logits" else model.output  # its own loss is another field
    model = dataclasses.replace(
        model, module=module, revision=source.commit, keywords=no_cache | model.keywords, output=output
    )
    return _with_router_loss(model, sketch) if spec.action_traits.needs_targets else model


def _keep_the_class_of_the_start(spec: Spec, source: PretrainedSource, start: Mapping[str, Any]) -> None:
    """Build a vision wrapper's text model alone if the run starts from tensors that have the names of that."""
    alone = text_only_class(source.config) if source.task == "causal_lm" else None
    if not alone:
        return
    if trained := (start.get("model", {}).get("module") or {}).get("config"):
        is_alone = json.loads(trained)["architectures"] == [alone.__name__]
    else:
        adapted = open_adapter(spec.adapter.weights).tensors if spec.adapter.weights else ()
        is_alone = any(name.startswith("model.layers.") for name in adapted)
    if is_alone:
        source.config.architectures = [alone.__name__]


def _config_of_class(config: Any, kind: Any) -> Any:
    """Return just the text's section for a wrapper's text model, so that the results promise no image encoder."""
    section = config.get_text_config()
    if kind is not text_only_class(config) or model_class("causal_lm", section) is not kind:
        return config
    section = copy.deepcopy(section)
    section.architectures, section.dtype = config.architectures, config.dtype
    return section


def _with_new_tokens(
    spec: Spec, tokens: NewTokens, files: PretrainedFiles, sketch: Any, start: Mapping[str, Any]
) -> PretrainedFiles:
    trained, has_adapter = start.get("model", {}).get("new_tokens", ()), bool(stored_adapter(start))
    if (has_adapter or spec.trainer.resume) and (added := [token for token in tokens.ids if token not in trained]):
        whole = (
            "merge its adapter with action=export, and give that folder as model.name"
            if has_adapter
            else "use from_run"
        )
        raise StagewiseError(
            f"model.new_tokens adds {listing(added)}, but {spec.trainer.resume or spec.model.weights} was trained "
            f"without. Drop that. To add tokens to what it has learned, {whole}."
        )
    is_fresh = spec.model.weights and not (has_adapter or spec.trainer.resume)
    weights = open_weights(spec.model.weights).tensors if spec.model.weights and is_fresh else {}
    return tokens.grow(files, sketch, weights, trained if is_fresh else (), spec.seed)


def _account(spec: Spec, key: str, match: Match) -> list[str]:
    """Refuse a model and files that do not match, and return notes on the differences that are allowed."""
    given = open_adapter(spec.adapter.weights).tensors if spec.adapter.weights else {}
    head, missing = ([name for name in names if name not in given] for names in (match.new_head, match.missing))
    if (missing or match.surplus) and not spec.model.partial_weights:
        lines = [
            f"  what {how} ({counted(len(names), 'tensor')}): {listing(names, most=6)}"
            for how, names in (("no file holds, and would be random", missing), ("is only stored", match.surplus))
            if names
        ]
        fix = (
            f"Check that the files are whole, and that {CONFIG} and model.config describe them. To load only what "
            "fits, add model.partial_weights=true."
        )
        raise StagewiseError("\n".join([f"The model does not fit the files of {key}:", *lines, fix]))
    if head and spec.action_traits.needs_trained_model:
        raise StagewiseError(
            f"action={spec.action}: {key} has no trained {listing(head, most=6)} for this data. "
            "Train it first, and add trainer.resume=RUN_DIRECTORY."
        )
    notes = []
    if new := [*head, *missing]:
        notes.append(f"Newly initialised, since {key} has none that fits: {listing(new, most=6)}.")
    if unused := [*match.surplus, *match.of_other_tasks]:
        notes.append(f"Left out, since this model has no use for them: {listing(unused, most=6)}.")
    return notes


def _takes_use_cache(model: Any) -> bool:
    """Return whether the forward takes that keyword, which a vision wrapper may hand on without naming it."""
    parameters = inspect.signature(model.forward).parameters
    return "use_cache" in parameters or ("kwargs" in parameters and model.can_generate())


def _has_fused_experts(model: Any) -> bool:
    return model.config.get_text_config()._experts_implementation not in (None, "eager")  # noqa: SLF001


def _with_router_loss(model: ResolvedModel, sketch: Any) -> ResolvedModel:
    settings = sketch.config.get_text_config()
    # DBRX has it on the model under the usual name, and in its config under another.
    found = (
        getattr(owner, name, None) for owner in (sketch, settings) for name in ("router_aux_loss_coef", "aux_loss_coef")
    )
    coefficient = next(filter(None, found), None)
    if not (
        getattr(settings, "output_router_logits", False) and coefficient and model.loss and model.output == "logits"
    ):
        return model
    inner = model.loss if inspect.isclass(target_of(model.loss, "model.loss")) else {**model.loss, "_partial_": True}
    target = f"{WithRouterLoss.__module__}.{WithRouterLoss.__name__}"
    return dataclasses.replace(model, output=None, loss={"_target_": target, "loss": inner, "coefficient": coefficient})


def _check_data(source: PretrainedSource, input_name: str, batch: Batch) -> None:
    input, target, task = batch.input, batch.target, source.task
    main: Any = input.get(input_name) if isinstance(input, Mapping) else next(iter(tensors_in(input)), None)
    axes = {"image_classification": (4,), "audio_classification": (2, 3)}.get(task)
    fits = isinstance(main, Tensor) and main.dim() in (axes or (2,)) and main.is_floating_point() == bool(axes)
    if fits and isinstance(target, Tensor):
        shapes_fit = {"causal_lm": target.shape == main.shape, "seq2seq_lm": target.dim() == 2}
        fits = shapes_fit.get(task, target.is_floating_point() or target.dim() == 1)
    if not fits:
        raise StagewiseError(
            f"The model does not fit the data: {source.key} ({task}) needs {_DATA_FOR[task]}, "
            f"but a batch has input {describe(batch.input)} and target {describe(target)}. "
            "Choose other data, or set model.task."
        )
    if task == "seq2seq_lm" and target is None and "decoder_input_ids" not in input:
        raise StagewiseError(
            f"{source.key} writes text token by token, which action=predict cannot do. Use action=generate, with "
            "generate.prompt or a file of prompts."
        )
    if not axes and main.shape[1] > source.positions:
        raise StagewiseError(
            f"The model does not fit the data: {source.key} reads at most {source.positions} tokens, but a "
            f"sample has {main.shape[1]}. Shorten the samples, as with data.length={source.positions}."
        )


def _set_labels(config: Any, batch: Batch, info: DataInfo, classes: list[Any] | None) -> None:
    count = len(classes) if classes else info.look_up("outputs", "model.name", optional=True)
    if classes:
        config.id2label = {number: str(name) for number, name in enumerate(classes)}
        config.label2id = {name: number for number, name in config.id2label.items()}
    elif count:
        config.num_labels = count
    if isinstance(batch.target, Tensor):
        config.problem_type = "regression" if batch.target.is_floating_point() else None
