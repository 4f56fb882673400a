"""Finds users' files."""

import os
from collections.abc import Iterable
from pathlib import Path

from stagewise.errors import StagewiseError

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "icon\r")


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def existing_paths(given: object, key: str) -> list[Path]:
    """Return the files and folders that a key names, by a path or a list of paths."""
    names = list(map(str, given if isinstance(given, list) else [given])) or [""]
    paths = [Path(name).expanduser() for name in names]
    for name, path in zip(names, paths, strict=True):
        if not name or not (path.is_file() or path.is_dir()):
            raise StagewiseError(f"{key}={name}: there is no such file or folder (looked from {Path.cwd()}).")
    return paths


def files_under(folder: Path) -> list[Path]:
    """List the files in a fixed order, without system and editor clutter. Follow links, but each folder only once."""
    found: list[Path] = []
    seen: set[str] = set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse_unreadable):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        found += [Path(parent, name) for name in sorted(names) if not is_clutter(name)]
    for file in found:
        if not file.is_file():
            raise StagewiseError(f"{file} is a broken link or no ordinary file. Mend it or move it away.")
    return found


def _refuse_unreadable(error: OSError) -> None:
    raise StagewiseError(f"{error.filename} cannot be read: {error.strerror}.") from None


def stamp(files: Iterable[Path]) -> tuple[object, ...]:
    """Return a cache key that changes with the files, so that the training and validation splits share one read."""
    return tuple((status.st_ino, status.st_size, status.st_ctime_ns) for status in map(Path.stat, files))
