"""Planning from config.json alone, and downloads that fail."""

import http.server
import json
import os
import re
import threading

import pytest
import transformers

import stagewise
from stagewise.errors import in_bytes

from support.chats import save_chat_model, write_jsonl
from support.needs import need
from support.runs import TRAIN


@pytest.mark.long
def test_a_large_model_is_planned_from_its_config(tmp_path, capfd):
    transformers.LlamaConfig(dtype="bfloat16").save_pretrained(tmp_path / "7b")
    job = ["action=plan", "model=huggingface", f"model.name={tmp_path}/7b", "data=chat", "data.length=256"]
    machines = [
        "partition=4way",
        "partition.memory_gb=2.3",
        "model.offload=never",
        "plan.gflops=100",
        "plan.link_mbit=100",
        "trainer.epochs=1",
    ]
    stagewise.train(stagewise.compose([*job, *machines]), tmp_path / "run")
    shown = capfd.readouterr()
    assert re.search(r"In all: [\d.]+ (h|days) for 63 steps", shown.out) and "100 GFLOP/s" in shown.out
    cheapest = shown.err.partition("\npartition.memory_gb")[0].splitlines()[-1].split()
    assert cheapest[:2] == ["adapter=lora", "model.frozen_dtype=nf4"]
    stagewise.train(stagewise.compose([*job, *machines, *cheapest]), tmp_path / "fitting")
    assert "not fit" not in capfd.readouterr().err


class Hub(http.server.BaseHTTPRequestHandler):
    """It has one gated model, and one with a file of 8 MB."""

    content = json.dumps({"padding": " " * 8_000_000}).encode()

    def do_GET(self):
        listed = {"id": "lab/large", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
        if "/tree/" in self.path:
            listed = [{"type": "file", "path": "config.json", "size": len(self.content), "oid": "b" * 40}]
        body = json.dumps(listed).encode() if self.path.startswith("/api/") else self.content
        self.send_response(403 if "gated" in self.path else 200)
        headers = (
            {"X-Error-Code": "GatedRepo"} if "gated" in self.path else {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40}
        )
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gated", "it is gated. Accept its terms"),
        ("large", "is full. Free some space"),
        ("unreachable", "there is no connection"),
    ],
)
def test_a_failed_download_is_explained(tmp_path, start, name, words):
    need(os.geteuid() == 0, "needs root, to mount a small disk")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        if name == "unreachable":
            hub.server_close()
        else:
            threading.Thread(target=hub.serve_forever, daemon=True).start()
        (home := tmp_path / "home").mkdir()
        on_a_small_disk = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', home]
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home), "no_proxy": "*"}
        run = start(*on_a_small_disk, *TRAIN, "experiment=chat", f"model.name=lab/{name}", environment=environment)
        assert words in run.finish(1).err
        if name != "unreachable":
            hub.shutdown()


def test_the_plan_counts_the_cache_of_generating_and_says_what_fits(tmp_path, transformers_imported):
    model = save_chat_model(tmp_path / "model", head_dim=1024, max_position_embeddings=4096)
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "w1 w2 w3"}] * 20)
    job = ["action=generate", "model=huggingface", f"model.name={model}", f"data.path={prompts}", "partition=single"]
    job += ["partition.memory_gb=1", "trainer.threads=1", "data.batch_size=16"]
    with pytest.raises(stagewise.StagewiseError, match="will not fit") as refusal:
        stagewise.train(stagewise.compose([*job, "generate.max_new_tokens=1594"]), tmp_path / "run")
    # Two layers hold keys and values of two heads in fp32, for 6 + 1,594 positions and a quarter more to grow into.
    each = 2 * 2 * 2 * 1024 * 4 * 2000
    assert f"{in_bytes(16 * each)} are the cache for answering 16 prompts at once" in str(refusal.value)
    assert "data.batch_size=7 would fit" in str(refusal.value) and 7 * each < 1e9 - (460 << 20) < 8 * each
