"""Layers and losses through which no gradient, or only zero, comes back."""

import torch
from torch import nn
from torch.nn import functional


class Detach(nn.Module):
    def forward(self, x):
        return x.detach()


class Sign(nn.Module):
    def forward(self, x):
        return x.sign()


class OfSmallBatches(nn.Module):
    """Finds something to learn only in batches of fewer than `below` samples, as a miner of hard examples may."""

    def __init__(self, below):
        super().__init__()
        self.below = below

    def forward(self, output, target):
        is_small = len(target) < self.below
        return functional.cross_entropy(output, target) if is_small else torch.zeros((), requires_grad=True)
