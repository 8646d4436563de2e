"""The neighbor search and the attack beside scikit-learn's brute-force search, and the online learner."""

import sys
from functools import partial

import harness
import numpy as np
import torch
from harness import check_cifar10, print_row, print_seconds_ratio

from paperlib.jobs.encoder_recipes import ENCODERS

run_worker = partial(harness.run_worker, script="neighbor_workers.py")
USUAL_SIZE = {"point_count": 50_000, "query_count": 10_000}


def check_labels_equal(ours, peer):
    mismatch_count = np.count_nonzero(np.not_equal(ours["outputs"], peer["outputs"]))
    if mismatch_count:
        sys.exit(f"The labels must equal scikit-learn's, got {mismatch_count} mismatches.")


def describe_problem(source, point_count, query_count, feature_count=512, duplicate_fraction=0):
    duplicates = f", {duplicate_fraction:.0%} duplicate rows" if duplicate_fraction else ""
    return f"{query_count:,} queries of {point_count:,} × {feature_count}, {source}{duplicates}"


def print_comparison(title, problem, ours, peer, peak_results=None):
    print_row(
        f"Seconds, {title}, {describe_problem(**problem)}",
        f"{ours['seconds']:.3g}",
        f"search: {peer['seconds']:.3g}",
        peer["seconds"] / ours["seconds"],
        peak_results or [ours, peer],
    )


def compare_with_sklearn(problem, include_attack=False, repeat_count=1):
    """Compare with scikit-learn's brute-force search, on the same points and queries. Fitting counts."""
    peer = run_worker("time_neighbors", task="sklearn", repeat_count=repeat_count, **problem)
    ours = run_worker("time_neighbors", task="predict", repeat_count=repeat_count, **problem)
    check_labels_equal(ours, peer)
    print_comparison("predict", problem, ours, peer)
    if include_attack:
        print_comparison("attack, n3 = 1", problem, run_worker("time_neighbors", task="attack", **problem), peer)


def benchmark_neighbors():
    """Measure generated features on the CPU."""
    compare_with_sklearn({"source": "isotropic", **USUAL_SIZE})
    compare_with_sklearn({"source": "synthetic", **USUAL_SIZE}, include_attack=True)
    compare_with_sklearn({"source": "synthetic", "point_count": 500_000, "query_count": 1000}, include_attack=True)
    for point_count, feature_count, query_count in [(50_000, 512, 100), (5000, 64, 1000)]:
        problem = {"point_count": point_count, "feature_count": feature_count, "query_count": query_count}
        problem["source"] = "isotropic"
        ours, peer = (run_worker("time_single_queries", task=task, **problem) for task in ("predict", "sklearn"))
        check_labels_equal(ours, peer)
        print_comparison("one call for each query", problem, ours, peer)
    for title, job in {
        "attack, n3 = 8, 1,000 queries of 50,000 × 512": {"task": "attack", "query_count": 1000, "n3": 8},
        "outlier removal, 50,000 × 512": {"task": "outliers", "query_count": 1},
    }.items():
        ours = run_worker("time_neighbors", source="synthetic", point_count=50_000, **job)
        print_row(f"Seconds, {title}", f"{ours['seconds']:.1f}", results=[ours])


def benchmark_duplicates():
    """Compare `predict` on 2% duplicate rows, which no distance filter separates. It is short, so it is repeated."""
    problem = {"point_count": 50_000, "feature_count": 128, "query_count": 200, "duplicate_fraction": 0.02}
    compare_with_sklearn({"source": "isotropic", **problem}, repeat_count=9)


def benchmark_neighbors_cifar10():
    """Measure the shipped encoders' features on the CPU. The first run also encodes the images, which is not timed."""
    if check_cifar10("Neighbours of real features"):
        for encoder in ENCODERS:
            compare_with_sklearn({"source": encoder, **USUAL_SIZE}, include_attack=True)


def benchmark_neighbors_gpu():
    """Compare the work on CUDA with scikit-learn's search on the host."""
    if not torch.cuda.is_available():
        print_row("Neighbours on CUDA", "not run: no GPU")
        return
    problem = {"source": "synthetic", **USUAL_SIZE}
    results = run_worker("time_neighbors_on_gpu", **problem)
    check_labels_equal(results["predict"], results["sklearn"])
    for title, task in [("predict on CUDA", "predict"), ("attack on CUDA, n3 = 1", "attack")]:
        print_comparison(title, problem, results[task], results["sklearn"], [results[task]])
    outliers = results["outliers"]
    print_row("Seconds, outlier removal on CUDA, 50,000 × 512", f"{outliers['seconds']:.3g}", results=[outliers])


def benchmark_online_learner():
    """Compare ten times the rounds with a short run. A constant time per round gives a ratio of 10."""
    large = run_worker("time_online_learner", round_count=10_000, batch_size=10)
    small = run_worker("time_online_learner", round_count=1000, batch_size=10)
    print_seconds_ratio("online learner, batch 10, 10,000 rounds against 1,000", large, small)
