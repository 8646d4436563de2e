"""Convolution by matrix products equals direct convolution, and so do its gradients."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from paperlib.inference import winograd


def assert_close_to_float64(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize("seed", range(30))
def test_convolve_values_and_gradients_match_float64(seed):
    torch.manual_seed(seed)
    batch_size, in_channels, out_channels, height, width = np.random.default_rng(seed).integers(1, 14, 5).tolist()
    x = torch.randn(batch_size, in_channels, height, width, requires_grad=True)
    weight = torch.randn(out_channels, in_channels, 3, 3, requires_grad=True)
    expected = F.conv2d(x.double(), weight.double(), padding=1)
    actual = winograd.convolve(x, winograd.transform_filters(weight, height, width))
    assert_close_to_float64(actual, expected)
    output_gradient = torch.randn(expected.shape)
    actual_gradients = torch.autograd.grad((actual * output_gradient).sum(), (x, weight))
    expected_gradients = torch.autograd.grad((expected * output_gradient).sum(), (x, weight))
    for actual_gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        assert_close_to_float64(actual_gradient, expected_gradient.double())


@pytest.mark.parametrize("seed", range(20))
@torch.no_grad()
def test_strip_conv_matches_float64(seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    batch_size, in_channels, out_channels, height = rng.integers(1, 14, 4).tolist()
    width = int(rng.integers(1, [6, 70][seed % 2]))  # Past 28, a strip has several segments.
    has_bias, has_residual, has_relu = (rng.random(3) < 0.6).tolist()
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=has_bias)
    x = torch.randn(batch_size, in_channels, height, width)
    residual = torch.randn(batch_size, out_channels, height, width) if has_residual else None
    actual = winograd.StripConv(conv, has_relu, height, width)(x, residual)
    expected = conv.double()(x.double()) + (residual if has_residual else 0)
    assert_close_to_float64(actual, expected.relu() if has_relu else expected)


def test_strip_conv_with_other_feature_map_size_raises():
    layer = winograd.StripConv(nn.Conv2d(2, 2, 3, padding=1), False, 4, 4)
    with pytest.raises(RuntimeError, match=r"size \(4, 4\), got \(8, 4\)"):
        layer(torch.zeros(1, 2, 8, 4))


@pytest.mark.parametrize(
    ("options", "is_replaced"),
    [
        ({}, True),
        ({"padding": 0}, False),
        ({"padding": (1, 0)}, False),
        ({"padding": "same"}, False),
        ({"padding_mode": "reflect"}, False),
        ({"stride": (1, 2)}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
        ({"kernel_size": (3, 1)}, False),
        ({"bias": True}, False),
    ],
)
def test_winograd_mode_replaces_only_supported_convolutions(options, is_replaced, monkeypatch):
    layer = nn.Conv2d(128, 128, **{"kernel_size": 3, "padding": 1, "bias": False} | options)
    x = torch.randn(2, 128, 4, 4)
    calls = []
    convolve = winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *arguments: calls.append(1) or convolve(*arguments))
    with winograd.WinogradMode():
        actual = layer(x)
    assert_close_to_float64(actual, layer.double()(x.double()))
    assert bool(calls) == is_replaced


def test_is_faster_for_narrow_layers_and_large_maps_is_false():
    assert not winograd.is_faster((1, 16, 32, 32), torch.empty(16, 16, 3, 3), 1)
    assert not winograd.is_faster((1, 64, 224, 224), torch.empty(64, 64, 3, 3), 1)
