"""Reading parquet files in Hugging Face's image layout, in small batches of rows."""

import io
import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from paperlib.data.readers.base import alias_validation_as_test, find_split_keywords, select_splits
from paperlib.data.readers.images import ImageFile, ImageFileLoader, ImageFileReader
from paperlib.data.transforms import ImageTransform
from paperlib.errors import PaperlibError
from paperlib.storage.files import translate_read_errors
from paperlib.storage.hashing import hash_config, hash_files
from paperlib.utils.progress import print_notice

_FILE_DESCRIPTION = "a parquet file of images"
_LABEL_COLUMN_NAMES = ("label", "labels", "fine_label", "class", "target")
_BATCH_ROW_COUNT = 256
_SHARD_NAME = re.compile(r"(.+)-\d{5}-of-\d{5}.*")  # How Hugging Face names the files of a split.
_EMBED_BYTES_HINT = "store each file's bytes in the column, or put the files in one directory per class"


def list_parquet_files(path: Path) -> list[Path]:
    """Return `path` if it is a parquet file, or else the parquet files at the shallowest depth below it.

    The search descends up to two directories, as a Hub repository needs.
    """
    if path.is_file():
        with translate_read_errors(path, "readable"), path.open("rb") as file:
            return [path] if path.suffix.lower() == ".parquet" or file.read(4) == b"PAR1" else []
    for pattern in ("[!.]*.parquet", "[!.]*/[!.]*.parquet", "[!.]*/[!.]*/[!.]*.parquet"):
        files = sorted(path.glob(pattern))
        if files:
            return files
    return []


def _parse_split_name(path: Path) -> str:
    """Return the split name of a relative `path`: its stem without the shard number, or else its directory."""
    if match := _SHARD_NAME.fullmatch(path.stem):
        stem = match[1]
    elif find_split_keywords(path.stem):
        stem = re.sub(r"[-_. ]*\d+", "", path.stem)
    else:
        stem = ""
    return (path.parent / stem).as_posix()


def _find_label_column(schema: pa.Schema) -> str | None:
    return next((name for expected in _LABEL_COLUMN_NAMES for name in schema.names if name.lower() == expected), None)


@dataclass(frozen=True)
class ParquetReader(ImageFileReader):
    """A parquet file or a directory of them, with one column of encoded images and one of labels."""

    root: Path
    image_transform: ImageTransform
    applies_exif_orientation = True  # As Hugging Face `datasets` does.

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        """The files of each split."""
        files = list_parquet_files(self.root)
        base_directory = self.root if self.root.is_dir() else self.root.parent
        files_by_name: dict[str, list[Path]] = {}
        for path in files:
            files_by_name.setdefault(_parse_split_name(path.relative_to(base_directory)), []).append(path)
        splits = {split: files_by_name[name] for split, name in select_splits(files_by_name, self.root).items()}
        if not splits and len(files_by_name) > 1:
            raise PaperlibError(
                f"{self.root} has splits {', '.join(files_by_name)}, but none is train or test: name one"
            )
        # The Hub marks a test set whose labels are withheld with -1.
        if "test" in splits and len(splits) > 1 and set(self._read_label_column(splits["test"][0])) <= {-1, None}:
            print_notice(f"{self.root}: skipping the test split, which has no labels.")
            del splits["test"]
        return alias_validation_as_test(splits) or {"test": files}

    @cached_property
    def _schemas(self) -> list[pa.Schema]:
        """The schema of each file in `_files`."""
        schemas = []
        for paths in self._files.values():
            for path in paths:
                with translate_read_errors(path, _FILE_DESCRIPTION):
                    schemas.append(pq.read_schema(path))
        return schemas

    @cached_property
    def _columns(self) -> tuple[str, str]:
        """The names of the image column and the label column."""
        schema = self._schemas[0]
        image_columns = [field.name for field in schema if _is_encoded_image_type(field.type)]
        label_column = _find_label_column(schema)
        if len(image_columns) != 1 or not label_column:
            hint = "" if image_columns else f". Paths are not followed: {_EMBED_BYTES_HINT}"
            raise PaperlibError(
                f"{self.root} needs one column of encoded images and one named label; "
                f"it has {', '.join(schema.names)}{hint}"
            )
        return image_columns[0], label_column

    @property
    def split_names(self) -> list[str]:
        return list(self._files)

    @cached_property
    def class_names(self) -> list[str] | None:
        class_name_lists = set()
        with translate_read_errors(self.root, _FILE_DESCRIPTION):
            for schema in self._schemas:
                info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
                names = info.get("features", {}).get(self._columns[1], {}).get("names")
                if names:
                    class_name_lists.add(tuple(names))
        if len(class_name_lists) > 1:
            raise PaperlibError(f"the files of {self.root} number their classes differently: cast to one ClassLabel")
        return list(class_name_lists.pop()) if class_name_lists else None

    @property
    def is_jpeg(self) -> bool:
        [(_, file)] = self.open_image_files(self.split_names[0])(np.arange(1))
        with translate_read_errors(self.root, _FILE_DESCRIPTION):
            return Image.open(file).format == "JPEG"

    def list_encoded_files(self, split: str) -> list[Path]:
        return self._files[split]

    def read_labels(self, split: str) -> np.ndarray:
        labels = [label for path in self._files[split] for label in self._read_label_column(path)]
        if not labels:
            raise PaperlibError(f"{self.root} has no {split} images")
        if None in labels:
            raise PaperlibError(f"{self.root} has {split} images with no label")
        return np.array(labels)

    def _read_label_column(self, path: Path) -> list:
        with translate_read_errors(path, _FILE_DESCRIPTION), pq.ParquetFile(path) as file:
            column = _find_label_column(file.schema_arrow)
            return file.read([column]).column(0).to_pylist() if column else [None] * file.metadata.num_rows

    def open_image_files(self, split: str) -> ImageFileLoader:
        cursor = _ColumnCursor(self._files[split], self._columns[0])

        def load_files(indices: np.ndarray) -> Iterator[ImageFile]:
            for index in indices.tolist():
                name = f"{self.root}, {split} image {index}"
                cell = cursor.read_cell(index)
                content = cell["bytes"] if isinstance(cell, dict) else cell
                if content is None:
                    raise PaperlibError(f"{name} has no bytes, and paths are not followed: {_EMBED_BYTES_HINT}")
                yield name, io.BytesIO(content)

        return load_files

    def compute_fingerprint(self) -> str:
        """Hash the files and their splits. The splits are omitted for one file, or a test file then a train file."""
        files = list_parquet_files(self.root)
        file_indices = {split: [files.index(path) for path in paths] for split, paths in self._files.items()}
        if len(files) == 1 or (len(files) == 2 and file_indices == {"test": [0], "train": [1]}):
            return hash_files(files)
        return hash_config({"files": hash_files(files), **file_indices})


class _ColumnCursor:
    """Row access to one column of concatenated parquet files.

    A row group can only be read sequentially, so the cursor keeps its position between calls.
    """

    def __init__(self, paths: list[Path], column: str) -> None:
        self._column = column
        self._row_groups: list[tuple[Path, int]] = []
        self._group_starts = [0]
        for path in paths:
            with translate_read_errors(path, _FILE_DESCRIPTION):
                metadata = pq.read_metadata(path)
            for row_group in range(metadata.num_row_groups):
                self._row_groups.append((path, row_group))
                self._group_starts.append(self._group_starts[-1] + metadata.row_group(row_group).num_rows)
        self._group_index = -1
        self._batches: Iterator[pa.Array] = iter(())
        self._batch: pa.Array | tuple[()] = ()  # pa.array would import pandas.
        self._batch_start = 0

    def read_cell(self, row: int) -> Any:
        """Return the value at `row`. A row before the current batch restarts its row group."""
        group_index = bisect_right(self._group_starts, row) - 1
        if group_index != self._group_index or row < self._batch_start:
            path, row_group = self._row_groups[group_index]
            self._group_index = group_index
            self._batches = _read_batches(path, row_group, self._column)
            self._batch = ()
            self._batch_start = self._group_starts[group_index]
        while row >= self._batch_start + len(self._batch):
            next_batch = next(self._batches)
            self._batch_start += len(self._batch)
            self._batch = next_batch
        return self._batch[row - self._batch_start].as_py()


def _read_batches(path: Path, row_group: int, column: str) -> Iterator[pa.Array]:
    with (
        translate_read_errors(path, _FILE_DESCRIPTION),
        pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
    ):
        for batch in file.iter_batches(_BATCH_ROW_COUNT, [row_group], [column], use_threads=False):
            yield batch.column(0)


def _is_encoded_image_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return data_type.get_field_index("bytes") >= 0
    return pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type)
