"""Smoothed classifiers: Cohen et al.'s PREDICT and CERTIFY, and Nandi et al.'s hybrid of two noises.

Each method chooses a stopping rule (`stopping`), runs the sampling loop (`sequential`) on the base classifier's
predictions (`vote_counter`), and computes its result from the vote counts (`evidence`).
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from tqdm import tqdm

from paperlib.errors import PaperlibError, get_first_line
from paperlib.inference.devices import DTYPES, supports_native_bf16
from paperlib.inference.evaluator import Evaluator, OptimizationError
from paperlib.inference.prepared_model import PreparedModel, PreparedModelCache
from paperlib.models.functions import Model, convert_to_module
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.smoothing.custom_noise import check_radii_monotonic, draw_probe_samples
from paperlib.smoothing.evidence import Certificate, Decision, Evidence
from paperlib.smoothing.noise import CertifyingNoise, Gaussian, Noise, Uniform
from paperlib.smoothing.sequential import collect_votes
from paperlib.smoothing.stopping import MaxRadiusRule, PredictionRule, StoppingRule, TargetRadiusRule
from paperlib.smoothing.vote_counter import VoteCounter
from paperlib.storage.hashing import hash_arrays
from paperlib.utils.progress import create_progress_bar, print_notice
from paperlib.utils.rng import resolve_seed
from paperlib.utils.typing import IntArray
from paperlib.utils.validation import check_choice, check_int

Inputs = Tensor | ArrayLike
BF16_NOTICE_DELAY_SECONDS = 10.0
_logger = logging.getLogger(__name__)


class SmoothedClassifier:
    """A base classifier smoothed with one or two noises: the implementation of `Smoothed` and `Hybrid`.

    `noises` has one entry per component. `Smoothed` describes the other arguments.
    """

    def __init__(
        self,
        model: Model,
        noises: tuple[Noise, ...],
        *,
        precision: str | None = None,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        if isinstance(model, Noise):
            raise PaperlibError(f"the arguments must be in the order (model, noise), got {model} as the model")
        convert_to_module(model)  # An invalid model fails here. A function's modules are looked up at each call.
        if not all(isinstance(noise, Noise) for noise in noises):
            raise PaperlibError(f"noise must be a Noise such as Gaussian(0.5), got {', '.join(map(repr, noises))}")
        self.model = model
        self.noises = noises
        self.device = device
        self.progress = progress
        self.precision = None if precision is None else check_choice("precision", precision, ["auto", *DTYPES])
        self.batch_size = None if batch_size is None else check_int("batch_size", batch_size)
        self.prepared_models = PreparedModelCache()

    def certify(
        self,
        inputs: Inputs,
        n: int = 100_000,
        alpha: float = 0.001,
        *,
        n0: int = 100,
        seed: int | None = None,
        early_stop: bool = True,
        two_class: bool = False,
        box: bool = False,
        exact_l2: bool = False,
    ) -> Certificate:
        """Compute the smoothed classifier's label and its certified ℓ1, ℓ2 and ℓ∞ radii for each input.

        Under each noise, `n0` samples select a class. Independent samples then give a lower confidence bound on its
        probability, which determines the radii. The options `two_class`, `box` and `exact_l2` go beyond the paper.
        They can be combined, and they change no vote.

        Args:
            inputs: Floating-point inputs [batch, ...], as a tensor, an array or nested lists.
            n: The maximum number of estimation samples per input and noise.
            alpha: The failure probability per input.
            n0: The number of selection samples per input and noise.
            seed: The seed of the noise. If None, a random seed is drawn and recorded in the result.
            early_stop: Whether to stop once more samples would add little radius. If False, all `n` samples are
                drawn, as in the paper.
            two_class: Whether to spend half of `alpha` on an upper bound for the runner-up class. This can certify
                a class with probability below ½. It can also reduce a radius slightly, so choose it before seeing
                the result. Early stopping soon abandons such a class, so it gains most with `early_stop=False`.
            box: Whether to enlarge the ℓ1 radii by covering only perturbed inputs in [0, 1].
            exact_l2: Whether to use the exact ℓ2 radius of uniform noise, which is up to 2·ln 2 times the paper's.

        Returns:
            A `Certificate`. For each input, its label and radii hold with probability at least 1 − `alpha`.

        Raises:
            PaperlibError: If an argument is invalid, the noise has no radius, or `box` is set and `inputs` are
                outside [0, 1].
        """
        rule = MaxRadiusRule(n, n0, alpha, len(self.noises), early_stop)
        batch = _convert_inputs(inputs)
        options = CertificateOptions.create(two_class, box, exact_l2, batch.cpu().numpy() if box else None)
        self.check_certifiable(options)
        return self.sample(batch, rule, seed).compute_certificate(options)

    def check_certifiable(self, options: CertificateOptions) -> None:
        """Check that every noise has the radii that `options` need.

        Args:
            options: The options of a certificate.

        Raises:
            PaperlibError: If a noise has no radius for its sampler, or has no two-class radius when one is needed.
        """
        for noise in self.noises:
            if not isinstance(noise, CertifyingNoise):
                raise PaperlibError(f"{noise} has no radius: certify with Gaussian, Uniform or both")
            for base in (Gaussian, Uniform):
                if isinstance(noise, base) and type(noise).sample is not base.sample:
                    raise PaperlibError(
                        f"{noise} overrides sample, so the radii that it inherits from {base.__name__} do not hold: "
                        "subclass CertifyingNoise and define its radius"
                    )
            if options.two_class:
                noise.check_two_class()

    def certify_at(
        self,
        inputs: Inputs,
        radius: float,
        norm: str = "l2",
        n: int = 100_000,
        alpha: float = 0.001,
        *,
        n0: int = 100,
        seed: int | None = None,
    ) -> Decision:
        """Decide whether each input is certified at `radius`. Most inputs need only a few hundred samples.

        Args:
            inputs: Floating-point inputs [batch, ...], as a tensor, an array or nested lists.
            radius: The radius to certify, in the input's units.
            norm: The norm of `radius`, "l1", "l2" or "linf".
            n: The maximum number of estimation samples per input and noise.
            alpha: The failure probability per input.
            n0: The number of selection samples per input and noise.
            seed: The seed of the noise. If None, a random seed is drawn and recorded in the result.

        Returns:
            A `Decision` with the arrays `certified`, `label` and `evaluations`, and the `certificate` at the time
            that sampling stopped. For each input, a false positive has probability at most `alpha`. A negative
            proves nothing.
        """
        rule = TargetRadiusRule(radius, norm, n, n0, alpha, len(self.noises))
        certificate = self.sample(inputs, rule, seed).certificate()
        return Decision(certificate.get_radii(norm) >= radius, certificate.label, certificate.evaluations, certificate)

    def predict(
        self,
        inputs: Inputs,
        n: int = 1_000,
        alpha: float = 0.001,
        *,
        seed: int | None = None,
        early_stop: bool = True,
    ) -> IntArray:
        """Predict the smoothed classifier's label for each input.

        Args:
            inputs: Floating-point inputs [batch, ...], as a tensor, an array or nested lists.
            n: The maximum number of samples per input and noise. Even a unanimous vote needs n ≥ log2(2 / alpha),
                which is 11 for the default `alpha`. With fewer samples, every input abstains.
            alpha: The failure probability per input.
            seed: The seed of the noise. If None, a random seed is drawn.
            early_stop: Whether to stop once the top class leads the runner-up significantly.

        Returns:
            Labels [batch], with -1 for an abstention. For each input, a class other than the smoothed
            classifier's has probability at most `alpha`.
        """
        return self.sample(inputs, PredictionRule(n, alpha, early_stop), seed).predict_labels()

    def sample(
        self,
        inputs: Inputs,
        rule: StoppingRule,
        seed: int | None = None,
        resume: Evidence | None = None,
        on_step: Callable[[Evidence], None] | None = None,
        progress_bar: tqdm | None = None,
    ) -> Evidence:
        """Count the base classifier's votes on noisy inputs until `rule` stops sampling.

        Args:
            inputs: Floating-point inputs [batch, ...], as a tensor, an array or nested lists.
            rule: The stopping rule, which fixes the sample sizes and significance levels.
            seed: The seed of the noise. If None, a random seed is drawn and recorded in the result.
            resume: Earlier evidence to continue in place. Its seed replaces `seed`.
            on_step: Called with the evidence after each step of sampling, when it is safe to save.
            progress_bar: The bar of a larger job, to advance by one per input. By default this call has its own.

        Returns:
            The `Evidence`, from which certificates and predictions are computed.

        Raises:
            PaperlibError: If `resume` was collected with another model, other inputs or other settings.
        """
        if rule.schedule.n0:
            self.check_certifiable(CertificateOptions())
        batch = _convert_inputs(inputs)
        for noise in self.noises:
            if not noise.is_builtin:
                draw_probe_samples(noise.sample, tuple(batch.shape[1:]))
                if rule.schedule.n0 and isinstance(noise, CertifyingNoise):
                    check_radii_monotonic(noise.compute_radii, batch.shape[1:].numel(), str(noise))
        max_evaluations = len(batch) * len(self.noises) * rule.schedule.sample_sizes[-1]
        with self.prepared_models.open(self.model, batch, self.precision, self.device, max_evaluations) as prepared:
            evaluator = prepared.evaluator
            if evaluator.is_encoder:
                raise PaperlibError("the model is an encoder: it returns features, expected class logits")
            seed = resume.seed if resume else resolve_seed(seed)
            evidence = self._create_evidence(prepared, batch, rule, seed)
            if resume:
                resume.check_resumable(evidence)
                resume.restore_noises(self.noises)
                evidence = resume

            with ExitStack() as stack:
                # bf16 is suggested once, during a long job, and only if the caller has not chosen a precision.
                may_suggest_bf16 = self.progress and self.precision is None and evaluator.precision == "fp32"
                if progress_bar is None:
                    title = "Certifying" if rule.schedule.n0 else "Predicting"
                    progress_bar = create_progress_bar(title, len(batch), evidence.completed_count, self.progress)
                    stack.enter_context(progress_bar)
                    progress_offset = 0.0
                else:
                    progress_offset = progress_bar.n
                is_verified = False
                for completed_count in self._collect_votes(evidence, rule, evaluator, batch):
                    progress_bar.update(max(0, progress_offset + completed_count - progress_bar.n))
                    if may_suggest_bf16 and progress_bar.format_dict["elapsed"] > BF16_NOTICE_DELAY_SECONDS:
                        may_suggest_bf16 = False
                        if supports_native_bf16(evaluator.device):
                            print_notice('This device has native bf16: precision="bf16" may be twice as fast.')
                    if evidence.finished and not is_verified:  # Verify before `on_step` saves the votes as a result.
                        prepared.verify_state()
                    is_verified = evidence.finished
                    if on_step:
                        on_step(evidence)
        return evidence

    def _create_evidence(self, prepared: PreparedModel, batch: Tensor, rule: StoppingRule, seed: int) -> Evidence:
        """Return evidence with no votes, which identifies the model, the inputs and the settings."""
        evaluator = prepared.evaluator
        return Evidence(
            components=rule.create_vote_counts(self.noises, len(batch), evaluator.class_count),
            schedule=rule.schedule,
            rule=rule.name,
            seed=seed,
            precision=evaluator.precision,
            device=evaluator.device.type,
            dim=batch.shape[1:].numel(),
            inputs=hash_arrays({"inputs": batch.cpu().numpy()}),
            weights_hash=prepared.weights_hash,
            probe_logits=evaluator.probe_logits.cpu().double().numpy(),
        )

    def _collect_votes(
        self, evidence: Evidence, rule: StoppingRule, evaluator: Evaluator, batch: Tensor
    ) -> Iterator[float]:
        """Run the sampling loop. If the optimized model fails verification, discard its votes and restart."""
        try:
            yield from collect_votes(evidence, rule, VoteCounter(evaluator, batch, evidence.seed, self.batch_size))
        except OptimizationError:
            _logger.warning("Restarting without fusion or the channels-last layout, whose scores failed verification")
            evidence.clear()
            yield from collect_votes(evidence, rule, VoteCounter(evaluator, batch, evidence.seed, self.batch_size))


def _convert_inputs(inputs: Inputs) -> Tensor:
    """Return `inputs` as a finite float32 or float64 tensor [batch, ...], or raise PaperlibError."""
    try:
        if isinstance(inputs, Tensor):
            batch = inputs.detach()
        else:
            batch = torch.from_numpy(np.require(inputs, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise PaperlibError(f"inputs must be one array of numbers: {get_first_line(error)}") from error
    if not batch.is_floating_point():
        raise PaperlibError(f"inputs must be floats in sigma's units, got {batch.dtype}: divide 8-bit pixels by 255")
    if batch.ndim == 0 or 0 in batch.shape[1:]:
        raise PaperlibError(f"inputs need a batch axis and at least one value each, got shape {tuple(batch.shape)}")
    if batch.dtype != torch.float64:
        batch = batch.float()
    if len(batch) and not torch.stack(batch.aminmax()).isfinite().all():
        raise PaperlibError("inputs must be finite, got NaN or infinity")
    return batch
