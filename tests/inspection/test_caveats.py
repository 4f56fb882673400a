"""A run is exact, or it says why not."""

import pytest
import torch
from safetensors.torch import save_file

import stagewise
from stagewise.errors import StagewiseError

from support import awkward, scripts
from support.datasets import vectors
from support.needs import long
from support.oracle import assert_exact, assert_same_run
from support.runs import TRAIN, arguments, compose, dataset, layer, losses, read_json, small_data, small_model, weights


def own(name, **keywords):
    return {"_target_": f"support.scripts.{name}", **keywords}


def test_a_caveat_comes_before_the_first_step_and_is_kept(tmp_path, start):
    given = arguments(tmp_path, "trainer.steps=2", model=awkward.model_of(["centred"]), data=awkward.DATA)
    command = start(*TRAIN, *given).finish()
    (caveat,) = read_json(tmp_path / "run", "summary.json")["caveats"]
    assert caveat.startswith("Layer 'part0' gives values") and command.err == f"warning: {caveat}\n"
    log = (tmp_path / "run/logs/run.log").read_text()
    assert log.index(caveat) < log.index("Building the layers")
    assert "trainer.microbatches=1 matches it" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("as_module", [False, long(True)])
def test_outputs_of_every_kind_are_joined_exactly(tmp_path, as_module):
    kinds = ["time first", "mean term", "summed term", "constant", "label mean", "hook", "alias", "alias changed"]
    cuts = "[parts.1,parts.7]" if as_module else "[part1,part7]"
    model = awkward.model_of(kinds, as_module)
    config = compose(
        tmp_path, "trainer.steps=5", "trainer.microbatches=6", f"partition.cuts={cuts}", model=model, data=awkward.DATA
    )
    assert assert_exact(config, tmp_path / "run").caveats == []


def test_a_view_that_is_changed_after_a_skip_connection_stays_a_view(tmp_path):
    layers = {
        "first": layer("Linear", 8, 4),
        "view": layer("Unflatten", 1, [4]),
        "other": layer("Linear", 8, 4, _inputs_=["input"]),
        "change": layer("ReLU", inplace=True, _inputs_=["view"]),
        "add": layer("Add", _inputs_=["first", "other", "change"]),
    }
    config = compose(tmp_path, "trainer.steps=4", "partition.cuts=[other,change,add]", model={"layers": layers})
    assert assert_exact(config, tmp_path / "run").caveats == []


def test_a_time_first_batch_as_long_as_it_is_large(tmp_path):
    data = small_data(collate=own("time_first"), batch_size=8)
    assert_exact(compose(tmp_path, "trainer.steps=7", model={"module": own("TimeFirst")}, data=data), tmp_path / "run")


def test_batch_axis_names_the_axis_of_batches_that_the_dataset_makes(tmp_path, reference):
    model = {"module": own("TimeFirst")}
    data = small_data(train=own("made_batches"), collate=own("only"), batch_size=1, batch_axis=1)
    stagewise.train(compose(tmp_path, "trainer.steps=7", model=model, data=data), tmp_path / "run")
    collated = small_data(collate=own("time_first"), batch_size=8)
    assert_same_run(
        tmp_path / "run", reference("trainer.steps=7", "trainer.microbatches=1", model=model, data=collated)
    )


@pytest.mark.parametrize("microbatches", [1, long(4)])
def test_a_tied_weight_that_the_forward_pass_changes(tmp_path, microbatches):
    model = awkward.model_of(["plain"], max_norm=1.0) | {"tie": [["embed.weight", "head.weight"]]}
    config = compose(
        tmp_path, "trainer.steps=4", f"trainer.microbatches={microbatches}", model=model, data=awkward.DATA
    )
    if microbatches == 1:
        assert assert_exact(config, tmp_path / "run").caveats == []
    else:
        assert "'embed' changes embed.weight" in stagewise.train(config, tmp_path / "run").caveats[0]
        assert torch.equal(*(weights(tmp_path / "run")[name] for name in ("embed.weight", "head.weight")))


def test_a_loss_and_an_optimizer_draw_the_same_numbers_under_any_cut(tmp_path, reference):
    overrides, model = (
        ["trainer.steps=4", "optimizer._target_=support.scripts.Langevin"],
        {"module": own("Net"), "loss": own("noisy_loss")},
    )
    assert stagewise.train(compose(tmp_path, *overrides, model=model), tmp_path / "run").caveats == []
    assert_same_run(tmp_path / "run", reference(*overrides, model=model))


@pytest.mark.parametrize("optimizer", ["Averaging", "Wrapper"])
def test_optimizers_and_extra_state_are_exact_after_a_resume(tmp_path, optimizer):
    model, data = small_model(act=own("Opening")), small_data(val=dataset("vectors"))
    overrides = [f"optimizer._target_=support.scripts.{optimizer}", "trainer.microbatches=1", "trainer.eval_every=3"]
    stagewise.train(compose(tmp_path, *overrides, "trainer.steps=2", model=model, data=data), tmp_path / "run")
    config = compose(
        tmp_path, *overrides, "trainer.steps=4", f"trainer.resume={tmp_path / 'run'}", model=model, data=data
    )
    assert stagewise.train(config, tmp_path / "run").caveats == []
    plain, expected = stagewise.build_model(config), []
    stepper = getattr(scripts, optimizer)(plain.parameters(), 0.05)
    getattr(stepper, "train", bool)()
    for x, y in list(torch.utils.data.DataLoader(vectors(), 12))[:4]:
        plain.zero_grad()
        (loss := torch.nn.functional.cross_entropy(plain(x), y)).backward()
        stepper.step()
        expected.append(loss.item())
    getattr(stepper, "eval", bool)()
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-5)
    loaded = stagewise.load_model(tmp_path / "run")
    torch.testing.assert_close(list(loaded.parameters()), list(plain.parameters()), atol=1e-5, rtol=1e-5)
    assert loaded.act.calls == 4


@pytest.mark.parametrize("converts", [True, False])
def test_weights_go_through_a_layers_own_loading(tmp_path, converts):
    save_file({"act.gain": torch.full([16], 0.5)}, tmp_path / "start.safetensors")
    overrides = ["trainer.steps=1", f"model.weights={tmp_path / 'start.safetensors'}", "model.partial_weights=true"]
    model = small_model(act=own("Quantised", converts=converts))
    if not converts:
        with pytest.raises(StagewiseError, match=r"act.gain is stored as float32.*trainer\.allow_inexact=true"):
            stagewise.train(compose(tmp_path, *overrides, model=model), tmp_path / "run")
        overrides.append("trainer.allow_inexact=true")
    result = stagewise.train(compose(tmp_path, *overrides, model=model), tmp_path / "run")
    assert weights(result.run_dir)["act.gain"].tolist() == [50 * converts] * 16
    assert [caveat.split(",")[0] for caveat in result.caveats] == ["act.gain is stored as float32"] * (not converts)


@pytest.mark.parametrize("cuts", ["[block.0]", long("[act,block.0]")])
def test_a_gradient_that_is_not_finite_stops_the_run_and_is_never_saved(tmp_path, cuts):
    config = compose(
        tmp_path, f"partition.cuts={cuts}", "trainer.checkpoint_every=1", model=small_model(act=own("Root"))
    )
    with pytest.raises(StagewiseError, match=r"gradient is NaN or infinite at step 1.*'act'"):
        stagewise.train(config, tmp_path / "run")
    assert not list((tmp_path / "run").glob("checkpoints/*"))


@pytest.mark.long
def test_an_infinite_gradient_that_reaches_no_weight_stops_nothing(tmp_path):
    layers = {"first": layer("Linear", 8, 4), "relu": layer("ReLU"), "root": own("Sqrt")}
    assert_exact(
        compose(tmp_path, "partition.cuts=[root]", "trainer.steps=3", model={"layers": layers}), tmp_path / "run"
    )


def test_a_stray_stop_iteration_is_an_error(tmp_path):
    with pytest.raises(StagewiseError, match="raised StopIteration"):
        stagewise.train(compose(tmp_path, data=small_data(train=dataset("RunsOut"))), tmp_path / "run")


def verify(directory, *overrides, **sections):
    return stagewise.train(compose(directory, "action=verify", *overrides, **sections), directory / "run")


def test_verify_passes_a_model_with_dropout_and_adam(tmp_path, capsys):
    verify(tmp_path, "optimizer=adamw", "trainer.clip_norm=0.5", model={"module": own("Net")})
    assert "learns the same as plain PyTorch" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["centred", long("codebook"), long("gradient norm")])
def test_verify_fails_and_names_the_first_layer_that_differs(tmp_path, start, kind):
    given = arguments(
        tmp_path, "action=verify", "model.freeze=[embed]", model=awkward.model_of([kind]), data=awkward.DATA
    )
    command = start(*TRAIN, *given).finish(1)
    assert "The largest differences" in command.out and "The first to differ is layer 'part0" in command.err


@pytest.mark.parametrize("kind", ["plain", long("centred")])
def test_verify_takes_another_cut_where_the_model_would_not_fit(tmp_path, capsys, kind):
    sections = {"model": awkward.model_of([kind, "plain", "plain", "plain"]), "data": awkward.DATA}
    if kind == "plain":
        verify(tmp_path, "partition.memory_gb=1.5e-5", **sections)
        assert "learns the same as another cut" in capsys.readouterr().out
    else:
        with pytest.raises(StagewiseError, match="does not learn the same as another cut"):
            verify(tmp_path, "partition.memory_gb=1.5e-5", **sections)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "data"), [("gpt_tiny", "unshifted"), ("mlp", "vectors"), ("convnet", "pictures"), ("unet", "pixels")]
)
def test_verify_passes_the_shipped_models(tmp_path, model, data):
    assert verify(tmp_path, f"model={model}", "optimizer=adamw", data=small_data(train=dataset(data))).caveats == []
