"""Reading a state dict and loading it into a model. No code in the file is run."""

import pickle
import re
import warnings
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from paperlib.errors import PaperlibError, sanitize_text
from paperlib.models import inert_pickle
from paperlib.storage.files import translate_read_errors
from paperlib.storage.tensor_file import is_safetensors, read_tensors
from paperlib.utils.progress import print_notice

MAX_CHECKPOINT_BYTES = 2**35
_EXPECTED_FORMAT = "a safetensors file or a state dict"
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPER_PREFIX = re.compile(r"(^|(?<=\.))(module|_orig_mod)\.")  # From DataParallel and torch.compile.


@dataclass(frozen=True)
class Checkpoint:
    """The tensors in a weights file, and its metadata."""

    path: Path
    state: dict[str, Tensor]
    header: dict[str, Any] = field(default_factory=dict)  # Empty unless paperlib wrote the file.
    arch: str | None = None  # The architecture's name in a locuslab/smoothing checkpoint.

    def load_into(self, model: nn.Module) -> None:
        """Copy the weights into `model`.

        Raises:
            PaperlibError: If a weight is missing, unexpected or of a different shape.
        """
        expected = model.state_dict()
        state = self._match_names(list(expected))
        tensors = {name: value for name, value in expected.items() if isinstance(value, Tensor) and not is_lazy(value)}
        # A safetensors file holds tied weights only once, and old files lack the batch norms' counters.
        loaded_pointers = {tensors[name].data_ptr() for name in state.keys() & tensors.keys()}
        tied_names = {name for name, tensor in tensors.items() if tensor.data_ptr() in loaded_pointers}
        absent_names = [name for name in expected if name not in state and name not in tied_names]
        missing_names = [name for name in absent_names if not name.endswith("num_batches_tracked")]
        unexpected_names = [name for name in state if name not in expected]
        problems = []
        if missing_names:
            problems.append(f"lacks {_summarize_names(missing_names)}")
        if unexpected_names:
            problems.append(f"adds {_summarize_names(unexpected_names)}")
        if problems:
            raise PaperlibError(f"{self.path} does not fit the model: it {' and '.join(problems)}")
        for name, tensor in tensors.items():
            if name in state and tensor.shape != state[name].shape:
                shapes = f"{tuple(state[name].shape)} in the file, but {tuple(tensor.shape)} in the model"
                raise PaperlibError(f"{self.path} does not fit the model: {name} is {shapes}")
        with translate_read_errors(self.path, "fit for this model"):
            complete_state = OrderedDict(state)
            # Some layers require their version from the private `_metadata`, and that version requires the counters.
            complete_state._metadata = getattr(expected, "_metadata", None)  # type: ignore[attr-defined]
            complete_state.update({name: expected[name] for name in absent_names})
            model.load_state_dict(complete_state, strict=False)

    def _match_names(self, expected_names: list[str]) -> dict[str, Tensor]:
        """Return the state keyed by the model's names, ignoring wrapper prefixes and an outer module's prefix."""
        if self.state.keys() == set(expected_names):
            return self.state
        model_names = {_WRAPPER_PREFIX.sub("", name): name for name in expected_names}
        state = {_WRAPPER_PREFIX.sub("", name): value for name, value in self.state.items()}
        if not state.keys() & model_names.keys():
            state = self._select_submodule(state, set(model_names))
        if not state.keys() & model_names.keys():
            return self.state
        return {model_names.get(name, name): value for name, value in state.items()}

    def _select_submodule(self, state: dict[str, Tensor], expected_names: set[str]) -> dict[str, Tensor]:
        """Return the tensors under the prefix that holds the most of `expected_names`, without that prefix."""
        match_counts = Counter(
            name[: dot.end()]
            for name in state
            for dot in re.finditer(r"\.", name)
            if name[dot.end() :] in expected_names
        )
        if not match_counts:
            return state
        max_count = max(match_counts.values())
        prefixes = [prefix for prefix, count in match_counts.items() if count == max_count]
        prefixes = [prefix for prefix in prefixes if prefix[:-1] in _STATE_KEYS] or prefixes
        if len(prefixes) > 1:
            raise PaperlibError(f"{self.path} fits the model under both {prefixes[0]} and {prefixes[1]}: save only one")
        [prefix] = prefixes
        if ignored := [name for name in state if not name.startswith(prefix)]:
            print_notice(sanitize_text(f"{self.path}: loading {prefix}*, and ignoring {_summarize_names(ignored)}."))
        return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _summarize_names(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} with {len(names) - 1} more"


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a safetensors or `torch.save` file, or raise PaperlibError if that would run code."""
    with translate_read_errors(path, _EXPECTED_FORMAT):
        if _get_uncompressed_size(path) > MAX_CHECKPOINT_BYTES:
            raise PaperlibError(f"{path} is larger than the limit of {MAX_CHECKPOINT_BYTES >> 30} GB for weights")
        if not is_safetensors(path):
            return _read_torch_checkpoint(path)
        with safe_open(path, "pt") as file:
            if "paperlib" not in (file.metadata() or {}):
                return Checkpoint(path, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    arrays, header = read_tensors(path)
    return Checkpoint(path, {name: torch.from_numpy(array) for name, array in arrays.items()}, header)


def _get_uncompressed_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise PaperlibError(f"{path} is a TorchScript program, and loading it would run code: save its state_dict")
        return sum(member.file_size for member in archive.infolist())


def _unpickle(path: Path) -> Any:
    """Return the file's content. torch reads every kind of tensor, but refuses a file that holds other objects."""
    if not zipfile.is_zipfile(path):
        return inert_pickle.load_legacy(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        return inert_pickle.load_zip(path)


def _read_torch_checkpoint(path: Path) -> Checkpoint:
    content = _unpickle(path)
    if isinstance(content, Mapping):
        candidates = [*(content.get(key) for key in _STATE_KEYS), content]
        for candidate in candidates:
            items = candidate.items() if isinstance(candidate, Mapping) else ()
            if state := {name: value for name, value in items if isinstance(name, str) and isinstance(value, Tensor)}:
                arch = content.get("arch")
                return Checkpoint(path, state, arch=arch if isinstance(arch, str) else None)
        for candidate in candidates:
            if isinstance(candidate, inert_pickle.Placeholder):
                raise inert_pickle.create_code_error(path, candidate.name)
    raise PaperlibError(f"{path} holds no state dict, at its top or under {', '.join(_STATE_KEYS)}")
