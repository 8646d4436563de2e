"""Reading labeled arrays from an .npz file. A large array is streamed by rows."""

import math
import re
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from paperlib.data.readers.base import (
    SPLIT_KEYWORDS,
    Reader,
    SplitData,
    alias_validation_as_test,
    move_channels_first,
    select_splits,
)
from paperlib.errors import PaperlibError
from paperlib.storage.files import translate_read_errors
from paperlib.storage.hashing import hash_files
from paperlib.utils.validation import check_choice

NPZ_DESCRIPTION = "an .npz file of plain arrays (save text labels with .astype(str))"
MAX_LOADED_BYTES = 2**28  # A larger array is streamed.
# An array's name is a word for its role, and one for its split, in either order.
_ROLES = dict.fromkeys(("x", "features", "images", "data"), "x") | dict.fromkeys(("y", "labels", "targets"), "y")
_ROLE_PATTERN = "|".join(_ROLES)
_SPLIT_PATTERN = "|".join(sorted(SPLIT_KEYWORDS))
_COMPOUND_NAME = re.compile(f"({_ROLE_PATTERN})({_SPLIT_PATTERN})|({_SPLIT_PATTERN})({_ROLE_PATTERN})")


def _list_array_names(path: Path, inputs_name: str) -> list[str]:
    """Return the names of the arrays in `path`. A .pt file is a zip archive too, but has no .npy members."""
    with translate_read_errors(path, NPZ_DESCRIPTION):
        members = []
        if path.suffix.lower() == ".npz" or zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                members = archive.namelist()
    names = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]
    if not names:
        raise PaperlibError(
            f"{path} is not an .npz file of named arrays: "
            f'save one with np.savez("data.npz", {inputs_name}=..., labels=...)'
        )
    return names


def _split_words(name: str) -> list[str]:
    """Split an array's name into words. It may have no separator, as in Xtest and trainY."""
    words: list[str] = []
    for token in re.findall("[a-z0-9]+", name.lower()):
        match = _COMPOUND_NAME.fullmatch(token)
        if match:
            words += [word for word in match.groups() if word]
        else:
            words.append(token)
    return words


def find_array_pairs(path: Path, inputs_name: str) -> dict[str, tuple[str, str]]:
    """Return the names of the input array and the label array of each split in `path`.

    Arrays whose names have no split are under the key "". Errors call the input array `inputs_name`.
    """
    names = _list_array_names(path, inputs_name)
    groups: dict[str, dict[str, list[str]]] = {}  # Array names by the file's split name, then by role.
    for name in names:
        words = _split_words(name)
        role = "".join(_ROLES.get(word, "") for word in words)
        group = "_".join(word for word in words if word not in _ROLES)
        groups.setdefault(group, {}).setdefault(role, []).append(name)
    paired_groups = [group for group, roles in groups.items() if group and {"x", "y"} <= roles.keys()]
    candidates = [group for group in groups if group in paired_groups or SPLIT_KEYWORDS.intersection(group.split("_"))]
    selected = select_splits(candidates, path)
    # Ignoring a misnamed split would replace the user's own split with a random one.
    unused_groups = [group for group in paired_groups if group not in selected.values()]
    if "test" not in selected and unused_groups:
        raise PaperlibError(
            f"{path} has a split {unused_groups[0]!r} but no test split: name its arrays x_test and y_test"
        )
    if "" in groups or not selected:
        selected[""] = ""

    pairs = {}
    for split, group in selected.items():
        roles = groups.get(group, {})
        if len(roles.get("x", [])) != 1 or len(roles.get("y", [])) != 1:
            expected = f"x_{split} and y_{split}" if split else f"{inputs_name} and labels, or x_test and y_test"
            raise PaperlibError(f"{path} needs one pair of arrays named like {expected}; it has {', '.join(names)}")
        pairs[split] = (roles["x"][0], roles["y"][0])
    return pairs


@dataclass(frozen=True)
class NpzReader(Reader):
    """An .npz file with an image array and a label array per split."""

    path: Path

    @cached_property
    def _array_names(self) -> dict[str, tuple[str, str]]:
        pairs = find_array_pairs(self.path, "images")
        if "" in pairs:
            default_split = "train" if "test" in pairs or "validation" in pairs else "test"
            pairs.setdefault(default_split, pairs[""])
        return alias_validation_as_test(pairs)

    @property
    def split_names(self) -> list[str]:
        return list(self._array_names)

    def open_split(self, split: str) -> SplitData:
        images_name, labels_name = self._array_names[split]
        with translate_read_errors(self.path, NPZ_DESCRIPTION), np.load(self.path) as file:
            if file.zip.getinfo(f"{labels_name}.npy").file_size > MAX_LOADED_BYTES:
                raise PaperlibError(
                    f"{labels_name} in {self.path} is larger than the limit of {MAX_LOADED_BYTES >> 20} MB for labels"
                )
            is_streamed = file.zip.getinfo(f"{images_name}.npy").file_size > MAX_LOADED_BYTES
            images = (_StreamedArray if is_streamed else _LazyArray)(self.path, images_name)
            labels = file[labels_name]
            layout = check_choice("layout", str(file["layout"]), ("NCHW", "NHWC")) if "layout" in file else None
        if len(images.shape) < 2 or labels.shape not in (images.shape[:1], (images.shape[0], 1)):
            message = (
                f"{images_name} has shape {images.shape} and needs one label each, but {labels_name} has {labels.shape}"
            )
            if labels.size == 1:
                message += f": for a single image, add a batch axis, as in {images_name}[None] and [{labels_name}]"
            raise PaperlibError(message)
        return SplitData(labels.ravel(), lambda rows: move_channels_first(images[rows], layout))

    def compute_fingerprint(self) -> str:
        return hash_files([self.path])


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether the order is Fortran's, and the dtype."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


class _LazyArray:
    """An .npy member of an archive that is loaded on its first access. Many commands need only a split's labels."""

    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._name = name
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
            self.shape, _, dtype = _read_npy_header(file)
        if dtype.hasobject:
            raise PaperlibError(f"{path} is damaged or is not {NPZ_DESCRIPTION}: {name} has dtype {dtype}")

    @cached_property
    def _array(self) -> np.ndarray:
        with translate_read_errors(self._path, NPZ_DESCRIPTION), np.load(self._path) as file:
            array = file[self._name]
        if array.shape != self.shape:
            raise PaperlibError(f"{self._path} changed after the job opened it: repeat the command")
        return array

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._array[rows]


class _StreamedArray:
    """Row access to an .npy member of an archive. It stays open: a compressed member is read sequentially."""

    def __init__(self, path: Path, name: str) -> None:
        with zipfile.ZipFile(path) as archive:
            self._file = archive.open(f"{name}.npy")
        self._path = path
        self.shape, is_fortran_order, self._dtype = _read_npy_header(self._file)
        self._data_offset = self._file.tell()
        self._row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        if is_fortran_order or self._dtype.hasobject:
            raise PaperlibError(f"{name} in {path} cannot be read by rows: save it with np.ascontiguousarray")
        if self._row_bytes > MAX_LOADED_BYTES:
            raise PaperlibError(
                f"one image of {name} in {path} is larger than the limit of {MAX_LOADED_BYTES >> 20} MB"
            )

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self.shape[1:]), self._dtype)
        with translate_read_errors(self._path, NPZ_DESCRIPTION):
            for index, row in enumerate(rows.tolist()):
                self._file.seek(self._data_offset + row * self._row_bytes)
                images[index] = np.frombuffer(self._file.read(self._row_bytes), self._dtype).reshape(self.shape[1:])
        return images
