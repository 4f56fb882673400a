"""Finds a pretrained model's files, and downloads them if it is named on the hub."""

import contextlib
import errno
import functools
import glob
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stagewise.common.extras import library
from stagewise.errors import StagewiseError, in_bytes
from stagewise.huggingface.library import first_line
from stagewise.storage import weight_disk
from stagewise.storage.peft_format import CONFIG as ADAPTER_CONFIG
from stagewise.storage.run_directory import FINAL_WEIGHTS
from stagewise.storage.weights import INDEX, SINGLE_FILE, weight_files

CONFIG = "config.json"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.codes", "*.spm", "*.tokenizer"]
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "chat_template.jinja")
_COMMIT = re.compile(r"[0-9a-f]{40}")
# A user's data or notes may lie beside a model, and must not go into results that are published.
_COMPANION = re.compile(
    r".*\.(model|jinja|codes|spm|tokenizer)|(.*(tokenizer|_vocab|processor_config)|vocab(-src|-tgt)?|merges|dict|emoji"
    r"|(audio_)?tokenizer_config|added_tokens|special_tokens_map|chat_template|generation_config|tekken|normalizer"
    r"|byte_maps|word_shape|word_pronunciation|tokenizer\.[\d.]+|LICENSE|NOTICE)\.(json|txt)"
)


Conversion = Callable[[int], float]  # from the bytes of a model's files to those that converting them will write


def find_folder(
    name: str, revision: str | None = None, with_weights: bool = True, conversion: Conversion = lambda _: 0
) -> Path:
    """Return the model's folder. That of a model from the hub is named for its commit."""
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise StagewiseError(
                f"model.revision={revision}, but model.name={name} is a folder, which has no revisions. "
                "Set model.revision=null, or give the model's name on the hub."
            )
        folder = path / FINAL_WEIGHTS if (path / FINAL_WEIGHTS / CONFIG).exists() else path
    elif path.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise StagewiseError(f"model.name={name} is not a folder. Give one that save_pretrained wrote, or OWNER/MODEL.")
    else:
        folder = _from_hub(name, revision, with_weights, conversion)
    if not (folder / CONFIG).exists():
        is_adapter = any(folder.glob(ADAPTER_CONFIG)) or any(folder.glob(f"*/{ADAPTER_CONFIG}"))
        fix = "Give a model that transformers can open."
        if is_adapter:
            fix = f"It is an adapter: use from_run={name}, or its base model with adapter=lora adapter.weights=FOLDER."
        raise StagewiseError(f"model.name={name} has no {CONFIG}. {fix}")
    if with_weights and not any(folder.rglob("*.safetensors")):
        raise StagewiseError(
            f"model.name={name} has no .safetensors weights. Open it with from_pretrained, write it and its "
            "tokenizer with save_pretrained(FOLDER), and use model.name=FOLDER."
        )
    return folder.absolute()


def _from_hub(name: str, revision: str | None, with_weights: bool, conversion: Conversion) -> Path:
    # A commit never changes, so once its weights are here, the hub has nothing to add.
    if revision and _COMMIT.fullmatch(revision) and with_weights and (folder := _cached(name, revision, True)):
        return folder
    try:
        return _download(name, revision, with_weights, conversion)
    except StagewiseError:
        raise
    except library("huggingface_hub.errors").RevisionNotFoundError:
        raise StagewiseError(
            f"model.revision={revision}: {name} has no such branch, tag or commit. Check it on the hub, or drop it."
        ) from None
    except Exception as error:
        if not _is_disk_full(error) and (folder := _cached(name, revision, with_weights)):
            return folder
        wanted = f"model.name={name} model.revision={revision}" if revision else f"model.name={name}"
        raise StagewiseError(
            f"{wanted} is no folder here, and cannot be downloaded from the Hugging Face hub: "
            + _cause_and_fix(name, error)
        ) from None


def _download(name: str, revision: str | None, with_weights: bool, conversion: Conversion) -> Path:
    download = functools.partial(library("huggingface_hub").snapshot_download, name)
    folder = Path(download(revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns=["*/*"]))
    if with_weights and not all(map(Path.exists, shards := _shards(folder))):
        wanted = [glob.escape(str(file.relative_to(folder))) for file in shards]
        _check_space(name, folder, download(revision=folder.name, allow_patterns=wanted, dry_run=True), conversion)
        download(revision=folder.name, allow_patterns=wanted)
        if (folder / INDEX).exists() and not all(map(Path.exists, shards)):
            raise ConnectionError("an earlier download is not complete")  # offline, the hub's client gives what it has
    return folder


def _check_space(name: str, folder: Path, files: Sequence[Any], conversion: Conversion) -> None:
    """Refuse a download that its disk cannot hold, or after which there would be no room to convert it."""
    missing = sum(file.file_size or 0 for file in files if file.will_download)
    if missing > (free := shutil.disk_usage(folder).free):
        raise StagewiseError(
            f"model.name={name} is a download of {in_bytes(missing)}, and the disk of {folder.parents[2]} has "
            f"{in_bytes(free)} free. Free some space, or set HF_HOME to a folder with room."
        )
    if converted := conversion(sum(file.file_size or 0 for file in files)):
        target = weight_disk.folder()
        left = sum(weight_disk.space()) - (missing if target.stat().st_dev == folder.stat().st_dev else 0)
        if converted > left:
            raise StagewiseError(
                f"model.name={name} does not fit in memory, so at least {in_bytes(converted)} of it will be streamed "
                f"from {target}. After the download of {in_bytes(missing)}, that has {in_bytes(left)} free. Free some "
                "space, or set STAGEWISE_CACHE or HF_HOME to a folder on another disk."
            )


def _shards(folder: Path) -> list[Path]:
    return weight_files(folder) if (folder / INDEX).exists() else [folder / SINGLE_FILE]


def _cached(name: str, revision: str | None, with_weights: bool) -> Path | None:
    """Return the cache's folder if it holds what `from_pretrained` fetches, which is less than `_download` does."""
    hub = library("huggingface_hub")
    with contextlib.suppress(OSError, ValueError, LookupError):
        if isinstance(config := hub.try_to_load_from_cache(name, CONFIG, revision=revision), str):
            folder = Path(config).parent
            needed = [*_shards(folder), *_companions_on_hub(name, folder)] if with_weights else []
            return folder if all(map(Path.exists, needed)) else None
    return None


def _companions_on_hub(name: str, folder: Path) -> list[Path]:
    """List the files whose loss to a broken download would go unnoticed, and change the tokens or where answers end."""
    wanted = {"generation_config.json", *(_TOKENIZER_SETTINGS if any(folder.glob("tokenizer*")) else ())}
    with contextlib.suppress(library("huggingface_hub.errors").CachedRepoTreeNotFoundError):
        listed = library("huggingface_hub").get_cached_repo_tree(name, revision=folder.name)
        return [folder / file.path for file in listed if file.path in wanted]
    return []


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (earlier := causes[-1].__cause__ or causes[-1].__context__) and earlier not in causes:
        causes.append(earlier)
    return causes


def _is_disk_full(error: BaseException) -> bool:
    numbers = [getattr(cause, "errno", None) for cause in _causes(error)]
    return errno.ENOSPC in numbers or errno.EDQUOT in numbers or "No space left" in str(error)


def _cause_and_fix(name: str, error: BaseException) -> str:
    errors, cache = library("huggingface_hub.errors"), library("huggingface_hub.constants").HF_HUB_CACHE
    causes = _causes(error)
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"it is gated. Accept its terms at https://huggingface.co/{name}, and then run `hf auth login`."
    if _is_disk_full(error):
        return f"the disk of {cache} is full. Free some space, or set HF_HOME to a folder with room."
    is_answered = any(getattr(cause, "response", None) is not None for cause in causes)
    if is_answered or (isinstance(error, PermissionError | ValueError) and not isinstance(error, FileNotFoundError)):
        return f"{first_line(error)}\nCheck the name; for a private or gated model, run `hf auth login`."
    return (
        f"there is no connection to it ({first_line(causes[-1])}). Check the network, HTTPS_PROXY and HF_HUB_OFFLINE; "
        f"or run `hf download {name} --local-dir FOLDER` elsewhere, copy that here, and use model.name=FOLDER."
    )


def companions(folder: Path) -> list[str]:
    """List the files of the tokenizer, image processor and generation config, which training does not change."""
    return sorted(str(file) for file in folder.glob("*") if _COMPANION.fullmatch(file.name) and file.is_file())
