"""Existing modules are cut with no change to them, and learn what plain PyTorch does."""

import re
import shlex

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

import stagewise
from stagewise.errors import StagewiseError

from support import modules
from support.datasets import vectors
from support.needs import long
from support.oracle import assert_exact, assert_same_run
from support.runs import ROOT, TRAIN, compose, dataset, losses, metrics, read_json, small_data, weights


def own(name, **arguments):
    return {"_target_": f"support.modules.{name}", **arguments}


SKIPPING = {"module": own("Skipping")}


class Called(torch.nn.Module):
    """For the oracle, which passes the input as one argument."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, input):
        return self.call(self.model, input)

    def state_dict(self):
        return self.model.state_dict()


@pytest.mark.parametrize("partition", ["partition=single", "partition=ushape"])
def test_skips_and_a_shared_layer_with_batches_down_to_one_sample(tmp_path, partition):
    config = compose(
        tmp_path, partition, "trainer.clip_norm=0.5", model=SKIPPING, data=small_data(val=dataset("vectors"))
    )
    assert_exact(config, tmp_path / "run")
    model = stagewise.load_model(tmp_path / "run")
    inputs, targets = vectors().tensors
    assert type(model) is modules.Skipping
    assert metrics(tmp_path / "run")[-1]["val_loss"] == pytest.approx(
        functional.cross_entropy(model(inputs), targets).item(), abs=1e-5
    )


def test_named_cuts_and_state_dicts_in_both_directions(tmp_path):
    model = modules.Skipping()
    save_file(model.state_dict(), tmp_path / "start.safetensors")
    described = {**SKIPPING, "weights": str(tmp_path / "start.safetensors")}
    config = compose(tmp_path, "partition.cuts=[blocks,blocks.1.linear,head]", model=described)
    assert_exact(config, tmp_path / "run", model=model)
    firsts = [worker["layers"][0] for worker in read_json(tmp_path / "run", "workers.json")]
    assert firsts[1:] == ["blocks", "blocks.1.linear", "head"]
    modules.Skipping().load_state_dict(weights(tmp_path / "run"))


@pytest.mark.long
def test_keywords_changing_lengths_tied_embeddings_and_a_dataclass(tmp_path):
    model = {"module": own("Language"), "loss": own("scores_loss"), "keywords": {"temperature": 2.0}}
    data = small_data(train=dataset("sentences"), collate=own("pad_with_mask"))
    config = compose(tmp_path, "partition=2way", "trainer.steps=10", model=model, data=data)
    plain = Called(stagewise.build_model(config), lambda model, input: model(**input, temperature=2.0))
    assert_exact(config, tmp_path / "run", model=plain)
    trained = stagewise.load_model(tmp_path / "run")
    assert trained.head.weight is trained.embed.weight


def test_two_inputs_batch_norm_and_one_part_of_a_dict(tmp_path):
    model, data = {"module": own("TwoTowers"), "output": "logits"}, small_data(train=own("pairs"))
    config = compose(tmp_path, "partition.cuts=[left.1,right]", "trainer.microbatches=1", model=model, data=data)
    plain = Called(stagewise.build_model(config), lambda model, input: model(*input)["logits"])
    assert_exact(config, tmp_path / "run", model=plain)


@pytest.mark.long
def test_dropout_resuming_and_predicting_do_not_depend_on_the_partition(tmp_path):
    def run(name, *overrides):
        model, data = {"module": own("Skipping", dropout=0.3)}, small_data(val=dataset("vectors"))
        stagewise.train(compose(tmp_path, "optimizer=adamw", *overrides, model=model, data=data), tmp_path / name)
        return tmp_path / name

    reference = run("single", "partition=single")
    run("cut", "partition.cuts=[blocks.0.drop,blocks.2]", "trainer.steps=8")
    assert_same_run(run("cut", "partition=2way", f"trainer.resume={tmp_path}/cut"), reference)
    predicted = run("predicted", "action=predict", f"model.weights={reference}")
    outputs = load_file(predicted / "predictions" / "part-00000.safetensors")["output"]
    torch.testing.assert_close(outputs, stagewise.load_model(reference)(vectors().tensors[0]))


@pytest.mark.long
def test_bf16_is_that_of_the_uncut_model(tmp_path):
    for partition in ("single", "2way"):
        config = compose(
            tmp_path,
            f"partition={partition}",
            "trainer.precision=bf16",
            "trainer.kernels=default",
            "trainer.steps=5",
            model=SKIPPING,
        )
        stagewise.train(config, tmp_path / partition)
    assert losses(tmp_path / "2way") == pytest.approx(losses(tmp_path / "single"), abs=2e-3)


def test_a_forward_that_cannot_be_cut_still_trains_uncut(tmp_path):
    model = {"module": own("Awkward", habit="values")}
    with pytest.raises(StagewiseError, match=r"(?s)modules.py.*h.sum\(\) > 0.*partition=single"):
        stagewise.train(compose(tmp_path, model=model), tmp_path / "refused")
    assert_exact(compose(tmp_path, "partition=single", "trainer.microbatches=1", model=model), tmp_path / "run")


@pytest.mark.long
def test_the_example_in_the_manual(tmp_path, start):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)
    for text in blocks[:2]:
        file = tmp_path / text.splitlines()[0].removeprefix("# ")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    assert start(*TRAIN, *shlex.split(blocks[2])[2:], "hydra.run.dir=run").finish().err == ""
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 1
    assert read_json(tmp_path / "run", "workers.json")[1]["layers"][0] == "blocks.2"


@pytest.mark.long
def test_no_worker_allocates_the_whole_model(tmp_path):
    def peaks(width):
        model = {"module": own("Wide", width=width, depth=12), "freeze": ["body"]}
        config = compose(tmp_path, "partition=4way", "trainer.steps=1", "trainer.microbatches=1", model=model)
        return [worker["peak_rss_mb"] for worker in stagewise.train(config, tmp_path / str(width)).workers]

    whole_mb = 12 * 2048 * 2048 * 4 / 2**20
    assert max(peaks(2048)) - max(peaks(16)) < 0.7 * whole_mb


def test_frozen_weights_groups_and_warm_up(tmp_path):
    overrides = ["optimizer=adamw", "optimizer.lr=0.01", "optimizer.weight_decay=0.5", "lr_scheduler.warmup_steps=4"]
    groups = "optimizer.groups=[{params:['*.bias','*.norm'],weight_decay:0}]"
    config = compose(tmp_path, *overrides, groups, "trainer.steps=6", "model.freeze=[stem,blocks.0]", model=SKIPPING)
    stagewise.train(config, tmp_path / "run")
    rates = [0.0025, 0.005, 0.0075, 0.01, 0.01, 0.01]
    assert [record["lr"] for record in metrics(tmp_path / "run")] == pytest.approx(rates)

    model = modules.Skipping()
    model.load_state_dict(stagewise.build_model(config).state_dict())
    trained = {name: part for name, part in model.named_parameters() if not name.startswith(("stem", "blocks.0"))}
    spared = [name for name in trained if name.endswith(".bias") or ".norm." in name]
    decayed = [part for name, part in trained.items() if name not in spared]
    optimizer = torch.optim.AdamW(
        [{"params": decayed, "weight_decay": 0.5}, {"params": [trained[name] for name in spared], "weight_decay": 0}]
    )
    for rate, (x, y) in zip(rates, 2 * list(torch.utils.data.DataLoader(vectors(), 12)), strict=False):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(weights(tmp_path / "run"), dict(model.state_dict()), atol=1e-4, rtol=1e-4)
    files = (tmp_path / "run" / "checkpoints").glob("*/optimizer/*.safetensors")
    with_state = {key.partition("::")[0] for file in files for key in load_file(file)}
    assert with_state == trained.keys() - {"unused.weight", "unused.bias"}


@pytest.mark.parametrize("habit", ["views", long("own backward"), long("checkpoint"), long("cond")])
def test_code_between_the_blocks(tmp_path, habit):
    model = {"module": {"_target_": "support.modules.Awkward", "habit": habit}}
    config = compose(tmp_path, "partition.cuts=[middle]", "trainer.steps=5", model=model)
    assert assert_exact(config, tmp_path / "run").caveats == []


def test_a_wrong_input_width_is_reported_as_that(tmp_path):
    model, data = {"module": {"_target_": "support.scripts.Net"}}, small_data(train=dataset("vectors", width=9))
    with pytest.raises(StagewiseError, match=r"does not fit the data: Net fails on the input float32\[\d+, 9\]"):
        stagewise.train(compose(tmp_path, model=model, data=data), tmp_path / "run")
