"""Checks on a job's own noisy batches that the function being certified is the user's function of one row."""

from collections.abc import Callable

import torch
from torch import Tensor

from paperlib.errors import PaperlibError
from paperlib.inference.model_checks import NONDETERMINISTIC_MESSAGE, find_mismatches

Forward = Callable[[Tensor], Tensor]

_SAMPLE_ROWS = 16
_BASELINE_ROWS = 4
_ROWS_PER_SPOT_CHECKED_ROW = 64
_MAX_CHECK_INTERVAL = 2048  # Batches. A check costs at most as much as 20 of them.
_PERTURBATION_COUNT = 8


def _get_next_check_index(batch_count: int) -> int:
    return min(8 * batch_count, batch_count + _MAX_CHECK_INTERVAL)


class Verifier:
    """Compares rows of a batch with the same rows evaluated singly by `reference`, at a machine epsilon of `eps`.

    Kernels for different batch sizes round differently, and a discontinuous layer can amplify that without bound.
    So a mismatch counts only if it exceeds the model's measured sensitivity to rounding, and recurs near that row.
    """

    def __init__(self, reference: Forward, eps: float) -> None:
        self._reference = reference
        self._eps = eps
        self._generator = torch.Generator().manual_seed(0)
        self._batch_count = 0
        self._next_check_index = 1
        self._max_checked_size = 0
        self._baseline: tuple[Tensor, Tensor] | None = None
        self.restart_spot_checks()

    def restart_spot_checks(self) -> None:
        """Count batches from 1 for a new job's spot checks. The schedule of full checks continues."""
        self._job_batch_count = 0
        self._next_spot_check_index = 1

    def verify_batch(self, forward: Forward, batch: Tensor, logits: Tensor) -> bool:
        """Return whether `logits`, which are `forward(batch)`, match the reference.

        Batches 1, 8, 64, 512 and then every 2048th are checked: in full if counted over all jobs, and by a spot check
        if counted within this job. The others pass, and the host does not wait for them.
        """
        self._batch_count += 1
        self._job_batch_count += 1
        is_spot_check_due = self._job_batch_count >= self._next_spot_check_index
        if is_spot_check_due:
            self._next_spot_check_index = _get_next_check_index(self._job_batch_count)
        if self._batch_count < self._next_check_index and (not is_spot_check_due or self._spot_check(batch, logits)):
            return True
        indices = torch.linspace(0, len(batch) - 1, min(len(batch), _SAMPLE_ROWS), device="cpu").long()
        actual = logits[indices]
        self.verify_state()
        if self._baseline is None:
            rows = batch[indices[:_BASELINE_ROWS]]
            self._baseline = rows, self._reference(rows).clone()
        expected = self._evaluate_singly(batch[indices])
        mismatch_mask = find_mismatches(actual, expected, self._eps)
        if mismatch_mask.any():
            self._check_repeatable(forward(batch)[indices], actual)
            self._check_repeatable(self._evaluate_singly(batch[indices]), expected)
            if self._is_mismatch_persistent(forward, batch, indices, mismatch_mask):
                return False
        self._next_check_index = _get_next_check_index(self._batch_count)
        self._max_checked_size = max(self._max_checked_size, len(batch))
        return True

    def verify_state(self) -> None:
        """Raise unless the reference still gives its first logits for rows of the first batch."""
        if self._baseline is not None:
            rows, logits = self._baseline
            self._check_repeatable(self._reference(rows), logits)

    def _spot_check(self, batch: Tensor, logits: Tensor) -> bool:
        """Return whether a few rows match in one pass of the reference, and as large a batch has had a full check."""
        if self._baseline is None or len(batch) > self._max_checked_size:
            return False
        row_count = min(max(1, len(batch) // _ROWS_PER_SPOT_CHECKED_ROW), _SAMPLE_ROWS)
        indices = torch.linspace(len(batch) - 1, 0, row_count, device="cpu").long()
        scale = self._baseline[1].cpu().double()  # The tolerance depends on the variation between rows.
        actual = torch.cat([logits[indices].cpu().double(), scale])
        expected = torch.cat([self._reference(batch[indices]).cpu().double(), scale])
        return not find_mismatches(actual, expected, self._eps).any()

    def _is_mismatch_persistent(self, forward: Forward, batch: Tensor, indices: Tensor, mismatch_mask: Tensor) -> bool:
        """Return whether a row in `mismatch_mask` mismatches at each of several nearby points, which a tie does not."""
        for _ in range(_PERTURBATION_COUNT):
            rows = self._perturb(batch[indices], max(1e-3, 4 * self._eps))
            perturbed = batch.clone()
            perturbed[indices] = rows
            expected = self._evaluate_singly(rows)
            changes = self._evaluate_singly(self._perturb(rows, max(1e-5, self._eps))).cpu().double() - expected.cpu()
            sensitivity = float(changes.nan_to_num(0, 0, 0).abs().amax(1).quantile(0.75))
            mismatch_mask = mismatch_mask & find_mismatches(
                forward(perturbed)[indices], expected, self._eps, 4 * sensitivity
            )
            if not mismatch_mask.any():
                return False
        return True

    def _perturb(self, rows: Tensor, relative_std: float) -> Tensor:
        noise = torch.randn(rows.shape, generator=self._generator, dtype=rows.dtype, device="cpu")
        return rows * (1 + relative_std * noise).to(rows.device)

    def _evaluate_singly(self, rows: Tensor) -> Tensor:
        return torch.cat([self._reference(row).clone() for row in rows.split(1)])

    def _check_repeatable(self, actual: Tensor, expected: Tensor) -> None:
        if find_mismatches(actual, expected, self._eps).any():
            raise PaperlibError(NONDETERMINISTIC_MESSAGE)
