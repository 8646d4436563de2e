"""An external model's logits on fixed inputs. They show changes that its hash misses, such as in a file it reads."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from paperlib.inference.evaluator import compute_probe_logits
from paperlib.models.outputs import get_model_dtype
from paperlib.models.wrappers import ExternalModel, NormalizedModel

_MAX_LOGIT = 1e30  # JSON has no infinity.


@dataclass(frozen=True)
class ProbeLogits:
    """Flattened logits with tolerances. `values` is empty for a `Network`, which its hash fully determines."""

    values: list[float]
    relative_tolerance: float = 0.0
    absolute_tolerance: float = 0.0

    @classmethod
    def compute(cls, model: NormalizedModel, shape: tuple[int, ...]) -> Self:
        if not isinstance(model, ExternalModel):
            return cls([])
        logits = compute_probe_logits(model, shape).double().nan_to_num(0).clamp(-_MAX_LOGIT, _MAX_LOGIT)
        tolerance = 1e-4 if get_model_dtype(model).itemsize >= 4 else 0.02
        # The scale is the typical range of a class's logit over the inputs, so one extreme class cannot widen it.
        scale = float((logits.amax(0) - logits.amin(0)).median())
        return cls(logits.flatten().tolist(), tolerance, tolerance * scale)

    def matches(self, stored_values: list[float] | None) -> bool:
        """Return whether `stored_values` are absent, or equal these up to the rounding of another machine."""
        if not stored_values:
            return True
        if len(stored_values) != len(self.values):
            return False
        return np.allclose(stored_values, self.values, self.relative_tolerance, self.absolute_tolerance)
