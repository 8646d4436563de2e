"""The certified function is the user's function of one row, and the user's module is restored afterwards."""

import copy
import itertools
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torchvision.transforms import RandomGrayscale

from paperlib import Gaussian, Hybrid, PaperlibError, Smoothed, Uniform, load_model
from paperlib.inference import fusion
from paperlib.inference.devices import is_out_of_memory
from paperlib.inference.evaluator import create_evaluator
from paperlib.models.weight_files import save_model
from paperlib.models.wrappers import ExternalModel, InputSpec
from paperlib.smoothing.vote_counter import VoteCounter
from paperlib.utils.rng import Purpose

IMAGE = torch.full((1, 3, 8, 8), 0.5)
POINT = torch.tensor([[0.1]])


class Model(nn.Module):
    """A module with the given attributes, whose forward pass is `function(self, x)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def compute_sign_logits(x):
    return torch.cat([-x, x], 1)


def make_convnet(*first_layers):
    return nn.Sequential(*first_layers, nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)).eval()


def count_votes(model, inputs, n=300, **options):
    smoothed = Smoothed(model, Gaussian(0.5), **options)
    return smoothed.certify(inputs, n, seed=0, early_stop=False).evidence.components[0].counts


def count_plain_votes(model, inputs, n=300):
    """Return the votes of a model without convolutions that calls `model` on each row, so that nothing is optimized."""
    return count_votes(Model(lambda m, x: torch.cat([model(row) for row in x.contiguous().split(1)])), inputs, n)


@pytest.mark.parametrize("precision", ["fp64", "fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda m, x: m.gru(x[:, None])[0][:, 0], id="gru"),
        pytest.param(
            lambda m, x: compute_sign_logits(x.cumsum(0) / torch.arange(1, len(x) + 1)[:, None]), id="running mean"
        ),
        pytest.param(lambda m, x: compute_sign_logits(x + torch.arange(len(x))[:, None].sin()), id="position"),
        pytest.param(lambda m, x: compute_sign_logits(x + len(x)), id="batch size"),
        pytest.param(lambda m, x: compute_sign_logits(x.cummax(0).values if len(x) > 50 else x), id="large batches"),
        pytest.param(lambda m, x: compute_sign_logits(torch.cat([x[:99], 9 + x[99:]])), id="last row"),
    ],
)
def test_certify_with_batch_dependent_model_raises(function, precision):
    with pytest.raises(PaperlibError, match="depends on the rest of the batch"):
        count_votes(Model(function, gru=nn.GRU(1, 2)), POINT, precision=precision)


def test_create_evaluator_checks_every_probe_row():
    model = Model(lambda m, x: compute_sign_logits(x.cumsum(0)))
    with pytest.raises(PaperlibError, match="batch_first"), create_evaluator(model, POINT, None, None):
        pass


def test_certify_with_batch_dependence_in_later_batches_raises():
    model = Model(lambda m, x: compute_sign_logits(torch.where(x > 50, x.cumsum(0), x)))
    with pytest.raises(PaperlibError, match="depends on the rest of the batch"):
        count_votes(model, torch.tensor([[0.0], [100.0]]), n=1000, batch_size=20)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make_convnet(Model(lambda m, x: -x if m.rng.random() < 0.5 else x, rng=np.random.default_rng(0))),
        lambda: make_convnet(Model(lambda m, x: -x if m.rng.random() < 0.02 else x, rng=random.Random(1))),
        lambda: make_convnet(RandomGrayscale(0.02)),
    ],
)
def test_certify_with_random_branch_per_batch_raises(make_model):
    for _ in range(5):
        with pytest.raises(PaperlibError, match="random"):
            count_votes(make_model(), IMAGE, n=100)


def test_certify_with_generator_in_closure_raises():
    rng = np.random.default_rng(0)
    for _ in range(20):
        with pytest.raises(PaperlibError, match=r"random|rest of the batch"):
            count_votes(Model(lambda m, x: compute_sign_logits(-x if rng.random() < 0.5 else x)), POINT)


def test_certify_with_unused_random_number_counts_same_votes():
    """As in the LayerDrop of several transformers models."""
    model = Model(lambda m, x: compute_sign_logits(-x if torch.rand(()) < 0.1 and m.training else x))
    assert (count_votes(model, POINT) == count_votes(Model(lambda m, x: compute_sign_logits(x)), POINT)).all()


def test_certify_with_late_state_change_raises_and_restores_state():
    def forward(m, x):
        m.row_count += len(x)
        m.sizes.append(len(x))
        m.array += 1
        m.last_input = x
        m.rng.random()
        m.weight.data.mul_(-1 if m.row_count > 2000 > m.row_count - len(x) else 1)
        return compute_sign_logits(m.weight * x)

    state = {"sizes": [0], "array": np.zeros(1), "rng": np.random.default_rng(0), "lock": threading.Lock()}
    model = Model(forward, weight=nn.Parameter(torch.ones(1)), row_count=0, **state)
    with pytest.raises(PaperlibError, match="state that changes"):
        count_votes(model, POINT, n=3000, batch_size=1000)
    assert (model.row_count, model.sizes, model.array.item(), model.weight.item()) == (0, [0], 0, 1)
    assert model.rng.random() == np.random.default_rng(0).random()
    assert model.training
    assert not hasattr(model, "last_input")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("tie_rate", [0.02, 0.2, 0.5, 0.9])
def test_certify_with_rounding_amplified_by_discontinuity_succeeds(tie_rate, precision):
    """The kernel for large batches is off by one unit in the last place, and a hash of the bits amplifies that."""

    def forward(m, x):
        x = x.nextafter(x + 1) if len(x) > 4 else x
        is_flipped = (x.double() * 12345.678).sin().mul(54321).remainder(1).mean(1, True).mul(997) % 1 < tie_rate / 2
        return compute_sign_logits(is_flipped.to(x.dtype) - 0.5)

    for seed in range(4):
        Smoothed(Model(forward), Gaussian(1), precision=precision).certify(torch.zeros(1, 8), 2000, seed=seed)


@pytest.mark.parametrize("precision", [None, "fp64"])
def test_certify_with_complex_weights_keeps_imaginary_parts(precision):
    spectral = Model(
        lambda m, x: torch.fft.irfft2(torch.fft.rfft2(x) * m.gain),
        gain=nn.Parameter(torch.randn(4, 6, 4, dtype=torch.complex64)),
    )
    model = nn.Sequential(nn.Conv2d(3, 4, 3), spectral, nn.Flatten(), nn.Linear(144, 3))
    assert (count_votes(model, IMAGE, precision=precision) == count_plain_votes(model, IMAGE)).all()


def make_rare_nan(m, x):
    """Return NaN on about one noisy IMAGE in 200, and on none of the probes."""
    return x + 0 * ((x[:, :1, :1, :1] - 1.4).abs() - 0.03).sqrt()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_certify_with_nan_before_fused_relu_raises(precision):
    with pytest.raises(PaperlibError, match="NaN or infinite"):
        count_votes(make_convnet(Model(make_rare_nan)), IMAGE, n=1000, precision=precision)


def test_certify_with_nan_removed_by_model_counts_same_votes():
    model = make_convnet(Model(make_rare_nan))
    model.insert(3, Model(lambda m, x: x.nan_to_num()))
    assert (count_votes(model, IMAGE, n=1000) == count_plain_votes(model, IMAGE, n=1000)).all()


def test_certify_with_mismatching_fused_model_falls_back(monkeypatch):
    def fuse(*arguments):
        fused = fusion.fuse_model(*arguments)
        call_counter = itertools.count()
        return Model(lambda m, x: -fused(x) if next(call_counter) else fused(x))

    monkeypatch.setattr("paperlib.inference.evaluator.fuse_model", fuse)
    model = make_convnet()
    # The first batch passes, so the second and third give false selection votes before the eighth fails.
    smoothed = Smoothed(model, Gaussian(0.5), batch_size=30)
    votes = smoothed.certify(IMAGE, 600, n0=90, seed=0).evidence.components[0]
    monkeypatch.undo()
    expected = smoothed.certify(IMAGE, 600, n0=90, seed=0).evidence.components[0]
    assert (votes.selection == expected.selection).all()
    assert (votes.counts == expected.counts).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_create_evaluator_with_pretrained_model_stays_fused(precision):
    images = torch.rand(1, 3, 32, 32)
    with create_evaluator(load_model("cifar10-nu-0.50-beta3"), images, precision, "cpu") as evaluator:
        VoteCounter(evaluator, images, 0).count_votes(Uniform(0.6), Purpose.ESTIMATION, np.arange(1), 0, 32)
        assert isinstance(evaluator._model, torch.fx.GraphModule)


def test_verification_costs_under_two_percent_of_rows():
    sizes = []
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    count_votes(model, torch.zeros(1, 2), n=100_000, batch_size=25)
    assert sum(sizes) < 1.02 * 100_100


def test_certify_in_unsupported_precision_reports_precision():
    model = Model(lambda m, x: x @ m.matrix, matrix=torch.ones(1, 2))
    with pytest.raises(PaperlibError, match="fails in fp64"):
        count_votes(model, POINT, precision="fp64")


def test_certify_with_model_requiring_two_rows_succeeds():
    model = Model(lambda m, x: compute_sign_logits(x).squeeze().softmax(1))
    assert count_votes(model, POINT, n=101, batch_size=100).sum() == 101


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_certify_with_non_leaf_tensors_can_change_precision():
    assert count_votes(nn.utils.weight_norm(nn.Linear(1, 2)), POINT, precision="fp64").sum() == 300


@pytest.fixture
def reduced_precision():
    state = torch.backends._get_fp32_precision_state()
    torch.set_float32_matmul_precision("medium")
    yield
    torch.backends._set_fp32_precision_state(state)


@pytest.mark.usefixtures("reduced_precision")
def test_certify_forces_ieee_float32_and_restores_settings():
    backends = torch.backends
    operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operations += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]

    def forward(m, x):
        assert {operation.fp32_precision for operation in operations} == {"ieee"}
        with backends.cudnn.flags(enabled=False):
            return compute_sign_logits(x)

    before = backends._get_fp32_precision_state()
    count_votes(Model(forward), POINT)
    assert backends._get_fp32_precision_state() == before


@pytest.mark.usefixtures("reduced_precision")
def test_certify_without_precision_snapshots_restores_settings(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(torch.backends.m, "_get_fp32_precision_state")
        count_votes(nn.Linear(1, 2), POINT)
    assert torch.get_float32_matmul_precision() == "medium"
    assert torch.backends.cudnn.allow_tf32


def make_pooler():
    return Model(lambda m, x: SimpleNamespace(last_hidden_state=x, pooler_output=x.flatten(1)))


@pytest.mark.parametrize(
    "make_model",
    [
        make_pooler,
        lambda: ExternalModel("pooler", make_pooler(), InputSpec(), {}),
        lambda: load_model("cifar10-supervised"),
        lambda: timm.create_model("test_resnet", num_classes=0),
    ],
)
def test_certify_with_encoder_raises(make_model):
    model = make_model()
    images = torch.rand(2, 3, 32, 32)
    with pytest.raises(PaperlibError, match="is an encoder"):
        count_votes(model, images)
    with create_evaluator(model, images, None, None) as evaluator:
        assert evaluator.compute_logits(images).shape == (2, evaluator.class_count)


MODULE_SOURCE = """
from functools import cache
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 2))

instance = build()
cached = cache(build)
patched = build()
patched.forward = lambda x: patched[1](x.flatten(1))
"""


def test_trained_external_model_with_8_bit_pixels_raises(project_directory):
    (project_directory / "user_model.py").write_text(MODULE_SOURCE)
    model = load_model("user_model:build")
    count_votes(model, 255 * IMAGE)  # Its range is unknown.
    model.shape = (3, 8, 8)
    save_model(model, "trained.safetensors")
    with pytest.raises(PaperlibError, match="divide 8-bit pixels by 255"):
        count_votes(load_model("user_model:build", "trained.safetensors"), 255 * IMAGE)


@pytest.mark.parametrize("name", ["user_model:instance", "user_model:cached"])
def test_load_model_with_shared_instance_returns_independent_models(name, project_directory):
    (project_directory / "user_model.py").write_text(MODULE_SOURCE)
    for bias in (1, 2):
        torch.save({"1.weight": torch.zeros(2, 192), "1.bias": torch.full((2,), float(bias))}, f"{bias}.pt")
    models = [load_model(name, "1.pt"), load_model(name, "2.pt")]
    assert [model(IMAGE)[0, 0].item() for model in models] == [1, 2]
    with pytest.raises(PaperlibError, match="closures refer to its layers"):
        load_model("user_model:patched", "1.pt")


@pytest.mark.parametrize(
    "change", [lambda model: model.weight.data.add_(1e-6), lambda model: setattr(model, "offset", 0.1)]
)
def test_complete_with_changed_model_raises(change):
    model = Model(
        lambda m, x: compute_sign_logits(m.weight * x + m.offset), weight=nn.Parameter(torch.ones(1)), offset=0.0
    )
    hybrid = Hybrid(model, Gaussian(0.5), Uniform(0.5))
    certificate = hybrid.certify(POINT, 1000, seed=0)
    Hybrid(copy.deepcopy(model), Gaussian(0.5), Uniform(0.5)).complete(POINT, certificate)
    change(model)
    with pytest.raises(PaperlibError, match="the model has changed"):
        hybrid.complete(POINT, certificate)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: np.empty(2**60, np.uint8),
        lambda: torch._check(False, lambda: "MPS backend out of memory (MPS allocated: 9.00 GB)"),
    ],
)
def test_certify_after_failed_allocation_counts_same_votes(allocate):
    with pytest.raises((RuntimeError, MemoryError)) as failure:
        allocate()
    assert is_out_of_memory(failure.value)
    model = Model(lambda m, x: allocate() if len(x) > 20 else compute_sign_logits(x))
    assert (count_votes(model, POINT) == count_votes(Model(lambda m, x: compute_sign_logits(x)), POINT)).all()


def test_certify_with_other_runtime_error_does_not_retry():
    model = Model(lambda m, x: x.view(7, 13) if len(x) > 20 else compute_sign_logits(x))
    with pytest.raises(RuntimeError, match="invalid for input"):
        count_votes(model, POINT)


def test_vote_counter_on_mps_casts_float64_to_float32(monkeypatch):
    sent_dtypes = []
    monkeypatch.setattr(
        "paperlib.smoothing.vote_counter.copy_to_device", lambda tensor, _: sent_dtypes.append(tensor.dtype) or tensor
    )
    evaluator = SimpleNamespace(device=torch.device("mps"), dtype=torch.float32, layout=torch.contiguous_format)
    evaluator.get_tuner = lambda *_: None
    VoteCounter(evaluator, POINT.double(), seed=0)._copy_to_device(POINT.double())
    assert sent_dtypes == [torch.float32]
