# TORCH chooses the build of torch, as in `make test TORCH='torch==2.13.0'`. ARGS goes to train.py.
PYTHON ?= python3
TORCH ?= torch
ARGS ?=
BIN := .venv/bin
# The pip that comes with Python 3.11 takes twice as long as a current one to resolve our needs.
VENV := $(PYTHON) -m venv --upgrade-deps .venv
# pip is told not to compile, which halves its time, so Python must keep the bytecode that it makes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-full lint

train: .venv/.installed
	$(BIN)/python train.py kernels=fused $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup -m 'not full'

test-full: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src/gatefuse benchmarks examples train.py

.venv/.installed: pyproject.toml
	$(VENV)
	$(BIN)/pip install --no-compile '$(TORCH)' --editable .
	touch $@

.venv/.installed-dev: pyproject.toml
	$(VENV)
	$(BIN)/pip install --no-compile '$(TORCH)' --editable '.[dev]'
	touch $@ .venv/.installed
