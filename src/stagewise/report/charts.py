"""The pages' charts, as SVG. They hold only numbers and stagewise's own words; users' names stand beside them."""

import contextlib
import io
import re
from collections.abc import Iterator, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stagewise.planning.schedule import WAIT
from stagewise.report.colours import KINDS, SERIES
from stagewise.report.metrics import Digest
from stagewise.report.steps import TracedStep

_WIDTH = 10.0  # inches
_TEXT = "#57606a"


@contextlib.contextmanager
def _own_style() -> Iterator[None]:
    """Draw with matplotlib's defaults, since the user's matplotlibrc may ask for LaTeX, or for white on black."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams["svg.fonttype"] = "none"
        yield


@_own_style()
def loss_chart(digest: Digest) -> str:
    axes = _axes(3.0, "step", "loss")
    if points := digest.loss.points:
        steps, means, lows, highs = zip(*points, strict=True)
        if lows != highs:
            axes.fill_between(steps, lows, highs, color=SERIES[0], alpha=0.2, linewidth=0)
        axes.plot(steps, means, color=SERIES[0], linewidth=1.5, marker="o" if len(points) == 1 else None)
    if points := digest.val_loss.points:
        steps, means, _, _ = zip(*points, strict=True)
        axes.plot(steps, means, color=SERIES[1], marker="o" if len(points) < 60 else None, markersize=5)
    return _svg(axes, "loss")


@_own_style()
def overlaid_losses(digests: Sequence[Digest]) -> str:
    """Draw all jobs' losses. Earlier curves are wider, since jobs that learn the same lie on top of each other."""
    axes = _axes(3.4, "step", "training loss")
    for number, digest in enumerate(digests):
        if points := digest.loss.points:
            steps, means, _, _ = zip(*points, strict=True)
            width = 1 + min(4, len(digests)) * (1 - (number + 1) / len(digests))
            marker = "o" if len(points) == 1 else None
            axes.plot(steps, means, color=SERIES[number % len(SERIES)], linewidth=width, marker=marker)
    return _svg(axes, "losses")


@_own_style()
def timeline_chart(step: TracedStep, ranks: Sequence[int]) -> str:
    axes = _axes(0.7 + min(0.42 * len(ranks), 1 + 0.2 * len(ranks)), "milliseconds", "worker")
    end = max(worker.spans[-1].end for worker in step.workers) - step.start
    for kind, (colour, _) in KINDS.items():
        boxes = [
            [(x * 1000, row + y) for x, y in ((left, -0.38), (right, -0.38), (right, 0.38), (left, 0.38))]
            for row, rank in enumerate(ranks)
            for left, right in _extents(step, rank, kind)
        ]
        axes.add_collection(PolyCollection(boxes, facecolors=colour, edgecolors="white", linewidths=0.4))
    axes.set(xlim=(0, end * 1000), ylim=(len(ranks) - 0.5, -0.5))
    axes.set_yticks(range(len(ranks)), map(str, ranks))
    axes.xaxis.set_major_locator(MaxNLocator(10))
    axes.grid(False)
    return _svg(axes, "timeline")


def _extents(step: TracedStep, rank: int, kind: str) -> list[tuple[float, float]]:
    spans = step.workers[rank].spans
    if kind == WAIT:  # drawn first, under all else; before it, the worker may still be at the step before
        return [(max(0.0, spans[0].start - step.start), spans[-1].end - step.start)]
    return [(span.start - step.start, span.end - step.start) for span in spans if span.kind == kind]


def _axes(height: float, x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(_WIDTH, height)).add_axes((0.07, 0.5 / height, 0.91, 1 - 0.58 / height))
    axes.set_xlabel(x_label, color=_TEXT)
    axes.set_ylabel(y_label, color=_TEXT)
    axes.tick_params(colors=_TEXT, length=0)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_major_locator(MaxNLocator(5))
    axes.grid(color="#e6e9ec")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    return axes


def _svg(axes: Axes, name: str) -> str:
    figure, text = axes.figure, io.StringIO()
    assert isinstance(figure, Figure)
    matplotlib.rcParams["svg.hashsalt"] = name
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])  # two charts would repeat these
