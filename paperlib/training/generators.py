"""Seeding and restoring the global random generators, which a user's model, loss and augmentations draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def isolate_generators(device: torch.device) -> Iterator[None]:
    """Restore the generators of Python, NumPy and torch on exit. On CUDA, also make `device` the current one."""
    python_state = random.getstate()
    numpy_state = np.random.get_state(legacy=False)  # noqa: NPY002
    devices = [] if device.type == "cpu" else [device]
    try:
        with (
            torch.cuda.device(device if device.type == "cuda" else -1),
            torch.random.fork_rng(devices, device_type=device.type),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed only the generators that `isolate_generators` restores. `torch.manual_seed` would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    random.seed(seed)
    # With the same seed, NumPy's Mersenne Twister would repeat the bits of torch's.
    np.random.seed((seed + 2**31) % 2**32)  # noqa: NPY002
