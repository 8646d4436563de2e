"""Random models are rejected or give the votes of a row-by-row loop. Library models are never rejected."""

import copy

import numpy as np
import pytest
import timm
import torch
import torchvision
from test_verification import Model
from torch import nn
from torch.nn import functional as F

from paperlib import Gaussian, PaperlibError, Smoothed
from paperlib.inference.devices import DTYPES
from paperlib.smoothing.noise import KINDS
from paperlib.smoothing.noise_stream import get_block_size
from paperlib.utils.rng import Purpose, create_rng

SHAPE = (4, 6, 6)
SAMPLE_COUNT = 60
NOISE = Gaussian(0.5)


def make_conv(**options):
    return nn.Conv2d(4, 4, 3, padding=1, **options)


def make_batch_norm(norm_type=nn.BatchNorm2d, channels=4):
    norm = norm_type(channels)
    norm.running_mean.normal_(0, 0.3)
    norm.running_var.uniform_(0.5, 2)
    return norm


def make_hooked_conv():
    conv = make_conv()
    conv.register_forward_hook(lambda module, inputs, output: -output)
    return conv


def filter_spectrum(m, x):
    return torch.fft.irfft2(torch.fft.rfft2(x.to(torch.promote_types(x.dtype, torch.float32))) * m.gain).to(x.dtype)


def apply_gru(m, x):
    return m.gru(x.flatten(2))[0].contiguous().view(x.shape)


def add_to_alias(m, x):
    y = alias = m.conv(x)
    y += x
    return alias


def write_through_view(m, x):
    y = m.conv(x)
    y.view(y.size(0), -1).clamp_(max=0.5)
    return y


def reuse_relu_input(m, x):
    y = m.norm(x)
    return F.relu(y) - 0.5 * y


def write_after_relu(m, x):
    y = m.conv(x)
    y.relu_().clamp_(max=0.5)
    return y


def concatenate_branch(m, x):
    return m.transition(torch.cat([x, m.conv(m.norm(x).relu())], 1))


def make_transition():
    return nn.Sequential(nn.Conv2d(8, 4, 1), nn.AvgPool2d(2), nn.Upsample(scale_factor=2))


def make_wide_block():
    residual = Model(lambda m, x: (x + m.conv(x)).relu_(), conv=nn.Conv2d(48, 48, 3, padding=1))
    layers = [nn.Conv2d(4, 48, 3, 2, 1), nn.ReLU(), residual, nn.BatchNorm2d(48), nn.ReLU(), nn.Conv2d(48, 4, 3, 2, 2)]
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2))


def make_mlp():
    layers = [nn.Linear(144, 8), make_batch_norm(nn.BatchNorm1d, 8), nn.ReLU(), nn.Linear(8, 144)]
    return nn.Sequential(nn.Flatten(), *layers, nn.Unflatten(1, SHAPE))


def make_encoder_layer(**options):
    encoder = nn.TransformerEncoderLayer(36, 2, 8, **options)
    return Model(lambda m, x: m.encoder(x.flatten(2)).unflatten(2, (6, 6)), encoder=encoder)


def subtract_running_mean(m, x):
    m.mean.lerp_(x.mean(0), 0.1)
    return x - m.mean


def count_calls(m, x):
    m.call_count += 1
    return x


# Each maps [batch, *SHAPE] to the same shape. These are functions of one row.
VALID_LAYERS = [
    make_conv,
    lambda: make_conv(groups=4, padding_mode="reflect"),
    lambda: nn.Sequential(make_conv(bias=False), make_batch_norm(), nn.ReLU(inplace=True)),
    lambda: nn.Sequential(make_conv(), nn.SiLU()),
    lambda: Model(lambda m, x: (m.conv(x) + x).relu(), conv=make_conv()),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.LayerNorm(6),
    lambda: nn.MaxPool2d(3, 1, 1),
    nn.Dropout,
    nn.GELU,
    make_hooked_conv,
    lambda: nn.utils.parametrizations.spectral_norm(make_conv()),
    lambda: Model(lambda m, x: x.mul_(2)),
    lambda: Model(lambda m, x: x.view(len(x), -1).flip(1).view(x.shape)),
    lambda: Model(lambda m, x: x + (x > 0.3).to(x.dtype)),
    lambda: Model(apply_gru, gru=nn.GRU(36, 36, batch_first=True)),
    lambda: Model(filter_spectrum, gain=nn.Parameter(torch.randn(4, 6, 4, dtype=torch.complex64))),
    lambda: Model(add_to_alias, conv=make_conv()),
    lambda: Model(count_calls, call_count=0),
    lambda: Model(lambda m, x: m.conv(m.norm(x).relu_()) + x, norm=make_batch_norm(), conv=make_conv()),
    lambda: Model(concatenate_branch, norm=make_batch_norm(), conv=make_conv(), transition=make_transition()),
    lambda: Model(write_through_view, conv=make_conv()),
    lambda: Model(reuse_relu_input, norm=make_batch_norm()),
    lambda: Model(write_after_relu, conv=make_conv()),
    lambda: Model(lambda m, x: m.conv(m.norm(m.conv(x))), conv=make_conv(), norm=make_batch_norm()),
    lambda: Model(lambda m, x: x + m.linear(x), linear=nn.Linear(6, 6)),
    lambda: Model(lambda m, x: m.conv(x) if x.shape[1] == 4 else x, conv=make_conv()),
    lambda: Model(lambda m, x: torch.cat([m.conv(rows) for rows in x.split(7)]), conv=make_conv()),
    lambda: nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2)),
    lambda: make_encoder_layer(batch_first=True),
    make_wide_block,
    make_mlp,
]
INVALID_LAYERS = [
    lambda: nn.BatchNorm2d(4, track_running_stats=False),
    lambda: Model(apply_gru, gru=nn.GRU(36, 36)),
    lambda: Model(lambda m, x: x + torch.arange(x.shape[0]).view(-1, 1, 1, 1).sin().to(x.dtype)),
    lambda: Model(lambda m, x: x.roll(1, 0) if len(x) > 8 else x),
    lambda: Model(lambda m, x: F.dropout(x)),
    lambda: Model(lambda m, x: -x if m.rng.random() < 0.05 else x, rng=np.random.default_rng(0)),
    lambda: Model(subtract_running_mean, mean=nn.Buffer(torch.zeros(SHAPE))),
    lambda: Model(lambda m, x: (x + 0.9).log()),
    make_encoder_layer,
]


def make_random_model(rng):
    """Return a model in training mode, and whether all its layers are functions of one row."""
    factories = list(rng.choice(VALID_LAYERS, rng.integers(1, 5)))
    is_valid = rng.random() < 0.6
    if not is_valid:
        factories.insert(rng.integers(len(factories) + 1), rng.choice(INVALID_LAYERS))
    return nn.Sequential(*(factory() for factory in factories), nn.Flatten(), nn.Linear(144, 3)), is_valid


def compute_logits_row_by_row(model, image, precision):
    rng = create_rng(0, Purpose.ESTIMATION, list(KINDS).index(NOISE.kind), 0)
    rows = image + torch.from_numpy(NOISE.sample((get_block_size(144), *SHAPE), rng)[:SAMPLE_COUNT])
    model = getattr(model.eval(), {"fp64": "double", "fp32": "float", "fp16": "half", "bf16": "bfloat16"}[precision])()
    with torch.no_grad():
        return torch.cat([model(row.to(DTYPES[precision], copy=True)) for row in rows.split(1)]).double()


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("seed", range(30))
def test_certify_with_random_model_raises_or_matches_row_by_row_loop(seed, precision):
    rng = np.random.default_rng([seed, list(DTYPES).index(precision)])
    torch.manual_seed(seed)
    model, is_valid = make_random_model(rng)
    original = copy.deepcopy(model)
    image = torch.rand(1, *SHAPE)
    smoothed = Smoothed(model, NOISE, precision=precision, batch_size=20)
    try:
        votes = smoothed.certify(image, SAMPLE_COUNT, n0=20, seed=0, early_stop=False).evidence.components[0].counts[0]
    except PaperlibError:
        assert not is_valid
        votes = None
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert all(layer.training and not getattr(layer, "call_count", 0) for layer in model.modules())
    if votes is not None:
        logits = compute_logits_row_by_row(original, image, precision)
        top, runner_up = logits.topk(2).values.T
        is_decided = top - runner_up > max(1e-5, 8 * torch.finfo(DTYPES[precision]).eps) * logits.abs().max()
        assert logits.isfinite().all()
        assert (votes >= np.bincount(logits.argmax(1)[is_decided], minlength=3)).all()


TIMM_MODELS = """test_byobnet test_convnext test_convnext2 test_convnext3 test_efficientnet test_efficientnet_evos
test_efficientnet_gn test_efficientnet_ln test_mambaout test_nfnet test_resnet test_vit test_vit2 test_vit3
lcnet_035 mobilenetv3_small_050 mobilenetv4_conv_small_035 repghostnet_050 starnet_s050 tinynet_e dla46x_c
efficientvit_b0 xcit_nano_12_p16_224 edgenext_xx_small"""
TORCHVISION_MODELS = "squeezenet1_1 shufflenet_v2_x0_5 mnasnet0_5 mobilenet_v3_small regnet_x_400mf resnet18"


def make_library_model(name):
    if name in TORCHVISION_MODELS.split():
        return torchvision.models.get_model(name, num_classes=10)
    return timm.create_model(name, num_classes=10, **({"img_size": 32} if "test_vit" in name else {}))


@pytest.mark.parametrize(("index", "name"), list(enumerate(TIMM_MODELS.split() + TORCHVISION_MODELS.split())))
def test_certify_with_library_model_succeeds_without_fallback(index, name, caplog):
    torch.manual_seed(0)
    precision = ["fp32", "bf16", "fp32", "fp16"][index % 4] if name.startswith("test_") else "fp32"
    smoothed = Smoothed(make_library_model(name), NOISE, precision=precision)
    assert smoothed.certify(torch.rand(1, 3, 32, 32), 6, n0=4, seed=0).evaluations == 10
    assert not caplog.messages
