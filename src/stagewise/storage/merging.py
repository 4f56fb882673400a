"""Writes a model with its LoRA adapter added in, some rows at a time and without torch."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.errors import StagewiseError, listing
from stagewise.storage.peft_format import adapted_module
from stagewise.storage.resolved_model import ResolvedAdapter, ResolvedModel
from stagewise.storage.tensor_files import CHUNK_BYTES, StoredTensor, TensorBytes, write_tensors
from stagewise.storage.weights import PART_SEPARATOR, by_tensor, published_name, write_index

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}

Rows = Callable[[int, int], NDArray[Any]]  # a weight in fp32, from one index of its first axis up to another


@dataclass(frozen=True)
class Merge:
    model: ResolvedModel
    shapes: dict[str, list[int]]  # of each tensor of the adapted model, by `ResolvedModel.stored_name`
    stored: dict[str, StoredTensor]
    rounded: list[str]  # the frozen weights that the run held in `model.frozen_dtype`, with other values than stored

    @property
    def _adapter(self) -> ResolvedAdapter:
        assert self.model.adapter
        return self.model.adapter

    @functools.cached_property
    def _entries(self) -> dict[str, dict[str, StoredTensor]]:
        return by_tensor(self.stored)

    @functools.cached_property
    def _adapted(self) -> set[str]:
        return {f"{module}.weight" for module in self._adapter.targets}

    def check(self) -> None:
        if lost := [name for name in dict.fromkeys([*self.shapes, *self._adapted]) if name not in self._entries]:
            raise StagewiseError(
                f"adapter.merge=true: no file holds {listing(lost, most=6)}, so the merged model would not be whole. "
                "Keep the base model and the run's frozen/ where they were."
            )

    @functools.cached_property
    def rebuilt(self) -> set[str]:
        """The weights that only torch can give: rounded ones, and those that share stored parts with a changed one."""
        changed = [self._entries[name] for name in (*self.rounded, *self._adapted)]
        parts = {published_name(key) for entries in changed for key in entries if PART_SEPARATOR in key}
        sharing = [name for name, entries in self._entries.items() if parts.intersection(map(published_name, entries))]
        return {*self.rounded, *sharing}

    def write(self, folder: Path, rebuild: Callable[[str], Rows] | None = None) -> None:
        """Write a file for each block, and their index. `rebuild` gives the weights in `rebuilt`."""
        blocks: defaultdict[str, dict[str, TensorBytes]] = defaultdict(dict)
        for name in (name for name in self.shapes if not adapted_module(name)):
            block = blocks[found[0] if (found := re.match(r".*?\.\d+\.", name)) else name.rpartition(".")[0]]
            if name in self.rebuilt or name in self._adapted:
                shape = self.shapes[name]
                # In fp32, since 16 bits would round much of a small change away.
                block[name] = TensorBytes("F32", shape, 4 * math.prod(shape), self._chunks(name, rebuild))
            else:  # a weight that transformers puts together as it loads stays in its published parts
                block |= {published_name(key): TensorBytes.of(part) for key, part in self._entries[name].items()}
        files: dict[str, str] = {}
        for number, tensors in enumerate(blocks.values(), 1):
            write_tensors(folder / (file := f"model-{number:05d}-of-{len(blocks):05d}.safetensors"), tensors)
            files |= dict.fromkeys(tensors, file)
        size = sum(tensor.size for tensors in blocks.values() for tensor in tensors.values())
        write_index(folder, files, size)

    def _chunks(self, name: str, rebuild: Callable[[str], Rows] | None) -> Iterator[bytes]:
        if name in self.rebuilt:
            assert rebuild
            rows = rebuild(name)
        else:
            rows = functools.partial(_rows, self.stored[name])
        factors = _factors(self.stored, name.removesuffix(".weight"), self._adapter) if name in self._adapted else None
        height, *others = self.shapes[name]
        step = max(1, CHUNK_BYTES // (4 * math.prod(others)))
        for start in range(0, height, step):
            values = rows(start, stop := min(start + step, height))
            if factors:
                values = values + factors[0][start:stop] @ factors[1] * np.float32(self._adapter.scale)
            yield values.tobytes()


def _factors(stored: Mapping[str, StoredTensor], module: str, adapter: ResolvedAdapter) -> tuple[NDArray[Any], ...]:
    """Return the two low-rank matrices of a module, such that their product has the weight's layout."""
    names = [(f"{module}.lora_{side}.default.weight", f"{module}.lora_embedding_{side}.default") for side in "AB"]
    down, up = (_rows(own := stored.get(usual) or stored[other], 0, own.shape[0]) for usual, other in names)
    return (down.T, up.T) if module in adapter.transposed else (up, down)


def _rows(stored: StoredTensor, start: int, stop: int) -> NDArray[Any]:
    kind, width = np.dtype(_TYPES[stored.dtype]), math.prod(stored.shape[1:])
    offset = stored.start + start * width * kind.itemsize
    values = np.fromfile(stored.file, kind, (stop - start) * width, offset=offset).reshape(-1, width)
    return (values.astype(np.uint32) << 16).view(np.float32) if stored.dtype == "BF16" else values.astype(np.float32)
