"""Loading the built-in data sets from a download or from a local copy_path."""

import hashlib
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from conftest import write_parquet
from sklearn.datasets import load_digits
from torchvision.datasets import CIFAR10

from paperlib import PaperlibError
from paperlib.data.loading import load_builtin_dataset

IMAGES = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(40) % 10


def assert_every_second_image(dataset):
    images, labels, indices = dataset.load_evaluation_data("test", 20, holdout_count=0)
    assert indices.tolist() == list(range(0, 40, 2))
    assert labels.tolist() == LABELS[::2].tolist()
    np.testing.assert_allclose(images, IMAGES[::2].transpose(0, 3, 1, 2) / 255, rtol=1e-6)


def compute_md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def official_directory(tmp_path, monkeypatch):
    """Create an archive in the official layout, and replace torchvision's download with a file copy."""
    directory = tmp_path / "cifar-10-batches-py"
    directory.mkdir()
    batch = {"data": IMAGES.transpose(0, 3, 1, 2).reshape(40, -1), "labels": LABELS.tolist()}
    for name, content in [("data_batch_1", batch), ("test_batch", batch), ("batches.meta", {"label_names": ["a"]})]:
        (directory / name).write_bytes(pickle.dumps(content))
    archive = tmp_path / "archive.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(directory, directory.name)
    monkeypatch.setattr(CIFAR10, "url", str(archive))
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, max_hops: url)
    monkeypatch.setattr("torchvision.datasets.utils._urlretrieve", shutil.copy)
    monkeypatch.setattr(CIFAR10, "tgz_md5", compute_md5(archive))
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", compute_md5(directory / "data_batch_1")]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", compute_md5(directory / "test_batch")]])
    monkeypatch.setattr(CIFAR10, "meta", CIFAR10.meta | {"md5": compute_md5(directory / "batches.meta")})
    return directory


def test_load_builtin_download_and_local_copies_give_same_images(official_directory, tmp_path, monkeypatch):
    assert_every_second_image(load_builtin_dataset("cifar10"))
    assert (tmp_path / "home/data/cifar-10-batches-py").is_dir()
    write_parquet(tmp_path / "hub/test-0.parquet", IMAGES, LABELS)
    np.savez(tmp_path / "keras.npz", x_test=IMAGES, y_test=LABELS[:, None])
    for copy_path in (official_directory, official_directory.parent, tmp_path / "hub", tmp_path / "keras.npz"):
        assert_every_second_image(load_builtin_dataset("cifar10", copy_path))
    monkeypatch.setenv("PAPERLIB_DATA", str(tmp_path / "keras.npz"))
    assert load_builtin_dataset("cifar10").source.name == "cifar10-npz"


def test_load_builtin_cached_batches_skip_torchvision_until_a_file_changes(official_directory, monkeypatch):
    assert_every_second_image(load_builtin_dataset("cifar10", official_directory))
    with monkeypatch.context() as patch:
        patch.setattr(CIFAR10, "__init__", lambda *args, **kwargs: pytest.fail("the batches were read again"))
        assert_every_second_image(load_builtin_dataset("cifar10", official_directory))
    (official_directory / "test_batch").write_bytes(b"")
    with pytest.raises(PaperlibError, match="incomplete or damaged"):
        load_builtin_dataset("cifar10", official_directory).count_images("test")


def test_load_builtin_digits_equal_scikit_learn_digits():
    expected = load_digits()
    dataset = load_builtin_dataset("digits")
    images, labels = map(np.concatenate, zip(dataset.load_split("train"), dataset.load_split("test"), strict=True))
    np.testing.assert_array_equal(images[:, 0], np.round(expected.images * 255 / 16))
    np.testing.assert_array_equal(labels, expected.target)


def test_npz_replaced_before_its_first_read_raises(tmp_path):
    np.savez(tmp_path / "data.npz", x_test=IMAGES, y_test=LABELS)
    dataset = load_builtin_dataset("cifar10", tmp_path / "data.npz")
    assert dataset.count_images("test") == 40
    np.savez(tmp_path / "data.npz", x_test=IMAGES[:5], y_test=LABELS[:5])
    with pytest.raises(PaperlibError, match="changed after the job opened it"):
        dataset.load_images("test", np.arange(40))


def test_load_builtin_failed_download_suggests_local_copy(official_directory):
    (official_directory.parent / "archive.tar.gz").unlink()
    with pytest.raises(PaperlibError, match=r"cannot download CIFAR-10.*PAPERLIB_DATA"):
        load_builtin_dataset("cifar10").load_training_data(0)


def test_load_builtin_unverified_pickle_is_not_unpickled(official_directory, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    (official_directory / "test_batch").write_bytes(pickle.dumps(Payload()))
    np.savez(tmp_path / "objects.npz", x_test=np.array([Payload()]), y_test=[0])
    for copy_path in (official_directory, tmp_path / "objects.npz"):
        with pytest.raises(PaperlibError, match="damaged"):
            load_builtin_dataset("cifar10", copy_path).load_evaluation_data("test", 1, 0)
    assert not (tmp_path / "ran").exists()


def test_source_of_jpeg_or_modified_copy_differs(tmp_path):
    for name, images, image_format in [("a", IMAGES, "PNG"), ("b", IMAGES[::-1], "PNG"), ("c", IMAGES, "JPEG")]:
        write_parquet(tmp_path / name / "test.parquet", images, LABELS, image_format)
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    a, b, c, moved = (load_builtin_dataset("cifar10", tmp_path / name).source for name in ("a", "b", "c", "moved"))
    assert a == moved != b
    assert "JPEG" in str(c)


def test_validation_indices_are_disjoint_from_training_data():
    digits = load_builtin_dataset("digits")
    training_images, _ = digits.load_training_data(holdout_count=200)
    _, _, indices = digits.load_evaluation_data("validation", 200, holdout_count=200)
    assert indices.tolist() == list(range(len(training_images), 1297))


@pytest.mark.parametrize(
    ("arrays", "expected_message"),
    [
        ({"x_test": IMAGES / 1, "y_test": LABELS}, r"outside \[0, 1\]"),
        ({"x_test": IMAGES[:, :28], "y_test": LABELS}, r"shape \(3, 32, 32\)"),
        ({"x_test": IMAGES, "y_test": LABELS + 1}, "from 0 to 9"),
        ({"x_test": IMAGES, "y_test": LABELS[1:]}, "one label each"),
        ({"x_test": IMAGES[:3], "y_test": LABELS[:3]}, "the test split has 3"),
        ({"images": IMAGES}, "x_test"),
    ],
)
def test_load_builtin_invalid_arrays_raise(arrays, expected_message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(PaperlibError, match=expected_message):
        load_builtin_dataset("cifar10", tmp_path / "data.npz").load_evaluation_data("test", 5, 0)


def test_load_builtin_missing_or_corrupt_copy_raises_with_path(tmp_path):
    with pytest.raises(PaperlibError, match="absent does not exist"):
        load_builtin_dataset("cifar10", tmp_path / "absent")
    with pytest.raises(PaperlibError, match="is not CIFAR-10"):
        load_builtin_dataset("cifar10", tmp_path)
    (tmp_path / "test.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(PaperlibError, match=r"test\.parquet is damaged"):
        load_builtin_dataset("cifar10", tmp_path)
