"""Smoothing noises and their radii. Every sigma is a standard deviation, in the input's own units."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtr, ndtri

from paperlib.errors import PaperlibError, sanitize_text
from paperlib.smoothing.box_constraint import compute_box_radius
from paperlib.smoothing.custom_noise import call_radius_method, draw_samples, get_parameter_names
from paperlib.smoothing.norms import NORMS, convert_radii
from paperlib.utils.typing import FloatArray, SeedLike
from paperlib.utils.validation import check_positive

_CUSTOM_STREAM_PREFIX = 2**32 - 1  # No index in `KINDS` reaches it.
Tensor = Any  # A torch.Tensor. This module uses only its methods, so that reading a run never imports torch.


def _to_float64(values: ArrayLike) -> FloatArray:
    return np.asarray(values, dtype=np.float64)


def _standard_normal_pdf(z: FloatArray) -> FloatArray:
    return np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


@dataclass(frozen=True)
class Noise(ABC):
    """Zero-mean noise, drawn independently for each coordinate."""

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        # A user's class gets a kind of its own, even if it extends one of ours. No built-in kind has a dot.
        if cls.__module__ != __name__:
            cls.kind = f"{cls.__module__}.{cls.__qualname__}"

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.name in ("sigma", "sigma_n", "sigma_u"):
                value = check_positive(f"{field.name} of {type(self).__name__}", getattr(self, field.name))
                object.__setattr__(self, field.name, value)

    def __str__(self) -> str:
        values = [getattr(self, field.name) for field in fields(self)]
        arguments = [f"{value:g}" if isinstance(value, float) else repr(value) for value in values]
        return f"{type(self).__name__}({', '.join(arguments)})"

    @property
    def is_builtin(self) -> bool:
        """Whether this is one of paperlib's own noises, as opposed to a user's."""
        return self.kind in KINDS

    @property
    def stream_key(self) -> tuple[int, ...]:
        """The position of this kind of noise among the random streams of a seed."""
        if self.is_builtin:
            return (list(KINDS).index(self.kind),)
        digest = hashlib.sha256(self.kind.encode()).digest()
        return (_CUSTOM_STREAM_PREFIX, *np.frombuffer(digest, "<u4").tolist())

    @abstractmethod
    def sample(self, shape: int | tuple[int, ...], seed: SeedLike = None) -> NDArray[np.float32]:
        """Draw samples of the noise.

        Args:
            shape: The shape of the result.
            seed: An integer, a NumPy generator, or None for a random seed.

        Returns:
            A float32 array. A lower precision such as bfloat16 would truncate the tails.
        """

    def add_to(self, images: Tensor) -> Tensor:
        """Return a noisy copy of `images`, for use in a training loss.

        The noise comes from torch's global generator, so `torch.manual_seed` makes it reproducible.

        Args:
            images: A floating-point tensor of any shape, on any device. It is not modified.

        Returns:
            A tensor with the shape, dtype and device of `images`, through which gradients flow. It is not clipped.

        Raises:
            PaperlibError: If `images` is not a floating-point tensor.
        """
        if not hasattr(images, "is_floating_point"):
            raise PaperlibError(f"images must be a torch.Tensor, got {type(images).__name__}")
        if not images.is_floating_point():
            raise PaperlibError(f"images must be floats, got {images.dtype}: divide 8-bit pixels by 255")
        buffer = images.new_empty(images.shape)
        if buffer.element_size() < 4:  # Only the sum is rounded, as in certification.
            buffer = buffer.float()
        # A user's subclass of a built-in noise may have replaced `sample`.
        samples = self.fill_tensor(buffer) if self.is_builtin else Noise.fill_tensor(self, buffer)
        return (images + samples).to(images.dtype)

    # Fills `buffer` with noise from a torch generator, or for None the global one. By default, it seeds `sample`.
    def fill_tensor(self, buffer: Tensor, generator: Any = None) -> Tensor:
        entropy = buffer.new_zeros(4, device="cpu").long().random_(generator=generator).tolist()
        samples = draw_samples(self.sample, tuple(buffer.shape), np.random.default_rng(entropy))
        return buffer.copy_(buffer.new_tensor(samples, device="cpu"))

    @abstractmethod
    def pdf(self, z: ArrayLike) -> FloatArray:
        """Evaluate the probability density function of one coordinate.

        Args:
            z: Values of the noise.

        Returns:
            An array with the shape of `z`.
        """

    @abstractmethod
    def cdf(self, z: ArrayLike) -> FloatArray:
        """Evaluate the cumulative distribution function of one coordinate.

        Args:
            z: Values of the noise.

        Returns:
            An array with the shape of `z`.
        """

    @property
    @abstractmethod
    def kurtosis(self) -> float:
        """The excess kurtosis (Eq. 3), which is 0 for a Gaussian."""

    # The stored form, with the key "kind". Its keys determine run hashes and must not change.
    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self: ...


@dataclass(frozen=True)
class CertifyingNoise(Noise):
    """A noise for which a theorem turns a class probability into a certified radius.

    If a class has probability at least `p` at x, the smoothed classifier predicts it at every x + δ with ‖δ‖ strictly
    below the radius. The radius is 0 where p ≤ ½. If no other class has probability above `rival`, the radius is that
    of the two-class bound, and is 0 where p ≤ rival.

    A subclass defines `sample`, and at least one of `l1_radius`, `l2_radius` and `linf_radius`. The other radii follow
    from the inequalities between norms. A radius method takes an array `p` of probabilities above ½. It may also
    declare the parameter `dim`, and `rival=None` to support the two-class bound. The certificate is only as sound as
    that method.

    Args:
        sigma: The standard deviation σ of each coordinate, in the input's units.
    """

    sigma: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._get_radius_methods():
            raise PaperlibError(f"{type(self).__name__} must define l1_radius, l2_radius or linf_radius")

    def pdf(self, z: ArrayLike) -> FloatArray:
        raise NotImplementedError(f"{type(self).__name__} defines no pdf")

    def cdf(self, z: ArrayLike) -> FloatArray:
        raise NotImplementedError(f"{type(self).__name__} defines no cdf")

    @property
    def kurtosis(self) -> float:
        raise NotImplementedError(f"{type(self).__name__} defines no kurtosis")

    def to_dict(self) -> dict[str, Any]:
        stored = {"kind": self.kind, "sigma": self.sigma}
        return stored if self.is_builtin else stored | {"name": str(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["sigma"])

    def _get_radius_methods(self) -> dict[str, Callable[..., FloatArray]]:
        """Return the unbound radius methods that the subclass defines, by norm."""
        methods = {norm: getattr(type(self), f"{norm}_radius") for norm in NORMS}
        return {norm: method for norm, method in methods.items() if method not in vars(CertifyingNoise).values()}

    @property
    def supports_two_class(self) -> bool:
        """Whether every radius method takes `rival`."""
        return all("rival" in get_parameter_names(method) for method in self._get_radius_methods().values())

    def check_two_class(self) -> None:
        """Raise PaperlibError unless this noise supports the two-class bound."""
        if not self.supports_two_class:
            raise PaperlibError(f"two_class needs a radius method with the parameter rival, which {self} lacks")

    def compute_radii(self, p: ArrayLike, dim: int, rival: ArrayLike | None = None) -> FloatArray:
        """Compute the certified radius in every norm.

        Args:
            p: A lower bound on the probability of the top class.
            dim: The number of coordinates of an input.
            rival: An upper bound on the probability of every other class, for the two-class bound. If None, 1 − `p`.

        Returns:
            The ℓ1, ℓ2 and ℓ∞ radii [3, ...]. A norm with no method of its own gets the largest implied radius.
        """
        if rival is not None:
            self.check_two_class()
        methods = self._get_radius_methods()
        own_radii = {norm: call_radius_method(method, self, p, dim, rival) for norm, method in methods.items()}
        implied_radii = {
            norm: np.max([convert_radii(radii, source, norm, dim) for source, radii in own_radii.items()], axis=0)
            for norm in NORMS
            if norm not in own_radii
        }
        return np.stack([(own_radii | implied_radii)[norm] for norm in NORMS])

    def l1_radius(self, p: ArrayLike, rival: ArrayLike | None = None) -> FloatArray:
        """Compute the certified ℓ1 radius.

        Args:
            p: A lower bound on the probability of the top class.
            rival: An upper bound on the probability of every other class, for the two-class bound. If None, 1 − `p`.

        Returns:
            The radius for each `p`, or 0 where `p` does not exceed `rival`.
        """
        if any("dim" in get_parameter_names(method) for method in self._get_radius_methods().values()):
            raise PaperlibError(f"the ℓ1 radius of {self} depends on dim: call compute_radii(p, dim)")
        return self.compute_radii(p, 1, rival)[0]

    def l2_radius(self, p: ArrayLike, dim: int, rival: ArrayLike | None = None) -> FloatArray:
        """Compute the certified ℓ2 radius.

        Args:
            p: A lower bound on the probability of the top class.
            dim: The number of coordinates of an input.
            rival: An upper bound on the probability of every other class, for the two-class bound. If None, 1 − `p`.

        Returns:
            The radius for each `p`, or 0 where `p` does not exceed `rival`.
        """
        return self.compute_radii(p, dim, rival)[1]

    def linf_radius(self, p: ArrayLike, dim: int, rival: ArrayLike | None = None) -> FloatArray:
        """Compute the certified ℓ∞ radius.

        Args:
            p: A lower bound on the probability of the top class.
            dim: The number of coordinates of an input.
            rival: An upper bound on the probability of every other class, for the two-class bound. If None, 1 − `p`.

        Returns:
            The radius for each `p`, or 0 where `p` does not exceed `rival`.
        """
        return self.compute_radii(p, dim, rival)[2]

    def box_l1_radius(self, p: ArrayLike, caps: ArrayLike, rival: ArrayLike | None = None) -> FloatArray:
        """Compute the certified ℓ1 radius among perturbations with |δ_i| ≤ `caps[..., i]`. It is at least `l1_radius`.

        Args:
            p: A lower bound on the probability of the top class.
            caps: The maximum displacement [..., dim] of each coordinate, at most 1.
            rival: An upper bound on the probability of every other class, for the two-class bound. If None, 1 − `p`.

        Returns:
            The radius for each `p`, or 0 where `p` does not exceed `rival`.
        """
        return self.compute_radii(p, np.shape(caps)[-1], rival)[0]

    def exact_l2_radius(self, p: ArrayLike, dim: int, rival: ArrayLike | None = None) -> FloatArray:
        """Compute the largest known certified ℓ2 radius, which is at least `l2_radius`.

        For uniform noise it is 2λ√dim·(1 − t^(1/dim)), where t is the smallest overlap of the two cubes that preserves
        the prediction. For Gaussian noise, `l2_radius` is already exact.

        Args:
            p: A lower bound on the probability of the top class.
            dim: The number of coordinates of an input.
            rival: An upper bound on the probability of every other class, for the two-class bound. If None, 1 − `p`.

        Returns:
            The radius for each `p`, or 0 where `p` does not exceed `rival`.
        """
        return self.compute_radii(p, dim, rival)[1]


@dataclass(frozen=True)
class Gaussian(CertifyingNoise):
    """Gaussian noise N(0, σ²). Theorem 1 certifies σ·Φ⁻¹(p) in ℓ2, and so in ℓ1, whose ball lies inside.

    Args:
        sigma: The standard deviation σ of each coordinate, in the input's units.
    """

    kind = "gaussian"

    def sample(self, shape: int | tuple[int, ...], seed: SeedLike = None) -> NDArray[np.float32]:
        samples = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
        samples *= self.sigma
        return samples

    def fill_tensor(self, buffer: Tensor, generator: Any = None) -> Tensor:
        return buffer.normal_(0, self.sigma, generator=generator)

    def pdf(self, z: ArrayLike) -> FloatArray:
        return _standard_normal_pdf(_to_float64(z) / self.sigma) / self.sigma

    def cdf(self, z: ArrayLike) -> FloatArray:
        return ndtr(_to_float64(z) / self.sigma)

    @property
    def kurtosis(self) -> float:
        return 0.0

    def l1_radius(self, p: ArrayLike, rival: ArrayLike | None = None) -> FloatArray:
        return self.l2_radius(p, rival=rival)

    def l2_radius(self, p: ArrayLike, dim: int = 1, rival: ArrayLike | None = None) -> FloatArray:
        if rival is None:
            return self.sigma * ndtri(np.maximum(_to_float64(p), 0.5))
        is_certified = _to_float64(p) > _to_float64(rival)
        top_z_score = ndtri(np.where(is_certified, _to_float64(p), 0.5))
        runner_up_z_score = ndtri(np.where(is_certified, _to_float64(rival), 0.5))
        return self.sigma / 2 * (top_z_score - runner_up_z_score)

    def linf_radius(self, p: ArrayLike, dim: int, rival: ArrayLike | None = None) -> FloatArray:
        # Tight: a half-space whose normal is a diagonal changes its class at a corner of the ℓ∞ ball.
        return self.l2_radius(p, dim, rival) / math.sqrt(dim)

    def box_l1_radius(self, p: ArrayLike, caps: ArrayLike, rival: ArrayLike | None = None) -> FloatArray:
        # The prediction is constant while Σ δ_i² is below the squared ℓ2 radius.
        return compute_box_radius(self.l1_radius(p, rival), caps, np.square, np.sqrt)


@dataclass(frozen=True)
class Uniform(CertifyingNoise):
    """Uniform noise U(−λ, λ) with λ = √3·σ. Theorem 2 certifies 2λ(p − ½) in ℓ1, and so that over √dim in ℓ2.

    Args:
        sigma: The standard deviation σ of each coordinate, in the input's units.
    """

    kind = "uniform"

    @property
    def half_width(self) -> float:
        return math.sqrt(3) * self.sigma

    def sample(self, shape: int | tuple[int, ...], seed: SeedLike = None) -> NDArray[np.float32]:
        samples = np.random.default_rng(seed).random(shape, dtype=np.float32)
        samples -= 0.5
        samples *= 2 * self.half_width
        return samples

    def fill_tensor(self, buffer: Tensor, generator: Any = None) -> Tensor:
        return buffer.uniform_(-self.half_width, self.half_width, generator=generator)

    def pdf(self, z: ArrayLike) -> FloatArray:
        return (np.abs(_to_float64(z)) <= self.half_width) / (2 * self.half_width)

    def cdf(self, z: ArrayLike) -> FloatArray:
        return np.clip(0.5 + _to_float64(z) / (2 * self.half_width), 0, 1)

    @property
    def kurtosis(self) -> float:
        return -1.2

    def l1_radius(self, p: ArrayLike, rival: ArrayLike | None = None) -> FloatArray:
        margin = _to_float64(p) - 0.5 if rival is None else (_to_float64(p) - _to_float64(rival)) / 2
        return 2 * self.half_width * np.maximum(margin, 0)

    def l2_radius(self, p: ArrayLike, dim: int, rival: ArrayLike | None = None) -> FloatArray:
        return self.l1_radius(p, rival) / math.sqrt(dim)

    def linf_radius(self, p: ArrayLike, dim: int, rival: ArrayLike | None = None) -> FloatArray:
        # Tight: at a corner of the ℓ∞ ball of radius ε, the cubes' overlap is (1 − ε/2λ)^dim.
        return self._invert_overlap_cost(self._compute_overlap_cost(self.l1_radius(p, rival)) / dim)

    def box_l1_radius(self, p: ArrayLike, caps: ArrayLike, rival: ArrayLike | None = None) -> FloatArray:
        # Voráček and Hein's certificate: the prediction is constant while the two cubes overlap enough.
        return compute_box_radius(self.l1_radius(p, rival), caps, self._compute_overlap_cost, self._invert_overlap_cost)

    def exact_l2_radius(self, p: ArrayLike, dim: int, rival: ArrayLike | None = None) -> FloatArray:
        # The worst perturbation displaces all coordinates equally.
        return math.sqrt(dim) * self.linf_radius(p, dim, rival)

    def _compute_overlap_cost(self, displacement: FloatArray) -> FloatArray:
        """Return −log of the cubes' overlap after a `displacement` below 2λ on one axis. It is additive over axes."""
        return -np.log1p(-displacement / (2 * self.half_width))

    def _invert_overlap_cost(self, cost: FloatArray) -> FloatArray:
        return -2 * self.half_width * np.expm1(-cost)


@dataclass(frozen=True)
class NormalUniform(Noise):
    """The sum of independent Gaussian and uniform noise: the paper's training noise.

    The paper certifies with each of the two noises separately, so their sum has no radius.

    Args:
        sigma_n: The standard deviation of the Gaussian noise.
        sigma_u: The standard deviation of the uniform noise.
    """

    kind = "normal-uniform"
    sigma_n: float
    sigma_u: float

    @property
    def normal(self) -> Gaussian:
        return Gaussian(self.sigma_n)

    @property
    def uniform(self) -> Uniform:
        return Uniform(self.sigma_u)

    @property
    def sigma(self) -> float:
        """The standard deviation of the sum."""
        return math.hypot(self.sigma_n, self.sigma_u)

    def sample(self, shape: int | tuple[int, ...], seed: SeedLike = None) -> NDArray[np.float32]:
        rng = np.random.default_rng(seed)
        samples = self.normal.sample(shape, rng)
        samples += self.uniform.sample(shape, rng)
        return samples

    def fill_tensor(self, buffer: Tensor, generator: Any = None) -> Tensor:
        self.normal.fill_tensor(buffer, generator)
        return buffer.add_(self.uniform.fill_tensor(buffer.new_empty(buffer.shape), generator))

    def _standardize_endpoints(self, z: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return (−|z| ± λ)/σ. In the left tail, the differences in the lemmas have no catastrophic cancellation."""
        left_tail_z = -np.abs(z)
        half_width = self.uniform.half_width
        return (left_tail_z + half_width) / self.sigma_n, (left_tail_z - half_width) / self.sigma_n

    def pdf(self, z: ArrayLike) -> FloatArray:
        """Evaluate the probability density function of one coordinate (Lemma 1).

        Args:
            z: Values of the noise.

        Returns:
            An array with the shape of `z`.
        """
        upper, lower = self._standardize_endpoints(_to_float64(z))
        return (ndtr(upper) - ndtr(lower)) / (2 * self.uniform.half_width)

    def cdf(self, z: ArrayLike) -> FloatArray:
        """Evaluate the cumulative distribution function of one coordinate (Lemma 2).

        Args:
            z: Values of the noise.

        Returns:
            An array with the shape of `z`.
        """
        # Below -37, Φ underflows before φ does. Clamping also avoids ∞·0.
        upper, lower = (np.maximum(endpoint, -37) for endpoint in self._standardize_endpoints(_to_float64(z)))
        integral = upper * ndtr(upper) + _standard_normal_pdf(upper) - lower * ndtr(lower) - _standard_normal_pdf(lower)
        tail = integral * self.sigma_n / (2 * self.uniform.half_width)
        return np.where(_to_float64(z) <= 0, tail, 1 - tail)

    @property
    def kurtosis(self) -> float:
        """The excess kurtosis (Lemma 3), with the variance σ² + λ²/3 where the paper prints σ² + λ²/2."""
        return -1.2 * (self.sigma_u / self.sigma) ** 4

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "sigma_n": self.sigma_n, "sigma_u": self.sigma_u}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["sigma_n"], stored["sigma_u"])


@dataclass(frozen=True)
class StoredNoise(CertifyingNoise):
    """The description of a user's noise in a file. Its class is never imported, since that would run code."""

    name: str

    def __post_init__(self) -> None:
        check_positive("sigma", self.sigma)

    def __str__(self) -> str:
        return self.name

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        noise = cls(stored["sigma"], sanitize_text(stored["name"]))
        object.__setattr__(noise, "kind", stored["kind"])
        return noise

    def sample(self, shape: int | tuple[int, ...], seed: SeedLike = None) -> NDArray[np.float32]:
        raise self._create_unavailable_error()

    def _get_radius_methods(self) -> dict[str, Callable[..., FloatArray]]:
        raise self._create_unavailable_error()

    def _create_unavailable_error(self) -> PaperlibError:
        return PaperlibError(f"{self} was read from a file, which has no code: use an instance of {self.kind} instead")


# A noise's index in this dict identifies its random stream, so append new noises at the end.
KINDS: dict[str, Any] = {noise.kind: noise for noise in (Gaussian, Uniform, NormalUniform)}


def deserialize_noise(stored: dict[str, Any]) -> Noise:
    """Return the noise whose `to_dict` is `stored`, or a `StoredNoise` in place of a user's noise."""
    return KINDS.get(stored["kind"], StoredNoise).from_dict(stored)
