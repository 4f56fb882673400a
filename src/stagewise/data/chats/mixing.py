"""`data.weights`: mixes the rows of several files in given shares."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np

from stagewise.common.seeding import shuffle
from stagewise.config.typed import Bounds, convert, show
from stagewise.data.samples import Array
from stagewise.errors import StagewiseError, counted

_MOST_REPEATS = 1000


def checked_weights(weights: object, path: object) -> tuple[float, ...] | None:
    checked = convert(tuple[Annotated[float, Bounds(0, low_allowed=False)], ...] | None, weights, "data.weights")
    count = len(path) if isinstance(path, list) else 1
    if checked is not None and not 1 < len(checked) == count:
        raise StagewiseError(
            f"data.weights={show(weights)}, but data.path has {counted(count, 'path')}. Give one for each, as "
            "'data.path=[a.jsonl,b.jsonl]' 'data.weights=[3,1]', or data.weights=null."
        )
    return checked


def mixed(rows: Array, parts: Array, weights: Sequence[float], paths: Sequence[Path], seed: int) -> tuple[Array, str]:
    """Return an epoch's rows, and a note on them. `parts` has the number of each row's path.

    The epoch is the shortest that has every row, so the smaller paths' rows repeat. The paths alternate evenly.
    """
    shares, each = np.array(weights) / sum(weights), [rows[parts == part] for part in range(len(paths))]
    total, drawn, notes = max(len(own) / share for own, share in zip(each, shares, strict=True)), [], []
    for part, (path, own, share) in enumerate(zip(paths, each, shares, strict=True)):
        if not len(own):
            raise StagewiseError(f"{path} has no row to train on. Add rows, set data.val_fraction=0, or drop the file.")
        if (count := round(total * share)) > _MOST_REPEATS * len(own):
            raise StagewiseError(
                f"data.weights={show(weights)} would repeat each row of {path} {count // len(own):,} times an epoch, "
                f"and {_MOST_REPEATS:,} is the limit. Lower its weight."
            )
        once_more = np.arange(len(own)) < count % len(own)
        shuffle(once_more, seed, "mixing", part)
        drawn.append(np.concatenate([np.tile(own, count // len(own)), own[once_more]]))
        notes.append(f"{share:.0%} from {path} ({count / len(own):.3g} times its {counted(len(own), 'row')})")
    times = np.concatenate([(np.arange(len(own)) + 0.5) / len(own) for own in drawn])
    return np.concatenate(drawn)[
        np.argsort(times, kind="stable")
    ], f"An epoch has {len(times):,} rows: {'; '.join(notes)}."
