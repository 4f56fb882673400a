"""A streamed weight computes what a resident one does, within its window, and its file is read no more than need be."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from stagewise.errors import WeightsLost
from stagewise.huggingface.kv_cache import KVCache
from stagewise.kernels.frozen_weight import FrozenWeight, held_as
from stagewise.kernels.quantized import EightBits, Mxfp4
from stagewise.kernels.routing import route_frozen
from stagewise.model.builder import CPU
from stagewise.offload import pieces
from stagewise.pipeline.recompute import call_recomputing
from stagewise.planning.plan import Streaming
from stagewise.storage import weight_disk
from stagewise.storage.tensor_files import index_tensors
from stagewise.training.checkpoint.frozen import fingerprint
from stagewise.training.checkpoint.streaming import StreamedWeights
from stagewise.training.checkpoint.tensor_store import TensorStore


class Coordinator:
    def send(self, message):
        pass


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4096)
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path / "cache"))


def opened(file, window=0, lent=0, ceiling=0):
    store = TensorStore(Coordinator(), index_tensors([file], lasting=True), str(file.parent))
    return StreamedWeights(Streaming((), window, lent_bytes=lent, ceiling=ceiling), store)


def converted():
    return sorted(weight_disk.folder().glob("*.bin"))


def published(form):
    codes = torch.randint(256, (3, 50, 4, 16), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    if form == "mxfp4":
        return FrozenWeight(Mxfp4(codes, torch.full((3, 50, 4), 122, dtype=torch.uint8)), (3, 128, 50), torch.float32)
    matrix = EightBits(codes.view(torch.int8).view(150, 64), torch.linspace(0.001, 0.01, 150)[:, None], (150, 64))
    return FrozenWeight(matrix, matrix.shape, torch.float32)


@settings(max_examples=60)
@given(
    form=st.sampled_from(["stored", "bf16", "int8", "nf4"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    shape=st.sampled_from([(5, 3), (130, 33), (300, 64), (3, 70, 20)]),
    source=st.sampled_from(["file", "memory", "int8", "mxfp4"]),
    window=st.sampled_from([0, 10_000, 1 << 20]),
)
def test_products_rows_and_fingerprints_are_the_resident_ones(tmp_path_factory, form, dtype, shape, source, window):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    save_file({"w" if source == "file" else "other": values}, file := tmp_path_factory.mktemp("t") / "w.safetensors")
    whole = values if source in ("file", "memory") else published(source)
    resident = held_as(whole, form, CPU)
    streamed, found = opened(file, window).open("w", form, CPU, lambda: whole)
    (rows, width), expected = resident.shape, resident.rows(0, resident.shape[0], torch.float32)
    assert found == fingerprint(whole)
    assert torch.equal(streamed.rows(1, rows - 1, torch.float32), expected[1:-1])
    assert torch.equal(streamed.take(places := torch.tensor([[rows - 1, 0, 2, 0]]), torch.float32), expected[places])
    left, right = torch.randn(9, width), torch.randn(9, rows)
    torch.testing.assert_close(streamed.project(left), left @ expected.T, atol=1e-4, rtol=0)
    torch.testing.assert_close(streamed.times(right), right @ expected, atol=1e-4, rtol=0)


def test_a_weight_is_converted_once_and_again_only_if_something_changed(tmp_path):
    save_file({"w": (values := torch.randn(200, 64))}, file := tmp_path / "w.safetensors")

    def rows(form):
        return opened(file).open("w", form, CPU, None)[0].rows(0, 200, torch.float32)

    assert torch.equal(rows("stored"), values) and not converted()
    first, (kept,) = rows("nf4"), converted()
    written = kept.stat().st_mtime_ns
    assert torch.equal(rows("nf4"), first) and kept.stat().st_mtime_ns == written
    kept.write_bytes(bytes(kept.stat().st_size))
    assert torch.equal(rows("nf4"), first)
    kept.with_suffix(".json").write_text("{")
    assert torch.equal(rows("nf4"), first)
    save_file({"w": -values}, file)
    assert torch.equal(rows("stored"), -values) and not torch.equal(rows("nf4"), first) and len(converted()) == 2
    os.utime(kept.with_suffix(".json"), (0, 0))
    weight_disk.space()
    assert len(converted()) == 1 and not kept.exists()


@pytest.mark.parametrize(("harm", "word"), [(os.unlink, "vanished"), (lambda file: os.truncate(file, 9), "changed")])
def test_a_file_that_is_harmed_is_named(tmp_path, harm, word):
    save_file({"w": torch.randn(200, 64)}, file := tmp_path / "w.safetensors")
    streamed, _ = opened(file).open("w", "stored", CPU, None)
    harm(file)
    with pytest.raises(WeightsLost, match=f"w.safetensors has {word}"):
        streamed.project(torch.randn(2, 64))


def test_the_window_lends_its_room_to_a_kv_cache(tmp_path):
    save_file({"w": torch.randn(640, 16)}, file := tmp_path / "w.safetensors")
    weights = opened(file, window=40960, lent=32768)
    streamed, _ = weights.open("w", "stored", CPU, None)
    weights.window.add_layer(streamed.sources)

    def held():
        streamed.project(torch.randn(2, 16))
        return sum(source.piece.size for source in weights.window._held)

    assert held() == 40960
    with KVCache().in_use():
        assert held() == 8192
    assert held() == 40960


@pytest.mark.parametrize(("ceiling", "layers_held"), [(0, 2), (1 << 40, 2), (1 << 20, 1)])
def test_a_process_that_passes_its_ceiling_reads_no_layer_ahead(tmp_path, ceiling, layers_held):
    save_file({name: torch.randn(640, 16) for name in "ab"}, file := tmp_path / "w.safetensors")
    weights = opened(file, window=2 * 40960, ceiling=ceiling)
    first, second = (weights.open(name, "stored", CPU, None)[0] for name in "ab")
    for streamed in (first, second):
        weights.window.add_layer(streamed.sources)
    first.project(torch.randn(2, 16))
    assert sum(source.piece.size for source in weights.window._held) == layers_held * 40960


@pytest.mark.parametrize("layers_in_window", [1, 2])
def test_a_layer_is_read_once_for_all_forward_passes_and_once_for_all_backward_passes(tmp_path, layers_in_window):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(64, 128, False), nn.Tanh(), nn.Linear(128, 64, False)) for _ in range(6)]
    inputs = [torch.randn(3, 64, requires_grad=True) for _ in range(4)]
    expected = [torch.autograd.grad(nn.Sequential(*layers)(input).sum(), input)[0] for input in inputs]
    state, size = nn.Sequential(*layers).state_dict(), 2 * 4 * 64 * 128
    save_file(state, file := tmp_path / "w.safetensors")
    weights = opened(file, layers_in_window * size)
    for name, values in state.items():
        held = FrozenWeight(weights.open(name, "stored", CPU, None)[0], tuple(values.shape), torch.float32)
        layers[int(name[0])][int(name[2])].weight = nn.Parameter(held, requires_grad=False)
    weights.arrange(layers)
    passes, values = [], inputs
    for layer in layers:
        route_frozen(layer, compiles=False)
        starts = [value.detach().requires_grad_() for value in values]
        values = [call_recomputing(lambda given, layer=layer: layer(*given), layer, [start]) for start in starts]
        passes.append((starts, values))
        assert sum(source.piece.size for source in weights.window._held) <= layers_in_window * size
    assert weights.window.bytes_read == 6 * size
    gradients = [torch.ones(3, 64)] * 4
    for starts, ends in reversed(passes):
        gradients = [torch.autograd.grad(*each)[0] for each in zip(ends, starts, gradients, strict=True)]
    assert weights.window.bytes_read == (12 - layers_in_window) * size
    torch.testing.assert_close(gradients, expected)
