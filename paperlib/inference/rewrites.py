"""Rewrites of a traced model that hold on every device. None of them writes to a weight, which may be shared."""

import operator
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

from paperlib.inference.graphs import (
    ADD,
    LINEAR,
    MAX_POOL,
    RELU,
    Shapes,
    find_nodes,
    get_layer,
    get_operation,
    get_sole_successor,
    is_pointwise,
    replace_chain,
)
from paperlib.inference.tracing import assign_in_place

_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
# The type of batch norm that folds into each layer, and the number of axes at which both have the same channel axis.
_FOLDABLE_NORMS: dict[object, tuple[type, int]] = {
    nn.Conv2d: (nn.BatchNorm2d, 4),
    nn.Conv1d: (nn.BatchNorm1d, 3),
    nn.Linear: (nn.BatchNorm1d, 2),
}
# Operations whose result is a new tensor.
_ALLOCATING = (
    *(*ADD, *LINEAR, *MAX_POOL, operator.mul, torch.cat, F.adaptive_avg_pool2d, F.avg_pool2d, F.batch_norm),
    *(nn.AdaptiveAvgPool2d, nn.AvgPool2d, nn.BatchNorm1d, nn.BatchNorm2d, nn.Conv1d, nn.Conv2d),
)


def simplify_graph(traced: fx.GraphModule, shapes: Shapes) -> None:
    """Apply every rewrite to the graph of `traced`, and update the `shapes` of its nodes. The caller recompiles it."""
    _remove_identities(traced)
    _replace_unobserved_writes(traced)
    _replace_views(traced)
    _convert_functional_batch_norms(traced, shapes)
    _make_relus_in_place(traced, shapes)
    _fold_batch_norms(traced, shapes)
    _pool_before_pointwise_convolutions(traced, shapes)
    _skip_unread_tokens(traced, shapes)


def _remove_identities(traced: fx.GraphModule) -> None:
    """Remove the nodes that return their input, and timm's assertions on its rank, which separate fusable layers."""
    for node in find_nodes(traced, (nn.Identity, *_DROPOUT_LAYERS, F.dropout, F.dropout2d)):
        is_training = get_layer(traced, node).training if node.op == "call_module" else node.kwargs["training"]
        if is_training is False:
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            traced.graph.erase_node(node)
    for assertion in find_nodes(traced, (torch._assert,)):
        match assertion.args[0]:
            case fx.Node(target=operator.eq, args=(fx.Node(args=(_, "ndim")), int())):
                traced.graph.erase_node(assertion)
    _remove_unused_nodes(traced)


def _remove_unused_nodes(traced: fx.GraphModule) -> None:
    """Remove the constants, attributes and comparisons that no node reads."""
    for node in reversed(traced.graph.nodes):
        if not node.users and (node.op == "get_attr" or node.target in (getattr, operator.eq)):
            traced.graph.erase_node(node)


def _is_unaliased(traced: fx.GraphModule, node: fx.Node) -> bool:
    """Return whether only one node reads the memory of `node`, so that no other can observe a write or a copy."""
    readers = [user for user in node.users if not _reads_shape(traced, user)]
    operation = get_operation(traced, node)
    if len(readers) != 1 or not node.args:
        return False
    if operation in RELU:  # It may be in place.
        return _is_unaliased(traced, node.all_input_nodes[0])
    return operation in _ALLOCATING and "out" not in node.kwargs


def _reads_shape(traced: fx.GraphModule, node: fx.Node) -> bool:
    operation = get_operation(traced, node)
    return operation in ("size", len) or (operation, *node.args[1:]) == (getattr, "shape")


def _replace_unobserved_writes(traced: fx.GraphModule) -> None:
    """Replace `x += y` with `x + y`, which can be fused, wherever no other node reads `x`."""
    for node in find_nodes(traced, (assign_in_place,)):
        if node.args[2] == "add" and _is_unaliased(traced, node.all_input_nodes[0]):
            node.target = operator.add
            node.args = node.args[:2]


def _replace_views(traced: fx.GraphModule) -> None:
    """Replace `view`, which fails on channels-last tensors, with `reshape` wherever a copy cannot be observed."""
    for node in find_nodes(traced, ("view",)):
        has_dtype = any(isinstance(argument, torch.dtype) for argument in node.args)
        if not has_dtype and not node.kwargs and _is_unaliased(traced, node.all_input_nodes[0]):
            node.target = "reshape"


def _convert_functional_batch_norms(traced: fx.GraphModule, shapes: Shapes) -> None:
    """Replace each `F.batch_norm` on an image and on fixed statistics, as in timm's layers, with a `BatchNorm2d`."""
    for node in find_nodes(traced, (F.batch_norm,)):
        arguments: dict[str, Any] = dict(zip(("running_mean", "running_var"), node.args[1:], strict=True))
        arguments.update(node.kwargs)
        sources = {name: arguments[name] for name in ("running_mean", "running_var", "weight", "bias")}
        is_constant = all(isinstance(source, fx.Node) and source.op == "get_attr" for source in sources.values())
        if len(shapes[node]) != 4 or not is_constant or arguments["training"] is not False:
            continue
        norm = nn.BatchNorm2d(shapes[node][1], arguments["eps"]).eval()
        for name, source in sources.items():
            getattr(norm, name).data = operator.attrgetter(str(source.target))(traced).detach()
        replace_chain(traced, [node], norm, node.args[:1], shapes)
    _remove_unused_nodes(traced)


def _fold_batch_norms(traced: fx.GraphModule, shapes: Shapes) -> None:
    """Fold each batch norm into the convolution or linear layer that precedes it."""
    for node in find_nodes(traced, _FOLDABLE_NORMS):
        layer = get_layer(traced, node)
        norm_type, axis_count = _FOLDABLE_NORMS[type(layer)]
        norm = get_sole_successor(node)
        if norm and get_operation(traced, norm) is norm_type and len(shapes[node]) == axis_count:
            fold = fuse_linear_bn_eval if type(layer) is nn.Linear else fuse_conv_bn_eval
            folded = fold(layer, get_layer(traced, norm))
            replace_chain(traced, [node, norm], folded, node.args, shapes)


def _pool_before_pointwise_convolutions(traced: fx.GraphModule, shapes: Shapes) -> None:
    """Swap a 1 × 1 convolution with the average pooling that follows it, so that it runs on fewer pixels."""
    for node in find_nodes(traced, (nn.Conv2d,)):
        pool_node = get_sole_successor(node)
        if not pool_node or get_operation(traced, pool_node) is not nn.AvgPool2d:
            continue
        conv = get_layer(traced, node)
        pool = get_layer(traced, pool_node)
        # The bias commutes with the pooling only if each window's weights sum to 1.
        if is_pointwise(conv) and pool.padding == 0 and pool.divisor_override is None and pool_node.args:
            conv_target = node.target
            node.target = pool_node.target
            pool_node.target = conv_target
            shapes[node] = shapes[node.args[0]][:-2] + shapes[pool_node][-2:]


def _skip_unread_tokens(traced: fx.GraphModule, shapes: Shapes) -> None:
    """Where only `x[:, index]` is read, such as a class token, apply the layers before it to that token alone."""
    for selection in find_nodes(traced, (operator.getitem,)):
        match selection.args:
            case (fx.Node(), (slice(start=None, stop=None, step=None), int(index))) if type(index) is int:
                region = _find_tokenwise_region(traced, selection, shapes)
            case _:
                continue
        for node in region:
            for source in node.all_input_nodes:
                if source not in region and len(shapes[source]) == 3:  # A vector is the same for every token.
                    with traced.graph.inserting_before(node):
                        token = traced.graph.call_method("narrow", (source, 1, index, 1))
                    node.replace_input_with(source, token)
                    shapes[token] = torch.Size([shapes[source][0], 1, shapes[source][2]])
            shapes[node] = torch.Size([shapes[node][0], 1, shapes[node][2]])
        if region:
            selection.args = (selection.args[0], (slice(None), 0))


def _find_tokenwise_region(traced: fx.GraphModule, selection: fx.Node, shapes: Shapes) -> list[fx.Node]:
    """Return the nodes that map each token [batch, tokens, features] on its own, and that only `selection` reads."""
    region = [selection]
    for node in reversed(traced.graph.nodes):
        operation = get_operation(traced, node)
        if not node.users or not all(user in region for user in node.users) or len(shapes.get(node, ())) != 3:
            continue
        if operation is nn.LayerNorm:
            is_tokenwise = len(get_layer(traced, node).normalized_shape) == 1
        elif operation is F.layer_norm:
            is_tokenwise = node.args[1:2] == (shapes[node][2:],)
        elif operation in RELU:  # It may be in place.
            is_tokenwise = _is_unaliased(traced, node.all_input_nodes[0])
        else:
            is_tokenwise = operation in (*ADD, *LINEAR, operator.mul, nn.GELU, F.gelu) and "out" not in node.kwargs
        input_shapes = [shapes.get(source, ()) for source in node.all_input_nodes]
        if is_tokenwise and all(len(shape) == 1 or shape[:-1] == shapes[node][:-1] for shape in input_shapes):
            region.append(node)
    return region[1:]


def _make_relus_in_place(traced: fx.GraphModule, shapes: Shapes) -> None:
    """Let each ReLU overwrite its input if nothing else reads it, which saves an allocation."""
    for node in find_nodes(traced, RELU):
        if _is_unaliased(traced, node.all_input_nodes[0]):
            replace_chain(traced, [node], nn.ReLU(inplace=True), node.args[:1], shapes)
