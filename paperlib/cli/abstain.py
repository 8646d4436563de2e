"""The command `paperlib abstain`."""

__lazy_modules__ = [
    "paperlib.jobs.encoder_thresholds",
    "paperlib.jobs.threshold_selection",
    "paperlib.reporting.api",
    "paperlib.reporting.plot_files",
    "paperlib.reporting.thresholds",
    "paperlib.storage.files",
]

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from paperlib.cli.options import (
    ArgumentsOption,
    DataOption,
    DeviceOption,
    ImagesOption,
    JsonOption,
    MeanOption,
    RangeOption,
    SizeOption,
    StdOption,
    StoreDirectoryOption,
    WeightsOption,
    import_torch,
    open_store,
    parse_data_options,
    parse_model_spec,
)
from paperlib.errors import PaperlibError
from paperlib.jobs.encoder_thresholds import measure_encoder_candidates
from paperlib.jobs.threshold_selection import SelectionCriterion, ThresholdCandidates
from paperlib.reporting.api import plot_tradeoff
from paperlib.reporting.plot_files import check_plot_path, create_plot_file
from paperlib.reporting.thresholds import format_curves_csv, format_threshold_summary
from paperlib.storage.files import check_output_path, write_atomically
from paperlib.utils.validation import check_int, check_non_negative


def abstain(
    features: Annotated[
        Path | None, Argument(help="An .npz file of features and labels. [default: an encoder's, on its data set]")
    ] = None,
    cost: Annotated[float | None, Option(help="Minimise robust error + this × abstention. [default: 1]")] = None,
    budget: Annotated[
        float | None, Option(help="The maximum abstention rate, such as 0.05. [default: use --cost]")
    ] = None,
    sigma: Annotated[
        list[float] | None, Option(help="The outlier-removal distance. Repeat it to select the best. [default: 0]")
    ] = None,
    n3: Annotated[int, Option(help="The dimension of the adversary's subspace.")] = 1,
    seed: Annotated[int, Option(help="The seed of the subspaces, and of the split of your data.")] = 0,
    curve: Annotated[
        Path | None, Option(help="Write the whole trade-off curve to this new CSV file. [default: none]")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="Draw the trade-off into this new .pdf, .svg or .png file. [default: none]")
    ] = None,
    encoder: Annotated[
        str | None,
        Option(
            help="The feature extractor: supervised, self-supervised, a weights file, module:callable or timm:name. "
            "[default: supervised]"
        ),
    ] = None,
    weights: WeightsOption = None,
    model_arguments: ArgumentsOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    profile: Annotated[
        str | None, Option(help="The set of defaults: quick (digits), laptop, gpu or paper. [default: laptop]")
    ] = None,
    images: ImagesOption = None,
    data: DataOption = None,
    value_range: RangeOption = None,
    size: SizeOption = None,
    store: StoreDirectoryOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Choose the nearest-neighbour threshold τ on validation points, and report its trade-off on test points."""
    criterion = SelectionCriterion.from_options(cost, budget)
    sigmas = [check_non_negative("sigma", value) for value in dict.fromkeys(sigma or [0])]
    check_output_path(curve, "--curve")
    check_plot_path(plot)
    if plot and plot == curve:
        raise PaperlibError(f"--plot and --curve must be different files, got {plot} for both")
    seed = check_int("seed", seed, minimum=0)
    if features:
        model_options = (encoder, weights, model_arguments, mean, std, profile, store)
        image_options = (images, data, value_range, size)
        if any(value is not None for value in model_options + image_options):
            raise PaperlibError("a features file takes no --encoder, nor any other option about models or images")
        candidates = ThresholdCandidates.from_file(features, sigmas, n3, seed, device)
    else:
        import_torch()  # A features file may not need torch.
        model_spec = parse_model_spec(encoder or "supervised", weights, mean, std, model_arguments)
        data_options = parse_data_options(data, value_range, size)
        candidates = measure_encoder_candidates(
            model_spec,
            data_options,
            sigmas,
            n3=n3,
            seed=seed,
            profile_name=profile or "laptop",
            image_count=images,
            store=open_store(store),
            device=device,
        )
    summary = candidates.recommend(criterion)
    if curve:
        write_atomically(curve, format_curves_csv(candidates).encode())
    if plot:
        _, test_tradeoff = candidates.tradeoffs[summary["sigma"]]
        with create_plot_file(plot) as figure:
            plot_tradeoff(test_tradeoff, summary["tau"], figure=figure)
    print(json.dumps(summary, indent=1) if as_json else format_threshold_summary(summary))
