"""The layers of a convolutional classifier. GroupNorm, unlike BatchNorm, is not changed by micro-batches."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_GROUPS = 8
_LARGEST_GRID = 8


class Conv(nn.Module):
    """A 3x3 convolution, optional 2x2 pooling, GroupNorm and ReLU, from `channels` to `width` channels."""

    def __init__(self, channels: int, width: int, pool: bool = False) -> None:
        super().__init__()
        self.pool = pool
        self.conv = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        self.norm = nn.GroupNorm(math.gcd(_GROUPS, width), width)

    def forward(self, x: Tensor) -> Tensor:
        # With channels last, a CPU convolves and pools much faster. `to`, unlike `contiguous`, marks grey images too.
        x = self.conv(x.to(torch.float32, memory_format=torch.channels_last))
        if self.pool:
            x = functional.max_pool2d(x, 2, ceil_mode=True)
        return self.norm(x).relu()


class Dense(nn.Module):
    """Flattens feature maps that are a quarter of the image's size, after averaging large ones down to 8x8."""

    def __init__(self, channels: int, image_height: int, image_width: int, features: int, dropout: float = 0.0) -> None:
        super().__init__()
        rows, columns = (min(_LARGEST_GRID, math.ceil(side / 4)) for side in (image_height, image_width))
        self.grid = (rows, columns)
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear(channels * rows * columns, features)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != self.grid:
            x = functional.adaptive_avg_pool2d(x, self.grid)
        return self.linear(self.dropout(x.permute(0, 2, 3, 1).flatten(1))).relu()
