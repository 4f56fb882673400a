"""An optimizer of the user's own gives plain PyTorch's weights under any cut, also if it couples parameters."""

import signal

import hydra.utils
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import stagewise
from stagewise.config.spec import make_spec
from stagewise.errors import StagewiseError
from stagewise.inspection.job import inspect_job
from stagewise.messages.protocol import Inspect
from stagewise.planning.planner import Planner
from stagewise.training.datasets import Datasets

from support import awkward, chats, stateful
from support.background import Background
from support.cases import CASES
from support.datasets import vectors
from support.needs import long
from support.oracle import assert_exact, assert_same_run, train_plainly
from support.runs import compose, dataset, gated, layer, losses, metrics, small_data, weights


def chosen(name, home="stateful"):
    return f"optimizer._target_=support.{home}.{name}"


RATE_FREE = chosen("RateFree")


@pytest.mark.parametrize(
    "overrides",
    [
        ["partition=ushape", "partition.replicas=2"],
        long(["partition.stages=3"]),
        long(["partition.placement=[0,1,1]", "partition.stages=3", "backend=gloo"]),
        long(["partition=single", "partition.replicas=2"]),
    ],
)
def test_it_is_exact_with_ties_clipping_and_a_schedule(tmp_path, overrides):
    model, data, more = CASES["tied and clipped"]
    settings = [*more, RATE_FREE, "lr_scheduler=cosine", "trainer.steps=8", *overrides]
    config = compose(tmp_path, *settings, model=model, data=data)
    assert assert_exact(config, tmp_path / "run", make_scheduler=lambda own: CosineAnnealingLR(own, 8)).caveats == []


@pytest.mark.parametrize("name", ["Layerwise", long("Picky")])
def test_it_gets_the_parameters_in_the_models_order_also_if_it_cannot_be_tried(tmp_path, capsys, name):
    model = {"module": {"_target_": "support.stateful.Net", "kind": "plain"}}
    config = compose(tmp_path, chosen(name), "trainer.steps=4", model=model)
    assert assert_exact(config, tmp_path / "run").caveats == []
    assert "it runs on worker 0 for all workers" in capsys.readouterr().out


@pytest.mark.long
def test_sparse_gradients_and_a_weight_that_the_forward_pass_changes(tmp_path):
    model = awkward.model_of(["plain"])
    second = {"_target_": "support.awkward.Embed", "sparse": True, "max_norm": 1.0, "_inputs_": ["input"]}
    model["layers"] = {"unused": model["layers"]["embed"], **model["layers"], "embed": second}
    model["layers"]["head"] |= {"_inputs_": ["both"]}
    head = model["layers"].pop("head")
    model["layers"] |= {"both": {"_target_": "support.awkward.Both", "_inputs_": ["unused", "part0"]}, "head": head}
    config = compose(
        tmp_path,
        RATE_FREE,
        "partition.cuts=[embed]",
        "trainer.steps=5",
        "trainer.microbatches=1",
        model=model,
        data=awkward.DATA,
    )
    assert_exact(config, tmp_path / "run")


def plain_run(config, steps, decay):
    """The losses, and the weights that are evaluated and saved."""
    model, history = stagewise.build_model(config), []
    optimizer = hydra.utils.get_class(config.optimizer._target_)(model.parameters(), 0.05)
    average = decay and AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    for x, y in (2 * list(DataLoader(vectors(), 12)))[:steps]:
        model.zero_grad()
        (loss := functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
        history.append(loss.item())
        if average:
            average.update_parameters(model)
    getattr(optimizer, "eval", bool)()
    return history, average.module if average else model


@pytest.mark.parametrize(
    ("optimizer", "decay", "partitions"),
    [
        (chosen("RateAndScheduleFree"), 0.8, ["2way", "single", "ushape"]),
        long(chosen("RateAndScheduleFree"), None, ["ushape", "4way", "single"]),
        (chosen("Wrapper", "scripts"), None, ["single", "2way", "ushape"]),
        long(chosen("Anchored"), None, ["2way", "ushape", "single"]),
    ],
)
def test_a_resume_under_another_cut_is_exact(tmp_path, optimizer, decay, partitions):
    data, run = small_data(val=dataset("vectors")), tmp_path / "run"
    for part, partition in enumerate(partitions, 1):
        settings = [optimizer, f"partition={partition}", f"trainer.steps={3 * part}", "trainer.eval_every=2"]
        settings += [f"trainer.ema={decay or 'null'}", f"trainer.resume={run if part > 1 else 'null'}"]
        settings += [f"lr_scheduler.warmup_steps={part % 2}"]  # no effect, but the stored schedule is then not used
        config = compose(tmp_path, *settings, data=data)
        assert stagewise.train(config, run).caveats == []
    expected, model = plain_run(config, 9, decay)
    assert losses(run) == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(weights(run), dict(model.state_dict()), atol=1e-4, rtol=1e-4)
    x, y = vectors().tensors
    assert metrics(run)[-1]["val_loss"] == pytest.approx(functional.cross_entropy(model(x), y).item(), abs=1e-4)


@pytest.mark.long
def test_it_survives_a_kill(tmp_path):
    settings = [RATE_FREE, "trainer.checkpoint_every=6"]
    assert_exact(compose(tmp_path, *settings), tmp_path / "whole")
    run = Background(compose(tmp_path, *settings, model=gated(tmp_path)), tmp_path / "killed").await_steps(7)
    run.signal(0, signal.SIGKILL)
    (tmp_path / "open").touch()
    assert run.result().restarts == 1
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


@pytest.mark.long
def test_an_optimizer_is_made_once_the_weights_are_loaded(tmp_path):
    model = {"module": {"_target_": "support.stateful.Net", "kind": "plain"}}
    save_file((plain := stateful.Net("plain")).state_dict(), start := tmp_path / "start.safetensors")
    config = compose(tmp_path, chosen("Anchored"), f"model.weights={start}", "trainer.steps=4", model=model)
    assert_exact(config, tmp_path / "run", model=plain)


@pytest.mark.long
def test_in_a_u_the_first_and_last_layers_stay_on_worker_0(tmp_path):
    layers = {
        "first": layer("Sequential", layer("Linear", 8, 4096), layer("Linear", 4096, 4)),
        "middle": layer("Linear", 4, 4),
        "last": layer("Sequential", layer("Linear", 4, 4096), layer("Linear", 4096, 4)),
    }
    config = compose(tmp_path, RATE_FREE, "partition=ushape", "trainer.steps=1", model={"layers": layers})
    workers = assert_exact(config, tmp_path / "run").workers
    assert 0 < workers[0]["bytes_sent"] < 4 * 4096  # less than the smallest of their large tensors


WIDE = {"layers": {"first": layer("Linear", 8, 256), "block": layer("Linear", 256, 256, _repeat_=4)}}


@pytest.mark.long
def test_one_that_does_not_fit_worker_0_is_refused_unless_that_is_allowed(tmp_path):
    settings = [RATE_FREE, "partition.memory_gb=0.0025", "trainer.steps=3"]
    with pytest.raises(StagewiseError, match=r"RateFree .* exact only in one place.*trainer\.allow_inexact=true"):
        stagewise.train(compose(tmp_path, *settings, model=WIDE), tmp_path / "run")
    config = compose(tmp_path, *settings, "trainer.allow_inexact=true", model=WIDE)
    (caveat,) = stagewise.train(config, tmp_path / "run").caveats
    assert "results depend on the cut" in caveat
    assert losses(tmp_path / "run") != pytest.approx(train_plainly(config)[0], abs=1e-5)


@pytest.mark.long
def test_the_plan_counts_it_on_worker_0(tmp_path):
    def state_bytes(optimizer):
        spec = make_spec(compose(tmp_path, optimizer, "partition.cuts=[block.2]", model=WIDE))
        found = inspect_job(Inspect(0, spec, {}, None), Datasets(spec, None), print)
        planner = Planner(found.spec, found.profile)
        return [stage.state for stage in planner.memory(planner.first_plan())]

    first, second = 4 * (9 * 256 + 2 * 257 * 256), 4 * 2 * 257 * 256
    # Each keeps one copy of a parameter, beside its value and its gradient.
    assert state_bytes(chosen("Anchored")) == [3 * first, 3 * second]
    assert state_bytes(RATE_FREE) == [3 * first + 4 * second, 2 * second]


@pytest.mark.long
def test_state_for_other_parameters_is_refused_and_the_checkpoint_stays(tmp_path):
    settings, run = [chosen("Wrapper", "scripts"), "trainer.steps=2"], tmp_path / "run"
    stagewise.train(compose(tmp_path, *settings, "model.freeze=[first]"), run)
    settings += ["trainer.steps=4", f"trainer.resume={run}"]
    with pytest.raises(StagewiseError, match=r"other sets of parameters.*trainer\.allow_inexact=true"):
        stagewise.train(compose(tmp_path, *settings), run)
    (caveat,) = stagewise.train(compose(tmp_path, *settings, "trainer.allow_inexact=true"), run).caveats
    assert "would start afresh" in caveat and len(losses(run)) == 4


@pytest.mark.long
def test_with_lora_on_packed_chats_in_a_u(tmp_path, transformers_imported):
    talks = chats.conversations()
    file = chats.write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in talks))
    chats.save_chat_model(tmp_path / "llama", "llama")
    settings = ["optimizer=sgd", RATE_FREE, "partition=ushape"]
    config = stagewise.compose([*chats.lora_overrides(tmp_path / "llama", file), *settings])
    assert stagewise.train(config, tmp_path / "run").caveats == []
    chats.assert_like_peft(tmp_path / "run", chats.train_with_peft(config, talks))
