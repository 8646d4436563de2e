"""Readers of the built-in data sets: scikit-learn's digits, and torchvision's CIFAR-10, CIFAR-100 and MNIST."""

import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from filelock import FileLock

from paperlib.data.cache import load_or_decode
from paperlib.data.readers.base import Reader, SplitData, move_channels_first
from paperlib.data.source import BUILTIN_DATASETS, CIFAR10_CLASS_NAMES
from paperlib.errors import PaperlibError, get_first_line
from paperlib.storage.hashing import Config, hash_arrays, hash_files
from paperlib.storage.tensor_file import Arrays


class DigitsReader(Reader):
    """The 1,797 UCI digits of Alpaydin and Kaynak. The last 500 are for testing."""

    split_names = ["train", "test"]  # noqa: RUF012

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        # The file of `sklearn.datasets.load_digits`, whose import takes most of a second.
        path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        table = np.loadtxt(str(path), np.int64, delimiter=",")
        images = np.round(table[:, :-1].reshape(-1, 8, 8, 1) * 255 / 16).astype(np.uint8)
        return {"images": images, "labels": table[:, -1].copy()}

    def open_split(self, split: str) -> SplitData:
        train_size = BUILTIN_DATASETS["digits"].train_size
        rows = slice(train_size) if split == "train" else slice(train_size, None)
        images = self._arrays["images"][rows]
        return SplitData(self._arrays["labels"][rows], lambda indices: move_channels_first(images[indices]))

    def compute_fingerprint(self) -> str:
        return hash_arrays(self._arrays)


@dataclass(frozen=True)
class TorchvisionReader(Reader):
    """torchvision's files under `root`. It unpickles CIFAR's batches only if their MD5 is the official one."""

    name: str
    root: Path
    download: bool
    split_names = ["train", "test"]  # noqa: RUF012

    @property
    def class_names(self) -> list[str] | None:
        return CIFAR10_CLASS_NAMES if self.name == "cifar10" else None

    def open_split(self, split: str) -> SplitData:
        # Importing torchvision and verifying every MD5 takes ten times as long as reading the cache.
        arrays = load_or_decode(partial(self._compute_cache_key, split), partial(self._decode_split, split))
        return SplitData(arrays["labels"], arrays["images"].__getitem__)

    def _compute_cache_key(self, split: str) -> Config:
        directory = self.root / BUILTIN_DATASETS[self.name].directory
        paths = sorted(path for path in directory.glob("raw/*" if self.name == "mnist" else "*") if path.is_file())
        files_hash = hash_files(paths, always_read=True)
        return {"dataset": self.name, "split": split, "names": [path.name for path in paths], "files": files_hash}

    def _decode_split(self, split: str) -> Arrays:
        from torchvision import datasets

        info = BUILTIN_DATASETS[self.name]
        dataset_class = getattr(datasets, self.name.upper())
        try:
            # Two processes must not download into one directory at once.
            lock = FileLock(self.root / ".lock") if self.download else nullcontext()
            with lock, redirect_stdout(sys.stderr):
                dataset = dataset_class(self.root, train=split == "train", download=self.download)
        except (OSError, RuntimeError, AssertionError) as error:
            if not self.download:
                raise PaperlibError(f"{self.root / info.directory} is incomplete or damaged") from error
            options = "PAPERLIB_DATA or --data" if self.name == "cifar10" else "--data"
            raise PaperlibError(
                f"cannot download {info.title} ({get_first_line(error)}): point {options} at a local copy"
            ) from error
        images = move_channels_first(np.asarray(dataset.data), "NHWC")
        return {"images": np.ascontiguousarray(images), "labels": np.asarray(dataset.targets)}

    def compute_fingerprint(self) -> str:
        """Return the official MD5 prefix, or hash a local MNIST: torchvision does not verify its unpacked files."""
        if self.name == "mnist" and not self.download:
            return hash_files(sorted((self.root / "MNIST" / "raw").glob("*-ubyte")))
        return BUILTIN_DATASETS[self.name].archive_md5_prefix


def find_torchvision_copy(path: Path) -> TorchvisionReader | None:
    """Return a reader if `path` is, or directly contains, a directory that torchvision unpacked."""
    for name, info in BUILTIN_DATASETS.items():
        if not info.directory:
            continue
        subdirectory = Path(info.directory, "raw") if name == "mnist" else Path(info.directory)
        roots = [path, path.parent] if path.name == info.directory else [path]
        for root in roots:
            if (root / subdirectory).is_dir():
                return TorchvisionReader(name, root.absolute(), download=False)
    return None
