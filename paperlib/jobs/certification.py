"""Certification and prediction as stored, resumable jobs."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from paperlib.data.chunks import Chunk, iterate_chunks
from paperlib.data.dataset import Dataset
from paperlib.data.labeled_data import DatasetSplitData
from paperlib.errors import PaperlibError
from paperlib.inference.devices import DeviceLike, describe_device, resolve_device
from paperlib.inference.probe_logits import ProbeLogits
from paperlib.jobs.certification_config import CertificationConfig
from paperlib.jobs.executor import TaskExecutor
from paperlib.jobs.inputs import DataOptions, count_evaluation_images
from paperlib.jobs.preflight import format_preflight_summary
from paperlib.jobs.results import CertificationResult
from paperlib.jobs.sharding import NumericBackend, Shard, ShardedRun, remove_shards
from paperlib.models.functions import FunctionModel
from paperlib.models.loading import ModelSpec
from paperlib.models.wrappers import Network, NormalizedModel
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.smoothing.classifiers import SmoothedClassifier
from paperlib.smoothing.evidence import Evidence
from paperlib.smoothing.noise import Noise
from paperlib.smoothing.stopping import StoppingRule
from paperlib.storage.hashing import Config
from paperlib.storage.run_store import Run, RunStore
from paperlib.training.config import get_profile
from paperlib.utils.progress import print_notice
from paperlib.utils.rng import resolve_seed
from paperlib.utils.typing import IntArray

SAVE_INTERVAL_SECONDS = 1.0
_SAMPLING_TO_SAVING_RATIO = 50  # Saving takes under 2% of a job's time.


@dataclass(frozen=True)
class CertificationJob:
    """Collects the votes that `certification` describes for one model on one data set."""

    certification: CertificationConfig
    model_spec: ModelSpec
    dataset: Dataset
    device: DeviceLike = None

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached probe logits, so that each worker process computes its own."""
        return {name: value for name, value in vars(self).items() if name != "_probe_logits"}

    def run(
        self, store: RunStore, executor: TaskExecutor | None = None, preflight: Callable[[], None] | None = None
    ) -> CertificationResult:
        """Return the finished result: stored, resumed or computed.

        The run is sharded if `executor` uses other processes, or if the images do not fit in memory together.
        Once a run has shards, it keeps them.

        Args:
            store: Where to look the run up and to write it.
            executor: Runs the shards. By default, this process does.
            preflight: Called before anything is written, unless the result is stored. It may raise.
        """
        config, run = self._look_up(store)
        if run:
            print_notice(f"Reusing the stored run {run.directory}, computed on {run.metadata['device']}.")
            return CertificationResult.from_run(run)
        if preflight:
            preflight()
        title = f"{self.certification} {self.certification.split} {self.dataset.source.name}"
        run = store.get_or_compute(title, config, partial(self._compute, executor=executor or TaskExecutor()))
        self._check_model_unchanged(run.config, run.metadata.get("answers"))  # Another process may have computed it.
        return CertificationResult.from_run(run)

    def select_indices(self) -> IntArray:
        """Return the indices of the images to evaluate."""
        profile = self.certification.profile
        split = self.certification.split
        indices = self.dataset.select_indices(split, profile.image_count, profile.recipe.holdout_count)
        return indices[: self.certification.image_count]

    @cached_property
    def _probe_logits(self) -> ProbeLogits:
        return ProbeLogits.compute(self.model_spec.model, self.dataset.shape)

    def _look_up(self, store: RunStore) -> tuple[Config, Run | None]:
        """Return this job's config, and its finished run if `store` has one.

        The config gets a revision number if a model with the same hash but other logits has a run.
        """
        config = self.certification.build_config(self.model_spec.hash, self.dataset.source)
        while True:
            runs = list(store.find_started_runs(config))
            if all(self._probe_logits.matches(run.metadata.get("answers")) for run in runs):
                return config, next((run for run in runs if run.finished), None)
            config = config | {"revision": config.get("revision", 1) + 1}

    def _check_model_unchanged(self, config: Config, expected_logits: list[float] | None) -> None:
        if self.model_spec.hash != config["weights"] or not self._probe_logits.matches(expected_logits):
            raise PaperlibError(
                f"{self.model_spec.name} is not the same model in every process: was its file or code changed?"
            )

    def _compute(self, run: Run, executor: TaskExecutor) -> None:
        """Finish a new or interrupted `run`."""
        self._check_model_unchanged(run.config, run.metadata.get("answers"))
        indices = self.select_indices()
        shards_per_job = math.ceil(len(indices) / self.dataset.chunk_size / executor.job_count)
        if "shards" not in run.metadata and (shards_per_job > 1 or not executor.in_process):
            self._create_shards(run, indices, min(shards_per_job * executor.job_count, len(indices)))
        if "shards" in run.metadata:
            sharded_run = ShardedRun.from_run(run, indices, run.metadata["shards"], run.metadata["seed"])
            compute_shard = partial(self._compute_shard, expected_logits=run.metadata.get("answers"))
            sharded_run.compute_pending(compute_shard, executor)
            sharded_run.merge()
        else:
            self._collect_votes(run, indices, self.certification.noise_seed)
        remove_shards(run)

    def _create_shards(self, run: Run, indices: IntArray, shard_count: int) -> None:
        """Record `run` as sharded. Votes that it already has move to its shards."""
        remove_shards(run)
        if run.metadata:
            partial_result = CertificationResult.from_run(run)
            seed = partial_result.evidence.seed
            load_images = partial(self.dataset.load_images, self.dataset.resolve_split(self.certification.split))
            ShardedRun.from_run(run, indices, shard_count, seed).distribute_votes(partial_result, load_images)
        else:
            seed = resolve_seed(self.certification.noise_seed)
        run.save_metadata(shards=shard_count, seed=seed, answers=self._probe_logits.values)

    def _compute_shard(self, shard: Shard, backend: NumericBackend | None, expected_logits: list[float] | None) -> None:
        """Finish `shard` on the `backend` of the other shards. This may run in another process."""
        device_type = resolve_device(self.device).type
        if backend and backend.device_type != device_type:
            raise PaperlibError(
                f"the other shards ran on a {backend.device_type} device, so this one must too, got {device_type}"
            )
        self._check_model_unchanged(shard.config, expected_logits)
        precision = backend.precision if backend else None
        shard.store.get_or_compute(
            shard.title,
            shard.config,
            lambda run: self._collect_votes(run, shard.indices, shard.config["seed"], precision, show_progress=False),
        )

    def _collect_votes(
        self, run: Run, indices: IntArray, seed: int | None, precision: str | None = None, show_progress: bool = True
    ) -> None:
        """Sample the images at `indices`, resuming from the votes in `run` and saving to it periodically."""
        profile = self.certification.profile
        model = self.model_spec.model
        device = resolve_device(self.device)
        split = self.dataset.resolve_split(self.certification.split)
        images = self.dataset.load_images(split, indices)
        true_labels = self.dataset.load_labels(split)[indices]
        self.dataset.check_unchanged()
        metadata = describe_model(model, self.dataset.shape, device)
        metadata |= {"profile": profile.name, "answers": self._probe_logits.values}
        if "evidence" in run.metadata:
            precision = run.metadata["evidence"]["precision"]
        elif precision is None:
            precision = profile.precision
        classifier = SmoothedClassifier(
            model, self.certification.noises, precision=precision, device=device, progress=show_progress
        )
        chunk = Chunk(torch.from_numpy(np.ascontiguousarray(images)), true_labels, indices)
        collect_votes(run, classifier, self.certification.create_rule(true_labels), chunk, seed, metadata)

    def apply_options(self, result: CertificationResult, options: CertificateOptions) -> CertificationResult:
        """Return `result` under `options`. For the box constraint, its images are read again, a chunk at a time."""
        if options.box:
            split_data = DatasetSplitData(
                self.dataset, self.dataset.resolve_split(self.certification.split), result.index
            )
            result.evidence.store_box_radii(chunk.images.numpy() for chunk in iterate_chunks(split_data))
            self.dataset.check_unchanged()
        return replace(result, options=options)


def describe_model(model: nn.Module, shape: tuple[int, ...], device: torch.device) -> dict[str, Any]:
    """Return a run's metadata on `model`, its input `shape` and its `device`."""
    if isinstance(model, NormalizedModel):
        description = {"architecture": model.architecture} | {key: model.card.get(key) for key in ("loss", "data")}
    else:
        name = model.name if isinstance(model, FunctionModel) else type(model).__name__
        description = {"architecture": name, "loss": None, "data": None}
    return {"model": description, "shape": list(shape), "device": describe_device(device)}


def collect_votes(
    run: Run,
    classifier: SmoothedClassifier,
    rule: StoppingRule,
    chunk: Chunk,
    seed: int | None,
    metadata: dict[str, Any],
    progress_bar: tqdm | None = None,
) -> None:
    """Sample `chunk`, resuming from the votes in `run` and saving to it periodically, with `metadata`."""
    saved_evidence = CertificationResult.from_run(run).evidence if run.metadata else None
    start_time = time.monotonic() - run.metadata.get("seconds", 0)
    next_save_time = 0.0

    def save_periodically(evidence: Evidence) -> None:
        nonlocal next_save_time
        now = time.monotonic()
        if now < next_save_time and not evidence.finished:
            return
        result = CertificationResult(run, evidence, chunk.labels, chunk.indices)
        result.save(**metadata, done=evidence.completed_count, seconds=round(now - start_time, 1))
        save_seconds = time.monotonic() - now
        next_save_time = now + max(SAVE_INTERVAL_SECONDS, _SAMPLING_TO_SAVING_RATIO * save_seconds)

    classifier.sample(chunk.images, rule, seed, saved_evidence, save_periodically, progress_bar)


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The sampling options of `certify` and `predict`. A None takes the model's or its profile's value."""

    stage: str
    profile_name: str | None
    n: int | None
    image_count: int | None
    precision: str | None
    split: str
    alpha: float
    seed: int | None
    early_stop: bool
    n0: int = CertificationConfig.n0
    radii: tuple[float, ...] = ()
    norm: str = CertificationConfig.norm


def create_certification_job(
    model_spec: ModelSpec,
    noises: tuple[Noise, ...],
    options: SamplingOptions,
    data_options: DataOptions,
    device: DeviceLike,
) -> CertificationJob:
    """Load the data and build a job. The model's card supplies what the options leave unset."""
    model = model_spec.model
    profile = get_profile(options.profile_name or model.card.get("profile", "laptop"))
    if not isinstance(model, Network):
        profile = replace(profile, precision=None)
    profile = profile.replace(n=options.n, image_count=options.image_count, precision=options.precision)
    # Built first, so that an invalid option fails before the data is loaded.
    certification = CertificationConfig(
        profile,
        noises,
        stage=options.stage,
        split=options.split,
        n0=options.n0,
        alpha=options.alpha,
        seed=options.seed,
        early_stop=options.early_stop,
        radii=options.radii,
        norm=options.norm,
    )
    dataset = data_options.load_for_model(model, profile.dataset if options.profile_name else None)
    holdout_count = 0
    # Counting a built-in test split could start a download, which a stored run does not need.
    if options.split == "validation" or data_options.data or not dataset.builtin_info:
        available_count, holdout_count = count_evaluation_images(model, dataset, options.split)
        if options.image_count is None:
            profile = profile.replace(image_count=min(profile.image_count, available_count))
    profile = profile.replace_recipe(holdout_count=holdout_count)
    return CertificationJob(replace(certification, profile=profile), model_spec, dataset, device)


def run_with_preflight(
    job: CertificationJob, store: RunStore, executor: TaskExecutor, allow_low_accuracy: bool
) -> CertificationResult:
    """Run `job`. Unless its result is stored, first print a summary of the model on clean images.

    Raises:
        PaperlibError: If the job is long and the clean accuracy suggests a mistake, unless `allow_low_accuracy`.
    """
    certification = job.certification
    sample_count = certification.image_count * certification.profile.n * len(certification.noises)

    def print_preflight_summary() -> None:
        summary = format_preflight_summary(
            job.model_spec.model,
            job.dataset,
            certification.split,
            job.select_indices(),
            0 if allow_low_accuracy else sample_count,
        )
        print_notice(summary)

    return job.run(store, executor, print_preflight_summary)
