"""Independent random streams, each a pure function of a seed, a purpose and a position."""

import secrets
from enum import IntEnum

import numpy as np

from paperlib.utils.validation import check_int


class Purpose(IntEnum):
    """The use of a stream. A certificate is sound only if its draws are used for nothing else.

    The values select the streams of stored runs and must not change.
    """

    TRAINING = 0
    VALIDATION = 1
    SELECTION = 2
    ESTIMATION = 3
    PREDICTION = 4
    ATTACK = 5
    SPLITTING = 6


def resolve_seed(seed: int | None) -> int:
    """Validate `seed`, or draw one from the system if it is None. JSON readers represent 53 bits exactly."""
    return secrets.randbits(53) if seed is None else check_int("seed", seed, minimum=0)


def create_rng(seed: int, purpose: Purpose, *position: int) -> np.random.Generator:
    """Create the generator at `position` of the stream for `seed` and `purpose`.

    Torch's CPU generator would not do: it keeps only 32 bits of its seed, so two blocks of a long certification
    could coincide, and the same votes would count twice.
    """
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=(purpose, *position))))


def derive_seed(seed: int, purpose: Purpose) -> int:
    """Return a seed whose streams are independent of those of `seed`."""
    return int(create_rng(seed, purpose).integers(2**53))
