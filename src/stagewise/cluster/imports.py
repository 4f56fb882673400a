"""Which of the user's files, and which installed packages, the workers will import.

The launcher runs none of the user's code, so it reads the imports from the source, also those inside functions.
"""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from stagewise.config.instantiate import targets
from stagewise.config.keys import flat_keys
from stagewise.config.schema import Spec

# The data and the callbacks are worker 0's alone.
_SECTIONS = ("model", "objective", "optimizer", "lr_scheduler", "metrics")
_ALWAYS_THERE = {"stagewise", "torch", "hydra", "__main__", *sys.stdlib_module_names}
_INSTALLED = {"site-packages", "dist-packages"}
_PARSING = threading.Lock()  # Python 3.11's parser may raise SystemError if two threads are in it at once


class Imports:
    """The user's `files`, by their paths below their import root, and the `packages`, by their names on an index."""

    def __init__(self, spec: Spec, sections: Iterable[str] = _SECTIONS, packages: bool = True) -> None:
        """Follow the imports. Without `packages`, skip installed modules, whose distributions are slow to find."""
        self.files: dict[str, Path] = {}
        self.packages: set[str] = set()
        self._seen: set[str] = set()
        self._wants_packages = packages
        self._waiting = list(_named_in(spec, sections))
        while self._waiting:
            self._follow(self._waiting.pop().split("."))

    def _follow(self, parts: list[str]) -> None:
        """Record each module along a dotted name, whose last parts may be attributes, and queue its imports."""
        folders: list[Path] = []
        for count, part in enumerate(parts, 1):
            file, folders = self._find_top(part) if count == 1 else _find_in(folders, part)
            if file and (name := ".".join(parts[:count])) not in self._seen:
                self._seen.add(name)
                self.files["/".join(parts[:count]) + ("/__init__.py" if folders else ".py")] = file
                self._waiting += _imported_by(file, ".".join(parts[: count if folders else count - 1]))
            if not folders:
                return

    def _find_top(self, name: str) -> tuple[Path | None, list[Path]]:
        found = None
        if name.isidentifier() and name not in _ALWAYS_THERE:
            with contextlib.suppress(ImportError, ValueError):
                found = importlib.machinery.PathFinder.find_spec(name, [os.getcwd(), *sys.path])
                found = found if found and found.origin else importlib.util.find_spec(name) or found
        if found is None:
            return None, []
        file = Path(found.origin) if found.origin and found.origin.endswith(".py") else None
        folders = [Path(folder) for folder in found.submodule_search_locations or ()]
        if _INSTALLED.intersection(Path(found.origin or next(iter(folders), "")).parts):
            if not self._wants_packages:
                return None, []
            owners = _owners().get(name, [])
            # What was installed from a folder or a repository is on no index, so it travels as the user's own.
            if owners and not any(map(_is_from_source, owners)):
                self.packages.update(owners)
                return None, []
        return file, folders


def all_own_files(spec: Spec) -> list[Path]:
    """Return the user's files that any worker imports, worker 0's data, callbacks and rewards included."""
    return list(_own_files(spec).values())


def own_import_paths(spec: Spec) -> list[str]:
    """Return the entries of `sys.path` in which those files lie."""
    return [str(file.absolute().parents[name.count("/")]) for name, file in _own_files(spec).items()]


def _own_files(spec: Spec) -> dict[str, Path]:
    return Imports(spec, (*_SECTIONS, "data", "callbacks"), packages=False).files


def _named_in(spec: Spec, names: Iterable[str]) -> Iterator[str]:
    plain = spec.plain()
    sections = {name: plain[name] for name in names}
    named = [str(path) for _, path in targets(sections, "")]
    yield from named
    if "data" in sections and (rewards := spec.objective.get("rewards")):  # both are worker 0's alone
        yield from map(str, rewards if isinstance(rewards, list) else [rewards])
    if any(path.startswith("hydra.utils.get_") for path in named):
        yield from (str(value) for key, value in flat_keys(sections) if key.endswith(".path"))


def _find_in(folders: list[Path], name: str) -> tuple[Path | None, list[Path]]:
    if name == "*":
        return None, []
    for folder in folders:
        if (file := folder / name / "__init__.py").is_file():
            return file, [file.parent]
        if (file := folder / f"{name}.py").is_file():
            return file, []
    return None, [folder / name for folder in folders if name and (folder / name).is_dir()]


def _imported_by(file: Path, package: str) -> Iterator[str]:
    try:
        with _PARSING, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return  # worker 0 reports it, if it matters
    is_dynamic = False
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = _absolute("." * level + (module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in names)
                is_dynamic |= module is None and names[0].name == "*"
            case ast.Call(ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"), [first, *_]):
                if isinstance(first, ast.Constant):
                    yield _absolute(str(first.value), package)
                else:
                    is_dynamic = True
            case ast.Assign([ast.Name("__all__")], ast.List(items) | ast.Tuple(items)) if file.name == "__init__.py":
                yield from (f"{package}.{item.value!s}" for item in items if isinstance(item, ast.Constant))
    if is_dynamic and package:  # a registry, which may import any of its neighbours
        for other in file.parent.rglob("*.py"):
            parts = other.relative_to(file.parent).with_suffix("").parts
            if all(map(str.isidentifier, parts)):
                yield ".".join([package, *parts]).removesuffix(".__init__")


def _absolute(name: str, package: str) -> str:
    try:
        return importlib.util.resolve_name(name, package)
    except ImportError:
        return ""


@functools.cache
def _owners() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def _is_from_source(package: str) -> bool:
    """Return whether a package can be sent as source. conda's claim a source origin too; compiled ones cannot go."""
    distribution = importlib.metadata.distribution(package)
    origin, installer = (distribution.read_text(name) or "" for name in ("direct_url.json", "INSTALLER"))
    is_compiled = any(file.suffix in (".so", ".dylib") for file in distribution.files or ())
    return ('"dir_info"' in origin or '"vcs_info"' in origin) and "conda" not in installer and not is_compiled
