"""Loading the data that a command names, in the form that its model takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from paperlib.data.class_mapping import match_classes, parse_classes
from paperlib.data.dataset import Dataset
from paperlib.data.loading import add_preprocessing, load_builtin_dataset, load_dataset
from paperlib.data.source import CIFAR10_CLASS_NAMES, DataSource
from paperlib.data.transforms import ImageTransform
from paperlib.errors import PaperlibError
from paperlib.inference.evaluator import compute_probe_logits
from paperlib.models.wrappers import ExternalModel, NormalizedModel
from paperlib.training.config import Profile

_DECODER_VERSION = 2  # Part of the fingerprint of users' data. Increment it when the same files give other pixels.


@dataclass(frozen=True)
class DataOptions:
    """The options --data, --range, --size and --classes."""

    data: str | None = None
    value_range: tuple[float, ...] | None = None
    size: int | None = None
    classes: str | None = None

    def load(self, default_dataset: str, model: NormalizedModel | None = None, training: bool = False) -> Dataset:
        """Load the data, or `default_dataset` if none is named. If `training`, only `size` resizes arrays."""
        image_transform = self._resolve_image_transform(model)
        dataset = load_dataset(self.data, image_transform) if self.data else load_builtin_dataset(default_dataset)
        if not dataset.builtin_info:
            dataset = add_preprocessing(dataset, transform_config={"decoder": _DECODER_VERSION})
        # A model that records its input shape was trained on arrays of that size.
        is_expected_size = not training and (
            not (model and model.shape) or model.shape[1:] == image_transform.output_size
        )
        if (
            image_transform.size
            and (self.size or is_expected_size)
            and dataset.shape[1:] != image_transform.output_size
        ):
            if len(dataset.shape) != 3:
                raise PaperlibError(f"only images can be resized, but {dataset.source} has shape {dataset.shape}")
            dataset = replace(
                add_preprocessing(dataset, transform_config=image_transform.to_dict()), resize=image_transform
            )
        if self.value_range and not (len(self.value_range) == 2 and self.value_range[0] < self.value_range[1]):
            raise PaperlibError(f"--range must be a low and then a high value, such as 0,255, got {self.value_range}")
        return add_preprocessing(dataset, value_range=self.value_range or _find_recorded_range(model, dataset))

    def is_unmodified_copy(self, dataset_name: str) -> bool:
        """Return whether these options select that built-in data set, or a local copy, with no preprocessing."""
        if any(value is not None for value in (self.value_range, self.size, self.classes)):
            return False
        if not self.data:
            return True
        return Path(self.data).exists() and self.load(dataset_name).source.builtin_name == dataset_name

    def _resolve_image_transform(self, model: NormalizedModel | None) -> ImageTransform:
        image_transform = ImageTransform()
        if isinstance(model, ExternalModel) and model.input_spec.image_transform:
            image_transform = model.input_spec.image_transform
        if model and model.shape and model.shape[0] in (1, 3):
            image_transform = replace(image_transform, channels=model.shape[0])
        elif isinstance(model, ExternalModel) and not image_transform.channels:
            image_transform = replace(image_transform, channels=_infer_channel_count(model))
        if self.size is None or (self.size, self.size) == image_transform.output_size:
            return image_transform
        return ImageTransform(self.size, 1.0, image_transform.resample, image_transform.channels)

    def load_for_model(
        self,
        model: NormalizedModel,
        default_dataset: str | None,
        count_outputs: Callable[[tuple[int, ...]], int] | None = None,
    ) -> Dataset:
        """Load the data with `model`'s class numbers. Without `default_dataset`, default to its training data.

        `count_outputs` maps an input shape to the model's number of outputs. The default runs the model on the CPU.
        """
        trained_on = DataSource.from_dict(model.card["data"]) if "data" in model.card else DataSource("cifar10", "")
        default_dataset = default_dataset or trained_on.builtin_name
        if not default_dataset and not self.data:
            raise PaperlibError(f"the model was trained on {trained_on}: give --data")
        dataset = self.load(default_dataset or "", model)
        if model.shape and model.shape != dataset.shape:
            raise PaperlibError(f"the model takes shape {model.shape}, but {dataset.source} has shape {dataset.shape}")
        if count_outputs:
            output_count = count_outputs(dataset.shape)
        else:
            output_count = compute_probe_logits(model, dataset.shape).shape[1]
        model_class_names = model.card.get("classes")
        # A configuration keeps its class names when the model's head is replaced.
        if (
            not model_class_names
            and isinstance(model, ExternalModel)
            and len(model.input_spec.class_names or ()) == output_count
        ):
            model_class_names = model.input_spec.class_names
        if "data" in model.card and trained_on.builtin_name == "cifar10":
            model_class_names = CIFAR10_CLASS_NAMES
        declared_classes = None if self.classes is None else parse_classes(self.classes)
        return add_preprocessing(
            dataset, label_mapping=match_classes(dataset, output_count, model_class_names, declared_classes)
        )


def _find_recorded_range(model: NormalizedModel | None, dataset: Dataset) -> tuple[float, ...] | None:
    """Return the --range of the model's training data. Other data may use another scale, so it must declare one."""
    if model is None or "range" not in model.card:
        return None
    low, high = model.card["range"]
    if DataSource.from_dict(model.card["data"]).is_same_dataset(dataset.source):
        return low, high
    if dataset.builtin_info:
        return None
    raise PaperlibError(
        f"the model was trained with --range {low:g},{high:g}: give that, or the range of {dataset.source}"
    )


def _infer_channel_count(model: ExternalModel) -> int | None:
    """Return the channel count of the normalization or else of the first convolution, if it is 1 or 3."""
    in_channels = next((layer.in_channels for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)), None)
    if 3 in (len(model.input_spec.mean), len(model.input_spec.std), in_channels):
        return 3
    return 1 if in_channels == 1 else None


def count_holdout_images(model: NormalizedModel, dataset: Dataset) -> int:
    """Return how many of the last training images the model is known not to have seen.

    Those images must have the pixels that were held out in training. A name does not tell: a copy may be reordered.
    """
    if "data" not in model.card or "train" not in dataset.reader.split_names:
        return 0
    holdout_count = model.card["recipe"]["held_out"]
    if not holdout_count:
        return 0
    if model.card["data"]["fingerprint"] in (dataset.source.fingerprint, dataset.reader_fingerprint):
        return holdout_count
    if "held_out_hash" not in model.card:
        return 0
    return holdout_count if model.card["held_out_hash"] == dataset.hash_holdout_images(holdout_count) else 0


def count_evaluation_images(model: NormalizedModel, dataset: Dataset, split: str) -> tuple[int, int]:
    """Return the number of images in the evaluation split `split`, and the holdout count that selects them."""
    stored_split = dataset.resolve_split(split)
    holdout_count = count_holdout_images(model, dataset) if split == "validation" else 0
    if stored_split != "train":
        return dataset.count_images(stored_split), holdout_count
    if not holdout_count:
        raise PaperlibError(
            f"{dataset.source} has no validation part, and no images that the model is known to have held out: "
            "restore the training images as they were, or add a validation split"
        )
    return holdout_count, holdout_count


def adapt_profile_to_data(profile: Profile, dataset: Dataset, start_model: NormalizedModel | None = None) -> Profile:
    """Return `profile` with a holdout count, microbatch size and flip setting that suit `dataset`.

    Outside CIFAR, a flipped image may have another label, and small data cannot hold out 2,000 images.
    """
    if start_model and "data" in start_model.card:
        trained_on = DataSource.from_dict(start_model.card["data"])
        # A user's data may be the start model's under another name. That model has seen all that it did not hold out.
        if trained_on.is_same_dataset(dataset.source) or not (trained_on.builtin_name or dataset.builtin_info):
            profile = profile.replace_recipe(
                holdout_count=min(profile.recipe.holdout_count, count_holdout_images(start_model, dataset))
            )
    if dataset.source.builtin_name == profile.dataset:
        return profile
    holdout_count = 0
    if dataset.resolve_split("validation") == "train":
        holdout_count = min(profile.recipe.holdout_count, dataset.train_size // 10)
    value_count = math.prod(dataset.shape)
    if value_count > 3072:  # Above CIFAR's size, a whole batch's activations would take too much memory on a CPU.
        profile = profile.replace_recipe(cpu_microbatch_size=max(8, 256 * 3072 // value_count))
    return profile.replace_recipe(
        holdout_count=holdout_count, flip=profile.recipe.flip and dataset.source.builtin_name == "cifar100"
    )
