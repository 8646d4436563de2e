"""Listing a run store from its records alone."""

import re
from dataclasses import dataclass
from pathlib import Path

from paperlib.errors import PaperlibError
from paperlib.reporting.tables import format_text_table
from paperlib.storage.files import translate_read_errors
from paperlib.storage.run_store import METHODS, RECORD_FILENAME, Run, RunStore

_RUN_DIRECTORY_PATTERN = re.compile(rf"({'|'.join(METHODS)})-.*[0-9a-f]{{12}}")


@dataclass(frozen=True)
class RunDescription:
    """One run of a store. The field names are the keys of `paperlib runs --json`, and None means unknown."""

    stage: str | None
    model: str | None
    data: str | None
    state: str  # "finished", "unfinished" or "unreadable".
    directory: str
    error: str | None = None


def describe_runs(store: RunStore) -> list[RunDescription]:
    """Describe the committed runs, and then the user's. An unreadable run is listed with its error."""
    descriptions: list[RunDescription] = []
    for root in dict.fromkeys([store.committed_root, store.root]):
        if root and root.is_dir():
            with translate_read_errors(root, "a run store"):
                directories = sorted(path for path in root.iterdir() if path.is_dir())
            descriptions += filter(None, map(_describe_run, directories))
    return descriptions


def format_runs(descriptions: list[RunDescription]) -> str:
    """Format one line per run, and then the errors of the unreadable ones."""
    table = [["stage", "model", "data", "state", "directory"]]
    table += [[run.stage or "?", run.model or "?", run.data or "?", run.state, run.directory] for run in descriptions]
    errors = [[run.error] for run in descriptions if run.error]
    return "\n\n".join(format_text_table(rows) for rows in (table, errors) if rows)


def _describe_run(directory: Path) -> RunDescription | None:
    """Describe the run in `directory`, or return None if it holds none."""
    name_match = _RUN_DIRECTORY_PATTERN.fullmatch(directory.name)
    stage = name_match[1] if name_match else None
    try:
        with translate_read_errors(directory, "a run"):
            if not (directory / RECORD_FILENAME).exists():  # A job writes its record after it has started.
                return RunDescription(stage, None, None, "unfinished", str(directory)) if name_match else None
            run = Run.open(directory)
            model = run.config.get("recipe") or run.metadata.get("model") or {}
            state = "finished" if run.finished else "unfinished"
            data_name = run.config["data"]["name"]
            return RunDescription(run.config["stage"], model.get("architecture"), data_name, state, str(directory))
    except PaperlibError as error:
        return RunDescription(stage, None, None, "unreadable", str(directory), str(error))
