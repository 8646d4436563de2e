"""Figures as the papers print them, for comparison. None of them was measured here."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from paperlib.smoothing.losses import NoisyLoss
from paperlib.smoothing.noise import Gaussian, Noise, NormalUniform, Uniform

_SMOOTHING_SOURCES = ("Nandi et al. 2023 supplement", "Nandi et al. 2023 main paper")
_NOISE_TYPES = {"gaussian": Gaussian, "uniform": Uniform}


@cache
def read_published_entries() -> list[dict[str, str]]:
    """Read published.csv, which has one entry for each figure."""
    return list(csv.DictReader(files("paperbook").joinpath("published.csv").read_text("utf-8").splitlines()))


def get_published_table(source: str, table: str, training: str | None = None) -> dict[str, dict[str, float]]:
    """Return one table's metrics, keyed by the training label or, for one `training` label, by the evaluation label."""
    rows: dict[str, dict[str, float]] = defaultdict(dict)
    for entry in read_published_entries():
        if (entry["source"], entry["table"]) == (source, table) and training in (None, entry["training"]):
            rows[entry["evaluation" if training else "training"]][entry["metric"]] = float(entry["value"])
    return dict(rows)


def find_published_row(table: str, loss: NoisyLoss, noises: Sequence[Noise]) -> dict[str, float] | None:
    """Return the smoothing paper's figures for this training `loss` and these certifying `noises`, or None."""
    regularizer = loss.name if loss.beta else None
    beta = None if regularizer == "consistency" else loss.beta
    metrics = {
        entry["metric"]: float(entry["value"])
        for entry in read_published_entries()
        if entry["source"] in _SMOOTHING_SOURCES
        and entry["table"] == table
        and _parse_training(entry["training"]) == (loss.noise, regularizer, beta)
        and [_parse_noise(label) for label in entry["evaluation"].split(" + ")] == list(noises)
    }
    return metrics or None


def _parse_noise(label: str) -> Noise:
    """Parse a label such as "gaussian 0.25"."""
    kind, sigma = label.split()
    return _NOISE_TYPES[kind](float(sigma))


def _parse_training(label: str) -> tuple[Noise, str | None, float | None]:
    """Parse a label such as "NU(0.50 0.433) R_S beta=3" into its noise, regularizer and β.

    The regularizer is None at β = 0. The labels give no β for the consistency baseline, so that is None.
    """
    if "+consistency" in label:
        return _parse_noise(label.replace("+consistency", "")), "consistency", None
    if not label.startswith("NU("):
        return _parse_noise(label), None, 0
    sigmas, _, suffix = label.removeprefix("NU(").partition(")")
    regularizer, _, beta_text = suffix.strip().partition(" beta=")
    beta = float(beta_text or 0)
    return NormalUniform(*map(float, sigmas.split())), regularizer if beta else None, beta
