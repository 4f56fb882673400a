"""Recomputing with spilled products gives the gradients of plain PyTorch, and multiplies only what it must."""

import gc
import os
import sys
import tempfile

import pytest
import torch
from torch import nn
from torch.nn import functional

from stagewise.kernels.deferral import Product
from stagewise.kernels.formats import Floats
from stagewise.kernels.frozen_weight import FrozenWeight
from stagewise.kernels.linear import linear
from stagewise.pipeline.recompute import call_recomputing
from stagewise.pipeline.spill import Spill
from stagewise.storage import weight_disk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux spills")


class Counting(Floats):
    products = 0

    def project(self, rows):
        Counting.products += 1
        return super().project(rows)


class Block(nn.Module):
    """Has three frozen layers with LoRA, and changes the output of one in place."""

    def __init__(self, ends_in_norm):
        super().__init__()
        self.weights, self.ends_in_norm = [torch.randn(24, 24) / 5 for _ in range(3)], ends_in_norm
        self.factors = nn.ParameterList(torch.randn(shape) / 5 for _ in range(3) for shape in ((2, 24), (24, 2)))

    def forward(self, input, is_plain=False):
        def layer(number, rows):
            weight, down, up = self.weights[number], self.factors[2 * number], self.factors[2 * number + 1]
            if is_plain:
                return rows @ weight.T + 0.5 * rows @ down.T @ up.T
            held = FrozenWeight(Counting(weight), (24, 24), torch.float32)
            return linear(rows, Product(held, None, False), None, (down, up, 0.5))

        output = layer(2, layer(0, input).mul_(3).tanh() * layer(1, input))
        return input + (functional.layer_norm(output, [24]) if self.ends_in_norm else output)


def products_in_backward(spill, ends_in_norm=False):
    """Run two blocks on three micro-batches, check the gradients, and count the products that were computed again."""
    torch.manual_seed(0)
    blocks, inputs = nn.ModuleList(Block(ends_in_norm) for _ in range(2)), [torch.randn(1, n, 24) for n in (5, 70, 1)]
    plain = sum(blocks[1](blocks[0](input, True), True).square().mean() for input in inputs)
    expected, losses = torch.autograd.grad(plain, list(blocks.parameters())), []
    for value in inputs:
        tapes = []
        for block in blocks:
            tapes.insert(0, spill and spill.new_tape())
            value = call_recomputing(lambda given, block=block: block(*given), block, [value], tapes[0])
        losses.append((value.square().mean(), tapes))
    Counting.products = 0
    for loss, tapes in losses:
        if spill:
            spill.expect(tapes)
        loss.backward()
    torch.testing.assert_close([factor.grad for factor in blocks.parameters()], list(expected), atol=1e-5, rtol=1e-4)
    return Counting.products


@pytest.fixture
def spill():
    made = Spill(workers=1)
    if not made._file[1] and not os.environ.get("CI"):
        pytest.skip("the temporary folder is in memory, or cannot be written past the page cache")
    return made


@pytest.mark.parametrize("ends_in_norm", [False, True])
def test_only_a_last_product_that_is_needed_is_computed_again(spill, ends_in_norm):
    assert products_in_backward(None, ends_in_norm) == 6 * (2 + ends_in_norm)
    assert products_in_backward(spill, ends_in_norm) == 6 * ends_in_norm


def test_the_file_has_no_name_and_does_not_grow(spill):
    names, sizes = set(weight_disk.folder().iterdir()), []
    for _ in range(3):
        products_in_backward(spill)
        gc.collect()
        sizes.append(os.fstat(spill._file[0]).st_size)
    assert sizes == [spill.bytes_written // 3] * 3
    assert os.fstat(spill._file[0]).st_nlink == 0 and set(weight_disk.folder().iterdir()) == names


def test_what_the_disk_has_no_room_for_is_computed_again(spill):
    spill._file = spill._file[0], 4 * weight_disk.BLOCK
    assert products_in_backward(spill) == 8


@pytest.mark.parametrize("mode", [os.O_RDONLY, os.O_WRONLY])
def test_a_disk_that_fails_costs_only_time(spill, tmp_path, mode):
    (tmp_path / "file").write_bytes(bytes(1 << 20))
    spill._file = os.open(tmp_path / "file", mode), 1 << 20
    assert products_in_backward(spill) == 12
    os.close(spill._file[0])


def test_nothing_is_spilled_into_memory(monkeypatch, request):
    folder = tempfile.TemporaryDirectory(dir="/dev/shm")
    request.addfinalizer(folder.cleanup)
    monkeypatch.setenv("STAGEWISE_CACHE", folder.name)
    assert products_in_backward(Spill(workers=1)) == 12
