"""Opens the shipped data options in this process, as worker 0 does, and makes small files for them."""

import gzip
import struct

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import stagewise
from stagewise.config.instantiate import instantiate
from stagewise.config.spec import make_spec
from stagewise.errors import StagewiseError


def opened(option, path, *overrides, split="train", **offered):
    spec = make_spec(stagewise.compose([f"data={option}", f"data.path='{path}'", *overrides]))
    return instantiate(getattr(spec.data, split), f"data.{split}", **offered)


def everything(dataset):
    return dataset.collate(dataset.__getitems__(list(range(len(dataset)))))


def refusal(function, *arguments, **keywords):
    with pytest.raises(StagewiseError) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def write_idx(folder, packed=True):
    """Returns the arrays by part and content."""
    random, arrays = np.random.RandomState(0), {}
    for part, count in (("train", 24), ("t10k", 8)):
        for content, shape, high in (("images", (count, 28, 28), 256), ("labels", (count,), 10)):
            array = arrays[part, content] = random.randint(high, size=shape, dtype=np.uint8)
            name, raw = f"{part}-{content}-idx{array.ndim}-ubyte", idx_bytes(array)
            write(folder / f"{name}.gz", gzip.compress(raw)) if packed else write(folder / name, raw)
    return arrays


class StandInProcessor:
    """A token is a word's length."""

    max_length = 8

    def __init__(self, task):
        self.task = task

    def tokenize(self, text):
        return [len(word) for word in text.split()]

    def encode_texts(self, texts):
        ids = pad_sequence([torch.tensor(self.tokenize(text)) for text in texts], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}

    def encode_images(self, images):
        return {"pixel_values": torch.tensor([[*image.size, *image.getpixel((0, 0))] for image in images])}
