PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
ACCELERATOR ?= cuda13
BEGAN = $(shell date +%s)
# Each worker has a core, which BLAS's own threads would only fight over.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist loadfile --maxprocesses 8
# XLA's older emitters compile far faster, but only a whole process can choose them. They round differently,
# so unmarked tests and bit-for-bit promises keep the emitters that users have.
QUICK_COMPILER := XLA_FLAGS=--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true
QUICK := unoptimized and not cpu

# Over another Python's environment, venv would leave bin/python as the old one.
define VENV
@test ! -e $(@D)/bin/python || test "$$($(@D)/bin/python -V | cut -d. -f1,2)" = "$$($(PYTHON) -V | cut -d. -f1,2)" \
	|| { echo "$(@D) was not made by $(PYTHON). Move or remove it."; exit 1; }
$(PYTHON) -m venv $(@D)
endef

.PHONY: demo test test-slow lint bench accelerator notebooks api

demo: .venv/core  ## Train 40 agents, and report the trap beside the paper's numbers.
	$(BIN)/scst run two-step

test: .venv/ready
	$(PYTEST) -m 'not slow and not ($(QUICK))'
	$(QUICK_COMPILER) $(PYTEST) -m 'not slow and $(QUICK)'

test-slow: .venv/ready  ## Learning checks and exhaustive cases.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps craftax
	$(BIN)/pytest -m slow

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/ready .venv-peers/ready  ## Every case beside its peers. Use an idle machine.
	$(BIN)/scst bench --all --peers .venv-peers/bin/python

accelerator: .venv/$(ACCELERATOR) .venv-peers/$(ACCELERATOR)  ## Ten minutes, once all is installed.
	$(BIN)/python -c 'import jax; exit("JAX sees no accelerator." if jax.default_backend() == "cpu" else 0)'
	timeout 180 $(BIN)/pytest -m gpu tests/core/test_accelerator.py tests/theory/fiber/test_certificates.py; \
	tested=$$?; \
	$(BIN)/scst bench seeds-continual seeds-chaser seeds-tdmpc2 seeds-dreamer seeds-sac seeds-ppo two-step-study \
		--peers .venv-peers/bin/python --json runs/accelerator-$(BEGAN).json \
		--within $$(($(BEGAN) + 585 - $$(date +%s))) && exit $$tested

notebooks: .venv/ready  ## Run them at full size, and keep their outputs.
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

api: .venv/ready  ## Write docs/api/ from the docstrings.
	$(BIN)/python docs/build_api.py

%/$(ACCELERATOR): %/ready
	$*/bin/pip install --quiet --constraint constraints.txt 'jax[$(ACCELERATOR)]'
	touch $@

.venv/core: pyproject.toml constraints.txt
	$(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/ready: pyproject.toml constraints.txt
	$(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps dm-control
	touch $@

.venv-peers/ready: benchmarks/peers/requirements.txt
	$(VENV)
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@
