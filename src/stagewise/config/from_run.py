"""`from_run=PATH`: takes the model, the data settings and the weights over from a run or a checkpoint.

What the run stored becomes an option of the groups in `SECTIONS`, and is chosen ahead of all that the
user typed. So typed keys win, and those that only the run's own options have, such as `data.path`, can be typed.
config/inherited.py then sees to it that each of them takes effect.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from stagewise.config.actions import ACTIONS
from stagewise.config.stored_run import open_run
from stagewise.errors import StagewiseError

OPTION = "from_run"
TYPED = "_typed_"  # in an inherited section: the keys that the command gave. `settle` takes it out
SECTIONS = ("model", "data", "metrics", "adapter")
_STAYS_OPEN = re.compile(r"\$\{(model\.|data\.|seed\}|from_data:|\.)")


def reusable_sections(written: Any, resolved: Any) -> dict[str, Any]:
    """Return what a run stores for `from_run`. References within these sections stay; all others are resolved."""

    def keep(raw: Any, value: Any) -> Any:
        if isinstance(raw, dict):
            return {key: keep(item, value[key]) for key, item in raw.items()}
        if isinstance(raw, list):
            return list(map(keep, raw, value))
        stays = isinstance(raw, str) and raw.count("${") == len(_STAYS_OPEN.findall(raw))
        return raw if stays else value

    return {name: keep(written[name], resolved[name]) for name in (*SECTIONS, "seed") if name in written}


def expand_from_run(overrides: Sequence[str]) -> list[str]:
    """Return the overrides that `from_run` stands for, followed by the given ones."""
    typed = typed_values(overrides)
    if (given := path_in(typed, "from_run")) is None:
        _refuse_ignored_words(typed)
        return [*_data_for_prompts(typed), *overrides]
    run = open_run(given)
    sections, weights, action = run.sections, run.weights, ACTIONS.get(typed.get("action", "train"))
    model, data = sections["model"], sections["data"]
    if model.get("name") and (weights / "config.json").exists() and not {"model.weights", "model.revision"} & {*typed}:
        model["name"] = str(weights)  # so that the hub is not asked again
    if model.get("revision") and (path_in(typed, "model.name") or model["name"]) != run.description["model"]["name"]:
        model["revision"] = None  # it is a commit of another model
    if "data.path" in typed and "val_path" in data:
        data["val_path"] = None
    if "data.path" in typed and data.get("weights"):  # they were the old files' shares
        data["weights"] = None
    if run.has_adapter:
        overrides = [_with_stored_adapter(word) for word in overrides]
        sections["adapter"]["merge"] &= not (action and action.needs_trained_model)
    for name in ("model", "data"):
        sections[name][TYPED] = [key for key in typed if key.startswith(f"{name}.")]
    for name in SECTIONS:
        ConfigStore.instance().store(OPTION, sections.get(name, {}), group=name)
    needs_reader = run.has_chats_of_no_file and "data.path" in typed and "data" not in typed
    implied = ["data=chat"] if needs_reader else [] if "path" in data else _data_for_prompts(typed)
    chosen = {*typed, *(["data"] if implied else [])}
    implied += [f"{name}={OPTION}" for name in SECTIONS if name not in chosen and sections.get(name)]
    if "seed" not in typed:
        implied.append(f"seed={sections['seed']}")
    if typed.get("model", OPTION) != OPTION and "model.weights" not in typed:
        implied.append(f"model.weights={json.dumps(str(weights), ensure_ascii=False)}")
    return [*implied, *overrides]


def refuse_untyped(config: DictConfig, overrides: Sequence[str]) -> None:
    """Refuse `from_run` and `repeat` in a config file. They choose options, which Hydra does before it reads keys."""
    for key in ("from_run", "repeat"):
        if (given := config.get(key)) and key not in typed_values(overrides):
            raise StagewiseError(f"{key} is set in a config file, where it does nothing. Type {key}={given}.")


def typed_values(overrides: Sequence[str]) -> dict[str, str]:
    return {word.lstrip("+~").partition("=")[0]: word.partition("=")[2] for word in overrides}


def path_in(typed: Mapping[str, str], key: str) -> str | None:
    if key not in typed:
        return None
    (parsed,) = OverridesParser.create().parse_overrides([f"{key}={typed[key]}"])
    if parsed.is_sweep_override() and key in ("from_run", "repeat"):
        raise StagewiseError(f"{key}={typed[key]} names several runs. Give one for each command.")
    return None if parsed.is_sweep_override() or parsed.value() in (None, "") else str(parsed.value())


def _with_stored_adapter(word: str) -> str:
    """Make `adapter=lora` choose the run's own adapter, whose rank and targets may not be the defaults."""
    return re.sub(r"\blora\b", OPTION, word) if word.startswith("adapter=") else word


def _data_for_prompts(typed: dict[str, str]) -> list[str]:
    """Return `data=chat` if a file of prompts is named, since the default data has no `path` to name it by."""
    return ["data=chat"] if typed.get("action") == "generate" and "data.path" in typed and "data" not in typed else []


def _refuse_ignored_words(typed: dict[str, str]) -> None:
    """Refuse typed values that would do nothing. They are defaults too, so only the command shows them."""
    if (
        typed.get("action") == "evaluate"
        and "data.val_path" not in typed
        and typed.get("data.val_fraction", "0") != "0"
    ):
        raise StagewiseError(
            f"data.val_fraction={typed['data.val_fraction']}, but action=evaluate scores all of data.path. Drop it. "
            "To score the part that a run held out, give from_run=RUN and no data.path."
        )
    for key in (
        ("model.weights", "trainer.resume") if "none" in (typed.get("adapter"), typed.get("adapter.kind")) else ()
    ):
        if (given := path_in(typed, key)) and _has_adapter(given):
            raise StagewiseError(
                f"adapter=none, but {key}={given} has an adapter. For the model without it, give from_run={given} "
                f"in place of {key}; else drop adapter=none."
            )


def _has_adapter(given: str) -> bool:
    try:
        return open_run(given).has_adapter and not Path(given, "weights", "stagewise.json").exists()
    except StagewiseError:  # it is no run of ours
        return False
