"""The settings of a certification or prediction, which are its identity in the run store."""

from dataclasses import dataclass

from paperlib.data.dataset import EVALUATION_SPLITS
from paperlib.data.source import DataSource
from paperlib.errors import PaperlibError
from paperlib.inference.devices import DTYPES
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.smoothing.noise import Noise
from paperlib.smoothing.norms import NORMS
from paperlib.smoothing.stopping import MaxRadiusRule, PredictionRule, RadiusListRule, StoppingRule
from paperlib.storage.hashing import Config
from paperlib.storage.run_store import METHODS
from paperlib.training.config import Profile
from paperlib.utils.rng import Purpose, derive_seed
from paperlib.utils.typing import IntArray
from paperlib.utils.validation import check_choice, check_int


@dataclass(frozen=True)
class CertificationConfig:
    """Certifying or predicting on evenly spaced images. With no `seed`, one is drawn and recorded."""

    profile: Profile
    noises: tuple[Noise, ...]
    stage: str = "certify"
    split: str = "test"
    n0: int = 100
    alpha: float = 0.001
    seed: int | None = 0
    early_stop: bool = True
    image_limit: int | None = None  # Only this many of the evenly spaced images, from the start.
    # These three configure MaxRadiusRule. With `skip_misclassified`, it receives the true labels.
    sample_cost: float = MaxRadiusRule.sample_cost
    joint_stopping: bool = True
    skip_misclassified: bool = False
    radii: tuple[float, ...] = ()  # If set, RadiusListRule decides only these radii, in `norm`.
    norm: str = "l2"

    def __post_init__(self) -> None:
        check_choice("stage", self.stage, ("certify", "predict"))
        check_choice("split", self.split, EVALUATION_SPLITS)
        check_choice("norm", self.norm, NORMS)
        object.__setattr__(self, "radii", tuple(sorted(set(self.radii))))
        if self.radii and not self.early_stop:
            raise PaperlibError("radii stops each image early, so it needs early_stop=True, got False")
        if self.seed is not None:
            object.__setattr__(self, "seed", check_int("seed", self.seed, minimum=0))
        if self.image_limit is not None:
            check_int("first", self.image_limit, maximum=self.profile.image_count)
        if self.profile.precision is not None:
            check_choice("precision", self.profile.precision, ["auto", *DTYPES])
        self.create_rule()  # Invalid settings fail here, before any training.

    def __str__(self) -> str:
        return f"{self.stage} {' + '.join(map(str, self.noises))} n={self.profile.n}"

    @property
    def image_count(self) -> int:
        return self.image_limit or self.profile.image_count

    @property
    def noise_seed(self) -> int | None:
        """The seed of the noise. The validation split has its own, so that tuning never sees the test images' noise."""
        if self.split == "validation" and self.seed is not None:
            return derive_seed(self.seed, Purpose.VALIDATION)
        return self.seed

    def check_options(self, options: CertificateOptions) -> None:
        """Raise PaperlibError if the stopping rule decides radii that `options` would change."""
        if self.radii and options.enabled_names:
            raise PaperlibError(
                f"radii decides the plain certificate, so it cannot be combined with {options.enabled_names[0]}"
            )

    def create_rule(self, true_labels: IntArray | None = None) -> StoppingRule:
        """Return the stopping rule. `true_labels` are used only with `skip_misclassified`."""
        if self.stage == "predict":
            return PredictionRule(self.profile.n, self.alpha, self.early_stop)
        if not self.skip_misclassified:
            true_labels = None
        if self.radii:
            return RadiusListRule(
                self.radii, self.norm, self.profile.n, self.n0, self.alpha, len(self.noises), true_labels
            )
        return MaxRadiusRule(
            self.profile.n,
            self.n0,
            self.alpha,
            len(self.noises),
            self.early_stop,
            self.joint_stopping,
            self.sample_cost,
            true_labels=true_labels,
        )

    def build_config(self, weights_hash: str, source: DataSource) -> Config:
        """Return the run's identity. The keys, and the values at which some are omitted, must not change."""
        schedule = self.create_rule().schedule
        config: Config = {
            "stage": self.stage,
            "method": METHODS[self.stage],
            "weights": weights_hash,
            "data": source.to_dict(),
            "split": self.split,
            "held_out": self.profile.recipe.holdout_count if self.split == "validation" else None,
            "images": self.profile.image_count,
            "noises": [noise.to_dict() for noise in self.noises],
            "n": self.profile.n,
            "n0": schedule.n0,
            "alpha": float(self.alpha),
            "early_stop": bool(self.early_stop),
            "seed": self.seed,
            # "auto" stays unresolved, so that any machine finds the run. The evidence has the real precision.
            "precision": self.profile.precision,
        }
        if schedule.thresholds:  # The version of MaxRadiusRule's interim analyses. Increment it when they change.
            config["stopping"] = 2
        if self.sample_cost != 0.16:
            config["price"] = self.sample_cost
        if not self.joint_stopping:
            config["together"] = False
        if self.skip_misclassified:
            config["scoring"] = True
        if self.radii:
            config |= {"radii": list(self.radii), "norm": self.norm}
        if self.image_count < self.profile.image_count:
            config["first"] = self.image_limit
        return config
