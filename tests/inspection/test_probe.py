"""Probing tells from behaviour how a model and its loss treat a batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from stagewise.config.spec import make_spec
from stagewise.inspection.probe.conclusions import probe
from stagewise.inspection.probe.optimizer import probe_optimizer
from stagewise.model.profile import profile_model
from stagewise.model.sources import open_builder
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.training.datasets import Datasets

from support import awkward
from support.runs import compose, layer, small_model


def probed(directory, *overrides, model=None, data=None):
    spec = make_spec(compose(directory, *overrides, model=model, data=data))
    resolved = ResolvedModel(**vars(spec.model))
    layers, _ = profile_model(open_builder(resolved, 0), None, run=False)
    return probe(spec, resolved, Datasets(spec, None).sample(), layers, trains=True, evaluates=False)


@pytest.mark.parametrize("kind", awkward.EXACT)
def test_a_part_that_can_be_exact_is_not_blamed(tmp_path, kind):
    assert probed(tmp_path, model=awkward.model_of([kind]), data=awkward.DATA).cause is None


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("batch norm", "BatchNorm (first in"),
        ("centred", "which samples are in a batch together"),
        ("balance", "which samples are in a batch together"),
        ("gated mixing", "which samples are in a batch together"),
        ("spectral", "linear.weight_u at each call"),
        ("codebook", "code at each call"),
        ("warm-up", "calls at each call"),
        ("gradient norm", "backward pass"),
    ],
)
def test_the_layer_and_the_cause_are_named(tmp_path, kind, cause, as_module):
    model = awkward.model_of(["plain", kind, "plain"], as_module)
    found = probed(tmp_path, model=model, data=awkward.DATA).cause
    is_named = ("parts.1" if as_module else "part1") in found or (as_module and kind == "gradient norm")
    assert is_named and cause in found


@pytest.mark.parametrize(
    "kind", ["spectral", "slow average", "sample count", "history", "queue", "codebook", "large codebook"]
)
def test_state_is_found_however_slowly_it_acts(tmp_path, kind):
    model = small_model(act={"_target_": "support.stateful.Block", "kind": kind})
    assert "at each call" in probed(tmp_path, model=model).cause


@pytest.mark.parametrize("rows", [11, 50_000])
def test_an_embedding_that_counts_tokens_is_found_whatever_its_size(tmp_path, rows):
    layers = {"embed": layer("Embedding", rows, 11, scale_grad_by_freq=True)}
    data = {"train": {"_target_": "support.datasets.sentences"}, "collate": {"_target_": "support.datasets.pad"}}
    model = {"layers": layers, "loss": {"_target_": "stagewise.models.loss.SupervisedLoss"}}
    assert "'embed' has a backward pass" in probed(tmp_path, "partition=single", model=model, data=data).cause


def test_each_output_is_told_by_how_it_depends_on_the_batch(tmp_path):
    model = awkward.model_of(["time first", "mean term", "summed term", "constant", "label mean"])
    logits, extras = dict(probed(tmp_path, model=model, data=awkward.DATA).behaviour.training.layout[1]).values()
    assert logits == ["axis", 0, 1]
    assert list(dict(extras[1]).values()) == [
        ["axis", 1, 1],
        ["mean", ""],
        ["sum"],
        ["same"],
        ["mean", "input/1/-100/0"],
    ]


def _each(output, target):
    return functional.cross_entropy(output, target, reduction="none")


LOSSES = {
    "mean": (lambda output, target: (output.sum(1) - target).square().mean(), ("mean", "")),
    "sum": (lambda output, target: _each(output, target).sum(), ("sum", None)),
    "over labels": (lambda output, target: 2 * functional.cross_entropy(output, target), ("mean", "target/0/-100/0")),
    "over a class that counts": (
        lambda output, target: functional.cross_entropy(output, target, ignore_index=3),
        ("mean", "target/0/3/0"),
    ),
    "class weights": (lambda output, target: functional.cross_entropy(output, target, torch.ones(4)), None),
    "root": (lambda output, target: _each(output, target).mean().sqrt(), None),
    "bounded": (lambda output, target: _each(output, target).mean().clamp(max=100), None),
    "hardest": (lambda output, target: _each(output, target).topk(min(len(target), 8))[0].mean(), None),
    "masked": (lambda output, target: (_each(output, target) * (target < 9)).sum() / (target < 9).sum(), None),
    "selected": (lambda output, target: _each(output, target)[target < 9].mean(), None),
    "random": (lambda output, target: _each(output + 1e-9 * torch.rand(4), target).mean(), None),
    "two kinds of mean": (lambda output, target: functional.cross_entropy(output, target) + 1e-3 * output.mean(), None),
    "pairs": (lambda output, target: (output @ output.T).mean(), None),
}


class Named(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.forward = LOSSES[name][0]


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_plain_mean_or_sum_is_called_on_microbatches(tmp_path, name):
    model = small_model() | {"loss": {"_target_": f"{__name__}.Named", "name": name}}
    found = probed(tmp_path, model=model)
    assert (found.behaviour.training.reduction, found.behaviour.training.counter) == (LOSSES[name][1] or (None, None))
    assert found.cause is None


@pytest.mark.parametrize("name", ["sum", "root", "over labels", "pairs"])
def test_a_loss_that_is_wrongly_declared_a_mean_is_blamed(tmp_path, name):
    model = small_model() | {"loss": {"_target_": f"{__name__}.Named", "name": name}, "reduction": "mean"}
    assert probed(tmp_path, model=model).blames_the_loss


@pytest.mark.parametrize(
    ("name", "scope"),
    [
        *((f"stateful.{name}", "model") for name in ("RateFree", "Clipping", "Late", "Layerwise")),
        ("scripts.Normalised", "model"),
        ("scripts.Wrapper", "parameter"),
        *((name, "worker") for name in ("scripts.Langevin", "scripts.Averaging", "stateful.Anchored")),
    ],
)
def test_an_optimizer_is_given_as_many_parameters_as_it_needs(tmp_path, name, scope):
    spec = make_spec(compose(tmp_path, f"optimizer._target_=support.{name}"))
    assert probe_optimizer(spec, {"a.weight": (64, 8), "a.bias": (64,), "gain": ()}) == scope
