"""A user's model, from its name and file to a certificate in pixel units."""

import argparse
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from conftest import unload_modules
from safetensors.torch import save_file, save_model
from torch import nn

from paperlib import Gaussian, PaperlibError, Smoothed, load_model
from paperlib.models import checkpoints
from paperlib.models.loading import ModelSpec
from paperlib.models.wrappers import Network

MODEL_SOURCE = """
import torch
from torch import nn
from helper import THRESHOLD

class Line(nn.Module):
    '''Class 1 if the first value, as the model receives it, is past a threshold.'''
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(1))
    def forward(self, x):
        logit = self.gain * (x.flatten(1)[:, 0] - THRESHOLD)
        return torch.stack([-logit, logit], 1)

class Small(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.conv, self.out = nn.Conv2d(1, 8, 3), nn.Linear(288, classes)
    def forward(self, x):
        return {"logits": self.out(self.conv(x).relu().view(len(x), -1))}

class FileDependent(Line):
    def forward(self, x):
        return super().forward(x) * float(open("sign").read())

def build_lazy():
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.LazyLinear(2))

def build_traced():
    return torch.fx.symbolic_trace(Line())

def build_with_dropout():
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, 10))
"""
DEFERRED_IMPORT_SOURCE = """
import torch

class Scaler(torch.nn.Module):
    def forward(self, x):
        from constants import GAIN
        return GAIN * x
"""
CERTIFY_COMMAND = [
    "certify",
    "user_model:Line",
    "--data",
    "x.npz",
    "--gaussian",
    0.2,
    "-n",
    20_000,
    "--no-early-stop",
    "--seed",
    0,
]
STATE_DICT = {"gain": torch.ones(1)}


@pytest.fixture(autouse=True)
def user_files(project_directory):
    Path("user_model.py").write_text(MODEL_SOURCE)
    Path("helper.py").write_text("THRESHOLD = 0.0\n")
    np.savez("x.npz", x=np.full((2, 1, 2, 2), [[[[0.8]]], [[[0.2]]]]), y=[1, 0])
    torch.save(STATE_DICT, "w.pt")


def test_certify_with_normalization_reports_radii_in_pixels(run_cli):
    """The boundary is at pixel 0.5, which is 0.3 from each image, and 1.2 in the model's own units."""
    report = json.loads(run_cli(*CERTIFY_COMMAND, "--weights", "w.pt", "--mean", 0.5, "--std", 0.25, "--json"))
    assert (report["accuracy"], report["precision"]) == (1, "fp32")
    assert 0.28 < report["acr_l2"] <= 0.3


@pytest.mark.parametrize(
    "save",
    [
        lambda path: save_file(STATE_DICT, path),
        lambda path: torch.save(STATE_DICT, path, _use_new_zipfile_serialization=False),
        lambda path: torch.save({"epoch": 3, "args": argparse.Namespace(lr=1), "model_state_dict": STATE_DICT}, path),
        lambda path: torch.save({"state_dict": {"module._orig_mod.gain": torch.ones(1).bfloat16()}}, path),
        lambda path: torch.save(
            {"state_dict": {"model.gain": torch.ones(1)}, "best": np.float64(1), "to": Path()}, path
        ),
    ],
)
def test_load_model_reads_each_checkpoint_format(save):
    save("weights")
    assert load_model("user_model.py:Line", "weights").body.gain.item() == 1


def test_load_into_with_tied_weights_saved_once_loads_both():
    def build_tied_model():
        layer = nn.Linear(2, 2)
        return nn.Sequential(layer, layer)

    source = build_tied_model()
    target = build_tied_model()
    save_model(source, "tied")
    checkpoints.read_checkpoint(Path("tied")).load_into(target)
    assert torch.equal(target[1].weight, source[0].weight)


def test_model_hash_depends_on_code_weights_and_normalization(run_cli, project_directory):
    def compute_hash(**changes):
        unload_modules(project_directory)
        return ModelSpec("user_model:Line", **{"weights": Path("w.pt")} | changes).hash

    hashes = [compute_hash(), compute_hash(mean=(0.5,)), compute_hash(std=(2.0,)), compute_hash(weights=None)]
    assert compute_hash() == hashes[0]
    Path("helper.py").write_text("THRESHOLD = 0.1\n")
    hashes.append(compute_hash())
    Path("user_model.py").write_text(MODEL_SOURCE.replace("[-logit, logit]", "[logit, -logit]"))
    assert len({*hashes, compute_hash()}) == 6


def test_certify_with_changed_logits_does_not_reuse_run(run_cli):
    command = [
        "certify",
        "user_model:FileDependent",
        "--weights",
        "w.pt",
        "--data",
        "x.npz",
        "--gaussian",
        1,
        "-n",
        100,
    ]
    Path("sign").write_text("1")
    assert run_cli(*command) == run_cli(*command)
    Path("sign").write_text("-1")
    run_cli(*command)
    assert len(list(Path("home/runs").iterdir())) == 2


@pytest.mark.filterwarnings("ignore")
def test_load_model_with_lazy_traced_or_versioned_layers_succeeds():
    torch.save({"2.weight": torch.ones(2, 4), "2.bias": torch.zeros(2)}, "lazy.pt")
    assert load_model("user_model:build_lazy", "lazy.pt")(torch.ones(1, 4)).tolist() == [[4, 4]]
    assert load_model("user_model:build_traced", "w.pt")(torch.ones(1, 1, 2, 2)).tolist() == [[-1, 1]]
    model = torchvision.models.mnasnet0_5()
    save_file(model.state_dict(), "mnas")
    assert torch.equal(
        load_model("torchvision.models:mnasnet0_5", "mnas").body.layers[0].weight, model.layers[0].weight
    )


def test_certify_validation_split_never_uses_training_images(run_cli):
    x = np.full((4, 1, 2, 2), 0.9)
    y = np.ones(4, int)
    np.savez("x.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    with pytest.raises(SystemExit, match="no validation part"):
        run_cli(*CERTIFY_COMMAND, "--weights", "w.pt", "--split", "validation")
    np.savez("x.npz", x_train=x, y_train=y, x_test=x, y_test=y, x_val=x[:3], y_val=[0, 0, 0])
    report = json.loads(run_cli(*CERTIFY_COMMAND, "--weights", "w.pt", "--split", "validation", "--json"))
    assert (report["images"], report["accuracy"]) == (3, 0)


def test_train_with_dropout_is_reproducible(run_cli):
    command = [
        "train",
        "--profile",
        "quick",
        "--architecture",
        "user_model:build_with_dropout",
        "--steps",
        3,
        "--store",
    ]
    first, second = (Path(run_cli(*command, store).strip()).read_bytes() for store in "ab")
    assert first == second


def test_load_model_never_runs_code_from_checkpoint(project_directory):
    class Payload:
        def __reduce__(self):
            return Path.mkdir, (project_directory / "ran",)

    torch.save(STATE_DICT | {"extra": Payload()}, "extra.pt")
    assert load_model("user_model:Line", "extra.pt").body.gain.item() == 1
    torch.save({"model": Payload()}, "code.pt")
    torch.save(nn.Linear(2, 2), "module.pt")
    for name in ("code.pt", "module.pt"):
        for arguments in [(name,), ("user_model:Line", name)]:
            with pytest.raises(PaperlibError, match="would run code"):
                load_model(*arguments)
    assert not (project_directory / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"gain": torch.ones(2)}, r"gain is \(2,\) in the file, but \(1,\)"),
        ({"other": torch.ones(1)}, "lacks gain and adds other"),
        ([1, 2], "holds no state dict"),
        ({"gain": torch.tensor([float("nan")])}, "NaN"),
    ],
)
def test_certify_with_invalid_weights_exits(content, message, run_cli):
    torch.save(content, "bad.pt")
    with pytest.raises(SystemExit, match=message):
        run_cli(*CERTIFY_COMMAND, "--weights", "bad.pt")


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("byte_count", [0, 5, 40, -3])
def test_load_model_with_truncated_file_names_file(save, byte_count):
    save(STATE_DICT, "truncated")
    Path("truncated").write_bytes(Path("truncated").read_bytes()[:byte_count])
    with pytest.raises(PaperlibError, match="truncated is damaged"):
        load_model("user_model:Line", "truncated")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("absent:Net", "No module named 'absent'"),
        ("user_model:Absent", "no attribute 'Absent'"),
        ("user_model:Line --arg depth=3", "unexpected keyword argument 'depth'"),
        ("builtins:dict", "must return a torch.nn.Module"),
        ("user_model:Line --mean 0.5,0.5,0.5", "for 3 channels"),
        ("user_model:Line --std 0", "std must be positive"),
        ("user_model:Line --mean half", "--mean must be numbers"),
        ("user_model:Small", "fails on inputs of shape"),
        ("w.pt", "name the model as module:callable"),
        ("cifar10-nu-0.50 --mean 0.5", "normalizes its own input"),
        ("cifar10-nu-0.50", "takes shape"),
        ("timm:no_such_model", "timm cannot build"),
    ],
)
def test_certify_with_invalid_model_exits_with_message(command, message, run_cli):
    with pytest.raises(SystemExit, match=message):
        run_cli("certify", *command.split(), *CERTIFY_COMMAND[2:])


def test_load_model_with_oversized_file_raises(monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_CHECKPOINT_BYTES", 10)
    with pytest.raises(PaperlibError, match="larger than the limit"):
        load_model("user_model:Line", "w.pt")


class WrappedOutputModel(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 2, bias=False)
        self.wrap = wrap
        self.conv.weight.data = torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1).repeat(1, 1, 2, 2)

    def forward(self, x):
        return self.wrap(self.conv(x))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: y,
        lambda y: SimpleNamespace(logits=y.flatten(1)),
        lambda y: {"logits": y.flatten(1), "hidden": -y},
        lambda y: (y.flatten(1),),
        lambda y: y.flatten(1).softmax(1).double(),
        lambda y: (y.flatten(1) > 0).long(),
    ],
)
def test_certify_with_wrapped_logits_gives_same_certificate(wrap):
    x = torch.full((2, 1, 2, 2), 0.2) * torch.tensor([1, -1]).view(2, 1, 1, 1)
    plain, wrapped = (
        Smoothed(WrappedOutputModel(w), Gaussian(0.5)).certify(x, 500, seed=0) for w in (nn.Flatten(), wrap)
    )
    assert wrapped.label.tolist() == [1, 0]
    assert wrapped.l2.tolist() == plain.l2.tolist()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: (y.flatten(1), -y.flatten(1)),
        lambda y: y.flatten(1)[:, :1],
        lambda y: y.flatten(1).argmax(1),
        lambda y: y.expand(-1, -1, 2, 2),
        lambda y: y.flatten(1) * 1j,
    ],
)
def test_certify_with_ambiguous_output_raises(wrap):
    with pytest.raises(PaperlibError, match="the model must return"):
        Smoothed(WrappedOutputModel(wrap), Gaussian(0.5)).certify(torch.zeros(1, 1, 2, 2), 100)


def test_load_model_with_locuslab_cifar10_checkpoint_applies_normalization():
    """paperlib's ResNet-110 is an independent implementation of the same function, with other layer names."""
    mean = (0.4914, 0.4822, 0.4465)
    std = (0.2023, 0.1994, 0.2010)
    reference = Network("resnet110", mean=mean, std=std)
    x = torch.rand(4, 3, 32, 32)
    reference(x)  # Updates the batch norms' statistics.
    names = ["conv1", "bn1"]
    for stage, block in np.ndindex(3, 18):
        layers = ["conv1", "bn1", "conv2", "bn2", *(["downsample.0", "downsample.1"] if stage and not block else [])]
        names += [f"layer{stage + 1}.{block}.{layer}" for layer in layers]
    layers = [layer for layer in reference.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.Linear)]
    state = {
        f"1.{name}.{key}": value
        for name, layer in zip([*names, "fc"], layers, strict=True)
        for key, value in layer.state_dict().items()
        if key != "num_batches_tracked"
    }
    torch.save({"epoch": 90, "arch": "cifar_resnet110", "state_dict": state, "optimizer": {}}, "checkpoint.pth.tar")
    torch.testing.assert_close(load_model("checkpoint.pth.tar")(x), reference.eval()(x), rtol=1e-3, atol=1e-3)


def test_load_model_with_locuslab_imagenet_checkpoint_strips_data_parallel_prefix():
    body = torchvision.models.resnet50().eval()
    torch.save({"arch": "resnet50", "state_dict": {f"1.module.{k}": v for k, v in body.state_dict().items()}}, "c")
    x = torch.rand(1, 3, 32, 32)
    normalize = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    model = load_model("c")
    torch.testing.assert_close(model(x), body(normalize(x)), rtol=1e-3, atol=1e-2)
    assert model.shape == (3, 224, 224)


def test_load_model_from_timm_applies_its_normalization():
    body = timm.create_model("test_resnet", num_classes=4).eval()
    save_file(body.state_dict(), "timm.safetensors")
    config = timm.data.resolve_model_data_config(body)
    x = torch.rand(2, 3, 32, 32)
    expected = body(torchvision.transforms.Normalize(config["mean"], config["std"])(x))
    torch.testing.assert_close(load_model("timm:test_resnet", "timm.safetensors", num_classes=4)(x), expected)


def test_train_with_external_architecture_saves_settings_but_no_code(run_cli):
    train = ["train", "--profile", "quick", "--architecture", "user_model:Small", "--sigma-n", 0.2, "--epochs", 5]
    run_cli(*train, "--mean", 0.3, "--std", 0.5, "--out", "own.safetensors")
    report = json.loads(run_cli("certify", "user_model:Small", "--weights", "own.safetensors", "-n", 200, "--json"))
    assert report["accuracy"] > 0.7
    assert [noise["sigma"] for noise in report["noises"]] == [0.24, 0.26]
    assert load_model("user_model:Small", "own.safetensors").input_spec.std == (0.5,)
    with pytest.raises(PaperlibError, match="a file may not import code"):
        load_model("own.safetensors")
    with pytest.raises(SystemExit, match=r"gives 3 values, but .* needs 10"):
        run_cli(*train, "--arg", "classes=3")


def test_train_with_weights_starts_from_them(run_cli):
    first = run_cli("train", "--profile", "quick", "--epochs", 3, "--seed", 1).strip()
    second = run_cli("train", "--profile", "quick", "--steps", 1, "--learning-rate", 1e-6, "--weights", first).strip()
    x = torch.rand(3, 1, 8, 8)
    torch.testing.assert_close(load_model(second)(x), load_model(first)(x), atol=1e-3, rtol=0)


def test_abstain_with_external_encoder_applies_normalization(run_cli):
    command = ["abstain", "--encoder", "torch.nn:Flatten", "--data", "digits", "--budget", 0.1, "--json"]
    plain, scaled = (json.loads(run_cli(*command, *options)) for options in ([], ["--std", 0.25]))
    assert (plain["test_points"], plain["natural_error"] < 0.08) == (250, True)
    assert scaled["tau"] == pytest.approx(4 * plain["tau"], rel=1e-3)


def test_load_model_does_not_shadow_later_imports(project_directory, monkeypatch):
    Path("colorsys.py").write_text("")
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    load_model("user_model:Line")
    assert not Path(importlib.util.find_spec("colorsys").origin).is_relative_to(project_directory)


def test_load_model_prefers_sibling_module_to_installed_package(tmp_path_factory, monkeypatch):
    package_directory = tmp_path_factory.mktemp("packages")
    (package_directory / "helper.py").write_text("THRESHOLD = 5.0\n")
    monkeypatch.syspath_prepend(package_directory)
    assert load_model("user_model:Line", "w.pt")(torch.ones(1, 1)).tolist() == [[-1, 1]]


def test_load_model_with_import_inside_forward_runs_and_hashes_it(project_directory):
    directory = project_directory / "source"
    directory.mkdir()
    (directory / "deferred.py").write_text(DEFERRED_IMPORT_SOURCE)
    hashes = set()
    for gain in (2, 3):
        (directory / "constants.py").write_text(f"GAIN = {gain}\n")
        unload_modules(project_directory)
        spec = ModelSpec("source/deferred.py:Scaler")
        hashes.add(spec.hash)
        assert spec.model(torch.ones(1)).item() == gain
        assert ModelSpec(spec.name).hash == spec.hash
    assert len(hashes) == 2
