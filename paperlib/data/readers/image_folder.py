"""Reading images from one directory per class, optionally under train/ and test/."""

import mimetypes
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from paperlib.data.readers.base import SPLIT_KEYWORDS, alias_validation_as_test, find_split_keywords, select_splits
from paperlib.data.readers.images import ImageFileLoader, ImageFileReader, list_suffixes
from paperlib.data.transforms import ImageTransform
from paperlib.errors import PaperlibError
from paperlib.storage.hashing import hash_arrays, hash_files
from paperlib.utils.progress import print_notice

_MEDIA_TYPES = mimetypes.MimeTypes()  # Python's own table, which is the same on every machine.
_HIDDEN_PREFIXES = (".", "__MACOSX")  # Files of a file manager, an archiver or Jupyter.


def _list_subdirectories(directory: Path) -> list[Path]:
    with os.scandir(directory) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(_HIDDEN_PREFIXES)]
    return sorted(directory / name for name in names)


def _walk_images(directory: Path) -> Iterator[Path]:
    """Yield image files in the order of torchvision's ImageFolder. A format that Pillow lacks is an error."""
    media_types = _MEDIA_TYPES.types_map[True]
    for parent_name, _, file_names in sorted(os.walk(directory, followlinks=True)):
        parent = Path(parent_name)
        if any(name.startswith(_HIDDEN_PREFIXES) for name in parent.relative_to(directory).parts):
            continue
        for name in sorted(file_names):
            if name.startswith(_HIDDEN_PREFIXES):
                continue
            path = parent / name
            suffix = path.suffix.lower()
            if suffix in list_suffixes():
                yield path
            elif media_types.get(suffix, "").startswith("image/"):
                raise PaperlibError(f"Pillow cannot decode {path}: convert it to PNG, or remove it")


def _find_split_directories(root: Path) -> list[Path]:
    """Return the subdirectories of `root` if they are splits, or [] if they are classes, as "train" may be."""
    directories = _list_subdirectories(root)
    candidates = [directory for directory in directories if find_split_keywords(directory.name)]
    nested_candidates = [directory for directory in candidates if len(_list_subdirectories(directory)) > 1]
    exact_matches = [directory for directory in candidates if directory.name.lower() in SPLIT_KEYWORDS]
    if len(nested_candidates) > 1 or len(exact_matches) > 1:
        return directories
    if candidates:
        others = (directory for directory in directories if directory not in candidates)
        other = next((directory for directory in others if any(_walk_images(directory))), None)
        if other is None:
            return candidates
        if nested_candidates:
            raise PaperlibError(
                f"{nested_candidates[0]} may be a split, or a class beside {other}: "
                f"move {other} away if it is a split, or else rename it or flatten its subdirectories"
            )
    # Directories with identical subdirectories are data sets or unrecognized splits, not classes.
    listings = {tuple(path.name for path in _list_subdirectories(directory)) for directory in directories}
    if len(listings) == 1:
        names = listings.pop()
        if len(names) > 1:
            raise PaperlibError(f"each directory in {root} holds {names[0]}, {names[1]}…: name the one to use")
    return []


@dataclass(frozen=True)
class ImageFolderReader(ImageFileReader):
    """Images under `root`, labeled by the names of their class directories."""

    root: Path
    image_transform: ImageTransform

    @cached_property
    def _class_directories(self) -> dict[str, list[Path]]:
        """The class directories of each split."""
        if not self.root.is_dir():
            return {}
        splits = select_splits([directory.name for directory in _find_split_directories(self.root)], self.root)
        if not splits:
            return {"test": _list_subdirectories(self.root)}
        class_directories = {split: _list_subdirectories(self.root / name) for split, name in splits.items()}
        # A split is unlabeled if it shares no class with the split that has the most, as val/images does not.
        class_names = {path.name for path in max(class_directories.values(), key=len)}
        if len(splits) > 1 and len(class_names) < 2:
            class_names = set()
        for split, name in splits.items():
            if not class_names.isdisjoint(path.name for path in class_directories[split]):
                continue
            if split != "test" or not class_names or len(class_directories[split]) > 1:
                raise PaperlibError(
                    f"{self.root / name} is not divided into the data set's classes: "
                    f"move each image to {name}/CLASS/, or remove the directory"
                )
            print_notice(f"{self.root}: skipping {name}, which has no class directories.")
            del class_directories[split]
        return alias_validation_as_test(class_directories)

    @cached_property
    def _files(self) -> dict[str, list[tuple[str, Path]]]:
        """The class name and the path of each image, by split."""
        return {
            split: [(directory.name, path) for directory in class_directories for path in _walk_images(directory)]
            for split, class_directories in self._class_directories.items()
        }

    @property
    def split_names(self) -> list[str]:
        return [split for split, files in self._files.items() if files]

    @property
    def class_names(self) -> list[str]:
        """Sorted as text, as torchvision's ImageFolder numbers them."""
        return sorted({path.name for directories in self._class_directories.values() for path in directories})

    def list_encoded_files(self, split: str) -> list[Path]:
        return [path for _, path in self._files[split]]

    def read_labels(self, split: str) -> np.ndarray:
        return np.array([label for label, _ in self._files[split]])

    def open_image_files(self, split: str) -> ImageFileLoader:
        paths = self.list_encoded_files(split)
        return lambda indices: ((str(paths[index]), paths[index]) for index in indices)

    def compute_fingerprint(self) -> str:
        entries = [(f"{split}/{name}", path) for split, files in self._files.items() for name, path in files]
        files_hash = hash_files([path for _, path in entries])
        content = [files_hash, *self.class_names, *(class_path for class_path, _ in entries)]
        return hash_arrays({"content": np.array(content)})
