"""The whole model in one process, as an ordinary nn.Module."""

import contextlib
import dataclasses
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stagewise.common.seeding import generator_states, restore_generators
from stagewise.config.from_data import fill_from_data
from stagewise.config.schema import Spec
from stagewise.config.stored_run import find_weights, with_stored_base
from stagewise.data.info import DataInfo
from stagewise.huggingface.conversion import read_tensor, sketch_for
from stagewise.huggingface.end_tokens import add_trained_ends
from stagewise.huggingface.folder import CONFIG, find_folder
from stagewise.huggingface.matching import match_files
from stagewise.huggingface.saving import load_generation_config, save_merged_from_now
from stagewise.inspection.resolving import resolve_model
from stagewise.model.builder import CPU, PLAIN
from stagewise.model.frozen.choice import round_as_held
from stagewise.model.profile import profile_model, profile_state
from stagewise.model.shard import ModelShard
from stagewise.model.sources import open_builder
from stagewise.planning.costs import LayerProfile
from stagewise.storage.checkpoints import find_checkpoint
from stagewise.storage.resolved_model import PretrainedFiles, ResolvedModel
from stagewise.storage.run_directory import ADAPTER, FINAL_WEIGHTS
from stagewise.storage.starting_point import StartingPoint
from stagewise.storage.tensor_files import StoredTensor
from stagewise.storage.weights import DESCRIPTION, Weights, open_weights
from stagewise.training.checkpoint.frozen import check_fingerprint, fingerprint
from stagewise.training.checkpoint.tensor_store import read_stored
from stagewise.training.datasets import Datasets


def weights_of(path: Path) -> Weights:
    """Open the weights of a run or a checkpoint, and refuse any that stagewise did not write."""
    if (find_weights(path) / DESCRIPTION).exists():
        return open_weights(str(path), "run_dir")
    return Weights.of(find_checkpoint(str(path), warnings.warn, "run_dir"))


def stored_model(path: Path) -> tuple[ResolvedModel, Weights, list[Path]]:
    """Return a run's model and weights, and the folders in which its small files may lie."""
    weights, folders = weights_of(path), [path / name for name in (FINAL_WEIGHTS, ADAPTER, "")]
    resolved = dataclasses.replace(ResolvedModel.from_stored(weights.description), partial_weights=False)
    if weights.left_out and resolved.name:
        name = weights.description["frozen"]["model_name"]
        folders.append(find_folder(name, resolved.revision))
        is_resized = bool(resolved.new_tokens or (resolved.adapter and resolved.adapter.vocabulary))
        tensors = match_files(folders[-1], f"model.name={name}", sketch_for(resolved), is_resized).tensors
        resolved = dataclasses.replace(resolved, files=PretrainedFiles(tensors))
    elif resolved.name and not resolved.adapter and (find_weights(path) / CONFIG).exists():
        # Earlier releases did not record which tensors of a merged model are parts of one.
        tensors = match_files(find_weights(path), f"run_dir={path}", sketch_for(resolved)).tensors
        weights = dataclasses.replace(weights, tensors=tensors)
    return resolved, weights, folders


def load_unsplit(path: Path) -> nn.Module:
    with _like_a_worker():
        resolved, weights, folders = stored_model(path)
        model: Any = _assemble(resolved, weights.description["seed"], weights)
        if resolved.name:
            load_generation_config(model, folders)
            if model.can_generate():  # a checkpoint has no generation_config.json of its own
                add_trained_ends(model.generation_config, weights.description.get("fitted"))
        return model.eval()


def build_unsplit(spec: Spec, resolved: ResolvedModel | None = None) -> nn.Module:
    """Return the model as a run of this spec starts with it. Without `resolved`, the data is opened to find that."""
    with _like_a_worker():
        weights, folders = open_weights(spec.model.weights) if spec.model.weights else None, []
        if not resolved:
            spec = with_stored_base(spec, weights.description if weights else {}, resumes=False)
            datasets = Datasets(spec, None)
            info = DataInfo(datasets.main, batch := datasets.sample(), {})
            spec = fill_from_data(dataclasses.replace(spec, lr_scheduler={}), info.look_up)
            resolved = resolve_model(spec, datasets, batch, info, weights.description if weights else {})
            folders = [datasets.processor.folder] if datasets.processor else []
        model = _assemble(resolved, spec.seed, weights)
        if folders:
            load_generation_config(model, folders)
        return model.train()


def stored_for(resolved: ResolvedModel, weights: Weights | None) -> tuple[list[LayerProfile], dict[str, StoredTensor]]:
    """Return the model's layers, and the stored tensors that they start from. No weight is allocated."""
    layers, _ = profile_model(open_builder(resolved, seed=0), torch.zeros(1), run=False)
    return layers, _found(resolved, weights, layers)


def _found(resolved: ResolvedModel, weights: Weights | None, layers: list[LayerProfile]) -> dict[str, StoredTensor]:
    shapes = {name: list(shape) for layer in layers for name, shape in layer.state.items()}
    canonical = {name: tie for layer in layers for name, tie in layer.canonical.items()}
    start, fix = StartingPoint(weights, weights and weights.base()), "Have the layers' classes changed since?"
    return start.tensors(resolved, shapes, canonical, resolved.partial_weights, fix)


def _assemble(resolved: ResolvedModel, seed: int, weights: Weights | None) -> nn.Module:
    builder = open_builder(resolved, seed)
    shard = ModelShard(builder, {layer.name: PLAIN for layer in builder.layers})
    found = _found(resolved, weights, [profile_state(builder, built) for built in shard.layers.values()])
    shard.load(
        lambda name: read_tensor(resolved, resolved.stored_name(name), found, lambda key: read_stored(found[key])),
        warnings.warn,
    )
    model = builder.assemble(shard.layers)
    if weights and (expected := weights.left_out):
        for name, weight in model.named_parameters():
            check_fingerprint(resolved.stored_name(name), fingerprint(weight), expected)
    round_as_held(builder, model, trains=True)
    if resolved.name and resolved.adapter:
        save_merged_from_now(model)
    return model


@contextlib.contextmanager
def _like_a_worker() -> Iterator[None]:
    """Make the working directory importable, and restore the caller's random state afterwards."""
    states = generator_states(CPU)
    sys.path.insert(0, directory := os.getcwd())
    try:
        yield
    finally:
        sys.path.remove(directory)
        restore_generators(states, CPU)
