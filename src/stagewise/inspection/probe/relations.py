"""Tells how a value for two pieces of a batch relates to that for both at once. The answer is a layout."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.data.counters import SAMPLES
from stagewise.data.layout import Layout, parts_of, with_fields
from stagewise.data.microbatches import join
from stagewise.inspection.probe.trial import Three

Counts = Mapping[str, Sequence[float]]
# Rounding differs with the batch size. These allow for that, as multiples of a type's precision.
_ROUNDING, _ROUNDING_OF_ONE_NUMBER, _MOST_ROUNDING = 1000, 50, 0.03


def relate(values: Three, counts: Counts) -> Layout:
    first, second, whole = values
    if all(isinstance(value, Tensor) for value in values):
        return _relate_tensors(first.detach(), second.detach(), whole.detach(), counts, whole.requires_grad)
    if all(isinstance(value, int | float) for value in values):
        return _relate_tensors(torch.tensor(first), torch.tensor(second), torch.tensor(whole), counts, False)
    one, two, both = map(parts_of, values)
    if one is None or two is None or both is None:
        return ["same"] if isinstance(whole, str | None) and first == second == whole else None
    if one.keys() == two.keys() == both.keys():
        return with_fields((key, relate((one[key], two[key], both[key]), counts)) for key in both)
    pieces = [*one.values(), *two.values()]
    return ["items"] if len(pieces) == len(both) and all(map(is_alike, pieces, both.values())) else None


def _relate_tensors(first: Tensor, second: Tensor, whole: Tensor, counts: Counts, is_trained: bool) -> Layout:
    if first.dim() != whole.dim() or second.dim() != whole.dim() or whole.layout != torch.strided:
        return None
    pieces = [first, second]
    grown = [axis for axis, size in enumerate(whole.shape) if not size == first.shape[axis] == second.shape[axis]]
    if len(grown) == 1 and first.shape[axis := grown[0]] + second.shape[axis] == whole.shape[axis]:
        common = math.gcd(first.shape[axis], second.shape[axis])
        ways = (["axis", axis, outer] for outer in range(1, common + 1) if common % outer == 0)
        return next((way for way in ways if is_alike(join(pieces, counts, way), whole)), None)
    if grown:
        return None
    if is_alike(first, whole) and is_alike(second, whole):
        return None if is_trained and not whole.any() else ["same"]  # a penalty that is not in force shows nothing
    if is_alike(first + second, whole):
        return ["sum"]
    if not whole.is_floating_point():
        return None
    return next((way for counter in counts if is_alike(join(pieces, counts, way := ["mean", counter]), whole)), None)


def settle_means(layout: Layout, runs: Sequence[tuple[Three, Counts]]) -> Layout:
    """Give each mean the first counter that fits every run. In a single run, small counts often agree by chance."""
    if layout and layout[0] == "fields":
        parts = {key: [(part_of(values, key), counts) for values, counts in runs] for key, _ in layout[1]}
        return with_fields((key, settle_means(part, parts[key])) for key, part in layout[1])
    if not layout or layout[0] != "mean":
        return layout
    tensors = [([torch.as_tensor(value) for value in values], counts) for values, counts in runs]
    for way in (["mean", counter] for counter in runs[-1][1]):
        if all(way[1] in counts and is_alike(join(three[:2], counts, way), three[2]) for three, counts in tensors):
            return way
    return None


def by_shape(values: Three, layout: Layout) -> Layout:
    """Fill in by shape how to join the tensors that fit no relation. That is not exact, but lets the loss run."""
    if layout and layout[0] == "fields":
        return with_fields((key, by_shape(part_of(values, key), part)) for key, part in layout[1])
    if layout or not all(isinstance(value, Tensor) and value.dim() == values[2].dim() for value in values):
        return layout
    sizes = list(zip(*(value.shape for value in values), strict=True))
    joined = next((axis for axis, (first, second, whole) in enumerate(sizes) if first + second == whole), None)
    if joined is not None:
        return ["axis", joined, 1]
    return ["mean", SAMPLES] if values[2].is_floating_point() and all(len(set(axis)) == 1 for axis in sizes) else None


def is_alike(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        ones, others = parts_of(one), parts_of(other)
        if ones is None or others is None:
            return type(one) is type(other) and (one == other if isinstance(one, int | float | str) else True)
        return ones.keys() == others.keys() and all(is_alike(ones[key], others[key]) for key in ones)
    if one.shape != other.shape or not other.numel():
        return one.shape == other.shape
    one, other = one.detach().to_dense(), other.detach().to_dense()
    if torch.equal(*(tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor for tensor in (one, other))):
        return True
    if not (other.is_floating_point() or other.is_complex()) or other.element_size() == 1:
        return False
    factor = _ROUNDING if other.numel() > 1 else _ROUNDING_OF_ONE_NUMBER
    allowed = min(factor * max(torch.finfo(other.dtype).eps, torch.finfo(torch.float32).eps), _MOST_ROUNDING)
    one, other = (tensor.nan_to_num(0.0, 0.0, 0.0) for tensor in (one, other))
    # Masks hold huge numbers, which must not set the scale for the rest.
    scale = other.abs().clamp(max=1e4).max()
    return bool(((one - other).abs() <= allowed * other.abs().clamp(min=scale)).all())


def leaves(values: Three, layout: Layout) -> Iterator[tuple[Three, Layout]]:
    """Yield each part that the layout does not divide further, with its relation."""
    if layout and layout[0] == "fields":
        for key, part in layout[1]:
            yield from leaves(part_of(values, key), part)
    else:
        yield values, layout


def unexplained(values: Three, layout: Layout) -> list[Three]:
    """Return the parts with floats that fit no relation. Integers, such as packed positions, often fit none."""
    return [part for part, relation in leaves(values, layout) if relation is None and _holds_floats(part[2])]


def part_of(values: Three, key: Any) -> Three:
    return values[0][key], values[1][key], values[2][key]


def _holds_floats(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float) or any(map(_holds_floats, (parts_of(value) or {}).values()))
