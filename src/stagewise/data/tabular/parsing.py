"""Turns a delimited file's text into Arrow's columns of trimmed strings, after a column of line numbers.

pyarrow's reader is the fast one, but it gives no line numbers, and takes stray quotes silently. So it gets the blocks
in which each line is one regular row. Python's reader gets the others, and words their mistakes.
"""

import csv
import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from stagewise.data.tabular.header import Row
from stagewise.errors import StagewiseError, counted

MOST_CELL_CHARACTERS = 1 << 24
_BLOCK_CHARACTERS = 1 << 22
_PIECE_ROWS = 4096
_SPACES = " \t\v\f\x1c\x1d\x1e\x1f"


class Parser:
    def __init__(self, file: Path, delimiter: str, header: Row) -> None:
        self._file, self._delimiter, (self._header_line, names) = file, delimiter, header
        self._width, self._named_width = len(names), max(number for number, name in enumerate(names, 1) if name)
        self._line = 1  # the next one to be read
        self.empty_rows: list[int] = []  # the lines that have cells, but nothing in them
        self.schema = pa.schema([("line", pa.int64()), *((str(number), pa.string()) for number in range(self._width))])

    def tables(self, preview: list[str], stream: TextIO) -> Iterator[Any]:
        """Yield the rows as Arrow tables. `preview` has the lines that were already taken from `stream`."""
        yield from self._carefully(preview, stream)
        while text := stream.read(_BLOCK_CHARACTERS) + stream.readline():
            if (table := self._quickly(text)) is None:
                yield from self._carefully(io.StringIO(text).readlines(), stream)
            else:
                yield table

    def _quickly(self, text: str) -> Any:
        if not self._delimiter.isascii() or self._delimiter == " " or text[0] == "\ufeff":
            return None
        if len(text) > MOST_CELL_CHARACTERS or ('"' in text and not self._has_regular_quotes(text)):
            return None
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(raw := text.encode()),
                arrow_csv.ReadOptions(use_threads=False, block_size=len(raw) + 1, column_names=self.schema.names[1:]),
                arrow_csv.ParseOptions(delimiter=self._delimiter),
                arrow_csv.ConvertOptions(column_types=self.schema, check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != raw.count(b"\n") + (text[-1] != "\n"):
            return None
        first, self._line = self._line, self._line + len(table)
        has_spaces = not text.isascii() or any(space in text for space in _SPACES if space != self._delimiter)
        return self._table(np.arange(first, self._line), table.columns, trims=has_spaces or '"' in text)

    def _has_regular_quotes(self, text: str) -> bool:
        between = rf"\x{{{ord(self._delimiter):x}}}"
        cell = rf'("([^"\n]|"")*"|[^"\n{between}]*)'
        return pc.match_substring_regex(text, rf"^{cell}([\n{between}]{cell})*$").as_py()

    def _carefully(self, lines: list[str], stream: TextIO) -> Iterator[Any]:
        rows = (row for row in self._rows(lines, stream) if row[0] > self._header_line and self._has_content(*row))
        while piece := [self._fitted(*row) for row in itertools.islice(rows, _PIECE_ROWS)]:
            numbers, records = zip(*piece, strict=True)
            yield self._table(numbers, (pa.array(cells, pa.string()) for cells in zip(*records, strict=True)))

    def _has_content(self, line: int, cells: list[str]) -> bool:
        if not (has_content := any(map(str.strip, cells))) and len(cells) >= min(2, self._width):
            self.empty_rows.append(line)
        return has_content

    def _rows(self, lines: list[str], stream: TextIO) -> Iterator[Row]:
        """Yield the rows that start in `lines`. The last one may continue in `stream`."""
        source, first = itertools.chain(lines, stream), self._line
        reader = csv.reader(source, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        try:
            while reader.line_num < len(lines):
                yield self._line, next(reader)
                self._line = first + reader.line_num
        except csv.Error as error:
            raise StagewiseError(
                f"{self._file}, line {self._line}: {error}. A cell that opens with a quote must end with one, and a "
                'quote inside it is written twice ("").'
            ) from None

    def _fitted(self, line: int, cells: list[str]) -> Row:
        if len(cells) == self._width:
            return line, cells
        if len(cells) < self._named_width or any(map(str.strip, cells[self._width :])):
            raise StagewiseError(
                f"{self._file}, line {line} has {counted(len(cells), 'cell')}, but the header on line "
                f"{self._header_line} has {self._named_width}. Mend or remove the line; a cell that holds the "
                "delimiter needs quotes."
            )
        return line, (cells + [""] * self._width)[: self._width]

    def _table(self, lines: Any, cells: Iterable[Any], trims: bool = True) -> Any:
        """Return the cells as a table, without the blank rows."""
        columns = [pc.utf8_trim_whitespace(column) if trims else column for column in cells]
        table = pa.table([pa.array(lines, pa.int64()), *columns], schema=self.schema)
        if not pc.any(pc.equal(columns[0], "")).as_py():
            return table
        has_content = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
        self.empty_rows += table.column(0).filter(pc.invert(has_content)).to_pylist()
        return table.filter(has_content)
