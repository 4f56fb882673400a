"""All that release 0.1.0 offered is still there."""

import inspect
import json
import pkgutil
import shutil

import pytest
import yaml
from omegaconf import OmegaConf

import stagewise
from stagewise.cluster.topologies.slurm.frozen import thaw
from stagewise.config.instantiate import locate, targets

from support.runs import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
RELEASE = yaml.safe_load((FIXTURES / "release-0.1.0.yaml").read_text())


def test_names_import_and_take_their_old_keywords():
    assert all(pkgutil.resolve_name(name) for name in RELEASE["names"])
    for name, parameters in RELEASE["parameters"].items():
        old, now = set(parameters.split()), inspect.signature(pkgutil.resolve_name(name)).parameters
        assert old <= now.keys(), name
        assert all(now[added].default is not inspect.Parameter.empty for added in now.keys() - old), name


def test_stored_targets_import():
    files = [*FIXTURES.glob("*/weights/stagewise.json"), *FIXTURES.glob("*/checkpoints/*/manifest.json")]
    stored = {path for file in files for _, path in targets(json.loads(file.read_text()), "")}
    assert "stagewise.huggingface.build.from_config" in stored
    assert all(locate(path, "stored") for path in stored)


@pytest.mark.parametrize(
    ("options", "keys"),
    [([], RELEASE["keys"]), *(([option], keys) for option, keys in RELEASE["further keys by option"].items() if keys)],
    ids=lambda value: "".join(value) if isinstance(value, list) else "",
)
def test_config_keys(options, keys):
    config = OmegaConf.to_container(stagewise.compose(options))
    for key in keys.split():
        section = config
        for name in key.split("."):
            assert name in section, key
            section = section[name]


def test_options():
    options = {f"{file.parent.name}={file.stem}" for file in (ROOT / "conf").glob("*/*.yaml")}
    assert RELEASE["further keys by option"].keys() <= options


def test_a_job_that_waits_in_slurms_queue_still_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / "format-1-job.json", tmp_path / "job.json")
    assert thaw(tmp_path).spec.trainer.steps == 20
