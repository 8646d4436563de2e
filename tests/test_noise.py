import numpy as np
import pytest
import torch
from scipy import stats
from scipy.integrate import quad

from paperlib import Gaussian, NormalUniform, PaperlibError, Uniform
from paperlib.smoothing.noise import deserialize_noise
from paperlib.utils.stats import compute_lower_bound, compute_tie_p_value, compute_upper_bound

NOISES = [Gaussian(0.5), Uniform(0.65), NormalUniform(0.5, 0.433), NormalUniform(0.02, 3)]


@pytest.mark.parametrize("noise", NOISES, ids=str)
def test_sample_matches_cdf_sigma_and_kurtosis(noise):
    samples = noise.sample(400_000, seed=0)
    assert samples.dtype == np.float32
    assert stats.kstest(samples, noise.cdf).pvalue > 1e-3
    assert samples.std() == pytest.approx(noise.sigma, rel=0.005)
    assert stats.kurtosis(samples) == pytest.approx(noise.kurtosis, abs=0.03)


@pytest.mark.parametrize("noise", NOISES, ids=str)
def test_cdf_equals_integral_of_pdf(noise):
    for low, high in np.sort(np.random.default_rng(0).uniform(-1.7, 1.7, (5, 2))) * noise.sigma:
        assert quad(noise.pdf, low, high)[0] == pytest.approx(noise.cdf(high) - noise.cdf(low))
    assert noise.cdf([-np.inf, -1e9, 0, 1e9, np.inf]) == pytest.approx([0, 0, 0.5, 1, 1])
    assert deserialize_noise(noise.to_dict()) == noise


def test_noise_functions_match_reference_values():
    noise = NormalUniform(0.5, 0.75 / np.sqrt(3))
    assert noise.pdf(0.5) == pytest.approx(0.456835, abs=1e-6)
    assert noise.cdf(0.5) == pytest.approx(0.768069, abs=1e-6)
    assert NormalUniform(1, 1.155).kurtosis == pytest.approx(-0.3920, abs=1e-4)
    assert Gaussian(0.5).l2_radius(0.725747) == pytest.approx(0.3, abs=1e-6)
    assert Uniform(0.5).l1_radius(0.673205) == pytest.approx(0.3, abs=1e-6)
    assert Uniform(0.5).l2_radius(0.673205, dim=9) == pytest.approx(0.1, abs=1e-6)


def test_normal_uniform_pdf_far_tail_is_positive_and_symmetric():
    noise = NormalUniform(0.5, 0.433)
    assert noise.pdf(8) == noise.pdf(-8) > 0


@pytest.mark.parametrize("noise", NOISES[:2], ids=str)
def test_radius_without_majority_is_zero(noise):
    assert not noise.l1_radius([0, 0.3, 0.5]).any()
    assert not noise.l2_radius([0, 0.3, 0.5], 4).any()


@pytest.mark.parametrize("sigma", [0, -1, float("nan"), float("inf"), "0.5", None, True])
@pytest.mark.parametrize("create_noise", [Gaussian, Uniform, lambda sigma: NormalUniform(0.5, sigma)])
def test_noise_invalid_sigma_raises(create_noise, sigma):
    with pytest.raises(PaperlibError, match="sigma"):
        create_noise(sigma)


def test_confidence_bounds_extreme_counts_are_one_sided_and_finite():
    assert compute_lower_bound(990, 1000, 0.001) == pytest.approx(0.976036, abs=1e-6)
    assert compute_lower_bound([0, 50], 50, 0.001) == pytest.approx([0, 0.001 ** (1 / 50)])
    assert compute_upper_bound([0, 50], 50, 0.001) == pytest.approx([1 - 0.001 ** (1 / 50), 1])
    assert np.isfinite(Gaussian(1).l2_radius(compute_lower_bound(10**9, 10**9, 0.5)))


def test_lower_bound_and_p_value_match_scipy():
    rng = np.random.default_rng(0)
    for n in rng.integers(1, 10**6, 50).tolist() + list(range(1, 20)):
        k = int(rng.integers(1, n + 1))
        alpha = 10 ** rng.uniform(-8, -1)
        assert stats.binom.sf(k - 1, n, compute_lower_bound(k, n, alpha)) == pytest.approx(alpha, rel=1e-6)
        assert compute_tie_p_value(max(k, n - k), min(k, n - k)) == pytest.approx(stats.binomtest(k, n).pvalue)


@pytest.mark.parametrize("noise", NOISES, ids=str)
def test_add_to_matches_cdf_follows_torch_seed_and_passes_gradients(noise):
    images = torch.ones(100, 500, requires_grad=True)
    torch.manual_seed(0)
    noisy_images = noise.add_to(images)
    assert stats.kstest(noisy_images.detach().flatten() - 1, noise.cdf).pvalue > 1e-3
    assert not torch.equal(noise.add_to(images), noisy_images)
    torch.manual_seed(0)
    assert torch.equal(noise.add_to(images), noisy_images)
    noisy_images.sum().backward()
    assert (images.grad == 1).all()
    assert (images == 1).all()
    assert noise.add_to(images.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("images", [np.zeros(3), torch.zeros(3, dtype=torch.uint8)])
def test_add_to_without_float_tensor_raises(images):
    with pytest.raises(PaperlibError, match="images must be"):
        Gaussian(1).add_to(images)
