"""The decode kernel gives the products of the usual path, for every format."""

import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.kernels import decode
from stagewise.kernels.deferral import Product
from stagewise.kernels.formats import compact
from stagewise.kernels.frozen_weight import FrozenWeight
from stagewise.kernels.linear import linear

pytestmark = pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it needs AVX2")


@pytest.fixture(scope="module", autouse=True)
def compiled():
    assert decode.kernel()  # or else the usual products would be compared with themselves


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
    product, threads = decode.DecodeProduct(matrix.shape, *matrix.stored()), torch.get_num_threads()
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


def test_without_a_compiler_the_usual_products_run(monkeypatch, tmp_path):
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(decode, "kernel", decode.kernel.__wrapped__)
    matrix, rows = matrix_and_rows("bf16", (256, 256), 2)
    with decode.decoding():
        product = matrix.project(rows)
    assert decode.kernel() is None
    assert torch.equal(product, matrix.project(rows))
