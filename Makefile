# Each target sets up what it needs in $(VENV). It takes only Python 3.11 or later.
#
#   make demo     1,024 NUTS chains, beside a published posterior and beside jit(vmap)
#   make test     the tests; ARGS="tests/compiler -k sort" chooses some
#   make quick    a part of the tests, with kernels built as users get them
#   make arm      the fuzzer and a part of the tests on an emulated Arm CPU; needs Debian 12
#   make minio    the S3 server without which the tests skip buckets; needs micromamba
#   make latest   the tests on the newest release of every package
#   make pins     move constraints.txt to the newest releases
#   make lint     ruff, pyright and the direction of imports
#   make docs     the manual, in site/
#   make installs a wheel and a git URL, each into a clean environment

PYTHON ?= python3
VENV ?= .venv
# JAX is pinned here and not in constraints.txt, because CI tries several releases.
JAX ?= jax<=0.12.2
PINS ?= --constraint constraints.txt
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses=logical --maxprocesses=8 --dist=worksteal
# Every rule, random programs, the libraries, and what differs between JAX's releases.
QUICK := tests/test_docs.py tests/ensemble/test_ecosystem.py $(addprefix tests/compiler/, \
	lower registry math/special test_fuzz.py test_kernel.py test_libraries.py)

ARM := .venv-arm
# The newest JAX for Debian's Python. The two sides must trace alike, so both have it.
ARM_JAX := jax==0.10.2
ARM_SEEDS ?= 10
ARM_TESTS := $(addprefix tests/compiler/, lower/test_portable.py test_kernel.py)
# The tests of buckets start this server on 127.0.0.1.
MINIO := $(VENV)/minio/bin/minio
export SHARDWISE_MINIO ?= $(abspath $(MINIO))

# Tests start many interpreters, and each would otherwise compile JAX's source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick arm minio latest pins lint docs installs clean

demo: $(VENV)/has-examples
	$(BIN)/python -W ignore::FutureWarning:arviz examples/eight_schools.py

test: $(VENV)/has-test
	SHARDWISE_CHECKS=1 $(PYTEST) $(ARGS)

# Checks on memory accesses change the machine code, so both builds have their turn.
quick: $(VENV)/has-test
	SHARDWISE_CHECKS=0 $(PYTEST) $(or $(ARGS),$(QUICK))

# Inside the native environment's folder, the emulated Python would use its packages.
arm: $(ARM)/emulated/python
	$(MAKE) $(ARM)/native/has-test VENV=$(ARM)/native JAX=$(ARM_JAX)
	$(ARM)/native/bin/python tools/same_bits.py record $(ARM)/bits --seeds $(ARM_SEEDS)
	$< tools/same_bits.py compare $(ARM)/bits --seeds $(ARM_SEEDS)
	$< tools/fuzz.py 1 $(ARM_SEEDS)
	$< -m pytest $(or $(ARGS),$(ARM_TESTS))

$(ARM)/emulated/python: tools/emulate_arm.sh constraints.txt | $(BIN)/uv
	rm -rf $(@D)
	bash $< $(@D) $(BIN)/uv $(PINS) $(ARM_JAX) llvmlite platformdirs tqdm \
		equinox mpmath pytest

minio: $(MINIO)

$(MINIO): | $(BIN)/uv
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/minio \
		--override-channels --channel conda-forge minio-server=2025.01.20.14.49.07

latest:
	rm -rf .venv-latest
	$(MAKE) quick test VENV=.venv-latest JAX=jax PINS=

pins: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 \
		--extra dev --no-emit-package jax --no-emit-package jaxlib --no-annotate \
		--custom-compile-command "make pins" --output-file constraints.txt pyproject.toml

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
	rm -rf $(VENV) $(ARM) site examples/output

# `has-EXTRA` records that the package is installed with that extra. pip is slower than
# uv, but it is the one that knows of a mirror in pip's settings.
$(VENV)/has-%: WANTED = --quiet $(PINS) --editable ".[$*]" "$(JAX)"
$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python $(WANTED) \
		|| $(BIN)/python -m pip install $(WANTED)
	@touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("shardwise needs Python 3.11 or later. Name one: make PYTHON=python3.13 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
