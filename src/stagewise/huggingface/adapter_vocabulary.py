"""The tokenizer and the size of vocabulary that an adapter was trained with, which may not be its base model's."""

import json
from pathlib import Path
from typing import Any

from stagewise.config.schema import Spec
from stagewise.config.stored_run import find_weights
from stagewise.errors import StagewiseError
from stagewise.huggingface.conversion import sketch_of
from stagewise.model.peft_folder import open_adapter
from stagewise.storage.checkpoints import MANIFEST
from stagewise.storage.peft_format import adapted_module, has_tokenizer
from stagewise.storage.resolved_model import stored_adapter
from stagewise.storage.run_directory import ADAPTER
from stagewise.storage.weights import DESCRIPTION


def adapters_vocabulary(spec: Spec, task: str, config: Any) -> tuple[Path | None, int | None]:
    """Return the tokenizer's folder and the vocabulary's size. Each is None where the base model's holds."""
    given, tokenizer, size = spec.trainer.resume or spec.model.weights, None, None
    weights = find_weights(Path(given).expanduser(), (ADAPTER,)) if given else None
    if weights and (stored := stored_adapter(_description_in(weights))):
        size = stored.vocabulary
        if stored.tokenizer:
            # A checkpoint holds no tokenizer, and lies two folders below its run.
            places = weights, weights.absolute().parent.parent / ADAPTER, Path(stored.tokenizer)
            if not (tokenizer := next(filter(has_tokenizer, places), None)):
                raise StagewiseError(f"{given} was trained with the tokenizer in {stored.tokenizer}. Put that back.")
    elif spec.adapter.weights and spec.adapter.kind != "none":
        folder = open_adapter(spec.adapter.weights)
        tokenizer = folder.path if has_tokenizer(folder.path) else None
        shapes = {name: stored.shape for name, stored in folder.tensors.items() if not adapted_module(name)}
        size = _vocabulary_in(shapes, task, config) if shapes else None
    return tokenizer, size


def _description_in(folder: Path) -> dict[str, object]:
    try:
        return {**json.loads((folder / (MANIFEST if (folder / MANIFEST).exists() else DESCRIPTION)).read_bytes())}
    except (OSError, ValueError, TypeError):  # no run wrote it, or whoever opens the weights says what is wrong
        return {}


def _vocabulary_in(shapes: dict[str, list[int]], task: str, config: Any) -> int | None:
    if not hasattr(config.get_text_config(), "vocab_size"):
        return None
    model = sketch_of(task, config.to_json_string(use_diff=False))
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = [f"{name}.weight" for name, module in model.named_modules() if any(module is end for end in ends)]
    # A model may have more rows than its config says, so only the difference counts.
    growth = (shapes[name][0] - len(model.get_parameter(name)) for name in names if name in shapes)
    return config.get_text_config().vocab_size + next(growth, 0)
