"""Finds where a batch keeps its samples, by collating two and three copies of one sample and seeing what grows.

A layout mirrors a value. Its nodes are lists that JSON can hold; None stands for a part of which nothing is known.

    ["fields", [[KEY, LAYOUT], ...]]   a tuple, a list or a dict
    ["axis", AXIS, OUTER]              samples along an axis, which holds OUTER runs of them if it was flattened
    ["items"]                          a list with an item for each sample
    ["same"]                           the same for any samples
    ["sum"], ["mean", COUNTER]         in a model's output: a sum or a mean over samples; see counters.py
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from stagewise.planning.plan import LayoutNode

Layout = LayoutNode | None


def with_fields(parts: Iterable[tuple[Any, Layout]]) -> LayoutNode:
    """Return the layout of a tuple, a list or a dict, given each key with the layout of its part."""
    return ["fields", [[key, part] for key, part in parts]]


def parts_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def layout_of_part(layout: Layout, key: Any) -> Layout:
    return next((part for name, part in layout[1] if name == key), None) if layout and layout[0] == "fields" else None


def find_layout(of_two: Any, of_three: Any) -> Layout:
    """Return the layout, or None if nothing grows, as with a dataset whose items are batches already."""
    layout = _compare(of_two, of_three)
    return layout if any(node[0] in ("axis", "items") for node in nodes_of(layout)) else None


def _compare(of_two: Any, of_three: Any) -> Layout:
    if isinstance(of_two, Tensor) and isinstance(of_three, Tensor) and of_two.dim() == of_three.dim():
        grown = [axis for axis in range(of_two.dim()) if of_two.shape[axis] != of_three.shape[axis]]
        if not grown:
            return ["same"]
        holds_samples = len(grown) == 1 and (of_two.shape[grown[0]], of_three.shape[grown[0]]) == (2, 3)
        return ["axis", grown[0], 1] if holds_samples else None
    two, three = parts_of(of_two), parts_of(of_three)
    if two is None or three is None:
        return None
    if two.keys() == three.keys():
        return with_fields((key, _compare(two[key], three[key])) for key in two)
    return ["items"] if (len(two), len(three)) == (2, 3) else None


def nodes_of(layout: Layout) -> Iterator[LayoutNode]:
    if layout and layout[0] == "fields":
        for _, part in layout[1]:
            yield from nodes_of(part)
    elif layout:
        yield layout


def along_axis(value: Any, axis: int, found: Layout, override: bool) -> Layout:
    """Apply `data.batch_axis` to each tensor that has that axis. With `override`, it wins over the found layout."""
    if isinstance(value, Tensor):
        return ["axis", axis, 1] if value.dim() > axis and (override or not found) else found
    if (parts := parts_of(value)) is None or found == ["items"]:
        return found
    return with_fields((key, along_axis(parts[key], axis, layout_of_part(found, key), override)) for key in parts)


def count_samples(value: Any, layout: Layout) -> int | None:
    if layout and layout[0] in ("axis", "items"):
        return value.shape[layout[1]] if layout[0] == "axis" else len(value)
    counts = (count_samples(part, layout_of_part(layout, key)) for key, part in (parts_of(value) or {}).items())
    return next(filter(None, counts), None) if layout else None
