"""The wheel, away from the clone and without the book's tools."""

import os
import shutil
import subprocess
import sys
import zipfile

from conftest import ROOT
from test_manual import find_code_blocks

from paperlib.models.weight_files import list_pretrained_models

# An import of None fails, as if the package were not installed.
BLOCK_EXTRAS_SOURCE = """
import sys
sys.modules.update(dict.fromkeys("IPython matplotlib nbformat pandas papermill seaborn sphinx timm".split()))
import paperlib
assert paperlib.__file__.startswith(sys.argv[1])
"""
RUN_COMMANDS_SOURCE = """
import numpy as np
from paperlib import cli
for command in ["certify cifar10-nu-0.50 --data x.npz -n 100", "rerun lemma_1"]:
    np.savez("x.npz", x=images.numpy(), y=[0, 9])
    sys.argv[1:] = command.split()
    try:
        cli.main()
    except SystemExit as error:
        print(error.code)
"""


def test_wheel_without_extras_certifies_with_pretrained_model(tmp_path):
    source = tmp_path / "source"
    site = tmp_path / "site"
    for package in ("paperlib", "book/paperbook"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(site)
    assert {path.stem for path in site.glob("paperlib/weights/*.safetensors")} == list_pretrained_models().keys()
    assert (site / "paperbook/published.csv").is_file()

    code = BLOCK_EXTRAS_SOURCE + find_code_blocks("README.md", "python")[0] + RUN_COMMANDS_SOURCE
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "capture_output": True, "text": True}
    process = subprocess.run([sys.executable, "-c", code, site], **options)
    assert "ℓ2 ACR" in process.stdout, process.stderr
    assert "install paperlib's extra [book]" in process.stdout
