"""report.html, for a run and for a sweep: one file with no script, which loads nothing."""

import functools
import importlib
import json
import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import jinja2
import yaml

from stagewise.config.schema import Spec
from stagewise.errors import counted, in_bytes
from stagewise.report.colours import KINDS, SERIES
from stagewise.report.layout import Layout
from stagewise.report.metrics import Digest
from stagewise.report.scored import shown_data
from stagewise.report.sweep import Ranking, SweepJob, shared_overrides
from stagewise.report.usage import Usage
from stagewise.storage.result import RunResult
from stagewise.storage.run_directory import PAGE
from stagewise.version import VERSION

_MOST_TIMELINE_ROWS = 64


@dataclass
class RunPage:
    """The content of a run's report.html, filled in as the run goes. One that fails early has little but its error."""

    spec: Spec | None = None
    command: Sequence[str] = ()
    layout: Layout | None = None
    usage: Usage | None = None
    restarts: list[tuple[int, str]] = field(default_factory=list)  # the step before each, and its cause
    recuts: list[tuple[int, str, Layout | None]] = field(default_factory=list)  # likewise, with the cut until then

    def write(self, result: RunResult, digest: Digest, resume_command: str | None = None) -> None:
        step = self.usage and self.usage.typical
        ranks = range(min(len(step.workers), _MOST_TIMELINE_ROWS)) if step else range(0)
        config = self.spec and json.loads(json.dumps(self.spec.plain()))
        if config:  # these two are made by the run, and would bury the rest
            del config["reusable"]
        _render(
            result.run_dir,
            "run.html",
            result=result,
            page=self,
            further=digest.further,
            figures={worker["rank"]: worker for worker in result.workers},
            resume_command=resume_command,
            loss_chart=_charts().loss_chart(digest) if digest.loss.points or digest.val_loss.points else None,
            timeline_chart=_charts().timeline_chart(step, ranks) if step else None,
            timeline_rows=len(ranks),
            kinds_used={span.kind for worker in step.workers for span in worker.spans} if step else set(),
            config=config and yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
        )


def write_sweep_page(directory: Path, jobs: list[SweepJob], program: Sequence[str]) -> None:
    digests = [Digest(job.result.run_dir) for job in jobs]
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
        loss_chart=_charts().overlaid_losses(digests) if any(digest.loss.points for digest in digests) else None,
    )


def _charts() -> ModuleType:
    """Import the charts only now, and quietly: matplotlib is slow to load, and logs about its caches."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    return importlib.import_module("stagewise.report.charts")


def _render(directory: Path, template: str, **values: Any) -> None:
    text = _templates().get_template(template).render(name=directory.name, **values)
    (directory / PAGE).write_text(text, encoding="utf-8", errors="replace")


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("stagewise.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(KINDS=KINDS, SERIES=SERIES, VERSION=VERSION)
    templates.filters.update(
        bytes=in_bytes,
        counted=counted,
        shell=shlex.join,
        shown_data=shown_data,
        styled=lambda value, style: "\N{EN DASH}" if value is None else format(value, style),
    )
    return templates
