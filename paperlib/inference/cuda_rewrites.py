"""Choosing the GPU's optimizations for a traced model: fused cuDNN layers, compilation and static batch sizes."""

import copy
import logging
from collections.abc import Callable

import torch
from torch import Tensor, fx, nn

from paperlib.errors import get_first_line
from paperlib.inference.checksums import propagate_nan
from paperlib.inference.cuda_layers import CudnnConv, StaticBatch
from paperlib.inference.graphs import (
    RELU,
    find_conv_chains,
    get_operation,
    infer_shapes,
    recompile_graph,
    replace_chain,
)

# Compiling takes about half a minute. A job that may make this many forward passes amortizes it.
COMPILE_MIN_PASSES = 10**9
_logger = logging.getLogger(__name__)


def accelerate_model(folded: fx.GraphModule, probe: Tensor, max_passes: int) -> nn.Module:
    """Return `folded` with static batch sizes, and with each further optimization that passes its check on `probe`."""
    probe = probe.contiguous(memory_format=torch.channels_last)

    def build_fused() -> nn.Module:
        fused = fx.GraphModule(folded, copy.deepcopy(folded.graph))
        _fuse_convolutions(fused, probe)
        return fused

    def build_compiled() -> Callable[[Tensor], Tensor]:
        return _compile_between_convolutions(build_fused())

    model: Callable[[Tensor], Tensor] = folded
    if probe.dtype.itemsize == 2:  # In wider types the convolutions dominate, and fusing gains little.
        model = _build_or_fall_back("fused cuDNN convolutions", build_fused, model, probe)
        if max_passes >= COMPILE_MIN_PASSES:
            # The compiler tunes its kernels for the first batch, so that one must be large.
            batch = torch.cat([probe] * max(1, 2**23 // probe.numel()))
            model = _build_or_fall_back("torch.compile", build_compiled, model, batch)
    return StaticBatch(model)


def _fuse_convolutions(traced: fx.GraphModule, probe: Tensor) -> None:
    """Replace each convolution, with the residual sum and ReLU that follow it, by one cuDNN layer."""
    shapes = infer_shapes(traced, probe)
    for chain in find_conv_chains(traced, shapes):
        if get_operation(traced, chain.next_node) in RELU:  # cuDNN has no fused kernel without it.
            layer = CudnnConv(chain.conv)
            replace_chain(traced, chain.list_nodes(has_activation=True), layer, chain.inputs, shapes)
    propagate_nan(traced)
    recompile_graph(traced)


def _compile_between_convolutions(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return `model` with the operations between its `CudnnConv` layers compiled into single kernels."""
    for layer in model.modules():
        if isinstance(layer, CudnnConv):
            layer.forward = torch.compiler.disable(layer.forward)  # type: ignore[method-assign]
    # Each intermediate value is rounded as in eager mode, so that compiling does not change the certified function.
    compiled = torch.compile(model, options={"emulate_precision_casts": True})

    def run_compiled(batch: Tensor) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(batch, 0)
        return compiled(batch)

    return run_compiled


def _build_or_fall_back(
    description: str,
    build: Callable[[], Callable[[Tensor], Tensor]],
    reference: Callable[[Tensor], Tensor],
    probe: Tensor,
) -> Callable[[Tensor], Tensor]:
    """Return `build()` if its logits on `probe` match `reference`'s. Otherwise log why, and return `reference`."""
    expected = reference(probe.clone()).double()
    # Rounding errors of the probe's dtype accumulate over the layers.
    tolerance = max(1e-4, 8 * torch.finfo(probe.dtype).eps) * expected.norm()
    try:
        candidate = build()
        error = (candidate(probe.clone()) - expected).norm()
        if error <= tolerance:
            return candidate
        reason = f"its logits differ by {error:.3g}, expected at most {tolerance:.3g}"
    except Exception as failure:  # A missing kernel or compiler fails in many ways.
        reason = get_first_line(failure)
    _logger.warning("Certifying without %s: %s", description, reason)
    return reference
