"""The Python API of stagewise."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from stagewise.cli.launch import launch
from stagewise.cluster.job import Job
from stagewise.cluster.provenance import stored_main_objects
from stagewise.config.actions import Scope
from stagewise.config.instantiate import all_targets, locate
from stagewise.config.resolvers import new_run_dir
from stagewise.config.schema import Spec
from stagewise.config.spec import make_spec, read_config
from stagewise.errors import StagewiseError
from stagewise.storage.result import RunResult

if TYPE_CHECKING:
    from torch import nn


def train(cfg: DictConfig | Mapping[str, Any], run_dir: str | Path | None = None) -> RunResult:
    """Do what the command line does with this config. Raise StagewiseError if the run fails."""
    spec, for_recipe = read_config(cfg)
    if spec.action_traits.scope is Scope.SERVER:
        raise StagewiseError("action=serve is for the command line: run `stagewise action=serve`.")
    directory = Path(run_dir or _configured_run_dir(cfg) or new_run_dir("outputs", spec.topology.kind)).absolute()
    hydra_files: dict[str, str] | None = None if HydraConfig.initialized() else {}  # the caller's Hydra wrote its own
    result = launch(Job(spec, directory, main_objects=_main_objects(spec), hydra_files=hydra_files, config=for_recipe))
    if result.status == "failed":
        raise StagewiseError(result.error)
    return result


def _configured_run_dir(cfg: DictConfig | Mapping[str, Any]) -> str | None:
    if isinstance(cfg, DictConfig) and "hydra" in cfg:
        return OmegaConf.select(cfg, "hydra.run.dir")
    return OmegaConf.select(HydraConfig.get(), "runtime.output_dir") if HydraConfig.initialized() else None  # type: ignore[arg-type]


def _main_objects(spec: Spec) -> bytes:
    """Pickle the targets in `__main__` by value, since workers cannot import a notebook."""
    keys = {path: key for key, path in all_targets(spec) if str(path).startswith("__main__.")}
    is_elsewhere = not all(hasattr(sys.modules["__main__"], path.split(".")[1]) for path in keys)
    if is_elsewhere and (stored := stored_main_objects(spec)):
        return stored
    for path, key in keys.items():
        locate(path, key)
        if not spec.topology.traits.one_host:
            raise StagewiseError(f"{key}._target_={path} exists only in this process. Move it to a file of its own.")
    names = {path.split(".")[1] for path in keys}
    try:
        return cloudpickle.dumps({name: getattr(sys.modules["__main__"], name) for name in names}) if names else b""
    except Exception as error:
        raise StagewiseError(f"{', '.join(keys)} cannot be sent to the workers ({error}). Move it to a file.") from None


def load_model(run_dir: str | Path) -> "nn.Module":
    """Return the ordinary, unsplit model of a run, in eval mode: from its weights/, or else its last checkpoint."""
    from stagewise.unsplit.model import load_unsplit

    return load_unsplit(Path(run_dir))


def build_model(cfg: DictConfig | Mapping[str, Any]) -> "nn.Module":
    """Return the ordinary, unsplit model as a run of this config starts with it."""
    from stagewise.unsplit.model import build_unsplit

    return build_unsplit(make_spec(cfg))


def model_input(run_dir: str | Path, rows: Any) -> Any:
    """Encode new rows of a table as the input of the model that `load_model` gives for a run of `data=csv`.

    `rows` is the path of a CSV file, a list of dicts by column, or a pandas DataFrame.
    """
    from stagewise.unsplit.rows import encode_rows

    return encode_rows(Path(run_dir), rows)
