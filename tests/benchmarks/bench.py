"""`make bench`: paperlib beside a plain eager loop, the Adversarial Robustness Toolbox (ART) and scikit-learn.

Run it on an idle machine. Name keys of `SECTIONS` to run only those: `make bench ONLY="passes training"`.
"""

import json
import os
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from unittest.mock import patch

import numpy as np
from architectures import benchmark_architectures
from gpu import benchmark_gpu
from harness import check_cifar10, print_row, print_seconds_ratio, run_worker
from neighbors import (
    benchmark_duplicates,
    benchmark_neighbors,
    benchmark_neighbors_cifar10,
    benchmark_neighbors_gpu,
    benchmark_online_learner,
)
from repeated_calls import benchmark_repeated_calls
from scipy.special import ndtr
from training_api import benchmark_training_api
from workers import GAUSSIAN_SIGMA, PRETRAINED_MODEL

from paperbook.table_runs import TableRuns
from paperbook.tables import build_stopping_rows
from paperlib.inference.devices import describe_device, resolve_device, resolve_precision
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.training.config import PROFILES

DEVICE = resolve_device()
FASTEST_PRECISION = resolve_precision("auto", DEVICE)
PRECISIONS = list(dict.fromkeys([FASTEST_PRECISION, "fp32"]))
ART_DEFAULT_BATCH_SIZE = 32


@cache
def tune_plain_loop(model_name):
    return run_worker("tune_plain_loop", model_name=model_name)


def benchmark_passes():
    """Measure forward passes per second under Gaussian noise with a fixed budget, for similar times on each side."""
    seconds_per_image = 1.5 if DEVICE.type == "cpu" else 0.3  # At the plain loop's rate.
    for model_name in ("resnet110", "vgg11_bn", "mobilenet_v2"):
        tuned = tune_plain_loop(model_name)
        peer = run_worker(
            "time_plain_loop",
            model_name=model_name,
            image_count=5,
            n=int(tuned["rate"]),
            batch_size=tuned["batch_size"],
        )
        # The plain loop's rate varies from one process to the next, so it gets the better of two.
        peer_rate = max(peer["pass_count"] / peer["seconds"], tuned["rate"])
        n = int(tuned["rate"] * seconds_per_image)
        for precision in PRECISIONS:
            ours = run_worker("time_paperlib", model_name=model_name, image_count=20, n=n, precision=precision)
            limit = run_worker("measure_matmul_limit", model_name=model_name, precision=precision)
            rate = ours["pass_count"] / ours["seconds"]
            print_row(
                f"Passes a second, {model_name}, {precision}",
                f"{rate:,.0f} ({rate / limit['rate']:.0%} of the matmul limit)",
                f"plain, batch {tuned['batch_size']}: {peer_rate:,.0f}",
                rate / peer_rate,
                [ours, peer],
            )


def benchmark_stopping():
    """Compare early stopping with a fixed budget. These are counts, so they come from the committed runs."""
    with patch.dict(os.environ, PAPERLIB_DATA="", PAPERLIB_FROZEN="1"):
        _, fixed, early = TableRuns(build_stopping_rows(PROFILES["laptop"])).compute_results()
    fixed_passes = fixed.certificate.evaluations.mean()
    early_passes = early.certificate.evaluations.mean()
    print_row(
        f"Hybrid, passes an image, {len(early.true_labels)} images",
        f"{early_passes:,.0f}",
        f"fixed: {fixed_passes:,.0f}",
        fixed_passes / early_passes,
    )
    image_count = len(fixed.true_labels)
    early_certificate = early.evidence.certificate(slice(image_count))
    early_metrics = CertificationMetrics.from_certificate(early_certificate, fixed.true_labels)
    for norm in ("l1", "l2"):
        early_acr = early_metrics.acr(norm).value
        fixed_acr = fixed.metrics.acr(norm).value
        print_row(
            f"Hybrid, {norm} ACR, {image_count} images",
            f"{early_acr:.3f} ({early_acr / fixed_acr:.1%})",
            f"fixed: {fixed_acr:.3f}",
        )
    print_row(
        f"Hybrid, accuracy, {image_count} images",
        f"{early_metrics.accuracy.value:.1%}",
        f"fixed: {fixed.metrics.accuracy.value:.1%}",
    )


def benchmark_end_to_end():
    """Certify test images with the pretrained model at n = 100,000. A peer's cost is constant, so it gets one image."""
    if not check_cifar10("End to end"):
        return
    plain_batch_size = tune_plain_loop(PRETRAINED_MODEL)["batch_size"]
    art_batch_size = run_worker("tune_art", model_name=PRETRAINED_MODEL)["batch_size"]
    plain_loop = (f"plain, batch {plain_batch_size}", "time_plain_loop", plain_batch_size)
    default_art = (
        f"ART {version('adversarial-robustness-toolbox')}, default batch",
        "time_art",
        ART_DEFAULT_BATCH_SIZE,
    )
    tuned_art = (f"ART, best batch {art_batch_size}", "time_art", art_batch_size)
    for title, component_count, peers in [
        ("Hybrid", 2, [plain_loop, default_art]),
        ("Gaussian", 1, [default_art, tuned_art]),
    ]:
        job = {"model_name": PRETRAINED_MODEL, "n": 100_000, "use_cifar10": True, "component_count": component_count}
        peer_results = {
            peer_name: run_worker(worker_name, **job, image_count=1, batch_size=batch_size)
            for peer_name, worker_name, batch_size in peers
        }
        for precision in PRECISIONS:
            ours = run_worker("time_paperlib", **job, image_count=100, precision=precision, early_stop=True)
            seconds_per_image = ours["seconds"] / ours["image_count"]
            for peer_name, peer in peer_results.items():
                print_row(
                    f"{title}, seconds an image, {precision}",
                    f"{seconds_per_image:.2f}",
                    f"{peer_name}: {peer['seconds']:.1f}",
                    peer["seconds"] / seconds_per_image,
                    [ours, peer],
                )
    compare_radii_with_art()


def compare_radii_with_art():
    """Print both mean radii, and exit if an image's radii differ by more than four standard errors."""
    job = {"model_name": PRETRAINED_MODEL, "n": 2000, "image_count": 40, "use_cifar10": True}
    our_radii = np.array(run_worker("time_paperlib", **job, precision="fp32")["l2"])
    art_radii = np.array(run_worker("time_art", **job)["l2"])
    our_p = ndtr(our_radii / GAUSSIAN_SIGMA)
    art_p = ndtr(art_radii / GAUSSIAN_SIGMA)
    pooled_p = (our_p + art_p) / 2
    max_z_score = np.max(np.abs(our_p - art_p) / np.sqrt(2 * pooled_p * (1 - pooled_p) / job["n"]))
    print_row(
        "Mean radius, 40 images, n = 2,000",
        f"{our_radii.mean():.3f}",
        f"ART: {art_radii.mean():.3f}; largest gap {max_z_score:.1f} s.e.",
    )
    if max_z_score > 4:
        sys.exit(f"The radii must be within 4 standard errors of ART's, got {max_z_score:.1f}.")


def run_best_of_three(worker_name, **arguments):
    return min((run_worker(worker_name, **arguments) for _ in range(3)), key=itemgetter("wall_seconds"))


def benchmark_cold_start():
    """Time a new process that certifies one image at n = 1,000, with the defaults."""
    for model_name in ("resnet110", PRETRAINED_MODEL):
        job = {"model_name": model_name, "image_count": 1, "n": 1000}
        ours = run_best_of_three("time_paperlib", **job, precision=None, early_stop=True)
        peer = run_best_of_three("time_plain_loop", **job, batch_size=tune_plain_loop(model_name)["batch_size"])
        print_row(
            f"Cold start, seconds, {model_name}",
            f"{ours['wall_seconds']:.2f}",
            f"plain: {peer['wall_seconds']:.2f}",
            peer["wall_seconds"] / ours["wall_seconds"],
            [ours, peer],
        )


def benchmark_scaling():
    """Compare a large job with a small one, for the pretrained model with a fixed budget."""
    for title, jobs in {
        "n = 10⁶ against 10⁴": [{"image_count": 1, "n": n} for n in (10**6, 10**4)],
        "5,000 images against 500": [{"image_count": image_count, "n": 150} for image_count in (5000, 500)],
    }.items():
        large, small = (
            run_worker("time_paperlib", model_name=PRETRAINED_MODEL, precision=FASTEST_PRECISION, **job) for job in jobs
        )
        print_seconds_ratio(title, large, small)


def benchmark_training():
    """Measure training steps per second."""
    for title, job in {
        "compact net, batch 256": {"profile": "laptop"},
        "resnet110, batch 50": {"profile": "paper", "batch_size": 50, "precision": "auto"},
    }.items():
        ours = run_worker("time_training", **job)
        peer = run_worker("time_training", **job, use_plain_loop=True)
        print_row(
            f"Training steps a second, {title}, {ours['precision']}",
            f"{ours['rate']:.1f}",
            f"plain fp32: {peer['rate']:.1f}",
            ours["rate"] / peer["rate"],
            [ours, peer],
        )
    ours = run_worker("time_training", profile="paper")
    title = f"Training steps a second, the paper profile, {ours['precision']}"
    print_row(title, f"{ours['rate']:.2f}", results=[ours])


def benchmark_commands():
    """Time whole commands, including start-up."""
    output = subprocess.check_output([sys.executable, Path(__file__).with_name("commands.py")])
    for title, result in json.loads(output).items():
        print_row(f"Seconds, {title}", f"{result['seconds']:.2f}", results=[result])


SECTIONS = {
    "passes": benchmark_passes,
    "architectures": benchmark_architectures,
    "repeated_calls": benchmark_repeated_calls,
    "stopping": benchmark_stopping,
    "end_to_end": benchmark_end_to_end,
    "cold_start": benchmark_cold_start,
    "scaling": benchmark_scaling,
    "training": benchmark_training,
    "training_api": benchmark_training_api,
    "gpu": benchmark_gpu,
    "neighbors": benchmark_neighbors,
    "neighbors_cifar10": benchmark_neighbors_cifar10,
    "neighbors_gpu": benchmark_neighbors_gpu,
    "duplicates": benchmark_duplicates,
    "online_learner": benchmark_online_learner,
    "commands": benchmark_commands,
}


def main(section_names):
    unknown_names = [name for name in section_names if name not in SECTIONS]
    if unknown_names:
        sys.exit(f"Sections must be among {', '.join(SECTIONS)}, got {', '.join(unknown_names)}.")
    print(f"{describe_device(DEVICE)}; torch {version('torch')}\n")
    print("| Measure | paperlib | Peer | Ratio | Peak GB, ours / peer |\n|---|---|---|---|---|")
    for name in section_names or SECTIONS:
        SECTIONS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
