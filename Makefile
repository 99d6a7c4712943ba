# The first of these that is Python 3.11 or newer makes .venv. To choose: make PYTHON=python3.12
PYTHON ?= python3 python3.13 python3.12 python3.11
BIN := .venv/bin
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --no-compile -c constraints.txt

# pip compiles nothing here, so without a cache each process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

# On Linux, PyPI's torch brings gigabytes of CUDA libraries, which only an NVIDIA card can use.
CPU_TORCH := --extra-index-url https://download.pytorch.org/whl/cpu

.PHONY: install demo reproduce lint check test bench leaderboard

install: .venv/.installed

demo: .venv/.installed-core
	$(BIN)/nestrl demo $(ARGS)

SEEDS ?= 1
reproduce: .venv/.installed-core
	$(BIN)/python -m reproduce --seeds $(SEEDS) $(ARGS)

leaderboard: .venv/.installed-core
	$(BIN)/python benchmarks/leaderboard.py $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(BIN)/pytest -n auto --maxprocesses 8 -m "not slow"

# Three workers on two cores, since some tests mostly wait.
test: lint
	$(BIN)/pytest -n 3 --dist worksteal

bench: .venv/.installed-bench
	$(BIN)/python benchmarks/against_trl.py $(ARGS)
	$(BIN)/python benchmarks/against_llama_cpp.py

$(BIN)/python:
	@for python in $(PYTHON); do \
	  if "$$python" $(NEW_ENOUGH) 2>/dev/null; then exec "$$python" -m venv .venv; fi; \
	done; \
	echo "nestrl needs Python 3.11 or newer (tried $(PYTHON)); install it, or run make PYTHON=/path/to/python" >&2; \
	exit 1

.venv/.installed-torch: constraints.txt | $(BIN)/python
	@$(BIN)/python $(NEW_ENOUGH) || { echo ".venv is older than Python 3.11; delete it and run make again" >&2; exit 1; }
	@# A .venv that uv made has no pip.
	@test -x $(BIN)/pip3 || $(BIN)/python -m ensurepip
	command -v nvidia-smi >/dev/null || $(INSTALL) --retries 0 --no-deps $(CPU_TORCH) torch
	@touch $@

# The package alone, which is all in wheels, so that it needs no compiler.
.venv/.installed-core: pyproject.toml .venv/.installed-torch
	$(INSTALL) -e .
	@touch $@

.venv/.installed: pyproject.toml .venv/.installed-torch
	$(INSTALL) -e ".[dev]"
	@touch .venv/.installed-core $@

.venv/.installed-bench: .venv/.installed
	$(INSTALL) -e ".[dev,bench]"
	@touch $@
