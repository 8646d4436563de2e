"""The `gpu` section: whole certification and training jobs on a GPU, beside plain loops.

Each job runs in a worker process, as `gpu.py FUNCTION 'JSON arguments'`.
"""

import torch
from harness import check_cifar10, print_row, run_worker
from workers import (
    ALPHA,
    DEVICE,
    GAUSSIAN_SIGMA,
    PRETRAINED_MODEL,
    UNIFORM_SIGMA,
    build_model,
    certify_with_plain_loop,
    load_images,
    read_clock,
    run_requested_worker,
    tune_batch_size,
)

SCRIPT = "gpu.py"
N = 100_000
IMAGE_COUNT = 500
REPEAT_COUNT = 20  # Calls on one image each, after the first. The cost of early stopping varies between images.


def measure_seconds(function, *arguments):
    start_time = read_clock()
    function(*arguments)
    return read_clock() - start_time


def time_paperlib_calls(model_name, image_counts):
    """Return the seconds of consecutive calls of one new `Hybrid`, each on further test images."""
    from paperlib import Gaussian, Hybrid, Uniform

    hybrid = Hybrid(
        build_model(model_name), Gaussian(GAUSSIAN_SIGMA), Uniform(UNIFORM_SIGMA), precision="auto", progress=False
    )
    batches = torch.from_numpy(load_images(sum(image_counts), use_cifar10=True)).split(image_counts)
    return {"seconds": [measure_seconds(lambda images: hybrid.certify(images, N, ALPHA, seed=1), b) for b in batches]}


def time_plain_calls(model_name, use_bf16, batch_size, call_count):
    """Return the seconds of the plain loop on each of `call_count` images."""
    model = build_model(model_name, use_bf16)
    images = torch.from_numpy(load_images(call_count, use_cifar10=True)).to(DEVICE)
    return {"seconds": [measure_seconds(certify_with_plain_loop, model, image, N, batch_size, 2) for image in images]}


def tune_plain_calls(model_name, use_bf16):
    return tune_batch_size(build_model(model_name, use_bf16), seconds=0.1)


def benchmark_gpu_certification():
    """Time the hybrid at n = 100,000. A plain loop has a constant cost, so one call stands for each later one."""
    for model_name, repeat_count in ((PRETRAINED_MODEL, REPEAT_COUNT), ("resnet110", 1)):
        single = run_worker("time_paperlib_calls", SCRIPT, model_name=model_name, image_counts=[1] * (1 + repeat_count))
        first_seconds, *later_seconds = single["seconds"]
        rows = [("one image, first call", first_seconds, single, 1, 0)]
        rows.append(("one image, later calls", sum(later_seconds) / repeat_count, single, 0, 1))
        if model_name == PRETRAINED_MODEL:
            many = run_worker("time_paperlib_calls", SCRIPT, model_name=model_name, image_counts=[IMAGE_COUNT])
            rows.append((f"{IMAGE_COUNT} images", many["seconds"][0], many, 1, IMAGE_COUNT - 1))
        for peer_name, use_bf16 in (("plain", False), ("plain in bf16", True)):
            job = {"model_name": model_name, "use_bf16": use_bf16}
            batch_size = run_worker("tune_plain_calls", SCRIPT, **job)["batch_size"]
            call_count = min(1 + repeat_count, 5)
            peer = run_worker("time_plain_calls", SCRIPT, **job, batch_size=batch_size, call_count=call_count)
            for title, seconds, ours, first_count, later_count in rows:
                peer_seconds = first_count * peer["seconds"][0] + later_count * min(peer["seconds"][1:])
                print_row(
                    f"Hybrid, seconds, {model_name}, {title}",
                    f"{seconds:.3f}",
                    f"{peer_name}, batch {batch_size}: {peer_seconds:.3f}",
                    peer_seconds / seconds,
                    [ours, peer],
                )


def benchmark_gpu_training():
    """Measure training steps per second with R_S. The first step, which compiles and captures, is timed apart."""
    for profile in ("gpu", "paper"):
        ours = run_worker("time_training", profile=profile, precision="auto", seconds=1.5)
        peer = run_worker("time_training", profile=profile, use_plain_loop=True, seconds=1.5)
        print_row(
            f"Training steps a second, profile {profile}, {ours['precision']}",
            f"{ours['rate']:.1f}, after {ours['setup_seconds']:.1f} s",
            f"plain: {peer['rate']:.1f}, after {peer['setup_seconds']:.1f} s",
            ours["rate"] / peer["rate"],
            [ours, peer],
        )


def benchmark_gpu():
    if DEVICE != "cuda":
        print_row("CUDA", "not run: no GPU")
        return
    if check_cifar10("Hybrid on CUDA"):
        benchmark_gpu_certification()
    benchmark_gpu_training()


if __name__ == "__main__":
    run_requested_worker(globals())
