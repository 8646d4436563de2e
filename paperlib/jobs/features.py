"""Reading a user's features file as training, validation and test splits."""

import zipfile
from pathlib import Path

import numpy as np

from paperlib.abstention.validation import check_class_labels, check_finite_array
from paperlib.data.readers import npz
from paperlib.errors import PaperlibError
from paperlib.storage.files import translate_read_errors
from paperlib.utils.rng import Purpose, create_rng

LabeledFeatures = tuple[np.ndarray, np.ndarray]
MAX_FEATURES_BYTES = 2**33  # Unpacked.
_HOLDOUT_PERIOD = 5  # One point in this many goes to each split that the file lacks.


def read_features(path: Path, seed: int) -> dict[str, LabeledFeatures]:
    """Return the "train", "validation" and "test" splits of the .npz file at `path`."""
    array_names = npz.find_array_pairs(path, "features")
    with translate_read_errors(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FEATURES_BYTES:
            raise PaperlibError(f"{path} unpacks to more than the limit of {MAX_FEATURES_BYTES >> 30} GB")
    with translate_read_errors(path, npz.NPZ_DESCRIPTION), np.load(path) as file:
        if len(array_names.keys() & {"", "train"}) != 1:
            raise PaperlibError(
                f"{path} needs one pair of arrays to fit, such as features and labels; it has {', '.join(file)}"
            )
        splits = {split or "train": _check_features(x, file[x], file[y]) for split, (x, y) in array_names.items()}
    return add_missing_splits(splits, seed, str(path))


def add_missing_splits(splits: dict[str, LabeledFeatures], seed: int, name: str) -> dict[str, LabeledFeatures]:
    """Return all three splits, drawing each missing one from "train", stratified by class. Errors cite `name`."""
    splits = dict(splits)
    features, labels = splits["train"]
    classes = np.unique(labels)
    if len(classes) < 2:
        raise PaperlibError(f"{name} has fewer than two classes, so no attack could win")
    # Each point's rank within its class, in a random order.
    order = create_rng(seed, Purpose.SPLITTING).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    class_ranks = np.empty(len(labels), int)
    class_ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    train_mask = np.ones(len(labels), bool)
    for split, offset in (("validation", 1), ("test", 2)):
        if split not in splits:
            holdout_mask = class_ranks % _HOLDOUT_PERIOD == offset
            if not holdout_mask.any():
                raise PaperlibError(
                    f"{name} has too few points in its {len(classes)} classes to hold out a {split} split"
                )
            splits[split] = features[holdout_mask], labels[holdout_mask]
            train_mask &= ~holdout_mask
    return splits | {"train": (features[train_mask], labels[train_mask])}


def _check_features(name: str, features: np.ndarray, labels: np.ndarray) -> LabeledFeatures:
    features = check_finite_array(name, features, 2)
    if labels.shape not in ((len(features),), (len(features), 1)):
        raise PaperlibError(f"{name} has {len(features):,} rows, but its labels have shape {labels.shape}")
    return features, check_class_labels(labels.ravel())
