"""Reads a delimited file into mapped columns of text, each row with its line number."""

import csv
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stagewise.data.files.encodings import open_text
from stagewise.data.files.paths import stamp
from stagewise.data.tabular.header import find_header, header_key
from stagewise.data.tabular.parsing import MOST_CELL_CHARACTERS, Parser
from stagewise.errors import StagewiseError, suggest
from stagewise.storage.cache import cached, digest_of_files

_PREVIEW_LINES = 200
_SLICE_ROWS = 1 << 16


def slices(cells: Any) -> Iterator[tuple[int, Any]]:
    """Yield a column in slices that are small enough to copy, each with the index of its first row."""
    return ((start, cells.slice(start, _SLICE_ROWS)) for start in range(0, len(cells), _SLICE_ROWS))


@dataclass(frozen=True)
class Table:
    file: Path
    delimiter: str
    names: dict[str, str]  # as the file spells them, by header key
    columns: dict[str, Any]  # Arrow's strings, trimmed, by header key
    lines: Any
    empty_rows: list[int]  # the lines of the rows that were left out because all their cells are empty
    unnamed: tuple[str, ...]
    identity: object  # a key for caching what follows from it

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, name: object, wanted_by: str) -> str:
        if header_key(name) not in self.names:
            raise StagewiseError(
                f"{self.file} has no column '{name}', which {wanted_by}. {suggest(name, self.names.values())}"
            )
        return header_key(name)

    def place(self, key: str, row: int) -> str:
        """Return a cell's location and value, as the start of a message."""
        value = self.columns[key][row].as_py()
        shown = repr(value if len(value) <= 60 else value[:60] + "...") if value else "the empty cell"
        return f"{self.file}, line {self.lines[row]}, column '{self.names[key]}': {shown}"


def read_table(file: Path, delimiter: str | None, encoding: str | None, expected: Iterable[str]) -> Table:
    if file.is_dir():
        raise StagewiseError(f"{file} is a folder. data=csv reads one file.")
    delimiter = {"tab": "\t", "\\t": "\t"}.get(delimiter or "", delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise StagewiseError(f"data.delimiter={delimiter} is not allowed. Give one character, or the word tab.")
    csv.field_size_limit(MOST_CELL_CHARACTERS)
    with open_text(file, encoding, "Save a workbook as CSV, and unpack an archive.") as stream:
        preview = list(itertools.islice(stream, _PREVIEW_LINES))
        if preview and (declared := re.fullmatch(r'"?sep=([^"\n])"?\n', preview[0], re.IGNORECASE)):  # Excel's hint
            delimiter, preview[0] = delimiter or declared[1], "\n"
        delimiter, (line, header) = find_header(file, preview, delimiter, expected)

        def write(folder: Path) -> None:
            parser = Parser(file, delimiter, (line, header))
            stream.seek(0)  # `write` is called again if the cache turns out to have no room
            for _ in preview:
                stream.readline()
            with pa.ipc.new_stream(str(folder / "cells"), parser.schema) as writer:
                for piece in parser.tables(preview, stream):
                    writer.write_table(piece)
            (folder / "empty").write_text(json.dumps(parser.empty_rows))

        def read(folder: Path) -> tuple[Any, list[int]]:
            cells = pa.ipc.open_stream(pa.memory_map(str(folder / "cells"))).read_all()
            return cells, json.loads((folder / "empty").read_text())

        key = "table", _digest_of(file, stamp([file])), delimiter, encoding, line
        stored, empty_rows = cached(key, write, read)
    return _table(file, delimiter, line, header, stored, empty_rows, key)


@functools.lru_cache(maxsize=2)
def _digest_of(file: Path, its_stamp: object) -> str:
    """Hash the file once for both the training and the validation split."""
    return digest_of_files([file])


def _table(
    file: Path, delimiter: str, line: int, header: list[str], stored: Any, empty_rows: list[int], identity: object
) -> Table:
    if not len(stored):
        raise StagewiseError(f"{file} has no rows below its header on line {line}.")
    names: dict[str, str] = {}
    columns, unnamed = {}, []
    for number, name in enumerate(header, 1):
        column = stored.column(number)
        if not name:
            if pc.all(pc.equal(column, "")).as_py():
                continue
            unnamed.append(name := f"column_{number}")
        if (key := header_key(name)) in names:
            raise StagewiseError(f"{file}, line {line}: two columns are called '{name}'. Rename one.")
        names[key], columns[key] = name, column
    return Table(file, delimiter, names, columns, stored.column(0), empty_rows, tuple(unnamed), identity)
