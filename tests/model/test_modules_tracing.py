"""What building and tracing an existing module keep, and what they refuse."""

import dataclasses

import pytest
import torch

import stagewise
from stagewise.config.spec import make_spec
from stagewise.data.loader import Batch
from stagewise.errors import StagewiseError
from stagewise.model.builder import PLAIN
from stagewise.model.profile import profile_model
from stagewise.model.shard import ModelShard
from stagewise.model.sources import needs_tracing, open_builder, trace_model
from stagewise.storage.resolved_model import ResolvedModel

from support.runs import compose

VECTORS = torch.linspace(-1, 1, 96).view(12, 8)


def builder_of(tmp_path, name, *overrides, input=VECTORS, **arguments):
    model = {"module": {"_target_": f"support.modules.{name}", **arguments}}
    batch = Batch(input, None, 12, None, False, 12)
    spec = make_spec(compose(tmp_path, *overrides, model=model))
    resolved = ResolvedModel(**vars(spec.model))
    tracing = trace_model(spec, resolved, batch, 3) if needs_tracing(spec, resolved) else None
    return open_builder(dataclasses.replace(resolved, tracing=tracing), spec.seed)


def run(builder, input):
    values = {"input": input}
    for layer in builder.layers:
        outputs = builder.build(layer).call(*(values[name] for name in layer.inputs))
        values.update(zip(layer.outputs, outputs, strict=True))
    return outputs[-1]


def test_the_constructors_own_initialisation_holds(tmp_path):
    model = stagewise.build_model(compose(tmp_path, model={"module": {"_target_": "support.modules.Initialised"}}))
    torch.testing.assert_close(model.orthogonal.weight @ model.orthogonal.weight.T, torch.eye(200), atol=1e-4, rtol=0)
    torch.testing.assert_close(model.scaled.weight, 3 * model.copied.weight.T)
    assert 0.49 < model.copied.weight.abs().max() <= 0.5
    assert torch.equal(model.eye, torch.eye(200))
    assert model.scaled.bias.tolist() == [7] * 200 and model.copied.bias.tolist() == [5] * 200
    assert not model.embed.weight[2].any() and model.embed.weight.std().item() == pytest.approx(1, abs=0.02)
    assert model.rates == [0, 0.5, 1, 0, 1] and model.table.tolist() == [0, 2, 4, 6]
    assert model.twin.running_var.tolist() == model.twin.weight.tolist() == [1, 1, 1]


def test_initial_weights_follow_the_seed_and_not_what_else_is_built(tmp_path):
    def head(layers, *overrides):
        builder = builder_of(tmp_path, "Skipping", *overrides)
        assert "(start)" not in [layer.name for layer in builder.layers]
        return ModelShard(builder, dict.fromkeys(layers, PLAIN)).parameters["head.weight"]

    whole = head(["Skipping"], "partition=single")
    assert torch.equal(head(["head"]), whole)
    assert not torch.equal(head(["Skipping"], "partition=single", "seed=1"), whole)


@pytest.mark.parametrize(
    ("habit", "problem", "line"),
    [
        ("values", "values in a tensor", "h.sum() > 0"),
        ("one sample", "number of samples", "h.shape[0] == 1"),
        ("loop", "number of samples", "range(h.shape[0])"),
        ("numpy", "fails when it is traced", "x.numpy()"),
        ("python random", "random state", "random.random()"),
        ("layer drop", "layer drop", "torch.rand(())"),
        ("counter", "the attribute calls", "self.calls += 1"),
        ("memory", "the attribute memory", "h + self.memory"),
        ("new buffer", "the buffer mean", "self.mean = 0.9"),
    ],
)
def test_what_a_trace_would_flatten_is_refused_with_its_line(tmp_path, habit, problem, line):
    with pytest.raises(StagewiseError) as refused:
        builder_of(tmp_path, "Awkward", habit=habit)
    for words in (problem, "modules.py", line, "partition=single"):
        assert words in str(refused.value)


def test_a_tensor_that_is_only_kept_for_a_look_is_no_state(tmp_path):
    assert run(builder_of(tmp_path, "Awkward", habit="log"), VECTORS).shape == (12, 4)


def test_a_block_may_leave_a_tensor_in_a_dict_for_later_ones(tmp_path):
    builder = builder_of(tmp_path, "Sharing")
    assert [layer.name for layer in builder.layers] == ["blocks.0", "blocks.1", "blocks.2"]
    for input in (VECTORS[:5], VECTORS[7:]):
        found, expected = run(builder, input), (whole := builder.assemble({}))(input)
        gradients = (torch.autograd.grad(own.sum(), whole.blocks[0].linear.weight) for own in (found, expected))
        torch.testing.assert_close((found, next(gradients)), (expected, next(gradients)))


def test_recurrent_layers_take_any_length(tmp_path):
    builder = builder_of(tmp_path, "Recurrent", input=torch.ones(12, 4, 8))
    assert [layer.name for layer in builder.layers][1:] == ["layers.0", "layers.1", "gru"]
    for input in (torch.randn(1, 7, 8), torch.randn(5, 2, 8)):
        torch.testing.assert_close(run(builder, input), builder.assemble({}).train()(input))


def test_a_length_that_would_take_another_branch_is_refused(tmp_path):
    builder = builder_of(tmp_path, "Awkward", input=torch.ones(12, 4, 8), habit="length")
    assert run(builder, torch.ones(1, 5, 8)).shape == (1, 5, 4)
    with pytest.raises(StagewiseError, match=r"(?s)float32\[1, 6, 8\].*h.shape\[1\] > 5"):
        run(builder, torch.ones(1, 6, 8))


@pytest.mark.parametrize(
    ("name", "cut", "arguments", "words"),
    [
        ("Skipping", "blocks.7", {}, "no submodule 'blocks.7'. Did you mean 'blocks"),
        ("Skipping", "unused", {}, "does not call 'unused'"),
        ("Skipping", "blocks,blocks.0", {}, "starts where"),
        ("Awkward", "first", {"habit": "none"}, "the first stage would be empty"),
    ],
)
def test_bad_cuts_are_refused(tmp_path, name, cut, arguments, words):
    with pytest.raises(StagewiseError, match=words):
        builder_of(tmp_path, name, f"partition.cuts=[{cut}]", **arguments)


def test_the_survey_tells_raw_input_from_activations(tmp_path):
    input = [torch.ones(12, 5), torch.ones(12, 3)]
    builder = builder_of(tmp_path, "TwoTowers", "partition.cuts=[right]", input=input)
    layers, values = profile_model(builder, [part[:3] for part in input], run=True)
    reads = {layer.name: any(values[name].raw for name in layer.inputs) for layer in builder.layers}
    assert reads["right"] and not reads["left.1"]
    assert [layer.name for layer in layers if layer.has_batch_norm] == ["left.1"]


def test_an_input_with_text_in_it_is_refused_before_it_is_described_to_other_hosts(tmp_path):
    with pytest.raises(StagewiseError, match=r"holds a str.*partition=single"):
        builder_of(tmp_path, "TwoTowers", input=[VECTORS, ["private"] * 12])


def test_two_sources_of_a_model_are_refused():
    with pytest.raises(StagewiseError, match=r"model.layers and model.name are both set.*model=huggingface"):
        make_spec(stagewise.compose(["+model.name=distilbert/distilgpt2"]))
