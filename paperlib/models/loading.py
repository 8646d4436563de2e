"""Loading a model from a pretrained name, a weights file, a training run or an import spec."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from paperlib.data.transforms import TimmImageTransform
from paperlib.errors import PaperlibError, get_first_line
from paperlib.models import locuslab
from paperlib.models.checkpoints import Checkpoint, read_checkpoint
from paperlib.models.hashing import hash_model
from paperlib.models.state import copy_module, has_closure_over_layers
from paperlib.models.weight_files import resolve_weights_path
from paperlib.models.wrappers import ExternalModel, InputSpec, Network, NormalizedModel

TIMM_PREFIX = "timm:"
_RETURNED_MODELS: WeakSet[nn.Module] = WeakSet()  # A callable may return one instance every time.


def is_import_spec(name: str) -> bool:
    """Return whether `name` is module:callable, file.py:callable or timm:name, and not an existing path."""
    return bool(re.fullmatch(rf"{TIMM_PREFIX}.+|.+:[^\W\d][\w.]*", name)) and not Path(name).exists()


@dataclass(frozen=True)
class ModelSpec:
    """A picklable description of a model, which each process loads on first use.

    The fields are the arguments of `load_model`, with `name` for its `model`.
    """

    name: str
    weights: Path | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_model_and_hash"}

    @property
    def model(self) -> NormalizedModel:
        return self._model_and_hash[0]

    @property
    def hash(self) -> str:
        return self._model_and_hash[1]

    @cached_property
    def _model_and_hash(self) -> tuple[NormalizedModel, str]:
        # Building a model draws initial weights, which must neither vary nor advance the caller's generator.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return self.build()

    def load_with_fixed_shape(self) -> NormalizedModel:
        """Return the model for a caller that preprocesses its own images. It accepts only its transform's size."""
        model = self.model
        if isinstance(model, ExternalModel) and not model.shape:
            transform = model.input_spec.image_transform
            if transform and transform.output_size:
                model.shape = (transform.channels or 3, *transform.output_size)
        return model

    def build(self) -> tuple[NormalizedModel, str]:
        """Return a new instance in evaluation mode, and its hash."""
        if is_import_spec(self.name):
            return self._build_from_code()
        if self.weights or self.arguments:
            raise PaperlibError(f"--weights and --arg require module:callable or {TIMM_PREFIX}name, got {self.name}")
        checkpoint = read_checkpoint(resolve_weights_path(self.name))
        if not checkpoint.header:
            body, input_spec = locuslab.rebuild_model(checkpoint)
            return self._wrap_and_hash(str(checkpoint.arch), body, input_spec, {})
        if self.mean or self.std:
            raise PaperlibError(f"{self.name} normalizes its own input, so it takes no mean or std")
        return _load_network(checkpoint), checkpoint.header["hash"]

    def _build_from_code(self) -> tuple[ExternalModel, str]:
        checkpoint = read_checkpoint(resolve_weights_path(self.weights)) if self.weights else None
        header = checkpoint.header if checkpoint else {}
        settings = header.get("network", {})
        # Arguments from a file go only to the callable that they were saved for.
        saved_arguments = settings.get("arguments", {}) if settings.get("architecture") == self.name else {}
        arguments = saved_arguments | self.arguments
        modules = []
        if self.name.startswith(TIMM_PREFIX):
            body, input_spec = _build_timm_model(self.name.removeprefix(TIMM_PREFIX), not checkpoint, arguments)
        else:
            module, body = _build_from_import_spec(self.name, arguments, copy_if_shared=checkpoint is not None)
            modules.append(module)
            input_spec = InputSpec(class_names=_read_class_names(body))
        if isinstance(body, nn.DataParallel):
            body = body.module
        body = body.cpu()
        if checkpoint:
            checkpoint.load_into(nn.ModuleDict({"body": body}) if settings else body)
        if settings:
            input_spec = InputSpec(
                tuple(settings["mean"]), tuple(settings["std"]), tuple(settings["shape"]), input_spec.image_transform
            )
        model, model_hash = self._wrap_and_hash(self.name, body, input_spec, arguments, *modules)
        model.card = header.get("card", {})
        return model, model_hash

    def _wrap_and_hash(
        self, name: str, body: nn.Module, input_spec: InputSpec, arguments: dict[str, Any], *modules: ModuleType
    ) -> tuple[ExternalModel, str]:
        input_spec = replace(input_spec, mean=self.mean or input_spec.mean, std=self.std or input_spec.std)
        model = ExternalModel(name, body, input_spec, arguments).eval()
        return model, hash_model(model, modules)


def _load_network(checkpoint: Checkpoint) -> Network:
    header = checkpoint.header
    path = checkpoint.path
    if "network" not in header:
        raise PaperlibError(f"{path} is not a paperlib model")
    settings = header["network"]
    if "arguments" in settings:
        raise PaperlibError(
            f"{path} holds weights for {settings['architecture']!r}, and a file may not import code: "
            "name that model, and pass this file as its weights"
        )
    network = Network(*(settings[key] for key in ("architecture", "shape", "classes", "mean", "std")))
    checkpoint.load_into(network)
    network.card = header["card"]
    return network.eval()


@contextmanager
def prioritize_imports_from(directory: Path) -> Iterator[None]:
    """Search `directory` first within the context, and last afterwards.

    It stays on `sys.path` for imports inside the model's methods and for its hash, but shadows no other package.
    """
    entry = str(directory)
    sys.path.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # The user's code may have removed it.
            sys.path.remove(entry)
        if entry not in sys.path:
            sys.path.append(entry)


def _build_from_import_spec(name: str, arguments: dict[str, Any], copy_if_shared: bool) -> tuple[ModuleType, nn.Module]:
    """Import module:callable or file.py:callable, call it, and return the Python module and the model.

    Imports search the file's directory, or else the working directory, as with `python -m`.
    With `copy_if_shared`, an instance that another caller may hold is copied.
    """
    source, _, attribute_path = name.rpartition(":")
    is_file = source.endswith(".py")
    directory = Path(source).parent.absolute() if is_file else Path.cwd()
    module_name = Path(source).stem if is_file else source
    try:
        with prioritize_imports_from(directory):
            module = importlib.import_module(module_name)
            if is_file and not Path(module.__file__ or "").is_relative_to(directory):
                raise ImportError(f"the name {module_name} belongs to {module.__file__} already, so rename the file")
            target = attrgetter(attribute_path)(module)
            model = target if isinstance(target, nn.Module) and not arguments else target(**arguments)
    except Exception as error:  # The user's code may raise any exception.
        raise PaperlibError(f"cannot build {name}: {type(error).__name__}: {get_first_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise PaperlibError(f"{name} must return a torch.nn.Module, got a {type(model).__name__}")
    if copy_if_shared and (model is target or model in _RETURNED_MODELS):
        if has_closure_over_layers(model):
            raise PaperlibError(
                f"cannot copy {name}, whose closures refer to its layers: name a function that builds it"
            )
        return module, copy_module(model)
    _RETURNED_MODELS.add(model)
    return module, model


def _build_timm_model(name: str, pretrained: bool, arguments: dict[str, Any]) -> tuple[nn.Module, InputSpec]:
    if not importlib.util.find_spec("timm"):
        raise PaperlibError("this model needs timm: install paperlib's extra [timm]")
    import timm

    arguments = {"pretrained": pretrained} | arguments
    try:
        model = timm.create_model(name, **arguments)
    except Exception as error:  # An unknown name, a failed download or a bad argument.
        raise PaperlibError(f"timm cannot build {name}: {get_first_line(error)}") from error
    config = timm.data.resolve_input_data_config(model)
    channels, height, width = config["input_size"]
    mean = tuple(config["mean"])
    image_transform = TimmImageTransform(
        height, config["crop_pct"], config["interpolation"], channels, width, config["crop_mode"], mean
    )
    class_names = _read_class_names(model)
    if not class_names and arguments["pretrained"] and (subset := timm.data.infer_imagenet_subset(model)):
        class_names = timm.data.ImageNetInfo(subset).label_names()
    return model, InputSpec(mean, tuple(config["std"]), None, image_transform, class_names)


def _read_class_names(model: nn.Module) -> list[str] | None:
    """Return timm's `label_names` or transformers' `id2label` as a list, or None if all are placeholders."""
    names = (getattr(model, "pretrained_cfg", None) or {}).get("label_names")
    names = names or getattr(getattr(model, "config", None), "id2label", None)
    if isinstance(names, Mapping):
        by_index = {int(index): name for index, name in names.items()}
        names = [by_index.get(index, f"LABEL_{index}") for index in range(max(by_index, default=-1) + 1)]
    if not names or all(name == f"LABEL_{index}" for index, name in enumerate(names)):
        return None
    return list(map(str, names))


def _to_tuple(values: Sequence[float] | None) -> tuple[float, ...] | None:
    return None if values is None else tuple(np.ravel(values).tolist())


def load_model(
    model: str | Path,
    weights: str | Path | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    **arguments: Any,
) -> NormalizedModel:
    """Load a model that takes NCHW floats in [0, 1]. Loading a file never runs code from it.

    Args:
        model: The name of a shipped model, a training run's directory, a weights file of paperlib or of
            locuslab/smoothing, `"timm:name"`, `"module:callable"` or `"file.py:callable"`.
        weights: A checkpoint to load into a model that timm or a callable builds.
        mean: Subtracted from the pixels: one value, or one per channel. It overrides the mean that timm or the
            checkpoint supplies. paperlib's own architectures accept neither `mean` nor `std`.
        std: Divides the pixels after `mean` is subtracted: one value, or one per channel.
        **arguments: Keyword arguments for the callable, or for `timm.create_model`.

    Returns:
        A module in evaluation mode that returns logits, or features if it is an encoder. If paperlib trained it,
        its `card` records the noise, loss, recipe and data.

    Raises:
        PaperlibError: If the model cannot be found or built, or if `weights` do not fit it.
    """
    spec = ModelSpec(str(model), Path(weights) if weights else None, _to_tuple(mean), _to_tuple(std), arguments)
    return spec.load_with_fixed_shape()
