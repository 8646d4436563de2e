"""Locating and writing weights files, including the pretrained models that ship with paperlib."""

from pathlib import Path

import numpy as np

from paperlib.errors import PaperlibError
from paperlib.models.wrappers import NormalizedModel
from paperlib.storage.run_store import Run
from paperlib.storage.tensor_file import read_header, read_tensors, write_tensors

PRETRAINED_DIRECTORY = Path(__file__).parent.parent / "weights"
WEIGHTS_FILENAME = "weights.safetensors"


def list_pretrained_models() -> dict[str, Path]:
    """Return the weights file of each shipped model, by name."""
    return {path.stem: path for path in sorted(PRETRAINED_DIRECTORY.glob("*.safetensors"))}


def find_run_weights(run: Run) -> Path | None:
    """Return a training run's weights file, or None: a committed run may refer to weights that do not ship."""
    path = run.directory / WEIGHTS_FILENAME
    if path.exists():
        _, header = read_tensors(path)
        if header["hash"] != run.metadata["weights"]:
            raise PaperlibError(f"{path} is not the file that this run trained: their hashes differ")
        return path
    for pretrained_path in list_pretrained_models().values():
        if read_header(pretrained_path)["hash"] == run.metadata["weights"]:
            return pretrained_path
    return None


def resolve_weights_path(model: str | Path) -> Path:
    """Return the weights file for a shipped model's name, a file path or a training run's directory."""
    path = list_pretrained_models().get(str(model), Path(model))
    if not path.exists():
        raise PaperlibError(
            f"{model} is neither a file nor a shipped model ({', '.join(list_pretrained_models())}), "
            "nor module:callable"
        )
    if not path.is_dir():
        return path
    run = Run.open(path)
    weights_path = find_run_weights(run) if "weights" in run.metadata else None
    if weights_path is None:
        raise PaperlibError(f"{path} is not a finished training run with its weights")
    return weights_path


def save_model(model: NormalizedModel, path: str | Path, fp16: bool = False) -> str:
    """Write the weights with the model's settings and card, and return their hash.

    With `fp16`, filters and matrices are rounded to float16. Vectors such as batch-norm variances keep their range.
    """
    arrays = {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}
    if fp16:
        arrays |= {name: array.astype(np.float16) for name, array in arrays.items() if array.ndim > 1}
    return write_tensors(Path(path), arrays, {"network": model.settings, "card": model.card})
