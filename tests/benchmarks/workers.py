"""One measurement per process, so that each has its own peak memory: `workers.py FUNCTION 'JSON arguments'`.

Each function imports only what it measures, because the cold-start benchmark includes the time of the imports.
"""

import json
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from host_memory import get_peak_host_bytes
from torch.nn import functional as F

PRETRAINED_MODEL = "cifar10-nu-0.50-beta3"
ALPHA = 0.001
N0 = 100
GAUSSIAN_SIGMA = 0.6
UNIFORM_SIGMA = 0.65
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZES = (16, 32, 64, 128, 256, 1024) if DEVICE == "cpu" else (256, 1024, 4096, 16384)


def read_clock():
    """Return the time in seconds, after the device has finished its queued work."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_call_rate(function, seconds):
    """Return the calls of `function` per second, after one warm-up call."""
    function()
    start_time = read_clock()
    call_count = 0
    while not call_count or read_clock() - start_time < seconds:
        function()
        call_count += 1
    return call_count / (read_clock() - start_time)


def build_model(name, use_bf16=False):
    """Build a model on the device. With `use_bf16`, it has the usual hand tuning: bf16 and the channels-last layout."""
    if use_bf16:
        model = build_model(name).to(torch.bfloat16, memory_format=torch.channels_last)
        return lambda images: model(images.to(torch.bfloat16, memory_format=torch.channels_last))
    torch.manual_seed(0)
    if name == PRETRAINED_MODEL:
        from paperlib import load_model

        return load_model(name).to(DEVICE)
    if name.startswith("resnet"):
        from paperlib.models.wrappers import Network

        return Network(name).eval().to(DEVICE)
    from torchvision.models import get_model

    model = get_model(name, num_classes=10)
    # Without batch-norm statistics, the activations decay to denormal numbers, which are slow.
    with torch.no_grad():
        for _ in range(30):
            model(torch.rand(8, 3, 32, 32))
    return model.eval().to(DEVICE)


def load_images(image_count, use_cifar10):
    """Return CIFAR-10 test images, or random images of the same shape."""
    if not use_cifar10:
        return np.random.default_rng(0).random((image_count, 3, 32, 32), np.float32)
    from paperlib.data.loading import load_builtin_dataset

    images, _, _ = load_builtin_dataset("cifar10").load_evaluation_data("test", image_count, 0)
    return np.ascontiguousarray(images)


@torch.no_grad()
def count_plain_votes(model, image, n, batch_size, is_uniform=False):
    """Count votes with the usual loop: one image, fresh noise, eager float32."""
    counts = torch.zeros(10, dtype=torch.long, device=DEVICE)
    for start in range(0, n, batch_size):
        copies = image.repeat(min(batch_size, n - start), 1, 1, 1)
        if is_uniform:
            noise = (2 * torch.rand_like(copies) - 1) * UNIFORM_SIGMA * 3**0.5
        else:
            noise = torch.randn_like(copies) * GAUSSIAN_SIGMA
        counts += torch.bincount(model(copies + noise).argmax(1), minlength=10)
    return counts.cpu()


def tune_plain_loop(model_name):
    return tune_batch_size(build_model(model_name), seconds=1)


def tune_batch_size(model, seconds):
    """Find the plain loop's best batch size, and its forward passes per second at that size."""
    image = torch.rand(1, 3, 32, 32, device=DEVICE)
    rates = {}
    for batch_size in BATCH_SIZES:
        run_batch = partial(count_plain_votes, model, image, batch_size, batch_size)
        rates[batch_size] = batch_size * measure_call_rate(run_batch, seconds)
        if rates[batch_size] < 0.7 * max(rates.values()):
            break
    best_batch_size = max(rates, key=rates.get)
    return {"batch_size": best_batch_size, "rate": rates[best_batch_size]}


def certify_with_plain_loop(model, image, n, batch_size, component_count):
    """Return the lower confidence bound of each component."""
    from scipy.special import betaincinv

    bounds = []
    for is_uniform in (False, True)[:component_count]:
        top_class = count_plain_votes(model, image, N0, batch_size, is_uniform).argmax()
        top_class_count = count_plain_votes(model, image, n, batch_size, is_uniform)[top_class].item()
        bounds.append(betaincinv(top_class_count, n - top_class_count + 1, ALPHA / component_count))
    return bounds


def time_plain_loop(model_name, image_count, n, batch_size, component_count=1, use_cifar10=False):
    """Time certification with the plain loop."""
    import scipy.special  # noqa: F401 (imports are not timed)

    model = build_model(model_name)
    images = torch.from_numpy(load_images(image_count, use_cifar10)).to(DEVICE)
    start_time = read_clock()
    for image in images:
        certify_with_plain_loop(model, image, n, batch_size, component_count)
    return {
        "seconds": read_clock() - start_time,
        "image_count": image_count,
        "pass_count": image_count * component_count * (n + N0),
    }


def time_paperlib(model_name, image_count, n, precision, component_count=1, early_stop=False, use_cifar10=False):
    """Time certification with paperlib, including fusion and the search for a batch size."""
    from paperlib import Gaussian, Hybrid, Smoothed, Uniform

    model = build_model(model_name)
    images = load_images(image_count, use_cifar10)
    start_time = read_clock()
    options = {"precision": precision, "progress": False}
    if component_count == 1:
        classifier = Smoothed(model, Gaussian(GAUSSIAN_SIGMA), **options)
    else:
        classifier = Hybrid(model, Gaussian(GAUSSIAN_SIGMA), Uniform(UNIFORM_SIGMA), **options)
    certificate = classifier.certify(images, n, ALPHA, seed=1, early_stop=early_stop)
    return {
        "seconds": read_clock() - start_time,
        "image_count": image_count,
        "pass_count": int(certificate.evaluations.sum()),
        "l2": certificate.l2.tolist(),
    }


def time_art(model_name, image_count, n, batch_size=32, component_count=1, use_cifar10=False):
    """Time certification with ART. It has no uniform certificate, so a second component is Gaussian too."""
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    model = build_model(model_name)
    images = load_images(image_count, use_cifar10)
    np.random.seed(0)  # noqa: NPY002 (ART draws from the global generator)
    start_time = read_clock()
    for sigma in (GAUSSIAN_SIGMA, UNIFORM_SIGMA)[:component_count]:
        options = {"sample_size": N0, "scale": sigma, "alpha": ALPHA / component_count}
        classifier = PyTorchRandomizedSmoothing(model, torch.nn.CrossEntropyLoss(), (3, 32, 32), 10, **options)
        _, radii = classifier.certify(images, n, batch_size=batch_size)
    return {"seconds": read_clock() - start_time, "image_count": image_count, "l2": radii.tolist()}


def tune_art(model_name):
    """Find ART's best batch size, after one warm-up run."""
    time_art(model_name, 1, 100)
    seconds = {batch_size: time_art(model_name, 1, 8192, batch_size)["seconds"] for batch_size in BATCH_SIZES}
    return {"batch_size": min(seconds, key=seconds.get)}


def measure_matmul_limit(model_name, precision):
    """Return the forward passes per second if the model's FLOPs ran at the best matmul rate, with no other cost."""
    from torch.utils.flop_counter import FlopCounterMode

    from paperlib.inference.devices import DTYPES

    model = build_model(model_name)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.rand(1, 3, 32, 32, device=DEVICE))
    flop_rates = []
    sizes = (512, 1024, 2048) if DEVICE == "cpu" else (8192,)
    for size in sizes:
        matrix = torch.rand(size, size, device=DEVICE).to(DTYPES[precision])
        # A 1 × 1 convolution is the same product. It reaches oneDNN, where a float32 matmul goes to MKL.
        pixels = matrix.view(size // 64, 8, 8, size).permute(0, 3, 1, 2)
        for multiply in (partial(torch.mm, matrix, matrix), partial(F.conv2d, pixels, matrix[..., None, None])):
            flop_rates.append(2 * size**3 * measure_call_rate(multiply, 0.3))
    return {"flops": max(flop_rates), "rate": max(flop_rates) / counter.get_total_flops()}


def run_plain_training_step(model, optimizer, images, labels, batch_size, rng):
    """Take one SGD step on R_S. It omits the augmentation and Muon's extra work."""
    indices = rng.integers(len(images), size=batch_size)
    inputs = torch.from_numpy(images[indices]).to(DEVICE) / 255
    targets = torch.from_numpy(labels[indices]).to(DEVICE)

    def sample_gaussian():
        return torch.randn_like(inputs) * 0.5

    def sample_uniform():
        return (2 * torch.rand_like(inputs) - 1) * 0.75

    noises = (sample_gaussian() + sample_uniform(), sample_gaussian(), sample_uniform())
    anchor, *others = (model(inputs + noise).log_softmax(1) for noise in noises)
    penalty = sum(F.kl_div(other, anchor, reduction="batchmean", log_target=True) for other in others)
    optimizer.zero_grad()
    (F.nll_loss(anchor, targets) + 3 * penalty).backward()
    optimizer.step()


def time_training(profile, use_plain_loop=False, image_count=50_000, seconds=5, **recipe_changes):
    """Return the training steps per second with R_S. By default there are as many images as in CIFAR-10."""
    from paperlib import NormalUniform
    from paperlib.models.wrappers import Network
    from paperlib.smoothing.losses import NoisyLoss
    from paperlib.training.config import PROFILES
    from paperlib.training.trainer import Trainer

    recipe = replace(PROFILES[profile].recipe, warmup_fraction=0, **recipe_changes)
    model = Network(recipe.architecture).to(DEVICE)
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(image_count, 3, 32, 32), dtype=np.uint8)
    labels = rng.integers(10, size=image_count)
    if use_plain_loop:
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        run_step = partial(run_plain_training_step, model, optimizer, images, labels, recipe.batch_size, rng)
        precision = "fp32"
    else:
        trainer = Trainer(model, images, labels, NoisyLoss(NormalUniform(0.5, 0.433), "R_S", 3), recipe, 0)
        run_step = trainer.step
        precision = trainer.precision
    start_time = time.perf_counter()
    run_step()
    setup_seconds = read_clock() - start_time
    return {"rate": measure_call_rate(run_step, seconds), "setup_seconds": setup_seconds, "precision": precision}


def get_peak_bytes():
    """Return the peak memory of the device on which the worker computes."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return get_peak_host_bytes()


def run_requested_worker(namespace):
    """Call the function of `namespace` that the command line names. Print its result and the peak memory as JSON."""
    worker_name, arguments_json = sys.argv[1:]
    result = namespace[worker_name](**json.loads(arguments_json))
    print(json.dumps(result | {"peak_gb": get_peak_bytes() / 1e9}))


if __name__ == "__main__":
    run_requested_worker(globals())
