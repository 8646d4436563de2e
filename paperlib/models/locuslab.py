"""Checkpoints of locuslab/smoothing (Cohen et al.), and of the many projects that began as a copy of it.

Their model is a normalization layer and then a ResNet. The layer's constants are in their code, not in the file.
"""

from collections import OrderedDict

from torch import nn

from paperlib.data.transforms import ImageTransform
from paperlib.errors import PaperlibError
from paperlib.models.checkpoints import Checkpoint
from paperlib.models.wrappers import InputSpec

_CIFAR10 = InputSpec((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010), (3, 32, 32))
_IMAGENET = InputSpec((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (3, 224, 224), ImageTransform(224, 224 / 256))
_BLOCKS_PER_STAGE = {"cifar_resnet20": 3, "cifar_resnet110": 18}
ARCHITECTURES = (*_BLOCKS_PER_STAGE, "resnet50")


def rebuild_model(checkpoint: Checkpoint) -> tuple[nn.Module, InputSpec]:
    """Return the checkpoint's ResNet with its weights loaded, and the normalization that it was trained with."""
    names = {name.replace("module.", "") for name in checkpoint.state}
    if checkpoint.arch not in ARCHITECTURES or "1.fc.bias" not in names:
        raise PaperlibError(
            f"{checkpoint.path} holds weights but no architecture of paperlib or of locuslab/smoothing "
            f"({', '.join(ARCHITECTURES)}): name the model as module:callable, and pass this file as --weights"
        )
    if checkpoint.arch == "resnet50":
        from torchvision.models import resnet50  # Slow to import.

        body = resnet50()
        input_spec = _IMAGENET
    else:
        body = _build_cifar_resnet(_BLOCKS_PER_STAGE[checkpoint.arch])
        input_spec = _CIFAR10
    checkpoint.load_into(nn.Sequential(nn.Identity(), body))
    return body, input_spec


def _build_cifar_resnet(block_count: int) -> nn.Module:
    """Build a CIFAR-10 ResNet whose layer names match the checkpoints' keys."""
    from torchvision.models import resnet  # Slow to import.

    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=resnet.conv3x3(3, 16), bn1=nn.BatchNorm2d(16), relu=nn.ReLU()
    )
    for stage, (in_channels, width) in enumerate([(16, 16), (16, 32), (32, 64)], 1):
        stride = width // in_channels
        shortcut = None
        if stride > 1:
            shortcut = nn.Sequential(resnet.conv1x1(in_channels, width, stride), nn.BatchNorm2d(width))
        other_blocks = (resnet.BasicBlock(width, width) for _ in range(block_count - 1))
        layers[f"layer{stage}"] = nn.Sequential(resnet.BasicBlock(in_channels, width, stride, shortcut), *other_blocks)
    layers.update(avgpool=nn.AvgPool2d(8), flatten=nn.Flatten(), fc=nn.Linear(64, 10))
    return nn.Sequential(layers)
