"""A run's `recipe/`: its whole config, for `trainer.resume=RUN` and `repeat=RUN`.

Each section becomes an option of its group, and is chosen unless the user typed another. Typed keys then win as usual.
"""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from stagewise.config.actions import ACTIONS
from stagewise.config.from_run import path_in, typed_values
from stagewise.config.stored_run import shipped_config
from stagewise.errors import StagewiseError

FORMAT = 1
FOLDER, FILE = "recipe", "recipe.json"
_OPTION = "from_recipe"
_REST = "recipe"  # the group of all keys that are in no other
_SECTIONS = ("model", "adapter", "data", "partition", "topology", "backend", "trainer")
_RESOLVER = re.compile(r"\$\{\s*([\w.-]+):")
_MAY_HOLD_SECRETS = ("callbacks", "topology")
_PATH_KEY = re.compile(r"(^|[._])(path|file|dir|directory|folder|root|weights|template)s?$|^model\.name$")


@dataclass(frozen=True)
class Recipe:
    """All that is needed to start a run again, apart from the files that it read."""

    config: dict[str, Any]  # its `trainer.resume` is the checkpoint from which these settings held, if not the start
    directory: str  # the working directory
    import_paths: list[str] = field(default_factory=list)  # where the user's modules were found
    files: dict[str, str] = field(default_factory=dict)  # the digests of the model's files, by path
    trained_on: dict[str, Any] | None = None  # see training/same_data.py

    @classmethod
    def of(cls, given: str | Path | None) -> "Recipe | None":
        """Read the recipe of a run, or of the run that a checkpoint lies in, if there is one."""
        if not (folder := recipe_folder(given)):
            return None
        try:
            stored = json.loads((folder / FILE).read_bytes())
            if (version := stored.pop("format")) > FORMAT:
                raise StagewiseError(f"{folder} has format {version}; this stagewise reads {FORMAT}. Upgrade it.")
            recipe = cls(**stored)
            if not all(isinstance(recipe.config[name], dict) for name in _SECTIONS) or "action" not in recipe.config:
                raise TypeError
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise StagewiseError(
                f"{folder / FILE} is damaged. Copy it again, or delete it and type the run's options yourself."
            ) from None
        return recipe

    def to_stored(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}

    def with_whole_paths(self) -> dict[str, Any]:
        """Return the config with the paths that were relative to the run's working directory made absolute."""

        def whole(value: Any, key: str) -> Any:
            if isinstance(value, dict):
                return {name: whole(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
            if isinstance(value, list):
                return [whole(item, key) for item in value]
            # A bare word, as in `split: train`, may match a folder by chance, so there the key must name a path.
            is_path = isinstance(value, str) and value and (_PATH_KEY.search(key) or "/" in value or "." in value[1:])
            if is_path and key != "topology.sync" and os.path.exists(path := os.path.join(self.directory, value)):
                return os.path.normpath(path)
            return value

        return whole(self.config, "")


def recipe_folder(given: str | Path | None) -> Path | None:
    if not given:
        return None
    path = Path(given).expanduser().absolute()
    runs = [path, *(folder.parent for folder in (path, path.parent) if folder.name == "checkpoints")]
    return next((run / FOLDER for run in runs if os.path.isfile(run / FOLDER / FILE)), None)


def storable(written: Any, resolved: Any, section: str | None = None) -> Any:
    """Return the config for a recipe. References stay, and what came from the clock or the environment is filled in."""
    if isinstance(written, dict):
        return {str(key): storable(item, resolved[key], section or key) for key, item in written.items()}
    if isinstance(written, list):
        return [storable(item, value, section) for item, value in zip(written, resolved, strict=True)]
    kept = {"from_data", "auto", *(["oc.env"] if section in _MAY_HOLD_SECRETS else [])}
    stays = isinstance(written, str) and kept.issuperset(_RESOLVER.findall(written))
    return written if stays else json.loads(json.dumps(resolved, default=str))


def expand_recipe(overrides: Sequence[str]) -> list[str]:
    """Return the overrides that the recipe of `trainer.resume` or `repeat` stands for, followed by the given ones."""
    typed = typed_values(overrides)
    if (config := _config_for(typed)) is None:
        return list(overrides)
    _give_way(config, typed)
    groups = {entry.name for entry in resources.files("stagewise.conf").iterdir() if entry.is_dir()} & config.keys()
    rest = {name: value for name, value in config.items() if name not in groups}
    if "model" in typed and "adapter" not in typed and config["adapter"].get("kind") != "none":
        rest["model"] = {"adamw_lr": config["model"]["adamw_lr"]}  # an option of `adapter` sets this key of the model
    ConfigStore.instance().store(_OPTION, rest, group=_REST, package="_global_")
    for name in groups:
        ConfigStore.instance().store(_OPTION, config[name], group=name)
    implied = [f"{name}={_OPTION}" for name in sorted(groups - typed.keys())]
    words = [word for typed_word in overrides for word in _harmless(typed_word, config, groups)]
    return [*implied, f"+{_REST}={_OPTION}", *words]


def as_typed(overrides: Sequence[str]) -> list[str]:
    """Return the overrides without the options that `expand_recipe` chose."""
    return [word for word in overrides if not word.endswith(f"={_OPTION}")]


def _config_for(typed: Mapping[str, str]) -> dict[str, Any] | None:
    resumed, repeated = path_in(typed, "trainer.resume"), path_in(typed, "repeat")
    if not (recipe := Recipe.of(resumed) or _to_repeat(repeated, typed)):
        return None
    action = typed.get("action", recipe.config["action"])
    if action != recipe.config["action"] and action in ACTIONS and ACTIONS[action].needs_trained_model:
        return None  # there, trainer.resume only names the weights
    config = recipe.config if recipe.directory == os.getcwd() else recipe.with_whole_paths()
    for name in ("model", "adapter") if resumed and recipe.config["action"] == "train" else ():
        is_gone = config[name].get("weights") and not Path(config[name]["weights"]).expanduser().exists()
        if is_gone and any(Path(resumed or "").expanduser().glob("**/manifest.json")):  # a checkpoint replaces them
            config[name]["weights"] = None
    return config


def _to_repeat(given: str | None, typed: Mapping[str, str]) -> Recipe | None:
    if not given:
        return None
    if path_in(typed, "from_run"):
        raise StagewiseError(f"repeat={given} starts where that run started, so it takes no from_run. Drop one.")
    recipe = Recipe.of(given)
    if not recipe or recipe.config["action"] != "train":
        raise StagewiseError(
            f"repeat={given} holds no {FOLDER}/ of a training run. Give a directory that stagewise 0.3.0 or later "
            "trained in; an earlier run's options are in its .hydra/overrides.yaml."
        )
    if (start := recipe.config["trainer"]["resume"]) and "trainer.resume" not in typed and not Path(start).exists():
        raise StagewiseError(
            f"repeat={given} went on from {start} with other settings, and that checkpoint is gone. Put it back, or "
            "add trainer.resume=null to train from the start with the last settings."
        )
    return recipe


def _give_way(config: dict[str, Any], typed: Mapping[str, str]) -> None:
    """Clear the stored keys that would undo a typed one."""
    model, trainer = config["model"], config["trainer"]
    if model.get("revision") and path_in(typed, "model.name") not in (None, model["name"]):
        model["revision"] = None
    for limit, other in (("steps", "epochs"), ("epochs", "steps")):
        if f"trainer.{limit}" in typed and f"trainer.{other}" not in typed and trainer[limit] is None:
            trainer[other] = None
    if "partition.stages" in typed:
        config["partition"]["cuts"] = []
    if typed.get("topology", config["topology"]["kind"]) != config["topology"]["kind"]:  # they were for other hosts
        defaults = shipped_config("config")
        config["interface"] = defaults["interface"]
        config["backend"] = defaults["backend"] | {"compression": config["backend"]["compression"]}


def _harmless(word: str, config: Mapping[str, Any], groups: set[str]) -> list[str]:
    """Reword the adding or the deleting of a key. The run's own command did that already, and Hydra would refuse it."""
    key = word.lstrip("+~").partition("=")[0]
    if key in groups or key.partition(".")[0] not in config:
        return [word]
    if word.startswith("+"):
        return [f"++{word.lstrip('+')}"]
    return [f"++{key}=0", f"~{key}"] if word.startswith("~") else [word]
