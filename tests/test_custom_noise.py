"""A user's own noise: its radii, its random stream, early stopping, and stored runs."""

import json
import math
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import stats

from paperbook.simulation import create_half_space
from paperlib import CertifyingNoise, Gaussian, Hybrid, NormalUniform, PaperlibError, Smoothed, Uniform, load_run
from paperlib.smoothing.custom_noise import draw_probe_samples
from paperlib.smoothing.evidence import Evidence
from paperlib.smoothing.stopping import MaxRadiusRule

MODEL = create_half_space(0.5)
POINTS = torch.tensor([[0.0, 0.0], [0.3, 1.0], [0.5, 0.0], [-1.0, 0.0]])
DISTANCES = 0.5 - POINTS[:, 0].numpy()
P = np.array([0.2, 0.5, 0.7, 0.99])


class Laplace(CertifyingNoise):
    def sample(self, shape, seed=None):
        return np.random.default_rng(seed).laplace(0, self.sigma / 2**0.5, shape)

    def l1_radius(self, p):
        return -self.sigma / 2**0.5 * np.log(2 * (1 - p))


class GaussianSampler(CertifyingNoise):
    def sample(self, shape, seed=None):
        return Gaussian(self.sigma).sample(shape, seed)


class L2Only(GaussianSampler):
    def l2_radius(self, p, rival=None):
        return Gaussian(self.sigma).l2_radius(p, rival=rival)


class LinfOnly(GaussianSampler):
    def linf_radius(self, p, dim):
        return self.sigma * stats.norm.ppf(p) / math.sqrt(dim)


def test_laplace_radius_on_half_space_is_sound_and_tight_with_early_stopping():
    certificate = Smoothed(MODEL, Laplace(0.5)).certify(POINTS, seed=0)
    assert certificate.label.tolist() == [0, 0, -1, 0]
    assert (certificate.l1 <= DISTANCES).all()
    assert (certificate.l1 >= 0.9 * DISTANCES).all()
    assert certificate.evaluations.mean() < 60_000


def test_compute_radii_from_one_norm_follows_norm_inequalities():
    l1 = np.r_[0, 0, Laplace(1).l1_radius(P[2:])]
    l2 = Gaussian(1).l2_radius(P)
    assert Laplace(1).compute_radii(P, 16) == pytest.approx(np.stack([l1, l1 / 4, l1 / 16]))
    assert L2Only(1).compute_radii(P, 16) == pytest.approx(np.stack([l2, l2, l2 / 4]))
    assert LinfOnly(1).compute_radii(P, 16) == pytest.approx(np.stack([l2 / 4] * 3))
    assert Laplace(1).linf_radius(P, 16) == pytest.approx(l1 / 16)
    assert L2Only(1).l1_radius(0.6, rival=0.1) == Gaussian(1).l1_radius(0.6, rival=0.1)


def test_radius_method_for_one_number_with_extra_fields_is_supported():
    @dataclass(frozen=True)
    class Scalar(Laplace):
        note: str = "text"

        def l1_radius(self, p):
            return -self.sigma / 2**0.5 * math.log(2 * (1 - p))

    assert Scalar(1).compute_radii(P, 4) == pytest.approx(Laplace(1).compute_radii(P, 4))
    assert str(Scalar(1)) == "Scalar(1, 'text')"


def test_early_stopping_with_tiny_linf_radii_keeps_most_of_the_radius():
    model = create_half_space(0.5, [1.0] * 400)
    certificate = Smoothed(model, LinfOnly(0.5)).certify(torch.zeros(1, 400), 16_000, seed=0)
    assert 0.92 * 0.025 < certificate.linf[0] <= 0.025


def test_stream_keys_are_distinct_and_builtin_keys_are_unchanged():
    class Derived(Gaussian):
        kind = "gaussian"

    noises = [Gaussian(1), Uniform(1), NormalUniform(1, 1), Laplace(1), L2Only(1), LinfOnly(1), Derived(1)]
    keys = [noise.stream_key for noise in noises]
    assert keys[:3] == [(0,), (1,), (2,)]
    assert len(set(keys)) == len(keys)
    evaluations = [Smoothed(MODEL, noise).certify(POINTS, 1000, seed=0).l2 for noise in (Gaussian(1), Derived(1))]
    assert not np.array_equal(*evaluations)


def test_add_to_with_custom_sampler_follows_torch_seed():
    torch.manual_seed(0)
    samples = Laplace(2**0.5).add_to(torch.zeros(20_000))
    assert samples.dtype == torch.float32
    assert stats.kstest(samples, stats.laplace.cdf).pvalue > 1e-3
    assert not torch.equal(Laplace(2**0.5).add_to(torch.zeros(20_000)), samples)
    torch.manual_seed(0)
    assert torch.equal(Laplace(2**0.5).add_to(torch.zeros(20_000)), samples)


def test_add_to_with_subclass_of_builtin_noise_uses_its_sampler():
    class Shifted(Gaussian):
        def sample(self, shape, seed=None):
            return super().sample(shape, seed) + 100

    assert (Shifted(1).add_to(torch.zeros(10)) > 90).all()


@pytest.mark.parametrize("base", [Gaussian, Uniform])
def test_subclass_of_builtin_noise_with_own_sampler_is_not_certified(base):
    noise = type("Narrow", (base,), {"sample": Laplace.sample})(1)
    pair = (noise, Uniform(1)) if base is Gaussian else (Gaussian(1), noise)
    for classifier in (Smoothed(MODEL, noise), Hybrid(MODEL, *pair)):
        with pytest.raises(PaperlibError, match="overrides sample"):
            classifier.certify(POINTS, 100)
    assert Smoothed(MODEL, noise).predict(POINTS[-1:], seed=0).tolist() == [0]


def test_evaluation_keeps_its_radii_after_value_that_noise_reads_changes(tmp_path):
    class Scaled(CertifyingNoise):
        factor = 1

        def sample(self, shape, seed=None):
            return Laplace(self.factor * self.sigma).sample(shape, seed)

        def l1_radius(self, p):
            return Laplace(self.factor * self.sigma).l1_radius(p)

    smoothed = Smoothed(MODEL, Scaled(0.5))
    expected = smoothed.certify(POINTS, 1000, seed=0).l1
    evaluation = smoothed.evaluate((POINTS, [0] * 4), 1000, seed=0)
    Scaled.factor = 10
    for result in (evaluation, evaluation.with_options(box=True), load_run(evaluation.save(tmp_path / "run"))):
        assert np.array_equal(result.certificate.l1, expected)


def test_custom_sampler_is_never_called_concurrently(monkeypatch):
    lock = threading.Lock()

    class Exclusive(Laplace):
        def sample(self, shape, seed=None):
            assert lock.acquire(blocking=False)
            samples = super().sample(shape, seed)
            threading.Event().wait(0.002)  # Lets another thread run.
            lock.release()
            return samples

    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert 0.4 < Smoothed(MODEL, Exclusive(0.5)).certify(POINTS[:1], 8000, seed=0, early_stop=False).l1[0] <= 0.5


@pytest.mark.parametrize("shape", [(1,), (2,), (3, 32, 32)])
@pytest.mark.parametrize("levels", [(-1.0, 1.0), (-1.0, 0.0, 1.0)])
def test_draw_probe_samples_accepts_discrete_noise(shape, levels):
    samples = draw_probe_samples(lambda shape, rng: rng.choice(levels, shape), shape)
    assert tuple(np.unique(samples)) == levels


def sample_antithetic_pairs(self, shape, seed):
    samples = seed.normal(size=(shape[0] // 2, *shape[1:]))
    return np.concatenate([samples, -samples])


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"sample": lambda self, shape, seed: np.random.default_rng(0).normal(size=shape)}, r"default_rng\(seed\)"),
        ({"sample": lambda self, shape, seed: np.random.default_rng().normal(size=shape)}, r"default_rng\(seed\)"),
        ({"sample": lambda self, shape, seed: np.zeros(shape) + seed.normal(size=shape[1:])}, "each row"),
        ({"sample": lambda self, shape, seed: seed.normal(size=shape[1:])}, "values of shape"),
        ({"sample": lambda self, shape: np.zeros(shape)}, "NumPy generator"),
        ({"sample": lambda self, shape, seed: np.resize(seed.normal(size=(4, 2)), shape)}, "repeated or negated"),
        ({"sample": sample_antithetic_pairs}, "repeated or negated"),
        ({"l1_radius": lambda self, p: p * np.nan}, "finite radius"),
        ({"l1_radius": lambda self, p: np.log(p)}, "at least 0"),
        ({"l1_radius": lambda self, p: -np.log(p)}, "must not decrease"),
        ({"l1_radius": CertifyingNoise.l1_radius}, "must define l1_radius, l2_radius or linf_radius"),
    ],
)
def test_faulty_noise_raises(methods, message):
    with pytest.raises(PaperlibError, match=message):
        Smoothed(MODEL, type("Faulty", (Laplace,), methods)(1)).certify(POINTS, 100)


def test_two_class_without_rival_parameter_raises():
    with pytest.raises(PaperlibError, match="parameter rival"):
        Smoothed(MODEL, Laplace(1)).certify(POINTS, two_class=True)


def test_unpacked_votes_resume_with_custom_noise():
    smoothed = Smoothed(MODEL, Laplace(0.5))
    rule = MaxRadiusRule(4000, 100, 0.001)
    snapshots = []
    expected = smoothed.sample(POINTS, rule, 0, on_step=lambda evidence: snapshots.append(evidence.pack()[0]))
    assert json.loads(json.dumps(snapshots[0]))["noises"][0]["name"] == "Laplace(0.5)"
    unfinished = Evidence.unpack(*expected.pack())
    unfinished.clear()
    resumed = smoothed.sample(POINTS, rule, resume=unfinished)
    assert np.array_equal(resumed.certificate().l1, expected.certificate().l1)
    with pytest.raises(PaperlibError, match="cannot resume"):
        Smoothed(MODEL, L2Only(0.5)).sample(POINTS, rule, resume=resumed)


def test_saved_run_reopens_without_its_noise_class(tmp_path, run_cli):
    class Local(L2Only):
        pass

    evaluation = Smoothed(MODEL, Local(0.5)).evaluate((POINTS, [0] * 4), 2000, seed=0)
    loaded = load_run(load_run(evaluation.save(tmp_path / "first")).save(tmp_path / "second"))
    assert "Local(0.5)" in loaded.caption
    for options in ({}, {"two_class": True}, {"box": True, "exact_l2": True}):
        for norm in ("l1", "l2", "linf"):
            assert loaded.with_options(**options).acr(norm) == evaluation.with_options(**options).acr(norm) > 0
    assert json.loads(run_cli("report", tmp_path / "second", "--json"))["acr_l2"] == evaluation.acr("l2")
    with pytest.raises(PaperlibError, match="has no code"):
        loaded.certificate.evidence.components[0].noise.sample(3)
    Smoothed(MODEL, Laplace(0.5)).evaluate((POINTS, [0] * 4), 100).save(tmp_path / "laplace")
    with pytest.raises(PaperlibError, match="parameter rival"):
        load_run(tmp_path / "laplace").with_options(two_class=True).acr()
