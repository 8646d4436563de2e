"""The reader interface, and the detection of split names and channel layouts."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

from paperlib.errors import PaperlibError
from paperlib.utils.progress import print_notice

if TYPE_CHECKING:
    from paperlib.data.transforms import ImageTransform

# Hugging Face's split keywords, in tiers of decreasing priority. As there, "eval" is the test split, unless another
# split is named "test".
_EVAL_KEYWORDS = ("eval", "evaluation")
_KEYWORD_TIERS: dict[str, list[tuple[str, ...]]] = {
    "train": [("train", "training")],
    "test": [("test", "testing"), _EVAL_KEYWORDS],
    "validation": [("validation", "valid", "val"), ("dev",), _EVAL_KEYWORDS],
}
SPLIT_KEYWORDS = frozenset(keyword for tiers in _KEYWORD_TIERS.values() for tier in tiers for keyword in tier)


@dataclass(frozen=True)
class SplitData:
    """One open split.

    Attributes:
        labels: The stored labels [N], as numbers or strings.
        read: Returns the images at ascending indices, channels first, with their stored dtype and range.
    """

    labels: np.ndarray
    read: Callable[[np.ndarray], np.ndarray]


class Reader(ABC):
    """Lazy access to labeled images in one storage format. It holds no open file, so that it can be pickled."""

    # The transform that the reader applies as it decodes. Readers of arrays have none.
    image_transform: "ImageTransform | None" = None

    @property
    @abstractmethod
    def split_names(self) -> list[str]:
        """The available splits among "train", "validation" and "test". Data without splits is "test"."""

    @property
    def class_names(self) -> list[str] | None:
        """The class names in index order, or None if the format does not store them."""
        return None

    @property
    def is_jpeg(self) -> bool | None:
        """Whether the images are JPEG-compressed, or None if the reader does not report their encoding."""
        return None

    def list_encoded_files(self, split: str) -> list[Path]:
        """Return the files that the images of `split` are decoded from. Readers of arrays decode none."""
        return []

    @abstractmethod
    def open_split(self, split: str) -> SplitData:
        """Read the labels of `split`, and prepare to read its images."""

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a hash that identifies the stored data. Run configs include it."""


def find_split_keywords(name: str) -> set[str]:
    """Return the split keywords that are words of `name`, such as "test" in test_set."""
    return set(re.findall("[a-z]+", name.lower())) & SPLIT_KEYWORDS


def select_splits(names: Collection[str], path: Path) -> dict[str, str]:
    """Map "train", "test" and "validation" to the matching split `names` of the data at `path`.

    Splits are never merged. An exact name takes precedence: test is selected and test_ood is skipped.

    Raises:
        PaperlibError: If several names match one split equally well.
    """
    selected: dict[str, str] = {}
    for split, tiers in _KEYWORD_TIERS.items():
        unused_names = [name for name in names if name not in selected.values()]
        for keywords in tiers:
            matches = [name for name in unused_names if PurePosixPath(name).name.lower() in keywords]
            if not matches:
                matches = [name for name in unused_names if find_split_keywords(name) & set(keywords)]
            if len(matches) > 1:
                raise PaperlibError(
                    f"{path} has several {split} splits ({', '.join(matches)}): name one of them, or rename the others"
                )
            if matches:
                selected[split] = matches[0]
                break
    skipped_names = [name for name in names if name not in selected.values()]
    if selected and skipped_names:
        print_notice(f"{path}: reading {', '.join(selected.values())}; skipping {', '.join(skipped_names)}.")
    return selected


def alias_validation_as_test[T](splits: dict[str, T]) -> dict[str, T]:
    """Return the standard splits in order, with "validation" renamed to "test" if there is no test split.

    Many data sets publish their test labels only under the name "validation".
    """
    splits = {split: splits[split] for split in ("train", "validation", "test") if split in splits}
    if "test" not in splits and "validation" in splits:
        splits["test"] = splits.pop("validation")
    return splits


def move_channels_first(images: np.ndarray, layout: str | None = None) -> np.ndarray:
    """Convert [N, H, W] or [N, H, W, C] to [N, C, H, W], and return other arrays unchanged.

    `layout` is "NCHW" or "NHWC". By default, it is inferred from the shape.
    """
    if images.ndim == 3:
        return images[:, None]
    if images.ndim != 4:
        return images
    layout = layout or _infer_layout(images.shape[1:])
    return images.transpose(0, 3, 1, 2) if layout == "NHWC" else images


def _infer_layout(shape: tuple[int, ...]) -> str:
    """Return the only layout that gives 1 or 3 channels or a square image. An ambiguous `shape` is an error."""
    first, middle, last = shape
    is_nchw = (first in (1, 3) and last not in (1, 3)) or first != middle == last
    is_nhwc = (last in (1, 3) and first not in (1, 3)) or first == middle != last
    if is_nchw == is_nhwc:
        raise PaperlibError(
            f"cannot tell which axis of images of shape {shape} holds the channels: "
            'add layout="NCHW" or layout="NHWC" to the np.savez call'
        )
    return "NCHW" if is_nchw else "NHWC"
