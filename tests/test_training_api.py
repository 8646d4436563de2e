"""`train_model`: its data, seeds, history, checkpoints and errors."""

import copy
import math
import random
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from paperlib import Gaussian, NoisyLoss, NormalUniform, PaperlibError, RadiusLoss, Uniform, train_model
from paperlib.abstention.losses import ContrastiveLoss
from paperlib.data.labeled_data import open_labeled_data
from paperlib.models.wrappers import Network
from paperlib.training import trainer
from paperlib.training.validation import get_default_image_count, select_images
from paperlib.utils.rng import Purpose, create_rng

NOISE = Gaussian(0.25)
LABELS = torch.arange(24) % 2
IMAGES = 0.4 * torch.rand(24, 1, 4, 4, generator=torch.Generator().manual_seed(0)) + 0.6 * LABELS.view(-1, 1, 1, 1)
ARRAYS = (IMAGES, LABELS)
train = partial(train_model, epochs=3, device="cpu")


def build_model():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Dropout(0.1), nn.Linear(12, 2))


def compute_clean_loss(model, images, labels):
    return F.cross_entropy(model(images), labels)


def compute_noisy_loss(model, images, labels):
    return F.cross_entropy(model(NOISE.add_to(images)), labels)


class AugmentedDataset(Dataset):
    """Draws from each of the three global generators."""

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        offset = random.random() + np.random.random() + float(torch.rand(()))  # noqa: NPY002
        return IMAGES[index] + offset / 30, int(LABELS[index])


class StreamedDataset(IterableDataset):
    def __iter__(self):
        return map(AugmentedDataset().__getitem__, range(len(LABELS)))


DATA_FACTORIES = {
    "arrays": lambda: ARRAYS,
    "dataset": AugmentedDataset,
    "iterable": StreamedDataset,
    "loader": lambda: DataLoader(AugmentedDataset(), 7, shuffle=True),
    "seeded loader": lambda: DataLoader(AugmentedDataset(), 7, True, generator=torch.Generator().manual_seed(3)),
}
each_data_form = pytest.mark.parametrize("create_data", DATA_FACTORIES.values(), ids=DATA_FACTORIES)


def assert_same_result(actual, expected):
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert actual.history == expected.history


def draw_from_global_generators():
    return random.random(), np.random.random(), float(torch.rand(()))  # noqa: NPY002


def seed_global_generators(seed):
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.manual_seed(seed)


def test_train_model_matches_hand_written_loop():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    expected = copy.deepcopy(model)
    optimizer = torch.optim.SGD(expected.parameters(), 0.3, momentum=0.9, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    batches = [(IMAGES[:12], LABELS[:12]), (IMAGES[12:], LABELS[12:])]
    losses = []
    learning_rates = []
    for images, labels in batches * 3:
        optimizer.zero_grad()
        loss = compute_clean_loss(expected, images, labels)
        loss.backward()
        losses.append(loss.item())
        learning_rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    result = train(model, batches, compute_clean_loss, learning_rate=0.3, weight_decay=0.01)
    torch.testing.assert_close(result.model.state_dict(), expected.state_dict())
    assert result.history == [
        {
            "epoch": index + 1,
            "loss": pytest.approx(np.mean(losses[2 * index : 2 * index + 2]), rel=1e-5),
            "learning_rate": pytest.approx(learning_rates[2 * index]),
            "validation_accuracy": None,
        }
        for index in range(3)
    ]


@each_data_form
def test_train_model_same_seed_gives_same_weights_and_preserves_generators(create_data):
    data = create_data()
    results = []
    for global_seed, seed in [(1, 0), (2, 0), (2, 1)]:
        seed_global_generators(global_seed)
        expected_draws = draw_from_global_generators()
        seed_global_generators(global_seed)
        results.append(train(build_model, data, compute_noisy_loss, batch_size=7, seed=seed, validation_data=data))
        assert draw_from_global_generators() == expected_draws
    assert_same_result(results[0], results[1])
    assert results[1].history[0]["loss"] != results[2].history[0]["loss"]


def test_train_model_preserves_module_and_loader_generator():
    model = build_model()
    expected_state = copy.deepcopy(model.state_dict())
    loader = DATA_FACTORIES["seeded loader"]()
    result = train(model, loader, compute_noisy_loss, validation_data=loader)
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)
    assert model.training
    assert torch.equal(loader.generator.get_state(), torch.Generator().manual_seed(3).get_state())
    assert type(result.model) is nn.Sequential
    assert not result.model.training


@pytest.mark.parametrize("form", ["dataset", "iterable", "loader", "seeded loader"])
def test_train_model_augments_afresh_in_each_epoch(form):
    pixels = []

    def record_pixels(model, images, labels):
        pixels.extend(images[:, 0, 0, 0].tolist())
        return compute_clean_loss(model, images, labels)

    train(build_model, DATA_FACTORIES[form](), record_pixels, batch_size=7)
    assert len(set(pixels)) == len(pixels) == 3 * (21 if form == "dataset" else 24)


@pytest.mark.parametrize("loss", [compute_noisy_loss, NoisyLoss(NOISE, "consistency")], ids=["function", "built-in"])
def test_train_model_arrays_dataset_and_file_give_same_weights(loss, tmp_path):
    pixels = (255 * IMAGES).byte()
    np.savez(tmp_path / "x.npz", x_train=pixels, y_train=LABELS, x_test=pixels, y_test=LABELS)
    order = create_rng(0, Purpose.SPLITTING).permutation(24)
    run = partial(train, build_model, loss=loss, batch_size=8, flip=True, max_translation=1, validation_data=ARRAYS)
    expected = run(tmp_path / "x.npz")  # It shuffles a file's images once, in `order`.
    for data in [(pixels.numpy()[order], LABELS.numpy()[order]), TensorDataset(pixels[order] / 255, LABELS[order])]:
        torch.testing.assert_close(run(data).model.state_dict(), expected.model.state_dict())


def test_train_model_validation_does_not_change_weights():
    plain = train(build_model, ARRAYS, compute_noisy_loss, batch_size=8)
    validated = train(
        build_model,
        ARRAYS,
        compute_noisy_loss,
        batch_size=8,
        validation_data=AugmentedDataset(),
        on_epoch_end=lambda model, record: draw_from_global_generators(),
    )
    torch.testing.assert_close(validated.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_train_model_validation_accuracy_is_under_validation_noise():
    data = (IMAGES.repeat(10, 1, 1, 1), LABELS.repeat(10))
    run = partial(train, build_model, data, compute_clean_loss, epochs=10, validation_data=data)
    assert run().history[-1]["validation_accuracy"] == 1
    assert 0.3 < run(validation_noise=Gaussian(100)).history[-1]["validation_accuracy"] < 0.7


def compute_loss_under(noise, model, images, labels):
    return F.cross_entropy(model(noise.add_to(images)), labels)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (compute_noisy_loss, NOISE),
        (lambda model, images, labels: 2 * compute_noisy_loss(model, images, labels), NOISE),
        (partial(compute_loss_under, Uniform(0.1)), Uniform(0.1)),
        (lambda model, images, labels, base=NoisyLoss(NOISE): base(model, images, labels), NOISE),  # noqa: B008
        (lambda model, x, y, other=Uniform(0.1): compute_noisy_loss(model, other.add_to(x), y), None),  # noqa: B008
        (compute_clean_loss, None),
        (NoisyLoss(NormalUniform(0.1, 0.2), "R_S"), NormalUniform(0.1, 0.2)),
        (RadiusLoss(NOISE, Uniform(0.3)), NOISE),
    ],
)
def test_train_model_validates_under_only_noise_of_loss(loss, expected, capsys):
    assert train(build_model, ARRAYS, loss, epochs=1, validation_data=ARRAYS).validation_noise == expected
    assert ("clean images" in capsys.readouterr().err) == (expected is None)


def test_select_images_samples_sorted_loader_like_arrays():
    data = (torch.arange(500.0)[:, None], torch.arange(500) // 250)
    expected = select_images(open_labeled_data(data), 100)
    actual = select_images(open_labeled_data(DataLoader(TensorDataset(*data), 32)), 100)
    torch.testing.assert_close(actual, expected)
    assert len(actual[0].unique()) == 100
    assert 35 < actual[1].sum() < 65


def test_default_validation_image_count_is_capped():
    assert [get_default_image_count(count, (3, 32, 32)) for count in (500, 10_000, 10**6)] == [100, 500, 1000]
    assert get_default_image_count(10**6, (3, 224, 224)) == 222


def test_train_model_calls_on_epoch_end_in_evaluation_mode():
    calls = []
    result = train(
        build_model,
        ARRAYS,
        compute_noisy_loss,
        on_epoch_end=lambda model, record: calls.append((model, model.training, record)),
    )
    assert calls == [(result.model, False, record) for record in result.history]
    assert result.model[1].num_batches_tracked == 3


def interrupt_at_step(monkeypatch, step_index):
    """Save after every step, and raise KeyboardInterrupt once before `step_index`. Return the steps taken."""
    steps = []
    take_step = trainer.Trainer.step

    def record_step(self):
        steps.append(self.completed_steps)
        if len(steps) == step_index + 1:
            raise KeyboardInterrupt
        return take_step(self)

    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer.Trainer, "step", record_step)
    return steps


@each_data_form
def test_train_model_resumes_within_epoch_to_same_result(create_data, tmp_path, monkeypatch):
    run = partial(train, build_model, create_data(), compute_noisy_loss, batch_size=7, validation_data=ARRAYS)
    expected = run()
    steps = interrupt_at_step(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "checkpoint")
    assert_same_result(run(checkpoint=tmp_path / "checkpoint"), expected)
    assert steps[5:8] == [5, 5, 6]
    step_count = len(steps)
    assert_same_result(run(checkpoint=tmp_path / "checkpoint"), expected)
    assert len(steps) == step_count


@pytest.mark.skipif(sys.platform != "linux", reason="spawned workers take seconds to start")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_train_model_resumes_loader_with_persistent_workers(tmp_path, monkeypatch):
    loader = DataLoader(
        AugmentedDataset(), 8, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    run = partial(train, build_model, loader, compute_noisy_loss, epochs=2)
    expected = run()
    interrupt_at_step(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "checkpoint")
    assert_same_result(run(checkpoint=tmp_path / "checkpoint"), expected)


def test_train_model_arrays_give_each_full_batch_once_per_epoch(monkeypatch):
    monkeypatch.setattr("paperlib.training.batches._PREFETCH_VALUE_COUNT", 3 * 5 * 16)  # Three batches per read.
    batches = {"arrays": [], "dataset": []}

    def record_batch(name, model, images, labels):
        batches[name].append((images, labels))
        return compute_clean_loss(model, images, labels)

    train(build_model, ARRAYS, partial(record_batch, "arrays"), batch_size=5)
    train(build_model, TensorDataset(*ARRAYS), partial(record_batch, "dataset"), batch_size=5)
    torch.testing.assert_close(batches["arrays"], batches["dataset"], rtol=0, atol=0)
    assert [len(labels) for _, labels in batches["arrays"]] == [5] * 12
    assert len(torch.cat([images for images, _ in batches["arrays"][:4]]).unique(dim=0)) == 20


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_train_model_resumes_channels_last_model_after_callback_error(optimizer, tmp_path):
    def stop_training(model, record):
        raise KeyboardInterrupt

    data = (IMAGES.repeat(1, 3, 4, 4), LABELS)
    run = partial(train, Network("compact", (3, 16, 16), 2), data, compute_noisy_loss, epochs=2, optimizer=optimizer)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "checkpoint", on_epoch_end=stop_training)
    epochs = []
    resumed = run(checkpoint=tmp_path / "checkpoint", on_epoch_end=lambda model, record: epochs.append(record["epoch"]))
    assert epochs == [2]
    assert_same_result(resumed, run())


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model": build_model()}, "model"),
        ({"train_data": (IMAGES, torch.cat([LABELS[:-1], 1 - LABELS[-1:]]))}, "train_data"),
        ({"train_data": AugmentedDataset()}, "train_data"),
        ({"loss": compute_clean_loss}, "loss"),
        ({"loss": NoisyLoss(NOISE)}, "loss"),
        ({"validation_data": ARRAYS}, "validation_data"),
        ({"seed": 1}, "seed"),
        ({"epochs": 2}, "settings"),
        ({"learning_rate": 0.01}, "settings"),
    ],
)
def test_train_model_rejects_checkpoint_of_other_job(changes, name, tmp_path):
    arguments = {"model": build_model, "train_data": ARRAYS, "loss": compute_noisy_loss, "epochs": 1}
    train(**arguments, checkpoint=tmp_path / "checkpoint")
    content = (tmp_path / "checkpoint").read_bytes()
    with pytest.raises(PaperlibError, match=f"differs in .*{name}"):
        train(**arguments | changes, checkpoint=tmp_path / "checkpoint")
    assert (tmp_path / "checkpoint").read_bytes() == content


@pytest.mark.parametrize(
    "changes",
    [
        {"noise": Gaussian(0.3)},
        {"options": SimpleNamespace(weight=2)},
        {"factors": {"scale": [2]}},
        {"distribution": torch.distributions.Normal(0, 2)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_train_model_rejects_checkpoint_after_notebook_global_changes(changes, tmp_path):
    namespace = {
        "__name__": "__main__",
        "F": F,
        "noise": NOISE,
        "options": SimpleNamespace(weight=1),
        "factors": {"scale": [1]},
        "distribution": torch.distributions.Normal(0, 1),
    }
    source = """
def compute_loss(model, images, labels):
    logits = model(noise.add_to(images) + distribution.sample())
    return options.weight * factors["scale"][0] * F.cross_entropy(logits, labels)
"""

    def run_cell():
        exec(source, namespace)
        return train(build_model, ARRAYS, namespace["compute_loss"], epochs=1, checkpoint=tmp_path / "checkpoint")

    assert_same_result(run_cell(), run_cell())
    namespace |= changes
    with pytest.raises(PaperlibError, match="differs in loss"):
        run_cell()


NOTEBOOK_CELL = """
settings = {"temperature": 1.0}
teacher = nn.Dropout()
transform = np.vectorize(np.abs, otypes="f")

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.result = nn.Linear(16, 2)

    def forward(self, images):
        return self.result(images.flatten(1)) / settings["temperature"]

def compute_loss(model, images, labels):
    return F.cross_entropy(model(teacher(torch.from_numpy(transform(images.numpy())))), labels)
"""


@pytest.mark.parametrize(
    ("statement", "name"),
    [("settings['temperature'] = 2.0", "model"), ("teacher.eval()", "loss"), ("transform.otypes = 'd'", "loss")],
)
def test_train_model_rejects_checkpoint_after_indirect_change(statement, name, tmp_path):
    namespace = {"__name__": "__main__", "F": F, "nn": nn, "np": np, "torch": torch}
    exec(NOTEBOOK_CELL, namespace)
    run = partial(train, namespace["Model"], ARRAYS, namespace["compute_loss"], epochs=1, checkpoint=tmp_path / "saved")
    namespace["result"] = run()  # The attribute `self.result` is not this global.
    assert_same_result(run(), namespace["result"])
    exec(statement, namespace)
    with pytest.raises(PaperlibError, match=f"differs in {name}:"):
        run()


def test_train_model_rejects_checkpoint_after_builtin_loss_or_its_noise_changes(tmp_path):
    def create_noise(factor):
        class ScaledNoise(Gaussian):
            def sample(self, shape, seed=None):
                return factor * Gaussian.sample(self, shape, seed)

        return ScaledNoise(0.25)

    run = partial(train, build_model, ARRAYS, epochs=1, checkpoint=tmp_path / "checkpoint")
    assert_same_result(*(run(NoisyLoss(create_noise(1), "consistency")) for _ in range(2)))
    for loss in (NoisyLoss(create_noise(2), "consistency"), NoisyLoss(create_noise(1), "consistency", 1)):
        with pytest.raises(PaperlibError, match="differs in loss"):
            run(loss)


def test_train_model_with_unseeded_augmentation_warns_and_resumes(tmp_path, capsys):
    class UnseededDataset(AugmentedDataset):
        def __getitem__(self, index):
            return IMAGES[index] * np.random.default_rng().random(), LABELS[index]

    run = partial(train, build_model, UnseededDataset(), compute_clean_loss, epochs=1, checkpoint=tmp_path / "saved")
    assert_same_result(run(), run())
    assert "seed does not control" in capsys.readouterr().err


def test_train_model_supports_lazy_skipped_and_frozen_layers_on_tabular_data():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = nn.Linear(16, 16).requires_grad_(False)
            self.late = nn.Linear(16, 16)
            self.head = nn.LazyLinear(2)
            self.step_count = 0

        def forward(self, x):
            self.step_count += self.training
            return self.head(self.late(x) if self.step_count > 1 else self.frozen(x))

    model = Model()
    result = train(model, (10 * IMAGES.flatten(1).double() - 5, LABELS), compute_clean_loss)
    assert torch.equal(result.model.frozen.weight, model.frozen.weight)
    assert not torch.equal(result.model.late.weight, model.late.weight)


def test_train_model_encoder_loss_returns_encoder_without_head_or_accuracy():
    result = train("tiny", "digits", ContrastiveLoss("supcon", 0.1), epochs=1, batch_size=500)
    assert result.model(torch.zeros(1, 1, 8, 8)).shape == (1, 512)
    assert result.history[0]["validation_accuracy"] is None


def test_train_model_bf16_autocasts_and_keeps_float32_weights():
    dtypes = set()

    def record_dtype(model, images, labels):
        logits = model(images)
        dtypes.add(logits.dtype)
        return F.cross_entropy(logits, labels)

    result = train(build_model, ARRAYS, record_dtype, precision="bf16")
    assert dtypes == {torch.bfloat16}
    assert result.model[0].weight.dtype == torch.float32


class ShrinkingLoader:
    def __len__(self):
        return 3

    def __iter__(self):
        return iter([ARRAYS, ARRAYS])


OUTER_MODEL = build_model()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": ARRAYS, "train_data": build_model()}, r"order of the arguments is \(model, train_data, loss\)"),
        ({"model": compute_noisy_loss}, r"order of the arguments is \(model, train_data, loss\)"),
        ({"train_data": compute_noisy_loss, "loss": ARRAYS}, "got the loss second"),
        ({"train_data": (LABELS, IMAGES)}, r"order \(images, labels\)"),
        ({"loss": lambda x, y, model: compute_clean_loss(model, x, y)}, r"order \(model, images, labels\)"),
        ({"loss": F.cross_entropy}, r"order \(model, images, labels\)"),
        ({"loss": nn.CrossEntropyLoss()}, r"got one of \(input, target\)"),
        ({"loss": NOISE}, "pass NoisyLoss"),
        ({"loss": lambda model, x, y: model(x).sum() * math.nan}, "finite value, got nan on the first batch"),
        ({"loss": lambda model, x, y: (0 * model(x)).sqrt().sum()}, "diverged by step 2.*root"),
        ({"loss": lambda model, x, y: (0 * model(x)).sqrt().sum(), "epochs": 1}, "diverged.*weights"),
        ({"loss": lambda model, x, y: model(x).sum(1)}, r"scalar tensor, got shape \(24,\)"),
        ({"loss": lambda model, x, y: model(x).sum().item()}, "scalar tensor, got a float"),
        ({"loss": lambda model, x, y: model(x).sum().detach()}, "requires_grad=False"),
        ({"loss": lambda model, x, y: OUTER_MODEL(x).sum()}, "no weight of it received a gradient"),
        ({"train_data": DataLoader(TensorDataset(IMAGES[:0], LABELS[:0]))}, "train_data is empty"),
        ({"train_data": DataLoader(TensorDataset(*ARRAYS), 50, drop_last=True)}, "train_data is empty"),
        ({"validation_data": []}, "validation_data is empty"),
        ({"train_data": iter([ARRAYS])}, "iterable once per epoch"),
        ({"train_data": ShrinkingLoader()}, "3 batches in every epoch, got fewer"),
        ({"train_data": (4 * IMAGES - 2, LABELS)}, "train_data .* look normalized"),
        ({"train_data": DataLoader(TensorDataset(4 * IMAGES - 2, LABELS), 8)}, "train_data .* look normalized"),
        ({"validation_data": (4 * IMAGES - 2, LABELS)}, "validation_data .* look normalized"),
        ({"validation_data": (IMAGES.repeat(1, 3, 1, 1), LABELS)}, "fails on the images of validation_data"),
        ({"train_data": (IMAGES, LABELS + 1), "loss": NoisyLoss(NOISE)}, "below the model's 2 outputs"),
        ({"train_data": DataLoader(TensorDataset(*ARRAYS), 8), "batch_size": 4}, "the DataLoader's 8, got 4"),
        ({"train_data": (IMAGES.flatten(1), LABELS), "flip": True}, r"need images \[N, C, H, W\]"),
        ({"model": "tiny"}, "needs a name or a path"),
        ({"model": nn.Flatten()}, "requires_grad=True"),
        ({"on_epoch_end": lambda record: None}, r"function of \(model, record\)"),
        ({"validation_noise": 0.5}, "must be a Noise"),
        ({"epochs": 0}, "epochs must be"),
        ({"weight_decay": -1}, "weight_decay must not be negative"),
        ({"optimizer": "lion"}, "optimizer must be one of"),
    ],
)
def test_train_model_bad_input_raises_one_line_error(changes, message):
    with pytest.raises(PaperlibError, match=message) as error:
        train(**{"model": build_model, "train_data": ARRAYS, "loss": compute_noisy_loss} | changes)
    assert "\n" not in str(error.value)
