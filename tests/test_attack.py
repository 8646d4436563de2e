"""The exact attacks, against references that enumerate active sets or have a closed form."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from scipy.linalg import orth

from paperlib import AbstainingNeighbors, PaperlibError
from paperlib.abstention.linear import LinearProbe
from paperlib.abstention.subspaces import compute_hit_probability, compute_robust_error_bound, random_subspaces


def compute_reference_critical_tau(points, labels, x, true_label, directions):
    """Project on every face of each polyhedron, since its nearest point lies on one of them."""
    basis = orth(directions)
    offsets = points.astype(float) - x
    a = offsets @ basis
    s = np.square(offsets).sum(1)
    best = np.inf
    for i in np.flatnonzero(labels != true_label):
        normals = 2 * (a[labels == true_label] - a[i])
        limits = s[labels == true_label] - s[i]
        normals[np.abs(normals).sum(1) < 1e-10] = 0
        for size in range(min(basis.shape[1], len(limits)) + 1):
            faces = np.array(list(combinations(range(len(limits)), size)), int)
            residuals = (limits - normals @ a[i])[faces][..., None]
            t = a[i] + (np.linalg.pinv(normals[faces], 1e-10) @ residuals)[..., 0]
            t = t[(t @ normals.T <= limits + 1e-9 * (1 + np.abs(limits))).all(1)]
            best = min(best, np.linalg.norm(offsets[i] - t @ basis.T, axis=1).min(initial=np.inf))
    return best


def draw_problem(seed):
    """Draw a small problem with duplicates, ties, rank-deficient directions and a large offset."""
    rng = np.random.default_rng(seed)
    m = rng.integers(2, 22)
    n2 = rng.integers(1, 7)
    n3 = rng.integers(1, 4)

    def draw(*shape):
        return rng.integers(-2, 3, shape).astype(float) if seed % 2 else rng.normal(size=shape)

    points = draw(m, n2)
    queries = draw(4, n2)
    directions = draw(4, n2, n3)
    points[rng.integers(m, size=2)] = points[0]
    queries[0] = points[1]
    directions[1, :, -1] = directions[1, :, 0]
    directions[2, :, 0] = 0
    labels = np.append([0, 1], rng.choice(3, m - 2, p=[0.6, 0.3, 0.1]))
    offset = rng.choice([0, 1e6])
    if seed % 5 == 0:  # A far cluster puts the center far from every query.
        points = np.vstack([points, draw(1, n2) + 1e4])
        labels = np.append(labels, 0)
    return points + offset, labels, queries + offset, np.array([0, 0, 0, 1]), directions


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("seed", range(80))
@pytest.mark.parametrize("brute_force_limit", [5, 24])
def test_critical_tau_equals_brute_force(seed, brute_force_limit, monkeypatch):
    monkeypatch.setattr("paperlib.abstention.attack._BRUTE_FORCE_LIMIT", brute_force_limit)
    points, labels, queries, true_labels, directions = draw_problem(seed)
    knn = AbstainingNeighbors(sigma=0.3 * (seed % 3 == 0)).fit(points, labels)
    kept = points[knn.kept_], labels[knn.kept_]
    expected = [
        compute_reference_critical_tau(*kept, *query) for query in zip(queries, true_labels, directions, strict=True)
    ]
    assert knn.critical_tau(queries, true_labels, directions) == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_line_attack_equals_general_attack(seed):
    """A second direction of length zero spans the same line, but takes the path of any dimension."""
    rng = np.random.default_rng(seed)
    n2 = [2, 4, 30][seed % 3]
    points, lines = (rng.normal(0, 2, (count, n2)).round(seed % 2 * 9) for count in (640, 40))
    labels = (points[:, 1] > 0.5).astype(int)
    knn = AbstainingNeighbors().fit(points[40:], labels[40:])
    queries = (points[:40], labels[:40])
    expected = knn.critical_tau(*queries, np.stack([lines, 0 * lines], 2))
    assert knn.critical_tau(*queries, lines) == pytest.approx(expected, rel=1e-7, abs=1e-7)


@pytest.mark.parametrize(("n2", "n3"), [(2, 1), (5, 2), (64, 1), (64, 8), (64, 32), (6, 6)])
def test_attack_point_is_misclassified_only_above_critical_tau(n2, n3):
    rng = np.random.default_rng(n3)
    labels = rng.integers(4, size=830)
    centers = 1.5 * rng.normal(size=(4, n2)) / n2**0.25
    points = centers[labels] + rng.normal(size=(830, n2))
    directions = rng.normal(size=(30, n2, n3))
    knn = AbstainingNeighbors().fit(points[30:], labels[30:])
    queries = points[:30]
    true_labels = labels[:30]
    attack = knn.attack(queries, true_labels, directions)
    for x, y, span, tau, point in zip(queries, true_labels, directions, attack.critical_tau, attack.point, strict=True):
        assert np.allclose(span @ np.linalg.lstsq(span, point - x)[0], point - x)
        assert knn.set_params(tau=tau * 1.0001 + 1e-6).predict([point]).item() not in (y, -1)
        nearby = point + rng.normal(size=(100, n3)) @ span.T * np.geomspace(1e-4, 1, 100)[:, None]
        assert set(knn.set_params(tau=max(0, tau * 0.9999 - 1e-6)).predict([point, *nearby])) <= {y, -1}
    rival_distances = [
        np.linalg.norm(points[30:][labels[30:] != y] - x, axis=1).min()
        for x, y in zip(queries, true_labels, strict=True)
    ]
    assert attack.rival == pytest.approx(rival_distances)


@pytest.mark.parametrize(
    ("true_class_points", "other_points", "expected"),
    [
        ([[0, 1]], [[0.1, 1.5]], 6.3789),  # The authors' script claims an attack at τ = 2,
        ([[0, 1], [0.5, 1]], [[-1, 1.5]], 1.5052),  # and here finds none.
        ([[0, 1]], [[0, 2]], np.inf),  # The other class is never nearest.
        ([[3, 1]], [[3, 1]], 1),  # A duplicate is a tie.
        ([[-1, 1], [1, 1]], [[0, 2**0.5]], 2**0.5),  # It ties at one point only.
        ([[0, 1]], [], np.inf),
    ],
)
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_critical_tau_along_axis_matches_known_answer(true_class_points, other_points, expected, scale):
    labels = ["a"] * len(true_class_points) + ["b"] * len(other_points)
    knn = AbstainingNeighbors().fit(scale * np.array(true_class_points + other_points), labels)
    for directions in ([[1, 0]], [[[-1e-200, 5], [0, 0]]]):
        assert knn.critical_tau([[0, 0]], ["a"], directions).item() / scale == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("offset", [1e3, 1e4, 1e5, 1e6])
def test_critical_tau_is_invariant_to_shift_along_line(offset):
    knn = AbstainingNeighbors(6.39).fit([[0, 1], [0.1, 1.5]], ["a", "b"])
    attack = knn.attack([[offset, 0]], ["a"], [[1, 0]])
    assert attack.critical_tau.item() == pytest.approx(6.3789, abs=1e-4)
    assert knn.predict(attack.point).item() == "b"
    assert knn.fit([[0, 1], [0, 2]], ["a", "b"]).critical_tau([[offset, 0]], ["a"], [[1, 0]]).item() == np.inf


def test_critical_tau_ignores_float32_rounding_in_directions():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    points, lines = rng.normal(size=(2, 40, 8)).astype(np.float32)
    knn = AbstainingNeighbors().fit(points[10:], labels[10:])
    queries = (points[:10], labels[:10])
    repeated_lines = np.stack([lines[:10], 3 * lines[:10]], 2)
    assert knn.critical_tau(*queries, repeated_lines) == pytest.approx(knn.critical_tau(*queries, lines[:10]), rel=1e-4)


def test_probe_fit_with_missing_class_raises():
    with pytest.raises(PaperlibError, match="none left out"):
        LinearProbe.fit([[0], [1]], [1, 2])


def test_critical_tau_uses_short_direction():
    knn = AbstainingNeighbors().fit([[0, 1], [0, 2]], [0, 1])
    assert knn.critical_tau([[0, 0]], [0], [[[1, 0], [0, 1e-20]]]).item() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("n3", [1, 3])
def test_probe_attack_matches_closed_form_and_reaches_margin(n3):
    rng = np.random.default_rng(n3)
    probe = LinearProbe(rng.normal(size=(4, 8)), rng.normal(size=4))
    queries = rng.normal(size=(30, 8))
    true_labels = probe.predict(queries)[0]
    bases = random_subspaces(30, 8, n3, rng)
    logits = queries @ probe.weights.T + probe.biases
    rows = np.arange(30)
    slopes = np.linalg.norm((probe.weights - probe.weights[true_labels, None]) @ bases, axis=2)
    true_logits = logits[rows, true_labels]
    logits[rows, true_labels] = -np.inf
    slopes[rows, true_labels] = 1
    assert probe.attack(queries, true_labels, bases).length == pytest.approx(
        ((true_logits[:, None] - logits) / slopes).min(1)
    )
    assert not probe.attack(queries, (true_labels + 1) % 4, bases).length.any()
    attack = probe.attack(queries, true_labels, bases, margin=50)
    label, margin = probe.predict(attack.point)
    assert (label != true_labels).all()
    assert margin == pytest.approx(50)
    assert np.linalg.norm(attack.point - queries, axis=1) == pytest.approx(attack.length)


def test_probe_attack_parallel_to_boundary_fails():
    assert LinearProbe([[1, 0], [-1, 0]], [0, 0]).attack([[1, 0]], [0], [[0, 1]]).length.item() == np.inf


@pytest.mark.parametrize("class_count", [2, 3])
def test_probe_fit_separates_clusters_far_from_origin(class_count):
    rng = np.random.default_rng(0)
    labels = np.arange(300) % class_count
    points = 1000 + 0.01 * (rng.normal(size=(300, 5)) + 8 * np.eye(5)[labels])
    assert np.array_equal(LinearProbe.fit(points, labels).predict(points)[0], labels)


@pytest.mark.parametrize(("n2", "n3", "kappa"), [(2, 1, 1), (2, 1, 4), (20, 16, 1), (7, 3, 10)])
def test_random_subspaces_follow_expected_distribution(n2, n3, kappa):
    target = np.eye(n2)[0] - np.eye(n2)[1]
    bases = random_subspaces(4000, n2, n3, 0, kappa=kappa, toward=target)
    assert np.allclose(bases.mT @ bases, np.eye(n3))
    sines = np.sqrt(np.maximum(0, 1 - np.square(target @ bases).sum(1) / 2))
    assert stats.kstest(kappa * compute_hit_probability(sines, n2, n3), "uniform").pvalue > 1e-3
    assert kappa > 1 or np.abs(bases.mean(0)).max() < 0.05


def test_hit_probability_matches_known_value_and_is_below_bound():
    assert compute_hit_probability(0.2, 20, 16) == pytest.approx(0.047766, abs=1e-6)
    assert compute_robust_error_bound(0.2, 1, 20, 16) == pytest.approx(0.2956, abs=1e-4)
    ratios = np.linspace(0, 1.2, 50)
    for n2, n3 in [(2, 1), (20, 19), (512, 1), (512, 32)]:
        assert (compute_hit_probability(ratios, n2, n3) <= compute_robust_error_bound(ratios, 1, n2, n3)).all()


@pytest.mark.parametrize("options", [{"n3": 4}, {"kappa": 2}, {"kappa": 0.5}, {"kappa": 2, "toward": [0, 0, 0]}])
def test_random_subspaces_with_invalid_options_raises(options):
    with pytest.raises(PaperlibError, match=next(reversed(options))):
        random_subspaces(1, 3, **options)
