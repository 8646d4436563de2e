"""The training recipes of the two encoders under each profile."""

from dataclasses import replace

from paperlib.abstention.losses import ContrastiveLoss
from paperlib.jobs.training import TrainingJob
from paperlib.training.config import PROFILES, Profile, Recipe
from paperlib.utils.validation import check_choice

ENCODERS = {"supervised": "supcon", "self-supervised": "simclr"}  # The loss that trains each encoder.
_QUICK_RECIPE = Recipe("tiny", 15, 128, "sgd", 0.1, 1e-4, holdout_count=200)
_LAPTOP_RECIPE = Recipe("encoder", 1, 256, "muon", 0.07, holdout_count=2000, precision="auto")
_GPU_RECIPE = Recipe(
    "resnet11-encoder",
    300,
    500,
    "muon",
    0.025,
    holdout_count=2000,
    precision="auto",
    adam_learning_rate=0.003,
    save_fp16=True,
)
# The paper prints no number of epochs.
_PAPER_RECIPE = Recipe("resnet18-encoder", 500, 512, "sgd", 0.5, 1e-4, holdout_count=2000, cpu_microbatch_size=128)


def get_pretrained_encoder_name(encoder: str) -> str:
    return f"cifar10-{encoder}"


def create_encoder_training_job(profile: str, loss: str, seed: int = 0) -> TrainingJob:
    """Return the job that trains an encoder on `loss`: "simclr", "supcon" or "soft-neighbor"."""
    temperatures = {"simclr": 0.5, "supcon": 0.1, "soft-neighbor": 10.0}
    objective = ContrastiveLoss(loss, temperatures[check_choice("loss", loss, temperatures)])
    if check_choice("profile", profile, PROFILES) == "quick":
        objective = replace(objective, min_crop_area=0.6, flip=False)
        return TrainingJob(Profile(profile, "digits", _QUICK_RECIPE, 1, 500, "fp32"), objective, seed)
    recipe = _PAPER_RECIPE
    if profile == "laptop" and loss == "simclr":
        recipe = replace(_LAPTOP_RECIPE, architecture="pyramid-encoder", epochs=44)
        objective = replace(objective, temperature=0.25, min_crop_area=0.3, color_jitter=0.4)
    elif profile == "laptop":  # Images of one class are positive pairs, so one view of each suffices.
        recipe = replace(_LAPTOP_RECIPE, architecture="many-view-encoder", epochs=54, learning_rate=0.08)
        objective = replace(objective, view_count=1, min_crop_area=0.6, color_jitter=0.1, cutout_size=0.3)
    elif profile == "gpu" and loss == "simclr":
        recipe = _GPU_RECIPE
        objective = replace(objective, temperature=0.35)
    elif profile == "gpu":
        recipe = replace(_GPU_RECIPE, epochs=100)
        objective = replace(objective, min_crop_area=0.4, color_jitter=0.25, cutout_size=0.35)
    return TrainingJob(Profile(profile, "cifar10", recipe, 1, 10_000, "fp32"), objective, seed)
