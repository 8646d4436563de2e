"""The votes of every component, with their stored form, and the hybrid rule that combines them into a result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paperlib.errors import PaperlibError
from paperlib.smoothing.box_constraint import compute_max_displacements
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.smoothing.noise import Noise, StoredNoise, deserialize_noise
from paperlib.smoothing.norms import NORMS
from paperlib.smoothing.schedule import Schedule
from paperlib.smoothing.votes import ABSTAIN, ALL_ROWS, RowSelector, StopReason, VoteCounts, get_radii_key
from paperlib.utils.typing import FloatArray, IntArray
from paperlib.utils.validation import check_choice

RADIUS_NAMES = (*NORMS, *(f"constant_{norm}" for norm in NORMS))


@dataclass
class Evidence:
    """The votes of every component, with the settings needed to compute a result or to resume sampling."""

    components: tuple[VoteCounts, ...]
    schedule: Schedule
    rule: str  # The name of the stopping rule.
    seed: int
    precision: str
    device: str  # The device type. Kernels round differently on different types.
    dim: int  # The number of coordinates of one input.
    inputs: str  # The hash of the inputs, so that sampling never resumes on others.
    # These two identify the model within a process. They are not stored: a run's configuration names its model.
    weights_hash: str | None = None
    probe_logits: FloatArray | None = field(default=None, repr=False)  # Detects changes that the hash misses.

    @property
    def alpha(self) -> float:
        """The probability, per input, that any confidence bound of any component fails."""
        total_weight = sum(component.alpha_weight for component in self.components)
        # Twelve significant digits remove the rounding error of the sum.
        return float(f"{total_weight * self.schedule.alpha:.12g}")

    @property
    def input_count(self) -> int:
        """The number of inputs."""
        return len(self.components[0].stop)

    @property
    def completed_count(self) -> int:
        """The number of inputs for which every component has stopped."""
        return int(np.all([component.stop != StopReason.RUNNING for component in self.components], axis=0).sum())

    @property
    def finished(self) -> bool:
        """Whether sampling has stopped for every input."""
        return self.completed_count == self.input_count

    def count_evaluations(self, rows: RowSelector = ALL_ROWS) -> IntArray:
        """Return the number of base classifier evaluations for each of `rows`, over all components."""
        counts = [component.selection[rows] + component.counts[rows] for component in self.components]
        return np.sum(counts, axis=(0, 2))

    def check_resumable(self, other: "Evidence") -> None:
        """Raise PaperlibError unless `other` samples the same function, at the same inputs, with the same rule."""
        for name in ("inputs", "precision", "device", "rule"):
            expected = getattr(self, name)
            actual = getattr(other, name)
            if actual != expected:
                raise PaperlibError(f"cannot resume votes gathered with {name} {expected}, got {name} {actual}")
        if self.weights_hash is not None and not self._has_same_model(other):
            raise PaperlibError("cannot resume these votes: the model has changed since they were collected")
        if self._get_layout() != other._get_layout():
            raise PaperlibError(
                f"cannot resume votes with noises, count shapes and sample sizes {self._get_layout()}, "
                f"got {other._get_layout()}"
            )

    def _get_layout(self) -> tuple[object, ...]:
        noises = [component.noise.to_dict() for component in self.components]
        shapes = [(component.counts.shape, component.top_class_counts.shape) for component in self.components]
        return noises, shapes, self.schedule.sample_sizes

    def _has_same_model(self, other: "Evidence") -> bool:
        expected_logits = np.asarray(self.probe_logits)
        actual_logits = np.asarray(other.probe_logits)
        if self.weights_hash != other.weights_hash or expected_logits.shape != actual_logits.shape:
            return False
        return np.allclose(expected_logits, actual_logits, rtol=1e-3, atol=1e-4, equal_nan=True)

    def restore_noises(self, noises: Sequence[Noise]) -> None:
        """Replace each component's noise by the equal one in `noises`, which has its code, and drop stored radii."""
        for component, noise in zip(self.components, noises, strict=True):
            component.noise = noise
            component.stored_radii = {}

    def store_custom_radii(self) -> None:
        """Compute and keep the radii of a user's noise. Its code may read values that change after sampling."""
        for component in self.components:
            if not component.noise.is_builtin:
                component.stored_radii |= component.tabulate_radii(self.schedule, self.dim)

    def store_box_radii(self, input_batches: Iterable[ArrayLike]) -> None:
        """Compute and keep the radii under `box`, from all the inputs in order, so that they are not needed again."""
        start = 0
        shards = []
        for inputs in input_batches:
            caps = compute_max_displacements(inputs)
            shard = self.select_rows(slice(start, start + len(caps)), self.inputs)
            for component in shard.components:
                component.stored_radii |= component.tabulate_radii(self.schedule, self.dim, caps)
            shards.append(shard)
            start += len(caps)
        assert start == self.input_count
        self.components = self.concatenate(shards, self.inputs).components

    @property
    def has_box_radii(self) -> bool:
        """Whether `store_box_radii` was applied, so that `box` does not take the worst case."""
        return get_radii_key(CertificateOptions(box=True)) in self.components[0].stored_radii

    def clear(self) -> None:
        """Discard every vote, in place."""
        input_count, class_count = self.components[0].counts.shape
        analysis_count = len(self.schedule.sample_sizes)
        self.components = tuple(
            VoteCounts.create_empty(component.noise, input_count, class_count, analysis_count, component.alpha_weight)
            for component in self.components
        )

    def select_rows(self, rows: NDArray[np.bool_] | slice, inputs_hash: str) -> Self:
        """Return the evidence for only the inputs in the mask or slice `rows`, whose hash is `inputs_hash`."""
        components = tuple(component.select_rows(rows) for component in self.components)
        return replace(self, components=components, inputs=inputs_hash)

    @classmethod
    def concatenate(cls, shards: Sequence[Self], inputs_hash: str) -> Self:
        """Return the evidence for all the inputs of `shards`, in order, whose hash is `inputs_hash`."""
        for name in ("precision", "device", "rule", "seed", "schedule"):
            expected = getattr(shards[0], name)
            for shard in shards:
                actual = getattr(shard, name)
                if actual != expected:
                    raise PaperlibError(
                        f"the shards differ in their {name}, {expected} and {actual}: "
                        "repeat the command to recompute the inconsistent shards"
                    )
        shards_by_component = zip(*(shard.components for shard in shards), strict=True)
        components = tuple(map(VoteCounts.concatenate, shards_by_component))
        return replace(shards[0], components=components, inputs=inputs_hash)

    def certificate(
        self,
        rows: RowSelector = ALL_ROWS,
        *,
        two_class: bool = False,
        box: bool = False,
        exact_l2: bool = False,
        inputs: ArrayLike | None = None,
    ) -> "Certificate":
        """Compute a certificate from these votes, without evaluating the model.

        Args:
            rows: The inputs to certify, as indices or a slice. The default is all of them.
            two_class: Whether to bound the runner-up class too, as in `Smoothed.certify`.
            box: Whether the ℓ1 radii cover only perturbed inputs in [0, 1], as in `Smoothed.certify`.
            exact_l2: Whether to use the exact ℓ2 radius of uniform noise, as in `Smoothed.certify`.
            inputs: For `box`, all the inputs that were sampled, in order. Only their shape and range can be
                checked. If None, `box` takes the stored radii of `evaluate`, or else the worst case over inputs.

        Returns:
            A `Certificate` with one entry for each of `rows`.
        """
        return self.compute_certificate(CertificateOptions.create(two_class, box, exact_l2, inputs), rows)

    def compute_certificate(self, options: CertificateOptions, rows: RowSelector = ALL_ROWS) -> "Certificate":
        """Apply the paper's hybrid rule to `rows`. For one component, it is Cohen et al.'s CERTIFY."""
        expected_shape = (self.input_count, self.dim)
        if options.caps is not None and options.caps.shape != expected_shape:
            raise PaperlibError(
                f"inputs must have the flattened shape {expected_shape} of these votes, got {options.caps.shape}"
            )
        results = [
            component.compute_labels_and_radii(self.schedule, self.dim, options, rows) for component in self.components
        ]
        labels, radii = map(np.stack, zip(*results, strict=True))  # [components, rows] and [components, norms, rows].
        label = labels.max(axis=0)  # ABSTAIN is below every class, so a certified class takes precedence.
        has_conflict = ((labels != label) & (labels != ABSTAIN)).any(axis=0)
        label[has_conflict] = ABSTAIN
        radii[..., label == ABSTAIN] = 0
        l1, l2, linf = radii.max(axis=0)
        constant_l1, constant_l2, constant_linf = radii.min(axis=0)
        evaluations = self.count_evaluations(rows)
        return Certificate(label, l1, l2, linf, constant_l1, constant_l2, constant_linf, evaluations, self, options)

    def predict_labels(self) -> IntArray:
        """Return the class that every component predicts, or ABSTAIN.

        Falling back on one component where the other abstains would invalidate the hybrid's certificate.
        """
        labels = np.stack([component.predict_labels(self.schedule) for component in self.components])
        return np.where((labels == labels[0]).all(axis=0), labels[0], ABSTAIN)

    def pack(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return JSON-compatible settings and named arrays. The keys are the stored format and must not change."""
        settings: dict[str, Any] = {
            "schedule": self.schedule.to_dict(),
            "rule": self.rule,
            "seed": self.seed,
            "precision": self.precision,
            "device": self.device,
            "dim": self.dim,
            "inputs": self.inputs,
            "noises": [component.noise.to_dict() for component in self.components],
        }
        if self.schedule.thresholds:  # Only such a schedule has unequal weights.
            settings["alpha_weights"] = [component.alpha_weight for component in self.components]
        arrays: dict[str, np.ndarray] = {}
        for component in self.components:
            arrays_by_key = {
                "selection": component.selection,
                "counts": component.counts,
                "hits": component.top_class_counts,
                "stop": component.stop,
                **component.stored_radii,
            }
            if self.schedule.n0 and not (component.noise.is_builtin or isinstance(component.noise, StoredNoise)):
                arrays_by_key |= component.tabulate_radii(self.schedule, self.dim)
            arrays |= {f"{component.noise.kind}.{key}": array for key, array in arrays_by_key.items()}
        return settings, arrays

    @classmethod
    def unpack(cls, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Return the evidence that `pack` stored as `settings` and `arrays`."""
        noises = list(map(deserialize_noise, settings["noises"]))
        components = []
        for noise, alpha_weight in zip(noises, settings.get("alpha_weights", [1.0] * len(noises)), strict=True):
            prefix = f"{noise.kind}."
            selection, counts, hits, stop = (arrays[prefix + key] for key in ("selection", "counts", "hits", "stop"))
            stored_radii = {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(f"{prefix}radii")}
            components.append(VoteCounts(noise, selection, counts, hits, stop, stored_radii, alpha_weight))
        return cls(
            tuple(components),
            Schedule.from_dict(settings["schedule"]),
            rule=settings["rule"],
            seed=settings["seed"],
            precision=settings["precision"],
            device=settings["device"],
            dim=settings["dim"],
            inputs=settings["inputs"],
        )


@dataclass(frozen=True, eq=False)
class Certificate:
    """Certified labels and radii, one entry per input. Each entry holds except with probability `alpha`.

    A radius covers perturbations of strictly smaller norm. For a single noise, the constant radii equal the
    others. With `options.box`, the ℓ1 radii cover only perturbations from one point of [0, 1]^d to another.

    Args:
        label: The certified class, or -1 for an abstention, which has radius 0.
        l1: The ℓ1 radius within which the smoothed classifier returns `label` or, if it is a hybrid, abstains.
        l2: The ℓ2 radius with the same guarantee as `l1`.
        linf: The ℓ∞ radius with the same guarantee as `l1`.
        constant_l1: The ℓ1 radius within which the smoothed classifier returns `label` and never abstains.
        constant_l2: The ℓ2 radius with the same guarantee as `constant_l1`.
        constant_linf: The ℓ∞ radius with the same guarantee as `constant_l1`.
        evaluations: The number of base classifier evaluations.
        evidence: The vote counts. `evidence.certificate` recomputes the radii with other options.
        options: The values of `two_class`, `box` and `exact_l2` that the radii were computed with.
    """

    label: IntArray
    l1: FloatArray
    l2: FloatArray
    linf: FloatArray = field(repr=False)
    constant_l1: FloatArray = field(repr=False)
    constant_l2: FloatArray = field(repr=False)
    constant_linf: FloatArray = field(repr=False)
    evaluations: IntArray
    evidence: Evidence = field(repr=False)
    options: CertificateOptions = field(default=CertificateOptions(), repr=False)

    def __len__(self) -> int:
        return len(self.label)

    def get_radii(self, norm: str) -> FloatArray:
        """Return the radii that `norm` names: "l1", "l2" or "linf", optionally with the prefix "constant_"."""
        return getattr(self, check_choice("norm", norm, RADIUS_NAMES))

    @property
    def alpha(self) -> float:
        """The failure probability per input."""
        return self.evidence.alpha

    @property
    def n(self) -> int:
        """The maximum number of estimation samples per input and noise."""
        return self.evidence.schedule.sample_sizes[-1]

    @property
    def seed(self) -> int:
        """The seed of the noise."""
        return self.evidence.seed

    @property
    def precision(self) -> str:
        """The precision in which the model was evaluated, and for which the certificate holds."""
        return self.evidence.precision

    @property
    def guarantee(self) -> str:
        """A sentence that states what `l1`, `l2` and `linf` guarantee."""
        box_condition = (
            "; in ℓ1, only if the input and the perturbed input both lie in [0, 1]" if self.options.box else ""
        )
        if len(self.evidence.components) == 1:
            return f"within the radius, the smoothed classifier keeps this class{box_condition}"
        return f"within the radius, the hybrid answers this class or abstains{box_condition}"

    def alone(self, kind: str) -> "Certificate":
        """Return the certificate of one component of a hybrid.

        Args:
            kind: The component's noise, "gaussian" or "uniform".

        Returns:
            A `Certificate` with the same options, at the component's fraction of `alpha`.

        Raises:
            PaperlibError: If the other component stopped this one early. Call `Hybrid.complete` first.
        """
        components = {component.noise.kind: component for component in self.evidence.components}
        component = components[check_choice("kind", kind, components)]
        dominated_count = np.count_nonzero(component.stop == StopReason.DOMINATED)
        if dominated_count:
            raise PaperlibError(
                f"the other component stopped the {kind} component early on {dominated_count} inputs: "
                "pass the certificate through Hybrid.complete first"
            )
        return replace(self.evidence, components=(component,)).compute_certificate(self.options)


@dataclass(frozen=True, eq=False)
class Decision:
    """The result of `certify_at`, one entry per input.

    Args:
        certified: Whether the input is certified at the target radius. A false positive has probability at most
            alpha. A negative proves nothing.
        label: The certified class, or -1 for an abstention.
        evaluations: The number of base classifier evaluations.
        certificate: The radii at the time that sampling stopped.
    """

    certified: NDArray[np.bool_]
    label: IntArray
    evaluations: IntArray
    certificate: Certificate = field(repr=False)
