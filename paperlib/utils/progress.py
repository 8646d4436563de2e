"""Progress bars, time estimates and notices. They go to the terminal, also from inside papermill."""

import sys
import time
from collections.abc import Callable
from typing import TextIO

from tqdm import tqdm


def _get_output_stream() -> TextIO:
    """Return stderr. In a Jupyter kernel, return the original one: its replacement reaches only the notebook."""
    in_kernel = type(sys.stderr).__module__.startswith("ipykernel")
    return sys.__stderr__ if in_kernel and sys.__stderr__ else sys.stderr


def print_notice(text: str) -> None:
    """Print `text` to stderr without corrupting an active progress bar."""
    stream = _get_output_stream()
    tqdm.write(text, file=stream)
    stream.flush()


def create_progress_bar(title: str, total: float, initial: float = 0, show: bool = True) -> tqdm:
    """Create a progress bar with the remaining time. It stays hidden for jobs that end within two seconds."""
    stream = _get_output_stream()
    return tqdm(
        desc=title,
        total=total,
        initial=initial,
        file=stream,
        disable=not show,
        delay=2,
        smoothing=0,
        miniters=0,
        mininterval=0.5 if stream.isatty() else 15,  # A log file keeps every redraw.
        bar_format="{desc}: {percentage:3.0f}%|{bar:20}| {elapsed} gone, {remaining} left{postfix}",
    )


def measure_seconds_per_call(function: Callable[[], object], budget: float = 0.3) -> float:
    """Return the mean duration of `function`, called at least once and until `budget` seconds have elapsed."""
    function()  # Warm-up call.
    start = time.perf_counter()
    call_count = 0
    while call_count == 0 or time.perf_counter() - start < budget:
        function()
        call_count += 1
    return (time.perf_counter() - start) / call_count


def format_duration(seconds: float) -> str:
    """Format `seconds` in s, min or h. The minimum is 1 s."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
