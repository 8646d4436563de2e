"""Recording a model's torch calls, which reveal differences that its logits on a few inputs do not."""

import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paperlib.models.outputs import compute_logits

# The result is a view or a copy, depending on the strides of the argument.
_VIEWS_OR_COPIES = {"contiguous", "flatten", "ravel", "reshape", "reshape_as", "to"}
# The result depends on neither the values nor the strides of the argument.
_METADATA_QUERIES = {
    *("__len__", "dim", "ndim", "ndimension", "nelement", "numel", "shape", "size"),
    *("device", "dtype", "element_size", "get_device", "is_complex", "is_cpu", "is_cuda", "is_floating_point"),
    *("__hash__", "grad_fn", "is_nested", "is_quantized", "is_sparse", "layout", "requires_grad"),
}
# The result is a tensor, but its values depend on strides, or its length on values.
_EXPOSING_CALLS = {"argwhere", "as_strided", "masked_select", "nonzero", "unique", "unique_consecutive"}

_shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
_Call = list[str | Tensor]  # A function's name and its arguments. A tensor is a weight or another constant.


class _Memory:
    """The memory of tensors that are views of each other in every layout."""

    def __init__(self, source: "_Memory | None" = None) -> None:
        self.possible_aliases: list[_Memory] = source.possible_aliases if source else []
        self.possible_aliases.append(self)
        self.has_input_data = False
        self.is_ambiguous = False  # Whether its values depend on the layout, after a write to a possible alias.


@dataclass(slots=True)
class _TensorInfo:
    reference: weakref.ref  # A strong reference would keep every activation allocated.
    memory: _Memory
    label: str | None = None  # The recorded call that last returned or wrote the tensor.


class Recording(TorchFunctionMode):
    """The calls of one forward pass that read the input, or a tensor computed from it. Use `record_calls`.

    Attributes:
        logits: The result of the pass.
        layout_dependence: Why another memory layout might change the model's function, or None.
    """

    logits: Tensor

    def __init__(self, batch: Tensor) -> None:
        super().__init__()
        self.layout_dependence: str | None = None
        self._calls: list[_Call] = []
        self._infos: dict[int, _TensorInfo] = {}
        self._label_outputs([batch], "input")

    def has_same_calls(self, other: "Recording") -> bool:
        """Return whether both passes made the same calls in the same order, with equal arguments."""
        return len(self._calls) == len(other._calls) and all(map(_are_calls_equal, self._calls, other._calls))

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        is_property = function.__name__ in ("__get__", "__set__")
        name = (function.__self__ if is_property else function).__name__
        if name in _METADATA_QUERIES:
            return function(*args, **kwargs)
        arguments = _list_leaves([*args, *sorted(kwargs.items())])
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        result, written = _call_and_find_writes(lambda: function(*args, **kwargs), tensors)
        if name in _VIEWS_OR_COPIES and result is tensors[0]:
            result = result.detach()  # In another layout, it is another tensor.
        outputs = [output for output in _list_leaves([result]) if isinstance(output, Tensor)]
        if function.__name__ == "__set__":  # `x.data = y` makes `x` a view of `y`.
            outputs.append(tensors.pop(0))
        memories = [info.memory for tensor in tensors if (info := self._find_info(tensor))]
        if any(memory.is_ambiguous for memory in memories):
            self.layout_dependence = "it reads a tensor after a write that reaches it in only some layouts"
        self._track_aliases(name, tensors, outputs, written)
        if any(memory.has_input_data for memory in memories):
            if not (outputs or written) or _is_exposing_call(name, tensors, result):
                # The code may branch on the result, so other inputs may reach writes that this pass does not.
                self.layout_dependence = f"it reads a tensor's values or strides with {name}"
            call = [name, *map(self._describe_argument, arguments)]
            call += [str(output.dtype) for output in outputs]  # Tracing omits an autocast context.
            if function.__name__ == "__get__":  # A traced graph reads `x.T` at its first use, which may be later.
                self._label_outputs(outputs, str(call))
            else:
                self._calls.append(call)
                self._label_outputs(outputs + written, f"call {len(self._calls)}")
        return result

    def _find_info(self, tensor: Tensor) -> _TensorInfo | None:
        info = self._infos.get(id(tensor))
        return info if info and info.reference() is tensor else None

    def _get_info(self, tensor: Tensor) -> _TensorInfo:
        info = self._find_info(tensor) or _TensorInfo(weakref.ref(tensor), _Memory())
        self._infos[id(tensor)] = info
        return info

    def _track_aliases(self, name: str, tensors: list[Tensor], outputs: list[Tensor], written: list[Tensor]) -> None:
        for tensor in written:
            memory = self._get_info(tensor).memory
            for alias in memory.possible_aliases:
                alias.is_ambiguous |= alias is not memory
        for output in outputs:
            if name in _VIEWS_OR_COPIES:
                self._get_info(output).memory = _Memory(self._get_info(tensors[0]).memory)
            elif bases := [tensor for tensor in tensors if _shares_storage(tensor, output)]:
                self._get_info(output).memory = self._get_info(bases[0]).memory

    def _describe_argument(self, argument: object) -> str | Tensor:
        if not isinstance(argument, Tensor):
            return str(argument)
        info = self._find_info(argument)
        return info.label if info and info.label else argument

    def _label_outputs(self, outputs: list[Tensor], source: str) -> None:
        for index, info in enumerate(map(self._get_info, outputs)):
            info.label = f"<tensor {index} of {source}>"
            info.memory.has_input_data = True


def record_calls(model: Callable[[Tensor], Any], probe: Tensor) -> Recording:
    """Return the recording of `model` on a copy of `probe`."""
    # A compiled model would be compiled again for the recording. Importing the compiler takes over a second.
    eager_mode = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with eager_mode, torch.inference_mode(False), torch.no_grad():
        batch = probe.clone()
        with Recording(batch) as recording:
            recording.logits = compute_logits(model, batch).clone()  # The last call shows which tensor is returned.
    if not isinstance(recording._describe_argument(recording.logits), str):
        recording.layout_dependence = "its output comes from code that cannot be recorded, such as a C++ extension"
    return recording


def _call_and_find_writes(call: Callable[[], Any], tensors: list[Tensor]) -> tuple[Any, list[Tensor]]:
    """Return the result of `call`, and those of `tensors` to which it wrote."""
    versions = [(tensor, tensor._version) for tensor in tensors if not tensor.is_inference()]
    if torch.is_inference_mode_enabled():  # A tensor that is created in this mode has no version counter.
        with torch.inference_mode(False), torch.no_grad():
            result = call()
    else:
        result = call()
    return result, [tensor for tensor, version in versions if tensor._version != version]


def _is_exposing_call(name: str, tensors: list[Tensor], result: object) -> bool:
    is_masking = name == "__getitem__" and any(index.dtype == torch.bool for index in tensors[1:])
    return name in _EXPOSING_CALLS or is_masking or (name == "where" and isinstance(result, tuple))


def _list_leaves(values: list | tuple) -> list:
    """Return `values` with each nested sequence or slice replaced by its length and its items."""
    leaves = []
    for value in values:
        if isinstance(value, slice):
            leaves += ["slice", *_list_leaves((value.start, value.stop, value.step))]
        elif isinstance(value, (list, tuple)):
            leaves += [len(value), *_list_leaves(value)]
        else:
            leaves.append(value)
    return leaves


def _are_calls_equal(first: _Call, second: _Call) -> bool:
    return len(first) == len(second) and all(map(_are_arguments_equal, first, second))


def _are_arguments_equal(first: str | Tensor, second: str | Tensor) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return type(first) is type(second) and first == second
    return first.is_set_to(second) or torch.equal(first, second)
