"""Rewrite a network to compute the same function with less arithmetic and memory traffic."""

import logging

import torch
from torch import Tensor, fx, nn

from paperlib.inference import cpu_rewrites, cuda_rewrites, rewrites, winograd
from paperlib.inference.checksums import propagate_nan
from paperlib.inference.devices import has_onednn_kernels
from paperlib.inference.graphs import (
    LINEAR,
    ShapeRecorder,
    Shapes,
    find_conv_chains,
    find_nodes,
    infer_shapes,
    recompile_graph,
)
from paperlib.inference.model_checks import find_mismatches
from paperlib.inference.recording import record_calls
from paperlib.inference.tracing import GuardedModel, check_branch, trace_model
from paperlib.models.outputs import compute_logits, get_model_dtype
from paperlib.models.state import cast_module, copy_module

_logger = logging.getLogger(__name__)
_MAX_ROUNDING_ERROR_RATIO = 8
_MAX_SMALL_INPUT_SIZE = 3 * 64 * 64  # Values in one input. Larger inputs are fastest in batches of a few.


def select_layout(model: nn.Module, probe: Tensor) -> torch.memory_format:
    """Return the memory format of the batches for a fused `model`: channels-last if it convolves images."""
    is_convolutional = probe.ndim == 4 and any(isinstance(layer, nn.Conv2d) for layer in model.modules())
    return torch.channels_last if is_convolutional else torch.contiguous_format


def fuse_model(model: nn.Module, probe: Tensor, dtype: torch.dtype, max_passes: int = 0) -> nn.Module | None:
    """Return a faster copy of `model` in `dtype`, or None if one cannot be made safely or no rewrite applies.

    `model` must be in evaluation mode, and the copy takes batches in the format from `select_layout`. The rewrite is
    made and checked in float32 or better, so each weight is rounded once. `max_passes` bounds the job's forward
    passes, and decides whether to compile for a GPU.
    """
    if not any(isinstance(layer, (nn.Conv1d, nn.Conv2d, *LINEAR)) for layer in model.modules()):
        return None
    if any(map(_is_patched, model.modules())):
        _logger.debug("Skipping fusion: a layer has a forward hook, or replaces forward or __call__")
        return None
    try:
        return _build_fused_model(model, probe, dtype, max_passes)
    except Exception:
        # Tracing runs the user's code, which may raise any exception. So may a change in torch's private kernels.
        _logger.debug("Skipping fusion: tracing or rewriting the model failed", exc_info=True)
        return None


def _build_fused_model(model: nn.Module, probe: Tensor, dtype: torch.dtype, max_passes: int) -> nn.Module | None:
    layout = select_layout(model, probe)
    probe = probe.to(torch.float64 if torch.float64 in (dtype, probe.dtype) else torch.float32)
    reference = model if get_model_dtype(model) == probe.dtype else _copy_in_dtype(model, probe.dtype)
    recording = record_calls(reference, probe)
    if recording.layout_dependence:
        _logger.debug("Skipping fusion: the model may depend on the memory layout: %s", recording.layout_dependence)
        return None
    traced = trace_model(_copy_in_dtype(model, probe.dtype), probe)
    shape_recorder = ShapeRecorder(traced)
    if not record_calls(shape_recorder.run, probe).has_same_calls(recording):
        # Tracing passes proxies, for which a type check or an exception handler can take another branch.
        _logger.debug("Skipping fusion: the traced graph makes other torch calls than the model")
        return None
    shapes = shape_recorder.shapes
    if _should_replace_layers(probe, dtype) and find_nodes(traced, (nn.TransformerEncoder, nn.TransformerEncoderLayer)):
        traced = trace_model(_copy_in_dtype(model, probe.dtype), probe, expand_attention=True)
        shapes = infer_shapes(traced, probe)
    original_code = traced.code
    _rewrite_graph(traced, shapes, probe, layout, dtype)
    if layout != torch.channels_last and traced.code == original_code:
        _logger.debug("Skipping fusion: no rewrite applies to the model")
        return None
    actual = compute_logits(traced, probe.clone(memory_format=layout))
    if not _match_up_to_rounding(actual, recording.logits, reference, probe):
        _logger.debug("Skipping fusion: the fused logits differ from the model's on the probe inputs")
        return None
    fused = cast_module(traced, dtype)
    if probe.is_cuda and layout == torch.channels_last:
        with torch.autocast("cuda", dtype, enabled=dtype.itemsize == 2):  # As the evaluator will call it.
            fused = cuda_rewrites.accelerate_model(traced, probe.to(dtype), max_passes)
    return GuardedModel(fused, _copy_in_dtype(model, dtype)) if find_nodes(traced, (check_branch,)) else fused


def _match_up_to_rounding(actual: Tensor, expected: Tensor, model: nn.Module, probe: Tensor) -> bool:
    """Return whether `actual` equals `expected`, the logits of `model` on `probe`, up to rounding.

    A deep network can amplify rounding errors on a probe input that is far from its data. So a row also matches if
    its error is comparable with the model's own error against float64.
    """
    if actual.shape != expected.shape:
        return False
    mismatch_mask = find_mismatches(actual, expected)
    if not mismatch_mask.any():
        return True
    exact = compute_logits(_copy_in_dtype(model, torch.float64), probe.to(torch.float64, copy=True))
    tolerances = _MAX_ROUNDING_ERROR_RATIO * (expected - exact).nan_to_num(0, 0, 0).abs().amax(1)
    return bool(((actual - expected).abs().amax(1) <= tolerances).cpu()[mismatch_mask].all())


def _copy_in_dtype(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return a copy whose weights share the original's memory until a rewrite replaces them. None writes in place."""
    return cast_module(copy_module(model, share_weights=True), dtype)


def _should_replace_layers(probe: Tensor, dtype: torch.dtype) -> bool:
    # The layers that replace torch's own were measured on a CPU, and in 16 bits they would round more often.
    return probe.is_cpu and dtype.itemsize > 2


def _rewrite_graph(
    traced: fx.GraphModule, shapes: Shapes, probe: Tensor, layout: torch.memory_format, dtype: torch.dtype
) -> None:
    """Apply each rewrite that suits a job in `dtype` on the device of `probe`."""
    if layout == torch.channels_last:
        traced.to(memory_format=layout)
    rewrites.simplify_graph(traced, shapes)
    if _should_replace_layers(probe, dtype):
        cpu_rewrites.replace_slow_layers(traced, shapes)
    if probe.is_cpu and probe.dtype == torch.float32 and _onednn_supports(torch.float32):
        _fuse_onednn_convolutions(traced, shapes, dtype, has_large_batches=probe[0].numel() <= _MAX_SMALL_INPUT_SIZE)
    recompile_graph(traced)


def _fuse_onednn_convolutions(
    traced: fx.GraphModule, shapes: Shapes, dtype: torch.dtype, has_large_batches: bool
) -> None:
    upcast = not _onednn_supports(dtype)
    is_avx2 = winograd.is_supported(torch.device("cpu"), torch.float32 if upcast else dtype)
    options = cpu_rewrites.KernelOptions(is_avx2, has_large_batches, upcast)
    for chain in find_conv_chains(traced, shapes):
        cpu_rewrites.fuse_convolution(traced, chain, shapes, options)
    cpu_rewrites.restore_channels_last(traced)
    propagate_nan(traced)


def _is_patched(layer: nn.Module) -> bool:
    """Return whether calling `layer` does more than its class's `forward`, which is all that tracing sees."""
    global_hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    hooks = layer._forward_hooks or layer._forward_pre_hooks or global_hooks
    return bool(hooks) or "forward" in vars(layer) or type(layer).__call__ is not nn.Module.__call__


def _onednn_supports(dtype: torch.dtype) -> bool:
    return bool(torch.backends.mkldnn.enabled) and has_onednn_kernels(dtype)
