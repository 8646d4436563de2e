"""The data set interface of every job: channels-first pixels in [0, 1], and integer labels."""

import hashlib
import math
import tempfile
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import chdtrc

from paperlib.data.cache import MAX_ENTRY_BYTES, load_or_decode
from paperlib.data.readers.base import Reader, SplitData
from paperlib.data.source import BUILTIN_DATASETS, DatasetInfo, DataSource
from paperlib.errors import PaperlibError
from paperlib.storage.directories import get_home_directory
from paperlib.storage.hashing import Config, hash_arrays, hash_files
from paperlib.utils.progress import create_progress_bar
from paperlib.utils.rng import Purpose, create_rng
from paperlib.utils.validation import check_choice, check_int

if TYPE_CHECKING:
    from paperlib.data.transforms import ImageTransform


EVALUATION_SPLITS = ("test", "validation")
MAX_CLASSES = 100_000
MAX_IN_MEMORY_BYTES = 2**31  # A larger split is decoded into a temporary file.
CHUNK_VALUE_COUNT = 2**26  # Values decoded at a time.
_STATISTICS_IMAGE_COUNT = 2000
_IMBALANCE_SIGNIFICANCE_LEVEL = 1e-4

LabeledImages = tuple[np.ndarray, np.ndarray]


def select_evenly_spaced(total: int, split: str, count: int, holdout_count: int) -> np.ndarray:
    """Return `count` evenly spaced indices below `total`. Unless `split` is "test", use the last `holdout_count`."""
    size = total if split == "test" else min(holdout_count, total)
    if check_int("images", count) > size:
        raise PaperlibError(f"asked for {count:,} images, but the {split} split has {size:,}")
    return total - size + np.arange(count) * size // count


@dataclass(frozen=True)
class _LoadedSplit:
    """The decoded images of a split and their labels. The stored image i is at `rows[i]`."""

    images: np.ndarray
    labels: np.ndarray
    rows: np.ndarray


@dataclass
class Dataset:
    """A reader with its preprocessing. Images are downloaded and decoded lazily.

    Attributes:
        source: The identity of the files and the preprocessing.
        reader: The reader of the stored images and labels.
        value_range: The stored values that map to 0 and 1. If it is None, uint8 is divided by 255, and any
            other dtype must be in [0, 1] already.
        label_mapping: The model's output index for each of the data's classes. None is the identity.
        resize: The transform for readers of arrays. Readers of image files resize as they decode.
        reader_fingerprint: The fingerprint of the files when they were opened, without the preprocessing.
    """

    source: DataSource
    reader: Reader
    value_range: tuple[float, ...] | None = None
    label_mapping: tuple[int, ...] | None = None
    resize: "ImageTransform | None" = None
    reader_fingerprint: str = ""
    _open_splits: dict[str, SplitData] = field(default_factory=dict, init=False, repr=False)
    _loaded_splits: dict[str, _LoadedSplit] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.reader_fingerprint = self.reader_fingerprint or self.source.fingerprint

    def __getstate__(self) -> dict[str, Any]:
        """Omit open files and decoded images when pickling."""
        return self.__dict__ | {"_open_splits": {}, "_loaded_splits": {}}

    @property
    def builtin_info(self) -> DatasetInfo | None:
        """The metadata of the built-in data set that this is a copy of, or None."""
        return BUILTIN_DATASETS.get(self.source.builtin_name or "")

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image after resizing, channels first."""
        if not self.resize or not self.resize.output_size:
            return self._stored_shape
        channel_count = self._stored_shape[0]
        if channel_count == 1:
            channel_count = self.resize.channels or 1
        return (channel_count, *self.resize.output_size)

    @cached_property
    def class_names(self) -> list[str] | None:
        """The class names in index order, or None if the data has only integer labels."""
        if self.reader.class_names or self.builtin_info:
            return self.reader.class_names
        splits = self.reader.split_names
        if not _is_text(self._open_split(splits[-1]).labels):
            return None
        return sorted({name for split in splits for name in self._open_split(split).labels.astype(str).tolist()})

    @cached_property
    def class_count(self) -> int:
        if self.builtin_info:
            return self.builtin_info.class_count
        if self.class_names:
            return len(self.class_names)
        return 1 + max(int(self._encode_labels(split, MAX_CLASSES).max()) for split in self.reader.split_names)

    @property
    def train_size(self) -> int:
        return self.builtin_info.train_size if self.builtin_info else self.count_images("train")

    @cached_property
    def statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The per-channel mean and standard deviation of a sample of the training images."""
        if self.builtin_info:
            return self.builtin_info.mean, self.builtin_info.std
        count = min(self.train_size, _STATISTICS_IMAGE_COUNT, self.chunk_size)
        images = self.load_images("train", np.arange(count) * self.train_size // count)
        channels = images.swapaxes(0, 1).reshape(images.shape[1], -1)
        mean = channels.mean(1, np.float64)
        std = channels.std(1, np.float64).clip(0.01)
        return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())

    @property
    def chunk_size(self) -> int:
        """The number of images to decode at a time."""
        return max(1, CHUNK_VALUE_COUNT // max(math.prod(self.shape), math.prod(self._stored_shape)))

    def check_unchanged(self) -> None:
        """Raise if the files differ from those that `source` identifies. Call it after reading them."""
        if self.reader.compute_fingerprint() != self.reader_fingerprint:
            raise PaperlibError(f"the files of {self.source} changed after the job opened them: repeat the command")

    def count_images(self, split: str) -> int:
        return len(self._open_split(split).labels)

    def load_labels(self, split: str) -> np.ndarray:
        """Return the labels [N] of a stored split, after `label_mapping`."""
        labels = self._encode_labels(split, self.class_count)
        return np.take(self.label_mapping, labels) if self.label_mapping else labels

    def load_images(self, split: str, indices: np.ndarray) -> np.ndarray:
        """Return the images at `indices` of a stored split, as float32 [N, *shape] in [0, 1]."""
        if split in self._loaded_splits:
            loaded = self._loaded_splits[split]
            images = np.asarray(loaded.images[loaded.rows[indices]])
        else:
            unique_indices, inverse_indices = np.unique(indices, return_inverse=True)
            images = self._read_resized(split, unique_indices)[inverse_indices]
        return np.divide(images, 255, dtype=np.float32) if images.dtype == np.uint8 else images

    def is_cacheable(self, split: str) -> bool:
        """Return whether `load_split` uses the disk cache: `split` is decoded from files, and fits in one entry."""
        if not self.reader.list_encoded_files(split):
            return False
        byte_count = self.count_images(split) * self._read_resized(split, np.arange(1)).nbytes
        return byte_count <= min(MAX_ENTRY_BYTES, MAX_IN_MEMORY_BYTES)

    def load_split(self, split: str) -> LabeledImages:
        """Return and cache all images of a stored split, as uint8 or as float32 in [0, 1], and their labels."""
        if split not in self._loaded_splits:
            order = self._get_image_order(split)
            rows = np.argsort(order)
            images = self._load_split_images(split, rows)
            self.check_unchanged()
            self._loaded_splits[split] = _LoadedSplit(images, self.load_labels(split)[order], rows)
        loaded = self._loaded_splits[split]
        return loaded.images, loaded.labels

    def load_training_data(self, holdout_count: int) -> LabeledImages:
        """Return the training images and labels without the last `holdout_count`."""
        image_count = self.count_images("train")
        if holdout_count >= image_count:
            raise PaperlibError(f"cannot hold out {holdout_count:,} of {image_count:,} training images")
        images, labels = self.load_split("train")
        return images[: image_count - holdout_count], labels[: image_count - holdout_count]

    def hash_holdout_images(self, holdout_count: int) -> str:
        """Hash the pixels of the last `holdout_count` training images, independently of their names and order."""
        indices = np.sort(self._get_image_order("train")[-holdout_count:])
        digests = []
        for start in range(0, len(indices), self.chunk_size):
            images = self.load_images("train", indices[start : start + self.chunk_size])
            digests += [hashlib.sha256(image.tobytes()).digest() for image in images]
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]

    def describe_training(self, holdout_count: int) -> dict[str, Any]:
        """Return the entries, other than `source`, for the card of a model that is trained on this data."""
        entries: dict[str, Any] = {}
        if self.value_range:
            entries["range"] = list(self.value_range)
        if holdout_count:
            entries["held_out_hash"] = self.hash_holdout_images(holdout_count)
        return entries

    def resolve_split(self, split: str) -> str:
        """Return the stored split that contains the evaluation split `split`.

        Validation images are held out from "train", unless a user's data has its own validation split.
        """
        check_choice("split", split, EVALUATION_SPLITS)
        if split == "test" or (split in self.reader.split_names and not self.builtin_info):
            return split
        return "train"

    def select_indices(self, split: str, count: int, holdout_count: int) -> np.ndarray:
        """Return the indices of `count` evenly spaced images, within the stored split `resolve_split(split)`.

        500 of 10,000 are 0, 20, …, 9980, as in the literature. If periodic labels make that sample imbalanced,
        the images are sorted by class first.
        """
        stored_split = self.resolve_split(split)
        order = self._get_image_order(stored_split)
        candidate_count = holdout_count if stored_split == "train" else len(order)
        indices = select_evenly_spaced(len(order), split, count, candidate_count)
        if stored_split != "train" and not self.builtin_info:
            labels = self.load_labels(stored_split)
            if _is_class_imbalanced(labels, indices):
                order = np.argsort(labels, kind="stable")
        return np.sort(order[indices])

    def load_evaluation_data(
        self, split: str, count: int, holdout_count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the images, labels and indices that `select_indices` selects."""
        indices = self.select_indices(split, count, holdout_count)
        stored_split = self.resolve_split(split)
        return self.load_images(stored_split, indices), self.load_labels(stored_split)[indices], indices

    @cached_property
    def _stored_shape(self) -> tuple[int, ...]:
        if self.builtin_info:
            return self.builtin_info.shape
        return self._open_split(self.reader.split_names[-1]).read(np.arange(1)).shape[1:]

    def _load_split_images(self, split: str, rows: np.ndarray) -> np.ndarray:
        """Return the images of `split`, with image i at `rows[i]`. Those from image files are cached on disk."""
        first_image = self._read_resized(split, np.arange(1))
        decode = partial(self._decode_split, split, rows, first_image)
        if not self.is_cacheable(split):
            return decode()
        compute_key = partial(self._compute_cache_key, split, rows, first_image)
        return load_or_decode(compute_key, lambda: {"images": decode()})["images"]

    def _compute_cache_key(self, split: str, rows: np.ndarray, first_image: np.ndarray) -> Config:
        """Return what determines the result of `_decode_split`. `first_image` covers its shape and dtype."""
        return {
            "source": self.source.to_dict(),
            "split": split,
            # The fingerprint of large files does not cover their bytes.
            "files": hash_files(self.reader.list_encoded_files(split), always_read=True),
            "preprocessing": repr((self.reader.image_transform, self.resize, self.value_range)),
            "pillow": version("pillow"),
            "arguments": hash_arrays({"rows": rows, "first_image": first_image}),
        }

    def _decode_split(self, split: str, rows: np.ndarray, first_image: np.ndarray) -> np.ndarray:
        image_count = len(rows)
        shape = (image_count, *self.shape)
        if image_count * first_image.nbytes <= MAX_IN_MEMORY_BYTES:
            images = np.empty(shape, first_image.dtype)
        else:
            images = _create_temporary_memmap(shape, first_image.dtype)
        chunk_count = math.ceil(4 * image_count / self.chunk_size)
        with create_progress_bar("Reading", image_count) as progress_bar:
            for indices in np.array_split(np.arange(image_count), chunk_count):
                images[rows[indices]] = self._read_resized(split, indices)
                progress_bar.update(len(indices))
        return images

    def _get_image_order(self, split: str) -> np.ndarray:
        """Return a fixed order. A user's training images may be sorted by class, so it shuffles them for holdout."""
        if self.builtin_info or split != "train":
            return np.arange(self.count_images(split))
        return create_rng(0, Purpose.SPLITTING).permutation(self.count_images(split))

    def _open_split(self, split: str) -> SplitData:
        if split not in self._open_splits:
            if split not in self.reader.split_names:
                raise PaperlibError(f"{self.source} has no {split} images: split it into train and test")
            split_data = self.reader.open_split(split)
            if len(split_data.labels) == 0:
                raise PaperlibError(f"{self.source} has no {split} images")
            self._open_splits[split] = split_data
        return self._open_splits[split]

    def _encode_labels(self, split: str, class_count: int) -> np.ndarray:
        """Return the stored labels as int64 in [0, `class_count`), or raise."""
        labels = self._open_split(split).labels
        if _is_text(labels) and self.class_names:
            index_by_name = {name: index for index, name in enumerate(self.class_names)}
            labels = np.array([index_by_name.get(name, -1) for name in labels.astype(str).tolist()])
        if not _is_real(labels) or labels.ndim != 1 or not np.isin(labels, np.arange(class_count)).all():
            expected = "a name or an integer from 0"
            if class_count < MAX_CLASSES:
                expected += f" to {class_count - 1}"
            raise PaperlibError(f"the {split} images of {self.source} need one label each that is {expected}")
        return labels.astype(np.int64)

    def _read_resized(self, split: str, indices: np.ndarray) -> np.ndarray:
        images = self._read_scaled(split, indices)
        if not self.resize:
            return images
        return np.broadcast_to(self.resize.resize_arrays(images), (len(indices), *self.shape))

    def _read_scaled(self, split: str, indices: np.ndarray) -> np.ndarray:
        """Read and validate the images at ascending `indices`, as uint8 or as float32 in [0, 1]."""
        images = self._open_split(split).read(indices)
        description = f"the {split} images of {self.source}"
        expected_shape = self._stored_shape
        if images.shape[1:] != expected_shape or 0 in expected_shape:
            raise PaperlibError(
                f"{description} must have shape {expected_shape}, channels first, got {images.shape[1:]}"
            )
        if images.dtype == np.uint8 and not self.value_range:
            return images
        low, high = self.value_range or (0, 1)
        if images.dtype == np.uint8 and high > 256:
            raise PaperlibError(
                f"{description} have 8 bits, so their range cannot end at {high:g} (Pillow keeps 8 bits of a "
                "16-bit colour file): give --range 0,255, or save the 16-bit arrays as .npz"
            )
        if not _is_real(images):
            raise PaperlibError(f"{description} must be real numbers, got {images.dtype}")
        minimum = float(images.min())
        maximum = float(images.max())
        if not math.isfinite(minimum + maximum):
            raise PaperlibError(f"{description} contain NaN or infinity")
        tolerance = 1e-6 * (high - low)
        if minimum < low - tolerance or maximum > high + tolerance:
            raise PaperlibError(
                f"{description} run from {minimum:g} to {maximum:g}, outside [{low:g}, {high:g}]: "
                "declare their range, such as --range 0,255"
            )
        images = images.astype(np.promote_types(images.dtype, np.float32))
        return ((images - low) / (high - low)).astype(np.float32)


def _is_text(array: np.ndarray) -> bool:
    return array.dtype.kind in "US"


def _is_real(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf"


def _is_class_imbalanced(labels: np.ndarray, indices: np.ndarray) -> bool:
    """Return whether a chi-squared test rejects that the labels at `indices` are a random sample of `labels`."""
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    expected_counts = class_sizes * len(indices) / len(labels)
    actual_counts = np.bincount(class_indices[indices], minlength=len(class_sizes))
    chi_squared = ((actual_counts - expected_counts) ** 2 / expected_counts).sum()
    return bool(chdtrc(len(class_sizes) - 1, chi_squared) < _IMBALANCE_SIGNIFICANCE_LEVEL)


def _create_temporary_memmap(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Create a writable array that is backed by a temporary file in the home directory.

    Zeros are written first: on a full disk, a write to a sparse mapping would kill the process.
    """
    byte_count = math.prod(shape) * dtype.itemsize
    try:
        get_home_directory().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=get_home_directory()) as file:
            for start in range(0, byte_count, CHUNK_VALUE_COUNT):
                file.write(bytes(min(CHUNK_VALUE_COUNT, byte_count - start)))
            file.flush()
            return np.memmap(file, dtype, "r+", shape=shape)
    except OSError as error:
        raise PaperlibError(
            f"cannot unpack {byte_count >> 20:,} MB of images into {get_home_directory()}: {error.strerror}"
        ) from error
