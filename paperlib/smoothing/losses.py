"""The paper's training losses, first as functions of logits, then as objectives for the training loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paperlib.errors import PaperlibError
from paperlib.inference.devices import copy_to_device
from paperlib.smoothing.noise import CertifyingNoise, Gaussian, Noise, NormalUniform
from paperlib.utils.validation import check_choice, check_non_negative

LOSSES = ("augmentation", "consistency", "R_S", "R_N", "R_U", "R_S-gaussian")


def _compute_kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return KL(p ‖ q) over the last axis, averaged over the other axes. Both arguments receive gradients."""
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean()


def _compute_log_mean(log_probabilities: Tensor) -> Tensor:
    return log_probabilities.logsumexp(0) - math.log(len(log_probabilities))


def compute_inconsistency(logits: Tensor) -> Tensor:
    """Return the mean KL(mean prediction ‖ copy's prediction), from `logits` [copies, batch, classes]."""
    log_probabilities = logits.log_softmax(-1)
    return _compute_kl_divergence(_compute_log_mean(log_probabilities), log_probabilities)


def consistency_loss(logits: Tensor, labels: Tensor, weight: float, eta: float = 0.5) -> Tensor:
    """Compute the consistency loss of Eq. 2, including its cross-entropy term.

    Args:
        logits: The logits of m noisy copies of each image, of shape [m, batch, classes].
        labels: Shape [batch].
        weight: The paper's λ, the weight of the KL divergence from the mean prediction.
        eta: The weight of the mean prediction's entropy.

    Returns:
        The mean over the batch, as a scalar tensor.
    """
    log_probabilities = logits.log_softmax(-1)
    log_mean_probabilities = _compute_log_mean(log_probabilities)
    cross_entropy = F.nll_loss(log_probabilities.flatten(0, 1), labels.repeat(len(logits)))
    entropy = -(log_mean_probabilities.exp() * log_mean_probabilities).sum(-1).mean()
    return cross_entropy + weight * _compute_kl_divergence(log_mean_probabilities, log_probabilities) + eta * entropy


def similarity_loss(anchor: Tensor, *others: Tensor) -> Tensor:
    """Compute the sum of KL(anchor ‖ other) over `others`.

    With the anchor under Normal-Uniform noise, this is R_N (Eq. 5) against Gaussian noise,
    R_U (Eq. 6) against uniform noise, and R_S against both.

    Args:
        anchor: Logits of shape [batch, classes].
        *others: The logits of other noisy copies of the same images.

    Returns:
        The mean over the batch, as a scalar tensor.
    """
    log_anchor = anchor.log_softmax(-1)
    return sum((_compute_kl_divergence(log_anchor, other.log_softmax(-1)) for other in others), anchor.new_zeros(()))


def resolve_rng(rng: np.random.Generator | None) -> np.random.Generator:
    """Return `rng`, or for None a generator that torch's global one seeds, as it does `Noise.add_to`."""
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu"))) if rng is None else rng


def _sample_noise(noise: Noise, like: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a noise sample with the shape and device of `like`.

    On CUDA, NumPy would be the bottleneck, so torch samples on the device. Unlike certification, training tolerates
    a repeated sample.
    """
    if not (like.is_cuda and noise.is_builtin):
        return copy_to_device(torch.from_numpy(noise.sample(tuple(like.shape), rng)), like.device)
    return noise.fill_tensor(like.new_empty(like.shape))  # The trainer has seeded the device's generator for this step.


def compute_noisy_logits(
    model: nn.Module, batches: Sequence[Tensor], noises: Sequence[Noise], rng: np.random.Generator
) -> Tensor:
    """Add fresh, unclipped noise to each batch, and return the concatenated logits of one forward pass."""
    # Sampling with the channel axis last leaves the sum in the channels-last layout, which convolutions prefer.
    pairs = zip(noises, (batch.movedim(1, -1) for batch in batches), strict=True)
    noisy = torch.cat([_sample_noise(noise, pixels, rng).add_(pixels) for noise, pixels in pairs]).movedim(-1, 1)
    return model(noisy).float()


def get_default_beta(name: str, noise: Noise) -> float:
    """Return the weight of the regularizer `name` in the supplement's Table 2, or in Jeong and Shin."""
    if name == "consistency":
        is_low_noise = isinstance(noise, CertifyingNoise) and noise.sigma <= 0.25
        return 20 if is_low_noise else 10
    return {"R_S": 3, "R_S-gaussian": 3, "R_N": 6, "R_U": 6}.get(name, 0)


@dataclass(frozen=True, init=False)
class NoisyLoss:
    """Cross-entropy under `noise`, plus `beta` times the regularizer that `name` selects.

    For "consistency", `beta` is Eq. 2's λ, with m = 2 and η = ½. "R_S-gaussian" is a control for R_S: its first
    copy has Gaussian noise of the same variance in place of the Normal-Uniform noise.

    Args:
        noise: The training noise. The losses whose names start with "R_" need `NormalUniform`.
        name: "augmentation" (no regularizer), "consistency", "R_S", "R_N", "R_U" or "R_S-gaussian".
        beta: The weight of the regularizer. None is the papers' value for `name` and `noise`.
    """

    noise: Noise
    name: str
    beta: float

    def __init__(self, noise: Noise, name: str = "augmentation", beta: float | None = None) -> None:
        if not isinstance(noise, Noise):
            raise PaperlibError(f"noise must be a Noise such as Gaussian(0.5), got {noise!r}")
        object.__setattr__(self, "noise", noise)
        object.__setattr__(self, "name", check_choice("loss", name, LOSSES))
        if beta is None:
            beta = get_default_beta(name, noise)
        object.__setattr__(self, "beta", check_non_negative("beta", beta))
        if self.name.startswith("R_") and not isinstance(self.noise, NormalUniform):
            raise PaperlibError(f"the loss {self.name} needs Normal-Uniform noise, got {self.noise}")
        if self.name == "augmentation" and self.beta:
            raise PaperlibError(
                f"beta must be 0 for the loss augmentation, which has no regularizer, got {self.beta:g}"
            )
        if self.name.startswith("R_") and not self.beta:
            object.__setattr__(self, "noise", self.noises[0])
            object.__setattr__(self, "name", "augmentation")  # Equal losses must have equal run hashes.

    def __str__(self) -> str:
        return str(self.noise) if self.name == "augmentation" else f"{self.noise} {self.name} β={self.beta:g}"

    @property
    def noises(self) -> list[Noise]:
        """The noise of each copy of a batch that the network evaluates."""
        if self.name == "consistency":
            return [self.noise, self.noise]
        if self.name == "augmentation":
            return [self.noise]
        assert isinstance(self.noise, NormalUniform)
        normal = self.noise.normal
        uniform = self.noise.uniform
        if self.name == "R_S-gaussian":
            return [Gaussian(self.noise.sigma), normal, uniform]
        regularizer_noises: dict[str, list[Noise]] = {"R_S": [normal, uniform], "R_N": [normal], "R_U": [uniform]}
        return [self.noise, *regularizer_noises[self.name]]

    @property
    def view_count(self) -> int:
        return len(self.noises)

    @property
    def warmup_loss(self) -> "NoisyLoss":
        return NoisyLoss(self.noises[0])

    def get_output_count(self, class_count: int) -> int:
        return class_count

    def add_head(self, network: nn.Module) -> nn.Module:
        return network

    def __call__(
        self, model: nn.Module, images: Tensor, labels: Tensor, rng: np.random.Generator | None = None
    ) -> Tensor:
        logits = compute_noisy_logits(model, [images] * self.view_count, self.noises, resolve_rng(rng))
        logits = logits.unflatten(0, (self.view_count, -1))
        if self.name == "consistency":
            return consistency_loss(logits, labels, self.beta)
        return F.cross_entropy(logits[0], labels) + self.beta * similarity_loss(*logits)

    def to_dict(self) -> dict[str, Any]:
        return {"noise": self.noise.to_dict(), "name": self.name, "beta": self.beta}
