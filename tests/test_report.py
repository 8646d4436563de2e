"""Comparing runs and logs, and writing them out."""

import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from test_logs import LOG

from paperlib.reporting.certification_log import CertificationLog, read_log
from paperlib.reporting.summary import ReportEntry
from paperlib.smoothing.votes import StopReason
from paperlib.storage.run_store import Run

RUN = Path(__file__).with_name("fixtures") / "format_1" / "finished_hybrid"
SPECIAL_NAMES = ["=1+1", "<script>a&b</script>", r"\input{x}_50% $^^M" + "\n\x1b[2J"]


@pytest.fixture(autouse=True)
def write_logs(project_directory):
    Path("a").write_text(LOG)
    Path("b").write_text(LOG.replace("0.5", "0.9").replace("1.5", "1.9"))
    Path("c").write_text(LOG.replace("60\t", "80\t"))


def test_report_pairs_only_logs_of_the_same_images(run_cli):
    a, b, c = json.loads(run_cli("report", "a", "b", "c", "--json", "--radii", "0.6"))
    assert b["change_l2"] == pytest.approx(0.2)
    assert b["change_l2_interval"] == pytest.approx([0.2 - 0.2263, 0.2 + 0.2263], abs=1e-4)
    assert "change_l2" not in a | c
    assert [summary["certified_accuracy_l2"] for summary in (a, b)] == [{"0.6": 0.25}, {"0.6": 0.5}]
    assert "0.700 [" in run_cli("report", "a", "b", RUN)


def test_report_escapes_names_in_every_format(run_cli):
    command = ["report", "a", "b", RUN, *(word for name in SPECIAL_NAMES for word in ("--name", name)), "--format"]
    rows = list(csv.DictReader(io.StringIO(run_cli(*command, "csv"))))
    assert [row["name"] for row in rows[:2]] == ["'=1+1", SPECIAL_NAMES[1]]
    assert [row["acr_l1"] and round(float(row["acr_l1"]), 3) for row in rows] == ["", "", 0.701]
    page = run_cli(*command, "html")
    assert "<script>" not in page
    assert "&lt;script&gt;a&amp;b" in page
    latex = run_cli(*command, "latex")
    assert r"\textbackslash{}input\{x\}\_50\% \$\textasciicircum{}" in latex
    body = [line for line in latex.splitlines() if not line.startswith("%")]
    assert (all(map(str.isascii, body)), "^^" in latex, r"\input" in "".join(body)) == (True, False, False)
    assert "\x1b" not in run_cli(*command, "text", "--plot", "curves.svg")
    assert Path("curves.svg").stat().st_size > 10_000


@pytest.mark.parametrize("norm", ["l1", "l2", "constant_l1"])
def test_export_round_trips_without_rounding_up(norm, run_cli):
    run_cli("report", RUN, "--export", "out.tsv", "--norm", norm)
    log = read_log(Path("out.tsv"))
    result = ReportEntry.open(RUN).result
    assert Path("out.tsv").read_text().startswith(LOG.splitlines()[0])
    assert list(log.metrics.radii) == [norm[-2:]]
    assert (log.index.tolist(), log.predicted.tolist()) == (result.index.tolist(), result.labels.tolist())
    rounding_errors = getattr(result.certificate, norm) - log.radii[norm[-2:]]
    assert 0 <= rounding_errors.min() <= rounding_errors.max() < 1e-6


def test_log_radius_just_below_round_number_is_rounded_down():
    ones = np.ones(1, int)
    assert "\t0.499999\t" in CertificationLog(ones, ones, ones, {"l2": np.nextafter([0.5], 0)}).format_text(ones)


def test_read_log_utf16_text_is_decoded():
    Path("wide").write_text(LOG, "utf-16")
    assert read_log(Path("wide")).radii["l2"].tolist() == [0.5, 1.25, 0, 1.5]


def test_report_workbook_matches_text_log(run_cli):
    workbook = openpyxl.Workbook()
    header, *rows = (line.split("\t") for line in LOG.splitlines())
    sheet = workbook.create_sheet("results")
    for row in [["My log"], [], header, *([*map(float, row[:5])] for row in rows)]:
        sheet.append(row)
    workbook.save("saved")
    text, saved = json.loads(run_cli("report", "a", "saved", "--json"))
    assert (saved["acr_l2"], saved["accuracy"], saved["change_l2"]) == (text["acr_l2"], text["accuracy"], 0)
    workbook.copy_worksheet(sheet)
    workbook.save("saved")
    with pytest.raises(SystemExit, match="a log on each of the sheets"):
        run_cli("report", "saved")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("a b --name one", "one --name for each"),
        ("a --export x", "is a log already"),
        ("a b --export x", "writes one run"),
        ("a --plot b", "exists already"),
        ("a --plot x.doc", "suffix of --plot"),
        ("a --format pdf", "--format must be one of"),
        ("a --radii -1", "must not be negative"),
    ],
)
def test_report_invalid_option_exits_with_message(options, message, run_cli):
    with pytest.raises(SystemExit, match=message):
        run_cli("report", *options.split())


def copy_run(name, **changes):
    result = ReportEntry.open(RUN).result
    replace(result, run=Run(Path(name), result.run.config | changes, dict(result.run.metadata))).save()
    return name


@pytest.mark.parametrize("changes", [{"n": 500}, {"data": {"name": "cifar10", "fingerprint": "other"}}, {"alpha": 0.1}])
def test_report_runs_with_unequal_settings_are_not_paired(changes, run_cli):
    paths = RUN, copy_run("other_model", weights="other"), copy_run("other_settings", **changes)
    _, paired, unpaired = json.loads(run_cli("report", *paths, "--json"))
    assert paired["change_l2"] == 0
    assert "change_l2" not in unpaired
    assert unpaired["unequal_settings"] == list(changes)


def test_report_every_format_includes_n_and_device(run_cli):
    command = ["report", RUN, copy_run("small", n=777), "--format"]
    for name, cell in {"text": "  777  ", "latex": "& 777 &", "html": "<td>777</td>", "csv": ",777\n"}.items():
        output = run_cli(*command, name)
        assert cell in output
        assert "CPU (AVX512)" in output
    assert "CPU (AVX512)" in run_cli("report", RUN)


@pytest.mark.parametrize(("norm", "may_abstain"), [("l1", True), ("l2", True), ("constant_l2", False)])
def test_export_preserves_hybrid_guarantee(norm, may_abstain, run_cli):
    run_cli("report", RUN, "--export", "out.tsv", "--norm", norm)
    assert ("this class or abstains" in run_cli("report", "out.tsv")) == may_abstain


def test_summarize_cut_short_counts_images():
    entry = ReportEntry.open(RUN)
    for component in entry.result.evidence.components:
        component.stop[:] = StopReason.MAX_SAMPLES
        component.stop[:7] = StopReason.DOMINATED
    assert entry.summarize()["cut_short"] == 7


def test_report_latex_names_need_no_package(run_cli):
    latex = run_cli("report", "a", "--format", "latex", "--name", "ε ≤ δ², café")
    assert r"$\varepsilon$ $\leq$ $\delta$\textsuperscript{2}, café &" in latex
    with pytest.raises(SystemExit, match=r"U\+732B"):
        run_cli("report", "a", "--format", "latex", "--name", "猫")


@pytest.mark.parametrize("command", ["abstain absent.npz --curve", "rerun absent --out", "train --data absent --out"])
def test_cli_unwritable_output_path_fails_before_reading_inputs(command, run_cli):
    with pytest.raises(SystemExit, match="cannot write"):
        run_cli(*command.split(), Path("a") / "below_a_file")
