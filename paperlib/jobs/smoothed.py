"""`Smoothed` and `Hybrid`: the smoothed classifiers of `paperlib.smoothing`, with `evaluate` as a stored job."""

import copy
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paperlib.errors import PaperlibError
from paperlib.jobs.certification_config import CertificationConfig
from paperlib.jobs.chunk_store import CHUNKS_DIRECTORY, ChunkStore
from paperlib.jobs.evaluation import Evaluation
from paperlib.jobs.streaming import ChunkStream, certify_stream
from paperlib.models.functions import Model
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.smoothing.classifiers import Inputs, SmoothedClassifier
from paperlib.smoothing.evidence import Certificate
from paperlib.smoothing.noise import Gaussian, Noise, Uniform
from paperlib.smoothing.stopping import FIXED_BUDGET, MaxRadiusRule
from paperlib.smoothing.votes import StopReason
from paperlib.storage.run_store import RunStore
from paperlib.training.config import get_profile
from paperlib.utils.parsing import parse_radii
from paperlib.utils.validation import check_bool, check_int


class _EvaluatingClassifier(SmoothedClassifier):
    """A smoothed classifier that also reads data sets and the run store."""

    def evaluate(
        self,
        data: Any,
        n: int = 100_000,
        alpha: float = 0.001,
        *,
        n0: int = 100,
        seed: int | None = None,
        early_stop: bool = True,
        two_class: bool = False,
        box: bool = False,
        exact_l2: bool = False,
        radii: Sequence[float | str] | None = None,
        norm: str = "l2",
        image_count: int | None = None,
        split: str = "test",
        skip_misclassified: bool = True,
        check_range: bool = True,
        resume: bool = True,
        store: str | Path | None = None,
    ) -> Evaluation:
        """Certify labeled images, for the accuracy, the average certified radius and the certified accuracy.

        The images are read in chunks, and the votes are saved as they arrive. Each correct image gets the radii that
        `certify` gives it with the same seed.

        Args:
            data: A torch Dataset of (image, label) pairs, a DataLoader, a pair (images, labels) of arrays or tensors,
                or a name or path that `--data` takes. uint8 images are divided by 255.
            n: The maximum number of estimation samples per image and noise.
            alpha: The failure probability per image.
            n0: The number of selection samples per image and noise.
            seed: The seed of the noise. If None, a random seed is drawn and recorded, or a resumed call keeps its own.
            early_stop: Whether to stop once more samples would add little radius, as in `certify`.
            two_class: Whether to bound the runner-up class too, as in `certify`.
            box: Whether the ℓ1 radii cover only perturbed inputs in [0, 1], as in `certify`.
            exact_l2: Whether to use the exact ℓ2 radius of uniform noise, as in `certify`.
            radii: If set, each image stops as soon as it is decided at each of these radii. That takes far fewer
                samples, but understates the ACR, and the accuracy too unless 0 is in the list.
            norm: The norm of `radii`: "l1", "l2" or "linf".
            image_count: The number of evenly spaced images to evaluate. The default is all of them.
            split: "test", or "validation" for tuning, which has its own noise. It selects a named data set's images.
            skip_misclassified: Whether an image abstains at once if no noise selects its true label. That changes
                neither the accuracy nor the ACR.
            check_range: Whether to reject images far outside [0, 1], such as normalized ones.
            resume: Whether to save the votes, so that an interrupted call continues when it is repeated with the same
                model, images and settings.
            store: A directory that keeps the votes after the call returns, for later calls to reuse. By default they
                are saved in the user's run store, and deleted when the call returns.

        Returns:
            An `Evaluation`. For each image, its label and radii hold with probability at least 1 − `alpha`.

        Raises:
            PaperlibError: If an argument or the data is invalid, or the model fails a check.
        """
        if isinstance(n, torch.Tensor | np.ndarray) and n.ndim:
            raise PaperlibError("n must be a number, got an array: pass the images and labels as one pair")
        options = CertificateOptions.create(two_class, box, exact_l2)
        self.check_certifiable(options)
        if image_count is not None:
            image_count = check_int("image_count", image_count)
        certification = CertificationConfig(
            replace(get_profile("laptop"), n=n, precision=self.precision),  # Nothing else of the profile is used.
            self.noises,
            split=split,
            n0=n0,
            alpha=alpha,
            seed=seed,
            early_stop=early_stop,
            skip_misclassified=check_bool("skip_misclassified", skip_misclassified),
            radii=() if radii is None else parse_radii("radii", radii),
            norm=norm,
        )
        certification.check_options(options)
        stream = ChunkStream.open(data, self, split, image_count, check_range)
        with ExitStack() as stack:
            if not check_bool("resume", resume):
                store = stack.enter_context(tempfile.TemporaryDirectory())
            root = RunStore.open_default().root if store is None else Path(store).expanduser()
            chunk_store = ChunkStore(root / CHUNKS_DIRECTORY, is_persistent=store is not None)
            return Evaluation(certify_stream(self, stream, certification, options, chunk_store))


class Smoothed(_EvaluatingClassifier):
    """The smoothed classifier g(x): the most probable prediction of `model` at x + noise (Eq. 1).

    Args:
        model: The base classifier: a module or a function that maps a batch to logits [batch, classes]. It is run
            in evaluation mode and left unchanged. Noise is added to its input and not clipped, so radii are in the
            input's units.
        noise: The smoothing noise. Certification needs a `Gaussian`, a `Uniform` or another `CertifyingNoise`.
        precision: "fp64", "fp32", "fp16", "bf16", or "auto" for bf16 where the device supports it natively.
            The default is the model's own. A certificate holds for the model in this precision.
        device: The device that evaluates the model. The default is the model's, or the inputs' if the model is
            on the CPU.
        batch_size: The number of noisy inputs per forward pass. By default it is tuned by timing. It changes no
            vote, except at rounding ties.
        progress: Whether to show a progress bar for a job of more than two seconds.
    """

    def __init__(
        self,
        model: Model,
        noise: Noise,
        *,
        precision: str | None = None,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__(model, (noise,), precision=precision, device=device, batch_size=batch_size, progress=progress)


class Hybrid(_EvaluatingClassifier):
    """The hybrid of two components: a Gaussian-smoothed and a uniform-smoothed classifier of the same model.

    `predict` returns a class where both components agree, and abstains elsewhere.

    `certify` divides alpha between the components: equally with a fixed budget, and 85% to the Gaussian one with
    interim analyses. If the components agree, it takes the larger radius in each norm. If one abstains, it takes the
    other's. Otherwise it abstains. Within that radius, the hybrid returns the certified class or abstains. Its output
    is constant only within the smaller radius, such as `constant_l2`.

    Args:
        model: The base classifier: a module or a function that maps a batch to logits [batch, classes]. It is run
            in evaluation mode and left unchanged. Noise is added to its input and not clipped, so radii are in the
            input's units.
        gaussian: The noise of the Gaussian-smoothed component.
        uniform: The noise of the uniform-smoothed component.
        precision: "fp64", "fp32", "fp16", "bf16", or "auto" for bf16 where the device supports it natively.
            The default is the model's own. A certificate holds for the model in this precision.
        device: The device that evaluates the model. The default is the model's, or the inputs' if the model is
            on the CPU.
        batch_size: The number of noisy inputs per forward pass. By default it is tuned by timing. It changes no
            vote, except at rounding ties.
        progress: Whether to show a progress bar for a job of more than two seconds.
    """

    def __init__(
        self,
        model: Model,
        gaussian: Gaussian,
        uniform: Uniform,
        *,
        precision: str | None = None,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        if not (isinstance(gaussian, Gaussian) and isinstance(uniform, Uniform)):
            raise PaperlibError(
                f"gaussian and uniform must be a Gaussian and then a Uniform, got {gaussian} and {uniform}"
            )
        super().__init__(
            model, (gaussian, uniform), precision=precision, device=device, batch_size=batch_size, progress=progress
        )

    def complete(self, inputs: Inputs, certificate: Certificate) -> Certificate:
        """Continue sampling wherever one component was stopped by the other, as `Certificate.alone` requires.

        Args:
            inputs: The inputs that `certificate` is for.
            certificate: A result of `certify`. It is not modified.

        Returns:
            A new `Certificate` with the same options, in which each component has met its own stopping rule.

        Raises:
            PaperlibError: If `certificate` is for other inputs, another model or other noises.
        """
        evidence = copy.deepcopy(certificate.evidence)
        for component in evidence.components:
            component.stop[component.stop == StopReason.DOMINATED] = StopReason.RUNNING
        rule = MaxRadiusRule(
            certificate.n,
            evidence.schedule.n0,
            evidence.alpha,
            component_count=2,
            early_stop=evidence.rule != FIXED_BUDGET,
            joint_stopping=False,
        )
        return self.sample(inputs, rule, resume=evidence).compute_certificate(certificate.options)
