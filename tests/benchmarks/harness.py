"""What the benchmark sections share: running a worker in its own process, and printing a row of the table."""

import json
import subprocess
import sys
import time
from pathlib import Path

from paperlib import PaperlibError
from paperlib.data.loading import load_builtin_dataset


def run_worker(worker_name, script="workers.py", **arguments):
    """Call a function of `script` in a new process. Return its result, with the process's `wall_seconds`."""
    command = [sys.executable, Path(__file__).with_name(script), worker_name, json.dumps(arguments)]
    start_time = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return json.loads(process.stdout.splitlines()[-1]) | {"wall_seconds": time.perf_counter() - start_time}


def print_row(title, our_text, peer_text="", ratio=None, results=()):
    """Print one row of the Markdown table, with the peak memory of each of `results`."""
    ratio_text = f"{ratio:.2f}×" if ratio else ""
    peak_text = " / ".join(f"{result['peak_gb']:.2f}" for result in results)
    print(f"| {title} | {our_text} | {peer_text} | {ratio_text} | {peak_text} |", flush=True)


def print_seconds_ratio(title, first, second):
    """Print a row that compares two of paperlib's own times. Its ratio is `first` over `second`."""
    ratio = first["seconds"] / second["seconds"]
    print_row(f"Seconds, {title}", f"{first['seconds']:.2f}", f"{second['seconds']:.2f}", ratio, [first, second])


def check_cifar10(title):
    """Return whether CIFAR-10 loads. If it does not, print the reason in a row named `title`."""
    try:
        load_builtin_dataset("cifar10").load_evaluation_data("test", 1, 0)
    except PaperlibError as error:
        print_row(title, f"not run: {error}")
        return False
    return True
