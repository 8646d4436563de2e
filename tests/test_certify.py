"""Certificates against known answers, and regression tests for bugs reported in other certifiers."""

import numpy as np
import pytest
import torch
from torch import nn

from paperbook.simulation import create_half_space
from paperlib import Gaussian, Hybrid, NormalUniform, PaperlibError, Smoothed, Uniform
from paperlib.smoothing.stopping import MaxRadiusRule
from paperlib.smoothing.votes import StopReason

ORIGIN = torch.zeros(1, 2)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


class Spy(nn.Module):
    """Predicts class 0 and records its inputs."""

    def __init__(self):
        super().__init__()
        batches = []  # In a closure, since a list among the attributes is restored after each job.
        self.get_batches = lambda: batches

    def forward(self, x):
        self.get_batches().append(x)
        return torch.tensor([1.0, 0.0]).expand(len(x), 2)

    def get_noisy_inputs(self):
        """Return the recorded inputs, excluding the verification batches of up to four rows."""
        return torch.cat([batch for batch in self.get_batches() if len(batch) > 4]).flatten(1)


def create_points(*distances):
    return torch.tensor([[-float(distance), 0.0] for distance in distances])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("early_stop", [False, True])
@pytest.mark.parametrize("noises", [[Gaussian(0.5)], [Uniform(0.5)], [Gaussian(0.5), Uniform(0.6)]], ids=str)
def test_certify_half_space_radii_are_sound_and_tight(noises, early_stop, device):
    margins = np.array([0.1, 0.3, 0.8, -0.5])
    classifier = (Smoothed if len(noises) == 1 else Hybrid)(create_half_space(0), *noises, device=device)
    certificate = classifier.certify(create_points(*margins), seed=0, early_stop=early_stop)
    assert certificate.label.tolist() == [0, 0, 0, 1]
    assert np.all(certificate.l1 <= np.abs(margins))
    assert np.all(certificate.l1 >= np.abs(margins) - (0.04 if early_stop else 0.025))
    assert np.all(
        certificate.l2 == certificate.l1 / np.sqrt(2)
        if noises == [Uniform(0.5)]
        else certificate.l2 >= np.abs(margins) - 0.04
    )
    assert np.all(certificate.l2 <= certificate.l1)
    assert early_stop or np.all(certificate.evaluations == len(noises) * 100_100)
    assert classifier.predict(create_points(0.3, -0.3, 0), seed=0).tolist() == [0, 1, -1]


@pytest.mark.parametrize("seed", range(6))
def test_certify_oblique_half_space_of_any_shape_is_sound(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 4, rng.integers(1, 5)))
    normal = rng.normal(size=np.prod(shape))
    normal /= np.linalg.norm(normal)
    x = rng.normal(0, 0.4, (5, *shape))
    signed_distances = x.reshape(5, -1) @ normal - 0.1
    model = nn.Sequential(nn.Flatten(), create_half_space(0.1, normal.tolist()))
    certificate = Hybrid(model, Gaussian(0.5), Uniform(0.5)).certify(x, n=20_000, seed=seed)
    assert np.all((certificate.label == (signed_distances > 0)) | (certificate.label == -1))
    assert np.all((np.abs(signed_distances) - 0.1 <= certificate.l2) & (certificate.l2 <= np.abs(signed_distances)))
    assert np.all(certificate.l1 <= np.abs(signed_distances) / np.abs(normal).max())


def test_certify_normalizing_model_radii_are_in_input_units():
    class NormalizingModel(nn.Module):
        def forward(self, x):
            return torch.stack([0 * x[:, 0], x[:, 0] / 0.25 - 0.3 / 0.25], 1)

    assert 0.27 < Smoothed(NormalizingModel(), Gaussian(0.5)).certify(ORIGIN, seed=0).l2.item() <= 0.3


def test_certify_noisy_inputs_are_not_clipped():
    spy = Spy()
    Smoothed(spy, Gaussian(0.5)).certify(torch.zeros(1, 3, 8, 8), n=1000, seed=0)
    assert (spy.get_noisy_inputs() < 0).float().mean() == pytest.approx(0.5, abs=0.01)
    assert spy.get_noisy_inputs().std() == pytest.approx(0.5, abs=0.01)


def test_certify_bfloat16_model_noise_keeps_its_tails():
    spy = Spy()
    spy.weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    certificate = Smoothed(spy, Gaussian(1), batch_size=100).certify(
        torch.zeros(1, 1000), n=900, seed=0, early_stop=False
    )
    assert certificate.precision == "bf16"
    assert spy.get_noisy_inputs().dtype == torch.bfloat16
    assert spy.get_noisy_inputs().numel() == 10**6
    assert abs((spy.get_noisy_inputs().abs() > 3.5).sum() - 465) < 4 * np.sqrt(465)


def test_certify_bfloat16_model_adds_noise_before_rounding():
    """In bfloat16, 1.003 is 1. Rounding the input first would shift the mean there."""
    spy = Spy()
    spy.weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    Smoothed(spy, Gaussian(0.05)).certify(torch.full((1, 100), 1.003), n=1000, seed=0)
    assert spy.get_noisy_inputs().double().mean() == pytest.approx(1.003, abs=0.0007)


def test_hybrid_noise_samples_are_never_reused():
    """Not across selection, estimation and prediction, not across components, and not across analyses."""
    spy = Spy()
    hybrid = Hybrid(spy, Gaussian(1), Uniform(1))
    certificate = hybrid.certify(torch.zeros(1, 4), n=5000, seed=0)
    assert len(spy.get_noisy_inputs()) == certificate.evaluations.item()
    hybrid.predict(torch.zeros(1, 4), n=500, seed=0, early_stop=False)
    assert (
        len(spy.get_noisy_inputs().unique(dim=0))
        == len(spy.get_noisy_inputs())
        == certificate.evaluations.item() + 1000
    )


def test_certify_false_positive_rate_is_at_most_alpha():
    """Choosing the class on the votes that bound it would nearly double the rate."""
    smoothed = Smoothed(create_half_space(0), Gaussian(1), progress=False)
    rate = np.mean([smoothed.certify(ORIGIN, n=100, alpha=0.1, seed=s).label.item() != -1 for s in range(2000)])
    assert 0.07 < rate < 0.1 + 3 * np.sqrt(0.09 / 2000)


@pytest.mark.parametrize("early_stop", [False, True])
def test_predict_below_eleven_samples_abstains(early_stop):
    smoothed = Smoothed(Spy(), Gaussian(1))
    assert [smoothed.predict(ORIGIN, n=n, early_stop=early_stop).item() for n in (10, 11)] == [-1, 0]


def test_predict_plurality_class_is_returned_where_certify_abstains():
    class NearestCenter(nn.Module):
        def forward(self, x):
            return -(x[:, :1] - torch.tensor([-1.2, 0, 1.2])).abs()

    smoothed = Smoothed(NearestCenter(), Gaussian(1))
    assert smoothed.predict(ORIGIN, n=5000, seed=0).item() == 1
    assert smoothed.certify(ORIGIN, n=5000, seed=0).label.item() == -1


def test_certify_without_seed_records_a_reproducible_seed():
    smoothed = Smoothed(create_half_space(0.3), Gaussian(0.5))
    x = ORIGIN
    first = smoothed.certify(x, n=5000)
    second = smoothed.certify(x, n=5000)
    assert first.seed != second.seed
    assert smoothed.certify(x, n=5000, seed=first.seed).l2 == first.l2


def test_certify_radii_are_independent_of_batch_size_and_other_inputs():
    x = create_points(*np.linspace(-1, 1, 130))

    def compute_radii(inputs, **options):
        return Hybrid(create_half_space(0), Gaussian(0.5), Uniform(0.5), **options).certify(inputs, n=3000, seed=1).l1

    expected = compute_radii(x)
    assert np.array_equal(expected, compute_radii(x, batch_size=777))
    assert np.array_equal(expected[[7, 64, 120]], compute_radii(x[[7, 64, 120]], batch_size=37))


def test_hybrid_certify_splits_alpha_between_components():
    certificate = Hybrid(Spy(), Gaussian(0.5), Uniform(2)).certify(ORIGIN, n=1000, alpha=0.01, early_stop=False)
    p = 0.005 ** (1 / 1000)
    assert certificate.alpha == 0.01
    assert certificate.l1 == pytest.approx(Uniform(2).l1_radius(p))
    assert certificate.constant_l1 == pytest.approx(Gaussian(0.5).l1_radius(p))
    assert certificate.l2 == pytest.approx(Uniform(2).l2_radius(p, 2))


def test_alone_dominated_component_requires_complete():
    hybrid = Hybrid(create_half_space(0), Gaussian(0.5), Uniform(0.5))
    x = create_points(0.2, 0.7, 1.5)
    certificate = hybrid.certify(x, seed=0)
    assert StopReason.DOMINATED in certificate.evidence.components[1].stop
    with pytest.raises(PaperlibError, match="complete"):
        certificate.alone("uniform")
    alone = hybrid.complete(x, certificate).alone("uniform")
    # The single noise gets the component's schedule and weight, and the hybrid's cost per sample.
    rule = MaxRadiusRule(100_000, 100, 0.001, component_count=2)
    rule.alpha_weights = rule.alpha_weights[1:]
    assert np.array_equal(alone.l1, Smoothed(hybrid.model, Uniform(0.5)).sample(x, rule, seed=0).certificate().l1)
    assert alone.alpha == 0.00015
    assert StopReason.DOMINATED in certificate.evidence.components[1].stop  # The original is untouched.
    with pytest.raises(PaperlibError, match="gathered with inputs"):
        hybrid.complete(x + 1, certificate)


def test_certify_at_clear_cases_need_few_evaluations():
    decision = Smoothed(create_half_space(0), Gaussian(0.5)).certify_at(create_points(1.0, 0.1, 0.5, -0.8), 0.5, seed=0)
    assert decision.certified.tolist() == [True, False, False, True]
    assert decision.label[[0, 3]].tolist() == [0, 1]
    assert decision.evaluations[[0, 1, 3]].max() < 1000


def test_certify_at_unreachable_radius_stops_early():
    decision = Hybrid(Spy(), Gaussian(0.5), Uniform(0.5)).certify_at(ORIGIN, 5, "l1")
    assert not decision.certified.item()
    assert decision.evaluations.item() < 400


def test_inputs_list_read_only_or_empty_are_accepted():
    smoothed = Smoothed(create_half_space(0), Gaussian(0.5))
    array = np.array([[0.0, 1.0], [0.0, -1.0]])
    array.flags.writeable = False
    assert smoothed.predict(array[:, ::-1]).tolist() == smoothed.predict([[1.0, 0], [-1.0, 0]]).tolist() == [1, 0]
    assert len(smoothed.certify(torch.zeros(0, 2))) == len(smoothed.predict(torch.zeros(0, 2))) == 0


def test_normal_uniform_noise_supports_predict_but_not_certify():
    smoothed = Smoothed(create_half_space(1), NormalUniform(0.5, 0.433))
    assert smoothed.predict(ORIGIN).item() == 0
    with pytest.raises(PaperlibError, match="no radius"):
        smoothed.certify(ORIGIN)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"alpha": 0}, "alpha must lie strictly between 0 and 1"),
        ({"alpha": 1}, "alpha must lie strictly between 0 and 1"),
        ({"alpha": float("nan")}, "alpha must be a finite number"),
        ({"n": 0}, "n must be an integer"),
        ({"n": 2.5}, "n must be an integer"),
        ({"n": 10**12}, "n must be at most"),
        ({"seed": -1}, "seed must be"),
        ({"early_stop": "false"}, "early_stop must be True or False"),
        ({"inputs": torch.zeros(1, 3)}, r"fails on inputs of shape \(3,\)"),
        ({"inputs": torch.zeros(2)}, "shape"),
        ({"inputs": torch.tensor(0.0)}, "batch axis"),
        ({"inputs": torch.zeros(1, 2, dtype=torch.uint8)}, "divide 8-bit pixels by 255"),
        ({"inputs": torch.tensor([[0, float("nan")]])}, "NaN or infinity"),
        ({"inputs": "cat.png"}, "array of numbers"),
    ],
)
@pytest.mark.parametrize("method", ["certify", "predict"])
def test_hybrid_invalid_argument_raises_one_line_error(method, arguments, message):
    with pytest.raises(PaperlibError, match=message) as error:
        getattr(Hybrid(create_half_space(0), Gaussian(1), Uniform(1)), method)(**{"inputs": ORIGIN} | arguments)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(("precision", "expected_notice_count"), [(None, 1), ("fp32", 0)])
def test_certify_long_job_suggests_bf16_once_unless_precision_is_set(
    precision, expected_notice_count, monkeypatch, capsys
):
    monkeypatch.setattr("paperlib.smoothing.classifiers.BF16_NOTICE_DELAY_SECONDS", -1)
    monkeypatch.setattr("paperlib.smoothing.classifiers.supports_native_bf16", lambda device: True)
    Smoothed(create_half_space(0.3), Gaussian(1), precision=precision).certify(ORIGIN)
    assert capsys.readouterr().err.count("native bf16") == expected_notice_count


def test_constructor_invalid_argument_raises():
    model = create_half_space(0)
    for construct, message in [
        (lambda: Hybrid(model, Uniform(1), Gaussian(1)), "a Gaussian and then a Uniform"),
        (lambda: Smoothed(model, 0.5), "noise must be"),
        (lambda: Smoothed("cifar10-nu-0.50", Gaussian(1)), "nn.Module"),
        (lambda: Smoothed(model, Gaussian(1), precision="half"), "precision must be one of"),
        (lambda: Smoothed(model, Gaussian(1), device="cuda:99").predict(ORIGIN), "cannot use the device"),
    ]:
        with pytest.raises(PaperlibError, match=message):
            construct()
