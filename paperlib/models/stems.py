"""Fixed first layers that expose the hard edges of uniform noise. Each is a function of one input alone."""

import math

import torch
from torch import Tensor, nn

_IMAGE_AXES = (1, 2, 3)


def compute_local_maximum(x: Tensor) -> Tensor:
    """Return each pixel's 3 × 3 maximum. On so few channels, `max_pool2d` is ten times slower on a CPU."""
    x = nn.functional.pad(x, (1, 1, 1, 1), value=-math.inf)
    x = x[:, :, :-2].maximum(x[:, :, 1:-1]).maximum(x[:, :, 2:])
    return x[..., :-2].maximum(x[..., 1:-1]).maximum(x[..., 2:])


class ExtremesStem(nn.Module):
    """Appends each channel's local maximum and negated local minimum, over 3 × 3 and 5 × 5 windows."""

    def forward(self, x: Tensor) -> Tensor:
        extremes_3x3 = compute_local_maximum(torch.cat([x, -x], 1))
        return torch.cat([x, extremes_3x3, compute_local_maximum(extremes_3x3)], 1)


class IntervalStem(nn.Module):
    """Turns uniform noise into bounds on the clean pixels, and passes other noise through.

    The input [batch, C, H, W] is a clean image in [-1, 1] plus noise. Under U(-w, w), a noisy pixel z proves that the
    clean one is at least z - w and at most z + w. The stem estimates w from each input, so it serves every sigma.

    The output has 5C + 1 channels: an estimate of the image; how far the lower bound lies above -1, and the upper bound
    below 1; the 3 × 3 maxima of both; and 1 if the noise was judged uniform. Under other noise, the bounds are 0.
    """

    def forward(self, images: Tensor) -> Tensor:
        z = images.to(torch.promote_types(torch.float32, images.dtype))
        # Adjacent clean pixels nearly cancel, and the difference of two uniform draws has variance 2w²/3.
        half_width = (1.5 * (z[:, :, 1:] - z[:, :, :-1]).square().mean(_IMAGE_AXES, keepdim=True)).sqrt()
        # On 3,072 values, 6% is five standard errors of the estimate.
        is_uniform = (z.abs().amax(_IMAGE_AXES, keepdim=True) <= 1.06 * (half_width + 1)).to(z.dtype)
        gated = z * is_uniform
        offset = (1 - half_width) * is_uniform
        lower = (offset + gated).relu()
        upper = (offset - gated).relu()
        side = (8 * lower).clamp(max=1) - (8 * upper).clamp(max=1)
        estimate = (z - gated + half_width * side) / 2
        bounds = (2 * torch.cat([lower, upper], 1)).to(images.dtype)
        flag = is_uniform.to(images.dtype).expand_as(images[:, :1])
        channel_groups = [estimate.to(images.dtype), bounds, compute_local_maximum(bounds), flag]
        # Joined along the last axis, the result has the channels-last layout that the first convolution reads.
        return torch.cat([group.movedim(1, -1) for group in channel_groups], -1).movedim(-1, 1)
