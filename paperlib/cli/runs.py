"""The command `paperlib runs`."""

__lazy_modules__ = ["paperlib.reporting.run_listing"]

import json
from dataclasses import asdict

from paperlib.cli.options import JsonOption, StoreDirectoryOption, open_store
from paperlib.errors import PaperlibError, sanitize_text
from paperlib.reporting.run_listing import describe_runs, format_runs


def list_runs(store: StoreDirectoryOption = None, as_json: JsonOption = False) -> None:
    """List the stored runs, with the stage, model, data, state and directory of each."""
    if store and not store.is_dir():
        raise PaperlibError(f"--store must be an existing directory, got {store}")
    run_store = open_store(store)
    descriptions = describe_runs(run_store)
    if as_json:
        print(json.dumps([asdict(description) for description in descriptions], indent=1))
    elif descriptions:
        print(format_runs(descriptions))
    else:
        print(sanitize_text(f"No runs in {run_store.root}."))
