"""The set-up that `train_model` and `paperlib train` share, so that both give the same weights and history."""

# These load on first use, so that importing an encoder's jobs does not import the smoothing package.
__lazy_modules__ = [
    "paperlib.jobs.training_loss",
    "paperlib.smoothing.losses",
    "paperlib.smoothing.noise",
    "paperlib.smoothing.radius_loss",
]

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from paperlib.data.dataset import Dataset, LabeledImages
from paperlib.data.labeled_data import ArrayData, DatasetSplitData, LabeledData
from paperlib.inference.devices import DeviceLike
from paperlib.jobs.training_loss import FunctionLoss
from paperlib.smoothing.losses import NoisyLoss
from paperlib.smoothing.noise import Noise
from paperlib.smoothing.radius_loss import RadiusLoss
from paperlib.training.batches import BatchStream, create_batch_stream
from paperlib.training.config import Recipe
from paperlib.training.generators import isolate_generators, seed_generators
from paperlib.training.objective import Objective
from paperlib.training.trainer import Trainer
from paperlib.training.validation import ValidationSet, get_default_image_count, select_images
from paperlib.utils.rng import Purpose, create_rng, derive_seed


@contextmanager
def seed_initialization(seed: int, device: torch.device) -> Iterator[None]:
    """Draw a model's initial weights from `seed` within the context, and restore the caller's generators after it."""
    with isolate_generators(device):
        seed_generators(derive_seed(seed, Purpose.TRAINING), device)
        yield


def create_trainer(
    model: nn.Module,
    data: LabeledImages | BatchStream,
    loss: Objective,
    recipe: Recipe,
    seed: int,
    device: DeviceLike,
    is_builtin_model: bool,
) -> Trainer:
    """Return a trainer of `model`. Decoded images stay on the device under a built-in loss, and are else streamed."""
    is_builtin_loss = not isinstance(loss, FunctionLoss)
    if isinstance(data, tuple) and not (is_builtin_loss and data[0].ndim == 4):
        data = create_batch_stream(ArrayData(*data, "train_data", check_range=False), recipe.batch_size, seed)
    images, labels = (data, None) if isinstance(data, BatchStream) else data
    trainer = Trainer(model, images, labels, loss, recipe, seed, device, is_builtin_model, is_builtin_loss)
    if isinstance(loss, NoisyLoss) and not loss.noise.is_builtin:
        trainer.capturable = False  # A graph would replay one sample of a user's noise, which is drawn on the host.
    return trainer


def get_validation_noise(loss: Objective) -> Noise | None:
    """Return the noise of the validation images. A loss and its warm-up loss have the same, as they share a history."""
    if isinstance(loss, NoisyLoss):
        return loss.noises[0]
    if isinstance(loss, RadiusLoss):
        return loss.gaussian
    return loss.noise if isinstance(loss, FunctionLoss) else None


def is_classifier_loss(loss: Objective) -> bool:
    """Return whether a model that trains on `loss` returns class logits, as opposed to an encoder's features."""
    return loss.get_output_count(2) == 2


def open_validation_split(dataset: Dataset, holdout_count: int) -> LabeledData | None:
    """Return the data's own validation split, or else its held-out training images, or None if it has neither."""
    split = dataset.resolve_split("validation")
    if split != "train":
        return DatasetSplitData(dataset, split, name="validation_data")
    if not holdout_count:
        return None
    indices = dataset.select_indices("validation", holdout_count, holdout_count)
    return DatasetSplitData(dataset, split, indices, "validation_data")


def create_validation_set(
    data: LabeledData, noise: Noise | None, trainer: Trainer, shape: tuple[int, ...], image_count: int | None = None
) -> ValidationSet:
    """Select images of `shape` from `data`, and add one sample of `noise` from a stream that training does not use."""
    if image_count is None:
        image_count = get_default_image_count(trainer.steps_per_epoch * trainer.recipe.batch_size, shape)
    images, labels = select_images(data, image_count)
    if noise:
        samples = noise.sample(tuple(images.shape), create_rng(trainer.seed, Purpose.VALIDATION, 0))
        images = images + torch.as_tensor(samples, dtype=torch.float32)
    return ValidationSet(images.contiguous(), labels)
