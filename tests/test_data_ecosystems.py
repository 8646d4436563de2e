"""Data is read as torchvision, Hugging Face `datasets` and timm read it, or is rejected before any work."""

import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm
import torch
from conftest import write_parquet
from PIL import ExifTags, Image
from safetensors.torch import save_file
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from paperlib import Gaussian, PaperlibError, Smoothed, load_model
from paperlib.data.loading import load_dataset
from paperlib.data.transforms import ImageTransform
from paperlib.jobs.features import read_features
from paperlib.jobs.inputs import DataOptions, count_holdout_images
from paperlib.jobs.preflight import format_preflight_summary
from paperlib.models import locuslab
from paperlib.models.loading import ModelSpec
from paperlib.models.wrappers import ExternalModel, InputSpec

IMAGES = np.random.default_rng(0).integers(256, size=(40, 9, 13, 3), dtype=np.uint8)
LABELS = np.arange(40) % 2
TRAIN_ARGUMENTS = ["train", "--profile", "quick", "--sigma-n", 0.1]
MODEL_SOURCE = """
from types import SimpleNamespace
from torch import nn

def build(id2label=None):
    model = nn.Sequential(nn.Flatten(), nn.Linear(351, 2))
    nn.init.zeros_(model[1].weight)
    model.config = SimpleNamespace(id2label=id2label)
    return model
"""
pytestmark = pytest.mark.usefixtures("project_directory")


def write_images(paths, images=IMAGES):
    """Write one of `images` to each of the comma-separated `paths` under data/."""
    for path, image in zip(paths.split(","), images, strict=False):
        file = Path("data", path)
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    return "data"


def write_splits(names):
    """Write one parquet file under hub/ for each of `names`. The file at index i has i + 1 images."""
    for index, name in enumerate(names.split()):
        path = Path("hub", f"{name}.parquet")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_parquet(path, IMAGES[index : 2 * index + 1], LABELS[: index + 1])
    return "hub"


def get_split_sizes(path):
    dataset = load_dataset(path)
    return {split: dataset.count_images(split) for split in dataset.reader.split_names}


def read_pixels(dataset, split="test"):
    return dataset.load_images(split, np.arange(dataset.count_images(split)))


def assert_same_samples(dataset, split, samples):
    np.testing.assert_array_equal(read_pixels(dataset, split), [to_tensor(image).numpy() for image, _ in samples])
    assert dataset.load_labels(split).tolist() == [label for _, label in samples]


@pytest.fixture
def load_with_hugging_face(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return lambda path: datasets.load_dataset(str(Path(path).absolute()), cache_dir="cache")


def test_image_directories_match_torchvision_image_folder():
    write_images("b/2.png,b/10.jpg,b/0/z.bmp,B2/a.webp,10/a.tif,9/a.ppm,test tube/a.png,train/a.png,../linked/a.png")
    Path("data/b/link").symlink_to(Path("linked").absolute())
    write_images("b/gray.png", IMAGES[..., 0])
    write_images("b/alpha.png", np.concatenate([IMAGES, IMAGES[..., :1]], -1))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(IMAGES[0]).save("data/b/rotated.jpg", exif=exif)
    expected = ImageFolder("data")
    assert load_dataset("data").class_names == expected.classes
    assert_same_samples(load_dataset("data"), "test", list(expected))


def test_image_directories_accept_only_pillow_formats():
    write_images("a/0.jfif,a/1.jpe,a/2.avif,b/3.tga,b/4.jp2,b/5.pnm")
    assert_same_samples(load_dataset("data"), "test", list(ImageFolder("data", is_valid_file=bool)))
    Path("data/b/6.heic").touch()
    with pytest.raises(PaperlibError, match=r"cannot decode .*6\.heic"):
        load_dataset("data")


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("train/a/0,train/b/0,dev/a/0,eval/a/0,eval/b/0", {"train": 2, "validation": 1, "test": 2}),
        ("val/a/0,val/b/0,test/unknown/0", {"test": 2}),
        ("val/a/0,val/b/0,test/0", {"test": 2}),
        ("test/a/0,test/b/0,test_ood/a/0,test_ood/a/1,test_ood/b/0", {"test": 2}),
        ("test tube/images/0,beaker/images/0", {"test": 2}),
        ("train/a/images/0,train/b/images/0,val/images/0,test/images/0", "move each image to val/CLASS"),
        ("train/0,val/0,test/0", "not divided into the data set's classes"),
        ("train/images/0,val/images/0", "not divided into the data set's classes"),
        ("train/a/0,train/b/0,test/c/0,test/d/0", "not divided into the data set's classes"),
        ("test tube/old/0,test tube/new/0,beaker/0", "may be a split, or a class"),
    ],
)
def test_split_directories_are_not_read_as_classes(paths, expected):
    write_images(",".join(f"{path}.png" for path in paths.split(",")))
    if isinstance(expected, str):
        with pytest.raises(PaperlibError, match=expected):
            load_dataset("data")
    else:
        assert get_split_sizes("data") == expected


def test_channel_count_with_one_color_image_is_3_in_every_split():
    write_images(
        ",".join(f"{split}/{index % 2}/{index}.png" for split in ("test", "train") for index in range(20)),
        IMAGES[..., 0],
    )
    assert load_dataset("data").shape == (1, 9, 13)
    write_images("train/0/11.png")
    assert read_pixels(load_dataset("data"), "train").shape == (21, 3, 9, 13)
    assert read_pixels(load_dataset("data")).shape == (20, 3, 9, 13)


@pytest.mark.parametrize(
    "names",
    [
        "data/test-00000-of-00002 data/test-00001-of-00002 data/test_ood-00000-of-00001 "
        "data/train-00000-of-00001-0af3 data/train_extra-00000-of-00001",
        "train_0 train_1 dev eval",
        "training/0000 training/0001 valid/0000 test/part-a",
    ],
)
def test_parquet_splits_match_hugging_face(names, load_with_hugging_face):
    expected = load_with_hugging_face(write_splits(names))
    dataset = load_dataset("hub")
    assert set(dataset.reader.split_names) == expected.keys() & {"train", "validation", "test"}
    for split in dataset.reader.split_names:
        rows = expected[split].cast_column("img", datasets.Image())
        assert_same_samples(dataset, split, [(row["img"], row["label"]) for row in rows])


@pytest.mark.parametrize(
    ("names", "expected_message"),
    [("test_a test_b", "several test splits"), ("a-00000-of-00001 b-00000-of-00001", "none is train or test")],
)
def test_parquet_ambiguous_splits_raise(names, expected_message):
    with pytest.raises(PaperlibError, match=expected_message):
        load_dataset(write_splits(names))


def test_parquet_exif_and_class_names_match_hugging_face(load_with_hugging_face):
    cells = []
    for orientation in (5, 6, 7, 8):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        buffer = io.BytesIO()
        Image.fromarray(IMAGES[orientation]).save(buffer, "JPEG", exif=exif)
        cells.append({"bytes": buffer.getvalue(), "path": None})

    def write_split(split, names):
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
        datasets.Dataset.from_dict({"image": cells, "label": LABELS[:4]}, features).to_parquet(f"hub/{split}.parquet")

    write_split("test", ["dog", "cat"])
    assert load_dataset("hub").class_names == ["dog", "cat"]
    assert_same_samples(
        load_dataset("hub"), "test", [(row["image"], row["label"]) for row in load_with_hugging_face("hub")["test"]]
    )
    # The fingerprint covers EXIF rotation, so runs whose decoder ignored it are not reused.
    assert DataOptions("hub").load("").source != load_dataset("hub").source
    write_split("train", ["cat", "dog"])
    with pytest.raises(PaperlibError, match="number their classes differently"):
        load_dataset("hub").load_labels("test")


@pytest.mark.parametrize("cell", ["a.png", {"bytes": None, "path": "a.png"}])
def test_parquet_with_image_paths_raises_with_hint(cell):
    pq.write_table(pa.table({"image": [cell], "label": [0]}), "paths.parquet")
    with pytest.raises(PaperlibError, match="not followed: store each file's bytes"):
        read_pixels(load_dataset("paths.parquet"))


def test_parquet_test_split_without_label_column_is_skipped():
    write_splits("test validation")
    pq.write_table(pq.read_table("hub/test.parquet").drop_columns("label"), "hub/test.parquet")
    assert get_split_sizes("hub") == {"test": 2}


@pytest.mark.parametrize(
    ("names", "split"),
    [("Xtest ytest", "test"), ("testX testY", "test"), ("x_eval y_eval", "test"), ("x_dev y_dev", "validation")],
)
def test_read_features_with_stored_split_uses_it(names, split):
    points = IMAGES.reshape(40, -1)
    np.savez("f.npz", X=points[3:], y=LABELS[3:], **dict(zip(names.split(), (points[:3], LABELS[:3]), strict=True)))
    np.testing.assert_array_equal(read_features(Path("f.npz"), 0)[split][0], points[:3])


def test_read_features_unknown_split_or_format_raises_with_hint():
    np.savez("f.npz", X=np.eye(40), y=LABELS, x_holdout=np.eye(40), y_holdout=LABELS)
    with pytest.raises(PaperlibError, match="split 'holdout' but no test split"):
        read_features(Path("f.npz"), 0)
    np.save("f.npy", np.eye(3))
    np.savetxt("f.csv", np.eye(3), delimiter=",")
    torch.save({"features": torch.eye(3)}, "f.pt")
    for name in ("f.npy", "f.csv", "f.pt"):
        with pytest.raises(PaperlibError, match=r"save one with np\.savez"):
            read_features(Path(name), 0)
        with pytest.raises(PaperlibError, match=r"an \.npz file"):
            load_dataset(name)


@pytest.mark.parametrize(
    ("shape", "layout", "expected"),
    [
        ((16, 8, 8), {}, (16, 8, 8)),
        ((8, 8, 16), {}, (16, 8, 8)),
        ((16, 8, 6), {"layout": "NCHW"}, (16, 8, 6)),
        ((16, 8, 6), {"layout": "NHWC"}, (6, 16, 8)),
        ((16, 8, 6), {}, None),
        ((16, 3, 3), {}, None),
    ],
)
def test_npz_channel_axis_must_be_unambiguous_or_declared(shape, layout, expected):
    np.savez("x.npz", x=np.zeros((2, *shape)), y=[0, 1], **layout)
    if expected:
        assert read_pixels(load_dataset("x.npz")).shape[1:] == expected
    else:
        with pytest.raises(PaperlibError, match='add layout="NCHW"'):
            read_pixels(load_dataset("x.npz"))


def test_image_without_batch_axis_raises_with_hint():
    np.savez("x.npz", x=IMAGES[0], y=1)
    with pytest.raises(PaperlibError, match="add a batch axis"):
        read_pixels(load_dataset("x.npz"))
    model = ExternalModel("flat", nn.Flatten(), InputSpec(shape=(3, 2, 2)), {})
    with pytest.raises(PaperlibError, match="add a batch axis"):
        Smoothed(model, Gaussian(1)).certify(torch.zeros(3, 2, 2), 100)


def test_16_bit_grayscale_is_resized_and_16_bit_color_raises():
    write_images("a/0.png", (IMAGES[..., 0] > 127).astype(np.uint16) * 65535)
    model = ExternalModel(
        "gray", nn.Conv2d(1, 1, 1), InputSpec(image_transform=ImageTransform(16, resample="bicubic")), {}
    )
    pixels = read_pixels(DataOptions("data", (0, 65535)).load("", model))
    assert (pixels.shape, pixels.min(), pixels.max()) == ((1, 1, 16, 16), 0, 1)

    header = struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0)  # One RGB pixel of 16 bits per channel.
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + b"\xff" * 6), b"IEND"]
    encoded = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    Path("data/a/0.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))
    with pytest.raises(PaperlibError, match="Pillow keeps 8 bits"):
        read_pixels(DataOptions("data", (0, 65535)).load(""))


@pytest.mark.parametrize(
    ("name", "arguments", "overlay"),
    [
        ("test_resnet", {}, {"crop_mode": "center"}),
        ("test_resnet", {}, {"crop_mode": "squash"}),
        ("test_resnet", {}, {"crop_mode": "border", "input_size": (3, 32, 48)}),
        ("test_resnet", {"in_chans": 1}, {}),
        ("test_vit", {"img_size": 32}, {}),
    ],
)
def test_timm_transform_of_directories_and_arrays_matches_reference(name, arguments, overlay):
    arguments = arguments | {"num_classes": 2, "pretrained_cfg_overlay": overlay}
    reference = timm.create_model(name, **arguments).eval()
    save_file(reference.state_dict(), "weights")
    images = IMAGES[:2, ..., 0] if "in_chans" in arguments else IMAGES[:2]
    config = timm.data.resolve_input_data_config(reference)
    expected = torch.stack([timm.data.create_transform(**config)(Image.fromarray(image)) for image in images])
    mean, std = (torch.tensor(config[key]).view(-1, 1, 1) for key in ("mean", "std"))
    model = ModelSpec(f"timm:{name}", Path("weights"), arguments=arguments).model
    np.savez("x.npz", x=images, y=[0, 1])
    for path in (write_images("a/0.png,b/0.png", images), "x.npz"):
        dataset = DataOptions(path).load_for_model(model, None)
        pixels = torch.from_numpy(read_pixels(dataset))
        torch.testing.assert_close((pixels - mean) / std, expected)
        torch.testing.assert_close(model(pixels), reference(expected), atol=1e-4, rtol=1e-4)
        assert "radii are in the resized" in format_preflight_summary(model, dataset, "test", np.arange(2))


def test_timm_transform_resizes_builtin_data_and_tensors():
    arguments = {"pretrained": False, "num_classes": 10, "pretrained_cfg_overlay": {"input_size": (3, 32, 32)}}
    model = ModelSpec("timm:test_resnet", arguments=arguments).model
    resized = DataOptions("digits").load_for_model(model, None)
    assert resized.load_images("test", [0]).shape == (1, 3, 32, 32)
    original_source = load_dataset("digits").source
    assert resized.source != original_source
    assert DataOptions("digits").load("", model, training=True).source == original_source

    model = load_model("timm:test_resnet", **arguments)
    images = torch.from_numpy(IMAGES[:2] / 255).permute(0, 3, 1, 2).float()
    with pytest.raises(PaperlibError, match=r"model\.resize_images"):
        Smoothed(model, Gaussian(1)).certify(images, 100)
    expected = read_pixels(DataOptions(write_images("a/0.png,a/1.png")).load("", model))
    assert np.abs(model.resize_images(images).numpy() - expected).mean() < 0.005  # Pillow rounds 8-bit images.


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("timm:test_resnet", {"pretrained_cfg_overlay": {"label_names": ["dog", "cat"]}}, [1, 0]),
        ("timm:test_resnet", {"pretrained_cfg_overlay": {"label_names": ["x", "y", "z"]}}, [0, 1]),
        ("custom_model:build", {"id2label": {"1": "cat", "0": "dog"}}, [1, 0]),
        ("custom_model:build", {"id2label": {0: "LABEL_0", 1: "LABEL_1"}}, [0, 1]),
    ],
)
def test_label_mapping_follows_model_class_names(name, arguments, expected):
    Path("custom_model.py").write_text(MODEL_SOURCE)
    if name.startswith("timm"):
        arguments = arguments | {"pretrained": False, "num_classes": 2}
    model = ModelSpec(name, arguments=arguments).model
    dataset = DataOptions(write_images("cat/0.png,dog/0.png")).load_for_model(model, None)
    assert dataset.load_labels("test").tolist() == expected


def test_train_with_value_range_records_it_in_weights_file(run_cli):
    images = (IMAGES % 4 + 12 * LABELS[:, None, None, None]).astype(np.uint8)
    np.savez("x.npz", x_train=images, y_train=LABELS, x_test=images, y_test=LABELS)
    weights = run_cli(*TRAIN_ARGUMENTS, "--epochs", 40, "--data", "x.npz", "--range", "0,16").strip()
    assert json.loads(run_cli("certify", weights, "--data", "x.npz", "-n", 50, "--json"))["accuracy"] == 1
    shutil.copy("x.npz", "other.npz")
    with pytest.raises(SystemExit, match="trained with --range 0,16"):
        run_cli("certify", weights, "--data", "other.npz")


def test_holdout_images_are_identified_by_content(run_cli):
    write_images(",".join(f"train/{label}/{index}.png" for index, label in enumerate(LABELS)))
    options = ["--data", "data", "--size", 8]
    weights = run_cli(*TRAIN_ARGUMENTS, "--steps", 1, *options).strip()
    model = load_model(weights)
    shutil.copytree("data", "moved")
    assert count_holdout_images(model, DataOptions("moved", size=8).load("", model)) == 4
    write_images("test/0/0.png")
    validation_arguments = [*options, "--split", "validation", "-n", 20, "--json"]
    assert json.loads(run_cli("certify", weights, *validation_arguments))["images"] == 4

    write_images("train/0/00.png", 255 - IMAGES)
    fine_tuned_weights = run_cli(*TRAIN_ARGUMENTS, "--steps", 1, *options, "--weights", weights).strip()
    for path in (weights, fine_tuned_weights):
        with pytest.raises(SystemExit, match="no images that the model is known to have held out"):
            run_cli("certify", path, *validation_arguments)
    shutil.copytree("data", "renamed")
    renamed_data_weights = run_cli(
        *TRAIN_ARGUMENTS, "--steps", 1, "--data", "renamed", "--size", 8, "--weights", weights
    ).strip()
    assert load_model(renamed_data_weights).card["recipe"]["held_out"] == 0


def test_preflight_chance_accuracy_aborts_only_long_job(run_cli, monkeypatch):
    monkeypatch.setattr("paperlib.jobs.preflight._TIMEOUT_SECONDS", 0)  # A slow model is checked too.
    monkeypatch.setattr("paperlib.jobs.preflight._LONG_JOB_SAMPLES", 4000)
    Path("custom_model.py").write_text(MODEL_SOURCE)
    np.savez("x.npz", x=IMAGES, y=LABELS)
    command = ["certify", "custom_model:build", "--data", "x.npz", "--gaussian", 1, "--json", "-n"]
    with pytest.raises(SystemExit, match=r"50\.0% on 40 images, which is no better than chance"):
        run_cli(*command, 100)
    assert not list(Path("home").rglob("run.json"))
    assert json.loads(run_cli(*command, 100, "--allow-low-accuracy"))["accuracy"] == 0.5
    assert json.loads(run_cli(*command, 99))["accuracy"] == 0.5


def test_preflight_mean_only_checkpoint_suggests_std_1():
    """The body's boundary is at 0.2. Dividing by the std moves half of class 0 across it, which is above chance."""
    np.savez("x.npz", x=np.resize([0.9, 0.9, 0.4, 0.6], (200, 1)), y=np.resize([1, 1, 0, 0], 200))
    body = nn.Linear(1, 2)
    body.load_state_dict({"weight": torch.tensor([[0.0], [1.0]]), "bias": torch.tensor([0.2, 0.0])})

    def describe_job(std):
        model = ExternalModel(locuslab.ARCHITECTURES[0], body, InputSpec((0.5,), (std,)), {})
        return format_preflight_summary(model, load_dataset("x.npz"), "test", np.arange(200), sample_count=1)

    assert "100.0%" in describe_job(1.0)
    with pytest.raises(PaperlibError, match=r"75\.0%, but 100\.0% with --std 1"):
        describe_job(0.2)
