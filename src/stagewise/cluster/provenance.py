"""Records what a run is made from, in `summary.json` and `recipe/`, and holds a repeat to that record."""

import contextlib
import copy
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stagewise.cluster.imports import own_import_paths
from stagewise.cluster.job import Job
from stagewise.config.instantiate import all_targets
from stagewise.config.recipe import FILE, FOLDER, Recipe, recipe_folder
from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError
from stagewise.messages.protocol import Inspection
from stagewise.storage import kept_code
from stagewise.storage.checkpoints import OPTIMIZER, Checkpoint
from stagewise.storage.digests import sha256_of
from stagewise.storage.files import write_json
from stagewise.storage.tensor_files import StoredTensor
from stagewise.storage.unfinished import TRAINED_ON

_CODE, _MAIN_OBJECTS = "code", "main.pickle"
_DECIDING_SECTIONS = ("model", "adapter", "objective", "optimizer", "lr_scheduler")
_DECIDING_KEYS = {
    "data": ("batch_size", "shuffle", "sampler", "collate"),
    "trainer": ("microbatches", "clip_norm", "precision", "ema"),
    "backend": ("compression",),
}


class Provenance:
    """Knows the digests of a run's model, and writes its recipe."""

    def __init__(self, job: Job) -> None:
        self._job, self._repeated = job, Recipe.of(job.spec.repeat)
        self._is_strict = not job.spec.trainer.allow_inexact
        self._recipe: Recipe | None = None

    @property
    def facts(self) -> dict[str, Any]:
        """The record by which worker 0 knows the data of the repeated run, unless the user has asked for other data."""
        if not (self._repeated and self._repeated.trained_on and self._is_strict):
            return {}
        then, now = self._repeated.with_whole_paths(), Recipe(self._job.config, os.getcwd()).with_whole_paths()
        is_same = all(then[name] == now.get(name) for name in ("data", "model", "seed"))
        return {TRAINED_ON: self._repeated.trained_on} if is_same else {}

    def begin(self, inspection: Inspection, files: dict[str, str], checkpoint: Checkpoint | None) -> dict[str, Any]:
        """Return the model's entry in summary.json. Refuse a repeat if `files`, from `model_digests`, have changed."""
        for file, digest in self._repeated.files.items() if self._repeated and self._is_strict else ():
            if files.get(file, digest) != digest:
                raise StagewiseError(
                    f"{file} has changed since repeat={self._job.spec.repeat} read it. Put it back, or add "
                    "trainer.allow_inexact=true to train from it as it is now."
                )
        traits = inspection.spec.action_traits
        if self._job.config and (traits.trains or traits.writes_outputs):
            self._recipe = self._recipe_for(inspection, files, checkpoint)
            # Until a run that resumes in place is accepted, the recipe is still the earlier command's.
            if not recipe_folder(self._job.run_dir):
                self.write()
        return _described(inspection, files)

    def _recipe_for(self, inspection: Inspection, files: dict[str, str], checkpoint: Checkpoint | None) -> Recipe:
        model, config = inspection.model, copy.deepcopy(self._job.config)
        config |= {"seed": inspection.spec.seed, "from_run": None, "repeat": None}
        config["model"] |= {"revision": model.revision, "new_tokens": list(model.new_tokens)} if model.name else {}
        config["trainer"]["resume"] = str(checkpoint.path.absolute()) if checkpoint else None
        paths = [os.getcwd(), *own_import_paths(self._job.spec)]
        recipe = Recipe(config, os.getcwd(), list(dict.fromkeys(paths)), files, inspection.data_info.get(TRAINED_ON))
        earlier = Recipe.of(checkpoint.path) if checkpoint and inspection.spec.action_traits.trains else None
        # With the same settings and code, one run from the earlier start gives the same weights.
        if checkpoint and earlier and _deciding(earlier) == _deciding(recipe) and not _is_edited(checkpoint.path):
            config["trainer"]["resume"] = earlier.config["trainer"]["resume"]
            recipe.files.update(earlier.files)
        return recipe

    def write(self) -> None:
        """Write the recipe, with the user's code as the workers have imported it so far."""
        if not self._recipe:
            return
        (folder := self._job.run_dir / FOLDER).mkdir(exist_ok=True)
        if self._job.spec.action_traits.trains and (kept := kept_code.folder()):
            _copy_sources(kept, folder / _CODE)
        if self._job.main_objects:
            (folder / _MAIN_OBJECTS).write_bytes(self._job.main_objects)
        write_json(folder / FILE, self._recipe.to_stored())


def model_digests(inspection: Inspection, started_from: Mapping[str, StoredTensor]) -> dict[str, str]:
    """Return the digest of each of the model's files. For a large model in a folder, the first time takes minutes."""
    return {file: sha256_of([Path(file)]) for file in _files_of(inspection, started_from)}


def _files_of(inspection: Inspection, started_from: Mapping[str, StoredTensor]) -> list[str]:
    """List the files of the model's weights, config and tokenizer, without those that this run has made itself."""
    pretrained, made = inspection.model.files, kept_code.folder()
    files = {tensor.file for tensor in (*pretrained.tensors.values(), *started_from.values())} | {*pretrained.copies}
    files |= {str(config) for file in files if (config := Path(file).with_name("config.json")).exists()}
    own = [path for path in map(Path, files) if not (made and path.is_relative_to(made))]
    return sorted(
        str(path) for path in own if not (path.parent.name == OPTIMIZER and path.parent.parent.match("step-*"))
    )


def _described(inspection: Inspection, files: Mapping[str, str]) -> dict[str, Any]:
    model = inspection.model
    name = model.files.name or (model.module["_target_"] if model.module else "model.layers")
    shape = inspection.spec.model.layers, inspection.spec.model.module, model.config, model.tie, model.new_tokens
    return {
        "name": name,
        "revision": model.revision,
        "parameters": inspection.profile.parameter_count,
        "digest": f"sha256:{hashlib.sha256(repr((shape, sorted(files.values()))).encode()).hexdigest()}",
        "files": {file: f"sha256:{digest}" for file, digest in files.items()},
    }


def _deciding(recipe: Recipe) -> list[Any]:
    """Return the settings that decide what each step learns."""
    config = recipe.with_whole_paths()
    settings = [config.get(name) for name in _DECIDING_SECTIONS]
    settings += [config[name].get(key) for name, keys in _DECIDING_KEYS.items() for key in keys]
    if re.search(r"from_data:steps|trainer\.(steps|epochs)", str(config["lr_scheduler"])):
        settings += [config["trainer"]["steps"], config["trainer"]["epochs"]]
    return [*settings, *((recipe.trained_on or {}).get(key) for key in ("samples", "rows"))]


def _is_edited(checkpoint: Path) -> bool:
    """Tell whether one of the user's files differs from the copy that the checkpoint's run kept."""
    folder = recipe_folder(checkpoint)
    pairs = (
        [(file, Path("/", file.relative_to(folder / _CODE))) for file in (folder / _CODE).rglob("*.py")]
        if folder
        else []
    )
    return any(now.exists() and kept_code.keep(now).read_bytes() != then.read_bytes() for then, now in pairs)


def _copy_sources(source: Path, target: Path) -> None:
    for file in source.rglob("*.py"):
        (copied := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copied)


def stored_main_objects(spec: Spec) -> bytes:
    """Return the classes of the notebook or the script that the repeated or resumed run was begun from, if any."""
    if not any(str(path).startswith("__main__.") for _, path in all_targets(spec)):
        return b""
    folder = recipe_folder(spec.repeat) or recipe_folder(spec.trainer.resume)
    return file.read_bytes() if folder and (file := folder / _MAIN_OBJECTS).exists() else b""


@contextlib.contextmanager
def finding_earlier_code(job: Job) -> Iterator[None]:
    """Let the workers import from where the repeated or resumed run did, whatever the working directory is now."""
    recipe = Recipe.of(job.spec.repeat) or Recipe.of(job.spec.trainer.resume)
    added = [path for path in (recipe.import_paths if recipe else ()) if path not in sys.path]
    sys.path += added
    try:
        yield
    finally:
        sys.path[:] = [path for path in sys.path if path not in added]


def restore_code(job: Job, kept: Path) -> None:
    """Make the repeated run's copies of the user's files this run's, so that later edits change nothing."""
    if folder := recipe_folder(job.spec.repeat):
        _copy_sources(folder / _CODE, kept)
