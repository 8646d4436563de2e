"""How long a job will take on this machine, from a second or two of the same work on blank images."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial

import numpy as np
import torch
from scipy.special import ndtr

from paperbook.simulation import simulate_votes
from paperlib.data.dataset import Dataset
from paperlib.inference.devices import DeviceLike, resolve_device
from paperlib.inference.evaluator import create_evaluator
from paperlib.jobs.certification_config import CertificationConfig
from paperlib.jobs.training import TrainingJob
from paperlib.models.wrappers import Network
from paperlib.smoothing.vote_counter import VoteCounter
from paperlib.utils.progress import measure_seconds_per_call
from paperlib.utils.rng import Purpose


def estimate_durations(
    jobs: Sequence[TrainingJob | CertificationConfig], dataset: Dataset, device: DeviceLike
) -> list[float]:
    """Estimate the seconds of each job. Jobs that differ only in seed, σ or β cost the same, so one is timed."""
    training_seconds: dict[object, tuple[float, float]] = {}
    sampling_seconds: dict[object, float] = {}
    warmup_jobs: set[TrainingJob] = set()
    estimates = []
    for job in jobs:
        if isinstance(job, TrainingJob):
            if (training_key := (job.profile, job.loss.view_count)) not in training_seconds:
                training_seconds[training_key] = job.estimate_duration(dataset, device)
            warmup_seconds, other_seconds = training_seconds[training_key]
            estimates.append(other_seconds + (0 if job.warmup_job in warmup_jobs else warmup_seconds))
            warmup_jobs.add(job.warmup_job)
        else:
            unit_noises = tuple(type(noise)(*[1.0] * len(fields(noise))) for noise in job.noises)
            sampling_key = replace(job, seed=0, noises=unit_noises)
            if sampling_key not in sampling_seconds:
                network = Network(job.profile.recipe.architecture, dataset.shape, dataset.class_count)
                sampling_seconds[sampling_key] = _measure_seconds_per_pass(
                    job, network, device
                ) * estimate_forward_passes(job)
            estimates.append(sampling_seconds[sampling_key])
    return estimates


def _measure_seconds_per_pass(job: CertificationConfig, network: Network, device: DeviceLike) -> float:
    images = torch.zeros(24, *network.shape)
    rows = np.arange(len(images))
    with create_evaluator(network, images, job.profile.precision, resolve_device(device)) as evaluator:
        counter = VoteCounter(evaluator, images, seed=0)
        for draw_count in (2, counter.block_size):  # A slow network would take a minute over a whole block.
            count_votes = partial(counter.count_votes, job.noises[0], Purpose.VALIDATION, rows, 0, draw_count)
            if (seconds := measure_seconds_per_call(count_votes, budget=0.1)) > 0.05:
                break
    return seconds / (len(rows) * draw_count)


def estimate_forward_passes(job: CertificationConfig) -> float:
    """Estimate the forward passes of `job` by simulation.

    Early stopping depends on the class probabilities, so the simulated ones span those of trained models.
    """
    p = ndtr(np.linspace(-0.5, 2, 60) + np.linspace(0, 1.4, 60) ** 3)
    true_labels = (np.arange(60) % 5 < 2).astype(np.int64)  # Two in five are misclassified.
    evidence = simulate_votes(
        job.create_rule(true_labels), dict.fromkeys(job.noises, np.stack([p, (1 - p) / 2, (1 - p) / 2], 1))
    )
    return float(evidence.count_evaluations().mean()) * job.image_count
