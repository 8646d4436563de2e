"""The book's experiments on real features, shared by their pages and by `paperlib reproduce`."""

from collections.abc import Callable, Iterable
from functools import partial

from paperlib.jobs.attack import AttackJob, AttackResult, measure_validation_and_test
from paperlib.jobs.encoder_recipes import ENCODERS
from paperlib.utils.validation import check_non_negative, check_positive

PAPER_TAUS = (3.0, 2.0)
# What the paper's self-supervised encoder abstains on at those two τ, with σ = 0. Its supervised one prints 0.0% twice.
PAPER_ABSTENTION = (0.022, 0.287)
SIGMA_RATIOS = (0.0, 0.9, 1.0)
DIMENSIONS = (1, 2, 4, 8, 16, 32)


def find_matched_taus(job: AttackJob, encoder: str, rates: Iterable[float] = PAPER_ABSTENTION) -> list[float]:
    """Return the τ, to three digits, that gives each abstention rate on the validation points at σ = 0."""
    validation = job.measure_tradeoff(encoder, split="validation").tradeoff
    return [float(f"{validation.tau_for_abstention(rate):.3g}") for rate in rates]


def compute_sigmas(tau: float, ratios: Iterable[float] = SIGMA_RATIOS) -> list[float]:
    """Return σ = ratio · τ for each ratio. Rounding gives a product the same run as the literal value."""
    return [float(f"{check_positive('tau', tau) * check_non_negative('a ratio', ratio):.12g}") for ratio in ratios]


def measure_by_dimension(
    job: AttackJob, encoder: str, dimensions: Iterable[int] = DIMENSIONS, sigma: float = 0.0, images: int = 1000
) -> dict[int, AttackResult]:
    """Measure the attack for each dimension of the adversary's subspace."""
    return {n3: job.measure_tradeoff(encoder, sigma, n3, images=images) for n3 in dimensions}


def _measure_table_1(job: AttackJob, encoder: str) -> object:
    taus = [*PAPER_TAUS, *find_matched_taus(job, encoder)]
    return job.measure_probe(encoder), [
        job.measure_tradeoff(encoder, sigma) for tau in taus for sigma in compute_sigmas(tau)
    ]


def book_experiments() -> dict[str, Callable[[AttackJob], object]]:
    """Return each experiment for each encoder, keyed by a description."""
    experiments: dict[str, Callable[..., object]] = {
        "Table 1 and Figure 5": _measure_table_1,
        "the subspace's dimension": measure_by_dimension,
        "the learned threshold": measure_validation_and_test,
    }
    return {
        f"{name}, {encoder}": partial(experiment, encoder=encoder)
        for encoder in ENCODERS
        for name, experiment in experiments.items()
    }
