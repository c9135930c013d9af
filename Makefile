PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint wheel extras oldest bench gpu soak cluster constraints

demo: .venv/demo
	$(BIN)/python examples/quickstart.py

test: .venv/dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m tests.public_types
	$(BIN)/lint-imports

wheel: .venv/dev
	$(BIN)/python -m tests.installs wheel

extras: .venv/dev
	$(BIN)/python -m tests.installs extras git

oldest: .venv/dev
	$(BIN)/python -m tests.installs oldest

bench: .venv/dev
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so that it runs on a borrowed machine.
gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu

soak: .venv/dev
	$(BIN)/python -m tests.soak $(ARGS)

cluster: .venv/dev
	$(BIN)/python -m tests.cluster $(ARGS)

# Pins what is installed now: upgrade in .venv, run the tests, then run this.
constraints:
	$(BIN)/python -m pip list --format freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

.venv/created:
	$(PYTHON) -m venv .venv
	$(PIP) pip
	touch $@

# The S3 server of the tests. Before 4.18, several racing creators of one object could all win.
.venv/seaweedfs: | .venv/created
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs=4.18

.venv/demo: .venv/created pyproject.toml constraints.txt
	$(PIP) --editable '.[demo]'
	touch $@

# Visdom's server builds only with an older setuptools. The two old engines ask for packages that the tests do not use.
.venv/dev: .venv/created pyproject.toml constraints.txt
	$(PIP) --editable '.[dev]'
	echo 'setuptools<81' > .venv/build-constraints.txt
	$(PIP) --build-constraint .venv/build-constraints.txt visdom
	$(PIP) --no-deps torchnet bootstrap.pytorch
	touch $@
