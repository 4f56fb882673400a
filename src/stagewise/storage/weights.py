"""Opens what a model starts from: a run's `weights/` or `adapter/`, a checkpoint, or any other safetensors."""

import json
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.config.stored_run import find_weights
from stagewise.errors import StagewiseError, counted, listing
from stagewise.storage import peft_format
from stagewise.storage.checkpoints import MANIFEST, WEIGHTS, Checkpoint, digest_of_file, find_checkpoint, verify
from stagewise.storage.files import write_json
from stagewise.storage.run_directory import FROZEN
from stagewise.storage.tensor_files import StoredTensor, index_tensors

FORMAT = 2  # that of adapter/; weights/ is of format 1
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
DESCRIPTION = "stagewise.json"
_DESCRIBED = ("model", "seed", "step", "facts", "fitted", "reusable", "frozen")
PART_SEPARATOR = "<"  # between a tensor's name and that of a stored part, where it is made of several
LOSS = "(loss)"  # a loss with state counts as a layer of this name
REFERENCE = "(reference)"  # before the name of a trained parameter's first value, in frozen/
EXTRA_STATE = "_extra_state"
LOSS_FOLDER = "loss"
FURTHER_STATE = "further_state.safetensors"  # in adapter/: what PEFT's file has no place for


@dataclass(frozen=True)
class Weights:
    """A set of stored tensors that a model can start from: a checkpoint's, a `weights/` folder, or a single file."""

    origin: str  # for messages
    tensors: dict[str, StoredTensor]
    description: dict[str, Any]  # empty, unless stagewise wrote them
    run_dir: Path | None = None  # of a checkpoint or an adapter, whose frozen/ belongs to them

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Weights":
        description = {key: checkpoint.manifest[key] for key in _DESCRIBED if key in checkpoint.manifest}
        tensors = _kept_frozen(description, checkpoint.path.parent.parent) | index_tensors(checkpoint.files(WEIGHTS))
        return cls(f"the checkpoint {checkpoint.path}", tensors, description, checkpoint.path.parent.parent)

    def reference(self) -> dict[str, StoredTensor]:
        """Return the values that the trained parameters began with, if the run's objective has kept them."""
        return _kept_frozen(self.description, self.run_dir, of_reference=True) if self.run_dir else {}

    @property
    def left_out(self) -> dict[str, str]:
        """The fingerprints of frozen weights that must come from where the run had them."""
        fingerprints = self.description.get("frozen", {}).get("fingerprints", {})
        return {name: fingerprint for name, fingerprint in fingerprints.items() if name not in self.tensors}

    def base(self, moved_to: str | None = None) -> "Weights | None":
        """Open the run's `model.weights`, if frozen weights were left there."""
        given = self.description.get("frozen", {}).get("weights")
        if not (given and self.left_out):
            return None
        if not (moved_to or Path(given).exists()):
            raise StagewiseError(
                f"{self.origin} holds only what was trained. The frozen weights were in {given}, which is gone. "
                "Put it back; to resume, you may also give its new place as model.weights."
            )
        return open_weights(moved_to or given)


def _kept_frozen(description: dict[str, Any], run_dir: Path, of_reference: bool = False) -> dict[str, StoredTensor]:
    """Return the tensors in the run's `frozen/`. The fingerprints guard what replaces a missing or damaged file."""
    files = description.get("frozen", {}).get("reference" if of_reference else "files", {}).items()
    paths = {run_dir / FROZEN / Path(name).name: digest for name, digest in files}
    if of_reference and (lost := [str(path) for path, digest in paths.items() if digest_of_file(path) != digest]):
        raise StagewiseError(f"{lost[0]} held the run's reference model, and is gone or damaged. Put it back.")
    return index_tensors(path for path, digest in paths.items() if digest_of_file(path) == digest)


def open_weights(given: str, key: str = "model.weights", as_published: bool = False) -> Weights:
    """Open a safetensors file, a folder of them, a checkpoint, or a run directory."""
    path = Path(given).expanduser()
    origin = f"{key}={given}"
    if path.is_file():
        return Weights(origin, index_tensors([path], lasting=True), {})
    folder = find_weights(path)
    if (folder / MANIFEST).exists():
        # Among a run's checkpoints, a damaged one gives way to the one before.
        return Weights.of(find_checkpoint(given, warnings.warn, key) if path in folder.parents else verify(folder))
    if (folder / peft_format.CONFIG).exists():
        return _open_adapter(folder, origin)
    files, description = _contents(folder, origin)
    if not files:
        problem = "holds no .safetensors file" if path.is_dir() else "does not exist"
        raise StagewiseError(f"{origin} {problem}. Give a .safetensors file, or the weights/ folder of a run.")
    tensors = index_tensors([*files, *(folder / LOSS_FOLDER).glob("*.safetensors")], True)
    # A merged model has its tensors as transformers saves them, and says which of the model's they are.
    names = {} if as_published else description.get("published", {})
    renamed, listed = {key: tensors[name] for key, name in names.items() if name in tensors}, {*names.values()}
    return Weights(origin, {name: one for name, one in tensors.items() if name not in listed} | renamed, description)


def _open_adapter(folder: Path, origin: str) -> Weights:
    if not (description := _contents(folder, origin)[1]):
        raise StagewiseError(
            f"{origin} is an adapter, and no whole model. Give it as adapter=lora adapter.weights=PATH."
        )
    tensors = index_tensors(folder.glob(FURTHER_STATE)) | peft_format.index_adapter(folder / peft_format.TENSORS)
    run_dir = folder.resolve().parent
    return Weights(origin, _kept_frozen(description, run_dir) | tensors, description, run_dir)


def _contents(folder: Path, origin: str) -> tuple[list[Path], dict[str, Any]]:
    try:
        files = weight_files(folder)
        description = _read_json(folder / DESCRIPTION) if (folder / DESCRIPTION).exists() else {}
        version = description.get("format", FORMAT)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise StagewiseError(f"{origin}: its {INDEX} or {DESCRIPTION} is damaged ({error}). Copy it again.") from None
    if version not in range(1, FORMAT + 1):
        raise StagewiseError(f"{origin} has format {version}; this stagewise reads {FORMAT}. Upgrade stagewise.")
    return files, description


def weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        return [folder / name for name in dict.fromkeys(_read_json(folder / INDEX)["weight_map"].values())]
    if (folder / "config.json").exists() and (folder / SINGLE_FILE).exists():  # others are copies in other layouts
        return [folder / SINGLE_FILE]
    return sorted(file for file in folder.glob("*.safetensors") if not file.name.startswith("."))


def write_index(folder: Path, files: dict[str, str], size: int) -> None:
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": files})


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def published_name(key: str) -> str:
    """Return the name under which transformers reads an entry: a part's own, or else the model's."""
    return key.rpartition(PART_SEPARATOR)[2]


def by_tensor(entries: Mapping[str, StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    """Return, for each of the model's names, the entry that holds it whole, or else those of its parts."""
    grouped: dict[str, dict[str, StoredTensor]] = {}
    for key, stored in entries.items():
        if (name := key.partition(PART_SEPARATOR)[0]) == key or name not in entries:
            grouped.setdefault(name, {})[key] = stored
    return grouped


def overlaid(below: Mapping[str, StoredTensor], above: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the entries of both. A tensor that `above` has, whole or in parts, keeps none from `below`."""
    names = by_tensor(above)
    return {key: stored for key, stored in below.items() if key.partition(PART_SEPARATOR)[0] not in names} | {**above}


def fit_weights(
    weights: Weights,
    shapes: dict[str, list[int]],
    canonical: dict[str, str],
    partial: bool,
    fix: str,
    elsewhere: Collection[str] = (),
) -> dict[str, StoredTensor]:
    """Return, for each of the model's names, the stored tensor that fills it. Tied names get the same one.

    The loss's state is taken where it fits. Weights from elsewhere have none, and another loss may be wanted now.
    The names in `elsewhere` may be missing too.
    """
    parts = {
        name: entries for name, entries in by_tensor(weights.tensors).items() if name in shapes and name not in entries
    }
    stored_as = {canonical.get(name, name): name for name in reversed(shapes) if name in weights.tensors}
    stored_as.update({name: name for name in stored_as if name in weights.tensors})
    found = {
        name: weights.tensors[stored_as[tie]] for name in shapes if (tie := canonical.get(name, name)) in stored_as
    }

    def fits(name: str, stored: StoredTensor) -> bool:
        return stored.shape == shapes[name] or name.endswith(EXTRA_STATE)

    differences = {
        "has another shape": [
            f"{name} ({stored.shape} stored, {shapes[name]} in the model)"
            for name, stored in found.items()
            if not fits(name, stored) and not name.startswith(LOSS)
        ],
        "is only in the model": [
            f"{name} {shapes[name]}"
            for name in shapes
            if not (name in found or name in parts or name in elsewhere or name.startswith(LOSS))
        ],
        "is only stored": [
            f"{name} {stored.shape}"
            for name, stored in weights.tensors.items()
            if name.partition(PART_SEPARATOR)[0] not in shapes and not name.startswith(LOSS)
        ],
    }
    fitting = {name: stored for name, stored in found.items() if fits(name, stored)}
    if any(differences.values()) and not (partial and fitting):
        lines = [
            f"  what {how} ({counted(len(names), 'tensor')}): {listing(names, most=6)}"
            for how, names in differences.items()
            if names
        ]
        raise StagewiseError("\n".join([f"The model does not fit {weights.origin}:", *lines, fix]))
    return fitting | {key: stored for entries in parts.values() for key, stored in entries.items()}
