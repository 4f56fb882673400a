"""The seeded validation split. It is saved with the run, so that evaluation never scores rows that were trained on."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from stagewise.common.seeding import shuffle
from stagewise.config.stored_run import is_same_content
from stagewise.config.typed import Bounds, convert, show
from stagewise.data.files.paths import existing_paths
from stagewise.data.samples import Array, Split
from stagewise.data.source import Source
from stagewise.errors import StagewiseError, counted
from stagewise.storage.digests import sha256_of

_FINGERPRINT_BYTES = 1 << 20


class Holdout:
    """Says which paths a split reads, and which of their rows. A path may be a list if the format `takes_several`."""

    def __init__(
        self, split: str, path: object, val_path: object, fraction: float, seed: int, takes_several: bool = False
    ) -> None:
        self.split: str = convert(Split, split, "split")
        self._fraction: float = convert(Annotated[float, Bounds(0, 0.9)], fraction, "data.val_fraction")
        self._seed, self._val_path = seed, val_path
        self._part, self._trained_on = "all", False
        self.has_own_val = self.has_val_path = val_path is not None
        self.scores_its_path = val_path == path  # as action=evaluate does
        key, chosen = ("data.val_path", val_path) if split == "val" and self.has_own_val else ("data.path", path)
        if isinstance(chosen, list) and not takes_several:
            raise StagewiseError(f"{key}={show(chosen)}, but only data=chat takes a list. Give one path.")
        self.paths, self._resolved = existing_paths(chosen, key), _resolved(chosen)
        self.path, self.name = self.paths[0], ", ".join(map(str, self.paths))

    def was_trained_on(self, files: Sequence[Path], fitted: Mapping[str, Any]) -> bool:
        return "split" in fitted and is_same_content(fitted["split"], _content_of(files))

    def choose(
        self, count: int, files: Sequence[Path], fitted: Mapping[str, Any], groups: Array | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Return this split's rows out of `count`, and the split's record, to keep under `fitted["split"]`.

        Rows with the same number in `groups`, which count from 0, stay on one side.
        """
        now: dict[str, Any] = {
            "seed": self._seed,
            "fraction": 0 if self.has_own_val else self._fraction,
            "path": self._resolved,
            **_content_of(files),
        }
        self._sha256 = now["sha256"]
        # A run that was split without groups goes on with the rows that it had.
        if groups is not None and ("groups" in fitted.get("split", {}) or not self.was_trained_on(files, fitted)):
            now["groups"] = int(groups.max()) + 1
        if self.split == "train":
            self._part = "not held out" if now["fraction"] else "all"
            beside = {} if self._val_path is None else {"val_path": _resolved(self._val_path)}
            return np.flatnonzero(~self._held_out(count, now, groups)), now | beside
        then = fitted.get("split", now)
        self._trained_on = then is not now and is_same_content(then, now)
        if self.split == "predict" or self.has_own_val:
            return np.arange(count), then
        if not is_same_content(then, now):
            if then["path"] == now["path"]:
                raise StagewiseError(
                    f"{self.name} has changed since training, so its held-out part is no longer known. "
                    f"To evaluate on all of it, add data.val_path={self.path}."
                )
            return np.arange(count), then
        if not then["fraction"]:
            raise StagewiseError(
                f"no part of {self.name} is held out from training. Set data.val_path, "
                "or train with data.val_fraction above 0."
            )
        if then.get("groups") != now.get("groups"):
            raise StagewiseError(
                f"these settings keep other rows of {self.name} than training did, so its held-out part is not known. "
                "Drop them, or name a file to score with data.path."
            )
        self._part, self._trained_on = "held out", False
        return np.flatnonzero(self._held_out(count, then, groups)), then

    def source(self, digests: Callable[[], list[str]], own_part: str | None = None) -> Source:
        """Return the split's `Source`, after `choose`. `own_part` names the arrays or folder of pre-split data."""
        path = ", ".join(str(path.resolve()) for path in self.paths)
        has_validation = self.has_own_val or bool(self._fraction)
        if own_part and self._part == "all":
            return Source(path, own_part, digests, has_validation=has_validation, sha256=self._sha256)
        return Source(path, self._part, digests, self._trained_on, has_validation, self._sha256)

    def _held_out(self, count: int, record: Mapping[str, Any], groups: Array | None) -> Array:
        held = np.zeros(record.get("groups", count), bool)
        if record["fraction"]:
            if len(held) < 2:
                raise StagewiseError(
                    f"{self.name} gives {counted(len(held), 'sample')}{' and repeats of it' if count > 1 else ''}, too "
                    "few to hold some out. Add data, or set data.val_fraction=0."
                )
            sizes = np.bincount(groups) if groups is not None and "groups" in record else np.ones(count, np.uint8)
            # A group that is larger than the whole share, as of chats that go on from one greeting, is trained on.
            may_go = sizes <= max(count * record["fraction"], sizes.min())
            drawn = np.zeros(np.count_nonzero(may_go), bool)
            drawn[: min(len(held) - 1, max(1, round(len(held) * record["fraction"])))] = True
            shuffle(drawn, record["seed"], "holdout")
            held[may_go] = drawn
        return held[groups] if "groups" in record else held


def _resolved(path: object) -> Any:
    return list(map(_resolved, path)) if isinstance(path, list) else str(Path(str(path)).expanduser().resolve())


def _content_of(files: Sequence[Path]) -> dict[str, str]:
    """Return the digest of all the content, and the one of the sizes and the first MiB, which older runs recorded."""
    digest = hashlib.sha256(repr([file.stat().st_size for file in files]).encode())
    with files[0].open("rb") as stream:
        digest.update(stream.read(_FINGERPRINT_BYTES))
    return {"sha256": sha256_of(files), "fingerprint": digest.hexdigest()[:16]}
