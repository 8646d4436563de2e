"""The online learner's tree, against exponential weights on plain arrays."""

import math
import pickle

import numpy as np
import pytest
from scipy.special import softmax

from paperlib.abstention.online import ThresholdLearner, learn
from paperlib.abstention.step_density import StepDensity
from paperlib.abstention.tradeoff import Tradeoff


def run_reference_learner(strips, batch_size, tau_max, cost, eta, sigma_edges, seed):
    """Return each round's τ, σ and expected loss, recomputing the total loss from all earlier points."""
    rng = np.random.default_rng(seed)
    records = []
    for start in range(0, len(strips[0]), batch_size):
        stop = start + batch_size
        pieces, probabilities = compute_reference_density(
            strips, start, start, batch_size, tau_max, cost, eta, sigma_edges
        )
        strip = np.searchsorted(np.cumsum([values.sum() for values in probabilities]), 1 - rng.random())
        piece = np.searchsorted(probabilities[strip].cumsum(), (1 - rng.random()) * probabilities[strip].sum())
        tau = pieces[strip][piece + 1] - rng.random() * np.diff(pieces[strip])[piece]
        sigma = sigma_edges[strip + 1] - rng.random() * np.diff(sigma_edges)[strip]
        pieces, probabilities = compute_reference_density(
            strips, start, stop, batch_size, tau_max, cost, eta, sigma_edges
        )
        losses = [points[start:stop].loss(edges[1:], cost) for points, edges in zip(strips, pieces, strict=True)]
        records.append((tau, sigma, np.concatenate(probabilities) @ np.concatenate(losses)))
    return np.array(records).T


def compute_reference_density(strips, loss_count, edge_count, batch_size, tau_max, cost, eta, sigma_edges):
    """Return the edges that the first `edge_count` points make, and the probabilities after `loss_count` points."""
    pieces = []
    log_weights = []
    for points, height in zip(strips, np.diff(sigma_edges), strict=True):
        jumps = np.concatenate([[0, tau_max], points.distance[:edge_count], points.critical[:edge_count]])
        edges = np.unique(jumps.clip(max=tau_max))
        totals = points[:loss_count].loss(edges[1:], cost) * loss_count / batch_size if loss_count else 0
        pieces.append(edges)
        log_weights.append(np.log(height * np.diff(edges)) - eta * totals)
    split_indices = np.cumsum([len(values) for values in log_weights])[:-1]
    return pieces, np.split(softmax(np.concatenate(log_weights)), split_indices)


@pytest.mark.parametrize("seed", range(12))
def test_learn_equals_reference_learner(seed):
    rng = np.random.default_rng(seed)
    sigma_edges = [[0, 1], [0.5, 1, 3, 3.5]][seed % 2]
    eta = [0, 0.3, 5, 2000][seed // 3]  # At 2000, exp(−η·L) underflows.
    batch_size = [1, 3, 8][seed % 3]
    strips = []
    for _ in sigma_edges[1:]:
        distance, critical = rng.exponential(size=(2, 40 * batch_size)).round(rng.choice([1, 12]))
        critical[rng.random(len(critical)) < 0.1] = np.inf
        strips.append(Tradeoff.from_arrays(distance, critical, wrong=rng.random(len(distance)) < 0.2))
    history = learn(strips, batch_size, 2.5, 0.7, sigma_edges=sigma_edges, eta=eta, seed=seed)
    expected = run_reference_learner(strips, batch_size, 2.5, 0.7, eta, sigma_edges, seed)
    np.testing.assert_allclose([history.taus, history.sigmas, history.expected], expected, rtol=0, atol=1e-9)
    best_loss = min(points.loss(points.list_thresholds(2.5)[1:], 0.7).min() for points in strips)
    assert history.best_total == pytest.approx(40 * best_loss)


@pytest.mark.parametrize("order", ["increasing", "decreasing", "inward", "random"])
def test_step_density_in_any_insertion_order_has_logarithmic_height(order):
    positions = np.arange(1024)
    positions = {
        "increasing": positions,
        "decreasing": positions[::-1],
        "inward": np.column_stack([positions[:512], positions[:511:-1]]).ravel(),
        "random": np.random.default_rng(0).permutation(positions),
    }[order]
    density = StepDensity(1024, eta=0.01)
    for position in positions.tolist():
        density.add_step(position, 1)
    assert max(density._heights) <= 1.45 * math.log2(1024)
    edges, values = density.list_pieces()
    assert edges.tolist() == list(range(1025))
    assert values.tolist() == list(range(1, 1025))
    assert density.compute_tail_probability(100) == pytest.approx(softmax(-0.01 * values)[100:].sum())


def test_learner_after_pickling_draws_the_same_thresholds():
    learner = ThresholdLearner(1, 10, seed=0)
    learner.update(Tradeoff.from_arrays(*np.random.default_rng(0).random((2, 500))))
    assert pickle.loads(pickle.dumps(learner)).draw() == learner.draw()
