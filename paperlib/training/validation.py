"""The accuracy that training reports after each epoch, on a small fixed sample of noisy images."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from paperlib.data.labeled_data import Batch, IndexedData, LabeledData
from paperlib.inference.devices import copy_to_device
from paperlib.models.outputs import compute_logits
from paperlib.training.batches import seed_loader
from paperlib.training.generators import isolate_generators, seed_generators
from paperlib.utils.rng import Purpose, create_rng

# A forward pass costs at most a third of a training step, so one image in 20 adds under 2% to an epoch.
_TRAINING_IMAGES_PER_VALIDATION_IMAGE = 20
_MIN_IMAGE_COUNT = 100
_MAX_IMAGE_COUNT = 1000
_MAX_VALUE_COUNT = 2**25  # 128 MB of float32.
_LOADING_BATCH_SIZE = 64


@dataclass(frozen=True)
class ValidationSet:
    """Images [N, ...] that include their noise, and labels [N].

    Every epoch sees the same noise, so a change in accuracy comes from the weights.
    """

    images: Tensor
    labels: Tensor

    @torch.no_grad()
    def compute_accuracy(self, model: nn.Module, device: torch.device, batch_size: int) -> float:
        """Return the fraction of the images that `model` classifies correctly, in its current mode."""
        # Batches of equal size have no remainder of one image, whose batch axis a model's squeeze() would drop.
        batches = self.images.tensor_split(math.ceil(len(self.images) / batch_size))
        # A copy, since a model may write to its input.
        predictions = [compute_logits(model, copy_to_device(batch.clone(), device)).argmax(-1) for batch in batches]
        return int((torch.hstack(predictions).cpu() == self.labels).sum()) / len(self.labels)


def get_default_image_count(images_per_epoch: int, image_shape: tuple[int, ...]) -> int:
    """Return the number of validation images whose time and memory are small next to those of training."""
    image_count = max(_MIN_IMAGE_COUNT, images_per_epoch // _TRAINING_IMAGES_PER_VALIDATION_IMAGE)
    return min(image_count, _MAX_IMAGE_COUNT, max(2, _MAX_VALUE_COUNT // math.prod(image_shape)))


def select_images(data: LabeledData, image_count: int) -> Batch:
    """Return a fixed random sample of at most `image_count` images, on the CPU. The data may be sorted by class.

    The sample has the images with the smallest random keys, which a single pass can select in bounded memory.
    """
    rng = create_rng(0, Purpose.SPLITTING, 0)
    cpu = torch.device("cpu")
    with isolate_generators(cpu), seed_loader(data, 0) as data:
        seed_generators(0, cpu)
        if isinstance(data, IndexedData):
            images, labels = data.load_batch(np.sort(rng.random(data.image_count).argsort()[:image_count]))
            return images.detach().float().cpu(), labels.cpu()
        keys = np.empty(0)
        images = torch.empty(0)
        labels = torch.empty(0, dtype=torch.long)
        for batch_images, batch_labels in data.iterate_batches(_LOADING_BATCH_SIZE):
            keys = np.concatenate([keys, rng.random(len(batch_labels))])
            selected = np.sort(keys.argsort()[:image_count])
            keys = keys[selected]
            images = torch.cat([images, batch_images.detach().float().cpu()])[selected.tolist()]
            labels = torch.cat([labels, batch_labels.cpu()])[selected.tolist()]
        return images, labels
