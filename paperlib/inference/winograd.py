"""3 × 3 convolutions as three batched matrix products, with a quarter of the multiplications (Lavin and Gray, 2016).

A CPU without wide vectors or bfloat16 runs direct convolution at its arithmetic limit, so only less arithmetic helps.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TILE_SIZE = 4  # Outputs along each axis of a tile. Larger tiles save more, but lose digits.
_INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)  # These keep the rounding error below 10⁻⁵ of the largest output.
_TRANSFORM_COST = 4  # A multiplication in a transform is bound by memory, and takes about this many others' time.
_STRIP_TILE_COUNT = 7  # The transform along a strip is a dense matrix, so its cost per tile grows with the length.
_STRIP_OVERHEAD = 44  # The memory traffic of a strip's transforms, in multiplications per transformed value.
_MAX_COST_RATIO = 0.85


def is_supported(device: torch.device, dtype: torch.dtype) -> bool:
    """Return True for float32 on AVX2. With AVX-512, direct convolution may use wider vectors than matmul does."""
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"


def is_faster(shape: Sequence[int], weight: Tensor, *geometry: Any, in_strips: bool = False) -> bool:
    """Return whether `convolve` can replace conv2d with this stride, padding, dilation and groups, and be faster.

    With `in_strips`, the result is for `StripConv`. It comes from counting multiplications, so a model is always the
    same function on one machine.
    """
    if len(shape) != 4 or weight.shape[2:] != (3, 3) or any(value not in (1, (1, 1)) for value in geometry):
        return False
    out_channels, in_channels = weight.shape[:2]
    height, width = shape[2:]
    rows, columns = (math.ceil(side / _TILE_SIZE) * (min(side, _TILE_SIZE) + 2) for side in (height, width))
    transform_cost = _TRANSFORM_COST * (height + columns)
    if in_strips:
        transform_cost = _STRIP_OVERHEAD + min(columns, _STRIP_TILE_COUNT * (_TILE_SIZE + 2))
    direct_cost = in_channels * out_channels * (3 * height - 2) * (3 * width - 2)
    winograd_cost = rows * (
        in_channels * out_channels * columns + (in_channels + out_channels) * width * transform_cost
    )
    return winograd_cost < _MAX_COST_RATIO * direct_cost


@cache
def _build_axis_transforms(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the Toom–Cook input, filter and output transforms for one zero-padded axis of length `side`."""
    tile_size = min(side, _TILE_SIZE)
    point_count = tile_size + 2
    tile_count = math.ceil(side / tile_size)

    def build_vandermonde(term_count: int) -> np.ndarray:
        """Return the matrix that evaluates a polynomial at the interpolation points and at infinity."""
        return np.vstack(
            [np.vander(_INTERPOLATION_POINTS[: point_count - 1], term_count, increasing=True), np.eye(term_count)[-1]]
        )

    input_transform = np.zeros((point_count, tile_count, tile_count * tile_size + 2))
    output_transform = np.zeros((tile_count * tile_size, point_count, tile_count))
    for index, start in enumerate(range(0, side, tile_size)):
        input_transform[:, index, start : start + point_count] = np.linalg.inv(build_vandermonde(point_count)).T
        output_transform[start : start + tile_size, :, index] = build_vandermonde(tile_size).T
    matrices = (
        input_transform[..., 1 : side + 1].reshape(-1, side),
        build_vandermonde(3),
        output_transform[:side].reshape(side, -1),
    )
    with torch.inference_mode(False):  # Training may reuse what inference cached.
        tensors = [torch.tensor(matrix, dtype=torch.float32, device="cpu") for matrix in matrices]
    return tensors[0], tensors[1], tensors[2]


def transform_filters(weight: Tensor, height: int, width: int) -> Tensor:
    """Return `weight` in the form that `convolve` takes, for feature maps of `height` × `width`."""
    rows_in, rows_filter, _ = _build_axis_transforms(height)
    _, columns_filter, _ = _build_axis_transforms(width)
    out_channels, in_channels = weight.shape[:2]
    filters = torch.kron(rows_filter, columns_filter) @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    tile_count = len(rows_in) // len(rows_filter)
    return filters.view(len(rows_filter), 1, -1).expand(-1, tile_count, -1).reshape(-1, in_channels, out_channels)


def convolve(x: Tensor, filters: Tensor) -> Tensor:
    """Compute conv2d(x, weight, padding=1) with `filters` from `transform_filters`. The memory order is HWNC."""
    batch_size, channels, height, width = x.shape
    rows_in, _, rows_out = _build_axis_transforms(height)
    columns_in, columns_filter, columns_out = _build_axis_transforms(width)
    row_count = len(rows_in)
    x = rows_in @ x.permute(2, 3, 0, 1).reshape(height, -1)
    x = columns_in.expand(row_count, -1, -1).bmm(x.view(row_count, width, -1))
    x = x.view(row_count * len(columns_filter), -1, channels).bmm(filters)
    x = columns_out.expand(row_count, -1, -1).bmm(x.view(row_count, len(columns_in), -1))
    return (rows_out @ x.view(row_count, -1)).view(height, width, batch_size, -1).permute(2, 3, 0, 1)


class _Segment(NamedTuple):
    """Consecutive tiles along one axis: the indices that they read and write, and the transforms of those indices."""

    inputs: slice
    input_transform: Tensor
    outputs: slice
    output_transform: Tensor


def _split_axis(side: int, max_tile_count: int) -> list[_Segment]:
    """Split an axis of length `side` evenly into segments of at most `max_tile_count` tiles."""
    input_transform, filter_transform, output_transform = _build_axis_transforms(side)
    input_transform = input_transform.view(len(filter_transform), -1, side)
    output_transform = output_transform.view(side, len(filter_transform), -1)
    tile_count = input_transform.shape[1]
    segments = []
    for tiles in torch.arange(tile_count, device="cpu").chunk(math.ceil(tile_count / max_tile_count)):
        outputs = slice(int(tiles[0]) * _TILE_SIZE, int(tiles[-1] + 1) * _TILE_SIZE)
        inputs = slice(max(0, outputs.start - 1), outputs.stop + 1)
        segment_input = input_transform[:, tiles, inputs].flatten(0, 1)
        segments.append(_Segment(inputs, segment_input, outputs, output_transform[outputs, :, tiles].flatten(1)))
    return segments


class StripConv(nn.Module):
    """Convolution, residual sum and ReLU for inference on feature maps of one size. The memory order is HWNC.

    It transforms one row of tiles at a time, which keeps the intermediate values in cache, and skips the zeros of the
    transform across rows.
    """

    def __init__(self, conv: nn.Conv2d, has_relu: bool, height: int, width: int) -> None:
        super().__init__()
        self.row_segments = _split_axis(height, 1)
        self.column_segments = _split_axis(width, _STRIP_TILE_COUNT)
        self.filters = transform_filters(conv.weight.detach(), min(height, _TILE_SIZE), width)
        self.bias = conv.bias
        self.has_relu = has_relu
        self.size = (height, width)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if x.shape[2:] != self.size:
            raise RuntimeError(f"x must have feature maps of size {self.size}, got {tuple(x.shape[2:])}")
        x = x.permute(2, 3, 0, 1).contiguous()
        output = x.new_empty(*x.shape[:3], self.filters.shape[2])
        if residual is not None:
            residual = residual.permute(2, 3, 0, 1)
        for columns in self.column_segments:
            inputs = x[:, columns.inputs].flatten(1)
            outputs = output[:, columns.outputs].view(self.size[0], -1)
            for rows in self.row_segments:
                strip = self._convolve_along_strip(torch.mm(rows.input_transform, inputs[rows.inputs]), columns)
                strip = torch.mm(rows.output_transform, strip, out=outputs[rows.outputs])
                if residual is not None:
                    output[rows.outputs, columns.outputs].add_(residual[rows.outputs, columns.outputs])
                if self.has_relu:
                    strip.relu_()
        return output.permute(2, 3, 0, 1)

    def _convolve_along_strip(self, x: Tensor, columns: _Segment) -> Tensor:
        """Convolve a strip [row points, W × N × C] that is already transformed across its rows."""
        row_point_count = x.shape[0]
        point_count, channels, _ = self.filters.shape
        transformed_width, width = columns.input_transform.shape
        x = torch.bmm(columns.input_transform.expand(row_point_count, -1, -1), x.view(row_point_count, width, -1))
        x = torch.bmm(x.view(point_count, -1, channels), self.filters)
        if self.bias is not None:
            # Every output of a tile has weight 1 on the interpolation point (1, 1), which has index 1 on both axes.
            x[point_count // row_point_count + 1].add_(self.bias)
        x = x.view(row_point_count, transformed_width, -1)
        return torch.bmm(columns.output_transform.expand(row_point_count, -1, -1), x).view(row_point_count, -1)


class WinogradMode(TorchFunctionMode):
    """Within this context, a Conv2d layer uses `convolve` wherever that is faster, and so does its gradient."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and len(args) == 7:
            x, weight, bias, *geometry = args
            if bias is None and is_faster(x.shape, weight, *geometry):
                filters = transform_filters(weight, *x.shape[2:])
                return convolve(x, filters).contiguous(memory_format=torch.channels_last)
        return function(*args, **kwargs or {})
