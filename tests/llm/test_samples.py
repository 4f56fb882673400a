"""Answers to held-out prompts in the course of a run, and exact match, against transformers with PEFT."""

import json
import math
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stagewise
from stagewise import StagewiseError
from stagewise.training.exact_match import may_match
from stagewise.training.samples import SampleBudget

from support.background import Background
from support.chats import adapter_of, conversations, greedy, open_model, save_chat_model, write_jsonl
from support.runs import losses, metrics, wait_until

pytestmark = pytest.mark.usefixtures("transformers_imported")
PROMPTS = ["w1 w2", "w1 w2", "w3", "w4 w5 w6", "w7", "w8 w9"]
TOKENS = 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, chats, and held-out ones of which the untrained model has every second right."""
    folder = tmp_path_factory.mktemp("samples")
    model, tokenizer = open_model(save_chat_model(folder / "model"))
    write_jsonl(folder / "chats.jsonl", ({"messages": chat} for chat in conversations(12)))
    answers = [greedy(model, tokenizer, prompt, TOKENS) + " w0" * (number % 2) for number, prompt in enumerate(PROMPTS)]
    rows = ({"instruction": prompt, "output": answer} for prompt, answer in zip(PROMPTS, answers, strict=True))
    write_jsonl(folder / "held_out.jsonl", rows)
    return folder


def job(folder, *overrides, model="model"):
    words = ["model=huggingface", f"model.name={folder / model}", "adapter=lora", "data=chat", "data.batch_size=4"]
    words += [f"data.path={folder}/chats.jsonl", f"data.val_path={folder}/held_out.jsonl", "trainer.threads=1"]
    words += ["trainer.steps=4", "trainer.eval_every=2", "optimizer.lr=0.01", "generate.samples_share=null"]
    return stagewise.compose([*words, f"generate.max_new_tokens={TOKENS}", *overrides])


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def samples(run_dir):
    return lines(run_dir / "samples.jsonl")


def answers_of(folder, adapter=None, prompts=("w1 w2", "w3", "w4 w5 w6"), model="model"):
    return [greedy(*open_model(folder / model, adapter), prompt, TOKENS) for prompt in prompts]


def test_samples_are_transformers_answers_and_change_nothing_that_is_learned(folder, tmp_path, capfd):
    settings = ["adapter.dropout=0.1", "trainer.ema=0.5"]
    watching = [
        "metrics=exact_match",
        "callbacks=tensorboard",
        "+callbacks.mine._target_=support.recorded.KeepingSamples",
    ]
    stagewise.train(job(folder, *settings, *watching), run := tmp_path / "run")
    found, held_out = samples(run), lines(folder / "held_out.jsonl")
    assert [(line["step"], line["prompt"]) for line in found] == [
        (step, prompt) for step in (0, 2, 4) for prompt in ("w1 w2", "w3", "w4 w5 w6")
    ]
    assert [line["reference"] for line in found[:3]] == [held_out[row]["output"] for row in (0, 2, 3)]
    before, after = answers_of(folder), answers_of(folder, run / "adapter")
    assert [line["text"] for line in found[:3] + found[6:]] == before + after and before != after
    assert lines(run / "seen.jsonl") == [[step, found[at : at + 3]] for step, at in ((0, 0), (2, 3), (4, 6))]
    assert before[0].encode() in next((run / "tensorboard").iterdir()).read_bytes()
    shown = capfd.readouterr().out
    assert f"step 0  3 samples:\n  prompt     w1 w2\n  answer     {before[0]}" in shown
    assert "% of tokens  val_exact_match" in shown and after[0] in (run / "report.html").read_text()

    stagewise.train(job(folder, *settings, "generate.samples=0"), plain := tmp_path / "plain")
    assert losses(plain) == losses(run) and not (plain / "samples.jsonl").exists()
    torch.testing.assert_close(adapter_of(plain), adapter_of(run), rtol=0, atol=0)


@pytest.mark.parametrize(
    "cut", ["partition=single", pytest.param("partition.replicas=2", marks=pytest.mark.long)], ids=["one", "replicas"]
)
def test_exact_match_counts_whole_answers_and_its_highest_is_the_best(folder, tmp_path, cut):
    settings = ["metrics=exact_match", "trainer.monitor=val_exact_match", "trainer.steps=2", "trainer.eval_every=1"]
    settings += ["lr_scheduler._target_=torch.optim.lr_scheduler.ConstantLR", "+lr_scheduler.factor=1e-9"]
    config = job(folder, *settings, "+lr_scheduler.total_iters=1", "optimizer.lr=1", cut)
    result = stagewise.train(config, run := tmp_path / "run")
    trained = answers_of(folder, run / "adapter", PROMPTS)
    right = sum(text == row["output"] for text, row in zip(trained, lines(folder / "held_out.jsonl"), strict=True))
    assert [line["val_exact_match"] for line in metrics(run) if "val_loss" in line] == [0.5, right / 6] and right < 3
    assert (result.monitor, result.best_evaluation["step"]) == ("max val_exact_match", 1)


@pytest.mark.long
def test_each_steps_samples_stand_once_after_a_restart_and_a_resume(folder, tmp_path):
    holding = f"+callbacks.mine={{_target_:support.recorded.HoldingAfterSamples,step:4,gate:'{tmp_path}/open'}}"
    run = Background(job(folder, holding, "trainer.checkpoint_every=3"), run_dir := tmp_path / "run").await_steps(4)
    wait_until((run_dir / "held").exists)
    run.signal(1, signal.SIGKILL)
    (tmp_path / "open").touch()
    assert run.result().restarts == 1
    stagewise.train(job(folder, f"trainer.resume={run_dir}", "trainer.steps=5"), run_dir)
    assert [line["step"] for line in samples(run_dir)] == [step for step in (0, 2, 4, 5) for _ in range(3)]
    config = stagewise.compose([f"from_run={run_dir}/adapter", "action=evaluate", f"generate.max_new_tokens={TOKENS}"])
    stagewise.train(config, tmp_path / "scored")
    assert [line["text"] for line in samples(tmp_path / "scored")] == answers_of(folder, run_dir / "adapter")


@pytest.mark.long
def test_a_model_without_a_cache_gives_samples_too(folder, tmp_path):
    save_chat_model(folder / "bloom", "bloom")
    stagewise.train(job(folder, "trainer.steps=1", model="bloom"), run := tmp_path / "run")
    assert [line["text"] for line in samples(run)[3:]] == answers_of(folder, run / "adapter", model="bloom")


@pytest.mark.long
def test_samples_that_were_left_out_are_made_up_at_the_end_and_their_failure_loses_nothing(folder, tmp_path, capfd):
    settings = [
        "+callbacks.mine._target_=support.recorded.Hurrying",
        "generate.samples_share=0",
        "trainer.eval_every=1",
    ]
    config = job(folder, *settings, "+metrics.mine._target_=support.recorded.BreakingGeneration")
    with pytest.raises(StagewiseError, match=r"(?s)worker 1: .*ZeroDivisionError.*add generate\.samples=0"):
        stagewise.train(config, run := tmp_path / "run")
    assert [line["step"] for line in samples(run)] == [0, 0, 0] and (run / "checkpoints" / "step-00000002").exists()
    assert [line["step"] for line in metrics(run) if "val_loss" in line] == [1, 2]
    assert capfd.readouterr().out.count("Some evaluations get no samples") == 1


def test_exact_match_is_refused_where_there_are_no_answers(folder, tmp_path):
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": "w1 w2 w3"}])
    with pytest.raises(StagewiseError, match=r"metrics\.exact_match compares .* metrics\.exact_match=null"):
        stagewise.train(job(folder, "metrics=exact_match", f"data.val_path={texts}"), tmp_path / "run")


@pytest.mark.long
def test_the_cache_of_samples_counts_in_the_plan(folder, tmp_path):
    save_chat_model(folder / "long", max_position_embeddings=10**8)
    config = job(
        folder, "generate.max_new_tokens=90000000", "partition.memory_gb=2", "model.offload=never", model="long"
    )
    with pytest.raises(StagewiseError, match=r"cache for answering 3 prompts at once.*generate\.samples"):
        stagewise.train(config, tmp_path / "run")


@pytest.mark.parametrize(
    ("text", "is_open", "may"),
    [
        (" The la", False, True),
        ("The lamp", False, False),
        ("The laser. And", False, False),
        ("<thi", False, True),
        ("<think>Hm, a lamp", False, True),
        ("<think>Hm</think>\nThe", False, True),
        ("<think>Hm</think>\nA", False, False),
        ("Hm, a lamp", True, True),
        ("Hm</think> The l", True, True),
    ],
)
def test_an_answer_is_given_up_only_once_it_cannot_match(text, is_open, may):
    assert may_match(text, "The laser.", is_open) is may


@given(st.integers(1, 300), st.floats(0.1, 60), st.floats(0.1, 30), st.floats(1, 12))
def test_samples_keep_to_a_tenth_wherever_the_first_and_the_last_fit(evaluations, between, shortest, stretch):
    budget, elapsed, spent, taken = SampleBudget(0.1), 0.0, 0.0, 0
    for number in range(evaluations + 1):
        elapsed += between * bool(number)
        if (seconds := budget.seconds(elapsed, number / evaluations)) is not None:
            cost = min(shortest * stretch, max(shortest, seconds))
            budget.spend(cost, shortest)
            elapsed, spent, taken = elapsed + cost, spent + cost, taken + 1
    unavoidable = max(1.0, shortest) + shortest
    assert (
        taken >= 2
        and spent <= max(0.1 * elapsed + unavoidable / evaluations, unavoidable, 3.0 + unavoidable / 2) + 1e-6
    )
    if between >= 40 * max(1.0, shortest):
        assert taken == evaluations + 1
    assert SampleBudget(None).seconds(0.0, 0.5) == math.inf
