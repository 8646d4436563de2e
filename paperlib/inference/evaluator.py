"""A user's model as a fast, deterministic function from a batch of inputs to class labels."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from paperlib.errors import PaperlibError, get_first_line
from paperlib.inference.batching import BatchSizeTuner
from paperlib.inference.devices import (
    DTYPES,
    DeviceLike,
    configure_allocator,
    force_ieee_float32,
    get_widest_dtype,
    resolve_device,
    resolve_precision,
)
from paperlib.inference.fusion import fuse_model, select_layout
from paperlib.inference.model_checks import (
    BATCH_DEPENDENT_MESSAGE,
    are_logits_close,
    create_probe_inputs,
    validate_model,
)
from paperlib.inference.recording import record_calls
from paperlib.inference.verification import Verifier
from paperlib.models.outputs import compute_logits, get_model_dtype, is_pooled_output
from paperlib.models.state import cast_module, copy_module, preserve_state
from paperlib.models.wrappers import ExternalModel, NormalizedModel


class OptimizationError(PaperlibError):
    """The fused or channels-last model failed a check. Its labels are invalid, and the plain model replaces it."""


@contextmanager
def create_evaluator(
    model: nn.Module, inputs: Tensor, precision: str | None, device: DeviceLike, max_passes: int = 0
) -> Iterator["Evaluator"]:
    """Yield an `Evaluator` for `model` in evaluation mode, and restore the model's state on exit.

    Args:
        model: A classifier or an encoder.
        inputs: A batch with the job's input shape.
        precision: A key of `DTYPES`, "auto", or None for the model's own.
        device: None selects the model's device, or that of `inputs` if the model is on the CPU.
        max_passes: An upper bound on the job's forward passes, which decides whether to compile for a GPU.
    """
    with enter_inference_context(), preserve_state(model):
        set_evaluation_mode(model)
        yield Evaluator(model, inputs, precision, device, max_passes)


@contextmanager
def enter_inference_context() -> Iterator[None]:
    """Disable gradients and reduced float32 precision, as an `Evaluator` requires."""
    configure_allocator()
    with force_ieee_float32(), torch.no_grad():
        yield


def set_evaluation_mode(model: nn.Module) -> None:
    with suppress(NotImplementedError):  # An exported program's mode is fixed, and `validate_model` checks the result.
        model.eval()


def compute_probe_logits(model: NormalizedModel, shape: tuple[int, ...]) -> Tensor:
    """Return the model's logits on three fixed CPU inputs, or raise PaperlibError if it cannot take `shape`."""
    model.check_inputs(torch.zeros(1, *shape))
    with torch.no_grad():
        return validate_model(model.eval(), create_probe_inputs(shape).to(get_model_dtype(model)))


def _check_inputs(model: nn.Module, inputs: Tensor) -> None:
    if isinstance(model, NormalizedModel):
        model.check_inputs(inputs)


def _is_encoder(model: nn.Module, probe: Tensor) -> bool:
    """Return whether `model` is known to return features instead of logits."""
    if isinstance(model, NormalizedModel) and "loss" in model.card:
        return {"temperature", "passes", "crop"} <= set(model.card["loss"])  # The settings of a contrastive loss.
    body = model.body if isinstance(model, ExternalModel) else model
    call = model.call_body if isinstance(model, ExternalModel) else model
    return getattr(body, "num_classes", None) == 0 or is_pooled_output(call(probe.clone()))


class Evaluator:
    """Computes labels with an optimized model, and verifies them on the job's batches. Use `create_evaluator`."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Tensor,
        precision: str | None,
        device: DeviceLike,
        max_passes: int,
    ) -> None:
        _check_inputs(model, inputs)
        tensors = itertools.chain(model.parameters(), model.buffers())
        # A model without floating-point tensors takes its dtype and device from the inputs.
        weight = next((tensor for tensor in tensors if tensor.is_floating_point()), inputs)
        self.device = resolve_device(device or (inputs if weight.is_cpu else weight).device)
        model_dtype = get_widest_dtype(self.device, weight.dtype) if weight is inputs else weight.dtype
        if precision is None:
            precision = {dtype: name for name, dtype in DTYPES.items()}.get(model_dtype, str(model_dtype))
        self.precision = resolve_precision(precision, self.device)
        self.dtype = DTYPES[self.precision]

        model_dtype = get_widest_dtype(self.device, model_dtype)
        probe = create_probe_inputs(tuple(inputs.shape[1:])).to(self.device, model_dtype)
        if weight is not inputs and weight.device != probe.device:
            model = copy_module(model)
            model = (model if weight.dtype == model_dtype else cast_module(model, model_dtype)).to(self.device)
        self.probe_logits = validate_model(model, probe)
        self.class_count = self.probe_logits.shape[1]
        self.is_encoder = _is_encoder(model, probe)
        self._original_model = model
        self._probe = probe
        self._all_finite = torch.ones((), dtype=torch.bool, device=self.device)
        self._tuners: dict[tuple[int, int | None], BatchSizeTuner] = {}

        fused = fuse_model(model, probe, self.dtype, max_passes)
        self.layout = select_layout(model, probe)
        if self.layout == torch.channels_last and not fused and not self._supports_channels_last():
            self.layout = torch.contiguous_format
        self._is_optimized = bool(fused) or self.layout == torch.channels_last
        self.job_row_count = 0
        self.reference_model = model  # What the verifier calls.
        self._min_rows = 1
        try:
            self._row_logits = self._call_original_model(probe[:1]).clone()
        except Exception:  # Such as after a squeeze(), which drops a batch axis of length 1.
            self._min_rows = 2
            self._row_logits = self._call_original_model(probe[:1]).clone()
        if fused:
            self._model = fused
            eps = max(torch.finfo(self.dtype).eps, torch.finfo(model_dtype).eps)
            self._verifier = Verifier(self._call_original_model, eps)
        else:
            self._use_plain_model()

    def has_same_probe_logits(self) -> bool:
        """Return whether the user's module gives exactly its first logits for one fixed input."""
        try:
            logits = self._call_original_model(self._probe[:1])
        except Exception:  # A new evaluator reports the cause.
            return False
        return logits.dtype == self._row_logits.dtype and torch.equal(logits, self._row_logits)

    def start_job(self, inputs: Tensor, spot_check: bool) -> None:
        """Check the `inputs` of a further job. With `spot_check`, its first batch is verified too."""
        _check_inputs(self._original_model, inputs)
        self.job_row_count = 0
        if spot_check:
            self._verifier.restart_spot_checks()

    def get_tuner(self, input_bytes: int, fixed_size: int | None) -> BatchSizeTuner:
        """Return the tuner for inputs of `input_bytes` each. Its measurements last as long as this evaluator."""
        if (input_bytes, fixed_size) not in self._tuners:
            self._tuners[input_bytes, fixed_size] = BatchSizeTuner(input_bytes, self.device, fixed_size)
        return self._tuners[input_bytes, fixed_size]

    def compute_logits(self, batch: Tensor) -> Tensor:
        """Return unverified logits of shape [batch, class_count]."""
        return self._forward(self._model, self.dtype, self.layout, batch)

    def predict_labels(self, batch: Tensor) -> Tensor:
        """Return each input's top class, on the device. Only a batch that is verified synchronizes with the host."""
        logits = self.compute_logits(batch)
        self.job_row_count += len(batch)
        top_logits, labels = logits.max(1)
        self._all_finite &= top_logits.isfinite().all()
        if not self._verifier.verify_batch(self.compute_logits, batch, logits):
            self._reject(BATCH_DEPENDENT_MESSAGE)
        return labels

    def check_outputs_finite(self) -> None:
        """Raise if a top logit was not finite. Call it before using labels: NaN's argmax looks like a valid vote."""
        if not self._all_finite:
            self._reject(f"the model's output is NaN or infinite on some noisy inputs, in {self.precision}")

    def verify_state(self) -> None:
        """Raise if the model's logits on the first batch have changed. Call it at the end of a job."""
        self._verifier.verify_state()

    def _supports_channels_last(self) -> bool:
        try:
            recording = record_calls(self._original_model, self._probe.clone(memory_format=torch.channels_last))
        except Exception:  # Such as from view(), or from an assertion that a tensor is contiguous.
            return False
        return not recording.layout_dependence and are_logits_close(recording.logits, self.probe_logits)

    def _use_plain_model(self) -> None:
        """Evaluate the user's module without fusion, or a copy of it if the precision differs."""
        is_model_precision = self.dtype == self._probe.dtype
        self._model = (
            self._original_model if is_model_precision else cast_module(copy_module(self._original_model), self.dtype)
        )
        self.reference_model = self._model
        reference = partial(self._forward, self._model, self.dtype, torch.contiguous_format)
        self._verifier = Verifier(reference, torch.finfo(self.dtype).eps)
        try:
            reference(self._probe)
        except RuntimeError as error:
            raise PaperlibError(f"the model fails in {self.precision}: {get_first_line(error)}") from error

    def _call_original_model(self, batch: Tensor) -> Tensor:
        """Return the logits of the user's module in its own precision, for `batch` rounded to the job's."""
        return self._forward(self._original_model, self._probe.dtype, torch.contiguous_format, batch.to(self.dtype))

    def _forward(self, model: nn.Module, dtype: torch.dtype, layout: torch.memory_format, batch: Tensor) -> Tensor:
        if len(batch) < self._min_rows:
            return self._forward(model, dtype, layout, torch.cat([batch, batch]))[:1]
        # Autocast reconciles constants that the model keeps in float32 with its lowered weights.
        is_lowered = dtype != self._probe.dtype and dtype.itemsize == 2
        with torch.autocast(self.device.type, dtype if is_lowered else None, enabled=is_lowered):
            # A copy, since a model may write to its input, and a batch that ran out of memory is tried again.
            logits = compute_logits(model, batch.to(dtype, copy=True, memory_format=layout))
            return logits.reshape(len(batch), self.class_count)

    def _reject(self, reason: str) -> None:
        """Raise `reason` as an error. If an optimization may be the cause, disable it for later batches."""
        if not self._is_optimized:
            raise PaperlibError(reason)
        self._is_optimized = False
        self.layout = torch.contiguous_format
        self._use_plain_model()
        self._all_finite.fill_(True)
        self._tuners.clear()
        raise OptimizationError(f"the optimized model failed a check: {reason}")
