"""Tiny models of many transformers families, cut in three, learn what transformers' own loss teaches them."""

import re

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import stagewise
from stagewise.huggingface.build import from_config
from stagewise.huggingface.library import AUTO_CLASSES

from support.families import FAMILIES, samples
from support.runs import ROOT, compose, losses, metrics, small_data

pytestmark = pytest.mark.usefixtures("transformers_imported")
TASKS = {family: task for task, families in FAMILIES.items() for family in families}
# All weights are trained here. test_architectures.py has the other structures of language models, under LoRA.
CAUSAL = ("llama", "gpt2", "gemma2", "mixtral", "mamba2")
TRAINED = [family for family, task in TASKS.items() if task != "causal_lm" or family in CAUSAL]


def assert_matches(directory, family, *overrides, **settings):
    task = TASKS[family]
    auto, config = (
        getattr(transformers, AUTO_CLASSES[task]),
        transformers.AutoConfig.for_model(family, **FAMILIES[task][family], **settings),
    )
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(directory / "start")
    data = small_data(train={"_target_": "support.families.samples", "task": task}, batch_size=4)
    given = ["model=huggingface", f"model.name={directory / 'start'}", f"model.task={task}", "partition.stages=3"]
    result = stagewise.train(
        compose(directory, *given, "trainer.steps=3", "trainer.microbatches=2", *overrides, data=data),
        directory / "run",
    )
    model, expected = auto.from_pretrained(directory / "start").train(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for batch in DataLoader(samples(task), 4):
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        expected.append(loss.item())
    assert result.caveats == [] and len(result.workers) == 3
    assert losses(result.run_dir) == pytest.approx(expected, abs=1e-4, rel=1e-4)
    trained = auto.from_pretrained(result.run_dir / "weights")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-4, rtol=1e-4)
    return result


@pytest.mark.long
@pytest.mark.parametrize("family", TRAINED)
def test_a_family_matches_plain_pytorch(tmp_path, family):
    assert_matches(tmp_path, family)


@pytest.mark.long
def test_the_router_loss_is_added_where_the_config_asks(tmp_path):
    result = assert_matches(
        tmp_path, "mixtral", "trainer.microbatches=1", output_router_logits=True, router_aux_loss_coef=0.1
    )
    assert metrics(result.run_dir)[0]["router_loss"] > 0


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_model_may_compute_its_own_loss(tmp_path, family):
    assert_matches(tmp_path, family, "model.loss=null")


def test_the_manual_lists_them():
    assert set(TRAINED) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/families.md").read_text()))


def test_a_family_that_would_download_a_kernel_on_a_gpu_does_not(monkeypatch):
    asked = []
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", lambda name, **_: asked.append(name))
    for check in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(f"transformers.models.rwkv.modeling_rwkv.{check}", lambda: True)
    config = transformers.RwkvConfig(vocab_size=8, hidden_size=8, num_hidden_layers=2)
    from_config("causal_lm", config.to_json_string())
    assert not asked
    transformers.RwkvForCausalLM(config)
    assert asked


def test_a_family_that_needs_such_a_kernel_is_refused():
    with pytest.raises(stagewise.StagewiseError, match="gives only zeros"):
        from_config("text_classification", transformers.MraConfig().to_json_string())
