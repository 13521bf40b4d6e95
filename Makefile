PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint bench

demo: .venv/ready  ## Train 40 agents, and report the trap beside the paper's numbers.
	$(BIN)/scst run two-step

test: .venv/ready  # Each worker has a core, which BLAS's own threads would only fight over.
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist loadfile --maxprocesses 8

test-slow: .venv/ready  ## Learning checks and exhaustive cases.
	$(BIN)/pip install --quiet --no-deps craftax imageio  # Only its viewer needs pygame.
	$(BIN)/pytest -m slow

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/ready .venv-peers/ready  ## Every case beside its peers. Use an idle machine.
	$(BIN)/scst bench --all --peers .venv-peers/bin/python

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

.venv-peers/ready: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@
