"""The commands `paperlib runs` and `paperlib --version`."""

import json
import shutil
import subprocess
import sys

import pytest
from test_report import RUN

import paperlib
from paperlib.storage.run_store import Run


def test_version_option_prints_the_version(run_cli):
    assert run_cli("--version") == f"paperlib {paperlib.__version__}\n"


def test_runs_damaged_records_hide_no_other_run(tmp_path, run_cli):
    for name in ("a", "b"):
        shutil.copytree(RUN, tmp_path / name)
    (tmp_path / "a/run.json").write_text("{")
    Run(tmp_path / "c", {"stage": "train"}, {}).save_metadata()
    (tmp_path / "chunks").mkdir()
    (tmp_path / "train-tiny-digits-0123456789ab").mkdir()
    runs = json.loads(run_cli("runs", "--store", tmp_path, "--json"))
    assert [run["state"] for run in runs] == ["unreadable", "finished", "unreadable", "unfinished"]
    expected = ["certify", "compact", "cifar10-jpeg", "finished", str(tmp_path / "b")]
    assert list(runs[1].values()) == [*expected, None]
    text = run_cli("runs", "--store", tmp_path)
    assert text.splitlines()[2].split() == expected
    assert runs[0]["error"] in text


def test_runs_empty_or_missing_store_says_so(tmp_path, run_cli):
    assert run_cli("runs", "--store", tmp_path) == f"No runs in {tmp_path}.\n"
    with pytest.raises(SystemExit, match="existing directory"):
        run_cli("runs", "--store", tmp_path / "absent")


def test_runs_and_table_load_no_torch_or_matplotlib():
    code = (
        "import sys; from paperlib import format_results_table; from paperlib.cli import app\n"
        f"app(['runs'], standalone_mode=False); format_results_table({{'run': {str(RUN)!r}}})\n"
        "print(sorted({'torch', 'matplotlib'} & sys.modules.keys()))"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "train-resnet9-gaussian" in output
    assert output.splitlines()[-1] == "[]"
