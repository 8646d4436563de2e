"""Recognizing the official CIFAR-10 by its pixels and labels, in any layout and in any order."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from paperlib.data.readers.base import Reader, SplitData
from paperlib.data.source import BUILTIN_DATASETS, CIFAR10_CLASS_NAMES
from paperlib.errors import PaperlibError
from paperlib.storage.directories import get_home_directory
from paperlib.storage.tensor_file import read_tensors, write_tensors

# For each split, the rank of each official image's hash among that split's hashes. The header has each split's digest.
INDEX_PATH = Path(__file__).with_name("cifar10_index.safetensors")
_CHUNK_SIZE = 5000


@dataclass(frozen=True, eq=False)
class OfficialCifar10Reader(Reader):
    """A copy of the official images, read in the official order. `rows[split][i]` is the copy's row for image i."""

    reader: Reader
    rows: dict[str, np.ndarray]

    @property
    def split_names(self) -> list[str]:
        return list(self.rows)

    @property
    def class_names(self) -> list[str]:
        return CIFAR10_CLASS_NAMES

    def list_encoded_files(self, split: str) -> list[Path]:
        return self.reader.list_encoded_files(split)

    def open_split(self, split: str) -> SplitData:
        split_data = self.reader.open_split(split)
        rows = self.rows[split]

        def read(indices: np.ndarray) -> np.ndarray:
            sorted_rows, inverse_indices = np.unique(rows[indices], return_inverse=True)
            return _convert_to_uint8(split_data.read(sorted_rows))[inverse_indices]

        return SplitData(_encode_labels(split_data.labels)[rows], read)

    def compute_fingerprint(self) -> str:
        return self.reader.compute_fingerprint()


def match_official_cifar10(reader: Reader, fingerprint: str) -> OfficialCifar10Reader | None:
    """Return `reader` in the official order if its test images, and any training images, are exactly CIFAR-10's.

    The result is cached by the copy's `fingerprint`, so that each copy is hashed only once.
    """
    ranks, header = read_tensors(INDEX_PATH)
    if "test" not in reader.split_names or not ranks.keys() >= set(reader.split_names):
        return None
    splits = {}
    for name in sorted(reader.split_names):  # "test" comes first, so other data is ruled out before "train" is opened.
        splits[name] = reader.open_split(name)
        if len(splits[name].labels) != len(ranks[name]):
            return None
    first_image = splits["test"].read(np.arange(1))
    if first_image.shape[1:] != BUILTIN_DATASETS["cifar10"].shape:
        return None
    # Resizing changes the pixels that a reader decodes from the same files, so its first image is part of the key.
    cache_key = hashlib.sha256(fingerprint.encode() + first_image.tobytes()).hexdigest()[:16]
    cache_path = get_home_directory() / "data" / "cifar10-copies" / f"{cache_key}.safetensors"
    with suppress(PaperlibError):
        rows, _ = read_tensors(cache_path)
        return OfficialCifar10Reader(reader, rows) if rows else None
    rows = _find_official_rows(splits, ranks, header["digests"])
    with suppress(PaperlibError):  # A read-only home only costs time.
        write_tensors(cache_path, rows, {})
    return OfficialCifar10Reader(reader, rows) if rows else None


def _find_official_rows(
    splits: dict[str, SplitData], ranks: dict[str, np.ndarray], official_digests: dict[str, str]
) -> dict[str, np.ndarray]:
    """Return the copy's row for each official image, by split, or an empty dict if any split differs."""
    rows = {}
    for name, split_data in splits.items():
        order, digest = sort_by_content(split_data)
        if digest != official_digests[name]:
            return {}
        rows[name] = order[ranks[name]]
    return rows


def sort_by_content(split_data: SplitData) -> tuple[np.ndarray, str]:
    """Return the rows in the order of their hashes, and a SHA-256 of the labeled images that ignores their order."""
    labels = _encode_labels(split_data.labels)
    hashes = []
    for start in range(0, len(labels), _CHUNK_SIZE):
        rows = np.arange(start, min(start + _CHUNK_SIZE, len(labels)))
        for image, label in zip(_convert_to_uint8(split_data.read(rows)), labels[rows], strict=True):
            hashes.append(hashlib.sha256(image.tobytes() + str(label).encode()).digest())
    order = sorted(range(len(hashes)), key=hashes.__getitem__)
    return np.array(order), hashlib.sha256(b"".join(hashes[row] for row in order)).hexdigest()


def _encode_labels(labels: np.ndarray) -> np.ndarray:
    """Convert class names to indices. The official classes are in alphabetical order."""
    return np.unique(labels, return_inverse=True)[1] if labels.dtype.kind in "US" else labels


def _convert_to_uint8(images: np.ndarray) -> np.ndarray:
    """Convert floats that are multiples of 1/255 in [0, 1] to uint8, and return other arrays unchanged."""
    if images.dtype.kind != "f" or not 0 <= images.min() <= images.max() <= 1:
        return images
    pixels = np.rint(images * 255)
    return pixels.astype(np.uint8) if np.abs(images * 255 - pixels).max() < 1e-3 else images
