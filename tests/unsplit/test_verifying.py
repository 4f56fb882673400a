"""`action=verify` on chats and on another objective, and what its comparison must not pass over."""

import pytest
import torch

import stagewise
from stagewise.training.weight_samples import FINAL, INITIAL, LOSSES
from stagewise.unsplit.comparison import Comparison

from support.chats import conversations, lora_overrides, save_chat_model, write_jsonl
from support.runs import compose


@pytest.mark.long
@pytest.mark.parametrize("more", [["adapter.dropout=0.1", "model.frozen_dtype=int8"], ["adapter=none"]], ids=str)
def test_packed_chats_learn_what_the_padded_model_does(tmp_path, capsys, transformers_imported, more):
    model = save_chat_model(tmp_path / "model", tie_word_embeddings=True)
    file = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in conversations()])
    stagewise.train(stagewise.compose([*lora_overrides(model, file), "action=verify", *more]), tmp_path / "run")
    shown = capsys.readouterr().out
    assert "learns the same as plain PyTorch" in shown and "Chats are padded" not in shown


@pytest.mark.long
def test_an_objective_is_compared_with_its_plain_twin(tmp_path, capsys):
    own = ["action=verify", "+objective._target_=support.hard_examples.WithTwin", "+objective.share=0.5"]
    stagewise.train(compose(tmp_path, *own, "+objective.twins_share=0.5"), tmp_path / "run")
    assert "learns the same as plain PyTorch" in capsys.readouterr().out
    with pytest.raises(stagewise.StagewiseError, match="does not learn the same"):
        stagewise.train(compose(tmp_path, *own, "+objective.twins_share=0.9"), tmp_path / "other")


def test_a_tensor_that_only_one_side_has_is_a_difference():
    def record(**sizes):
        tensors = {stage + name: torch.ones(size) for name, size in sizes.items() for stage in (INITIAL, FINAL)}
        return tensors | {LOSSES: torch.ones(1)}

    found = Comparison(record(same=2, extra=2, resized=2), record(same=2, resized=3, lost=2), in_16_bits=False)
    assert found.unmatched == ["extra (only in this run)", "lost (not in this run)", "resized (of another size)"]
    assert Comparison(record(same=2), record(same=2), in_16_bits=False).unmatched == []
