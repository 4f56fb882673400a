"""With no key typed, a model that mixes samples or keeps state learns what plain PyTorch does."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from torch.utils.data import DataLoader

import stagewise
from stagewise.errors import StagewiseError

from support import awkward, chats, scripts, stateful
from support.datasets import vectors
from support.needs import long
from support.oracle import assert_exact
from support.runs import BASE, dataset, layer, losses, metrics, small_data, weights, write_conf

WHOLE = "the run uses trainer.microbatches=1"


def own(name, **keywords):
    return {"_target_": f"support.stateful.{name}", **keywords}


def untyped(directory, *overrides, model, data=None):
    """A config that leaves trainer.microbatches alone."""
    base = [word for word in BASE if not word.startswith(("trainer.microbatches", "trainer.steps"))]
    return stagewise.compose([*base, "trainer.steps=4", *overrides], write_conf(directory, model, data))


def model_of(kind, as_module=False):
    layers = {"first": layer("Linear", 8, 16), "block": own("Block", kind=kind), "head": layer("Linear", 16, 4)}
    return {"module": own("Net", kind=kind)} if as_module else {"layers": layers}


QUICK = {("batch norm", False), ("capacity", False), ("fixed size", True), ("untriable", False)}
PAIRS = [(kind, number % 2 == 1) for number, kind in enumerate(stateful.KINDS) if kind not in dict(QUICK)]


@pytest.mark.parametrize(("kind", "as_module"), [*sorted(QUICK), *(long(*pair) for pair in PAIRS)])
def test_the_run_keeps_batches_whole_and_says_what_that_costs(tmp_path, capsys, kind, as_module):
    config = untyped(
        tmp_path,
        "trainer.steps=8",
        model=model_of(kind, as_module),
        data=small_data(train=dataset("vectors", count=48)),
    )
    assert assert_exact(config, tmp_path / "run").caveats == []
    (note,) = [line for line in capsys.readouterr().out.splitlines() if WHOLE in line]
    assert "2 workers take turns" in note


def test_a_model_that_needs_nothing_keeps_its_microbatches(tmp_path, capsys):
    assert_exact(untyped(tmp_path, model=model_of("plain")), tmp_path / "run")
    assert "To be exact" not in capsys.readouterr().out


def test_evaluating_and_predicting_see_whole_batches(tmp_path):
    sections = {"model": model_of("in evaluation"), "data": small_data(val=dataset("vectors"))}
    stagewise.train(untyped(tmp_path, **sections), trained := tmp_path / "trained")
    model = stagewise.load_model(trained)
    outputs = torch.cat([model(x) for x, _ in DataLoader(vectors(), 12)])
    expected = functional.cross_entropy(outputs, vectors().tensors[1]).item()
    for action in ("evaluate", "predict"):
        config = untyped(tmp_path, f"action={action}", f"model.weights={trained}", **sections)
        assert stagewise.train(config, tmp_path / action).caveats == []
    assert [metrics(run)[-1]["val_loss"] for run in (trained, tmp_path / "evaluate")] == pytest.approx([expected] * 2)
    torch.testing.assert_close(load_file(tmp_path / "predict/predictions/part-00000.safetensors")["output"], outputs)


@pytest.mark.parametrize(
    ("kind", "typed", "words"),
    [
        ("untriable", "trainer.microbatches=4", "could not be tried"),
        long("batch norm", "partition.replicas=2", "whole batches. partition.replicas=1 matches it"),
        long("codebook", "schedule.recompute=true", "schedule.recompute=false matches"),
    ],
)
def test_a_typed_key_that_prevents_it_gets_a_caveat(tmp_path, kind, typed, words):
    (caveat,) = stagewise.train(untyped(tmp_path, typed, model=model_of(kind)), tmp_path / "run").caveats
    assert words in caveat


@pytest.mark.long
@pytest.mark.parametrize("kind", ["sample count", "spectral"])
def test_recomputing_changes_state_once(tmp_path, kind):
    config = untyped(tmp_path, "schedule.recompute=true", model=model_of(kind))
    assert assert_exact(config, tmp_path / "run").caveats == []


@pytest.mark.long
def test_a_model_that_cannot_be_tried_is_taken_to_change_its_views_and_tied_weights(tmp_path):
    model = awkward.model_of(["alias", "alias changed", "untriable"], max_norm=1.0)
    model["tie"] = [["embed.weight", "head.weight"]]
    config = untyped(tmp_path, "partition.cuts=[part1]", model=model, data=awkward.DATA)
    assert assert_exact(config, tmp_path / "run").caveats == []


@pytest.mark.long
def test_a_loss_with_two_kinds_of_mean_is_exact_once_labels_are_uneven(tmp_path):
    model, data = {"module": own("MixedMeans"), "loss": own("own_loss")}, small_data(train=own("unevenly_labelled"))
    config = untyped(tmp_path, model=model, data=data)
    plain = stagewise.build_model(config)
    plain.register_forward_pre_hook(lambda _, arguments: tuple(arguments[0]))
    assert assert_exact(config, tmp_path / "run", model=plain).caveats == []


@pytest.mark.parametrize(
    ("typed", "chosen"), [("trainer.microbatches=4", "model.reduction=batch"), long("model.reduction=mean", WHOLE)]
)
def test_a_loss_that_is_not_what_it_claims_is_exact(tmp_path, capsys, typed, chosen):
    config = untyped(tmp_path, typed, model=model_of("plain") | {"loss": own("WronglyWeighed")})
    assert assert_exact(config, tmp_path / "run").caveats == [] and chosen in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.parametrize("name", ["Annealed", "Queued"])
def test_state_between_the_blocks_leaves_the_model_uncut(tmp_path, capsys, name):
    result = assert_exact(untyped(tmp_path, model={"module": own(name)}), tmp_path / "run")
    assert len(result.workers) == 1 and "uses partition=single" in capsys.readouterr().out


@pytest.mark.long
def test_a_worker_that_started_early_is_dismissed_if_the_model_stays_uncut(tmp_path, capsys, transformers_imported):
    config = untyped(tmp_path, "adapter=lora", model={"module": own("Annealed")})
    result = stagewise.train(config, tmp_path / "run")
    assert (result.steps, result.restarts, len(result.workers)) == (4, 0, 1) and capsys.readouterr().err == ""


@pytest.mark.parametrize(("make", "workers"), [(scripts.Gained, 1), long(stateful.with_backbone, 2)])
def test_a_modules_own_loading_code_runs(tmp_path, make, workers):
    save_file(make().state_dict(), start := tmp_path / "start.safetensors")
    model = {"module": {"_target_": f"{make.__module__}.{make.__name__}"}}
    config = untyped(tmp_path, f"model.weights={start}", "trainer.steps=1", model=model)
    (plain := make()).load_state_dict(load_file(start))
    result = assert_exact(config, tmp_path / "run", model=plain)
    assert result.caveats == [] and len(result.workers) == workers


def test_a_cut_that_would_bypass_it_is_refused_unless_that_is_allowed(tmp_path):
    model = {"module": {"_target_": "support.scripts.Labelled"}}
    with pytest.raises(StagewiseError, match=r"Labelled saves or loads.*partition=single.*trainer\.allow_inexact=true"):
        stagewise.train(untyped(tmp_path, "partition.cuts=[head]", model=model), tmp_path / "run")
    config = untyped(tmp_path, "partition.cuts=[head]", "trainer.allow_inexact=true", model=model)
    (caveat,) = stagewise.train(config, tmp_path / "run").caveats
    assert caveat.startswith("Labelled saves or loads") and len(losses(tmp_path / "run")) == 4
    assert "_extra_state" not in weights(tmp_path / "run")


@pytest.mark.parametrize("cut", ["block", long("head")])
def test_state_that_shows_only_later_stops_the_run_and_loses_nothing(tmp_path, cut):
    settings = [f"partition.cuts=[{cut}]", "trainer.steps=9", "partition.memory_gb=1"]  # so there are 8 micro-batches
    run, model = tmp_path / "run", model_of("seldom")
    with pytest.raises(StagewiseError, match=r"block\.held changes.*trainer\.allow_inexact=true"):
        stagewise.train(untyped(tmp_path, *settings, model=model), run)
    done = losses(run)
    assert len(done) in (4, 5) and (run / f"checkpoints/step-{len(done):08d}").exists()
    config = untyped(tmp_path, *settings, "trainer.microbatches=1", f"trainer.resume={run}", model=model)
    assert stagewise.train(config, run).steps == 9 and losses(run)[: len(done)] == done


@pytest.mark.long
def test_verify_keeps_batches_whole_in_its_second_run(tmp_path, capsys):
    model = awkward.model_of(["centred", "plain", "plain", "plain"])
    config = untyped(tmp_path, "action=verify", "partition.memory_gb=1.5e-5", model=model, data=awkward.DATA)
    stagewise.train(config, tmp_path / "run")
    assert "learns the same as another cut" in capsys.readouterr().out


@pytest.mark.long
def test_a_chat_models_balance_loss_is_that_of_the_whole_batch(tmp_path, capsys, transformers_imported):
    talks = chats.conversations()
    file = chats.write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in talks))
    chats.save_chat_model(tmp_path / "moe", "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    settings = ["optimizer=sgd", "optimizer.lr=0.02", "adapter.targets=[q_proj,o_proj]"]
    config = stagewise.compose([*chats.lora_overrides(tmp_path / "moe", file), *settings])
    assert stagewise.train(config, tmp_path / "run").caveats == [] and WHOLE in capsys.readouterr().out
    chats.assert_like_peft(tmp_path / "run", chats.train_with_peft(config, talks))
