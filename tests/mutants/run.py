"""Apply each mutant to a copy of the project, and check that it is detected: `make mutants`.

`make mutants ONLY="some words"` runs the mutants whose name, path or detecting test contains that text.

A detecting test must pass on the unchanged copy. On the mutant it must fail by an assertion or a PaperlibError, or
change the status of the verdict that the mutant names. Any other exception means that the mutant itself is broken.
"""

import compileall
import gc
import json
import multiprocessing
import os
import runpy
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import cache_from_source
from pathlib import Path
from typing import NamedTuple

from faults import MUTANTS

ROOT = Path(__file__).resolve().parents[2]
EXIT_PASSED = 0
EXIT_FAILED = 10
EXIT_ERROR = 11
DETECTING_EXCEPTIONS = ("AssertionError", "Failed", "PaperlibError")
# Each test forks from a server that has imported these, and has not imported paperlib.
PRELOADED_MODULES = [
    "IPython.display",
    "matplotlib.pyplot",
    "pandas",
    "pyarrow.parquet",
    "pytest",
    "scipy.stats",
    "seaborn",
    "sklearn",
    "sympy",
    "torch",
    "torchvision",
]


class Outcome(NamedTuple):
    """The result of one test or page. `statuses` maps the claim of each displayed verdict to its status."""

    exit_code: int
    log: str
    statuses: dict[str, str]

    def list_statuses(self, claim):
        """Return the statuses of the verdicts whose claim contains `claim`."""
        return [status for full_claim, status in self.statuses.items() if claim in full_claim]


class ExceptionRecorder:
    """A pytest plugin that records the type name of each exception that fails a test."""

    def __init__(self):
        self.exception_names = []

    def pytest_runtest_makereport(self, call):
        if call.excinfo and call.excinfo.typename != "Skipped":
            self.exception_names.append(call.excinfo.typename)


def get_exit_code(exception_name):
    return EXIT_FAILED if exception_name in DETECTING_EXCEPTIONS else EXIT_ERROR


def run_pytest(directory, node_id):
    """Run one test, and return an exit code."""
    import pytest

    recorder = ExceptionRecorder()
    arguments = ["-xq", "--tb=short", f"--basetemp={directory / 'tmp'}", f"tests/{node_id}"]
    if pytest.main(arguments, [recorder]) > pytest.ExitCode.TESTS_FAILED:
        return EXIT_ERROR
    return get_exit_code(recorder.exception_names[0]) if recorder.exception_names else EXIT_PASSED


def run_page(directory, page):
    """Run one page, write its verdicts' statuses to statuses.json, and return an exit code."""
    from paperbook import pages
    from paperbook.verdicts import Verdict

    statuses = {}

    def record_verdict(output, raw):
        verdict = Verdict.from_text(output["text/plain"])
        statuses[verdict.claim] = verdict.status

    pages.display = record_verdict
    try:
        runpy.run_path(f"book/{page}.py")
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return get_exit_code(type(error).__name__)
    (directory / "statuses.json").write_text(json.dumps(statuses), "utf-8")
    return EXIT_PASSED


def run_in_child(directory, detecting_test):
    """Run `detecting_test` on the copy in `directory`, with all output in its log, and exit."""
    gc.freeze()  # Otherwise each collection traverses the preloaded modules, and so copies their memory pages.
    os.chdir(directory)
    sys.path[:0] = [str(directory), str(directory / "book")]
    sys.dont_write_bytecode = True
    os.environ["PAPERLIB_HOME"] = str(directory / "home")
    log_descriptor = os.open(directory / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    import paperbook
    import paperlib

    assert Path(paperlib.__file__).is_relative_to(directory)
    assert Path(paperbook.__file__).is_relative_to(directory)
    run = run_pytest if "::" in detecting_test else run_page
    sys.exit(run(directory, detecting_test))


def create_template(directory):
    """Copy the project to `directory` and compile it, so that each test needs only hard links."""
    for name in ("paperlib", "book", "runs", "tests"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("_build", "__pycache__"))
    for name in ("paperlib", "book/paperbook"):
        compileall.compile_dir(directory / name, quiet=1)


def apply_mutant(directory, mutant):
    path = directory / mutant.path
    source = path.read_text("utf-8")
    path.unlink()  # Writing through the hard link would change the template.
    path.write_text(source.replace(mutant.original, mutant.replacement), "utf-8")
    Path(cache_from_source(path)).unlink(missing_ok=True)


def run_test(template, detecting_test, mutant=None):
    """Run `detecting_test` in a new process, on a copy of `template` with `mutant` applied."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory).resolve()
        shutil.copytree(template, directory, copy_function=os.link, dirs_exist_ok=True)
        if mutant:
            apply_mutant(directory, mutant)
        process = multiprocessing.Process(target=run_in_child, args=(directory, detecting_test))
        process.start()
        process.join()
        statuses_path = directory / "statuses.json"
        statuses = json.loads(statuses_path.read_text("utf-8")) if statuses_path.exists() else {}
        return Outcome(process.exitcode, (directory / "log").read_text("utf-8"), statuses)


def evaluate_mutant(template, mutant, baseline):
    """Return "detected", "SURVIVED" or "BROKEN", and the details to print. `baseline` is the unmutated outcome."""
    occurrence_count = (template / mutant.path).read_text("utf-8").count(mutant.original)
    if occurrence_count != 1:
        return "BROKEN", f"original must occur once in {mutant.path}, got {occurrence_count} occurrences"
    if baseline.exit_code != EXIT_PASSED:
        return "BROKEN", f"The test fails without the mutant:\n{baseline.log[-1500:]}"
    expected_statuses = baseline.list_statuses(mutant.claim)
    if mutant.claim and len(expected_statuses) != 1:
        return "BROKEN", f"claim must match one verdict, got {len(expected_statuses)} matches"
    outcome = run_test(template, mutant.detecting_test, mutant)
    if outcome.exit_code == EXIT_FAILED:
        return "detected", ""
    if outcome.exit_code != EXIT_PASSED:
        return "BROKEN", outcome.log[-1500:]
    statuses = outcome.list_statuses(mutant.claim)
    if mutant.claim and statuses != expected_statuses:
        return "detected", f"The verdict's status changed from {expected_statuses} to {statuses}."
    return "SURVIVED", ""


def run_mutants(mutants):
    """Print the result for each of `mutants`, and return the number that were detected."""
    os.environ.update(OMP_NUM_THREADS="1", MPLBACKEND="agg", PAPERLIB_FROZEN="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    detected_count = 0
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(min(os.cpu_count(), 4)) as pool:
        template = Path(directory)
        create_template(template)
        baselines = {}

        def evaluate_after_baseline(mutant):
            return evaluate_mutant(template, mutant, baselines[mutant.detecting_test].result())

        # The pool starts tasks in order, so a task waits only for a baseline that has already started.
        for mutant in mutants:
            if mutant.detecting_test not in baselines:
                baselines[mutant.detecting_test] = pool.submit(run_test, template, mutant.detecting_test)
        results = pool.map(evaluate_after_baseline, mutants)
        for mutant, (result, details) in zip(mutants, results, strict=True):
            print(f"{result:<9} {mutant.name:<52} {mutant.detecting_test}", flush=True)
            if details:
                print(details, flush=True)
            detected_count += result == "detected"
    return detected_count


def main(words):
    text = " ".join(words)
    mutants = [
        mutant
        for mutant in MUTANTS
        if any(text in field for field in (mutant.name, mutant.path, mutant.detecting_test))
    ]
    if not mutants:
        return f"No mutant's name, path or detecting test contains {text!r}."
    detected_count = run_mutants(mutants)
    print(f"{detected_count} of {len(mutants)} mutants were detected.")
    return int(detected_count < len(mutants))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
