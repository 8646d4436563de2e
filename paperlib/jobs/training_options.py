"""Building a training job from the options of `paperlib train`."""

import importlib
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

from paperlib.abstention.losses import LOSSES as ENCODER_LOSSES
from paperlib.data.dataset import Dataset
from paperlib.errors import PaperlibError, get_first_line
from paperlib.jobs.defaults import resolve_loss
from paperlib.jobs.encoder_recipes import create_encoder_training_job
from paperlib.jobs.inputs import DataOptions, adapt_profile_to_data
from paperlib.jobs.training import TrainingJob
from paperlib.jobs.training_loss import FunctionLoss, create_objective
from paperlib.jobs.training_setup import get_validation_noise
from paperlib.models.loading import ModelSpec, is_import_spec, load_model, prioritize_imports_from
from paperlib.smoothing.losses import LOSSES as NOISY_LOSSES
from paperlib.smoothing.noise import Noise, NormalUniform
from paperlib.smoothing.radius_loss import RADIUS_LOSS_NAME
from paperlib.training.config import Profile, get_profile
from paperlib.training.objective import Objective
from paperlib.utils.progress import print_notice
from paperlib.utils.validation import check_choice


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """The options --loss, --noise, --sigma-n, --sigma-u and --beta. A None takes the default."""

    name: str | None
    noise: str | None
    sigma_n: float | None
    sigma_u: float | None
    beta: float | None


@dataclass(frozen=True, kw_only=True)
class RecipeOverrides:
    """Values that replace those of a profile's recipe. A None keeps the profile's."""

    architecture: str | None = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    flip: bool | None = None
    max_translation: int | None = None
    precision: str | None = None

    def apply_to(self, profile: Profile) -> Profile:
        """Return `profile` with these values."""
        if self.optimizer is not None:
            profile = profile.with_optimizer(self.optimizer)
        if self.weight_decay and profile.recipe.optimizer == "muon":
            raise PaperlibError(f"weight_decay must be 0 for Muon, which fixes the norms, got {self.weight_decay}")
        return profile.replace_recipe(
            architecture=self.architecture,
            epochs=self.epochs,
            steps=self.steps,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            flip=self.flip,
            max_translation=self.max_translation,
            precision=self.precision,
        )


def create_training_job(profile_name: str, loss: LossOptions, seed: int) -> TrainingJob:
    """Return the profile's job for an encoder or for a classifier under noise, as the loss requires."""
    if loss.name is not None and is_import_spec(loss.name):
        # A function has no cheaper form, so a shared warm-up would only store a second checkpoint.
        profile = get_profile(profile_name).replace_recipe(warmup_fraction=0.0)
        return TrainingJob(profile, _load_custom_loss(loss.name, loss), seed)
    if loss.name is not None:
        check_choice("loss", loss.name, [*NOISY_LOSSES, RADIUS_LOSS_NAME, *ENCODER_LOSSES, "module:callable"])
        if loss.name in ENCODER_LOSSES:
            if any(value is not None for value in (loss.noise, loss.sigma_n, loss.sigma_u, loss.beta)):
                raise PaperlibError(f"the loss {loss.name} takes no noise, sigma or beta")
            return create_encoder_training_job(profile_name, loss.name, seed)
    profile = get_profile(profile_name)
    objective = resolve_loss(loss.noise or NormalUniform.kind, loss.sigma_n, loss.sigma_u, loss.name, loss.beta)
    return TrainingJob(profile, objective, seed)


def _load_custom_loss(name: str, options: LossOptions) -> Objective:
    """Import the loss `name`. The noise options only declare a noise that a function does not refer to."""
    objective = create_objective(_import_attribute(name), name)
    if options.beta is not None:
        raise PaperlibError(f"--beta applies only to a built-in loss, got --loss {name}")
    noise = _resolve_declared_noise(options)
    if not isinstance(objective, FunctionLoss):
        if noise:
            raise PaperlibError(f"the loss {name} has its own noise, so it takes no --noise, --sigma-n or --sigma-u")
        return objective
    if objective.noise is None:
        if noise is None:
            print_notice(f"Validating on clean images, as {name} refers to no single Noise: declare it with --noise.")
        return FunctionLoss(objective.function, name, noise)
    if noise not in (None, objective.noise):
        raise PaperlibError(f"the loss {name} trains under {objective.noise}, but the options declare {noise}")
    return objective


def _resolve_declared_noise(options: LossOptions) -> Noise | None:
    if all(value is None for value in (options.noise, options.sigma_n, options.sigma_u)):
        return None
    if options.noise is None:
        raise PaperlibError(f"with --loss {options.name}, --sigma-n and --sigma-u need --noise to name their noise")
    loss = resolve_loss(options.noise, options.sigma_n, options.sigma_u, "augmentation", None)
    return get_validation_noise(loss)


def _import_attribute(name: str) -> object:
    """Import module:attribute or file.py:attribute, searching the directories that a model's name does."""
    source, _, attribute_path = name.rpartition(":")
    is_file = source.endswith(".py")
    directory = Path(source).parent.absolute() if is_file else Path.cwd()
    try:
        with prioritize_imports_from(directory):
            module = importlib.import_module(Path(source).stem if is_file else source)
            if is_file and not Path(module.__file__ or "").is_relative_to(directory):
                raise ImportError(f"the name {module.__name__} belongs to {module.__file__}, so rename the file")
            return attrgetter(attribute_path)(module)
    except Exception as error:  # The user's code may raise any exception.
        raise PaperlibError(
            f"cannot import the loss {name}: {type(error).__name__}: {get_first_line(error)}"
        ) from error


def prepare_training(
    job: TrainingJob,
    overrides: RecipeOverrides,
    data_options: DataOptions,
    *,
    custom_model: ModelSpec | None,
    initial_weights: Path | None,
) -> tuple[TrainingJob, Dataset]:
    """Load the training data, and return `job` adapted to it, to the starting model and to `overrides`.

    `initial_weights` applies only without `custom_model`, whose spec names its own weights.
    """
    architecture = overrides.architecture
    model = None
    if custom_model:
        job = job.with_custom_model(custom_model)
        model = custom_model.model
    elif initial_weights:
        job = replace(job, initial_weights=str(initial_weights))
        model = load_model(initial_weights)
        architecture = check_choice("architecture", architecture or model.architecture, [model.architecture])
    dataset = data_options.load(job.profile.dataset, model, training=True)
    profile = replace(overrides, architecture=architecture).apply_to(adapt_profile_to_data(job.profile, dataset, model))
    return replace(job, profile=profile), dataset
