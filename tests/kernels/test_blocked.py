"""The kernel for many rows gives the products of the widened weight, for every format and shape."""

import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.common.extras import library
from stagewise.kernels import native
from stagewise.kernels.formats import compact
from stagewise.kernels.products import use_kernels
from stagewise.kernels.quantized import FourBits

pytestmark = pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it needs AVX2")
ROUNDED = {"nf4 in bf16": ("nf4", torch.bfloat16), "fp4 in fp16": ("fp4", torch.float16)}
FORMS = ["stored", "bf16", "int8", "nf4", *ROUNDED]


def matrix_in(form, shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).half()
    if form not in ROUNDED:
        return compact(values, form, torch.device("cpu"))
    kind, dtype = ROUNDED[form]
    codes, state = library("bitsandbytes.functional").quantize_4bit(values.float(), blocksize=64, quant_type=kind)
    return FourBits(codes.flatten(), state.absmax * 1.01, shape, 64, kind, dtype)


@settings(max_examples=100, deadline=None)
@given(
    st.sampled_from(FORMS), st.integers(4, 600), st.integers(1, 72), st.integers(1, 20), st.booleans(), st.booleans()
)
def test_products_are_those_of_the_widened_weight(form, height, eighths, count, transposes, adds):
    matrix = matrix_in(form, (height, 8 * eighths if "4" not in form else 64 * (1 + eighths // 8)))
    weight = matrix.rows(0, height, torch.float32).double()
    weight, chance = weight.T if transposes else weight, torch.Generator().manual_seed(count)
    rows = torch.randn(count, len(weight) + 3, generator=chance)[:, 2:-1]  # as a streamed weight's piece gets them
    guarded = torch.ones(count + 1, weight.shape[1])
    product = matrix.native.multiply(rows, transposes, guarded[:-1] if adds else None)
    torch.testing.assert_close(product.double(), rows.double() @ weight + adds, atol=1e-4, rtol=1e-5)
    assert (guarded[-1] == 1).all()


@pytest.mark.parametrize("form", FORMS)
def test_both_kernels_read_each_entry_as_bitsandbytes_and_torch_do(form):
    matrix = matrix_in(form, (70, 64))
    expected = matrix.rows(0, 70, torch.float32)
    assert torch.equal(matrix.native.multiply(torch.eye(70), transposes=False), expected)
    assert torch.equal(matrix.native.decode(torch.eye(64)), expected.T)


@pytest.mark.parametrize("transposes", [False, True])
def test_a_row_gets_the_same_bits_in_any_batch_and_with_any_threads(request, transposes):
    matrix, rows, threads = matrix_in("bf16", (520, 520)), torch.randn(15, 520), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    alone = torch.cat([matrix.native.multiply(row[None], transposes) for row in rows])
    torch.set_num_threads(3)
    assert torch.equal(matrix.native.multiply(rows, transposes), alone)


@pytest.mark.parametrize(("is_chosen", "width", "calls"), [(True, 512, 2), (True, 513, 0), (False, 512, 0)])
def test_a_matrix_uses_the_kernel_where_it_is_chosen_and_fits(request, monkeypatch, is_chosen, width, calls):
    matrix, blocked, seen = matrix_in("int8", (300, width)), native.kernel().blocked, []
    monkeypatch.setattr(native.kernel(), "blocked", lambda *arguments: seen.append(blocked(*arguments)))
    use_kernels(False, False, is_chosen)
    request.addfinalizer(lambda: use_kernels(False, False))
    weight, left, right = matrix.rows(0, 300, torch.float32), torch.randn(width, 40).T, torch.randn(40, 300)
    torch.testing.assert_close(matrix.project(left), left @ weight.T, atol=2e-4, rtol=0)
    torch.testing.assert_close(matrix.times(right), right @ weight, atol=2e-4, rtol=0)
    assert len(seen) == calls
