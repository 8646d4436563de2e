"""Opening a data set by name or by path."""

import os
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from paperlib.data.dataset import Dataset
from paperlib.data.readers.base import Reader
from paperlib.data.readers.builtin import DigitsReader, TorchvisionReader, find_torchvision_copy
from paperlib.data.readers.cifar10 import match_official_cifar10
from paperlib.data.readers.npz import NpzReader
from paperlib.data.source import BUILTIN_DATASETS, CIFAR10_FIRST_TEST_LABELS, DataSource
from paperlib.errors import PaperlibError
from paperlib.storage.directories import get_home_directory
from paperlib.storage.hashing import hash_config

if TYPE_CHECKING:
    from paperlib.data.transforms import ImageTransform


def load_dataset(data: str | Path, image_transform: "ImageTransform | None" = None) -> Dataset:
    """Open the data set that --data names.

    Args:
        data: A path, or a key of BUILTIN_DATASETS. An existing path takes precedence.
        image_transform: The resizing that readers of image files apply as they decode.

    Raises:
        PaperlibError: If the path does not exist or has no supported format.
    """
    path = Path(data).expanduser()
    builtin_name = str(data).lower().replace("-", "")
    if builtin_name in BUILTIN_DATASETS and not path.exists():
        return load_builtin_dataset(builtin_name)

    reader = _create_reader(path, image_transform)
    if reader is None:
        raise PaperlibError(f"{path} holds no data: give parquet files, an .npz file or a directory of images by class")
    if isinstance(reader, TorchvisionReader):
        return _create_dataset(reader.name, reader)
    fingerprint = reader.compute_fingerprint()
    if official := _load_official_cifar10(reader, fingerprint):
        return official

    name = path.resolve().name
    if DataSource(name, "").builtin_name:  # A file name alone must not identify a user's data as a built-in data set.
        name = f"./{name}"
    dataset = Dataset(DataSource(name, fingerprint), reader)
    if _resembles_cifar10(dataset) and (variant_name := _get_cifar10_variant_name(reader)):
        dataset = Dataset(replace(dataset.source, name=variant_name), reader)

    transform = reader.image_transform
    if transform and (transform.size or (transform.channels and not dataset.builtin_info)):
        return add_preprocessing(dataset, transform_config=transform.to_dict())
    return dataset


def load_builtin_dataset(name: str, data: str | Path | None = None) -> Dataset:
    """Open a data set of BUILTIN_DATASETS.

    Args:
        name: Its key.
        data: The path of a local copy of CIFAR-10, which may be a subset or recompressed. The default is
            PAPERLIB_DATA, or else torchvision's download.
    """
    if name == "digits":
        if data:
            raise PaperlibError(f"the quick profile uses scikit-learn's digits, so it cannot read {data}")
        return _create_dataset(name, DigitsReader())
    local_copy = data or os.environ.get("PAPERLIB_DATA")
    if name != "cifar10" or not local_copy:
        return load_torchvision_dataset(name)

    path = Path(local_copy).expanduser()
    reader = _create_reader(path)
    if reader is not None:
        fingerprint = reader.compute_fingerprint()
        if official := _load_official_cifar10(reader, fingerprint):
            return official
        if variant_name := _get_cifar10_variant_name(reader):
            return Dataset(DataSource(variant_name, fingerprint), reader)
    raise PaperlibError(
        f"{path} is not CIFAR-10: give parquet files, {BUILTIN_DATASETS[name].directory} or an .npz file"
    )


def add_preprocessing(
    dataset: Dataset,
    *,
    transform_config: dict[str, object] | None = None,
    value_range: tuple[float, ...] | None = None,
    label_mapping: tuple[int, ...] | None = None,
) -> Dataset:
    """Return `dataset` with more preprocessing, under a fingerprint that covers it."""
    # These keys are part of stored fingerprints and must not change.
    steps = {"span": value_range, "relabel": label_mapping, "framing": transform_config}
    steps = {key: value for key, value in steps.items() if value}
    if not steps:
        return dataset
    fingerprint = hash_config({"of": dataset.source.fingerprint, **steps})
    return replace(
        dataset,
        source=replace(dataset.source, fingerprint=fingerprint),
        value_range=value_range or dataset.value_range,
        label_mapping=label_mapping or dataset.label_mapping,
    )


def _create_reader(path: Path, image_transform: "ImageTransform | None" = None) -> Reader | None:
    """Detect the format of `path` and return its reader, or None if no format matches."""
    if not path.exists():
        raise PaperlibError(f"{path} does not exist")
    if path.is_file() and (path.suffix.lower() == ".npz" or zipfile.is_zipfile(path)):
        return NpzReader(path.absolute())
    if torchvision_reader := find_torchvision_copy(path):
        return torchvision_reader

    # Only the remaining formats need Pillow and pyarrow, which are slow to import.
    from paperlib.data.readers.image_folder import ImageFolderReader
    from paperlib.data.readers.parquet import ParquetReader, list_parquet_files
    from paperlib.data.transforms import ImageTransform

    image_transform = image_transform or ImageTransform()
    if list_parquet_files(path):
        return ParquetReader(path.absolute(), image_transform)
    reader = ImageFolderReader(path.absolute(), image_transform)
    return reader if reader.split_names else None


def _create_dataset(name: str, reader: Reader) -> Dataset:
    return Dataset(DataSource(name, reader.compute_fingerprint()), reader)


def load_torchvision_dataset(name: str) -> Dataset:
    """Open torchvision's copy, which is downloaded when it is first read."""
    return _create_dataset(name, TorchvisionReader(name, get_home_directory() / "data", download=True))


def _load_official_cifar10(reader: Reader, fingerprint: str) -> Dataset | None:
    """Return a data set with the source of torchvision's download, if `reader` has exactly its pixels and labels."""
    if isinstance(reader, TorchvisionReader):
        return None
    official_reader = match_official_cifar10(reader, fingerprint)
    if official_reader is None:
        return None
    source = load_torchvision_dataset("cifar10").source
    return Dataset(source, official_reader, reader_fingerprint=fingerprint)


def _resembles_cifar10(dataset: Dataset) -> bool:
    """Return whether `dataset` has CIFAR-10's split sizes, image shape and first test labels."""
    info = BUILTIN_DATASETS["cifar10"]
    splits = dataset.reader.split_names
    if "test" not in splits or (dataset.count_images("test"), dataset.shape) != (10_000, info.shape):
        return False
    if "train" in splits and dataset.count_images("train") != info.train_size:
        return False
    return dataset.load_labels("test")[: len(CIFAR10_FIRST_TEST_LABELS)].tolist() == CIFAR10_FIRST_TEST_LABELS


def _get_cifar10_variant_name(reader: Reader) -> str | None:
    """Return the source name of a CIFAR-10 subset or recompressed copy, or None if this format cannot be one."""
    if isinstance(reader, NpzReader):
        return "cifar10-npz"
    if isinstance(reader, TorchvisionReader):
        return "cifar10" if reader.name == "cifar10" else None
    is_jpeg = reader.is_jpeg
    if is_jpeg is None:
        return None
    return "cifar10-jpeg" if is_jpeg else "cifar10"
