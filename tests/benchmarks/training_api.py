"""`train_model` beside a hand-written loop, on plain cross-entropy: `python tests/benchmarks/training_api.py`.

Run it on an idle machine. Each measurement has its own process, and so its own peak memory.
"""

import json
import subprocess
import sys
import time

import torch
from host_memory import get_peak_host_bytes
from torch import nn
from torch.nn import functional as F

BATCH_SIZE = 64
REPEAT_COUNT = 3
# The image shape, the number of images and the number of epochs.
WORKLOADS = {"MLP": ((1, 8, 8), 1600, 40), "CNN": ((3, 32, 32), 2048, 2)}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_model(name):
    if name == "MLP":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 10)
        )
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 8 * 8, 10)),
    )


def compute_loss(model, images, labels):
    return F.cross_entropy(model(images), labels)


def train_by_hand(model, images, labels, epochs, fused=None):
    """Train with the optimizer and schedule of `train_model`, indexing the tensors without a DataLoader."""
    model.to(DEVICE).train()
    steps_per_epoch = len(images) // BATCH_SIZE
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4, fused=fused)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps_per_epoch)
    history = []
    for _ in range(epochs):
        loss_sum = 0
        for rows in torch.randperm(len(images)).split(BATCH_SIZE)[:steps_per_epoch]:
            optimizer.zero_grad()
            loss = compute_loss(model, images[rows].to(DEVICE), labels[rows].to(DEVICE))
            loss.backward()
            optimizer.step()
            scheduler.step()
            loss_sum += loss.detach()
        history.append(float(loss_sum) / steps_per_epoch)


def train_by_hand_fused(model, images, labels, epochs):
    train_by_hand(model, images, labels, epochs, fused=True)


def train_with_paperlib(model, images, labels, epochs):
    from paperlib import train_model

    train_model(model, (images, labels), compute_loss, epochs=epochs, batch_size=BATCH_SIZE, learning_rate=0.01)


LOOPS = {"paperlib": train_with_paperlib, "plain": train_by_hand, "plain, fused SGD": train_by_hand_fused}


def measure_loop(loop_name, model_name):
    """Return the best seconds of one call, with its set-up but without imports, and the peak memory in GB."""
    shape, image_count, epochs = WORKLOADS[model_name]
    torch.manual_seed(0)
    images = torch.rand(image_count, *shape)
    labels = torch.randint(10, (image_count,))
    LOOPS[loop_name](build_model(model_name), images[:BATCH_SIZE], labels[:BATCH_SIZE], 1)
    durations = []
    for _ in range(REPEAT_COUNT):
        model = build_model(model_name)
        start = time.perf_counter()
        LOOPS[loop_name](model, images, labels, epochs)
        durations.append(time.perf_counter() - start)
    return {"seconds": min(durations), "peak": get_peak_host_bytes() / 1e9}


def benchmark_training_api():
    """Print one row for each model and peer. A ratio above 1 means that paperlib is faster."""
    for model_name in WORKLOADS:
        results = {
            loop_name: json.loads(subprocess.check_output([sys.executable, __file__, loop_name, model_name]))
            for loop_name in LOOPS
        }
        ours = results.pop("paperlib")
        for peer_name, peer in results.items():
            print(
                f"| Seconds, train_model, small {model_name} | {ours['seconds']:.2f} "
                f"| {peer_name}: {peer['seconds']:.2f} | {peer['seconds'] / ours['seconds']:.2f}× "
                f"| {ours['peak']:.2f} / {peer['peak']:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure_loop(*sys.argv[1:])))
    else:
        print("| Measure | paperlib | Peer | Ratio | Peak GB, ours / peer |\n|---|---|---|---|---|")
        benchmark_training_api()
