"""Reading and writing the votes of a certification or prediction run. Every metric is recomputed from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from paperlib.data.source import DataSource
from paperlib.errors import PaperlibError
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.smoothing.evidence import Certificate, Evidence
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.smoothing.norms import DEFAULT_NORMS
from paperlib.smoothing.stopping import FIXED_BUDGET
from paperlib.storage.files import translate_read_errors
from paperlib.storage.hashing import hash_config
from paperlib.storage.run_store import Run
from paperlib.utils.typing import IntArray

VOTES_FILENAME = "votes.npz"
SHARED_METADATA_KEYS = ("profile", "model", "shape", "device", "answers")  # Equal in every shard of a run.
_OPTION_TITLES = {
    "two_class": "the two-class bound",
    "box": "the box constraint in ℓ1",
    "exact_l2": "the exact ℓ2 radius of uniform noise",
}


def _create_unfinished_error(run: Run) -> PaperlibError:
    return PaperlibError(f"{run.directory} is unfinished: repeat the command that made it, and it resumes")


@dataclass
class CertificationResult:
    """A run with its votes, and the true label and index of each image."""

    run: Run
    evidence: Evidence
    true_labels: IntArray
    index: IntArray  # Each image's index in its data set.
    # The options change no vote, so they are not part of the run's config.
    options: CertificateOptions = field(default_factory=CertificateOptions)
    norms: Sequence[str] = DEFAULT_NORMS  # The norms in `metrics`.

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """Read the votes of `run`, which may be unfinished."""
        if "evidence" not in run.metadata:
            if "shards" in run.metadata:
                raise _create_unfinished_error(run)
            raise PaperlibError(f"{run.directory} is a run of `{run.config['stage']}`, which holds no votes")
        arrays = run.read_arrays(VOTES_FILENAME)
        with translate_read_errors(run.directory / VOTES_FILENAME, "this run's votes"):
            result = cls(run, Evidence.unpack(run.metadata["evidence"], arrays), arrays["truth"], arrays["index"])
            result.options = CertificateOptions.from_names(run.metadata.get("options", ()))
        if run.finished and not result.evidence.finished:
            raise PaperlibError(
                f"{run.directory / VOTES_FILENAME} holds unfinished votes, but the run is recorded as finished"
            )
        return result

    @classmethod
    def concatenate(cls, run: Run, shards: Sequence[Self]) -> Self:
        """Return the finished `shards`, in order, as the result of `run`. Nothing is written."""
        inputs_hash = hash_config({"": [shard.evidence.inputs for shard in shards]})
        evidence = Evidence.concatenate([shard.evidence for shard in shards], inputs_hash)
        first_metadata = shards[0].run.metadata
        run.metadata |= {key: first_metadata[key] for key in SHARED_METADATA_KEYS if key in first_metadata}
        run.metadata["seconds"] = round(sum(shard.run.metadata["seconds"] for shard in shards), 1)
        run.metadata["finished"] = evidence.finished
        true_labels = np.concatenate([shard.true_labels for shard in shards])
        return cls(run, evidence, true_labels, np.concatenate([shard.index for shard in shards]))

    def with_options(
        self, *, two_class: bool = False, box: bool = False, exact_l2: bool = False, norms: Sequence[str] | None = None
    ) -> Self:
        """Return the same votes under other certificate options, with metrics in `norms` if they are set."""
        return replace(self, options=CertificateOptions.create(two_class, box, exact_l2), norms=norms or self.norms)

    def save(self, **metadata: object) -> None:
        """Write the votes and then the metadata, so that the record never claims more than the votes hold."""
        settings, arrays = self.evidence.pack()
        self.run.write_arrays(VOTES_FILENAME, arrays | {"truth": self.true_labels, "index": self.index})
        self.run.save_metadata(evidence=settings, finished=self.evidence.finished, **metadata)

    @property
    def is_certification(self) -> bool:
        return self.run.config["stage"] == "certify"

    @property
    def target_radii(self) -> list[float]:
        """The radii that sampling stopped at, if any. Every other figure, such as the ACR, is then understated."""
        return self.run.config.get("radii", [])

    def describe_targets(self) -> str:
        """Describe why the figures of a run with `target_radii` are understated."""
        norm = self.run.config["norm"].replace("l", "ℓ").replace("inf", "∞")
        radii = ", ".join(f"{radius:g}" for radius in self.target_radii)
        return f"sampling stopped once each image was decided at the {norm} radii {radii}"

    def check_finished(self) -> None:
        if not self.run.finished:
            raise _create_unfinished_error(self.run)

    def check_certification(self) -> None:
        if not self.is_certification:
            raise PaperlibError(f"{self.run.directory} holds predictions, which certify nothing")

    @cached_property
    def certificate(self) -> Certificate:
        self.check_certification()
        return self.evidence.compute_certificate(self.options)

    @cached_property
    def labels(self) -> IntArray:
        return self.certificate.label if self.is_certification else self.evidence.predict_labels()

    @cached_property
    def metrics(self) -> CertificationMetrics:
        self.check_finished()
        if self.is_certification:
            metrics = CertificationMetrics.from_certificate(self.certificate, self.true_labels, self.norms)
            return replace(metrics, is_acr_understated=bool(self.target_radii))
        return CertificationMetrics.from_predictions(self.labels, self.true_labels)

    @property
    def caption(self) -> str:
        """The profile, data, model, n and image count behind the figures."""
        config = self.run.config
        metadata = self.run.metadata
        evidence = self.evidence
        source = DataSource.from_dict(config["data"])
        training_data = metadata["model"]["data"]
        training_note = ""
        if training_data not in (None, config["data"]):
            training_note = f", trained on {DataSource.from_dict(training_data)}"
        budget = "" if evidence.rule == FIXED_BUDGET else " at most (early stopping)"
        images = f"{len(self.true_labels):,}"
        if "first" in config:
            images = f"the first {config['first']:,} of {config['images']:,}"
        shape = ""
        if "shape" in metadata and not source.builtin_name:
            shape = f" at {' × '.join(map(str, metadata['shape']))}"
        profile = f"Profile {metadata['profile']}; " if metadata["profile"] else ""
        return (
            f"{profile}{images} {config['split']} images of {source}{shape}; "
            f"{metadata['model']['architecture']} network in {evidence.precision}{training_note}; "
            f"{' + '.join(str(component.noise) for component in evidence.components)}; "
            f"n = {config['n']:,}{budget}, α = {config['alpha']:g}.{self._format_notes()}"
        )

    def _format_notes(self) -> str:
        """Return the caption's sentences on the certificate options and on `target_radii`."""
        titles = {name: _OPTION_TITLES[name] for name in self.options.enabled_names}
        if self.options.box and not self.evidence.has_box_radii:
            titles["box"] += " (the worst case over images)"
        notes = f" With {', and '.join(titles.values())}." if titles else ""
        if self.target_radii:
            figures = "ACR is" if 0 in self.target_radii else "ACR and the accuracy are"
            notes += f" The {figures} understated, as is any other certified accuracy: {self.describe_targets()}."
        return notes
