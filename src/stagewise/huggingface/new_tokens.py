"""`model.new_tokens`: adds tokens to the tokenizer, and makes their rows in the embedding and the output layer.

Worker 0 writes the grown tensors and the tokenizer to files once. From there on they pass for the model's own files.
"""

import dataclasses
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from stagewise.common.extras import library
from stagewise.common.seeding import derive_seed
from stagewise.config.typed import show
from stagewise.errors import StagewiseError, listing
from stagewise.storage import kept_code
from stagewise.storage.resolved_model import PretrainedFiles
from stagewise.storage.tensor_files import StoredTensor, index_tensors

_NOISE = 0.1  # as a share of the old rows' deviation; it sets apart tokens that are spelled with the same pieces
_SAMPLED_ROWS = 1024


class NewTokens:
    """The tokens that a run adds. Making this changes the tokenizer and the config in place."""

    def __init__(self, tokens: Sequence[str], tokenizer: Any, config: Any) -> None:
        if not all(map(str.strip, tokens)):
            raise StagewiseError(f"model.new_tokens={show(tokens)} holds a blank token. Take it out.")
        self._tokenizer, known = tokenizer, tokenizer.get_vocab()
        pieces = {token: tokenizer.encode(token, add_special_tokens=False) for token in tokens if token not in known}
        if pieces and config.model_type == "gemma3n":
            raise StagewiseError(
                f"model.new_tokens adds {listing(pieces)}, but Gemma 3n takes any further token for a sound. List "
                "spare tokens that it has instead, as <unused0>."
            )
        # A word is found in any case if the tokenizer lowers it. A marker such as <tool> is found only as it is typed.
        tokenizer.add_tokens([library().AddedToken(token, normalized=token.isalnum()) for token in pieces])
        self.ids: dict[str, int] = {token: tokenizer.convert_tokens_to_ids(token) for token in tokens}
        self._pieces = {self.ids[token]: spelling for token, spelling in pieces.items()}
        _make_room(config, max(self.ids.values()) + 1)
        self._temporary = tempfile.TemporaryDirectory(prefix="stagewise-tokens-")

    def grow(
        self,
        files: PretrainedFiles,
        sketch: Any,
        weights: Mapping[str, StoredTensor],
        trained: Collection[str],
        seed: int,
    ) -> PretrainedFiles:
        """Return the files with the grown tokenizer and tensors. Tokens in `trained` keep their rows of `weights`."""
        # The run's folder for copies lasts across restarts. Outside a run there is none.
        folder = Path(tempfile.mkdtemp(prefix="new-tokens-", dir=kept_code.folder() or self._temporary.name))
        saved = [file for file in self._tokenizer.save_pretrained(folder) if os.path.exists(file)]
        copies = {os.path.basename(file): file for file in (*files.copies, *saved)}
        pieces = {row: own for row, own in self._pieces.items() if row not in map(self.ids.get, trained)}
        grown: dict[str, StoredTensor] = {}
        for number, (names, shape) in enumerate(_by_token(sketch, files.tensors)):
            old = next(filter(None, (*map(weights.get, names), *map(files.tensors.get, names))), None)
            if old and (pieces or old.shape != shape):
                values = _with_new_rows(_mapped(old), shape, pieces, derive_seed(seed, "new tokens", names[0]))
                save_file({names[0]: values}, file := folder / f"grown-{number}.safetensors")
                grown |= dict.fromkeys(names, index_tensors([file])[names[0]])
        return dataclasses.replace(
            files,
            tensors=files.tensors | grown,
            copies=list(copies.values()),
            new_token_ids=sorted(set(self.ids.values())),
            grown=list(grown),
        )


def _make_room(config: Any, rows: int) -> None:
    """Raise the vocabulary's size to `rows`, also in the settings that repeat it, as for embeddings in each layer."""
    text = config.get_text_config()
    if (before := text.vocab_size) < rows:
        for owner in (config, text):
            for name in [name for name, size in vars(owner).items() if "vocab_size" in name and size == before]:
                setattr(owner, name, rows)


def _by_token(sketch: Any, stored: Mapping[str, StoredTensor]) -> list[tuple[list[str], list[int]]]:
    """List the tensors that have an entry for each token, each with all its names and with its shape."""
    ends = filter(None, (sketch.get_input_embeddings(), sketch.get_output_embeddings()))
    of_ends = {id(parameter) for module in ends for parameter in module.parameters(recurse=False)}
    rows, found = sketch.config.get_text_config().vocab_size, dict[int, tuple[list[str], list[int]]]()
    for name, tensor in sketch.state_dict(keep_vars=True).items():
        has_grown = rows in tensor.shape and name in stored and stored[name].shape != list(tensor.shape)
        if id(tensor) in of_ends or has_grown:
            found.setdefault(id(tensor), ([], list(tensor.shape)))[0].append(name)
    return list(found.values())


def _mapped(stored: StoredTensor) -> Tensor:
    content = torch.from_file(stored.file, size=stored.start + stored.size, dtype=torch.uint8)[stored.start :]
    kind = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[stored.dtype]
    return content.clone().view(kind).view(stored.shape)


def _with_new_rows(old: Tensor, shape: list[int], pieces: Mapping[int, list[int]], seed: int) -> Tensor:
    """Give each new token the mean of the rows that used to spell it, so that it starts near what its text means."""
    axis = next((axis for axis, size in enumerate(shape) if size != old.shape[axis]), 0)
    old = old.movedim(axis, 0)
    values = torch.cat([old, old.new_zeros(shape[axis] - len(old), *old.shape[1:])])
    sample = old[:: max(1, len(old) // _SAMPLED_ROWS)].double()
    for row in sorted({*pieces, *range(len(old), len(values))}):
        spelling = [piece for piece in pieces.get(row, ()) if piece < len(old)]
        mean = (old[spelling].double() if spelling else sample).mean(0)
        draws = torch.Generator().manual_seed(derive_seed(seed, row))
        values[row] = mean + _NOISE * sample.std(0) * torch.randn(mean.shape, generator=draws, dtype=torch.float64)
    return values.movedim(0, axis).contiguous()
