"""Checkpoints that torch.load cannot read safely."""

import argparse
import collections
import os

import numpy as np
import pytest
import torch
from torch import nn

from paperlib import PaperlibError
from paperlib.models.checkpoints import read_checkpoint


@pytest.fixture
def save_legacy(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "old.pth.tar", _use_new_zipfile_serialization=False)
        return tmp_path / "old.pth.tar"

    return save


@pytest.mark.parametrize("dtype", "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split())  # noqa: SIM905
def test_read_checkpoint_restores_every_dtype_and_view(dtype, save_legacy):
    base = (9 * torch.rand(4, 5, 6, generator=torch.manual_seed(0))).to(getattr(torch, dtype))
    state = {"base": base, "view": base[1:, ::2].mT, "scalar": base[3, 4, 5], "empty": base.new_zeros(0)}
    actual = read_checkpoint(save_legacy(state)).state
    torch.testing.assert_close(actual, state, rtol=0, atol=0)


def test_read_checkpoint_with_training_state_returns_weights(save_legacy):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    model(torch.rand(4, 2)).sum().backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    optimizer.step()
    extras = {"optimizer": optimizer.state_dict(), "args": argparse.Namespace(lr=1), "best": np.float64(1)}
    checkpoint = read_checkpoint(
        save_legacy({"arch": "custom", "state_dict": model.state_dict(keep_vars=True)} | extras)
    )
    assert checkpoint.arch == "custom"
    torch.testing.assert_close(checkpoint.state, dict(model.state_dict()), rtol=0, atol=0)


def test_read_checkpoint_never_runs_code(save_legacy, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert list(read_checkpoint(save_legacy({"net": {"gain": torch.ones(1)}, "extra": Payload()})).state) == ["gain"]
    assert not (tmp_path / "ran").exists()
    with pytest.raises(PaperlibError, match=r"would run code \(torch.nn.modules.linear.Linear\)"):
        read_checkpoint(save_legacy(nn.Linear(2, 2)))


def test_read_checkpoint_truncated_at_any_byte_raises(save_legacy):
    path = save_legacy({"gain": torch.ones(3)})
    content = path.read_bytes()
    for byte_count in range(len(content)):
        path.write_bytes(content[:byte_count])
        with pytest.raises(PaperlibError, match="is damaged"):
            read_checkpoint(path)


def test_read_checkpoint_with_tensor_exceeding_storage_raises(save_legacy):
    path = save_legacy({"gain": torch.ones(77)})
    content = path.read_bytes()
    size = b"KM\x85"  # The tuple (77,).
    assert content.count(size) == 1
    path.write_bytes(content.replace(size, b"KN\x85"))
    with pytest.raises(PaperlibError, match="out of bounds"):
        read_checkpoint(path)


@pytest.mark.parametrize("use_zip_format", [True, False])
def test_read_checkpoint_ignores_other_objects(use_zip_format, tmp_path):
    state = {"gain": torch.arange(6.0).view(2, 3).T, "empty": torch.zeros(0), "phase": torch.ones(1) * 1j}
    extras = {
        "version": torch.__version__,
        "history": collections.defaultdict(list, loss=[np.float32(1)]),
        "window": collections.deque([np.arange(3)], 5),
        "metrics": {tmp_path: torch.ones(1)},
        "best": torch.ones(1),
    }
    torch.save(extras | {"model": state}, tmp_path / "file", _use_new_zipfile_serialization=use_zip_format)
    torch.testing.assert_close(read_checkpoint(tmp_path / "file").state, state, rtol=0, atol=0)


def test_load_into_ignores_other_modules(save_legacy):
    def save_modules(*names):
        modules = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
        modules["criterion"] = nn.CrossEntropyLoss(torch.ones(2))
        return modules, read_checkpoint(save_legacy({"state_dict": modules.state_dict()}))

    model = nn.Linear(2, 2)
    modules, checkpoint = save_modules("ema", "model")
    checkpoint.load_into(model)
    assert torch.equal(model.weight, modules["model"].weight)
    with pytest.raises(PaperlibError, match=r"both student\. and teacher\."):
        save_modules("student", "teacher")[1].load_into(model)
