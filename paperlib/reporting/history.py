"""Reading and formatting the per-epoch history of training runs."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paperlib.errors import PaperlibError
from paperlib.reporting.tables import format_csv_table, format_text_table
from paperlib.storage.run_store import RECORD_FILENAME, Run
from paperlib.utils.validation import check_choice

EpochRecords = Sequence[Mapping[str, Any]]
HISTORY_KEYS = ("epoch", "loss", "learning_rate", "validation_accuracy")
_FORMAT_SPECS = {"epoch": "d", "loss": ".4f", "learning_rate": ".3g", "validation_accuracy": ".1%"}


def is_training_run(path: Path) -> bool:
    return (path / RECORD_FILENAME).is_file() and Run.open(path).config["stage"] == "train"


def read_history(directory: Path) -> EpochRecords:
    """Return the history of the training run in `directory`."""
    run = Run.open(directory)
    if run.config["stage"] != "train":
        raise PaperlibError(f"{directory} must be a run of `train`, got one of `{run.config['stage']}`")
    if not run.metadata.get("history"):
        raise PaperlibError(f"{directory} is a run of `train` that holds no votes and no history")
    return run.metadata["history"]


def format_histories(histories: Mapping[str, EpochRecords], output_format: str) -> str:
    """Format one row per run and epoch. JSON has one object per run, and an array for several."""
    check_choice("--format of a training run", output_format, ("text", "json", "csv"))
    if output_format == "json":
        runs = [{"name": name, "history": history} for name, history in histories.items()]
        return json.dumps(runs if len(runs) > 1 else runs[0], indent=1)
    named_records = [(name, record) for name, history in histories.items() for record in history]
    if output_format == "csv":
        rows = [[name, *(record[key] for key in HISTORY_KEYS)] for name, record in named_records]
        return format_csv_table([["name", *HISTORY_KEYS], *rows])
    table = [["run", *(key.replace("_", " ") for key in HISTORY_KEYS)]]
    for name, record in named_records:
        cells = ["" if record[key] is None else format(record[key], spec) for key, spec in _FORMAT_SPECS.items()]
        table.append([name, *cells])
    return format_text_table(table)
