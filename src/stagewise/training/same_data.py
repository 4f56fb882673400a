"""Refuses to go on with a run on other data than it began with.

A shipped format is known by all of its content. A user's dataset is known by its length and by groups of samples from
all over it, and a stream by its first batch. The record of that is one of the facts that a checkpoint keeps.
"""

import dataclasses
import hashlib
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, TensorDataset

from stagewise.config.schema import Spec
from stagewise.config.stored_run import is_same_content
from stagewise.data.chats.store import Chats
from stagewise.data.loader import Batch, Loader
from stagewise.data.prompts import Prompts
from stagewise.data.samples import Samples
from stagewise.data.signature import Signature, differing, signature
from stagewise.data.source import checksum
from stagewise.errors import StagewiseError, shown_path
from stagewise.storage.checkpoints import MANIFEST
from stagewise.storage.unfinished import INPUTS, TRAINED_ON
from stagewise.training.datasets import Datasets

Record = dict[str, Any]

_EARLIER_FORMAT = "fingerprint"  # that record covers the length and eight samples
_GROUPS, _GROUP_SIZE, _READING_SECONDS = 32, 8, 0.3
_WHOLE_BYTES = 1 << 28  # a TensorDataset up to this size is read whole
# After a difference, the data is read this often, to see whether it is random by itself.
_LEAST_READINGS, _MOST_READINGS, _REREADING_SECONDS = 3, 100, 3.0


class _CannotTell(Exception):
    """The data cannot be compared. The message says why."""


def check_same_data(spec: Spec, datasets: Datasets, batch: Batch, facts: dict[str, Any]) -> list[str]:
    """Compare the data with the record in `facts`, or else put one there, and return warnings.

    `batch` is the data's first.
    """
    traits, datasets.is_checked = spec.action_traits, True
    if not (traits.trains or traits.writes_outputs):
        return []
    key = TRAINED_ON if traits.trains else INPUTS
    before, earlier_format = facts.get(key), facts.pop(_EARLIER_FORMAT, None)
    facts[key] = now = _record(datasets.main, batch, before)
    try:
        if before:
            difference = _difference(before, now, datasets)
        elif traits.trains and spec.trainer.resume:
            difference = _difference_from_earlier_format(earlier_format, datasets)
        else:
            return []
    except _CannotTell as why:
        return [f"It is not known whether {datasets.main.key} is the data that the run began with: {why}."]
    if not difference:
        return []
    if not traits.trains:
        raise StagewiseError(
            f"{datasets.main.name} is not what the run began with: {difference}. To go on, give the same. "
            "To start anew, give no trainer.resume."
        )
    problem = f"data.train ({datasets.main.name}) is not the data that the run was trained on: {difference}."
    if spec.trainer.allow_inexact:
        return [f"{problem} The run goes on at its place in the epoch, as trainer.allow_inexact=true lets it."]
    if spec.repeat and not spec.trainer.resume:
        raise StagewiseError(f"{problem} Put it back, or add trainer.allow_inexact=true to train on it as it is now.")
    raise StagewiseError(f"{problem} {_how_to_start_anew(spec.trainer.resume)}")


def check_after_restart(spec: Spec, datasets: Datasets, facts: dict[str, Any]) -> None:
    """Check the data again after a restart has reopened it, since it may have changed in the meantime."""
    if not datasets.is_checked:
        batch = datasets.main.first_batch()
        datasets.rewind()
        trainer = dataclasses.replace(spec.trainer, resume=None)
        check_same_data(dataclasses.replace(spec, trainer=trainer), datasets, batch, dict(facts))


def describe_data(datasets: Datasets, facts: dict[str, Any]) -> dict[str, Any]:
    """Return the entry of summary.json for each dataset, after `check_same_data`."""
    described = {}
    for loader in filter(None, (datasets.main, datasets.val)):
        dataset, source = loader.dataset, loader.source
        record = facts.get(TRAINED_ON if loader.key == "data.train" else INPUTS, {}) if loader is datasets.main else {}
        if source:
            digest = f"sha256:{source.sha256}" if source.sha256 else f"crc32:{source.digests()[0].split()[-1]}"
        elif "digests" in record:  # of prompts
            digest = f"crc32:{record['digests'][0]}"
        elif record.get("groups"):  # only the first group is read however long reading takes
            digest = f"sample:{hashlib.sha256(repr((record['samples'], record['groups'][0])).encode()).hexdigest()}"
        else:
            digest = None
        described[loader.key.removeprefix("data.")] = {
            "name": source.path if source else loader.name,
            "part": source.part if source else "all",
            "samples": record.get("samples") if isinstance(dataset, IterableDataset) else len(dataset),
            "digest": digest,
        }
    return described


def _how_to_start_anew(resume: str | None) -> str:
    if not resume:
        return "It has changed since the run began. Put it back, and resume the run."
    path = Path(resume).expanduser()
    steps = [file.parent for file in sorted(path.glob(f"**/step-*[0-9]/{MANIFEST}"))]
    newest = [folder for folder in steps if folder.parent in (path, path / "checkpoints")]
    return (
        "To resume, give the same data. To start a new run from these weights, replace trainer.resume with "
        f"model.weights={shown_path(newest[-1].absolute()) if newest else resume}."
    )


def _record(loader: Loader, batch: Batch, before: Record | None) -> Record:
    dataset = loader.dataset
    if isinstance(dataset, Prompts):
        return {"samples": dataset.count, "digests": [dataset.digest]}
    record: Record = {"samples": None if isinstance(dataset, IterableDataset) else len(dataset)}
    try:
        if isinstance(dataset, Samples) and dataset.source:
            rows = checksum([dataset.rows.astype(np.int64)])
            return record | {"digests": dataset.source.digests(), "rows": rows}
        if isinstance(dataset, IterableDataset):
            return record | {"size": loader.batch_size, "groups": [signature((batch.input, batch.target))]}
        if before and "groups" in before and before["samples"] == record["samples"]:
            return record | {"size": before["size"], "groups": _read_like(before, loader)}
        size, groups, deadline = _group_size(loader), [], time.monotonic() + _READING_SECONDS
        for group in _groups(loader, size):
            groups.append(group)
            if time.monotonic() > deadline and type(dataset) is not TensorDataset:
                break
        return record | {"size": size, "groups": groups}
    except Exception as error:  # training reports a sample that fails, when it comes to it
        return record | {"error": repr(error)[:200]}


def _group_size(loader: Loader) -> int:
    dataset = loader.dataset
    if type(dataset) is TensorDataset and sum(tensor.nbytes for tensor in dataset.tensors) <= _WHOLE_BYTES:
        return max(-(-len(dataset) // _GROUPS), min(_GROUP_SIZE, loader.batch_size))
    return min(_GROUP_SIZE, loader.batch_size)


def _groups(loader: Loader, size: int) -> Iterator[Signature]:
    """Yield signatures of groups of samples. Each spans the whole dataset, so that a few cover all its parts."""
    length = len(loader.dataset)
    chosen = np.linspace(0, length - 1, min(length, _GROUPS * size)).round().astype(np.int64)
    count = -(-len(chosen) // size)
    return (signature(loader.collated(chosen[number::count].copy())) for number in range(count))


def _read_like(record: Record, loader: Loader) -> list[Signature]:
    if isinstance(loader.dataset, IterableDataset):
        batch = loader.first_batch()
        return [signature((batch.input, batch.target))]
    return list(itertools.islice(_groups(loader, record["size"]), len(record["groups"])))


def _difference(before: Record, now: Record, datasets: Datasets) -> str | None:
    if None not in (before["samples"], now["samples"]) and before["samples"] != now["samples"]:
        return f"it has {now['samples']:,} samples, not {before['samples']:,}"
    if error := now.get("error") or before.get("error"):
        raise _CannotTell(f"some samples could not be read ({error})")
    if before.keys() != now.keys() or before["samples"] != now["samples"]:
        raise _CannotTell("it is another kind of dataset")
    if "digests" in before:
        if not set(before["digests"]) & set(now["digests"]):
            return "its content differs"
        return None if before.get("rows") == now.get("rows") else "other samples of it are held out"
    if not _places(before["groups"], now["groups"]):
        return None
    first, *others = _readings(datasets, before["size"], lambda loader: _read_like(before, loader))
    if not all(_places(before["groups"], reading) for reading in (first, *others)):
        return None
    random = {place for other in others for place in _places(first, other)}
    if _places(before["groups"], first) - random:
        return "its samples differ, or their order does"
    raise _CannotTell("its samples differ each time that they are read, even with the same seed")


def _places(first: list[Signature], second: list[Signature]) -> set[int]:
    """Return the places in a batch of the tensors that differ in any group."""
    return {place for pair in zip(first, second, strict=True) for place in differing(*pair)}


def _readings(datasets: Datasets, batch_size: int, read: Callable[[Loader], Any]) -> list[Any]:
    """Read the data repeatedly. It is reopened for the first readings, since opening may draw random numbers."""
    readings: list[Any] = []
    deadline = time.monotonic() + _REREADING_SECONDS
    try:
        while len(readings) < (_MOST_READINGS if time.monotonic() < deadline else _LEAST_READINGS):
            if len(readings) < 2 or isinstance(datasets.main.dataset, IterableDataset):
                loader = datasets.reopened(batch_size)
            readings.append(read(loader))
    except Exception as error:
        raise _CannotTell(f"some samples could not be read ({error!r:.200})") from None
    return readings


def _difference_from_earlier_format(before: str | None, datasets: Datasets) -> str | None:
    loader = datasets.main
    if not before:
        return _difference_of_splits(datasets)
    if isinstance(loader.dataset, IterableDataset):
        raise _CannotTell("it is another kind of dataset")
    if (length := int(before.partition(":")[0])) != len(loader.dataset):
        return f"it has {len(loader.dataset):,} samples, not {length:,}"
    if isinstance(loader.dataset, Chats):  # a template may write today's date into their tokens
        return _difference_of_splits(datasets)
    try:
        if loader.fingerprint() == before:
            return None
    except Exception as error:
        raise _CannotTell(f"some samples could not be read ({error!r:.200})") from None
    readings = set(_readings(datasets, loader.batch_size, Loader.fingerprint))
    if len(readings) > 1 or None in readings:
        raise _CannotTell("its samples differ each time that they are read, even with the same seed")
    return None if before in readings else "its samples differ, or their order does"


def _difference_of_splits(datasets: Datasets) -> str | None:
    """Compare the records of the held-out part, which every release has stored for the shipped formats."""
    if not isinstance(datasets.main.dataset, Samples):
        raise _CannotTell("its checkpoint has no record of the data")
    stored, now = ((fitted or {}).get("split") for fitted in (datasets.inherited, datasets.fitted))
    if not (stored and now):
        raise _CannotTell("its checkpoint has no record of the data")
    if not is_same_content(stored, now):
        return "its content differs"
    is_same_split = stored["fraction"] == now["fraction"] and (stored["seed"] == now["seed"] or not now["fraction"])
    return None if is_same_split else "other samples of it are held out"
