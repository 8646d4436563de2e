"""Forward passes a second in float32 on other networks: `Smoothed.certify` with its set-up, beside the plain loop."""

import math
from functools import partial
from importlib.util import find_spec

import torch
from harness import print_row, run_worker
from networks import NETWORKS, REQUIRED_PACKAGES, build_network
from workers import DEVICE, GAUSSIAN_SIGMA, N0, count_plain_votes, measure_call_rate, read_clock, run_requested_worker

JOB_SECONDS = 10 if DEVICE == "cpu" else 4  # The duration of paperlib's job at the plain loop's rate.
ROUND_COUNT = 3  # The two sides alternate, since a shared host changes speed within seconds.
MIN_SAMPLES_PER_INPUT = 1000
MAX_INPUT_COUNT = 10
_MIN_BATCH_VALUES = 2**14 if DEVICE == "cpu" else 2**20
_MAX_BATCH_VALUES = 2**22 if DEVICE == "cpu" else 2**26
_MAX_BATCH_SIZE = 2**15  # Attention kernels on a GPU fail on batches of 2¹⁶.


def measure_plain_rate(model, shape, batch_size, seconds):
    image = torch.rand(1, *shape, device=DEVICE)
    run_batch = partial(count_plain_votes, lambda x: model(x.view(-1, *shape)), image, batch_size, batch_size)
    return batch_size * measure_call_rate(run_batch, seconds)


def time_plain_loop(name, batch_size):
    model, shape = build_network(name)
    return {"rate": measure_plain_rate(model.to(DEVICE), shape, batch_size, JOB_SECONDS / 2)}


def tune_plain_loop(name):
    """Find the plain loop's best batch size, and its forward passes per second at that size."""
    model, shape = build_network(name)
    model.to(DEVICE)
    rates = {}
    batch_size = 2 ** (_MIN_BATCH_VALUES // math.prod(shape)).bit_length()
    while batch_size <= min(_MAX_BATCH_SIZE, _MAX_BATCH_VALUES // math.prod(shape)):
        rates[batch_size] = max(measure_plain_rate(model, shape, batch_size, 0.1) for _ in range(2))
        if rates[batch_size] < 0.8 * max(rates.values()):
            break
        batch_size *= 2
    best_size = max(rates, key=rates.get)
    return {"batch_size": best_size, "rate": rates[best_size]}


def time_certify(name, pass_count):
    """Return the forward passes per second of one `certify` call that makes about `pass_count` of them."""
    from paperlib import Gaussian, Smoothed

    model, shape = build_network(name)
    model.to(DEVICE)
    pass_count = max(pass_count, MIN_SAMPLES_PER_INPUT)
    input_count = min(MAX_INPUT_COUNT, pass_count // MIN_SAMPLES_PER_INPUT)
    images = torch.rand(input_count, *shape)
    start_time = read_clock()
    smoothed = Smoothed(model, Gaussian(GAUSSIAN_SIGMA), precision="fp32", progress=False)
    certificate = smoothed.certify(images, pass_count // input_count - N0, n0=N0, seed=1, early_stop=False)
    return {"rate": int(certificate.evaluations.sum()) / (read_clock() - start_time)}


def benchmark_architectures():
    """Print one row for each network, from the round with the median ratio. Above 1, paperlib is faster."""
    for name in NETWORKS:
        title = f"Passes a second, {name}"
        if name in REQUIRED_PACKAGES and not find_spec(REQUIRED_PACKAGES[name]):
            print_row(title, f"not run: {REQUIRED_PACKAGES[name]} is not installed")
            continue
        run_network = partial(run_worker, script="architectures.py", name=name)
        tuned = run_network("tune_plain_loop")
        rounds = [
            (
                run_network("time_certify", pass_count=int(JOB_SECONDS * tuned["rate"])),
                run_network("time_plain_loop", batch_size=tuned["batch_size"]),
            )
            for _ in range(ROUND_COUNT)
        ]
        rounds.sort(key=lambda pair: pair[0]["rate"] / pair[1]["rate"])
        ratios = [ours["rate"] / peer["rate"] for ours, peer in rounds]
        ours, peer = rounds[ROUND_COUNT // 2]
        peer_text = f"plain, batch {tuned['batch_size']}: {peer['rate']:,.0f}"
        our_text = f"{ours['rate']:,.0f} ({ratios[0]:.2f}× to {ratios[-1]:.2f}×)"
        print_row(title, our_text, peer_text, ratios[ROUND_COUNT // 2], [ours, peer])


if __name__ == "__main__":
    # In paperlib fp32 means IEEE arithmetic, so the plain loop may not use TF32 on a GPU either.
    torch.backends.cudnn.allow_tf32 = False
    run_requested_worker(globals())
