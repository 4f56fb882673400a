"""The first promise: a cut model learns what plain PyTorch does."""

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import stagewise

from support.oracle import assert_exact, assert_same_run
from support.runs import compose, dataset, layer, losses, small_data, small_model, weights

SCHEDULES = ["zero_bubble", "1f1b", "gpipe", "interleaved"]
BACKENDS = ["rpc", "gloo", "grpc"]


def tokens_model(loss, classes_first=True, **more):
    layers = {
        "embed": layer("Embedding", 11, 16),
        "mix": layer("Linear", 16, 16, _repeat_=2),
        "act": layer("Tanh"),
        "head": layer("Linear", 16, 11, bias=False),
        **({"turn": layer("ClassesFirst")} if classes_first else {}),
    }
    return {"layers": layers, "loss": loss, **more}


SENTENCES = small_data(train=dataset("sentences"), collate=dataset("pad"))
TIE = [["embed.weight", "head.weight"]]
CLASS_WEIGHTS = {"_target_": "torch.tensor", "data": [0.2, 1.0, 3.0, 0.0]}
NESTED = {
    "layers": {
        "first": layer("Linear", 8, 16),
        "pack": layer("Pack", 16),
        "relay": layer("Identity"),
        "unpack": layer("Unpack", 16),
        "head": layer("Linear", 16, 4),
    }
}
SKIPS = {
    "layers": {
        "first": layer("Linear", 8, 8),
        "relu": layer("ReLU", inplace=True),
        "block": layer("Linear", 8, 8, _repeat_=2),
        "add": layer("Add", _inputs_=["input", "first", "block.0", "block"]),
        "head": layer("Linear", 8, 4),
    }
}
CASES = {
    "ignored targets and changing lengths": (tokens_model(layer("CrossEntropyLoss")), SENTENCES, []),
    "label smoothing": (tokens_model(layer("CrossEntropyLoss", label_smoothing=0.1)), SENTENCES, []),
    "the shipped loss": (tokens_model({"_target_": "stagewise.models.loss.SupervisedLoss"}, False), SENTENCES, []),
    "an own masked loss": (tokens_model(layer("masked_token_loss"), False), SENTENCES, []),
    "a loss that couples samples": ({**small_model(), "loss": layer("batch_coupled_loss")}, None, []),
    "a functional loss": (tokens_model({"_target_": "torch.nn.functional.cross_entropy"}), SENTENCES, []),
    "class weights": ({**small_model(), "loss": layer("CrossEntropyLoss", weight=CLASS_WEIGHTS)}, None, []),
    "a sum": ({**small_model(), "loss": layer("CrossEntropyLoss", reduction="sum")}, None, ["optimizer.lr=0.002"]),
    "regression": ({**small_model(), "loss": layer("MSELoss")}, small_data(train=dataset("regression")), []),
    "a stream": (None, small_data(train=dataset("Stream")), []),
    "nested values": (NESTED, None, ["partition.cuts=[relay,unpack]", "optimizer.weight_decay=0.1"]),
    "skips past an in-place layer": (SKIPS, None, ["partition.cuts=[relu,block.0,block.1,add]"]),
    "a data-dependent layer": (small_model(act=layer("DataDependent", 16)), None, []),
    "frozen first": (None, None, ["partition.cuts=[block.1,block.3]", "model.freeze=[first,block.0]"]),
    "frozen middle": (None, None, ["partition.cuts=[block.1,block.3]", "model.freeze=[block.1,block.2]"]),
    "frozen last": (None, None, ["partition.cuts=[block.1,norm]", "model.freeze=[norm,head]"]),
    "tied and clipped": (tokens_model(layer("CrossEntropyLoss"), tie=TIE), SENTENCES, ["trainer.clip_norm=0.3"]),
    "tied three ways, backwards": (
        {**small_model(), "tie": [["block.4.weight", "block.2.weight"], ["block.2.weight", "block.0.weight"]]},
        None,
        ["partition.cuts=[block.1,block.3]", "trainer.clip_norm=0.3"],
    ),
}
ON_EVERY_BACKEND = ["nested values", "tied and clipped", "skips past an in-place layer"]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("partition", ["single", "2way", "4way", "8way", "ushape"])
def test_every_partition_and_schedule(tmp_path, partition, schedule):
    config = compose(tmp_path, f"partition={partition}", f"schedule={schedule}", "trainer.clip_norm=0.5")
    assert_exact(config, tmp_path / "run")


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("case", CASES)
def test_awkward_cases(tmp_path, case, schedule):
    model, data, overrides = CASES[case]
    config = compose(tmp_path, "partition.stages=3", f"schedule={schedule}", *overrides, model=model, data=data)
    assert_exact(config, tmp_path / "run")


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("case", ON_EVERY_BACKEND)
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
