# Each target does the set-up that it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := $(wildcard csrc/*/*)

.PHONY: demo test test-huge test-install lint format bench clean

demo: .venv/built
	$(BIN)/sparseconv demo

test: .venv/dev
	$(BIN)/pytest

test-huge: .venv/dev
	$(BIN)/pytest -m huge

test-install: .venv/dev
	$(BIN)/pytest -m install

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports

format: .venv/dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

bench: .venv/bench
	$(BIN)/python benchmarks/minkunet.py
	$(BIN)/python benchmarks/layers.py

clean:
	rm -rf .venv build dist *.egg-info sparseconv/backends/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/built: pyproject.toml constraints.txt setup.py $(NATIVE) | $(BIN)/python
	@echo "Installing the dependencies and compiling the kernels: a few minutes the first time"
	$(INSTALL) --upgrade "pip>=25.1"
	$(INSTALL) --editable .
	@touch $@

.venv/dev .venv/bench: .venv/%: pyproject.toml constraints.txt | .venv/built
	$(INSTALL) --group $*
	@touch $@
