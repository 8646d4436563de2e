"""Training a network as a stored, resumable job."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from paperlib.data.dataset import Dataset
from paperlib.data.labeled_data import ArrayData
from paperlib.data.source import DataSource
from paperlib.errors import PaperlibError
from paperlib.inference.devices import DeviceLike, describe_device, resolve_device
from paperlib.inference.evaluator import compute_probe_logits
from paperlib.jobs.training_setup import (
    create_trainer,
    create_validation_set,
    get_validation_noise,
    is_classifier_loss,
    open_validation_split,
    seed_initialization,
)
from paperlib.models.hashing import hash_user_code
from paperlib.models.loading import ModelSpec, load_model
from paperlib.models.multi_view import PyramidEncoder
from paperlib.models.weight_files import WEIGHTS_FILENAME, find_run_weights, resolve_weights_path, save_model
from paperlib.models.wrappers import ExternalModel, Network, NormalizedModel
from paperlib.storage.hashing import Config
from paperlib.storage.run_store import METHODS, Run, RunStore
from paperlib.storage.tensor_file import read_header
from paperlib.training.config import Profile
from paperlib.training.objective import Objective
from paperlib.training.trainer import Trainer
from paperlib.training.validation import ValidationSet, select_images
from paperlib.utils.progress import measure_seconds_per_call, print_notice
from paperlib.utils.validation import check_int

CHECKPOINT_FILENAME = "checkpoint.safetensors"
WARMUP_DIRECTORY = ".warm-up"  # The subdirectory of a store for checkpoints that several jobs continue.
_PROJECTION_IMAGE_COUNT = 20_000


@dataclass(frozen=True)
class TrainingJob:
    """Trains the recipe of `profile` on `loss`."""

    profile: Profile
    loss: Objective
    seed: int = 0
    initial_weights: str | None = None  # The pretrained model or file to fine-tune.
    custom_model: ModelSpec | None = None  # The user's architecture, in place of the recipe's.

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", check_int("seed", self.seed, minimum=0))

    def __str__(self) -> str:
        return f"train {self.profile.recipe.architecture} {self.loss}"

    def with_custom_model(self, model_spec: ModelSpec) -> Self:
        """Return this job for a user's architecture."""
        return replace(self, profile=self.profile.with_custom_architecture(model_spec.name), custom_model=model_spec)

    def build_config(self, source: DataSource) -> Config:
        """Return the run's identity. The keys determine run hashes and must not change."""
        settings = {"loss": self.loss.to_dict(), "recipe": self.profile.recipe.to_dict(), "seed": self.seed}
        if self.initial_weights:
            settings["start"] = read_header(resolve_weights_path(self.initial_weights))["hash"]
        if self.custom_model:
            settings["model"] = self.custom_model.hash
        # A built-in loss may train under a user's noise.
        if code_hash := hash_user_code(self.loss) or hash_user_code(get_validation_noise(self.loss)):
            settings["loss_code"] = code_hash
        return {"stage": "train", "method": METHODS["train"], "data": source.to_dict(), **settings}

    def create_trainer(self, dataset: Dataset, images: np.ndarray, labels: np.ndarray, device: DeviceLike) -> Trainer:
        """Return a trainer for a newly initialized model. The caller's random state is unchanged."""
        with seed_initialization(self.seed, torch.device("cpu")):
            model = self.loss.add_head(self._build_network(dataset))
        return create_trainer(
            model, (images, labels), self.loss, self.profile.recipe, self.seed, device, not self.custom_model
        )

    def _build_network(self, dataset: Dataset) -> NormalizedModel:
        shape = dataset.shape
        output_count = self.loss.get_output_count(dataset.class_count)
        if len(shape) != 3:
            raise PaperlibError(f"training needs images, but {dataset.source} holds arrays of shape {shape}")
        if self.custom_model:
            network = self.custom_model.build()[0].float()
            assert isinstance(network, ExternalModel)
            network.shape = shape
        elif self.initial_weights:
            network = load_model(self.initial_weights)
        else:
            network = Network(self.profile.recipe.architecture, shape, output_count, *dataset.statistics)
        actual_count = compute_probe_logits(network, shape).shape[1]
        if actual_count != output_count:
            raise PaperlibError(
                f"the model gives {actual_count} values, but this loss on {dataset.source} needs {output_count}"
            )
        return network

    def find_run(self, source: DataSource, store: RunStore) -> Run | None:
        """Return a finished run of this job whose weights are available, if `store` has one."""
        return next(filter(find_run_weights, store.find_runs(self.build_config(source))), None)

    def run(self, dataset: Dataset, store: RunStore, device: DeviceLike = None) -> Run:
        """Return a finished run whose weights are available: stored, resumed or trained."""
        if stored_run := self.find_run(dataset.source, store):
            return stored_run
        if self.custom_model or self.initial_weights:
            # An incompatible model fails here, before the data is decoded.
            with torch.random.fork_rng(devices=[]):
                self._build_network(dataset)
        config = self.build_config(dataset.source)
        # Built before the run's directory, so that invalid data leaves nothing in the store.
        trainer = self.create_trainer(dataset, *dataset.load_training_data(self.profile.recipe.holdout_count), device)
        validation = self._create_validation_set(dataset, trainer)
        return store.get_or_compute(
            f"{self} {dataset.source.name}",
            config,
            lambda run: self._train(run, config, trainer, validation, dataset, store),
            find_run_weights,
        )

    def _create_validation_set(self, dataset: Dataset, trainer: Trainer) -> ValidationSet | None:
        data = open_validation_split(dataset, self.profile.recipe.holdout_count)
        if data is None or not is_classifier_loss(self.loss):
            return None
        return create_validation_set(data, get_validation_noise(self.loss), trainer, dataset.shape)

    def _train(
        self,
        run: Run,
        config: Config,
        trainer: Trainer,
        validation: ValidationSet | None,
        dataset: Dataset,
        store: RunStore,
    ) -> None:
        """Train from the checkpoint of `run`, if it has one, and save the weights."""
        recipe = self.profile.recipe
        checkpoint_path = run.directory / CHECKPOINT_FILENAME
        if self.profile.name != "quick":  # Pages train this profile silently, in seconds.
            image_count = dataset.count_images("train") - recipe.holdout_count
            print_notice(recipe.describe(image_count, self.loss, self.loss.warmup_loss))
        if trainer.warmup_steps and not checkpoint_path.exists():
            self._run_warmup(trainer, validation, dataset.source, store)
        trainer.run(checkpoint_path, validation=validation)
        network = next(module for module in trainer.model.modules() if isinstance(module, NormalizedModel))
        if not is_classifier_loss(self.loss):
            self._fit_projection(network, trainer, dataset)
        network.card = config | {"profile": self.profile.name} | dataset.describe_training(recipe.holdout_count)
        if dataset.class_names and not dataset.builtin_info:
            network.card["classes"] = dataset.class_names
        run.save_metadata(
            profile=self.profile.name,
            weights=save_model(network, run.directory / WEIGHTS_FILENAME, recipe.save_fp16),
            precision=trainer.precision,
            device=describe_device(trainer.device),
            seconds=round(trainer.seconds, 1),
            history=trainer.history,
            finished=True,
        )
        checkpoint_path.unlink(missing_ok=True)

    def _fit_projection(self, network: NormalizedModel, trainer: Trainer, dataset: Dataset) -> None:
        """Fit the projection of a `PyramidEncoder` to training images. A short trial uses no more than it trains on."""
        if not isinstance(network.body, PyramidEncoder):
            return
        recipe = self.profile.recipe
        data = ArrayData(*dataset.load_training_data(recipe.holdout_count), "train_data", check_range=False)
        images, _ = select_images(data, min(_PROJECTION_IMAGE_COUNT, trainer.steps * recipe.batch_size))
        batches = (network.normalize(batch.to(trainer.device)) for batch in images.split(recipe.batch_size))
        network.body.eval().fit_projection(batches)

    def _run_warmup(
        self, trainer: Trainer, validation: ValidationSet | None, source: DataSource, store: RunStore
    ) -> None:
        """Train or load the steps before the regularizer. Jobs that differ only in the regularizer share them."""
        config = self.warmup_job.build_config(source) | {"precision": trainer.precision, "device": trainer.device.type}
        with RunStore(store.root / WARMUP_DIRECTORY).lock_run(f"{self.warmup_job} {source.name}", config) as warmup_run:
            trainer.run(
                warmup_run.directory / CHECKPOINT_FILENAME, stop_step=trainer.warmup_steps, validation=validation
            )

    @property
    def warmup_job(self) -> Self:
        """The job whose first `warmup_fraction` of the steps equal this one's."""
        return replace(self, loss=self.loss.warmup_loss)

    def estimate_duration(self, dataset: Dataset, device: DeviceLike) -> tuple[float, float]:
        """Return the expected seconds of the warm-up and of the remaining steps, from timing a few steps."""
        recipe = self.profile.recipe
        microbatch_size = recipe.get_microbatch_size(resolve_device(device).type)
        # 1,000 steps are too few for the trainer to compile the model.
        trial_job = replace(self, profile=self.profile.replace_recipe(warmup_fraction=0, steps=1000))
        images = np.zeros((microbatch_size, *dataset.shape), np.uint8)
        trainer = trial_job.create_trainer(dataset, images, np.zeros(microbatch_size, np.int64), device)
        step_seconds = measure_seconds_per_call(lambda: float(trainer.step()))
        seconds_per_pass = step_seconds * recipe.batch_size / microbatch_size / self.loss.view_count
        steps = recipe.get_total_steps(dataset.train_size - recipe.holdout_count)
        warmup_passes = steps * recipe.warmup_fraction * self.loss.warmup_loss.view_count
        main_passes = steps * (1 - recipe.warmup_fraction) * self.loss.view_count
        return seconds_per_pass * warmup_passes, seconds_per_pass * main_passes
