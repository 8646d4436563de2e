"""Parsing of text arguments, interval verdicts, RunStore.get_or_compute, and importing torch."""

import gc
import math
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from paperlib import PaperlibError
from paperlib.cli import options
from paperlib.storage.run_store import RunStore
from paperlib.utils.parsing import parse_number_list, parse_value
from paperlib.utils.stats import FAILS, HOLDS, UNDECIDED, Estimate, estimate_mean

CONFIG = {"stage": "train", "seed": 0}


@pytest.mark.parametrize("value", ["0,3", "0 3", "[0, 3]", " (0, 3,) ", [0, 3], ("0", "3"), np.array([0, 3])])
def test_parse_number_list_every_notation_gives_same_floats(value):
    numbers = parse_number_list("betas", value)
    assert numbers == (0, 3)
    assert {type(number) for number in numbers} == {float}


@pytest.mark.parametrize(("value", "expected"), [(3, 3), (0.5, 0.5), ("-1e-3", -0.001), ("12", 12)])
def test_parse_number_list_scalar_gives_one_item(value, expected):
    assert parse_number_list("betas", value) == (expected,)


@pytest.mark.parametrize("value", ["", "[]", [], "0,x", "0;3", None, [[0, 3]]])
def test_parse_number_list_invalid_value_raises_with_name_and_value(value):
    with pytest.raises(PaperlibError, match="betas must be numbers") as error:
        parse_number_list("betas", value)
    assert repr(value) in str(error.value)


def test_parsers_round_trip_random_floats_exactly():
    rng = np.random.default_rng(0)
    numbers = (rng.standard_normal(50) * 10.0 ** rng.integers(-20, 20, 50)).tolist()
    assert parse_number_list("sigmas", ",".join(map(repr, numbers))) == tuple(numbers)
    assert parse_value(repr(numbers)) == numbers


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3", 3),
        (" 1e5 ", 100_000.0),
        ("TRUE", True),
        ("false", False),
        ("None", None),
        ("Inf", math.inf),
        ("'3'", "3"),
        ("0,3", (0, 3)),
        ("{'depth': 2}", {"depth": 2}),
        ("[R_S, R_N]", ["R_S", "R_N"]),
        ("[1,true,x,]", [1, True, "x"]),
    ],
)
def test_parse_value_literal_gives_typed_value(text, expected):
    actual = parse_value(text)
    assert actual == expected
    assert type(actual) is type(expected)


@pytest.mark.parametrize("text", ["", "quick", " runs/a b ", "len('ab')", "{1, 2}", "b'x'", "1j", "[1, 2"])
def test_parse_value_without_json_literal_returns_text(text):
    assert parse_value(text) == text


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(1, 2, HOLDS), (0, 2, UNDECIDED), (1, 3, UNDECIDED), (-1, 4, UNDECIDED), (-1, 0, FAILS), (3, 4, FAILS)],
)
def test_verdict_bounds_are_exclusive(low, high, expected):
    assert Estimate((low + high) / 2, low, high).verdict(0, 3) == expected


def test_verdict_of_single_value_mean_is_undecided():
    assert estimate_mean(np.array([5.0])).verdict() == UNDECIDED


@pytest.fixture
def store(tmp_path):
    return RunStore(tmp_path / "runs")


def finish_run(run):
    run.write_arrays("values.npz", {"values": np.random.default_rng(run.config["seed"]).random(3)})
    run.save_metadata(finished=True)


def fail_if_called(run):
    pytest.fail(f"{run.directory} was computed again")


def test_get_or_compute_computes_each_config_once(store):
    computed_run = store.get_or_compute("first", CONFIG, finish_run)
    stored_run = store.get_or_compute("second", CONFIG, fail_if_called)
    assert stored_run.directory == computed_run.directory
    np.testing.assert_array_equal(stored_run.read_arrays("values.npz")["values"], np.random.default_rng(0).random(3))
    store.get_or_compute("first", CONFIG | {"seed": 1}, finish_run)
    assert sorted(run.config["seed"] for run in store.list_runs()) == [0, 1]


def test_get_or_compute_after_exception_resumes_same_run(store):
    def interrupt_run(run):
        run.save_metadata(step=7)
        raise RuntimeError("interrupted")

    with pytest.raises(RuntimeError, match="interrupted"):
        store.get_or_compute("first", CONFIG, interrupt_run)
    run = store.get_or_compute("second", CONFIG, finish_run)
    assert run.finished
    assert run.metadata["step"] == 7
    assert len(store.list_runs()) == 1


def test_get_or_compute_finished_run_with_missing_file_is_recomputed(store):
    def has_values(run):
        return (run.directory / "values.npz").exists()

    run = store.get_or_compute("run", CONFIG, finish_run)
    (run.directory / "values.npz").unlink()
    assert has_values(store.get_or_compute("run", CONFIG, finish_run, has_values))


def test_get_or_compute_committed_run_is_returned_without_writing(store, tmp_path):
    committed_run = store.get_or_compute("run", CONFIG, finish_run)
    user_store = RunStore(tmp_path / "user", committed_root=store.root)
    assert user_store.get_or_compute("run", CONFIG, fail_if_called).directory == committed_run.directory
    assert not user_store.root.exists()


def test_get_or_compute_run_finished_by_previous_lock_holder_is_not_recomputed(store, monkeypatch):
    lock_run = RunStore.lock_run

    @contextmanager
    def lock_after_other_process(self, title, config):
        with lock_run(self, title, config) as run:
            finish_run(run)
        with lock_run(self, title, config) as run:
            yield run

    monkeypatch.setattr(RunStore, "lock_run", lock_after_other_process)
    assert store.get_or_compute("run", CONFIG, fail_if_called).finished


def test_import_torch_that_fails_leaves_garbage_collection_enabled(monkeypatch):
    def raise_import_error(name):
        assert not gc.isenabled()
        raise ImportError(name)

    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(options, "import_module", raise_import_error)
    with pytest.raises(ImportError, match="torch"):
        options.import_torch()
    assert gc.isenabled()
