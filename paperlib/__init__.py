"""Certified robustness, by randomized smoothing and by abstaining."""

# These load on first use, so that `paperlib --help` and `paperlib report` never import torch.
__lazy_modules__ = [
    "paperlib.abstention.neighbors",
    "paperlib.abstention.selection",
    "paperlib.jobs.evaluation",
    "paperlib.jobs.smoothed",
    "paperlib.jobs.training_api",
    "paperlib.models.loading",
    "paperlib.reporting.api",
    "paperlib.smoothing.evidence",
    "paperlib.smoothing.losses",
    "paperlib.smoothing.noise",
    "paperlib.smoothing.radius_loss",
]

from paperlib.abstention.neighbors import AbstainingNeighbors
from paperlib.abstention.selection import AbstainingNeighborsCV, RobustLossScorer
from paperlib.errors import PaperlibError
from paperlib.jobs.evaluation import Evaluation, load_run
from paperlib.jobs.smoothed import Hybrid, Smoothed
from paperlib.jobs.training_api import TrainingResult, train_model
from paperlib.models.loading import load_model
from paperlib.reporting.api import format_results_table, plot_certified_accuracy, plot_tradeoff, plot_training_history
from paperlib.smoothing.evidence import Certificate
from paperlib.smoothing.losses import NoisyLoss, consistency_loss, similarity_loss
from paperlib.smoothing.noise import CertifyingNoise, Gaussian, NormalUniform, Uniform
from paperlib.smoothing.radius_loss import RadiusLoss
from paperlib.utils.version import VERSION

__version__ = VERSION
__all__ = [
    "AbstainingNeighbors",
    "AbstainingNeighborsCV",
    "Certificate",
    "CertifyingNoise",
    "Evaluation",
    "Gaussian",
    "Hybrid",
    "NoisyLoss",
    "NormalUniform",
    "PaperlibError",
    "RadiusLoss",
    "RobustLossScorer",
    "Smoothed",
    "TrainingResult",
    "Uniform",
    "consistency_loss",
    "format_results_table",
    "load_model",
    "load_run",
    "plot_certified_accuracy",
    "plot_tradeoff",
    "plot_training_history",
    "similarity_loss",
    "train_model",
]
