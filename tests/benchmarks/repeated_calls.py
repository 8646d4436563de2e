"""Repeated `predict` on one image at a time, beside a plain eager loop. It runs on CUDA where that is available."""

import time
from functools import partial

import torch
from harness import check_cifar10, print_row, run_worker
from scipy.special import bdtr
from workers import (
    ALPHA,
    DEVICE,
    GAUSSIAN_SIGMA,
    PRETRAINED_MODEL,
    build_model,
    count_plain_votes,
    run_requested_worker,
)

from paperlib import Gaussian, Smoothed
from paperlib.data.loading import load_builtin_dataset

# The model, n and the number of calls. Each call has another validation image.
WORKLOADS = [(PRETRAINED_MODEL, 100, 300), ("resnet110", 32, 150)]
CUDA_WORKLOADS = [(PRETRAINED_MODEL, 100_000, 50)]
HOLDOUT_COUNT = 1000


def predict_with_plain_loop(model, n, batch_size, image):
    counts = count_plain_votes(model, image, n, batch_size)
    top_count, runner_up_count = counts.topk(2).values.tolist()
    return int(counts.argmax()) if 2 * bdtr(runner_up_count, top_count + runner_up_count, 0.5) <= ALPHA else -1


def time_call(function, image):
    """Return the seconds of one call. Every side returns a label on the host, so the device has finished."""
    start_time = time.perf_counter()
    function(image)
    return time.perf_counter() - start_time


def time_repeated_calls(model_name, n, call_count):
    """Return each side's seconds for each call. The sides alternate, so that a change in load affects them alike."""
    images, _, _ = load_builtin_dataset("cifar10").load_evaluation_data("validation", call_count, HOLDOUT_COUNT)
    images = torch.from_numpy(images).contiguous().to(DEVICE).split(1)
    model = build_model(model_name)
    batch_sizes = {min(n, size) for size in ((16, 32, 50, 128) if DEVICE == "cpu" else (1024, 4096, 16384))}
    plain_loops = [partial(predict_with_plain_loop, model, n, size) for size in batch_sizes]
    sides = {
        "plain": min(plain_loops, key=lambda loop: min(time_call(loop, images[0]) for _ in range(5))),
        "early stopping": partial(Smoothed(model, Gaussian(GAUSSIAN_SIGMA)).predict, n=n),
        "fixed budget": partial(Smoothed(model, Gaussian(GAUSSIAN_SIGMA)).predict, n=n, early_stop=False),
    }
    seconds = {name: [] for name in sides}
    for image in images:
        for name, function in sides.items():
            seconds[name].append(time_call(function, image))
    return seconds


def benchmark_repeated_calls():
    """Print the mean time of a call, including the first, which prepares the model, and the ratio without that one."""
    if not check_cifar10("Repeated predict"):
        return
    for model_name, n, call_count in WORKLOADS + (CUDA_WORKLOADS if DEVICE == "cuda" else []):
        result = run_worker(
            "time_repeated_calls", "repeated_calls.py", model_name=model_name, n=n, call_count=call_count
        )
        plain = result["plain"]
        for name in ("early stopping", "fixed budget"):
            ours = result[name]
            print_row(
                f"Milliseconds a predict, {model_name}, n = {n:,}, {name}, {call_count} calls",
                f"{1000 * sum(ours) / call_count:.1f} (first: {1000 * ours[0]:.0f}; "
                f"the others: {sum(plain[1:]) / sum(ours[1:]):.2f}×)",
                f"plain: {1000 * sum(plain) / call_count:.1f}",
                sum(plain) / sum(ours),
                [result],
            )


if __name__ == "__main__":
    run_requested_worker(globals())
