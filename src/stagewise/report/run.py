"""Everything that one run tells its user, on the terminal and in its directory."""

import contextlib
import dataclasses
import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stagewise.config.schema import Spec
from stagewise.errors import counted, shown_path
from stagewise.messages import events, protocol
from stagewise.report import terminal
from stagewise.report.digest import Digest, further_numbers
from stagewise.report.hosts import HostStates
from stagewise.report.layout import Layout
from stagewise.report.live import LiveWriter
from stagewise.report.page import Live, RunPage
from stagewise.report.records import RecordFile
from stagewise.report.samples import Sample, for_terminal
from stagewise.report.scored import counts_tokens, shown_data, shown_weights
from stagewise.report.steps import TracedStep, TracedSteps
from stagewise.report.trace import write_trace
from stagewise.report.usage import Usage
from stagewise.report.verdict import Outage, judge
from stagewise.storage.files import write_json
from stagewise.storage.result import SCORED, RunResult
from stagewise.storage.run_directory import BEST_WEIGHTS, LOGS, METRICS, PAGE, SAMPLES, SUMMARY, TRACE, WORKERS

_MOST_SHOWN = 12


class RunReport:
    """Keeps one run's log, records, progress bar and page, and writes its summary and trace at the end."""

    def __init__(self, run_dir: Path, spec: Spec, command: Sequence[str]) -> None:
        self.run_dir = run_dir
        self._logs = run_dir / LOGS
        self._logs.mkdir(parents=True, exist_ok=True)
        (run_dir / SUMMARY).unlink(missing_ok=True)
        self.metrics = RecordFile(run_dir / METRICS)
        self._samples = RecordFile(run_dir / SAMPLES) if (run_dir / SAMPLES).exists() else None
        self._digest, self._hosts = Digest(run_dir), HostStates()
        self._live: LiveWriter | None = None
        self.figures: dict[int, dict[str, Any]] = {}  # each worker's latest
        self.caveats: list[str] = []
        self._page = RunPage(spec=spec, command=command)
        self._traced = TracedSteps()
        self._last_step = 0
        self._outages: list[Outage] = []
        self._training_since: float | None = None
        self._progress: terminal.ProgressView | None = None

    def record(self, event: events.Event | protocol.Report | protocol.Output) -> None:
        page = self._page
        self._hosts.record(event)
        match event:
            case protocol.StepDone(record):
                self._step(record)
            case protocol.Evaluated(record):
                self._evaluation(record)
            case protocol.Sampled(samples):
                self._add_samples(samples)
            case protocol.Traced(step, timeline, figures):
                self._traced.add(event.rank or 0, step, timeline)
                self.figures[event.rank or 0] = figures
            case protocol.Output(output):
                self._append(f"worker-{event.rank or 0}.log", output)
            case protocol.Caveat(text):
                self.caveats.append(text)
            case events.Detail(text):
                self.log(text)
            case events.WorkersPlaced(planner, plan, workers):
                page.spec, page.layout = planner.spec, page.layout or Layout(planner, plan, workers)
            case events.AttemptBegan(step, evaluated):
                for file in self._record_files():
                    file.rewind(step, evaluated)
                self._digest, self._last_step = Digest(self.run_dir), step
            case events.WorkersConnected(workers):
                self._traced.expect(len(workers))
                page.layout = page.layout and dataclasses.replace(page.layout, workers=workers)
                write_json(self.run_dir / WORKERS, workers)
            case events.TrainingBegan(total_steps):
                self._training_since = self._training_since or time.monotonic()
                self._progress = self._progress or terminal.ProgressView(total_steps)
                self._live = self._live or LiveWriter(self._write_live_page)
            case events.CheckpointComing():
                for file in self._record_files():
                    file.sync()
            case events.Restarting(cause):
                page.restarts.append((self._last_step, cause))
            case events.ModelRecut(text):  # what was measured of the old workers no longer holds
                page.recuts.append((self._last_step, text, page.layout))
                page.layout, self._traced = None, TracedSteps()
                self.figures.clear()
            case events.LinkReturned(link, seconds) if self._training_since:
                self._outages.append(Outage(link, seconds, self._last_step))
            case events.WorkersDone(figures):
                self.figures.update(figures)

    def _record_files(self) -> list[RecordFile]:
        return [file for file in (self.metrics, self._samples) if file]

    def note(self, text: str) -> None:
        terminal.say(text)
        self.log(text)

    def log(self, text: str) -> None:
        """Add a line to logs/run.log, without showing it."""
        self._append("run.log", f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode(errors="replace"))

    def _append(self, name: str, content: bytes) -> None:
        # A full disk is reported elsewhere.
        with contextlib.suppress(OSError), (self._logs / name).open("ab") as stream:
            stream.write(content)

    def _step(self, record: dict[str, Any]) -> None:
        self.metrics.add(record)
        self._last_step = record["step"]
        if self._progress:
            further, tokens = _further(record), record.get("tokens", 0)
            self._progress.step(record["step"], record["loss"], record["samples"], record["seconds"], further, tokens)

    def _evaluation(self, record: dict[str, Any]) -> None:
        self.metrics.add(record)
        accuracy = f"  val_accuracy {record['val_accuracy']:.2%}" if "val_accuracy" in record else ""
        accuracy += " of tokens" if accuracy and counts_tokens(self._page.spec, record) else ""
        scores, scored = f"val_loss {record['val_loss']:.4f}{accuracy}{_further(record)}", record[SCORED]
        if self._page.spec and self._page.spec.action_traits.scores:
            self.note(f"{scores}\n  weights: {shown_weights(scored)}\n  data: {shown_data(scored)}")
        else:
            self.note(f"step {record['step']}  {scores}  on {shown_data(scored)}")

    def _add_samples(self, samples: list[Sample]) -> None:
        self._samples = self._samples or RecordFile(self.run_dir / SAMPLES)
        for sample in samples:
            self._samples.add(sample)
        is_training = self._page.spec and self._page.spec.action_traits.trains
        terminal.say(for_terminal(samples, f"step {samples[0]['step']}  " if is_training else ""))

    def _write_live_page(self) -> None:
        """Write the page from what has been recorded so far. Another thread calls this, so it works on copies."""
        assert self._progress
        digest, page = self._digest.read_on(), dataclasses.replace(self._page)
        totals = {"steps": self._last_step, "restarts": len(page.restarts), **digest.totals}
        result = RunResult(self.run_dir, "running", caveats=list(self.caveats), workers=self._workers(), **totals)
        page.write(result, digest, live=Live(self._progress.total, self._progress.seconds_left, self._hosts.rows()))

    def _workers(self) -> list[dict[str, Any]]:
        return [{"rank": rank, **figures} for rank, figures in sorted(self.figures.copy().items())]

    def finish(self, result: RunResult, resume_command: str | None, outputs: str | None = None) -> RunResult:
        if self._progress:
            self._progress.close()
        if self._live:
            self._live.close()
        for file in self._record_files():
            file.close()
        digest, steps, page = self._digest.read_on(), self._traced.aligned(), self._page
        result = dataclasses.replace(result, caveats=self.caveats, workers=self._workers(), **digest.totals)
        if steps and (layout := page.layout):
            _write(self.run_dir / TRACE, lambda: self._add_timings(result, steps, layout))
        wants_page = result.status == "failed" or bool(page.spec and page.spec.action_traits.trains)
        has_page = wants_page and _write(self.run_dir / PAGE, lambda: page.write(result, digest, resume_command))
        _write(self.run_dir / SUMMARY, result.write)
        self._show_ending(result, has_page, resume_command, outputs)
        return result

    def _add_timings(self, result: RunResult, steps: list[TracedStep], layout: Layout) -> None:
        usage = self._page.usage = Usage(steps)
        seconds = time.monotonic() - self._training_since if self._training_since else 0.0
        result.verdict, result.suggestion = judge(layout, usage, self._outages, seconds)
        for figures in result.workers:
            if layout.devices_of(figures["rank"]) != "cpu":  # the process may wait while its GPU works
                figures["busy_fraction"] = round(min(1.0, usage.computing(figures["rank"]) / usage.period), 4)
        write_trace(self.run_dir, steps, layout)

    def _show_ending(self, result: RunResult, has_page: bool, resume_command: str | None, outputs: str | None) -> None:
        if result.status == "failed":
            terminal.complain(result.error)
            self.log(f"error: {result.error}")
        elif result.status == "interrupted":
            self.note(f"Interrupted by {result.signal} after {outputs or counted(result.steps, 'step')}.")
        elif result.samples_per_second:
            tokens = f" and {result.tokens_per_second:,.0f} tokens/s" if result.tokens_per_second else ""
            self.note(
                f"Completed {counted(result.steps, 'step')} at {result.samples_per_second:,.1f} samples/s{tokens}; "
                f"final loss {result.final_loss:.4f}. Results are in {shown_path(self.run_dir)}"
            )
        else:
            self.note(f"Completed. Results are in {shown_path(self.run_dir)}")
        if result.ok and (best := result.best_evaluation) and best["step"] != result.steps:
            self.note(f"The best evaluation was at step {best['step']}. Its weights are in {BEST_WEIGHTS}/.")
        if result.suggestion and result.ok:
            self.note(f"{result.verdict}\nTry: {shlex.join(result.suggestion)}")
        if result.steps and has_page:
            self.note(f"Report: {shown_path(self.run_dir / PAGE)}")
        if outputs:
            self.note(f"{shown_path(self.run_dir)} keeps {outputs}. To go on from there:\n  {resume_command}")
        elif resume_command:
            self.note(f"To go on from the last checkpoint:\n  {resume_command}")


def _further(record: dict[str, Any]) -> str:
    return "".join(f"  {name} {value:.4g}" for name, value in list(further_numbers(record).items())[:_MOST_SHOWN])


def record_unattended(result: RunResult) -> None:
    """Write the page and the summary of a run whose coordinator never started, or was killed."""
    _write(result.run_dir / PAGE, lambda: RunPage().write(result, Digest(result.run_dir).read_on()))
    result.write()


def _write(path: Path, write: Callable[[], None]) -> bool:
    """Call `write`, and return whether it worked. Trouble with one file only warns, so the others get written."""
    try:
        write()
    except Exception as error:
        terminal.warn(f"{path} cannot be written: {getattr(error, 'strerror', None) or repr(error)}.")
        with contextlib.suppress(OSError):
            path.unlink()  # it is cut short, or tells of an earlier part of the run
        return False
    return True
