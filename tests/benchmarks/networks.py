"""The networks of the `architectures` benchmark, written as their users write them, with random weights."""

import torch
from torch import nn
from torch.nn import functional as F

CLASS_COUNT = 10


class PreActivationBlock(nn.Module):
    def __init__(self, in_channels, width, stride):
        super().__init__()
        self.norm1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, width, 3, stride, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.shortcut = nn.Conv2d(in_channels, width, 1, stride, bias=False) if in_channels != width else None

    def forward(self, x):
        y = F.relu(self.norm1(x), inplace=True)
        shortcut = x if self.shortcut is None else self.shortcut(y)
        y = F.relu(self.norm2(self.conv1(y)), inplace=True)
        return self.conv2(F.dropout(y, 0.3, self.training)) + shortcut


class DenseLayer(nn.Module):
    def __init__(self, in_channels, growth_rate):
        super().__init__()
        self.bottleneck = nn.Sequential(
            *build_pre_activation(in_channels), nn.Conv2d(in_channels, 4 * growth_rate, 1, bias=False)
        )
        self.conv = nn.Sequential(
            *build_pre_activation(4 * growth_rate), nn.Conv2d(4 * growth_rate, growth_rate, 3, padding=1, bias=False)
        )

    def forward(self, x):
        return torch.cat([x, self.conv(self.bottleneck(x))], 1)


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(400, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, CLASS_COUNT)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        x = F.relu(self.fc1(x.view(x.size(0), -1)))
        return self.fc3(F.relu(self.fc2(x)))


class VisionTransformer(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, width, 4, 4)
        self.class_token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, 65, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 4, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, CLASS_COUNT)

    def forward(self, x):
        x = self.patch_embedding(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], 1)
        return self.head(self.encoder(x + self.positions)[:, 0])


class MixerBlock(nn.Module):
    def __init__(self, token_count, width):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.token_mlp = nn.Sequential(nn.Linear(token_count, width), nn.GELU(), nn.Linear(width, token_count))
        self.norm2 = nn.LayerNorm(width)
        self.channel_mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        x = x + self.token_mlp(self.norm1(x).transpose(1, 2)).transpose(1, 2)
        return x + self.channel_mlp(self.norm2(x))


class Mixer(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, width, 4, 4)
        self.blocks = nn.Sequential(*(MixerBlock(64, width) for _ in range(4)), nn.LayerNorm(width))
        self.head = nn.Linear(width, CLASS_COUNT)

    def forward(self, x):
        return self.head(self.blocks(self.patch_embedding(x).flatten(2).transpose(1, 2)).mean(1))


def build_pre_activation(channels):
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def build_pre_activation_head(channels):
    return [*build_pre_activation(channels), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASS_COUNT)]


def build_resnet56():
    from paperlib.models.architectures import _build_resnet

    return _build_resnet((3, 32, 32), CLASS_COUNT, (16, 32, 64), 9)


def load_flagship():
    from paperlib import load_model

    return load_model("cifar10-nu-0.50")


def build_wide_resnet():
    blocks = [(16, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)]
    stem = nn.Conv2d(3, 16, 3, padding=1, bias=False)
    return nn.Sequential(stem, *(PreActivationBlock(*block) for block in blocks), *build_pre_activation_head(128))


def build_densenet(growth_rate=12):
    channels = 2 * growth_rate
    layers = [nn.Conv2d(3, channels, 3, padding=1, bias=False)]
    for stage in range(3):
        if stage:
            conv = nn.Conv2d(channels, channels // 2, 1, bias=False)
            layers += [*build_pre_activation(channels), conv, nn.AvgPool2d(2)]
            channels //= 2
        for _ in range(6):
            layers.append(DenseLayer(channels, growth_rate))
            channels += growth_rate
    return nn.Sequential(*layers, *build_pre_activation_head(channels))


def build_tabular_mlp():
    layers = []
    for in_features in (54, 256, 256):
        layers += [nn.Linear(in_features, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(256, CLASS_COUNT))


def build_timm_resnet18():
    import timm

    return timm.create_model("resnet18", num_classes=CLASS_COUNT, zero_init_last=False)


def build_efficientnet():
    from torchvision.models import efficientnet_b0

    return efficientnet_b0(num_classes=CLASS_COUNT)


def build_googlenet():
    from torchvision.models import googlenet

    return googlenet(num_classes=CLASS_COUNT, aux_logits=False, init_weights=False)


# Each network's builder and input shape. The last two were held out: no rewrite was tuned on them.
NETWORKS = {
    "ResNet-56": (build_resnet56, (3, 32, 32)),
    "cifar10-nu-0.50": (load_flagship, (3, 32, 32)),
    "pre-activation WRN-16-2": (build_wide_resnet, (3, 32, 32)),
    "DenseNet-BC-40": (build_densenet, (3, 32, 32)),
    "timm ResNet-18, 224 px": (build_timm_resnet18, (3, 224, 224)),
    "LeNet": (LeNet, (3, 32, 32)),
    "tabular MLP": (build_tabular_mlp, (54,)),
    "4-block ViT": (VisionTransformer, (3, 32, 32)),
    "EfficientNet-B0, 64 px": (build_efficientnet, (3, 64, 64)),
    "GoogLeNet, 64 px": (build_googlenet, (3, 64, 64)),
    "4-block MLP-Mixer (held out)": (Mixer, (3, 32, 32)),
}
REQUIRED_PACKAGES = {
    "timm ResNet-18, 224 px": "timm",
    "EfficientNet-B0, 64 px": "torchvision",
    "GoogLeNet, 64 px": "torchvision",
}


@torch.no_grad()
def build_network(name):
    """Return the network in evaluation mode, and its input shape."""
    build, shape = NETWORKS[name]
    torch.manual_seed(0)
    model = build()
    if model.training:
        # Without batch-norm statistics, the activations decay to denormal numbers, which are slow.
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.momentum = 1
        model(torch.rand(8, *shape) + 0.5 * torch.randn(8, *shape))
    return model.eval(), shape
