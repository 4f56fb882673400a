"""The calls of each tracker's library. All that the libraries would collect or send of their own accord is off."""

import itertools
import json
import os
import re
import secrets
import shlex
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Protocol

from stagewise.config.keys import flat_keys
from stagewise.errors import shown_path

Record = dict[str, Any]
_MLFLOW_STATUS = {"completed": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}


class Say(Protocol):
    def __call__(self, text: str, is_trouble: bool = False) -> None: ...


class Service(Protocol):
    """A run of a tracker. Given an `id`, it goes on with that run."""

    id: str

    def add_records(self, records: list[Record]) -> None: ...

    def add_samples(self, step: int, samples: list[Record]) -> None: ...

    def finish(self, status: str) -> None: ...


def _numbers(record: Record) -> dict[str, float]:
    numbers = {key: float(value) for key, value in record.items() if isinstance(value, int | float)}
    if "loss" in record:
        numbers["samples_per_second"] = record["samples"] / max(record["seconds"], 1e-9)
    return {key: value for key, value in numbers.items() if key not in ("step", "time", "samples", "seconds")}


class WandBRun:
    def __init__(
        self,
        id: str | None,
        folder: Path,
        config: Record,
        say: Say,
        project: Any,
        entity: Any,
        name: str,
        offline: bool,
    ) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        self.id, self._table = id or secrets.token_hex(6), wandb.Table

        def begin(mode: Literal["offline"] | None) -> Any:
            settings = wandb.Settings(
                console="off",
                silent=True,
                disable_git=True,
                disable_code=True,
                save_code=False,
                sagemaker_disable=True,
                x_save_requirements=False,
                x_disable_meta=True,
                x_disable_machine_info=True,
                x_disable_stats=True,  # these would also ask a cloud's metadata server
            )
            names = {"project": str(project or os.environ.get("WANDB_PROJECT", "stagewise")), "entity": entity}
            return wandb.init(
                **names, name=name, id=self.id, resume="allow", dir=folder, config=config, mode=mode, settings=settings
            )

        try:
            self._run = begin("offline" if offline else None)
        except wandb.Error:
            traceback.print_exc()
            say("could not log in or reach its server, so it works offline. `wandb login` logs in", True)
            self._run = begin("offline")
        self._run.define_metric("*", step_metric="step")
        if self._run.offline:
            files = shlex.quote(shown_path(Path(self._run.dir).parent))
            say(f"W&B is offline. To upload this run later: wandb sync {files}")
        elif self._run.url:
            say(f"W&B: {self._run.url}")

    def add_records(self, records: list[Record]) -> None:
        for record in records:
            self._run.log({**_numbers(record), "step": record["step"]})

    def add_samples(self, step: int, samples: list[Record]) -> None:
        columns = list(dict.fromkeys(itertools.chain(*samples)))
        rows = [[_cell(key, sample.get(key)) for key in columns] for sample in samples]
        self._run.log({"samples": self._table(columns, rows), "step": step})

    def finish(self, status: str) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code=int(status != "completed"))


def _cell(key: str, value: Any) -> Any:
    """Return a value for a table, whose columns have one type each."""
    return json.dumps(value, ensure_ascii=False) if key == "prompt" and not isinstance(value, str) else value


class MLflowRun:
    def __init__(
        self, id: str | None, folder: Path, config: Record, say: Say, tracking_uri: Any, experiment: Any, name: str
    ) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        import mlflow

        client = self._client = mlflow.MlflowClient(tracking_uri)
        self._entities = mlflow.entities
        title = str(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "stagewise"))
        if id:
            self.id = id
            client.update_run(id, status="RUNNING")
            return
        found = client.get_experiment_by_name(title)
        self.id = client.create_run(
            found.experiment_id if found else client.create_experiment(title), run_name=name
        ).info.run_id
        given = {_mlflow_key(key): str(value) for key, value in flat_keys(config) if value not in (None, [], {})}
        client.log_batch(self.id, params=list(itertools.starmap(self._entities.Param, given.items())))
        say(f"MLflow: run {self.id} of the experiment {title}")

    def add_records(self, records: list[Record]) -> None:
        metrics = [
            self._entities.Metric(_mlflow_key(key), value, round(record["time"] * 1000), record["step"])
            for record in records
            for key, value in _numbers(record).items()
        ]
        self._client.log_batch(self.id, metrics=metrics)

    def add_samples(self, step: int, samples: list[Record]) -> None:
        self._client.log_text(self.id, json.dumps(samples, ensure_ascii=False, indent=1), f"samples/{step:08}.json")

    def finish(self, status: str) -> None:
        self._client.set_terminated(self.id, _MLFLOW_STATUS[status])


def _mlflow_key(key: str) -> str:
    return re.sub(r"[^\w.\- ]", "_", key)[:250]


SERVICES: dict[str, Callable[..., Service]] = {"wandb": WandBRun, "mlflow": MLflowRun}
