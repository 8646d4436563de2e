"""Checking and iterating the labeled inputs that a user passes to training or evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from paperlib.data.dataset import Dataset
from paperlib.errors import PaperlibError, get_first_line
from paperlib.utils.typing import IntArray
from paperlib.utils.validation import check_bool

Batch = tuple[Tensor, Tensor]
# Bicubic resizing overshoots [0, 1] by less than this. Subtracting a data set's mean moves pixels further.
_RANGE_TOLERANCE = 0.25
_RANGE_CHECK_VALUE_COUNT = 2**22


class LabeledData(ABC):
    """A source of batches: floating-point inputs [batch, ...] and int64 labels [batch].

    uint8 inputs are divided by 255. The first batch of each pass is also checked for its values.

    Attributes:
        name: The parameter that error messages name.
        check_range: Whether to reject images far outside [0, 1].
        image_count: The number of inputs, or None if only a full pass can tell.
    """

    def __init__(self, name: str, check_range: bool, image_count: int | None) -> None:
        self.name = name
        self.check_range = check_bool("check_range", check_range)
        self.image_count = image_count
        if image_count == 0:
            raise self._create_empty_error()

    def iterate_batches(self, batch_size: int) -> Iterator[Batch]:
        """Yield one pass over the data, in its own order. A DataLoader keeps its own batch size.

        Raises:
            PaperlibError: If there is no batch, or a batch is invalid.
        """
        is_first = True
        for raw_batch in self._iterate_raw_batches(batch_size):
            batch = self._convert_batch(raw_batch)
            if is_first:
                self._check_values(batch)
                is_first = False
            yield batch
        if is_first:
            raise self._create_empty_error()

    @abstractmethod
    def _iterate_raw_batches(self, batch_size: int) -> Iterable[Any]: ...

    def _create_empty_error(self) -> PaperlibError:
        return PaperlibError(f"{self.name} is empty: expected at least one (image, label) pair")

    def _check_pair(self, item: Any, description: str) -> None:
        if not isinstance(item, tuple | list) or len(item) != 2:
            length = f" of length {len(item)}" if isinstance(item, tuple | list) else ""
            raise PaperlibError(f"{self.name} must yield {description}, got a {type(item).__name__}{length}")

    def _convert_to_tensor(self, values: Any, role: str) -> Tensor:
        if isinstance(values, Tensor):
            return values
        if type(values).__module__.startswith("PIL."):
            raise PaperlibError(f"the {role} of {self.name} must be tensors, got PIL images: add a ToTensor transform")
        try:
            # np.require gives a scalar one axis, which the reshape removes.
            array = np.require(values, requirements=["C_CONTIGUOUS", "WRITEABLE"]).reshape(np.shape(values))
            return torch.from_numpy(array)
        except (TypeError, ValueError, RuntimeError) as error:
            raise PaperlibError(f"the {role} of {self.name} must be numbers: {get_first_line(error)}") from error

    def _collate_items(self, items: Sequence[Any]) -> Batch:
        for item in items:
            self._check_pair(item, "(image, label) pairs")
        images = [self._convert_to_tensor(image, "images") for image, _ in items]
        labels = [self._convert_to_tensor(label, "labels") for _, label in items]
        try:
            return torch.stack(images), torch.stack(labels)
        except RuntimeError as error:
            raise PaperlibError(f"the items of {self.name} must have one shape: {get_first_line(error)}") from error

    def _check_shapes(self, image_shape: tuple[int, ...], label_shape: tuple[int, ...]) -> None:
        if len(image_shape) <= 1 < len(label_shape):
            raise PaperlibError(
                f"{self.name} must be in the order (images, labels), got shapes {image_shape} and {label_shape}"
            )
        if not image_shape or label_shape not in (image_shape[:1], (image_shape[0], 1)):
            raise PaperlibError(
                f"{self.name} must have one class index per image, "
                f"got images of shape {image_shape} and labels of shape {label_shape}"
            )

    def _convert_batch(self, raw_batch: Any) -> Batch:
        self._check_pair(raw_batch, "(images, labels) pairs")
        images = self._convert_to_tensor(raw_batch[0], "images")
        labels = self._convert_to_tensor(raw_batch[1], "labels")
        self._check_shapes(tuple(images.shape), tuple(labels.shape))
        if images.dtype == torch.uint8:
            images = images.float().div_(255)
        if not images.is_floating_point():
            raise PaperlibError(f"the images of {self.name} must be floats or uint8, got {images.dtype}")
        if labels.is_floating_point() and not torch.equal(labels, labels.round()):
            raise PaperlibError(f"the labels of {self.name} must be class indices, got fractions or NaN")
        return images, labels.long().flatten()

    def _check_values(self, batch: Batch) -> None:
        images, labels = batch
        if images.numel() == 0:
            raise self._create_empty_error()
        if labels.min() < 0:
            raise PaperlibError(f"the labels of {self.name} must be class indices from 0, got {int(labels.min())}")
        minimum, maximum = map(float, images.detach().aminmax())
        if not np.isfinite([minimum, maximum]).all():
            raise PaperlibError(f"the images of {self.name} must be finite, got NaN or infinity")
        is_image = images.ndim == 4 and bool({images.shape[1], images.shape[3]} & {1, 3})
        if not (self.check_range and is_image) or -_RANGE_TOLERANCE <= minimum <= maximum <= 1 + _RANGE_TOLERANCE:
            return
        if minimum < 0:
            advice = "they look normalized, so move the normalization into the model"
        else:
            advice = "divide 8-bit pixels by 255, and move any normalization into the model"
        raise PaperlibError(
            f"the images of {self.name} must be in [0, 1], as noise and radii are in pixel units, "
            f"got {minimum:.3g} to {maximum:.3g}: {advice} (or pass check_range=False to use their own units)"
        )


class IndexedData(LabeledData):
    """Data with random access, so that a caller can shuffle it or select from it."""

    image_count: int

    def load_batch(self, indices: IntArray) -> Batch:
        """Return the inputs and labels at `indices`."""
        return self._convert_batch(self._read_batch(indices))

    def check_sample(self) -> None:
        """Raise PaperlibError if an evenly spaced sample is invalid. It leaves torch's global generator unchanged."""
        with torch.random.fork_rng(devices=[]):  # A data set's transform may be random.
            value_count = max(1, self.load_batch(np.arange(1))[0].numel())
            sample_count = min(self.image_count, 64, max(1, _RANGE_CHECK_VALUE_COUNT // value_count))
            self._check_values(self.load_batch(np.arange(sample_count) * self.image_count // sample_count))

    def _iterate_raw_batches(self, batch_size: int) -> Iterator[Any]:
        for start in range(0, self.image_count, batch_size):
            yield self._read_batch(np.arange(start, min(start + batch_size, self.image_count)))

    @abstractmethod
    def _read_batch(self, indices: IntArray) -> Any: ...


class ArrayData(IndexedData):
    """A pair of arrays or tensors. `images` is not copied, so it may be memory-mapped or on a GPU."""

    def __init__(self, images: Any, labels: Any, name: str, check_range: bool) -> None:
        self.name = name
        self.images = images if isinstance(images, Tensor | np.ndarray) else self._convert_to_tensor(images, "images")
        self.labels = self._convert_to_tensor(labels, "labels")
        self._check_shapes(tuple(self.images.shape), tuple(self.labels.shape))
        super().__init__(name, check_range, len(self.images))

    def _read_batch(self, indices: IntArray) -> Any:
        return self.images[indices], self.labels[indices]


class TorchDatasetData(IndexedData):
    """A map-style torch Dataset of (image, label) pairs."""

    def __init__(self, dataset: Any, name: str, check_range: bool) -> None:
        super().__init__(name, check_range, len(dataset))
        self.dataset = dataset

    def _read_batch(self, indices: IntArray) -> Any:
        return self._collate_items([self.dataset[index] for index in indices.tolist()])


class DatasetSplitData(IndexedData):
    """The images at `indices` of a stored split of our own `Dataset`. The default is the whole split."""

    def __init__(self, dataset: Dataset, split: str, indices: IntArray | None = None, name: str = "data") -> None:
        self.dataset = dataset
        self.split = split
        self.indices = np.arange(dataset.count_images(split)) if indices is None else indices
        self._labels = dataset.load_labels(split)[self.indices]
        super().__init__(name, False, len(self.indices))  # The data set checks its own range.

    def _read_batch(self, indices: IntArray) -> Any:
        return self.dataset.load_images(self.split, self.indices[indices]), self._labels[indices]


class LoaderData(LabeledData):
    """A DataLoader, or another iterable of (images, labels) batches. It decides the order and the batch size."""

    def __init__(self, loader: Iterable[Any], name: str, check_range: bool) -> None:
        super().__init__(name, check_range, _count_loader_images(loader))
        self.loader = loader

    def _iterate_raw_batches(self, batch_size: int) -> Iterator[Any]:
        try:
            yield from self.loader
        except TypeError as error:
            if "default_collate" not in str(error):
                raise
            raise PaperlibError(
                f"{self.name} must yield tensors, so PIL images need a ToTensor transform: "
                f"{str(error).strip().splitlines()[-1]}"
            ) from error


class IterableDatasetData(LabeledData):
    """An iterable-style torch Dataset of (image, label) pairs."""

    def __init__(self, dataset: Iterable[Any], name: str, check_range: bool) -> None:
        super().__init__(name, check_range, None)
        self.dataset = dataset

    def _iterate_raw_batches(self, batch_size: int) -> Iterator[Any]:
        return map(self._collate_items, batched(self.dataset, batch_size))


def open_labeled_data(data: Any, name: str = "data", *, split: str = "test", check_range: bool = True) -> LabeledData:
    """Wrap a user's data as a source of checked batches.

    Args:
        data: A torch Dataset of (image, label) pairs, a DataLoader or another iterable of batches, a pair
            (images, labels) of arrays or tensors, or our own `Dataset`. The caller opens names and paths.
        name: The parameter that error messages name.
        split: The stored split to read, if `data` is our own `Dataset`.
        check_range: Whether to reject images far outside [0, 1], such as normalized ones. Only batches with four
            axes and 1 or 3 channels count as images.

    Returns:
        An `IndexedData` if `data` has random access. It is checked at once, and other data on its first batch.

    Raises:
        PaperlibError: If `data` has another type, is empty, or has invalid items.
    """
    indexed_data: IndexedData
    if isinstance(data, LabeledData):
        return data
    if isinstance(data, Dataset):
        return DatasetSplitData(data, split, name=name)
    if isinstance(data, torch_data.IterableDataset):
        return IterableDatasetData(data, name, check_range)
    if isinstance(data, tuple | list) and len(data) == 2 and not _is_labeled_item(data[0]):
        indexed_data = ArrayData(data[0], data[1], name, check_range)
    elif _is_item_sequence(data):
        indexed_data = TorchDatasetData(data, name, check_range)
    elif isinstance(data, Iterable) and not isinstance(data, Tensor | np.ndarray | str | dict | torch.nn.Module):
        return LoaderData(data, name, check_range)
    else:
        hint = ""
        if isinstance(data, Tensor | np.ndarray):
            hint = ": pass the labels too, as (images, labels)"
        elif callable(data):
            hint = ": check the order of the arguments"
        raise PaperlibError(
            f"{name} must be a Dataset, a DataLoader or a pair (images, labels), got a {type(data).__name__}{hint}"
        )
    indexed_data.check_sample()
    return indexed_data


def _is_labeled_item(item: Any) -> bool:
    """Return whether `item` is an (image, label) pair or a batch, as opposed to nested lists of numbers."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    return isinstance(item[0], Tensor | np.ndarray) and np.ndim(item[0]) != np.ndim(item[1])


def _is_item_sequence(data: Any) -> bool:
    """Return whether `data` is a map-style Dataset, or a list of single items as opposed to batches."""
    if isinstance(data, tuple | list):
        return bool(data) and _is_labeled_item(data[0]) and np.ndim(data[0][1]) == 0
    return isinstance(data, torch_data.Dataset) and isinstance(data, Sized)


def _count_loader_images(loader: Iterable[Any]) -> int | None:
    """Return the number of images in one pass of a DataLoader with a plain batch size, or else None."""
    if not isinstance(loader, torch_data.DataLoader) or not loader.batch_size or not isinstance(loader.sampler, Sized):
        return None
    return len(loader) * loader.batch_size if loader.drop_last else len(loader.sampler)
