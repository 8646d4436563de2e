"""Training hyperparameters (`Recipe`), and the four named sets of defaults (`Profile`)."""

from dataclasses import dataclass, replace
from typing import Any, Self

from paperlib.errors import PaperlibError
from paperlib.utils.validation import check_choice, check_int, check_non_negative, check_positive

OPTIMIZER_NAMES = {"sgd": "SGD", "muon": "Muon", "adamw": "AdamW"}
# The learning rate and weight decay of an optimizer that replaces a profile's own.
_OPTIMIZER_DEFAULTS = {"sgd": (0.05, 1e-4), "muon": (0.05, 0.0), "adamw": (1e-3, 1e-2)}


@dataclass(frozen=True)
class Recipe:
    """The architecture, optimizer, schedule and data augmentation of a training run."""

    architecture: str
    epochs: int
    batch_size: int
    optimizer: str  # "sgd" or "adamw" with cosine decay, or "muon" with linear decay and Adam for all but the filters.
    learning_rate: float
    weight_decay: float = 0.0  # For SGD and AdamW.
    warmup_fraction: float = 0.0  # The initial fraction of the steps, which use the warm-up loss.
    max_translation: int = 0  # The maximum offset of a random crop, in pixels.
    padding: str = "constant"  # The padding mode for random crops: "constant" (black) or "reflect".
    flip: bool = False
    holdout_count: int = 0  # The number of images, from the end of the training split, held out for validation.
    precision: str = "fp32"
    cpu_microbatch_size: int | None = None  # On a CPU, gradients accumulate over microbatches to save memory.
    steps: int | None = None  # The length of the whole schedule. It overrides `epochs`.
    adam_learning_rate: float | None = None  # For Adam alongside Muon. None means `learning_rate` / 20.
    save_fp16: bool = False  # Rounds the final filters and matrices to float16, which halves the weights file.

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size"):
            check_int(name, getattr(self, name))
        for name in ("max_translation", "holdout_count"):
            check_int(name, getattr(self, name), minimum=0)
        for name in ("cpu_microbatch_size", "steps"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))
        check_choice("optimizer", self.optimizer, OPTIMIZER_NAMES)
        check_choice("padding", self.padding, ("constant", "reflect"))
        check_choice("the training precision", self.precision, ("auto", "fp32", "bf16"))
        check_positive("learning_rate", self.learning_rate)
        check_non_negative("weight_decay", self.weight_decay)
        if self.adam_learning_rate is not None:
            check_positive("adam_learning_rate", self.adam_learning_rate)
        if check_non_negative("warmup_fraction", self.warmup_fraction) >= 1:
            raise PaperlibError(f"warmup_fraction must be below 1, got {self.warmup_fraction}")

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which determines run hashes. The last two keys are omitted at their defaults."""
        stored = {
            "architecture": self.architecture,
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "optimizer": self.optimizer,
            "learning_rate": self.learning_rate,
            "weight_decay": self.weight_decay,
            "plain_share": self.warmup_fraction,
            "shift": self.max_translation,
            "padding": self.padding,
            "flip": self.flip,
            "held_out": self.holdout_count,
            "precision": self.precision,
            "cpu_chunk": self.cpu_microbatch_size,
            "steps": self.steps,
        }
        if self.adam_learning_rate:
            stored["adam_rate"] = self.adam_learning_rate
        if self.save_fp16:
            stored["save_fp16"] = True
        return stored

    def describe(self, image_count: int, loss: object, warmup_loss: object) -> str:
        """Return a one-line summary of training on `image_count` images, including any warm-up loss."""
        step_count = self.get_total_steps(image_count)
        loss_description = f"the loss {loss}"
        if self.warmup_fraction and warmup_loss != loss:
            loss_description = f"the loss {warmup_loss} for the first {self.warmup_fraction:.0%}, then {loss}"
        optimizer = OPTIMIZER_NAMES[self.optimizer]
        return (
            f"Recipe: {self.architecture}; {step_count:,} steps of {optimizer} at {self.learning_rate:g}, "
            f"batch size {self.batch_size}; {loss_description}."
        )

    def get_microbatch_size(self, device_type: str) -> int:
        """Return the number of images per backward pass."""
        if device_type != "cpu":
            return self.batch_size
        # A ResNet's activations for a whole batch would exhaust a laptop's memory.
        default_size = 50 if self.architecture.startswith("resnet") else self.batch_size
        return min(self.cpu_microbatch_size or default_size, self.batch_size)

    def get_steps_per_epoch(self, image_count: int) -> int:
        """Return the number of full batches in `image_count` images, and at least 1."""
        return max(1, image_count // self.batch_size)

    def get_total_steps(self, image_count: int) -> int:
        """Return the length of the schedule for `image_count` training images."""
        return self.steps or self.epochs * self.get_steps_per_epoch(image_count)


@dataclass(frozen=True)
class Profile:
    """A named set of defaults for training and certification."""

    name: str
    dataset: str
    recipe: Recipe
    n: int  # The maximum number of estimation samples per image and noise.
    image_count: int  # The number of images to certify.
    precision: str | None  # For certification. None means the model's own.

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", check_int("n", self.n))
        object.__setattr__(self, "image_count", check_int("images", self.image_count))

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other values for its fields. A value of None keeps the current one."""
        return replace(self, **_drop_unset(changes))

    def replace_recipe(self, **changes: Any) -> Self:
        """Return a copy with other values for its recipe's fields. A value of None keeps the current one."""
        return replace(self, recipe=replace(self.recipe, **_drop_unset(changes)))

    def with_optimizer(self, optimizer: str) -> Self:
        """Return this profile with `optimizer`, and with that one's default settings if it is not the recipe's."""
        if check_choice("optimizer", optimizer, OPTIMIZER_NAMES) == self.recipe.optimizer:
            return self
        learning_rate, weight_decay = _OPTIMIZER_DEFAULTS[optimizer]
        return self.replace_recipe(optimizer=optimizer, learning_rate=learning_rate, weight_decay=weight_decay)

    def with_custom_architecture(self, name: str) -> Self:
        """Return this profile for a user's model: no warm-up, and SGD for Muon, which needs batch normalization."""
        profile = self.replace_recipe(architecture=name, warmup_fraction=0.0, save_fp16=False)
        return profile.with_optimizer("sgd") if self.recipe.optimizer == "muon" else profile


def _drop_unset(changes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in changes.items() if value is not None}


PROFILES = {
    profile.name: profile
    for profile in (
        Profile(
            name="quick",
            dataset="digits",
            recipe=Recipe(
                architecture="tiny",
                epochs=100,
                batch_size=64,
                optimizer="sgd",
                learning_rate=0.05,
                weight_decay=1e-4,
                holdout_count=200,
            ),
            n=10_000,
            image_count=250,
            precision="fp32",
        ),
        Profile(
            name="laptop",
            dataset="cifar10",
            recipe=Recipe(
                architecture="compact",
                epochs=72,
                batch_size=256,
                optimizer="muon",
                learning_rate=0.05,
                warmup_fraction=0.78,
                max_translation=2,
                padding="reflect",
                flip=True,
                holdout_count=2000,
                precision="auto",
            ),
            n=100_000,
            image_count=500,
            precision="auto",
        ),
        Profile(
            name="gpu",
            dataset="cifar10",
            recipe=Recipe(
                architecture="resnet9",
                epochs=30,
                batch_size=500,
                optimizer="muon",
                learning_rate=0.04,
                max_translation=2,
                padding="reflect",
                flip=True,
                holdout_count=2000,
                precision="auto",
                adam_learning_rate=0.01,
                save_fp16=True,
            ),
            n=100_000,
            image_count=500,
            precision="auto",
        ),
        Profile(
            name="paper",
            dataset="cifar10",
            recipe=Recipe(
                architecture="resnet110",
                epochs=300,
                batch_size=400,
                optimizer="sgd",
                learning_rate=0.1,
                weight_decay=1e-4,
                max_translation=4,
                flip=True,
            ),
            n=100_000,
            image_count=500,
            precision="fp32",
        ),
    )
}


def get_profile(name: str) -> Profile:
    """Return the profile called `name`, or raise PaperlibError."""
    return PROFILES[check_choice("profile", name, PROFILES)]
