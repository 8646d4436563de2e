"""Streaming labeled data in chunks of bounded size, whose boundaries do not depend on a loader's batch size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler, Subset, default_collate

from paperlib.data.dataset import select_evenly_spaced
from paperlib.data.labeled_data import Batch, IndexedData, LabeledData, LoaderData, TorchDatasetData
from paperlib.errors import PaperlibError
from paperlib.utils.typing import IntArray

MAX_CHUNK_IMAGES = 1000
MAX_CHUNK_VALUES = 2**23
_READ_BATCH_SIZE = 32


@dataclass(frozen=True)
class Chunk:
    """Consecutive inputs in float32 or float64, with their labels and their indices in the data."""

    images: Tensor
    labels: IntArray
    indices: IntArray


def iterate_chunks(data: LabeledData, image_count: int | None = None) -> Iterator[Chunk]:
    """Yield one pass over `data`, or over `image_count` evenly spaced images of it."""
    positions = None
    if image_count is not None:
        if data.image_count is None:
            raise PaperlibError(f"image_count needs {data.name} of known length, such as a Dataset")
        positions = select_evenly_spaced(data.image_count, "test", image_count, 0)
    subset_indices = _get_subset_indices(data)
    start = 0
    for images, labels in _rebatch(_iterate_selected_batches(data, positions), data.name):
        indices = np.arange(start, start + len(labels))
        start += len(labels)
        if positions is not None:
            indices = positions[indices]
        if subset_indices is not None:
            indices = subset_indices[indices]
        yield Chunk(images, labels.numpy(), indices)


def _iterate_selected_batches(data: LabeledData, positions: IntArray | None) -> Iterator[Batch]:
    """Yield the images at the ascending `positions` of `data`, or all of them for None."""
    if positions is None:
        yield from data.iterate_batches(_READ_BATCH_SIZE)
    elif isinstance(data, IndexedData):
        for start in range(0, len(positions), _READ_BATCH_SIZE):
            yield data.load_batch(positions[start : start + _READ_BATCH_SIZE])
    else:
        start = 0
        for images, labels in data.iterate_batches(_READ_BATCH_SIZE):
            is_selected = torch.from_numpy(np.isin(start + np.arange(len(labels)), positions))
            start += len(labels)
            yield images[is_selected], labels[is_selected]


def _rebatch(batches: Iterator[Batch], name: str) -> Iterator[Batch]:
    """Yield the contents of `batches` in full chunks, and then the remainder. The labels are on the CPU."""
    image_shape = None
    pending: list[Batch] = []
    pending_count = 0
    for images, labels in batches:
        if image_shape not in (None, images.shape[1:]):
            raise PaperlibError(
                f"the images of {name} must have one shape, got {tuple(image_shape)} and {tuple(images.shape[1:])}"
            )
        image_shape = images.shape[1:]
        chunk_size = min(MAX_CHUNK_IMAGES, max(1, MAX_CHUNK_VALUES // max(1, image_shape.numel())))
        dtype = torch.promote_types(images.dtype, torch.float32)
        start = 0
        while start < len(images):
            rows = slice(start, start + chunk_size - pending_count)
            # Copies, since a loader may overwrite its batch with the next one.
            pending.append((images[rows].detach().to(dtype, copy=True), labels[rows].to("cpu", copy=True)))
            pending_count += len(labels[rows])
            start = rows.stop
            if pending_count == chunk_size:
                yield _pop_concatenated(pending)
                pending_count = 0
    if pending:
        yield _pop_concatenated(pending)


def _pop_concatenated(batches: list[Batch]) -> Batch:
    images, labels = zip(*batches, strict=True)
    batches.clear()
    return torch.cat(images), torch.cat(labels)


def _get_subset_indices(data: LabeledData) -> IntArray | None:
    """Return the distinct indices of a `Subset` that is read in order, so that its images keep their numbers."""
    dataset = None
    if isinstance(data, TorchDatasetData):
        dataset = data.dataset
    elif isinstance(data, LoaderData) and isinstance(data.loader, DataLoader):
        is_in_order = data.loader.batch_size and isinstance(data.loader.sampler, SequentialSampler)
        if is_in_order and data.loader.collate_fn is default_collate:
            dataset = data.loader.dataset
    if not isinstance(dataset, Subset):
        return None
    indices = np.array([int(index) for index in dataset.indices])
    return indices if len(np.unique(indices)) == len(indices) else None
