PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Pages show the committed runs: a missing one is an error, never a download or an hour of training.
FROZEN := env -u PAPERLIB_DATA PAPERLIB_FROZEN=1

.PHONY: book pdf test lint pages bench mutants browser

book: $(VENV)/.installed
	$(FROZEN) $(BIN)/jupyter-book build book --all --warningiserror --nitpick

# Prints the site through Chromium.
pdf: book $(VENV)/.browser
	$(BIN)/python book/_ext/print_pdf.py book/_build/html book/_build/html/paperlib.pdf

test: $(VENV)/.installed
	$(FROZEN) OMP_NUM_THREADS=1 $(BIN)/pytest --nbval book tests --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pages: $(VENV)/.installed
	$(FROZEN) $(BIN)/python book/sync.py $(PAGES)

# Checks the site that `make book` built.
browser: $(VENV)/.browser
	$(BIN)/pytest tests/browser --numprocesses 2

mutants: $(VENV)/.installed
	$(BIN)/python tests/mutants/run.py $(ONLY)

bench: $(VENV)/.bench
	$(BIN)/python tests/benchmarks/bench.py $(ONLY)

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("paperlib needs Python 3.15 or later: try make PYTHON=python3.15")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[book,test]"
	@# pip compiles no editable package, so under PYTHONDONTWRITEBYTECODE every process would.
	$(BIN)/python -m compileall -q paperlib book/paperbook
	touch $@

$(VENV)/.bench: $(VENV)/.installed
	$(BIN)/pip install --editable ".[bench]"
	touch $@

$(VENV)/.browser: $(VENV)/.installed
	$(BIN)/pip install --editable ".[browser]"
	touch $@
