"""The named architectures that paperlib trains. Each maps normalized NCHW images to logits or features."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from paperlib.models.multi_view import MultiViewAverage, PyramidEncoder
from paperlib.models.stems import ExtremesStem, IntervalStem

Shape = tuple[int, ...]


def _build_conv_bn(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, padding: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


def _build_classifier_head(width: int, class_count: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, class_count)]


def _build_feature_head(width: int, feature_count: int) -> list[nn.Module]:
    return [
        _build_conv_bn(width, feature_count, 1, padding=0),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ]


class _Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


class _Mirrored(nn.Sequential):
    """In evaluation mode, averages the output over each image and its horizontal flip."""

    def forward(self, x: Tensor) -> Tensor:
        output = super().forward(x)
        if self.training:
            return output
        return (output + super().forward(x.flip(3))) / 2


def _build_basic_block(in_channels: int, width: int) -> nn.Module:
    """Build He et al.'s basic block, with stride 2 and a projection shortcut if the width changes."""
    stride = 1 if width == in_channels else 2
    branch = nn.Sequential(
        _build_conv_bn(in_channels, width, stride=stride), nn.ReLU(inplace=True), _build_conv_bn(width, width)
    )
    return _Residual(branch, None if stride == 1 else _build_conv_bn(in_channels, width, 1, stride, 0))


def _build_resnet(shape: Shape, class_count: int, widths: Sequence[int], blocks_per_stage: int) -> nn.Sequential:
    """Build He et al.'s ResNet for 32 × 32 images, with one stage for each of `widths`."""
    layers: list[nn.Module] = [_build_conv_bn(shape[0], widths[0]), nn.ReLU(inplace=True)]
    in_channels = widths[0]
    for width in widths:
        for _ in range(blocks_per_stage):
            layers.append(_build_basic_block(in_channels, width))
            in_channels = width
    network = nn.Sequential(*layers, *_build_classifier_head(in_channels, class_count))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return network


def _build_compact_net(shape: Shape, class_count: int) -> nn.Sequential:
    """Build a wide, shallow network for CPUs, which run such convolutions from cache near their matmul rate.

    High noise levels destroy fine detail, so the stem downsamples directly to 8 × 8.
    """
    return nn.Sequential(
        _build_conv_bn(shape[0], 64, 6, stride=4),
        nn.ReLU(inplace=True),
        _Residual(_build_conv_bn(64, 64)),
        _build_conv_bn(64, 128, stride=2),
        nn.ReLU(inplace=True),
        _Residual(_build_conv_bn(128, 128)),
        _Residual(_build_conv_bn(128, 128)),
        *_build_classifier_head(128, class_count),
    )


def _build_deep_net(shape: Shape, class_count: int) -> nn.Sequential:
    """Build a network with twice the FLOPs of the compact net. At equal training time, depth gains more than width."""
    return nn.Sequential(
        _build_conv_bn(shape[0], 32, 4, stride=2),
        nn.ReLU(inplace=True),
        _build_conv_bn(32, 64, stride=2),
        nn.ReLU(inplace=True),
        _build_basic_block(64, 64),
        _build_conv_bn(64, 128, stride=2),
        nn.ReLU(inplace=True),
        _build_basic_block(128, 128),
        _build_basic_block(128, 128),
        _build_conv_bn(128, 256, stride=2),
        nn.ReLU(inplace=True),
        *_build_classifier_head(256, class_count),
    )


def _build_extremes_net(shape: Shape, class_count: int) -> nn.Sequential:
    """Build the deep net with local extrema as extra inputs. Under uniform noise they tell more than a local mean."""
    channels = 5 * shape[0]
    return nn.Sequential(
        ExtremesStem(), nn.BatchNorm2d(channels, affine=False), *_build_deep_net((channels,), class_count)
    )


def _build_encoder(shape: Shape, feature_count: int) -> nn.Sequential:
    """Build an encoder like the compact net. Clean images have fine detail, so its stem downsamples in two steps."""
    return nn.Sequential(
        _build_conv_bn(shape[0], 32, 4, stride=2),
        nn.ReLU(inplace=True),
        _build_conv_bn(32, 96, stride=2),
        nn.ReLU(inplace=True),
        _Residual(_build_conv_bn(96, 96)),
        _build_conv_bn(96, 192, stride=2),
        nn.ReLU(inplace=True),
        _Residual(_build_conv_bn(192, 192)),
        *_build_feature_head(192, feature_count),
    )


def _build_pooled_encoder(shape: Shape, feature_count: int) -> nn.Module:
    """Build an encoder with twice the FLOPs of `_build_encoder`. Pooling learns more per epoch than strides do."""

    def build_stage(in_channels: int, out_channels: int) -> list[nn.Module]:
        conv, norm = _build_conv_bn(in_channels, out_channels)
        return [
            conv,
            nn.MaxPool2d(2),
            norm,
            nn.ReLU(inplace=True),
            _Residual(_build_conv_bn(out_channels, out_channels)),
        ]

    stem = _build_conv_bn(shape[0], 40, 4, stride=2), nn.ReLU(inplace=True)
    return nn.Sequential(*stem, *build_stage(40, 96), *build_stage(96, 192), *_build_feature_head(192, feature_count))


def _build_downsampler(in_channels: int, out_channels: int, kernel_size: int = 3) -> list[nn.Module]:
    return [_build_conv_bn(in_channels, out_channels, kernel_size, stride=2), nn.ReLU(inplace=True)]


def _build_pointwise_stem(in_channels: int, width: int) -> nn.Module:
    """Build a 1 × 1 convolution whose filters start as copies of the input channels, in both signs.

    With a bias and a ReLU, these can learn a threshold on one pixel value, as the bounds of uniform noise require.
    Random or 3 × 3 filters average the pixels first, and do not find the bounds in a short training run.
    """
    stem = _build_conv_bn(in_channels, width, 1, padding=0)
    identity = torch.eye(in_channels)
    copies = torch.cat([identity, -identity]).repeat(width // (2 * in_channels), 1)
    with torch.no_grad():
        filters = stem.get_parameter("0.weight")[: len(copies), :, 0, 0]
        filters.copy_(torch.where(copies == 0, 0.1 * filters, copies))
    return stem


def _build_resnet9(shape: Shape, class_count: int, pointwise: bool = False) -> nn.Module:
    """Build the `gpu` profile's classifier, of 1.9 million weights. Its stem has stride 1, like ResNet-110's."""
    return nn.Sequential(
        _build_pointwise_stem(shape[0], 16) if pointwise else _build_conv_bn(shape[0], 16),
        nn.ReLU(inplace=True),
        *_build_downsampler(16, 64, 4),
        *_build_downsampler(64, 128),
        _build_basic_block(128, 128),
        *_build_downsampler(128, 256),
        _build_basic_block(256, 256),
        *_build_classifier_head(256, class_count),
    )


def _build_interval_resnet(shape: Shape, class_count: int) -> nn.Module:
    """Build the flagship models' network: the interval stem, then seven convolutions."""
    return nn.Sequential(
        IntervalStem(),
        *_build_downsampler(5 * shape[0] + 1, 64, 4),
        *_build_downsampler(64, 128),
        _Residual(_build_conv_bn(128, 128)),
        *_build_downsampler(128, 192),
        _build_basic_block(192, 192),
        _Residual(_build_conv_bn(192, 192)),
        *_build_classifier_head(192, class_count),
    )


def _build_resnet11_encoder(shape: Shape, feature_count: int) -> nn.Module:
    """Build the `gpu` profile's encoder: three stages, each a strided convolution and a residual block."""
    layers = [_build_conv_bn(shape[0], 32), nn.ReLU(inplace=True)]
    for in_channels, width in pairwise((32, 128, 192, 256)):
        layers += [*_build_downsampler(in_channels, width), _build_basic_block(width, width)]
    return _Mirrored(*layers, *_build_feature_head(width, feature_count))


def _build_mlp(shape: Shape, class_count: int) -> nn.Module:
    hidden_layers = [nn.Linear(math.prod(shape), 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden_layers, nn.Linear(96, class_count))


# Saved weights name their architecture, so a released entry never changes: add a new name instead.
ARCHITECTURES: dict[str, Callable[[Shape, int], nn.Module]] = {
    "tiny": _build_mlp,
    "compact": _build_compact_net,
    "mirrored-extremes": lambda shape, class_count: _Mirrored(*_build_extremes_net(shape, class_count)),
    "interval-resnet": _build_interval_resnet,
    "resnet9": _build_resnet9,
    "pointwise-resnet9": partial(_build_resnet9, pointwise=True),
    "resnet18": lambda shape, class_count: _build_resnet(shape, class_count, (64, 128, 256, 512), 2),
    "encoder": _build_encoder,
    "pooled-encoder": _build_pooled_encoder,
    "many-view-encoder": lambda shape, feature_count: MultiViewAverage(
        _build_pooled_encoder(shape, feature_count), shape[1:]
    ),
    "pyramid-encoder": lambda shape, feature_count: PyramidEncoder(
        _build_encoder(shape, feature_count), shape[1:], {4: 96, 6: 192, 9: feature_count}
    ),
    "resnet11-encoder": _build_resnet11_encoder,
    "resnet18-encoder": lambda shape, feature_count: _build_resnet(
        shape, feature_count, (64, 128, 256, feature_count), 2
    )[:-1],
    "resnet110": lambda shape, class_count: _build_resnet(shape, class_count, (16, 32, 64), 18),
}
# The mean and std of architectures that ignore the data set's statistics. The interval stem needs pixels in [-1, 1].
FIXED_NORMALIZATION = {"interval-resnet": ((0.5,), (0.5,))}
