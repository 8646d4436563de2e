"""The tables' rows, their short cuts, and the verdicts on them."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import ndtr

from paperbook import display
from paperbook.catalogue import book_rows, build_book_tables
from paperbook.comparisons import RunSample, estimate_contrast, estimate_paired_variances
from paperbook.display import Table, estimate_change
from paperbook.published import find_published_row, get_published_table
from paperbook.simulation import simulate_votes
from paperbook.table_markup import ResultRow, format_result_table
from paperbook.table_runs import TableRuns
from paperbook.tables import (
    BETAS,
    HEADLINES,
    KEY_BETAS,
    TableBuilder,
    build_full_budget_rows,
    create_noise_with_kurtosis,
    resolve_headline_level,
)
from paperlib import Gaussian, PaperlibError, Uniform, load_model
from paperlib.data.loading import load_builtin_dataset
from paperlib.jobs.defaults import NoiseLevels
from paperlib.models import architectures
from paperlib.smoothing.evidence import Evidence
from paperlib.smoothing.sequential import collect_votes
from paperlib.smoothing.stopping import MaxRadiusRule
from paperlib.smoothing.votes import VoteCounts
from paperlib.storage.run_store import RunStore
from paperlib.training.config import PROFILES
from paperlib.training.trainer import Trainer
from paperlib.utils.rng import create_rng
from paperlib.utils.stats import FAILS, HOLDS, UNDECIDED, Estimate

LAPTOP = TableBuilder.from_profile(PROFILES["laptop"])


def simulate_sample(margins, seed, n=2000):
    p = ndtr(margins)
    return RunSample(
        simulate_votes(MaxRadiusRule(n, 100, 0.001), {Gaussian(1): np.c_[p, 1 - p]}, seed=seed), np.zeros(len(p), int)
    )


def test_skip_misclassified_changes_no_metric():
    [[row]] = (
        TableBuilder.from_profile(PROFILES["quick"].replace_recipe(epochs=3), 2000, 100)
        .build_table_4(0.5, ["gaussian"])
        .values()
    )
    skipped, full = TableRuns(
        [row, replace(row, certification=replace(row.certification, skip_misclassified=False))]
    ).compute_results()
    for component in (None, "gaussian", "uniform"):
        for metric in ("accuracy", "l1", "l2"):
            np.testing.assert_array_equal(
                *(RunSample(r.evidence, r.true_labels, component).values(metric) for r in (skipped, full))
            )
    assert skipped.evidence.count_evaluations().sum() < 0.95 * full.evidence.count_evaluations().sum()


def test_skip_misclassified_with_one_correct_component_keeps_sampling():
    probabilities = {Gaussian(1): [[0.9, 0.1], [0.1, 0.9]], Uniform(1): [[0.48, 0.52], [0.1, 0.9]]}
    evidence = simulate_votes(MaxRadiusRule(300, 100_000, 0.001, 2, true_labels=np.zeros(2, int)), probabilities)
    assert evidence.certificate().label.tolist() == [0, -1]
    assert [component.counts.any(1).tolist() for component in evidence.components] == [[True, False]] * 2


def test_estimate_contrast_separates_only_unequal_rows():
    margins = np.random.default_rng(0).normal(0.8, 1, 200)
    pairs = [([simulate_sample(margins, 2 * seed)], [simulate_sample(margins, 2 * seed + 1)]) for seed in range(8)]
    assert {estimate_contrast("l2", (1, one), (-1, other)).verdict() for one, other in pairs} == {UNDECIDED}
    gain = estimate_contrast("l2", (1, [simulate_sample(margins + 0.2, 0)]), (-1, pairs[0][1]))
    assert (gain.verdict(), gain.verdict(-np.inf, 0)) == (HOLDS, FAILS)
    assert gain.half_width < estimate_contrast("l2", (1, pairs[0][0])).half_width


def test_estimate_contrast_with_varying_seeds_widens_interval():
    margins = np.random.default_rng(0).normal(0.8, 1, 200)
    base = [simulate_sample(margins, seed) for seed in range(3)]
    steady, erratic = (
        estimate_contrast("l2", (1, [simulate_sample(margins + shift, 9) for shift in shifts]), (-1, base))
        for shifts in ([0.2] * 3, [-0.1, 0.2, 0.5])
    )
    assert (steady.verdict(), erratic.verdict()) == (HOLDS, UNDECIDED)
    with pytest.raises(PaperlibError, match="same images"):
        estimate_contrast("l2", (1, base), (-1, [simulate_sample(margins[1:], 0)]))


class SharedNoiseCounter:
    """A linear classifier whose normal is at `angle`. Every image gets the same draws: the worst case."""

    def __init__(self, margins, angle, seed):
        self.margins = margins
        self.normal = np.array([np.cos(angle), np.sin(angle)])
        self.seed = seed
        self.group_size = len(margins)

    def count_votes(self, noise, purpose, rows, start, stop):
        draws = create_rng(self.seed, purpose).normal(size=(stop, 2))[start:] @ self.normal
        counts = np.searchsorted(np.sort(draws), self.margins[rows])
        return np.c_[counts, stop - start - counts]

    def get_stride(self, rows):
        return 10**6


def simulate_shared_noise(margins, angle, seed):
    rule = MaxRadiusRule(2000, 100, 0.001)
    votes = VoteCounts.create_empty(Gaussian(1), len(margins), 2, len(rule.schedule.sample_sizes))
    evidence = Evidence((votes,), rule.schedule, rule.name, seed, "exact", "none", 2, "")
    list(collect_votes(evidence, rule, SharedNoiseCounter(margins, angle, seed)))
    return RunSample(evidence, np.zeros(len(margins), int))


@pytest.mark.parametrize(("angle", "max_width_ratio"), [(0.1, 0.3), (np.pi / 2, 1.2), (np.pi, 1.5)])
def test_paired_variances_cover_the_monte_carlo_error_at_any_correlation(angle, max_width_ratio):
    """The two classifiers are equally good, so match difference is Monte Carlo error alone."""
    margins = np.linspace(-0.5, 2.5, 20)
    rng = np.random.default_rng(0)
    is_covered = []
    width_ratios = []
    for seed in range(100):
        first = simulate_shared_noise(margins, 0, seed)
        second = simulate_shared_noise(margins, angle, seed)
        errors = rng.normal(0, np.sqrt(estimate_paired_variances("l2", [(1, first), (-1, second)])))
        half_width = np.quantile(np.abs(errors), 0.95)
        is_covered.append(abs(first.values("l2").mean() - second.values("l2").mean()) <= half_width)
        unpaired_error = np.hypot(first.estimate_noise_error("l2"), second.estimate_noise_error("l2"))
        width_ratios.append(half_width / (1.96 * unpaired_error))
    assert np.mean(is_covered) >= 0.89  # Three standard errors below 95%.
    assert np.median(width_ratios) < max_width_ratio


def test_estimate_change_pairs_only_equal_seeds_and_is_cached():
    margins = np.linspace(-0.5, 2.5, 40)
    first, same_seed, other_seed = ([simulate_shared_noise(margins, 0, seed)] for seed in (0, 0, 1))
    assert estimate_change("l2", first, same_seed).half_width == pytest.approx(0, abs=1e-9)
    assert estimate_change("l2", first, other_seed).half_width > 1.96 * first[0].estimate_noise_error("l2")
    assert estimate_change("l2", first, other_seed) is estimate_change("l2", first, other_seed)


def test_result_table_has_measured_and_published_in_one_cell():
    rows = [ResultRow("a < b", ["0.6 ± 0.1"], ["0.7"]), ResultRow("ours only", ["0.5 ± 0.1"])]
    bundle = format_result_table(["ACR"], rows)
    cells = re.findall(r"<td[^>]*>(.*?)</td>", bundle["text/html"])
    assert cells == ['0.6 ±&nbsp;0.1<br><i class="published">paper 0.7</i>', "0.5 ±&nbsp;0.1"]
    assert "a &lt; b" in bundle["text/html"]
    assert " ".join(bundle["text/plain"].split()) == (
        "ACR a < b measured 0.6 ± 0.1 published 0.7 ours only measured 0.5 ± 0.1"
    )
    assert "paper" not in format_result_table(["ACR"], rows[1:])["text/html"]


def test_estimate_verdict_on_the_bound_fails():
    assert [Estimate(0, 0, 0).verdict(), Estimate(0, -1, 1).verdict(-2, 2)] == [FAILS, HOLDS]


def test_find_published_row_matches_every_supplement_row():
    matches = set()
    for title, table in zip("122344", build_book_tables(LAPTOP), strict=True):
        for loss, [row, *_] in table.items():
            for noises in [row.certification.noises, *zip(row.certification.noises)]:
                if find_published_row(f"Table {title}", loss, noises):
                    matches.add((title, loss, noises))
    assert [sum(match[0] == title for match in matches) for title in "1234"] == [13, 6, 2, 18]


def test_find_published_row_matches_every_headline_row():
    table = LAPTOP.build_headline(HEADLINES)
    matches = [find_published_row("headline", loss, row.certification.noises) for loss, [row] in table.items()]
    assert matches[::-1] == list(get_published_table("Nandi et al. 2023 main paper", "headline").values())


def test_resolve_headline_level_with_new_sigma_follows_nearest_row():
    assert resolve_headline_level(0.6) == {NoiseLevels(0.6, 0.52, 0.6, 0.7): 4}
    assert resolve_headline_level(2) == {NoiseLevels(2, 1.732, 2, 2.32): 2}
    assert resolve_headline_level(0.1, 0, cert_sigma_u=1) == {NoiseLevels(0.1, 0.085, 0.15, 1): 0}
    with pytest.raises(PaperlibError, match="sigma_n"):
        resolve_headline_level(-1)


def test_rows_of_a_table_differ_only_in_their_loss_and_seed():
    for table in build_book_tables(LAPTOP):
        rows = [row for seeds in table.values() for row in seeds]
        assert len({(replace(r.training, loss=None, seed=0), replace(r.certification, seed=0)) for r in rows}) == 1


@pytest.mark.parametrize(("device", "profile"), [("cpu", "laptop"), ("cuda", "gpu")])
def test_table_select_with_new_sigma_plans_only_needed_jobs(device, profile, monkeypatch):
    monkeypatch.setattr(display, "resolve_device", lambda _: torch.device(device))

    def select_jobs(sigmas, named_profile=None):
        def build_rows(settings, complete):
            return TableBuilder.from_profile(settings).build_table_1(sigmas, BETAS if complete else KEY_BETAS)

        runs = Table.select("Table 1", build_rows, named_profile, None, None).runs
        job_types = [type(job).__name__ for job in runs.list_missing_jobs()]
        assert (runs.profile.recipe.epochs == 40) == (runs.profile.name == "laptop" and "TrainingJob" in job_types)
        return runs.profile.name, job_types

    assert select_jobs(NoiseLevels()) == ("gpu", [])
    assert select_jobs(NoiseLevels.from_sigma_n(0.3)) == (profile, ["TrainingJob", "CertificationConfig"] * 2)
    assert select_jobs(NoiseLevels(cert_sigma_n=0.5)) == (profile, ["CertificationConfig"] * 2)
    assert select_jobs(NoiseLevels.from_sigma_n(0.3), "gpu")[0] == "gpu"


def test_training_with_shared_warmup_gives_same_weights(tmp_path, monkeypatch):
    profile = PROFILES["quick"].replace_recipe(steps=10, warmup_fraction=0.6)
    unregularized, regularized = (row.training for row in build_full_budget_rows(profile, NoiseLevels(), KEY_BETAS))
    dataset = load_builtin_dataset("digits")
    unshared = regularized.create_trainer(dataset, *dataset.load_training_data(profile.recipe.holdout_count), "cpu")
    unshared.run()
    unregularized.run(dataset, RunStore(tmp_path), "cpu")
    steps = []
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self: steps.append(self.completed_steps) or step(self))
    shared = load_model(regularized.run(dataset, RunStore(tmp_path), "cpu").directory)
    assert steps == [6, 7, 8, 9]
    torch.testing.assert_close(shared.state_dict(), unshared.model.state_dict(), rtol=0, atol=0)


def test_build_control_changes_only_first_noise():
    proposed, control = LAPTOP.build_control(NoiseLevels())
    assert control.noises == [Gaussian(proposed.noise.sigma), *proposed.noises[1:]]
    assert control.warmup_loss.noises == control.noises[:1]


def test_reproduce_runs_the_gpu_profile_stops_at_its_time_limit_and_resumes(
    run_cli, fake_cifar10_directory, hour_estimates, monkeypatch
):
    """A tiny network replaces each real one, to afford fifty rows."""
    for architecture in ("resnet9", "interval-resnet", "compact"):
        monkeypatch.setitem(architectures.ARCHITECTURES, architecture, lambda shape, count: make_linear_probe(count))
    for name in ("gpu", "laptop"):
        monkeypatch.setitem(PROFILES, name, PROFILES[name].replace_recipe(batch_size=4))
    command = "reproduce", "--only=smoothing", "--steps=2", "--n=20", "--images=1", "--data", fake_cifar10_directory
    row_count = len(book_rows(PROFILES["gpu"].replace(n=20, image_count=1).replace_recipe(steps=2)))
    assert f"left {row_count} of {row_count} rows" in run_cli(*command, "--time-limit=0")
    assert f"{row_count} runs are in" in run_cli(*command, "--profile=gpu")
    assert "every run is stored" in run_cli(*command, "--dry-run")


def make_linear_probe(class_count):
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, class_count))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_reproduce_starts_no_gpu_job_on_a_cpu_unasked(run_cli, tmp_path, hour_estimates):
    output = run_cli("reproduce", "--only=smoothing", "--store", tmp_path / "store")
    assert "nothing was computed" in output
    assert not (tmp_path / "store").exists()


@pytest.fixture
def hour_estimates(monkeypatch):
    """Estimate an hour for each job. Measuring takes longer than these tests' jobs do."""
    monkeypatch.setattr("paperbook.table_runs.estimate_durations", lambda jobs, *_: [3600] * len(jobs))


def test_table_with_paper_profile_trains_resnet110(tmp_path):
    images = np.zeros((4, 32, 32, 3), np.uint8)
    labels = np.arange(4)
    data_path = tmp_path / "small.npz"
    np.savez(data_path, x_train=images, y_train=labels, x_test=images, y_test=labels)
    profile = PROFILES["paper"].replace_recipe(steps=2, batch_size=4)
    rows = TableBuilder.from_profile(profile, n=20, images=1).build_table_2(NoiseLevels(), ["R_N"])
    table = Table("Table 2", rows, data_path)
    [[result]] = table.results.values()
    assert ("resnet110 network" in result.caption, table.runs.rows[0].training.initial_weights) == (True, None)


def test_reproduce_runs_every_row_under_the_papers_profile(run_cli, tmp_path, hour_estimates, monkeypatch):
    """A tiny network replaces ResNet-110, to afford fifty rows."""
    monkeypatch.setitem(architectures.ARCHITECTURES, "resnet110", architectures.ARCHITECTURES["tiny"])
    images = np.zeros((4, 32, 32, 3), np.uint8)
    labels = np.arange(4)
    data_path = tmp_path / "small.npz"
    np.savez(data_path, x_train=images, y_train=labels, x_test=images, y_test=labels)
    command = (
        "reproduce",
        "--profile=paper",
        "--only=smoothing",
        "--steps=2",
        "--n=20",
        "--images=1",
        "--data",
        data_path,
    )
    assert (
        run_cli(*command).count("train resnet110")
        == len(book_rows(PROFILES["paper"].replace(n=20, image_count=1)))
        > 40
    )
    assert "every run is stored" in run_cli(*command, "--dry-run")


def test_create_noise_with_kurtosis_keeps_variance():
    assert (create_noise_with_kurtosis(0, 2), create_noise_with_kurtosis(-1.2, 2)) == (Gaussian(2), Uniform(2))
    assert (create_noise_with_kurtosis(-0.5, 2).kurtosis, create_noise_with_kurtosis(-0.5, 2).sigma) == pytest.approx(
        (-0.5, 2), abs=1e-3
    )
    with pytest.raises(PaperlibError, match=r"between -1\.2 and 0"):
        create_noise_with_kurtosis(-1.3, 1)
