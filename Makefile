# make demo                        set up, run the demo, and say where its report is
# make meta_chain SEEDS=100000     any file in experiments/; also STEPS, EPISODES, OUT and ARGS
# make test | lint | bench | test-learning
# make test-floors                 some of the tests, on the oldest libraries that are allowed
# make test-bundled                every experiment, shortened; test-bundled-both, on each JAX supported
#
# Set-up makes .venv, with CUDA JAX if there is an NVIDIA GPU. ACCELERATOR=cpu|cuda|tpu overrides
# that, and VENV=/path/to/env installs into an environment that you already have, JAX and all.

PYTHON ?= python3
NEWER_PYTHON ?= python3.12
VENV ?= .venv
ifeq ($(VENV),.venv)
ACCELERATOR ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
else
ACCELERATOR ?= cpu
endif

PY := "$(VENV)/bin/python"
STAMP := $(VENV)/.jaxrl_bias
EXTRAS := dev,$(ACCELERATOR)
EXTRAS := $(EXTRAS:%,cpu=%)
EXPERIMENTS := $(basename $(notdir $(wildcard experiments/*.toml)))
ON_ENVPOOL := $(basename $(notdir $(shell grep -il '"envpool/' experiments/*.toml)))
OPTIONS = $(if $(SEEDS),--seeds "$(SEEDS)") $(if $(STEPS),--steps "$(STEPS)") \
	$(if $(EPISODES),--episodes "$(EPISODES)") $(if $(OUT),--out "$(OUT)") $(ARGS)

.PHONY: help setup setup-envpool test test-floors test-learning test-bundled test-bundled-both lint bench $(EXPERIMENTS)

help:
	@sed -n 's/^# \{0,1\}//p' Makefile
	@echo; echo "Experiments: $(EXPERIMENTS)"

$(EXPERIMENTS): setup
	@$(PY) -m jaxrl_bias run "experiments/$@.toml" $(OPTIONS)

$(ON_ENVPOOL): setup-envpool

test: setup
	$(PY) -m pytest -n 2 $(ARGS)

test-floors:
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/python -m pip install --quiet uv pytest pytest-xdist
	.venv-floors/bin/uv pip install --quiet --python .venv-floors --resolution lowest-direct --editable .
	.venv-floors/bin/jaxrl-bias run --help >/dev/null
	.venv-floors/bin/python -m pytest -n 2 $(patsubst %,tests/test_%.py,formats own_files report selections studies) \
		tests/test_processes.py::test_a_run_ends_with_a_table_and_a_report_and_compiles_only_once

test-learning: setup-envpool
	$(PY) -m pytest -m learning -s $(ARGS)

test-bundled: setup-envpool
	$(PY) -m pytest -m bundled -v --durations=0 $(ARGS)

# Python 3.11 resolves to the oldest JAX that is supported, and later ones to the newest.
test-bundled-both:
	$(MAKE) test-bundled VENV=.venv-oldest PYTHON=python3.11
	$(MAKE) test-bundled VENV=.venv-newest PYTHON=$(NEWER_PYTHON)

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	"$(VENV)/bin/lint-imports"

bench: $(STAMP)-peers
	@$(PY) -m benchmarks $(ARGS)

setup: $(STAMP)-$(EXTRAS)
setup-envpool: $(STAMP)-envpool

$(STAMP)-envpool $(STAMP)-peers: | setup

$(STAMP)-%: pyproject.toml | $(VENV)/bin/python
	$(PY) -m pip --version >/dev/null 2>&1 || $(PY) -m ensurepip
	$(PY) -m pip install --quiet --editable ".[$*]"
	@touch "$@"

$(VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv "$(VENV)"
