"""The folder that an adapter names as its base, where the published model is not the one that it was trained on.

PEFT takes a base's config and weights from one folder, so a classifier with the data's classes needs one of its own.
"""

import hashlib
import shutil
from collections import defaultdict
from pathlib import Path

from stagewise.storage.peft_format import adapted_module
from stagewise.storage.resolved_model import PretrainedFiles, ResolvedAdapter
from stagewise.storage.tensor_files import StoredTensor, TensorBytes, index_tensors, write_tensors
from stagewise.storage.weights import Weights, by_tensor, published_name, write_index

BASES = "base"  # in the run's directory


class AdapterBase:
    """The config and the frozen weights of an adapter's run."""

    def __init__(self, trained: Weights, pretrained: PretrainedFiles, adapter: ResolvedAdapter) -> None:
        frozen, given = trained.description.get("frozen", {}).get("fingerprints", {}), trained.base()
        # PEFT puts an adapter's own weights in place itself, and repeats its initialisation.
        residuals = [f"{name}.weight" for name in adapter.targets if adapter.changes_base]
        of_adapter = {*adapter.replaced, *residuals, *filter(adapted_module, frozen)} - {*pretrained.grown}
        of_run = {name: stored for name, stored in trained.tensors.items() if name not in of_adapter}
        # As when the run started, `model.weights` wins over the published files wherever it fits.
        others = {
            name: stored
            for name, stored in ((given.tensors if given else {}) | of_run).items()
            if name in frozen and _replaces(stored, pretrained.tensors.get(name))
        }
        # Tied names share one published tensor, and `model.weights` may replace it under only one of them.
        replaced = {_place(stored) for name, stored in pretrained.tensors.items() if name in others}
        kept = {key: stored for key, stored in pretrained.tensors.items() if _place(stored) not in replaced}
        grouped = by_tensor(kept | others)
        self._tensors = {key: stored for entries in grouped.values() for key, stored in entries.items()}
        has_other_weights = self._tensors != pretrained.tensors
        self.is_published = not (has_other_weights or pretrained.has_other_config)
        # transformers reads all of a file, so one that holds anything outdated is written anew without that.
        outdated = {stored.file for key, stored in pretrained.tensors.items() if self._tensors.get(key) != stored}
        for name, stored in given.tensors.items() if given else ():
            outdated |= {stored.file} if self._tensors.get(name, stored).shape != stored.shape else set()
        self._outdated = outdated | set(pretrained.files_of_old_head)
        # No other run's adapter can then be opened on this folder, or this one on another's.
        self.digest = hashlib.sha256(repr((pretrained.texts, self._tensors)).encode()).hexdigest()[:12]

    def write(self, folder: Path) -> None:
        """Write the base into `folder`, with links to lasting files so that it takes next to no space."""
        by_file: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for key, stored in self._tensors.items():
            by_file[stored.file][published_name(key)] = stored
        for number, (source, tensors) in enumerate(by_file.items(), 1):
            file = folder / f"model-{number:05d}-of-{len(by_file):05d}.safetensors"
            if source in self._outdated or not all(stored.stamp for stored in tensors.values()):
                write_tensors(file, {name: TensorBytes.of(stored) for name, stored in tensors.items()})
                continue
            try:
                file.symlink_to(source)
            except OSError:  # the file system has no links
                shutil.copyfile(source, file)
        index = index_tensors(folder.glob("*.safetensors"))
        files = {name: Path(stored.file).name for name, stored in index.items()}
        write_index(folder, files, sum(stored.size for stored in index.values()))


def _place(stored: StoredTensor) -> tuple[str, int]:
    return stored.file, stored.start


def _replaces(given: StoredTensor, published: StoredTensor | None) -> bool:
    """Return whether `given` replaces a published tensor. After `from_run` both lie in one folder, so it does not."""
    return not published or (given.shape == published.shape and Path(given.file).parent != Path(published.file).parent)
