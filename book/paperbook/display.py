"""A table of the smoothing paper as its page shows it: measured beside published, with verdicts."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from IPython.display import display

from paperbook import pages
from paperbook.comparisons import METRICS, RunSample, estimate_contrast
from paperbook.published import find_published_row
from paperbook.table_markup import ResultRow, format_result_table
from paperbook.table_runs import TableRuns
from paperbook.tables import LAPTOP_RERUN_EPOCHS, TableRows
from paperlib.errors import PaperlibError
from paperlib.inference.devices import DeviceLike, resolve_device
from paperlib.jobs.results import CertificationResult
from paperlib.jobs.training import TrainingJob
from paperlib.smoothing.losses import NoisyLoss
from paperlib.training.config import Profile, get_profile
from paperlib.utils.stats import HOLDS, Estimate

_COLUMNS = ("accuracy", "l1", "l2")


def format_loss_name(loss: NoisyLoss) -> str:
    return str(loss).replace("NormalUniform", "NU")


class Table:
    """`rows` measured on one copy of the data. `title` names the paper's table, such as "Table 1"."""

    def __init__(self, title: str, rows: TableRows, data: str | Path | None = None, device: DeviceLike = None) -> None:
        self.title = title
        self.rows = rows
        self.omitted: list[NoisyLoss] = []  # Rows of the complete table that are not stored.
        self.runs = TableRuns([row for seeds in rows.values() for row in seeds], data, device=device)
        self._samples: dict[tuple[NoisyLoss, str | None], list[RunSample]] = {}

    @classmethod
    def select(
        cls,
        title: str,
        build_rows: Callable[[Profile, bool], TableRows],
        profile: str | None,
        data: str | Path | None,
        device: DeviceLike,
    ) -> Self:
        """Choose what a page shows. `build_rows(profile, complete)` gives the complete table, or only its key rows.

        If the key rows are stored, the page shows every stored row. Otherwise it computes only the key rows, so that no
        rerun takes hours. With no `profile`, that is `gpu` if its runs are stored or the device is CUDA, and otherwise
        `laptop`. If `laptop` rows need training, all of them train for `LAPTOP_RERUN_EPOCHS`.
        """
        for name in ["gpu", "laptop"] if profile is None else [profile]:
            settings = get_profile(name)
            table = cls(title, build_rows(settings, False), data, device)
            if not table.runs.list_missing_jobs():
                complete = cls(title, build_rows(settings, True), data, device)
                missing = complete.runs.list_missing_rows()
                stored = {loss: rows for loss, rows in complete.rows.items() if set(rows).isdisjoint(missing)}
                table = cls(title, stored, data, device)
                table.omitted = [loss for loss in complete.rows if loss not in stored]
                return table
            if resolve_device(device).type == "cuda":
                break
        if name == "laptop" and any(isinstance(job, TrainingJob) for job in table.runs.list_missing_jobs()):
            return cls(title, build_rows(settings.replace_recipe(epochs=LAPTOP_RERUN_EPOCHS), False), data, device)
        return table

    @cached_property
    def results(self) -> dict[NoisyLoss, list[CertificationResult]]:
        """The result of each seed of each row, checked against the row's loss and noises."""
        results = dict(zip(self.runs.rows, self.runs.compute_results(), strict=True))
        for row, result in results.items():
            stored_loss = result.run.metadata["model"]["loss"]
            stored_noises = tuple(component.noise for component in result.evidence.components)
            if (stored_loss, stored_noises) != (row.training.loss.to_dict(), row.certification.noises):
                raise PaperlibError(f"{result.run.directory} is not the run for {row.training}")
        return {loss: [results[row] for row in seeds] for loss, seeds in self.rows.items()}

    def __getitem__(self, loss: NoisyLoss) -> list[RunSample]:
        return self.samples(loss)

    def samples(self, loss: NoisyLoss, component: str | None = None) -> list[RunSample]:
        """Return one sample per seed. Every call returns the same objects, so their estimates are cached."""
        if (loss, component) not in self._samples:
            self._samples[loss, component] = [
                RunSample(result.evidence, result.true_labels, component) for result in self.results[loss]
            ]
        return list(self._samples[loss, component])

    def get_published_row(self, loss: NoisyLoss, component: str | None = None) -> dict[str, float] | None:
        """Return the paper's figures, or None unless the row has the paper's data set and σ values."""
        if self.runs.dataset.source.builtin_name != "cifar10":
            return None
        noises = [noise for noise in self.rows[loss][0].certification.noises if component in (None, noise.kind)]
        return find_published_row(self.title, loss, noises)

    @property
    def caption(self) -> str:
        results = [result for seeds in self.results.values() for result in seeds]
        return "\n".join(dict.fromkeys(result.caption for result in results))

    @property
    def short_caption(self) -> str:
        profile = self.runs.profile
        source = self.runs.dataset.source
        return f"Measured: profile {profile.name}, {source}, {profile.image_count} images, n = {profile.n:,}"

    def show(self, components: Sequence[str | None] = (None,), names: Mapping[NoisyLoss, str] | None = None) -> None:
        """Display each metric's mean over seeds, with its 95% interval, above the published figure.

        Args:
            components: The certifiers that get a row: "gaussian", "uniform", or None for the hybrid.
            names: The label of each loss. The default is `format_loss_name`.
        """
        rows = []
        for loss in self.rows:
            name = names[loss] if names else format_loss_name(loss)
            for component in components:
                label = f"{name}; {component or 'hybrid'} certifier" if len(components) > 1 else name
                rows.append(self._format_row(label, loss, component))
        print(self.caption)
        if self.omitted:
            print(f"{len(self.omitted)} of the {len(self.rows) + len(self.omitted)} networks have not been trained.")
        if all(len(seeds) == 1 for seeds in self.rows.values()):
            print("Each row has one training seed.")
        if any(row.published for row in rows):
            print("The paper's: ResNet-110, 300 epochs, original images, n = 100,000, α = 0.001 for each noise.")
        else:
            print("No published row has these settings, so none is shown.")
        runs = [[format_loss_name(loss), str(seeds[0].run.directory)] for loss, seeds in self.results.items()]
        bundle = format_result_table([METRICS[metric] for metric in _COLUMNS], rows)
        # `paperlib rerun` reads the metadata, to set the rows of several reruns side by side.
        display(bundle, raw=True, metadata={"paperlib": {"runs": runs}})

    def _format_row(self, label: str, loss: NoisyLoss, component: str | None) -> ResultRow:
        samples = self.samples(loss, component)
        if len(samples) > 1:
            label += f" ({len(samples)} seeds)"
        accuracy, *radii = (estimate_contrast(metric, (1, samples)) for metric in _COLUMNS)
        measured = [f"{accuracy.value:.1%} ± {100 * accuracy.half_width:.1f}", *map(format_estimate, radii)]
        figures = self.get_published_row(loss, component)
        if not figures:
            return ResultRow(label, measured)
        published = [f"{figures['accuracy_pct']:.1f}%", f"{figures['acr_l1']:.3f}", f"{figures['acr_l2']:.3f}"]
        return ResultRow(label, measured, published)


def format_estimate(estimate: Estimate) -> str:
    return f"{estimate.value:.3f} ± {estimate.half_width:.3f}"


def estimate_change(metric: str, before: Sequence[RunSample], after: Sequence[RunSample]) -> Estimate:
    """Estimate `after` minus `before` in `metric`, with a paired 95% interval."""
    return estimate_contrast(metric, (1, after), (-1, before))


def report_claim(
    claim: str,
    estimate: Estimate,
    low: float = 0.0,
    high: float = np.inf,
    *,
    source: str,
    cause: str,
    location: str = "",
    published: str = "",
    note: str = "",
    main: bool = False,
    quantity: str = "",
    number_format: str = "+.3f",
) -> str:
    """Display the verdict on `claim`, which says that the true value lies strictly between `low` and `high`.

    The status is "reproduced" if the whole interval of `estimate` is in that range ("checked numerically" for the
    book's own claim), "differs in our set-up" if none of it is, and otherwise "too close to call".
    `source`, `location`, `published`, `note` and `main` are those of `pages.verdict`.

    Args:
        cause: The likely cause of a difference. It is required because a rerun can change the status, and it is
            displayed only if the interval does not confirm the claim.
        quantity: What `estimate` measures, such as "change in ℓ2 ACR".
        number_format: The format specification of the estimate, such as ".1%" for an accuracy.

    Returns:
        `HOLDS`, `FAILS` or `UNDECIDED` of `paperlib.utils.stats`, for the page to assert.

    Example:
        report_claim(
            "The regularizer raises ℓ2 ACR from β = 0 to 3.",
            estimate_change("l2", table[unregularized], table[regularized]),
            source="smoothing",
            location="§3.1, Table 1",
            published="+0.164",
            cause="Our network is smaller than ResNet-110.",
            quantity="change in ℓ2 ACR",
        )
    """
    if not cause.strip():
        raise PaperlibError(f"cause must not be empty, got {cause!r}")
    outcome = estimate.verdict(low, high)
    interval = f"{estimate.low:{number_format}} to {estimate.high:{number_format}}"
    pages.verdict(
        pages.status_of(estimate, low, high),
        claim[0].upper() + claim[1:] if claim[:1].isalpha() and claim[0].isascii() else claim,
        source=source,
        location=location,
        published=published,
        ours=f"{quantity} {estimate.value:{number_format}} (95% interval {interval})",
        cause="" if outcome == HOLDS else cause,
        note=note,
        main=main,
    )
    return outcome
