"""A classifier reuses its prepared model between calls, and never after the model has changed."""

import copy
import gc
import pickle
import sys
import weakref
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

from paperlib import Gaussian, Hybrid, PaperlibError, Smoothed, Uniform, load_model
from paperlib.inference import prepared_model
from paperlib.inference.evaluator import Evaluator
from paperlib.models import snapshot
from paperlib.models.snapshot import take_snapshot

IMAGE = torch.full((1, 3, 8, 8), 0.5)
THIS_MODULE = sys.modules[__name__]
GLOBAL_SCALE = 1.0
GLOBAL_SETTINGS = {"scales": [1.0]}
LOGIT_LIMIT = 1000.0
config_module = ModuleType("config_module")
config_module.scale = 1.0


def get_global_scale():
    return GLOBAL_SCALE * GLOBAL_SETTINGS["scales"][0] * config_module.scale


class SlottedSettings:
    __slots__ = ("scale",)


class Scale(nn.Module):
    """Multiplies by a factor from each kind of state. Tracing turns them all into one constant."""

    class_scale = 1.0

    def __init__(self):
        super().__init__()
        self.scale = 1.0
        self.array = np.ones(1)
        self.settings = SimpleNamespace(scales=[1.0])
        self.slotted = SlottedSettings()
        self.slotted.scale = 1.0
        captured = 1.0
        self.get_captured = lambda default=1.0: captured * default

    def get_stage_1(self):
        return get_global_scale()

    def forward(self, x):
        own_scale = self.scale * self.class_scale * self.array.item() * self.settings.scales[0] * self.slotted.scale
        return x * (own_scale * self.get_captured() * getattr(self, f"get_stage_{len(self.array)}")())


class Forward(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def evaluators(monkeypatch):
    """Weak references to the evaluators that have been prepared."""
    references = []

    def create(*arguments):
        evaluator = Evaluator(*arguments)
        references.append(weakref.ref(evaluator))
        return evaluator

    monkeypatch.setattr(prepared_model, "Evaluator", create)
    return references


def make_convnet(*last_layers):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)]
    return nn.Sequential(*layers, *last_layers).eval()


def count_votes(smoothed, inputs=IMAGE, n=100):
    return smoothed.certify(inputs, n, seed=0, early_stop=False).evidence.components[0].counts.tolist()


def compute_sign_logits(x):
    return torch.cat([-x, x], 1)


def negate_array(array):
    array *= -1


def negate_output(module, inputs, output):
    return -output


def negate_input(module, x):
    return -x


CHANGES = {
    "in place": lambda m, patch: m[0].weight.detach().neg_(),
    "through data": lambda m, patch: m[0].weight.data.neg_(),
    "through NumPy": lambda m, patch: negate_array(m[0].weight.detach().numpy()),
    "new data": lambda m, patch: setattr(m[0].weight, "data", -m[0].weight.data),
    "new strides": lambda m, patch: setattr(m[0].weight, "data", m[0].weight.data.transpose(2, 3)),
    "new parameter": lambda m, patch: setattr(m[0], "weight", nn.Parameter(-m[0].weight)),
    "buffer": lambda m, patch: m[1].running_mean.data.add_(0.5),
    "layer attribute": lambda m, patch: setattr(m[1], "eps", 100.0),
    "submodule": lambda m, patch: m.__setitem__(2, nn.Tanh()),
    "added submodule": lambda m, patch: m.append(Forward(torch.neg)),
    "layer class": lambda m, patch: setattr(m[2], "__class__", nn.Tanh),
    "hook": lambda m, patch: m[0].register_forward_hook(negate_output),
    "instance forward": lambda m, patch: setattr(m[2], "forward", torch.neg),
    "library method": lambda m, patch: patch.setattr(nn.ReLU, "forward", negate_input),
    "library function": lambda m, patch: patch.setattr(F, "relu", lambda x, inplace: -x),
}
USER_CODE_CHANGES = {
    "attribute": lambda m, patch: setattr(m[5], "scale", -1.0),
    "array": lambda m, patch: negate_array(m[5].array),
    "nested list": lambda m, patch: m[5].settings.scales.__setitem__(0, -1.0),
    "slot": lambda m, patch: setattr(m[5].slotted, "scale", -1.0),
    "closure": lambda m, patch: setattr(m[5].get_captured.__closure__[0], "cell_contents", -1.0),
    "default": lambda m, patch: setattr(m[5].get_captured, "__defaults__", (-1.0,)),
    "class attribute": lambda m, patch: patch.setattr(Scale, "class_scale", -1.0),
    "method": lambda m, patch: patch.setattr(Scale, "forward", negate_input),
    "code": lambda m, patch: patch.setattr(Scale.forward, "__code__", negate_input.__code__),
    "global": lambda m, patch: patch.setattr(THIS_MODULE, "GLOBAL_SCALE", -1.0),
    "global dict": lambda m, patch: patch.setitem(GLOBAL_SETTINGS, "scales", [-1.0]),
    "global function": lambda m, patch: patch.setattr(THIS_MODULE, "get_global_scale", lambda: -1.0),
    "module attribute": lambda m, patch: patch.setattr(config_module, "scale", -1.0),
}


@pytest.mark.parametrize("name", [*CHANGES, *USER_CODE_CHANGES])
def test_certify_after_change_counts_votes_of_changed_model(name, evaluators, monkeypatch):
    monkeypatch.setattr(Evaluator, "has_same_probe_logits", lambda self: True)  # The snapshot alone must detect it.
    model = make_convnet() if name in CHANGES else make_convnet(Scale())
    smoothed = Smoothed(model, Gaussian(0.5))
    votes = count_votes(smoothed)
    assert count_votes(smoothed) == votes
    assert len(evaluators) == 1
    (CHANGES | USER_CODE_CHANGES)[name](model, monkeypatch)
    changed_votes = count_votes(smoothed)
    assert len(evaluators) == 2
    assert votes != changed_votes == count_votes(Smoothed(model, Gaussian(0.5)))


class Clamp:
    def __init__(self):
        self.limit = LOGIT_LIMIT

    def __call__(self, x):
        return x.clamp(max=self.limit)


def make_clamping_closure(clamp_class):
    return lambda x: clamp_class()(x)


@pytest.mark.parametrize(
    ("function", "target", "name"),
    [
        pytest.param(lambda x: Clamp()(x), THIS_MODULE, "LOGIT_LIMIT", id="constructor of a global class"),
        pytest.param(make_clamping_closure(Clamp), THIS_MODULE, "LOGIT_LIMIT", id="constructor of a captured class"),
        pytest.param(
            lambda x: x.clamp(max=getattr(config_module, "limit", 1000)), config_module, "limit", id="getattr"
        ),
        pytest.param(lambda x: x.relu() if hasattr(Forward, "limit") else x, Forward, "limit", id="hasattr"),
    ],
)
def test_snapshot_after_indirectly_read_value_changes_is_stale(function, target, name, monkeypatch):
    model_snapshot = take_snapshot(Forward(function))
    assert model_snapshot.is_current()
    monkeypatch.setattr(target, name, 0.0, raising=False)
    assert not model_snapshot.is_current()


def test_snapshot_after_another_model_was_compiled_tracks_constructor(monkeypatch):
    torch.compile(nn.Tanh(), backend="eager")(torch.ones(1))
    model_snapshot = take_snapshot(Forward(lambda x: Clamp()(x)))
    nn.Tanh()
    assert model_snapshot.is_current()
    monkeypatch.setattr(THIS_MODULE, "LOGIT_LIMIT", 0.0)
    assert not model_snapshot.is_current()


def test_snapshot_after_requires_grad_changes_is_stale():
    model = make_convnet()
    model_snapshot = take_snapshot(model)
    model.requires_grad_(False)
    assert not model_snapshot.is_current()


def test_snapshot_tracks_dataclass():
    @dataclass
    class Settings:
        scale: float = 1.0

    settings = Settings()
    model_snapshot = take_snapshot(Forward(lambda x: x * settings.scale))
    assert model_snapshot.is_current()
    settings.scale = -1.0
    assert not model_snapshot.is_current()


def test_snapshot_after_global_hook_is_stale():
    model_snapshot = take_snapshot(make_convnet())
    with nn.modules.module.register_module_forward_hook(negate_output):
        assert not model_snapshot.is_current()
    assert model_snapshot.is_current()


@pytest.mark.parametrize("copy_type", [snapshot._HostCopy, snapshot._DeviceCopy])
def test_snapshot_compares_bits(copy_type, monkeypatch):
    monkeypatch.setattr(snapshot, "_HostCopy", copy_type)
    model = make_convnet()
    model.values = torch.tensor([0.0, torch.nan], dtype=torch.bfloat16)
    model.others = [torch.empty(0), torch.ones(3, dtype=torch.bool), torch.ones(()).expand(2, 2)]
    model_snapshot = take_snapshot(model)
    assert model_snapshot.is_current()
    model.values.data[0] = -0.0
    assert not model_snapshot.is_current()


def test_certify_after_change_outside_snapshot_prepares_again(evaluators):
    smoothed = Smoothed(make_convnet(Forward(lambda x: x * (1 + sys.getrecursionlimit() % 2 / 10**6))), Gaussian(0.5))
    count_votes(smoothed)
    count_votes(smoothed)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 1)
    try:
        count_votes(smoothed)
    finally:
        sys.setrecursionlimit(limit)
    assert len(evaluators) == 2


def import_locally(x):
    import math

    return x * math.pi


@pytest.mark.parametrize("kind", ["file", "import", "native object", "size"])
def test_certify_with_untrackable_model_prepares_at_each_call(kind, evaluators, tmp_path, monkeypatch):
    path = tmp_path / "scale.txt"
    path.write_text("1")
    functions = {"file": lambda x: x * float(path.read_text()), "import": import_locally}
    model = make_convnet(Forward(functions.get(kind, torch.neg)))
    if kind == "native object":
        model.state = bytearray(1)
    if kind == "size":
        monkeypatch.setattr(snapshot, "MAX_SNAPSHOT_BYTES", 100)
    smoothed = Smoothed(model, Gaussian(0.5))
    assert count_votes(smoothed) == count_votes(smoothed)
    assert len(evaluators) == 2


def test_certify_with_other_settings_prepares_again(evaluators, monkeypatch):
    monkeypatch.setattr(prepared_model, "COMPILE_MIN_PASSES", 1000)
    smoothed = Smoothed(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), Gaussian(0.5))
    inputs = IMAGE[..., :4].double()
    count_votes(smoothed)
    count_votes(smoothed, inputs.float())
    assert smoothed.certify(inputs, 100).precision == "fp64"
    smoothed.precision = "bf16"
    assert smoothed.certify(inputs, 100).precision == "bf16"
    smoothed.device = "cpu"
    count_votes(smoothed, inputs)
    smoothed.model.eval()
    count_votes(smoothed, inputs)
    smoothed.model = copy.deepcopy(smoothed.model)
    count_votes(smoothed, inputs)
    count_votes(smoothed, inputs, n=1000)
    with torch.inference_mode():
        count_votes(smoothed, inputs)
    count_votes(smoothed, inputs)
    assert len(evaluators) == 10


@pytest.mark.parametrize("kind", ["shipped", "timm", "function"])
def test_methods_of_one_classifier_share_prepared_model(kind, evaluators):
    network = timm.create_model("test_vit", img_size=32) if kind == "timm" else load_model("cifar10-nu-0.50-beta3")
    network.train()
    hybrid = Hybrid((lambda x: network(x)) if kind == "function" else network, Gaussian(0.5), Uniform(0.5))
    images = torch.rand(2, 3, 32, 32)
    hybrid.predict(images[:1], 20)
    hybrid.complete(images, hybrid.certify(images, 20, n0=5))
    hybrid.certify_at(images, 0.1, n=20, n0=5)
    assert len(evaluators) == 1
    assert all(layer.training for layer in network.modules())


def test_evaluate_with_several_chunks_prepares_once(evaluators, monkeypatch):
    monkeypatch.setattr("paperlib.data.chunks.MAX_CHUNK_IMAGES", 1)
    data = (torch.rand(3, 3, 8, 8), torch.arange(3))
    assert len(Smoothed(make_convnet(), Gaussian(0.5)).evaluate(data, 20, n0=5, resume=False)) == 3
    assert len(evaluators) == 1


def test_later_job_checks_pixel_range():
    smoothed = Smoothed(load_model("cifar10-nu-0.50-beta3"), Gaussian(0.5))
    smoothed.predict(torch.ones(1, 3, 32, 32), 20)
    with pytest.raises(PaperlibError, match="divide 8-bit pixels"):
        smoothed.predict(torch.full((1, 3, 32, 32), 255.0), 20)


@pytest.mark.parametrize(
    ("function", "value", "n"),
    [
        pytest.param(lambda x: torch.where(x > 50, x.cumsum(0), x), 100.0, 20, id="other input"),
        pytest.param(lambda x: x + (len(x) > 50) * (torch.arange(len(x)) == 0)[:, None], 0.0, 60, id="larger batch"),
    ],
)
def test_later_job_with_batch_dependence_raises(function, value, n):
    smoothed = Smoothed(Forward(lambda x: compute_sign_logits(function(x))), Gaussian(0.5))
    smoothed.predict([[0.0]], 20)
    with pytest.raises(PaperlibError, match="depends on the rest of the batch"):
        smoothed.predict([[value]], n, early_stop=False)


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_later_job_that_changes_state_raises_and_restores_it(precision):
    class Flipping(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            if len(x) == 1 and x.item() > 50:  # The spot check, which is the job's last forward pass.
                self.weight.data.neg_()
            return logits

    model = Flipping(1, 2)
    weight = model.weight.detach().clone()
    smoothed = Smoothed(model, Gaussian(0.5), precision=precision)
    smoothed.predict([[0.0]], 20)
    with pytest.raises(PaperlibError, match="state that changes"):
        smoothed.predict([[100.0]], 20)
    assert torch.equal(model.weight, weight)
    assert model.training


def test_certify_with_side_effect_of_eval_applies_it_at_each_call():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.bias.data[0] += 100
            return super().train(mode)

    model = Merging(1, 2)
    smoothed = Smoothed(model, Gaussian(0.5))
    assert [count_votes(smoothed, [[0.0]]) for _ in range(2)] == [[[100, 0]], [[100, 0]]]
    assert model.bias[0] <= 1


def test_prepared_model_is_neither_copied_nor_pickled_and_is_freed(evaluators):
    smoothed = Smoothed(make_convnet(), Gaussian(0.5))
    pickle_size = len(pickle.dumps(smoothed))
    votes = count_votes(smoothed)
    assert len(pickle.dumps(smoothed)) == pickle_size
    assert count_votes(copy.deepcopy(smoothed)) == count_votes(pickle.loads(pickle.dumps(smoothed))) == votes
    assert len(evaluators) == 3
    del smoothed
    gc.collect()
    assert not any(reference() for reference in evaluators)
