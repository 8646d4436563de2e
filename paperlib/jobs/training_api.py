"""Training from Python: `train_model`."""

import inspect
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from paperlib.data.dataset import Dataset, LabeledImages
from paperlib.data.labeled_data import Batch, DatasetSplitData, LabeledData, open_labeled_data
from paperlib.errors import PaperlibError, get_first_line
from paperlib.inference.devices import DeviceLike, resolve_device
from paperlib.jobs.inputs import DataOptions, adapt_profile_to_data
from paperlib.jobs.training_loss import FunctionLoss, LossFunction, check_parameters, create_objective
from paperlib.jobs.training_options import RecipeOverrides
from paperlib.jobs.training_setup import (
    create_trainer,
    create_validation_set,
    get_validation_noise,
    is_classifier_loss,
    open_validation_split,
    seed_initialization,
)
from paperlib.models.architectures import ARCHITECTURES
from paperlib.models.dependencies import hash_dependencies, hash_model_dependencies
from paperlib.models.outputs import compute_logits
from paperlib.models.state import cast_module, copy_module, has_closure_over_layers
from paperlib.models.wrappers import Network, NormalizedModel, wrap_model
from paperlib.smoothing.noise import Noise
from paperlib.storage.files import check_output_path
from paperlib.storage.hashing import hash_arrays, hash_config
from paperlib.training.batches import BatchStream, create_batch_stream
from paperlib.training.config import Profile, Recipe, get_profile
from paperlib.training.generators import isolate_generators
from paperlib.training.objective import Objective
from paperlib.training.trainer import EpochRecord, Trainer
from paperlib.training.validation import ValidationSet
from paperlib.utils.progress import print_notice
from paperlib.utils.validation import check_bool, check_choice, check_int


@dataclass(frozen=True)
class TrainingResult:
    """A trained model and its training curves.

    Attributes:
        model: The trained model, in evaluation mode and on the training device.
        history: One dict per epoch: `epoch` (from 1), `loss` (the mean over its steps), `learning_rate` (at its first
            step) and `validation_accuracy` (from 0 to 1, or None without validation images).
        validation_noise: The noise of the validation images, or None if they were clean or there were none.
    """

    model: nn.Module
    history: list[EpochRecord]
    validation_noise: Noise | None


def train_model(
    model: nn.Module | Callable[[], nn.Module] | str,
    train_data: Any,
    loss: LossFunction | Objective,
    *,
    epochs: int,
    validation_data: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    flip: bool | None = None,
    max_translation: int | None = None,
    precision: str | None = None,
    device: DeviceLike = None,
    profile: str = "quick",
    validation_noise: Noise | None = None,
    validation_image_count: int | None = None,
    checkpoint: str | Path | None = None,
    on_epoch_end: Callable[[nn.Module, EpochRecord], object] | None = None,
    size: int | None = None,
    value_range: tuple[float, float] | None = None,
    check_range: bool = True,
    progress: bool = True,
) -> TrainingResult:
    """Train a copy of `model` to minimize `loss`.

    On one CPU, the same arguments give the same weights, which are also those of `paperlib train` with the same
    settings. The global generators of Python, NumPy and torch are seeded at each step, and restored afterwards.

    Args:
        model: A module, which is copied and left unchanged, or a function that builds one, so that `seed` also
            determines the initial weights. With named data, it may be an architecture's name, such as "tiny".
        train_data: A Dataset of (image, label) pairs, a DataLoader, a pair (images, labels) of arrays, or a name or
            path that --data takes. Images are channels-first, as floats in [0, 1] or as uint8.
        loss: A function `loss(model, images, labels)` that adds its own noise and returns a scalar tensor, or a
            built-in loss such as `NoisyLoss`.
        epochs: The number of passes over `train_data`.
        validation_data: Labeled images in any form that `train_data` takes. With named `train_data`, the default is
            its validation split, or else images that the profile holds out.
        seed: The seed of the batch order, the augmentation and the noise.
        batch_size: Images per step. None is the profile's, 64 by default. A DataLoader has its own.
        optimizer: "sgd" (momentum 0.9) or "adamw", with cosine decay, or "muon". None is the profile's, SGD by default.
        learning_rate: The peak learning rate. None is the profile's, 0.05 by default, or 0.001 for AdamW.
        weight_decay: For SGD and AdamW. None is the profile's, 0.0001 by default, or 0.01 for AdamW.
        flip: Whether to flip half of the images horizontally. None is the profile's for named data, and else False.
        max_translation: The largest offset of a random crop, in pixels. None is the profile's for named data, and
            else 0.
        precision: "fp32", "bf16" (autocast) or "auto". None is the profile's, fp32 by default.
        device: The device to train on. None selects the first available of CUDA, MPS and the CPU.
        profile: The profile whose recipe supplies the defaults: "quick", "laptop", "gpu" or "paper".
        validation_noise: The noise of the validation images. None is that of a built-in loss, or the only `Noise`
            that a function refers to. If there is none, the images are clean.
        validation_image_count: The most validation images to use. None is a twentieth of an epoch, from 100 to 1,000.
        checkpoint: A file that is saved every 10 seconds and at the end. If it exists, training resumes from it.
        on_epoch_end: Called as `on_epoch_end(model, record)`, with the model in evaluation mode.
        size: For named data, the side to resize the images to, as with --size.
        value_range: For named data, the stored values that map to 0 and 1, as with --range.
        check_range: Whether to reject images far outside [0, 1], such as normalized ones.
        progress: Whether to show a progress bar with the last epoch's loss and accuracy.

    Returns:
        The trained model and its history.

    Raises:
        PaperlibError: If an argument is invalid, the loss is not a finite scalar with a gradient, or `checkpoint`
            belongs to a job with another model, data, loss, seed or setting.
    """
    _check_model_argument(model)
    if callable(train_data) and not callable(loss):
        raise PaperlibError("the arguments must be in the order (model, train_data, loss), got the loss second")
    objective = create_objective(loss)
    seed = check_int("seed", seed, minimum=0)
    device = resolve_device(device)
    if on_epoch_end is not None:
        check_parameters(on_epoch_end, "on_epoch_end", ("model", "record"))
    if not isinstance(validation_noise, Noise | None):
        raise PaperlibError(f"validation_noise must be a Noise such as Gaussian(0.5), got {validation_noise!r}")
    if validation_image_count is not None:
        validation_image_count = check_int("validation_image_count", validation_image_count)
    checkpoint_path = None if checkpoint is None else Path(checkpoint).expanduser()
    if checkpoint_path and not checkpoint_path.exists():
        check_output_path(checkpoint_path, "checkpoint")
    overrides = RecipeOverrides(
        epochs=check_int("epochs", epochs),
        batch_size=_resolve_batch_size(train_data, batch_size),
        optimizer=optimizer,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        flip=None if flip is None else check_bool("flip", flip),
        max_translation=None if max_translation is None else check_int("max_translation", max_translation, minimum=0),
        precision=precision,
    )
    data_options = DataOptions(value_range=value_range, size=size)
    if data_options != DataOptions() and not (_is_named(train_data) or _is_named(validation_data)):
        raise PaperlibError(f"size and value_range need a name or a path as data, got a {type(train_data).__name__}")

    with seed_initialization(seed, device):
        network, dataset = _create_model_and_dataset(model, train_data, objective, data_options)
        wrapper = wrap_model(network)
        # A built-in loss needs plain logits, and a function gets the user's own class.
        trained_model = network if isinstance(objective, FunctionLoss) else objective.add_head(wrapper)
        validation_source = _open_validation_data(validation_data, dataset, wrapper, data_options, check_range)
        recipe = _resolve_recipe(get_profile(profile), overrides, wrapper, dataset, hold_out=validation_source is None)
        data: LabeledImages | BatchStream
        if dataset:
            data = dataset.load_training_data(recipe.holdout_count)
            first_batch = next(DatasetSplitData(dataset, "train").iterate_batches(2))
            validation_source = validation_source or open_validation_split(dataset, recipe.holdout_count)
        else:
            source = open_labeled_data(train_data, "train_data", check_range=check_range)
            data = create_batch_stream(source, recipe.batch_size, seed)
            with closing(data):
                first_batch = data.load_batch(0)
        if not is_classifier_loss(objective):
            validation_source = None
        _check_model(network, first_batch, objective, recipe, needs_logits=validation_source is not None)

    trainer = create_trainer(trained_model, data, objective, recipe, seed, device, isinstance(network, Network))
    validation = None
    noise = None
    if validation_source:
        noise = validation_noise or get_validation_noise(objective)
        if noise is None and progress:
            print_notice("Validating on clean images, as the loss refers to no single Noise: pass validation_noise.")
        shape = tuple(first_batch[0].shape[1:])
        validation = create_validation_set(validation_source, noise, trainer, shape, validation_image_count)
        with isolate_generators(device):  # A model may draw random numbers in evaluation mode.
            _compute_checked_logits(network, validation.images[:2], "validation_data")
    if checkpoint_path:
        trainer.identity = _compute_identity(trainer, dataset, validation)
    if isinstance(network, NormalizedModel):
        network.card = {}  # It described other weights.
    trainer.run(
        checkpoint_path,
        progress,
        validation=validation,
        on_epoch_end=partial(on_epoch_end, network) if on_epoch_end else None,
    )
    network.zero_grad()
    return TrainingResult(network, trainer.history, noise)


def _is_named(data: object) -> bool:
    return isinstance(data, str | Path)


def _check_model_argument(model: object) -> None:
    if isinstance(model, str):
        check_choice("model, if it is a name,", model, ARCHITECTURES)
    elif not callable(model):
        raise PaperlibError(
            f"model must be a torch.nn.Module or a function that builds one, got a {type(model).__name__}: "
            "the order of the arguments is (model, train_data, loss)"
        )
    elif not isinstance(model, nn.Module):
        try:
            inspect.signature(model).bind()
        except TypeError as error:
            raise PaperlibError(
                f"model must be a torch.nn.Module or build one without arguments, got a function that is {error}: "
                "the order of the arguments is (model, train_data, loss)"
            ) from None


def _resolve_batch_size(train_data: object, batch_size: int | None) -> int | None:
    """Return a DataLoader's own batch size, or else `batch_size`."""
    if not isinstance(train_data, DataLoader):
        return None if batch_size is None else check_int("batch_size", batch_size)
    if batch_size not in (None, train_data.batch_size):
        raise PaperlibError(f"batch_size must be None or the DataLoader's {train_data.batch_size}, got {batch_size}")
    return train_data.batch_size


def _load_named_data(data: str | Path, options: DataOptions, model: NormalizedModel | None) -> Dataset:
    if not str(data):
        raise PaperlibError("a data set's name or path must not be empty")
    return replace(options, data=str(data)).load("", model, training=True)


def _create_model_and_dataset(
    model: nn.Module | Callable[[], nn.Module] | str, train_data: Any, loss: Objective, options: DataOptions
) -> tuple[nn.Module, Dataset | None]:
    """Return the model to train, and `train_data` if it is named. Either can determine the other's channel count."""
    if not isinstance(model, str):
        network = _create_model(model)
        return network, _load_named_data(train_data, options, wrap_model(network)) if _is_named(train_data) else None
    if not _is_named(train_data):
        raise PaperlibError(
            f"model={model!r} needs a name or a path as train_data, which gives its shape and normalization: "
            "pass a torch.nn.Module"
        )
    dataset = _load_named_data(train_data, options, None)
    return Network(model, dataset.shape, loss.get_output_count(dataset.class_count), *dataset.statistics), dataset


def _create_model(model: nn.Module | Callable[[], nn.Module]) -> nn.Module:
    """Return a float32 copy of a module, or the module that a function builds."""
    if isinstance(model, nn.Module):
        if has_closure_over_layers(model):
            raise PaperlibError("cannot copy model, whose closures refer to its layers: pass a function that builds it")
        network = copy_module(model)
    else:
        network = model()
        if not isinstance(network, nn.Module):
            raise PaperlibError(f"model must return a torch.nn.Module, got a {type(network).__name__}")
    if not any(weight.requires_grad for weight in network.parameters()):
        raise PaperlibError("model must have a parameter with requires_grad=True, got none")
    return cast_module(network, torch.float32)


def _open_validation_data(
    data: Any, training_dataset: Dataset | None, model: NormalizedModel, options: DataOptions, check_range: bool
) -> LabeledData | None:
    """Return the user's validation images, or None if `data` is None or names the training data.

    Other named data gives its validation split, or its test split if it has none.
    """
    if not _is_named(data):
        return None if data is None else open_labeled_data(data, "validation_data", check_range=check_range)
    dataset = _load_named_data(data, options, model)
    # The fingerprint of the files alone, since the model's input shape can change the recorded preprocessing.
    if training_dataset and dataset.reader.compute_fingerprint() == training_dataset.reader_fingerprint:
        return None
    expected_names = training_dataset.class_names if training_dataset else None
    if expected_names and dataset.class_names and dataset.class_names != expected_names:
        raise PaperlibError(
            f"validation_data must have the {len(expected_names)} classes of train_data, "
            f"got {len(dataset.class_names)} with other names or another order"
        )
    return open_validation_split(dataset, 0) or DatasetSplitData(dataset, "test", name="validation_data")


def _resolve_recipe(
    profile: Profile, overrides: RecipeOverrides, model: NormalizedModel, dataset: Dataset | None, hold_out: bool
) -> Recipe:
    """Return the profile's recipe, adapted to the model and the data as `paperlib train` does, with `overrides`."""
    if isinstance(model, Network):
        profile = profile.replace_recipe(architecture=model.architecture)
    else:
        profile = profile.with_custom_architecture(model.architecture)
    if dataset:
        profile = adapt_profile_to_data(profile, dataset, model)
    else:  # The user's data brings its own augmentation.
        profile = profile.replace_recipe(flip=False, max_translation=0)
    if not (dataset and hold_out):
        profile = profile.replace_recipe(holdout_count=0)
    return overrides.apply_to(profile).recipe


def _check_model(network: nn.Module, batch: Batch, loss: Objective, recipe: Recipe, needs_logits: bool) -> None:
    """Raise if the model or the augmentation does not fit the first `batch`. It also initializes lazy layers."""
    images, labels = batch
    if images.ndim != 4 and (recipe.flip or recipe.max_translation):
        raise PaperlibError(f"flip and max_translation need images [N, C, H, W], got shape {tuple(images.shape)}")
    # A function may reshape the images, or use any kind of output.
    is_lazy = any(map(nn.parameter.is_lazy, network.parameters()))
    if isinstance(loss, FunctionLoss) and not (needs_logits or is_lazy):
        return
    output_count = _compute_checked_logits(network, images[:2], "train_data").shape[1]
    if is_classifier_loss(loss) and labels.max() >= output_count:
        raise PaperlibError(
            f"the labels of train_data must be below the model's {output_count} outputs, got {int(labels.max())}"
        )


@torch.no_grad()
def _compute_checked_logits(network: nn.Module, images: Tensor, data_name: str) -> Tensor:
    shape = tuple(images.shape[1:])
    inputs = images.to(next(network.parameters()).device, torch.float32, copy=True)
    try:
        logits = compute_logits(network.eval(), inputs.contiguous())
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        raise PaperlibError(
            f"the model fails on the images of {data_name}, of shape {shape}: {get_first_line(error)}"
        ) from error
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        actual = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise PaperlibError(f"the model must return logits [batch, classes] in evaluation mode, got {actual}")
    return logits


def _compute_identity(trainer: Trainer, dataset: Dataset | None, validation: ValidationSet | None) -> dict[str, str]:
    """Hash every input that determines the weights or the history, under the name that an error message shows."""
    if dataset:
        data_hash = hash_config(dataset.source.to_dict())
    else:
        assert isinstance(trainer.images, BatchStream)
        data_hash = trainer.images.hash_contents()
    loss = trainer.loss
    validation_arrays = {"images": validation.images.numpy(), "labels": validation.labels.numpy()} if validation else {}
    return {
        "model": hash_model_dependencies(trainer.model),
        "train_data": data_hash,
        "loss": loss.code_hash if isinstance(loss, FunctionLoss) else hash_dependencies(loss),
        "validation_data": hash_arrays(validation_arrays),
        "seed": str(trainer.seed),
        "the training settings": hash_config(trainer.recipe.to_dict() | {"precision": trainer.precision}),
    }
