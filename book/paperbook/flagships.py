"""The two models that are trained for the largest radii, and the runs that measure them."""

from dataclasses import dataclass, replace

from paperbook.table_runs import RowSpec
from paperbook.tables import HIGH_NOISE_LEVELS
from paperlib.jobs.certification_config import CertificationConfig
from paperlib.jobs.defaults import NoiseLevels
from paperlib.jobs.training import TrainingJob
from paperlib.smoothing.noise import Gaussian, Uniform
from paperlib.smoothing.radius_loss import RadiusLoss
from paperlib.training.config import Profile

SWEEP_SIGMAS = (0.5, 0.8, 1.16, 1.5)


@dataclass(frozen=True)
class Flagship:
    """`sigmas` gives the noises that train and certify it. A larger `beta` trades accuracy for ℓ2 radius."""

    sigmas: NoiseLevels
    beta: float
    epochs: int
    image_count: int  # It is certified on this many test images, from the first on.

    def build_row(self, profile: Profile) -> RowSpec:
        """Build the row that trains with `profile`'s optimizer and certifies the first `image_count` test images.

        A trial with a smaller `profile.image_count` certifies proportionally fewer.
        """
        settings = profile.replace(image_count=min(20 * profile.image_count, 10_000)).replace_recipe(
            architecture="interval-resnet",
            epochs=self.epochs,
            learning_rate=0.02,
            warmup_fraction=0.3,
            max_translation=3,
        )
        noises = self.sigmas.certifying
        certification = CertificationConfig(
            settings, noises, skip_misclassified=True, image_limit=self.image_count * settings.image_count // 10_000
        )
        return RowSpec(TrainingJob(settings, RadiusLoss(*noises, self.beta)), certification)

    def build_sigma_sweep(self, profile: Profile) -> dict[float, RowSpec]:
        """Build rows that certify the same weights on validation images, per noise, at each of `SWEEP_SIGMAS`."""
        row = self.build_row(profile)
        settings = profile.replace(n=min(profile.n, 300), image_count=min(profile.image_count, 200))
        certification = replace(
            row.certification, profile=settings, split="validation", joint_stopping=False, image_limit=None
        )
        return {
            sigma: replace(row, certification=replace(certification, noises=(Gaussian(sigma), Uniform(sigma))))
            for sigma in SWEEP_SIGMAS
        }


FLAGSHIPS = {
    "cifar10-nu-0.50": Flagship(NoiseLevels(), beta=0.4, epochs=160, image_count=5000),
    "cifar10-nu-1.00": Flagship(HIGH_NOISE_LEVELS, beta=1, epochs=160, image_count=7500),
}
