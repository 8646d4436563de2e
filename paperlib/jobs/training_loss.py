"""A plain function `loss(model, images, labels)` as a training objective."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from paperlib.errors import PaperlibError, get_first_line
from paperlib.inference.devices import is_out_of_memory
from paperlib.models.dependencies import hash_dependencies, list_dependencies
from paperlib.smoothing.noise import Noise
from paperlib.training.objective import Objective

LossFunction = Callable[[nn.Module, Tensor, Tensor], Tensor]
_EXPECTED_LOSS = "loss must be a function loss(model, images, labels) or a built-in loss"


class FunctionLoss:
    """Calls `function`, and checks each result without waiting for the device.

    Args:
        function: Maps a model, clean images and labels to a scalar tensor.
        name: Its name in a run. The default is the function's own.
        declared_noise: The training noise, if the function does not refer to it.
    """

    view_count = 1  # The true count is unknown. It only scales the progress bar.

    def __init__(self, function: LossFunction, name: str | None = None, declared_noise: Noise | None = None) -> None:
        self.function = function
        self.name = name or getattr(function, "__name__", type(function).__name__)
        self.declared_noise = declared_noise
        self._is_first_call = True

    def __str__(self) -> str:
        return self.name

    @cached_property
    def noise(self) -> Noise | None:
        """The declared noise, or else the only `Noise` that the function refers to, or else None."""
        if self.declared_noise:
            return self.declared_noise
        noises = [value for value in list_dependencies(self.function) if isinstance(value, Noise)]
        return noises[0] if noises and all(noise == noises[0] for noise in noises) else None

    @cached_property
    def code_hash(self) -> str:
        """A hash of the function's code and of the values that it refers to. Read it before training changes any."""
        return hash_dependencies(self.function)

    @property
    def warmup_loss(self) -> Self:
        return self

    def get_output_count(self, class_count: int) -> int:
        return class_count

    def add_head(self, network: nn.Module) -> nn.Module:
        return network

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, rng: np.random.Generator) -> Tensor:
        try:
            value = self.function(model, images, labels)
        except (TypeError, AttributeError, RuntimeError, ValueError, IndexError) as error:
            if not self._is_first_call or is_out_of_memory(error):
                raise
            raise PaperlibError(
                f"the loss {self} failed on the first batch, with its arguments in the order (model, images, labels): "
                f"{type(error).__name__}: {get_first_line(error)}"
            ) from error
        self._is_first_call = False
        if not isinstance(value, Tensor):
            raise PaperlibError(f"loss must return a scalar tensor, got a {type(value).__name__}")
        if value.ndim:
            raise PaperlibError(
                f"loss must return a scalar tensor, got shape {tuple(value.shape)}: average it with .mean()"
            )
        if not value.requires_grad:
            raise PaperlibError(
                "loss must return a tensor with a gradient, got requires_grad=False: "
                "check it for detach(), item(), argmax() and no_grad()"
            )
        return value

    def to_dict(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"name": self.name, "code": self.code_hash}
        if self.noise:
            stored["noise"] = self.noise.to_dict()
        return stored


def create_objective(loss: Any, name: str | None = None) -> Objective:
    """Return `loss` if it is an objective already, or else wrap it as a function called `name`.

    Raises:
        PaperlibError: If `loss` cannot be called with a model, images and labels.
    """
    if isinstance(loss, type):
        raise PaperlibError(f"{_EXPECTED_LOSS}, got the class {loss.__name__}: pass an instance")
    if isinstance(loss, Objective):
        return loss
    if isinstance(loss, Noise | str):
        raise PaperlibError(f"{_EXPECTED_LOSS}, got {loss!r}: pass NoisyLoss(noise, name)")
    if not callable(loss):
        raise PaperlibError(f"{_EXPECTED_LOSS}, got a {type(loss).__name__}: check the order of the arguments")
    check_parameters(loss, "loss", ("model", "images", "labels"))
    return FunctionLoss(loss, name)


def check_parameters(function: Any, name: str, parameter_names: tuple[str, ...]) -> None:
    """Raise unless `function`, the value of `name`, can be called with one argument for each of `parameter_names`."""
    expected = f"{name} must be a function of ({', '.join(parameter_names)})"
    if not callable(function):
        raise PaperlibError(f"{expected}, got a {type(function).__name__}")
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except (ValueError, NameError):  # A compiled function has no signature, and an annotation may not resolve.
        return
    try:
        signature.bind(*parameter_names)
    except TypeError:
        raise PaperlibError(f"{expected}, got one of ({', '.join(signature.parameters)})") from None
