"""Every copy of the official pixels has one source. A small data set with its own index is the test double."""

import numpy as np
import pytest
from conftest import write_parquet
from PIL import Image

from paperlib import load_model
from paperlib.data.loading import load_builtin_dataset, load_dataset, load_torchvision_dataset
from paperlib.data.readers import cifar10
from paperlib.data.readers.base import SplitData
from paperlib.data.source import CIFAR10_CLASS_NAMES
from paperlib.jobs.inputs import count_holdout_images
from paperlib.storage.tensor_file import read_tensors, write_tensors

RNG = np.random.default_rng(0)
OFFICIAL_SPLITS = {
    split: (RNG.integers(256, size=(count, 32, 32, 3), dtype=np.uint8), RNG.permutation(count) % 10)
    for split, count in [("train", 30), ("test", 20)]
}


@pytest.fixture
def small_index(tmp_path, monkeypatch):
    ranks = {}
    digests = {}
    for split, (images, labels) in OFFICIAL_SPLITS.items():
        order, digests[split] = cifar10.sort_by_content(SplitData(labels, images.transpose(0, 3, 1, 2).__getitem__))
        ranks[split] = np.argsort(order)
    monkeypatch.setattr(cifar10, "INDEX_PATH", tmp_path / "index.safetensors")
    write_tensors(cifar10.INDEX_PATH, ranks, {"digests": digests})


def write_copy(directory, layout, splits):
    directory.mkdir()
    arrays = {}
    for split, (images, labels) in splits.items():
        if layout == "parquet":
            write_parquet(directory / f"{split}-0.parquet", images, labels)
        elif layout == "directories":
            for index, (image, label) in enumerate(zip(images, labels, strict=True)):
                (directory / split / CIFAR10_CLASS_NAMES[label]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(directory / split / CIFAR10_CLASS_NAMES[label] / f"{index}.png")
        else:
            stored = images if layout == "uint8" else images.transpose(0, 3, 1, 2) / np.float32(255)
            arrays |= {f"x_{split}": stored, f"y_{split}": labels}
    if arrays:
        np.savez(directory / "copy.npz", **arrays)
    return directory / "copy.npz" if arrays else directory


@pytest.mark.parametrize("layout", ["uint8", "float", "parquet", "directories"])
def test_shuffled_copy_has_official_source_and_order(layout, small_index, tmp_path, monkeypatch):
    shuffled = {}
    for split, (images, labels) in OFFICIAL_SPLITS.items():
        order = np.random.default_rng(1).permutation(len(labels))
        shuffled[split] = images[order], labels[order]
    path = write_copy(tmp_path / "copy", layout, shuffled)
    uncached_dataset = load_dataset(path)
    monkeypatch.setattr(cifar10, "sort_by_content", lambda split: pytest.fail("the copy was hashed again"))
    for dataset in (uncached_dataset, load_builtin_dataset("cifar10", path)):
        assert dataset.source == load_torchvision_dataset("cifar10").source
        for split, (images, labels) in OFFICIAL_SPLITS.items():
            np.testing.assert_array_equal(dataset.load_split(split)[0], images.transpose(0, 3, 1, 2))
            np.testing.assert_array_equal(dataset.load_split(split)[1], labels)


@pytest.mark.parametrize("split", OFFICIAL_SPLITS)
@pytest.mark.parametrize("change", ["pixel", "labels", "duplicate"])
def test_modified_copy_has_different_source(split, change, small_index, tmp_path):
    images, labels = (array.copy() for array in OFFICIAL_SPLITS[split])
    if change == "pixel":
        images[-1, -1, -1, -1] ^= 1
    elif change == "labels":
        labels = np.roll(labels, 1)
    else:
        images[1] = images[0]
        labels[1] = labels[0]
    path = write_copy(tmp_path / "copy", "uint8", OFFICIAL_SPLITS | {split: (images, labels)})
    for _ in range(2):  # The second iteration reads the cache.
        assert load_builtin_dataset("cifar10", path).source.name == "cifar10-npz"


def test_copy_with_only_test_split_has_official_source(small_index, tmp_path):
    path = write_copy(tmp_path / "copy", "uint8", {"test": OFFICIAL_SPLITS["test"]})
    assert load_builtin_dataset("cifar10", path).source == load_torchvision_dataset("cifar10").source


def test_packaged_index_is_permutation_of_each_split():
    ranks, _ = read_tensors(cifar10.INDEX_PATH)
    assert sorted(ranks["train"].tolist()) == list(range(50_000))
    assert sorted(ranks["test"].tolist()) == list(range(10_000))


def test_count_holdout_images_of_reordered_variant_is_zero(small_index, tmp_path):
    model = load_model("cifar10-nu-0.50-beta3")
    images, labels = OFFICIAL_SPLITS["train"]
    variant = write_copy(tmp_path / "variant", "uint8", OFFICIAL_SPLITS | {"train": (images[::-1] // 2, labels[::-1])})
    assert count_holdout_images(model, load_builtin_dataset("cifar10", variant)) == 0
    exact_copy = write_copy(tmp_path / "copy", "uint8", OFFICIAL_SPLITS)
    assert count_holdout_images(model, load_builtin_dataset("cifar10", exact_copy)) == 2000
