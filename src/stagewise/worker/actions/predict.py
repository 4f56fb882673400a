"""action=predict: writes the model's outputs, in input order."""

import csv
import itertools
import os
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import torch
from safetensors.torch import load, load_file, save, save_file
from torch import Tensor
from torch.utils.data import IterableDataset

from stagewise.common.tree import map_tensors
from stagewise.data.layout import parts_of
from stagewise.data.microbatches import join
from stagewise.errors import counted
from stagewise.messages.protocol import Note, Outcome
from stagewise.pipeline.commands import CommandKind
from stagewise.storage.files import csv_cell
from stagewise.storage.outputs import Journal, Position
from stagewise.storage.run_directory import PREDICTIONS, PREDICTIONS_TABLE
from stagewise.training.context import ActionContext
from stagewise.training.datasets import Datasets
from stagewise.training.same_data import check_after_restart

_PART_BYTES = 256 << 20
_MOST_COLUMNS = 1000


def run(context: ActionContext) -> Outcome:
    check_after_restart(context.engine.spec, context.datasets, context.order.facts)
    drawn = deque[int]()  # the number of items in each batch that is under way
    with PredictionWriter(context.run_dir, context.datasets.main.dataset) as writer:
        loader = context.datasets.main.watched(lambda batch: drawn.append(batch.drawn), writer.position.drawn)
        if not writer.position.drawn or _has_more(context.datasets, writer.position.drawn):
            for command, results in context.engine.infer_all(CommandKind.PREDICT, loader):
                outputs = [map_tensors(Tensor.cpu, output) for of_replica in results for output in of_replica]
                output = join(outputs, command.counts, context.engine.plan.behaviour.evaluation.layout)
                writer.add(output, drawn.popleft())
    context.control.send(Note(writer.summary()))
    return Outcome()


def _has_more(datasets: Datasets, drawn: int) -> bool:
    """Tell whether items are left after `drawn`, since a worker may have died just after the last batch."""
    if not isinstance(datasets.main.dataset, IterableDataset):
        return drawn < len(datasets.main.dataset)
    return next(datasets.reopened(datasets.main.batch_size).batches(offset=drawn), None) is not None


class PredictionWriter:
    """Writes outputs to predictions/part-N.safetensors. A new part starts when one is full or shapes change.

    Outputs of one vector a sample go to predictions.csv too. A dataset may word them: `decode(output)` gives columns.
    Each batch goes to a journal first, so that a writer can go on where one that was killed left off.
    """

    def __init__(self, run_dir: Path, dataset: Any) -> None:
        self._folder, self._table_path = run_dir / PREDICTIONS, run_dir / PREDICTIONS_TABLE
        self._decode = getattr(dataset, "decode", _plain_columns)
        self._journal, self.position = Journal(run_dir), Position()
        self._held: list[dict[str, Tensor]] = []
        self._held_bytes = self._rows = 0
        self._table: TextIO | None = None
        self._is_first = True

    def __enter__(self) -> "PredictionWriter":
        end = 0
        for position, content, place in self._journal.entries():
            self.position, end = position, place
            self._held += [load(content)] if content else []
            self._held_bytes += len(content)
        if end:
            os.truncate(self._journal.path, end)
        else:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._write_part()
        if self._table:
            self._table.close()
        if error is None:
            self._journal.path.unlink(missing_ok=True)

    def add(self, output: Any, drawn: int) -> None:
        """Write one batch's output. `drawn` is the number of the dataset's items that the batch was made of."""
        tensors = {name: torch.atleast_1d(tensor).contiguous().clone() for name, tensor in _named(output, "output")}
        if self._is_first:
            self._is_first = False
            self._word_earlier_outputs(output)
        if self._held and (self._held_bytes > _PART_BYTES or _shapes(tensors) != _shapes(self._held[0])):
            self._write_part()
        self._write_rows(self._decode(output))
        self._held.append(tensors)
        self._held_bytes += sum(tensor.nbytes for tensor in tensors.values())
        samples, before = max(map(len, tensors.values()), default=0), self.position
        self.position = Position(before.drawn + drawn, before.samples + samples, before.parts)
        self._journal.append(self.position, save(tensors))

    def summary(self) -> str:
        table = f" and {self._table_path}" if self._table_path.exists() else ""
        return f"Wrote the outputs for {counted(self.position.samples, 'sample')} to {self._folder}{table}"

    def _word_earlier_outputs(self, example: Any) -> None:
        """Write the table again up to here, since `decode` may count on seeing every output, in order."""
        for stored in itertools.chain(map(load_file, map(self._part, range(self.position.parts))), self._held):
            self._write_rows(self._decode(_nested_like(example, stored)))

    def _part(self, number: int) -> Path:
        return self._folder / f"part-{number:05d}.safetensors"

    def _write_part(self) -> None:
        if self._held:
            joined = {name: torch.cat([batch[name] for batch in self._held]) for name in self._held[0]}
            save_file(joined, part := self._part(self.position.parts))
            with part.open("rb") as stream:
                os.fsync(stream.fileno())
            self._held, self._held_bytes = [], 0
            self.position = self.position._replace(parts=self.position.parts + 1)
            self._journal.restart(self.position)

    def _write_rows(self, columns: Mapping[str, list[Any]] | None) -> None:
        if not columns:
            return
        count = len(next(iter(columns.values())))
        columns = {"index": list(range(self._rows, self._rows + count)), **columns}
        if self._table is None:
            self._table = self._table_path.open("w", newline="", encoding="utf-8")
            csv.writer(self._table).writerow(map(csv_cell, columns))
        csv.writer(self._table).writerows(map(csv_cell, row) for row in zip(*columns.values(), strict=True))
        self._rows += count
        self._table.flush()


def _plain_columns(output: Any) -> dict[str, list[Any]]:
    if not isinstance(output, Tensor) or output.dim() not in (1, 2) or output[0].numel() > _MOST_COLUMNS:
        return {}
    return {f"output_{number}": column for number, column in enumerate(output.reshape(len(output), -1).T.tolist())}


def _named(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    for key, item in (parts_of(value) or {}).items():
        yield from _named(item, f"{name}.{key}")


def _nested_like(example: Any, tensors: dict[str, Tensor]) -> Any:
    names = {id(tensor): name for name, tensor in _named(example, "output")}
    return map_tensors(lambda tensor: tensors[names[id(tensor)]], example)


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape[1:] for name, tensor in tensors.items()}
