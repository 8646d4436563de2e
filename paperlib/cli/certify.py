"""The commands `paperlib certify` and `paperlib predict`."""

__lazy_modules__ = [
    "paperlib.jobs.certification",
    "paperlib.jobs.defaults",
    "paperlib.jobs.results",
    "paperlib.reporting.formatters",
    "paperlib.reporting.summary",
    "paperlib.smoothing.certificate_options",
    "paperlib.smoothing.norms",
]

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from paperlib.cli.options import (
    ArgumentsOption,
    DataOption,
    DeviceOption,
    ExecutorOption,
    ImagesOption,
    JobsOption,
    JsonOption,
    MeanOption,
    RangeOption,
    SizeOption,
    SlurmOption,
    StdOption,
    StoreDirectoryOption,
    WeightsOption,
    create_executor,
    import_torch,
    open_store,
    parse_data_options,
    parse_model_spec,
)
from paperlib.jobs.certification import SamplingOptions, create_certification_job, run_with_preflight
from paperlib.jobs.defaults import resolve_noises
from paperlib.jobs.results import CertificationResult
from paperlib.reporting.formatters import format_json, format_text
from paperlib.reporting.summary import DEFAULT_RADII, ReportEntry, summarize_entries
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.smoothing.norms import DEFAULT_LINF_RADII, DEFAULT_NORMS, NORMS
from paperlib.utils.parsing import parse_radii

ModelArgument = Annotated[
    str,
    Argument(
        help="A shipped name such as cifar10-nu-0.50, a weights file, a training run, module:callable or timm:name."
    ),
]
ModelProfileOption = Annotated[
    str | None, Option("--profile", help="The set of defaults: quick, laptop, gpu or paper. [default: the model's]")
]
GaussianOption = Annotated[
    float | None,
    Option(help="σ of Gaussian noise. With --uniform too, the hybrid. [default: from the model's training noise]"),
]
UniformOption = Annotated[
    float | None,
    Option(help="σ of uniform noise. Giving one σ alone omits the other noise. [default: as for --gaussian]"),
]
AlphaOption = Annotated[float, Option(help="The failure probability per image.")]
SplitOption = Annotated[str, Option(help="The images to evaluate: test, or validation for tuning.")]
SeedOption = Annotated[int | None, Option(help="The seed of the noise. [default: drawn from the system, and recorded]")]
EarlyStopOption = Annotated[bool, Option(help="Treat n as a maximum, or draw all n samples as the paper does.")]
PrecisionOption = Annotated[
    str | None,
    Option(help="The arithmetic: fp32, bf16, fp16, fp64 or auto. [default: the profile's; for your model, its own]"),
]
ClassesOption = Annotated[
    str | None,
    Option(help="A file that names the model's classes in order, or their count. [default: the model's, if recorded]"),
]
AllowLowAccuracyOption = Annotated[
    bool,
    Option(
        "--allow-low-accuracy",
        help="Run even if the accuracy without noise suggests a mistake. [default: refuse a long job]",
    ),
]
TwoClassOption = Annotated[
    bool, Option("--two-class", help="Bound the runner-up class too. Choose it before seeing the result.")
]
BoxOption = Annotated[bool, Option("--box", help="Enlarge the ℓ1 radii by covering only perturbed images in [0, 1].")]
ExactL2Option = Annotated[bool, Option("--exact-l2", help="Use the exact ℓ2 radius of uniform noise.")]
NormOption = Annotated[str, Option(help="The norm of --radii: l1, l2 or linf. With linf, the report includes ℓ∞.")]
RadiiOption = Annotated[
    str | None,
    Option(
        help="Decide only these radii, such as 0,0.5,1 or 2/255, with far fewer samples. It understates the ACR. "
        "[default: each image's best radius]"
    ),
]


def certify(
    model: ModelArgument,
    gaussian: GaussianOption = None,
    uniform: UniformOption = None,
    n: Annotated[int | None, Option("--n", "-n", help="Samples per image and noise. [default: the profile's]")] = None,
    n0: Annotated[int, Option(help="Samples that select the class.")] = 100,
    alpha: AlphaOption = 0.001,
    images: ImagesOption = None,
    split: SplitOption = "test",
    seed: SeedOption = None,
    early_stop: EarlyStopOption = True,
    two_class: TwoClassOption = False,
    box: BoxOption = False,
    exact_l2: ExactL2Option = False,
    norm: NormOption = "l2",
    radii: RadiiOption = None,
    precision: PrecisionOption = None,
    profile: ModelProfileOption = None,
    weights: WeightsOption = None,
    model_arguments: ArgumentsOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    data: DataOption = None,
    value_range: RangeOption = None,
    size: SizeOption = None,
    classes: ClassesOption = None,
    allow_low_accuracy: AllowLowAccuracyOption = False,
    store: StoreDirectoryOption = None,
    device: DeviceOption = None,
    jobs: JobsOption = 1,
    executor: ExecutorOption = None,
    slurm: SlurmOption = None,
    as_json: JsonOption = False,
) -> None:
    """Certify radii, store the votes, and report."""
    task_executor = create_executor(jobs, executor, slurm, device)
    import_torch()
    model_spec = parse_model_spec(model, weights, mean, std, model_arguments)
    data_options = parse_data_options(data, value_range, size, classes)
    options = SamplingOptions(
        stage="certify",
        profile_name=profile,
        n=n,
        n0=n0,
        alpha=alpha,
        image_count=images,
        split=split,
        seed=seed,
        early_stop=early_stop,
        precision=precision,
        radii=() if radii is None else parse_radii("--radii", radii),
        norm=norm,
    )
    certificate_options = CertificateOptions(two_class, box, exact_l2)
    noises = resolve_noises(model_spec, gaussian, uniform)
    job = create_certification_job(model_spec, noises, options, data_options, device)
    job.certification.check_options(certificate_options)
    result = run_with_preflight(job, open_store(store), task_executor, allow_low_accuracy)
    result = replace(job.apply_options(result, certificate_options), norms=NORMS if norm == "linf" else DEFAULT_NORMS)
    reported_radii = result.target_radii or (DEFAULT_LINF_RADII if norm == "linf" else DEFAULT_RADII)
    _print_result(result, as_json=as_json, per_image=False, radii=reported_radii)


def predict(
    model: ModelArgument,
    gaussian: GaussianOption = None,
    uniform: UniformOption = None,
    n: Annotated[int, Option("--n", "-n", help="Samples per image and noise.")] = 1000,
    alpha: AlphaOption = 0.001,
    images: ImagesOption = None,
    split: SplitOption = "test",
    seed: SeedOption = None,
    early_stop: EarlyStopOption = True,
    precision: PrecisionOption = None,
    profile: ModelProfileOption = None,
    weights: WeightsOption = None,
    model_arguments: ArgumentsOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    data: DataOption = None,
    value_range: RangeOption = None,
    size: SizeOption = None,
    classes: ClassesOption = None,
    allow_low_accuracy: AllowLowAccuracyOption = False,
    store: StoreDirectoryOption = None,
    device: DeviceOption = None,
    jobs: JobsOption = 1,
    executor: ExecutorOption = None,
    slurm: SlurmOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the smoothed classifier's label for each image. -1 is an abstention."""
    task_executor = create_executor(jobs, executor, slurm, device)
    import_torch()
    model_spec = parse_model_spec(model, weights, mean, std, model_arguments)
    data_options = parse_data_options(data, value_range, size, classes)
    options = SamplingOptions(
        stage="predict",
        profile_name=profile,
        n=n,
        alpha=alpha,
        image_count=images,
        split=split,
        seed=seed,
        early_stop=early_stop,
        precision=precision,
    )
    noises = resolve_noises(model_spec, gaussian, uniform)
    job = create_certification_job(model_spec, noises, options, data_options, device)
    result = run_with_preflight(job, open_store(store), task_executor, allow_low_accuracy)
    _print_result(result, as_json=as_json, per_image=True)


def _print_result(result: CertificationResult, *, as_json: bool, per_image: bool, radii: Sequence[float] = ()) -> None:
    """Print the summary. If `per_image`, print each image's label too, and send a text summary to stderr."""
    [summary] = summarize_entries([ReportEntry.from_result(result)], radii=radii)
    columns = {"index": result.index.tolist(), "label": result.true_labels.tolist(), "predict": result.labels.tolist()}
    if as_json:
        print(format_json([summary | columns if per_image else summary]))
    elif per_image:
        print(*columns, sep="\t")
        for row in zip(*columns.values(), strict=True):
            print(*row, sep="\t")
        print(format_text([summary]), file=sys.stderr)
    else:
        print(format_text([summary]))
