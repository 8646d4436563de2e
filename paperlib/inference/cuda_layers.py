"""The layers and wrappers that keep a GPU busy during certification. `cuda_rewrites` applies them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_CHANNEL_MULTIPLE = 8  # Tensor cores read 16-bit channels in groups of this size.


def _pad_channels(tensor: Tensor, channel_count: int) -> Tensor:
    """Append `channel_count` zero channels, in the channels-last layout."""
    return F.pad(tensor.movedim(1, -1), (0, channel_count)).movedim(-1, 1) if channel_count else tensor


class CudnnConv(nn.Module):
    """Convolution, bias, optional residual sum and ReLU as one cuDNN call."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.padded_channels = -conv.in_channels % _CHANNEL_MULTIPLE if conv.groups == 1 else 0
        self.weight = nn.Parameter(_pad_channels(conv.weight.detach(), self.padded_channels), requires_grad=False)
        self.bias = conv.bias
        self.geometry: tuple = (conv.stride, conv.padding, conv.dilation, conv.groups)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = _pad_channels(x.to(self.weight.dtype), self.padded_channels)
        if residual is None:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, *self.geometry)
        return torch.cudnn_convolution_add_relu(x, self.weight, residual.to(x.dtype), 1, self.bias, *self.geometry)


class StaticBatch(nn.Module):
    """Pads each batch to a power of two with copies of its last row, since cuDNN plans anew for every batch size."""

    def __init__(self, model: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> Tensor:
        row_count = len(batch)
        padded_count = 2 ** (row_count - 1).bit_length()
        if padded_count > row_count:
            rows = torch.arange(padded_count, device=batch.device).clamp_(max=row_count - 1)
            batch = batch.movedim(1, -1)[rows].movedim(-1, 1)
        return self.model(batch)[:row_count]
