"""Makes a worker import the user's files as the run first saw them, even if they have been edited or deleted since."""

import contextlib
import importlib.util
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType

import stagewise
from stagewise.storage import kept_code

_INSTALLED = {"site-packages", "dist-packages"}
_LIBRARIES = tuple(f"{root}{os.sep}" for root in (sysconfig.get_path("stdlib"), os.path.dirname(stagewise.__file__)))


def import_kept_code(on_change: Callable[[str], None]) -> None:
    """Import from the run's copies. `on_change` is called, in this process only, for each file that differs."""
    if not kept_code.folder():
        return
    # Libraries import thousands of modules, so those take a short way, with plain strings.
    usual, pid, root = SourceFileLoader.get_code, os.getpid(), str(kept_code.folder())

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = loader.get_filename(name)
        has_no_copy = _is_installed(path) and not os.path.isfile(root + os.path.abspath(path))
        if has_no_copy or (copy := copy_of(path)) == Path(path):
            return usual(loader, name)
        source = copy.read_bytes()
        _show_in_tracebacks(path, source)
        with contextlib.suppress(OSError):
            if Path(path).read_bytes() == source:
                return usual(loader, name)  # which has the compiled code cached
        if os.getpid() == pid:
            on_change(path)
        return loader.source_to_code(source, path)

    # Every way of importing a source file ends in this method, also those that ask no finder.
    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
    sys.meta_path.insert(0, _DeletedModules(root))


def copy_of(path: str) -> Path:
    """Return the file that this run reads for a module. An installed one has a copy only if the launcher made it."""
    if not _is_installed(path):
        return kept_code.keep(path)
    copy = kept_code.place_of(path)
    return copy if copy and os.path.isfile(copy) else Path(path)


def _is_installed(path: str) -> bool:
    return path.startswith(_LIBRARIES) or not _INSTALLED.isdisjoint(path.split(os.sep))


def _show_in_tracebacks(path: str, source: bytes) -> None:
    """Put the source in `linecache`, from which TorchScript and Triton also take the text that they compile."""
    with contextlib.suppress(SyntaxError, ValueError):  # the import reports that
        lines = [f"{line}\n" for line in importlib.util.decode_source(source).removesuffix("\n").split("\n")]
        linecache.cache[path] = len(source), None, lines, path


class _DeletedModules:
    """Finds a module of which only the run's copy is left. It comes first, as a leftover folder would pass for it."""

    def __init__(self, root: str) -> None:
        self._root = root

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        folders = [folder for folder in path or sys.path if os.path.isdir(self._root + os.path.abspath(folder))]
        for place in (os.path.join(folder, name.rpartition(".")[2]) for folder in folders):
            for file in (os.path.join(place, "__init__.py"), f"{place}.py"):
                if (copy := kept_code.place_of(file)) and os.path.isfile(copy) and not os.path.exists(file):
                    return importlib.util.spec_from_file_location(name, file)
            if (copy := kept_code.place_of(place)) and os.path.isdir(copy) and not os.path.exists(place):
                namespace = ModuleSpec(name, None, is_package=True)
                namespace.submodule_search_locations = [place]
                return namespace
        return None
