"""The logic of the CUDA paths, run on the CPU with mocks for the graph and the cuDNN kernels."""

import numpy as np
import pytest
import torch
from torch import fx
from torch.nn import functional as F

from paperlib import NormalUniform
from paperlib.inference import cuda_layers, cuda_rewrites, graphs, rewrites
from paperlib.inference.model_checks import create_probe_inputs
from paperlib.models.wrappers import Network
from paperlib.smoothing.losses import NoisyLoss
from paperlib.training import cuda_graph
from paperlib.training.config import Recipe
from paperlib.training.trainer import Trainer


def make_trainer(optimizer="muon", capturable=True):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(24, 3, 16, 16), dtype=np.uint8)
    recipe = Recipe("compact", 2, 8, optimizer, 0.05, warmup_fraction=0.4, max_translation=2, flip=True)
    torch.manual_seed(0)
    loss = NoisyLoss(NormalUniform(0.5, 0.433), "R_S", 3)
    trainer = Trainer(Network("compact", (3, 16, 16)), images, rng.integers(10, size=24), loss, recipe, 0, "cpu")
    trainer.capturable = capturable
    return trainer


def assert_trains_like_eager(trainer):
    eager = make_trainer(trainer.recipe.optimizer, capturable=False)
    eager.run()
    trainer.run()
    torch.testing.assert_close(trainer.model.state_dict(), eager.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_trainer_with_captured_step_matches_eager(optimizer, monkeypatch, caplog):
    replays = []

    def record_graph(step):
        step()
        step()
        return lambda: replays.append(1) or step()

    monkeypatch.setattr(cuda_graph, "record_graph", record_graph)
    assert_trains_like_eager(make_trainer(optimizer))
    assert len(replays) == 6 + 2  # Six steps, and one check for each of the two losses.
    assert not caplog.messages


def test_trainer_with_constant_captured_batch_falls_back(monkeypatch, caplog):
    trainer = make_trainer()

    def record_graph(step):
        captured_indices = trainer._batch_indices.clone()
        return lambda: trainer._batch_indices.copy_(captured_indices) is None or step()

    monkeypatch.setattr(cuda_graph, "record_graph", record_graph)
    assert_trains_like_eager(trainer)
    assert len(caplog.messages) == 2
    assert all("without a CUDA graph" in message and "relative error" in message for message in caplog.messages)


def test_trainer_with_failed_capture_falls_back(monkeypatch, caplog):
    def record_graph(step):
        step()
        raise RuntimeError("operation not permitted")

    monkeypatch.setattr(cuda_graph, "record_graph", record_graph)
    assert_trains_like_eager(make_trainer())
    assert "operation not permitted" in caplog.messages[0]


@pytest.fixture
def cudnn_calls(monkeypatch):
    calls = []

    def convolve_add_relu(x, weight, residual, alpha, bias, *geometry):
        calls.append(x.shape)
        return (F.conv2d(x, weight, bias, *geometry) + alpha * residual).relu()

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", convolve_add_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda x, w, *rest: convolve_add_relu(x, w, 0, 0, *rest))
    return calls


def accelerate_model(model):
    folded = fx.symbolic_trace(model).to(memory_format=torch.channels_last)
    probe = create_probe_inputs((3, 16, 16))
    rewrites.simplify_graph(folded, graphs.infer_shapes(folded, probe))
    graphs.recompile_graph(folded)
    return cuda_rewrites.accelerate_model(folded.half(), probe.half(), 0)


@torch.no_grad()
@pytest.mark.parametrize("architecture", ["resnet9", "pointwise-resnet9", "interval-resnet"])
def test_accelerate_on_cuda_preserves_logits(architecture, cudnn_calls, caplog):
    torch.manual_seed(0)
    model = Network(architecture, (3, 16, 16)).eval()
    batch = torch.randn(5, 3, 16, 16)
    expected = model(batch)
    accelerated = accelerate_model(model)
    cudnn_calls.clear()
    torch.testing.assert_close(accelerated(batch.half()).float(), expected, rtol=0.01, atol=0.002)
    assert len(cudnn_calls) == sum(isinstance(layer, torch.nn.Conv2d) for layer in model.modules())
    assert all(shape[0] == 8 and shape[1] % 8 == 0 for shape in cudnn_calls)
    assert not caplog.messages


@torch.no_grad()
@pytest.mark.parametrize("fault", ["missing", "incorrect"])
def test_accelerate_on_cuda_with_faulty_kernel_falls_back(fault, cudnn_calls, monkeypatch, caplog):
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", None if fault == "missing" else lambda x, *rest: 9 - x)
    model = Network("resnet9", (3, 16, 16)).eval()
    accelerated = accelerate_model(model)
    assert not any(isinstance(layer, cuda_layers.CudnnConv) for layer in accelerated.modules())
    assert "without fused cuDNN convolutions" in caplog.messages[0]
