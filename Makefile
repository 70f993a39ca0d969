# Each target creates or updates .venv first. Inside the conda environment, that one is used.
PYTHON ?= python3
JOBS ?= 2

ifeq ($(CONDA_DEFAULT_ENV),robnb)
RUN := python -m
else
RUN := .venv/bin/python -m
READY := .venv/.ready
endif

.PHONY: book test lint lab clean

book: $(READY)
	$(RUN) robnb build --jobs $(JOBS)

test: lint
	$(RUN) pytest
	$(RUN) robnb run --jobs $(JOBS) --junit _build/claims.xml
	$(RUN) robnb build --jobs $(JOBS)

lint: $(READY)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

lab: $(READY)
	$(RUN) jupytext --quiet --sync book/*/*.py
	$(RUN) jupyterlab book

clean:
	rm -rf _build

.venv/.ready: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(RUN) pip install --editable ".[lab,test]"
	touch $@
