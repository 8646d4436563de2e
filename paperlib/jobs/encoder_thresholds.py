"""Threshold candidates from an encoder's features. Unlike `threshold_selection`, this module needs torch."""

from dataclasses import replace

from paperlib.inference.devices import DeviceLike
from paperlib.jobs.attack import AttackJob, measure_validation_and_test
from paperlib.jobs.encoder_recipes import ENCODERS
from paperlib.jobs.encoding import encode_splits
from paperlib.jobs.inputs import DataOptions
from paperlib.jobs.threshold_selection import ThresholdCandidates
from paperlib.models.loading import ModelSpec
from paperlib.storage.run_store import RunStore
from paperlib.training.config import get_profile


def measure_encoder_candidates(
    encoder: ModelSpec,
    data_options: DataOptions,
    sigmas: list[float],
    *,
    n3: int,
    seed: int,
    profile_name: str,
    image_count: int | None,
    store: RunStore,
    device: DeviceLike,
) -> ThresholdCandidates:
    """Measure the trade-off on validation and test points at each σ.

    A built-in encoder on its profile's data set uses the run store. Any other pair is encoded and split.
    """
    dataset_name = get_profile(profile_name).dataset

    def create_attack_job(data: str | None) -> AttackJob:
        return AttackJob(profile_name, images=image_count, seed=seed, data=data, store=store, device=device)

    if encoder.name in ENCODERS:
        if not _has_model_options(encoder) and data_options.is_unmodified_copy(dataset_name):
            job = create_attack_job(data_options.data)
            results = {sigma: measure_validation_and_test(job, encoder.name, sigma, n3) for sigma in sigmas}
            tradeoffs = {sigma: (validation.tradeoff, test.tradeoff) for sigma, (validation, test) in results.items()}
            _, first_test_result = results[sigmas[0]]
            return ThresholdCandidates(tradeoffs, first_test_result.caption)
        encoder = replace(encoder, name=str(create_attack_job(None).find_encoder_weights(encoder.name)))
    dataset = data_options.load(dataset_name, encoder.model)
    splits = encode_splits(encoder, dataset, image_count, seed, device)
    description = f"{dataset.source} under {encoder.model.architecture}"
    return ThresholdCandidates.from_splits(splits, description, sigmas, n3, seed, device)


def _has_model_options(model_spec: ModelSpec) -> bool:
    values = (model_spec.weights, model_spec.mean, model_spec.std)
    return bool(model_spec.arguments) or any(value is not None for value in values)
