"""`adapter.merge=true`: writes the whole model with the weights that the run computed with."""

import contextlib
import dataclasses
import json
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from stagewise.cluster.agent.spawning import start_apart
from stagewise.errors import StagewiseError
from stagewise.messages.protocol import Inspection
from stagewise.storage.checkpoints import Checkpoint
from stagewise.storage.export import drafting_merged
from stagewise.storage.tensor_files import StoredTensor
from stagewise.storage.weights import Weights, by_tensor

if TYPE_CHECKING:
    from stagewise.storage.merging import Merge


def write_merged(
    source: Checkpoint | Weights, folder: Path, inspection: Inspection, started_from: Mapping[str, StoredTensor]
) -> None:
    """Write the merged model. `source` holds what was trained, and `started_from` what the workers loaded."""
    from stagewise.storage.merging import Merge  # numpy is slow to import

    weights = source if isinstance(source, Weights) else Weights.of(source)
    model, layers = inspection.model, inspection.profile.layers
    shapes = {model.stored_name(name): list(shape) for layer in layers for name, shape in layer.state.items()}
    found = by_tensor({**started_from, **weights.tensors})
    stored = {key: entry for name in shapes for key, entry in found.get(name, {}).items()}
    merge = Merge(model, shapes, stored, _rounded(inspection, found))
    merge.check()
    with drafting_merged(folder, weights.description, model) as draft:
        if merge.rebuilt:
            _write_with_torch(merge, draft)
        else:
            merge.write(draft)


def _rounded(inspection: Inspection, found: Mapping[str, Mapping[str, StoredTensor]]) -> list[str]:
    model, profile = inspection.model, inspection.profile
    if model.frozen_dtype in ("stored", "fp32"):
        return []
    is_bf16 = model.frozen_dtype == "bf16"
    matrices = [m for layer in profile.layers for m in layer.matrices if m.name not in profile.behaviour.changed]
    held = {matrix.name for matrix in matrices if matrix.is_frozen and (is_bf16 or matrix.is_quantizable)}
    names = [model.stored_name(name) for part in profile.layers for name, tie in part.canonical.items() if tie in held]
    return [
        name for name in names if not (is_bf16 and all(entry.dtype == "BF16" for entry in found.get(name, {}).values()))
    ]


def _write_with_torch(merge: "Merge", draft: Path) -> None:
    """Merge in another process, since this one never imports torch. That one ends as soon as its socket closes."""
    parent, child = socket.socketpair()
    with parent:
        with child:
            process = start_apart("stagewise.unsplit.merging", "main", [child.fileno()], {"CUDA_VISIBLE_DEVICES": ""})
        error = ""
        try:
            with contextlib.suppress(ConnectionError), parent.makefile(encoding="utf-8") as answer:
                parent.sendall(json.dumps([dataclasses.asdict(merge), str(draft)]).encode() + b"\n")
                error = answer.read()
            process.wait()
        finally:
            process.kill()
            process.wait()
    if process.returncode:
        reason = error or f"its process ended with status {process.returncode}, perhaps for lack of memory."
        raise StagewiseError(f"adapter.merge=true: the merged model could not be written: {reason}")
