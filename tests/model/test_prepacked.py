"""Weights that are packed for generating keep their values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from stagewise.kernels.formats import Floats
from stagewise.kernels.frozen_weight import FrozenWeight
from stagewise.kernels.routing import route_frozen
from stagewise.model.frozen.prepacked import Prepacked, has_fbgemm, prepack

pytestmark = pytest.mark.skipif(not has_fbgemm(), reason="FBGEMM needs an x86 CPU with AVX2")


def frozen_linear(values):
    layer = nn.Linear(*reversed(values.shape)).requires_grad_(False)
    layer.weight = nn.Parameter(FrozenWeight(Floats(values), tuple(values.shape), torch.float32), requires_grad=False)
    route_frozen(layer, compiles=False)
    return layer


@given(
    st.sampled_from([(1, 256), (33, 512), (70, 577), (4100, 256)]),
    st.sampled_from([(torch.bfloat16, -50), (torch.bfloat16, 0), (torch.bfloat16, 50), (torch.float16, 0)]),
    st.integers(1, 40),
)
def test_values_and_products_are_those_of_fp32(shape, kind, count):
    (dtype, exponent), chance = kind, torch.Generator().manual_seed(count)
    exponents = torch.randint(-30, 1, shape, generator=chance) + exponent
    values = ((torch.rand(shape, generator=chance) + 1) * 2.0**exponents).to(dtype)
    values[::2, ::2] *= -1
    layer, rows = frozen_linear(values), torch.randn(count, shape[1], generator=chance)
    prepack([layer], may_pad=True)
    assert isinstance(layer.weight.matrix, Prepacked)
    assert torch.equal(layer.weight + 0, values.float())
    assert torch.equal(layer.weight.matrix.rows(len(values) - 1, len(values), dtype), values[-1:])
    layer.bias *= 2.0**exponent
    expected = nn.functional.linear(rows, values.float(), layer.bias)
    torch.testing.assert_close(layer(rows), expected, rtol=1e-5, atol=2e-5 * 2.0**exponent)


@pytest.mark.parametrize("why", ["nan", "inf", "zero", "fp32", "narrow", "no room", "embedding", "autocast"])
def test_what_is_left_as_it_is(why):
    values = torch.full((4, 255 if why == "narrow" else 300), float(why != "zero"))
    values[0, 0] = float(why) if why in ("nan", "inf") else 0
    holder = nn.Sequential(layer := frozen_linear(values if why == "fp32" else values.bfloat16()), nn.Embedding(4, 300))
    if why == "embedding":
        holder[1].weight = layer.weight
    with torch.autocast("cpu", enabled=why == "autocast"):
        prepack([holder], may_pad=why != "no room")
    assert isinstance(layer.weight.matrix, Floats)
