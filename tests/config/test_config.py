"""Composing configs, and refusing mistakes before any worker starts."""

import codecs
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import stagewise
from stagewise import StagewiseError
from stagewise.config.layers import expand_layers
from stagewise.config.schema import Spec
from stagewise.config.spec import make_spec
from stagewise.config.topologies import TOPOLOGIES
from stagewise.config.typed import convert

from support.runs import ROOT, compose, dataset, layer, small_data, small_model

OPTIONS = sorted(f"{file.parent.name}={file.stem}" for file in (ROOT / "conf").glob("*/*.yaml"))
REQUIRED = {
    "topology=ssh": ["topology.hosts=[lab2]"],
    "topology=manual": ["topology.master=n1", "topology.rank=0"],
    "topology=cloud": ["topology.hosts=[vm]"],
    "objective=grpo": ["objective.rewards=[mine.reward]"],
    "interface=named": ["interface.name=lo"],
    "interface=subnet": ["interface.subnet=127.0.0.0/8"],
}


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes(option):
    config = stagewise.compose([option, *REQUIRED.get(option, [])])
    for section in (config.data, config.model):
        for key in list(section):
            if OmegaConf.is_missing(section, key):
                section[key] = "given"
    spec = make_spec(config)
    assert convert(Spec, spec.plain()) == spec


@pytest.mark.parametrize("file", sorted((ROOT / "conf").glob("**/*.yaml")), ids=lambda file: file.stem)
def test_every_key_has_a_comment(file):
    if file.parent.name in ("help", "experiment"):
        return
    sections = file.name == "config.yaml" or "@package _global_" in file.read_text()
    text = file.read_text().split("\nhydra:")[0]
    keys = re.findall(r"^ {2}\w+:.*$" if sections else r"^\w+:.*$", text, re.MULTILINE)
    assert [line for line in keys if "#" not in line] == []


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_every_topology_defaults_to_grpc(topology):
    assert stagewise.compose([f"topology={topology}"]).backend.kind == "grpc"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["trainer.step=3"], ["trainer.step=3", "trainer.steps"]),
        (["+trainer.stepz=3"], ["trainer.stepz=3", "'steps'"]),
        (["partiton=4way"], ["partiton=4way", "'partition'"]),
        (["partition=4wya"], ["partition=4wya", "'4way'"]),
        (["topology.nodes=2"], ["topology.nodes=2", "topology=slurm"]),
        (["trainer.steps=a b("], ["trainer.steps", "quotes"]),
        (["timeouts.step=-1"], ["timeouts.step=-1", "above 0"]),
        (["data.batch_size='4'"], ["data.batch_size=4", "without quotes"]),
        (["data=csv"], ["data.path has no value"]),
        (["timeouts.join=nan"], ["timeouts.join=nan"]),
        (["trainer.steps=many"], ["trainer.steps=many", "whole number"]),
        (["trainer.precision=bf61"], ["trainer.precision=bf61", "'bf16'"]),
        (["~trainer.microbatches"], ["trainer.microbatches is missing"]),
        (["trainer.steps=${nothing}"], ["trainer.steps", "nothing"]),
        (["partition.stages=10"], ["partition.stages=10", "9 layers", "partition.stages=9"]),
        (["partition.cuts=[blok.2]"], ["blok.2", "'block.2'"]),
        (["partition.cuts=[head,block.2]"], ["out of order", "partition.cuts=[block.2,head]"]),
        (["partition.cuts=[first]"], ["first layer"]),
        (["partition.placement=[0,1,0]"], ["partition.placement=[0,1,0]", "partition.stages=3"]),
        (["partition.placement=[1,0]"], ["must start with 0"]),
        (["partition.placement=[0,2]"], ["worker 1 no stage"]),
        (["topology=cloud", "topology.hosts=[vm]", "backend=rpc"], ["NAT", "backend=grpc", "topology=manual"]),
        (["topology=manual"], ["topology.master", "topology.rank"]),
        (["backend=rpc", "backend.ports=5-9"], ["backend=grpc"]),
        (["backend=grpc", "backend.ports=9-5"], ["backend.ports=9-5"]),
        (["interface=subnet", "interface.subnet=10.1"], ["interface.subnet=10.1"]),
        (["action=evaluate"], ["trainer.resume", "model.weights"]),
        (["trainer.eval_every=2"], ["data.val"]),
        (["partition.cuts=[head]", "model.layers.block._repeat_=99999999"], ["_repeat_", "10,000"]),
    ],
)
def test_mistakes_in_keys(tmp_path, overrides, words):
    with pytest.raises(StagewiseError) as refusal:
        make_spec(compose(tmp_path, *overrides))
    assert [word for word in words if word not in str(refusal.value)] == [], refusal.value


@pytest.mark.parametrize(
    ("model", "data", "overrides", "words"),
    [
        (small_model(act={"_target_": "nowhere.Thing"}), None, [], ["model.layers.act", "No module named 'nowhere'"]),
        (small_model(act={"_target_": "torch.nn.Relu"}), None, [], ["torch.nn.Relu", "'ReLU'"]),
        (small_model(act={"_target_": "broken.Thing"}), None, [], ["broken.py", "line 1", "'not_installed'"]),
        (small_model(act={"width": 3}), None, [], ["model.layers.act has no _target_"]),
        (small_model(act=layer("ReLU", in_place=True)), None, [], ["in_place", "'inplace'"]),
        (small_model(act=layer("LazyLinear", 16)), None, [], ["'act'", "lazy"]),
        (None, small_data(train=dataset("vectors", count=0)), [], ["data.train", "empty"]),
        (None, small_data(train=dataset("vectors", labelled=False)), [], ["pair (input, target)"]),
        (None, None, ["model.freeze=[blocks]"], ["model.freeze", "'blocks'", "Did you mean"]),
        (None, None, ["model.freeze=['*']"], ["nothing to train"]),
        (None, None, ["model.tie=[[first.weight,head.wieght]]"], ["head.wieght", "'head.weight'"]),
        (None, None, ["model.tie=[[first.weight,head.weight]]"], ["[16, 8]", "[4, 16]"]),
        (None, None, ["model.weights=absent.safetensors"], ["model.weights=absent.safetensors", "does not exist"]),
        (None, None, ["+optimizer.momentun=0.5"], ["optimizer.momentun", "'momentum'"]),
        (None, None, ["optimizer.lr=-1"], ["optimizer", "learning rate"]),
        (None, None, ["trainer.resume=absent"], ["trainer.resume=absent"]),
    ],
)
def test_mistakes_that_need_the_code(tmp_path, monkeypatch, model, data, overrides, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("import not_installed\n")
    with pytest.raises(StagewiseError) as refusal:
        stagewise.train(compose(tmp_path, *overrides, model=model, data=data), "run")
    assert [word for word in words if word not in str(refusal.value)] == [], refusal.value
    assert not (tmp_path / "run" / "workers.json").exists()


def test_unknown_inputs_and_unused_layers():
    with pytest.raises(StagewiseError, match=r"'frist'.*Did you mean 'first'"):
        expand_layers({"first": {}, "last": {"_inputs_": ["frist"]}})
    with pytest.raises(StagewiseError, match="nothing uses the output of 'first'"):
        expand_layers({"first": {}, "last": {"_inputs_": ["input"]}})


@given(st.lists(st.none() | st.integers(1, 4), min_size=1, max_size=5))
def test_repeats_make_a_chain(repeats):
    layers = expand_layers({f"l{n}": {} if count is None else {"_repeat_": count} for n, count in enumerate(repeats)})
    assert len({each.name for each in layers}) == sum(count or 1 for count in repeats)
    assert [each.inputs for each in layers] == [("input",), *((each.name,) for each in layers[:-1])]


def own_option(tmp_path, content):
    (tmp_path / "optimizer").mkdir(exist_ok=True)
    (tmp_path / "optimizer" / "sgd.yaml").write_bytes(content)
    return stagewise.compose(["optimizer=sgd"], tmp_path)


TEXT = "# @package _global_\noptimizer:\n  lr: 1e-3  # größer\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.replace("  lr: ", "\xa0\xa0lr:\xa0").encode(),
    ],
    ids=["clean", "bom", "crlf", "utf-16", "pasted"],
)
def test_a_users_file_wins_however_it_was_saved(tmp_path, content):
    assert own_option(tmp_path, content).optimizer.lr == 0.001


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a:\n\tb: 1\n", "line 2.*not tabs"),
        (b"lr: 1\nlr: 2\n", "duplicate key"),
        (b"lr:1\n", "key: value"),
        (b"a: " + b"[" * 5000 + b"]" * 5000, "nest 32 deep"),
        (b"a: &a [*a]", "too complex"),
        (
            b"a0: &a0 [1,1]\n" + b"".join(b"a%d: &a%d [*a%d,*a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)),
            "complex",
        ),
        (b"#" * (2 << 20), "1 MiB"),
    ],
    ids=["tabs", "duplicate", "no space", "deep", "circular", "exploding", "huge"],
)
def test_broken_yaml_is_named(tmp_path, content, words):
    with pytest.raises(StagewiseError, match=f"sgd.yaml.*{words}"):
        own_option(tmp_path, content)


def test_an_own_key_must_be_used(tmp_path):
    model = {**small_model(head=layer("Linear", 16, "${model.classes}")), "classes": 4}
    assert make_spec(compose(tmp_path, model=model)).model.layers["head"]["_args_"] == [16, 4]
    with pytest.raises(StagewiseError, match=r"data\.batchsize=4.*'batch_size'"):
        make_spec(compose(tmp_path, data=small_data(batchsize=4)))
