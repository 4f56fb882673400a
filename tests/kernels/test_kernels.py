"""Each host's kernels, its precision and the chosen number of micro-batches change the speed alone."""

import contextlib
import functools
import itertools
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

import stagewise
from stagewise.kernels.choice import choose_kernels
from stagewise.kernels.deferral import DeferredGradients
from stagewise.kernels.products import use_kernels
from stagewise.kernels.routing import TrainedRouter, route_frozen
from stagewise.pipeline.recompute import call_recomputing

from support.background import Background
from support.cases import wide_model
from support.chats import assert_like_peft, conversations, lora_overrides, save_chat_model, train_with_peft, write_jsonl
from support.needs import long
from support.oracle import assert_exact
from support.runs import compose, dataset, gated, layer, losses, read_json, small_data, small_model, write_conf

USES = ["plain", "in place", "twice", "hook", "checkpoint", "inner gradient", "vmap", "shared gradient"]
LARGE_BATCHES = small_data(train=dataset("vectors", count=600), batch_size=300)  # oneDNN gets only large products


@pytest.mark.parametrize("way", ["plain", "autocast", "recompute"])
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(("kind", "only_modules"), [(nn.Linear, False), (nn.Linear, True), (Conv1D, False)])
def test_gradients_wait_and_are_those_of_torch(request, kind, only_modules, onednn, way):
    torch.manual_seed(0)
    model, input = nn.Sequential(kind(192, 192), nn.Tanh(), kind(192, 192)), torch.randn(2, 64, 192, requires_grad=True)
    precision = torch.autocast("cpu", enabled=way == "autocast")
    with precision:
        expected = torch.autograd.grad(model(input).sum(), [input, *model.parameters()])
    use_kernels(onednn, upcasts=False)
    request.addfinalizer(lambda: use_kernels(False, False))
    router = TrainedRouter(deferral := DeferredGradients(model.parameters(), 1e9))
    linears = router.linears_of(model)
    assert linears == ([model[0], model[2]] if kind is nn.Linear else None)

    def run(inputs):
        with precision, router.routing(linears if only_modules else None):
            return model(*inputs)

    with torch.profiler.profile() as profile:
        output = call_recomputing(run, model, [input]) if way == "recompute" else run([input])
        with deferral.collecting():
            output.sum().backward()
        assert all(tensor.grad is None for tensor in model.parameters())
        deferral.compute()
    products = sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())
    assert products >= 6 if onednn and way != "autocast" else not products
    tolerance = 0.02 if way == "autocast" else 1e-4
    torch.testing.assert_close(
        [tensor.grad for tensor in (input, *model.parameters())], list(expected), atol=tolerance, rtol=tolerance
    )


@pytest.mark.long
def test_what_the_user_compiles_inside_a_layer_is_compiled_once():
    model, input, graphs = nn.Sequential(nn.Linear(192, 192), nn.Tanh()), torch.randn(8, 192), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    router = TrainedRouter(DeferredGradients(model.parameters(), 1e9))
    for _ in range(3):
        with router.routing([model[0]]):
            output = compiled(input)
        torch.testing.assert_close(output, model(input))
    assert len(graphs) == 1


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        return 2 * output if func is functional.linear else output


@pytest.mark.parametrize(
    ("way", "replaced"), [*itertools.product(["only", "simple", "frozen"], ["method", "function"]), ("only", "mode")]
)
def test_a_linear_layer_that_the_user_has_redefined_keeps_its_meaning(request, monkeypatch, way, replaced):
    model, input = nn.Linear(192, 192).requires_grad_(way != "frozen"), torch.randn(64, 192, requires_grad=True)
    expected = 2 * model(input)
    if replaced != "mode":
        owner, name = (nn.Linear, "forward") if replaced == "method" else (functional, "linear")
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, functools.wraps(usual)(lambda *args: 2 * usual(*args)))
    use_kernels(onednn=True, upcasts=False)
    request.addfinalizer(lambda: use_kernels(False, False))
    router = TrainedRouter(DeferredGradients(model.parameters(), 1e9))
    router.route_simple([model] * (way == "simple"))
    route_frozen(model, compiles=False)
    with router.routing([model]), Doubling() if replaced == "mode" else contextlib.nullcontext():
        torch.testing.assert_close(model(input), expected)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        long(["schedule=1f1b"]),
        long(["schedule.recompute=true"]),
        ["schedule.recompute=true", "trainer.kernels=default"],
    ],
)
def test_awkward_layers_are_exact_with_each_kernel(tmp_path, overrides):
    uses = [use for use in USES if "schedule.recompute=true" not in overrides or use not in ("vmap", "inner gradient")]
    basics = ["trainer.kernels=onednn", "trainer.microbatches=2", "trainer.steps=5", "optimizer.lr=0.3"]
    config = compose(tmp_path, *basics, *overrides, model=wide_model(*uses), data=LARGE_BATCHES)
    assert_exact(config, tmp_path / "run")
    assert {worker["kernels"] for worker in read_json(tmp_path / "run", "workers.json")} == {config.trainer.kernels}


@pytest.mark.long
@pytest.mark.parametrize("kernels", ["default", "onednn"])
def test_lora_on_weights_of_several_tiles(tmp_path, transformers_imported, kernels):
    sizes = {"hidden_size": 256, "intermediate_size": 8000, "initializer_range": 0.05}
    name, chats = save_chat_model(tmp_path / "model", **sizes), conversations()
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in chats))
    config = stagewise.compose(
        [*lora_overrides(name, file), "optimizer=sgd", "optimizer.lr=0.02", f"trainer.kernels={kernels}"]
    )
    assert_like_peft(stagewise.train(config, tmp_path / "run").run_dir, train_with_peft(config, chats))


def as_if_measured(monkeypatch, folder, precision, seconds):
    """Puts these times into a fresh cache, in place of this CPU's."""
    monkeypatch.setenv("STAGEWISE_CACHE", str(folder))
    with monkeypatch.context() as patch:
        patch.setattr("stagewise.kernels.choice._measure", lambda _: seconds)
        return choose_kernels("auto", precision)


@pytest.mark.parametrize(("seconds", "upcasts"), [(9.0, True), long(0.5, False)])
def test_bf16_only_where_it_is_fast(tmp_path, monkeypatch, capsys, reference, seconds, upcasts):
    exact = losses(reference())
    as_if_measured(monkeypatch, tmp_path / "cache", "bf16", {"default": 1.0, "onednn": 0.5, "bf16": seconds})
    stagewise.train(compose(tmp_path, "trainer.precision=bf16", "schedule.recompute=true"), tmp_path / "run")
    assert ("so it computes in fp32" in capsys.readouterr().out) == upcasts
    assert (losses(tmp_path / "run") == pytest.approx(exact, abs=1e-5)) == upcasts
    recorded = {(worker["kernels"], worker["precision"]) for worker in read_json(tmp_path / "run", "workers.json")}
    assert recorded == {("onednn", "fp32" if upcasts else "bf16")}


def test_the_choice_outlasts_a_restart(tmp_path, monkeypatch):
    assert as_if_measured(monkeypatch, tmp_path / "first", "fp32", {"default": 1.0, "onednn": 0.5}).onednn
    run = Background(compose(tmp_path, model=gated(tmp_path)), tmp_path / "run").await_steps(7)
    assert not as_if_measured(monkeypatch, tmp_path / "second", "fp32", {"default": 1.0, "onednn": 2.0}).onednn
    run.signal(1, signal.SIGKILL)
    (tmp_path / "open").touch()
    assert run.result().restarts == 1
    assert {worker["kernels"] for worker in read_json(tmp_path / "run", "workers.json")} == {"onednn"}


@pytest.mark.parametrize(
    ("act", "overrides", "is_chosen"),
    [
        (layer("Tanh"), [], True),
        (layer("Tanh"), ["trainer.microbatches=8"], False),
        (layer("Dropout", 0.1), [], False),
        (layer("Noisy"), [], False),
        (layer("BatchNorm1d", 16), [], True),  # one is exact
    ],
)
def test_micro_batches_are_chosen_only_where_that_is_exact(tmp_path, capsys, act, overrides, is_chosen):
    conf = write_conf(tmp_path, small_model(act=act), small_data(batch_size=16))
    config = stagewise.compose(["model=mine", "data=mine", "action=plan", *overrides], conf)
    stagewise.train(config, tmp_path / "run")
    assert config.trainer.microbatches == 8 and (", 8 micro-batches" not in capsys.readouterr().out) == is_chosen


def test_a_run_with_a_chosen_number_is_exact(tmp_path):
    conf = write_conf(tmp_path, model=wide_model("plain", "twice"))
    assert_exact(
        stagewise.compose(["model=mine", "data=mine", "optimizer=sgd", "trainer.steps=7"], conf), tmp_path / "run"
    )
