"""The default noise levels and losses of the smoothing paper."""

from dataclasses import dataclass
from typing import Self

from paperlib.errors import PaperlibError
from paperlib.models.loading import ModelSpec
from paperlib.smoothing.losses import NoisyLoss, get_default_beta
from paperlib.smoothing.noise import KINDS, Gaussian, Noise, NormalUniform, Uniform, deserialize_noise
from paperlib.smoothing.radius_loss import RADIUS_LOSS_NAME, RadiusLoss
from paperlib.utils.validation import check_choice, check_positive


@dataclass(frozen=True)
class NoiseLevels:
    """The standard deviations of an experiment's training and certification noises. The defaults are Table 1's."""

    sigma_n: float = 0.5
    sigma_u: float = 0.433
    cert_sigma_n: float = 0.6
    cert_sigma_u: float = 0.65

    @classmethod
    def from_sigma_n(
        cls,
        sigma_n: float,
        like: "NoiseLevels | None" = None,
        *,
        sigma_u: float | None = None,
        cert_sigma_n: float | None = None,
        cert_sigma_u: float | None = None,
    ) -> Self:
        """Return levels in which each unset σ has the ratio to `sigma_n` that it has in `like`, or in Table 1."""
        like = like or cls()
        factor = check_positive("sigma_n", sigma_n) / like.sigma_n

        def resolve_sigma(name: str, value: float | None, reference: float) -> float:
            if value is not None:
                return check_positive(name, value)
            # Rounding gives a scaled σ the same run hash as that σ typed by hand.
            return float(f"{reference * factor:.12g}")

        return cls(
            resolve_sigma("sigma_n", None, like.sigma_n),
            resolve_sigma("sigma_u", sigma_u, like.sigma_u),
            resolve_sigma("cert_sigma_n", cert_sigma_n, like.cert_sigma_n),
            resolve_sigma("cert_sigma_u", cert_sigma_u, like.cert_sigma_u),
        )

    @property
    def training(self) -> NormalUniform:
        return NormalUniform(self.sigma_n, self.sigma_u)

    @property
    def certifying(self) -> tuple[Gaussian, Uniform]:
        return Gaussian(self.cert_sigma_n), Uniform(self.cert_sigma_u)


def resolve_loss(
    noise_kind: str, sigma_n: float | None, sigma_u: float | None, name: str | None, beta: float | None
) -> NoisyLoss | RadiusLoss:
    """Return the training loss, with a default for each argument that is None."""
    if name == RADIUS_LOSS_NAME:
        if noise_kind != NormalUniform.kind:
            raise PaperlibError(f"the loss {RADIUS_LOSS_NAME} trains under both noises, so it takes no --noise")
        gaussian = Gaussian(NoiseLevels.cert_sigma_n if sigma_n is None else sigma_n)
        training_sigma_n = gaussian.sigma / NoiseLevels.cert_sigma_n * NoiseLevels.sigma_n
        levels = NoiseLevels.from_sigma_n(training_sigma_n, cert_sigma_u=sigma_u)
        return RadiusLoss(gaussian, Uniform(levels.cert_sigma_u), RadiusLoss.beta if beta is None else beta)
    noise = _resolve_training_noise(check_choice("noise", noise_kind, KINDS), sigma_n, sigma_u)
    name = name or ("R_S" if noise_kind == NormalUniform.kind else "augmentation")
    return NoisyLoss(noise, name, get_default_beta(name, noise) if beta is None else beta)


def _resolve_training_noise(kind: str, sigma_n: float | None, sigma_u: float | None) -> Noise:
    default_sigma = NoiseLevels.sigma_n
    if kind == Gaussian.kind:
        if sigma_u is not None:
            raise PaperlibError(f"{kind} noise takes only --sigma-n, got --sigma-u {sigma_u}")
        return Gaussian(default_sigma if sigma_n is None else sigma_n)
    if kind == NormalUniform.kind:
        return NoiseLevels.from_sigma_n(default_sigma if sigma_n is None else sigma_n, sigma_u=sigma_u).training
    if sigma_n is not None:
        raise PaperlibError(f"{kind} noise takes only --sigma-u, got --sigma-n {sigma_n}")
    return KINDS[kind](default_sigma if sigma_u is None else sigma_u)


def resolve_noises(model_spec: ModelSpec, gaussian: float | None, uniform: float | None) -> tuple[Noise, ...]:
    """Return the certification noises with these σ. With neither, derive them from the model's training noise."""
    noises: list[Noise] = []
    if gaussian is not None:
        noises.append(Gaussian(gaussian))
    if uniform is not None:
        noises.append(Uniform(uniform))
    if noises:
        return tuple(noises)
    loss = model_spec.model.card.get("loss", {})
    if "noises" in loss:
        return tuple(map(deserialize_noise, loss["noises"]))
    if "noise" not in loss:
        raise PaperlibError(f"{model_spec.name} does not record its training noise: give --gaussian, --uniform or both")
    noise = deserialize_noise(loss["noise"])
    return NoiseLevels.from_sigma_n(noise.sigma_n).certifying if isinstance(noise, NormalUniform) else (noise,)
