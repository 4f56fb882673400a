"""Whole runs on chats with a long system prompt, against transformers with PEFT on padded batches."""

import pytest

import stagewise

from support.chats import (
    WORDS,
    assert_like_peft,
    conversations,
    lora_overrides,
    open_model,
    padded,
    save_chat_model,
    train_with_peft,
    write_jsonl,
)
from support.needs import long
from support.runs import metrics

pytestmark = pytest.mark.usefixtures("transformers_imported")
# All chats begin with one long exchange, so the trunk is cut in pieces, and has labels of its own.
OPENING = [{"role": "user", "content": " ".join(WORDS * 6)}, {"role": "assistant", "content": "w1 w2"}]
CHATS = [OPENING + chat for chat in conversations(10)]


def run(tmp_path, family, *overrides, **changes):
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in CHATS))
    model = save_chat_model(tmp_path / "model", family, **changes)
    basics = [*lora_overrides(model, file), "optimizer=sgd", "optimizer.lr=0.02", "trainer.microbatches=4"]
    basics = [word for word in basics if word != "data.val=null"] + [f"data.val_path={file}"]
    stagewise.train(config := stagewise.compose([*basics, *overrides]), tmp_path / "run")
    return config


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        long("llama", ["partition.stages=3", "metrics=perplexity"]),
        long("gemma2", ["partition=ushape", "schedule.recompute=true", "schedule=1f1b", "backend=gloo"]),
        long("llama", ["partition.replicas=2", "schedule=interleaved"]),
    ],
)
def test_a_trunk_changes_nothing(tmp_path, capsys, family, overrides):
    config = run(tmp_path, family, *overrides)
    assert "Shared prefixes are computed once" in capsys.readouterr().out
    assert_like_peft(tmp_path / "run", train_with_peft(config, CHATS))
    model, tokenizer = open_model(config.model.name, tmp_path / "run" / "adapter")
    output, scores = model(**(batch := padded(tokenizer, CHATS))), metrics(tmp_path / "run")[-1]
    labels = batch["labels"][:, 1:]
    accuracy = (output.logits[:, :-1].argmax(2) == labels)[labels >= 0].float().mean()
    assert (scores["val_loss"], scores["val_accuracy"]) == pytest.approx(
        (output.loss.item(), accuracy.item()), abs=1e-4
    )
    if "metrics=perplexity" in overrides:
        assert scores["val_perplexity"] == pytest.approx(output.loss.exp().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "changes", "shares"),
    [long([], {}, True), long(["adapter.dropout=0.1"], {}, False), long([], {"attention_dropout": 0.1}, False)],
)
def test_nothing_is_shared_under_dropout(tmp_path, capsys, overrides, changes, shares):
    run(tmp_path, "llama", "action=plan", "plan.gflops=1", *overrides, **changes)
    assert ("Shared prefixes are computed once" in capsys.readouterr().out) == shares
