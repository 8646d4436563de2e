"""Fixtures and helpers that several test modules use."""

import importlib
import io
import logging
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from paperlib import cli

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(autouse=True)
def isolated_home(tmp_path, monkeypatch):
    """Point PAPERLIB_HOME at a temporary directory, so that no test reads or writes the user's runs or data."""
    monkeypatch.setenv("PAPERLIB_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("PAPERLIB_DATA", raising=False)
    monkeypatch.delenv("PAPERLIB_FROZEN", raising=False)


@pytest.fixture
def caplog(caplog):
    """Capture paperlib's records only. Other libraries can log at any time, such as in garbage collection."""
    record_filter = logging.Filter("paperlib")
    caplog.handler.addFilter(record_filter)
    yield caplog
    caplog.handler.removeFilter(record_filter)


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    """Change to a temporary working directory, and unload the modules imported from it afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    unload_modules(tmp_path)


def unload_modules(directory):
    """Remove the modules under `directory` from sys.modules."""
    for name, module in list(sys.modules.items()):
        # vars() does not trigger a lazy module's __getattr__.
        if module and str(vars(module).get("__file__")).startswith(str(directory)):
            del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs the CLI in-process and returns its stdout. Bad input raises SystemExit."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["paperlib", *map(str, arguments)])
        capsys.readouterr()
        try:
            cli.main()
        except SystemExit as system_exit:
            if system_exit.code:
                raise
        return capsys.readouterr().out

    return run


def write_parquet(path, images, labels, image_format="PNG"):
    """Write `images` [N, H, W, C] and `labels` in Hugging Face's parquet layout."""

    def encode_image(image):
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, image_format)
        return {"bytes": buffer.getvalue(), "path": None}

    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"img": [encode_image(image) for image in images], "label": labels}), path)


@pytest.fixture(scope="session")
def fake_cifar10_directory(tmp_path_factory):
    """Return a small directory in Hugging Face's CIFAR-10 layout. Each class is one gray level."""
    directory = tmp_path_factory.mktemp("fake_cifar10")
    for split, count in [("train", 2100), ("test", 40)]:
        labels = np.arange(count) % 10
        images = np.broadcast_to((25 * labels).astype(np.uint8)[:, None, None, None], (count, 32, 32, 3))
        write_parquet(directory / f"{split}-00000-of-00001.parquet", images, labels)
    return directory
