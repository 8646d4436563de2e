"""The command `paperlib train`."""

__lazy_modules__ = [
    "paperlib.jobs.preflight",
    "paperlib.jobs.training_options",
    "paperlib.models.loading",
    "paperlib.models.weight_files",
    "paperlib.storage.files",
    "paperlib.utils.progress",
]

from pathlib import Path
from typing import Annotated

from typer import Option

from paperlib.cli.options import (
    ArgumentsOption,
    DataOption,
    DeviceOption,
    MeanOption,
    ProfileOption,
    RangeOption,
    SizeOption,
    StdOption,
    StoreDirectoryOption,
    import_torch,
    open_store,
    parse_data_options,
    parse_model_spec,
)
from paperlib.errors import PaperlibError
from paperlib.jobs.preflight import format_class_mapping
from paperlib.jobs.training_options import LossOptions, RecipeOverrides, create_training_job, prepare_training
from paperlib.models.loading import is_import_spec
from paperlib.models.weight_files import resolve_weights_path
from paperlib.storage.files import check_output_path, write_atomically
from paperlib.utils.progress import print_notice


def train(
    profile: ProfileOption = "laptop",
    noise: Annotated[
        str | None, Option(help="The training noise: normal-uniform, gaussian or uniform. [default: normal-uniform]")
    ] = None,
    sigma_n: Annotated[float | None, Option(help="σ of the Gaussian component. [default: 0.5]")] = None,
    sigma_u: Annotated[
        float | None, Option(help="σ of the uniform component. [default: 0.866 σ_N; alone, 0.5]")
    ] = None,
    loss: Annotated[
        str | None,
        Option(
            help="The loss: R_S, R_N, R_U, R_S-gaussian, consistency, augmentation or radius; for an encoder, "
            "simclr, supcon or soft-neighbor; or module:callable, a function of (model, images, labels). "
            "[default: R_S, or else augmentation]"
        ),
    ] = None,
    beta: Annotated[float | None, Option(help="The regularizer's weight. [default: the papers']")] = None,
    architecture: Annotated[
        str | None,
        Option(
            help="The network: compact, resnet9, pointwise-resnet9, interval-resnet, resnet110, resnet18, tiny, "
            "module:callable or timm:name. "
            "[default: the profile's]"
        ),
    ] = None,
    weights: Annotated[
        Path | None, Option(help="Fine-tune this file or shipped model. [default: random initialisation]")
    ] = None,
    model_arguments: ArgumentsOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    epochs: Annotated[int | None, Option(help="The number of passes over the data. [default: the profile's]")] = None,
    steps: Annotated[
        int | None, Option(help="Run the whole schedule in this many steps, for a trial. [default: from --epochs]")
    ] = None,
    batch_size: Annotated[int | None, Option(help="Images per step. [default: the profile's]")] = None,
    optimizer: Annotated[str | None, Option(help="The optimiser: sgd, adamw or muon. [default: the profile's]")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak learning rate. [default: the profile's]")] = None,
    weight_decay: Annotated[
        float | None, Option(help="The weight decay of sgd or adamw. [default: the profile's]")
    ] = None,
    flip: Annotated[bool | None, Option(help="Flip half the images horizontally. [default: only for CIFAR]")] = None,
    precision: Annotated[
        str | None, Option(help="The arithmetic: fp32, bf16 or auto. [default: the profile's]")
    ] = None,
    seed: Annotated[int, Option(help="The seed of the initial weights, the batch order and the noise.")] = 0,
    out: Annotated[
        Path | None, Option(help="Also copy the weights to this new .safetensors file. [default: none]")
    ] = None,
    data: DataOption = None,
    value_range: RangeOption = None,
    size: SizeOption = None,
    store: StoreDirectoryOption = None,
    device: DeviceOption = None,
) -> None:
    """Train a classifier under noise, or an encoder, and print the path of its weights."""
    check_output_path(out, "--out")
    import_torch()
    loss_options = LossOptions(name=loss, noise=noise, sigma_n=sigma_n, sigma_u=sigma_u, beta=beta)
    job = create_training_job(profile, loss_options, seed)
    custom_model = None
    if architecture and is_import_spec(architecture):
        custom_model = parse_model_spec(architecture, weights, mean, std, model_arguments)
    elif mean or std or model_arguments:
        raise PaperlibError("--mean, --std and --arg need an --architecture that is module:callable or timm:name")
    overrides = RecipeOverrides(
        architecture=architecture,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        optimizer=optimizer,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        flip=flip,
        precision=precision,
    )
    data_options = parse_data_options(data, value_range, size)
    job, dataset = prepare_training(job, overrides, data_options, custom_model=custom_model, initial_weights=weights)
    if not dataset.builtin_info:
        print_notice(
            f"Data: {dataset.train_size:,} training images of shape {dataset.shape}.\n{format_class_mapping(dataset)}"
        )
    run_store = open_store(store)
    run = job.find_run(dataset.source, run_store)
    if run:
        print_notice(f"Reusing the stored run {run.directory}, computed on {run.metadata['device']}.")
    else:
        run = job.run(dataset, run_store, device)
    weights_path = resolve_weights_path(run.directory)
    if out:
        write_atomically(out, weights_path.read_bytes())
    print(out or weights_path)
