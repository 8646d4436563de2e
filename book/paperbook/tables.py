"""The settings of the book's tables, shared by their pages and by `paperlib reproduce`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from paperbook.table_runs import RowSpec
from paperlib.errors import PaperlibError
from paperlib.jobs.certification_config import CertificationConfig
from paperlib.jobs.defaults import NoiseLevels
from paperlib.jobs.training import TrainingJob
from paperlib.smoothing.losses import NoisyLoss, get_default_beta
from paperlib.smoothing.noise import Gaussian, Noise, NormalUniform, Uniform
from paperlib.training.config import Profile
from paperlib.utils.validation import check_int

TableRows = dict[NoisyLoss, list[RowSpec]]  # A table: for each way to train, one row per seed.

LAPTOP_RERUN_EPOCHS = 40  # Two rows then take about half an hour of two cores without bf16.
LAPTOP_TABLE_N = 10_000
LAPTOP_TABLE_SAMPLE_COST = 1.5  # Chosen on validation votes. It halves the passes at this n, for 3% of the ACR.
BETAS = (0, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 20, 24)
KEY_BETAS = (0, 3)
KURTOSES = (0, -0.39, -0.8, -1.2)
REGULARIZERS = ("R_N", "R_U", "R_S")
BASELINES = ("gaussian", "consistency", "uniform")


HIGH_NOISE_LEVELS = NoiseLevels(1.0, 0.866, 1.0, 1.16)
HEADLINES = {  # The main paper's rows, each with its β.
    NoiseLevels(0.2, 0.17, 0.3, 0.25): 4,
    NoiseLevels(0.3, 0.26, 0.4, 0.35): 2,
    NoiseLevels(0.4, 0.346, 0.5, 0.5): 3,
    NoiseLevels(): 3,
    NoiseLevels(0.6, 0.52, 0.6, 0.7): 4,
    NoiseLevels(0.75, 0.65, 0.75, 0.9): 3,
    HIGH_NOISE_LEVELS: 2,
}


@dataclass(frozen=True)
class TableBuilder:
    """What all rows of a table share. The key comparisons use `seeds` seeds from `seed` on, and the rest one."""

    profile: Profile
    alpha: float = 0.001
    early_stop: bool = True
    seed: int = 0
    seeds: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", check_int("seed", self.seed, minimum=0))
        object.__setattr__(self, "seeds", check_int("seeds", self.seeds, maximum=100))

    @classmethod
    def from_profile(cls, profile: Profile, n: int | None = None, images: int | None = None, **settings: Any) -> Self:
        """Create a builder whose rows train from random weights. The `laptop` profile caps n by default."""
        if profile.name == "laptop":
            profile = profile.replace(n=min(profile.n, LAPTOP_TABLE_N))
        return cls(profile.replace(n=n, image_count=images), **settings)

    def build_rows(
        self, loss: NoisyLoss, noises: tuple[Noise, ...], all_seeds: bool = False, joint_stopping: bool = True
    ) -> TableRows:
        """Build the rows for `loss`, certified under `noises`: one per seed if `all_seeds`, and otherwise one."""
        is_capped = self.profile.name == "laptop" and self.early_stop and self.profile.n <= LAPTOP_TABLE_N
        certification = CertificationConfig(
            self.profile,
            noises,
            alpha=self.alpha,
            early_stop=self.early_stop,
            sample_cost=LAPTOP_TABLE_SAMPLE_COST if is_capped else CertificationConfig.sample_cost,
            joint_stopping=joint_stopping,
            skip_misclassified=True,
        )
        seed_count = self.seeds if all_seeds else 1
        return {
            loss: [
                RowSpec(TrainingJob(self.profile, loss, seed), replace(certification, seed=seed))
                for seed in range(self.seed, self.seed + seed_count)
            ]
        }

    def build_table_1(self, sigmas: NoiseLevels, betas: Iterable[float]) -> TableRows:
        """Build rows for R_S at each β."""
        losses = [NoisyLoss(sigmas.training, "R_S", beta) for beta in betas]
        return _merge_tables(self.build_rows(loss, sigmas.certifying, loss.beta in KEY_BETAS) for loss in losses)

    def build_table_2(self, sigmas: NoiseLevels, regularisers: Iterable[str] = REGULARIZERS) -> TableRows:
        """Build rows for one KL term or both, at the paper's weights for this level of noise."""
        betas = {"R_N": 6, "R_U": 6, "R_S": 4 if sigmas.sigma_n >= HIGH_NOISE_LEVELS.sigma_n else 3}
        losses = [NoisyLoss(sigmas.training, name, betas[name]) for name in regularisers]
        return _merge_tables(self.build_rows(loss, sigmas.certifying, all_seeds=True) for loss in losses)

    def build_table_3(self, sigmas: NoiseLevels, noises: Iterable[Noise]) -> TableRows:
        """Build rows without a regularizer, under each training noise."""
        return _merge_tables(self.build_rows(NoisyLoss(noise), sigmas.certifying, all_seeds=True) for noise in noises)

    def build_control(self, sigmas: NoiseLevels, beta: float = 3) -> TableRows:
        """Build rows for R_S, and for R_S with Gaussian noise of equal variance instead of Normal-Uniform noise."""
        losses = [NoisyLoss(sigmas.training, name, beta) for name in ("R_S", "R_S-gaussian")]
        return _merge_tables(self.build_rows(loss, sigmas.certifying, all_seeds=True) for loss in losses)

    def build_table_4(self, sigma: float, baselines: Iterable[str] = BASELINES) -> TableRows:
        """Build the baselines' rows. Each component stops independently, so one run serves all three certifiers."""
        gaussian = Gaussian(sigma)
        uniform = Uniform(sigma)
        losses = {
            "gaussian": NoisyLoss(gaussian),
            "consistency": NoisyLoss(gaussian, "consistency", get_default_beta("consistency", gaussian)),
            "uniform": NoisyLoss(uniform),
        }
        return _merge_tables(
            self.build_rows(losses[name], (gaussian, uniform), all_seeds=True, joint_stopping=False)
            for name in baselines
        )

    def build_headline(self, levels: Mapping[NoiseLevels, float]) -> TableRows:
        """Build rows for R_S at each level of noise, with that level's β."""
        losses = {sigmas: NoisyLoss(sigmas.training, "R_S", beta) for sigmas, beta in levels.items()}
        return _merge_tables(
            self.build_rows(loss, sigmas.certifying, all_seeds=True) for sigmas, loss in losses.items()
        )


def _merge_tables(tables: Iterable[TableRows]) -> TableRows:
    return {loss: rows for table in tables for loss, rows in table.items()}


def resolve_headline_level(
    sigma_n: float, beta: float | None = None, **overrides: float | None
) -> dict[NoiseLevels, float]:
    """Return the noise levels and β for `sigma_n`. Unset values follow the headline row with the nearest `sigma_n`."""
    nearest = min(HEADLINES, key=lambda row: abs(row.sigma_n - sigma_n))
    return {NoiseLevels.from_sigma_n(sigma_n, nearest, **overrides): HEADLINES[nearest] if beta is None else beta}


def build_kurtosis_pair(sigmas: NoiseLevels) -> list[Noise]:
    """Build Table 3's training noises. The second has a third more `sigma_u`, and so a larger variance."""
    return [sigmas.training, NormalUniform(sigmas.sigma_n, float(f"{sigmas.sigma_u * 4 / 3:.4g}"))]


def create_noise_with_kurtosis(kurtosis: float, sigma: float) -> Noise:
    """Create the noise with this excess kurtosis and standard deviation, to four digits (Lemma 3, inverted)."""
    if not -1.2 <= kurtosis <= 0:
        raise PaperlibError(f"kurtosis must lie between -1.2 and 0, got {kurtosis:g}")
    uniform_fraction = math.sqrt(kurtosis / -1.2)  # Of the variance.
    sigma_n = float(f"{sigma * math.sqrt(1 - uniform_fraction):.4g}")
    sigma_u = float(f"{sigma * math.sqrt(uniform_fraction):.4g}")
    if sigma_n and sigma_u:
        return NormalUniform(sigma_n, sigma_u)
    return Gaussian(sigma_n) if sigma_n else Uniform(sigma_u)


def build_full_budget_rows(
    profile: Profile, sigmas: NoiseLevels, betas: Iterable[float], early_stop: bool = True
) -> list[RowSpec]:
    """Build rows for Table 1's setting at the profile's full n, with every image certified."""
    certification = CertificationConfig(profile, sigmas.certifying, early_stop=early_stop)
    return [RowSpec(TrainingJob(profile, NoisyLoss(sigmas.training, "R_S", beta)), certification) for beta in betas]


def convert_to_prediction(row: RowSpec) -> RowSpec:
    """Return a row that runs `predict` with the same model and noises."""
    profile = row.certification.profile
    return replace(
        row,
        certification=replace(row.certification, stage="predict", profile=profile.replace(n=min(profile.n, 10_000))),
    )


def build_stopping_rows(profile: Profile) -> list[RowSpec]:
    """Build a validation run for designing the stopping rule, then the test run without the rule and with it.

    The fixed budget costs seven times as much, so it covers only the first 200 of the other run's images.
    """
    [validation] = build_full_budget_rows(
        profile.replace(n=min(profile.n, 20_000)), NoiseLevels(), (3,), early_stop=False
    )
    if holdout_count := profile.recipe.holdout_count:  # The paper's recipe holds out nothing.
        validation_profile = validation.certification.profile.replace(
            image_count=min(profile.image_count, holdout_count)
        )
        validation = replace(
            validation, certification=replace(validation.certification, profile=validation_profile, split="validation")
        )
    [early] = build_full_budget_rows(profile, NoiseLevels(), (3,))
    fixed = replace(
        early, certification=replace(early.certification, early_stop=False, image_limit=min(profile.image_count, 200))
    )
    return [validation, fixed, early]
