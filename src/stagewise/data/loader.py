"""Batches of any torch Dataset, in an order that depends only on the seed and the epoch."""

import contextlib
import copy
import functools
import itertools
import re
import shutil
import signal
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from stagewise.common.seeding import derive_seed, reseed, shuffle
from stagewise.common.signals import STOP_SIGNALS
from stagewise.common.tracebacks import describe_exception
from stagewise.common.tree import describe, map_tensors, tensors_in
from stagewise.config.instantiate import instantiate, instantiate_callable
from stagewise.config.schema import DataSpec
from stagewise.config.typed import show
from stagewise.data.flat import collate_flat, split_flat
from stagewise.data.layout import Layout, along_axis, count_samples, find_layout, layout_of_part, with_fields
from stagewise.data.microbatches import Microbatches, microbatch_sizes, select, split
from stagewise.data.prompts import Prompts
from stagewise.data.sampler import sampled_order
from stagewise.data.samples import Array, Samples
from stagewise.data.source import Source
from stagewise.errors import StagewiseError, in_bytes, shown_path

_SHARED_MEMORY = Path("/dev/shm")
_FINGERPRINTED = 8


@dataclass(frozen=True)
class Batch:
    input: Any
    target: Any
    samples: int
    layout: Layout  # of the pair (input, target)
    is_flat: bool  # the samples were dicts, so the input has the labels too
    drawn: int  # items taken from the dataset; a collate function may make more or fewer samples of them

    def select(self, chosen: Sequence[int]) -> tuple[Any, Any]:
        input = select(self.input, self.samples, chosen, layout_of_part(self.layout, 0))
        return input, select(self.target, self.samples, chosen, layout_of_part(self.layout, 1))

    def divide(self, count: int, smallest: int = 1) -> Microbatches:
        sizes = microbatch_sizes(self.samples, count, smallest)
        inputs = split(self.input, sizes, layout_of_part(self.layout, 0))
        return Microbatches(sizes, inputs, self.target, layout_of_part(self.layout, 1))

    @property
    def tokens(self) -> int | None:
        """Return the number of tokens without padding, or None unless the input has transformers' `input_ids`."""
        if not isinstance(self.input, Mapping) or not isinstance(ids := self.input.get("input_ids"), torch.Tensor):
            return None
        mask: Any = self.input.get("attention_mask")
        return int(mask.count_nonzero()) if getattr(mask, "shape", None) == ids.shape else ids.numel()


class Loader:
    """Opens one of the config's datasets, and makes its batches.

    `split` is train, val or predict. `fitted` is what an earlier dataset learned from the data (its `.fitted`).
    `processor` is a pretrained model's tokenizer or image processor. `rows_for` names the objective.
    """

    def __init__(
        self,
        spec: DataSpec,
        split: str,
        seed: int,
        fitted: Mapping[str, Any] | None = None,
        processor: Any = None,
        rows_for: str = "supervised",
    ) -> None:
        self.key = f"data.{split}"
        self.needs_targets = True
        self._spec, self._seed, self._node = spec, seed, getattr(spec, split)
        self._shuffle = spec.shuffle and split == "train"
        reseed(seed, self.key)
        self.dataset = instantiate(self._node, self.key, fitted=fitted, processor=processor, rows_for=rows_for)
        self._collate = _Collate(
            instantiate_callable(spec.collate, "data.collate", processor=processor)
            if spec.collate
            else getattr(self.dataset, "collate", None),
            getattr(processor, "pad_token_id", None),
        )
        self._processor = processor
        self._sampler = spec.sampler if split == "train" else None
        self._layout: Layout = None
        self._first = 0
        self._on_batch: Callable[[Batch], None] = lambda _: None
        self._iterable = isinstance(self.dataset, IterableDataset)
        if not self._iterable and not (isinstance(self.dataset, Sized) and hasattr(self.dataset, "__getitem__")):
            raise StagewiseError(
                f"{self.key} gave a {type(self.dataset).__name__}. "
                "It must be a torch Dataset with __len__ and __getitem__, or an IterableDataset."
            )
        if self._sampler and self._iterable:
            raise StagewiseError(f"data.sampler needs a dataset with indices, but {self.key} is a stream. Drop it.")

    @functools.cached_property
    def batches_per_epoch(self) -> int | None:
        if not isinstance(self.dataset, Sized):
            return None
        return -(-len(self._order(0) if self._sampler else self.dataset) // self._spec.batch_size)

    @property
    def batch_size(self) -> int:
        return self._spec.batch_size

    @property
    def source(self) -> Source | None:
        return self.dataset.source if isinstance(self.dataset, Samples) else None

    @property
    def name(self) -> str:
        """Return the dataset's file or folder, or else the call that made it."""
        if isinstance(self.dataset, Prompts):
            return self.dataset.name
        if self.source:
            return shown_path(Path(self.source.path))
        node = self._node
        arguments = [*map(show, node.get("_args_", ())), *(f"{k}={show(v)}" for k, v in node.items() if k[:1] != "_")]
        return f"{node['_target_']}({', '.join(arguments)})"

    def watched(self, on_batch: Callable[[Batch], None], first: int = 0) -> "Loader":
        """Return a loader that shows each batch to `on_batch`, and skips the `first` items at the start."""
        watched = copy.copy(self)
        watched._on_batch, watched._first = on_batch, first  # noqa: SLF001
        return watched

    def collated(self, indices: Array) -> Any:
        """Return these samples as one batch, always under the same seed."""
        return _Fetcher(self.dataset, self._collate, indices, len(indices), ("fingerprint",))[0].batch

    def whole(self) -> Iterator[Batch]:
        """Return batches of all samples, whatever a sampler would choose."""
        unsampled = copy.copy(self)
        unsampled._sampler = None  # noqa: SLF001
        return unsampled.batches()

    def _order(self, epoch: int) -> Any:
        if self._sampler:
            return sampled_order(self._sampler, self.dataset, self._seed, epoch)
        order = np.arange(len(self.dataset))
        if self._shuffle:
            shuffle(order, self._seed, "order", epoch)
        return order

    def first_batch(self) -> Batch:
        """Read the first batch without loading processes. This may use up a dataset that can be read only once."""
        batch = next(self._batches(0, 0, processes=0), None)
        if batch is None:
            raise self.empty()
        return batch

    def empty(self) -> StagewiseError:
        return StagewiseError(f"{self.key} ({self._node['_target_']}) is empty. Check its path and arguments.")

    def batches(self, epoch: int = 0, offset: int = 0) -> Iterator[Batch]:
        """Return the epoch's batches, after its first `offset` items."""
        return self._batches(epoch, offset + self._first, self._spec.num_workers)

    def _batches(self, epoch: int, offset: int, processes: int) -> Iterator[Batch]:
        if processes and self._collate.gives_example and not self._iterable:
            self.first_batch()  # so that no loading process sends samples along
        source = self._streamed if self._iterable else self._indexed
        try:
            for drawn, collated, example in source(epoch, offset, processes):
                if self._collate.gives_example:
                    self._learn_layout(example)
                self._on_batch(batch := self._as_batch(drawn, collated))
                yield batch
        except StagewiseError:
            raise
        except Exception as error:
            if processes and _is_out_of_shared_memory(error):
                raise StagewiseError(
                    f"{_SHARED_MEMORY} ({in_bytes(shutil.disk_usage(_SHARED_MEMORY).total)}) is full, and "
                    f"data.num_workers={processes} hands the batches of {self.key} over through it. Enlarge it "
                    "(in Docker, with --shm-size), or set data.num_workers=0."
                ) from None
            raise StagewiseError(f"{self.key} failed while it made a batch:\n{describe_exception(error)}") from None

    def _indexed(self, epoch: int, offset: int, processes: int) -> Iterator["_Collated"]:
        order = self._order(epoch)
        fetcher = _Fetcher(self.dataset, self._collate, order, self._spec.batch_size, (self._seed, self.key, epoch))
        starts = range(offset, len(order), self._spec.batch_size)
        if not processes:
            return map(fetcher.__getitem__, starts)
        return iter(DataLoader(fetcher, batch_size=None, sampler=starts, collate_fn=_shared, **_helpers(processes)))

    def _streamed(self, epoch: int, offset: int, processes: int) -> Iterator["_Collated"]:
        """Yield a stream's batches. A stream has no index, so resuming reads it again from the epoch's start."""
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        reseed(self._seed, self.key, epoch)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, self.key, epoch))
        size = self._spec.batch_size
        collate = (lambda samples: _shared(self._collate(samples))) if processes else self._collate
        stream = iter(DataLoader(self.dataset, size, collate_fn=collate, generator=generator, **_helpers(processes)))
        seen = 0
        for number in itertools.count():
            reseed(self._seed, self.key, epoch, number)
            if (item := next(stream, None)) is None:
                return
            if seen < offset < seen + item[0]:
                raise StagewiseError(
                    f"data.batch_size={size}: a stream resumes in mid-epoch only with the batch size that it had."
                )
            if seen >= offset:
                yield item
            seen += item[0]

    def _as_batch(self, drawn: int, collated: Any) -> Batch:
        input, target = self._as_pair(collated)
        layout = self._layout
        if axis := self._spec.batch_axis:
            of_input = along_axis(input, axis, layout_of_part(layout, 0), override=True)
            of_target = along_axis(target, axis, layout_of_part(layout, 1), override=False)
            layout = with_fields(enumerate((of_input, of_target)))
        lengths = [len(tensor) for tensor in tensors_in(input) if tensor.dim()]
        samples = count_samples((input, target), layout) or (drawn if drawn in lengths or not lengths else lengths[0])
        return Batch(input, target, samples, layout, isinstance(collated, Mapping), drawn)

    def _as_pair(self, collated: Any) -> tuple[Any, Any]:
        is_flat = isinstance(collated, Mapping)
        parts = list(
            split_flat(collated) if is_flat else collated if isinstance(collated, list | tuple) else [collated]
        )
        if len(parts) != 2 and self.needs_targets:
            raise StagewiseError(
                f"{self.key} gives batches of {describe(collated)}. Each sample must be a pair (input, target), or a "
                "dict with `labels`; put several inputs in a tuple or a dict."
            )
        input, target = parts if len(parts) == 2 else (parts[0] if len(parts) == 1 else collated, None)
        return self._processor.adapt(input, target, is_flat) if hasattr(self._processor, "adapt") else (input, target)

    def _learn_layout(self, sample: Any) -> None:
        """Find the layout by collating copies of `sample`. It stays unknown if the collate function fails on those."""
        self._collate.gives_example = False
        with contextlib.suppress(Exception):
            copies = [[copy.deepcopy(sample) for _ in range(count)] for count in (2, 3)]
            self._layout = find_layout(*(self._as_pair(self._collate(samples).batch) for samples in copies))

    def fingerprint(self) -> str | None:
        """Return the digest that older checkpoints know the data by, or None for a stream or random samples."""
        if self._iterable:
            return None
        indices = np.unique(np.linspace(0, len(self.dataset) - 1, _FINGERPRINTED).astype(int))
        digests = set()
        for _ in range(2):
            tensors = [part.detach().to_dense().contiguous().view(-1) for part in tensors_in(self.collated(indices))]
            # Machines may round differently, so floats count only to three digits.
            sums = [
                f"{part.abs().double().mean():.2e}" if part.is_floating_point() else zlib.crc32(part.numpy().data)
                for part in tensors
            ]
            digests.add(f"{len(self.dataset)}:{zlib.crc32(repr(sums).encode())}")
        return digests.pop() if len(digests) == 1 else None


class _Collated(NamedTuple):
    drawn: int
    batch: Any
    example: Any = None  # one of the samples, while the layout is not known


@dataclass
class _Collate:
    function: Callable[..., Any] | None
    pad_token_id: int | None
    gives_example: bool = True

    def __call__(self, samples: Sequence[Any]) -> _Collated:
        example = _copied(samples) if self.gives_example else None  # the function may change the samples
        try:
            if self.function is None and isinstance(samples[0], Mapping):
                return _Collated(len(samples), collate_flat(samples, self.pad_token_id), example)
            return _Collated(len(samples), (self.function or default_collate)(cast(Any, samples)), example)
        except StopIteration as error:
            raise _stray(error) from None


def _copied(samples: Any) -> Any:
    with contextlib.suppress(Exception):
        return map_tensors(torch.Tensor.clone, copy.copy(samples[0]))


def _stray(error: StopIteration) -> StagewiseError:
    return StagewiseError(
        "the dataset or its collate function raised StopIteration in the middle of a batch, which would end the epoch "
        f"early. Look for a next() on something that has run out.\n{describe_exception(error)}"
    )


@dataclass(frozen=True)
class _Fetcher(Dataset[_Collated]):
    """Makes a whole batch under a seed of its own, so that augmentation does not depend on which process does it."""

    dataset: Any
    collate: _Collate
    order: Any
    batch_size: int
    seed_words: tuple[object, ...]

    def __getitem__(self, start: int) -> _Collated:
        reseed(*self.seed_words, start)
        chosen = self.order[start : start + self.batch_size]
        if type(self.dataset) is TensorDataset and not self.collate.function:  # the same batch, with no loop
            tensors = [tensor.index_select(0, torch.from_numpy(chosen)) for tensor in self.dataset.tensors]
            return _Collated(len(chosen), tensors, _copied(self.dataset) if self.collate.gives_example else None)
        indices = chosen.tolist()
        fetch_many = getattr(self.dataset, "__getitems__", None)
        try:
            samples = fetch_many(indices) if fetch_many else [self.dataset[index] for index in indices]
        except StopIteration as error:
            raise _stray(error) from None
        return self.collate(samples)._replace(drawn=len(indices))


def _shared(item: Any) -> Any:
    """Move the tensors to shared memory. torch does that in a thread whose errors are lost, so the run would hang."""
    for tensor in tensors_in(item):
        if tensor.layout == torch.strided and not tensor.is_nested:
            tensor.share_memory_()
    return item


def _is_out_of_shared_memory(error: Exception) -> bool:
    if not _SHARED_MEMORY.is_dir():
        return False
    if "No space left" in str(error) and shutil.disk_usage(_SHARED_MEMORY).free < 1 << 20:  # not even for its locks
        return True
    return bool(re.search(r"</torch_\w+>.*No space left|out of shared memory", str(error)))


def _helpers(processes: int) -> dict[str, Any]:
    if not processes:
        return {}
    return {"num_workers": processes, "worker_init_fn": _ignore_stop_signals, "multiprocessing_context": "fork"}


def _ignore_stop_signals(_: int) -> None:
    """Keep a loading process alive, since a signal to the whole job means "finish this step"."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
