"""Calling the sampler and the radius methods of a noise, which a user may have written, and checking their results."""

import inspect
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from paperlib.errors import PaperlibError, get_first_line
from paperlib.utils.typing import FloatArray

Sampler = Callable[[tuple[int, ...], np.random.Generator], ArrayLike]
_CHECKED_VALUE_COUNT = 4096
_MIN_CHECKED_ROW_COUNT = 8
_CHECKED_PROBABILITIES = 1 - np.geomspace(0.499, 1e-6, 200)


def draw_samples(sample: Sampler, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return `sample(shape, rng)` as a finite, contiguous float array of `shape`, or raise PaperlibError."""
    try:
        samples = np.ascontiguousarray(sample(shape, rng))
    except TypeError as error:
        raise PaperlibError(
            f"{sample.__qualname__} must take a shape and a NumPy generator as its seed: {get_first_line(error)}"
        ) from error
    if samples.shape != shape or samples.dtype not in (np.float32, np.float64):
        raise PaperlibError(
            f"{sample.__qualname__} must return float32 or float64 values of shape {shape}, "
            f"got {samples.dtype} of shape {samples.shape}"
        )
    if not np.isfinite(samples).all():
        raise PaperlibError(f"{sample.__qualname__} must return finite values, got NaN or infinity")
    return samples


def draw_probe_samples(sample: Sampler, input_shape: tuple[int, ...]) -> np.ndarray:
    """Return fixed samples that identify a sampler.

    Raises:
        PaperlibError: If the samples are not a function of the seed, or repeat. Counting one draw twice would
            invalidate the confidence bounds.
    """
    shape = (max(_MIN_CHECKED_ROW_COUNT, _CHECKED_VALUE_COUNT // int(np.prod(input_shape))), *input_shape)
    samples, repeated, reseeded = (draw_samples(sample, shape, np.random.default_rng(seed)) for seed in (0, 0, 1))
    if not np.array_equal(samples, repeated) or np.array_equal(samples, reseeded):
        raise PaperlibError(f"{sample.__qualname__} must draw from np.random.default_rng(seed), and from nothing else")
    if (samples == samples[0]).all():
        raise PaperlibError(f"{sample.__qualname__} must draw each row independently, got equal rows")
    # A discrete noise repeats rows by chance, but not at the same indices under two seeds.
    first_indices = _find_first_occurrences(samples)
    if 1 < len(set(first_indices)) < len(samples) and first_indices == _find_first_occurrences(reseeded):
        raise PaperlibError(f"{sample.__qualname__} must draw each row independently, got repeated or negated rows")
    return samples


def _find_first_occurrences(samples: np.ndarray) -> list[int]:
    """Return, for each row, the index of the first row with the same absolute values."""
    first_indices: dict[bytes, int] = {}
    return [first_indices.setdefault(row.tobytes(), index) for index, row in enumerate(np.abs(samples))]


def check_radii_monotonic(compute_radii: Callable[[FloatArray, int], FloatArray], dim: int, noise_name: str) -> None:
    """Raise PaperlibError if a radius decreases with p, which indicates a wrong formula."""
    p = _CHECKED_PROBABILITIES
    for radii in compute_radii(p, dim):
        # The tolerance admits the error of a numerical solver.
        is_decreasing = radii < np.maximum.accumulate(radii) - 1e-3 * radii.max()
        if is_decreasing.any():
            index = is_decreasing.argmax()
            peak_index = radii[:index].argmax()
            raise PaperlibError(
                f"the radius of {noise_name} must not decrease with p, got {radii[peak_index]:g} for "
                f"p = {p[peak_index]:g} and {radii[index]:g} for p = {p[index]:g}"
            )


@cache
def get_parameter_names(function: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def call_radius_method(
    method: Callable[..., ArrayLike], noise: object, p: ArrayLike, dim: int, rival: ArrayLike | None
) -> FloatArray:
    """Return the unbound `method`'s radius for each `p`, or 0 where `p` does not exceed `rival`, or else ½.

    `method` receives only the entries that have a radius, and only the parameters that it declares.
    """
    p, thresholds = np.broadcast_arrays(np.asarray(p, np.float64), 0.5 if rival is None else np.asarray(rival))
    is_certified = p > thresholds
    constants = {"dim": dim} if "dim" in get_parameter_names(method) else {}

    def compute_radius(top_p: ArrayLike, runner_up_p: ArrayLike) -> ArrayLike:
        if rival is None:
            return method(noise, top_p, **constants)
        return method(noise, top_p, **constants, rival=runner_up_p)

    radii = np.zeros(p.shape)
    arguments = (p[is_certified], thresholds[is_certified])
    try:
        radii[is_certified] = compute_radius(*arguments)
    except (TypeError, ValueError):  # It is written for one number, with `math` or an `if`.
        radii[is_certified] = np.array(list(map(compute_radius, *arguments)))
    is_valid = np.isfinite(radii) & (radii >= 0)
    if not is_valid.all():
        raise PaperlibError(
            f"{method.__qualname__} must return a finite radius of at least 0, "
            f"got {radii[~is_valid][0]:g} for p = {p[~is_valid][0]:g}"
        )
    return radii
