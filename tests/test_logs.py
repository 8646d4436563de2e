import json

import pytest

from paperlib import PaperlibError
from paperlib.reporting.certification_log import read_log

LOG = (
    "idx\tlabel\tpredict\tradius\tcorrect\ttime\n"
    "0\t3\t3\t0.5\t1\t15.4\n"
    "20\t7\t2\t1.25\t0\t0:00:15.300000\n"
    "40\t4\t-1\t0.0\t0\t15.4\n"
    "60\t7\t7\t1.5\t1\t15.4\n"
)


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        "\ufeff" + LOG.replace("\n", "\r\n"),
        LOG.replace("\t", ","),
        LOG.replace("\t", ";").replace(".", ","),
        LOG.replace("\t", "   "),
        LOG.upper(),
        LOG.replace("-1", "(1)").replace("\t3\t3", "\t3,00\t3.0"),
        "```\n" + LOG.replace("time\n", "time\n\t\t\tpixels\t\ts\n") + "```",
        "σ = 0.5, second try\n\n" + LOG.replace("\n", "\t\t\n\t\t\t\n"),
        LOG.replace("40\t", LOG.splitlines()[0] + "\n40\t"),
    ],
)
def test_read_log_any_text_dialect_gives_the_same_metrics(text, tmp_path, run_cli):
    (tmp_path / "log").write_bytes(text.encode())
    report = json.loads(run_cli("report", tmp_path / "log", "--json"))
    assert (report["images"], report["accuracy"], report["acr_l2"], report["abstained"]) == (4, 0.5, 0.5, 0.25)
    assert [report["certified_accuracy_l2"][radius] for radius in ("0.5", "0.75", "1.75")] == [0.5, 0.25, 0]
    assert "acr_l1" not in report


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line names the columns"),
        (LOG.splitlines()[0], "no rows"),
        (LOG.replace("radius", "certified_radius"), "no line names the columns"),
        (LOG.replace("40\t", "20\t"), "idx 20 has the labels 7 and 4"),
        (LOG[:-9], "line 5: 4 fields"),
        (LOG.replace("\t", ",").replace("1.25", "1,25"), "line 3: 7 fields"),
        (LOG.replace("1.25", "nan"), "line 3: radius must be a number"),
        (LOG.replace("1.25", "-1"), "line 3: radius must be a number of at least 0"),
        (LOG.replace("\t4\t", "\tcat\t"), "line 4: label must be an integer"),
    ],
)
def test_read_log_malformed_input_error_names_the_line(text, message, tmp_path):
    (tmp_path / "log").write_text(text)
    with pytest.raises(PaperlibError, match=message):
        read_log(tmp_path / "log")


def test_read_log_repeated_index_counts_each_image_once(tmp_path):
    images = [*range(20), *range(40)]
    rows = [f"{image},1,{int(image < 20)},0.5" for image in images]
    (tmp_path / "log").write_text("\n".join(["idx,label,predict,radius", *rows]))
    log = read_log(tmp_path / "log")
    assert (len(log.true_labels), log.metrics.accuracy.value) == (40, 0.5)


@pytest.mark.parametrize("thousand", ["1,000", "1.000", "1 000"])
def test_read_log_index_with_thousands_separator_is_not_a_duplicate(thousand, tmp_path):
    (tmp_path / "log").write_text(f"idx;label;predict\n1;3;3\n{thousand};3;3\n")
    assert read_log(tmp_path / "log").index.tolist() == [1, 1000]


@pytest.mark.parametrize(("column", "may_abstain"), [("final_predict", False), ("final_prediction", True)])
def test_read_log_nandi_column_names_are_recognized(column, may_abstain, tmp_path, run_cli):
    header = f"idx label predict_gauss radius_l2_gauss {column} final_l2_radius final_l1_radius final_correct"
    (tmp_path / "log").write_text(f"{header}\n0 3 -1 0.0 3 0.5 0.7 1\n20 4 2 0.1 2 0.1 0.1 0\n".replace(" ", "\t"))
    report = json.loads(run_cli("report", tmp_path / "log", "--json"))
    assert (report["accuracy"], report["acr_l2"], report["acr_l1"]) == (0.5, 0.25, 0.35)
    assert ("abstains" in report["guarantee"]) == may_abstain


def test_report_prediction_log_has_no_radius_or_guarantee(tmp_path, run_cli):
    (tmp_path / "log").write_text("idx\tlabel\tpredict\tcorrect\ttime\n0\t3\t3\t1\t0.1\n1\t4\t-1\t0\t0.1\n")
    report = json.loads(run_cli("report", tmp_path / "log", "--json"))
    assert (report["accuracy"], report["abstained"]) == (0.5, 0.5)
    assert not report.keys() & {"acr_l2", "guarantee"}
