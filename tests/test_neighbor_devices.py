"""The line attack's filter, and the accelerator's code path on a simulated device."""

import logging
import pickle

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from paperlib import AbstainingNeighbors, AbstainingNeighborsCV, PaperlibError
from paperlib.abstention import device_check, hull_filter, search
from paperlib.abstention.measuring import Neighborhood
from paperlib.abstention.point_matrix import PointMatrix


class SimulatedDevice(TorchFunctionMode):
    """Runs on the CPU, but tracks which tensors are on `device`, and rejects what a real accelerator would."""

    def __init__(self, device, transform_product=None):
        super().__init__()
        self.device = torch.device(device)
        self.transform_product = transform_product
        self.product_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        placements = {vars(tensor).get("is_on_device", False) for tensor in tensors}
        assert len(placements) <= 1, f"{name} mixes devices"
        is_on_device = True in placements
        assert not (is_on_device and name in ("numpy", "__array__")), "a device tensor has no NumPy view"
        target = kwargs.get("device")
        if name == "cpu" or (name == "to" and isinstance(args[1], torch.device)):
            target = "cpu" if name == "cpu" else args[1]
            result = args[0].clone()
        else:
            result = function(*args, **kwargs | ({} if target is None else {"device": "cpu"}))
        if target is not None:
            is_on_device = torch.device(target) == self.device
        if is_on_device and name in ("mm", "addmm"):
            self.product_count += 1
            if self.transform_product:
                self.transform_product(result)
        return tree_map_only(torch.Tensor, self._mark, result) if is_on_device else result

    def _mark(self, tensor):
        assert (self.device.type, tensor.dtype) != ("mps", torch.float64), "MPS has no float64"
        tensor.is_on_device = True
        return tensor


@pytest.fixture(autouse=True)
def filter_every_search(monkeypatch):
    monkeypatch.setattr(search, "MIN_FILTERED_OPERATIONS", 0)
    device_check.check_filters.cache_clear()
    yield
    device_check.check_filters.cache_clear()


def draw_problem(offset=0):
    """Draw points with 300 distinct ties at the first query, which only the float64 filter can list."""
    rng = np.random.default_rng(0)
    points = rng.normal(0, 3, (1230, 24)).astype(np.float32)
    points[0] = 0
    points[-300:] = rng.choice([-1, 1], (300, 24))
    labels = rng.integers(3, size=1230)
    labels[-300:] = 0
    return points[30:] + offset, labels[30:], points[:30] + offset, labels[:30], rng.normal(size=(30, 24))


def compute_results(device, offset=0):
    points, labels, queries, true_labels, directions = draw_problem(offset)
    kept = AbstainingNeighbors(sigma=12, device=device).fit(points, labels).kept_
    knn = AbstainingNeighbors(device=device).fit(points, labels)
    return {"kept": kept, "nearest": knn.nearest(queries), **vars(knn.attack(queries, true_labels, directions))}


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("offset", [0, 1000])
def test_results_on_simulated_device_equal_cpu_results(device, offset, caplog):
    with SimulatedDevice(device) as simulation:
        device_check.check_filters(simulation.device)
        simulation.product_count = 0
        results = compute_results(device, offset)
    # Two batches of outlier removal, the search, the attack, and the float64 filter, which MPS leaves to the CPU.
    assert simulation.product_count == {"cuda": 5, "mps": 4}[device]
    assert not caplog.records
    np.testing.assert_equal(results, compute_results("cpu", offset))


def round_to_tf32(product):
    product.copy_(product.half())


def raise_out_of_memory(product):
    if len(product) != device_check._QUERY_COUNT and len(product) != 2 * device_check._QUERY_COUNT:
        raise torch.OutOfMemoryError("CUDA out of memory")


def corrupt_products_of(row_count):
    def corrupt(product):
        if len(product) == row_count and product.abs().max() > 10:  # This spares the product with the identity.
            product.neg_()

    return corrupt


@pytest.mark.parametrize(
    ("transform_product", "reason"),
    [
        (round_to_tf32, "product with the identity"),
        (corrupt_products_of(device_check._QUERY_COUNT), "the search dropped"),
        (corrupt_products_of(2 * device_check._QUERY_COUNT), "the line attack dropped"),
        (raise_out_of_memory, "out of memory"),
    ],
)
def test_faulty_device_falls_back_to_cpu_with_reason(transform_product, reason, caplog):
    with SimulatedDevice("cuda", transform_product), caplog.at_level(logging.WARNING):
        results = compute_results("cuda")
    assert reason in caplog.text
    np.testing.assert_equal(results, compute_results("cpu"))


@pytest.mark.parametrize(
    "fit",
    [
        lambda *data, device: Neighborhood(*data, device).measure(*data),
        lambda *data, device: AbstainingNeighborsCV(cv=2, device=device).fit(*data),
        lambda *data, device: AbstainingNeighbors().fit(*data).set_params(device=device).predict(data[0]),
    ],
    ids=["Neighborhood", "AbstainingNeighborsCV", "set_params"],
)
def test_device_argument_is_used_and_validated(fit):
    data = np.eye(8), np.arange(8) % 2
    with SimulatedDevice("cuda") as simulation:
        fit(*data, device="cuda")
    assert simulation.product_count
    with pytest.raises(PaperlibError, match="cannot use the device 'toaster'"):
        fit(*data, device="toaster")


def test_estimator_pickled_on_device_predicts_on_cpu():
    points, labels, queries, *_ = draw_problem()
    with SimulatedDevice("cuda"):
        knn = AbstainingNeighbors(device="cuda").fit(points, labels)
        expected = knn.predict(queries)
    assert np.array_equal(pickle.loads(pickle.dumps(knn)).set_params(device="cpu").predict(queries), expected)


@pytest.mark.parametrize("seed", range(18))
def test_filtered_line_attack_equals_general_attack(seed, monkeypatch):
    """A second direction of length zero spans the same line, but takes no filter and no closed form."""
    monkeypatch.setattr(search, "_MIN_LINE_FILTER_SHAPE", (0, 0))
    monkeypatch.setattr(hull_filter, "_CPU_CHUNK_PAIRS", 2000)
    monkeypatch.setattr(hull_filter, "_TARGET_CANDIDATE_COUNT", [4, 200][seed // 9])
    rng = np.random.default_rng(seed)
    n2 = [2, 4, 30][seed % 3]
    points, lines = (rng.normal(0, 2, (count, n2)).round(seed % 2 * 9) for count in (412, 12))
    labels = (points[:, 1] > 0.5).astype(int)
    lines[0] = 0
    scale = [1, 1e-30, 1e30][seed // 3 % 3]
    points = (scale * (points + rng.choice([0, 1e3]))).astype(np.float32)
    knn = AbstainingNeighbors().fit(points[12:], labels[12:])
    expected = knn.attack(points[:12], labels[:12], np.stack([lines, 0 * lines], 2))
    attack = knn.attack(points[:12], labels[:12], lines)
    assert attack.critical_tau / scale == pytest.approx(expected.critical_tau / scale, rel=1e-7, abs=1e-7)
    assert attack.rival / scale == pytest.approx(expected.rival / scale, rel=1e-9)


def test_line_filter_with_rounding_error_keeps_every_nearest_point():
    """The points of each cluster differ by less than the error of a float32 product."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(500, 32)).repeat(4, 0) + 1e-7 * rng.normal(size=(2000, 32))
    classes = rng.integers(2, size=2000)
    queries, directions = rng.normal(size=(2, 40, 32))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    matrix = PointMatrix(points, "fp32")
    rows, indices, overflowed = hull_filter.find_line_candidates(matrix, queries, directions, classes[:40], classes)
    assert not overflowed.any()
    assert len(rows) <= 200 * len(queries)
    s = np.square(points).sum(1) - 2 * queries @ points.T
    a = directions @ points.T
    score_matrices = [s - 2 * t * a for t in np.sinh(np.linspace(-12, 12, 61))]
    for scores in [np.where(classes[:40, None] != classes, s, np.inf), *score_matrices]:
        assert set(enumerate(scores.argmin(1))) <= set(zip(rows, indices, strict=True))


def test_line_attack_with_one_class_or_huge_query_finds_expected_rival():
    points, labels, queries, true_labels, directions = draw_problem()
    attack = AbstainingNeighbors().fit(points, 0 * labels).attack(queries, 0 * true_labels, directions)
    assert np.isinf([attack.critical_tau, attack.rival]).all()
    attack = AbstainingNeighbors().fit(points, labels).attack(1e30 * queries, true_labels, directions)
    assert attack.rival[1:] == pytest.approx(1e30 * np.linalg.norm(queries[1:].astype(float), axis=1))
