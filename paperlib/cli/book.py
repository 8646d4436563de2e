"""The commands `paperlib rerun` and `paperlib reproduce`.

Each imports `paperbook` when it runs. Python 3.12 ignores `__lazy_modules__`, and the other commands must work there
without the book's code or its extra.
"""

__lazy_modules__ = ["paperlib.inference.devices", "paperlib.jobs.attack"]

import math
import time
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from paperlib.cli import options
from paperlib.errors import PaperlibError
from paperlib.inference.devices import resolve_device
from paperlib.jobs.attack import AttackJob
from paperlib.training.config import get_profile
from paperlib.utils.validation import check_choice, check_non_negative

_PAPERS = ("smoothing", "abstention")


def rerun(
    page: Annotated[
        str,
        Argument(
            help="A notebook, or a page of the book such as smoothing/table_1. "
            "With --site, also a directory of pages such as smoothing, or all."
        ),
    ],
    settings: Annotated[
        list[str] | None,
        Argument(
            metavar="PAGE|NAME=VALUES",
            help="More pages for --site, and values such as sigma_n=0.25,0.5 profile=quick 'betas=[0,3]'.",
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="The new HTML report. [default: named after the page]")] = None,
    site: Annotated[
        Path | None, Option(help="Build the pages as a site in this new directory. [default: write a report]")
    ] = None,
    jobs: options.JobsOption = 1,
    executor: options.ExecutorOption = None,
    slurm: options.SlurmOption = None,
) -> None:
    """Rerun pages at new parameter values: as one report that compares every combination, or as the book's site."""
    options.require_extra("book", "papermill", "ipykernel", "seaborn", "jupytext", "jupyter_book")
    from paperbook.rerun import rerun_as_report, rerun_as_site

    if out and site:
        raise PaperlibError(f"give --out or --site, not both: got --out {out} and --site {site}")
    task_executor = options.create_executor(jobs, executor, slurm)
    arguments = settings or []
    page_names = [page, *(argument for argument in arguments if "=" not in argument)]
    assignments = [argument for argument in arguments if "=" in argument]
    if site:
        rerun_as_site(page_names, assignments, site, task_executor)
    else:
        rerun_as_report(page_names, assignments, out, task_executor)


def reproduce(
    profile: Annotated[
        str | None, Option(help="quick, laptop, gpu or paper. [default: gpu, whose runs the book shows]")
    ] = None,
    only: Annotated[str | None, Option(help="smoothing or abstention. [default: both papers]")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what is missing, with times for long jobs.")] = False,
    time_limit: Annotated[float | None, Option(help="Start no further run after this many minutes.")] = None,
    steps: Annotated[int | None, Option(help="Train for only this many steps, for a trial.")] = None,
    n: Annotated[int | None, Option("--n", "-n", help="Samples per image and noise, for a trial.")] = None,
    images: options.ImagesOption = None,
    data: Annotated[Path | None, Option(help="A copy of CIFAR-10. [default: PAPERLIB_DATA, else a download]")] = None,
    store: Annotated[Path | None, Option(help="Write here. [default: the committed runs/]")] = None,
    device: options.DeviceOption = None,
    jobs: options.JobsOption = 1,
    executor: options.ExecutorOption = None,
    slurm: options.SlurmOption = None,
) -> None:
    """Compute the book's missing runs. --jobs applies to those of the smoothing paper."""
    from paperbook.catalogue import book_rows
    from paperbook.reproduce import reproduce_abstention, reproduce_smoothing
    from paperbook.table_runs import TableRuns

    deadline = math.inf if time_limit is None else time.time() + 60 * check_non_negative("--time-limit", time_limit)
    task_executor = options.create_executor(jobs, executor, slurm, device)
    papers = [check_choice("only", only, _PAPERS)] if only else _PAPERS
    run_store = options.open_store(store)
    is_trial = {steps, n, images} != {None}
    # The default profile would take days on a CPU, so there it computes only when it is named.
    is_full_local_run = not (dry_run or is_trial or task_executor.slurm is not None)
    is_gpu_missing = profile is None and is_full_local_run and resolve_device(device).type != "cuda"
    dry_run = dry_run or is_gpu_missing
    profile = profile or "gpu"
    # Trials and quick runs go to the reader's own store.
    if profile != "quick" and not is_trial:
        run_store = run_store.restrict_to_committed()

    if "smoothing" in papers:
        settings = get_profile(profile).replace(n=n, image_count=images).replace_recipe(steps=steps)
        table_runs = TableRuns(book_rows(settings), data, run_store, device)
        print(reproduce_smoothing(table_runs, dry_run, task_executor, deadline))
    if "abstention" in papers:
        create_job = partial(AttackJob, profile, steps=steps, images=images, data=data, store=run_store, device=device)
        print(reproduce_abstention(create_job(), create_job(read_only=True), dry_run, deadline))
    if is_gpu_missing:
        print("There is no CUDA device, so nothing was computed. To compute here, give --profile laptop or gpu.")
