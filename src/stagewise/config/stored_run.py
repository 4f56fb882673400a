"""Finds a run's weights, and opens the run or the checkpoint that `from_run` names."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError


@dataclass(frozen=True)
class StoredRun:
    weights: Path
    sections: dict[str, Any]
    description: dict[str, Any]

    @property
    def has_adapter(self) -> bool:
        return bool(self.description.get("model", {}).get("resolved_adapter"))

    @property
    def base_weights(self) -> str | None:
        """The `model.weights` that its frozen weights came from."""
        return self.description.get("frozen", {}).get("weights")

    @property
    def split(self) -> dict[str, Any]:
        """The record of the training file, and of what was held out of it."""
        return split if isinstance(split := self._fitted.get("split"), dict) else {}

    @property
    def has_chats_of_no_file(self) -> bool:
        """Whether it was trained on chats that its `data=` option makes itself."""
        return self._fitted.get("kind") == "chat" and not self.split

    @property
    def _fitted(self) -> dict[str, Any]:
        return fitted if isinstance(fitted := self.description.get("fitted"), dict) else {}


def is_same_content(split: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Tell whether two records of a split are of the same files. Those of older runs cover only sizes and a start."""
    key = "sha256" if "sha256" in split and "sha256" in other else "fingerprint"
    return split.get(key) == other.get(key)


def find_weights(path: Path, exports: Sequence[str] = ("weights", "adapter")) -> Path:
    """Return the folder of the weights that a path stands for.

    For a run, that is the first of `exports` that it has. It is the newest checkpoint if the run did not complete, or
    has trained on since it did. Any other path stands for itself.
    """
    if path.name == "weights" and (path.parent / "manifest.json").exists():  # inside a checkpoint
        return path.parent
    if (path / "manifest.json").exists():
        return path
    newest = max(path.glob("checkpoints/step-*[0-9]/manifest.json"), default=None)
    folders = [path / name for name in exports if any((path / name).glob("*.safetensors"))]
    if newest and (not folders or _has_trained_on(path, newest)):
        return newest.parent
    return folders[0] if folders else path


def _has_trained_on(run_dir: Path, newest: Path) -> bool:
    exports = [file for folder in ("adapter", "weights") if (file := run_dir / folder / "stagewise.json").is_file()]
    try:
        return json.loads(newest.read_bytes())["step"] > json.loads(exports[0].read_bytes())["step"]
    except (OSError, ValueError, LookupError, TypeError):  # whoever opens those files says what is wrong with them
        return False


def open_run(given: str) -> StoredRun:
    folder = find_weights(Path(given).expanduser(), ("best", "adapter", "weights"))
    file = next((file for name in ("manifest.json", "stagewise.json") if (file := folder / name).is_file()), None)
    if file is None:
        raise StagewiseError(f"from_run={given} holds no weights or checkpoint. Give the directory of a training run.")
    try:
        description = json.loads(file.read_bytes())
        run = StoredRun(file.parent, description.get("reusable") or _sections_of_release_0_1(file), description)
        _point_at_files(run)
        _describe_adapter(run)
        _forget_merged_adapter(run)
        run.sections["seed"] = description.get("seed", run.sections["seed"])  # a resume takes the checkpoint's
    except (OSError, ValueError, LookupError, TypeError, AttributeError, StopIteration, yaml.YAMLError):
        raise StagewiseError(
            f"from_run={given} does not say how it was trained. Give its model and data options, with "
            f"model.weights={given}."
        ) from None
    return run


def with_stored_base(spec: Spec, description: Mapping[str, Any], resumes: bool) -> Spec:
    """Keep to the commit and the added tokens of the weights with this description."""
    model, stored = spec.model, description.get("model", {})
    if not model.name:
        return spec
    # A resume has the command of the run's start, in which a branch meant the commit of that day.
    keeps_commit = model.name == stored.get("name") and stored.get("revision") and (resumes or not model.revision)
    tokens = tuple(dict.fromkeys([*stored.get("new_tokens", ()), *model.new_tokens]))
    return replace(
        spec, model=replace(model, revision=stored["revision"] if keeps_commit else model.revision, new_tokens=tokens)
    )


def _sections_of_release_0_1(file: Path) -> dict[str, Any]:
    written = next(own for folder in file.resolve().parents[:3] if (own := folder / ".hydra/config.yaml").exists())
    config = yaml.safe_load(written.read_bytes())
    return {name: config[name] for name in ("model", "data", "seed")}


def _point_at_files(run: StoredRun) -> None:
    """Use the run's stored paths. Those typed in another directory may mean other files in this one."""
    model, data = run.sections["model"], run.sections["data"]
    model |= {"weights": str(run.weights), "partial_weights": False}
    if base := run.description.get("frozen", {}).get("model_name"):
        model["name"] = base
    if model.get("name"):
        stored = run.description.get("model", {})
        model |= {"revision": stored.get("revision"), "new_tokens": stored.get("new_tokens", [])}
    for key in ("path", "val_path"):
        paths = run.split.get(key)
        if data.get(key) and paths and all(map(os.path.exists, paths if isinstance(paths, list) else [paths])):
            data[key] = paths


def _forget_merged_adapter(run: StoredRun) -> None:
    """Reset a merged model's default learning rate, which is still the adapter's though that section is gone."""
    if "reusable" in run.description and "adapter" not in run.sections:
        model = run.sections["model"]
        defaults = shipped_config("model/huggingface") if model.get("name") else shipped_config("config")["model"]
        model["adamw_lr"] = defaults["adamw_lr"]


@functools.cache
def shipped_config(name: str) -> dict[str, Any]:
    return yaml.safe_load(resources.files("stagewise.conf").joinpath(f"{name}.yaml").read_text(encoding="utf-8"))


def _describe_adapter(run: StoredRun) -> None:
    """Set the section `adapter` from the adapter itself, which may come from a PEFT folder or other weights."""
    if not run.has_adapter:
        return
    resolved, written = run.description["model"]["resolved_adapter"], run.sections.get("adapter", {})
    run.sections["adapter"] = {"targets": [], "also_train": [], "merge": False, **written} | {
        "kind": "lora",
        "weights": None,
        **{key: resolved[key] for key in ("rank", "alpha", "dropout")},
        **({"targets": [], "also_train": []} if written.get("weights") else {}),
    }
