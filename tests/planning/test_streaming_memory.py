"""The memory that is planned for a streaming worker covers what its schedule really keeps."""

import dataclasses

import pytest

import stagewise
from stagewise.config.spec import make_spec
from stagewise.inspection.job import inspect_job
from stagewise.messages.protocol import Inspect
from stagewise.planning import offload
from stagewise.planning.planner import Planner
from stagewise.planning.schedule import most_held
from stagewise.training.datasets import Datasets

from support.chats import lora_overrides, save_chat_model, write_jsonl


@pytest.mark.usefixtures("transformers_imported")
def test_a_shared_prefix_is_counted_with_the_group_that_it_holds_back(tmp_path):
    model = save_chat_model(tmp_path / "model", num_hidden_layers=8)
    turns = [{"system": "w1 w2 " * 8, "user": f"w{number} " * 14, "assistant": "w3 " * 9} for number in range(4, 12)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat.items()]} for chat in turns]
    job = [*lora_overrides(model, write_jsonl(tmp_path / "chats.jsonl", rows)), "model.offload=always"]
    spec = make_spec(stagewise.compose([*job, "data.batch_size=8", "trainer.microbatches=8"]))
    profile = inspect_job(Inspect(0, spec, {}, None), Datasets(spec, None), print).profile
    planner, tokens = Planner(spec, profile), profile.microbatch_tokens
    # Not a worker's first block, since that is also charged with what a running layer needs.
    block = next(layer for layer in profile.layers if layer.name == "model.layers.2")
    inputs = sum(profile.values[name].float_bytes for name in profile.graph[profile.layers.index(block)].inputs)
    plans = [plan for plan in offload._orders(planner, planner.first_plan()) if plan.group]
    assert profile.trunk_ratio > 0.3 and {2, 4, 8} <= {plan.group for plan in plans}
    for plan in (dataclasses.replace(plan, recomputes=True) for plan in plans):
        stage = next(stage for stage in plan.stages if block.name in stage.layers)
        held = most_held(plan.passes(8, held=1)[stage.worker], stage.index)
        kept = held * inputs + profile.trunk_ratio * tokens * block.cache_bytes
        assert planner.memory(plan)[stage.index].activations >= 0.95 * kept, (plan.group, plan.is_dealt_out)
