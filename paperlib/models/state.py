"""Copying a user's module, and recording and restoring the state that calling it can change."""

import copy
import inspect
import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paperlib.errors import PaperlibError, get_first_line
from paperlib.models.references import walk_references
from paperlib.models.storage_copies import copy_to_host

# How to get and set the state of each kind of random generator.
_RNG_ACCESSORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda rng: rng.bit_generator.state,
        lambda rng, state: setattr(rng.bit_generator, "state", state),
    ),
}


def copy_module(model: nn.Module, share_weights: bool = False) -> nn.Module:
    """Return a deep copy of `model`. With `share_weights`, its parameters share the memory of the original's."""
    # `deepcopy` refuses the non-leaf tensors that layers such as `weight_norm` keep.
    memo = {id(item): item.detach() for item in _walk_objects(model) if isinstance(item, Tensor) and not item.is_leaf}
    if share_weights:
        memo |= {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()}
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:  # An attribute of a user's module may fail in any way.
        raise PaperlibError(f"cannot copy the model: {get_first_line(error)}") from error


def has_closure_over_layers(model: nn.Module) -> bool:
    """Return whether a function in `model` refers to one of its layers, so that a copy would call the original."""
    layer_ids = set(map(id, model.modules()))
    scopes = [inspect.getclosurevars(item) for item in _walk_objects(model) if inspect.isfunction(item)]
    values = [value for scope in scopes for value in (*scope.nonlocals.values(), *scope.globals.values())]
    return any(id(value.__self__ if inspect.ismethod(value) else value) in layer_ids for value in values)


def cast_module(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast the real floating-point tensors of `model` in place. `Module.to` would make complex ones real too."""
    return model._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def get_generator_states(model: nn.Module, device: torch.device) -> list[Any]:
    """Return the states of the global random generators, and of those that `model` holds."""
    states = [random.getstate(), np.random.get_state(), torch.get_rng_state()]  # noqa: NPY002
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    states += [_RNG_ACCESSORS[type(item)][0](item) for item in _walk_objects(model) if type(item) in _RNG_ACCESSORS]
    return [pickle.dumps(state.numpy() if isinstance(state, Tensor) else state) for state in states]


@contextmanager
def preserve_state(model: nn.Module) -> Iterator[None]:
    """On exit, restore each layer's mode and attributes, and the containers, arrays and generators among them."""
    restore_state = record_state(model)
    try:
        yield
    finally:
        restore_state()


def record_state(model: nn.Module) -> Callable[[], None]:
    """Return a function that restores what `preserve_state` does. It may be called repeatedly."""
    restorers = [restore for item in _walk_objects(model) if (restore := _record_item(item))]

    def restore_state() -> None:
        with ExitStack() as stack:  # It continues after a failure.
            for restore in restorers:
                stack.callback(restore)

    return restore_state


def _walk_objects(model: nn.Module) -> Iterator[Any]:
    """Yield each object that `model` reaches through layers and built-in containers, once."""
    return walk_references([model, *model.modules(), *model.parameters(), *model.buffers()], _list_contents)


def _list_contents(item: object) -> Iterable[object]:
    if isinstance(item, nn.Module):
        return [vars(item)]
    if isinstance(item, dict):
        return item.values()
    return item if isinstance(item, list | tuple | set | deque) else ()


def _record_item(item: Any) -> Callable[[], object] | None:
    """Return a function that restores the current state of `item`, but not of the objects that it holds."""
    if isinstance(item, nn.Module):
        return partial(_restore_layer, item, type(item), item.training)
    if type(item) in (Tensor, nn.Parameter) and is_dense(item):
        return partial(_restore_tensor, item, item.data, copy_to_host(item))
    if type(item) is np.ndarray and item.flags.writeable:
        return partial(np.copyto, item, item.copy())
    if type(item) in _RNG_ACCESSORS:
        get_state, set_state = _RNG_ACCESSORS[type(item)]
        return partial(set_state, item, get_state(item))
    if type(item) in (dict, OrderedDict, defaultdict, Counter, set, list, deque):
        return partial(_restore_container, item, copy.copy(item))
    return None


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)


def _restore_layer(layer: nn.Module, layer_type: type[nn.Module], training: bool) -> None:
    if type(layer) is not layer_type:  # A lazy layer changes its class on its first call.
        layer.__class__ = layer_type
    layer.training = training  # TorchScript keeps it outside `vars(layer)`.


def _restore_tensor(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    if not (torch.equal(data.cpu(), values) or torch.allclose(data.cpu(), values, 0, 0, equal_nan=True)):
        data.copy_(values)
    if tensor.is_leaf:
        tensor.data = data


def _restore_container(container: Any, contents: Any) -> None:
    if _list_identities(container) == _list_identities(contents):  # Another thread may be reading it.
        return
    container.clear()
    if isinstance(container, list | deque):
        container.extend(contents)
    else:
        container.update(contents)


def _list_identities(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))
