"""Options that compute stronger certificates from the same vote counts."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

from numpy.typing import ArrayLike

from paperlib.smoothing.box_constraint import compute_max_displacements
from paperlib.utils.typing import FloatArray
from paperlib.utils.validation import check_bool


@dataclass(frozen=True, eq=False)
class CertificateOptions:
    """How radii are computed from vote counts. `SmoothedClassifier.certify` describes each option."""

    two_class: bool = False
    box: bool = False
    exact_l2: bool = False
    # For `box`: the maximum displacement [inputs, dim] of each coordinate. None means 1, the worst case.
    caps: FloatArray | None = field(default=None, repr=False)

    @property
    def enabled_names(self) -> list[str]:
        """The names of the options that are set. They are stored and must not change."""
        return [name for name in ("two_class", "box", "exact_l2") if getattr(self, name)]

    @classmethod
    def from_names(cls, names: Collection[str]) -> Self:
        """Return the options whose `enabled_names` are `names`."""
        return cls("two_class" in names, "box" in names, "exact_l2" in names)

    @classmethod
    def create(cls, two_class: bool, box: bool, exact_l2: bool, inputs: ArrayLike | None = None) -> Self:
        """Validate the options. With `box`, derive `caps` from `inputs`, which must be in [0, 1]."""
        caps = compute_max_displacements(inputs) if check_bool("box", box) and inputs is not None else None
        return cls(check_bool("two_class", two_class), bool(box), check_bool("exact_l2", exact_l2), caps)
