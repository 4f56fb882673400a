"""objective=dpo, against TRL's DPOTrainer."""

import math
import signal

import pytest
import torch

import stagewise
from stagewise import StagewiseError

from support.background import Background
from support.chats import adapter_of, conversations, save_chat_model
from support.needs import long
from support.preferences import job, pairs, train_with_trl, trained_adapter
from support.runs import losses, metrics, weights

pytestmark = pytest.mark.usefixtures("transformers_imported")
PAIRS = pairs()
TRLS_NAMES = {"loss": "loss", "margin": "rewards/margins", "reward_chosen": "rewards/chosen"}


@pytest.fixture
def dpo(tmp_path):
    def dpo(*overrides, family="llama", rows=PAIRS, **changes):
        if not (model := tmp_path / family).exists():
            save_chat_model(model, family, **changes)
        return job(tmp_path, model, "dpo", rows, "data.batch_size=4", "trainer.steps=5", *overrides)

    return dpo


def assert_like_trl(run_dir, config, tmp_path):
    log, tensors = train_with_trl(config, PAIRS, tmp_path / "trl")
    steps = [record for record in metrics(run_dir) if "loss" in record]
    for ours, theirs in TRLS_NAMES.items():
        expected = [record[theirs] for record in log]
        assert [record[ours] for record in steps] == pytest.approx(expected, abs=1e-3, rel=1e-4)
    assert [record["train_accuracy"] for record in steps[1:]] == [record["rewards/accuracies"] for record in log[1:]]
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.02
    found = adapter_of(run_dir) if config.adapter.kind == "lora" else weights(run_dir)
    torch.testing.assert_close(found, {name: tensors[name] for name in found}, atol=2e-4, rtol=0)


def test_three_stages_match_trl(dpo, tmp_path, capsys):
    validation = [f"data.val_path={tmp_path}/dpo.jsonl", "metrics=perplexity"]
    config = dpo("partition.stages=3", "adapter.dropout=0.5", *validation)
    stagewise.train(config, tmp_path / "run")
    assert "Shared prefixes are computed once" in capsys.readouterr().out
    assert_like_trl(tmp_path / "run", config, tmp_path)
    first, *_, scores = metrics(tmp_path / "run")
    assert first["samples"] == 4
    assert scores["val_loss"] < math.log(2) and scores["val_margin"] > 0 and scores["val_perplexity"] > 1
    assert scores["val_accuracy"] in (0.75, 0.875, 1)
    again = stagewise.compose([f"from_run={tmp_path}/run", "objective=dpo", "action=evaluate", "partition=single"])
    later = metrics(stagewise.train(again, tmp_path / "scored").run_dir)[-1]
    assert later["val_margin"] == pytest.approx(scores["val_margin"], abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("offload", ["auto", "always"])
def test_a_trained_adapter_is_the_reference_also_after_a_kill(dpo, tmp_path, offload):
    dpo()
    start = trained_adapter(tmp_path / "llama", tmp_path / "start")
    config = dpo("partition.stages=3", f"adapter.weights={start}", "trainer.checkpoint_every=1", "data.batch_size=1")
    config.trainer.steps, config.model.offload = 12, offload
    run = Background(config, tmp_path / "run")
    run.await_steps(2).signal(1, signal.SIGKILL)
    assert run.result().restarts == 1
    assert_like_trl(tmp_path / "run", config, tmp_path)


@pytest.mark.long
def test_a_whole_model_keeps_its_reference_across_a_resume(dpo, tmp_path):
    basics = ["adapter=none", "objective.loss=ipo", "optimizer.lr=0.0005", "partition=ushape", "backend=gloo"]
    stagewise.train(dpo(*basics, "trainer.steps=1"), tmp_path / "run")
    stagewise.train(config := dpo(*basics, f"trainer.resume={tmp_path}/run"), tmp_path / "run")
    assert_like_trl(tmp_path / "run", config, tmp_path)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [long("bloom", ["metrics=perplexity"]), long("gemma2", ["partition.replicas=2", "model.frozen_dtype=int8"])],
)
def test_verify_agrees_for_padded_and_packed_models(dpo, tmp_path, capsys, family, overrides):
    stagewise.train(dpo("action=verify", *overrides, family=family), tmp_path / "run")
    shown = capsys.readouterr().out
    assert "learns the same as plain PyTorch" in shown and ("are padded" in shown) == (family == "bloom")


@pytest.mark.long
def test_a_run_goes_on_from_a_supervised_one_at_a_rate_for_lora(dpo, tmp_path):
    dpo()
    first = ["model=huggingface", f"model.name={tmp_path}/llama", "adapter=lora", "data=chat", "trainer.steps=1"]
    (chats := tmp_path / "chats.jsonl").write_text('{"prompt": "w1 ", "completion": "w2"}\n' * 2)
    stagewise.train(stagewise.compose([*first, f"data.path={chats}", "data.val_fraction=0"]), tmp_path / "sft")
    second = [f"from_run={tmp_path}/sft", "objective=dpo", f"data.path={tmp_path}/dpo.jsonl", "trainer.steps=2"]
    run_dir = stagewise.train(stagewise.compose(second), tmp_path / "run").run_dir
    assert losses(run_dir)[0] == pytest.approx(math.log(2), abs=1e-5) and metrics(run_dir)[0]["lr"] == 1e-5
    assert stagewise.compose([f"from_run={run_dir}"]).optimizer.lr == 2e-4


@pytest.mark.parametrize(
    ("overrides", "rows", "words"),
    [
        (["objective.loss=hinge"], PAIRS, "loss=hinge.*sigmoid"),
        ([], [{"messages": chat} for chat in conversations()], "objective=supervised"),
        (["adapter=none", "action=evaluate", "data.val_fraction=0"], PAIRS, "without an adapter"),
    ],
)
def test_mistakes(dpo, tmp_path, overrides, rows, words):
    with pytest.raises(StagewiseError, match=words):
        stagewise.train(dpo(*overrides, rows=rows), tmp_path / "run")
