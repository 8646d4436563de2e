"""The fused layers that `fusion.fuse_model` uses on a CPU.

Each takes and returns tensors of shape [N, C, H, W], and accepts any memory order. The order is NHWC (channels-last)
or HWNC, in which the batch is the longest run of pixels that share their filter taps.
"""

import copy
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paperlib.inference.graphs import RELU

# oneDNN's name and arguments for an activation that it can apply as it writes a convolution's output.
Activation = tuple[str, list[float]]
ACTIVATIONS: dict[object, Activation] = {
    **dict.fromkeys(RELU, ("relu", [])),
    **dict.fromkeys((nn.ReLU6, F.relu6), ("hardtanh", [0.0, 6.0])),
    **dict.fromkeys((nn.SiLU, F.silu), ("swish", [])),
    **dict.fromkeys((nn.Hardswish, F.hardswish), ("hardswish", [])),
}
VECTOR_LENGTH = 8  # The float32 values in an AVX2 register.


class FusedConv(nn.Module):
    """Convolution, residual sum and activation as one oneDNN kernel, on weights already in its layout.

    torch.compile emits the same kernels, but only after a long wait, and only with a C++ compiler.
    """

    def __init__(self, conv: nn.Conv2d, activation: Activation | None) -> None:
        super().__init__()
        self.weight = conv.weight
        self.bias = conv.bias
        self.activation = activation
        self.geometry: tuple = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self._packed_weight: tuple[object, Tensor] | None = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        kernels = torch.ops.mkldnn
        x = x.to(self.weight.dtype)
        if self._packed_weight is None or self._packed_weight[0] != (x.shape, x.dtype):
            weight = kernels._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
            self._packed_weight = (x.shape, x.dtype), weight
        conv_arguments = (self._packed_weight[1], self.bias, *self.geometry)
        name, scalars = self.activation or (None, [])
        if residual is None:
            return kernels._convolution_pointwise.default(x, *conv_arguments, name or "none", scalars, "")
        return kernels._convolution_pointwise.binary(
            x, residual.to(x.dtype), *conv_arguments, "add", None, name, scalars, None
        )


def _freeze(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


class BatchAxisConv(FusedConv):
    """A `FusedConv` in HWNC order, as a 3-D convolution whose last axis is the batch.

    oneDNN fills its registers along the last axis, which is too short in a small feature map, and it skips the
    padding on the other axes.
    """

    def __init__(self, conv: nn.Conv2d, activation: Activation | None) -> None:
        super().__init__(conv, activation)
        self.weight = _freeze(conv.weight[..., None].contiguous(memory_format=torch.channels_last_3d))
        self.geometry = ((*conv.padding, 0), (*conv.stride, 1), (*conv.dilation, 1), conv.groups)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            residual = residual.movedim(0, -1)[None]
        return super().forward(x.movedim(0, -1)[None], residual)[0].movedim(-1, 0)


class StemConv(FusedConv):
    """A `FusedConv` for few input channels, whose output is in HWNC order.

    It gathers each filter row's pixels into the channel axis, which lengthens the kernel's innermost loop.
    """

    def __init__(self, conv: nn.Conv2d, activation: Activation | None) -> None:
        super().__init__(conv, activation)
        self.weight = _freeze(conv.weight.permute(0, 3, 1, 2).flatten(1, 2)[..., None])
        self.geometry = ((conv.padding[0], 0), (conv.stride[0], 1), (1, 1), 1)
        self.column_padding = int(conv.padding[1])
        self.window = (conv.kernel_size[1], conv.stride[1])

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        padded = F.pad(x.movedim(1, -1), (0, 0, self.column_padding, self.column_padding))
        windows = padded.unfold(2, *self.window).permute(1, 2, 0, 4, 3)  # [H, W, N, taps, C]
        output = super().forward(windows.reshape(1, len(windows), -1, self.weight.shape[1]).movedim(-1, 1))
        return output[0].unflatten(2, (-1, len(x))).movedim(-1, 0)


class NarrowConv(FusedConv):
    """A `FusedConv` of stride 1 for output channels that do not fill a register.

    It computes `pixel_count` adjacent pixels as the channels of one, so `pixel_count` must divide the output's width.
    """

    def __init__(self, conv: nn.Conv2d, activation: Activation | None, pixel_count: int) -> None:
        super().__init__(conv, activation)
        shifted = [F.pad(conv.weight, (shift, pixel_count - 1 - shift)) for shift in range(pixel_count)]
        self.weight = _freeze(torch.cat(shifted))
        self.bias = None if conv.bias is None else _freeze(conv.bias.repeat(pixel_count))
        self.geometry = (conv.padding, (1, pixel_count), (1, 1), 1)
        self.out_channels = conv.out_channels

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        output = super().forward(x).movedim(1, -1)
        return output.reshape(*output.shape[:2], -1, self.out_channels).movedim(-1, 1)


class PointwiseConv(FusedConv):
    """A 1 × 1 `FusedConv` that takes the pixels of a batch as one row, since oneDNN fills its registers per image."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        output = super().forward(_join_pixels(x), None if residual is None else _join_pixels(residual))
        return output.movedim(1, -1).reshape(len(x), *x.shape[2:], -1).movedim(-1, 1)


def _join_pixels(x: Tensor) -> Tensor:
    """Return `x` [N, C, H, W] with shape [1, C, 1, N × H × W]. It is a view if `x` is channels-last."""
    return x.movedim(1, -1).reshape(1, 1, -1, x.shape[1]).movedim(-1, 1)


FUSED_CONVOLUTIONS = (FusedConv, BatchAxisConv, StemConv, NarrowConv, PointwiseConv)


class UpcastConv(nn.Module):
    """A 16-bit convolution on a CPU that has none, where torch's own takes ten times as long.

    Like a native kernel, it takes rounded weights and inputs, sums in float32, and rounds once.
    """

    def __init__(self, conv: nn.Conv2d, build_kernel: Callable[[nn.Conv2d], nn.Module]) -> None:
        super().__init__()
        self.conv = conv
        self.build_kernel = build_kernel
        self._kernels: dict[torch.dtype, nn.Module] = {}

    def forward(self, *inputs: Tensor) -> Tensor:
        dtype = self.conv.weight.dtype
        with torch.autocast("cpu", enabled=False):
            if dtype not in self._kernels:
                self._kernels = {dtype: self.build_kernel(copy.deepcopy(self.conv).float())}
            return self._kernels[dtype](*(x.to(dtype).float() for x in inputs)).to(dtype)


class ScaleShift(nn.Module):
    """A batch norm on feature maps of `width` columns as one multiply-add, in half of the time of torch's kernel."""

    def __init__(self, norm: nn.BatchNorm2d, width: int) -> None:
        super().__init__()
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        shift = (0 if norm.bias is None else norm.bias) - norm.running_mean * scale
        # Repeated along a row, so that the vectorized loop is long even with few channels.
        self.scale = _freeze(scale.repeat(width, 1).T[:, None])
        self.shift = _freeze(shift.repeat(width, 1).T[:, None])

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)


class SeparableMaxPool(nn.Module):
    """Max-pooling without padding, one axis at a time. torch's kernel also finds indices, and takes twice as long."""

    def __init__(self, kernel_size: Sequence[int], stride: Sequence[int]) -> None:
        super().__init__()
        self.windows = list(zip((2, 3), kernel_size, stride, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        for window in self.windows:
            x = reduce(torch.maximum, x.unfold(*window).unbind(-1))
        return x


class ResidualLinear(nn.Module):
    """A linear layer whose matrix product accumulates onto the residual, which saves a pass over the output."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = _freeze(linear.weight.new_zeros(())) if linear.bias is None else linear.bias

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        output = (residual + self.bias).contiguous()
        output.view(-1, len(self.weight)).addmm_(x.reshape(-1, x.shape[-1]), self.weight.T)
        return output
