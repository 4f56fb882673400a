"""Writes a run's results from a checkpoint: `weights/`, `adapter/`, and the two merged."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagewise.errors import StagewiseError, listing
from stagewise.storage import peft_format
from stagewise.storage.adapter_base import BASES, AdapterBase
from stagewise.storage.checkpoints import WEIGHTS, Checkpoint
from stagewise.storage.files import write_json
from stagewise.storage.resolved_model import PretrainedFiles, ResolvedAdapter, ResolvedModel
from stagewise.storage.tensor_files import StoredTensor, TensorBytes, index_tensors, write_tensors
from stagewise.storage.weights import (
    DESCRIPTION,
    FORMAT,
    FURTHER_STATE,
    LOSS,
    LOSS_FOLDER,
    Weights,
    write_index,
)


def export(checkpoint: Checkpoint, folder: Path, pretrained: PretrainedFiles) -> None:
    """Write the checkpoint's adapter into `folder` if it has one, and otherwise its weights."""
    weights = Weights.of(checkpoint)
    model = ResolvedModel.from_stored(weights.description)
    with drafting(folder, pretrained, is_whole=not model.adapter) as draft:
        if model.adapter:
            base = _base_of(weights, folder.parent, pretrained, model.adapter) if model.name else None
            brought = [*model.adapter.replaced, *filter(peft_format.adapted_module, weights.tensors)]
            tensors = {name: weights.tensors[name] for name in brought if name in weights.tensors}
            _write_adapter(draft, tensors | index_tensors(checkpoint.files(WEIGHTS)), model, base)
            write_json(draft / DESCRIPTION, {"format": FORMAT, **weights.description})
        else:
            _copy_weights(draft, weights)


def _copy_weights(draft: Path, weights: Weights) -> None:
    if weights.left_out:
        raise StagewiseError(f"frozen/ has lost {listing(weights.left_out, most=3)}, so the weights cannot be written.")
    of_the_loss = {stored.file for name, stored in weights.tensors.items() if name.startswith(LOSS)}
    # Copies, not links: saving over one of them must not damage the checkpoint.
    for file in {stored.file for stored in weights.tensors.values()}:
        # The loss's state lies apart, so that the files at the top load into the model.
        place = draft / LOSS_FOLDER if file in of_the_loss else draft
        place.mkdir(exist_ok=True)
        shutil.copyfile(file, place / os.path.basename(file))
    tensors = {name: stored for name, stored in weights.tensors.items() if stored.file not in of_the_loss}
    files = {name: os.path.basename(stored.file) for name, stored in tensors.items()}
    write_index(draft, files, sum(stored.size for stored in tensors.values()))
    _describe(draft, weights.description)


def _base_of(weights: Weights, run_dir: Path, pretrained: PretrainedFiles, adapter: ResolvedAdapter) -> str | None:
    """Return the name from which transformers loads the adapter's base model. Write that model if need be."""
    base = AdapterBase(weights, pretrained, adapter)
    if base.is_published:
        return pretrained.name
    if pretrained.quantization_config:  # its weights stay as they were published
        config = json.loads(pretrained.texts["config.json"]) | {"quantization_config": pretrained.quantization_config}
        pretrained = dataclasses.replace(pretrained, texts=pretrained.texts | {"config.json": json.dumps(config)})
    folder = (run_dir / BASES / base.digest).absolute()
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with drafting(folder, pretrained, is_whole=True) as draft:
            base.write(draft)
    return str(folder)


def _write_adapter(draft: Path, trained: dict[str, StoredTensor], model: ResolvedModel, base: str | None) -> None:
    assert model.adapter
    files: defaultdict[str, dict[str, TensorBytes]] = defaultdict(dict)
    for name, stored in trained.items():
        known = peft_format.peft_name(name, model.adapter)
        files[peft_format.TENSORS if known else FURTHER_STATE][known or name] = TensorBytes.of(stored)
    for file, tensors in files.items():
        write_tensors(draft / file, tensors)
    write_json(draft / peft_format.CONFIG, peft_format.adapter_config(model, base))


def describe_merged(draft: Path, description: dict[str, Any], model: ResolvedModel, published: dict[str, str]) -> None:
    """Describe merged tensors as a model without an adapter. `published` has their names in the files."""
    reusable = {name: section for name, section in description.get("reusable", {}).items() if name != "adapter"}
    reusable["model"] = {**reusable.get("model", {}), "frozen_dtype": "stored"}
    plain = dataclasses.replace(model, adapter=None, frozen_dtype="stored").to_stored()
    _describe(draft, {**description, "model": plain, "reusable": reusable, "published": published})


def _describe(draft: Path, description: dict[str, Any]) -> None:
    write_json(draft / DESCRIPTION, {"format": 1, **{key: v for key, v in description.items() if key != "frozen"}})


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.draft")


@contextlib.contextmanager
def drafting(folder: Path, pretrained: PretrainedFiles, is_whole: bool) -> Iterator[Path]:
    """Yield a folder with the tokenizer's and the config's files, which replaces `folder` if all goes well."""
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        for file in pretrained.copies:
            shutil.copyfile(file, draft / os.path.basename(file))
        for name, text in pretrained.texts.items():
            if is_whole or name != "config.json":  # with that, transformers would take it for a model
                (draft / name).write_text(text, encoding="utf-8")
        yield draft
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
