# Every target sets up .venv first. TORCH chooses the torch to install: make test TORCH=torch==2.13.0
PYTHON ?= python3
TORCH ?= torch
# Add cuda to compile the GPU kernels under a CPU build of torch: make test EXTRAS=test,examples,dev,cuda
# Add recipes to test the patches and the manual's recipes on the libraries that they are for.
EXTRAS ?= test,examples,dev
ARGS ?=

RUN := .venv/bin/python -m
KERNEL_SOURCES := $(shell find kernels -name '*.h' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.cu')
# The stamp is named for the choices above, so that changing one installs again.
STAMP := .venv/.installed-$(firstword $(shell echo '$(TORCH) $(EXTRAS)' | cksum))

.PHONY: help setup verify test test-slow lint format clean

help:  ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile

setup: $(STAMP)  ## install vcollect and its tools in .venv

verify: setup  ## check the sharded reductions against one device; ARGS go to `vcollect verify`
	$(RUN) vcollect verify $(ARGS)

test: setup  ## run all tests but the slow ones; ARGS go to pytest
	$(RUN) pytest -n auto --maxprocesses 8 --dist worksteal -m "not slow" $(ARGS)

# The tests of one file share a slow run of their library, so they stay in one process.
test-slow: setup  ## run the slow tests, such as those that train with other libraries; ARGS go to pytest
	$(RUN) pytest -n auto --maxprocesses 8 --dist loadfile -m slow $(ARGS)

lint: setup  ## run ruff on all Python, clang-format on the kernels and mypy on the package
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(KERNEL_SOURCES)
	$(RUN) mypy

format: setup  ## apply ruff's fixes, and the formatting of ruff and clang-format
	$(RUN) ruff check --fix-only .
	$(RUN) ruff format .
	.venv/bin/clang-format -i $(KERNEL_SOURCES)

clean:  ## remove .venv and what packaging and the tools leave behind
	rm -rf .venv build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(STAMP): pyproject.toml
	$(PYTHON) -m venv .venv
	$(RUN) pip install --quiet '$(TORCH)' --editable '.[$(EXTRAS)]'
	rm -f .venv/.installed-*
	touch $@
