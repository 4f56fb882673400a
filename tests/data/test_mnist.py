"""IDX files, from a folder or from a download."""

import gzip
import hashlib
import http.server
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stagewise.data.mnist import read_idx

from support.data_files import everything, idx_bytes, opened, refusal, write, write_idx
from support.needs import need

FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.mark.parametrize("packed", [True, False])
def test_idx_files_gzipped_or_not(tmp_path, packed):
    arrays = write_idx(tmp_path, packed)
    for split, part in (("train", "train"), ("val", "t10k")):
        x, y = everything(opened("mnist", tmp_path, split=split))
        assert torch.equal(x[:, 0], torch.from_numpy(arrays[part, "images"]) / 255)
        assert y.tolist() == arrays[part, "labels"].tolist()


def test_the_real_fashion_mnist():
    need(FASHION.is_dir(), "needs Debian's dataset-fashion-mnist")
    dataset = opened("fashion_mnist", FASHION, split="val")
    x, y = everything(dataset)
    assert (x.shape, y.bincount().tolist()) == ((10_000, 1, 28, 28), [1000] * 10)
    assert dataset.decode(torch.eye(10)[y[:1]])["class"] == ["Ankle boot"]


@given(st.integers(0, 10_000), st.booleans())
def test_a_cut_off_file_is_refused(tmp_path_factory, cut, packed):
    raw = idx_bytes(np.arange(60, dtype=np.uint8).reshape(3, 4, 5))
    whole = gzip.compress(raw, mtime=0) if packed else raw
    file = write(tmp_path_factory.mktemp("idx") / "images", whole[: cut % len(whole)])
    assert f"{file} cannot be read" in refusal(read_idx, file, 3)


def test_labels_must_fit_the_images_and_classes(tmp_path):
    write_idx(tmp_path, packed=False)
    write(tmp_path / "train-labels-idx1-ubyte", idx_bytes(np.full(24, 10, np.uint8)))
    assert "has the label 10" in refusal(opened, "mnist", tmp_path)
    write(tmp_path / "train-labels-idx1-ubyte", idx_bytes(np.zeros(5, np.uint8)))
    assert "has 5 labels" in refusal(opened, "mnist", tmp_path)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The address of a loopback server with the four files, and the paths that it was asked for."""
    monkeypatch.setenv("no_proxy", "*")
    write_idx(tmp_path / "served")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path / "served")

        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"data.url=http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_download_happens_only_when_asked_and_only_once(tmp_path, mirror):
    url, asked = mirror
    assert "data.download=true" in refusal(opened, "mnist", tmp_path / "mine", url)
    assert asked == []
    sums = [
        f"data.checksums.train_{file.name.split('-')[1]}='{hashlib.md5(file.read_bytes()).hexdigest()}'"
        for file in (tmp_path / "served").glob("train*")
    ]
    for _ in range(2):
        assert len(opened("mnist", tmp_path / "mine", url, "data.download=true", *sums)) == 24
    assert asked == ["/train-images-idx3-ubyte.gz", "/train-labels-idx1-ubyte.gz"]


@pytest.mark.parametrize(("suffix", "words"), [("", "has the checksum"), ("/absent", "404")])
def test_a_bad_download_leaves_nothing(tmp_path, mirror, suffix, words):
    assert words in refusal(opened, "fashion_mnist", tmp_path / "mine", mirror[0] + suffix, "data.download=true")
    assert list((tmp_path / "mine").iterdir()) == []
