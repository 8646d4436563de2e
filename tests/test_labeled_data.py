import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from paperlib import PaperlibError
from paperlib.data.labeled_data import open_labeled_data
from paperlib.data.loading import load_dataset

PIXELS = torch.randint(256, (10, 3, 4, 4), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
IMAGES = PIXELS / 255
LABELS = torch.arange(10) % 3
NORMALIZED = (IMAGES - 0.5) / 0.25


class ItemStream(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS.tolist(), strict=True)


def read_all(data, **options):
    images, labels = zip(*open_labeled_data(data, **options).iterate_batches(4), strict=True)
    return torch.cat(images), torch.cat(labels)


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES, LABELS),
        (PIXELS.numpy(), LABELS.tolist()),
        [IMAGES.numpy(), LABELS[:, None].double().numpy()],
        TensorDataset(PIXELS, LABELS),
        DataLoader(TensorDataset(PIXELS, LABELS), batch_size=3),
        DataLoader(ItemStream(), batch_size=3),
        ItemStream(),
        list(ItemStream()),
        [(IMAGES[:5], LABELS[:5]), (IMAGES[5:], LABELS[5:])],
    ],
)
def test_open_labeled_data_with_each_container_yields_same_tensors(data):
    images, labels = read_all(data)
    assert torch.equal(images, IMAGES)
    assert torch.equal(labels, LABELS)
    assert labels.dtype == torch.int64
    assert open_labeled_data(data).image_count in (10, None)


def test_open_labeled_data_with_own_dataset_yields_its_split():
    dataset = load_dataset("digits")
    images, labels = read_all(dataset)
    assert np.array_equal(images, dataset.load_images("test", np.arange(len(labels))))
    assert np.array_equal(labels, dataset.load_labels("test"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DataLoader(Subset(TensorDataset(IMAGES, LABELS), [])), "data is empty"),
        (DataLoader(TensorDataset(IMAGES, LABELS), batch_size=11, drop_last=True), "data is empty"),
        (iter([]), "data is empty"),
        (TensorDataset(IMAGES), r"must yield \(image, label\) pairs, got a tuple of length 1"),
        (DataLoader(IMAGES, batch_size=2), r"must yield \(images, labels\) pairs, got a Tensor"),
        (Subset([(Image.new("L", (4, 4)), 0)], [0]), "ToTensor"),
        (DataLoader([(Image.new("L", (4, 4)), 0)]), "ToTensor"),
        ((LABELS, IMAGES), r"in the order \(images, labels\)"),
        (DataLoader(TensorDataset(LABELS, IMAGES), batch_size=2), r"in the order \(images, labels\)"),
        ((IMAGES, LABELS[:9]), "one class index per image"),
        ((IMAGES, LABELS / 2), "class indices, got fractions"),
        ((IMAGES, LABELS - 1), "class indices from 0, got -1"),
        ((IMAGES, ["cat"] * 10), "labels of data must be numbers"),
        ((PIXELS.long(), LABELS), "floats or uint8"),
        ((IMAGES * torch.nan, LABELS), "finite"),
        (IMAGES, "pass the labels too"),
        (nn.Sequential(nn.Flatten()), "order of the arguments"),
        ((NORMALIZED, LABELS), "move the normalization into the model"),
        (DataLoader(TensorDataset(NORMALIZED, LABELS)), "move the normalization into the model"),
        ((PIXELS.float(), LABELS), "divide 8-bit pixels by 255"),
    ],
)
def test_open_labeled_data_with_invalid_data_raises(data, message):
    with pytest.raises(PaperlibError, match=message):
        read_all(data)


def test_range_check_with_override_or_non_images_is_skipped():
    assert torch.equal(read_all((NORMALIZED, LABELS), check_range=False)[0], NORMALIZED)
    assert torch.equal(read_all((NORMALIZED.flatten(1), LABELS))[0], NORMALIZED.flatten(1))
