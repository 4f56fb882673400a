"""Finds the splits of a folder as the library `datasets` does: by its card, its folders' names or its files' names."""

import glob
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from stagewise.data.files.holdout import Holdout
from stagewise.errors import StagewiseError, listing, shown_path

_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_USES = ("test", "validation", "train")
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
_CARD = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


@dataclass
class Splits:
    """Files by their use. `others` belong to no split, where a folder has one for training."""

    train: list[Path] = field(default_factory=list)
    validation: list[Path] = field(default_factory=list)
    test: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    is_named: bool = False  # whether the files for training are named so, and are not merely the rest


def find_splits(folder: Path, files: list[Path]) -> Splits:
    paths = {file: file.relative_to(folder) for file in files}
    shards = {file: [shard[1]] for file, path in paths.items() if (shard := _SHARD.fullmatch(path.as_posix()))}
    named = (on_card := _by_card(folder, files)) or shards
    if len(trained := sorted({name for names in named.values() for name in names if _uses([name]) == {"train"}})) > 1:
        if "train" not in trained:
            raise StagewiseError(
                f"{folder} has the splits {listing(trained)}. Give the files of one as data.path=[A,B]."
            )
        named = {file: names for file, names in named.items() if "train" in names or _uses(names) != {"train"}}
    by_folder = {file: path.parent.parts for file, path in paths.items()}
    by_name = {file: [path.name.rpartition(".")[0] or path.name] for file, path in paths.items()}
    uses: dict[Path, set[str]] = {}
    eligible = list(on_card) or files  # a card's other files are of other data sets
    for names in (named, by_folder, by_name):
        # Until the files for training are found, the rest may still hold some that are named for another use.
        if not any("train" in found for found in uses.values()):
            uses = {file: found for file in eligible if (found := _uses(names.get(file, ())))} | uses
    splits = Splits()
    for file in files:
        # A file that is named for two splits goes to the one that is further from training.
        use = next((use for use in _USES if use in uses.get(file, ())), "others")
        getattr(splits, use).append(file)
    splits.is_named = bool(splits.train)
    if not splits.train:
        rest = set(eligible).intersection(splits.others)
        splits.train = [file for file in splits.others if file in rest]
        splits.others = [file for file in splits.others if file not in rest]
    return splits


def files_to_read(found: Sequence[Splits], holdout: Holdout) -> list[list[Path]]:
    """Return the files that the holdout's split reads of each path. Validation files replace a held-out part."""
    if holdout.split == "predict":
        return [sorted([*own.train, *own.validation, *own.test]) for own in found]
    if holdout.split == "val" and holdout.has_own_val:
        return [own.validation or own.test or own.train for own in found]
    holdout.has_own_val |= any(own.validation for own in found)
    if holdout.split == "val" and holdout.has_own_val:
        return [own.validation for own in found]
    if holdout.scores_its_path:
        return [own.train or own.validation or own.test for own in found]
    for path, own in zip(holdout.paths, found, strict=True):
        if not own.train:
            raise StagewiseError(
                f"{path} has only files that are named for validation or testing. To train on one all the same, give "
                f"data.path={[*own.validation, *own.test][0]}."
            )
    return [own.train for own in found]


def unread_files(found: Sequence[Splits], read: list[Path], holdout: Holdout) -> tuple[list[str], list[str]]:
    """Return notes on the files of other splits, and warnings on those of none."""
    were_read, validates = set(read), holdout.split == "train" and not holdout.has_val_path

    def sentence(wording: str, *uses: str) -> list[str]:
        files = [file for own in found for use in uses for file in getattr(own, use) if file not in were_read]
        return [wording.format(listing(map(shown_path, files), most=20))] if files else []

    notes = sentence("The validation data is {}.", "validation") if validates else []
    notes += sentence(
        "Not read, as part of another split: {}.", "train", "test", *([] if validates else ["validation"])
    )
    return notes, sentence(
        "Not read, since it is in no split or of another format: {}. Name it in data.path.", "others"
    )


def is_split_name(file: Path) -> bool:
    """Return whether a text file is called after a held-out split and nothing else, as test.txt is."""
    return bool(re.match(r"(validation|valid|dev|val|test|eval)\.txt\b", file.name, re.IGNORECASE))


def _uses(names: Iterable[str]) -> set[str]:
    return {_KEYWORDS[word] for name in names for word in re.split(r"[-._ 0-9]", name.lower()) if word in _KEYWORDS}


def _by_card(folder: Path, files: list[Path]) -> dict[Path, list[str]]:
    """Return each file's splits by the `configs` at the top of README.md."""
    card = folder / "README.md"
    if not (card.is_file() and (header := _CARD.match(card.read_text("utf-8-sig", "replace")))):
        return {}
    found: dict[Path, list[str]] = {}
    try:
        if not (configs := (yaml.safe_load(header[1]) or {}).get("configs")):
            return {}
        config, known = _default_config(configs, card), set(files)
        root, given = folder / config.get("data_dir", ""), config.get("data_files")
        if not given:
            inside = (
                find_splits(root, [file for file in files if file.is_relative_to(root)]) if root != folder else None
            )
            return {file: [use] for use in _USES for file in getattr(inside, use, ())}
        for entry in _listed(given):
            split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
            for pattern in _listed(patterns):
                for file in known & {root / name for name in glob.glob(pattern, root_dir=root, recursive=True)}:
                    found.setdefault(file, []).append(split)
    except (yaml.YAMLError, AttributeError, LookupError, TypeError):
        raise StagewiseError(
            f"the `configs` of {card} cannot be read. Mend them, or give the files as data.path=[A,B]."
        ) from None
    return found


def _default_config(configs: list[dict[str, Any]], card: Path) -> dict[str, Any]:
    defaults = [config for config in configs if config.get("default") or config.get("config_name") == "default"]
    if len(configs) > 1 and not defaults:
        names = listing(config.get("config_name") for config in configs)
        raise StagewiseError(
            f"{card} has several data sets ({names}). Give the folder or the files of one as data.path."
        )
    return (defaults or configs)[0]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
