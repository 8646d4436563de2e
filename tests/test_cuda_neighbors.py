"""The neighbor search, outlier removal and the line attack on a CUDA device, against the CPU."""

import numpy as np
import pytest
import torch

from paperlib import AbstainingNeighbors
from paperlib.abstention.device_check import check_filters
from paperlib.abstention.search import NeighborSearch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(autouse=True)
def enable_tf32():
    """Enable what the filters must disable."""
    initial_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    with torch.autocast("cuda"):
        yield
    torch.set_float32_matmul_precision(initial_precision)


def assert_ran_on_gpu(neighbor_search, precisions, caplog):
    filters = neighbor_search._low_precision_filters
    assert [name for name in filters if filters[name].matrix.values.is_cuda] == precisions
    assert "Searching on the CPU" not in caplog.text


def test_filters_on_gpu_pass_their_check():
    assert check_filters.__wrapped__(torch.device("cuda")) is None


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 0), (np.float32, 1000), (np.float64, 0)])
def test_estimator_on_gpu_equals_cpu(dtype, offset, caplog):
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=6301)
    points = (offset + 0.5 * rng.normal(size=(10, 256))[labels] + rng.normal(size=(6301, 256))).astype(dtype)
    points[rng.integers(6301, size=100)] = points[:100]
    directions = rng.normal(size=(300, 256))
    directions[0] = 0
    cpu, gpu = (AbstainingNeighbors(21, 21.5, device=name).fit(points[300:], labels[300:]) for name in ("cpu", "cuda"))
    assert 0.1 < cpu.kept_.mean() < 0.9
    np.testing.assert_array_equal(gpu.kept_, cpu.kept_)
    np.testing.assert_array_equal(gpu.nearest(points[:300]), cpu.nearest(points[:300]))
    np.testing.assert_array_equal(gpu.nearest(points[:1]), cpu.nearest(points[:1]))
    attacks = [vars(knn.attack(points[:300], labels[:300], directions)) for knn in (gpu, cpu)]
    np.testing.assert_equal(*attacks)
    assert_ran_on_gpu(gpu._search, ["fp32"], caplog)


def test_search_on_gpu_with_ties_across_tiles_equals_cpu(caplog):
    rng = np.random.default_rng(0)
    points = rng.choice(np.float32([-2, 2]), (70_001, 32))
    points[rng.choice(70_001, 3000, replace=False)] /= 2
    queries = rng.normal(size=(100, 32))
    queries[:5] = 0
    gpu_search = NeighborSearch(points, device="cuda")
    np.testing.assert_array_equal(gpu_search.find_nearest(queries), NeighborSearch(points).find_nearest(queries))
    assert_ran_on_gpu(gpu_search, ["fp32", "fp64"], caplog)
