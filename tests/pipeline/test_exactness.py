"""The first promise: a cut model learns what plain PyTorch does."""

import itertools

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import stagewise

from support.cases import CASES, SKIPS
from support.needs import long
from support.oracle import assert_exact, assert_same_run
from support.runs import compose, dataset, layer, losses, small_data, small_model, weights

SCHEDULES = ["zero_bubble", "1f1b", "gpipe", "interleaved"]
BACKENDS = ["rpc", "gloo", "grpc"]


ON_EVERY_BACKEND = ["nested values", "tied and clipped", "skips past an in-place layer"]


@pytest.mark.parametrize(
    ("partition", "schedule"),
    [
        (partition, schedule) if partition == "4way" or schedule == SCHEDULES[0] else long(partition, schedule)
        for partition in ("single", "2way", "4way", "ushape", "8way")
        for schedule in SCHEDULES
    ],
)
def test_every_partition_and_schedule(tmp_path, partition, schedule):
    config = compose(tmp_path, f"partition={partition}", f"schedule={schedule}", "trainer.clip_norm=0.5")
    assert_exact(config, tmp_path / "run")


@pytest.mark.parametrize(
    ("case", "schedule"),
    [*((case, SCHEDULES[0]) for case in CASES), *map(long, CASES, itertools.cycle(SCHEDULES[1:]))],
)
def test_awkward_cases(tmp_path, case, schedule):
    model, data, overrides = CASES[case]
    config = compose(tmp_path, "partition.stages=3", f"schedule={schedule}", *overrides, model=model, data=data)
    assert_exact(config, tmp_path / "run")


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("case", [ON_EVERY_BACKEND[0], *map(long, ON_EVERY_BACKEND[1:])])
def test_other_backends(tmp_path, case, backend):
    model, data, overrides = CASES[case]
    config = compose(tmp_path, "partition.stages=3", f"backend={backend}", *overrides, model=model, data=data)
    assert_exact(config, tmp_path / "run")


@pytest.mark.parametrize("placement", ["[0,0,1,1,0]", "[0,1,0,1,2]"])
def test_several_stages_on_a_worker(tmp_path, placement):
    cuts = "partition.cuts=[relu,block.0,block.1,add]"
    assert_exact(compose(tmp_path, cuts, f"partition.placement={placement}", model=SKIPS), tmp_path / "run")


def test_against_a_model_written_by_hand(tmp_path):
    """The other tests trust stagewise's unsplit model; this one checks it, with ties, skips and freezing."""

    class ByHand(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(8, 8)
            self.block = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
            self.head = nn.Linear(8, 4)
            self.block[1].weight = self.first.weight
            self.block[0].bias.requires_grad_(False)

        def forward(self, x):
            first = self.first(x).relu_()
            middle = self.block[0](first)
            return self.head(x + first + middle + self.block[1](middle))

    model = ByHand()
    start = tmp_path / "start.safetensors"
    save_model(model, start)
    described = {
        **SKIPS,
        "tie": [["first.weight", "block.1.weight"]],
        "freeze": ["block.0.bias"],
        "weights": str(start),
    }
    assert_exact(compose(tmp_path, "partition=4way", model=described), tmp_path / "run", model=model)
    ByHand().load_state_dict(weights(tmp_path / "run"))


def test_any_optimizer_and_scheduler(tmp_path):
    overrides = [
        "optimizer._target_=torch.optim.RMSprop",
        "optimizer.lr=0.002",
        "lr_scheduler._target_=torch.optim.lr_scheduler.OneCycleLR",
        "+lr_scheduler.max_lr=0.004",
        "+lr_scheduler.total_steps=${trainer.steps}",
        "partition.cuts=[act,block.0]",
    ]
    one_cycle = lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.004, total_steps=20)  # noqa: E731
    assert_exact(compose(tmp_path, *overrides), tmp_path / "run", make_scheduler=one_cycle)


@pytest.mark.long
def test_one_seed_gives_one_run_with_dropout_and_augmentation(tmp_path):
    model = small_model(act=layer("Noisy"), norm=layer("Dropout", 0.3))
    data = small_data(train=dataset("Augmented"), shuffle=True)

    def run(name, *overrides):
        stagewise.train(compose(tmp_path, *overrides, model=model, data=data), tmp_path / name)
        return tmp_path / name

    reference = run("single", "partition=single")
    assert_same_run(run("a", "partition=4way", "schedule=gpipe"), reference)
    assert_same_run(run("b", "partition=ushape", "data.num_workers=2"), reference)
    assert losses(run("c", "partition=single", "seed=1")) != pytest.approx(losses(reference), abs=1e-3)
