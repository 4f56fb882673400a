"""Makes the data and the weights those that the user named, where a run's stored config would say otherwise."""

import copy
import json
from dataclasses import asdict, dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from stagewise.config.actions import ACTIONS, ActionTraits, Scope
from stagewise.config.from_run import SECTIONS, TYPED
from stagewise.config.keys import flat_keys
from stagewise.config.schema import AdapterSpec
from stagewise.config.stored_run import StoredRun, open_run, shipped_config
from stagewise.errors import StagewiseError

_ABSENT = object()


@dataclass(frozen=True)
class Inheritance:
    """What `from_run` gave, and how the config differs from that."""

    given: str
    run: StoredRun
    stored: dict[str, Any]  # its sections, with the defaults for keys that are newer than the run
    changed: dict[str, Any]  # the other values, by dotted key
    typed: set[str]  # also those with the stored value
    replaced: set[str]  # the sections `model` and `data`, where the user chose an option

    @classmethod
    def of(cls, config: DictConfig, written: dict[str, Any]) -> "Inheritance | None":
        """Compare the unresolved config `written` with the run's, and remove its lists of typed keys."""
        lists = {
            name: written[name].pop(TYPED, None) for name in ("model", "data") if isinstance(written.get(name), dict)
        }
        if not (given := config.get("from_run")):
            return None
        run = open_run(str(given))
        defaults = {name: shipped_config("config")[name] for name in SECTIONS}
        stored: Any = OmegaConf.to_container(OmegaConf.merge(defaults, run.sections))
        typed = {key for keys in lists.values() for key in keys or ()}
        before, now = (dict(flat_keys(_compared(sections))) for sections in (stored, written))
        changed = {key: value for key, value in now.items() if before.get(key, _ABSENT) != value}
        # A key that was deleted, unless its whole section was replaced.
        changed |= {key: None for key in sorted(before.keys() - now.keys()) if not _overlaps(key, changed)}
        # These may have been set by `expand_from_run`, or by an option of `adapter`.
        if changed.get("model.name") == str(run.weights):
            del changed["model.name"]
        if "model.adamw_lr" not in typed:
            changed.pop("model.adamw_lr", None)
        for key in ("data.val_path", "data.weights"):
            if "data.path" in typed and not changed.get(key):
                changed.pop(key, None)
        typed |= changed.keys()
        return cls(str(given), run, stored, changed, typed, {name for name, keys in lists.items() if keys is None})

    @property
    def keeps_weights(self) -> bool:
        return "model.weights" not in self.changed


def _compared(config: dict[str, Any]) -> dict[str, Any]:
    """Return the sections to compare, with defaults for the keys that an option of `adapter` leaves out."""
    sections = {name: config.get(name) for name in (*SECTIONS, "seed")}
    if isinstance(adapter := sections["adapter"], dict):
        sections["adapter"] = json.loads(json.dumps(asdict(AdapterSpec()))) | adapter
    return sections


def _overlaps(key: str, others: dict[str, Any]) -> bool:
    return any(key.startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)


def is_shipped(node: object) -> bool:
    return isinstance(node, dict) and str(node.get("_target_")).startswith("stagewise.data.")


def settle(written: dict[str, Any], action: object, inheritance: Inheritance | None) -> None:
    """Change the unresolved config in place. Mistakes of other kinds are left for the checks that follow."""
    traits = ACTIONS.get(str(action))
    if not traits or not all(isinstance(written.get(name), dict) for name in ("model", "data", "adapter")):
        return
    if inheritance and traits.scope is Scope.SERVER:
        raise StagewiseError(f"from_run={inheritance.given}, but action={action} gets its models from others. Drop it.")
    if inheritance and inheritance.keeps_weights and inheritance.run.has_adapter:
        _choose_adapter(written, traits, inheritance)
    if "val_path" in written["data"] and is_shipped(written["data"].get("train")):
        is_inherited = inheritance and "data" not in inheritance.replaced
        _choose_validation(written["data"], traits, inheritance if is_inherited else None)


def _choose_adapter(written: dict[str, Any], traits: ActionTraits, inheritance: Inheritance) -> None:
    """If the user chose no adapter or another one, use the weights that the run's adapter was trained on."""
    adapter, run, given = written["adapter"], inheritance.run, inheritance.given
    if adapter.get("kind") != "none" and not adapter.get("weights"):
        return
    choice = "adapter=none" if adapter.get("kind") == "none" else f"adapter.weights={adapter['weights']}"
    if adapter.get("kind") == "none" and not traits.needs_trained_model:
        raise StagewiseError(
            f"adapter=none would drop all that from_run={given} has learned. To train the whole model on from there, "
            f"first run `action=evaluate from_run={given} adapter.merge=true hydra.run.dir=merged`, and give "
            "from_run=merged."
        )
    if not (run.base_weights or written["model"].get("name")):
        raise StagewiseError(f"{choice}, but from_run={given} began with random weights, not with a model. Drop it.")
    written["model"]["weights"] = run.base_weights
    # The settings of the run's adapter go with it.
    kept = ("kind",) if adapter["kind"] == "none" else ("kind", "merge")
    written["adapter"] = {
        key: adapter[key] for key in adapter if key in kept or f"adapter.{key}" in inheritance.changed
    }


def _choose_validation(data: dict[str, Any], traits: ActionTraits, inheritance: Inheritance | None) -> None:
    """Let new data replace both of the old files, and `action=evaluate` score all of a file that the user named."""
    typed = inheritance.typed if inheritance else {"data.path"}
    if inheritance and "data.path" in typed and "data.val_path" not in typed:
        data["val_path"] = None
    if inheritance and traits.scores and data["val_path"] and "data.path" in typed:
        raise StagewiseError("data.path and data.val_path both name a file to score. Give one of them.")
    if traits.scores and "data.path" in typed and data["val_path"] is None:
        data["val_path"] = "${data.path}"
    wants_val = traits.scores or ("data.val_path" in typed and data["val_path"])
    if inheritance and wants_val and data.get("val") is None and "data.val" not in typed:  # it trained with none
        data["val"] = {**copy.deepcopy(data["train"]), "split": "val"}
