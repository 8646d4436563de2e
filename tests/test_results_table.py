"""The table of σ, method, ACR and certified accuracy, from the command line and from Python."""

import csv
import io
import json
from pathlib import Path

import pytest
from test_report import RUN, SPECIAL_NAMES, copy_run

from paperlib import PaperlibError, format_results_table, load_run
from paperlib.reporting.tables import format_radius


def write_log(path, radii, indices=range(4), labels=None):
    """Write a log in which a radius of None is a misclassified image."""
    lines = ["idx\tlabel\tpredict\tradius"]
    for index, label, radius in zip(indices, labels or indices, radii, strict=True):
        lines.append(f"{index}\t{label}\t{label + 1 if radius is None else label}\t{radius or 9}")
    Path(path).write_text("\n".join(lines))


@pytest.fixture(autouse=True)
def write_logs(project_directory):
    write_log("seed0", [1, 1, 1, None])
    write_log("seed1", [1, 1, None, None])
    write_log("baseline", [0.25, 0.25, 0.25, 0.25])
    write_log("noisier", [2, None, None, None])


RESULTS = {"baseline": "baseline", "ours": ["noisier", "seed0", "seed1"]}
SIGMAS = {"baseline": 0.25, "noisier": 1, "seed0": 0.25, "seed1": 0.25}


def compute_table(results, **options):
    return json.loads(format_results_table(results, "json", **options))


def test_table_latex_averages_seeds_and_marks_the_best_at_each_sigma():
    latex = format_results_table(RESULTS, "latex", sigma=SIGMAS, radii=[0, 0.5, 3])
    assert [line for line in latex.splitlines() if not line.startswith("%")] == [
        r"\begin{tabular}{llcccc}",
        r"\toprule",
        r"$\sigma$ & Method & ACR & 0.00 & 0.50 & 3.00 \\",
        r"\midrule",
        r"0.25 & baseline & 0.250 & \textbf{100.0} & 0.0 & 0.0 \\",
        r" & ours & \textbf{0.625} $\pm$ 0.177 & 62.5 $\pm$ 17.7 & \textbf{62.5} $\pm$ 17.7 & 0.0 $\pm$ 0.0 \\",
        r"\midrule",
        r"1.00 & ours & 0.500 & 25.0 & 25.0 & 0.0 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.mark.parametrize("output_format", ["text", "latex", "html", "csv", "json"])
def test_table_command_equals_function_and_names_the_guarantee(output_format, run_cli):
    names = ["--name=baseline", *["--name=ours"] * 3, "--name=run"]
    sigmas = [f"--sigma={sigma}" for sigma in SIGMAS.values()]
    output = run_cli("report", *SIGMAS, "--table", *names[:4], *sigmas, "--format", output_format)
    assert output == format_results_table(RESULTS, output_format, sigma=SIGMAS) + "\n"
    output = run_cli("report", RUN, "--table", names[4], "--two-class", "--format", output_format)
    assert output == format_results_table({"run": load_run(RUN)}, output_format, two_class=True) + "\n"
    assert "this class or abstains" in output
    assert "two-class bound" in output


def test_table_envelope_is_the_best_mean_over_sigma():
    table = compute_table(RESULTS, sigma=SIGMAS, radii=[0, 1, 2])
    assert table["envelopes"] == {"baseline": [1, 0, 0], "ours": [0.625, 0.625, 0.25]}


def test_table_overlapping_logs_are_compared_on_common_images():
    write_log("shuffled", [5, 0.5, 7, 0.25], indices=[9, 3, 8, 2])
    results = {"ours": "seed0", "other": "shuffled"}
    table = compute_table(results)
    assert (table["images"], [row["acr"] for row in table["rows"]]) == (2, [0.5, 0.375])
    assert "the 2 images common to all results (the largest has 4)" in format_results_table(results)


def test_table_run_and_log_of_its_subset_agree(run_cli):
    run_cli("report", RUN, "--export", "exported")
    header, *lines = Path("exported").read_text().splitlines()
    Path("subset").write_text("\n".join([header, *lines[::-2]]))
    table = compute_table({"run": RUN, "log": "subset"})
    run_row, log_row = table["rows"]
    assert table["images"] == len(lines[::-2]) < len(lines)
    assert log_row["acr"] == pytest.approx(run_row["acr"], abs=1e-6)
    assert log_row["certified_accuracy"] == run_row["certified_accuracy"]


@pytest.mark.parametrize(
    ("option", "norm"), [("two_class", "l2"), ("two_class", "linf"), ("box", "l1"), ("exact_l2", "constant_l2")]
)
def test_report_option_equals_recomputed_evaluation(option, norm, run_cli):
    expected = load_run(RUN).with_options(**{option: True}).acr(norm)
    command = ["report", RUN, f"--{option.replace('_', '-')}", "--norm", norm, "--json"]
    summary = json.loads(run_cli(*command))
    [row] = json.loads(run_cli(*command, "--table"))["rows"]
    assert summary[f"acr_{norm}"] == row["acr"] == expected
    assert summary["options"] == [option]
    assert ("lie in [0, 1]" in row["guarantee"]) == (option == "box")
    assert ("never abstains" in row["guarantee"]) == norm.startswith("constant")


def test_report_linf_with_fractions_keeps_them_in_the_header(run_cli):
    command = ["report", RUN, "--norm", "linf", "--radii", "2/255,8/255"]
    expected = load_run(RUN).certified_accuracy("linf", [2 / 255, 8 / 255]).tolist()
    assert list(json.loads(run_cli(*command, "--json"))["certified_accuracy_linf"].values()) == expected
    assert run_cli(*command, "--table").split()[:5] == ["σ", "method", "ACR", "2/255", "8/255"]
    assert "2/255  8/255" in run_cli(*command)
    assert r"certified at $\ell_\infty$ radius & 2/255" in run_cli(*command, "--format", "latex")


@pytest.mark.parametrize(("radius", "expected"), [(0, "0.00"), (0.2, "0.20"), (0.125, "0.125"), (36 / 255, "36/255")])
def test_format_radius_is_exact(radius, expected):
    assert format_radius(radius, min_decimals=2) == expected


def test_export_preserves_linf_and_the_box_condition(run_cli):
    run_cli("report", RUN, "--export", "linf", "--norm", "linf")
    [row] = compute_table({"log": "linf"}, norm="linf")["rows"]
    assert row["acr"] == pytest.approx(load_run(RUN).acr("linf"), abs=1e-6)
    run_cli("report", RUN, "--export", "box", "--norm", "l1", "--box")
    output = run_cli("report", "box")
    assert "this class or abstains" in output
    assert "lie in [0, 1]" in output


def test_table_run_with_target_radii_marks_other_figures_as_understated():
    results = {"run": copy_run("targets", radii=[0.25], norm="l2")}
    text = format_results_table(results, radii=[0, 0.25])
    assert [cell.startswith("≥") for cell in text.splitlines()[1].split()[-3:]] == [True, True, False]
    [csv_row] = csv.DictReader(io.StringIO(format_results_table(results, "csv", radii=[0, 0.25])))
    columns = ["acr", "certified_accuracy_0", "certified_accuracy_0.25"]
    assert [csv_row[f"{column}_understated"] for column in columns] == ["True", "True", "False"]
    [json_row] = json.loads(format_results_table(results, "json", radii=[0, 0.25]))["rows"]
    assert [json_row["acr_understated"], *json_row["certified_accuracy_understated"]] == [True, True, False]


def test_table_names_are_text_unless_latex_names(run_cli):
    results = dict(zip(SPECIAL_NAMES, SIGMAS, strict=False))
    assert "<script>" not in format_results_table(results, "html")
    assert "\x1b" not in format_results_table(results)
    assert next(csv.DictReader(io.StringIO(format_results_table(results, "csv"))))["name"] == "'=1+1"
    latex = format_results_table(results, "latex")
    assert r"\textbackslash{}input\{x\}" in latex
    assert "^^" not in latex
    for options in ([], ["--table"]):
        command = ["report", "seed0", "--name", r"$\beta_1$", "--format", "latex", *options]
        assert r"{$\beta_1$} &" in run_cli(*command, "--latex-names")
        assert r"\$\textbackslash{}beta\_1\$ &" in run_cli(*command)


@pytest.mark.parametrize(
    ("results", "options", "message"),
    [
        (["seed0"], {}, "results must be a dict"),
        ({}, {}, "at least one method"),
        ({"a": []}, {}, "at least one evaluation"),
        ({"a": 3}, {}, "got a int"),
        ({"a": ["seed0", "seed1"]}, {}, "needs a sigma"),
        ({"a": ["seed0", "./seed0"]}, {"sigma": 1}, "same result twice"),
        ({"a": [RUN, RUN]}, {}, "same result twice"),
        ({"a": "seed0"}, {"sigma": {"typo": 1}}, "path of a log"),
        ({"a": "seed0"}, {"sigma": -1}, "sigma must be"),
        ({"a": RUN}, {"sigma": 1}, "only for logs"),
        ({"a": "seed0"}, {"norm": "linf"}, "radii in linf, got l2"),
        ({"a": "seed0"}, {"two_class": True}, "needs the votes"),
        ({"a": "seed0"}, {"output_format": "pdf"}, "format must be one of"),
        ({"a": "seed0", "b": "disjoint"}, {}, "no image index in common"),
        ({"a": "seed0", "b": "relabeled"}, {}, "image 2 has the labels 2 and 7"),
        ({"a": "seed0", "b": "no_index"}, {}, "no idx column"),
    ],
)
def test_table_invalid_input_raises(results, options, message):
    write_log("disjoint", [1], indices=[50])
    write_log("relabeled", [1, 1], indices=[1, 2], labels=[1, 7])
    Path("no_index").write_text("label\tpredict\tradius\n0\t0\t1\n")
    with pytest.raises(PaperlibError, match=message):
        format_results_table(results, **options)


def test_table_seeds_need_equal_settings():
    [row] = compute_table({"a": [RUN, copy_run("other_model", weights="other")]})["rows"]
    assert (row["runs"], row["acr_sd"]) == (2, 0)
    with pytest.raises(PaperlibError, match="differ in n:"):
        format_results_table({"a": [RUN, copy_run("smaller", n=7)]})
    with pytest.raises(PaperlibError, match="one split"):
        format_results_table({"a": RUN, "b": copy_run("validation", split="validation")})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sigma 1", "needs --table"),
        ("--table --sigma 1 --sigma 2", "got 2 for 1 logs"),
        ("--latex-names", "needs a --name"),
        ("--norm linf", "needs a certification run"),
        ("--norm l3", "norm must be one of"),
        ("--radii 2/0", "numbers or fractions"),
    ],
)
def test_report_invalid_table_option_exits_with_message(options, message, run_cli):
    with pytest.raises(SystemExit, match=message):
        run_cli("report", "seed0", *options.split())
