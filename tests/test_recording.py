"""A model keeps its function where tracing or another memory layout would change it for rare inputs only."""

import pytest
import torch
from test_fusion import SHAPE, configure_torch, fuse_and_compare  # noqa: F401
from test_verification import Model
from torch import Tensor, nn

from paperlib.inference.evaluator import create_evaluator
from paperlib.inference.fusion import fuse_model
from paperlib.inference.model_checks import create_probe_inputs
from paperlib.inference.recording import record_calls

LIMIT = 20  # The activations of the probe inputs stay below it.


def make_model(function):
    return Model(lambda m, x: function(m.conv(x)).flatten(1), conv=nn.Conv2d(3, 8, 3)).eval()


def assert_same_logits(model):
    x = 10 * LIMIT * torch.randn(5, *SHAPE)
    with create_evaluator(model, x, None, None) as evaluator:
        torch.testing.assert_close(evaluator.compute_logits(x), model(x), rtol=0, atol=1e-2)


def clamp_unless_exception(x):
    try:
        return x.clamp(max=LIMIT * int(x.dim()))
    except TypeError:
        return x


def select_by_type(x):
    clamped = x.clamp(max=LIMIT)
    return clamped if torch.is_tensor(x) else x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(max=LIMIT) if isinstance(x, Tensor) else x,
        lambda x: x.clamp(max=LIMIT) if type(x) is Tensor else x,
        lambda x: x if hasattr(x, "logits") else x.clamp(max=LIMIT),
        lambda x: x.clamp(max=LIMIT) if isinstance(x.shape[1], int) else x,
        lambda x: x.clamp(max=LIMIT if torch.is_tensor(x) else 2 * LIMIT),
        lambda x: x.minimum(torch.tensor(LIMIT if torch.is_tensor(x) else 2 * LIMIT)),
        lambda x: x.clamp(max=LIMIT) if torch.is_tensor(x) and x.max() > LIMIT else x,
        lambda x: x.clamp(max=LIMIT) if torch.is_tensor(large := x[x > LIMIT]) and len(large) else x,
        clamp_unless_exception,
        select_by_type,
    ],
)
def test_evaluator_with_other_branch_for_proxy_preserves_logits(function):
    assert_same_logits(make_model(function))


def write_to_result(convert):
    def function(x):
        convert(x).clamp_(max=LIMIT)
        return x

    return function


def write_to_source(x):
    rows = x.flatten(1)
    x[:, :4].clamp_(max=LIMIT)
    return rows


def assign_to_rows(x):
    rows = x.reshape(len(x), -1)
    rows[rows > LIMIT] = 0
    return x


def write_if(condition):
    return lambda x: write_to_result(torch.ravel)(x) if condition(x) else x


@pytest.mark.parametrize("is_traceable", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        write_to_result(lambda x: x.reshape(x.shape[0], -1)),
        write_to_result(lambda x: torch.flatten(x, 1)[:, :50].data),
        write_to_result(lambda x: x.contiguous()),
        write_to_result(lambda x: x.permute(0, 2, 3, 1).contiguous()),
        write_to_result(lambda x: x.to(memory_format=torch.channels_last)),
        torch.inference_mode()(lambda x: write_to_source(x.clone())),
        write_to_source,
        assign_to_rows,
        write_if(lambda x: x.max() > LIMIT),
        write_if(lambda x: int(x[x > LIMIT].numel())),
        write_if(lambda x: int(torch.where(x > LIMIT)[0].numel())),
    ],
)
def test_evaluator_with_layout_dependent_write_preserves_logits(function, is_traceable):
    model = make_model(function)
    if not is_traceable:
        model.register_forward_hook(lambda *_: None)
    assert_same_logits(model)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu_().flatten(1).clamp_(max=LIMIT).reshape(x.shape).mul_(2),
        lambda x: x.relu() if hasattr(x, "shape") else x,
        lambda x: x.mT @ (torch.ones(6) / (2 + x.abs())) - torch.eye(6) @ x[..., : x.size(3)],
        lambda x: (torch.ones(6) > x) * 2 ** x.tanh() + torch.ones(6) ** x.tanh() + (1 - x),
    ],
)
def test_fuse_model_with_same_calls_in_every_layout_fuses(function):
    fuse_and_compare(make_model(function))


def test_fuse_model_in_inference_mode_fuses():
    with torch.inference_mode():
        fuse_and_compare(make_model(torch.relu_))


def test_fuse_model_with_autocast_in_forward_returns_none():
    forward = torch.autocast("cpu", torch.bfloat16)(lambda m, x: m.linear(x).float().relu())
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), Model(forward, linear=nn.Linear(4, 4))).eval()
    assert fuse_model(model, create_probe_inputs((4,)), torch.float32) is None


def test_evaluator_with_global_forward_hook_preserves_logits():
    def clamp_convolution(layer, inputs, output):
        return output.clamp(max=LIMIT) if isinstance(layer, nn.Conv2d) else output

    with nn.modules.module.register_module_forward_hook(clamp_convolution):
        assert_same_logits(make_model(torch.relu))


def test_evaluator_with_assertion_on_layout_preserves_logits():
    def require_contiguous(x):
        assert x.is_contiguous()
        return x

    assert_same_logits(make_model(require_contiguous))


def test_evaluator_with_write_in_unrecorded_code_preserves_logits():
    def call_extension(x):
        with torch._C.DisableTorchFunction():  # A C++ extension also bypasses `__torch_function__`.
            return write_to_source(x)

    assert_same_logits(make_model(call_extension))


def test_record_calls_with_compiled_model_compiles_nothing():
    graphs = []
    model = torch.compile(make_model(write_to_source), backend=lambda graph, _: graphs.append(graph) or graph)
    assert "after a write" in record_calls(model, create_probe_inputs(SHAPE)).layout_dependence
    assert not graphs
