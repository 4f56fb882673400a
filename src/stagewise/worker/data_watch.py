"""Finds out which of the files that `topology.sync` matches are read by worker 0's data, so that they stay here."""

import contextlib
import ctypes
import glob
import os
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from stagewise.config.schema import Spec
from stagewise.data.loader import Batch
from stagewise.messages.protocol import DataOpened
from stagewise.training.datasets import Datasets

_OPENING, _LISTING = ("open", "sqlite3.connect"), ("os.listdir", "os.scandir")
_IMPORTERS = ("importlib", "_frozen_importlib", "pkgutil", "pkg_resources")
_IN_OPEN, _IN_ISDIR, _IN_Q_OVERFLOW = 0x20, 0x40000000, 0x4000
_EVENT = struct.Struct("iIII")  # inotify's: watch, mask, cookie, length of the name


class WatchedDatasets(Datasets):
    def __init__(self, spec: Spec, fitted: dict[str, Any] | None) -> None:
        self.watch = DataWatch(spec.topology.sync)
        with self.watch.watching(is_sampling=False):
            super().__init__(spec, fitted)

    def sample(self) -> Batch:
        with self.watch.watching(is_sampling=True):
            return super().sample()


class DataWatch:
    """Notes the files that are opened and listed: by audit events for Python, and by inotify for all other code."""

    def __init__(self, patterns: Sequence[str]) -> None:
        texts = map(os.path.expanduser, patterns)
        found = (hit for text in texts for hit in ([text] if os.path.exists(text) else glob.glob(text, recursive=True)))
        self._matches = {Path(hit).resolve() for hit in found}
        self._opened: set[str] = set()
        self._sampled: set[str] = set()
        self._listed: set[str] = set()
        self._noting: set[str] | None = None
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._noting is None or not (event in _OPENING or event in _LISTING):
            return
        with contextlib.suppress(TypeError, ValueError, OSError):  # it may be a descriptor
            if not str(sys._getframe(1).f_globals.get("__name__")).startswith(_IMPORTERS):
                path = os.path.abspath(os.fsdecode("." if arguments[0] is None else arguments[0]))
                (self._noting if event in _OPENING else self._listed).add(path)

    @contextlib.contextmanager
    def watching(self, is_sampling: bool) -> Iterator[None]:
        noted = self._sampled if is_sampling else self._opened
        with _system_watch({path.parent for path in self._matches if path.is_file()}, noted, self._listed):
            self._noting = noted
            try:
                yield
            finally:
                self._noting = None
        with contextlib.suppress(psutil.Error):  # without inotify, this finds at least what a library keeps open
            self._opened.update(file.path for file in psutil.Process().open_files())

    def report(self) -> DataOpened:
        """Return the files that the data opened. Imported modules do not count, though tracebacks read them too."""
        files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        modules, here = _real(file for file in files if isinstance(file, str)), Path.cwd().resolve()
        sampled = _real(self._sampled) - modules
        opened = sampled | _real(self._opened) - modules
        identities = set(map(_identity, opened)) - {None}  # a hard link is the same file under another name
        same = {path for path in self._matches if _identity(path) in identities}
        local = (path for path in sampled if path.is_relative_to(here) or self._is_matched(path))
        return DataOpened(
            sorted(str(path) for path in same | opened if path.is_file() and self._is_matched(path)),
            sorted(map(str, _real(self._listed))),
            sorted({path.suffix.lower() for path in local if path.is_file() and "site-packages" not in path.parts}),
        )

    def _is_matched(self, path: Path) -> bool:
        return not self._matches.isdisjoint((path, *path.parents))


def _real(paths: Iterable[str]) -> set[Path]:
    return {Path(os.path.realpath(path)) for path in paths if "\0" not in path}


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def _system_watch(folders: set[Path], opened: set[str], unsure: set[str]) -> Iterator[None]:
    """Add to `opened` the files in these folders that any process opens, and to `unsure` where some may be missed."""
    if sys.platform != "linux":
        yield
        return
    libc = ctypes.CDLL(None)
    descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    watches = {folder: libc.inotify_add_watch(descriptor, bytes(folder), _IN_OPEN) for folder in folders}
    unsure.update(str(folder) for folder, watch in watches.items() if watch < 0)
    by_watch = {watch: folder for folder, watch in watches.items()}
    try:
        yield
        for watch, mask, name in _events(descriptor):
            if mask & _IN_Q_OVERFLOW:
                unsure.update(map(str, folders))
            elif mask & _IN_OPEN and not mask & _IN_ISDIR:
                opened.add(str(by_watch[watch] / name))
    finally:
        with contextlib.suppress(OSError):
            os.close(descriptor)


def _events(descriptor: int) -> Iterator[tuple[int, int, str]]:
    with contextlib.suppress(OSError):  # raised when no event is left
        while data := os.read(descriptor, 1 << 16):
            end = 0
            while end < len(data):
                watch, mask, _, length = _EVENT.unpack_from(data, end)
                end += _EVENT.size + length
                yield watch, mask, os.fsdecode(data[end - length : end].rstrip(b"\0"))
