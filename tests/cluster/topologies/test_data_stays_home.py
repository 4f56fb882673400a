"""Everything that worker 0 sends to the hosts of an ssh run is recorded, and searched for the data."""

import json
import re
from collections.abc import Mapping

import numpy as np
import pytest
import tokenizers
import torch

from stagewise.transport.codec import decode

from support.chats import SPECIAL, conversations, generated, lora_overrides, open_model, save_chat_model, write_jsonl
from support.hosts import raised
from support.runs import ROOT, TRAIN, read_json
from support.ssh import Lab

pytestmark = pytest.mark.long
# No length, position or step of these runs is as large as the numbers of the data's tokens.
TOKENS, VOCABULARY = range(3000, 3040), 3040
WORDS = [f"secret{number}" for number in TOKENS]
PROMPTS = [" ".join(WORDS[start : start + 2 + start % 5]) for start in range(7)]


def save_model(folder):
    save_chat_model(folder, vocab_size=VOCABULARY, num_hidden_layers=4)
    names = [*SPECIAL, *(f"w{number}" for number in range(len(SPECIAL), TOKENS.start)), *WORDS]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "repetition_penalty": 1.3}))
    return folder


def leaves(value):
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def findings(tap, embedding):
    """The forms in which the data was sent, and the keys of the messages between workers."""
    found, keys = set(), []
    for file in sorted(tap.iterdir()):
        message = file.read_bytes()
        found |= {"text"} if b"secret" in message else set()
        if file.name.startswith("control"):
            listed = {int(number) for number in re.findall(rb"[\[,] ?(30\d\d)(?=[\],])", message)}
            found |= {"ids"} if listed & set(TOKENS) else set()
        elif message.startswith(b"SW"):
            key, value = decode(np.frombuffer(bytearray(message), np.uint8))
            keys.append(key)
            for leaf in (torch.as_tensor(own) for own in leaves(value) if isinstance(own, int | torch.Tensor)):
                if not leaf.is_floating_point():
                    found |= {"ids"} if set(leaf.flatten().tolist()) & set(TOKENS) else set()
                elif leaf.dim() > 1 and leaf.shape[-1] == embedding.shape[1]:
                    distances = torch.cdist(leaf.detach().flatten(0, -2).float(), embedding[TOKENS.start :])
                    found |= {"embeddings"} if (distances < 1e-2).any() else set()
    return found, keys


@pytest.fixture
def tapped(start, tmp_path, transformers_imported):
    """Runs a command over ssh, and returns it with what `findings` makes of its traffic."""
    model = save_model(tmp_path / "model")
    embedding = open_model(model)[0].get_input_embeddings().weight.detach()
    with raised("lan") as hosts:
        lab = Lab(hosts, start, tmp_path)
        lab.serve("n2")

        def tapped(name, *overrides):
            (tap := tmp_path / f"tap-{name}").mkdir()
            variables = [f"PYTHONPATH={ROOT}/tests/support/wiretap", f"WIRETAP={tap}"]
            ssh = ["topology=ssh", "topology.hosts=[n2]", f"hydra.run.dir={tmp_path / name}"]
            return lab.command("env", *variables, *TRAIN, *overrides, *ssh).finish(), *findings(tap, embedding)

        yield tapped


def test_training_and_generating_send_no_token(tapped, tmp_path):
    chats = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in conversations(12, WORDS)))
    job = [own for own in lora_overrides(tmp_path / "model", chats) if not own.startswith("data.val")]
    run, found, keys = tapped("train", *job, "data.val_fraction=0.25")
    assert not found and len(keys) > 20 and "inputs: none\n  labels: none" in run.out
    assert "secret" in (tmp_path / "train" / "samples.jsonl").read_text()
    assert all(own["layers"] for own in read_json(tmp_path / "train", "workers.json"))

    prompts = write_jsonl(tmp_path / "prompts.jsonl", ({"prompt": own} for own in PROMPTS))
    asking = ["action=generate", f"from_run={tmp_path}/train", f"data.path={prompts}", "generate.max_new_tokens=6"]
    run, found, keys = tapped("generate", *asking, "trainer.threads=1", "model.offload=always")
    assert "worker 1 keeps 0 B and streams" in run.out
    assert not found and "prompts: none\n  generated tokens: none" in run.out
    model, tokenizer = open_model(tmp_path / "model", tmp_path / "train" / "adapter")
    for prompt, line in zip(PROMPTS, generated(tmp_path / "generate"), strict=True):
        turn = [{"role": "user", "content": prompt}]
        given = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**given, max_new_tokens=6, do_sample=False)[0, given["input_ids"].shape[1] :]
        assert line["text"] == tokenizer.decode(answer, skip_special_tokens=True)


def test_pairs_answers_and_rewards_stay_too(tapped, tmp_path):
    rows = [{"prompt": chat[:1], "chosen": chat[1:2], "rejected": chat[-1:]} for chat in conversations(12, WORDS)[1::3]]
    job = [*lora_overrides(tmp_path / "model", write_jsonl(tmp_path / "pairs.jsonl", rows)), "trainer.steps=2"]
    _, found, keys = tapped("dpo", *job, "objective=dpo")
    assert not found and len(keys) > 10

    code = "odd = lambda completion_ids, **_: [own[0] % 2 for own in completion_ids]  # a secret"
    (tmp_path / "private" / "project" / "judging.py").write_text(code)
    tasks = write_jsonl(tmp_path / "tasks.jsonl", ({"prompt": row["prompt"]} for row in rows))
    rewarding = ["objective=grpo", "objective.rewards=[judging.odd]", "objective.beta=0.1", "generate.max_new_tokens=3"]
    _, found, keys = tapped("grpo", *job, *rewarding, f"data.path={tasks}")
    assert not found and len(keys) > 10


def test_the_recording_shows_the_data_that_the_user_has_let_go(tapped, tmp_path):
    chats = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in conversations(8, WORDS)))
    allowing = ["topology.allow_raw_input=true", "partition.cuts=[model.layers.0]"]
    run, found, _ = tapped("train", *lora_overrides(tmp_path / "model", chats), *allowing)
    assert found == {"ids", "embeddings"} and "inputs: in '" in run.out and "which are the data itself" in run.out

    asking = ["action=generate", f"from_run={tmp_path}/train", f"generate.prompt={WORDS[0]}"]
    run, found, _ = tapped("generate", *asking, "generate.max_new_tokens=2", "topology.allow_raw_input=true")
    assert found == {"ids"} and "generated tokens: worker 1 chooses them" in run.out
