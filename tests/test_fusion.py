"""Each rewrite applies where it should, and the fused model computes the user's function."""

import copy
import math
import operator

import numpy as np
import pytest
import timm
import torch
import torchvision
from test_verification import Model
from torch import nn
from torch.nn import functional as F

from paperlib import Gaussian, PaperlibError, Smoothed
from paperlib.inference import cpu_layers, winograd
from paperlib.inference.fusion import fuse_model, select_layout
from paperlib.inference.graphs import infer_shapes
from paperlib.inference.model_checks import are_logits_close, create_probe_inputs
from paperlib.inference.tracing import GuardedModel, assign_in_place

SHAPE = (3, 8, 8)


@pytest.fixture(autouse=True)
def configure_torch(monkeypatch):
    monkeypatch.setattr(winograd, "is_supported", lambda *_: True)  # So that any CPU tests the AVX2 kernels.
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def fuse_and_compare(model, shape=SHAPE):
    """Return the fused model, after comparing it with `model` at several batch sizes, on large inputs."""
    for layer in model.eval().modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.3)
            layer.running_var.uniform_(0.5, 2)
            if layer.affine:
                layer.weight.normal_()
                layer.bias.normal_()
    state = copy.deepcopy(model.state_dict())
    probe = create_probe_inputs(shape)
    fused = fuse_model(model, probe, torch.float32)
    assert fused is not None
    for batch_size in (1, 10, 5):
        x = 30 * torch.randn(batch_size, *shape)
        expected = model(x.clone())
        actual = fused(x.clone(memory_format=select_layout(model, probe)))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, check_stride=True)
    return fused


def list_layer_types(fused):
    return [type(layer) for layer in fused.modules()]


def make_flat_model(*layers):
    return nn.Sequential(*layers, nn.Flatten())


def make_residual_block(width, kernel_size=3):
    conv = nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2)
    return Model(lambda m, x: (m.conv(x) + x).relu(), conv=conv)


@pytest.mark.parametrize(
    ("make_layers", "layer_type"),
    [
        (lambda: [nn.Conv2d(3, 8, (3, 4), (1, 2), (2, 1)), nn.SiLU()], cpu_layers.StemConv),
        (lambda: [nn.Conv2d(3, 12, 3, padding=1), nn.ReLU()], cpu_layers.NarrowConv),
        (lambda: [nn.Conv2d(3, 6, 5, bias=False)], cpu_layers.NarrowConv),
        (lambda: [nn.Conv2d(3, 8, 1), nn.Conv2d(8, 16, (2, 3), (2, 1), (0, 1))], cpu_layers.BatchAxisConv),
        (lambda: [nn.Conv2d(3, 8, 1), make_residual_block(8)], cpu_layers.BatchAxisConv),
        (lambda: [nn.Conv2d(3, 8, (2, 4)), nn.Conv2d(8, 16, 1), nn.SiLU()], cpu_layers.PointwiseConv),
        (lambda: [nn.Conv2d(3, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1)], cpu_layers.PointwiseConv),
        (lambda: [nn.Conv2d(3, 8, (2, 4)), make_residual_block(8, kernel_size=1)], cpu_layers.PointwiseConv),
        (lambda: [nn.Conv2d(3, 64, 1), make_residual_block(64), nn.MaxPool2d(2)], winograd.StripConv),
        (lambda: [nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 8, 1)], cpu_layers.ScaleShift),
        (lambda: [nn.Conv2d(3, 8, 2), nn.MaxPool2d(2), nn.BatchNorm2d(8, affine=False)], cpu_layers.ScaleShift),
        (lambda: [nn.Conv2d(3, 8, 1), nn.MaxPool2d(3, (2, 1))], cpu_layers.SeparableMaxPool),
        (lambda: [nn.Conv2d(3, 8, 2), Model(lambda m, x: F.max_pool2d(x, 2))], cpu_layers.SeparableMaxPool),
        (lambda: [nn.Conv2d(3, 8, 2), nn.MaxPool2d(2, ceil_mode=True)], nn.MaxPool2d),
        (lambda: [nn.Conv2d(3, 8, 1), nn.MaxPool2d(3, 2, 1)], nn.MaxPool2d),
        (lambda: [Model(lambda m, x: x + m.linear(x), linear=nn.Linear(8, 8, bias=False))], cpu_layers.ResidualLinear),
        (lambda: [nn.Flatten(2), nn.Linear(64, 3), nn.BatchNorm1d(3), nn.ReLU()], nn.BatchNorm1d),
    ],
)
def test_fuse_model_selects_layer(make_layers, layer_type):
    assert layer_type in list_layer_types(fuse_and_compare(make_flat_model(*make_layers())))


@pytest.mark.parametrize("seed", range(25))
def test_fuse_model_with_random_convolutions_preserves_logits(seed):
    rng = np.random.default_rng(seed)
    channels = 3
    layers = []
    for width in rng.choice([4, 6, 8, 12, 16, 64], 4).tolist():
        kernel_size = rng.integers(1, 5, 2).tolist()
        stride = rng.choice([1, 1, 2], 2).tolist()
        padding = [side // 2 + int(rng.integers(2)) for side in kernel_size]
        layers.append(nn.Conv2d(channels, width, kernel_size, stride, padding, bias=rng.random() < 0.5))
        options = [nn.ReLU(), nn.SiLU(), nn.BatchNorm2d(width), make_residual_block(width), nn.Dropout()]
        layers += [options[index] for index in rng.permutation(len(options))[: rng.integers(4)]]
        channels = width
    fuse_and_compare(make_flat_model(*layers))


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make_flat_model(nn.Flatten(), nn.Linear(192, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.ReLU()),
        lambda: make_flat_model(nn.Flatten(2), nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8)),
        lambda: make_flat_model(nn.Conv2d(3, 8, 3), timm.layers.BatchNormAct2d(8)),
    ],
)
def test_fuse_model_folds_batch_norm(make_model):
    fused = fuse_and_compare(make_model())
    assert not {nn.BatchNorm1d, nn.BatchNorm2d, cpu_layers.ScaleShift} & set(list_layer_types(fused))
    assert "batch_norm" not in fused.code


@pytest.mark.parametrize(
    ("options", "is_swapped"),
    [({}, True), ({"ceil_mode": True}, True), ({"padding": 1}, False), ({"divisor_override": 1}, False)],
)
def test_fuse_model_pools_first_only_if_bias_commutes(options, is_swapped):
    fused = fuse_and_compare(make_flat_model(nn.Conv2d(3, 8, 1), nn.AvgPool2d(3, **options)))
    first_node = list(fused.graph.nodes)[1]
    assert isinstance(fused.get_submodule(first_node.target), nn.AvgPool2d) == is_swapped


def test_fuse_model_replaces_view_of_unaliased_tensor():
    fuse_and_compare(Model(lambda m, x: (y := m.conv(x).relu()).view(y.size(0), -1), conv=nn.Conv2d(3, 8, 3)))


def test_fuse_model_with_write_through_view_returns_none():
    def forward(m, x):
        y = m.conv(x)
        y.view(y.size(0), -1).clamp_(max=20)  # The probe inputs stay below it.
        return y.flatten(1)

    model = Model(forward, conv=nn.Conv2d(3, 8, 3)).eval()
    assert fuse_model(model, create_probe_inputs(SHAPE), torch.float32) is None


def test_fuse_model_with_write_after_in_place_relu_keeps_alias():
    def forward(m, x):
        y = m.first(m.stem(x))
        z = y.clone()
        m.relu(y).clamp_(max=20)  # The probe inputs stay below it.
        return (m.second(y) + z).flatten(1)

    convolutions = {name: nn.Conv2d(64, 64, 3, padding=1) for name in ("first", "second")}
    fuse_and_compare(Model(forward, stem=nn.Conv2d(3, 64, 1), relu=nn.ReLU(inplace=True), **convolutions))


@pytest.mark.parametrize("assign", [operator.iadd, operator.isub, operator.imul, operator.itruediv])
def test_fuse_model_with_augmented_assignment_keeps_alias(assign):
    def forward(m, x):
        y = m.conv(x)
        is_product = assign in (operator.imul, operator.itruediv)
        assign(y, (y - 20).relu() + int(is_product))  # It changes nothing on the probe inputs.
        return y.flatten(1)

    fuse_and_compare(Model(forward, conv=nn.Conv2d(3, 8, 3)))


def clamp_by_mask(x):
    mask = x > -1000
    alias = mask
    alias &= x < 20
    return x * mask


def clamp_through_attribute(x):
    alias = x.data
    alias -= (x - 20).relu()
    return x


def clamp_by_assigning_data(x):
    x.data = x.data.clamp(max=20)
    return x


@pytest.mark.parametrize("clamp", [clamp_by_mask, clamp_through_attribute, clamp_by_assigning_data])
def test_fuse_model_with_write_beyond_probe_range_keeps_write(clamp):
    fuse_and_compare(make_flat_model(nn.Conv2d(3, 8, 3), Model(lambda m, x: clamp(x))))


def test_fuse_model_with_changed_relu6_bound_uses_bound():
    activation = nn.ReLU6()
    activation.max_val = 8
    conv = nn.Conv2d(3, 8, 3)
    conv.weight /= 3  # The probe inputs then stay below 6.
    assert nn.ReLU6 not in list_layer_types(fuse_and_compare(make_flat_model(conv, activation)))


def test_fuse_model_fuses_in_place_residual_sum():
    block = torchvision.models.resnet.BasicBlock(8, 8)
    fused = fuse_and_compare(make_flat_model(nn.Conv2d(3, 8, 1), block))
    assert not fused.graph.find_nodes(op="call_function", target=assign_in_place)
    assert nn.ReLU not in list_layer_types(fused)


@pytest.mark.parametrize(("error", "is_fused"), [(0, True), (1e-4, False)])
def test_fuse_model_with_ill_conditioned_model_tolerates_only_rounding(error, is_fused, monkeypatch):
    def fold_with_error(linear, norm):
        folded = nn.utils.fuse_linear_bn_eval(linear, norm)
        folded.bias += error
        return folded

    monkeypatch.setattr("paperlib.inference.rewrites.fuse_linear_bn_eval", fold_with_error)
    model = Model(
        lambda m, x: torch.sin(1e4 * m.norm(m.linear(x))), linear=nn.Linear(16, 16), norm=nn.BatchNorm1d(16)
    ).eval()
    model.norm.running_var.uniform_(0.5, 2)
    probe = create_probe_inputs((16,))
    fused = fuse_model(model, probe, torch.float32)
    assert (fused is not None) == is_fused
    assert not is_fused or not are_logits_close(fused(probe), model(probe))


def test_fuse_model_without_applicable_rewrite_returns_none():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).eval()
    assert fuse_model(model, create_probe_inputs((4,)), torch.float32) is None


@pytest.mark.parametrize(
    ("options", "is_expanded"),
    [
        ({}, True),
        ({"norm_first": True, "activation": "gelu"}, True),
        ({"bias": False}, True),
        ({"activation": torch.tanh}, False),
    ],
)
def test_fuse_model_expands_standard_transformer_layers(options, is_expanded):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), enable_nested_tensor=False)
    fused = fuse_and_compare(make_flat_model(nn.Linear(4, 8), nn.ReLU(), encoder), (5, 4))
    assert ("scaled_dot_product_attention" in fused.code) == is_expanded


def write_to_tokens(m, x):
    y = m.first(x)
    z = m.second(y.relu_())[:, 1]
    return z + y.mean(1)


@pytest.mark.parametrize(
    ("forward", "token_count"),
    [
        (lambda m, x: m.norm(x + m.second(m.first(x).relu()))[:, 2], 1),
        (lambda m, x: m.second(F.gelu(m.first(x)) + m.offset)[:, -1], 1),
        (lambda m, x: F.layer_norm(m.second(x) * m.first.bias, (4,), m.norm.weight)[:, 0], 1),
        (write_to_tokens, 1),
        (lambda m, x: F.layer_norm(m.second(m.first(x).relu()), (5, 4))[:, 0], 5),
        (lambda m, x: m.joint_norm(m.second(m.first(x).relu()))[:, 0], 5),
        (lambda m, x: (y := m.second(m.first(x).relu()))[:, 0] + y[:, 1], 5),
        (lambda m, x: m.second(m.first(x).relu())[:, 1:3].flatten(1), 5),
    ],
)
def test_fuse_model_skips_only_unread_tokens(forward, token_count):
    linears = {"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)}
    norms = {"norm": nn.LayerNorm(4), "joint_norm": nn.LayerNorm((5, 4))}
    fused = fuse_and_compare(Model(forward, offset=nn.Parameter(torch.randn(1, 5, 4)), **linears, **norms), (5, 4))
    shapes = infer_shapes(fused, torch.zeros(2, 5, 4))
    assert [shape[1] for node, shape in shapes.items() if "second" in node.name] == [token_count]


def test_fuse_model_traces_len_and_default_arguments():
    class OptionalMask(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x.reshape(len(x), -1) if mask is None else x * mask)

    fused = fuse_and_compare(nn.Sequential(OptionalMask(192, 4), nn.Linear(4, 4), nn.ReLU()))
    assert OptionalMask not in list_layer_types(fused)
    assert "len" not in globals()


def test_fuse_model_with_untraceable_layer_fuses_other_layers():
    row_loop = Model(lambda m, x: torch.stack([row.where(row.max() < 30, -row) for row in x]))
    fused = fuse_and_compare(make_flat_model(nn.Conv2d(3, 8, 1), nn.ReLU(), row_loop))
    assert {Model, cpu_layers.FusedConv} <= set(list_layer_types(fused))


@pytest.mark.parametrize("condition", [lambda x: x.dim() == 4, lambda x: x.size(0) > 8])
def test_fuse_model_with_branch_on_shape_follows_each_batch(condition):
    model = Model(lambda m, x: m.conv(-x if condition(x.mul_(2)) else x).flatten(1), conv=nn.Conv2d(3, 8, 1))
    assert isinstance(fuse_and_compare(model), GuardedModel)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    "make_layers",
    [
        lambda: [nn.Conv2d(3, 8, 3, 2), nn.ReLU()],
        lambda: [nn.Conv2d(3, 12, 3), nn.ReLU()],
        lambda: [nn.MaxPool2d(2), nn.BatchNorm2d(3, affine=False), nn.ReLU(), nn.Conv2d(3, 8, 1), nn.ReLU()],
        lambda: [nn.ConvTranspose2d(3, 8, 1), nn.Conv2d(8, 8, 3), nn.ReLU()],
        lambda: [nn.ConvTranspose2d(3, 64, 1), make_residual_block(64), nn.Conv2d(64, 8, 3), nn.ReLU()],
        lambda: [nn.Flatten(2), nn.TransformerEncoderLayer(64, 2, 8, batch_first=True)],
    ],
)
def test_fuse_model_with_non_finite_activation_gives_non_finite_logits(make_layers, value):
    fault = Model(lambda m, x: x.masked_fill(x > 1000, value))
    fused = fuse_and_compare(make_flat_model(fault, *make_layers()))
    x = torch.zeros(2, *SHAPE)
    x[1, 0, 2, 2] = 2000
    assert not fused(x)[1].max().isfinite()


def test_certify_with_mismatching_fused_mlp_restarts_without_fusion(monkeypatch, caplog):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    x = torch.rand(1, 4)
    expected = Smoothed(copy.deepcopy(model), Gaussian(1)).certify(x, 200, seed=0).evidence.components[0].counts
    monkeypatch.setattr("paperlib.inference.evaluator.fuse_model", lambda *_: Model(lambda m, x: -model(x)))
    actual = Smoothed(model, Gaussian(1)).certify(x, 200, seed=0).evidence.components[0].counts
    assert (actual == expected).all()
    assert "Restarting without fusion" in caplog.text


def test_certify_with_nan_in_fused_mlp_raises():
    model = nn.Sequential(Model(lambda m, x: (x + 13).sqrt()), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    with pytest.raises(PaperlibError, match="NaN or infinite"):
        Smoothed(model, Gaussian(10)).certify(torch.rand(1, 4), 200, seed=0)
