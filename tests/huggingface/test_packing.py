"""The attention of a packed model, and the probe that decides whether a model is packed."""

import math
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional

from stagewise.common.forking import in_a_child
from stagewise.data.packing import packed_input
from stagewise.huggingface.build import from_config
from stagewise.inspection import resolving
from stagewise.inspection.probe import packing
from stagewise.inspection.probe.packing import try_packing
from stagewise.storage.resolved_model import ResolvedModel

from support.families import FAMILIES


@pytest.fixture(autouse=True)
def usual_backends():
    torch.backends.cuda.enable_cudnn_sdp(True)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


def config_of(family, **changes):
    config = transformers.AutoConfig.for_model(family, **FAMILIES["causal_lm"][family] | changes)
    return config.to_json_string(use_diff=False)


def test_packed_attention_may_use_any_backend_but_cudnn(monkeypatch):
    flags, attention, seen = torch.backends.cuda, functional.scaled_dot_product_attention, set()

    def watched(*args, **kwargs):
        seen.add((flags.cudnn_sdp_enabled(), flags.flash_sdp_enabled(), flags.mem_efficient_sdp_enabled()))
        return attention(*args, **kwargs)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    from_config("causal_lm", config_of("llama"), packed=True)(**packed_input([torch.arange(3), torch.arange(5)]))
    assert seen == {(False, True, True)}


def spec_of(config):
    module = {"_target_": "stagewise.huggingface.build.from_config", "task": "causal_lm", "config": config}
    return ResolvedModel({}, None, "auto", (), (), None, False, module=module, name="some/model")


def verdict(spec, trains=True):
    return in_a_child(lambda: try_packing(spec, 0, trains)).obstacle


def _memory(kind):
    return int(re.search(rf"{kind}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_probe_makes_no_experts():
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_local_experts": 32}
    spec, of_one_block = spec_of(config_of("mixtral", **sizes)), 4 * 3 * math.prod(sizes.values())

    def measured():
        before = _memory("VmRSS")
        return try_packing(spec, 0, trains=False).obstacle, _memory("VmHWM") - before

    reason, growth = in_a_child(measured)
    assert reason is None and growth < of_one_block / 2


def test_a_model_that_mixes_chats_is_not_packed():
    assert verdict(spec_of(config_of("llama"))) is None
    assert verdict(spec_of(config_of("mamba")))


@pytest.mark.parametrize("value", [0.0, math.nan])
def test_logits_that_would_agree_anyway_are_no_pass(monkeypatch, value):
    monkeypatch.setattr(packing, "_LOUDER", value)
    assert "could not show" in verdict(spec_of(config_of("llama")))


@pytest.mark.parametrize("failure", [lambda *_: 1 / 0, lambda *_: os._exit(9)], ids=["raises", "dies"])
def test_a_probe_that_fails_is_no_pass(monkeypatch, failure):
    monkeypatch.setattr(resolving, "try_packing", failure)
    assert "could not be tried" in resolving._tried(spec_of("{}"), 0, True).obstacle
