"""The callbacks for W&B and MLflow. They pass the run's records to a process of its own, and never wait for it.

In worker 0, a tracker's library could hang or crash it, and its threads would draw from the seeded random generators.
"""

import contextlib
import importlib.util
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any

from stagewise.callbacks.base import Callback, Run
from stagewise.config.schema import Seconds
from stagewise.config.typed import convert
from stagewise.errors import StagewiseError, shown_path
from stagewise.storage.run_directory import LOGS, METRICS, TRACKERS

# The other sections describe machines and accounts, and may hold a password.
_SENT_SECTIONS = (
    *("action", "seed", "model", "adapter", "objective", "data", "optimizer", "lr_scheduler", "trainer"),
    *("partition", "schedule"),
)


class _Tracker(Callback):
    _library: str

    def __init__(self, samples: bool, wait: float, **options: Any) -> None:
        self._sends_samples: bool = convert(bool, samples, "samples")
        self._wait: float = convert(Seconds, wait, "wait")
        self._options = options
        self._unsent, self._unread = bytearray(), b""
        self._process: subprocess.Popen[bytes] | None = None

    def on_start(self, run: Run) -> None:
        found = importlib.util.find_spec(self._library)
        if not (found and found.origin):  # a mere folder of that name has no origin
            raise StagewiseError(
                f"{self._library} is not installed. Run `pip install 'stagewise[{self._library}]'` "
                f"(in a checkout: pip install -e '.[{self._library}]')."
            )
        self._log = run.directory / LOGS / f"{self._library}.log"
        try:
            self._process = self._start_process()
        except OSError as error:
            run.warn(self._trouble(f"could not start: {error}"))
        start = {
            "library": self._library,
            "folder": str((run.directory / TRACKERS).resolve()),
            "wait": self._wait,
            "options": self._options | {"name": str(self._options["name"] or run.directory.resolve().name)},
            "config": {key: run.config[key] for key in _SENT_SECTIONS},
        }
        self._send(run, "start", start)

    def _start_process(self) -> subprocess.Popen[bytes]:
        """Start it in a session of its own, so that it can still send what it has when worker 0 is killed."""
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stagewise.callbacks.tracker_process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        assert process.stdin and process.stdout
        self._input, self._output = process.stdin, process.stdout
        for pipe in (self._input, self._output):
            os.set_blocking(pipe.fileno(), False)
        return process

    def on_step(self, run: Run, record: dict[str, Any]) -> None:
        self._send(run, "step", record | {"time": time.time()})

    def on_evaluation(self, run: Run, record: dict[str, Any]) -> None:
        self._send(run, "evaluation", record | {"time": time.time()})

    def on_samples(self, run: Run, samples: list[dict[str, Any]]) -> None:
        if self._sends_samples:
            self._send(run, "samples", {"step": run.step, "samples": samples})

    def on_end(self, run: Run, status: str) -> None:
        self._send(run, "end", {"status": status})
        deadline = time.monotonic() + self._wait
        while self._process and (left := deadline - time.monotonic()) > 0:
            select.select([self._output], [self._input] if self._unsent else [], [], min(left, 0.1))
            self._exchange(run)
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            run.warn(self._trouble(f"did not finish within {self._wait:g} s (callbacks.{self._library}.wait)"))

    def _send(self, run: Run, kind: str, content: dict[str, Any]) -> None:
        if self._process:
            self._unsent += json.dumps([kind, content], default=str).encode() + b"\n"
            self._exchange(run)

    def _exchange(self, run: Run) -> None:
        """Write what the pipe takes at once, and pass on what the process has said."""
        assert self._process
        status = self._process.poll()
        with contextlib.suppress(BrokenPipeError):
            del self._unsent[: self._input.write(self._unsent) or 0]
        *lines, self._unread = (self._unread + (self._output.read() or b"")).split(b"\n")
        for is_trouble, text in map(json.loads, lines):
            if is_trouble:
                run.warn(self._trouble(text))
            else:
                run.note(text)
        if status is not None:
            self._process = None
        if status:
            run.warn(self._trouble(f"ended with status {status}"))

    def _trouble(self, what: str) -> str:
        return (
            f"The tracker {self._library} {what.rstrip('.')}. The run does not depend on it, and {METRICS} has every "
            f"number. See {shown_path(self._log)}."
        )


class WandB(_Tracker):
    """Sends the run to Weights & Biases. conf/callbacks/wandb.yaml explains the arguments."""

    _library = "wandb"

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        offline: bool = False,
        samples: bool = False,
        wait: float = 20,
    ) -> None:
        super().__init__(
            samples, wait, project=project, entity=entity, name=name, offline=convert(bool, offline, "offline")
        )


class MLflow(_Tracker):
    """Sends the run to MLflow. conf/callbacks/mlflow.yaml explains the arguments."""

    _library = "mlflow"

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        samples: bool = False,
        wait: float = 20,
    ) -> None:
        super().__init__(samples, wait, tracking_uri=tracking_uri, experiment=experiment, name=name)
