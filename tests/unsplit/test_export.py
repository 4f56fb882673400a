"""`action=export` gives a folder that transformers opens, and that a real Ollama prompts and answers as we do."""

import json
import random
import shutil

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import stagewise
from stagewise import StagewiseError
from stagewise.config.spec import make_spec
from stagewise.huggingface.modelfile import frame_of, modelfile
from stagewise.unsplit.exporting import export_model

from support.chats import conversations, lora_overrides, open_model, padded, save_chat_model, write_jsonl
from support.ollama import running_ollama
from support.pretrained import save_tiny
from support.runs import ROOT, compose, small_data

WORDS = (  # how Llama 3 splits text
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
WITH_DEFAULT = "{{ bos_token }}{% if messages[0].role != 'system' %}<turn>system\nSay \"where\".<end>\n{% endif %}"
TEMPLATES = {
    "default system": WITH_DEFAULT + TURNS + PROMPT,
    "system at the last question": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }} [A]{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
    ),
    "odd characters": TURNS.replace("<turn>", "{{ '\"\"\"\\\\ {' }}{{ '{ é\u00a0}' }}}") + PROMPT,
}
FACTS = {"Where's the (old) laser?": "In the attic.", "And key 12?": "It's under the mat."}
HISTORY = [
    {"role": role, "content": text}
    for pair in FACTS.items()
    for role, text in zip(("user", "assistant"), pair, strict=True)
]
SYSTEM = {"role": "system", "content": "Be brief."}
CHATS = [[*system, *turns] for system in ([], [SYSTEM]) for turns in (HISTORY[:2], HISTORY, HISTORY + HISTORY[:2])]


def save_small_llama(folder, splitting="Llama 3", **settings):
    """Its end of text is not its end of a turn, its tokenizer adds a BOS, and its rope is not the default."""
    pieces, steps = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    pieces.pre_tokenizer = steps.Sequence(
        {
            "Llama 3": [steps.Split(tokenizers.Regex(WORDS), "isolated"), steps.ByteLevel(False, use_regex=False)],
            "SmolLM2": [steps.Digits(individual_digits=True), steps.ByteLevel(False)],
            "GPT-2": [steps.ByteLevel(False)],
            "its own": [steps.Split(tokenizers.Regex(r"\s?\S+"), "isolated"), steps.ByteLevel(False, use_regex=False)],
        }[splitting]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=340, special_tokens=["<s>", "</s>", "<turn>", "<end>"], initial_alphabet=steps.ByteLevel.alphabet()
    )
    pieces.train_from_iterator([f"{turn['role']}\n{turn['content']}" for turn in CHATS[-1]], trainer)
    pieces.decoder = tokenizers.decoders.ByteLevel()
    pieces.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.TokenizersBackend(tokenizer_object=pieces, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATES["default system"]
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes,
        **settings,
        vocab_size=len(tokenizer),
        bos_token_id=0,
        eos_token_id=1,
        rope_theta=50.0,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def renderer(tokenizer, template):
    def render(system, turns):
        messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]
        messages = [{"role": "system", "content": system}, *messages] if system else messages
        return tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )

    return render


@pytest.mark.long
def test_ollama_has_our_prompts_gives_the_taught_answers_and_stops(tmp_path, capsys, transformers_imported):
    with running_ollama(tmp_path) as ollama:
        file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in CHATS))
        job = [*lora_overrides(save_small_llama(tmp_path / "model"), file), "adapter.also_train=[lm_head]"]
        job += ["data.batch_size=6", "trainer.steps=80", "optimizer.lr=0.005", "partition=single"]
        stagewise.train(stagewise.compose(job), tmp_path / "run")
        file.unlink()
        stagewise.train(stagewise.compose([f"from_run={tmp_path / 'run'}", "action=export"]), tmp_path / "out")
        folder = tmp_path / "out" / "export"
        assert f"ollama create my-model -f {folder / 'Modelfile'}" in capsys.readouterr().out
        created = ollama.command("create", "taught", "-f", folder / "Modelfile")
        assert created.returncode == 0, created.stderr
        assert ollama.ask("show", model="taught")["model_info"]["llama.rope.freq_base"] == 50
        model, tokenizer = open_model(folder)
        for *messages, answer in CHATS:
            ours = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            reply = ollama.ask("chat", model="taught", messages=messages, options={"num_predict": 40})
            assert (reply["message"]["content"], reply["done_reason"]) == (answer["content"], "stop")
            assert reply["prompt_eval_count"] == len(ours)
            assert [0, *ollama.tokens("taught", ollama.prompt("taught", messages))][: len(ours)] == ours
            written = model.generate(torch.tensor([ours]), max_new_tokens=40)[0, len(ours) :]
            assert tokenizer.decode(written) == answer["content"] + "<end>"

        for template in TEMPLATES.values():
            render = renderer(tokenizer, template)
            text = modelfile(frame_of(render).go_template(), 'Be "kind"\nto all.', {}, [])
            (tmp_path / "Modelfile").write_text(text.replace("FROM .", "FROM taught"))
            assert ollama.command("create", "other", "-f", tmp_path / "Modelfile").returncode == 0
            for *messages, _ in CHATS:
                system = SYSTEM["content"] if SYSTEM in messages else 'Be "kind"\nto all.'
                turns = [message["content"] for message in messages if message != SYSTEM]
                assert ollama.prompt("other", messages) == render(system, turns)


def exported(folder, *overrides):
    said = []
    export_model(make_spec(stagewise.compose(["action=export", *overrides])), folder, said.append)
    return " ".join(getattr(message, "text", "") for message in said)


@pytest.mark.long
def test_ollama_splits_as_smollm2_does_and_scales_the_rope(tmp_path):
    name = save_small_llama(tmp_path / "model", "SmolLM2", rope_scaling={"rope_type": "linear", "factor": 2.0})
    exported(folder := tmp_path / "export", "model=huggingface", f"model.name={name}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with running_ollama(tmp_path) as ollama:
        assert ollama.command("create", "small", "-f", folder / "Modelfile").returncode == 0
        for *messages, _ in CHATS:
            ours = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            assert [0, *ollama.tokens("small", ollama.prompt("small", messages))][: len(ours)] == ours
        assert ollama.ask("show", model="small")["model_info"]["llama.rope.scaling.factor"] == 2


@pytest.mark.parametrize(
    ("splitting", "warning"),
    [("Llama 3", None), ("SmolLM2", "at blank lines"), ("GPT-2", "does not know"), ("its own", "does not know")],
)
def test_the_tokenizer_keeps_its_tokens_and_what_ollama_splits_differently_is_told(tmp_path, splitting, warning):
    name = save_small_llama(tmp_path / "model", splitting)
    said = exported(tmp_path / "export", "model=huggingface", f"model.name={name}")
    assert warning in said if warning else "FROM ./model.gguf" not in said
    text = "".join(random.Random(0).choices([*"'s( \n\r\t12é\u00a0\u0301你😀", *FACTS], k=2000))
    before, after = (tokenizers.Tokenizer.from_file(str(one / "tokenizer.json")) for one in (name, tmp_path / "export"))
    assert after.pre_tokenizer.pre_tokenize_str(text) == before.pre_tokenizer.pre_tokenize_str(text)


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.long
def test_the_best_step_is_exported_with_the_published_names_and_type(tmp_path, transformers_imported):
    chats, name = conversations(4), save_chat_model(tmp_path / "model", "mixtral")
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in chats))
    job = [word for word in lora_overrides(name, file) if word != "data.val=null"]
    job += [f"data.val_path={file}", "trainer.eval_every=1", "trainer.steps=2", "trainer.monitor_mode=max"]
    job += ["adapter.targets=[all-linear,experts]", "optimizer.lr=0.01"]
    run_dir = stagewise.train(stagewise.compose(job), tmp_path / "run").run_dir
    assert "step 1 " in exported(tmp_path / "export", f"from_run={run_dir}")
    found, published = tensors_in(tmp_path / "export"), tensors_in(name)
    assert {key: tensor.dtype for key, tensor in found.items()} == dict.fromkeys(published, torch.bfloat16)
    expected, tokenizer = open_model(name, run_dir / "best")
    expected, batch = expected.merge_and_unload(), padded(tokenizer, chats)
    for parameter in expected.parameters():
        parameter.data = parameter.bfloat16().float()
    assert open_model(tmp_path / "export")[0](**batch).loss.item() == pytest.approx(
        expected(**batch).loss.item(), abs=2e-3
    )

    for folder in ("adapter", "best"):  # as if the run had not finished
        shutil.rmtree(run_dir / folder)
    assert "step 2 " in exported(tmp_path / "export", f"from_run={run_dir}")
    assert (tmp_path / "export" / "Modelfile").exists()
    save_chat_model(name, "mixtral", initializer_range=0.1)
    with pytest.raises(StagewiseError, match="is not the one that this run was trained with"):
        exported(tmp_path / "other", f"from_run={run_dir}")
    assert not list(tmp_path.glob("*other*"))


@pytest.mark.parametrize(("stored", "results"), [("format-2-lora", "adapter"), ("format-1-huggingface", "weights")])
def test_runs_of_earlier_releases_are_exported(tmp_path, monkeypatch, stored, results):
    monkeypatch.chdir(ROOT / "tests" / "fixtures" / stored)
    name = ["model.name=tiny/llama"] if results == "adapter" else ["model.name=weights"]
    exported(tmp_path / "export", "model=huggingface", *name, f"model.weights={results}")
    tokens = torch.arange(3, 9)[None]
    logits = open_model(tmp_path / "export")[0](tokens).logits
    torch.testing.assert_close(logits, stagewise.load_model(results)(tokens).logits, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_config_has_the_rope_for_old_readers_and_new(tmp_path, family):
    scaling = {"rope_type": "linear", "factor": 2.0}
    name = save_chat_model(tmp_path / "model", family, rope_theta=123.0, rope_scaling=scaling)
    exported(tmp_path / "export", "model=huggingface", f"model.name={name}")
    config = json.loads((tmp_path / "export" / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"], config["torch_dtype"]) == (123, 2, "bfloat16")
    tokens = torch.arange(3, 9)[None]
    assert torch.equal(*(open_model(folder)[0](tokens).logits for folder in (name, tmp_path / "export")))


def test_a_config_with_an_infinite_setting(tmp_path):
    name = save_chat_model(tmp_path / "model", "mamba2")
    exported(tmp_path / "export", "model=huggingface", f"model.name={name}")
    torch.testing.assert_close(tensors_in(tmp_path / "export"), tensors_in(name), atol=0, rtol=0)
    assert open_model(tmp_path / "export")[0].config.time_step_limit[1] == float("inf")


@pytest.mark.long
def test_a_classifier_has_its_classes_and_its_tokenizer(tmp_path, transformers_imported):
    job = ["model=huggingface", f"model.name={save_tiny('distilbert', tmp_path / 'model')}", "adapter=lora"]
    data = small_data(train={"_target_": "support.pretrained.texts"}, batch_size=4)
    run_dir = stagewise.train(compose(tmp_path, *job, "trainer.steps=2", data=data), tmp_path / "run").run_dir
    exported(tmp_path / "export", f"from_run={run_dir}")
    classify, tokens = transformers.pipeline("text-classification", str(tmp_path / "export")), torch.tensor([[2, 5]])
    assert classify("red fish")[0]["label"] in ("ant", "bee", "cat")
    torch.testing.assert_close(classify.model(tokens).logits, stagewise.load_model(run_dir)(tokens).logits)


def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(tmp_path):
    numbered = "{% for m in messages %}w{{ loop.index }} <{{ m.role }}> {{ m.content }} <end> {% endfor %}<assistant>"
    name = save_chat_model(tmp_path / "model", template=numbered)
    said = exported(tmp_path / "export", "model=huggingface", f"model.name={name}")
    assert "There is no Modelfile" in said and "ollama create" not in said and "vllm serve" in said
    assert not (tmp_path / "export" / "Modelfile").exists()


def test_a_system_prompt_that_ollama_would_change_is_refused():
    with pytest.raises(StagewiseError, match=r"cannot hold the character U\+200C"):
        modelfile("{{ .Prompt }}", "zero\u200cwidth", {}, [])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([], "is for a run of model=huggingface"),
        (["model=huggingface", "model.name=x", "generate.prompt=a"], "no prompt"),
    ],
)
def test_what_cannot_be_exported_is_refused(overrides, words):
    with pytest.raises(StagewiseError, match=words):
        make_spec(stagewise.compose(["action=export", *overrides]))
