"""Runs whose frozen weights are streamed learn and answer what resident ones do."""

import re
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers

import stagewise
from stagewise.config.spec import make_spec
from stagewise.huggingface.folder import find_folder
from stagewise.planning import offload
from stagewise.planning.sizing import converted_bytes
from stagewise.storage import weight_disk

from support.chats import (
    adapter_of,
    assert_like_peft,
    conversations,
    generated,
    greedy,
    lora_overrides,
    open_model,
    save_chat_model,
    train_with_peft,
    write_jsonl,
)
from support.needs import long
from support.runs import compose, losses, read_json, weights

pytestmark = pytest.mark.usefixtures("transformers_imported")
STREAMED = ["model.offload=always", "trainer.microbatches=4"]


@pytest.fixture
def job(tmp_path):
    model = save_chat_model(tmp_path / "model", num_hidden_layers=4, tie_word_embeddings=True, eos_token_id=0)
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in conversations()))
    return [*lora_overrides(model, file), "optimizer=sgd", "optimizer.lr=0.02"]


def run(tmp_path, name, *overrides):
    return stagewise.train(stagewise.compose(overrides), tmp_path / name).run_dir


def test_lora_and_an_answer(tmp_path, job, capfd):
    config = stagewise.compose([*job, *STREAMED])
    assert_like_peft(stagewise.train(config, tmp_path / "run").run_dir, train_with_peft(config, conversations()))
    assert all(worker["bytes_streamed"] for worker in read_json(tmp_path / "run", "summary.json")["workers"])
    assert "worker 1 keeps 0 B and streams" in capfd.readouterr().out
    asking = ["action=generate", f"from_run={tmp_path}/run", "generate.prompt=w1 w2", "generate.max_new_tokens=6"]
    (answer,) = generated(run(tmp_path, "answer", *asking, "model.offload=always"))
    assert answer["text"] == greedy(*open_model(tmp_path / "model", tmp_path / "run/adapter"), "w1 w2", 6)
    assert re.search(r"Expect about \S+ s a token", capfd.readouterr().out)


@pytest.mark.parametrize(
    ("form", "layout"),
    [
        long("nf4", ["partition.stages=3", "schedule.recompute=true"]),
        long("int8", ["partition=single"]),
        long("bf16", ["partition.replicas=2", "partition.cuts=[model.layers.1]"]),
        long("fp32", ["partition=auto", "backend=gloo"]),
    ],
)
def test_every_frozen_type_under_some_layout(tmp_path, job, form, layout):
    job += [f"model.frozen_dtype={form}"]
    resident = run(tmp_path, "resident", *job, "partition=single", "model.offload=never")
    streamed = run(tmp_path, "streamed", *job, *STREAMED, *layout)
    assert all(worker["bytes_streamed"] for worker in read_json(streamed, "summary.json")["workers"])
    assert losses(streamed) == pytest.approx(losses(resident), abs=1e-5)
    torch.testing.assert_close(adapter_of(streamed), adapter_of(resident), atol=1e-5, rtol=0)


def test_frozen_layers_of_ones_own_model(tmp_path, reference):
    overrides = ["model.freeze=[block.*]", "trainer.steps=6"]
    result = stagewise.train(compose(tmp_path, *overrides, "model.offload=always"), tmp_path / "run")
    assert all(worker["bytes_streamed"] for worker in read_json(result.run_dir, "summary.json")["workers"])
    assert losses(result.run_dir) == pytest.approx(losses(reference(*overrides)), abs=1e-6)
    torch.testing.assert_close(weights(result.run_dir), weights(reference(*overrides)))


@pytest.mark.parametrize(
    "layout", [[], long(["partition=single", "trainer.microbatches=1", "model.frozen_dtype=bf16"])]
)
def test_spilling_changes_no_result(tmp_path, job, monkeypatch, capfd, layout):
    monkeypatch.setattr(offload, "_WORTH_WRITING", 1e-9)  # no disk is fast enough for so small a model
    spilled = run(tmp_path, "spilled", *job, *STREAMED, *layout)
    assert "of activations a step to their disks" in capfd.readouterr().out
    again = run(tmp_path, "again", *job, *STREAMED, *layout, "schedule.recompute=true")
    assert all(worker["bytes_spilled"] for worker in read_json(spilled, "summary.json")["workers"])
    assert not any(worker["bytes_spilled"] for worker in read_json(again, "summary.json")["workers"])
    torch.testing.assert_close(adapter_of(spilled), adapter_of(again), atol=1e-6, rtol=0)


@pytest.mark.long
def test_a_file_that_vanishes_costs_no_finished_step(tmp_path, job):
    file, whole = tmp_path / "model/model.safetensors", run(tmp_path, "whole", *job)
    shutil.copy(file, tmp_path / "copy")
    harm = ["+callbacks.harm._target_=support.callbacks.Deleting", f"+callbacks.harm.file={file}"]
    with pytest.raises(stagewise.StagewiseError, match=r"model\.safetensors has vanished"):
        run(tmp_path, "run", *job, *STREAMED, "partition.stages=3", *harm)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000002"]
    shutil.copy(tmp_path / "copy", file)
    resumed = run(tmp_path, "resumed", *job, *STREAMED, f"trainer.resume={tmp_path}/run")
    assert losses(resumed)[-2:] == pytest.approx(losses(whole)[2:], abs=1e-5)
    torch.testing.assert_close(adapter_of(resumed), adapter_of(whole), atol=1e-5, rtol=0)


@pytest.mark.long
def test_the_plan_streams_only_what_does_not_fit(tmp_path, capfd, monkeypatch):
    transformers.LlamaConfig(dtype="bfloat16", num_hidden_layers=12).save_pretrained(tmp_path / "model")
    job = ["action=plan", "model=huggingface", f"model.name={tmp_path}/model", "adapter=lora", "data=chat"]
    job += ["data.length=64", "plan.gflops=100", "plan.disk_mb=500"]

    def planned(*overrides):
        run(tmp_path, "plan", *job, *overrides)
        return capfd.readouterr()

    assert "and streams" not in planned("partition.memory_gb=9").out
    shown = planned("partition.memory_gb=2.5")
    sizes = re.findall(r"keeps ([\d.]+) ([MG])B and streams ([\d.]+) GB: .* at 500 MB/s", shown.out)
    assert [float(kept) / (1000 if unit == "M" else 1) + float(rest) for kept, unit, rest in sizes] == pytest.approx(
        [2.69, 2.69], abs=0.02
    )
    assert "not fit" not in shown.err and "dealt out" in shown.out
    assert all(2.2 < float(size) <= 2.5 for size in re.search(r"by worker: (\S+) GB, (\S+) GB", shown.out).groups())
    assert "dealt out" not in planned("partition.memory_gb=2.5", "plan.link_mbit=1").out
    assert "will not fit" in planned("partition.memory_gb=2.5", "model.offload=never").err
    monkeypatch.setattr(weight_disk, "space", lambda: (10**8, 0))
    assert "has 100 MB free" in planned("partition.memory_gb=1.5", "model.frozen_dtype=int8").err


@pytest.mark.parametrize(
    ("size", "overrides", "words"),
    [
        (1e16, [], "is a download of 1e+04 TB, and the disk"),
        (4e9, ["model.frozen_dtype=nf4", "partition.memory_gb=0.1"], "at least 925 MB of it will be streamed"),
    ],
)
def test_too_little_disk_is_refused_before_the_download(tmp_path, monkeypatch, size, overrides, words):
    (snapshot := tmp_path / "models--lab--large/snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")

    def hub(name, allow_patterns, dry_run=False, **_):
        assert dry_run or "model.safetensors" not in str(allow_patterns).replace("\\", "")
        return [SimpleNamespace(file_size=size, will_download=True)] if dry_run else snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub)
    monkeypatch.setattr(weight_disk, "space", lambda: (10**8, 0))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**12))
    spec = make_spec(stagewise.compose(overrides))
    with pytest.raises(stagewise.StagewiseError, match=re.escape(words)):
        find_folder("lab/large", conversion=lambda stored: converted_bytes(spec, 1e12, stored, 2))
