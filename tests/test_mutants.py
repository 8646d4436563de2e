"""Each mutant still applies to the source, and its detecting test exists. `make mutants` runs them."""

import ast

import pytest
from conftest import ROOT
from mutants.faults import MUTANTS


def test_mutants_have_unique_names():
    assert len({mutant.name for mutant in MUTANTS}) == len(MUTANTS) >= 100


@pytest.mark.parametrize("path", sorted({mutant.path for mutant in MUTANTS}))
def test_mutants_of_file_match_once_and_keep_valid_syntax(path):
    source = (ROOT / path).read_text("utf-8")
    for mutant in MUTANTS:
        if mutant.path != path:
            continue
        assert source.count(mutant.original) == 1, mutant.name
        assert mutant.replacement != mutant.original, mutant.name
        if path.endswith(".py"):
            ast.parse(source.replace(mutant.original, mutant.replacement), mutant.name)


def test_detecting_tests_exist():
    for mutant in MUTANTS:
        filename, _, test_name = mutant.detecting_test.partition("::")
        if test_name:
            assert f"def {test_name}(" in (ROOT / "tests" / filename).read_text("utf-8"), mutant.name
            assert not mutant.claim, mutant.name
        else:
            assert (ROOT / "book" / f"{filename}.py").exists(), mutant.name
