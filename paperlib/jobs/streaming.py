"""Certification of a model in memory on a stream of labeled data, one chunk at a time.

Each chunk is a stored run whose config has the hashes of the model, the noise and the chunk's contents. So a repeated
call continues only votes for the same function at the same images, even though a loader has no identity of its own.
An image's votes depend on no other image, so the merged chunks equal one call of `certify`.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import InitVar, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from paperlib.data.chunks import Chunk, iterate_chunks
from paperlib.data.dataset import Dataset
from paperlib.data.labeled_data import DatasetSplitData, open_labeled_data
from paperlib.data.source import DataSource
from paperlib.errors import PaperlibError
from paperlib.inference.evaluator import Evaluator, create_evaluator
from paperlib.jobs.certification import collect_votes, describe_model
from paperlib.jobs.certification_config import CertificationConfig
from paperlib.jobs.chunk_store import ChunkStore
from paperlib.jobs.inputs import DataOptions, count_evaluation_images
from paperlib.jobs.results import CertificationResult
from paperlib.models.dependencies import hash_dependencies, hash_model_dependencies
from paperlib.models.functions import convert_to_module
from paperlib.models.hashing import hash_model
from paperlib.models.wrappers import Network, wrap_model
from paperlib.smoothing.box_constraint import compute_max_displacements
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.smoothing.classifiers import SmoothedClassifier
from paperlib.smoothing.custom_noise import draw_probe_samples, draw_samples
from paperlib.smoothing.noise import Noise
from paperlib.storage.hashing import Config, hash_arrays, hash_config
from paperlib.storage.run_store import Run, RunStore
from paperlib.utils.progress import create_progress_bar, print_notice

_MAX_PROBE_ROWS = 256
_MAX_PROBE_VALUES = 2**21
_PROBE_BATCH_SIZE = 16
_USER_DATA_NAME = "the user's data"


@dataclass(frozen=True)
class ChunkStream:
    """The images to evaluate. `dataset` is set if they come from our own `Dataset`."""

    chunks: Iterator[Chunk]
    image_count: int | None
    dataset: Dataset | None = None
    holdout_count: int = 0

    @classmethod
    def open(
        cls, data: Any, classifier: SmoothedClassifier, split: str, image_count: int | None, check_range: bool
    ) -> Self:
        """Open a user's data, or a name or path with the preprocessing and the images of `paperlib certify`."""
        if not isinstance(data, str | Path | Dataset):
            labeled_data = open_labeled_data(data, check_range=check_range)
            return cls(iterate_chunks(labeled_data, image_count), image_count or labeled_data.image_count)
        model = wrap_model(convert_to_module(classifier.model))
        if isinstance(data, Dataset):
            dataset = data
        else:
            dataset = DataOptions(str(data)).load_for_model(model, None, partial(_count_outputs, classifier))
        available_count, holdout_count = count_evaluation_images(model, dataset, split)
        indices = dataset.select_indices(split, image_count or available_count, holdout_count)
        chunks = iterate_chunks(DatasetSplitData(dataset, dataset.resolve_split(split), indices))
        indexed_chunks = (replace(chunk, indices=indices[chunk.indices]) for chunk in chunks)
        return cls(indexed_chunks, len(indices), dataset, holdout_count)


def _count_outputs(classifier: SmoothedClassifier, shape: tuple[int, ...]) -> int:
    model = convert_to_module(classifier.model)
    with create_evaluator(model, torch.zeros(1, *shape), None, classifier.device) as evaluator:
        return evaluator.class_count


@dataclass
class _ChunkCertifier:
    """Finds or computes the votes of successive chunks. The first chunk fixes the seed and the precision."""

    classifier: SmoothedClassifier
    certification: CertificationConfig
    first_images: InitVar[Tensor]

    def __post_init__(self, first_images: Tensor) -> None:
        model = convert_to_module(self.classifier.model)
        noises = self.classifier.noises
        shape = tuple(first_images.shape[1:])
        self.model_hash = hash_model(model)
        samplers = [
            [hash_dependencies(noise), hash_arrays({"samples": draw_probe_samples(noise.sample, shape)})]
            for noise in noises
            if not noise.is_builtin
        ]
        # The chunks reuse this prepared model. An earlier one could make the hashes depend on earlier calls.
        self.classifier.prepared_models.clear()
        precision = self.classifier.precision
        device = self.classifier.device
        with self.classifier.prepared_models.open(self.classifier.model, first_images, precision, device) as prepared:
            evaluator = prepared.evaluator
            self.class_count = evaluator.class_count
            self.metadata = describe_model(model, shape, evaluator.device) | {"profile": None}
            self.identity = {
                "backend": [evaluator.precision, evaluator.device.type],
                "dependencies": hash_model_dependencies(prepared.module),
                "probe": None if type(model) is Network else _hash_probe_logits(evaluator, first_images, noises[0]),
                "samplers": samplers,
            }
        self.seed = self.certification.noise_seed
        self.computed_count = 0

    def build_config(self, source: DataSource, image_count: int) -> Config:
        profile = self.certification.profile.replace(image_count=image_count)
        return replace(self.certification, profile=profile).build_config(self.model_hash, source)

    def build_chunk_config(self, chunk: Chunk) -> Config:
        source = DataSource("chunk", hash_arrays({"inputs": chunk.images.cpu().numpy(), "labels": chunk.labels}))
        return self.build_config(source, len(chunk.labels)) | self.identity | {"seed": self.seed}

    def certify_chunk(self, chunk: Chunk, config: Config, store: RunStore, progress_bar: tqdm) -> CertificationResult:
        """Return the finished votes of `chunk`, whose run has `config`: stored, resumed or computed."""
        if not 0 <= chunk.labels.min() <= chunk.labels.max() < self.class_count:
            raise PaperlibError(
                f"the labels of data must be from 0 to {self.class_count - 1} for a model with {self.class_count} "
                f"outputs, got {chunk.labels.min()} to {chunk.labels.max()}"
            )
        start_count = progress_bar.n

        def compute_votes(run: Run) -> None:
            self.computed_count += len(chunk.labels)
            rule = self.certification.create_rule(chunk.labels)
            collect_votes(run, self.classifier, rule, chunk, self.seed, self.metadata, progress_bar)

        result = CertificationResult.from_run(store.get_or_compute("chunk", config, compute_votes))
        progress_bar.update(start_count + len(chunk.labels) - progress_bar.n)
        result.evidence.restore_noises(self.classifier.noises)
        result.evidence.store_custom_radii()
        self.seed = result.evidence.seed
        return replace(result, index=chunk.indices)


def _hash_probe_logits(evaluator: Evaluator, images: Tensor, noise: Noise) -> str:
    """Hash a user's model's logits, which show changes that its own hash misses, such as in a file that it reads.

    Noisy copies of `images` are included, since two models may agree on synthetic inputs that are far from the data.
    """
    row_count = min(_MAX_PROBE_ROWS, max(2, _MAX_PROBE_VALUES // images[0].numel()))
    rows = images[torch.arange(row_count) * len(images) // row_count].cpu()
    rows += torch.from_numpy(draw_samples(noise.sample, tuple(rows.shape), np.random.default_rng(0)))
    batches = (batch.to(evaluator.device, evaluator.dtype) for batch in rows.split(_PROBE_BATCH_SIZE))
    logits = [evaluator.compute_logits(batch).to("cpu", copy=True).double() for batch in batches]
    return hash_arrays({"logits": torch.cat([evaluator.probe_logits.cpu().double(), *logits]).numpy()})


def certify_stream(
    classifier: SmoothedClassifier,
    stream: ChunkStream,
    certification: CertificationConfig,
    options: CertificateOptions,
    chunk_store: ChunkStore,
) -> CertificationResult:
    """Return the merged votes for all of `stream`. Only the chunks' own runs are written, to `chunk_store`."""
    profile = certification.profile.replace_recipe(holdout_count=stream.holdout_count)
    certifier = None
    store = None
    results = []
    with ExitStack() as stack:
        progress_bar = create_progress_bar("Certifying", stream.image_count or 0, show=classifier.progress)
        stack.enter_context(progress_bar)
        for chunk in stream.chunks:
            if options.box:
                compute_max_displacements(chunk.images.cpu().numpy())  # Invalid pixels fail before sampling.
            if certifier is None:
                certifier = _ChunkCertifier(classifier, replace(certification, profile=profile), chunk.images)
            config = certifier.build_chunk_config(chunk)
            if store is None:
                store = stack.enter_context(chunk_store.lock_call(config | {"total_images": stream.image_count}))
            progress_bar.total = max(progress_bar.total, round(progress_bar.n) + len(chunk.labels))
            result = certifier.certify_chunk(chunk, config, store, progress_bar)
            if options.box:
                result.evidence.store_box_radii([chunk.images.cpu().numpy()])
            results.append(result)
    assert certifier is not None  # Empty data raises an error.
    image_count = sum(len(result.index) for result in results)
    reused_count = image_count - certifier.computed_count
    if reused_count and classifier.progress:
        print_notice(f"Reused the stored votes of {reused_count:,} images, from {chunk_store.root}.")

    if stream.dataset:
        stream.dataset.check_unchanged()
        source = stream.dataset.source
    else:
        source = DataSource(_USER_DATA_NAME, hash_config({"": [result.run.config["data"] for result in results]}))
    config = certifier.build_config(source, image_count)
    merged = CertificationResult.concatenate(Run(chunk_store.root, config, {}), results)
    return replace(merged, options=options)
