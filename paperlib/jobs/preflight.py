"""A summary of a model on clean images, shown before a long job."""

import time
from dataclasses import replace

import numpy as np
import torch

from paperlib.data.dataset import Dataset
from paperlib.errors import PaperlibError, sanitize_text
from paperlib.models import locuslab
from paperlib.models.outputs import compute_logits, get_model_dtype
from paperlib.models.wrappers import ExternalModel, NormalizedModel
from paperlib.utils.stats import Estimate, estimate_proportion

_MAX_CHECKED_IMAGES = 200
_TIMEOUT_SECONDS = 3.0  # For measuring the clean accuracy.
_MIN_CHECKED_IMAGES = 20  # Fewer images cannot tell an accuracy from chance.
_LONG_JOB_SAMPLES = 100_000


def format_preflight_summary(
    model: NormalizedModel, dataset: Dataset, split: str, indices: np.ndarray, sample_count: int = 0
) -> str:
    """Describe the images, the class mapping and the clean accuracy.

    If that accuracy shows a mistake, a job of `sample_count` noisy samples is refused. 0 refuses none.
    """
    checked_indices = np.random.default_rng(0).permutation(indices)[: min(_MAX_CHECKED_IMAGES, dataset.chunk_size)]
    source_split = dataset.resolve_split(split)
    images = dataset.load_images(source_split, checked_indices)
    true_labels = dataset.load_labels(source_split)[checked_indices]
    is_long_job = sample_count >= _LONG_JOB_SAMPLES
    accuracy, image_count, is_chance = _measure_accuracy(model, images, true_labels, until_above_chance=is_long_job)
    advice = "Check the weights, the classes, --range, --mean and --std."
    override_hint = "To run it as it is, give --allow-low-accuracy."
    if (
        isinstance(model, ExternalModel)
        and model.architecture in locuslab.ARCHITECTURES
        and set(model.input_spec.std) != {1}
    ):
        advice += " Most of SmoothAdv's checkpoints need --std 1."
        if sample_count:
            input_spec = replace(model.input_spec, std=(1.0,))
            unit_std_model = ExternalModel(model.architecture, model.body, input_spec, {}).eval()
            unit_std_accuracy, _, _ = _measure_accuracy(unit_std_model, images, true_labels)
            if unit_std_accuracy.low > accuracy.high:
                raise PaperlibError(
                    f"the accuracy without noise is {accuracy.value:.1%}, but {unit_std_accuracy.value:.1%} with "
                    f"--std 1, which most of SmoothAdv's checkpoints need. {override_hint}"
                )
    if is_chance and is_long_job:
        raise PaperlibError(
            f"the accuracy without noise is {accuracy.value:.1%} on {image_count} images, which is no better than "
            f"chance. {advice} {override_hint}"
        )
    lines = [
        f"Data: {len(indices):,} {split} images of {sanitize_text(str(dataset.source))}, "
        f"{' × '.join(map(str, dataset.shape))}, from {images.min():.3g} to {images.max():.3g}.",
        format_class_mapping(dataset),
    ]
    file_transform = dataset.reader.image_transform
    if dataset.resize or (file_transform and file_transform.size):
        lines.append(f"σ and the radii are in the resized {' × '.join(map(str, dataset.shape[1:]))} pixels.")
    if isinstance(model, ExternalModel):
        mean = ", ".join(f"{value:g}" for value in model.input_spec.mean)
        std = ", ".join(f"{value:g}" for value in model.input_spec.std)
        lines.append(f"After the noise: subtract {mean}; divide by {std}.")
    lines.append(f"Accuracy without noise: {accuracy.value:.1%}, on {image_count} of the images.")
    if is_chance:
        lines.append(f"That is no better than chance. {advice}")
    return "\n".join(lines)


def _measure_accuracy(
    model: NormalizedModel, images: np.ndarray, labels: np.ndarray, until_above_chance: bool = False
) -> tuple[Estimate, int, bool]:
    """Return the clean accuracy, the number of images evaluated, and whether its interval reaches down to chance.

    With `until_above_chance`, the timeout applies only once the accuracy is above chance.
    """
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    predicted: list[int] = []
    with torch.no_grad():
        for batch in torch.from_numpy(images).split(8):
            logits = compute_logits(model, batch.to(get_model_dtype(model), copy=True)).double()
            if not logits.amax(1).isfinite().all():
                raise PaperlibError("the model's output is NaN or infinite on clean images")
            predicted += logits.argmax(1).tolist()
            accuracy = estimate_proportion(labels[: len(predicted)] == predicted)
            is_above_chance = accuracy.low > 1 / logits.shape[1]
            if time.monotonic() > deadline and (is_above_chance or not until_above_chance):
                break
    return accuracy, len(predicted), not is_above_chance and len(predicted) >= _MIN_CHECKED_IMAGES


def format_class_mapping(dataset: Dataset) -> str:
    """Describe which model output each class of `dataset` maps to."""
    if not dataset.class_names and not dataset.label_mapping:
        return f"Classes: the labels 0 to {dataset.class_count - 1} are the model's own numbers."
    names = dataset.class_names or range(dataset.class_count)
    numbers = dataset.label_mapping or range(dataset.class_count)
    pairs = [f"{sanitize_text(str(name))} → {number}" for name, number in zip(names, numbers, strict=True)]
    displayed_pairs = pairs if len(pairs) <= 20 else [*pairs[:10], f"{len(pairs) - 12:,} more", *pairs[-2:]]
    return f"Classes: {', '.join(displayed_pairs)}."
