# make demo                        set up, run the demo, and say where its report is
# make score RULE=mine:Rule        rank your rule among the built-in ones; ARGS=--quick for a first look
# make meta_chain SEEDS=100000     any file in experiments/; also STEPS, EPISODES, OUT and ARGS
# make check-device                is this GPU or TPU right, and how fast? Under eight minutes
# make test | test-slow | lint | bench | test-learning
# make test-h100 | launches        the programs, compiled for an H100 on Linux with no GPU at hand
# make test-bundled                every experiment, shortened
#
# Set-up makes .venv, with the CUDA JAX that an NVIDIA GPU's driver supports if there is one.
# ACCELERATOR=cpu|cuda|cuda12|cuda13|tpu overrides that, and VENV=/path/to/env installs into an
# environment that you already have, JAX and all.

OLDEST_PYTHON := $(shell cat .python-version)
PYTHON ?= python$(OLDEST_PYTHON)
VENV ?= .venv
ifeq ($(VENV),.venv)
ACCELERATOR ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
else
ACCELERATOR ?= cpu
endif

PY := "$(VENV)/bin/python"
STAMP := $(VENV)/.jaxrl_bias
# CUDA 13 needs driver 580 and a card of compute capability 7.5. CUDA 12 serves the older ones.
CUDA = $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', ' '$$1 + 0 < 580 || $$2 + 0 < 7.5 { old = 1 } END { print old || !NR ? "cuda12" : "cuda13" }')
EXTRAS := dev,$(if $(filter cuda,$(ACCELERATOR)),$(CUDA),$(ACCELERATOR))
EXTRAS := $(EXTRAS:%,cpu=%)
EXPERIMENTS := $(basename $(notdir $(wildcard experiments/*.toml)))
ON_ENVPOOL := $(basename $(notdir $(shell grep -il '"envpool/' experiments/*.toml)))
OPTIONS = $(if $(SEEDS),--seeds "$(SEEDS)") $(if $(STEPS),--steps "$(STEPS)") \
	$(if $(EPISODES),--episodes "$(EPISODES)") $(if $(OUT),--out "$(OUT)") $(ARGS)
FOR_H100 = JAX_PLATFORMS=cpu PYTHONPATH="$(VENV)/plugin" $(PY)
need_python = $(1) -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(OLDEST_PYTHON)".split("."))))' \
	|| { echo "Python $(OLDEST_PYTHON) is needed. $(2)"; exit 1; }

.PHONY: help setup setup-box2d setup-envpool check-device launches score test test-slow test-h100 test-learning test-bundled lint bench $(EXPERIMENTS)

help:
	@sed -n 's/^# \{0,1\}//p' Makefile
	@echo; echo "Experiments: $(EXPERIMENTS)"

$(EXPERIMENTS): setup
	@$(PY) -m jaxrl_bias run "experiments/$@.toml" $(OPTIONS)

$(ON_ENVPOOL): setup-envpool

score: setup
	@$(PY) -m jaxrl_bias score $(RULE) $(if $(OUT),--out "$(OUT)") $(ARGS)

test: setup
	$(PY) -m pytest -n 2 $(ARGS)

test-slow: setup
	$(PY) -m pytest -n 2 -m slow $(ARGS)

test-h100: $(STAMP)-plugin
	$(FOR_H100) -m pytest -m h100 -n 2 tests/test_h100.py $(ARGS)

launches: $(STAMP)-plugin $(STAMP)-peers
	@$(FOR_H100) -m benchmarks.launches

check-device: setup
	@$(PY) -m benchmarks.check_device

test-learning: setup-envpool
	$(PY) -m pytest -m learning -s $(ARGS)

test-bundled: setup-envpool
	$(PY) -m pytest -m bundled -v --durations=0 $(ARGS)

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	"$(VENV)/bin/lint-imports"

bench: $(STAMP)-peers $(STAMP)-envpool
	@$(PY) -m benchmarks $(ARGS)

setup: $(STAMP)-$(EXTRAS)
setup-box2d: $(STAMP)-box2d
setup-envpool: $(STAMP)-envpool

$(STAMP)-box2d $(STAMP)-envpool $(STAMP)-peers: | setup

# JAX's CUDA compiler without CUDA's libraries, in a folder that no other target sees.
$(STAMP)-plugin: pyproject.toml | setup
	version=$$($(PY) -c "import jax; print(jax.__version__)") && \
	$(PY) -m pip install --quiet --no-deps --upgrade --target "$(VENV)/plugin" \
		jax-cuda12-pjrt==$$version jax-cuda12-plugin==$$version nvidia-cuda-nvcc-cu12
	@touch "$@"

$(STAMP)-%: pyproject.toml | $(VENV)/bin/python
	@$(call need_python,$(PY),$(VENV) has an older one. Delete it or name another)
	$(PY) -m pip --version >/dev/null 2>&1 || $(PY) -m ensurepip
	$(PY) -m pip install --quiet --editable ".[$*]"
	@touch "$@"

$(VENV)/bin/python:
	@$(call need_python,$(PYTHON),Install it or name it: make PYTHON=/path/to/python)
	$(PYTHON) -m venv "$(VENV)"
