"""report.html, for a run and for a sweep: one file with no script, which loads nothing."""

import functools
import json
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import yaml

from stagewise.config.schema import Spec
from stagewise.errors import counted, in_bytes, in_time, printable
from stagewise.report import charts
from stagewise.report.colours import KINDS, SERIES
from stagewise.report.digest import Digest
from stagewise.report.hosts import HostRow
from stagewise.report.layout import Layout
from stagewise.report.live import PAUSE_SECONDS
from stagewise.report.samples import shown_answer, shown_prompt, shown_scores
from stagewise.report.scored import counts_tokens, shown_data
from stagewise.report.sweep import Ranking, SweepJob, shared_overrides
from stagewise.report.usage import Usage
from stagewise.storage.result import RunResult
from stagewise.storage.run_directory import PAGE
from stagewise.version import VERSION

_MOST_TIMELINE_ROWS = 64


class Live(NamedTuple):
    """What only the page of a run that is still going shows."""

    total_steps: int | None
    seconds_left: float | None
    hosts: Sequence[HostRow]


@dataclass
class RunPage:
    """The content of a run's report.html, filled in as the run goes. One that fails early has little but its error."""

    spec: Spec | None = None
    command: Sequence[str] = ()
    layout: Layout | None = None
    usage: Usage | None = None
    restarts: list[tuple[int, str]] = field(default_factory=list)  # the step before each, and its cause
    recuts: list[tuple[int, str, Layout | None]] = field(default_factory=list)  # likewise, with the cut until then

    def write(
        self, result: RunResult, digest: Digest, resume_command: str | None = None, live: Live | None = None
    ) -> None:
        step = self.usage and self.usage.typical
        ranks = range(min(len(step.workers), _MOST_TIMELINE_ROWS)) if step else range(0)
        config = self.spec and not live and json.loads(json.dumps(self.spec.plain()))
        if config:  # this is made by the run, and would bury the rest
            del config["reusable"]
        of_tokens = counts_tokens(self.spec, result.last_evaluation or {})
        _render(
            result.run_dir,
            "run.html",
            result=result,
            page=self,
            live=live,
            now=time.strftime("%H:%M:%S %Z on %d %B"),
            digest=digest,
            accuracy="token accuracy" if of_tokens else "accuracy",
            figures={worker["rank"]: worker for worker in result.workers},
            resume_command=resume_command,
            loss_chart=charts.curve_chart(digest.curves.get("loss"), digest.curves.get("val_loss"), charts.WIDE, 250),
            further_charts=_further_charts(digest),
            timeline_chart=charts.timeline_chart(step, ranks) if step else None,
            timeline_rows=len(ranks),
            kinds_used={span.kind for worker in step.workers for span in worker.spans} if step else set(),
            config=config and yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
        )


def _further_charts(digest: Digest) -> dict[str, charts.Chart | None]:
    """Return a chart for each other number that has a course. A step's number shares it with its `val_` twin."""
    curves, found = digest.curves, {}
    for name in dict.fromkeys(key.removeprefix("val_").removeprefix("train_") for key in curves):
        pair = curves.get(name) or curves.get(f"train_{name}"), curves.get(f"val_{name}")
        if name != "loss" and any(curve and len(curve.points) > 1 for curve in pair):
            found[name] = charts.curve_chart(*pair, charts.NARROW, 170)
    return found


def write_sweep_page(directory: Path, jobs: list[SweepJob], program: Sequence[str]) -> None:
    digests = [Digest(job.result.run_dir).read_on() for job in jobs]
    timed = [job for job in jobs if job.result.status == "completed" and job.result.samples_per_second]
    pages = {job.number: page for job in jobs if (page := job.result.run_dir / PAGE).exists()}
    _render(
        directory,
        "sweep.html",
        jobs=jobs,
        program=list(program),
        shared=shared_overrides(jobs),
        fastest=max(timed, key=lambda job: job.result.samples_per_second or 0, default=None),
        ranking=Ranking(jobs),
        links={number: page.relative_to(directory) for number, page in pages.items() if page.is_relative_to(directory)},
        loss_chart=charts.overlaid_losses(digests),
    )


def _render(directory: Path, template: str, **values: Any) -> None:
    text = _templates().get_template(template).render(name=directory.name, **values)
    draft = directory / f".{PAGE}.draft"  # a browser that reloads must never get half a page
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(directory / PAGE)
    finally:
        draft.unlink(missing_ok=True)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("stagewise.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(KINDS=KINDS, SERIES=SERIES, PAUSE_SECONDS=PAUSE_SECONDS, VERSION=VERSION)
    templates.filters.update(
        bytes=in_bytes,
        counted=counted,
        in_time=in_time,
        printable=printable,
        shell=shlex.join,
        shown_answer=shown_answer,
        shown_prompt=shown_prompt,
        shown_scores=shown_scores,
        shown_data=shown_data,
        styled=lambda value, style: "\N{EN DASH}" if value is None else format(value, style),
    )
    return templates
