"""The stream of certification noise. The device sampler runs on the CPU too, with its check bypassed."""

import numpy as np
import pytest
import torch
from scipy import stats

from paperlib import Gaussian, NormalUniform, Uniform
from paperlib.smoothing import noise_stream
from paperlib.smoothing.noise_stream import NoiseStream, check_torch_sampler, get_block_size
from paperlib.utils.rng import Purpose, create_rng

CPU = torch.device("cpu")
NOISES = [Gaussian(0.5), Uniform(0.4), NormalUniform(0.5, 0.4)]
SHAPE = (3, 5)
DEVICE_BLOCK_SIZE = get_block_size(15) * noise_stream.DEVICE_BLOCK_FACTOR


def draw_range(noise, start, stop, device=CPU, seed=0, purpose=Purpose.ESTIMATION):
    return torch.cat(list(NoiseStream(noise, seed, purpose, SHAPE, device).generate_blocks(start, stop))).cpu()


@pytest.fixture(params=["numpy", "torch", "cuda"])
def device(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(noise_stream, "can_sample_on_device", lambda noise, device: True)
        monkeypatch.setattr(noise_stream, "get_sampler_key", lambda device: 7)
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device("cuda") if request.param == "cuda" else CPU


@pytest.mark.parametrize("noise", NOISES, ids=str)
def test_stream_in_any_ranges_equals_whole_stream(noise, device):
    stop = 2 * DEVICE_BLOCK_SIZE + 5
    edges = [0, 1, *np.sort(np.random.default_rng(0).choice(range(2, stop), 5, replace=False)).tolist(), stop]
    ranges = [draw_range(noise, *edges[index : index + 2], device) for index in range(len(edges) - 1)]
    assert torch.equal(torch.cat(ranges), draw_range(noise, 0, stop, device))


@pytest.mark.parametrize("noise", NOISES, ids=str)
def test_stream_has_expected_distribution_and_no_repeated_sample(noise, device, caplog):
    stop = DEVICE_BLOCK_SIZE + 2000
    variants = [{}, {"seed": 1}, {"purpose": Purpose.SELECTION}]
    samples = torch.cat([draw_range(noise, 0, stop, device, **changes) for changes in variants]).flatten(1).numpy()
    assert len(np.unique(samples, axis=0)) == 3 * stop
    assert stats.kstest(samples[:, 3], noise.cdf).pvalue > 1e-4
    assert np.abs(np.corrcoef(samples.T) - np.eye(15)).max() < 0.03
    assert not caplog.messages


@pytest.mark.parametrize("noise", NOISES, ids=str)
def test_host_stream_prefix_equals_start_of_whole_block(noise):
    block = noise.sample((get_block_size(15), *SHAPE), create_rng(0, Purpose.ESTIMATION, *noise.stream_key, 0))
    np.testing.assert_array_equal(draw_range(noise, 3, 10), block[3:10])


def test_device_stream_on_another_gpu_model_shares_no_value(monkeypatch):
    monkeypatch.setattr(noise_stream, "can_sample_on_device", lambda noise, device: True)
    samples = []
    for key in (1, 2):
        monkeypatch.setattr(noise_stream, "get_sampler_key", lambda device, key=key: key)
        samples.append(draw_range(Gaussian(1), 0, 10))
    assert not torch.isin(*samples).any()


@pytest.mark.parametrize(
    ("fill_tensor", "expected_reason"),
    [
        (Gaussian.fill_tensor, "high bits"),  # Torch's CPU generator really has this fault.
        (lambda noise, buffer, generator: buffer.normal_(0, noise.sigma), "different samples"),
        (lambda noise, buffer, generator: buffer.normal_(0, 2 * noise.sigma, generator=generator), "distribution"),
        (lambda noise, buffer, generator: buffer.view(-1, 7), "invalid"),
    ],
)
def test_check_torch_sampler_with_fault_logs_reason(fill_tensor, expected_reason, monkeypatch, caplog):
    monkeypatch.setattr(Gaussian, "fill_tensor", fill_tensor)
    assert not check_torch_sampler.__wrapped__(Gaussian(0.5), CPU)
    assert expected_reason in caplog.messages[0]
