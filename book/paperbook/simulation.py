"""Run a stopping rule on known class probabilities, with no network: for checking and designing rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from paperlib.smoothing.evidence import Evidence
from paperlib.smoothing.noise import Noise
from paperlib.smoothing.sequential import collect_votes
from paperlib.smoothing.stopping import MAX_SAMPLES, StoppingRule
from paperlib.utils.rng import Purpose
from paperlib.utils.typing import FloatArray, IntArray


@dataclass
class _MultinomialCounter:
    probabilities: dict[Noise, FloatArray]
    rng: np.random.Generator
    group_size: int

    def count_votes(self, noise: Noise, purpose: Purpose, rows: IntArray, start: int, stop: int) -> IntArray:
        return self.rng.multinomial(stop - start, self.probabilities[noise][rows])

    def get_stride(self, rows: int) -> int:
        return MAX_SAMPLES


def simulate_votes(
    rule: StoppingRule, probabilities: Mapping[Noise, ArrayLike], dim: int = 1, seed: int = 0
) -> Evidence:
    """Simulate `rule`, given the true class probabilities [inputs, classes] under each noise.

    Unlike a real run, each input has its own draws, so inputs are independent trials.
    """
    arrays = {noise: np.asarray(p, dtype=float) for noise, p in probabilities.items()}
    input_count, class_count = next(iter(arrays.values())).shape
    components = rule.create_vote_counts(tuple(probabilities), input_count, class_count)
    evidence = Evidence(
        components, rule.schedule, rule.name, seed, precision="exact", device="none", dim=dim, inputs=""
    )
    for _ in collect_votes(evidence, rule, _MultinomialCounter(arrays, np.random.default_rng(seed), input_count)):
        pass
    return evidence


def create_half_space(distance: float, normal: Sequence[float] = (1.0, 0.0)) -> nn.Module:
    """Create a linear classifier: class 0 up to `distance` from the origin along `normal`, and class 1 beyond."""
    direction = nn.functional.normalize(torch.tensor([normal], dtype=torch.float32))
    model = nn.utils.skip_init(nn.Linear, len(normal), 2)
    model.weight = nn.Parameter(torch.cat([torch.zeros_like(direction), direction]))
    model.bias = nn.Parameter(torch.tensor([0.0, -distance]))
    return model
