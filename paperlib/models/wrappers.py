"""Model wrappers that normalize their own inputs, so that noise and radii stay in pixel units."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paperlib.data.transforms import ImageTransform
from paperlib.errors import PaperlibError
from paperlib.models.architectures import ARCHITECTURES, FIXED_NORMALIZATION
from paperlib.models.outputs import extract_logits, get_model_dtype
from paperlib.utils.validation import check_choice, check_int, check_positive


class NormalizedModel(nn.Module, ABC):
    """A `body` that receives `images * scale + shift`, for images in [0, 1].

    Attributes:
        architecture: The name of the body, as saved with the weights.
        shape: The shape of one input, if it is known.
        card: The noise, loss, recipe and data that paperlib trained it with. Empty for other weights.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self, architecture: str, body: nn.Module, shape: tuple[int, ...] | None, scale: Tensor, shift: Tensor
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.body = body
        self.shape = shape
        self.card: dict[str, Any] = {}
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("shift", shift, persistent=False)

    def normalize(self, images: Tensor) -> Tensor:
        """Return the input of `body` for `images`."""
        return torch.addcmul(self.shift, images, self.scale)

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The description of the model in a weights file."""

    @abstractmethod
    def check_inputs(self, images: Tensor) -> None:
        """Raise PaperlibError for `images` on which the model would run but return meaningless logits."""


@dataclass(frozen=True)
class InputSpec:
    """A model's input normalization, and its input shape, transform and class names where they are known."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    shape: tuple[int, ...] | None = None
    image_transform: ImageTransform | None = None
    class_names: list[str] | None = None


class ExternalModel(NormalizedModel):
    """A user's or another library's model. It subtracts `mean`, divides by `std`, and returns a plain tensor."""

    def __init__(self, architecture: str, body: nn.Module, input_spec: InputSpec, arguments: dict[str, Any]) -> None:
        mean = np.array(input_spec.mean, float)
        std = np.array([check_positive("std", value) for value in input_spec.std])
        if not np.isfinite(mean).all() or len({len(mean), len(std)} - {1}) > 1:
            raise PaperlibError(f"mean and std must be finite, with one value or one per channel, got {mean} and {std}")
        channel_count = max(len(mean), len(std))
        buffer_shape = (-1, 1, 1) if channel_count > 1 else ()
        dtype = get_model_dtype(body)
        scale = torch.tensor(1 / std).to(dtype).view(buffer_shape)
        shift = torch.tensor(-mean / std).to(dtype).view(buffer_shape)
        super().__init__(architecture, body, input_spec.shape, scale, shift)
        self.input_spec = input_spec
        self.arguments = arguments
        self._channel_count = channel_count
        self._needs_normalization = bool(mean.any() or (std != 1).any())

    @property
    def settings(self) -> dict[str, Any]:
        """The description in a weights file. Its architecture is never imported, since that would run code."""
        return {
            "architecture": self.architecture,
            "arguments": self.arguments,
            "mean": self.input_spec.mean,
            "std": self.input_spec.std,
            "shape": self.shape,
        }

    def check_inputs(self, images: Tensor) -> None:
        image_shape = tuple(images.shape[1:])
        if self.shape and image_shape != self.shape:
            message = f"this model takes images of shape {self.shape}, got {image_shape}"
            if images.shape == self.shape:
                message += ": add a batch axis, as in images[None]"
            elif self.input_spec.image_transform:
                message += ": resize them with model.resize_images"
            raise PaperlibError(message)
        if self._channel_count > 1 and (images.ndim != 4 or images.shape[1] != self._channel_count):
            raise PaperlibError(
                f"the mean and std are for {self._channel_count} channels, but images have shape {image_shape}"
            )
        # Either one means that paperlib, timm or locuslab/smoothing trained the model on pixels in [0, 1].
        if self.shape or self.input_spec.image_transform:
            _check_pixel_range(images)

    def resize_images(self, images: Tensor) -> Tensor:
        """Apply the model's own resize and crop to `images` [N, C, H, W]. Radii are in the resulting pixels."""
        if self.input_spec.image_transform is None:
            return images
        resized = self.input_spec.image_transform.resize_arrays(images.detach().float().cpu().numpy())
        return torch.from_numpy(resized).to(images)

    def forward(self, images: Tensor) -> Tensor:
        return extract_logits(self.call_body(images))

    def call_body(self, images: Tensor) -> Any:
        """Normalize `images` and return the body's raw output."""
        if self._needs_normalization:
            images = self.normalize(images)
        if self.training:  # The trainer passes channels-last batches, on which a model's view() would fail.
            images = images.clone(memory_format=torch.contiguous_format)
        return self.body(images)


class Network(NormalizedModel):
    """One of `ARCHITECTURES`, for images of `shape`. For an encoder, `classes` is the number of features."""

    shape: tuple[int, ...]

    def __init__(
        self,
        architecture: str,
        shape: Sequence[int] = (3, 32, 32),
        classes: int = 10,
        mean: Sequence[float] = (0.5,),
        std: Sequence[float] = (0.25,),
    ) -> None:
        check_choice("architecture", architecture, ARCHITECTURES)
        shape = tuple(check_int("each dimension of shape", length, maximum=4096) for length in shape)
        class_count = check_int("classes", classes, minimum=2, maximum=100_000)
        mean, std = FIXED_NORMALIZATION.get(architecture, (mean, std))
        mean = [float(value) for value in mean]
        std = [check_positive("std", value) for value in std]
        if len(shape) != 3:
            raise PaperlibError(f"shape must be (C, H, W), got {shape}")
        if not {len(mean), len(std)} <= {1, shape[0]}:
            raise PaperlibError(f"mean and std must have 1 or {shape[0]} values, got {mean} and {std}")
        body = ARCHITECTURES[architecture](shape, class_count)
        # Expanded to the full image shape, since broadcasting three channels stops the CPU from vectorizing.
        scale = 1 / torch.tensor(std).view(1, -1, 1, 1).expand(1, *shape)
        shift = -scale * torch.tensor(mean).view(1, -1, 1, 1)
        super().__init__(architecture, body, shape, scale.contiguous(), shift.contiguous())
        self.class_count = class_count
        self.mean = mean
        self.std = std

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that rebuild this network."""
        return {
            "architecture": self.architecture,
            "shape": self.shape,
            "classes": self.class_count,
            "mean": self.mean,
            "std": self.std,
        }

    def check_inputs(self, images: Tensor) -> None:
        if images.shape[1:] != self.shape:
            expected_shape = ", ".join(map(str, self.shape))
            raise PaperlibError(f"this model takes images of shape (N, {expected_shape}), got {tuple(images.shape)}")
        _check_pixel_range(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.body(self.normalize(images))


def wrap_model(model: nn.Module) -> NormalizedModel:
    """Return `model` as a command would load it. The wrapper shares its weights."""
    return model if isinstance(model, NormalizedModel) else ExternalModel("custom", model, InputSpec(), {})


def _check_pixel_range(images: Tensor) -> None:
    """Raise for 8-bit pixel values. The threshold is loose, since a perturbed image may leave [0, 1]."""
    if len(images) and (maximum := float(images.max())) > 16:
        raise PaperlibError(f"this model takes pixels in [0, 1], got up to {maximum:g}: divide 8-bit pixels by 255")
