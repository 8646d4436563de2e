"""A user's data: every layout gives the same pixels and labels, or raises an error that names the cause."""

import gzip
import json
import pickle
import struct
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from conftest import write_parquet
from PIL import Image
from torchvision import transforms
from torchvision.datasets import CIFAR100

from paperlib import PaperlibError, load_model
from paperlib.data import dataset as dataset_module
from paperlib.data.class_mapping import match_classes
from paperlib.data.loading import add_preprocessing, load_dataset
from paperlib.data.readers import npz
from paperlib.data.source import CIFAR10_FIRST_TEST_LABELS
from paperlib.data.transforms import ImageTransform
from paperlib.storage.tensor_file import read_header

IMAGES = np.random.default_rng(0).integers(256, size=(12, 6, 5, 3), dtype=np.uint8)
LABELS = np.arange(12) // 4
NAMES = np.array(["ant", "bee", "cat"])
pytestmark = pytest.mark.usefixtures("project_directory")


def write_class_directories(root, images=IMAGES, names=NAMES[LABELS], suffix=".png"):
    for index, (image, name) in enumerate(zip(images, names, strict=True)):
        directory = Path(root) / str(name)
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index:03}{suffix}")
    return root


def write_npz(x=IMAGES, y=LABELS, save=np.savez, **extra_arrays):
    save("data.npz", images=x, labels=y, **extra_arrays)
    return "data.npz"


def write_hub_repository(directory="hub"):
    root = Path(directory) / "data"
    root.mkdir(parents=True)
    for index, indices in enumerate([slice(7), slice(7, None)]):
        path = root / f"validation-0000{index}.parquet"
        write_parquet(path, IMAGES[indices], LABELS[indices])
        info = {"info": {"features": {"label": {"names": NAMES.tolist()}}}}
        table = pq.read_table(path).rename_columns(["image", "label"])
        pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(info)}), path, row_group_size=3)
    return directory


def write_directories_with_stray_files():
    write_class_directories("set/Val", suffix=".PNG")
    for stray_path in (
        "set/Val/.ipynb_checkpoints/a.png",
        "set/Val/ant/._000.png",
        "set/Val/ant/Thumbs.db",
        "set/notes.txt",
    ):
        Path(stray_path).parent.mkdir(exist_ok=True)
        Path(stray_path).write_text("not an image")
    return "set"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "write_data",
    [
        write_npz,
        lambda: write_npz(save=np.savez_compressed, y=NAMES[LABELS]),
        lambda: write_npz(IMAGES.transpose(0, 3, 1, 2) / 255, LABELS[:, None].astype(float)),
        lambda: write_npz((IMAGES / 255).astype(">f4")),
        lambda: write_class_directories("plain"),
        write_directories_with_stray_files,
        write_hub_repository,
    ],
)
def test_load_dataset_every_layout_gives_same_images(write_data, streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr(npz, "MAX_LOADED_BYTES", 800)
    dataset = pickle.loads(pickle.dumps(load_dataset(write_data())))
    indices = np.array([11, 0, 6, 7, 6])
    np.testing.assert_allclose(
        dataset.load_images("test", indices), IMAGES[indices].transpose(0, 3, 1, 2) / 255, rtol=1e-6
    )
    assert (dataset.load_labels("test").tolist(), dataset.class_count) == (LABELS.tolist(), 3)
    assert dataset.source.builtin_name is None


def test_load_dataset_cifar100_and_mnist_use_torchvision(monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype=np.uint8)
    Path("cifar-100-python").mkdir()
    batch = {"data": images.reshape(4, -1), "fine_labels": [99, 0, 1, 2], "fine_label_names": []}
    for name in ("test", "meta"):
        Path("cifar-100-python", name).write_bytes(pickle.dumps(batch))
    with pytest.raises(PaperlibError, match="incomplete or damaged"):
        load_dataset("cifar-100-python").load_labels("test")
    monkeypatch.setattr(CIFAR100, "_check_integrity", lambda self: True)
    monkeypatch.setattr(CIFAR100, "_load_meta", lambda self: None)
    pixels, labels, _ = load_dataset("cifar-100-python").load_evaluation_data("test", 4, 0)
    assert labels[0] == 99
    assert np.allclose(pixels * 255, images)

    digits = images[:, 0, :28, :28]
    contents = {"images-idx3": struct.pack(">4i", 2051, 4, 28, 28) + digits.tobytes()}
    contents["labels-idx1"] = struct.pack(">2i", 2049, 4) + bytes([7, 2, 1, 0])

    def fake_download(url, download_root, filename, md5):
        content = contents[next(kind for kind in contents if kind in filename)]
        Path(download_root, filename).write_bytes(gzip.compress(content))
        Path(download_root, filename.removesuffix(".gz")).write_bytes(content)

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", fake_download)
    for name in ("MNIST", "home/data"):
        dataset = load_dataset(name)
        pixels, labels, _ = dataset.load_evaluation_data("test", 4, 0)
        assert str(dataset.source) == "MNIST"
        assert labels[0] == 7
        assert np.allclose(pixels[:, 0] * 255, digits)


def test_source_name_is_cifar10_only_with_cifar10_labels():
    images = np.zeros((10_000, 32, 32, 3), np.uint8)
    labels = np.tile(CIFAR10_FIRST_TEST_LABELS, 500)
    assert load_dataset(write_npz(images, labels)).source.name == "cifar10-npz"
    assert load_dataset(write_npz(images, labels[::-1])).source.name == "data.npz"
    assert load_dataset(write_npz(images[:20], labels[:20])).source.name == "data.npz"
    assert load_dataset(write_class_directories("mnist")).source.builtin_name is None


@pytest.mark.parametrize(
    ("stored", "value_range"),
    [(IMAGES / 1.0, (0, 255)), (IMAGES / 127.5 - 1, (-1, 1)), (IMAGES.astype("u2") * 257, (0, 65535))],
)
def test_nondefault_value_range_must_be_declared(stored, value_range):
    undeclared = load_dataset(write_npz(stored))
    with pytest.raises(PaperlibError, match="declare their range"):
        undeclared.load_evaluation_data("test", 12, 0)
    declared = add_preprocessing(undeclared, value_range=value_range)
    np.testing.assert_allclose(declared.load_images("test", range(12)), IMAGES.transpose(0, 3, 1, 2) / 255, atol=1e-6)
    assert declared.source != undeclared.source


def test_16_bit_images_are_not_clipped():
    dataset = load_dataset(write_class_directories("16-bit", IMAGES[..., 0].astype("u2") * 257))
    with pytest.raises(PaperlibError, match="declare their range"):
        dataset.load_images("test", [0])
    np.testing.assert_allclose(
        add_preprocessing(dataset, value_range=(0, 65535)).load_images("test", [0])[0, 0], IMAGES[0, ..., 0] / 255
    )


@pytest.mark.parametrize("resample", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(37, 50), (61, 40), (33, 33), (32, 35), (37, 32), (9, 20)])
def test_image_transform_matches_torchvision(size, resample):
    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    resize = transforms.Resize(32, transforms.InterpolationMode(resample))
    reference_transform = transforms.Compose([resize, transforms.CenterCrop(28), transforms.ToTensor()])
    dataset = load_dataset(write_class_directories("big", [image], ["a"]), ImageTransform(28, 0.875, resample))
    np.testing.assert_array_equal(dataset.load_images("test", [0])[0], reference_transform(Image.fromarray(image)))


def write_truncated_image():
    Path(write_class_directories("set"), "cat/011.png").write_bytes(Path("set/cat/011.png").read_bytes()[:60])
    return "set"


@pytest.mark.parametrize(
    ("write_data", "expected_message"),
    [
        (lambda: write_npz(np.where(IMAGES > 9, 0.5, np.nan)), "NaN"),
        (lambda: write_npz(IMAGES * 1j), "real numbers"),
        (lambda: write_npz(IMAGES[:, :3]), "which axis"),
        (lambda: write_npz(y=LABELS - 1), "integer from 0"),
        (lambda: write_npz(y=LABELS / 2), "integer from 0"),
        (lambda: write_npz(y=np.eye(3)[LABELS]), "one label each"),
        (lambda: write_npz(IMAGES[:0], LABELS[:0]), "no test images"),
        (lambda: write_npz(x_test=IMAGES), "x_test and y_test"),
        (lambda: write_class_directories("set", [*IMAGES[:11], IMAGES[11, :4]]), "5 × 4, but the first image is 5 × 6"),
        (write_truncated_image, r"011\.png is damaged"),
        (lambda: ".", "holds no data"),
    ],
)
def test_load_dataset_invalid_data_raises(write_data, expected_message):
    with pytest.raises(PaperlibError, match=expected_message):
        load_dataset(write_data()).load_evaluation_data("test", 12, 0)


@pytest.mark.parametrize(
    ("names", "output_count", "model_class_names", "declared_classes", "expected"),
    [
        ("ant bee cat", 3, None, None, None),
        ("ant bee cat", 4, ["Cat", "dog", "bee", "ant"], None, (3, 2, 0)),
        ("ant bee cat", 4, None, ["cat", "ant", "dog", "bee"], (1, 3, 0)),
        ("ant bee cat", 3, ["x", "y", "z"], None, "no class named 'ant'"),
        ("ant bee cat", 3, ["x", "y", "z"], 3, None),
        ("ant bee cat", 3, ["bee", "cat", "emmet"], None, "no class named 'ant'"),
        ("ant bee cat", 4, None, None, "has 4 classes, but set has 3"),
        ("ant bee cat", 2, None, None, "has 2 classes, but set has 3"),
        ("ant bee cat", 3, None, 4, "gives 4 classes"),
        ("ant be\u0301e sea_cat", 3, None, ["Sea\xa0cat", "ant", "bée"], (1, 2, 0)),
        ("0 1 2", 3, None, None, None),
        ("1 2 10", 11, None, 11, (1, 10, 2)),
        ("1 2 3", 3, None, None, "named by numbers"),
        ("1 2 3", 3, None, 3, "no class 3"),
    ],
)
def test_match_classes_maps_by_name_or_raises(names, output_count, model_class_names, declared_classes, expected):
    dataset = load_dataset(write_class_directories("set", names=np.array(names.split())[LABELS]))
    if isinstance(expected, str):
        with pytest.raises(PaperlibError, match=expected):
            match_classes(dataset, output_count, model_class_names, declared_classes)
    else:
        assert match_classes(dataset, output_count, model_class_names, declared_classes) == expected


def test_match_classes_integer_labels_may_omit_classes_only_by_chance():
    dataset = load_dataset(write_npz())
    assert match_classes(dataset, 4, None, None) is None
    assert match_classes(dataset, 1000, None, 1000) is None
    with pytest.raises(PaperlibError, match="give --classes 1000"):
        match_classes(dataset, 1000, None, None)


def test_match_classes_numeric_model_class_names_match_by_name():
    assert match_classes(load_dataset(write_npz()), 4, ["0", "1", "10", "2"], None) == (0, 1, 3)


def test_split_detection_accepts_common_names_and_skips_unlabeled_splits():
    for name, count in [("kaggle/training_set", 12), ("kaggle/test_set", 8), ("kaggle/Valid", 4), ("flat/val", 8)]:
        write_class_directories(name, IMAGES[:count], NAMES[LABELS][:count])
    write_class_directories("flat", names=["test"] * 12)
    path = Path(write_hub_repository(), "data/test.parquet")
    write_parquet(path, IMAGES[:2], [-1, -1])
    pq.write_table(pq.read_table(path).rename_columns(["image", "label"]), path)
    sizes = [
        {split: load_dataset(name).count_images(split) for split in load_dataset(name).reader.split_names}
        for name in ("kaggle", "flat", "hub")
    ]
    assert sizes == [{"train": 12, "validation": 4, "test": 8}, {"test": 8}, {"test": 12}]
    assert load_dataset("kaggle").select_indices("validation", 4, 0).tolist() == [0, 1, 2, 3]
    for name in ("two/first", "two/second"):
        write_class_directories(name)
    with pytest.raises(PaperlibError, match="name the one to use"):
        load_dataset("two")


def test_source_after_renaming_split_file_differs():
    for name in ("test", "validation"):
        write_parquet(Path(f"set/{name}.parquet"), IMAGES, LABELS)
    original_source = load_dataset("set").source
    Path("set/test.parquet").rename("set/old.parquet")
    assert load_dataset("set").source != original_source


def test_evaluation_sample_of_periodic_labels_is_balanced():
    dataset = load_dataset(write_npz(np.zeros((1000, 2)), np.arange(1000) % 10))
    assert np.bincount(dataset.load_evaluation_data("test", 50, 0)[1]).tolist() == [5] * 10


def test_channel_count_with_grayscale_first_class_is_3():
    dataset = load_dataset(
        write_class_directories("set", [*np.tile(IMAGES[..., 0], (3, 1, 1)), *IMAGES], ["a"] * 36 + ["b"] * 12)
    )
    assert dataset.shape == (3, 6, 5)


def test_certify_after_training_on_directory_maps_classes_by_name(run_cli, monkeypatch):
    labels = np.arange(90) // 30
    images = (IMAGES[np.arange(90) % 12] // 8 + 100 * labels[:, None, None, None]).astype(np.uint8)
    write_class_directories("all/train", images, NAMES[labels])
    write_class_directories("some", images[60:65], ["Cat"] * 5)
    train = ["train", "--profile", "quick", "--data", "all", "--sigma-n", 0.1, "--epochs", 60, "--store"]
    weights = run_cli(*train, "memory").strip()
    assert load_model(weights).card["classes"] == NAMES.tolist()
    assert set(load_dataset("all").load_evaluation_data("validation", 9, 9)[1]) == {0, 1, 2}

    notices = []
    monkeypatch.setattr("paperlib.jobs.certification.print_notice", notices.append)
    report = json.loads(run_cli("certify", weights, "--data", "some", "-n", 100, "--json"))
    assert (report["images"], report["accuracy"]) == (5, 1)
    assert "Cat → 2" in notices[0]
    assert "Accuracy without noise: 100.0%" in notices[0]
    with pytest.raises(SystemExit, match="trained on all: give --data"):
        run_cli("certify", weights)

    monkeypatch.setattr(dataset_module, "MAX_IN_MEMORY_BYTES", 0)
    assert isinstance(load_dataset("all").load_training_data(9)[0], np.memmap)
    assert read_header(Path(run_cli(*train, "disk").strip()))["hash"] == read_header(Path(weights))["hash"]
    assert load_model(weights)(torch.zeros(1, 3, 6, 5)).argmax() == 0
