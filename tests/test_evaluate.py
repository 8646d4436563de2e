"""`evaluate`, `Evaluation` and `load_run`, and the options of `paperlib certify` that they share."""

import json
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from paperbook.simulation import simulate_votes
from paperlib import Gaussian, Hybrid, NormalUniform, PaperlibError, Smoothed, Uniform, load_run
from paperlib.data import chunks
from paperlib.data.loading import load_dataset
from paperlib.smoothing.stopping import MaxRadiusRule, RadiusListRule
from paperlib.smoothing.vote_counter import VoteCounter
from paperlib.smoothing.votes import StopReason

DIGITS = load_dataset("digits")
IMAGES = torch.from_numpy(DIGITS.load_images("test", np.arange(30)))
LABELS = torch.from_numpy(DIGITS.load_labels("test")[:30])
DATA = (IMAGES, LABELS)
NOISE = Gaussian(0.25)
CLI_ARGUMENTS = ("certify", "test_evaluate:create_model", "--data", "digits", "--images", 20, "-n", 1000, "--seed", 3)


def create_model():
    """Return a nearest-centroid classifier of the digits. It favors class 0, so that some radii exceed 1."""
    labels = DIGITS.load_labels("train")
    images = DIGITS.load_images("train", np.arange(len(labels)))
    centroids = torch.from_numpy(np.stack([images[labels == label].mean(0) for label in range(10)])).flatten(1)
    layer = nn.Linear(64, 10)
    layer.load_state_dict({"weight": centroids, "bias": -centroids.square().sum(1) / 2})
    layer.bias.data[0] += 2
    return nn.Sequential(nn.Flatten(), layer)


def assert_same_votes(actual, expected):
    for own, other in zip(
        actual.certificate.evidence.components, expected.certificate.evidence.components, strict=True
    ):
        assert np.array_equal(own.counts, other.counts)
        assert np.array_equal(own.selection, other.selection)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_CHUNK_IMAGES", 12)


@pytest.fixture
def vote_log(monkeypatch):
    """Record the number of evaluations in each sampling step, and interrupt once at the step `interrupt_at`."""
    log = {"evaluations": [], "interrupt_at": None}
    count_votes = VoteCounter.count_votes

    def record_votes(self, noise, purpose, rows, start, stop):
        if len(log["evaluations"]) == log["interrupt_at"]:
            log["interrupt_at"] = None
            raise KeyboardInterrupt
        log["evaluations"].append(len(rows) * (stop - start))
        return count_votes(self, noise, purpose, rows, start, stop)

    monkeypatch.setattr(VoteCounter, "count_votes", record_votes)
    monkeypatch.setattr("paperlib.jobs.certification.SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("paperlib.jobs.certification._SAMPLING_TO_SAVING_RATIO", 0)
    return log


@pytest.mark.parametrize("options", [{}, {"two_class": True, "box": True, "exact_l2": True}], ids=["plain", "stronger"])
def test_evaluate_over_loader_equals_one_certify_call(options, small_chunks, tmp_path):
    hybrid = Hybrid(create_model(), Gaussian(0.6), Uniform(0.65))
    evaluation = hybrid.evaluate(DataLoader(TensorDataset(*DATA), batch_size=7), 1000, seed=1, **options)
    expected = hybrid.certify(IMAGES, 1000, seed=1, **options)
    is_correct = expected.label == LABELS.numpy()
    assert 0.3 < evaluation.accuracy == is_correct.mean() < 1
    assert (evaluation.certificate.evidence.components[0].stop == StopReason.MISCLASSIFIED).any()
    assert evaluation.certificate.evaluations.sum() < expected.evaluations.sum()
    for result in (evaluation, load_run(evaluation.save(tmp_path / "run"))):
        for norm in ("l1", "l2", "linf", "constant_l1"):
            radii = np.where(is_correct, expected.get_radii(norm), 0)
            assert np.array_equal(result.certificate.get_radii(norm)[is_correct], radii[is_correct])
            assert result.acr(norm) == radii.mean()
    if options:
        assert evaluation.acr("l1") > evaluation.with_options(two_class=True).acr("l1")


@pytest.mark.parametrize("flags", [[], ["--two-class", "--box", "--exact-l2"]], ids=["plain", "stronger"])
def test_evaluate_on_named_data_equals_certify_command(flags, run_cli):
    summary = json.loads(
        run_cli(*CLI_ARGUMENTS, "--gaussian", 0.6, "--uniform", 0.65, "--norm", "linf", "--json", *flags)
    )
    options = {flag[2:].replace("-", "_"): True for flag in flags}
    hybrid = Hybrid(create_model(), Gaussian(0.6), Uniform(0.65))
    evaluation = hybrid.evaluate("digits", 1000, seed=3, image_count=20, **options)
    assert evaluation.accuracy == summary["accuracy"]
    assert list(evaluation.accuracy_interval) == summary["accuracy_interval"]
    for norm in ("l1", "l2", "linf"):
        assert evaluation.acr(norm) == summary[f"acr_{norm}"]
        assert list(evaluation.acr_interval(norm)) == summary[f"acr_{norm}_interval"]
    assert np.array_equal(evaluation.indices, load_run(summary["path"]).indices)
    assert ("[0, 1]" in summary["guarantee"]) == ("two-class" in summary["caption"]) == bool(flags)


def test_certify_command_options_reuse_one_run(run_cli):
    plain = json.loads(run_cli(*CLI_ARGUMENTS, "--uniform", 1, "--json"))
    boxed = json.loads(run_cli(*CLI_ARGUMENTS, "--uniform", 1, "--json", "--box"))
    assert plain["path"] == boxed["path"]
    assert "acr_linf" not in plain
    worst_case = load_run(plain["path"]).with_options(box=True)
    assert plain["acr_l1"] < worst_case.acr("l1") <= boxed["acr_l1"]
    assert "worst case" in worst_case.caption
    assert "worst case" not in boxed["caption"]


def test_certify_command_prints_linf_only_on_request(run_cli):
    assert "ℓ∞" not in run_cli(*CLI_ARGUMENTS, "--gaussian", 0.25)
    output = run_cli(*CLI_ARGUMENTS, "--gaussian", 0.25, "--norm", "linf")
    assert "ℓ∞ ACR" in output
    assert "certified in ℓ∞" in output


@pytest.mark.parametrize("step", [2, 6])
def test_interrupted_evaluate_resumes_with_no_sample_drawn_twice(step, small_chunks, vote_log):
    smoothed = Smoothed(create_model(), NOISE)
    vote_log["interrupt_at"] = step
    with pytest.raises(KeyboardInterrupt):
        smoothed.evaluate(DATA, 1000)
    resumed = smoothed.evaluate(DataLoader(TensorDataset(*DATA), batch_size=5), 1000)
    assert sum(vote_log["evaluations"]) == resumed.certificate.evaluations.sum()
    assert_same_votes(resumed, smoothed.evaluate(DATA, 1000, seed=resumed.certificate.seed, resume=False))


def test_evaluate_after_any_change_reuses_no_votes(vote_log, tmp_path):
    model = create_model()
    external_state = type("State", (), {"scale": 1.0})

    def is_computed(smoothed, data=DATA, n=100, **options):
        vote_log["evaluations"].clear()
        evaluation = smoothed.evaluate(data, n, store=tmp_path, **options)
        assert sum(vote_log["evaluations"]) in (0, evaluation.certificate.evaluations.sum())
        return bool(vote_log["evaluations"])

    smoothed = Smoothed(model, NOISE)
    assert is_computed(smoothed)
    assert not is_computed(smoothed, two_class=True)
    for options in ({"resume": False}, {"n": 101}, {"alpha": 0.01}, {"seed": 1}, {"data": (IMAGES * 0.99, LABELS)}):
        assert is_computed(smoothed, **options)
    assert is_computed(smoothed, (IMAGES, LABELS.roll(1)))
    assert is_computed(Smoothed(model, Gaussian(0.26)))
    assert is_computed(Smoothed(model, NOISE, precision="fp64"))
    model[1].bias.data[0] += 1e-3
    assert is_computed(smoothed)
    function = Smoothed(lambda x: model(x * external_state.scale), NOISE)
    assert is_computed(function)
    assert not is_computed(function)
    external_state.scale = 1.001
    assert is_computed(function)


def test_evaluate_after_image_in_last_chunk_changes_recomputes_it(small_chunks, vote_log, tmp_path):
    smoothed = Smoothed(create_model(), NOISE)
    smoothed.evaluate(DATA, 100, seed=0, store=tmp_path)
    vote_log["evaluations"].clear()
    images = torch.cat([IMAGES[:-1], 0.99 * IMAGES[-1:]])
    evaluation = smoothed.evaluate((images, LABELS), 100, seed=0, store=tmp_path)
    assert sum(vote_log["evaluations"]) == evaluation.certificate.evaluations[24:].sum() > 0


def test_evaluate_holds_a_bounded_number_of_images(monkeypatch, small_chunks):
    references = []
    live_counts = []
    pop_concatenated = chunks._pop_concatenated

    def track_chunk(batches):
        images, labels = pop_concatenated(batches)
        references.append(weakref.ref(images.untyped_storage()))
        return images, labels

    def generate_batches():
        for index in range(12):
            live_counts.append(sum(reference() is not None for reference in references))
            assert len(references) >= index // 2 - 1
            yield IMAGES[index : index + 6], LABELS[index : index + 6]

    monkeypatch.setattr(chunks, "_pop_concatenated", track_chunk)
    assert len(Smoothed(create_model(), NOISE).evaluate(generate_batches(), 50, box=True)) == 72
    assert max(live_counts) == 1


def test_evaluate_selects_evenly_spaced_images_and_keeps_subset_indices():
    smoothed = Smoothed(create_model(), NOISE)
    dataset = TensorDataset(*DATA)
    expected = smoothed.evaluate(dataset, 100, seed=0, image_count=3)
    for data in (DataLoader(dataset, batch_size=4), DataLoader(Subset(dataset, range(0, 30, 10)))):
        evaluation = smoothed.evaluate(data, 100, seed=0, image_count=3, resume=False)
        assert evaluation.indices.tolist() == expected.indices.tolist() == [0, 10, 20]
        assert_same_votes(evaluation, expected)


def test_function_is_evaluated_with_its_modules_in_evaluation_mode():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.Dropout(), create_model()).train()
    model[0].load_state_dict({"weight": torch.ones(1, 1, 1, 1), "bias": torch.zeros(1)})
    expected = Smoothed(model, NOISE).evaluate(DATA, 200, seed=0)
    assert_same_votes(Smoothed(lambda x: model(x), NOISE).evaluate(DATA, 200, seed=0), expected)
    assert model.training


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.flatten(1) + torch.rand(64), "random"),
        (lambda x: (x - x.mean(0)).flatten(1), "rest of the batch"),
        (lambda x: x.flatten(1).argmax(1), "must return"),
        (nn.Flatten, "the class Flatten itself"),
        (NOISE, r"order \(model, noise\)"),
    ],
)
def test_invalid_function_raises(function, message):
    with pytest.raises(PaperlibError, match=message):
        Smoothed(function, NOISE).evaluate(DATA, 100)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (DATA, {}, "as one pair"),
        ([(IMAGES, LABELS + 5)], {}, "from 0 to 9"),
        ([(IMAGES * 4 - 2, LABELS)], {}, "normalization"),
        ([(IMAGES * 1.1, LABELS)], {"box": True}, r"inputs in \[0, 1\]"),
        ([[(IMAGES, LABELS), (IMAGES[..., :4], LABELS)]], {}, "one shape"),
        ([iter([DATA])], {"image_count": 3}, "known length"),
        ([DATA], {"image_count": 31}, "asked for 31"),
        (["missing"], {}, "does not exist"),
        (["digits"], {"split": "validation"}, "no validation part"),
        ([DATA], {"radii": [0.5], "two_class": True}, "cannot be combined with two_class"),
        ([DATA], {"radii": [0.5], "early_stop": False}, "early_stop=True"),
        ([DATA], {"radii": []}, "at least one radius"),
        ([DATA], {"norm": "l3"}, "norm must be"),
    ],
)
def test_evaluate_with_invalid_arguments_raises(arguments, options, message):
    with pytest.raises(PaperlibError, match=message):
        Smoothed(create_model(), NOISE).evaluate(*arguments, **options)


def test_evaluate_with_training_noise_raises():
    with pytest.raises(PaperlibError, match="has no radius"):
        Smoothed(create_model(), NormalUniform(1, 1)).evaluate(DATA)


def test_saved_evaluation_is_reported_and_never_overwritten_silently(tmp_path, run_cli):
    evaluation = Smoothed(create_model(), NOISE).evaluate(DATA, 500)
    path = evaluation.save(tmp_path / "mine")
    summary = json.loads(run_cli("report", path, "--json", "--radii", "0,0.25"))
    accuracies = evaluation.certified_accuracy("l2", [0, "1/4"])
    assert accuracies.tolist() == list(summary["certified_accuracy_l2"].values())
    assert evaluation.certified_accuracy("l2", 0) == evaluation.accuracy
    low, high = evaluation.certified_accuracy_interval("l2", [0, 0.25])
    assert ((low < accuracies) & (accuracies < high)).all()
    assert json.loads((path / "run.json").read_text())["format"] == 1
    assert "None" not in run_cli("report", path)
    with pytest.raises(PaperlibError, match="overwrite=True"):
        evaluation.save(path)
    with pytest.raises(PaperlibError, match="is not a run"):
        evaluation.save(tmp_path, overwrite=True)
    evaluation.with_options(two_class=True).save(path, overwrite=True)
    assert load_run(path / "run.json").acr() == evaluation.with_options(two_class=True).acr() != evaluation.acr()


def test_load_run_opens_every_committed_certification_without_torch():
    code = (
        "import sys, pathlib; from paperlib import load_run;"
        "print(sum(load_run(path).acr('linf') >= 0 for path in pathlib.Path('runs').glob('certify-*')));"
        "assert 'torch' not in sys.modules"
    )
    output = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert int(output) == len(list((ROOT / "runs").glob("certify-*"))) > 0


def test_load_run_with_other_path_raises():
    for path, message in [(Path("missing"), "does not exist"), (next((ROOT / "runs").glob("train-*")), "no votes")]:
        with pytest.raises(PaperlibError, match=message):
            load_run(path)


def test_radius_list_equals_command_and_marks_acr_as_understated(run_cli, tmp_path):
    summary = json.loads(run_cli(*CLI_ARGUMENTS, "--gaussian", 0.25, "--radii", "0.25,0", "--json"))
    evaluation = Smoothed(create_model(), NOISE).evaluate("digits", 1000, seed=3, image_count=20, radii=[0, 0.25])
    loaded = load_run(evaluation.save(tmp_path / "run"))
    assert loaded.certified_accuracy("l2", [0, 0.25]).tolist() == list(summary["certified_accuracy_l2"].values())
    assert summary["acr_understated"]
    assert "ACR is understated" in run_cli("report", tmp_path / "run")
    assert "acr" not in repr(loaded)
    with pytest.warns(UserWarning, match="ACR is understated"):
        loaded.acr()
    with pytest.warns(UserWarning, match="certified accuracy is understated"):
        loaded.certified_accuracy("l2", [0.3])


@pytest.mark.parametrize("noises", [[Gaussian(0.5)], [Gaussian(0.5), Uniform(0.6)]], ids=["single", "hybrid"])
@pytest.mark.parametrize("distance", [0, 0.5])
def test_radius_list_on_half_space_errs_at_most_alpha_for_the_whole_list(noises, distance):
    probabilities = {noise: [[noise.cdf(distance), noise.cdf(-distance)]] * 2000 for noise in noises}
    rule = RadiusListRule((0, 0.25, 0.5, 0.75), "l1", 20_000, 100, 0.1, len(noises))
    error_rate = np.mean(simulate_votes(rule, probabilities).certificate().l1 > distance)
    assert 0.002 < error_rate <= 0.1


def test_radius_list_on_committed_probabilities_needs_far_fewer_evaluations():
    [path] = (ROOT / "runs").glob("certify-*-fc81724dc059")  # All 100,000 samples were drawn.
    run = load_run(path)
    component = run.certificate.evidence.components[0]
    probabilities = {component.noise: np.tile(component.counts / 100_000, (10, 1))}
    labels = np.tile(run.true_labels, 10)
    radii = (0.25, 0.5, 0.75, 1.0)
    full, listed = (
        simulate_votes(rule, probabilities).certificate()
        for rule in (
            MaxRadiusRule(100_000, 100, 0.001, early_stop=False),
            RadiusListRule(radii, "l2", 100_000, 100, 0.001, true_labels=labels),
        )
    )
    assert full.evaluations.sum() > 30 * listed.evaluations.sum()
    for radius in radii:
        expected, actual = (np.mean((result.label == labels) & (result.l2 >= radius)) for result in (full, listed))
        assert actual > expected - 0.005


def test_manual_examples_run_in_order(project_directory):
    namespace = {"__name__": "manual"}
    torch.manual_seed(0)
    for code in re.findall(r"```py\n(.*?)```", (ROOT / "book/manual/python.md").read_text("utf-8"), re.DOTALL):
        exec(code, namespace)
    assert namespace["denoised"].acr() > namespace["evaluation"].acr() > 0.1
    assert namespace["table"].certificate.evaluations.mean() < 10_000
    assert load_run("laplace").acr("l1") == namespace["laplace"].acr("l1") > 0.1
