"""Writes a whole model with its adapter added in, a layer at a time. Worker 0 does it."""

import dataclasses
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagewise.common.extras import library
from stagewise.errors import StagewiseError, listing
from stagewise.huggingface.conversion import find_stored, read_tensor, sketch_for
from stagewise.kernels.frozen_weight import dequantized, held_as
from stagewise.model.builder import CPU
from stagewise.model.merging import changed_by, merge_into
from stagewise.planning.costs import LayerProfile
from stagewise.storage.export import describe_merged, drafting
from stagewise.storage.peft_format import adapted_module
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.storage.tensor_files import StoredTensor, TensorBytes, index_tensors, write_tensors
from stagewise.storage.weights import by_tensor, write_index
from stagewise.training.checkpoint.frozen import check_fingerprint, fingerprint
from stagewise.training.checkpoint.tensor_store import DTYPES, bytes_of, dtype_of, read_stored

_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Merge:
    """The model that a run computed with, as plain tensors."""

    def __init__(
        self,
        model: ResolvedModel,
        layers: Sequence[LayerProfile],
        stored: Mapping[str, StoredTensor],
        unrounded: Collection[str] = (),
        fingerprints: Mapping[str, str] | None = None,
    ) -> None:
        """The model writes to the frozen weights in `unrounded`, so the run did not hold them in `frozen_dtype`."""
        self._model, self._stored, self._entries = model, stored, by_tensor(stored)
        self._fingerprints, rename = fingerprints or {}, model.stored_name
        state = {rename(name): list(shape) for layer in layers for name, shape in layer.state.items()}
        self._shapes = {name: shape for name, shape in state.items() if not adapted_module(name)}
        self._changed = changed_by(model.adapter) if model.adapter else set()
        if lost := [name for name in dict.fromkeys([*self._shapes, *self._changed]) if name not in self._entries]:
            raise StagewiseError(
                f"The model cannot be merged: no file holds {listing(lost, most=6)}. Keep the base model and the run's "
                "frozen/ where they were."
            )
        form, matrices = model.frozen_dtype, [matrix for layer in layers for matrix in layer.matrices]
        rounded = {m.name for m in matrices if m.is_frozen and (form == "bf16" or m.is_quantizable)} - {*unrounded}
        ties = {name: tie for layer in layers for name, tie in layer.canonical.items()}
        self._rounded = {rename(name) for name in ties if ties[name] in rounded and form not in ("stored", "fp32")}
        self._sketch = sketch_for(model) if model.name else None
        pairs = self._sketch.all_tied_weights_keys.items() if self._sketch else ()
        self._untied = [name for name, source in pairs if not self._stay_tied(name, source)]

    def _stay_tied(self, *names: str) -> bool:
        if not (adapter := self._model.adapter):
            return True
        one, other = modules = [name.removesuffix(".weight") for name in names]
        is_apart = {*adapter.untied} & {*names} or {*adapter.targets} & {*modules}
        return not is_apart and adapter.tokens.get(one) == adapter.tokens.get(other)

    def config(self) -> dict[str, Any]:
        """Return a pretrained model's config.json, which ties no weights that the adapter has made differ."""
        assert self._model.module
        settings = json.loads(self._model.module["config"])
        # In an encoder-decoder the setting does more, and transformers unties weights that differ by itself.
        if (self._untied or self._model.module.get("untied")) and not settings.get("is_encoder_decoder"):
            for section in (settings, settings.get("text_config") or {}):
                section["tie_word_embeddings"] = False
        return settings

    def write_weights(self, folder: Path, description: dict[str, Any], progress: Callable[[], None]) -> None:
        """Write a run's weights/. What has changed is in fp32, since 16 bits would round much of the change away."""
        model = self._model
        if model.module and self._sketch:
            untied, config = [*model.module.get("untied", ()), *self._untied], json.dumps(self.config(), indent=2)
            module = model.module | {"config": config} | ({"untied": untied} if untied else {})
            files = dataclasses.replace(model.files, texts=model.files.texts | {"config.json": config})
            model = dataclasses.replace(model, module=module, files=files)
        with drafting(folder, model.files, is_whole=True) as draft:
            self.write(draft, None, progress)
            describe_merged(draft, description, model, self._published_names(draft) if self._sketch else {})

    def _published_names(self, folder: Path) -> dict[str, str]:
        """Return the name in the files for each of the model's tensors, or of its parts, where that is another."""
        files = index_tensors(folder.glob("*.safetensors"))
        names = {(stored.file, stored.start): name for name, stored in files.items()}
        found = find_stored(self._sketch, files, str(folder)).values()
        entries = ((key, names[stored.file, stored.start]) for one in found for key, stored in one.entries.items())
        return {key: name for key, name in entries if key != name}

    def write(self, folder: Path, dtype: torch.dtype | None, progress: Callable[[], None]) -> None:
        """Write a file for each block, and their index. With no `dtype`, each tensor keeps all of its precision."""
        tied = {*self._sketch.all_tied_weights_keys} - {*self._untied} if self._sketch else set()
        blocks: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, shape in self._shapes.items():
            if name not in tied:
                block = found[0] if (found := re.match(r".*?\.\d+\.", name)) else name.rpartition(".")[0]
                shape = self._stored[name].shape if name in self._stored else shape  # extra state varies in length
                blocks[block][name] = torch.empty(shape, dtype=self._dtype_of(name, dtype), device="meta")
        files, size = dict[str, str](), 0
        for number, outlines in enumerate(blocks.values(), 1):
            tensors = self._as_published(outlines)
            try:
                write_tensors(folder / (file := f"model-{number:05d}-of-{len(blocks):05d}.safetensors"), tensors)
            except OSError as error:
                where = error.filename or folder.parent
                raise StagewiseError(f"{where}: {error.strerror}. Free space, or move hydra.run.dir.") from None
            files |= dict.fromkeys(tensors, file)
            size += sum(tensor.size for tensor in tensors.values())
            progress()
        write_index(folder, files, size)

    def _dtype_of(self, name: str, wanted: torch.dtype | None) -> torch.dtype:
        entries = self._entries[name]
        types = {dtype_of(stored) for stored in entries.values()}
        stored = types.pop() if len(types) == 1 and (name in entries or not self._model.quantization) else torch.float32
        if wanted and stored.is_floating_point:
            # Publishers keep some vectors in fp32 on purpose, such as a router's bias.
            is_published = self._model.adapter and all(entry.stamp for entry in entries.values())
            return stored if is_published and len(self._shapes[name]) < 2 else wanted
        if name in self._changed or (name in self._rounded and self._model.frozen_dtype != "bf16"):
            return torch.float32
        return torch.bfloat16 if name in self._rounded else stored

    def _as_published(self, outlines: dict[str, Tensor]) -> dict[str, TensorBytes]:
        """Return a block's tensors as transformers saves them. Only those that it rearranges are made beforehand."""
        names = {id(outline): name for name, outline in outlines.items()}
        renamed = {new: names[id(one)] for new, one in self._reverted(outlines).items() if id(one) in names}
        rearranged = {
            name: self._value(name, one.dtype) for name, one in outlines.items() if name not in renamed.values()
        }
        tensors = {
            new: _planned(outlines[name], self._chunks(name, outlines[name].dtype)) for new, name in renamed.items()
        }
        return tensors | {new: _planned(one, map(bytes_of, [one])) for new, one in self._reverted(rearranged).items()}

    def _reverted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self._sketch:
            return tensors
        return library("transformers.core_model_loading").revert_weight_conversion(self._sketch, tensors)

    def _chunks(self, name: str, dtype: torch.dtype) -> Iterator[Any]:
        yield bytes_of(self._value(name, dtype))

    def _read(self, name: str) -> Tensor:
        value = read_tensor(self._model, name, self._stored, lambda key: read_stored(self._stored[key]))
        if value is None:
            raise StagewiseError(f"The model cannot be merged: no file holds {name}. Train the adapter first.")
        return value

    def _value(self, name: str, dtype: torch.dtype) -> Tensor:
        value = dequantized(self._read(name))
        if name in self._fingerprints:
            check_fingerprint(name, fingerprint(value), self._fingerprints)
        if name in self._rounded:  # by the code that a worker holds it with, so that the values are the same
            matrix = held_as(value, self._model.frozen_dtype, CPU)
            value = matrix.rows(0, matrix.shape[0], torch.float32).view(value.shape)
        if self._model.adapter and name in self._changed:
            value = value.float().contiguous()
            merge_into(value, name, self._model.adapter, self._stored, lambda key: self._read(key).float())
        return value.to(dtype)


def _planned(outline: Tensor, chunks: Iterator[Any]) -> TensorBytes:
    shape = list(outline.shape)
    return TensorBytes(_TYPE_NAMES[outline.dtype], shape, math.prod(shape) * outline.element_size(), chunks)
