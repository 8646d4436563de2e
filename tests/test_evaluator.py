"""The optimized model computes the user's function, and the user's module is not modified."""

import copy
import logging
import time
from types import SimpleNamespace

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from paperlib import Gaussian, PaperlibError, Smoothed
from paperlib.inference import devices, winograd
from paperlib.inference.batching import SEARCH_INTERVAL_SECONDS, BatchSizeTuner
from paperlib.inference.evaluator import create_evaluator
from paperlib.inference.fusion import fuse_model
from paperlib.inference.model_checks import create_probe_inputs
from paperlib.models.wrappers import Network


def randomize_batch_norms(model):
    """Randomize the batch norms' statistics and scales, so that folding them has an effect."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(1, 3)
            if layer.affine:
                nn.init.uniform_(layer.weight, 0.5, 1)
    return model.eval()


class CustomModel(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 4, 3, padding=1)
        self.conv2 = nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.offset = nn.Parameter(torch.randn(1, 4, 1, 1))
        self.body = forward

    def forward(self, x):
        return self.body(self, x)


def pool_spatially(x):
    return x.mean((2, 3))


def make_small_net():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.5), nn.Flatten(), nn.Linear(288, 3)]
    return nn.Sequential(*layers)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: Network("compact"),
        lambda: Network("mirrored-extremes"),
        lambda: Network("resnet18"),
        lambda: Network("resnet110"),
        lambda: torchvision.models.mobilenet_v2(num_classes=10),
        lambda: CustomModel(
            lambda m, x: pool_spatially(F.silu(m.conv2(y := F.hardswish(m.conv1(x))) + y) + F.silu(m.conv1(x)))
        ),
        lambda: CustomModel(lambda m, x: pool_spatially(F.relu(m.conv2(m.conv2(m.conv1(x)))))),
        lambda: CustomModel(lambda m, x: pool_spatially(m.norm(y := m.conv1(x)) + y)),
        lambda: CustomModel(lambda m, x: pool_spatially(m.norm(m.conv2(y := m.conv1(x))) + m.conv2(y))),
        lambda: CustomModel(lambda m, x: pool_spatially((m.conv1(x) + m.offset).relu())),
        lambda: CustomModel(lambda m, x: pool_spatially((y := m.conv1(x)) + y)),
        lambda: CustomModel(lambda m, x: pool_spatially(torch.add(m.conv1(x), m.conv1(-x), alpha=2) + 1)),
    ],
)
@pytest.mark.parametrize("use_winograd", [False, True])
@torch.no_grad()
def test_fuse_model_preserves_logits(make_model, use_winograd, monkeypatch):
    monkeypatch.setattr(winograd, "is_supported", lambda *_: use_winograd)
    monkeypatch.setattr(winograd, "_MAX_COST_RATIO", 1000)  # Wherever it can apply.
    model = randomize_batch_norms(make_model())
    x = 2 * torch.randn(5, 3, 32, 32)
    fused = fuse_model(model, create_probe_inputs((3, 32, 32)), torch.float32)
    expected = model(x)
    actual = fused(x.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    unfolded = [layer for layer in fused.modules() if isinstance(layer, nn.BatchNorm2d) and layer.affine]
    assert isinstance(model, CustomModel) or not unfolded


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("use_winograd", [False, True])
@torch.no_grad()
def test_evaluator_without_16_bit_kernels_rounds_like_native_kernels(dtype, use_winograd, monkeypatch):
    """So a run can move between CPUs. Rounding before the sum too, or not rounding the weights, changes far more."""
    monkeypatch.setattr("paperlib.inference.fusion._onednn_supports", lambda dtype: dtype == torch.float32)
    monkeypatch.setattr(winograd, "is_supported", lambda *_: use_winograd)
    monkeypatch.setattr(winograd, "_MAX_COST_RATIO", 1000)
    model = CustomModel(lambda m, x: (m.conv2(y := m.conv1(x)) + y).relu().flatten(1)).eval()
    x = torch.randn(50, 3, 8, 8)
    with create_evaluator(model, x, "bf16" if dtype == torch.bfloat16 else "fp16", "cpu") as evaluator:
        actual = evaluator.compute_logits(x.contiguous(memory_format=evaluator.layout))
    exact = copy.deepcopy(model).to(dtype).double()
    y = exact.conv1(x.to(dtype).double()).to(dtype).double()
    expected = (exact.conv2(y) + y).relu().flatten(1).to(dtype)
    assert actual.dtype == dtype
    assert (actual != expected).double().mean() < 0.03


def make_hooked_model():
    model = CustomModel(lambda m, x: pool_spatially(m.norm(m.conv1(x))))
    model.register_forward_hook(lambda module, inputs, output: -output)
    return model


def make_patched_model():
    model = CustomModel(lambda m, x: pool_spatially(m.conv1(x)))
    model.forward = lambda x: CustomModel.forward(model, x.clamp(0, 1))
    return model


def append_masked_class(logits):
    return torch.cat([logits, logits[:, :1] * 0 - 1e9], 1)


def modify_through_alias(m, x):
    y = alias = m.conv1(x)
    y += m.offset  # If tracing made this a new tensor, `alias` would miss the change.
    return pool_spatially(alias)


@pytest.mark.parametrize(
    "make_model",
    [
        make_hooked_model,
        make_patched_model,
        lambda: CustomModel(modify_through_alias),
        lambda: CustomModel(lambda m, x: append_masked_class(modify_through_alias(m, x))),
        lambda: CustomModel(lambda m, x: pool_spatially(m.conv1(x.clamp(0, 1) if isinstance(x, torch.Tensor) else x))),
        lambda: CustomModel(lambda m, x: pool_spatially(m.conv1(x) + m.conv1(x.clamp_(0, 1)))),
        lambda: CustomModel(lambda m, x: pool_spatially(m.conv1(x) if x.shape[2] > 4 else x)),
        lambda: CustomModel(lambda m, x: m.conv1(x).view(x.size(0), -1)),
        lambda: CustomModel(lambda m, x: pool_spatially(m.conv1(x)).squeeze()),
        lambda: CustomModel(lambda m, x: pool_spatially(m.conv1(x.sub_(0.5)))),
    ],
)
def test_evaluator_with_unusual_model_predicts_same_labels(make_model):
    model = randomize_batch_norms(make_model())
    x = torch.randn(41, 3, 8, 8)
    expected = model(x.clone()).argmax(1)
    with create_evaluator(model, x, None, None) as evaluator:
        batches = x.contiguous(memory_format=evaluator.layout).split(40)
        assert torch.equal(torch.cat([evaluator.predict_labels(batch) for batch in batches]), expected)


@pytest.mark.parametrize("precision", [None, "bf16", "fp16", "fp64"])
@pytest.mark.parametrize(
    "make_model", [make_small_net, lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(192), nn.Dropout())]
)
def test_certify_with_model_in_training_mode_restores_its_state(make_model, precision):
    model = make_model().train()
    x = torch.rand(3, 3, 8, 8)
    model[1].eval()
    original = copy.deepcopy(model)
    modes = [m.training for m in model.modules()]
    state = torch.get_rng_state()
    actual, expected = (
        Smoothed(m, Gaussian(0.1), precision=precision).certify(x, 300, seed=0) for m in (model, original.eval())
    )
    assert (actual.evidence.components[0].counts == expected.evidence.components[0].counts).all()
    assert actual.precision == (precision or "fp32")
    assert [m.training for m in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0, check_stride=True)


def test_certify_in_bf16_certifies_rounded_function():
    """bfloat16 moves the boundary of z > 1 to 1.0039."""

    class Threshold(nn.Module):
        def forward(self, z):
            return torch.cat([z <= 1, z > 1], 1).float()

    for precision, label in [("fp32", 1), ("bf16", 0)]:
        smoothed = Smoothed(Threshold(), Gaussian(0.001), precision=precision)
        assert smoothed.certify([[1.002]], n=500).label.item() == smoothed.predict([[1.002]]).item() == label


def test_certify_under_autocast_counts_same_votes():
    smoothed = Smoothed(randomize_batch_norms(Network("compact")), Gaussian(2), batch_size=50)
    x = torch.rand(1, 3, 32, 32)
    with torch.autocast("cpu"):
        under_autocast = smoothed.certify(x, 200, seed=0)
    assert under_autocast.precision == "fp32"
    assert (
        under_autocast.evidence.components[0].counts == smoothed.certify(x, 200, seed=0).evidence.components[0].counts
    ).all()


def test_certify_in_bf16_accepts_float32_constant():
    mean = torch.full((1, 3, 1, 1), 0.5)
    model = CustomModel(lambda m, x: pool_spatially(m.conv1(x - mean) if len(x) else x))
    assert Smoothed(model, Gaussian(0.1), precision="bf16").certify(torch.rand(1, 3, 8, 8), 300).precision == "bf16"


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (
            lambda m, x: pool_spatially(F.batch_norm(m.conv1(x), None, None, training=True)),
            "depends on the rest of the batch",
        ),
        (lambda m, x: pool_spatially(m.conv1(x / x.abs().max())), "depends on the rest of the batch"),
        (lambda m, x: append_masked_class(pool_spatially(m.conv1(x - x.mean()))), "depends on the rest of the batch"),
        (lambda m, x: pool_spatially(m.conv1(x)) + torch.randn(4), "random"),
        (lambda m, x: pool_spatially(m.conv1(torchvision.transforms.RandomHorizontalFlip()(x))), "random"),
        (lambda m, x: pool_spatially(m.conv1(x.log())), "NaN or infinite"),
        (lambda m, x: pool_spatially(m.conv1(x))[:, :1], "classes ≥ 2"),
        (lambda m, x: m.conv1(x), r"shape \(3, 4, 8, 8\)"),
        (lambda m, x: (pool_spatially(m.conv1(x)), None), "a tuple"),
    ],
)
def test_certify_with_invalid_model_raises(forward, message):
    model = CustomModel(forward).train()
    with pytest.raises(PaperlibError, match=message):
        Smoothed(model, Gaussian(0.5)).certify(torch.rand(1, 3, 8, 8), n=100)
    assert model.training


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 32, 32, 3), (1, 3, 64, 64)])
def test_network_with_wrong_input_shape_reports_expected_shape(shape):
    with pytest.raises(PaperlibError, match=r"\(N, 3, 32, 32\)"):
        Smoothed(Network("compact"), Gaussian(0.5)).certify(torch.rand(shape))


def test_network_with_8_bit_pixels_raises():
    with pytest.raises(PaperlibError, match="divide 8-bit pixels by 255"):
        Smoothed(Network("compact"), Gaussian(0.5)).certify(255 * torch.rand(1, 3, 32, 32))


def test_certify_with_one_large_input_fills_batches():
    sizes = []
    model = nn.Linear(2**17, 2)
    model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    Smoothed(model, Gaussian(1), batch_size=25).certify(torch.zeros(1, 2**17), n=200, n0=25, early_stop=False)
    assert [size for size in sizes if size > 4] == [25] * 9  # Smaller ones verify the model.


def test_certify_when_out_of_memory_counts_same_votes():
    def forward_with_memory_limit(m, x):
        x.sub_(0.5)  # A retry must not see this.
        if len(x) > 20:
            raise torch.OutOfMemoryError
        return pool_spatially(m.conv1(x))

    limited_model = CustomModel(forward_with_memory_limit)
    x = torch.rand(2, 3, 8, 8)
    unlimited_model = copy.deepcopy(limited_model)
    unlimited_model.body = lambda m, x: pool_spatially(m.conv1(x - 0.5))
    first, second = (
        Smoothed(m, Gaussian(1)).certify(x, 500, seed=0).evidence.components[0]
        for m in (limited_model, unlimited_model)
    )
    assert (first.counts == second.counts).all()


@pytest.mark.parametrize(
    ("rates", "expected_size"),
    [
        ({16: 1000, 32: 2000, 64: 3000, 128: 4000, 256: 1000}, 128),
        ({16: 10_000, 32: 10_000, 64: 12_000, 128: 12_000, 256: 12_000}, 64),
        ({16: 1000, 32: 1000, 64: 1000}, 16),
        ({16: 10, 32: 20, 64: 20}, 32),  # After a long batch, a plateau ends the search.
    ],
)
def test_batch_size_tuner_converges_to_smallest_fastest_size(rates, expected_size):
    tuner = BatchSizeTuner(2**14, torch.device("cpu"))
    simulate_batches(tuner, rates)
    assert tuner.size == expected_size


@pytest.mark.parametrize(("fixed_size", "expected_size"), [(None, 32), (64, 64)])
def test_batch_size_tuner_in_a_later_search_can_lower_the_size(fixed_size, expected_size, monkeypatch):
    tuner = BatchSizeTuner(2**14, torch.device("cpu"), fixed_size)
    simulate_batches(tuner, {16: 1000, 32: 2000, 64: 3000, 128: 1000})
    assert tuner.size == 64
    later_time = time.monotonic() + SEARCH_INTERVAL_SECONDS
    monkeypatch.setattr(time, "monotonic", lambda: later_time)
    simulate_batches(tuner, {32: 3000, 64: 2000})
    assert tuner.size == expected_size


def simulate_batches(tuner, rates):
    """Run 40 batches on a simulated clock. A size that is not a key of `rates` raises KeyError."""
    clock = [0.0]
    tuner._read_clock = lambda: clock[0]

    def simulate_forward(batch):
        clock[0] += len(batch) / rates[len(batch)]
        return batch

    for _ in range(40):
        tuner.run(simulate_forward, torch.zeros(tuner.size))


def test_certify_with_large_n_bounds_batch_memory():
    sizes = []
    model = nn.Linear(4096, 2)
    model.register_forward_hook(lambda module, inputs, output: sizes.append(inputs[0].untyped_storage().nbytes()))
    Smoothed(model, Gaussian(1)).certify(torch.zeros(1, 4096), n=20_000, early_stop=False)
    assert max(sizes) <= 2**26


def test_certify_without_batch_axis_suggests_adding_one():
    model = nn.Sequential(nn.Conv2d(3, 2, 8), nn.BatchNorm2d(2), nn.Flatten())
    with pytest.raises(PaperlibError, match="add a batch axis"):
        Smoothed(model, Gaussian(0.5)).certify(torch.rand(3, 8, 8), n=10)


@pytest.mark.parametrize(
    ("make_model", "reason"),
    [
        (make_hooked_model, "forward hook"),
        (lambda: CustomModel(lambda m, x: pool_spatially(m.conv1(x if torch.is_tensor(x) else -x))), "torch calls"),
        (lambda: CustomModel(lambda m, x: pool_spatially(m.conv1(x) if x.max() > 4 else x)), "memory layout"),
        (lambda: CustomModel(lambda m, x: torch.stack([m.conv1(row).flatten() for row in x])), "TraceError"),
    ],
)
@torch.no_grad()
def test_fuse_model_when_skipped_logs_reason(make_model, reason, caplog):
    with caplog.at_level(logging.DEBUG, "paperlib.inference.fusion"):
        assert fuse_model(make_model().eval(), create_probe_inputs((3, 8, 8)), torch.float32) is None
    assert reason in caplog.text
    assert [record.levelno for record in caplog.records] == [logging.DEBUG]


def test_resolve_precision_without_private_onednn_queries_selects_fp32(monkeypatch):
    monkeypatch.setattr(devices, "_has_avx512_bf16", lambda: True)
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    assert devices.resolve_precision("auto", torch.device("cpu")) == "fp32"


@pytest.mark.parametrize("is_native", [False, True])
def test_supports_native_bf16_without_public_query_uses_private_query(is_native, monkeypatch):
    monkeypatch.setattr(devices, "has_onednn_kernels", lambda dtype: True)
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native, raising=False)
    assert devices.supports_native_bf16(torch.device("cpu")) == is_native
