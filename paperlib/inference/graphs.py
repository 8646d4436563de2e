"""Querying and editing the `torch.fx` graph of a traced model."""

import operator
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

Shapes = dict[object, torch.Size]

# Each way to write an operation, as `get_operation` returns it.
ADD = (operator.add, torch.add, "add")
RELU = (nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_")
LINEAR = (nn.Linear, NonDynamicallyQuantizableLinear)
MAX_POOL = (nn.MaxPool2d, F.max_pool2d)


def get_operation(traced: fx.GraphModule, node: object) -> object:
    """Return the class of the layer that a node calls, or the function, or the method's name. Otherwise None."""
    if not isinstance(node, fx.Node) or not node.op.startswith("call_"):
        return None
    return type(get_layer(traced, node)) if node.op == "call_module" else node.target


def get_layer(traced: fx.GraphModule, node: fx.Node) -> Any:
    """Return the layer that `node` calls, whose class is the node's operation."""
    return traced.get_submodule(str(node.target))


def find_nodes(traced: fx.GraphModule, operations: Container) -> list[fx.Node]:
    """Return the nodes that call one of `operations`, with the input as the first positional argument."""
    return [node for node in traced.graph.nodes if get_operation(traced, node) in operations and node.args]


def get_sole_successor(node: fx.Node) -> fx.Node | None:
    """Return the node's only user, if it comes next: anything in between might write to the node's input."""
    return node.next if list(node.users) == [node.next] else None


def find_residual(traced: fx.GraphModule, node: fx.Node, shapes: Shapes) -> fx.Node | None:
    """Return the tensor that the sole successor of `node` adds to it, if neither operand is broadcast."""
    successor = get_sole_successor(node)
    if not successor or get_operation(traced, successor) not in ADD or successor.kwargs:
        return None
    operands = [argument for argument in successor.all_input_nodes if argument is not node]
    is_sum = len(successor.args) == 2 and len(operands) == 1
    return operands[0] if is_sum and shapes.get(operands[0]) == shapes[node] else None


def is_pointwise(conv: nn.Conv2d) -> bool:
    """Return whether `conv` computes each output pixel from the input pixel at the same position alone."""
    return (conv.kernel_size, conv.stride, conv.padding) == ((1, 1), (1, 1), (0, 0))


@dataclass(frozen=True)
class ConvChain:
    """A zero-padded convolution, and the tensor that the next node adds to its output, if any."""

    node: fx.Node
    conv: nn.Conv2d
    residual: fx.Node | None

    @property
    def inputs(self) -> tuple:
        """The arguments of a fused layer."""
        return (*self.node.args, self.residual) if self.residual else self.node.args

    @property
    def next_node(self) -> fx.Node | None:
        """The sole successor of the convolution and the sum, which may be an activation."""
        return get_sole_successor(self.node.next if self.residual else self.node)

    def list_nodes(self, has_activation: bool) -> list[fx.Node]:
        """Return the nodes that a fused layer replaces, with `next_node` if `has_activation`."""
        nodes = [self.node, self.node.next] if self.residual else [self.node]
        return [*nodes, nodes[-1].next] if has_activation else nodes


def find_conv_chains(traced: fx.GraphModule, shapes: Shapes) -> Iterator[ConvChain]:
    """Yield the chain of each zero-padded convolution. The caller may replace it before it takes the next."""
    for node in find_nodes(traced, (nn.Conv2d,)):
        conv = get_layer(traced, node)
        if conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
            yield ConvChain(node, conv, find_residual(traced, node, shapes))


def replace_chain(
    traced: fx.GraphModule, chain: list[fx.Node], layer: nn.Module, inputs: tuple, shapes: Shapes
) -> fx.Node:
    """Replace the nodes of `chain` with one call of `layer`, add its shape to `shapes`, and return its node."""
    name = f"fused_{chain[0].name}"
    traced.add_submodule(name, layer)
    with traced.graph.inserting_after(chain[-1]):
        call = traced.graph.call_module(name, inputs)
    shapes[call] = shapes[chain[-1]]
    chain[-1].replace_all_uses_with(call)
    for node in reversed(chain):
        traced.graph.erase_node(node)
    return call


def recompile_graph(traced: fx.GraphModule) -> None:
    """Regenerate the model's code from its edited graph, and release the layers that it no longer calls."""
    traced.delete_all_unused_submodules()
    traced.recompile()


class ShapeRecorder(fx.Interpreter):
    """Runs a graph, and keeps the shape of each tensor node in `shapes`."""

    def __init__(self, traced: fx.GraphModule) -> None:
        super().__init__(traced)
        self.shapes: Shapes = {}

    def run_node(self, node: fx.Node) -> object:
        value = super().run_node(node)
        if isinstance(value, Tensor):
            self.shapes[node] = value.shape
        return value


def infer_shapes(traced: fx.GraphModule, probe: Tensor) -> Shapes:
    """Return the shape of each tensor node for two rows of `probe`, the fewest that reveal a broadcast."""
    recorder = ShapeRecorder(traced)
    recorder.run(probe[:2].clone())
    return recorder.shapes
