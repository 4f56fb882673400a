"""The decode kernel gives the products of the usual path, for every format."""

import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.common.extras import library
from stagewise.data.packing import spanned_input
from stagewise.huggingface.build import from_config
from stagewise.huggingface.kv_cache import KVCache, Span
from stagewise.kernels import decode, native
from stagewise.kernels.deferral import Product
from stagewise.kernels.formats import compact
from stagewise.kernels.frozen_weight import FrozenWeight
from stagewise.kernels.fused import route_norms
from stagewise.kernels.linear import linear

pytestmark = pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it needs AVX2")


@pytest.fixture(scope="module", autouse=True)
def compiled():
    assert native.kernel()  # or else the usual products would be compared with themselves


def matrix_and_rows(form, shape, count):
    chance = torch.Generator().manual_seed(count)
    values = torch.randn(shape, generator=chance).half()
    return compact(values, form, torch.device("cpu")), torch.randn(shape[1], count, generator=chance).T


@settings(max_examples=40, deadline=None)
@given(
    st.sampled_from(["stored", "bf16", "int8", "nf4"]),
    st.sampled_from([(256, 256), (1027, 64), (5, 13120), (131, 520), (131, 521)]),
    st.integers(1, 70),
)
def test_products_are_those_of_the_widened_weight(form, shape, count):
    matrix, rows = matrix_and_rows(form, shape, count)
    expected = rows.double() @ matrix.rows(0, shape[0], torch.float32).double().T
    with decode.decoding():
        torch.testing.assert_close(matrix.project(rows).double(), expected, atol=1e-5 * shape[1] ** 0.5, rtol=1e-5)


@pytest.mark.parametrize("form", ["stored", "bf16", "int8", "nf4"])
def test_a_row_gets_the_same_bits_in_any_batch_and_with_any_threads(form):
    matrix, rows = matrix_and_rows(form, (1027, 320), 11)
    product, threads = matrix.native.decode, torch.get_num_threads()
    torch.set_num_threads(1)
    alone = torch.cat([product(row[None]) for row in rows.contiguous()])
    torch.set_num_threads(3)
    together = product(rows.contiguous())
    torch.set_num_threads(threads)
    assert torch.equal(together, alone)


@settings(max_examples=20, deadline=None)
@given(st.sampled_from([256, 1027]), st.sampled_from([4, 8, 24]), st.integers(1, 9))
def test_a_layer_with_a_bias_and_lora(height, rank, count):
    matrix, rows = matrix_and_rows("nf4", (height, 320), count)
    product = Product(FrozenWeight(matrix, matrix.shape, torch.float32), torch.randn(height), False)
    operands = rows.contiguous()[None], product, None, (torch.randn(rank, 320), torch.randn(height, rank), 0.3)
    with torch.no_grad():
        expected = linear(*operands)
        with decode.decoding():
            torch.testing.assert_close(linear(*operands), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3", "olmo2", "cohere", "granite", "deepseek_v3"])
def test_a_models_norms_and_attention(family, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 9, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2 if family == "deepseek_v3" else 1, "sliding_window": 5}
    config = library().AutoConfig.for_model(family, **sizes, initializer_range=0.3)
    model = from_config("causal_lm", config.to_json_string(use_diff=False), packed=True).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.1)
    passes = [[Span(6, 0, 0, 0), Span(2, 0, 1, 1), Span(9, 0, 3, 3)], [Span(1, 6, 0, 0), Span(1, 2, 1, 1)]]
    passes += [[Span(1, 3, 1, 1), Span(1, 9, 3, 3), Span(3, 4, 2, 0)], [Span(1, 7, 2, 2)]]

    def outputs():
        with KVCache().in_use():
            return [model(**spanned_input(torch.arange(sum(own[0] for own in spans)) % 9, spans)) for spans in passes]

    expected, attend, calls = outputs(), native.kernel().attend, []
    monkeypatch.setattr(native.kernel(), "attend", lambda *arguments: calls.append(attend(*arguments)))
    with decode.decoding():
        route_norms(model)
        torch.testing.assert_close(outputs(), expected, atol=1e-4, rtol=0)
    assert len(calls) == 4  # for two layers, in the passes whose sequences all see four positions
    assert ("forward" in vars(model.model.norm)) == (family != "cohere")  # which has a LayerNorm


def test_without_a_compiler_the_usual_products_run(monkeypatch, tmp_path):
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(native, "kernel", native.kernel.__wrapped__)
    matrix, rows = matrix_and_rows("bf16", (256, 256), 2)
    with decode.decoding():
        product = matrix.project(rows)
    assert native.kernel() is None
    assert torch.equal(product, matrix.project(rows))
