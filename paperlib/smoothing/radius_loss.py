"""A loss, not from the papers, that targets the average certified radius. The flagship models train with it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from paperlib.errors import PaperlibError
from paperlib.smoothing.losses import compute_inconsistency, compute_noisy_logits, resolve_rng
from paperlib.smoothing.noise import Gaussian, Uniform
from paperlib.utils.validation import check_non_negative, check_positive

RADIUS_LOSS_NAME = "radius"  # The loss's name, on the command line and in a run.
MAX_Z_SCORE = 3.8  # The Φ⁻¹(p) that 100,000 unanimous votes certify.


def compute_radius_reward(logits: Tensor, labels: Tensor, max_z_score: float = MAX_Z_SCORE) -> Tensor:
    """Estimate the mean Gaussian radius in units of σ from `logits` [copies, batch, classes].

    If the logit margin of the true class over the runner-up is normal with mean μ and standard deviation s, the
    radius is σ·μ/s. A few copies cannot estimate s for one image, so it is pooled over the batch. The result is
    invariant to scaling the logits.
    """
    one_hot_labels = F.one_hot(labels, logits.shape[-1])
    runner_up = logits.mean(0).masked_fill(one_hot_labels.bool(), -np.inf).argmax(1)
    margins = (logits * (one_hot_labels - F.one_hot(runner_up, logits.shape[-1]))).sum(-1)
    z_scores = margins.mean(0) / (margins.var(0).mean() + 1e-8).sqrt()
    # A smooth clamp to [0, max_z_score].
    return (F.softplus(z_scores, 2) - F.softplus(z_scores - max_z_score, 2)).mean()


def generalized_cross_entropy(logits: Tensor, labels: Tensor, q: float) -> Tensor:
    """Return Zhang and Sabuncu's (1 − p^q)/q for each copy in `logits` [copies, batch, classes].

    At q = 0 it is cross-entropy. A larger `q` reduces the weight of images whose true class has a low probability.
    """
    cross_entropy = F.cross_entropy(logits.movedim(0, -1), labels[:, None].expand(-1, len(logits)), reduction="none")
    if q == 0:
        return cross_entropy.mean(0)
    return (-(-q * cross_entropy).expm1() / q).mean(0)


@dataclass(frozen=True)
class RadiusLoss:
    """Generalized cross-entropy under both certifying noises, minus `beta` times the Gaussian radius reward.

    Args:
        gaussian: The Gaussian noise that will certify the model.
        uniform: The uniform noise that will certify the model.
        beta: The weight of the reward, which estimates the mean certified radius in units of σ.
        q: The exponent of the generalized cross-entropy, from 0 (plain cross-entropy) to 1.
        consistency: The weight of the KL divergence of the two Gaussian copies from their mean prediction.
        max_z_score: The radius, in units of σ, above which an image earns no further reward.
    """

    gaussian: Gaussian
    uniform: Uniform
    beta: float = 1.0
    q: float = 0.7
    consistency: float = 0.0
    max_z_score: float = MAX_Z_SCORE

    def __post_init__(self) -> None:
        if not (isinstance(self.gaussian, Gaussian) and isinstance(self.uniform, Uniform)):
            raise PaperlibError(f"the noises must be a Gaussian and a Uniform, got {self.gaussian} and {self.uniform}")
        for name in ("beta", "q", "consistency"):
            object.__setattr__(self, name, check_non_negative(name, getattr(self, name)))
        object.__setattr__(self, "max_z_score", check_positive("max_z_score", self.max_z_score))
        if self.q > 1:
            raise PaperlibError(f"q must be at most 1, got {self.q:g}")

    def __str__(self) -> str:
        text = f"{self.gaussian} + {self.uniform} radius β={self.beta:g} q={self.q:g}"
        return f"{text} λ={self.consistency:g}" if self.consistency else text

    @property
    def view_count(self) -> int:
        return 3 if self.beta or self.consistency else 1

    @property
    def warmup_loss(self) -> Self:
        return replace(self, beta=0, q=0, consistency=0, max_z_score=MAX_Z_SCORE)

    def get_output_count(self, class_count: int) -> int:
        return class_count

    def add_head(self, network: nn.Module) -> nn.Module:
        return network

    def __call__(
        self, model: nn.Module, images: Tensor, labels: Tensor, rng: np.random.Generator | None = None
    ) -> Tensor:
        rng = resolve_rng(rng)
        if self.view_count == 1:  # Half of the batch gets each noise.
            logits = compute_noisy_logits(model, images.tensor_split(2), [self.gaussian, self.uniform], rng)
            return generalized_cross_entropy(logits[None], labels, self.q).mean()
        noises = self.gaussian, self.gaussian, self.uniform
        logits = compute_noisy_logits(model, [images] * self.view_count, noises, rng)
        logits = logits.unflatten(0, (self.view_count, -1))
        copy_losses = generalized_cross_entropy(logits, labels, self.q)
        reward = compute_radius_reward(logits[:2], labels, self.max_z_score)
        loss = (copy_losses[:2].mean() + copy_losses[2]) / 2 - self.beta * reward
        return loss + self.consistency * compute_inconsistency(logits[:2]) if self.consistency else loss

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which determines run hashes. The last two keys are omitted at their defaults."""
        noises = [self.gaussian.to_dict(), self.uniform.to_dict()]
        stored = {"name": RADIUS_LOSS_NAME, "noises": noises, "beta": self.beta, "q": self.q}
        if self.consistency:
            stored["consistency"] = self.consistency
        if self.max_z_score != MAX_Z_SCORE:
            stored["max_z_score"] = self.max_z_score
        return stored
