"""The measurements of neighbors.py, one per process: `neighbor_workers.py FUNCTION 'JSON arguments'`."""

import json
import sys
import time
from operator import itemgetter

import numpy as np
import torch
from host_memory import get_peak_host_bytes
from sklearn.neighbors import KNeighborsClassifier

from paperlib import AbstainingNeighbors

FEATURE_COUNT = 512


def generate_features(row_count, seed):
    """Return features and labels of ten overlapping classes, whose spectrum decays as an encoder's does."""
    distribution_rng = np.random.default_rng(0)
    basis, _ = np.linalg.qr(distribution_rng.normal(size=(FEATURE_COUNT, FEATURE_COUNT)))
    mixing_matrix = (basis / np.arange(1, FEATURE_COUNT + 1)[:, None] ** 0.5).astype(np.float32)
    centers = distribution_rng.normal(0, 0.6, (10, FEATURE_COUNT)).astype(np.float32)
    rng = np.random.default_rng(seed)
    labels = rng.integers(10, size=row_count)
    features = np.empty((row_count, FEATURE_COUNT), np.float32)
    for start in range(0, row_count, 10_000):  # Chunks keep the temporary arrays out of the peak memory.
        rows = slice(start, start + 10_000)
        noise = rng.standard_normal(features[rows].shape, np.float32)
        features[rows] = (centers[labels[rows]] + noise) @ mixing_matrix + 1
    return features, labels


def generate_isotropic_features(row_count, feature_count, seed):
    """Return standard normal features and random labels. No projection helps on them."""
    rng = np.random.default_rng(seed)
    return rng.standard_normal((row_count, feature_count), np.float32), rng.integers(10, size=row_count)


def load_cifar10_features(encoder, split):
    from paperlib.data.loading import load_builtin_dataset
    from paperlib.jobs.encoder_recipes import get_pretrained_encoder_name
    from paperlib.jobs.encoding import load_features
    from paperlib.models.loading import ModelSpec

    return load_features(ModelSpec(get_pretrained_encoder_name(encoder)), load_builtin_dataset("cifar10"), split, None)


def insert_duplicates(features, labels, fraction):
    """Overwrite a random `fraction` of the rows with the zero vector of class 0, as for inputs with no activation."""
    indices = np.random.default_rng(4).choice(len(features), round(fraction * len(features)), replace=False)
    features[indices] = 0
    labels[indices] = 0


def load_problem(source, point_count, query_count, feature_count=FEATURE_COUNT, duplicate_fraction=0):
    """Return labeled points and labeled queries. `source` is "synthetic", "isotropic", or an encoder of CIFAR-10."""
    if source == "synthetic":
        splits = generate_features(point_count, seed=1), generate_features(query_count, seed=2)
    elif source == "isotropic":
        splits = (
            generate_isotropic_features(point_count, feature_count, seed=1),
            generate_isotropic_features(query_count, feature_count, seed=2),
        )
    else:
        splits = load_cifar10_features(source, "train"), load_cifar10_features(source, "test")
    if duplicate_fraction:
        for features, labels in splits:
            insert_duplicates(features, labels, duplicate_fraction)
    return splits


def create_model(task, device="cpu"):
    if task == "sklearn":
        return KNeighborsClassifier(1, algorithm="brute")
    return AbstainingNeighbors(sigma=1 if task == "outliers" else 0, device=device)


def time_task(task, train, test, n3=1, device="cpu"):
    """Time fitting and `task`, which is "sklearn", "predict", "attack", or "outliers" for the fit alone."""
    queries, query_labels = test
    directions = np.random.default_rng(3).standard_normal((*queries.shape, n3)) if task == "attack" else None
    start_time = time.perf_counter()
    model = create_model(task, device).fit(*train)
    if task == "outliers":
        outputs = model.kept_
    elif task == "attack":
        outputs = model.critical_tau(queries, query_labels, directions)
    else:
        outputs = model.predict(queries)
    return {"seconds": time.perf_counter() - start_time, "outputs": outputs.tolist()}


def time_neighbors(task, n3=1, repeat_count=1, **problem):
    """Return the fastest of `repeat_count` runs of `task` on the CPU, each with a new fit."""
    train, test = load_problem(**problem)
    return min((time_task(task, train, test, n3) for _ in range(repeat_count)), key=itemgetter("seconds"))


def time_single_queries(task, **problem):
    """Time one call of `predict` for each query, after the fit. Work that the first call sets up counts."""
    train, (queries, _) = load_problem(**problem)
    model = create_model(task).fit(*train)
    start_time = time.perf_counter()
    outputs = [model.predict(query[None]).item() for query in queries]
    return {"seconds": time.perf_counter() - start_time, "outputs": outputs}


def time_neighbors_on_gpu(**problem):
    """Time every task in one process, after a small fit has loaded CUDA's kernels. Peak memory is the device's."""
    train, test = load_problem(**problem)
    create_model("outliers", "cuda").fit(train[0][:1000], train[1][:1000])
    results = {}
    for task in ("predict", "outliers", "attack", "sklearn"):
        torch.cuda.reset_peak_memory_stats()
        results[task] = time_task(task, train, test, device="cuda")
        results[task]["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        if task != "sklearn" and results[task]["peak_gb"] * 1e9 < train[0].nbytes:
            sys.exit(f"The task {task} must run on the GPU, but used {results[task]['peak_gb']:.3f} GB there.")
    return results


def time_online_learner(round_count, batch_size):
    """Time `learn` on random points, each of which adds two pieces to the total loss."""
    from paperlib.abstention.online import learn
    from paperlib.abstention.tradeoff import Tradeoff

    point_count = round_count * batch_size
    rng = np.random.default_rng(0)
    distances = rng.uniform(0, 0.6, point_count)
    critical_taus = rng.uniform(0.4, 1, point_count)
    points = Tradeoff(distances, critical_taus, np.zeros(point_count, bool), np.full(point_count, np.nan))
    start_time = time.perf_counter()
    history = learn(points, batch_size, tau_max=1.0, seed=0)
    return {"seconds": time.perf_counter() - start_time, "regret": history.regret}


def main(worker_name, arguments_json):
    result = globals()[worker_name](**json.loads(arguments_json))
    print(json.dumps(result | {"peak_gb": get_peak_host_bytes() / 1e9}))


if __name__ == "__main__":
    main(*sys.argv[1:])
