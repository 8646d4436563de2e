"""The paper's four augmentations, drawn independently for each image but applied to the whole batch at once."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from paperlib.inference.devices import copy_to_device

# Luma, and the two chroma axes that a change of hue rotates.
_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def draw_random_view(
    images: Tensor, rng: np.random.Generator, min_crop_area: float, color_jitter: float, flip: bool
) -> Tensor:
    """Crop and resize, flip, jitter the colors, and convert to grayscale with probability 0.4·`color_jitter`."""
    views = _jitter_colors(_crop_and_flip(images, rng, min_crop_area, flip), rng, color_jitter)
    return views.clamp_(0, 1).view(images.shape).contiguous(memory_format=torch.channels_last)


def apply_cutout(images: Tensor, rng: np.random.Generator, size: float) -> Tensor:
    """Fill one square of each image with gray, in place (DeVries and Taylor). `size` is a fraction of the side."""
    row_mask, column_mask = (
        ((torch.arange(length, device=images.device) + 0.5) / length - center[:, None]).abs() < size / 2
        for length, center in zip(images.shape[2:], _draw_per_image(2, images, rng), strict=True)
    )
    return images.masked_fill_(row_mask[:, None, :, None] & column_mask[:, None, None], 0.5)


def _draw_per_image(draw_count: int, images: Tensor, rng: np.random.Generator) -> Tensor:
    """Draw [draw_count, images] uniformly on [0, 1). On CUDA, use the generator that the trainer seeded."""
    if images.is_cuda:
        return torch.rand(draw_count, len(images), device=images.device)
    return copy_to_device(torch.from_numpy(rng.random((draw_count, len(images))).astype(np.float32)), images.device)


def _crop_and_flip(images: Tensor, rng: np.random.Generator, min_area: float, flip: bool) -> Tensor:
    draws = _draw_per_image(5, images, rng)
    area = min_area + (1 - min_area) * draws[0]
    aspect_ratio = ((2 * draws[1] - 1) * math.log(4 / 3)).exp()
    sizes = torch.stack([area / aspect_ratio, area * aspect_ratio]).sqrt().clamp(max=1)
    top, left = draws[2:4] * (1 - sizes)
    height, width = sizes
    is_flipped = draws[4] < (0.5 if flip else 0)
    row_weights = _compute_resampling_weights(top, height, images.shape[2])
    # A flipped crop starts at its right edge and has a negative width.
    column_weights = _compute_resampling_weights(
        left + is_flipped * width, torch.where(is_flipped, -width, width), images.shape[3]
    )
    return row_weights[:, None] @ images @ column_weights[:, None].mT


def _compute_resampling_weights(start: Tensor, size: Tensor, length: int) -> Tensor:
    """Return bilinear weights [image, output, input] that resize the fraction `size` of an axis to its `length`."""
    pixels = torch.arange(length, device=start.device)
    sources = (length * start[:, None] + size[:, None] * (pixels + 0.5) - 0.5).clamp(0, length - 1)
    return (1 - (sources[..., None] - pixels).abs()).clamp_(min=0)


def _jitter_colors(images: Tensor, rng: np.random.Generator, color_jitter: float) -> Tensor:
    """Return [images, channels, pixels]. Brightness, contrast, saturation and hue are together one affine map."""
    draws = _draw_per_image(4, images, rng)
    strength = color_jitter * (draws[0] < 0.8)
    brightness, contrast, saturation = 1 + 0.8 * strength * (2 * draws[1:] - 1)
    color_matrix = torch.eye(images.shape[1], device=images.device).repeat(len(images), 1, 1)
    if images.shape[1] == 3:
        grayscale_draw, hue_draw = _draw_per_image(2, images, rng)
        saturation = saturation * (grayscale_draw >= 0.4 * color_jitter)
        angle = 2 * math.pi * 0.2 * strength * (2 * hue_draw - 1)
        rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1)
        color_matrix[:, 1:, 1:] = (saturation[:, None] * rotation).view(-1, 2, 2)
        to_yiq, from_yiq = _get_yiq_bases(images.device)
        color_matrix = from_yiq @ color_matrix @ to_yiq
    pixels = images.flatten(2)
    shift = pixels.mean((1, 2)) * brightness * (1 - contrast)
    return torch.baddbmm(shift[:, None, None], color_matrix * (brightness * contrast)[:, None, None], pixels)


@cache
def _get_yiq_bases(device: torch.device) -> Tensor:
    """Return the matrices to YIQ and back, cached on `device`, since a captured step cannot copy from the host."""
    return torch.tensor(np.stack([_RGB_TO_YIQ, np.linalg.inv(_RGB_TO_YIQ)]), dtype=torch.float32, device=device)
