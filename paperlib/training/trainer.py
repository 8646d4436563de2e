"""The training loop. Every step's data, noise and learning rate are functions of the seed and the step."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from paperlib.errors import PaperlibError
from paperlib.inference import winograd
from paperlib.inference.devices import DTYPES, configure_allocator, copy_to_device, resolve_device, resolve_precision
from paperlib.storage.tensor_file import read_tensors, write_tensors
from paperlib.training import cuda_graph
from paperlib.training.batches import STEP_STREAM, BatchStream, create_permutation
from paperlib.training.config import Recipe
from paperlib.training.generators import isolate_generators, seed_generators
from paperlib.training.objective import Objective
from paperlib.training.optimizers import build_optimizers, get_lr_multiplier
from paperlib.training.validation import ValidationSet
from paperlib.utils.progress import create_progress_bar
from paperlib.utils.rng import Purpose, create_rng

SAVE_INTERVAL_SECONDS = 10.0
COMPILE_MIN_STEPS = 2000  # On CUDA, a shorter job would not amortize torch.compile.


class EpochRecord(TypedDict):
    """One entry of a training history. Runs store these keys, so they must not change."""

    epoch: int  # From 1.
    loss: float  # The mean over the epoch's steps.
    learning_rate: float  # At the epoch's first step.
    validation_accuracy: float | None


class Trainer:
    """Trains a model in place, with checkpoints from which training resumes exactly.

    Args:
        model: The network to train.
        images: Training images [images, C, H, W], as uint8 or as floats in [0, 1], or a stream of labeled batches.
        labels: Their classes [images], or None with a stream.
        loss: The training objective.
        recipe: The hyperparameters.
        seed: The seed of the data order, the augmentation and the noise.
        device: The device to train on, or None to select one.
        is_builtin_model: If False, `model` keeps the contiguous memory layout, and may draw from torch's
            generators, as dropout does.
        is_builtin_loss: If False, `loss` may draw from the global generators, and no CUDA graph captures it.

    Attributes:
        history: One record for each epoch that `run` has completed, also before a resume.
        identity: Hashes of the job's inputs, by parameter name. `run` rejects a checkpoint with other ones. It is
            empty for a stored run, whose directory identifies the job.
    """

    def __init__(
        self,
        model: nn.Module,
        images: np.ndarray | BatchStream,
        labels: np.ndarray | None,
        loss: Objective,
        recipe: Recipe,
        seed: int,
        device: str | torch.device | None = None,
        is_builtin_model: bool = True,
        is_builtin_loss: bool = True,
    ) -> None:
        self.device = resolve_device(device)
        configure_allocator()
        self.precision = resolve_precision(recipe.precision, self.device)
        layout = torch.channels_last if is_builtin_model else torch.contiguous_format
        self.model = model.to(self.device, memory_format=layout).train()  # type: ignore[call-overload]
        self.loss = loss
        self.recipe = recipe
        self.seed = seed
        self.is_builtin_model = is_builtin_model
        self.is_builtin_loss = is_builtin_loss
        self.images = images
        self.crops = None
        if isinstance(images, BatchStream):
            self.steps_per_epoch = images.steps_per_epoch
        else:
            self.steps_per_epoch = recipe.get_steps_per_epoch(len(images))
            self.labels = torch.tensor(labels, dtype=torch.long, device=self.device)
            # A captured step reads its batch from this buffer: each image's row, crop top, crop left and flip.
            batch_size = min(recipe.batch_size, len(images))
            self._batch_indices = torch.zeros(4, batch_size, dtype=torch.long, device=self.device)
            if not isinstance(images, np.memmap):  # Those stay on disk, and are read one batch at a time.
                self.crops = self._create_crop_view(images)
        self.optimizers = build_optimizers(
            self.model, recipe, DTYPES[self.precision], self.device, fuse_on_cpu=not is_builtin_loss
        )
        self.learning_rates = [float(optimizer.defaults["lr"]) for optimizer in self.optimizers]
        self.steps = recipe.steps or recipe.epochs * self.steps_per_epoch
        self.warmup_steps = int(recipe.warmup_fraction * self.steps)
        self.completed_steps = 0
        self.seconds = 0.0
        self.history: list[EpochRecord] = []
        self.identity: dict[str, str] = {}
        is_builtin = is_builtin_model and is_builtin_loss
        self.capturable = is_builtin and self.crops is not None and self.device.type == "cuda"
        self._uses_global_generators = not is_builtin or self.device.type == "cuda"
        self._has_augmentation = bool(recipe.max_translation or recipe.flip)
        self._rng = create_rng(seed, Purpose.TRAINING, STEP_STREAM, 0)
        self._first_step_seed = int(self._rng.integers(2**32))
        self._is_isolated = False  # Whether `run` has saved the caller's generators already.
        self._weights = list(self.model.parameters())
        self._warmup_loss = loss.warmup_loss
        self._view_counts = (self._warmup_loss.view_count, loss.view_count)
        self._microbatch_size = recipe.get_microbatch_size(self.device.type)
        self._epoch: int | None = None  # The epoch that `_permutation` belongs to.
        self._loss_sum = torch.zeros((), device=self.device)  # Over the `_loss_count` steps since the last record.
        self._loss_count = 0
        self._step_function: cuda_graph.Step | None = None
        self._step_loss: Objective | None = None  # The loss that `_step_function` minimizes.

    def step(self) -> Tensor:
        """Take the next step, and return its loss without waiting for the device."""
        loss = self._warmup_loss if self.completed_steps < self.warmup_steps else self.loss
        with nullcontext() if self._is_isolated else isolate_generators(self.device):
            if self._step_function is None or self._step_loss != loss:
                self._step_function = self._prepare_step(loss)
                self._step_loss = loss
            self._load_inputs(self.completed_steps)
            loss_value = self._step_function()
        self._loss_sum += loss_value
        self._loss_count += 1
        self.completed_steps += 1
        return loss_value

    def _prepare_step(self, loss: Objective) -> cuda_graph.Step:
        """Return a function that takes one step on `loss`, as a CUDA graph where possible."""
        update = partial(self._update_weights, loss)
        if not self.capturable:
            return partial(update, self.model)
        try_compiling = self.steps - self.completed_steps >= COMPILE_MIN_STEPS
        return cuda_graph.capture_step(
            update, self._load_inputs, self.completed_steps, self.model, self.optimizers, try_compiling
        )

    def _load_inputs(self, step_index: int) -> None:
        """Set everything that differs between steps: the batch, the random state and the learning rates."""
        if isinstance(self.images, BatchStream):
            images, labels = self.images.load_batch(step_index)  # First, since it reseeds the global generators.
            self._seed_step(step_index)
            self._streamed_batch = (self._prepare_streamed_images(images), copy_to_device(labels, self.device))
        else:
            self._seed_step(step_index)
            self._select_rows(step_index)
        multiplier = get_lr_multiplier(self.recipe.optimizer, step_index, self.steps)
        for optimizer, learning_rate in zip(self.optimizers, self.learning_rates, strict=True):
            [group] = optimizer.param_groups
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(learning_rate * multiplier)
            else:
                group["lr"] = learning_rate * multiplier

    def _seed_step(self, step_index: int) -> None:
        if not (self.is_builtin_loss or self._has_augmentation):
            # Nothing draws from `_rng`, and creating one takes a tenth of a small model's step.
            seed_generators((self._first_step_seed + step_index) % 2**32, self.device)
            return
        self._rng = create_rng(self.seed, Purpose.TRAINING, STEP_STREAM, step_index)
        if self._uses_global_generators:
            seed_generators(int(self._rng.integers(2**32)), self.device)

    def _select_rows(self, step_index: int) -> None:
        epoch, batch_index = divmod(step_index, self.steps_per_epoch)
        if epoch != self._epoch:
            self._permutation = create_permutation(self.seed, epoch, len(self.labels))
            self._epoch = epoch
        self._rows = self._permutation[batch_index * self.recipe.batch_size :][: self.recipe.batch_size]
        self._batch_indices.copy_(self._draw_batch_indices(self._rows))

    def _draw_batch_indices(self, rows: np.ndarray) -> Tensor:
        """Return [4, batch] on the device: `rows`, and a random crop top, crop left and flip for each."""
        crop_offsets = self._rng.integers(2 * self.recipe.max_translation + 1, size=(2, len(rows)))
        flips = self._rng.random(len(rows)) < 0.5 if self.recipe.flip else np.zeros_like(rows)
        return copy_to_device(torch.from_numpy(np.stack([rows, *crop_offsets, flips])), self.device)

    def _prepare_streamed_images(self, images: Tensor) -> Tensor:
        """Return `images` with the recipe's augmentation, as contiguous float32 on the device."""
        if self._has_augmentation:
            crops = self._create_crop_view(images.detach().float().cpu().numpy())
            images = self._select_crops(crops, *self._draw_batch_indices(np.arange(len(images))))
        return copy_to_device(images.detach().float(), self.device).contiguous()

    def _update_weights(self, loss: Objective, network: Any) -> Tensor:
        """Take one step on the loaded inputs. On CUDA, no shape depends on data and nothing synchronizes."""
        images, labels = self._gather_batch()
        for weight in self._weights:
            weight.grad = None
        if self._microbatch_size == self.recipe.batch_size:
            with self._get_precision_context():
                loss_value = loss(network, images, labels, self._rng)
            loss_value.backward()
            total_loss = loss_value.detach()
        else:
            total_loss = images.new_zeros(())
            for microbatch, microbatch_labels in zip(
                images.split(self._microbatch_size), labels.split(self._microbatch_size), strict=True
            ):
                fraction = len(microbatch_labels) / len(labels)
                with self._get_precision_context():
                    loss_value = loss(network, microbatch, microbatch_labels, self._rng) * fraction
                loss_value.backward()
                total_loss += loss_value.detach()
        for optimizer in self.optimizers:
            optimizer.step()
        return total_loss

    def run(
        self,
        checkpoint: Path | None = None,
        show_progress: bool = True,
        stop_step: int | None = None,
        validation: ValidationSet | None = None,
        on_epoch_end: Callable[[EpochRecord], object] | None = None,
    ) -> None:
        """Train, and leave the model in evaluation mode.

        Args:
            checkpoint: A file to resume from if it exists, and to save to periodically.
            show_progress: Whether to show a progress bar.
            stop_step: The number of completed steps at which to stop. The default is the whole schedule.
            validation: The images whose accuracy each record of `history` holds.
            on_epoch_end: Called with a copy of each new record, while the model is in evaluation mode.

        Raises:
            PaperlibError: If the loss becomes NaN or infinite, or `checkpoint` belongs to another job.
        """
        if checkpoint and checkpoint.exists():
            self._load_checkpoint(checkpoint)
        if stop_step is None:
            stop_step = self.steps
        self.model.train()
        self._is_isolated = True
        try:
            with isolate_generators(self.device), torch.enable_grad():
                self._run_steps(checkpoint, show_progress, stop_step, validation, on_epoch_end)
        finally:
            self._is_isolated = False
            self._step_function = None  # Frees a captured graph's memory.
            if isinstance(self.images, BatchStream):
                self.images.close()
        self.model.eval()

    def _run_steps(
        self,
        checkpoint: Path | None,
        show_progress: bool,
        stop_step: int,
        validation: ValidationSet | None,
        on_epoch_end: Callable[[EpochRecord], object] | None,
    ) -> None:
        """Take the steps up to `stop_step`. Only the first step, an epoch's end and a save wait for the device."""
        total_passes = self.count_passes(self.steps)
        completed_passes = self.count_passes(self.completed_steps)
        self._last_save_time = time.monotonic()
        with create_progress_bar("Training", total_passes, completed_passes, show_progress) as progress_bar:
            while self.completed_steps < stop_step:
                self.step()
                if self.completed_steps == 1:
                    self._check_first_step()
                if self.completed_steps % self.steps_per_epoch == 0 or self.completed_steps == self.steps:
                    self._finish_epoch(validation, on_epoch_end, checkpoint)
                    progress_bar.set_postfix_str(self._format_last_record(), refresh=False)
                progress_bar.update(self.count_passes(self.completed_steps) - progress_bar.n)
                is_save_time = time.monotonic() - self._last_save_time >= SAVE_INTERVAL_SECONDS
                if is_save_time or self.completed_steps == stop_step:
                    mean_loss = self._read_mean_loss()
                    self._check_weights()
                    if not self.history:
                        progress_bar.set_postfix_str(f"loss {mean_loss:.3f}", refresh=False)
                    self._save_progress(checkpoint)

    def _check_first_step(self) -> None:
        if not self.is_builtin_loss and not math.isfinite(self._loss_sum):
            raise PaperlibError(
                f"loss must return a finite value, got {float(self._loss_sum):g} on the first batch, before any update"
            )
        if all(weight.grad is None for weight in self._weights):
            raise PaperlibError(
                "loss must depend on its argument model, but no weight of it received a gradient: "
                "call that argument, not another reference to the model"
            )

    def _read_mean_loss(self) -> float:
        """Return the mean loss since the last record, or raise if it is not finite. It waits for the device."""
        mean_loss = float(self._loss_sum) / max(1, self._loss_count)
        if not math.isfinite(mean_loss):
            advice = "lower beta or the learning rate"
            if not self.is_builtin_loss:
                advice = "lower the learning rate, or check the loss for a log, root or quotient at 0"
            raise PaperlibError(f"training diverged by step {self.completed_steps}, with loss {mean_loss:g}: {advice}")
        return mean_loss

    def _check_weights(self) -> None:
        """Raise if a weight is not finite. A NaN gradient reaches the loss only at the next step, if there is one."""
        if not torch.stack([weight.isfinite().all() for weight in self._weights]).all():
            raise PaperlibError(
                f"training diverged at step {self.completed_steps}, with NaN or infinite weights: "
                "lower the learning rate, or check the loss's gradient"
            )

    def _finish_epoch(
        self,
        validation: ValidationSet | None,
        on_epoch_end: Callable[[EpochRecord], object] | None,
        checkpoint: Path | None,
    ) -> None:
        """Append the record of the epoch that the last step ended, and pass it to `on_epoch_end`."""
        epoch_index = (self.completed_steps - 1) // self.steps_per_epoch
        multiplier = get_lr_multiplier(self.recipe.optimizer, epoch_index * self.steps_per_epoch, self.steps)
        record: EpochRecord = {
            "epoch": epoch_index + 1,
            "loss": self._read_mean_loss(),
            "learning_rate": self.recipe.learning_rate * multiplier,
            "validation_accuracy": None,
        }
        self._loss_sum.zero_()
        self._loss_count = 0
        self.model.eval()
        if validation:
            # Without gradients, twice the microbatch still takes less memory than a training step.
            with self._get_precision_context():
                accuracy = validation.compute_accuracy(self.model, self.device, 2 * self._microbatch_size)
            record["validation_accuracy"] = accuracy
        self.history.append(record)
        if on_epoch_end:
            try:
                on_epoch_end(record.copy())
            except BaseException:  # The state is between two steps, so the epoch need not be repeated.
                self._save_progress(checkpoint)
                raise
        self.model.train()

    def _format_last_record(self) -> str:
        record = self.history[-1]
        text = f"epoch {record['epoch']}/{math.ceil(self.steps / self.steps_per_epoch)}, loss {record['loss']:.3f}"
        if record["validation_accuracy"] is not None:
            text += f", validation {record['validation_accuracy']:.1%}"
        return text

    def count_passes(self, step_count: int) -> int:
        """Return the number of batches that the network evaluates in the first `step_count` steps."""
        warmup_view_count, view_count = self._view_counts
        warmup_steps = min(step_count, self.warmup_steps)
        return warmup_steps * warmup_view_count + (step_count - warmup_steps) * view_count

    def _get_precision_context(self) -> AbstractContextManager:
        if self.precision == "bf16":
            # A captured step must cast the weights at every replay, so autocast may not cache them.
            return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)
        use_winograd = self.is_builtin_model and winograd.is_supported(self.device, torch.float32)
        return winograd.WinogradMode() if use_winograd else nullcontext()

    def _create_crop_view(self, images: np.ndarray) -> Tensor:
        """Return a view [image, top, left, height, width, channel] of every crop of the padded `images`."""
        padding = (self.recipe.max_translation, self.recipe.max_translation)
        padded = np.pad(images.transpose(0, 2, 3, 1), ((0, 0), padding, padding, (0, 0)), self.recipe.padding)  # type: ignore[call-overload]
        padded_images = torch.from_numpy(np.ascontiguousarray(padded)).to(self.device)
        return padded_images.unfold(1, images.shape[2], 1).unfold(2, images.shape[3], 1).movedim(3, -1)

    def _select_crops(self, crops: Tensor, rows: Tensor, top: Tensor, left: Tensor, flips: Tensor) -> Tensor:
        """Return one crop of each of `rows` as float32 [batch, C, H, W], flipped where `flips` is 1."""
        pixels = crops[rows, top, left]
        if self.recipe.flip:
            pixels = torch.where(flips.bool().view(-1, 1, 1, 1), pixels.flip(2), pixels)
        pixels = pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()
        return pixels.movedim(-1, 1)

    def _gather_batch(self) -> tuple[Tensor, Tensor]:
        """Return the augmented images and the labels of the step that `_load_inputs` loaded."""
        if isinstance(self.images, BatchStream):
            return self._streamed_batch
        rows, top, left, flips = self._batch_indices
        if self.crops is None:
            crops = self._create_crop_view(self.images[self._rows])
            images = self._select_crops(crops, torch.arange(len(rows), device=self.device), top, left, flips)
        else:
            images = self._select_crops(self.crops, rows, top, left, flips)
        return images, self.labels[rows]

    def _save_progress(self, checkpoint: Path | None) -> None:
        """Add the time since the last save to `seconds`, and write `checkpoint` if there is one."""
        now = time.monotonic()
        self.seconds += now - self._last_save_time
        self._last_save_time = now
        if checkpoint:
            self._save_checkpoint(checkpoint)

    def _save_checkpoint(self, path: Path) -> None:
        tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for index, optimizer in enumerate(self.optimizers):
            for weight_index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{index}/{weight_index}/{name}": value for name, value in state.items()}
        arrays = {name: value.cpu().numpy() for name, value in tensors.items()}
        header = {
            "done": self.completed_steps,
            "seconds": self.seconds,
            "history": self.history,
            "loss_sum": float(self._loss_sum),
            "loss_count": self._loss_count,
            "identity": self.identity,
        }
        write_tensors(path, arrays, header)

    def _load_checkpoint(self, path: Path) -> None:
        arrays, header = read_tensors(path)
        self._check_identity(path, header.get("identity", {}))
        weights: dict[str, Tensor] = {}
        states: dict[int, Any] = defaultdict(lambda: defaultdict(dict))
        for key, array in arrays.items():
            if key.startswith("model/"):
                weights[key.removeprefix("model/")] = torch.from_numpy(array)
            else:
                optimizer_index, weight_index, name = key.split("/")
                states[int(optimizer_index)][int(weight_index)][name] = torch.from_numpy(array)
        self.model.load_state_dict(weights)
        for index, optimizer in enumerate(self.optimizers):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(states[index])})
            _match_weight_layouts(optimizer)
        self.completed_steps = header["done"]
        self.seconds = header["seconds"]
        # A checkpoint of release 0.1.0 has no history, so its records start at the resume.
        self.history = header.get("history", [])
        self._loss_sum.fill_(header.get("loss_sum", 0.0))
        self._loss_count = header.get("loss_count", 0)

    def _check_identity(self, path: Path, saved_identity: dict[str, str]) -> None:
        if saved_identity == self.identity:
            return
        reason = "was not written for this job"
        if saved_identity.keys() == self.identity.keys():
            names = [name for name, value in self.identity.items() if saved_identity[name] != value]
            reason = f"belongs to a job that differs in {', '.join(names)}"
        raise PaperlibError(f"checkpoint {path} {reason}: pass another path, or remove it")


def _match_weight_layouts(optimizer: torch.optim.Optimizer) -> None:
    """Give each state tensor its weight's memory layout. A file loses it, and fused kernels assume it."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if value.ndim > 1 and value.shape == weight.shape:
                state[name] = torch.empty_like(weight).copy_(value)
