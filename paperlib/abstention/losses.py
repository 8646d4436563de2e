"""Contrastive losses, first as functions of features, then as an objective for the training loop."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paperlib.abstention.augmentations import apply_cutout, draw_random_view
from paperlib.errors import PaperlibError
from paperlib.utils.validation import check_choice, check_int, check_non_negative, check_positive

LOSSES = ("simclr", "supcon", "soft-neighbor")
FEATURE_COUNT = 512
_PROJECTION_SIZE = 128


def soft_neighbor_loss(features: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Compute the soft nearest-neighbor loss of Eq. 1, on squared Euclidean distances.

    Args:
        features: Shape [batch, n2]. They are not normalized.
        labels: Shape [batch]. Two points with the same label are a positive pair.
        temperature: Divides the squared distances. Positive.

    Returns:
        The mean over the anchors that have a positive, as a scalar tensor.
    """
    centered = features - features.mean(0)
    # A softmax ignores the anchor's own squared norm.
    scores = (2 * centered @ centered.T - centered.square().sum(1)) / check_positive("temperature", temperature)
    log_probabilities, positive_mask, weights = _compute_log_probabilities(scores, labels)
    return -(weights * log_probabilities.masked_fill(~positive_mask, -torch.inf).logsumexp(1)).sum()


def supcon_loss(features: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Compute Khosla et al.'s supervised contrastive loss, on cosine similarities.

    Unlike Eq. 1 it averages log probabilities, so it attracts every positive.

    Args:
        features: Shape [batch, n2].
        labels: Shape [batch]. Two points with the same label are a positive pair.
        temperature: Divides the similarities. Positive.

    Returns:
        The mean over the anchors that have a positive, as a scalar tensor.
    """
    normalized = F.normalize(features)
    scores = normalized @ normalized.T / check_positive("temperature", temperature)
    log_probabilities, positive_mask, weights = _compute_log_probabilities(scores, labels)
    return -(weights * log_probabilities.masked_fill(~positive_mask, 0).sum(1) / positive_mask.sum(1)).sum()


def simclr_loss(views: Tensor, temperature: float) -> Tensor:
    """Compute Chen et al.'s SimCLR loss: `supcon_loss` with each image as a class of its own.

    Args:
        views: The features of each view of each image, of shape [views, batch, n2].
        temperature: Divides the cosine similarities. Positive.

    Returns:
        The mean over all views, as a scalar tensor.
    """
    image_indices = torch.arange(views.shape[1], device=views.device)
    return supcon_loss(views.flatten(0, 1), image_indices.repeat(len(views)), temperature)


def _compute_log_probabilities(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each anchor's log softmax over the other points, a mask of its positives, and its weight in the loss.

    An anchor with no positive has weight 0. Every shape is fixed, so a CUDA graph can capture this.
    """
    if labels.shape != scores.shape[:1]:
        raise PaperlibError(f"labels must have shape ({len(scores)},), got {tuple(labels.shape)}")
    diagonal = torch.eye(len(scores), dtype=torch.bool, device=scores.device)
    positive_mask = (labels[:, None] == labels) & ~diagonal
    has_positive = positive_mask.any(1)
    # An anchor of weight 0 counts as its own positive, which keeps its term and its gradient finite.
    logits = scores.masked_fill(diagonal & has_positive[:, None], -torch.inf)
    positive_mask |= diagonal & ~has_positive[:, None]
    return logits.log_softmax(1), positive_mask, has_positive.to(scores.dtype) / has_positive.sum().clamp(min=1)


@dataclass(frozen=True)
class ContrastiveLoss:
    """A training objective: a contrastive loss on random views of each image.

    Args:
        name: One of `LOSSES`.
        temperature: The loss's temperature.
        view_count: The number of views of each image.
        min_crop_area: The smallest fraction of the image's area that a view's crop covers.
        color_jitter: The strength of the color distortion, from 0 to 1.
        flip: Whether half of the views are flipped horizontally.
        cutout_size: The side of the square that cutout erases, as a fraction of the image's side.
    """

    name: str
    temperature: float
    view_count: int = 2
    min_crop_area: float = 0.2
    color_jitter: float = 0.5
    flip: bool = True
    cutout_size: float = 0.0

    def __post_init__(self) -> None:
        check_choice("loss", self.name, LOSSES)
        check_positive("temperature", self.temperature)
        check_int("view_count", self.view_count, minimum=2 if self.name == "simclr" else 1)
        if check_positive("min_crop_area", self.min_crop_area) > 1:
            raise PaperlibError(f"min_crop_area must be at most 1, got {self.min_crop_area}")
        if check_non_negative("color_jitter", self.color_jitter) > 1:
            raise PaperlibError(f"color_jitter must be at most 1, got {self.color_jitter}")
        if check_non_negative("cutout_size", self.cutout_size) >= 1:
            raise PaperlibError(f"cutout_size must be below 1, got {self.cutout_size}")

    def __str__(self) -> str:
        return f"{self.name} T={self.temperature:g}"

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, rng: np.random.Generator) -> Tensor:
        without_autocast = torch.autocast(images.device.type, enabled=False)
        with without_autocast:
            repeated_images = images.repeat(self.view_count, 1, 1, 1)
            views = draw_random_view(repeated_images, rng, self.min_crop_area, self.color_jitter, self.flip)
            if self.cutout_size:
                views = apply_cutout(views, rng, self.cutout_size)
        features = model(views).float()
        with without_autocast:
            if self.name == "simclr":
                return simclr_loss(features.unflatten(0, (self.view_count, -1)), self.temperature)
            compute_loss = supcon_loss if self.name == "supcon" else soft_neighbor_loss
            return compute_loss(features, labels.repeat(self.view_count), self.temperature)

    @property
    def warmup_loss(self) -> Self:
        return self

    def get_output_count(self, class_count: int) -> int:
        return FEATURE_COUNT

    def add_head(self, network: nn.Module) -> nn.Module:
        """Append the projection head, which is dropped after training. Eq. 1 acts on the features, and has none."""
        if self.name == "soft-neighbor":
            return network
        return nn.Sequential(
            network,
            nn.Linear(FEATURE_COUNT, FEATURE_COUNT, bias=False),
            nn.BatchNorm1d(FEATURE_COUNT),
            nn.ReLU(),
            nn.Linear(FEATURE_COUNT, _PROJECTION_SIZE),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the entry of a run's config. The keys, and the omission of a zero "erase", determine run hashes."""
        config = {
            "name": self.name,
            "temperature": self.temperature,
            "passes": self.view_count,
            "crop": self.min_crop_area,
            "colour": self.color_jitter,
            "flip": self.flip,
        }
        if self.cutout_size:
            config["erase"] = self.cutout_size
        return config
