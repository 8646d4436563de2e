"""Tracing a user's model into a `torch.fx` graph, including the code that `fx.symbolic_trace` rejects."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional as F

from paperlib.models.outputs import extract_logits

_WRITABLE_TENSOR_VIEWS = ("data", "real", "imag")


class _BranchError(Exception):
    """A batch takes another branch of the model's code than the probe inputs did."""


def check_branch(condition: object, expected: bool) -> None:
    """Raise unless `condition` has the truth value that it had during tracing."""
    if bool(condition) != expected:
        raise _BranchError


class GuardedModel(nn.Module):
    """Calls a model whose graph has `check_branch` nodes, or `plain` for a batch that fails one of them."""

    def __init__(self, traced: nn.Module, plain: nn.Module) -> None:
        super().__init__()
        self.traced = traced
        self.plain = plain
        self._failed_sizes: set[int] = set()

    def forward(self, batch: Tensor) -> Any:
        if len(batch) not in self._failed_sizes:
            try:
                return self.traced(batch.clone())  # It may write to its input before it fails.
            except _BranchError:
                self._failed_sizes.add(len(batch))
        return self.plain(batch.contiguous())


class _Root(nn.Module):
    """Calls a model with one argument, so that tracing gives its other parameters their default values."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> Any:
        return extract_logits(self.model(batch))


def assign_in_place(target: Any, operand: Any, name: str) -> Any:
    """Apply the augmented assignment of the operator `name`, such as `target += operand` for "add"."""
    return getattr(operator, f"i{name}")(target, operand)


class _Proxy(fx.Proxy):
    """Records `x += y` as a write. `fx.Proxy` records `x + y`, so that an alias of `x` would miss the change."""

    def __getattr__(self, name: str) -> "_AttributeProxy":
        return _AttributeProxy(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _WRITABLE_TENSOR_VIEWS:  # `fx.Proxy` would omit the write from the graph.
            raise fx.proxy.TraceError(f"an assignment to a tensor's {name} cannot be traced")
        super().__setattr__(name, value)

    def _record_assignment(self, name: str, operand: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", assign_in_place, (self, operand, name), {})

    __iadd__ = partialmethod(_record_assignment, "add")
    __isub__ = partialmethod(_record_assignment, "sub")
    __imul__ = partialmethod(_record_assignment, "mul")
    __itruediv__ = partialmethod(_record_assignment, "truediv")
    __ifloordiv__ = partialmethod(_record_assignment, "floordiv")
    __imod__ = partialmethod(_record_assignment, "mod")
    __ipow__ = partialmethod(_record_assignment, "pow")
    __iand__ = partialmethod(_record_assignment, "and")
    __ior__ = partialmethod(_record_assignment, "or")
    __ixor__ = partialmethod(_record_assignment, "xor")
    __ilshift__ = partialmethod(_record_assignment, "lshift")
    __irshift__ = partialmethod(_record_assignment, "rshift")


class _AttributeProxy(fx.proxy.Attribute, _Proxy):
    """An attribute such as `x.data` or `x.T`, which shares the memory of `x`."""


def _trace_length(value: Any) -> Any:
    if isinstance(value, fx.Proxy):
        return value.tracer.create_proxy("call_function", len, (value,), {})
    return len(value)


@contextmanager
def _shadow_len(function: Callable) -> Iterator[None]:
    """Make `len` traceable in the module that defines `function`, as `fx.wrap("len")` would, until exit."""
    namespace = getattr(function, "__globals__", {})
    if "len" in namespace or namespace is globals():
        yield
        return
    namespace["len"] = _trace_length
    try:
        yield
    finally:
        del namespace["len"]


def _is_standard_encoder_layer(layer: nn.Module) -> bool:
    if type(layer) is not nn.TransformerEncoderLayer or type(layer.self_attn) is not nn.MultiheadAttention:
        return False
    attention = layer.self_attn
    has_extra_keys = attention.bias_k is not None or attention.add_zero_attn
    return attention.batch_first and not has_extra_keys and layer.activation in (F.relu, F.gelu)


def _trace_encoder_layer(layer: Any, x: Any) -> Any:
    """Trace a `TransformerEncoderLayer` without a mask. torch's own kernel stores the attention matrix."""
    attention = layer.self_attn

    def attend(tokens: Any) -> Any:
        projections = F.linear(tokens, attention.in_proj_weight, attention.in_proj_bias)
        heads = projections.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        values = F.scaled_dot_product_attention(heads[0], heads[1], heads[2])
        return attention.out_proj(values.transpose(1, 2).flatten(2))

    def apply_mlp(tokens: Any) -> Any:
        return layer.linear2(layer.activation(layer.linear1(tokens)))

    for norm, branch in ((layer.norm1, attend), (layer.norm2, apply_mlp)):
        x = x + branch(norm(x)) if layer.norm_first else norm(x + branch(x))
    return x


class _Tracer(fx.Tracer):
    """Also traces `len`, and branches on shapes. A layer of `leaf_types` stays one node, which runs its own code."""

    def __init__(self, probe: Tensor, leaf_types: set[type], expand_attention: bool) -> None:
        super().__init__()
        self.probe = probe
        self.leaf_types = leaf_types
        self.expand_attention = expand_attention
        self.call_stack: list[nn.Module] = []  # After an exception, it ends with the layer that raised.
        self._values: dict[fx.Node, Any] = {}
        self._is_evaluating = False

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, layer: nn.Module, name: str) -> bool:
        return type(layer) in self.leaf_types or super().is_leaf_module(layer, name)

    def call_module(self, layer: nn.Module, forward: Callable, args: tuple, kwargs: dict) -> Any:
        if self._is_evaluating:
            return forward(*args, **kwargs)
        if self.expand_attention and len(args) == 1 and not kwargs:
            if _is_standard_encoder_layer(layer):
                return _trace_encoder_layer(layer, *args)
            if type(layer) is nn.TransformerEncoder and all(map(_is_standard_encoder_layer, layer.layers)):
                x = args[0]
                for encoder_layer in layer.layers:
                    x = encoder_layer(x)
                return x if layer.norm is None else layer.norm(x)
        depth = len(self.call_stack)
        self.call_stack.append(layer)
        with _shadow_len(layer.forward):
            output = super().call_module(layer, forward, args, kwargs)
        del self.call_stack[depth:]
        return output

    def getattr(self, name: str, value: Any, proxy_cache: dict) -> Any:
        return value if self._is_evaluating else super().getattr(name, value, proxy_cache)

    def to_bool(self, condition: fx.Proxy) -> bool:
        value = self._evaluate_node(condition.node)
        if isinstance(value, Tensor):  # A branch on data would differ from batch to batch.
            return super().to_bool(condition)
        self.create_proxy("call_function", check_branch, (condition, bool(value)), {})
        return bool(value)

    def _evaluate_node(self, target: fx.Node) -> Any:
        """Return the value of `target` for the probe inputs. Each node runs once, over all calls."""
        self._is_evaluating = True
        try:
            interpreter = fx.Interpreter(self.root, garbage_collect_values=False, graph=self.graph)
            interpreter.env = self._values
            for node in self.graph.nodes:
                if node not in self._values:
                    self._values[node] = self.probe.clone() if node.op == "placeholder" else interpreter.run_node(node)
        finally:
            self._is_evaluating = False
        return self._values[target]


def trace_model(model: nn.Module, probe: Tensor, expand_attention: bool = False) -> fx.GraphModule:
    """Return the graph of `model`, which shares its layers. A layer that cannot be traced becomes a single node.

    A branch on a shape follows `probe`, and leaves a `check_branch` node. If `expand_attention`, torch's transformer
    encoder layers are traced into their linear layers and attention.

    Raises:
        Exception: Any exception from tracing the code of the outermost module.
    """
    leaf_types: set[type] = set()
    root = _Root(model)
    while True:
        tracer = _Tracer(probe, leaf_types, expand_attention)
        try:
            return fx.GraphModule(root, tracer.trace(root))
        except Exception:
            candidates = [type(layer) for layer in tracer.call_stack[1:] if type(layer) not in leaf_types]
            if not candidates or candidates[-1] is type(model):
                raise
            leaf_types.add(candidates[-1])
