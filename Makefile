PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
LOWEST ?= .venv-lowest
DATA ?= data
TESTS ?= -n 2 --dist loadfile --no-loadscope-reorder
# SLOW=1 adds the tests that start Ray, download models, build the wheel or run scikit-learn's checks.
MARKERS := $(if $(SLOW),,-m "not slow")
# uv finds or downloads the interpreter. If uv itself is absent, it is installed into .uv.
UV ?= $(or $(shell command -v uv),.uv/bin/uv)

# The tests start many processes, and each would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-lowest lint gpu

demo: install
	$(BIN)/python -m end2_lightning

install: .venv/installed

test: .venv/installed-dev
	$(BIN)/python -m pytest -q $(MARKERS) $(TESTS)

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/python -m pytest -q $(MARKERS) $(TESTS)

# Needs one GPU, and CIFAR-10 in $(DATA). It prints the figures as a table for docs/benchmarks.md.
gpu: .venv/installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU.')"
	$(BIN)/python -m pytest -q -m gpu
	$(UV) pip install -q --python .venv -e ".[benchmarks]"
	$(BIN)/python -m benchmarks gpu_members sampled_teacher sampled_step --device cuda --data $(DATA)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# From outside the checkout, where pyenv would make $(PYTHON) follow .python-version even if it lacks that version.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install -q uv

# An environment of another Python version is replaced.
.venv/python-$(PYTHON_VERSION): | $(filter .uv/%,$(UV))
	$(BIN)/python -V 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." || $(UV) venv -q --clear --seed --python $(PYTHON_VERSION) .venv
	touch $@

.venv/installed: pyproject.toml .venv/python-$(PYTHON_VERSION) | $(filter .uv/%,$(UV))
	$(UV) pip install -q --python .venv -e ".[onnx,serve]"
	touch $@

.venv/installed-dev: pyproject.toml .venv/python-$(PYTHON_VERSION) | $(filter .uv/%,$(UV))
	$(UV) pip install -q --python .venv -e ".[dev]" --group interop
	touch $@ .venv/installed

# The oldest release that pyproject.toml allows of each package that it names.
$(LOWEST)/installed: pyproject.toml | $(filter .uv/%,$(UV))
	$(UV) venv -q --clear --seed --python $(PYTHON_VERSION) $(LOWEST)
	$(UV) pip install -q --python $(LOWEST) --resolution lowest-direct -e ".[dev]" --group interop
	touch $@
