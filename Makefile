# Each target installs what it needs into a virtual environment, the first time and after a pin changes.
PYTHON ?= python3
VENV ?= .venv
PINS ?= requirements/pinned.txt
BIN := $(VENV)/bin

.PHONY: demo test test-sweeps test-oldest lint gpu-check

# Run it again to go on after an interruption, or with ARGS=--overwrite to start again.
demo: $(VENV)/.package
	$(BIN)/diffattn retrofit HuggingFaceTB/SmolLM2-135M-Instruct demo --control \
		--max-steps 40 --batch-size 4 --seq-len 144 --set save_every=5 --set held_out_examples=24 \
		--tasks needles,attention --lengths 384 --samples 3 $(ARGS)
	$(BIN)/diffattn inspect demo/model
	$(BIN)/python examples/ask.py demo/model

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-sweeps: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m sweep $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS=requirements/oldest.txt

# The one target that installs nothing: it runs offline, on the libraries that $(PYTHON) has.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.package: pyproject.toml $(PINS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("diffattn needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $(PINS) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(BIN)/pip install --quiet --constraint $(PINS) --editable '.[dev]'
	touch $@
