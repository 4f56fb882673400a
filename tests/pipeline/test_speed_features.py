"""What makes runs faster or smaller must not change what they learn."""

import re

import pytest
import torch
from torch import nn

import stagewise
from stagewise import StagewiseError
from stagewise.inspection.profiling.layers import typical_times
from stagewise.kernels.deferral import DeferredGradients
from stagewise.kernels.routing import TrainedRouter
from stagewise.model.cost_counter import counting_saved
from stagewise.pipeline.recompute import call_recomputing
from stagewise.planning.simulation import Times

from support.cases import SENTENCES, wide_model
from support.oracle import assert_exact, assert_same_run
from support.runs import compose, layer, losses, read_json, small_model

USES = ["plain", "in place", "twice", "hook", "parametrized", "checkpoint", "inner gradient", "vmap", "shared gradient"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["partition=single"],
        ["trainer.microbatches=12"],
        ["partition=4way", "schedule.defer_mb=0.01"],
        ["partition=ushape"],
    ],
)
def test_deferred_weight_gradients_are_exact(tmp_path, overrides):
    model = wide_model(*USES, "plain", tie=[["use0.linear.weight", "use9.linear.weight"]])
    assert_exact(
        compose(tmp_path, *overrides, "optimizer.lr=0.3", "trainer.clip_norm=0.5", model=model), tmp_path / "run"
    )


@pytest.mark.parametrize("overrides", [["partition=single"], ["partition.cuts=[fold,relu,shared]"]])
def test_stages_of_simple_modules_are_exact(tmp_path, overrides):
    layers = {
        "embed": layer("Embedding", 11, 128),
        "fold": layer("Sequential", layer("Linear", 128, 128), layer("ReLU", inplace=True)),
        "block": layer("Linear", 128, 128, bias=False, _repeat_=2),
        "relu": layer("ReLU", inplace=True),
        "shared": layer("Linear", 128, 128),
        "head": layer("Linear", 128, 11),
    }
    model = {"layers": layers, "tie": [["block.0.weight", "shared.weight"]], "freeze": ["fold.0.bias"]}
    model["loss"] = {"_target_": "stagewise.models.loss.SupervisedLoss"}
    assert_exact(compose(tmp_path, *overrides, model=model, data=SENTENCES), tmp_path / "run")


def test_weight_gradients_really_wait_and_keep_to_their_bound():
    linear = nn.Linear(128, 128)
    deferral = DeferredGradients(linear.parameters(), most_bytes=2 * 2 * 4 * 128 * 4)
    has_gradient = []
    for _ in range(3):
        with TrainedRouter(deferral):
            output = linear(torch.ones(4, 128))
        with deferral.collecting():
            output.sum().backward()
        if deferral.is_full:
            deferral.compute()
        has_gradient.append(linear.weight.grad is not None)
    assert has_gradient == [False, False, True]
    assert (linear.weight.grad == 12).all() and (linear.bias.grad == 12).all()


def test_fused_adam_is_exact(tmp_path):
    assert_exact(compose(tmp_path, "optimizer=adamw", model=wide_model("plain", "twice")), tmp_path / "run")


def test_interleaved_deals_stages_out_in_turn(tmp_path):
    stagewise.train(compose(tmp_path, "schedule=interleaved", "trainer.steps=1"), tmp_path / "run")
    first, second = (worker["layers"] for worker in read_json(tmp_path / "run", "workers.json"))
    owners = "".join(
        "0" if name in first else "1" for name in ["first", "act", *(f"block.{n}" for n in range(5)), "norm", "head"]
    )
    assert re.fullmatch("0+1+0+1+", owners) and len(first + second) == 9


def test_recompute_keeps_dropout_masks_and_updates_statistics_once(tmp_path, reference):
    model = small_model(act=layer("ReLU", inplace=True), norm=layer("BatchNorm1d", 16), noise=layer("Noisy"))
    stagewise.train(compose(tmp_path, "schedule.recompute=true", "partition=4way", model=model), tmp_path / "run")
    assert_same_run(tmp_path / "run", reference(model=model))


def test_recompute_saves_nothing_from_inside_a_layer():
    block = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8))
    x = torch.ones(4, 8, requires_grad=True)
    with counting_saved(block) as plain:
        block(x)
    with counting_saved(block) as recomputing:
        call_recomputing(lambda inputs: block(*inputs), block, [x])
    assert sum(recomputing.values()) <= x.nbytes < 4 * 512 * 4 < sum(plain.values())


@pytest.mark.long
def test_auto_finds_what_estimates_miss_and_changes_nothing(tmp_path, capfd, reference):
    slow = layer("Trap", "sleep", 0, 0.02)
    model = {
        "layers": {
            "slow": slow,
            "slower": slow,
            **small_model(act=layer("Dropout"), norm=layer("BatchNorm1d", 16))["layers"],
        }
    }
    stagewise.train(compose(tmp_path, "partition=auto", "trainer.steps=5", model=model), tmp_path / "run")
    assert "partition.cuts=[slower]" in capfd.readouterr().out
    assert read_json(tmp_path / "run", "workers.json")[0]["layers"] == ["slow"]
    assert_same_run(tmp_path / "run", reference("trainer.steps=5", model=model))


@pytest.mark.long
def test_auto_keeps_within_memory(tmp_path, capfd):
    layers = {
        "slow": layer("Trap", "sleep", 0, 0.05),
        "up": layer("Linear", 8, 512),
        "big": layer("Linear", 512, 512, _repeat_=2),
    }
    config = compose(tmp_path, "partition=auto", "action=plan", "partition.memory_gb=0.004", model={"layers": layers})
    stagewise.train(config, tmp_path / "run")
    assert "partition.cuts=[big.1]" in capfd.readouterr().out


HUGE = ["model.width=8192", "model.depth=87", "model.heads=64", "data.val=null", "partition.stages=64"]


@pytest.mark.long
def test_plan_of_70_billion_parameters_needs_no_cluster_and_names_the_stages_that_would_do(tmp_path, capfd):
    stagewise.train(stagewise.compose([*HUGE, "action=plan", "topology=slurm", "partition.memory_gb=20"]), tmp_path)
    shown = capfd.readouterr()
    rows = re.findall(r"^\d+ +\d+ +\S.*? ([\d,]{5,}) ", shown.out, re.MULTILINE)
    assert len(rows) == 64 and sum(int(row.replace(",", "")) for row in rows) > 70e9
    assert all(words in shown.out for words in ("W weights", "samples/s", "idle", "can be cut before: block.0"))
    assert "87 stages would do" in shown.err and losses(tmp_path) == []


@pytest.mark.long
def test_a_model_that_cannot_fit_is_refused_before_it_is_built(tmp_path):
    with pytest.raises(StagewiseError, match=r"will not fit.*needs about 1\.\d+ TB"):
        stagewise.train(stagewise.compose([*HUGE, "partition.stages=2"]), tmp_path)
    assert not (tmp_path / "workers.json").exists()


def test_plan_lists_where_an_existing_module_can_be_cut(tmp_path, capfd):
    children = [layer("Linear", 8, 16), layer("Tanh"), layer("Linear", 16, 16), layer("Linear", 16, 4)]
    model = {"module": {"_target_": "torch.nn.Sequential", "_args_": children}}
    stagewise.train(compose(tmp_path, "action=plan", model=model), tmp_path / "run")
    assert re.search(r"can be cut before: .*2, 3", capfd.readouterr().out)


def test_measuring_counts_interruptions_that_hit_each_part_rarely():
    """Every round loses 4 ms to another process, each in another part; one also meets a long stall."""
    rounds = [Times(5, 1, 1, 1), Times(1, 5, 1, 1), Times(1, 1, 5, 1), Times(1, 1, 1, 5), Times(50, 50, 50, 50)]
    assert typical_times(rounds) == pytest.approx([2, 2, 2, 2])
