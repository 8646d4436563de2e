"""Reusing an `Evaluator` between jobs, for as long as the model is the same function.

A stale evaluator would certify another function than the user's, so any possible change invalidates it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from paperlib.inference.cuda_rewrites import COMPILE_MIN_PASSES
from paperlib.inference.devices import DeviceLike
from paperlib.inference.evaluator import Evaluator, enter_inference_context, set_evaluation_mode
from paperlib.models.functions import Model, convert_to_module
from paperlib.models.hashing import hash_weights
from paperlib.models.snapshot import Snapshot, take_snapshot
from paperlib.models.state import record_state

_SHORT_JOB_ROWS = 256  # Above this, `Evaluator.verify_state` adds under 2% to a job's rows.


class PreparedModel:
    """A user's model with its `Evaluator`, and the means to detect and undo changes. Use `PreparedModelCache`."""

    evaluator: Evaluator

    def __init__(self, source: Model, settings: tuple, max_passes: int) -> None:
        self.module = convert_to_module(source)
        self._source = source
        self._settings = settings
        self._max_passes = max_passes
        self._restore_state = record_state(self.module)
        self._layers = list(self.module.modules())
        self._user_modes = _get_modes(self._layers)
        self._evaluation_modes: list[bool] = []
        self._snapshot: Snapshot | None = None
        self._has_passed_verification = False
        self._is_verified_unchanged = False

    @cached_property
    def weights_hash(self) -> str:
        return hash_weights(self.module)

    def matches(self, source: Model, settings: tuple, max_passes: int) -> bool:
        """Return whether this was prepared for `source` with `settings`, and is compiled if `max_passes` needs it."""
        needs_compiling = self._max_passes < COMPILE_MIN_PASSES <= max_passes
        return source is self._source and settings == self._settings and not needs_compiling

    def is_current(self) -> bool:
        """Return whether the model has its first modes, and otherwise the state in which it was prepared."""
        if self._snapshot is None or _get_modes(self._layers) != self._user_modes:
            return False
        try:
            _set_modes(self._layers, self._evaluation_modes)
            return self._snapshot.is_current()
        finally:
            _set_modes(self._layers, self._user_modes)

    @contextmanager
    def run_first_job(self, inputs: Tensor, precision: str | None, device: DeviceLike) -> Iterator[None]:
        """Create the evaluator, and restore the model's state on exit."""
        try:
            set_evaluation_mode(self.module)
            self._evaluation_modes = _get_modes(self._layers)
            self._snapshot = take_snapshot(self.module)
            self.evaluator = Evaluator(self.module, inputs, precision, device, self._max_passes)
            yield
        finally:
            self._restore_state()

    @contextmanager
    def run_later_job(self, inputs: Tensor) -> Iterator[bool]:
        """Yield whether the evaluator is ready for `inputs`, and restore the model's state on exit.

        Code other than torch's and paperlib's may read state that no snapshot lists, such as a C library's, or mix
        the rows of some batches only. So such a model is probed first, and spot-checked in each job.
        """
        assert self._snapshot is not None
        self._is_verified_unchanged = False
        try:
            _set_modes(self._layers, self._evaluation_modes)
            self.evaluator.start_job(inputs, spot_check=self._snapshot.has_external_code)
            yield not self._snapshot.has_external_code or self.evaluator.has_same_probe_logits()
        finally:
            if self._is_verified_unchanged or self._snapshot.is_current():
                _set_modes(self._layers, self._user_modes)
            else:
                self._restore_state()

    def verify_state(self) -> None:
        """Raise if running the model has changed its logits. Call it after a job's last forward pass.

        Once one job has passed, comparing the snapshot replaces this check's forward pass, unless a copy of the model
        is evaluated, or the job is long and the model has external code.
        """
        if self._has_passed_verification and self._snapshot and self.evaluator.reference_model is self.module:
            is_snapshot_enough = self.evaluator.job_row_count < _SHORT_JOB_ROWS or not self._snapshot.has_external_code
            self._is_verified_unchanged = is_snapshot_enough and self._snapshot.is_current()
        if not self._is_verified_unchanged:
            self.evaluator.verify_state()
            self._has_passed_verification |= self.evaluator.job_row_count > 0


class PreparedModelCache:
    """The prepared model of the last successful job. A deep copy or a pickle of the cache is empty."""

    def __init__(self) -> None:
        self._prepared: PreparedModel | None = None

    def __reduce__(self) -> tuple:
        return type(self), ()

    def clear(self) -> None:
        self._prepared = None

    @contextmanager
    def open(
        self, model: Model, inputs: Tensor, precision: str | None, device: DeviceLike, max_passes: int = 0
    ) -> Iterator[PreparedModel]:
        """Yield `model` prepared for one job. `create_evaluator` describes the arguments and the context."""
        settings = (inputs.shape[1:], inputs.dtype, inputs.device, precision, device, *_get_torch_settings())
        prepared = self._prepared
        self._prepared = None  # A nested job must not share it, and a failed one must not leave it.
        with enter_inference_context():
            if prepared and prepared.matches(model, settings, max_passes) and prepared.is_current():
                with prepared.run_later_job(inputs) as is_ready:
                    if is_ready:
                        yield prepared
                        self._prepared = prepared
                        return
            del prepared  # Its copies of the weights can be freed before new ones are made.
            prepared = PreparedModel(model, settings, max_passes)
            with prepared.run_first_job(inputs, precision, device):
                yield prepared
            if prepared.is_current():  # It is not if `eval` does more than set the modes.
                self._prepared = prepared


def _get_torch_settings() -> tuple:
    """Return the settings of the process and the thread that an evaluator depends on."""
    return (
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.overrides._get_current_function_mode_stack(),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        torch.cuda.current_device() if torch.cuda.is_initialized() else 0,
    )


def _get_modes(layers: list[nn.Module]) -> list[bool]:
    return [layer.training for layer in layers]


def _set_modes(layers: list[nn.Module], modes: list[bool]) -> None:
    for layer, training in zip(layers, modes, strict=True):
        vars(layer)["training"] = training  # `Module.__setattr__` would add milliseconds for a deep network.
