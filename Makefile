# Each target installs what it needs into a virtual environment, the first time and after a pin changes.
PYTHON ?= python3
VENV ?= .venv
PINS ?= requirements/pinned.txt
BIN := $(VENV)/bin

# PyPI's torch for Linux brings gigabytes of CUDA, so a machine without an NVIDIA driver gets the CPU build.
# Pass CPU_TORCH= to take PyPI's in any case.
CPU_TORCH ?= $(if $(shell command -v nvidia-smi),,$(filter Linux,$(shell uname)))
# Compiling every installed file takes longer than installing it. Python compiles and keeps just those that it imports.
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint $(PINS)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-families test-distributed test-sweeps test-oldest lint reference gpu-check

# Run it again to go on after an interruption, or with ARGS=--overwrite to start again.
demo: $(VENV)/.package
	$(BIN)/diffattn retrofit HuggingFaceTB/SmolLM2-135M-Instruct demo --control \
		--max-steps 40 --batch-size 4 --seq-len 144 --set save_every=5 --set held_out_examples=24 \
		--tasks needles,attention --lengths 384 --samples 3 $(ARGS)
	$(BIN)/diffattn inspect demo/model
	$(BIN)/python examples/ask.py demo/model

# Two ranks need both cores, and crawl beside another test. Status 5 means that ARGS chose none of those tests.
test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not (sweep or distributed)' $(ARGS)
	$(BIN)/pytest tests/finetune tests/pretrain -m 'distributed and not sweep' $(ARGS) || [ $$? = 5 ]

test-quick: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m 'not (slow or hub or sweep)' $(ARGS)

test-families: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m families $(ARGS)

test-distributed: $(VENV)/.dev
	$(BIN)/pytest -m distributed $(ARGS)

test-sweeps: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m 'sweep and not (families or distributed)' $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS=requirements/oldest.txt

# The one target that installs nothing: it runs offline, on the libraries that $(PYTHON) has.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: $(VENV)/.dev
	$(BIN)/python docs/reference.py

# The CPU build comes from a wheel that pip already has on disk, or else through uv, which knows PyTorch's own index.
$(VENV)/.torch: $(PINS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("diffattn needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
ifneq ($(CPU_TORCH),)
	$(INSTALL) --no-index --no-deps torch 2>/dev/null || \
		{ $(INSTALL) uv && $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint $(PINS) --no-deps --torch-backend cpu torch; }
endif
	touch $@

$(VENV)/.package: $(VENV)/.torch pyproject.toml
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.package
