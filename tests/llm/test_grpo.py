"""objective=grpo, against TRL's GRPOTrainer on the same answers."""

import json
import math
import signal

import pytest
import torch

import stagewise
from stagewise import StagewiseError
from stagewise.config.spec import make_spec
from stagewise.data.chats.conversation import Prompt
from stagewise.llm.rewards import Rewards
from stagewise.messages.control import Stopped
from stagewise.training.monitor import with_monitor
from stagewise.training.objective import open_objective

from support import preferences
from support.background import Background
from support.chats import adapter_of, save_chat_model
from support.needs import long
from support.preferences import answers_in, is_long, job, low_words, tasks, train_with_trl, trained_adapter
from support.runs import metrics, read_json

pytestmark = pytest.mark.usefixtures("transformers_imported")
NAMES = ("low_words", "is_long", "recorded", "breaks_once", "ends_a_child")
REWARDS = f"objective.rewards=[{','.join(f'support.preferences.{name}' for name in NAMES)}]"


@pytest.fixture
def grpo(tmp_path):
    (tmp_path / "mended").touch()

    def grpo(*overrides, family="llama"):
        if not (model := tmp_path / family).exists():
            save_chat_model(model, family)
        basics = [REWARDS, "objective.generations=4", "generate.max_new_tokens=8", "data.batch_size=2"]
        return job(tmp_path, model, "grpo", tasks(tmp_path), *basics, "trainer.steps=4", *overrides)

    return grpo


def assert_like_trl(run_dir, config, tmp_path):
    answers = answers_in(tmp_path, config.trainer.steps)
    log, tensors = train_with_trl(config, tasks(tmp_path), tmp_path / "trl", answers, [low_words, is_long])
    steps = [record for record in metrics(run_dir) if "loss" in record]
    names = {"loss": "loss", "reward": "reward", "reward_low_words": "rewards/low_words/mean"}
    names |= {"answer_tokens": "completions/mean_length"} | ({"kl": "kl"} if config.objective.beta else {})
    for ours, theirs in names.items():
        assert [record[ours] for record in steps] == pytest.approx([record[theirs] for record in log], abs=1e-3)
    torch.testing.assert_close(adapter_of(run_dir), tensors, atol=1e-4, rtol=0)
    return steps


def test_three_stages_match_trl_also_where_a_whole_step_has_equal_rewards(grpo, tmp_path):
    config = grpo("partition.stages=3", "data.batch_size=1")
    run_dir = stagewise.train(config, tmp_path / "run").run_dir
    steps = assert_like_trl(run_dir, config, tmp_path)
    assert [record["equal_groups"] for record in steps] == [0, 1, 0, 0]
    assert [record["reward_step"] for record in steps] == [0, 1, 2, 3]
    assert max(own.abs().max() for name, own in adapter_of(run_dir).items() if "lora_B" in name) > 1e-3
    cut_off = [sum(answer[-1] != 2 for answer in answers) / 4 for answers in answers_in(tmp_path, 4)]
    assert [record["cut_off"] for record in steps] == cut_off
    assert json.loads((tmp_path / "answers-0.json").read_text())["pid"] == read_json(run_dir, "workers.json")[0]["pid"]


@pytest.mark.long
@pytest.mark.parametrize("offload", ["auto", "always"])
def test_a_trained_adapter_with_a_penalty_matches_trl_after_a_kill(grpo, tmp_path, offload):
    grpo()
    start = trained_adapter(tmp_path / "llama", tmp_path / "start")
    settings = ["objective.beta=0.5", "generate.temperature=0.8", "trainer.checkpoint_every=1", "trainer.steps=6"]
    settings += [f"model.offload={offload}"]
    run = Background(config := grpo("partition.stages=3", f"adapter.weights={start}", *settings), tmp_path / "run")
    run.await_steps(2).signal(1, signal.SIGKILL)
    assert run.result().restarts == 1
    assert assert_like_trl(tmp_path / "run", config, tmp_path)[-1]["kl"] > 1e-3


@pytest.mark.long
def test_a_bad_reward_loses_nothing_and_the_cut_changes_no_answer(grpo, tmp_path):
    validation = f"data.val_path={tmp_path}/grpo.jsonl"
    whole = stagewise.train(grpo("partition=single", validation), tmp_path / "whole").run_dir
    answers = answers_in(tmp_path, 4)
    (tmp_path / "mended").unlink()
    cut = ["partition=ushape", "schedule=1f1b", "objective.at_once=3", "backend=rpc", validation]
    with pytest.raises(StagewiseError, match=r"support\.preferences\.breaks_once gave nan .*grpo\.jsonl, line 5"):
        stagewise.train(grpo(*cut), run_dir := tmp_path / "run")
    assert (run_dir / "checkpoints" / "step-00000002").exists()
    (tmp_path / "mended").touch()
    with pytest.raises(StagewiseError, match="the run began without that, so it has kept no copy"):
        stagewise.train(grpo(*cut, f"trainer.resume={run_dir}", "objective.beta=0.1"), run_dir)
    stagewise.train(grpo(*cut, f"trainer.resume={run_dir}"), run_dir)
    assert answers_in(tmp_path, 4) == answers
    torch.testing.assert_close(adapter_of(run_dir), adapter_of(whole), atol=1e-5, rtol=0)
    scores = metrics(run_dir)[-1]
    assert scores["val_reward"] == -scores["val_loss"] == metrics(whole)[-1]["val_reward"] > 0


@pytest.mark.parametrize(
    ("family", "overrides"),
    [long("bloom", []), long("llama", ["partition.replicas=2", "objective.beta=0.1", "schedule.recompute=true"])],
)
def test_verify_agrees_on_the_same_answers(grpo, tmp_path, capsys, family, overrides):
    stagewise.train(grpo("action=verify", *overrides, family=family), tmp_path / "run")
    assert "learns the same as plain PyTorch" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["objective.rewards=[support.preferences.low_wrods]"], r"objective\.rewards: .*low_words"),
        (["objective.beta=0.1", "adapter=none"], "Add adapter=lora, or set objective.beta=0"),
        (["generate.temperature=0"], "all answers of a group the same"),
        long(["generate.system=w1"], "begin each row's `prompt` with a system message"),
        long(["optimizer._target_=support.scripts.Averaging"], "is schedule-free"),
        (['generate.stop=[""]'], "generate.stop has an empty text"),
    ],
)
def test_mistakes(grpo, tmp_path, overrides, words):
    with pytest.raises(StagewiseError, match=words):
        stagewise.train(grpo(*overrides), tmp_path / "run")


@pytest.mark.long
def test_answers_with_no_reward_are_named(grpo, tmp_path, capsys):
    config = grpo("objective.rewards=support.preferences.recorded", f"data.val_path={tmp_path}/grpo.jsonl")
    with pytest.raises(StagewiseError, match=r"every reward gave None for every answer to data\.val"):
        stagewise.train(config, tmp_path / "run")
    assert "".join(capsys.readouterr()).count(f"gave None for an answer to {tmp_path}/grpo.jsonl, line 1.") == 1


@pytest.mark.parametrize(
    ("objective", "figure", "mode"),
    [
        ("grpo", "reward", "max"),
        ("grpo", "reward_is_long", "max"),
        ("grpo", "cut_off", "min"),
        ("dpo", "margin", "max"),
    ],
)
def test_the_best_step_has_the_highest_reward(objective, figure, mode):
    words = [f"objective={objective}", f"trainer.monitor=val_{figure}", "callbacks=early_stopping"]
    spec = make_spec(stagewise.compose([*words, *([REWARDS] if objective == "grpo" else [])]))
    spec, _ = with_monitor(spec, open_objective(spec, None).higher_is_better)
    assert spec.trainer.monitor_mode == spec.callbacks["early_stopping"]["mode"] == mode


@pytest.mark.long
@pytest.mark.parametrize("objective", [["objective=dpo"], ["objective=grpo", REWARDS]])
def test_a_plan_needs_no_data_and_says_what_it_leaves_out(tmp_path, capsys, objective):
    model = ["model=huggingface", f"model.name={save_chat_model(tmp_path / 'model')}", "adapter=lora"]
    config = stagewise.compose([*model, "data=chat", "data.length=32", "action=plan", "plan.gflops=1", *objective])
    stagewise.train(config, tmp_path / "run")
    shown = capsys.readouterr().out
    assert "Memory by worker" in shown and "The times leave out" in shown


def rewards_of(monkeypatch, function):
    monkeypatch.setattr(preferences, "low_words", function)
    prompts = [Prompt("ask", [1], None, {"n": n}, f"a.jsonl, line {n}") for n in (1, 1, 2, 2)]
    return Rewards(["support.preferences.low_words"])(prompts, list("abcd"), [[3]] * 4)[:, 0].tolist()


def test_a_reward_gets_texts_for_a_text_and_may_give_any_sequence_of_numbers(monkeypatch):
    def function(prompts, completions, n, **_):
        assert (prompts, completions) == (["ask"] * 4, list("abcd"))
        return torch.tensor(n) > 1

    assert rewards_of(monkeypatch, function) == [0, 0, 1, 1]


def test_a_reward_that_changes_its_arguments_changes_no_other_answer_and_no_token(monkeypatch):
    def function(prompts, completions, completion_ids, **_):
        for prompt, completion, tokens in zip(prompts, completions, completion_ids, strict=True):
            prompt += completion
            tokens.pop()
        return map(len, prompts)

    monkeypatch.setattr(preferences, "low_words", function)
    prompt, tokens = Prompt([{"role": "user", "content": "ask"}], [1]), [[3, 2], [4, 2]]
    assert Rewards(["support.preferences.low_words"])([prompt] * 2, ["a", "b"], tokens).tolist() == [[2], [2]]
    assert (len(prompt.given), tokens) == (1, [[3, 2], [4, 2]])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda n, **_: (1 / (2 - row) for row in n), r"(?s)failed on a.jsonl, line 2:.*ZeroDivisionError"),
        (lambda n, **_: [1 / (2 - own) for own in n], r"(?s)low_words failed on a.jsonl, line 2:.*ZeroDivisionError"),
        (lambda n, **_: [1.0], "low_words gave 1 value for the 4 answers to a.jsonl, line 1"),
        (lambda n, **_: 0.5, "gave 0.5 for the 4 answers"),
        (lambda n, **_: [0, 0, 0, math.inf], "gave inf for an answer to a.jsonl, line 2"),
        (lambda n, **_: ["1", 0, 0, 0], "gave '1' for an answer to a.jsonl, line 1"),
    ],
)
def test_a_bad_reward_is_named_with_its_row(monkeypatch, function, words):
    with pytest.raises(Stopped, match=words):
        rewards_of(monkeypatch, function)
