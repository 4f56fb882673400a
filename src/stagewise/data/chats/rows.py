"""Reads the rows of JSONL, JSON, Parquet and Arrow files, one at a time."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, TextIO

from stagewise.data.chats.values import present
from stagewise.data.files.compression import content_suffix, unpacked
from stagewise.data.files.encodings import open_text
from stagewise.errors import StagewiseError

MOST_CHARACTERS = 16 << 20  # in one row
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow")
_PIECE = 1 << 16
_ARROW_FILE = b"ARROW1"
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # files that were joined have a byte-order mark each

Row = tuple[str, Any]  # a row's location, for messages, and its value


def rows_of(file: Path, encoding: str | None) -> Generator[Row, None, None]:
    if (suffix := content_suffix(file)) in (".parquet", ".arrow"):
        yield from _table_rows(file, suffix)
        return
    if suffix in (".csv", ".tsv"):
        raise StagewiseError(f"{file} is a table, and only JSONL, JSON, Parquet and Arrow are read. Save it as JSONL.")
    with open_text(file, encoding, "Give JSONL, JSON, or a file that ends in .parquet or .arrow.") as stream:
        yield from _JsonReader(file, stream).rows()


def _table_rows(file: Path, suffix: str) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with unpacked(file) as plain, contextlib.ExitStack() as opened:
            if suffix == ".parquet":
                table = opened.enter_context(parquet.ParquetFile(plain, buffer_size=1 << 20, pre_buffer=False))
                batches = table.iter_batches(256, use_threads=False)
            else:
                batches = _arrow_batches(opened.enter_context(pyarrow.OSFile(str(plain))))
            rows = (row for batch in batches for row in map(_decoder(pyarrow.struct(batch.schema)), batch.to_pylist()))
            for number, row in enumerate(rows, 1):
                yield f"{file}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise StagewiseError(f"{file} is not a whole {suffix[1:].title()} file ({error}). Copy it again.") from None


def _arrow_batches(source: Any) -> Iterator[Any]:
    """Read either of Arrow's formats: the stream, which `datasets` writes, or the file, which pandas does."""
    from pyarrow import ipc

    is_file = source.read(len(_ARROW_FILE)) == _ARROW_FILE
    source.seek(0)
    if not is_file:
        return iter(ipc.open_stream(source))
    reader = ipc.open_file(source)
    return map(reader.get_batch, range(reader.num_record_batches))


def _decoder(kind: Any) -> Callable[[Any], Any]:
    """Return a function that gives a value of this Arrow type as a JSON file would have it.

    It drops null fields: a table gives each object the fields of all others, as a call another tool's arguments.
    """
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":  # in which `datasets` keeps values of mixed types
        return _from_json
    if types.is_struct(kind):
        fields = {field.name: _decoder(field.type) for field in kind}
        return lambda value: value and present({key: fields[key](item) for key, item in value.items()})
    if types.is_map(kind):
        decode = _decoder(kind.item_type)
        return lambda pairs: None if pairs is None else {str(key): decode(item) for key, item in pairs}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        decode = _decoder(kind.value_type)
        return lambda items: items and list(map(decode, items))
    return _unless_nan


def _from_json(text: str | None) -> Any:
    try:
        return text and json.loads(text)
    except (ValueError, RecursionError):
        return text


def _unless_nan(value: Any) -> Any:
    """Read NaN as null, since pandas puts it in the place of a missing text."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs) and (lost := [key for key, value in pairs if found[key] != value]):
        raise StagewiseError(f"an object has `{lost[0]}` twice. Mend it")
    return found


class _JsonReader:
    """Reads JSON objects that follow one another, however they are spread over lines, or that form one list."""

    def __init__(self, file: Path, stream: TextIO) -> None:
        self._file, self._stream = file, stream
        self._decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda own: _unless_nan(float(own)))
        self._text, self._place, self._line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        in_a_list = False
        while letter := self._next_letter():
            if letter == "[]"[in_a_list]:
                in_a_list = not in_a_list
                self._advance(self._place + 1)
            else:
                yield f"{self._file}, line {self._line}", self._value()
        if in_a_list:
            raise StagewiseError(f"{self._file}, line {self._line}: the list is never closed. Is the file cut short?")

    def _next_letter(self) -> str:
        while True:
            self._advance(_BETWEEN_ROWS.match(self._text, self._place).end())  # type: ignore[union-attr]
            if self._place < len(self._text) or not self._read_more():
                return self._text[self._place : self._place + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                may_go_on = "\n" not in self._text[error.pos :]
                if may_go_on and len(self._text) - self._place > MOST_CHARACTERS:
                    raise self._refusal(f"a row may have {MOST_CHARACTERS >> 20} MiB. Split it") from None
                if not (may_go_on and self._read_more()):
                    lines = self._text.count("\n", self._place, error.pos)
                    further = f", in line {self._line + lines}" * bool(lines)
                    raise self._refusal(
                        f"this is no JSON ({error.msg.removesuffix(' at')}{further}). Mend it"
                    ) from None
            except StagewiseError as error:
                raise self._refusal(str(error)) from None
            except (RecursionError, ValueError):
                raise self._refusal("it is nested too deeply, or has a number that is too long. Mend it") from None
            else:
                self._advance(end)
                return value

    def _advance(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _read_more(self) -> bool:
        if more := self._stream.read(max(_PIECE, len(self._text) - self._place)):
            self._text, self._place = self._text[self._place :] + more, 0
        return bool(more)

    def _refusal(self, problem: str) -> StagewiseError:
        return StagewiseError(f"{self._file}, line {self._line}: {problem}, or remove it.")
