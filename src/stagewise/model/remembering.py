"""Remembers what tracing, profiling and probing found out about a pretrained model, in the host's cache.

An entry is used only for equal arguments, under the same code: ours, the libraries' and the user's. A model or loss
of the user's own is never remembered, since it may depend on files, variables or servers that nobody here can see.
"""

import contextlib
import dataclasses
import functools
import gzip
import hashlib
import io
import json
import os
import pickle
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import psutil
import torch

from stagewise.config.instantiate import targets
from stagewise.config.typed import convert
from stagewise.errors import StagewiseError
from stagewise.storage import cache, kept_code
from stagewise.storage.resolved_model import PretrainedFiles, ResolvedModel

P = ParamSpec("P")
T = TypeVar("T")
FORMAT = 1
_FILE = "found.json.gz"
# What these build follows from their arguments alone.
_SELF_CONTAINED = ("stagewise.huggingface.", "stagewise.models.", "stagewise.metrics.", "torch.nn.")
_VARIABLES = ("TORCH_", "PYTORCH_", "TRANSFORMERS_", "PEFT_", "USE_", "ATEN_", "MKL_", "ONEDNN_", "DNNL_")
_IMPORTS_BEGAN = psutil.Process().create_time()  # a worker inherits the zygote's


def remembered(
    find: Callable[Concatenate[ResolvedModel, P], T],
) -> Callable[Concatenate[ResolvedModel, P], T]:
    """Cache a function of a model whose result depends only on its arguments, and has the type that it declares."""
    kind = typing.get_type_hints(find)["return"]

    @functools.wraps(find)
    def recall(model: ResolvedModel, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        paths = [str(path) for _, path in targets([dict(vars(model), tracing=None), arguments, keywords], "")]
        knows_all_code = kept_code.folder() is not None  # in a run's worker, and not in the user's own process
        if not (model.name and knows_all_code and all(path.startswith(_SELF_CONTAINED) for path in paths)):
            return find(model, *arguments, **keywords)
        model = _without_files(model)
        if (given := _digest((model, arguments, keywords))) is None:
            return find(model, *arguments, **keywords)
        key = FORMAT, find.__module__, find.__qualname__, given, _users_files(), _installation()
        if found := cache.look_up(key, lambda folder: _read(folder / _FILE, kind)):
            print(f"The result of {find.__name__} is taken from the cache.")
            return found[0]
        value = json.loads(json.dumps(find(model, *arguments, **keywords), default=vars))
        # Only now is it known which modules the work imports.
        stamps = {file: _stamp(file) for file in _imported_files() - _users_files().keys()}
        if not any(map(_is_newer_than_imports, stamps.values())):
            packed = gzip.compress(json.dumps({"value": value, "stamps": stamps}).encode(), 1)
            with contextlib.suppress(OSError):
                cache.store(key, lambda folder: (folder / _FILE).write_bytes(packed))
        return convert(kind, value)

    return recall


def _without_files(model: ResolvedModel) -> ResolvedModel:
    """Drop where the weights lie. None of this work reads them, so all models of one config share it."""
    return dataclasses.replace(
        model, name="(pretrained)", weights=model.weights and "(weights)", files=PretrainedFiles(), notes=()
    )


def _read(file: Path, kind: Any) -> tuple[Any]:
    """Return the entry's value. Raise ValueError if it is damaged, or if a module has changed since it was made."""
    try:
        entry = json.loads(gzip.decompress(file.read_bytes()))  # gzip has a checksum
        if any(_stamp(path) != stamp or _is_newer_than_imports(stamp) for path, stamp in entry["stamps"].items()):
            raise ValueError
        return (convert(kind, entry["value"]),)
    except StagewiseError as error:
        raise ValueError from error


def _imported_files() -> set[str]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {file for file in files if isinstance(file, str) and os.path.isabs(file)}


def _stamp(file: str) -> list[float] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_ctime, status.st_mtime, status.st_size]


def _is_newer_than_imports(stamp: list[float] | None) -> bool:
    """Tell whether the file may hold other code than this process has imported from it, as after an edit."""
    return stamp is not None and stamp[0] >= _IMPORTS_BEGAN


def _users_files() -> dict[str, str]:
    """Return the digest of each file of the user's that the run keeps. A dataset's module may patch a library."""
    root = kept_code.folder()
    copies = sorted(root.rglob("*.py")) if root else []
    return {str(copy).removeprefix(str(root)): cache.digest_of_files([copy]) for copy in copies}


def _installation() -> object:
    """Return what else the libraries go by: which packages there are, their variables, and whether there is a GPU."""
    packages = sorted({str(entry) for folder in sys.path for entry in Path(folder).glob("*.*-info")})
    homes = [getattr(sys.modules.get(name), "__file__", None) for name in ("stagewise", "torch", "transformers")]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    return sys.version, packages, homes, variables, torch.cuda.is_available()


class _ByContent(pickle.Pickler):
    """Pickles equal values to equal bytes. They are only hashed, and never loaded."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        content = value.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()
        form = str(value.dtype), tuple(value.shape), value.stride(), value.requires_grad
        return tuple, ((*form, hashlib.sha256(content.data).digest()),)


def _digest(value: object) -> str | None:
    """Return None for what cannot be pickled, as a batch of the user's may hold."""
    pickler = _ByContent(stream := io.BytesIO())
    pickler.fast = True  # else the bytes would tell which equal objects are the same one
    try:
        pickler.dump(value)
    except Exception:
        return None
    return hashlib.sha256(stream.getbuffer()).hexdigest()
