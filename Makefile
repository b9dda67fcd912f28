# `make help` lists the targets. Variables that you can set:
#   DATA_DIR   where the data sets live
#   DOWNLOAD   false never downloads a data set
#   PROFILE    paper, quick, or (CIFAR-100 only) cpu
#   ARGS       more Hydra overrides for a sweep, such as hydra/launcher=slurm or reuse=true
#   RUNS_DIR   where the runs go
#   PYTHON     an interpreter that already has the project, to use instead of .venv

export DATA_DIR ?= data
export DOWNLOAD ?= true
PROFILE ?= paper
PYTHON ?= .venv/bin/python
# An experiment has a config and a module of the same name, and may have an extra in pyproject.toml.
MODULES := $(wildcard $(patsubst configs/%.yaml,experiments/%.py,$(wildcard configs/*.yaml)))
EXPERIMENTS := $(basename $(notdir $(MODULES)))
extras = $(if $(QUICK),,$(filter $1,$(shell sed -n 's/ = \[.*//p' pyproject.toml)))

QUICK = $(filter quick,$(PROFILE))
REPRODUCE = $(PYTHON) -m scripts.reproduce profile=$(PROFILE) $(if $(RUNS_DIR),"runs_dir='$(RUNS_DIR)'")
# What a target needs installed: nothing, if PYTHON is the user's own.
installed = $(if $(filter .venv/bin/python,$(PYTHON)),$(addprefix .venv/.has-,$1))
NATIVE := $(shell find pyfamilywise/csrc -type f) pyfamilywise/CMakeLists.txt

# One thing at a time even under -j, so that nothing trains while something is timed.
.NOTPARALLEL:
.DEFAULT_GOAL := help
.PHONY: help setup data reproduce-quick reproduce-all figures test lint bench wheels \
	test-gpu test-sanitize test-huge $(EXPERIMENTS) $(addprefix run-,$(EXPERIMENTS))

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-16s %s\n", $$1, $$2}' $(MAKEFILE_LIST)
	@awk -F '"""' 'FNR == 1 {split(FILENAME, name, "[/.]"); printf "  %-16s %s\n", name[2], $$2}' $(MODULES)

reproduce-quick: override PROFILE = quick
reproduce-quick: $(call installed,dev) ## Every experiment, small and on stand-in data, into results/quick and figures/quick
	@$(REPRODUCE) $(ARGS)

reproduce-all: $(call installed,dev $(call extras,$(EXPERIMENTS))) ## Every experiment, figure and table. Stop and rerun at will
	@$(REPRODUCE) $(ARGS)

.SECONDEXPANSION:
$(EXPERIMENTS): $$(call installed,dev $$(call extras,$$@))
	@$(REPRODUCE) $@ $(ARGS)

# Runs and collects an experiment, and draws nothing.
$(addprefix run-,$(EXPERIMENTS)): run-%: $$(call installed,dev $$(call extras,$$*))
	@$(REPRODUCE) $* --no-publish $(ARGS)

figures: $(call installed,dev) ## Redraw every figure and table, and the report, from results/ alone
	@$(PYTHON) -m scripts.publish $(if $(QUICK),--results results/quick --figures figures/quick)

data: $(call installed,dev) ## Download the data sets into DATA_DIR
	@$(PYTHON) -m experiments.download

setup: $(call installed,dev) ## Create .venv and install everything into it

test: $(call installed,dev) ## Run the tests
	$(PYTHON) -m pytest -q -n auto --maxprocesses 4

lint: $(call installed,dev) ## Run ruff on all code, and mypy on the source
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

bench: $(call installed,dev bench language) ## Measure the speed targets into results/bench (SUITES picks some)
	$(PYTHON) -m benchmarks $(SUITES)

wheels: $(call installed,dev) ## Build an sdist and a wheel of each package into dist/
	for package in pyfamilywise trackexp .; do $(PYTHON) -m build --outdir dist $$package || exit; done

# It needs only torch, Triton, pytest and a C++ compiler, which builds the portable CPU kernels.
test-gpu: BARE = $(if $(wildcard $(PYTHON)),$(PYTHON),python3)
test-gpu: export PYTHONPATH = build/gpu:trackexp/src
test-gpu: export ATEN_CPU_CAPABILITY = default
test-gpu: ## On a CUDA GPU: the conformance tests, then the GPU benchmark. Installs nothing
	@$(BARE) -c "import sys, torch; torch.cuda.is_available() or sys.exit('test-gpu needs a CUDA GPU')"
	rm -rf build/gpu && mkdir -p build/gpu && cp -r pyfamilywise/src/pyfamilywise build/gpu
	$(CXX) -O2 -std=gnu++17 -shared -fPIC -fopenmp -Wno-psabi -DMODULE_INIT=PyInit__default \
		-I"$$($(BARE) -c "import sysconfig; print(sysconfig.get_path('include'))")" \
		$(filter %.cpp,$(NATIVE)) -o build/gpu/pyfamilywise/_backends/cpu/_default.so
	$(BARE) -m pytest -q -k "(triton or portable) and not (kernels_compile or gpu_budget)" \
		--ignore pyfamilywise/tests/test_theorems.py pyfamilywise/tests
	$(BARE) -m benchmarks gpu

# -S hides the installed build, so that the sanitized one is imported.
test-sanitize: $(call installed,dev) ## Test the C++ kernels under AddressSanitizer and UBSan
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target build/sanitize \
		--config-settings cmake.define.SANITIZE=ON ./pyfamilywise
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 \
	PYTHONPATH="build/sanitize:$$($(PYTHON) -c "import sysconfig; print(sysconfig.get_path('purelib'))")" \
	$(PYTHON) -S -m pytest -q --capture=sys -k "not (triton or portable or compile or parallel)" pyfamilywise/tests

test-huge: $(call installed,dev) ## Test more than 2^31 logits (needs 5 GB of memory)
	$(PYTHON) -m pytest -q -m huge pyfamilywise/tests/test_huge.py

.venv/bin/python:
	python3 -m venv .venv

.venv/.has-dev: pyproject.toml $(NATIVE) | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable ".[dev]"
	@touch $@

.venv/.has-%: pyproject.toml | .venv/.has-dev
	.venv/bin/python -m pip install --quiet --editable ".[$*]"
	@touch $@
