"""Choosing the CPU's layers for a traced model.

Every choice depends only on shapes, never on timing, so a model is always the same function on one machine.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.nn.modules.utils import _pair

from paperlib.inference import cpu_layers, winograd
from paperlib.inference.cpu_layers import ACTIVATIONS, VECTOR_LENGTH
from paperlib.inference.graphs import (
    LINEAR,
    MAX_POOL,
    RELU,
    ConvChain,
    Shapes,
    find_nodes,
    find_residual,
    get_layer,
    get_operation,
    is_pointwise,
    replace_chain,
)

_MAX_HWNC_PIXELS = 16 * 16  # A larger feature map fills the registers along its rows.
_MAX_POINTWISE_PIXELS = 7 * 7  # Likewise for a 1 × 1 filter, whose kernel runs across rows.
_MAX_NARROW_COST_RATIO = 1.25  # Full registers make up for this many times the multiplications.
_HWNC_PRODUCERS = (winograd.StripConv, cpu_layers.BatchAxisConv, cpu_layers.StemConv)
_HWNC_CONSUMERS = (winograd.StripConv, *cpu_layers.FUSED_CONVOLUTIONS, cpu_layers.UpcastConv)
_ORDER_PRESERVING = (cpu_layers.ScaleShift, cpu_layers.SeparableMaxPool, nn.ReLU)


@dataclass(frozen=True)
class KernelOptions:
    """The convolution kernels that a job may use.

    Attributes:
        is_avx2: Whether the kernels that were measured only in float32 on AVX2 apply.
        has_large_batches: Whether inputs are small enough for a batch to fill the registers of a kernel.
        upcast: Whether the job has a 16-bit type for which the CPU has no kernels.
    """

    is_avx2: bool
    has_large_batches: bool
    upcast: bool


def fuse_convolution(traced: fx.GraphModule, chain: ConvChain, shapes: Shapes, options: KernelOptions) -> None:
    """Replace the convolution of `chain`, and what its fastest kernel can apply of the rest, with one layer."""
    conv = chain.conv
    shape = shapes[chain.node]
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    use_winograd = options.is_avx2 and winograd.is_faster(shape, conv.weight, *geometry, in_strips=True)
    activation = _get_activation(traced, chain.next_node)
    if (chain.residual or use_winograd) and get_operation(traced, chain.next_node) not in RELU:
        activation = None  # Only oneDNN offers more than ReLU, and not after a sum.
    inputs = chain.inputs
    build_kernel: Callable[[nn.Conv2d], nn.Module]
    if use_winograd:
        build_kernel = partial(winograd.StripConv, has_relu=bool(activation), height=shape[2], width=shape[3])
        if chain.residual is inputs[0] and not options.upcast:  # In 16 bits, the sum would round the filters again.
            conv = _add_identity_filter(conv)
            inputs = inputs[:1]
    else:
        build_kernel = partial(_select_direct_kernel(traced, chain, shape, options), activation=activation)
    layer = cpu_layers.UpcastConv(conv, build_kernel) if options.upcast else build_kernel(conv)
    replace_chain(traced, chain.list_nodes(has_activation=bool(activation)), layer, inputs, shapes)


def _get_activation(traced: fx.GraphModule, node: fx.Node | None) -> cpu_layers.Activation | None:
    """Return oneDNN's form of the activation that `node` calls, or None if it has none."""
    operation = get_operation(traced, node)
    if node and operation is nn.ReLU6:  # Its bounds are attributes, which a user may have set.
        layer = get_layer(traced, node)
        return "hardtanh", [float(layer.min_val), float(layer.max_val)]
    return ACTIVATIONS.get(operation)


def _add_identity_filter(conv: nn.Conv2d) -> nn.Conv2d:
    """Return a copy of the 3 × 3 convolution that also adds its input to its output."""
    conv = copy.deepcopy(conv)
    conv.weight.detach()[:, :, 1, 1].diagonal().add_(1)
    return conv


def _select_direct_kernel(
    traced: fx.GraphModule, chain: ConvChain, shape: torch.Size, options: KernelOptions
) -> Callable[..., nn.Module]:
    conv = chain.conv
    if not options.is_avx2 or options.upcast or len(shape) != 4 or conv.groups > 1 or conv.dilation != (1, 1):
        return cpu_layers.FusedConv
    if not chain.residual and (pixel_count := _count_narrow_pixels(conv, shape[3])):
        return partial(cpu_layers.NarrowConv, pixel_count=pixel_count)
    output_pixels = shape[2] * shape[3]
    has_hwnc_input = get_operation(traced, chain.inputs[0]) in _HWNC_PRODUCERS
    if is_pointwise(conv) and output_pixels <= _MAX_POINTWISE_PIXELS and not has_hwnc_input:
        return cpu_layers.PointwiseConv
    if not options.has_large_batches or output_pixels > _MAX_HWNC_PIXELS:
        return cpu_layers.FusedConv
    kernel_width = conv.kernel_size[1]
    stride = conv.stride[1]
    if conv.in_channels < VECTOR_LENGTH:
        # Gathering pays for wide filters whose windows overlap, if the stride keeps the copy small.
        is_stem = kernel_width > 3 and kernel_width > stride > 1 and not chain.residual
        return cpu_layers.StemConv if is_stem else cpu_layers.FusedConv
    is_faster = kernel_width > 1 and (stride > 1 or output_pixels <= _MAX_HWNC_PIXELS // 4)
    # At equal speed, it saves the copy of an input that is in HWNC order.
    return cpu_layers.BatchAxisConv if is_faster or has_hwnc_input else cpu_layers.FusedConv


def _count_narrow_pixels(conv: nn.Conv2d, output_width: int) -> int | None:
    """Return the number of pixels that a `NarrowConv` should compute at once, or None if it would not be faster."""
    idle_lanes = -conv.out_channels % VECTOR_LENGTH
    if not idle_lanes or conv.stride != (1, 1):
        return None
    max_cost = _MAX_NARROW_COST_RATIO * (conv.out_channels + idle_lanes) * conv.kernel_size[1]
    for pixel_count in (2, 4):
        is_aligned = conv.out_channels * pixel_count % VECTOR_LENGTH == 0 and output_width % pixel_count == 0
        if is_aligned and conv.out_channels * (conv.kernel_size[1] + pixel_count - 1) <= max_cost:
            return pixel_count
    return None


def restore_channels_last(traced: fx.GraphModule) -> None:
    """Copy each tensor in HWNC order to channels-last, unless all the layers that read it are as fast in either."""
    hwnc_nodes = set()
    for node in list(traced.graph.nodes):
        operation = get_operation(traced, node)
        if operation in _ORDER_PRESERVING:
            is_hwnc = node.all_input_nodes[0] in hwnc_nodes
        elif operation is cpu_layers.UpcastConv:
            is_hwnc = True
        else:
            is_hwnc = operation in _HWNC_PRODUCERS
        if is_hwnc and all(_accepts_hwnc(traced, user) for user in node.users):
            hwnc_nodes.add(node)
        elif is_hwnc:
            # All users read the copy, so that each sees the others' writes.
            with traced.graph.inserting_after(node):
                copied = traced.graph.call_method("contiguous", (), {"memory_format": torch.channels_last})
            node.replace_all_uses_with(copied)
            copied.args = (node,)


def _accepts_hwnc(traced: fx.GraphModule, node: fx.Node) -> bool:
    operation = get_operation(traced, node)
    if operation is nn.AdaptiveAvgPool2d:
        return get_layer(traced, node).output_size in (1, (1, 1))
    if operation in _ORDER_PRESERVING:
        # A copy after an in-place ReLU would hide later writes from the other readers of its input.
        return operation is not nn.ReLU or len(node.all_input_nodes[0].users) == 1
    return operation in _HWNC_CONSUMERS


def replace_slow_layers(traced: fx.GraphModule, shapes: Shapes) -> None:
    """Replace batch norms, max-pooling, and linear layers before a residual sum with their faster equivalents."""
    for node in find_nodes(traced, (nn.BatchNorm2d,)):
        norm = get_layer(traced, node)
        if norm.running_mean is not None:
            replace_chain(traced, [node], cpu_layers.ScaleShift(norm, shapes[node][3]), node.args, shapes)
    for node in find_nodes(traced, MAX_POOL):
        if len(shapes.get(node, ())) == 4 and (pool := _build_max_pool(traced, node)):
            replace_chain(traced, [node], pool, node.args[:1], shapes)
    for node in find_nodes(traced, LINEAR):
        if residual := find_residual(traced, node, shapes):
            layer = cpu_layers.ResidualLinear(get_layer(traced, node))
            replace_chain(traced, [node, node.next], layer, (*node.args, residual), shapes)


def _build_max_pool(traced: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    """Return a `SeparableMaxPool` for `node`, or None if it has other options than a small, constant window."""
    if node.target is F.max_pool2d:
        if len(node.all_input_nodes) > 1 or len(node.args) > 2:
            return None
        pool: nn.Module = nn.MaxPool2d(*node.args[1:], **node.kwargs)  # type: ignore[arg-type]
    else:
        pool = get_layer(traced, node)
    kernel_size = _pair(pool.kernel_size)
    if pool.padding != 0 or pool.dilation != 1 or pool.ceil_mode or kernel_size not in ((2, 2), (3, 3)):
        return None
    return cpu_layers.SeparableMaxPool(kernel_size, _pair(pool.stride))
