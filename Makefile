# Every target builds its own environment in $(VENV). For another interpreter:
#   make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= ci/constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
SETUP := pyproject.toml setup.py $(CONSTRAINTS)

.PHONY: demo test test-parity test-matrix fuzz test-environment bench lint docs

demo: $(VENV)/.package
	$(BIN)/mindspeed-tp demo $(ARGS)

test: test-environment
	$(BIN)/python -m pytest -q -m "not long" $(ARGS)

test-parity: test-environment
	$(BIN)/python -m pytest -q -m parity $(ARGS)

test-matrix:
	.ci/run --full

fuzz: test-environment
	DRAWS=$(or $(DRAWS),300) SEED=$(SEED) $(BIN)/python -m pytest -q -s \
		tests_extend/system_tests/test_drawn_jobs.py

test-environment: $(VENV)/.test

bench: test-environment
	$(BIN)/python -m benchmarks $(ARGS)

# The checkers do not follow setup.py's mapping of patches/ to mindspeed_tp_patches, so it is linked.
lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/mypy && ln -sfn "$(CURDIR)/patches" $(VENV)/mypy/mindspeed_tp_patches
	MYPYPATH=$(VENV)/mypy $(BIN)/mypy -p mindspeed_tp -p mindspeed_tp_patches
	PYTHONPATH=$(VENV)/mypy $(BIN)/lint-imports --no-cache

docs: test-environment
	$(BIN)/python -m ci.generate_docs

$(VENV)/.package: $(SETUP)
	$(PYTHON) -m venv $(VENV_OPTIONS) $(VENV)
	@echo "Installing torch and Megatron into $(VENV); this can take some minutes."
	$(INSTALL) --editable ".[cpu]"
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.package
	$(INSTALL) --editable ".[$*]"
	touch $@
