"""action=generate, against transformers' own."""

import json

import pytest
import torch

import stagewise
from stagewise import StagewiseError

from support.chats import conversations, generated, greedy, lora_overrides, open_model, save_chat_model, write_jsonl
from support.generating_objective import PROMPTS as TOKEN_PROMPTS
from support.needs import downloaded, long
from support.runs import read_json

pytestmark = pytest.mark.usefixtures("transformers_imported")
PROMPTS = [chat[0]["content"] for chat in conversations(7)]


def generate(run_dir, *overrides):
    config = stagewise.compose(["action=generate", "generate.max_new_tokens=9", "trainer.threads=1", *overrides])
    return generated(stagewise.train(config, run_dir).run_dir)


@pytest.fixture
def prompts(tmp_path):
    return f"data.path={write_jsonl(tmp_path / 'prompts.jsonl', ({'prompt': own} for own in PROMPTS))}"


@pytest.mark.parametrize(
    ("family", "partition"),
    [
        ("llama", "2way"),
        long("gemma2", "ushape"),
        long("gpt2", "single"),
        long("mixtral", "2way"),
        long("mamba", "2way"),
    ],
)
def test_a_file_of_prompts(tmp_path, prompts, family, partition):
    name = save_chat_model(tmp_path / "model", family, tie_word_embeddings=family == "mamba")
    lines = generate(
        tmp_path / "run",
        "model=huggingface",
        f"model.name={name}",
        prompts,
        f"partition={partition}",
        "data.batch_size=4",
    )
    expected = [greedy(*open_model(name), prompt, 9) for prompt in PROMPTS]
    assert [(line["prompt"], line["text"]) for line in lines] == list(zip(PROMPTS, expected, strict=True))
    assert len(set(expected)) > 1


@pytest.mark.parametrize(("dtype", "tied"), [(torch.bfloat16, True)])
def test_a_model_wide_enough_for_the_decode_kernel(tmp_path, prompts, dtype, tied):
    name = save_chat_model(
        tmp_path / "model", dtype=dtype, hidden_size=256, tie_word_embeddings=tied, initializer_range=0.1
    )
    lines = generate(tmp_path / "run", "model=huggingface", f"model.name={name}", prompts, "trainer.threads=2")
    opened = open_model(name)
    assert [line["text"] for line in lines] == [greedy(*opened, prompt, 9) for prompt in PROMPTS]
    assert len({line["text"] for line in lines}) > 1


@pytest.mark.long
def test_one_prompt_to_a_trained_adapter_is_streamed(tmp_path, capsys):
    name = save_chat_model(tmp_path / "model", tie_word_embeddings=False, eos_token_id=0)
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in conversations()))
    stagewise.train(
        stagewise.compose([*lora_overrides(name, file), "optimizer.lr=0.005", "partition=single"]), tmp_path / "run"
    )
    asked = ['generate.prompt="w1 w2"', "+generate.config.suppress_tokens=[2]"]  # else it would end its turn at once
    (line,) = generate(tmp_path / "answer", f"from_run={tmp_path}/run", *asked)
    tuned, base = open_model(name, tmp_path / "run" / "adapter"), open_model(name)
    tuned[0].generation_config.suppress_tokens = base[0].generation_config.suppress_tokens = [2]
    assert line["text"] == greedy(*tuned, "w1 w2", 9) != greedy(*base, "w1 w2", 9) and line["text"]
    assert f"\n{line['text']}\n" in capsys.readouterr().out


@pytest.mark.long
def test_sampling_follows_the_seed_alone(tmp_path, prompts):
    basics = [
        "model=huggingface",
        f"model.name={save_chat_model(tmp_path / 'model')}",
        prompts,
        "generate.temperature=2",
    ]
    first = generate(tmp_path / "a", *basics)
    assert first == generate(tmp_path / "b", *basics, "partition=single", "data.batch_size=2")
    assert first != generate(tmp_path / "c", *basics, "seed=1")


@pytest.mark.long
def test_smollm2(tmp_path):
    name = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    (tmp_path / "prompts.txt").write_text("What is a heap?\n\nName a colour.\n")
    lines = generate(tmp_path / "run", "model=huggingface", f"model.name={name}", f"data.path={tmp_path}/prompts.txt")
    opened = open_model(name)
    assert [line["text"] for line in lines] == [
        greedy(*opened, own, 9) for own in ("What is a heap?", "Name a colour.")
    ]


def test_a_model_of_bytes(tmp_path):
    small = ["model.depth=2", "model.width=16", "trainer.threads=1"]
    stagewise.train(
        stagewise.compose([*small, "trainer.steps=2", "data.val=null", "partition=single"]), tmp_path / "run"
    )
    (line,) = generate(tmp_path / "answer", f"from_run={tmp_path}/run", "generate.prompt=import")
    model, tokens = stagewise.load_model(tmp_path / "run"), list(b"import")
    for _ in range(9):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    assert line["text"] == bytes(tokens[6:]).decode(errors="replace")
    with pytest.raises(StagewiseError, match="needs a prompt"):
        generate(tmp_path / "none", f"from_run={tmp_path}/run")


@pytest.mark.long
def test_an_objective_generates_with_the_weights_of_the_moment(tmp_path):
    name = save_chat_model(tmp_path / "model", tie_word_embeddings=False)
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in conversations()))
    overrides = [item for item in lora_overrides(name, file) if not item.startswith("data.val")]
    objective = ["+objective._target_=support.generating_objective.Generating", f"+objective.file={tmp_path}/answers"]
    stagewise.train(stagewise.compose([*overrides, *objective, "optimizer.lr=0.01"]), tmp_path / "run")
    first, *_, last = map(json.loads, (tmp_path / "answers").read_text().splitlines())
    for answers, adapter in ((first, None), (last, tmp_path / "run" / "adapter")):
        model, _ = open_model(name, adapter)
        expected = [model.generate(torch.tensor([own]), max_new_tokens=6)[0, len(own) :] for own in TOKEN_PROMPTS]
        assert answers == [tokens.tolist() for tokens in expected]
    assert first != last


@pytest.mark.long
def test_no_more_answers_are_under_way_than_asked_for_and_a_signal_drops_their_step(tmp_path):
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in conversations()))
    job = lora_overrides(save_chat_model(tmp_path / "model"), file)
    objective = ["+objective._target_=support.generating_objective.Signalled", f"+objective.file={tmp_path}/most"]
    stagewise.train(stagewise.compose([*job, *objective]), tmp_path / "run")
    summary = read_json(tmp_path / "run", "summary.json")
    assert (summary["status"], summary["steps"], (tmp_path / "most").read_text()) == ("interrupted", 1, "3")
    assert (tmp_path / "run" / "checkpoints" / "step-00000001").exists()


@pytest.mark.long
def test_a_base_model_stops_at_the_end_token_that_it_was_trained_on(tmp_path):
    name = save_chat_model(tmp_path / "model", tie_word_embeddings=False, eos_token_id=0)
    file = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "w1", "completion": "w2 w3"}] * 4)
    job = [*lora_overrides(name, file), "trainer.steps=30", "optimizer.lr=0.02", "adapter.merge=true"]
    stagewise.train(stagewise.compose([*job, "partition=single"]), run := tmp_path / "run")
    (line,) = generate(tmp_path / "answer", f"from_run={run}", "generate.prompt=w1", "partition=single")
    assert (line["text"], line["finish_reason"]) == ("w2 w3", "stop")
    assert greedy(*open_model(run / "weights"), "w1", 9) == "w2 w3"
    assert json.loads((run / "adapter" / "generation_config.json").read_text())["eos_token_id"] == [0, 2]
    assert stagewise.load_model(run).generation_config.eos_token_id == [0, 2]


def test_a_system_prompt_a_stop_text_references_and_longrope(tmp_path):
    """Some prompts share the cache, some pass longrope's length while they are answered, and some begin beyond it."""
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [3.0, 9.0], "factor": 4.0}
    lengths = {"rope_parameters": rope | {"original_max_position_embeddings": 12}, "head_dim": 4}
    name = save_chat_model(tmp_path / "model", tie_word_embeddings=False, **lengths)
    (model, tokenizer), texts = open_model(name), []
    for prompt in PROMPTS:
        chat = [{"role": "system", "content": "w1 w2 w3"}, {"role": "user", "content": prompt}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**given, max_new_tokens=9, use_cache=False)[0, given["input_ids"].shape[1] :]
        texts.append((tokenizer.decode(answer, skip_special_tokens=True), "stop" if answer[-1] == 2 else "length"))
    stop = " ".join(max(texts, key=lambda own: len(own[0]))[0].split()[3:5])
    file = write_jsonl(tmp_path / "chats.jsonl", ({"prompt": own, "completion": "w7"} for own in PROMPTS))
    asking = [f"data.path={file}", "data.batch_size=3", "generate.system=w1 w2 w3", f"generate.stop=['{stop}']"]
    assert generate(tmp_path / "run", "model=huggingface", f"model.name={name}", *asking) == [
        {
            "prompt": prompt,
            "text": text.partition(stop)[0],
            "reference": "w7",
            "finish_reason": "stop" if stop in text else reason,
        }
        for prompt, (text, reason) in zip(PROMPTS, texts, strict=True)
    ]
    assert any(stop not in text and reason == "length" for text, reason in texts)
