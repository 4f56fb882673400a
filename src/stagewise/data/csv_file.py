"""`data=csv`: a table with one sample in each row, and one column as the target."""

import bisect
import functools
import hashlib
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from stagewise.config.typed import convert
from stagewise.data.files.holdout import Holdout
from stagewise.data.pretrained_input import Processor, require_task
from stagewise.data.samples import Array, Columns, Samples, TargetKind, class_columns, own_fitted
from stagewise.data.source import checksum
from stagewise.data.tabular.columns import Column, fit_categories, fit_scaling, guess_kind, guess_task, read_codes
from stagewise.data.tabular.dates import read_dates
from stagewise.data.tabular.header import header_key
from stagewise.data.tabular.numbers import Numbers, first
from stagewise.data.tabular.table import Table, read_table, slices
from stagewise.data.tabular.vectors import Vectors
from stagewise.errors import StagewiseError, listing
from stagewise.storage.cache import cached

_KINDS = {"numeric": "number", "categorical": "category", "text": "text"}
_NO_LABEL = "Fill it in, or remove the row."
_NO_CLASS = ("na", "n/a", "#n/a", "nan", "null", "?")


def csv_file(
    path: str,
    split: str = "train",
    target: str | None = None,
    task: str = "auto",
    ignore: Sequence[str] = (),
    numeric: Sequence[str] = (),
    categorical: Sequence[str] = (),
    text: Sequence[str] = (),
    missing: str | None = None,
    unseen: str | None = None,
    delimiter: str | None = None,
    decimal: str = "auto",
    encoding: str | None = None,
    val_path: str | None = None,
    val_fraction: float = 0.1,
    seed: int = 0,
    fitted: Mapping[str, Any] | None = None,
    processor: Processor | None = None,
    dates: str = "auto",
    probabilities: bool = False,
) -> Samples:
    """Return one split of the table at `path`. conf/data/csv.yaml explains the arguments."""
    writes_text = processor is not None and processor.task == "seq2seq_lm"
    require_task(processor, "seq2seq_lm" if writes_text else "text_classification")
    task = convert(TargetKind, task, "data.task")
    holdout = Holdout(split, path, val_path, val_fraction, seed)
    saved = own_fitted(fitted, "csv")
    if saved and target is not None and header_key(target) != header_key(saved["target"]["name"]):
        raise StagewiseError(
            f"data.target={target}, but the model was trained for '{saved['target']['name']}'. Drop data.target."
        )
    expected = [column["name"] for column in (*saved["columns"], saved["target"])] if saved else [str(target)]
    table = read_table(holdout.path, convert(str | None, delimiter, "data.delimiter"), encoding, expected)
    rows, record = holdout.choose(len(table), [table.file], saved)
    missing = saved.get("missing", "refuse") if missing is None else missing
    unseen = saved.get("unseen", "refuse") if unseen is None else unseen
    reader = _ColumnReader(table, decimal, dates, missing, unseen)
    settings = table.identity, decimal, dates, missing, unseen
    named = {"ignore": ignore, "numeric": numeric, "categorical": categorical, "text": text}

    def fit(folder: Path) -> None:
        goal = _choose_target(table, reader.numbers, target, "text" if writes_text else task, processor is not None)
        columns = _choose_inputs(table, reader.numbers, goal, named, processor is not None)
        for column in [column for column in columns if column["kind"] in ("number", "date")]:
            reader.input(column, rows)
        (folder / "fitted").write_text(json.dumps([goal, columns]))

    if saved:
        _refuse_other_reading(saved, task, named)
        goal, columns = saved["target"], saved["columns"]
    else:
        key = "columns", settings, target, task, named, processor and processor.task, hashlib.sha256(rows.data).digest()
        goal, columns = cached(key, fit, lambda folder: json.loads((folder / "fitted").read_text()))
    vectors = Vectors(columns, functools.partial(reader.input, rows=rows), len(table), settings)
    texts = reader.input(columns[0], rows) if processor else ()
    targets = None if split == "predict" else reader.target(goal, rows)

    def read(rows: Array) -> tuple[Any, ...]:
        x = [texts[row].as_py() for row in rows.tolist()] if processor else torch.from_numpy(vectors(rows))
        if targets is None:
            return (x,)
        return x, [targets[row].as_py() for row in rows.tolist()] if writes_text else _target_batch(goal, targets[rows])

    classes = goal.get("categories")
    learned = {"kind": "csv", "split": record, "target": goal, "columns": columns, "missing": missing, "unseen": unseen}
    return Samples(
        rows,
        read,
        facts={"outputs": len(classes) if classes else 1, "target_scale": goal.get("scale")},
        fitted={**learned, "classes": classes} if classes else learned,
        decode=_Decoder(table, rows, goal, convert(bool, probabilities, "data.probabilities")),
        encode=processor.encode_texts if processor else None,
        encode_targets=processor.encode_targets if processor and writes_text else None,
        notes=[] if saved else [_how_it_was_read(table, goal, columns)],
        source=holdout.source(lambda: [checksum(_cells(table, [*columns, *[goal] * (targets is not None)]))]),
    )


def _cells(table: Table, columns: list[Column]) -> Iterator[bytes]:
    """Yield the cells of only these columns, so that saving the file in another way keeps its checksum."""
    for column in columns:
        for _, cells in slices(table.columns[header_key(column["name"])]):
            texts = pa.chunked_array(cells).combine_chunks().cast(pa.large_string())
            joined = pc.binary_join(pa.LargeListArray.from_arrays([0, len(texts)], texts), pa.scalar("\0", texts.type))
            yield joined[0].as_buffer().to_pybytes()


def _refuse_other_reading(saved: Mapping[str, Any], task: str, named: Mapping[str, Sequence[str]]) -> None:
    """Refuse settings that would read the columns differently from how the model was trained."""
    fix = "Drop it, or train a new model."
    if task != "auto" and (task == "number") != (saved["target"]["kind"] == "number"):
        raise StagewiseError(f"data.task={task}, but the model was trained for a {saved['target']['kind']}. {fix}")
    kinds = {header_key(column["name"]): column["kind"] for column in saved["columns"]}
    for option, names in named.items():
        for name in convert(tuple[str, ...], names, f"data.{option}"):
            if (kind := kinds.get(header_key(name))) != _KINDS.get(option):
                how = f"as a {kind}" if kind else "as no input"
                raise StagewiseError(f"data.{option} names '{name}', but the model was trained with it {how}. {fix}")


def _how_it_was_read(table: Table, goal: Column, columns: list[Column]) -> str:
    parts = []
    for kind, wording in (("number", "numbers"), ("date", "dates"), ("category", "categories"), ("text", "text")):
        if names := [column["name"] for column in columns if column["kind"] == kind]:
            parts.append(f"{wording}: {listing(names, most=8)}")
    aim = f"{len(goal['categories'])} classes" if "categories" in goal else f"a {goal['kind']}"
    return f"{table.file}: learning {goal['name']} ({aim}) from {'; '.join(parts)}. data.ignore leaves columns out."


def _choose_target(table: Table, numbers: Numbers, target: str | None, task: str, is_pretrained: bool) -> Column:
    if target is None:
        raise StagewiseError(
            f"data.target is not set. Add data.target=COLUMN; {table.file} has {listing(table.names.values())}."
        )
    key = table.find(target, "data.target names")
    name = table.names[key]
    if task == "number" and is_pretrained:
        raise StagewiseError("The model does not fit the data: it classifies texts, but data.task=number.")
    if task == "number" or (task == "auto" and not is_pretrained and guess_task(table, numbers, key) == "number"):
        return {"name": name, "kind": "number"}
    _refuse_unlabelled(table, key)
    if task == "text":
        return {"name": name, "kind": "text"}
    twin_advice = "keep them apart with data.task=class." if task == "auto" else None
    classes = fit_categories(table, key, "For amounts, set data.task=number.", twin_advice)
    if task == "auto" and (blank := next((value for value in classes if value.lower() in _NO_CLASS), None)):
        place = table.place(key, pc.index(table.columns[key], blank).as_py())
        raise StagewiseError(f"{place} looks like a missing target. {_NO_LABEL} If it is a class, set data.task=class.")
    if len(classes) < 2:
        raise StagewiseError(f"{table.file}, column '{name}' holds only '{classes[0]}'. Choose another data.target.")
    return {"name": name, "kind": "category", "categories": classes}


def _refuse_unlabelled(table: Table, key: str) -> None:
    cells = table.columns[key]
    if (row := first(pc.equal(cells, ""))) is not None:
        raise StagewiseError(f"{table.place(key, row)} leaves the row without a target. {_NO_LABEL}")
    if (row := first(pc.equal(cells, table.names[key]))) is not None and all(
        table.columns[other][row].as_py() == name for other, name in table.names.items()
    ):
        raise StagewiseError(f"{table.file}, line {table.lines[row]} repeats the header. Remove it.")


def _choose_inputs(
    table: Table, numbers: Numbers, goal: Column, named: Mapping[str, Sequence[str]], is_pretrained: bool
) -> list[Column]:
    told = {header_key(goal["name"]): "target"}
    for option, names in named.items():
        for name in convert(tuple[str, ...], names, f"data.{option}"):
            if told.setdefault(key := table.find(name, f"data.{option} names"), option) != option:
                raise StagewiseError(f"'{name}' is in both data.{told[key]} and data.{option}. Take it out of one.")
    keys = [key for key in table.names if told.get(key) not in ("target", "ignore")]
    if not keys:
        raise StagewiseError(f"{table.file} has no column left as input. Check data.ignore and data.delimiter.")
    if is_pretrained:
        keys = [key for key in keys if told.get(key) == "text"] or keys
        if len(keys) > 1:
            raise StagewiseError(
                f"the model reads one column of text, but {table.file} offers "
                f"{listing(table.names[key] for key in keys)}. Choose one with data.text=COLUMN."
            )
        return [{"name": table.names[keys[0]], "kind": "text"}]
    columns = []
    for key in keys:
        name = table.names[key]
        if name in table.unnamed and key not in told:
            raise StagewiseError(
                f"{table.file}: {name} has no name in the header, as a saved row index has none. "
                f"Name it, or leave it out with data.ignore=[{name}]."
            )
        kind = _KINDS.get(told.get(key, "")) or guess_kind(table, numbers, key)
        column: Column = {"name": name, "kind": kind}
        if kind == "category":
            twin_advice = None if key in told else f"keep them apart with {_naming('categorical', name)}."
            column["categories"] = fit_categories(table, key, "Name it in data.text or data.ignore.", twin_advice)
        columns.append(column)
    return columns


def _naming(option: str, name: str) -> str:
    return f"data.{option}=[{name}]" if name.isidentifier() and name.isascii() else f"\"data.{option}=['{name}']\""


class _ColumnReader:
    """Gives a column's values for the whole table. Numbers that have no scaling yet get it from `rows`."""

    def __init__(self, table: Table, decimal: str, dates: str, missing: str, unseen: str) -> None:
        self._table = table
        self.numbers = Numbers(table, convert(Literal["auto", "point", "comma"], decimal, "data.decimal"))
        self._date_order = convert(Literal["auto", "day_first", "month_first"], dates, "data.dates")
        self._refuses_missing = convert(Literal["refuse", "mean"], missing, "data.missing") == "refuse"
        self._refuses_unseen = convert(Literal["refuse", "zeros"], unseen, "data.unseen") == "refuse"

    def input(self, column: Column, rows: Array) -> Any:
        name = column["name"]
        key = self._table.find(name, "the model was trained with")
        if column["kind"] == "text":
            return self._table.columns[key]
        if column["kind"] == "category":
            advice = "Mend it, or let such values through with data.unseen=zeros." if self._refuses_unseen else None
            return read_codes(self._table, key, column["categories"], advice)
        other_kinds = f", or set {_naming('categorical', name)} or {_naming('ignore', name)}"
        if_missing = "Fill it in, or use the column's mean with data.missing=mean." if self._refuses_missing else None
        return self._scaled(column, key, rows, f"Mend it{'' if 'mean' in column else other_kinds}.", if_missing)

    def target(self, column: Column, rows: Array) -> Any:
        key = self._table.find(column["name"], "holds the targets (only action=predict does without)")
        if column["kind"] == "text":
            return self._table.columns[key]
        if column["kind"] == "number":
            return self._scaled(column, key, rows, "Mend it, or set data.task=class.", _NO_LABEL)
        return read_codes(self._table, key, column["categories"], "Mend it, or train anew on data that has it.")

    def _scaled(self, column: Column, key: str, rows: Array, advice: str, if_missing: str | None) -> Array:
        if column["kind"] == "date":
            values = read_dates(self._table, key, self._date_order, advice, if_missing)
        else:
            values = self.numbers.read(key, advice, if_missing)
        if "mean" not in column:
            column.update(fit_scaling(values[rows]))
        return values


def _target_batch(goal: Column, values: Array) -> Tensor:
    if goal["kind"] == "category":
        return torch.from_numpy(values).long()
    return torch.from_numpy((values - goal["mean"]) / goal["scale"]).float().unsqueeze(1)


class _Decoder:
    """Turns outputs into predictions, after the input's columns. Each batch comes once, in order."""

    def __init__(self, table: Table, rows: Array, goal: Column, probabilities: bool) -> None:
        self._table, self._rows, self._goal, self._probabilities, self._done = table, rows, goal, probabilities, 0
        # Where the whole file gets predictions, its empty rows stay in place, so that the two files line up.
        self._empty = deque(table.empty_rows if len(rows) == len(table) else ())

    def __call__(self, output: Any) -> Columns:
        if not (predicted := self._predicted(output)):
            return {}
        table, first, target = self._table, self._done, header_key(self._goal["name"])
        self._done += len(output["logits"] if isinstance(output, Mapping) else output)
        rows = self._rows[first : self._done].tolist()
        cells = {key: [column[row].as_py() for row in rows] for key, column in table.columns.items()}
        if target in cells:
            predicted = {f"true_{self._goal['name']}": cells.pop(target)} | predicted
        columns: Columns = {"index": list(range(first, self._done))}
        for key, values in cells.items():
            name = table.names[key]
            while name in columns or name in predicted:
                name += " (input)"
            columns[name] = values
        return self._with_empty_rows(columns | predicted, [table.lines[row].as_py() for row in rows])

    def _with_empty_rows(self, columns: Columns, lines: list[int]) -> Columns:
        while self._empty and (self._done == len(self._rows) or self._empty[0] < lines[-1]):
            place = bisect.bisect(lines, line := self._empty.popleft())
            for values in (lines, *columns.values()):
                values.insert(place, line if values is lines else "")
        return columns

    def _predicted(self, output: Any) -> Columns:
        goal = self._goal
        if goal["kind"] == "category":
            return class_columns(goal["name"], goal["categories"], output, self._probabilities)
        if goal["kind"] != "number" or not isinstance(output, Tensor) or output.numel() != len(output):
            return {}
        values = output.double().flatten() * goal["scale"] + goal["mean"]
        digits = 6 - math.floor(math.log10(goal["scale"]))  # all the precision that a float32 output has
        return {goal["name"]: [round(value, digits) for value in values.tolist()]}
