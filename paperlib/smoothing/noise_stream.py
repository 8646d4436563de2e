"""The noise of a certification: a stream of samples, any range of which can be regenerated from the seed.

A stream is divided into blocks. Each block has its own generator, so no sample appears at two positions.
"""

import logging
import math
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from paperlib.errors import get_first_line
from paperlib.smoothing.custom_noise import draw_samples
from paperlib.smoothing.noise import Noise, NormalUniform
from paperlib.utils.rng import Purpose, create_rng

DEVICE_BLOCK_FACTOR = 16  # A GPU fills a block of 2 MB in less time than the host takes to seed it.
_MAX_THREADS = 16
_BLOCKS_PER_THREAD = 4
_CHECK_SAMPLE_COUNT = 4096
_MAX_CDF_ERROR = 0.05  # By the DKW inequality, a correct sampler exceeds it with probability below 10⁻⁸.
_logger = logging.getLogger(__name__)


def get_block_size(dim: int) -> int:
    """Return the number of noise samples per block for inputs with `dim` coordinates.

    It is a power of two that fills at most 2 MB. It determines the random streams of stored runs and must not change.
    """
    return min(1024, max(1, 2 ** (2**19 // dim).bit_length() // 2))


@dataclass(frozen=True)
class NoiseStream:
    """Independent float32 samples of `noise`, each of `shape`. They are a function of the fields alone."""

    noise: Noise
    seed: int
    purpose: Purpose
    shape: tuple[int, ...]
    device: torch.device

    def generate_blocks(self, start: int, stop: int) -> Iterator[Tensor]:
        """Yield samples [`start`, `stop`) in order, as tensors [samples, ...] on the host or on `device`.

        NumPy draws them, except on CUDA, where it would take longer than a small network's forward passes.
        """
        block_size = get_block_size(math.prod(self.shape))
        thread_count = 1
        sample_block = self._sample_on_host
        if self.noise.is_builtin and can_sample_on_device(self.noise, self.device):
            block_size *= DEVICE_BLOCK_FACTOR
            sample_block = self._sample_on_device
        elif self.noise.is_builtin:  # A user's sampler may seed a global generator, which threads would share.
            thread_count = min(torch.get_num_threads(), _MAX_THREADS)

        def sample_range(block_index: int) -> Tensor:
            offset = block_index * block_size
            block = sample_block(block_index, block_size, min(block_size, stop - offset))
            return block[max(0, start - offset) : stop - offset]

        block_indices = range(start // block_size, math.ceil(stop / block_size))
        return _map_in_threads(sample_range, block_indices, min(thread_count, len(block_indices)))

    def _sample_on_host(self, block_index: int, block_size: int, used_count: int) -> Tensor:
        """Return at least the first `used_count` samples of a block."""
        rng = create_rng(self.seed, self.purpose, *self.noise.stream_key, block_index)
        if not self.noise.is_builtin:
            return torch.from_numpy(draw_samples(self.noise.sample, (block_size, *self.shape), rng))
        # One call to NumPy fills an array in order, so a shorter one is a prefix. A sum of two calls is not.
        sample_count = block_size if isinstance(self.noise, NormalUniform) else used_count
        return torch.from_numpy(self.noise.sample((sample_count, *self.shape), rng))

    def _sample_on_device(self, block_index: int, block_size: int, used_count: int) -> Tensor:
        """Return a whole block, since a kernel's values depend on the size of its output."""
        rng = create_rng(self.seed, self.purpose, *self.noise.stream_key, block_index, get_sampler_key(self.device))
        return _draw_with_torch(self.noise, (block_size, *self.shape), int(rng.integers(2**63)), self.device)


def _map_in_threads(function: Callable[[int], Tensor], indices: range, thread_count: int) -> Iterator[Tensor]:
    """Yield `function` of each index, in order, with a bounded number of results in memory."""
    if thread_count <= 1:
        yield from map(function, indices)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        for chunk in batched(indices, _BLOCKS_PER_THREAD * thread_count):
            yield from list(pool.map(function, chunk))


def _draw_with_torch(noise: Noise, shape: tuple[int, ...], seed: int, device: torch.device) -> Tensor:
    buffer = torch.empty(shape, dtype=torch.float32, device=device)
    return noise.fill_tensor(buffer, torch.Generator(device).manual_seed(seed))


@cache
def get_sampler_key(device: torch.device) -> int:
    """Return a number that separates the streams of GPU models and torch versions.

    For one seed they may put the same random values at other positions, so a run that resumed on another GPU would
    count related samples twice.
    """
    properties = torch.cuda.get_device_properties(device)
    return zlib.crc32(f"{properties.name} {properties.multi_processor_count} {torch.__version__}".encode())


def can_sample_on_device(noise: Noise, device: torch.device) -> bool:
    """Return whether `device` is a CUDA device whose generator passes `check_torch_sampler`."""
    return device.type == "cuda" and check_torch_sampler(noise, device)


@cache
def check_torch_sampler(noise: Noise, device: torch.device) -> bool:
    """Return whether torch's sampler on `device` can replace NumPy's. If not, log the reason."""
    try:
        reason = _describe_sampler_fault(noise, device)
    except RuntimeError as error:
        reason = get_first_line(error)
    if reason:
        _logger.warning("Certifying without sampling %s on %s: %s", noise, device, reason)
    return reason is None


def _describe_sampler_fault(noise: Noise, device: torch.device) -> str | None:
    first, repeated, other = (
        _draw_with_torch(noise, (_CHECK_SAMPLE_COUNT,), seed, device).cpu().numpy() for seed in (1, 1, 1 + 2**62)
    )
    if not np.array_equal(first, repeated):
        return "one seed gives different samples"
    cdf_error = np.abs(noise.cdf(np.sort(first)) - np.linspace(0, 1, _CHECK_SAMPLE_COUNT)).max()
    if not cdf_error <= _MAX_CDF_ERROR:
        return f"the samples' distribution function is off by {cdf_error:.2g}, expected at most {_MAX_CDF_ERROR}"
    if np.array_equal(first, other):
        return "the generator ignores the high bits of its seed, so two blocks could coincide"
    return None
