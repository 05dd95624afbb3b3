# Each target sets up what it needs in $(VENV). It takes only Python 3.11 or later.
#
#   make demo     1,024 NUTS chains, beside a published posterior and beside jit(vmap)
#   make test     the tests; ARGS="tests/lanes -k sort" chooses some
#   make lint     ruff, pyright and the direction of imports
#   make docs     the manual, in site/
#   make installs a wheel and a git URL, each into a clean environment

PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
BIN := $(VENV)/bin

# Tests start many interpreters, and each would otherwise compile JAX's source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs installs clean

demo: $(VENV)/has-examples
	$(BIN)/python -W ignore::FutureWarning:arviz examples/eight_schools.py

test: $(VENV)/has-test
	$(BIN)/pytest --numprocesses=logical --maxprocesses=8 --dist=worksteal $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build --strict

installs: | $(BIN)/uv
	bash tools/check_installs.sh $(BIN)/uv $(BIN)/python

clean:
	rm -rf $(VENV) site examples/output

# `has-EXTRA` records that the package is installed with that extra. pip is slower than
# uv, but it is the one that knows of a mirror in pip's settings.
$(VENV)/has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[$*]" "$(JAX)" \
		|| $(BIN)/python -m pip install --quiet --editable ".[$*]" "$(JAX)"
	@touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("shardwise needs Python 3.11 or later. Name one: make PYTHON=python3.13 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
