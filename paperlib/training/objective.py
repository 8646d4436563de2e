"""The interface between a training loss and the training loop."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn


@runtime_checkable
class Objective(Protocol):
    """A training loss, with what the trainer and the run store need to know about it."""

    @property
    def view_count(self) -> int:
        """The number of copies of each image that the network evaluates."""

    @property
    def warmup_loss(self) -> "Objective":
        """The cheaper loss for the first steps of training."""

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, rng: np.random.Generator) -> Tensor:
        """Return the scalar loss of `model` on a batch of clean `images` [batch, C, H, W]."""

    def get_output_count(self, class_count: int) -> int:
        """Return the number of network outputs for data with `class_count` classes."""

    def add_head(self, network: nn.Module) -> nn.Module:
        """Return `network` with any layers that only training needs."""

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which is part of a training run's hash."""
