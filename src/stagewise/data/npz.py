"""`data=npz`: NumPy arrays with a sample on each row."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagewise.config.typed import convert
from stagewise.data.files.holdout import Holdout
from stagewise.data.files.npz_archive import mapped_array, members_of, pieces
from stagewise.data.flat import IGNORED
from stagewise.data.samples import Array, Samples, TargetKind, class_columns, natural_order, own_fitted
from stagewise.data.source import checksum
from stagewise.errors import StagewiseError, listing

_SUFFIXES = {"train": ("", "_train"), "val": ("_val", "_valid", "_test"), "predict": ("", "_test", "_val", "_train")}
_MOST_CLASSES = 1_000_000
_DARKEST = 32  # pixels that stay below this, but pass 1, may be on either scale


def npz(
    path: str,
    split: str = "train",
    input: str = "x",
    target: str = "y",
    task: str = "auto",
    images: bool | None = None,
    val_path: str | None = None,
    val_fraction: float = 0.1,
    seed: int = 0,
    fitted: Mapping[str, Any] | None = None,
) -> Samples:
    """Return one split of the arrays at `path`. conf/data/npz.yaml explains the arguments."""
    task = convert(TargetKind, task, "data.task")
    holdout = Holdout(split, path, val_path, val_fraction, seed)
    file, saved = holdout.path, own_fitted(fitted, "npz")
    members = members_of(file)
    held = [suffix for suffix in _SUFFIXES["val"] if f"{input}{suffix}".lower() in members]
    holdout.has_own_val |= bool(held)
    suffixes = (*held, *_SUFFIXES["train"]) if split == "val" else _SUFFIXES[split]
    suffix = next((suffix for suffix in suffixes if f"{input}{suffix}".lower() in members), "")
    x = mapped_array(file, members, f"{input}{suffix}", "data.input")
    if x.dtype.kind not in "biuf":
        raise StagewiseError(f"{file}: '{input}{suffix}' holds {x.dtype}, not numbers. For text, use data=csv.")
    y = None if split == "predict" else mapped_array(file, members, f"{target}{suffix}", "data.target")
    if y is not None and len(x) != len(y):
        raise StagewiseError(
            f"{file}: '{input}{suffix}' has {len(x):,} samples, but '{target}{suffix}' has {len(y):,}. "
            "Put the samples on the first axis of both."
        )
    rows, record = holdout.choose(len(x), [file], saved)
    learned = {**(saved or _fit(file, x, y, task, convert(bool | None, images, "data.images"))), "split": record}
    if not learned["tokens"] and list(x.shape[1:]) != learned["shape"] and not learned["images"]:
        raise StagewiseError(
            f"{file}: a sample has the shape {list(x.shape[1:])}, but the model was trained with {learned['shape']}."
        )
    if y is not None:
        y = _checked_targets(file, y, learned)

    divisor = _divisor(file, x, learned) if learned["images"] else 1

    def read(rows: Array) -> tuple[Tensor, ...]:
        inputs = _inputs(x[rows], learned, divisor)
        return (inputs,) if y is None else (inputs, _targets(y[rows], learned))

    facts = {"outputs": learned["outputs"]} if learned.get("outputs") else {}
    decode = functools.partial(class_columns, "class", learned["classes"]) if "classes" in learned else None
    source = holdout.source(lambda: [checksum([x] if y is None else [x, y])], f"{input}{suffix}" if suffix else None)
    return Samples(rows, read, {**facts, "vocabulary": learned["tokens"] or None}, learned, decode, source=source)


def _fit(file: Path, x: Array, y: Array | None, task: str, images: bool | None) -> dict[str, Any]:
    if images and x.ndim not in (3, 4):
        raise StagewiseError(f"data.images=true, but a sample in {file} has the shape {list(x.shape[1:])}.")
    if images is None:
        images = x.ndim == 4 or (x.ndim == 3 and x.dtype == np.uint8)
    learned: dict[str, Any] = {"kind": "npz", "shape": list(x.shape[1:]), "images": images, "tokens": 0}
    if images:
        learned["pixels"] = {"range": _range_of(x), "divisor": 255 if x.dtype == np.uint8 else 1, "type": x.dtype.name}
    if y is None:
        return learned
    learned["task"] = task if task != "auto" else "number" if y.dtype.kind == "f" else "class"
    if learned["task"] == "number":
        return learned
    if y.size == len(y):
        values = np.unique(y)
        if len(values) > _MOST_CLASSES or (task == "auto" and len(values) > max(20, len(y) // 2)):
            raise StagewiseError(
                f"{file}: the target has {len(values):,} different values in {len(y):,} samples. For amounts, set "
                f"data.task=number; for classes (up to {_MOST_CLASSES:,}), data.task=class."
            )
        classes = sorted(map(_name, values), key=natural_order)
        return {**learned, "classes": classes, "outputs": len(classes)}
    if y.dtype.kind not in "biu" or y.max() >= _MOST_CLASSES:
        raise StagewiseError(
            f"{file}: a target of the shape {list(y.shape[1:])} must hold class indices below {_MOST_CLASSES:,}, as "
            "integers. For amounts, set data.task=number."
        )
    learned["outputs"] = int(y.max()) + 1
    if x.ndim == 2 and x.shape == y.shape and x.dtype.kind in "iu":
        if x.min() < 0 or x.max() >= _MOST_CLASSES:
            raise StagewiseError(f"{file}: token ids go from 0 to {_MOST_CLASSES - 1:,}, not {x.min()} to {x.max()}.")
        learned["tokens"] = learned["outputs"] = max(learned["outputs"], int(x.max()) + 1)
    return learned


def _name(value: Any) -> str:
    item = value.item()
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    return str(int(item) if isinstance(item, float) and item.is_integer() else item)


def _checked_targets(file: Path, y: Array, learned: Mapping[str, Any]) -> Array:
    """Check the targets against what was learned, and turn class names into indices."""
    if "classes" in learned and y.size == len(y):
        places = {name: place for place, name in enumerate(learned["classes"])}
        values, inverse = np.unique(y.reshape(-1), return_inverse=True)
        codes = np.array([places.get(_name(value), -1) for value in values])[inverse]
        if codes.min() < 0:
            raise StagewiseError(
                f"{file}, sample {codes.argmin()}: the class '{_name(values[inverse[codes.argmin()]])}' is not among "
                f"those that the model was trained with ({listing(places, 8)})."
            )
        return codes
    if y.dtype.kind in "US":
        raise StagewiseError(f"{file}: the target holds strings, which cannot be amounts. Set data.task=class.")
    for start, piece in pieces(y) if learned.get("task") == "class" else ():
        whole = piece.astype(np.int64)
        if len(bad := np.argwhere(((whole < 0) & (whole != IGNORED)) | (whole >= learned["outputs"]))):
            raise StagewiseError(
                f"{file}, sample {start + bad[0][0]}: the target holds {whole[tuple(bad[0])]}. Class indices go from "
                f"0 to {learned['outputs'] - 1}, and {IGNORED} marks a place to ignore."
            )
    return y


def _range_of(x: Array) -> list[float]:
    ends = [(float(np.nanmin(piece)), float(np.nanmax(piece))) for _, piece in pieces(x) if piece.size]
    return [min((low for low, _ in ends), default=0), max((high for _, high in ends), default=0)]


def _divisor(file: Path, x: Array, learned: Mapping[str, Any]) -> float:
    """Return what brings these pixels to the scale that the model was trained on, whatever type they are stored in."""
    if not (trained := learned.get("pixels")):  # the run is older than that record
        return 255 if x.dtype == np.uint8 else 1
    if x.dtype == np.uint8 and trained["divisor"] == 255:
        return 255
    ranges = {"these": _range_of(x), "trained": trained["range"]}
    if x.dtype != np.uint8 and trained["divisor"] == 1:
        # Such arrays may be measurements, which are never scaled. But pixels up to 1 are not those up to 255.
        if not (is_unknown := {_top_of(*own) for own in ranges.values()} == {1, 255}):
            return 1
    else:  # the values of the one that is not uint8 show whether it goes up to 1 or to 255
        low, high = ranges["trained" if x.dtype == np.uint8 else "these"]
        is_unknown = low < 0 or high > 255 or 1 < high < _DARKEST
    if is_unknown:
        raise StagewiseError(
            f"{file} holds {x.dtype} pixels from {ranges['these'][0]:g} to {ranges['these'][1]:g}, but the model was "
            f"trained on {trained['type']} from {ranges['trained'][0]:g} to {ranges['trained'][1]:g}, and it is not "
            "known how one becomes the other. Save them as the training images were saved."
        )
    top, trained_top = (255 if high > 1 else 1 for _, high in ranges.values())
    return trained["divisor"] * top / trained_top


def _top_of(low: float, high: float) -> int | None:
    """Return the usual brightest pixel, 1 or 255, if this range fills most of what lies below that."""
    return next((top for top in (1, 255) if low >= 0 and top / 2 < high <= top), None)


def _inputs(x: Array, learned: Mapping[str, Any], divisor: float) -> Tensor:
    if learned["tokens"]:
        return torch.from_numpy(x.astype(np.int64))
    values = torch.from_numpy(x.astype(np.float32))
    if not learned["images"]:
        return values.unsqueeze(1) if x.ndim == 1 else values
    return _channels_first(values.unsqueeze(1) if x.ndim == 3 else values) / divisor


def _targets(y: Array, learned: Mapping[str, Any]) -> Tensor:
    if learned.get("task") == "class":
        indices = torch.from_numpy(y.astype(np.int64))
        return indices.squeeze(3) if y.ndim == 4 else indices
    values = torch.from_numpy(y.astype(np.float32))
    if learned["images"] and y.ndim == 4:
        return _channels_first(values)
    return values.unsqueeze(1) if y.ndim == 1 else values


def _channels_first(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2) if images.shape[3] <= 4 < images.shape[1] else images
