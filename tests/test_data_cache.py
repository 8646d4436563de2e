"""The disk cache of decoded images gives the pixels of the current files, whatever state it is in."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import write_parquet
from PIL import Image

from paperlib.data import cache
from paperlib.data.dataset import Dataset
from paperlib.data.loading import load_dataset
from paperlib.data.readers.images import ImageFileReader
from paperlib.jobs.encoding import load_features
from paperlib.jobs.inputs import DataOptions
from paperlib.models.loading import ModelSpec
from paperlib.storage import hashing

pytestmark = pytest.mark.usefixtures("project_directory")
IMAGES = np.random.default_rng(0).integers(256, size=(12, 6, 6, 3), dtype=np.uint8)
FLATTENED_IMAGES = IMAGES.transpose(0, 3, 1, 2).reshape(12, -1) / np.float32(255)
LABELS = np.arange(12) // 6
CACHE_DIRECTORY = Path("home/data/decoded")


def write_data(layout="directories", images=IMAGES):
    """Write `images` as BMP, whose file size does not depend on the pixels."""
    for split in ("train", "test"):
        if layout == "parquet":
            write_parquet(Path(f"data/{split}.parquet"), images, LABELS, "BMP")
            continue
        for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
            Path(f"data/{split}/{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"data/{split}/{label}/{index:02}.bmp")


def assert_test_images(expected_images=IMAGES):
    images, labels = load_dataset("data").load_split("test")
    np.testing.assert_array_equal(images, expected_images.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(labels, LABELS)


def forbid_decoding(monkeypatch):
    monkeypatch.setattr(Dataset, "_decode_split", lambda *args: pytest.fail("the split was decoded again"))


def load_entry(key, value):
    """Return the value that is cached under `key`, or else cache `value`."""
    return cache.load_or_decode(lambda: {"key": key}, lambda: {"values": np.full(1000, value)})["values"][0]


@pytest.mark.parametrize("layout", ["directories", "parquet"])
def test_load_split_second_time_decodes_nothing(layout, monkeypatch):
    write_data(layout)
    assert_test_images()
    expected_images, _ = load_dataset("data").load_split("train")
    forbid_decoding(monkeypatch)
    assert_test_images()
    np.testing.assert_array_equal(load_dataset("data").load_split("train")[0], expected_images)


def test_load_images_of_loaded_split_keep_their_indices():
    write_data()
    dataset = load_dataset("data")
    dataset.load_split("train")
    shutil.rmtree("data")
    indices = np.array([7, 0, 7, 11])
    np.testing.assert_array_equal(
        dataset.load_images("train", indices), IMAGES[indices].transpose(0, 3, 1, 2) / np.float32(255)
    )


def test_load_features_of_decoded_split_decodes_only_first_image(monkeypatch):
    write_data()
    load_dataset("data").load_split("train")
    load_features(ModelSpec("torch.nn:Flatten", std=(0.5,)), load_dataset("data"), "test", "cpu")
    decoded_filenames = set()
    decode_image = ImageFileReader._decode_image

    def record_decoding(reader, name, file):
        decoded_filenames.add(file.name)
        return decode_image(reader, name, file)

    monkeypatch.setattr(ImageFileReader, "_decode_image", record_decoding)
    for split in ("train", "test"):
        features, labels = load_features(ModelSpec("torch.nn:Flatten"), load_dataset("data"), split, "cpu")
        np.testing.assert_array_equal(features, FLATTENED_IMAGES)
        np.testing.assert_array_equal(labels, LABELS)
    assert decoded_filenames == {"00.bmp"}  # It gives the shape and the dtype.


def test_load_features_of_split_above_entry_limit_reads_chunks(monkeypatch):
    write_data()
    monkeypatch.setattr("paperlib.data.dataset.MAX_ENTRY_BYTES", IMAGES.nbytes - 1)
    forbid_decoding(monkeypatch)
    features, _ = load_features(ModelSpec("torch.nn:Flatten"), load_dataset("data"), "test", "cpu")
    np.testing.assert_array_equal(features, FLATTENED_IMAGES)


def test_load_split_after_edit_with_same_size_time_and_fingerprint_gives_new_pixels(monkeypatch):
    monkeypatch.setattr(hashing, "MAX_HASHED_BYTES", 0)
    write_data()
    assert_test_images()
    source = load_dataset("data").source
    path = Path("data/test/1/11.bmp")
    status = path.stat()
    edited_images = IMAGES.copy()
    edited_images[11, 0, 0, 0] ^= 1
    Image.fromarray(edited_images[11]).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_dataset("data").source == source
    assert_test_images(edited_images)


def test_load_split_with_other_preprocessing_uses_other_entry():
    images = IMAGES.copy()
    images[0] = 0  # The first image is the same in every range.
    write_data(images=images)
    for options in (DataOptions("data", (0, 255)), DataOptions("data", (0, 256)), DataOptions("data", (0, 255), 4)):
        expected_images = options.load("").load_images("test", np.arange(12))
        np.testing.assert_array_equal(options.load("").load_split("test")[0], expected_images)


def test_load_or_decode_with_key_changed_during_decoding_caches_nothing():
    keys = iter([{"key": "before"}, {"key": "after"}])
    cache.load_or_decode(keys.__next__, lambda: {"values": np.zeros(1)})
    assert [load_entry("before", 1), load_entry("after", 2)] == [1, 2]


@pytest.mark.parametrize(
    "damage", [lambda content: b"", lambda content: content[:-1], lambda content: content[:-1] + b"\xff"]
)
def test_load_split_replaces_damaged_entry(damage, monkeypatch):
    write_data()
    assert_test_images()
    [path] = CACHE_DIRECTORY.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert_test_images()
    forbid_decoding(monkeypatch)
    assert_test_images()


@pytest.mark.parametrize("condition", ["unwritable", "full", "nearly full"])
def test_load_split_without_disk_space_succeeds_and_writes_nothing(condition, monkeypatch):
    def raise_disk_full(file_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_data()
    if condition == "unwritable":
        Path("home").touch()  # Permissions would not stop root.
    elif condition == "full":
        monkeypatch.setattr(os, "fsync", raise_disk_full)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    assert_test_images()
    assert list(CACHE_DIRECTORY.glob("*")) == []


def test_load_or_decode_concurrent_callers_leave_one_valid_entry():
    barrier = Barrier(4)

    def decode():
        barrier.wait(timeout=60)
        return {"values": np.full(1000, 7)}

    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda _: cache.load_or_decode(lambda: {"key": "a"}, decode), range(4)))
    assert [result["values"][0] for result in results] == [7] * 4
    assert len(list(CACHE_DIRECTORY.iterdir())) == 1
    assert load_entry("a", 0) == 7


def test_load_or_decode_above_size_limit_evicts_least_recently_used(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 20_000)  # Two entries.
    load_entry("a", 1)
    load_entry("b", 1)
    for path in CACHE_DIRECTORY.iterdir():
        os.utime(path, (0, 0))
    load_entry("a", 2)
    load_entry("c", 1)
    assert [load_entry(key, 2) for key in "acb"] == [1, 1, 2]
