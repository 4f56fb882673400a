"""Listens to a job's events."""

import shlex

from stagewise.errors import printable
from stagewise.messages import events, protocol
from stagewise.report import doctor, terminal
from stagewise.report.plan import describe_plan, pinning_overrides, prediction
from stagewise.report.run import RunReport, record_unattended
from stagewise.storage.result import RunResult


class Reporter:
    """Shows each event on the terminal. Where this process coordinates the run, it also keeps the run's files."""

    def __init__(self) -> None:
        self.result: RunResult | None = None  # once a run has ended here, with all that was recorded of it
        self._run: RunReport | None = None
        self._warned: set[str] = set()
        self._held: list[events.Event | protocol.Report | protocol.Output] = []  # of a tentative run, from its start

    def handle(self, event: events.Event | protocol.Report | protocol.Output) -> None:
        match event:
            case protocol.Note(text):
                self._note(text)
            case protocol.Warn(text, once):
                if not (once and text in self._warned):
                    self._warn(text)
            case protocol.Caveat(text):
                if text not in self._warned:
                    self._warn(text)
                    self._keep(event)
            case protocol.Streamed(text):
                terminal.say(printable(text), end="")
            case protocol.Phase(text):
                self._note(f"{text} ...")
            case events.Error(text):
                terminal.complain(text)
            case events.CutMeasured(planner, plan, machines):
                expected, pinned = prediction(planner, planner.forecast(plan, machines)), pinning_overrides(plan)
                self._note(f"Predicted: {expected}. To skip the measuring next time: {shlex.join(pinned)}")
            case events.PlanRequested(planner, plan, machines, basis, total_steps):
                self._note(describe_plan(planner, plan, machines, basis, total_steps))
            case events.NetworkChecked(workers, links, failures):
                self._note(doctor.worker_table(workers))
                self._note(doctor.link_table(links, failures))
            case events.RunAbandoned(result):
                record_unattended(result)
            case events.RunStarted(run_dir, spec, command, tentative=False):
                self._run = RunReport(run_dir, spec, command)
            case events.RunStarted():
                self._held = [event]
            case events.RunAccepted():
                (started, *later), self._held = self._held, []
                assert isinstance(started, events.RunStarted)
                self._run = RunReport(started.run_dir, started.spec, started.command)
                for held_event in later:
                    self._run.record(held_event)
            case events.RunEnded(result) if self._held:
                self.result = result
                if result.error:
                    terminal.complain(result.error)
            case events.RunEnded(result, resume_command, outputs) if self._run:
                self.result = self._run.finish(result, resume_command, outputs)
            case events.Restarting(_, text) | events.ModelRecut(text):
                self._warn(text)
                self._keep(event)
            case _:
                self._keep(event)

    def _keep(self, event: events.Event | protocol.Report | protocol.Output) -> None:
        if self._run:
            self._run.record(event)
        elif self._held:
            self._held.append(event)

    def _note(self, text: str) -> None:
        terminal.say(text)
        self._keep(events.Detail(text))

    def _warn(self, text: str) -> None:
        self._warned.add(text)
        terminal.warn(text)
        self._keep(events.Detail(f"warning: {text}"))
