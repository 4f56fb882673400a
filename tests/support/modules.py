"""Whole models as users would write them, with their data. Some are awkward on purpose."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from support.datasets import pad, vectors


class Residual(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.linear, self.drop = nn.LayerNorm(width), nn.Linear(width, width), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.linear(self.norm(x)).relu_())


class Skipping(nn.Module):
    """Residuals, a long skip, a layer that runs twice, and state that the forward never uses."""

    def __init__(self, width=16, dropout=0.0, plain_attribute=True):
        super().__init__()
        self.stem = nn.Linear(8, width)
        self.shared = nn.Linear(width, width)
        self.blocks = nn.ModuleList(Residual(width, dropout) for _ in range(3))
        self.unused = nn.Linear(3, 3)
        self.head = nn.Linear(2 * width, 4)
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        self.register_buffer("offset", torch.linspace(0, 1, width), persistent=False)
        if plain_attribute:  # which `.to(device)` leaves behind
            self.plain = torch.arange(width) / width
        else:
            self.register_buffer("plain", torch.arange(width) / width)

    def forward(self, x):
        skip = h = self.shared(self.stem(x.view(len(x), -1)) + self.offset)
        for block in self.blocks:
            h = block(h) * self.gain
        with torch.no_grad():
            scale = h.abs().mean(-1, keepdim=True) + 1
        if not self.training:
            h = h + skip.tanh()
        return self.head(torch.cat([self.shared(h / scale) + self.offset, skip * self.plain], -1))


@dataclass
class Scores:
    logits: torch.Tensor
    hidden: torch.Tensor
    nothing: None = None


class Language(nn.Module):
    """Keyword arguments, deep copies of one layer, tied embeddings and a dataclass."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 16)
        block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
        self.head = nn.Linear(16, 11, bias=False)
        self.head.weight = self.embed.weight
        nn.init.trunc_normal_(self.embed.weight, std=0.3)

    def forward(self, tokens, *, padding, temperature=1.0):
        h = self.embed(tokens) + torch.arange(tokens.shape[1]).sin()[:, None]
        h = self.encoder(h, src_key_padding_mask=padding)
        return Scores(self.head(h) / temperature, h)


def pad_with_mask(samples):
    tokens, targets = pad(samples)
    lengths = torch.tensor([len(sample[0]) for sample in samples])
    return {"tokens": tokens, "padding": torch.arange(tokens.shape[1]) >= lengths[:, None]}, targets


def scores_loss(output, target):
    assert isinstance(output, Scores) and output.nothing is None
    return functional.cross_entropy(output.logits.flatten(0, 1), target.flatten()) + output.hidden.square().mean() / 9


class TwoTowers(nn.Module):
    """Two inputs, BatchNorm, a counter in a buffer, and a dict."""

    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(inplace=True))
        self.right = nn.Sequential(nn.Linear(3, 8), nn.Tanh())
        self.head = nn.Linear(8, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, left, right):
        joined = self.left(left) * self.right(right)
        if self.training:
            self.calls += 1
        return {"logits": self.head(joined) * (1 + 1 / (1 + self.calls)), "joined": joined}


def pairs():
    return [((x[:5], x[5:]), y) for x, y in vectors()]


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Awkward(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.first, self.middle, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.habit, self.calls, self.memory = habit, 0, None
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        h = self.first(x)
        if self.habit == "values" and h.sum() > 0:
            h = -h
        if self.habit == "one sample" and h.shape[0] == 1:
            h = -h
        if self.habit == "length" and h.shape[1] > 5:
            h = -h
        if self.habit == "loop":
            h = torch.stack([h[row] for row in range(h.shape[0])])
        if self.habit == "numpy":
            h = h + torch.from_numpy(np.sin(x.numpy()))
        if self.habit == "python random":
            h = h * random.random()
        if self.habit == "layer drop" and self.training and torch.rand(()) < 0.2:
            return self.head(h)
        if self.habit == "cond":
            h = torch.cond(x.abs().sum() > 0, lambda z: z.tanh(), lambda z: -z, (h,))
        if self.habit == "checkpoint":
            h = checkpoint(self.middle, h, use_reentrant=False)
        if self.habit == "counter":
            self.calls += 1
        if self.habit == "memory":
            h = h if self.memory is None else h + self.memory
            self.memory = h.detach().mean(0)
        if self.habit == "new buffer":
            self.mean = 0.9 * self.mean + h.detach().mean(0)
        if self.habit == "log":
            self.memory = h.detach()
        if self.habit == "own backward":
            h = _Reverse.apply(h)
        if self.habit == "views":
            half = h[:, :4]
            half += self.middle(x)[:, :4]
            return self.head(h)
        return self.head(self.middle(h))


class Initialised(nn.Module):
    """Initialises in many ways whose outcome can be checked."""

    def __init__(self):
        super().__init__()
        self.orthogonal, self.copied, self.scaled = nn.Linear(200, 200), nn.Linear(200, 200), nn.Linear(200, 200)
        nn.init.orthogonal_(self.orthogonal.weight)
        nn.init.trunc_normal_(self.scaled.weight, std=1.0, a=-0.5, b=0.5)
        with torch.no_grad():
            self.copied.weight.copy_(self.scaled.weight.T)
            self.scaled.weight.mul_(3)
        nn.init.eye_(self.eye_of(200))
        self.scaled.bias.data = torch.full((200,), 7.0)
        self.copied.bias.data.numpy()[:] = 5
        self.embed = nn.Embedding(300, 200, padding_idx=2)
        self.rates = [rate.item() for rate in torch.linspace(0, 1, 3)] + torch.arange(2).tolist()
        self.register_buffer("table", torch.from_numpy(np.arange(4.0)).mul_(2))
        self.twin = copy.deepcopy(nn.BatchNorm1d(3)).to("cpu").double()

    def eye_of(self, size):
        self.eye = nn.Parameter(torch.empty(size, size))
        return self.eye


class Recurrent(nn.Module):
    """Also slices a ModuleList, holds one module under two names, and reads `.data`."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.again = self.layers[0]
        self.gru = nn.GRU(8, 4, num_layers=2, batch_first=True)

    def forward(self, x):
        h = self.lstm(x)[0]
        for layer in self.layers[:2]:
            h = layer(h) * h.data
        return self.gru(self.again(h))[1][-1]


class Wide(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.stem, self.head = nn.Linear(8, width), nn.Linear(width, 4)
        self.body = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))

    def forward(self, x):
        return self.head(self.body(self.stem(x)))


class _Sharer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, shared):
        if "key" not in shared:
            shared["key"] = self.linear(x).tanh()
        return self.linear(x) * shared["key"] if x.sum() > 0 else x + shared["key"]


class Sharing(nn.Module):
    """Its first block leaves a tensor in a dict for the others. No trace could go through a block."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(_Sharer() for _ in range(3))

    def forward(self, x):
        shared = {}
        for block in self.blocks:
            x = block(x, shared)
        return x
