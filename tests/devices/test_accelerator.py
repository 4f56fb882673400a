"""Device code, on the stand-in accelerator and on a CUDA device where there is one. test_cuda.py has the rest."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import stagewise
from stagewise.cluster.agent.zygote import ZYGOTE

from support import standin
from support.cases import CASES, wide_model
from support.chats import (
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
from support.needs import GPUS, long, need, need_programs
from support.oracle import assert_exact, assert_same_run
from support.runs import compose, dataset, layer, losses, read_json, small_data, small_model, weights

ON_THE_CPU = "partition.devices=cpu"
CUDA = pytest.param("cuda:0", marks=[pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")])
TRACED = {"module": {"_target_": "support.modules.Skipping", "dropout": 0.0, "plain_attribute": False}}


@pytest.fixture(scope="module")
def plugin():
    need_programs("g++")
    return standin.build(Path(os.environ["STAGEWISE_CACHE"], "standin"))


@pytest.fixture(scope="module", params=[f"{standin.NAME}:0", CUDA])
def gpu(request):
    """The name of a device that workers have. This process never has the stand-in, so the oracle is on the CPU."""
    if request.param.startswith("cuda"):
        yield request.param
        return
    sys.path.append(folder := str(request.getfixturevalue("plugin")))
    ZYGOTE.stop()
    yield request.param
    sys.path.remove(folder)
    ZYGOTE.stop()


def devices(gpu, pattern="G"):
    return f"partition.devices={pattern.replace('G', gpu)}"


@pytest.mark.long
def test_the_stand_in_shows_a_missing_wait_and_a_missing_move(plugin):
    check = """if True:
        import pytest, torch
        from stagewise.transport.staging import has_streams, to_device
        device = torch.device("standin:0")
        with (side := torch.Stream(device)):
            moved = torch.ones(3).to(device, non_blocking=True)
        assert moved.cpu().isnan().all()
        torch.accelerator.current_stream().wait_stream(side)
        assert moved.sum().item() == 3 and has_streams(device)
        assert to_device(torch.ones(1).expand(3, 2), device).sum().item() == 6
        pytest.raises(RuntimeError, torch.add, moved, torch.ones(3))
    """
    subprocess.run([sys.executable, "-c", check], env={**os.environ, "PYTHONPATH": str(plugin)}, check=True)


@pytest.mark.parametrize(("backend", "pattern"), [("rpc", "G"), long("gloo", "[cpu,G]"), long("grpc", "[G,cpu]")])
def test_ties_and_clipping(tmp_path, gpu, backend, pattern):
    model, data, overrides = CASES["tied and clipped"]
    config = compose(tmp_path, f"backend={backend}", devices(gpu, pattern), *overrides, model=model, data=data)
    result = assert_exact(config, tmp_path / "run")
    assert any("peak_gpu_mb" in worker for worker in result.workers) and (result.run_dir / "trace.json").exists()


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_awkward_cases(tmp_path, gpu, case):
    model, data, overrides = CASES[case]
    config = compose(
        tmp_path, "partition.stages=3", devices(gpu), "trainer.steps=7", *overrides, model=model, data=data
    )
    assert_exact(config, tmp_path / "run")


@pytest.mark.parametrize(
    ("pattern", "overrides"),
    [
        ("auto", ["optimizer=adamw"]),
        ("[G,cpu]", ["partition=single", "partition.replicas=2"]),
        long("G", ["partition.replicas=2", "backend.bucket_mb=0.01"]),
        long("G", ["partition=auto"]),
        long("G", ["schedule.recompute=true"]),
        long("[G,cpu]", ["partition.placement=[0,0]"]),
    ],
)
def test_ways_to_use_one_device(tmp_path, gpu, pattern, overrides):
    config = compose(tmp_path, devices(gpu, pattern), "trainer.steps=7", *overrides, model=wide_model("plain", "twice"))
    assert_exact(config, tmp_path / "run")
    assert read_json(tmp_path / "run", "workers.json")[0]["devices"][0] == gpu


@pytest.mark.parametrize("pattern", ["[G,cpu,G]", long("G")])
def test_a_traced_model(tmp_path, gpu, pattern):
    assert_exact(compose(tmp_path, "partition.stages=3", devices(gpu, pattern), model=TRACED), tmp_path / "run")


@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [small_model(act=layer("Dropout", 0.3)), {"module": TRACED["module"] | {"dropout": 0.3}}],
    ids=["layers", "module"],
)
def test_dropout_does_not_depend_on_the_cut(tmp_path, gpu, reference, model):
    stagewise.train(compose(tmp_path, devices(gpu), "partition=4way", model=model), tmp_path / "run")
    assert_same_run(tmp_path / "run", reference(devices(gpu), model=model), tolerance=1e-4)


@pytest.mark.parametrize(("before", "after"), [("G", "cpu"), long("cpu", "G")])
def test_resuming_across_devices(tmp_path, gpu, reference, before, after):
    first = reference("optimizer=adamw", "trainer.steps=7", devices(gpu, before))
    config = compose(tmp_path, "optimizer=adamw", f"trainer.resume={first}", devices(gpu, after))
    stagewise.train(config, tmp_path / "run")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(reference("optimizer=adamw")), atol=1e-4, rtol=1e-4)


@pytest.mark.long
def test_metrics_and_predictions(tmp_path, gpu, reference):
    trained, data, found = f"model.weights={reference()}", small_data(val=dataset("vectors")), []
    for name, where in (("there", devices(gpu)), ("here", ON_THE_CPU)):
        config = compose(tmp_path, where, "action=evaluate", "metrics=[f1,auroc]", trained, data=data)
        scores = read_json(stagewise.train(config, tmp_path / f"{name}-scores").run_dir, "metrics.jsonl")
        assert scores.pop("scored")["samples"] == 50
        stagewise.train(compose(tmp_path, where, "action=predict", trained, data=data), tmp_path / name)
        found.append((scores, load_file(tmp_path / name / "predictions" / "part-00000.safetensors")))
    assert {"val_f1", "val_auroc"} <= found[0][0].keys()
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("pattern", ["G", "[cpu,G]"])
def test_lora_and_generation(tmp_path, gpu, pattern):
    name, chats = save_chat_model(tmp_path / "model", tie_word_embeddings=False, eos_token_id=0), conversations()
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in chats))
    config = stagewise.compose(
        [*lora_overrides(name, file), "optimizer=sgd", "optimizer.lr=0.02", devices(gpu, pattern)]
    )
    assert_like_peft(stagewise.train(config, tmp_path / "run").run_dir, train_with_peft(config, chats))
    prompts = [chat[0]["content"] for chat in chats[:3]]
    write_jsonl(file, ({"prompt": own} for own in prompts))
    asking = ["action=generate", f"from_run={tmp_path}/run", "generate.max_new_tokens=6", devices(gpu, pattern)]
    stagewise.train(stagewise.compose([*asking, f"data.path={file}"]), tmp_path / "answers")
    opened = open_model(name, tmp_path / "run" / "adapter")
    assert [line["text"] for line in generated(tmp_path / "answers")] == [greedy(*opened, own, 6) for own in prompts]


@pytest.mark.long
def test_streamed_weights_are_read_once_and_then_come_from_the_hosts_memory(tmp_path, gpu):
    name, chats = save_chat_model(tmp_path / "model", num_hidden_layers=8, tie_word_embeddings=False), conversations()
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in chats))
    overrides = [*lora_overrides(name, file), "optimizer=sgd", "optimizer.lr=0.02", "model.offload=always"]
    config = stagewise.compose([*overrides, devices(gpu)])
    assert_like_peft(stagewise.train(config, tmp_path / "run").run_dir, train_with_peft(config, chats))
    stored = load_file(name / "model.safetensors")
    multiplied = sum(weight.nbytes for key, weight in stored.items() if weight.dim() == 2 and "embed" not in key)
    workers = read_json(tmp_path / "run", "summary.json")["workers"]
    assert sum(worker["bytes_streamed"] for worker in workers) == multiplied


@pytest.mark.long
@pytest.mark.parametrize("form", ["int8", "nf4"])
def test_quantized_weights_are_the_same_as_on_the_cpu(tmp_path, gpu, reference, form):
    need(find_spec("bitsandbytes"), "needs bitsandbytes, which `make gpu-wheels` leaves out for its size")
    overrides, model = (
        ["model.freeze=[use0]", f"model.frozen_dtype={form}", "trainer.steps=4"],
        wide_model("plain", "plain"),
    )
    stagewise.train(compose(tmp_path, devices(gpu), *overrides, model=model), tmp_path / "run")
    assert losses(tmp_path / "run") == pytest.approx(losses(reference(*overrides, model=model)), abs=1e-4)


def test_the_plan_is_for_the_device(tmp_path, gpu, capfd):
    huge = {"layers": {"first": layer("Linear", 8, 100_000), "wide": layer("Linear", 100_000, 100_000, _repeat_=2)}}
    stagewise.train(compose(tmp_path, "action=plan", "optimizer=adamw", devices(gpu), model=huge), tmp_path / "run")
    shown = capfd.readouterr()
    assert "the speed of this machine's" in shown.out and "will not fit" in shown.err
    assert "and has 1.5 GB" in shown.err or gpu.startswith("cuda")
