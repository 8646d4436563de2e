"""Subspace attacks on the built-in encoders' features, as stored runs."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paperlib.abstention.linear import LinearProbe
from paperlib.abstention.losses import FEATURE_COUNT
from paperlib.abstention.measuring import Neighborhood, iterate_subspaces
from paperlib.abstention.tradeoff import Tradeoff
from paperlib.data.dataset import EVALUATION_SPLITS, select_evenly_spaced
from paperlib.data.source import DataSource
from paperlib.inference.devices import DeviceLike
from paperlib.jobs.encoder_recipes import ENCODERS, create_encoder_training_job, get_pretrained_encoder_name
from paperlib.jobs.encoding import load_features
from paperlib.jobs.features import LabeledFeatures
from paperlib.jobs.lookup import MissingRunError, RunLookup
from paperlib.jobs.training import TrainingJob
from paperlib.models.loading import ModelSpec
from paperlib.models.weight_files import find_run_weights, list_pretrained_models
from paperlib.storage.run_store import METHODS, Run, RunStore
from paperlib.storage.tensor_file import read_header
from paperlib.utils.progress import format_duration, print_notice
from paperlib.utils.rng import Purpose, derive_seed
from paperlib.utils.typing import FloatArray
from paperlib.utils.validation import check_choice, check_int, check_non_negative

POINTS_FILENAME = "points.npz"
Arrays = dict[str, np.ndarray]
Metadata = dict[str, Any]


@dataclass(frozen=True)
class AttackResult:
    """The trade-off of the abstaining nearest-neighbor classifier on one split. `n2` is the feature count."""

    tradeoff: Tradeoff
    fitted_count: int
    kept_count: int  # Training points that survive σ: the m of Theorem 5.1.
    n2: int
    caption: str


@dataclass(frozen=True)
class ProbeResult:
    """A linear probe's results on each test point.

    `length` is the length of the shortest attack along the point's subspace. `length_at_margin` is the same
    against a probe that abstains within `required_margin` of a decision boundary.
    """

    wrong: np.ndarray
    margin: FloatArray
    length: FloatArray
    length_at_margin: FloatArray
    required_margin: float
    caption: str


class AttackJob:
    """Finds or computes the attack runs of one profile on one copy of its data set.

    The `laptop` and `gpu` profiles use the pretrained encoders on any copy. `images` limits the test points, and
    `steps` shortens training, for a trial. If `read_only`, a missing run raises MissingRunError.
    """

    def __init__(
        self,
        profile: str = "laptop",
        *,
        images: int | None = None,
        seed: int = 0,
        steps: int | None = None,
        data: str | Path | None = None,
        store: RunStore | None = None,
        device: DeviceLike = None,
        read_only: bool = False,
    ) -> None:
        self.profile = profile
        self.steps = steps
        self.seed = check_int("seed", seed, minimum=0)
        self.device = device
        settings = self.create_training_job("supervised").profile.replace(image_count=images)
        self.image_count = settings.image_count
        self.holdout_count = settings.recipe.holdout_count
        self.lookup = RunLookup.open(settings.dataset, data, store)
        if read_only:
            self.lookup = replace(self.lookup, read_only=True)
        self.store = self.lookup.store
        self.dataset = self.lookup.dataset
        self._neighborhoods: dict[tuple[str, int], Neighborhood] = {}

    def create_training_job(self, encoder: str) -> TrainingJob:
        """Return the job that trains `encoder` under this profile."""
        job = create_encoder_training_job(self.profile, ENCODERS[check_choice("encoder", encoder, ENCODERS)])
        return replace(job, profile=job.profile.replace_recipe(steps=self.steps))

    def measure_tradeoff(
        self,
        encoder: str,
        sigma: float = 0.0,
        n3: int = 1,
        split: str = "test",
        *,
        fit_holdout: bool = True,
        images: int | None = None,
    ) -> AttackResult:
        """Attack Algorithm 1 on the test or validation points.

        Args:
            encoder: A key of `ENCODERS`.
            sigma: The outlier-removal distance.
            n3: The dimension of the adversary's subspace.
            split: "test" or "validation".
            fit_holdout: Whether to fit the held-out training images too. It applies only to the test split.
            images: The number of test points, if fewer than the job's.
        """
        is_test = check_choice("split", split, EVALUATION_SPLITS) == "test"
        holdout_count = 0 if is_test and fit_holdout else self.holdout_count
        if is_test:
            query_count = min(check_int("images", images or self.image_count), self.image_count)
        else:
            query_count = self.holdout_count
        settings = {
            "sigma": check_non_negative("sigma", sigma),
            "n3": check_int("n3", n3, maximum=FEATURE_COUNT),
            "split": split,
            "held_out": holdout_count,
            "images": query_count,
        }

        def compute(weights_path: Path) -> tuple[Arrays, Metadata]:
            neighborhood = self._fit_neighborhood(weights_path, holdout_count)
            queries, true_labels = self._load_queries(weights_path, split, query_count)
            seed = self.seed if is_test else derive_seed(self.seed, Purpose.VALIDATION)
            tradeoff = neighborhood.measure(queries, true_labels, sigma, n3, seed)
            arrays: Arrays = {
                "distance": tradeoff.distance,
                "critical": tradeoff.critical,
                "wrong": tradeoff.wrong,
                "rival": tradeoff.rival,
            }
            kept_count = int(neighborhood.get_kept_mask(sigma).sum())
            return arrays, {"fitted": len(neighborhood.points), "kept": kept_count, "n2": FEATURE_COUNT}

        run = self._get_or_compute_run("attack", encoder, settings, compute)
        arrays = run.read_arrays(POINTS_FILENAME)
        tradeoff = Tradeoff(arrays["distance"], arrays["critical"], arrays["wrong"], arrays["rival"])
        metadata = run.metadata
        return AttackResult(tradeoff, metadata["fitted"], metadata["kept"], metadata["n2"], _format_caption(run))

    def measure_probe(self, encoder: str, n3: int = 1) -> ProbeResult:
        """Attack a linear probe fitted to every training image. Its required margin is its median training margin."""
        settings = {"n3": check_int("n3", n3, maximum=FEATURE_COUNT), "split": "test", "images": self.image_count}

        def compute(weights_path: Path) -> tuple[Arrays, Metadata]:
            features, labels = self._load_features(weights_path, "train")
            queries, true_labels = self._load_queries(weights_path, "test", self.image_count)
            probe = LinearProbe.fit(features, labels)
            predicted_labels, margins = probe.predict(queries)
            _, training_margins = probe.predict(features)
            required_margin = float(np.median(training_margins))
            lengths = np.empty(len(queries))
            lengths_at_margin = np.empty(len(queries))
            for rows, directions in iterate_subspaces(len(queries), FEATURE_COUNT, n3, self.seed):
                attack = partial(probe.attack, queries[rows], true_labels[rows], directions)
                lengths[rows] = attack(0).length
                lengths_at_margin[rows] = attack(required_margin).length
            arrays: Arrays = {
                "wrong": predicted_labels != true_labels,
                "margin": margins,
                "length": lengths,
                "length_at_margin": lengths_at_margin,
            }
            return arrays, {"fitted": len(features), "margin_needed": required_margin}

        run = self._get_or_compute_run("probe", encoder, settings, compute)
        arrays = run.read_arrays(POINTS_FILENAME)
        return ProbeResult(
            wrong=arrays["wrong"],
            margin=arrays["margin"],
            length=arrays["length"],
            length_at_margin=arrays["length_at_margin"],
            required_margin=run.metadata["margin_needed"],
            caption=_format_caption(run),
        )

    def find_encoder_weights(self, encoder: str) -> Path:
        """Return the path of the encoder's weights: pretrained, stored, or else trained by this call."""
        job = self.create_training_job(encoder)
        path = None
        if self.profile in ("laptop", "gpu") and not self.steps:
            path = list_pretrained_models().get(get_pretrained_encoder_name(encoder))
        path = path or self.lookup.find_weights(job)
        if path is None:
            self.lookup.check_writable(job)
            if self.profile != "quick":
                seconds = sum(job.estimate_duration(self.dataset, self.device))
                print_notice(f"Expected time: about {format_duration(seconds)} to {job}.")
            path = find_run_weights(job.run(self.dataset, self.store, self.device))
        assert path is not None
        return path

    def get_encoder_profile(self, encoder: str) -> str:
        """Return the profile that trained `encoder`. For a pretrained encoder, it may differ from this job's."""
        return read_header(self.find_encoder_weights(encoder))["card"]["profile"]

    def _get_or_compute_run(
        self, stage: str, encoder: str, settings: dict[str, Any], compute: Callable[[Path], tuple[Arrays, Metadata]]
    ) -> Run:
        """Return the finished run with these `settings`. If it is missing, call `compute` on the encoder's weights."""
        weights_path = self.find_encoder_weights(encoder)
        header = read_header(weights_path)
        source = self.dataset.source
        config = {"stage": stage, "method": METHODS[stage], "weights": header["hash"], "data": source.to_dict()}
        config |= settings | {"seed": self.seed}
        title = " ".join([stage, encoder, *(f"{key}={settings[key]:g}" for key in ("sigma", "n3") if key in settings)])

        def finish_run(run: Run) -> None:
            if self.profile != "quick":
                print_notice(f"Computing: {title}, on {settings['images']:,} {settings['split']} images of {source}.")
            start_time = time.monotonic()
            arrays, metadata = compute(weights_path)
            run.write_arrays(POINTS_FILENAME, arrays)
            card = header["card"]
            architecture = header["network"]["architecture"]
            run.save_metadata(
                profile=card["profile"],
                model={"encoder": encoder, "architecture": architecture, "loss": card["loss"], "data": card["data"]},
                **metadata,
                seconds=round(time.monotonic() - start_time, 1),
                finished=True,
            )

        if self.lookup.read_only and not any(self.store.find_runs(config)):
            raise MissingRunError(title)
        return self.store.get_or_compute(f"{title} {settings['split']} {source.name}", config, finish_run)

    def _load_features(self, weights_path: Path, split: str) -> LabeledFeatures:
        return load_features(ModelSpec(str(weights_path)), self.dataset, split, self.device)

    def _load_queries(self, weights_path: Path, split: str, query_count: int) -> LabeledFeatures:
        features, labels = self._load_features(weights_path, "test" if split == "test" else "train")
        indices = select_evenly_spaced(len(features), split, query_count, self.holdout_count)
        return features[indices], labels[indices]

    def _fit_neighborhood(self, weights_path: Path, holdout_count: int) -> Neighborhood:
        """Fit all but the last `holdout_count` training points. Only the latest fit is cached, since each is large."""
        key = (str(weights_path), holdout_count)
        if key not in self._neighborhoods:
            features, labels = self._load_features(weights_path, "train")
            train_count = len(features) - holdout_count
            self._neighborhoods = {key: Neighborhood(features[:train_count], labels[:train_count], self.device)}
        return self._neighborhoods[key]


def measure_validation_and_test(
    job: AttackJob, encoder: str, sigma: float = 0.0, n3: int = 1
) -> tuple[AttackResult, AttackResult]:
    """Attack one fitted classifier on two splits that it has not seen: one to select τ, and one to report."""
    validation = job.measure_tradeoff(encoder, sigma, n3, "validation", fit_holdout=False)
    test = job.measure_tradeoff(encoder, sigma, n3, "test", fit_holdout=False)
    return validation, test


def _format_caption(run: Run) -> str:
    config = run.config
    model = run.metadata["model"]
    training_note = f", trained on {DataSource.from_dict(model['data'])}" if model["data"] != config["data"] else ""
    return (
        f"Profile {run.metadata['profile']}; {config['images']:,} {config['split']} images of "
        f"{DataSource.from_dict(config['data'])}, against {run.metadata['fitted']:,} training images; "
        f"{model['encoder']} features{training_note}; n3 = {config['n3']}."
    )
