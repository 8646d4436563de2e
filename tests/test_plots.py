"""The plots of certified accuracy, training history and the abstention trade-off."""

import json
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from test_report import RUN, copy_run
from test_results_table import RESULTS, SIGMAS, write_logs  # noqa: F401

from paperlib import (
    PaperlibError,
    TrainingResult,
    format_results_table,
    plot_certified_accuracy,
    plot_tradeoff,
    plot_training_history,
)
from paperlib.abstention.tradeoff import Tradeoff
from paperlib.storage.run_store import Run

HISTORY = [
    {"epoch": 1, "loss": 2.0, "learning_rate": 0.1, "validation_accuracy": 0.5},
    {"epoch": 2, "loss": 1.0, "learning_rate": 0.05, "validation_accuracy": 0.75},
]
TRADEOFF = Tradeoff.from_arrays([1, 2, 3, 4], [2.5, 5, 6, np.inf])


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def test_plot_certified_accuracy_envelope_is_the_maximum_of_the_means():
    figure = plot_certified_accuracy(RESULTS, sigma=SIGMAS, figure=Figure())
    assert get_legend_labels(figure) == ["baseline, σ = 0.25", "ours, best σ"]
    radii, envelope = figure.axes[0].lines[-1].get_data()
    assert envelope.tolist() == np.select([radii <= 1, radii <= 2], [0.625, 0.25]).tolist()
    figure = plot_certified_accuracy(RESULTS, sigma=SIGMAS, envelope=False, figure=Figure())
    assert get_legend_labels(figure)[1:] == ["ours, σ = 0.25", "ours, σ = 1.00"]


def test_plot_run_with_target_radii_is_labeled_as_understated():
    figure = plot_certified_accuracy({"a": copy_run("targets", radii=[0.25], norm="l2")}, figure=Figure())
    assert get_legend_labels(figure)[0].startswith("a (understated)")


def test_plot_latex_names_typesets_only_valid_maths():
    results = {r"$\beta$": "seed0", r"$\mymacro$": "seed1"}
    for latex_names, expected in [(True, [True, False]), (False, [False, False])]:
        figure = plot_certified_accuracy(results, latex_names=latex_names, figure=Figure())
        assert [text.get_parse_math() for text in figure.legends[0].texts] == expected


def test_plot_without_figure_registers_with_pyplot():
    figure = plot_tradeoff(TRADEOFF)
    assert plt.gcf() is figure
    plt.close(figure)


def test_plot_training_history_has_a_panel_for_each_recorded_value():
    figure = plot_training_history(TrainingResult(None, HISTORY, None), figure=Figure())
    curves = {axes.get_ylabel(): axes.lines[0].get_ydata().tolist() for axes in figure.axes}
    assert curves == {"loss": [2, 1], "validation accuracy": [0.5, 0.75], "learning rate": [0.1, 0.05]}
    unvalidated = [record | {"validation_accuracy": None} for record in HISTORY]
    figure = plot_training_history({"a": unvalidated, "_b": unvalidated}, figure=Figure())
    assert (len(figure.axes), get_legend_labels(figure)) == (2, ["a", "_b"])


def test_plot_tradeoff_marks_the_rates_at_tau():
    figure = plot_tradeoff(TRADEOFF, 2.75, figure=Figure())
    assert figure.axes[1].lines[-1].get_xydata().tolist() == [[0.5, 0.25]]


def test_commands_write_plots_without_global_state(run_cli):
    Run(Path("training"), {"stage": "train"}, {}).save_metadata(history=HISTORY, finished=True)
    np.savez("features.npz", features=np.random.default_rng(0).random((60, 3)), labels=np.arange(60) % 2)
    figure_numbers = plt.get_fignums()
    settings = dict(matplotlib.rcParams)
    assert json.loads(run_cli("report", "training", "--json", "--plot", "history.svg"))["history"] == HISTORY
    run_cli("report", RUN, "--table", "--plot", "table.svg")
    run_cli("abstain", "features.npz", "--plot", "tradeoff.svg")
    for name, label in {"history": "learning rate", "table": "certified accuracy", "tradeoff": "robust error"}.items():
        assert label in Path(f"{name}.svg").read_text("utf-8")
    assert (plt.get_fignums(), dict(matplotlib.rcParams)) == (figure_numbers, settings)
    assert run_cli("report", "training").splitlines()[2].split() == ["training", "2", "1.0000", "0.05", "75.0%"]
    assert run_cli("report", "training/weights.safetensors") == run_cli("report", "training")
    with pytest.raises(SystemExit, match="no option about certificates"):
        run_cli("report", "training", "--table")


def test_plot_without_matplotlib_names_the_extra(monkeypatch, run_cli):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "ACR" in format_results_table({"run": RUN})
    for plot in (plot_certified_accuracy, plot_training_history, plot_tradeoff):
        with pytest.raises(PaperlibError, match=r"extra \[plot\]"):
            plot(None)
    with pytest.raises(SystemExit, match=r"extra \[plot\]"):
        run_cli("abstain", "absent.npz", "--plot", "tradeoff.png")


@pytest.mark.parametrize(
    ("plot", "arguments", "message"),
    [
        (plot_training_history, [[]], "at least one epoch"),
        (plot_training_history, [[0.5]], "must be a dict of epoch"),
        (plot_training_history, [RUN], "got one of `certify`"),
        (plot_training_history, [3], "must be a TrainingResult"),
        (plot_tradeoff, [None], "must be a Tradeoff"),
        (plot_tradeoff, [TRADEOFF, -1], "tau must not be negative"),
    ],
)
def test_plot_invalid_input_raises(plot, arguments, message):
    with pytest.raises(PaperlibError, match=message):
        plot(*arguments)
