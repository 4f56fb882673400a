"""Says which files of `data.path` a split reads, and names those that it does not."""

import re
from collections.abc import Sequence
from pathlib import Path

from stagewise.data.chats.rows import SUFFIXES
from stagewise.data.files.compression import content_suffix
from stagewise.data.files.paths import files_under
from stagewise.data.files.splits import Splits, find_splits
from stagewise.errors import StagewiseError

# What the hub, `datasets` and LLaMA-Factory keep beside the rows.
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(config|state|dataset_infos?|dataset_dict)\.json|cache-\w+\.arrow", re.IGNORECASE
)


def chat_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Return the files at `path` that can be read, and those that cannot and may hold data."""
    if path.is_file():
        return [path], []
    found = [file for file in files_under(path) if not _ABOUT_THE_DATA.fullmatch(file.name)]
    if not (files := [file for file in found if content_suffix(file) in SUFFIXES]):
        raise StagewiseError(f"{path} holds no .jsonl, .json, .parquet or .arrow file. Check the path.")
    return files, [file for file in found if content_suffix(file) not in SUFFIXES]


def chat_splits(paths: Sequence[Path]) -> list[Splits]:
    """Return the splits of each path. A file that is named by itself is for training, whatever its name."""
    found = []
    for path in paths:
        files, unreadable = chat_files(path)
        found.append(splits := Splits(files) if path.is_file() else find_splits(path, files))
        splits.others += unreadable
    return found
