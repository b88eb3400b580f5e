PYTHON ?= python3
VENV ?= .venv
NEWEST_PYTHON ?= python3.13
MARKS ?= not slow
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
# OpenBLAS threads spin while they wait, which starves the other worker.
test test-slow test-newest reproduce reproduce-quick: export OPENBLAS_NUM_THREADS = 1

.PHONY: demo test test-slow test-newest lint docs bench gpu-check reproduce reproduce-quick

# Each part is mostly compiling, on one core, so the two run side by side.
demo: $(VENV)/.runtime
	@$(BIN)/python -m jaxrl_recover demo $(ARGS) >$(VENV)/demo.txt 2>&1 & \
	$(BIN)/python -m jaxrl_recover demo-solve; solved=$$?; \
	wait $$!; planned=$$?; cat $(VENV)/demo.txt; exit $$((solved | planned))

test: $(VENV)/.dev
	$(PYTEST) -m '$(MARKS)' $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

# The key tests, as users run the library. The newest JAX needs a newer Python than our oldest.
# Flax and gymnax trail it, so only the files that hold key tests are read.
test-newest:
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --disable-pip-version-check --upgrade jax --editable '.[test]'
	AS_USERS=1 .venv-newest/bin/python -m pytest -n 2 --dist loadfile -m key $(ARGS) $$(grep -rl --include='*.py' mark.key tests)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.device
	$(BIN)/python -m scripts.bench $(ARGS)

gpu-check: $(VENV)/.device
	$(BIN)/python -m scripts.gpu_check $(ARGS)

reproduce: $(VENV)/.dev
	$(BIN)/python -m scripts.reproduce $(ARGS)

reproduce-quick: $(VENV)/.dev
	$(BIN)/python -m scripts.reproduce --quick $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ $(VENV)/.runtime

$(VENV)/.device: $(VENV)/.dev
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/python -m pip install --quiet --editable '.[cuda]'; fi
	touch $@
