"""Lays out the pages' charts, which templates/parts.html draws as SVG.

A live page is drawn every few seconds on the workers' own cores, and a plotting library would take a second to load.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stagewise.planning.schedule import WAIT
from stagewise.report.colours import KINDS, SERIES
from stagewise.report.digest import Curve, Digest
from stagewise.report.steps import TracedStep

WIDE, NARROW = 1000, 320  # pixels
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 18, 8, 40  # the margins
_MOST_DOTS = 60


class Line(NamedTuple):
    colour: str
    width: float
    points: list[tuple[float, float]]
    has_dots: bool
    band: list[tuple[float, float]]  # the outline of the range that thinned points stand for


class Box(NamedTuple):
    colour: str
    x: float
    y: float
    width: float
    height: float


class Scale:
    """Maps the values from `low` to `high` to the pixels from `start` to `end`."""

    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        if math.isclose(low, high, abs_tol=1e-30):
            low, high = low - (margin := abs(low) / 10 or 1), high + margin
        self._low, self._high, self.start, self.end = low, high, start, end

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self._low) / (self._high - self._low) * (self.end - self.start), 1)

    def ticks(self, most: int, smallest_gap: float = 0.0) -> list[tuple[float, str]]:
        """Return the places and labels of round values."""
        rough = max((self._high - self._low) / most, smallest_gap)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        counts = range(math.ceil(self._low / gap), math.floor(self._high / gap) + 1)
        return [(self(count * gap), f"{count * gap:,.8g}") for count in counts]


@dataclass
class Chart:
    width: int
    height: int
    x: Scale
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    y_label: str = ""
    lines: list[Line] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)


def curve_chart(training: Curve | None, validation: Curve | None, width: int, height: int) -> Chart | None:
    pairs = (training, SERIES[0], 1.5, 1), (validation, SERIES[1], 2.0, _MOST_DOTS)
    curves = [(curve, colour, thickness, dots) for curve, colour, thickness, dots in pairs if curve]
    return _line_chart(curves, width, height, with_bands=True)


def overlaid_losses(digests: Sequence[Digest]) -> Chart | None:
    """Draw all jobs' losses. Earlier curves are wider, since jobs that learn the same lie on top of each other."""
    count = len(digests)
    curves = [
        (digest.curves["loss"], SERIES[number % len(SERIES)], 1.5 + min(4, count) * (1 - (number + 1) / count), 1)
        for number, digest in enumerate(digests)
        if "loss" in digest.curves
    ]
    return _line_chart(curves, WIDE, 320, with_bands=False)


def _line_chart(
    curves: Sequence[tuple[Curve, str, float, int]], width: int, height: int, with_bands: bool
) -> Chart | None:
    """Draw curves, each with its colour, its width, and the most points that it may have and still get dots."""
    if not curves:
        return None
    steps, means, lows, highs = zip(*(point for curve, *_ in curves for point in curve.points), strict=True)
    low, high = (min(lows), max(highs)) if with_bands else (min(means), max(means))
    margin = (high - low) / 20
    x = Scale(min(steps) - 1, max(steps), _LEFT, width - _RIGHT)
    y = Scale(low - margin, high + margin, height - _BOTTOM, _TOP)
    chart = Chart(width, height, x, "step", x.ticks(width // 80, smallest_gap=1), y.ticks(5))
    for curve, colour, thickness, most_dots in curves:
        points = [(x(step), *map(y, values)) for step, *values in curve.points]
        lower, upper = [(point[0], point[2]) for point in points], [(point[0], point[3]) for point in points]
        band = lower + upper[::-1] if with_bands and lower != upper else []
        middle = [(point[0], point[1]) for point in points]
        chart.lines.append(Line(colour, thickness, middle, len(points) <= most_dots, band))
    return chart


def timeline_chart(step: TracedStep, ranks: Sequence[int]) -> Chart:
    row = min(40, 20 + 100 // len(ranks))
    end = max(worker.spans[-1].end for worker in step.workers) - step.start
    x = Scale(0, end * 1000, _LEFT, WIDE - _RIGHT)
    labels = [(_TOP + (number + 0.5) * row, str(rank)) for number, rank in enumerate(ranks)]
    chart = Chart(WIDE, _TOP + row * len(ranks) + _BOTTOM, x, "milliseconds", x.ticks(12), labels, "worker")
    chart.boxes = [
        Box(colour, x(left * 1000), _TOP + number * row + 3, round(x(right * 1000) - x(left * 1000), 1), row - 6)
        for kind, (colour, _) in KINDS.items()
        for number, rank in enumerate(ranks)
        for left, right in _extents(step, rank, kind)
        if right >= left
    ]
    return chart


def _extents(step: TracedStep, rank: int, kind: str) -> list[tuple[float, float]]:
    spans = step.workers[rank].spans
    if kind == WAIT:  # drawn first, under all else; before it, the worker may still be at the step before
        return [(max(0.0, spans[0].start - step.start), spans[-1].end - step.start)]
    return [(max(0.0, span.start - step.start), span.end - step.start) for span in spans if span.kind == kind]
