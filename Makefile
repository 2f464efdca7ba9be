# Every target builds its own environment in $(VENV). For another interpreter:
#   make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= ci/constraints.txt
KIT ?= build/gpu-kit.tar.gz
KIT_PYTHON ?= 3.12
KIT_MACHINE ?= x86_64
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
SETUP := pyproject.toml setup.py $(CONSTRAINTS)

.PHONY: demo test test-parity test-matrix fuzz test-environment bench gpu-kit lint docs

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
		tests_extend/system_tests/test_drawn_jobs.py tests_extend/system_tests/te/test_drawn_options.py

test-environment: $(VENV)/.test

bench: test-environment $(VENV)/transformer-engine
	$(BIN)/python -m benchmarks $(ARGS)

# The source and Megatron's wheel, for a machine with no network. KIT_PYTHON is its Python.
gpu-kit:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest build/wheels \
		--python-version $(KIT_PYTHON) --platform manylinux_2_28_$(KIT_MACHINE) \
		megatron-core==$(if $(filter 3.10 3.11,$(KIT_PYTHON)),0.16.1,0.21.0)
	tar --create --gzip --file $(KIT) --exclude __pycache__ \
		benchmarks ci mindspeed_tp patches tests_extend pyproject.toml build/wheels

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

# Transformer Engine's Python package, for the benchmark that counts the host's work on a CPU.
$(VENV)/transformer-engine: $(VENV)/.test ci/te-imports.txt
	$(INSTALL) --no-deps --upgrade --target $@ transformer-engine --requirement ci/te-imports.txt
	touch $@
