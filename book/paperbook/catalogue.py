"""Every run that the smoothing paper's pages need, and the models among them that ship."""

from paperbook.flagships import FLAGSHIPS
from paperbook.table_runs import RowSpec
from paperbook.tables import (
    BETAS,
    HEADLINES,
    HIGH_NOISE_LEVELS,
    KEY_BETAS,
    KURTOSES,
    TableBuilder,
    TableRows,
    build_full_budget_rows,
    build_kurtosis_pair,
    build_stopping_rows,
    convert_to_prediction,
    create_noise_with_kurtosis,
)
from paperlib.jobs.defaults import NoiseLevels
from paperlib.jobs.training import TrainingJob
from paperlib.training.config import PROFILES, Profile


def build_book_tables(builder: TableBuilder) -> list[TableRows]:
    """Build Table 1, Table 2 at two noise levels, Table 3, and Table 4 at two noise levels."""
    sweep = [create_noise_with_kurtosis(kurtosis, HIGH_NOISE_LEVELS.training.sigma) for kurtosis in KURTOSES]
    return [
        builder.build_table_1(NoiseLevels(), BETAS),
        *(builder.build_table_2(sigmas) for sigmas in (NoiseLevels(), HIGH_NOISE_LEVELS)),
        builder.build_table_3(HIGH_NOISE_LEVELS, build_kurtosis_pair(HIGH_NOISE_LEVELS) + sweep),
        *(builder.build_table_4(sigma) for sigma in (0.25, 0.5)),
    ]


def book_rows(profile: Profile) -> list[RowSpec]:
    """List every run that the book shows or the manual quotes. The committed runs are those of the `gpu` profile.

    The pages about the certifier itself use the `laptop` network, which a reader can certify again on a CPU.
    """
    rows = []
    example_profile = profile
    if profile.name == "gpu":
        example_profile = (
            PROFILES["laptop"]
            .replace(n=profile.n, image_count=profile.image_count)
            .replace_recipe(steps=profile.recipe.steps)
        )
        rows += [flagship.build_row(profile) for flagship in FLAGSHIPS.values()]
        rows += FLAGSHIPS["cifar10-nu-1.00"].build_sigma_sweep(profile).values()
    unregularized, regularized = build_full_budget_rows(example_profile, NoiseLevels(), KEY_BETAS)
    rows += [unregularized, regularized, convert_to_prediction(regularized), *build_stopping_rows(example_profile)]
    rows += build_full_budget_rows(
        example_profile.replace(n=min(example_profile.n, 10_000)), NoiseLevels(), (3,), early_stop=False
    )
    builder = TableBuilder.from_profile(profile)
    for table in [*build_book_tables(builder), builder.build_control(NoiseLevels()), builder.build_headline(HEADLINES)]:
        rows += [row for seeds in table.values() for row in seeds]
    return list(dict.fromkeys(rows))


def list_pretrained_jobs() -> dict[str, TrainingJob]:
    """Return the job that trained each classifier in `paperlib/weights`."""
    rows = {name: flagship.build_row(PROFILES["gpu"]) for name, flagship in FLAGSHIPS.items()}
    for prefix, profile in [("cifar10-nu-0.50", "laptop"), ("cifar10-table-1", "gpu")]:
        for beta, row in zip(
            KEY_BETAS, build_full_budget_rows(PROFILES[profile], NoiseLevels(), KEY_BETAS), strict=True
        ):
            rows[f"{prefix}-beta{beta}"] = row
    return {name: row.training for name, row in rows.items()}
