"""Reads a table's cells as numbers, with a decimal point or a decimal comma."""

import contextlib
import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stagewise.data.samples import Array
from stagewise.data.tabular.table import Table, slices
from stagewise.errors import StagewiseError

_MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "."])
_SPACERS = "'\u2019 \u00a0\u202f"
_GROUPING = {"point": f"[,{_SPACERS}]", "comma": f"[.{_SPACERS}]"}
_MARKS = {"point": r"\.", "comma": ","}
_NUMBER = {
    style: rf"^[-+\x{{2212}}]?((\d+|[1-9]\d{{0,2}}({_GROUPING[style]}\d{{3}})+)({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?$"
    for style, mark in _MARKS.items()
}
_UNIT = rf"[-+\x{{2212}}()%$€£¥{_SPACERS}]*"
# This matches what a person would call a number. An unreadable column of those is refused, not taken for text.
_NUMBER_LIKE = rf"(?i)^{_UNIT}([.,]?\d([\d{_SPACERS}]|[.,]\d{{3}})*([.,]\d*)?(e[-+]?\d+)?|inf|infinity){_UNIT}$"
_LOOKED_AT = 1000
_KEPT_BYTES = 96 << 20
_LARGEST = float(np.finfo(np.float32).max)


def is_missing(cells: Any) -> Any:
    return pc.is_in(pc.ascii_lower(cells), _MISSING)


def first(mask: Any) -> int | None:
    row = pc.index(mask, True).as_py()
    return None if row < 0 else row


def _parse(cells: Any, style: str) -> Any:
    if style == "point":
        with contextlib.suppress(pa.ArrowInvalid):  # most columns need no rewriting, which is slow
            return pc.cast(cells, pa.float64())
    plain = pc.replace_substring_regex(cells, rf"{_GROUPING[style]}|^\+", "")
    return pc.cast(pc.replace_substring(pc.replace_substring(plain, ",", "."), "\u2212", "-"), pa.float64())


class Numbers:
    """Reads a table's columns as numbers.

    `decimal` is point, comma, or auto: then a column's own cells decide, and failing that the other columns.
    """

    def __init__(self, table: Table, decimal: str) -> None:
        self._table, self._decimal = table, decimal
        self._plain: dict[str, Any] = {}  # columns that are converted already
        self._matches = functools.cache(self._match)

    def _match(self, key: str, style: str) -> Any:
        cells = self._table.columns[key]
        if style == "point":
            with contextlib.suppress(pa.ArrowInvalid):  # converting is quicker than matching
                if pc.all(finite := pc.is_finite(values := pc.cast(cells, pa.float64()))).as_py():
                    if (len(self._plain) + 1) * values.nbytes <= _KEPT_BYTES:
                        self._plain[key] = values
                    return finite
        return pc.match_substring_regex(cells, _NUMBER[style])

    def is_numeric(self, key: str) -> bool:
        cells = self._table.columns[key]
        if pc.all(self._matches(key, "point")).as_py():
            return True
        present = len(cells) - sum(pc.sum(is_missing(part)).as_py() for _, part in slices(cells))
        return 2 * pc.sum(pc.match_substring_regex(cells, _NUMBER_LIKE)).as_py() > present

    def read(self, key: str, advice: str, missing_advice: str | None) -> Array:
        """Return the column as floats. Refuse a missing value with `missing_advice`, or without it give NaN."""
        style, values = self._style(key), np.empty(len(self._table))
        is_converted = style == "point" and key in self._plain
        values = self._plain[key].to_numpy() if is_converted else values
        for start, cells in () if is_converted else slices(self._table.columns[key]):
            valid = self._matches(key, style).slice(start, len(cells))
            if not pc.all(valid).as_py():
                missing = is_missing(cells)
                if (row := first(pc.invert(pc.or_(valid, missing)))) is not None:
                    raise StagewiseError(
                        f"{self._table.place(key, start + row)} is not a plain number with a decimal {style}. {advice}"
                    )
                if missing_advice and (row := first(missing)) is not None:
                    raise StagewiseError(f"{self._table.place(key, start + row)} is a missing number. {missing_advice}")
                cells = pc.if_else(valid, cells, "nan")
            values[start : start + len(cells)] = _parse(cells, style).to_numpy()
        if len(large := np.flatnonzero(np.abs(values) > _LARGEST)):
            raise StagewiseError(f"{self._table.place(key, int(large[0]))} is too large for float32. {advice}")
        return values

    def _evidence(self, key: str) -> dict[str, int]:
        """Count the cells that only one decimal style can read, for each style that has any."""
        point, comma = self._matches(key, "point"), self._matches(key, "comma")
        counts = {"point": pc.sum(pc.and_not(point, comma)).as_py(), "comma": pc.sum(pc.and_not(comma, point)).as_py()}
        return {style: count for style, count in counts.items() if count}

    @functools.cached_property
    def _styles_in_file(self) -> set[str]:
        return {style for key in self._table.columns if self.is_numeric(key) for style in self._evidence(key)}

    def _style(self, key: str) -> str:
        if self._decimal != "auto":
            return self._decimal
        if pc.all(self._matches(key, "point")).as_py():  # then one cell that only a point explains is enough
            start = self._table.columns[key].slice(0, _LOOKED_AT)
            if not pc.all(pc.match_substring_regex(start, _NUMBER["comma"])).as_py():
                return "point"
        if evidence := self._evidence(key):
            return max(evidence, key=evidence.__getitem__)
        cells, readable = self._table.columns[key], self._matches(key, "point")
        if (row := first(pc.and_(readable, pc.match_substring_regex(cells, "[.,]")))) is None:
            return "point"
        if len(self._styles_in_file) == 1:
            return next(iter(self._styles_in_file))
        has_comma = pc.any(pc.and_(readable, pc.match_substring(cells, ","))).as_py()
        if not has_comma and self._table.delimiter != ";" and not self._styles_in_file:
            return "point"
        raise StagewiseError(
            f"{self._table.place(key, row)} may have a decimal mark or a thousands separator. "
            "Say which with data.decimal=point or data.decimal=comma."
        )
