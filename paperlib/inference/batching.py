"""Choosing a batch size by timing the job's own batches, so that tuning wastes no forward pass."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from paperlib.inference.devices import is_out_of_memory

MAX_BATCH_BYTES = 2**26  # Of inputs in one batch.
SEARCH_INTERVAL_SECONDS = 60.0  # Searches repeat, so that a load spike during one does not slow a long job.
_TRIAL_COUNT = 3  # The first batch of a new size includes setup time, so the fastest trial counts.
_MIN_SPEEDUP = 1.03
_MIN_PLATEAU_RATIO = 0.9  # A size that reaches this fraction of the best rate gets one more doubling.
_LONG_BATCH_SECONDS = 0.2  # Such a batch amortizes its overheads, and one trial after the first times it well.


class BatchSizeTuner:
    """Doubles the batch size while that raises throughput, then keeps the best size.

    While batches are short, it passes over one plateau. On a CPU throughput falls once activations outgrow the cache,
    which also bounds memory.
    """

    def __init__(self, input_bytes: int, device: torch.device, fixed_size: int | None = None) -> None:
        # A GPU is bound by kernel launches unless its batches are large, and a power of two needs no padding there.
        initial_bytes = {"cpu": 2**18, "cuda": 2 * MAX_BATCH_BYTES}.get(device.type, 2**22)
        self._max_size = fixed_size or max(1, min(max(initial_bytes, MAX_BATCH_BYTES) // input_bytes, 2**16))
        self.size = fixed_size or max(1, min(2 ** (initial_bytes // input_bytes).bit_length() // 2, self._max_size))
        self.rate = 0.0  # Inputs per second, once measured.
        self._device = device
        self._is_fixed = bool(fixed_size)
        self._next_search_time = 0.0  # It is 0 during a search.
        self._best_size = self.size
        self._best_rate = 0.0
        self._durations: list[float] = []

    def run(self, function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """Return `function(batch)`, splitting the batch if the device runs out of memory."""
        if self._next_search_time and time.monotonic() >= self._next_search_time:
            self._next_search_time = 0.0
            if not self._is_fixed:  # From the best size itself, timing noise could only ever raise it.
                self.size = max(1, self.size // 2)
        if len(batch) > self.size:
            return torch.cat([self.run(function, chunk) for chunk in batch.split(self.size)])
        is_timed = len(batch) == self.size and not self._next_search_time
        try:
            start_time = self._read_clock() if is_timed else 0.0
            result = function(batch)
        except (RuntimeError, MemoryError) as error:
            if len(batch) == 1 or not is_out_of_memory(error):
                raise
        else:
            if is_timed:
                self._record_duration(self._read_clock() - start_time)
            return result
        # Outside the handler, the failed attempt's activations have been freed.
        self.size = len(batch) // 2
        self._best_size = self.size
        self._max_size = self.size
        self._durations = []
        return self.run(function, batch)

    def _read_clock(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    def _record_duration(self, seconds: float) -> None:
        self._durations.append(seconds)
        is_long = min(self._durations) >= _LONG_BATCH_SECONDS
        if len(self._durations) < (2 if is_long else _TRIAL_COUNT):
            return
        self.rate = self.size / min(self._durations)
        self._durations = []
        if self.rate > self._best_rate * _MIN_SPEEDUP:
            self._best_size = self.size
            self._best_rate = self.rate
        is_plateau = self.size == 2 * self._best_size and self.rate >= _MIN_PLATEAU_RATIO * self._best_rate
        is_promising = self.size == self._best_size or (is_plateau and not is_long)
        if is_promising and 2 * self.size <= self._max_size:
            self.size *= 2
        else:
            self.size = self._best_size
            self._best_rate = 0.0
            self._next_search_time = time.monotonic() + SEARCH_INTERVAL_SECONDS
