"""Checkpoint directories, in the format of docs/formats.md.

Files gather in `step-N.partial`, which is renamed once every worker's files are synced and the manifest is written.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.storage.files import sync_directory, write_json
from stagewise.storage.run_directory import CHECKPOINTS, FROZEN
from stagewise.version import VERSION

FORMAT = 2
MANIFEST = "manifest.json"
DEFAULT_MONITOR = "min val_loss"
WEIGHTS, OPTIMIZER = "weights", "optimizer"
OPTIMIZER_SEPARATOR = "::"  # between a parameter's name and the key of its optimizer state
OBJECTIVE = "_objective_"  # stands for a parameter's name in the keys of the objective's state
_NAME = re.compile(r"step-(\d+)")
_FILE = re.compile(rf"({WEIGHTS}|{OPTIMIZER}|{FROZEN})/[\w-][\w.-]*\.safetensors", re.ASCII)


class Damaged(StagewiseError):
    """A checkpoint's file is missing, or does not match its checksum."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def monitor(self) -> str:
        return self.manifest.get("monitor", DEFAULT_MONITOR)

    @property
    def score(self) -> float | None:
        """The monitored number, with its sign turned where the highest is the best. None if it was not evaluated."""
        return self.manifest.get("score", self.manifest["val_loss"])

    def files(self, kind: str) -> list[Path]:
        return [self.path / name for name in self.manifest["files"] if name.startswith(f"{kind}/")]


def file_name(kind: str, number: int, layer: str) -> str:
    return f"{kind}/{number:04d}-{re.sub(r'[^A-Za-z0-9_.-]', '_', layer)[:100]}.safetensors"


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, step: int, name: str, chunk: bytes | memoryview, last: bool) -> None:
        if not _FILE.fullmatch(name):
            raise StagewiseError(f"'{name}' is not the name of a checkpoint's file.")
        file = self._partial(step) / name
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab") as stream:
                stream.write(chunk)
                stream.flush()
                if last:
                    os.fsync(stream.fileno())
        except OSError as error:
            raise self._not_saved(step, error) from None

    def commit(self, manifest: dict[str, Any]) -> Checkpoint:
        step = manifest["step"]
        body = {"format": FORMAT, "stagewise": VERSION, **manifest}
        partial, final = self._partial(step), self.path / f"step-{step:08d}"
        replaced = final.with_suffix(".old")
        try:
            partial.mkdir(parents=True, exist_ok=True)
            write_json(partial / MANIFEST, {**body, "sha256": _digest_of(body)})
            for folder in (*filter(Path.is_dir, partial.iterdir()), partial):
                sync_directory(folder)
            if final.exists():
                shutil.rmtree(replaced, ignore_errors=True)
                final.rename(replaced)
            partial.rename(final)
            sync_directory(self.path)
        except OSError as error:
            raise self._not_saved(step, error) from None
        shutil.rmtree(replaced, ignore_errors=True)
        return Checkpoint(final, body)

    def keep_frozen(self, step: int, files: dict[str, dict[str, Any]]) -> dict[str, str]:
        """Move these files of an unfinished checkpoint to the run's `frozen/`. Return their checksums, by name."""
        folder, kept = self.path.parent / FROZEN, {}
        try:
            for name, file in files.items():
                folder.mkdir(exist_ok=True)
                # By its content, so that writing it again after a restart changes nothing.
                moved = (self._partial(step) / name).replace(folder / f"frozen-{file['sha256'][:16]}.safetensors")
                kept[moved.name] = file["sha256"]
            if files:
                (self._partial(step) / FROZEN).rmdir()
                sync_directory(folder)
        except OSError as error:
            raise self._not_saved(step, error) from None
        return kept

    def prune(self, keep: int, step: int) -> None:
        """Keep the last `keep` up to `step`, and the best. Later ones are damaged, and will be written again."""
        paths = [path for path in self.newest_first() if path.name <= f"step-{step:08d}"]
        best = best_of(paths)
        for path in set(paths[keep:]) - {best.path if best else None}:
            shutil.rmtree(path.rename(path.with_suffix(".partial")), ignore_errors=True)

    def tidy(self) -> None:
        for path in self.path.glob("step-*.old"):
            if not path.with_suffix("").exists():
                path.rename(path.with_suffix(""))
        for path in (*self.path.glob("step-*.partial"), *self.path.glob("step-*.old")):
            shutil.rmtree(path, ignore_errors=True)

    def newest_first(self) -> list[Path]:
        numbered = [(int(match[1]), path) for path in self.path.glob("step-*") if (match := _NAME.fullmatch(path.name))]
        return [path for _, path in sorted(numbered, reverse=True)]

    def _partial(self, step: int) -> Path:
        return self.path / f"step-{step:08d}.partial"

    def _not_saved(self, step: int, error: OSError) -> StagewiseError:
        return StagewiseError(
            f"the checkpoint of step {step} cannot be written to {self.path}: {error.strerror}. Earlier ones are "
            "intact. Free some space, lower trainer.keep_checkpoints, or move the run with hydra.run.dir."
        )


def newest_sound(paths: list[Path], warn: Callable[[str], None]) -> Checkpoint | None:
    for path in paths:
        try:
            return verify(path)
        except Damaged as damage:
            warn(f"{damage} This checkpoint is passed over.")
    return None


def find_checkpoint(given: str, warn: Callable[[str], None], key: str = "trainer.resume") -> Checkpoint:
    """Open a run directory, its checkpoints/ or one checkpoint. A damaged one gives way to the one before."""
    path = Path(given).expanduser()
    if not path.is_dir():
        raise StagewiseError(f"{key}={given} is not a directory. Give a run directory, or one of its checkpoints.")
    if (path / MANIFEST).exists() or _NAME.fullmatch(path.name):
        earlier = [other for other in CheckpointFolder(path.parent).newest_first() if other.name < path.name]
        paths = [path, *(earlier if _NAME.fullmatch(path.name) else [])]
    else:
        paths = CheckpointFolder(path / CHECKPOINTS).newest_first() or CheckpointFolder(path).newest_first()
    if checkpoint := newest_sound(paths, warn):
        return checkpoint
    raise StagewiseError(
        f"{key}={given} holds no {'undamaged ' if paths else ''}checkpoint. Give a run directory that has "
        "checkpoints/, or start from weights alone with model.weights=PATH."
    )


def verify(path: Path) -> Checkpoint:
    manifest = _read_manifest(path)
    for name, expected in manifest["files"].items():
        if not _FILE.fullmatch(name) or digest_of_file(path / name) != expected["sha256"]:
            raise Damaged(f"{path / name} is damaged or missing: its checksum does not match.")
    return Checkpoint(path, manifest)


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        digest, version = manifest.pop("sha256"), manifest["format"]
    except (OSError, ValueError, KeyError, AttributeError, TypeError, RecursionError):
        raise Damaged(f"{path / MANIFEST} is damaged or missing.") from None
    if digest != _digest_of(manifest):
        raise Damaged(f"{path / MANIFEST} is damaged: its checksum does not match.")
    if version not in range(1, FORMAT + 1):
        raise StagewiseError(f"{path} has format {version}; this stagewise reads format {FORMAT}. Upgrade stagewise.")
    return manifest


def best_of(paths: list[Path]) -> Checkpoint | None:
    """Return the best checkpoint by the first one's monitor, and the earliest of equals. Read only the manifests."""
    readable = []
    for path in paths:
        with contextlib.suppress(StagewiseError):
            readable.append(Checkpoint(path, _read_manifest(path)))
    scored = [saved for saved in readable if saved.monitor == readable[0].monitor and saved.score is not None]
    return min(scored, key=lambda saved: (saved.score, saved.step), default=None)


def _digest_of(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def digest_of_file(file: Path) -> str | None:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
    return None
