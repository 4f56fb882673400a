"""adapter=lora on chats, against transformers with PEFT on padded batches."""

import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

import stagewise
from stagewise import StagewiseError
from stagewise.common.extras import library

from support.background import Background
from support.chats import (
    adapter_of,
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
from support.oracle import train_plainly
from support.runs import compose, layer, losses, metrics, read_json, small_model, weights
from support.shallow import shallow

pytestmark = pytest.mark.usefixtures("transformers_imported")
CHATS = conversations()
SGD = ["optimizer=sgd", "optimizer.lr=0.02"]


@pytest.fixture
def job(tmp_path):
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in CHATS))

    def job(*overrides, family="llama", **changes):
        if not (tmp_path / family).exists():
            save_chat_model(tmp_path / family, family, **changes)
        return stagewise.compose([*lora_overrides(tmp_path / family, file), *SGD, *overrides])

    return job


@pytest.mark.long
def test_a_run_leaves_what_peft_and_transformers_open(job, tmp_path, capsys):
    config = job("partition.stages=3", "adapter.merge=true")
    run_dir = stagewise.train(config, tmp_path / "run").run_dir
    assert_like_peft(run_dir, train_with_peft(config, CHATS))
    shown = capsys.readouterr().out
    assert "8,704 of them trainable" in shown and "tokens/s" in shown and "padded" not in shown
    assert f"[[{CHATS[0][1]['content']} <end>]]" in shown
    adapted, tokenizer = open_model(config.model.name, run_dir / "adapter")
    batch = padded(tokenizer, CHATS[:4])
    assert metrics(run_dir)[0]["tokens"] == batch["attention_mask"].sum() - 4
    for other in (open_model(run_dir / "weights")[0], stagewise.load_model(run_dir / "adapter")):
        torch.testing.assert_close(other(**batch).logits, adapted(**batch).logits, atol=1e-4, rtol=1e-4)
    saved = [name for file in run_dir.glob("checkpoints/*/weights/*") for name in load_file(file)]
    assert saved and all("lora_" in name for name in saved) and not (run_dir / "frozen").exists()


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        long("gpt2", ["schedule.recompute=true"]),
        long("gemma2", ["partition=single", "trainer.microbatches=1"]),
        long("llama", ["partition.replicas=2", "adapter.targets=[q_proj,v_proj]"]),
        long("llama", ["partition=ushape", "schedule=1f1b", "model.frozen_dtype=fp32"]),
    ],
)
def test_packed_chats_under_other_settings(job, tmp_path, capsys, family, overrides):
    config = job(*overrides, family=family)
    stagewise.train(config, tmp_path / "run")
    assert "Chats are padded" not in capsys.readouterr().out
    assert_like_peft(tmp_path / "run", train_with_peft(config, CHATS))


@pytest.mark.parametrize("form", [long("nf4"), long("int8")])
def test_quantized_weights_are_those_of_bitsandbytes(job, tmp_path, form):
    functional = library("bitsandbytes.functional")

    def round_weights(model):
        for own in model.model.modules():
            if isinstance(own, torch.nn.Linear) and form == "nf4":
                own.weight.data = functional.dequantize_4bit(
                    *functional.quantize_4bit(own.weight.data, quant_type="nf4")
                )
            elif isinstance(own, torch.nn.Linear):
                own.weight.data = functional.int8_vectorwise_dequant(
                    *functional.int8_vectorwise_quant(own.weight.data)[:2]
                )

    config = job(f"model.frozen_dtype={form}", hidden_size=64, intermediate_size=64, initializer_range=0.1)
    stagewise.train(config, tmp_path / "run")
    assert_like_peft(tmp_path / "run", train_with_peft(config, CHATS, round_weights))


@pytest.mark.long
def test_all_weights_train_on_packed_chats(job, tmp_path):
    config = job("adapter=none", "trainer.steps=1", "metrics=perplexity", "data.val_fraction=0")
    model, tokenizer = open_model(config.model.name)
    model(**padded(tokenizer, CHATS[:4])).loss.backward()
    expected = {name: own - 0.02 * own.grad for name, own in model.named_parameters()}
    found = weights(stagewise.train(config, tmp_path / "run").run_dir)
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.long
def test_going_on_from_an_adapter_and_refusing_another_base(job, tmp_path):
    first = stagewise.train(job("trainer.steps=3"), tmp_path / "first").run_dir
    fourth = train_with_peft(job(), CHATS)[0][3]
    for number, start in enumerate((f"adapter.weights={first}/adapter", f"model.weights={first}")):
        run_dir = stagewise.train(job(start, "trainer.steps=1", "partition=single"), tmp_path / str(number)).run_dir
        assert losses(run_dir) == pytest.approx([fourth], abs=1e-4)
    with pytest.raises(StagewiseError, match=r"adapter\.rank=8, but the stored adapter has 16"):
        stagewise.train(job(f"trainer.resume={first}", "adapter.rank=8"), tmp_path / "rank")
    stored = load_file(file := tmp_path / "llama" / "model.safetensors")
    save_file(
        {name: own * 2 if name.endswith("1.mlp.up_proj.weight") else own.clone() for name, own in stored.items()}, file
    )
    with pytest.raises(StagewiseError, match=r"1\.mlp\.up_proj\.weight is not the one that this run was trained with"):
        stagewise.train(job(f"trainer.resume={first}"), tmp_path / "other")


@pytest.mark.long
def test_smollm2_in_three_stages_after_a_kill_and_under_another_cut(tmp_path):
    chats = conversations(8, ["the", "a", "red", "fish", "sings", "near", "our", "old", "heap", "of", "keys"])
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in chats))
    basics = [*lora_overrides(shallow("HuggingFaceTB/SmolLM2-135M-Instruct", 6), file), "trainer.checkpoint_every=1"]
    basics.append("+optimizer.eps=1e-6")  # else Adam makes a whole step of a gradient that is only rounding
    run = Background(stagewise.compose([*basics, "partition.stages=3"]), tmp_path / "run")
    run.await_steps(2).signal(1, signal.SIGKILL)
    assert run.result().restarts == 1
    checkpoint = tmp_path / "run" / "checkpoints" / "step-00000002"
    assert sum(own.stat().st_size for own in checkpoint.rglob("*")) < 20e6
    stagewise.train(stagewise.compose([*basics, f"trainer.resume={checkpoint}"]), tmp_path / "resumed")
    expected = train_with_peft(stagewise.compose(basics), chats)
    assert len(losses(tmp_path / "run")) == 4
    assert_like_peft(tmp_path / "run", expected)
    assert_like_peft(tmp_path / "resumed", expected)


OWN_MODULE = {"module": {"_target_": "support.modules.Skipping", "dropout": 0.0, "plain_attribute": False}}


@pytest.mark.parametrize("model", [small_model(), long(OWN_MODULE)], ids=["layers", "module"])
def test_the_users_own_model(tmp_path, reference, model):
    base = shutil.copytree(reference(model=model) / "weights", tmp_path / "base")
    basics = ["adapter=lora", "adapter.rank=2", "adapter.alpha=2", f"model.weights={base}", "adapter.merge=true"]
    config = compose(tmp_path, *basics, "partition.stages=3", model=model)
    stagewise.train(config, tmp_path / "run")
    history, state = train_plainly(config)
    assert losses(tmp_path / "run") == pytest.approx(history, abs=1e-4) and history[-5] < history[0]
    for name, own in adapter_of(tmp_path / "run").items():
        torch.testing.assert_close(
            own, state[name.removeprefix("base_model.model.").replace(".weight", ".default.weight")], atol=1e-4, rtol=0
        )
    plain = stagewise.build_model(compose(tmp_path, f"model.weights={base}", model=model))
    adapted, input = library("peft").PeftModel.from_pretrained(plain, tmp_path / "run" / "adapter"), torch.randn(5, 8)
    torch.testing.assert_close(
        stagewise.load_model(tmp_path / "run")(input), adapted.eval()(input), atol=1e-5, rtol=1e-4
    )


@pytest.mark.long
def test_frozen_weights_of_the_users_own_are_written_once(tmp_path, reference):
    frozen = ["model.freeze=[block]", "trainer.checkpoint_every=5"]
    first = stagewise.train(compose(tmp_path, *frozen, "trainer.steps=10"), tmp_path / "first").run_dir
    assert not [name for file in first.glob("checkpoints/*/weights/*") for name in load_file(file) if "block" in name]
    assert read_json(first, "checkpoints/step-00000010/manifest.json")["format"] == 2
    stagewise.train(compose(tmp_path, *frozen, f"trainer.resume={first}", "partition=4way"), tmp_path / "run")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(reference(*frozen)), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["adapter.targets=[blok]"], "the model has no module 'blok'"),
        (["adapter.targets=[act]"], "'act' is a Tanh"),
        (["adapter.weights=absent"], "lacks adapter_config.json"),
    ],
)
def test_mistakes(tmp_path, overrides, words):
    with pytest.raises(StagewiseError, match=words):
        stagewise.train(
            compose(tmp_path, "adapter=lora", *overrides, model=small_model(act=layer("Tanh"))), tmp_path / "run"
        )
