"""Learning τ, or τ and σ, online by exponential weights over a continuum (Theorem 6.2 and Remark 2).

The paper's Algorithm 2 is not in its text. This is the standard method, with exact sampling.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from paperlib.abstention.step_density import StepDensity
from paperlib.abstention.tradeoff import Tradeoff
from paperlib.abstention.validation import check_finite_array
from paperlib.errors import PaperlibError
from paperlib.utils.typing import FloatArray, SeedLike
from paperlib.utils.validation import check_int, check_non_negative, check_positive

Batch = Tradeoff | Sequence[Tradeoff]  # One `Tradeoff` for each strip of σ.


class ThresholdLearner:
    """Draws τ from the density ∝ exp(−η·L(τ)), where L is the total loss so far.

    Over `rounds` rounds of any data, its expected total loss is within `bound` of the mean of L over any
    interval of length `width`. A round takes time proportional to its batch size, times the logarithm of the number
    of points so far.

    Args:
        tau_max: τ is drawn from (0, `tau_max`].
        rounds: The number of rounds for which the step size and the bound are set.
        cost: The cost of an abstention relative to an error.
        width: The length of the intervals that the bound compares with. The default is `tau_max`/√`rounds`.
        sigma_edges: Increasing values of σ, from `Neighborhood.sigma_edges`. With them it draws σ too, and each
            batch is one `Tradeoff` per strip between two edges. The bound then compares with any box that covers
            the fraction `width`/`tau_max` of both ranges.
        eta: Overrides the step size η, which invalidates the bound.
        seed: A seed or a generator for the draws. None draws a new seed.

    Attributes:
        eta: The step size.
        bound: The bound on the expected regret.
    """

    def __init__(
        self,
        tau_max: float,
        rounds: int,
        cost: float = 1.0,
        *,
        width: float | None = None,
        sigma_edges: ArrayLike | None = None,
        eta: float | None = None,
        seed: SeedLike = None,
    ) -> None:
        self.tau_max = check_positive("tau_max", tau_max)
        self.cost = check_positive("cost", cost)
        rounds = check_int("rounds", rounds)
        self.width = tau_max / math.sqrt(rounds) if width is None else check_positive("width", width)
        if self.width > tau_max:
            raise PaperlibError(f"width must be at most tau_max = {tau_max}, got {width}")
        log_volume_ratio = math.log(tau_max / self.width)
        if sigma_edges is None:
            self.sigma_edges = np.zeros(2)
            self._strip_heights = np.ones(1)
        else:
            self.sigma_edges = check_finite_array("sigma_edges", sigma_edges, 1)
            self._strip_heights = np.diff(self.sigma_edges)
            if not len(self._strip_heights) or self._strip_heights.min() <= 0 or self.sigma_edges[0] < 0:
                raise PaperlibError(
                    f"sigma_edges must be two or more increasing non-negative values, got {self.sigma_edges.tolist()}"
                )
            log_volume_ratio *= 2
        if eta is None:
            eta = math.sqrt(8 * log_volume_ratio / rounds) / (1 + cost)
        self.eta = check_non_negative("eta", eta)
        self.bound = (1 + cost) * math.sqrt(rounds * log_volume_ratio / 2)
        self._rng = np.random.default_rng(seed)
        self._densities = [StepDensity(self.tau_max, self.eta) for _ in self._strip_heights]

    def draw(self) -> tuple[float, float]:
        """Draw the thresholds for the next batch. Call this before seeing that batch.

        Returns:
            τ and σ. Without `sigma_edges`, σ is 0.
        """
        cumulative_probabilities = self._compute_strip_probabilities().cumsum()
        strip = int(np.searchsorted(cumulative_probabilities, self._draw_quantile() * cumulative_probabilities[-1]))
        tau = self._draw_uniform(*self._densities[strip].find_piece(self._draw_quantile()))
        sigma = self._draw_uniform(*self.sigma_edges[strip : strip + 2])
        return tau, sigma

    def update(self, batch: Batch) -> float:
        """Add a batch's loss to L.

        Args:
            batch: A `Tradeoff`, or with `sigma_edges` one for each strip.

        Returns:
            The expected loss on this batch of a draw made just before the update.
        """
        tradeoffs = _list_strips(batch)
        if len(tradeoffs) != len(self._strip_heights):
            raise PaperlibError(
                f"batch must have one Tradeoff for each of {len(self._strip_heights)} strips, got {len(tradeoffs)}"
            )
        expected_loss = 0.0
        strip_probabilities = self._compute_strip_probabilities().tolist()
        for density, probability, tradeoff in zip(self._densities, strip_probabilities, tradeoffs, strict=True):
            steps = self._list_loss_steps(tradeoff)
            strip_loss = sum(step * density.compute_tail_probability(position) for position, step in steps)
            expected_loss += probability * max(strip_loss, 0.0)  # Steps that cancel may round to below 0.
            for position, step in steps:
                density.add_step(position, step)
        return expected_loss

    def list_total_losses(self) -> list[tuple[FloatArray, FloatArray]]:
        """List the pieces on which the total loss L is constant.

        Returns:
            For each strip, `edges` and `totals`. L is totals[k] for τ in (edges[k], edges[k + 1]].
        """
        return [density.list_pieces() for density in self._densities]

    def _list_loss_steps(self, tradeoff: Tradeoff) -> list[tuple[float, float]]:
        """Return the (position, step) pairs whose sum over the positions below τ is `tradeoff.loss` at τ."""
        point_count = len(tradeoff)
        if not point_count:
            raise PaperlibError("batch must have at least one point, got 0")
        steps = defaultdict(float, {0.0: self.cost})  # At τ = 0 every point abstains.
        for distance, critical in zip(tradeoff.distance.tolist(), tradeoff.critical.tolist(), strict=True):
            steps[distance] -= self.cost / point_count
            steps[critical] += 1 / point_count
        return [(position, step) for position, step in steps.items() if position < self.tau_max]

    def _compute_strip_probabilities(self) -> FloatArray:
        log_weights = np.array([density.log_weight for density in self._densities])
        weights = self._strip_heights * np.exp(log_weights - log_weights.max())
        return weights / weights.sum()

    def _draw_quantile(self) -> float:
        """Draw uniformly from (0, 1], which never selects a piece of probability 0."""
        return 1 - self._rng.random()

    def _draw_uniform(self, low: float, high: float) -> float:
        """Draw uniformly from (`low`, `high`]."""
        return float(max(high - self._rng.random() * (high - low), np.nextafter(low, high)))


@dataclass(frozen=True)
class History:
    """The record of a run of `learn`. Each array has one entry per round.

    Attributes:
        taus: The τ that was drawn.
        sigmas: The σ that was drawn.
        losses: The batch's loss at those thresholds.
        expected: The batch's expected loss over the draw.
        learner: The learner, after the last round.
    """

    taus: FloatArray
    sigmas: FloatArray
    losses: FloatArray
    expected: FloatArray
    learner: ThresholdLearner

    @property
    def best_total(self) -> float:
        """The total loss of the best fixed thresholds in hindsight."""
        return float(min(totals.min() for _, totals in self.learner.list_total_losses()))

    @property
    def regret(self) -> float:
        """The regret on these batches, in expectation over the learner's draws."""
        return float(self.expected.sum()) - self.best_total

    def pick(self, seed: SeedLike = None) -> tuple[float, float]:
        """Convert online to batch (Corollary 6.3), by choosing one round uniformly at random.

        The average of the rounds' thresholds has no such guarantee.

        Args:
            seed: A seed or a generator for the choice. None draws a new seed.

        Returns:
            That round's τ and σ.
        """
        index = np.random.default_rng(seed).integers(len(self.taus))
        return float(self.taus[index]), float(self.sigmas[index])


def learn(points: Batch, batch_size: int, tau_max: float, cost: float = 1.0, **options: Any) -> History:
    """Run a `ThresholdLearner` over the points in order, one batch per round.

    Args:
        points: A `Tradeoff`, or with `sigma_edges` one for each strip, all of the same points.
        batch_size: The number of points in a round. The last round may have fewer.
        tau_max: τ is drawn from (0, `tau_max`].
        cost: The cost of an abstention relative to an error.
        **options: `width`, `sigma_edges`, `eta` and `seed`, as in `ThresholdLearner`.

    Returns:
        The `History` of the run. Its `pick` chooses the thresholds to deploy.
    """
    tradeoffs = _list_strips(points)
    batch_size = check_int("batch_size", batch_size)
    point_counts = {len(tradeoff) for tradeoff in tradeoffs}
    if len(point_counts) != 1:
        raise PaperlibError(f"points must have the same length in every strip, got {sorted(point_counts)}")
    starts = range(0, len(tradeoffs[0]), batch_size)
    learner = ThresholdLearner(tau_max, len(starts), cost, **options)
    records = []
    for start in starts:
        tau, sigma = learner.draw()
        batch = [tradeoff[start : start + batch_size] for tradeoff in tradeoffs]
        expected_loss = learner.update(batch)
        strip = max(int(np.searchsorted(learner.sigma_edges, sigma)) - 1, 0)
        records.append((tau, sigma, float(batch[strip].loss(tau, cost)), expected_loss))
    taus, sigmas, losses, expected_losses = np.array(records).T
    return History(taus, sigmas, losses, expected_losses, learner)


def _list_strips(batch: Batch) -> list[Tradeoff]:
    return [batch] if isinstance(batch, Tradeoff) else list(batch)
