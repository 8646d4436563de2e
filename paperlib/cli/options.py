"""The options that several commands share, and their parsers."""

__lazy_modules__ = [
    "paperlib.jobs.executor",
    "paperlib.jobs.inputs",
    "paperlib.models.loading",
    "paperlib.storage.run_store",
]

import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from paperlib.errors import PaperlibError
from paperlib.jobs.executor import TaskExecutor
from paperlib.jobs.inputs import DataOptions
from paperlib.models.loading import ModelSpec
from paperlib.storage.run_store import RunStore
from paperlib.utils.parsing import parse_number_list, parse_value
from paperlib.utils.validation import check_choice, check_finite

ProfileOption = Annotated[
    str, Option("--profile", help="The set of defaults: quick (digits), laptop, gpu or paper (CIFAR-10).")
]
ImagesOption = Annotated[int | None, Option(help="The number of evenly spaced images. [default: the profile's]")]
StoreDirectoryOption = Annotated[
    Path | None,
    Option("--store", help="Use only this directory of runs. [default: your own runs and the committed ones]"),
]
DeviceOption = Annotated[
    str | None, Option(help="The device, such as cpu, mps or cuda:1. [default: CUDA or MPS if present, else cpu]")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON. [default: text]")]

WeightsOption = Annotated[
    Path | None, Option(help="A safetensors file or state dict for module:callable or timm:name. [default: none]")
]
ArgumentsOption = Annotated[
    list[str] | None,
    Option("--arg", help="NAME=VALUE for the call that builds the model. Repeatable. [default: none]"),
]
MeanOption = Annotated[
    str | None,
    Option(
        help="Subtracted after the noise is added: one value, or one per channel, such as 0.5,0.5,0.5. "
        "[default: timm's or the file's, else 0]"
    ),
]
StdOption = Annotated[
    str | None, Option(help="The divisor after --mean is subtracted. [default: timm's or the file's, else 1]")
]

DataOption = Annotated[
    str | None,
    Option(
        help="cifar10, cifar100, mnist, parquet files, a directory of images by class, or an .npz file. "
        "[default: the model's or the profile's data set]"
    ),
]
RangeOption = Annotated[
    str | None,
    Option("--range", help="The stored values that map to 0 and 1, such as 0,255. [default: the model's]"),
]
SizeOption = Annotated[
    int | None,
    Option(help="Resize and crop the images to a square of this side. [default: the model's size, else unchanged]"),
]

JobsOption = Annotated[int, Option("--jobs", "--shards", help="The number of processes or Slurm jobs.")]
ExecutorOption = Annotated[
    str | None, Option(help="Where jobs run: local or slurm. [default: local, unless --slurm is given]")
]
SlurmOption = Annotated[
    list[str] | None,
    Option(help="NAME=VALUE for each Slurm job, such as partition=gpu. Repeatable. [default: time=240]"),
]


def import_torch() -> None:
    """Import torch, and exempt its objects from garbage collection, during the import and at exit.

    That saves a quarter of a short command's time. Call it before any of the user's code, whose objects must stay
    collectable.
    """
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import_module("torch")
        gc.freeze()
    finally:
        gc.enable()


def open_store(directory: Path | None) -> RunStore:
    """Return the run store for --store."""
    return RunStore(directory) if directory else RunStore.open_default()


def create_executor(
    job_count: int, executor_name: str | None, slurm: Sequence[str] | None, device: str | None = None
) -> TaskExecutor:
    """Return the executor for --jobs, --executor and --slurm."""
    if job_count > 1 and ":" in (device or ""):
        raise PaperlibError(f"each job gets its own GPU, so choose them with CUDA_VISIBLE_DEVICES, and not as {device}")
    executor_name = executor_name or ("slurm" if slurm else "local")
    if check_choice("executor", executor_name, ("local", "slurm")) == "slurm":
        return TaskExecutor(job_count, parse_key_value_pairs("--slurm", slurm))
    if slurm:
        raise PaperlibError("the local executor takes no --slurm")
    return TaskExecutor(job_count)


def parse_model_spec(
    name: str, weights: Path | None, mean: str | None, std: str | None, arguments: list[str] | None
) -> ModelSpec:
    """Parse a model's name with --weights, --mean, --std and --arg. The model is not loaded yet."""
    mean_values = parse_numbers("--mean", mean)
    std_values = parse_numbers("--std", std)
    parsed_arguments = parse_key_value_pairs("--arg", arguments)
    return ModelSpec(name, weights, mean_values, std_values, parsed_arguments)


def parse_data_options(
    data: str | None, value_range: str | None, size: int | None, classes: str | None = None
) -> DataOptions:
    """Parse --data, --range, --size and --classes."""
    return DataOptions(data, parse_numbers("--range", value_range), size, classes)


def parse_numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    """Parse a comma-separated list of finite numbers. Errors cite `option`."""
    return None if text is None else tuple(check_finite(option, item) for item in parse_number_list(option, text))


def parse_key_value_pairs(option: str, items: Sequence[str] | None) -> dict[str, Any]:
    """Parse NAME=VALUE pairs. A value is a plain Python literal, or else text."""
    pairs = {}
    for item in items or ():
        name, separator, text = item.partition("=")
        name = name.replace("-", "_")
        if not separator or not name.isidentifier():
            raise PaperlibError(f"{option} must be like NAME=VALUE, got {item!r}")
        pairs[name] = parse_value(text)
    return pairs


def require_extra(extra: str, *modules: str) -> None:
    """Raise PaperlibError if one of `modules`, which `extra` installs, is missing."""
    for module in modules:
        if not find_spec(module):
            raise PaperlibError(f"this needs {module}: install paperlib's extra [{extra}]")
