"""The optimizers of a recipe, and their learning-rate schedule."""

import math
from typing import Any

import torch
from torch import nn

from paperlib.training.config import Recipe
from paperlib.training.muon import Muon


def build_optimizers(
    model: nn.Module, recipe: Recipe, dtype: torch.dtype, device: torch.device, fuse_on_cpu: bool
) -> list[torch.optim.Optimizer]:
    """Return SGD, AdamW, or Muon for the convolution filters and Adam for the other weights.

    On CUDA, each learning rate is a tensor, so that a captured step reads its current value at every replay.
    `fuse_on_cpu` selects SGD's fused kernel, which is faster but may round differently from that of stored runs.
    """
    on_cuda = device.type == "cuda"

    def convert_learning_rate(learning_rate: float) -> Any:
        return torch.tensor(learning_rate, device=device) if on_cuda else learning_rate

    weights = list(model.parameters())
    learning_rate = convert_learning_rate(recipe.learning_rate)
    can_fuse = device.type == "cpu" and all(weight.is_floating_point() for weight in weights)
    if recipe.optimizer == "sgd":
        fused = on_cuda or (fuse_on_cpu and can_fuse)
        sgd = torch.optim.SGD(
            weights, learning_rate, momentum=0.9, weight_decay=recipe.weight_decay, fused=fused or None
        )
        if fused and fuse_on_cpu:
            # The fused kernel needs a buffer for all weights or for none, but a loss may skip a layer at first.
            for weight in weights:
                if weight.requires_grad:
                    sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return [sgd]
    if recipe.optimizer == "adamw":
        return [
            torch.optim.AdamW(
                weights, learning_rate, weight_decay=recipe.weight_decay, fused=on_cuda or can_fuse, capturable=on_cuda
            )
        ]
    filters = [weight for weight in weights if weight.ndim == 4]
    other_weights = [weight for weight in weights if weight.ndim != 4]
    adam_learning_rate = convert_learning_rate(recipe.adam_learning_rate or recipe.learning_rate / 20)
    adam = torch.optim.Adam(other_weights, adam_learning_rate, betas=(0.9, 0.99), fused=True, capturable=on_cuda)
    return [Muon(filters, learning_rate, momentum=0.6, dtype=dtype), adam] if filters else [adam]


def get_lr_multiplier(optimizer: str, step_index: int, step_count: int) -> float:
    """Return the cosine decay, or for Muon a linear decay with a 30-step warm-up."""
    progress = step_index / step_count
    if optimizer == "muon":
        return min(1, (step_index + 1) / 30) * (1 - progress)
    return (1 + math.cos(math.pi * progress)) / 2
