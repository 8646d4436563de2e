"""Encoding a data set's images as features, with a cache on disk."""

import math

import numpy as np
import torch

from paperlib.abstention.validation import check_finite_array
from paperlib.data.dataset import Dataset, select_evenly_spaced
from paperlib.errors import PaperlibError
from paperlib.inference.devices import DeviceLike, resolve_device
from paperlib.inference.evaluator import create_evaluator
from paperlib.inference.probe_logits import ProbeLogits
from paperlib.jobs.features import LabeledFeatures, add_missing_splits
from paperlib.jobs.inputs import count_holdout_images
from paperlib.models.loading import ModelSpec
from paperlib.storage.directories import get_home_directory
from paperlib.storage.hashing import hash_config
from paperlib.storage.run_store import METHODS
from paperlib.storage.tensor_file import read_tensors, write_tensors
from paperlib.utils.progress import create_progress_bar
from paperlib.utils.rng import Purpose, create_rng


def load_features(model_spec: ModelSpec, dataset: Dataset, split: str, device: DeviceLike) -> LabeledFeatures:
    """Return the float32 features and the labels of every image in `split`, computed once per model and data."""
    cache_key = hash_config(
        {
            "method": METHODS["features"],
            "weights": model_spec.hash,
            "data": dataset.source.to_dict(),
            "answers": ProbeLogits.compute(model_spec.model, dataset.shape).values,
        }
    )
    prefix = dataset.source.name if dataset.builtin_info else "own"
    path = get_home_directory() / "features" / f"{prefix}-{split}-{cache_key}.safetensors"
    if not path.exists():
        labels = dataset.load_labels(split)
        features = _encode_images(model_spec, dataset, split, len(labels), device)
        dataset.check_unchanged()
        write_tensors(path, {"features": features, "labels": labels}, {})
    arrays, _ = read_tensors(path)
    return arrays["features"], arrays["labels"]


def _encode_images(
    model_spec: ModelSpec, dataset: Dataset, split: str, image_count: int, device: DeviceLike
) -> np.ndarray:
    if dataset.is_cacheable(split):  # Any other split is read one chunk at a time.
        dataset.load_split(split)
    batch_size = max(1, min(250, 2**22 // math.prod(dataset.shape)))
    blocks = []
    with (
        create_evaluator(model_spec.model, torch.zeros(1, *dataset.shape), None, resolve_device(device)) as evaluator,
        create_progress_bar("Encoding", image_count) as progress_bar,
    ):
        for indices in np.array_split(np.arange(image_count), math.ceil(image_count / dataset.chunk_size)):
            for batch in torch.from_numpy(dataset.load_images(split, indices)).split(batch_size):
                inputs = batch.to(evaluator.device).contiguous(memory_format=evaluator.layout)
                features = evaluator.compute_logits(inputs).float().cpu().numpy()
                blocks.append(check_finite_array("the encoder's features", features, 2))
                progress_bar.update(len(batch))
    return np.concatenate(blocks, dtype=np.float32)


def encode_splits(
    model_spec: ModelSpec, dataset: Dataset, test_count: int | None, seed: int, device: DeviceLike
) -> dict[str, LabeledFeatures]:
    """Return the features of the "train", "validation" and "test" splits. `test_count` limits the last."""
    split_names = dataset.reader.split_names
    has_splits = len(split_names) > 1
    splits = {name if has_splits else "train": load_features(model_spec, dataset, name, device) for name in split_names}
    if "train" not in splits:
        raise PaperlibError(f"{dataset.source} has no training images to fit")
    # An encoder clusters its own training images too tightly, so τ is selected on images that it never saw.
    if has_splits and "validation" not in splits:
        if holdout_count := count_holdout_images(model_spec.model, dataset):
            source_split = "train"
            indices = dataset.select_indices("validation", holdout_count, holdout_count)
        else:
            source_split = "test"
            indices = create_rng(seed, Purpose.SPLITTING).permutation(dataset.count_images("test"))[::2]
        features, labels = splits[source_split]
        splits["validation"] = features[indices], labels[indices]
        splits[source_split] = np.delete(features, indices, 0), np.delete(labels, indices)
    splits = add_missing_splits(splits, seed, str(dataset.source))
    features, labels = splits["test"]
    indices = select_evenly_spaced(len(labels), "test", len(labels) if test_count is None else test_count, 0)
    return splits | {"test": (features[indices], labels[indices])}
