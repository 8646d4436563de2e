"""Encoders that train on one view of an image, and in evaluation mode average over several crops and their flips."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Crops = Sequence[tuple[int, int, int]]  # Each crop's top, left and size, in 32nds of a side.

_LARGE_CROPS = ((0, 0, 32), (1, 1, 30), (2, 2, 28), (3, 3, 26), (0, 0, 28), (0, 4, 28), (4, 0, 28), (4, 4, 28))
# SimCLR trains on small crops, so adding these to the whole image gives better features.
_PATCH_CROPS = ((0, 0, 32), (5, 5, 22), (0, 0, 22), (0, 10, 22), (10, 0, 22), (10, 10, 22))
# The standard deviations of a pyramid's values, relative to the last stage's means. Chosen on training images.
_EARLY_STAGE_SCALE = 0.5
_CONTRAST_SCALE = 0.3
_STD_FLOOR = 0.1  # Relative to a group's mean standard deviation. It stops a nearly constant channel from growing.


def _iterate_views(images: Tensor, image_size: Sequence[int], crops: Crops) -> Iterator[Tensor]:
    """Yield each crop, resized to `image_size`, and then its horizontal flip."""
    height, width = image_size
    for top, left, size in crops:
        rows = slice(top * height // 32, math.ceil((top + size) * height / 32))
        columns = slice(left * width // 32, math.ceil((left + size) * width / 32))
        view = F.interpolate(images[:, :, rows, columns], (height, width), mode="bilinear")
        yield view
        yield view.flip(3)


class MultiViewAverage(nn.Module):
    """Averages the output of `network` over 16 views."""

    def __init__(self, network: nn.Module, image_size: Sequence[int]) -> None:
        super().__init__()
        self.network = network
        self.image_size = image_size

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return self.network(x)
        return torch.stack([self.network(view) for view in _iterate_views(x, self.image_size, _LARGE_CROPS)]).mean(0)


class PyramidEncoder(nn.Module):
    """Pools several stages of `network` over 12 views, and projects the result to the network's feature count.

    A contrastive loss makes the last stage invariant to color and position, which help to separate classes. So the
    pyramid holds each stage's channel means, and their contrasts between the top and bottom halves. Until
    `fit_projection` runs, the projection selects the last stage's means, which are the network's own output.

    Args:
        network: Layers that end with global average pooling of the last stage.
        image_size: The height and width of an input.
        stage_widths: The channel count of each stage, by the index of its last layer, in increasing order.
    """

    projection: Tensor
    offset: Tensor

    def __init__(self, network: nn.Sequential, image_size: Sequence[int], stage_widths: dict[int, int]) -> None:
        super().__init__()
        self.network = network
        self.image_size = image_size
        self.stage_widths = stage_widths
        *early_widths, feature_count = stage_widths.values()
        projection = F.pad(torch.eye(feature_count), (2 * sum(early_widths) + feature_count, 0))
        self.register_buffer("projection", projection)
        self.register_buffer("offset", torch.zeros(feature_count))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return self.network(x)
        return F.linear(self._pool_pyramid(x), self.projection, self.offset)

    def _pool_pyramid(self, images: Tensor) -> Tensor:
        """Return every stage's contrasts, then every stage's means, of shape [batch, 2 × total width]."""
        pyramids = []
        for x in _iterate_views(images, self.image_size, _PATCH_CROPS):
            means = []
            contrasts = []
            for index, layer in enumerate(self.network[: max(self.stage_widths) + 1]):
                x = layer(x)
                if index in self.stage_widths:
                    halves = F.adaptive_avg_pool2d(x, (2, 1)).flatten(2)
                    means.append(x.mean((2, 3)))
                    contrasts.append(halves[..., 0] - halves[..., 1])
            pyramids.append(torch.cat(contrasts + means, 1))
        return torch.stack(pyramids).mean(0)

    @torch.no_grad()
    def fit_projection(self, batches: Iterable[Tensor]) -> None:
        """Set the projection to the leading principal axes of the standardized pyramids of `batches`, with no labels.

        The module must be in evaluation mode.
        """
        pyramids = torch.cat([self._pool_pyramid(batch).cpu() for batch in batches]).double()
        center = pyramids.mean(0)
        widths = list(self.stage_widths.values())
        group_stds = pyramids.std(0, correction=0).split(widths * 2)
        group_scales = [_CONTRAST_SCALE] * len(widths) + [_EARLY_STAGE_SCALE] * (len(widths) - 1) + [1]
        scales = group_stds[-1].mean() * torch.cat(
            [
                scale / (stds + _STD_FLOOR * stds.mean() + 1e-12)
                for scale, stds in zip(group_scales, group_stds, strict=True)
            ]
        )
        standardized = (pyramids - center) * scales
        _, axes = torch.linalg.eigh(standardized.T @ standardized)
        projection = axes.flip(1)[:, : len(self.offset)].T * scales
        self.projection.copy_(projection)
        self.offset.copy_(-projection @ center)
