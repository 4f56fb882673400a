"""Accounts for every tensor of a pretrained model and of its files, both ways."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagewise.common.extras import library
from stagewise.errors import StagewiseError, listing
from stagewise.huggingface.conversion import Found, find_stored
from stagewise.huggingface.folder import CONFIG
from stagewise.storage.tensor_files import StoredTensor, same_bytes
from stagewise.storage.weights import LOSS, open_weights

# These match masks, positions and counters, which older files hold and models compute by themselves.
_COMPUTED = (
    r"(^|\.)(inv_freq|position_ids|masked_bias|causal_mask|_float_tensor|version|num_batches_tracked)$",
    r"(^|\.)(attn|attention|crossattention)\.bias$",
)


@dataclass(frozen=True)
class Match:
    """What the files give a model, and what is left over on either side."""

    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # as `PretrainedFiles.tensors`
    new_head: list[str] = field(default_factory=list)  # the files are for another task, or for other classes
    missing: list[str] = field(default_factory=list)  # the files should hold them
    of_other_tasks: list[str] = field(default_factory=list)  # stored heads and towers that this class does not have
    surplus: list[str] = field(default_factory=list)  # stored, and the model should have a place for them
    files_of_old_head: list[str] = field(default_factory=list)
    grown: list[str] = field(default_factory=list)  # `tensors` has them for another vocabulary


def untied_in_files(folder: Path, key: str, model: Any) -> list[str]:
    """List the tied parameters that are stored with values of their own. transformers unties those, as in Flan-T5."""
    stored = find_stored(model, _tensors_in(folder), key)
    whole = {name: found.entries[name] for name, found in stored.items() if name in found.entries}
    pairs = [pair for pair in model.all_tied_weights_keys.items() if all(name in whole for name in pair)]
    return [name for name, source in pairs if not same_bytes(whole[name], whole[source])]


def match_files(folder: Path, key: str, model: Any, is_resized: bool = False) -> Match:
    """Match the files to the model. Refuse those of other sizes or of another model; the caller judges the rest.

    With `is_resized`, the model's vocabulary may be larger or smaller than that of the files, and the caller replaces
    those tensors.
    """
    state, files = model.state_dict(keep_vars=True), _tensors_in(folder)
    stored = find_stored(model, files, key)
    misfits = [name for name in state if name in stored and stored[name].shape != list(state[name].shape)]
    grown = {id(state[name]) for name in misfits if is_resized and _is_by_token(model, state[name], stored[name].shape)}
    resized = [name for name in misfits if id(state[name]) not in grown]
    for name in resized:
        if not (_is_head(model, name) and _classifies(model)):
            raise StagewiseError(
                f"{key}: {name} is stored as {stored[name].shape}, but the config makes it "
                f"{list(state[name].shape)}. Leave the model's sizes in {CONFIG} and model.config as they were."
            )
    stored_as = {id(state[name]): name for name in reversed(state) if name in stored and name not in resized}
    if not stored_as:
        raise StagewiseError(
            f"{key}: none of its tensors ({listing(files, most=3)}) belongs to a {type(model).__name__}. "
            f"Check that the weights and {CONFIG} are of one model."
        )
    tensors = {
        name + part.removeprefix(twin): entry
        for name, tensor in state.items()
        if (twin := stored_as.get(id(tensor)))
        for part, entry in stored[twin].entries.items()
    }
    is_same_class = type(model).__name__ in (json.loads((folder / CONFIG).read_bytes()).get("architectures") or ())
    absent = [name for name, val in state.items() if id(val) not in stored_as and not _is_computed(model, name, val)]
    new_head = [name for name in absent if name in resized or (_is_head(model, name) and not is_same_class)]
    unused = _unused(model, files, stored)
    of_other_tasks = [
        old for old, new in unused.items() if _is_of_some_tasks(new) or not (is_same_class or _is_in_body(model, new))
    ]
    return Match(
        tensors,
        new_head,
        [name for name in absent if name not in new_head],
        of_other_tasks,
        [name for name in unused if name not in of_other_tasks],
        sorted({entry.file for name in misfits for entry in stored[name].entries.values()}),
        [name for name, tensor in state.items() if id(tensor) in grown],
    )


def _is_by_token(model: Any, tensor: Any, stored_shape: list[int]) -> bool:
    """Return whether the tensor differs from the stored one only in an axis that has an entry for each token."""
    if tensor is model.get_input_embeddings().weight:  # Llama 3.2 Vision's has further rows, for images
        return stored_shape[1:] == list(tensor.shape[1:])
    vocabulary, sizes = model.config.get_text_config().vocab_size, zip(stored_shape, tensor.shape, strict=False)
    return len(stored_shape) == tensor.dim() and all(now in (was, vocabulary) for was, now in sizes)


def _tensors_in(folder: Path) -> dict[str, StoredTensor]:
    tensors = open_weights(str(folder), "model.name", as_published=True).tensors
    return {name: entry for name, entry in tensors.items() if not name.startswith(LOSS)}


def _unused(model: Any, files: dict[str, StoredTensor], stored: dict[str, Found]) -> dict[str, str]:
    """Map the stored names that fill nothing to transformers' names for them, leaving out those no model reads."""
    state, buffers = model.state_dict(), dict(model.named_buffers(remove_duplicate=False))
    names = {(part.file, part.start, part.size): name for name in stored for part in stored[name].entries.values()}
    used = {
        (part.file, part.start, part.size) for name in state if name in stored for part in stored[name].entries.values()
    }
    config = model.config.get_text_config()
    # These layers predict further tokens, which only a server's speculative decoding uses.
    extra = range(getattr(config, "num_nextn_predict_layers", None) or 0)
    patterns = [
        *_COMPUTED,
        *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()),
        *(rf"(^|\.)layers\.{config.num_hidden_layers + number}\." for number in extra),
    ]
    unused = {}
    for old, part in files.items():
        new = names.get(place := (part.file, part.start, part.size), old)
        is_buffer = new in buffers or f"{model.base_model_prefix}.{new}" in buffers
        if not (place in used or is_buffer or any(re.search(one, name) for one in patterns for name in (old, new))):
            unused[old] = new
    return unused


def _is_computed(model: Any, name: str, tensor: Any) -> bool:
    """Return whether the model computes the right value for this tensor itself, as for fixed positions."""
    patterns = [*_COMPUTED, *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())]
    return not tensor.requires_grad and any(re.search(pattern, name) for pattern in patterns)


def _classifies(model: Any) -> bool:
    return "Classification" in type(model).__name__


def _is_of_some_tasks(name: str) -> bool:
    """Recognise BERT's pooler and wav2vec2's mask vector, which lie in the body, but which only some tasks save."""
    return bool({"pooler", "masked_spec_embed"}.intersection(name.split(".")))


def head_modules(model: Any) -> list[str]:
    """List the model's children that form its task's head, as opposed to the pretrained body."""
    if model.base_model is model and not _classifies(model):  # as T5, whose embeddings lie beside its stacks
        return [name for name, child in model.named_children() if child is model.get_output_embeddings()]
    body = library().PreTrainedModel
    children = [(name, child) for name, child in model.named_children() if child is not model.base_model]
    return [name for name, child in children if list(child.parameters()) and not isinstance(child, body)]


def _is_head(model: Any, name: str) -> bool:
    child, _, rest = name.partition(".")
    return not rest or child in head_modules(model) or _is_of_some_tasks(name)


def _is_in_body(model: Any, name: str) -> bool:
    """Return whether a stored name lies within one of the body's modules, as an extra layer or a bias does."""
    return name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0] in dict(model.base_model.named_children())
