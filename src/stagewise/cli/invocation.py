"""The jobs of one command: a single run, or a sweep."""

import os
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from stagewise.cli.launch import await_queued, exit_status, is_unused, launch, refuse
from stagewise.cluster.job import Job
from stagewise.cluster.takeover import move_aside, write_hydra_files
from stagewise.config.from_run import refuse_untyped
from stagewise.config.recipe import as_typed
from stagewise.config.spec import read_config
from stagewise.errors import StagewiseError, shown_path
from stagewise.report.page import write_sweep_page
from stagewise.report.sweep import SweepJob, show_sweep, write_sweep
from stagewise.report.terminal import say
from stagewise.storage.result import RunResult
from stagewise.storage.run_directory import LOCK, PAGE, SUMMARY, SWEEP_TABLE

_SWEEP_CONFIG = "multirun.yaml"


class Invocation:
    """Runs the jobs of one command line, one after another, and ends with the sweep's table and the exit status."""

    def __init__(self, program: list[str], directory: Path) -> None:
        self._program, self._directory = program, directory
        self._jobs: list[SweepJob] = []
        self._queued: list[SweepJob] = []
        self._sweep: _SweepDirectory | None = None
        self._writes_table = True

    def run(self, config: DictConfig, hydra: Any, hydra_files: dict[Path, str]) -> float:
        """Run one job, as Hydra's task function. A failed job raises nothing, so that a sweep goes on."""
        os.chdir(self._directory)
        if any(job.result.status == "interrupted" for job in self._jobs):
            raise SystemExit(self.finish())
        run_dir = Path(hydra.runtime.output_dir)
        overrides = as_typed([str(word) for word in OmegaConf.to_container(hydra.overrides.task) or ()])  # unresolved
        if hydra.mode == RunMode.MULTIRUN and not self._sweep:
            self._sweep = _SweepDirectory(Path(hydra.sweep.dir).absolute(), hydra_files)
        job = SweepJob(len(self._jobs), overrides, RunResult(run_dir, "failed"))
        self._jobs.append(job)
        files = {os.path.relpath(path, run_dir): text for path, text in hydra_files.items()}
        try:
            job.result = self._launch(config, job, files)
        except StagewiseError as error:
            job.result = refuse(run_dir, error, is_unused(run_dir), files)
        # A sweeper that searches needs each result before it can choose the next job.
        if not str(hydra.sweeper._target_).endswith("BasicSweeper"):
            self._await_queued()
        self._write_table()
        return job.result.objective

    def _launch(self, config: DictConfig, job: SweepJob, hydra_files: dict[str, str]) -> RunResult:
        refuse_untyped(config, job.overrides)
        (spec, for_recipe), run_dir = read_config(config), job.result.run_dir
        command, number = (*self._program, *job.overrides), job.number if self._sweep else None
        result = launch(Job(spec, run_dir, command, number, hydra_files=hydra_files, config=for_recipe))
        self._writes_table = self._writes_table and not result.elsewhere
        if result.status == "submitted" and spec.topology.wait:
            self._queued.append(job)
        return result

    def _await_queued(self) -> None:
        if self._queued:
            results = await_queued([job.result.run_dir for job in self._queued])
            for job, result in zip(self._queued, results, strict=True):
                job.result = result
            self._queued = []

    def _write_table(self) -> Path | None:
        """Write a sweep's table, and return its directory if it was written."""
        if self._sweep and self._writes_table and self._sweep.take_over(self._jobs):
            write_sweep(self._sweep.path, self._jobs)
            return self._sweep.path
        return None

    def finish(self) -> int:
        """Wait for queued jobs, report a sweep, and return the exit status."""
        self._await_queued()
        if self._sweep and self._writes_table:
            show_sweep(self._jobs)
        if directory := self._write_table():
            write_sweep_page(directory, self._jobs, self._program)
            say(f"Also in {shown_path(directory / SWEEP_TABLE)}, and with the curves in {PAGE} beside it.")
        return exit_status([job.result for job in self._jobs])


class _SweepDirectory:
    """A sweep's directory, in which an earlier sweep keeps its table until one of the new jobs has started."""

    def __init__(self, path: Path, hydra_files: dict[Path, str]) -> None:
        if (path / SUMMARY).exists() or (path / LOCK).exists():
            raise StagewiseError(f"hydra.sweep.dir={shown_path(path)} holds a single run. Choose another.")
        self.path, self._is_taken_over = path, False
        self._config = hydra_files.pop(path / _SWEEP_CONFIG, None)

    def take_over(self, jobs: list[SweepJob]) -> bool:
        if self._is_taken_over:
            return True
        if (self.path / SWEEP_TABLE).exists():
            if not any(job.result.ok or job.result.steps for job in jobs):
                return False
            move_aside(self.path, (SWEEP_TABLE, PAGE, _SWEEP_CONFIG))
        if self._config:
            write_hydra_files(self.path, {_SWEEP_CONFIG: self._config})
        self._is_taken_over = True
        return True
