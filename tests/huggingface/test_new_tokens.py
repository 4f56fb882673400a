"""`model.new_tokens`, against transformers and PEFT."""

import json

import pytest
import torch

import stagewise
from stagewise import StagewiseError
from stagewise.common.extras import library
from stagewise.huggingface.new_tokens import NewTokens

from support import family_trial
from support.chats import conversations, lora_overrides, padded, save_chat_model, write_jsonl
from support.families import VOCABULARY
from support.family_trial import open_whole
from support.runs import losses
from support.tiny_models import save_tiny_model, tiny_config

TOKENS = 'model.new_tokens=["<a>","<b>"]'
CHATS = conversations(8, ["w1", "w2", "<a>", "<b>"])


def job(tmp_path, *overrides, **changes):
    model = save_chat_model(tmp_path / "model", **changes)
    file = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    return stagewise.compose([*lora_overrides(model, file), TOKENS, *overrides])


def rows(model):
    return torch.stack([model.get_input_embeddings().weight, model.get_output_embeddings().weight]).detach()


@pytest.mark.parametrize(("tied", "spare"), [(True, 0), (False, 0), (False, 8)])
def test_only_the_new_rows_are_made_and_the_seed_decides_them(tmp_path, tied, spare):
    def built(*overrides):
        changes = {"tie_word_embeddings": tied, "vocab_size": VOCABULARY + spare}
        return rows(stagewise.build_model(job(tmp_path, "adapter=none", *overrides, **changes)))

    first, again, other, plain = built(), built(), built("seed=1"), built("model.new_tokens=[]")
    assert first.shape[1] == VOCABULARY + max(2, spare) and torch.equal(first, again)
    assert (first != other).any(2).all(0).nonzero().flatten().tolist() == [VOCABULARY, VOCABULARY + 1]
    assert torch.equal(first[:, :VOCABULARY], plain[:, :VOCABULARY]) and torch.equal(first[0], first[1]) == tied
    assert not torch.equal(first[:, VOCABULARY], first[:, VOCABULARY + 1])


def test_an_embedding_with_further_rows_for_images_grows_too(tmp_path):
    folder = save_tiny_model(tmp_path / "model", "mllama")
    size = len(library().AutoTokenizer.from_pretrained(folder))
    published = open_whole(folder, "mllama")
    rows = len(published.get_output_embeddings().weight)
    tokens = json.dumps([f"<{number}>" for number in range(size, rows + 2)])
    config = stagewise.compose([*family_trial.job(folder, tmp_path), f"model.new_tokens={tokens}"])
    grown, text = stagewise.build_model(config).eval(), torch.arange(5, 12)[None]
    torch.testing.assert_close(grown(text).logits[..., :size], published(text).logits[..., :size])
    assert grown(torch.tensor([[rows + 1]])).logits.shape[2] == rows + 2


def test_gemma_3n_takes_no_further_token(tmp_path):
    tokenizer = library().AutoTokenizer.from_pretrained(save_chat_model(tmp_path))
    assert NewTokens(["w3"], tokenizer, tiny_config("gemma3n")).ids == {"w3": tokenizer.encode("w3")[0]}
    with pytest.raises(StagewiseError, match="adds <a>, but Gemma 3n takes any further token for a sound"):
        NewTokens(["w3", "<a>"], tokenizer, tiny_config("gemma3n"))


@pytest.mark.long
def test_a_whole_model_opens_in_transformers_and_takes_further_tokens(tmp_path, transformers_imported):
    config = job(tmp_path, "adapter=none", "trainer.steps=2", "optimizer.lr=0.01", tie_word_embeddings=True)
    start, run = stagewise.build_model(config), stagewise.train(config, tmp_path / "run").run_dir
    tokenizer = library().AutoTokenizer.from_pretrained(run / "weights")
    assert tokenizer.encode("<a> <b>") == [VOCABULARY, VOCABULARY + 1]
    assert losses(run)[0] == pytest.approx(start(**padded(tokenizer, CHATS[:4])).loss.item(), abs=1e-4)
    trained = rows(library().AutoModelForCausalLM.from_pretrained(run / "weights"))
    assert (trained != rows(start))[:, VOCABULARY:].any(2).all()

    further = 'model.new_tokens=["<c>"]'
    for words in (
        [f"from_run={run}"],
        [*lora_overrides(tmp_path / "model", config.data.path), "adapter=none", f"model.weights={run}"],
    ):
        grown = rows(stagewise.build_model(stagewise.compose([*words, further])))
        assert grown.shape[1] == VOCABULARY + 3 and torch.equal(grown[:, :-1], trained)


@pytest.mark.long
@pytest.mark.parametrize("tied", [True, False])
def test_lora_trains_the_new_rows_and_peft_opens_them(tmp_path, transformers_imported, tied):
    config = job(tmp_path, "trainer.steps=2", "optimizer.lr=0.01", "adapter.merge=true", tie_word_embeddings=tied)
    start, run = stagewise.build_model(config), stagewise.train(config, tmp_path / "run").run_dir
    batch = padded(library().AutoTokenizer.from_pretrained(run / "adapter"), CHATS[:4])
    assert losses(run)[0] == pytest.approx(start(**batch).loss.item(), abs=1e-4)
    merged = library().AutoModelForCausalLM.from_pretrained(run / "weights", dtype=torch.float32)
    adapted = library("peft").AutoPeftModelForCausalLM.from_pretrained(run / "adapter", dtype=torch.float32)
    logits = stagewise.load_model(run / "adapter")(**batch).logits
    for model in (merged, adapted):
        torch.testing.assert_close(model(**batch).logits, logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(StagewiseError, match="adds <c>, but"):
        stagewise.build_model(stagewise.compose([f"from_run={run}/adapter", 'model.new_tokens=["<c>"]']))
    untrained = rows(stagewise.build_model(job(tmp_path, "adapter=none", tie_word_embeddings=tied)))
    assert (rows(merged) != untrained).any(2).all(0).nonzero().flatten().tolist() == [VOCABULARY, VOCABULARY + 1]
