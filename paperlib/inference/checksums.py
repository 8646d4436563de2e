"""Keeping NaN visible in a fused model, whose kernels' activations map it to 0."""

import operator

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from paperlib.inference import cpu_layers, cuda_layers, winograd
from paperlib.inference.graphs import ADD, LINEAR, MAX_POOL, RELU, get_operation
from paperlib.inference.tracing import check_branch
from paperlib.models.outputs import extract_logits

_NAN_DROPPING_LAYERS = (*cpu_layers.FUSED_CONVOLUTIONS, cpu_layers.UpcastConv, cuda_layers.CudnnConv)
# Operations that give finite values for finite arguments, unless they overflow.
_FINITE_OPERATIONS = {
    *(*ADD, *LINEAR, *MAX_POOL, *RELU, *cpu_layers.ACTIVATIONS),
    *(check_branch, getattr, len, operator.getitem, operator.mul, operator.sub),
    *(torch.addcmul, torch.cat, torch.flatten, F.adaptive_avg_pool2d, F.avg_pool2d),
    *("contiguous", "flatten", "flip", "mean", "reshape", "sigmoid", "size", "view"),
    *(nn.AdaptiveAvgPool2d, nn.AvgPool2d, nn.BatchNorm2d, nn.Conv2d, nn.Flatten, nn.GELU, nn.Hardsigmoid, nn.Sigmoid),
    *(cpu_layers.ResidualLinear, cpu_layers.ScaleShift, cpu_layers.SeparableMaxPool, winograd.StripConv),
}


def propagate_nan(traced: fx.GraphModule) -> None:
    """Make every logit NaN if an argument of a fused kernel is not finite."""
    graph = traced.graph
    finite_nodes: set[fx.Node] = set()
    checksums = []
    for node in list(graph.nodes):
        operation = get_operation(traced, node)
        unchecked = [argument for argument in node.all_input_nodes if argument not in finite_nodes]
        if operation in _NAN_DROPPING_LAYERS:
            with graph.inserting_before(node):
                checksums += [graph.call_function(_compute_checksum, (argument,)) for argument in unchecked]
            finite_nodes.update([node, *unchecked])
        elif operation is not None and operation not in _FINITE_OPERATIONS:
            finite_nodes.clear()  # It may also write in place.
        elif not unchecked:
            finite_nodes.add(node)
    if checksums:
        output = graph.output_node()
        with graph.inserting_before(output):
            output.args = (graph.call_function(_add_checksums, (*output.args, checksums)),)


def _compute_checksum(x: Tensor) -> Tensor:
    """Return 0 if `x` is finite, and otherwise NaN."""
    return 0 * x.sum(dtype=torch.float32 if x.dtype == torch.float16 else None)


def _add_checksums(output: object, checksums: list[Tensor]) -> Tensor:
    return sum(checksums, extract_logits(output))
