"""The quick way through a LoRA layer, and the keys of a run that inherits its adapter."""

import copy

import pytest
import torch
from torch import nn

import stagewise
from stagewise import StagewiseError
from stagewise.common.extras import library
from stagewise.config.schema import AdapterSpec
from stagewise.kernels.routing import route_frozen
from stagewise.model.adapter import Sketch, adapt, new_adapter

from support.chats import open_model
from support.runs import ROOT, compose, small_data

STORED = ROOT / "tests" / "fixtures" / "format-2-lora"  # of rank 2 and alpha 4, on q_proj and down_proj
SAME_ADAPTER = [f"model.weights={STORED}", "adapter=lora", "adapter.rank=2", "adapter.alpha=4"]


def with_another_adapter(layer):
    torch.manual_seed(1)
    library("peft").inject_adapter_in_model(
        library("peft").LoraConfig(target_modules=["0"], init_lora_weights=False), nn.Sequential(layer), "other"
    )
    layer.set_adapter(["default", "other"])


CHANGES = {
    "none": lambda layer: None,
    "disabled": lambda layer: layer.enable_adapters(False),
    "enabled again": lambda layer: (layer.enable_adapters(False), layer.enable_adapters(True)),
    "merged": lambda layer: layer.merge(),
    "merged and disabled": lambda layer: (layer.merge(), layer.enable_adapters(False)),
    "inactive": lambda layer: layer.set_adapter([]),
    "scaled": lambda layer: layer.scale_layer(0.25),
    "two": with_another_adapter,
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_fast_path_follows_pefts_switches(change):
    plain = nn.Sequential(nn.Linear(6, 5))
    adapt(plain, new_adapter(AdapterSpec("lora", rank=2), Sketch(dict(plain.named_modules()))))
    nn.init.normal_(plain[0].lora_B["default"].weight)
    quick, input = copy.deepcopy(plain), torch.randn(4, 6)
    route_frozen(quick, compiles=False)
    for model in (plain, quick):
        CHANGES[change](model[0])
    torch.testing.assert_close(output := quick(input), plain(input), atol=1e-4, rtol=1e-4)
    if change in ("none", "enabled again", "scaled"):
        assert "_Frozen" in output.grad_fn.name()


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(STORED)
    data = small_data(train={"_target_": "support.families.samples", "task": "causal_lm"}, batch_size=4)
    base = ["model=huggingface", "model.name=tiny/llama"]
    return lambda *overrides: stagewise.build_model(compose(tmp_path, *base, *overrides, data=data))


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("adapter.rank=16", "adapter.rank=16, but the stored adapter has 2"),
        ("adapter.alpha=8", "adapter.alpha=8, but the stored adapter has 4"),
        ("adapter.targets=[q_proj]", "also adapts 'model.layers.0.mlp.down_proj'"),
        ("adapter.targets=[*_proj]", "does not adapt 'model.layers.0.mlp.gate_proj'"),
        ("adapter.targets=[all-linear]", "does not adapt"),
        ("adapter.also_train=[norm]", "trained without 'model.norm'"),
        ("adapter.weights=adapter", "has an adapter of its own"),
    ],
)
def test_a_key_that_cannot_change_an_inherited_adapter_is_refused(build, typed, words):
    with pytest.raises(StagewiseError, match=words):
        build(*SAME_ADAPTER, typed)


def test_another_adapter_replaces_that_of_from_run(tmp_path, monkeypatch):
    monkeypatch.chdir(STORED)
    peft, tokens = library("peft"), torch.arange(3, 9)[None]
    settings = peft.LoraConfig(r=3, target_modules=["v_proj"], init_lora_weights=False)
    (other := peft.get_peft_model(open_model("tiny/llama")[0], settings)).save_pretrained(tmp_path)
    model = stagewise.build_model(stagewise.compose([f"from_run={STORED}", f"adapter.weights={tmp_path}"]))
    torch.testing.assert_close(model.eval()(tokens).logits, other(tokens).logits, atol=1e-5, rtol=1e-4)


def test_dropout_changes_and_the_same_modules_may_be_named_otherwise(build):
    model = build(*SAME_ADAPTER, "adapter.dropout=0.5", "adapter.targets=[mlp.down_proj,q_*]")
    assert model.model.layers[0].mlp.down_proj.lora_dropout["default"].p == 0.5


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["adapter=lora", "adapter.weights=adapter", "adapter.rank=8"], "adapter.weights=adapter has 2"),
        (["adapter=lora", "adapter.weights=adapter", "adapter.targets=[q_proj]"], "also adapts"),
        ([f"model.weights={STORED}", "+adapter.rank=8"], "the stored adapter has 2"),
        (["+adapter.merge=true"], "this run has no adapter"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(build, overrides, words):
    with pytest.raises(StagewiseError, match=words):
        build(*overrides)
